"""Programs: work on each row alone, in a form that a back end can run in one pass."""
