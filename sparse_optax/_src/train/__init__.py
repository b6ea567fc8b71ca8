"""`TrainState` and `jit`: training with stock optax at the cost of the listed rows."""
