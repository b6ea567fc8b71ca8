"""sparse_optax for Flax NNX. Use its `Optimizer` and `jit` in place of NNX's own."""

from sparse_optax.nnx._gradients import grad, sparsify, value_and_grad
from sparse_optax.nnx._jit import jit
from sparse_optax.nnx._optimizer import Optimizer

__all__ = ["Optimizer", "grad", "jit", "sparsify", "value_and_grad"]
