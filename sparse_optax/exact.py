"""Optimizers that give dense optax's results, but step only the rows of the batch.

A row that a batch skips still gets every step of momentum and decay, in closed form,
when it is next needed. So stored rows are out of date: read them through `current`.
"""

from sparse_optax._src.exact.current import averaged, current, flush
from sparse_optax._src.exact.state import AverageState, ExactState
from sparse_optax._src.optimizers.exact.adagrad import rowwise_adagrad
from sparse_optax._src.optimizers.exact.adam import adam, adamw, rowwise_adam
from sparse_optax._src.optimizers.exact.average import average
from sparse_optax._src.optimizers.exact.momentum import rmsprop, sgd

__all__ = [
    "AverageState",
    "ExactState",
    "adam",
    "adamw",
    "average",
    "averaged",
    "current",
    "flush",
    "rmsprop",
    "rowwise_adagrad",
    "rowwise_adam",
    "sgd",
]
