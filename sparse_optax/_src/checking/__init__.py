"""The check of a device that `python -m sparse_optax.check` runs."""
