"""Finding our own states, and all per-row arrays, inside any optimizer state."""
