"""Versions of optax's combinators, such as `chain`, that take sparse gradients."""
