"""The kernels in plain JAX: they run anywhere, and the others are tested on them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from sparse_optax._src import dtypes
from sparse_optax._src.ids import unravel
from sparse_optax._src.rows import repeats
from sparse_optax._src.rows.arrays import Arrays


def _spread_padding(ids: jax.Array) -> jax.Array:
    # Distinct padding lets a scatter promise unique indices: no atomics.
    return jnp.where(ids >= 0, ids, -1 - jnp.arange(ids.size, dtype=ids.dtype))


class Kernels:
    """Kernels for accelerators, with no scatter-add and a fixed order of sums.

    Each works on one device's part of a table. See `Arrays` for the arguments.
    """

    def gather(self, table: jax.Array, ids: jax.Array, row_axes: int = 1) -> jax.Array:
        """The rows at `ids`, which count over `row_axes` axes; zeros for padding."""
        if table.size == 0:
            return jnp.zeros_like(table, shape=ids.shape + table.shape[row_axes:])
        rows = table.at[unravel(ids, table.shape[:row_axes])]
        return rows.get(mode="fill", fill_value=0, wrap_negative_indices=False)

    def scatter(self, table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
        """`table` with `rows` written at `ids`, which do not repeat."""
        if table.size == 0:
            return table
        row_dims = table.shape[: table.ndim + 1 - rows.ndim]
        return table.at[unravel(_spread_padding(ids), row_dims)].set(
            rows, mode="drop", unique_indices=True, wrap_negative_indices=False
        )

    def pool(self, table: jax.Array, bags: jax.Array) -> jax.Array:
        """The sum of the rows in each line of `bags`, in float32 or wider."""
        return dtypes.widen(self.gather(table, bags)).sum(axis=1)

    def coalesce(
        self, ids: jax.Array, values: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Sums repeats into each id's first entry; the others become zero padding."""
        values = self.expand(ids, values)
        if ids.size == 0:
            return ids, values
        runs = repeats.find_runs(ids)
        is_first = runs.firsts == jnp.arange(ids.size, dtype=jnp.int32)
        return jnp.where(is_first, ids, -1), self._sum_runs(runs, values)

    def expand(self, ids: jax.Array, values: jax.Array) -> jax.Array:
        """One row per id, in float32 or wider."""
        if ids.size != values.shape[0]:
            values = jnp.repeat(values, ids.size // values.shape[0], axis=0)
        return dtypes.widen(values)

    def fused_step(
        self, kernel: str, given: Arrays, wanted: Arrays, *, unique: bool
    ) -> Arrays | None:
        """A whole optimizer step in one pass, or None if there is no such kernel."""
        return None

    def run_in_one_pass(
        self,
        fn: Callable,
        given: Arrays,
        wanted: Arrays,
        *,
        unique: bool,
        row_axes: int,
    ) -> Arrays | None:
        """Like `fused_step`, for any function that treats each row alone.

        `fn` takes the `Arrays` of the listed rows, and gives their new values, table
        and slots, before rounding.
        """
        return None

    def _sum_runs(self, runs: repeats.Runs, values: jax.Array) -> jax.Array:
        return self.scatter(jnp.zeros_like(values), *repeats.sums_by_scan(runs, values))
