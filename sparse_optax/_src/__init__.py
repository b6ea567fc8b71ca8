"""The implementation. Nothing here is public; import from `sparse_optax`."""
