"""The kernels as calls into `handlers.cc`."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sparse_optax._src.base import dtypes
from sparse_optax._src.rows.arrays import Arrays, Listing, Mapped, RowFn
from sparse_optax._src.rows.backends import generated, xla, xla_cpu
from sparse_optax._src.rows.backends.generated import FLOAT
from sparse_optax._src.rows.backends.native import library, machine_code
from sparse_optax._src.rows.compiler import cpu_loop
from sparse_optax._src.rows.programs.program import NotLocalError


def _can_copy_rows(x: jax.Array) -> bool:
    has_whole_bytes = x.dtype.itemsize > 1 or dtypes.is_8_bit_integer(x.dtype)
    return jnp.issubdtype(x.dtype, jnp.number) and has_whole_bytes


def _optional(integers: jax.Array | None, weights: jax.Array | None) -> tuple:
    """Replaces each None with a scalar, which tells a kernel that it has no array."""
    return (
        np.int32(0) if integers is None else integers,
        np.float32(0) if weights is None else weights.astype(jnp.float32),
    )


_source_of = functools.lru_cache(64)(cpu_loop.source_of)


class _Compiled(NamedTuple):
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
    in_bags: bool = False,
) -> _Compiled:
    """Compiles `routine.trace` of these arguments. May raise `NotLocalError`."""
    gradient = jax.tree.leaves(given.values)
    stored_dtypes = output, *(x.dtype for x in (*gradient, *given.stored))
    has_float16 = any(x == jnp.float16 for x in stored_dtypes)
    if has_float16 and not machine_code.host().converts_float16:
        raise NotLocalError("float16")
    own, scalars, vectors, row_shape = generated.traced(
        fn, given, row_axes, written, output, accumulates
    )
    source = _source_of(own, machine_code.host().lanes, in_bags)
    bytes_of = lambda shape, dtype: np.prod(shape, dtype=int) * dtype.itemsize
    sizes = [
        *(source.scratch_bytes, source.entries_ahead),
        *(len(own.program.shared_by("shared")), len(vectors)),
        sum(bytes_of(x.shape[1:], x.dtype) for x in gradient),
        0 if output is None else bytes_of(row_shape, output),
        *(bytes_of(x.shape[row_axes:], x.dtype) for x in given.stored),
    ]
    code = library.registered().code.packed(source.text)
    return _Compiled(code, np.array(sizes, np.int64), scalars, vectors, row_shape)


def _call(name: str, results: Any, aliases: dict[int, int] | None = None) -> Any:
    return jax.ffi.ffi_call(library.target(name), results, input_output_aliases=aliases)


def _read(fn: RowFn, given: Arrays, row_axes: int, bags: int | None) -> jax.Array:
    """Returns `fn` of each listed row, or if `bags` is a count, their sum per bag."""
    if not given.ids.size:
        raise NotLocalError("nothing to read")
    is_sum = bags is not None
    dtype = FLOAT if is_sum else Mapped(fn, given).type(row_axes).dtype
    own = _compiled(
        fn, given, row_axes, output=dtype, accumulates=is_sum, in_bags=is_sum
    )
    rows = jax.ShapeDtypeStruct((bags or given.ids.size, *own.row_shape), dtype)
    optional = _optional(given.offsets, given.weights)
    return _call("read", rows)(
        *(given.ids, *optional, own.scalars, *given.stored, *own.vectors),
        **dict(code=own.code, sizes=own.sizes, is_sum=is_sum),
        row_axes=np.int64(row_axes),
    )


class NativeKernels(generated.GeneratedKernels, xla_cpu.CpuKernels):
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
        return _call("scatter", generated.like(table), {0: 0})(table, ids, rows)

    def _pool(self, fn: RowFn, given: Arrays, num_bags: int) -> jax.Array:
        return _read(fn, given, 1, num_bags)

    def _step(
        self, fn: RowFn, given: Arrays, wanted: Arrays, listing: Listing, row_axes: int
    ) -> Arrays:
        results = generated.StepResults.of(given, wanted)
        rule = _compiled(fn, given, row_axes, results.written, results.output)
        adding = dict(sum_code="", sum_sizes=rule.sizes)
        if not listing.unique:
            gradient = Arrays(given.values, weights=given.weights)
            sums = _compiled(xla.as_stored, gradient, 1, output=FLOAT, accumulates=True)
            adding = dict(sum_code=sums.code, sum_sizes=sums.sizes)

        optional = _optional(given.bags, given.weights)
        first = [given.ids, given.values, *optional, rule.scalars]
        types = results.types(given, rule.row_shape)
        new = _call("step", types, results.aliases(len(first)))(
            *(*first, *given.stored, *rule.vectors),
            **dict(code=rule.code, sizes=rule.sizes, **adding),
            first_written=np.int64(results.written.start),
            num_idle=np.int64(listing.num_idle),
            emits=results.emits,
            row_axes=np.int64(row_axes),
        )
        return results.as_arrays(new)
