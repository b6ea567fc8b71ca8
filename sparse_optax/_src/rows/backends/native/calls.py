"""The kernels as calls into `handlers.cc`."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sparse_optax._src.base import dtypes
from sparse_optax._src.rows.arrays import Arrays, Listing, RowFn
from sparse_optax._src.rows.backends import xla, xla_cpu
from sparse_optax._src.rows.backends.native import library, machine_code
from sparse_optax._src.rows.compiler import cpu_loop
from sparse_optax._src.rows.programs import routine
from sparse_optax._src.rows.programs.program import NotLocalError

_FLOAT = np.dtype(np.float32)


def _like(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _can_copy_rows(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.number) and x.dtype.itemsize > 1


def _optional(integers: jax.Array | None, weights: jax.Array | None) -> tuple:
    """Replaces each None with a scalar, which tells a kernel that it has no array."""
    return (
        np.int32(0) if integers is None else integers,
        np.float32(0) if weights is None else weights.astype(jnp.float32),
    )


def _as_word(x: jax.Array) -> jax.Array:
    x = dtypes.widen(jnp.asarray(x).reshape(()))
    if x.dtype == bool:
        return x.astype(jnp.uint32)
    return jax.lax.bitcast_convert_type(x, jnp.uint32)


_source_of = functools.lru_cache(64)(cpu_loop.source_of)


class _Compiled(NamedTuple):
    """A routine as the operands and attributes that `bound_routine.h` takes."""

    code: str
    sizes: np.ndarray
    scalars: jax.Array
    vectors: list[jax.Array]
    row_shape: tuple[int, ...]


def _compiled(
    fn: RowFn,
    given: Arrays,
    row_axes: int,
    written: range = range(0),
    output: np.dtype | None = None,
    accumulates: bool = False,
) -> _Compiled:
    """Takes the arguments of `routine.trace`. Raises `NotLocalError` as that does."""
    gradient = jax.tree.leaves(given.values)
    for x in *gradient, *given.stored:
        is_too_slow = (
            x.dtype == jnp.float16 and not machine_code.host().converts_float16
        )
        if is_too_slow or x.dtype.itemsize not in (2, 4):
            raise NotLocalError(x.dtype)
    own, shared, row_shape = routine.trace(
        fn, given, row_axes, written, output, accumulates
    )
    source = _source_of(own, machine_code.host().lanes)
    scalars = [_as_word(shared[i]) for i in own.program.shared_by("shared")]
    vectors = [dtypes.widen(shared[i]) for i in own.program.shared_by("take")]
    bytes_of = lambda shape, dtype: np.prod(shape, dtype=int) * dtype.itemsize
    sizes = [
        *(source.scratch_bytes, source.entries_ahead, len(scalars), len(vectors)),
        sum(bytes_of(x.shape[1:], x.dtype) for x in gradient),
        0 if output is None else bytes_of(row_shape, output),
        *(bytes_of(x.shape[row_axes:], x.dtype) for x in given.stored),
    ]
    code = library.registered().code.packed(source.text)
    # An empty operand will not do: XLA can lose the attributes of a call that has one.
    words = jnp.hstack(scalars or [np.uint32(0)])
    return _Compiled(code, np.array(sizes, np.int64), words, vectors, row_shape)


def _call(name: str, results: Any, aliases: dict[int, int] | None = None) -> Any:
    return jax.ffi.ffi_call(library.target(name), results, input_output_aliases=aliases)


def _step(
    fn: RowFn, given: Arrays, wanted: Arrays, listing: Listing, row_axes: int
) -> Arrays:
    first_slot = len(given.stored) - len(given.slots)
    written = range(0 if wanted.table else first_slot, first_slot + len(wanted.slots))
    emits = wanted.ids or wanted.values
    rule = _compiled(fn, given, row_axes, written, _FLOAT if emits else None)
    adding = dict(sum_code="", sum_sizes=rule.sizes)
    if not listing.unique:
        gradient = Arrays(given.values, weights=given.weights)
        of_sums = _compiled(xla.as_stored, gradient, 1, output=_FLOAT, accumulates=True)
        adding = dict(sum_code=of_sums.code, sum_sizes=of_sums.sizes)

    updates = jax.ShapeDtypeStruct(given.ids.shape + rule.row_shape, _FLOAT)
    emitted = dict(ids=_like(given.ids), values=updates) if emits else {}
    optional = _optional(given.bags, given.weights)
    first = [given.ids, given.values, *optional, rule.scalars]
    results: Sequence[jax.Array] = _call(
        "step",
        [*emitted.values(), *(_like(given.stored[i]) for i in written)],
        {len(first) + x: len(emitted) + i for i, x in enumerate(written)},
    )(
        *(*first, *given.stored, *rule.vectors),
        **dict(code=rule.code, sizes=rule.sizes, **adding),
        first_written=np.int64(written.start),
        num_idle=np.int64(listing.num_idle),
        emits=bool(emits),
        row_axes=np.int64(row_axes),
    )
    arrays = list(results[len(emitted) :])
    table = arrays.pop(0) if wanted.table else None
    return Arrays(table, tuple(arrays), **dict(zip(emitted, results, strict=False)))


def _read(fn: RowFn, given: Arrays, row_axes: int, bags: int | None) -> jax.Array:
    """Returns the rows that `fn` makes, or their float32 sums in this many `bags`."""
    if not given.ids.size or bags == 0:
        raise NotLocalError("nothing to read")
    is_sum = bags is not None
    dtype = _FLOAT if is_sum else given.table.dtype
    own = _compiled(fn, given, row_axes, output=dtype, accumulates=is_sum)
    rows = jax.ShapeDtypeStruct((bags or given.ids.size, *own.row_shape), dtype)
    optional = _optional(given.offsets, given.weights)
    return _call("read", rows)(
        *(given.ids, *optional, own.scalars, *given.stored, *own.vectors),
        **dict(code=own.code, sizes=own.sizes, is_sum=is_sum),
        row_axes=np.int64(row_axes),
    )


class NativeKernels(xla_cpu.CpuKernels):
    """The C++ and generated code. They fall back on XLA for dtypes such as float64."""

    def gather(self, table: jax.Array, ids: jax.Array, row_axes: int = 1) -> jax.Array:
        if not _can_copy_rows(table):
            return super().gather(table, ids, row_axes)
        row_shape = table.shape[row_axes:]
        result = jax.ShapeDtypeStruct((ids.size, *row_shape), table.dtype)
        return _call("gather", result)(table, ids).reshape(ids.shape + row_shape)

    def gather_through(self, fn: RowFn, given: Arrays, row_axes: int) -> jax.Array:
        try:
            rows = _read(fn, given, row_axes, None)
        except NotLocalError:
            return super().gather_through(fn, given, row_axes)
        return rows.reshape(given.ids.shape + rows.shape[1:])

    def scatter(self, table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
        if not _can_copy_rows(table):
            return super().scatter(table, ids, rows)
        return _call("scatter", _like(table), {0: 0})(table, ids, rows)

    def pool(self, fn: RowFn, given: Arrays) -> jax.Array:
        bags = len(given.ids if given.offsets is None else given.offsets)
        try:
            if not dtypes.is_float(given.table.dtype):
                raise NotLocalError("integers")
            return _read(fn, given, 1, bags)
        except NotLocalError:
            return super().pool(fn, given)

    def coalesce(self, given: Arrays) -> tuple[jax.Array, jax.Array]:
        gradient = given._replace(table=None, slots=(), keys=None, scalars=())
        wanted = Arrays(ids=True, values=True)
        sums = self.run_in_one_pass(xla.added, gradient, wanted, Listing(), 1)
        return (sums.ids, sums.values) if sums else super().coalesce(given)

    def run_in_one_pass(
        self, fn: RowFn, given: Arrays, wanted: Arrays, listing: Listing, row_axes: int
    ) -> Arrays | None:
        if not dtypes.is_float(given.values.dtype):
            return None
        try:
            return _step(fn, given, wanted, listing, row_axes)
        except NotLocalError:
            return None
