"""Raw keys, and changing the rows of a table together with their state."""
