"""`quantize`: making a `QuantizedTable`, with no temporary of the table's size."""

import dataclasses
import functools
import math
import numbers

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from sparse_optax._src.base import dtypes, jax_internals
from sparse_optax._src.quantized import codes as codes_lib
from sparse_optax._src.quantized.table import QuantizedTable
from sparse_optax._src.rows import dispatch, rounding
from sparse_optax._src.rows.arrays import Arrays

# How many elements of a NumPy array go to the device at once.
_HOST_PIECE = 2**20


def quantize(table: ArrayLike, bits: int = 8) -> QuantizedTable:
    """Shrinks a table to 8 or 4 bits an element, for serving.

    Each element is rounded to the nearest multiple of its row's scale, which is at most
    the row's largest magnitude over 127, or at 4 bits over 7. Zeros stay exactly zero.
    The work goes piece by piece, so it needs little memory beside the result.

    Args:
        table: A float array with one row per id, and at least two axes. A JAX array's
            rows stay on their devices. A NumPy array or memmap is read a few megabytes
            at a time. NaN or infinity raises `ValueError`; under `jit` it makes its
            whole row NaN.
        bits: 8 or 4. Each row takes 4 more bytes, for its scale.

    Returns:
        A `QuantizedTable`, which `lookup` and `embedding_bag` take in place of `table`.

    Examples:
        >>> small = so.quantize(jnp.array([[1.0, -2.0], [0.0, 0.0], [3.3, 127.0]]))
        >>> so.lookup(small, [2, 1]).tolist()
        [[3.0, 127.0], [0.0, 0.0]]
    """
    if not (isinstance(bits, numbers.Integral) and bits in (4, 8)):
        raise ValueError(
            f"quantize: bits is {bits!r}. Use the Python integer 8 or 4, which under "
            "jit must be a static argument."
        )
    table, bits = _checked(table), int(bits)
    if isinstance(table, jax.Array):
        codes, scales = encoded(table, bits)
    else:
        with jax_internals.outside_traces():
            codes, scales = _encoded_from_host(table, bits)
    if not jax_internals.is_traced(scales):
        with jax_internals.outside_traces():
            _check_finite(scales)
    dtype = jax.dtypes.canonicalize_dtype(table.dtype)
    return QuantizedTable(codes, scales, bits, table.shape[-1], dtype)


def _checked(table: object) -> jax.Array | np.ndarray:
    if not isinstance(table, jax.Array | np.ndarray):
        raise TypeError(
            f"quantize: the table is a {type(table).__name__}. Pass one JAX or NumPy "
            "array of floats; for a tree of tables, use jax.tree.map."
        )
    if not dtypes.is_float(table.dtype):
        raise TypeError(
            f"quantize: the table has dtype {table.dtype}. Pass real floats: float32, "
            "float64, bfloat16 or float16."
        )
    if table.ndim < 2:
        raise ValueError(
            f"quantize: the table has shape {table.shape}, but needs rows and columns. "
            "Leave a vector as it is, since a scale for each number would enlarge it."
        )
    return table


@dataclasses.dataclass(frozen=True)
class _Encode:
    bits: int

    def __call__(self, site: dispatch.Site, given: Arrays) -> Arrays:
        shard, width = site.shard, given.table.shape[-1]
        is_split = any(shard.column_axes[given.table.ndim - 2 :])
        if self.bits == 4 and is_split and width % 2:
            raise ValueError(
                "quantize: at 4 bits two columns share a byte, but each device holds "
                f"an odd number of them, {width}. Shard the table by row."
            )

        def encode(rows: jax.Array, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
            noise = None
            if given.keys is not None:
                ids += shard.first_row(given.table)
                noise = rounding.noise_for(rows, given.keys, ids, shard)
            return codes_lib.encoded(rows, self.bits, shard.column_mesh_axes, noise)

        codes, scales = site.kernels.map_rows(encode, given.table)
        return Arrays(codes, (scales,))


@jax.jit(static_argnums=1)
def encoded(
    table: jax.Array, bits: int, key: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """Returns a table's codes and scales. A uint32 `key` rounds them stochastically."""
    result = dispatch.run(_Encode(bits), Arrays(table, keys=key), Arrays(True, (True,)))
    return result.table, *result.slots


def _encoded_from_host(table: np.ndarray, bits: int) -> tuple[jax.Array, jax.Array]:
    like = jax.ShapeDtypeStruct(table.shape, jnp.float32)
    types = jax.eval_shape(functools.partial(codes_lib.encoded, bits=bits), like)
    results = tuple(jnp.zeros(x.shape, x.dtype) for x in types)
    count = len(table)
    length = max(min(_HOST_PIECE // max(math.prod(table.shape[1:]), 1), count), 1)
    for start in range(0, count, length):
        # The last piece overlaps the one before, so that all have one shape to compile.
        start = min(start, count - length)
        piece = np.asarray(table[start : start + length])
        # Wait for each piece, or they would queue up in memory.
        results = jax.block_until_ready(_with_piece(results, piece, start, bits))
    return results[0], results[1]


@jax.jit(static_argnums=3, donate_argnums=0)
def _with_piece(results: tuple, piece: jax.Array, start: int, bits: int) -> tuple:
    put = lambda x, own: jax.lax.dynamic_update_slice_in_dim(x, own, start, 0)
    return tuple(map(put, results, encoded(piece, bits)))


def _check_finite(scales: jax.Array) -> None:
    is_bad = jnp.isnan(scales)
    if count := int(is_bad.sum()):
        raise ValueError(
            f"quantize: the table has NaN or infinity (as float32) in {count} of its "
            f"rows, first in row {int(is_bad.argmax())}. Reset those rows, or replace "
            "the values with jnp.nan_to_num."
        )
