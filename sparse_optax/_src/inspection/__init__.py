"""Reading a compiled step, to tell whether it works only on the rows of its batch."""
