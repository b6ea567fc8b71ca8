"""Optimizers that give the dense result at the cost of the batch."""
