"""Reading and writing listed rows of a table, on any back end or mesh."""
