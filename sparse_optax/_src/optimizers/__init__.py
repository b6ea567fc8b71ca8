"""One file per family of optimizers, with its rules, states and public functions."""
