"""The row primitives in plain JAX: they run anywhere, and are the oracle."""

from typing import Any

import jax
import jax.numpy as jnp

from sparse_optax._src.rows import rounding, shards


def per_entry(flags: jax.Array, like: jax.Array) -> jax.Array:
    """Gives `flags` trailing axes, so that it broadcasts over each row of `like`."""
    return flags.reshape(flags.shape + (1,) * (like.ndim - flags.ndim))


def replacing(ids: jax.Array, old: jax.Array, new: jax.Array) -> jax.Array:
    """`new`, tied to the gathered rows `old` that it will overwrite.

    XLA copies a table unless it can see that the read comes before the write.
    """
    return jnp.where(per_entry(ids >= 0, old), new.astype(old.dtype), old)


def _spread_padding(ids: jax.Array) -> jax.Array:
    # Distinct padding lets a scatter promise unique indices: no atomics.
    return jnp.where(ids >= 0, ids, -1 - jnp.arange(ids.size, dtype=ids.dtype))


class Kernels:
    """Row primitives for accelerators, with no scatter-add and a fixed sum order.

    Ids are a vector of int32 in `[-1, rows)`, where -1 is padding.
    """

    def gather(self, table: jax.Array, ids: jax.Array) -> jax.Array:
        """The rows at `ids`; zeros for padding."""
        if table.size == 0:
            return jnp.zeros_like(table, shape=ids.shape + table.shape[1:])
        return table.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    def scatter(self, table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
        """`table` with `rows` written at `ids`, which do not repeat."""
        if table.size == 0:
            return table
        return table.at[_spread_padding(ids)].set(
            rows, mode="drop", unique_indices=True, wrap_negative_indices=False
        )

    def pool(self, table: jax.Array, bags: jax.Array) -> jax.Array:
        """The sum of the rows in each line of `bags`, in float32 or wider."""
        return rounding.widen(self.gather(table, bags)).sum(axis=1)

    def coalesce(
        self, ids: jax.Array, values: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Sums repeats into each id's first slot; the others become zero padding.

        `values` may have one row for every k consecutive ids.
        """
        values = self.expand(ids, values)
        if ids.size == 0:
            return ids, values
        slots = jnp.arange(ids.size, dtype=jnp.int32)
        sorted_ids, order = jax.lax.sort((ids, slots), num_keys=1, is_stable=True)
        starts = (slots == 0) | (sorted_ids != jnp.roll(sorted_ids, 1))
        first = order[jax.lax.cummax(jnp.where(starts, slots, 0))]
        first = jnp.where(sorted_ids >= 0, first, -1)
        target = jnp.zeros_like(first).at[order].set(first, unique_indices=True)
        sums = self._sum_runs(values, order, starts, first, target)
        return jnp.where(target == slots, ids, -1), sums

    def expand(self, ids: jax.Array, values: jax.Array) -> jax.Array:
        """One wide row per id."""
        if ids.size != len(values):
            values = jnp.repeat(values, ids.size // len(values), axis=0)
        return rounding.widen(values)

    def fused_step(self, *args: Any, **kwargs: Any) -> tuple | None:
        """A whole optimizer step in one pass, where there is a kernel for it."""
        return None

    def _sum_runs(
        self,
        values: jax.Array,
        order: jax.Array,
        starts: jax.Array,
        first: jax.Array,
        target: jax.Array,
    ) -> jax.Array:
        """Adds up each run of equal ids.

        `starts` marks where a run begins and `first` gives its first slot, both
        in sorted `order`. `target` is `first` in the original order.
        """

        def join(left: tuple, right: tuple) -> tuple:
            restart = per_entry(right[0], right[1])
            return left[0] | right[0], jnp.where(restart, right[1], left[1] + right[1])

        _, totals = jax.lax.associative_scan(join, (starts, values[order]))
        at_end = jnp.where(jnp.roll(starts, -1), first, -1)
        return self.scatter(jnp.zeros_like(values), at_end, totals)


class CpuKernels(Kernels):
    """The same primitives, in the forms that suit XLA's CPU compiler."""

    def scatter(self, table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
        is_slow = table.dtype == jnp.bfloat16 and jax.__version_info__ < (0, 12)
        if not is_slow or table.size == 0 or ids.size == 0:
            return super().scatter(table, ids, rows)

        # That scatter would convert the whole table; this loop does not. Padding
        # writes a listed row again, or row 0 as it is, to keep the loop uniform.
        listed = jnp.argmax(ids)
        spare_id = jnp.maximum(ids[listed], 0)
        spare_row = jnp.where(ids[listed] >= 0, rows[listed], table[0])
        rows = jnp.where(per_entry(ids >= 0, rows), rows, spare_row[None])
        ids = jnp.where(ids >= 0, ids, spare_id)
        table = shards.vary(table, shards.varying_axes(rows))

        def write(table: jax.Array, entry: tuple) -> tuple[jax.Array, None]:
            return jax.lax.dynamic_update_index_in_dim(table, *entry, axis=0), None

        return jax.lax.scan(write, table, (rows, ids))[0]

    def _sum_runs(
        self,
        values: jax.Array,
        order: jax.Array,
        starts: jax.Array,
        first: jax.Array,
        target: jax.Array,
    ) -> jax.Array:
        # On the CPU a scatter-add is a plain loop, so its order is fixed.
        sums = jnp.zeros_like(values).at[target]
        return sums.add(values, mode="drop", wrap_negative_indices=False)
