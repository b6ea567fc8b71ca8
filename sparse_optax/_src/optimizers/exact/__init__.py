"""Optimizers that give the dense result, at a cost set by the batch, not the table."""
