"""Row operations on whole tables, however they are sharded.

Ids are a vector of int32 in `[-1, rows)`, where -1 is padding. Where `values`
has fewer rows than there are ids, each row serves that many consecutive ids.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from sparse_optax._src.rows import dispatch, rounding, shards
from sparse_optax._src.rows.dispatch import Site
from sparse_optax._src.rows.shards import Layout


@dataclasses.dataclass(frozen=True)
class _Coalesce:
    inputs = (Layout.IDS, Layout.ENTRIES)
    outputs = (Layout.IDS, Layout.ENTRIES)

    def __call__(self, site: Site, ids: jax.Array, values: jax.Array) -> tuple:
        return site.kernels.coalesce(ids, values)


def coalesce(ids: jax.Array, values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Sums repeats, in float32 or wider, into each id's first slot.

    All other slots become padding, with zero values.
    """
    ids, values = dispatch.run(_Coalesce(), ids, values)
    return ids, values


@dataclasses.dataclass(frozen=True)
class _Gather:
    inputs = (Layout.TABLE, Layout.IDS)
    outputs = (Layout.ENTRIES,)

    def __call__(self, site: Site, table: jax.Array, ids: jax.Array) -> tuple:
        read = site.kernels.gather if ids.ndim == 1 else site.kernels.pool
        return (site.shard.merge_entries(read(table, site.shard.own_ids(ids, table))),)


def gather(table: jax.Array, ids: jax.Array) -> jax.Array:
    """The rows at `ids`; zeros for padding."""
    return dispatch.run(_Gather(), table, ids)[0]


def pool(table: jax.Array, bags: jax.Array) -> jax.Array:
    """The sum of the rows in each line of the matrix `bags`, in float32 or wider."""
    return dispatch.run(_Gather(), table, bags)[0]


@dataclasses.dataclass(frozen=True)
class _Scatter:
    inputs = (Layout.TABLE, Layout.IDS, Layout.ENTRIES)
    outputs = (Layout.TABLE,)

    def __call__(
        self, site: Site, table: jax.Array, ids: jax.Array, rows: jax.Array
    ) -> tuple:
        return (site.kernels.scatter(table, site.shard.own_ids(ids, table), rows),)


def scatter(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """`table` with `rows` written at `ids`, which must not repeat."""
    if not ids.size:  # XLA could not order an empty write, and would copy the table
        return table
    return dispatch.run(_Scatter(), table, ids, rows.astype(table.dtype))[0]


@dataclasses.dataclass(frozen=True)
class _Add:
    unique: bool
    inputs = (Layout.TABLE, Layout.IDS, Layout.ENTRIES)
    outputs = (Layout.TABLE,)

    def __call__(
        self, site: Site, table: jax.Array, ids: jax.Array, values: jax.Array
    ) -> tuple:
        kernels, ids = site.kernels, site.shard.own_ids(ids, table)
        if fused := kernels.fused_step(
            "add", ids, values, table, unique=self.unique, write_table=True, emit=False
        ):
            return (fused[2],)
        if not self.unique:
            ids, values = kernels.coalesce(ids, values)
        rows = rounding.widen(kernels.gather(table, ids)) + kernels.expand(ids, values)
        rows = rounding.round_to(rows, table.dtype).astype(table.dtype)
        return (kernels.scatter(table, ids, rows),)


def add(
    table: jax.Array, ids: jax.Array, values: jax.Array, *, unique: bool = False
) -> jax.Array:
    """`table` plus `values` at `ids`, summed first and rounded once to nearest."""
    if not ids.size:
        return table
    return dispatch.run(_Add(unique), table, ids, values)[0]


@dataclasses.dataclass(frozen=True)
class _Fill:
    ndim: int
    dtype: np.dtype
    inputs = (Layout.TABLE, Layout.WHOLE)
    outputs = (Layout.TABLE,)

    def __call__(self, site: Site, table: jax.Array, value: jax.Array) -> tuple:
        filled = jnp.full(table.shape[: self.ndim], value, self.dtype)
        varying = shards.varying_axes(table)
        if self.ndim < table.ndim:
            varying -= set(site.shard.all_column_axes)
        return (shards.vary(filled, varying),)


def full_like(
    table: jax.Array, value: ArrayLike, dtype: DTypeLike, *, per_row: bool = False
) -> jax.Array:
    """`value` for each element or each row of `table`, sharded as `table` is."""
    ndim = min(table.ndim, 1) if per_row else table.ndim
    if ndim == 0 or shards.mesh_of(table).empty:
        return jnp.full_like(table, value, dtype, shape=table.shape[:ndim])
    return dispatch.run(_Fill(ndim, jnp.dtype(dtype)), table, jnp.asarray(value))[0]


@dataclasses.dataclass(frozen=True)
class _ShardLike:
    inputs = (Layout.TABLE, Layout.TABLE)
    outputs = (Layout.TABLE,)

    def __call__(self, site: Site, table: jax.Array, array: jax.Array) -> tuple:
        return (array,)


def shard_like(table: jax.Array, array: jax.Array) -> jax.Array:
    """`array` with the sharding of `table`, which `jit` on Auto axes would forget."""
    if not (
        isinstance(table, jax.core.Tracer)
        and table.ndim
        and dispatch.has_auto_axes_only([table])
    ):
        return array
    return dispatch.run(_ShardLike(), table, array)[0]
