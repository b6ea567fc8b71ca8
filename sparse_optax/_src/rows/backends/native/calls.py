"""The kernels as calls into `handlers.cc`."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sparse_optax._src.rows import rounding
from sparse_optax._src.rows.arrays import Arrays
from sparse_optax._src.rows.backends import xla_cpu
from sparse_optax._src.rows.backends.native.encoding import Encoder, Target
from sparse_optax._src.rows.backends.xla import RowFn
from sparse_optax._src.rows.programs import splitting
from sparse_optax._src.rows.programs.program import NotLocalError, Program


def _like(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _has_kernel(*arrays: jax.Array) -> bool:
    return all(x.dtype in (jnp.float32, jnp.bfloat16, jnp.float16) for x in arrays)


def _can_copy_rows(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.number) and x.dtype.itemsize > 1


def _encoded(
    fn: RowFn, given: Arrays, wanted: Arrays, row_axes: int
) -> tuple[Encoder, tuple[int, ...]]:
    """Returns the encoded program of `fn`, and the shape of one row of its updates."""
    arrays = [(given.values, 1), *((x, row_axes) for x in given.stored)]
    length = splitting.unused_length(given)
    rows = [jax.ShapeDtypeStruct((length, *x.shape[n:]), x.dtype) for x, n in arrays]

    def on_rows(values: jax.Array, *stored: jax.Array) -> list[jax.Array]:
        arrays = jax.tree.structure(Arrays(given.table, given.slots)).unflatten(stored)
        new = fn(arrays._replace(values=values, scalars=given.scalars))
        written = Arrays(new.table if wanted.table else None, new.slots).stored
        return [new.values, *written] if _emits(wanted) else written

    split = splitting.of_rule(on_rows, rows, {length})
    if split.totals:
        raise NotLocalError(fn)
    outputs = list(map(splitting.as_node, split.outputs, split.out_avals))
    split.run()
    program, shared = Program.of(outputs)
    first = split.out_avals[0]
    level_of = lambda like: splitting.input_node(0, like).level
    targets: list[Target] = [(None, level_of(first))] if _emits(wanted) else []
    targets += [(i, level_of(rows[1 + i])) for i in _written(given, wanted)]
    return Encoder(program, [x.value for x in shared], targets), first.shape[1:]


def _keys(given: Arrays, count: int) -> jax.Array:
    if given.keys is None:
        return jnp.full(count, rounding.PLAIN)
    return jnp.pad(given.keys, (count - len(given.keys), 0))


def _optional(integers: jax.Array | None, weights: jax.Array | None) -> tuple:
    """Replaces each None with a scalar, which tells a kernel that it has no array."""
    return (
        np.int32(0) if integers is None else integers,
        np.float32(0) if weights is None else weights.astype(jnp.float32),
    )


def _emits(wanted: Arrays) -> bool:
    """Whether the kernel must return the ids and their updates."""
    return bool(wanted.ids or wanted.values)


def _written(given: Arrays, wanted: Arrays) -> range:
    """Returns the indices in `given.stored` that the kernel writes in place."""
    first_slot = len(given.stored) - len(given.slots)
    end = first_slot + len(wanted.slots)
    return range(0 if wanted.table else first_slot, end)


def _call_in_place(
    name: str,
    given: Arrays,
    wanted: Arrays,
    row_shape: tuple,
    numbers: Sequence[jax.Array],
    vectors: Sequence[jax.Array],
    attributes: dict[str, Any],
) -> Arrays:
    """Calls a kernel with the gradient, `numbers`, the stored arrays, and `vectors`.

    No array in `numbers` may be empty: XLA can lose the attributes of such a call.
    """
    first = [given.ids, given.values, *_optional(given.bags, given.weights), *numbers]
    updates = jax.ShapeDtypeStruct(given.ids.shape + row_shape, jnp.float32)
    emitted = dict(ids=_like(given.ids), values=updates) if _emits(wanted) else {}
    written = _written(given, wanted)
    aliases = {len(first) + x: len(emitted) + i for i, x in enumerate(written)}
    results = jax.ffi.ffi_call(
        f"sparse_optax_{name}",
        [*emitted.values(), *(_like(given.stored[i]) for i in written)],
        input_output_aliases=aliases,
    )(*first, *given.stored, *vectors, **attributes)
    arrays = list(results[len(emitted) :])
    table = arrays.pop(0) if wanted.table else None
    return Arrays(table, tuple(arrays), **dict(zip(emitted, results, strict=False)))


class NativeKernels(xla_cpu.CpuKernels):
    """The C++ kernels. They fall back on XLA for dtypes such as float64."""

    def gather(self, table: jax.Array, ids: jax.Array, row_axes: int = 1) -> jax.Array:
        if not _can_copy_rows(table):
            return super().gather(table, ids, row_axes)
        row_shape = table.shape[row_axes:]
        result = jax.ShapeDtypeStruct((ids.size, *row_shape), table.dtype)
        rows = jax.ffi.ffi_call("sparse_optax_gather", result)(table, ids)
        return rows.reshape(ids.shape + row_shape)

    def scatter(self, table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
        if not _can_copy_rows(table):
            return super().scatter(table, ids, rows)
        return jax.ffi.ffi_call(
            "sparse_optax_scatter", _like(table), input_output_aliases={0: 0}
        )(table, ids, rows)

    def pool(self, given: Arrays) -> jax.Array:
        table, ids, offsets = given.table, given.ids, given.offsets
        count = len(ids if offsets is None else offsets)
        if not (_has_kernel(table) and ids.size and count):
            return super().pool(given)
        sums = jax.ShapeDtypeStruct((count, *table.shape[1:]), jnp.float32)
        optional = _optional(offsets, given.weights)
        return jax.ffi.ffi_call("sparse_optax_pool", sums)(table, ids, *optional)

    def coalesce(self, given: Arrays) -> tuple[jax.Array, jax.Array]:
        gradient = given._replace(table=None, slots=(), keys=None, scalars=())
        wanted = Arrays(ids=True, values=True)
        fused = self.fused_step("add", gradient, wanted, unique=False)
        return (fused.ids, fused.values) if fused else super().coalesce(given)

    def fused_step(
        self, kernel: str, given: Arrays, wanted: Arrays, *, unique: bool
    ) -> Arrays | None:
        """Runs a kernel of `rules.h`, or returns None for an unsupported dtype.

        It updates the slots in place, and the table if that is `wanted`. The returned
        ids and values are the updates, with repeats summed. If `given.scalars` has one
        more entry than the kernel has hyperparameters, the last scales the gradient.
        """
        if not _has_kernel(given.values, *given.scalars, *given.stored):
            return None
        hyper = jnp.hstack(given.scalars or [jnp.float32(1)])
        numbers = hyper, _keys(given, 1 + len(given.slots))
        table = dict(has_table=given.table is not None, write_table=bool(wanted.table))
        attributes = dict(kernel=kernel, unique=unique, **table, emit=_emits(wanted))
        row_shape = given.values.shape[1:]
        return _call_in_place("step", given, wanted, row_shape, numbers, (), attributes)

    def run_in_one_pass(
        self, fn: RowFn, given: Arrays, wanted: Arrays, *, unique: bool, row_axes: int
    ) -> Arrays | None:
        floats = [x for x in given.stored if x.dtype not in (jnp.int32, jnp.uint32)]
        sizes = {math.prod(x.shape[row_axes:]) for x in given.stored}
        width = math.prod(given.values.shape[1:])
        if not (_has_kernel(given.values, *floats) and width and sizes <= {1, width}):
            return None
        try:
            encoder, row_shape = _encoded(fn, given, wanted, row_axes)
        except NotLocalError:
            return None
        keys = _keys(given, 1 + len(given.stored))
        numbers = encoder.scalars(), keys
        code = dict(code=encoder.code, num_short=np.int64(encoder.num_short))
        attributes = dict(**code, unique=unique, row_axes=np.int64(row_axes))
        return _call_in_place(
            "program", given, wanted, row_shape, numbers, encoder.vectors, attributes
        )
