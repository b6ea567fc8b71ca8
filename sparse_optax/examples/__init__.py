"""Programs to run with `python -m`. They need the `examples` extra."""
