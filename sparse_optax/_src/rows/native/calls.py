"""The row primitives as calls into `handlers.cc`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from sparse_optax._src.rows import xla


def _like(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _has_kernel(*arrays: jax.Array) -> bool:
    return all(x.dtype in (jnp.float32, jnp.bfloat16, jnp.float16) for x in arrays)


def _is_plain_bytes(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.number) and x.dtype.itemsize > 1


class NativeKernels(xla.CpuKernels):
    """Native row primitives. Dtypes that they lack, such as float64, use XLA."""

    def gather(self, table: jax.Array, ids: jax.Array) -> jax.Array:
        if not _is_plain_bytes(table):
            return super().gather(table, ids)
        result = jax.ShapeDtypeStruct((ids.size, *table.shape[1:]), table.dtype)
        rows = jax.ffi.ffi_call("sparse_optax_gather", result)(table, ids)
        return rows.reshape(ids.shape + table.shape[1:])

    def scatter(self, table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
        if not _is_plain_bytes(table):
            return super().scatter(table, ids, rows)
        return jax.ffi.ffi_call(
            "sparse_optax_scatter", _like(table), input_output_aliases={0: 0}
        )(table, ids, rows)

    def pool(self, table: jax.Array, bags: jax.Array) -> jax.Array:
        if not _has_kernel(table):
            return super().pool(table, bags)
        sums = jax.ShapeDtypeStruct(bags.shape[:1] + table.shape[1:], jnp.float32)
        return jax.ffi.ffi_call("sparse_optax_pool", sums)(table, bags)

    def coalesce(
        self, ids: jax.Array, values: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        fused = self.fused_step("add", ids, values, None)
        return (fused[0], fused[1]) if fused else super().coalesce(ids, values)

    def fused_step(
        self,
        rule: str,
        ids: jax.Array,
        values: jax.Array,
        table: jax.Array | None,
        slots: Sequence[jax.Array] = (),
        hyper: jax.Array | None = None,
        keys: jax.Array | None = None,
        *,
        unique: bool = False,
        write_table: bool = False,
        emit: bool = True,
        round_updates: bool = False,
    ) -> tuple | None:
        """Runs the kernel `rule` of `rules.h`, or returns None if a dtype has none.

        Args:
            rule: The kernel's name.
            ids: The listed rows.
            values: Their gradients.
            table: The parameters, if the step reads or writes them.
            slots: The state arrays, which are updated in place.
            hyper: The kernel's hyperparameters, in its order.
            keys: For stochastic rounding, a key for the table and for each slot.
            unique: Whether `ids` is known to have no repeats.
            write_table: Whether to add the updates to `table`, in place.
            emit: Whether to return the coalesced ids and their updates.
            round_updates: Whether an update leads to the rounded row.

        Returns:
            `(ids, updates, table, *slots)`, with None for what was not asked.
        """
        arrays = [*([] if table is None else [table]), *slots]
        hyper = jnp.zeros(0, jnp.float32) if hyper is None else hyper
        if not _has_kernel(values, hyper, *arrays):
            return None
        keys = jnp.zeros(0, jnp.uint32) if keys is None else keys
        operands = [ids, values, hyper, keys, *arrays]
        updates = jax.ShapeDtypeStruct(ids.shape + values.shape[1:], jnp.float32)
        emitted = [_like(ids), updates] if emit else []
        written = arrays if write_table else list(slots)
        unwritten = len(operands) - len(written)
        results = jax.ffi.ffi_call(
            "sparse_optax_step",
            emitted + [_like(x) for x in written],
            input_output_aliases={
                unwritten + i: len(emitted) + i for i in range(len(written))
            },
        )(
            *operands,
            rule=rule,
            unique=unique,
            has_table=table is not None,
            write_table=write_table,
            emit=emit,
            round_updates=round_updates,
        )
        return (
            *(results[:2] if emit else [None, None]),
            *([] if write_table else [None]),
            *results[len(emitted) :],
        )
