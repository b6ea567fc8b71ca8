"""`TrainState` and `jit`: a stock optax run that costs the batch."""
