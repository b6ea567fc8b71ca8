"""The interpreter that keeps the gradients of lookups sparse."""
