"""Making the update of a table wait for the loss.

XLA copies a table that it cannot prove is read before it is written in place.
The update waits for the gradient, but the gradient need not wait for the loss:
not if the loss is linear in the rows, or if they are rematerialized. Some
releases drop an optimization barrier too early, so the ids get a real dependency.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from sparse_optax._src import ids as ids_lib
from sparse_optax._src.autodiff import placement, values
from sparse_optax._src.autodiff.values import Rows
from sparse_optax._src.rows import shards


def may_be_loss(value: Any) -> bool:
    if not isinstance(value, jax.core.Tracer):
        return False
    aval = jax.typeof(value)
    is_scalar = getattr(aval, "shape", None) == () and isinstance(value, jax.Array)
    return is_scalar and values.is_float(aval.dtype) and placement.is_plain(aval)


def after(losses: Sequence[jax.Array], rows: Rows) -> Rows:
    """The same `rows`, which XLA cannot have before it has the `losses`."""
    ids = rows.ids
    for loss in losses:
        if shards.varying_axes(loss) <= shards.varying_axes(ids):
            is_nan = jnp.isnan(placement.sharded(loss, rows.aval))
            ids = jnp.minimum(ids, ids_lib.MAX_ROWS - is_nan.astype(ids.dtype))
    return rows if ids is rows.ids else dataclasses.replace(rows, ids=ids)
