"""Reading, writing, freezing and tracking rows together with their state."""
