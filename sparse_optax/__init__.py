"""Optax optimizers whose cost follows the batch, not the embedding table."""

from sparse_optax._src.autodiff.diagnostics import DenseGradientWarning
from sparse_optax._src.autodiff.gradients import grad, value_and_grad
from sparse_optax._src.autodiff.lookups import embedding_bag, lookup
from sparse_optax._src.autodiff.sparsify import sparsify
from sparse_optax._src.rows.backend import backend
from sparse_optax._src.sparse_grad import SparseGrad, to_dense
