"""Row operations on whole tables, however sharded. See `Arrays` for the arguments."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from sparse_optax._src.base import dtypes, jax_internals
from sparse_optax._src.rows import dispatch, rounding, shards, split
from sparse_optax._src.rows.arrays import (
    Arrays,
    Grouping,
    Listing,
    Mapped,
    Pooled,
    RowFn,
    positions_of,
)
from sparse_optax._src.rows.backends import xla
from sparse_optax._src.rows.dispatch import Site

_TABLE, _VALUES = Arrays(table=True), Arrays(values=True)


def _coalesce(site: Site, given: Arrays) -> Arrays:
    ids, sums = site.kernels.coalesce(given)
    return Arrays(ids=ids, values=sums)


def coalesce(
    ids: jax.Array, values: jax.Array | Pooled, grouping: Grouping | None = None
) -> tuple[jax.Array, jax.Array]:
    """Sums the values of each repeated id, in float32 or wider.

    Ids `[7, 2, 7]` with values `[a, b, c]` give `[7, 2, -1]` and `[a + c, b, 0]`.
    """
    given = Arrays(ids=ids, grouping=grouping).with_values(values)
    result = dispatch.run(_coalesce, given, Arrays(ids=True, values=True))
    return result.ids, result.values


class Summed(NamedTuple):
    """Distinct ids and their summed values, in the order that suits the back end.

    Attributes:
        ids: The distinct ids, with padding among them.
        values: The sum for each id. It is undefined for padding.
        firsts: Each id's first position in the original list. Ignore it for padding.
    """

    ids: jax.Array
    values: jax.Array
    firsts: jax.Array

    def in_listed_order(self) -> tuple[jax.Array, jax.Array]:
        """Returns the ids and sums, each at the position where its id first stood."""
        firsts = jnp.where(self.ids >= 0, self.firsts, -1)
        ids = scatter(jnp.full_like(self.ids, -1), firsts, self.ids)
        return ids, scatter(jnp.zeros_like(self.values), firsts, self.values)


def _sum_repeats(site: Site, given: Arrays) -> Arrays:
    ids, sums, firsts = site.kernels.sum_repeats(given)
    return Arrays(ids=ids, values=sums, offsets=firsts)


def sum_repeats(ids: jax.Array, values: jax.Array | Pooled) -> Summed:
    """Sums the values of repeated ids. Unlike `coalesce`, it may reorder the ids."""
    wanted = Arrays(ids=True, values=True, offsets=True)
    result = dispatch.run(_sum_repeats, Arrays(ids=ids).with_values(values), wanted)
    return Summed(result.ids, result.values, result.offsets)


@dataclasses.dataclass(frozen=True)
class _Group:
    num_idle: tuple[int, ...]

    def __call__(self, site: Site, given: Arrays) -> Arrays:
        grouping = site.kernels.group(given.ids, given.values, self.num_idle)
        return Arrays(grouping=grouping._replace(start=None))


def group(
    keys: jax.Array, gradients: Sequence[Arrays], num_idle: Sequence[int]
) -> Grouping:
    """Sorts `keys`, the concatenated ids of `gradients`, on one device.

    The result covers all the gradients, so its `start` is None.
    """
    given = Arrays(ids=keys, values=tuple(gradients))
    wanted = Arrays(grouping=Grouping(True, True, True, None))
    return dispatch.run(_Group(tuple(num_idle)), given, wanted).grouping


@dataclasses.dataclass(frozen=True)
class _GatherThrough:
    fn: RowFn
    row_axes: int

    def __call__(self, site: Site, given: Arrays) -> Arrays:
        if site.shard.exchanges:
            return site.fetched(self, given)
        own = own_part(site.shard, given)
        rows = site.kernels.gather_through(self.fn, own, site.shard.row_axes)
        return Arrays(values=site.shard.merge_entries(rows))

    def result_types(self, given: Arrays) -> Arrays:
        table = Mapped(self.fn, given).type(self.row_axes)
        shape = (*given.ids.shape, *table.shape[self.row_axes :])
        return Arrays(values=table.update(shape=shape))


def gather(table: jax.Array | Mapped, ids: jax.Array, row_axes: int = 1) -> jax.Array:
    """Returns the rows at `ids`, which count over `row_axes` axes. Padding gives 0."""
    fn, given = table if isinstance(table, Mapped) else (xla.as_stored, Arrays(table))
    op = dispatch.gather_op if fn is xla.as_stored else _GatherThrough(fn, row_axes)
    given = given._replace(ids=ids)
    given = split.for_lookup(fn, given, row_axes) if jnp.ndim(ids) == 1 else given
    return dispatch.run(op, given, _VALUES, row_axes).values


def _fusible_gather(site: Site, given: Arrays) -> Arrays:
    return dispatch.gather_op(dataclasses.replace(site, kernels=xla.Kernels()), given)


def fusible_gather(table: jax.Array, ids: jax.Array, row_axes: int = 1) -> jax.Array:
    """Gathers in plain JAX, so that XLA can fuse it into whatever reads the rows."""
    given = Arrays(table, ids=ids)
    return dispatch.run(_fusible_gather, given, _VALUES, row_axes).values


@dataclasses.dataclass(frozen=True)
class _Pool:
    fn: RowFn

    def __call__(self, site: Site, given: Arrays) -> Arrays:
        if not site.shard.exchanges:
            sums = site.kernels.pool(self.fn, own_part(site.shard, given))
            return Arrays(values=site.shard.merge_entries(sums))
        is_plain = self.fn is xla.as_stored
        read = dispatch.gather_op if is_plain else _GatherThrough(self.fn, 1)
        rows = site.fetched(read, given._replace(weights=None)).values
        near = Arrays(rows, ids=positions_of(given.ids), weights=given.weights)
        return Arrays(values=site.kernels.pool(xla.as_stored, near))


def pool(
    table: jax.Array | Mapped,
    ids: jax.Array,
    weights: jax.Array | None = None,
    offsets: jax.Array | None = None,
) -> jax.Array:
    """Returns the sum of each bag's rows, in float32 or wider. Padding adds nothing.

    A bag is a row of the matrix `ids` or, with `offsets`, a slice of the vector `ids`.
    `offsets` must not decrease or be negative. `weights` have the shape of `ids`.
    """
    fn, given = table if isinstance(table, Mapped) else (xla.as_stored, Arrays(table))
    given = given._replace(ids=ids, weights=weights, offsets=offsets)
    return dispatch.run(_Pool(fn), split.for_lookup(fn, given, 1), _VALUES).values


def _replaced(rows: Arrays) -> Arrays:
    return Arrays(rows.values, values=rows.values)


def _scatter_picked(site: Site, given: Arrays) -> Arrays:
    kernels, given, shard = site.kernels, own_part(site.shard, given), site.shard
    how = _TABLE, Listing(unique=True), shard.row_axes
    return kernels.run_in_one_pass(_replaced, given, *how) or Arrays(
        kernels.scatter(given.table, given.ids, given.values[given.bags])
    )


def scatter(table: jax.Array, ids: jax.Array, rows: jax.Array | Pooled) -> jax.Array:
    """Returns `table` with `rows` written at `ids`, which must not repeat.

    If `rows` are `Pooled`, their `bags` pick each id's row, which saves copying them.
    """
    if ids.size == 0:  # no id can wait for earlier reads, so XLA would copy the table
        return table
    if isinstance(rows, Pooled):
        given = Arrays(
            table, ids=ids, values=rows.values.astype(table.dtype), bags=rows.bags
        )
        row_axes = table.ndim + 1 - rows.values.ndim
        return dispatch.run(_scatter_picked, given, _TABLE, row_axes).table
    return dispatch.scatter(table, ids, rows.astype(table.dtype))


@dataclasses.dataclass(frozen=True)
class _Add:
    listing: Listing

    def __call__(self, site: Site, given: Arrays) -> Arrays:
        if site.shard.exchanges:
            return site.delivered(self, given)
        kernels, given = site.kernels, own_part(site.shard, given)
        how = self.listing, site.shard.row_axes
        is_float = (
            dtypes.is_float(given.table.dtype) and not site.shard.column_mesh_axes
        )
        if is_float and (
            new := kernels.run_in_one_pass(xla.added, given, _TABLE, *how)
        ):
            return new
        ids, values = kernels.distinct(
            given, unique=self.listing.unique, in_any_order=True
        )
        old = kernels.gather(given.table, ids, site.shard.row_axes)
        return Arrays(table=add_distinct(site, given, ids, values, old))


def add_distinct(
    site: Site, given: Arrays, ids: jax.Array, values: jax.Array, old: jax.Array
) -> jax.Array:
    """Adds `values` to the table at distinct `ids`, whose current rows are `old`."""
    table = given.table
    if table.dtype == values.dtype:
        return site.kernels.add(table, ids, values)
    rows = dtypes.widen(old) + values
    rows = rounding.round_rows(rows, table.dtype, given.key(0), ids, site.shard)
    return site.kernels.scatter(table, ids, rows.astype(table.dtype))


def add(
    table: jax.Array,
    ids: jax.Array,
    values: jax.Array | Pooled,
    *,
    unique: bool = False,
    key: jax.Array | None = None,
    parts: tuple[Arrays, ...] = (),
) -> jax.Array:
    """Adds `values` at `ids`, summing repeats. The random `key` rounds 16-bit rows."""
    if ids.size == 0:
        return table
    keys = key[None] if key is not None and dtypes.is_16_bit(table.dtype) else None
    given = Arrays(table, ids=ids, keys=keys, parts=parts).with_values(values)
    row_axes = table.ndim + 1 - given.values.ndim
    return dispatch.run(_Add(Listing(unique)), given, _TABLE, row_axes).table


def own_part(shard: shards.Shard, given: Arrays) -> Arrays:
    """Renumbers the ids of `given` so that `shard`'s first row has id 0.

    The rounding keys are adjusted, so a row gets the same random bits on any sharding.
    """
    held, keys = given.stored[0], given.keys
    if keys is not None:
        keys = rounding.skip_rows(keys, shard.first_row(held))
    return given._replace(ids=shard.own_ids(given.ids, held), keys=keys)


@dataclasses.dataclass(frozen=True)
class _Fill:
    ndim: int
    dtype: np.dtype

    def __call__(self, site: Site, given: Arrays) -> Arrays:
        table, (value,) = given.table, given.scalars
        filled = jnp.full(table.shape[: self.ndim], value, self.dtype)
        filled = site.kernels.sharded_like(filled, table)
        varying = shards.varying_axes(table)
        if self.ndim < table.ndim:
            varying -= set(site.shard.column_mesh_axes)
        return Arrays(table=shards.vary(filled, varying))


def full_like(
    table: jax.Array, value: ArrayLike, dtype: DTypeLike, *, row_axes: int | None = None
) -> jax.Array:
    """A sharded `jnp.full_like`. With `row_axes`, the result has only those axes."""
    ndim = table.ndim if row_axes is None else min(table.ndim, row_axes)
    if ndim == 0 or shards.mesh_of(table).empty:
        return jnp.full_like(table, value, dtype, shape=table.shape[:ndim])
    given = Arrays(table, scalars=(jnp.asarray(value),))
    fill = _Fill(ndim, jnp.dtype(dtype))
    return dispatch.run(fill, given, _TABLE, min(ndim, row_axes or 1)).table


def _shard_like(site: Site, given: Arrays) -> Arrays:
    return Arrays(table=site.kernels.sharded_like(given.slots[0], given.table))


def shard_like(table: jax.Array, array: jax.Array) -> jax.Array:
    """Shards `array` like `table`. With Auto axes, `jit` would not do so by itself."""
    is_traced = jax_internals.is_traced(table)
    if not (is_traced and table.ndim and shards.has_auto_axes_only([table])):
        return array
    return dispatch.run(_shard_like, Arrays(table, (array,)), _TABLE).table
