"""One file per family of optimizers: its rules, states and aliases."""
