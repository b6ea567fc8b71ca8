"""Work that is local to a row, as data that any back end can run in one pass."""
