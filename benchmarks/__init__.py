"""Times sparse_optax against its peers: `python -m benchmarks`."""
