"""What the functions that read and write rows all work from."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.base import ids as ids_lib
from sparse_optax._src.exact import current
from sparse_optax._src.rows import ops, shards
from sparse_optax._src.tables import arguments, pending
from sparse_optax._src.tables import owners as owners_lib


@dataclasses.dataclass(frozen=True)
class RowCall:
    """What is static in a call."""

    where: str
    tx: optax.GradientTransformation
    tables: tuple[tuple[str, tuple[int, ...]], ...]

    @property
    def row_dims(self) -> arguments.RowDims:
        return dict(self.tables)

    def owners(self, params: Any, opt_state: Any) -> dict[str, str]:
        return owners_lib.find_cached(
            self.tx, params, opt_state, self.row_dims, self.where
        )

    def gather(self, ids: Mapping, table: str, array: jax.Array) -> jax.Array:
        return ops.gather(array, flat(ids[table]), len(self.row_dims[table]))

    def on_pending(self, visit: Callable, params: Any, opt_state: Any) -> Any:
        return pending.visited(visit, self.tx, params, opt_state, self.row_dims)


def checked(
    where: str, tx: Any, params: Any, opt_state: Any, ids: Any, row_axes: Any
) -> tuple[RowCall, dict[str, jax.Array]]:
    current.refuse_caught_up(params, opt_state, where)
    ids = arguments.for_tables(ids, params, f"{where}: `ids`")
    row_dims = arguments.row_dims_of(params, opt_state, ids, row_axes, where)
    for name, dims in row_dims.items():
        what = f"{where}: ids for {arguments.describe(name)}"
        own = ids_lib.as_integers(ids[name], what)
        ids[name] = ids_lib.checked(own, math.prod(dims))
    return RowCall(where, tx, tuple(row_dims.items())), ids


def flat(array: jax.Array, ndim: int | None = None) -> jax.Array:
    """`array` with its first `ndim` axes, or all, as one that each device has whole."""
    ndim = array.ndim if ndim is None else ndim
    return jax.lax.collapse(shards.replicate_leading(array, ndim), 0, ndim)


def distinct_ids(ids: jax.Array) -> jax.Array:
    """`ids` as a vector, with padding for each repeat."""
    if not (ids := flat(ids)).size:
        return ids
    return ops.coalesce(ids, jnp.zeros_like(ids, jnp.float32))[0]


def pending_name(number: str, table: str, field: str) -> str:
    return ".".join(filter(None, (number, table.replace("/", "."), field)))
