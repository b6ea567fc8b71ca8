"""The kernels in the forms that suit XLA's CPU compiler.

Before JAX 0.12, that compiler converts a whole bfloat16 array to float32 and back to
write any part of it. `scatter_with_numpy` and `scatter_with_copy` avoid that.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sparse_optax._src.base import jax_internals
from sparse_optax._src.rows import placement, repeats, shards
from sparse_optax._src.rows.arrays import Arrays
from sparse_optax._src.rows.backends import xla

_PIECE = 2**16  # the elements that `map_rows` takes at once, so that they stay in cache


@dataclasses.dataclass(frozen=True)
class CpuKernels(xla.Kernels):
    """Kernels for the CPU. `scatter_bfloat16` replaces XLA's slow bfloat16 scatter."""

    scatter_bfloat16: Callable | None = None

    def scatter(self, table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
        converts = not jax_internals.CPU_WRITES_BFLOAT16_IN_PLACE
        is_slow = converts and table.dtype == jnp.bfloat16
        if is_slow and self.scatter_bfloat16 and 0 not in (table.size, ids.size):
            return self.scatter_bfloat16(table, ids, rows)
        return super().scatter(table, ids, rows)

    def sum_repeats(self, given: Arrays) -> tuple[jax.Array, jax.Array, jax.Array]:
        return *self.coalesce(given), jnp.arange(given.ids.size, dtype=jnp.int32)

    def map_rows(self, fn: Callable, table: jax.Array) -> tuple[jax.Array, ...]:
        """Goes piece by piece, since XLA would store whole arrays inside `fn`."""
        # To slice a table that it has to partition, XLA would gather all of it.
        may_be_split = shards.has_split_auto_axes(shards.mesh_of(table))
        whole = functools.partial(super().map_rows, fn)
        if may_be_split or not isinstance(table.size, int) or table.size <= _PIECE:
            return whole(table)
        count = table.shape[0]
        length = max(_PIECE * count // table.size, 1)

        def with_piece(number: jax.Array, results: tuple) -> tuple:
            start = jnp.minimum(number * length, count - length)
            # For a slice, XLA would convert all of a bfloat16 table first.
            ids = start + jnp.arange(length, dtype=jnp.int32)
            new = fn(self.gather(table, ids), ids)
            put = lambda x, own: jax.lax.dynamic_update_slice_in_dim(x, own, start, 0)
            return tuple(map(put, results, new))

        types = jax.make_jaxpr(whole)(table).out_avals
        blanks = tuple(placement.like(jnp.zeros(x.shape, x.dtype), x) for x in types)
        return jax.lax.fori_loop(
            np.int32(0), np.int32(-(-count // length)), with_piece, blanks
        )

    def sharded_like(self, array: jax.Array, table: jax.Array) -> jax.Array:
        return array  # on the CPU, `shards.on_auto_axes` shards the result

    def _sum_runs(self, runs: repeats.Runs, values: jax.Array) -> jax.Array:
        return self._sum_into(jnp.zeros_like(values), runs.firsts, values)

    def _sum_into(
        self, zeros: jax.Array, targets: jax.Array, values: jax.Array
    ) -> jax.Array:
        # On the CPU a scatter-add is a plain loop, so its order is fixed.
        sums = zeros.at[targets].add(values, mode="drop", wrap_negative_indices=False)
        # Without the barrier, XLA turns a later `x + sums` into a scatter-add onto `x`.
        # Adding small values to a large `x` one at a time loses digits.
        return jax.lax.optimization_barrier(sums)


def _as_bits(x: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(x, jnp.uint16)


def _write_rows(_: object, result: object, table: object, ids: Any, rows: Any) -> None:
    ids, rows = np.asarray(ids), np.asarray(rows)
    flat = np.asarray(result).view(np.uint16).reshape(-1, *rows.shape[1:])
    flat[ids[ids >= 0]] = rows[ids >= 0]


def scatter_with_numpy(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """Scatters in place by a Python callback, which XLA cannot export or partition."""
    result = jax.ShapeDtypeStruct(table.shape, table.dtype)
    aliases = dict(input_output_aliases={0: 0})
    call = jax_internals.buffer_callback(_write_rows, result, **aliases)  # type: ignore[arg-type]
    return call(table, ids, _as_bits(rows))


def scatter_with_copy(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """Scatters bfloat16 as uint16, ten times as fast as XLA's way through float32."""
    warnings.warn(
        "sparse_optax: before JAX 0.12, XLA cannot write bfloat16 rows in place on the "
        "CPU, so each step of this sharded or exported program will copy its bfloat16 "
        "tables. Upgrade JAX, or use float16 or float32.",
        stacklevel=1,
    )
    bits = xla.Kernels().scatter(_as_bits(table), ids, _as_bits(rows))
    return jax.lax.bitcast_convert_type(bits, table.dtype)
