"""Optax optimizers whose cost follows the batch, not the embedding table."""

from sparse_optax._src.rows.backend import backend
from sparse_optax._src.sparse_grad import SparseGrad, to_dense
