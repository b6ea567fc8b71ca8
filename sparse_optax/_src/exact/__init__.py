"""What the optimizers of `sparse_optax.exact` share."""
