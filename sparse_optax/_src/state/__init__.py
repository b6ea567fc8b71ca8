"""Finding our states, and the arrays of each row, in any optimizer state."""
