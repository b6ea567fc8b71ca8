"""Making the update of a table wait for the loss and the other results.

XLA copies a table that it cannot prove is read before it is written in place.
The update waits for the gradient, but the gradient need not wait for a metric,
nor for the loss if that is linear in the rows or they are rematerialized. Some
releases drop an optimization barrier too early, so the ids get a real dependency.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from sparse_optax._src import ids as ids_lib
from sparse_optax._src import jax_internals
from sparse_optax._src.autodiff import placement, values
from sparse_optax._src.autodiff.values import Bags, Sparse
from sparse_optax._src.rows import shards


class Awaited:
    """The results of one jaxpr so far."""

    def __init__(self) -> None:
        self._waiting: list[jax.Array] = []
        # One number that depends on them all, for each way to vary in a `shard_map`.
        self._totals: dict[frozenset[str], jax.Array] = {}

    def add(self, result: Any, *, if_scalar: bool) -> None:
        result = result.array if isinstance(result, Bags) else result
        if not (isinstance(result, jax.Array) and jax_internals.is_traced(result)):
            return
        aval = jax.typeof(result)
        is_summable = values.is_numeric(aval) and placement.is_plain(aval)
        if is_summable and not (if_scalar and aval.ndim):
            self._waiting.append(result)

    def before(self, rows: Sparse) -> Sparse:
        """`rows`, with ids that have the same values but depend on these results."""
        while self._waiting:
            result = self._waiting.pop()
            with placement.on_mesh_of(jax.typeof(result)):
                total = jnp.sum(result, dtype=jnp.float32)
            axes, total = (
                shards.varying_axes(total),
                placement.sharded(total, rows.aval),
            )
            earlier = placement.sharded(self._totals.get(axes, 0.0), rows.aval)
            self._totals[axes] = earlier + total
        ids = rows.ids
        for axes, total in self._totals.items():
            if axes <= shards.varying_axes(ids):
                is_nan = jnp.isnan(placement.sharded(total, rows.aval))
                ids = jnp.minimum(ids, ids_lib.MAX_ROWS - is_nan.astype(ids.dtype))
        return rows if ids is rows.ids else dataclasses.replace(rows, ids=ids)
