"""Rewriting a whole training step so that it costs only the rows that it looks up."""
