"""The kernels as calls into `handlers.cc`."""

import jax
import jax.numpy as jnp

from sparse_optax._src.rows import xla_cpu
from sparse_optax._src.rows.arrays import Arrays


def _like(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _has_kernel(*arrays: jax.Array) -> bool:
    return all(x.dtype in (jnp.float32, jnp.bfloat16, jnp.float16) for x in arrays)


def _is_plain_bytes(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.number) and x.dtype.itemsize > 1


class NativeKernels(xla_cpu.CpuKernels):
    """Native kernels. Dtypes that they lack, such as float64, use XLA."""

    def gather(self, table: jax.Array, ids: jax.Array, row_axes: int = 1) -> jax.Array:
        if not _is_plain_bytes(table):
            return super().gather(table, ids, row_axes)
        row_shape = table.shape[row_axes:]
        result = jax.ShapeDtypeStruct((ids.size, *row_shape), table.dtype)
        rows = jax.ffi.ffi_call("sparse_optax_gather", result)(table, ids)
        return rows.reshape(ids.shape + row_shape)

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
        given, wanted = Arrays(ids=ids, values=values), Arrays(ids=True, values=True)
        fused = self.fused_step("add", given, wanted, unique=False)
        return (fused.ids, fused.values) if fused else super().coalesce(ids, values)

    def fused_step(
        self, kernel: str, given: Arrays, wanted: Arrays, *, unique: bool
    ) -> Arrays | None:
        """Runs a kernel of `rules.h`, or returns None if a dtype has none.

        It always updates the slots in place, and the table if that is wanted. The
        ids and values that it gives are the coalesced updates.
        """
        if not _has_kernel(given.values, *given.scalars, *given.stored):
            return None
        # Not `jnp.array(())`, a constant, which `custom_partitioning` refuses.
        hyper = jnp.hstack([jnp.zeros(0, jnp.float32), *given.scalars])
        keys = jnp.zeros(0, jnp.uint32) if given.keys is None else given.keys
        operands = [given.ids, given.values, hyper, keys, *given.stored]

        emit = bool(wanted.ids or wanted.values)
        updates_shape = given.ids.shape + given.values.shape[1:]
        updates = jax.ShapeDtypeStruct(updates_shape, jnp.float32)
        emitted = dict(ids=_like(given.ids), values=updates) if emit else {}
        written = Arrays(given.table if wanted.table else None, given.slots)
        first_written = len(operands) - len(written.stored)
        results = jax.ffi.ffi_call(
            "sparse_optax_step",
            [*emitted.values(), *map(_like, written.stored)],
            input_output_aliases={
                first_written + i: len(emitted) + i for i in range(len(written.stored))
            },
        )(
            *operands,
            kernel=kernel,
            unique=unique,
            has_table=given.table is not None,
            write_table=bool(wanted.table),
            emit=emit,
        )
        written = jax.tree.structure(written).unflatten(results[len(emitted) :])
        return written._replace(**dict(zip(emitted, results, strict=False)))
