"""Sparse gradients from unchanged models."""
