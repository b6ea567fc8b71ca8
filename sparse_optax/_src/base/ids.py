"""Checking ids, and numbering the rows of a stack of tables."""

import numbers
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from sparse_optax._src.base import columns, jax_internals
from sparse_optax._src.base.aliases import IdsLike, Size

MAX_ROWS = 2**31 - 1
_RAW_IDS = "For hashes and other raw ids, see sparse_optax.as_keys and Vocabulary."
_OUT_OF_RANGE = (
    "sparse_optax: id {} is out of range for a table of {} rows. Ids must be below "
    "num_rows; use a negative id for padding. " + _RAW_IDS
)


def as_integers(ids: IdsLike, what: str) -> jax.Array | np.ndarray:
    """Returns an integer array, with -1 for missing ids. Host ids stay in NumPy."""
    is_plain = type(ids) is np.ndarray and ids.dtype != object
    if not (is_plain or isinstance(ids, jax.Array)):
        ids = jnp.asarray(ids) if jax_internals.is_traced(ids) else _read(ids, what)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise _not_integers(what, f"dtype {ids.dtype}")
    return ids


def _read(x: IdsLike, what: str) -> np.ndarray:
    values, is_given = columns.read(x, what)
    if values.dtype.kind not in "iu":
        for kind in set(map(type, values)):
            if kind is bool or not issubclass(kind, numbers.Integral):
                raise _not_integers(what, f"an entry of type {kind.__name__}")
    for end in (values.min(), values.max()) if values.size else ():
        if not -(2**63) <= end < 2**63:
            raise IndexError(f"{what}: {end} is out of range for any table. {_RAW_IDS}")
    ids = np.full(is_given.shape, -1, np.int64)
    ids[is_given] = values
    return ids


def _not_integers(what: str, found: str) -> TypeError:
    return TypeError(
        f"{what} must be integers, but have {found}. Keep ids in an integer dtype "
        f"throughout: float32 cannot tell ids apart above 2^24. {_RAW_IDS}"
    )


def as_operand(size: Size, ids: jax.Array | np.ndarray) -> Size:
    """Returns a table's `size` as a run-time value, for arithmetic with its `ids`.

    On the CPU, XLA compiles a separate kernel for each constant size. In a model with
    many tables of different lengths, those kernels would take most of the compile time.
    """
    is_plain = isinstance(size, int) and size <= MAX_ROWS and ids.dtype == jnp.int32
    if not (is_plain and jax_internals.is_traced(ids)):
        return size
    if jax.default_backend() != "cpu" or jax.typeof(ids).sharding.mesh.size > 1:
        return size
    # XLA folds a scalar or uniform array into a constant despite the barrier, so the
    # array holds a second, different number.
    return jax.lax.optimization_barrier(np.array([size, -1], np.int32))[0]


def pad_out_of_range(ids: jax.Array | np.ndarray, num_rows: int) -> jax.Array:
    """Returns `ids` as int32, with -1 for any id outside `[0, num_rows)`."""
    xp = jnp if isinstance(ids, jax.Array) else np
    ids = ids.astype(np.int32) if ids.dtype.itemsize < 4 else ids
    inside = (ids >= 0) & (ids < as_operand(num_rows, ids))
    return jnp.asarray(xp.where(inside, ids.astype(np.int32), np.int32(-1)))


def checked(ids: jax.Array | np.ndarray, num_rows: int) -> jax.Array:
    """Returns `ids` as int32, with -1 for padding. Raises if an id is too large.

    Traced ids raise only under `checkify`. Without it, too large an id becomes -1.
    """

    def report(require: Callable, ids: jax.Array) -> None:
        largest = ids.max().astype(jnp.int32 if ids.dtype.itemsize < 4 else ids.dtype)
        require(largest < num_rows, _OUT_OF_RANGE.format("{}", num_rows), largest)

    if ids.size != 0 and jax_internals.is_traced(ids):
        jax_internals.check_under_checkify(report, ids)
    elif ids.size != 0:
        with jax.ensure_compile_time_eval():
            largest = int(ids.max())
        if largest >= num_rows:
            raise IndexError(_OUT_OF_RANGE.format(largest, num_rows))
    return pad_out_of_range(ids, num_rows)


def unravel(ids: jax.Array, row_dims: Sequence[int]) -> tuple[jax.Array, ...]:
    """Splits ids into one index per axis. Padding gets a negative first index."""
    inner = []
    for size in row_dims[:0:-1]:
        ids, index = jnp.divmod(ids, size)
        inner.append(index)
    return ids, *inner[::-1]


def ravel(indices: Sequence[jax.Array], row_dims: Sequence[int]) -> jax.Array:
    """Joins one index per axis into flat ids. An index out of range gives -1."""
    ids = indices[0]
    inside = (ids >= 0) & (ids < as_operand(row_dims[0], ids))
    for index, size in zip(indices[1:], row_dims[1:], strict=True):
        ids, inside = ids * size + index, inside & (index >= 0) & (index < size)
    return jnp.where(inside, ids, -1)


def subdivided(ids: jax.Array, parts: int) -> jax.Array:
    """Cuts each listed row into `parts` shorter rows, and returns their ids."""
    fine = ids[:, None] * parts + jnp.arange(parts, dtype=ids.dtype)[None]
    return jnp.where(ids[:, None] >= 0, fine, -1).ravel()


def padded_to_power_of_two(ids: np.ndarray) -> np.ndarray:
    """Appends at least one -1, so that few lengths occur: each one compiles anew."""
    return np.pad(ids, (0, 2 ** len(ids).bit_length() - len(ids)), constant_values=-1)
