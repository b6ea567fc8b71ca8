"""Rewriting a whole training step so that it costs what it looks up."""
