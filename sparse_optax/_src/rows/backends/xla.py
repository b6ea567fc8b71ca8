"""The kernels in plain JAX: they run anywhere, and are the tests' reference."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from sparse_optax._src.base import dtypes
from sparse_optax._src.base.ids import unravel
from sparse_optax._src.rows import repeats, shards
from sparse_optax._src.rows.arrays import (
    Arrays,
    Grouping,
    Listing,
    RowFn,
    listed_only,
    weighted,
)


def as_stored(rows: Arrays) -> Arrays:
    """The `RowFn` of a plain lookup."""
    return Arrays(values=rows.table)


def added(rows: Arrays) -> Arrays:
    """A `RowFn` that adds `rows.values` to the table's rows, with no optimizer."""
    table = None if rows.table is None else dtypes.widen(rows.table) + rows.values
    return Arrays(table, values=rows.values)


def _lengthened(x: jax.Array, padding: int) -> jax.Array:
    """Pads `x` to length 2 if its length is 1, so that XLA does not copy the table.

    XLA turns an access to a single row into a slice, whose fusion causes the copy.
    """
    widths = [(0, 1)] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, widths, constant_values=padding) if x.shape[:1] == (1,) else x


def _at_distinct(
    method: str, table: jax.Array, ids: jax.Array, rows: jax.Array
) -> jax.Array:
    if table.size == 0:
        return table
    ids, rows = _lengthened(ids, -1), _lengthened(rows, 0)
    # Give each padding entry its own negative id, so XLA can scatter without atomics.
    ids = jnp.where(ids >= 0, ids, -1 - jnp.arange(ids.size, dtype=ids.dtype))
    listed = table.at[unravel(ids, table.shape[: table.ndim + 1 - rows.ndim])]
    return getattr(listed, method)(
        rows, mode="drop", unique_indices=True, wrap_negative_indices=False
    )


class Kernels:
    """Kernels for accelerators, with no atomics and a fixed order of sums.

    Each works on one device's part of a table. See `Arrays` for the arguments.
    """

    def gather(self, table: jax.Array, ids: jax.Array, row_axes: int = 1) -> jax.Array:
        """Returns the rows at the flat `ids`, or zeros where an id is -1."""
        if table.size == 0:
            return jnp.zeros_like(table, shape=ids.shape + table.shape[row_axes:])
        if ids.size == 1:
            two = Kernels.gather(self, table, _lengthened(ids.ravel(), -1), row_axes)
            return two[0].reshape(ids.shape + two.shape[1:])
        rows = table.at[unravel(ids, table.shape[:row_axes])]
        return rows.get(mode="fill", fill_value=0, wrap_negative_indices=False)

    def gather_through(self, fn: RowFn, given: Arrays, row_axes: int) -> jax.Array:
        ids = given.ids.ravel()
        gather = lambda array: self.gather(array, ids, row_axes)
        table, slots = jax.tree.map(gather, (given.table, given.slots))
        rows = listed_only(ids, fn(Arrays(table, slots, scalars=given.scalars)).values)
        return rows.reshape(given.ids.shape + rows.shape[1:])

    def scatter(self, table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
        """Returns `table` with `rows` written at `ids`, which must not repeat."""
        return _at_distinct("set", table, ids, rows)

    def add(self, table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
        """Returns `table` with `rows` added at `ids`, which must not repeat."""
        return _at_distinct("add", table, ids, rows)

    def pool(self, fn: RowFn, given: Arrays) -> jax.Array:
        """Returns the sum of each bag's rows, in float32 or wider. See `ops.pool`."""
        if fn is as_stored:
            rows = dtypes.widen(self.gather(given.table, given.ids))
        else:
            rows = dtypes.widen(self.gather_through(fn, given, 1))
        if given.weights is not None:
            weights = listed_only(given.ids, given.weights).astype(rows.dtype)
            rows = weighted(rows, weights)
        if given.offsets is None:
            return rows.sum(axis=1)
        sums = jnp.zeros_like(rows, shape=given.offsets.shape + rows.shape[1:])
        if given.ids.size == 0:
            return sums
        bags = repeats.bags_of(given.offsets, given.ids.size)
        return self._sum_into(sums, bags, rows)

    def coalesce(self, given: Arrays) -> tuple[jax.Array, jax.Array]:
        """Sums an id's repeats at its first position. The rest get id -1 and zeros."""
        ids, values = given.ids, self.expanded(given)
        if ids.size == 0:
            return ids, values
        runs = repeats.find_runs(ids)
        is_first = runs.firsts == jnp.arange(ids.size, dtype=jnp.int32)
        return jnp.where(is_first, ids, -1), self._sum_runs(runs, values)

    def distinct(
        self, given: Arrays, *, unique: bool, in_any_order: bool
    ) -> tuple[jax.Array, jax.Array]:
        """Returns ids and values with repeats summed. The flags let it skip some work.

        `unique` promises that no id repeats. With `in_any_order`, an id may end up in
        any entry, and padding may hold any values.
        """
        if unique or given.ids.size == 0:
            return given.ids, self.expanded(given)
        return self.sum_repeats(given)[:2] if in_any_order else self.coalesce(given)

    def sum_repeats(self, given: Arrays) -> tuple[jax.Array, jax.Array, jax.Array]:
        runs = repeats.find_runs(given.ids)
        in_order = self.expanded(given)[runs.order]
        return *repeats.sums_of_runs(runs.sorted_ids, in_order), runs.sorted_firsts

    def group(
        self, keys: jax.Array, gradients: Sequence[Arrays], num_idle: Sequence[int]
    ) -> Grouping:
        """Sorts `keys`, the ids of all `gradients`. See `Listing` for `num_idle`."""
        grouping = Grouping(*repeats.sort(keys))
        return grouping._replace(pieces=self._sum_pieces(grouping, gradients, num_idle))

    def _sum_pieces(
        self, grouping: Grouping, gradients: Sequence[Arrays], num_idle: Sequence[int]
    ) -> jax.Array:
        rows = jnp.concatenate(list(map(self.expanded, gradients, num_idle)))
        return repeats.sum_pieces(grouping.keys, rows[grouping.order])

    def expanded(self, given: Arrays, num_idle: int = 0) -> jax.Array:
        """Expands per-bag values to one weighted row per id, in float32 or wider."""
        count, values = given.ids.size - num_idle, given.values
        if given.bags is not None:
            values = values.at[given.bags].get(mode="clip")
        elif count != values.shape[0]:
            values = jnp.repeat(values, count // values.shape[0], axis=0)
        values = dtypes.widen(weighted(values, given.weights))
        zeros = [(0, num_idle)] + [(0, 0)] * (values.ndim - 1)
        return jnp.pad(values, zeros) if num_idle else values

    def map_rows(self, fn: Callable, table: jax.Array) -> tuple[jax.Array, ...]:
        """Returns `fn(rows, ids)` for all rows of `table`. It works on each alone."""
        ids = jnp.arange(table.shape[0], dtype=jnp.int32)
        return fn(table, ids)  # an accelerator's compiler fuses away what lies between

    def sharded_like(self, array: jax.Array, table: jax.Array) -> jax.Array:
        """Shards `array` like `table`. `array` has the leading axes of `table`."""
        if table.size == 0 or not shards.has_auto_axes_only([table]):
            return array
        column = table[(..., *[0] * (table.ndim - array.ndim))]
        # XLA propagates shardings along data flow, so add zeros computed from `table`.
        return array + (jnp.isnan(column) & (column == 0)).astype(array.dtype)

    def run_in_one_pass(
        self, fn: RowFn, given: Arrays, wanted: Arrays, listing: Listing, row_axes: int
    ) -> Arrays | None:
        """Runs `fn` on each listed row in one pass. Returns None if no kernel can."""
        return None

    def _sum_runs(self, runs: repeats.Runs, values: jax.Array) -> jax.Array:
        zeros = jnp.zeros_like(values)
        return self._sum_into(zeros, runs.sorted_firsts, values[runs.order])

    def _sum_into(
        self, zeros: jax.Array, targets: jax.Array, values: jax.Array
    ) -> jax.Array:
        """Adds `values` into `zeros` at `targets`. Equal targets must be adjacent."""
        return self.scatter(zeros, *repeats.sums_of_runs(targets, values))
