"""Sparse twins of the optax helpers that build pipelines."""
