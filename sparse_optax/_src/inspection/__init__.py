"""Reading a compiled step, to tell whether it costs what its batch touches."""
