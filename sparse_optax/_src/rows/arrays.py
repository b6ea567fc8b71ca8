"""The arrays that row operations take and give."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sparse_optax._src.base import dtypes
from sparse_optax._src.base.jax_internals import Aval, ShapedArray


class Pooled(NamedTuple):
    """The gradient of sums of rows (*bags*), stored once per bag, not once per id.

    Attributes:
        values: One row for each bag.
        bags: For each id, the index of its bag. If None, the bags are equally long
            runs of consecutive ids.
        weights: For each id, a factor for its bag's row, in the dtype of `values`.
    """

    values: Any
    bags: Any = None
    weights: Any = None

    @property
    def is_plain(self) -> bool:
        return self.bags is None and self.weights is None


class Listing(NamedTuple):
    """What is known about a gradient's ids while tracing.

    Attributes:
        unique: Whether no id repeats.
        num_idle: How many of the last ids have a zero gradient. These *idle* ids have
            no entries in the gradient's values, bags and weights.
    """

    unique: bool = False
    num_idle: int = 0


class Grouping(NamedTuple):
    """The joined ids of one or more gradients, sorted into *runs* of equal ids.

    The sorted list is cut into *pieces*, each `repeats.piece_length` ids long.

    Attributes:
        keys: The sorted ids. Each table's ids are offset, so that tables do not mix.
        order: The position of each of `keys` before the sort.
        pieces: A row for each piece. If a run continues into the piece, the row is the
            float32 sum of that run's gradients in the piece. Otherwise it is undefined.
        start: Where this gradient's ids begin in the joined list, sorted or not.
    """

    keys: Any
    order: Any
    pieces: Any = None
    start: Any = 0


class Arrays(NamedTuple):
    """The operands or the results of a row operation. Most fields are usually unset.

    Attributes:
        table: The parameters, or any other array whose rows the ids select.
        slots: The table's state, with a row or one number for each of its rows.
        ids: int32 in `[-1, rows)`, where -1 is padding.
        values: A row for each id. In operands, they may be `Pooled`.
        keys: Keys for 16-bit rounding: one for the table, then one for each slot.
        scalars: Hyperparameters.
        bags: See `Pooled`.
        weights: See `Pooled`. For `ops.pool`, what each id's row is multiplied by.
        offsets: For `ops.pool`, where in `ids` each bag starts. As a result of
            `ops.sum_repeats`, where each id is first listed.
        grouping: The `Grouping` of the ids, if a shared sort has made it already.
        parts: On a mesh, the same batch still split between devices (see `split.py`).
            Each part is an `Arrays` with `ids`, and with `values` or `weights`.
        idle: Ids with a zero gradient, which are in `ids` but not in `parts`.
        columns: For a `RowFn` in a routine, the index of each element in its row.
    """

    table: Any = None
    slots: Any = ()
    ids: Any = None
    values: Any = None
    keys: Any = None
    scalars: Any = ()
    bags: Any = None
    weights: Any = None
    offsets: Any = None
    grouping: Any = None
    parts: Any = ()
    idle: Any = None
    columns: Any = None

    @property
    def stored(self) -> list[jax.Array]:
        return jax.tree.leaves((self.table, self.slots))

    def with_values(self, values: "jax.Array | Pooled") -> "Arrays":
        pooled = values if isinstance(values, Pooled) else Pooled(values)
        return self._replace(**pooled._asdict())

    def key(self, index: int) -> jax.Array | None:
        return None if self.keys is None else self.keys[index]


# Maps the listed rows' `values`, `table` and `slots`, and the `scalars`, to new rows
# that are not yet rounded. It must be hashable, because its traces are cached.
RowFn = Callable[[Arrays], Arrays]


class Mapped(NamedTuple):
    """A table that is computed on demand: its rows are `fn(rows of operands).values`.

    Attributes:
        fn: A function that is elementwise. It keeps the type of a float table. A table
            of integers holds *codes*, from which it may make rows of any type.
        operands: The `table`, `slots` and `scalars` that `fn` takes.
    """

    fn: RowFn
    operands: Arrays

    def type(self, row_axes: int = 1) -> Aval:
        """Returns the type of the computed table. The operands may be types too."""
        table = _type_of(self.operands.table)
        if dtypes.is_inexact(table.dtype):
            return table
        like = lambda x, shape: jax.ShapeDtypeStruct(shape, _type_of(x).dtype)
        rows_of = lambda x: like(x, (2, *x.shape[row_axes:]))
        slots = jax.tree.map(rows_of, self.operands.slots)
        scalars = jax.tree.map(lambda x: like(x, jnp.shape(x)), self.operands.scalars)
        given = Arrays(rows_of(table), slots, scalars=scalars)
        rows = jax.eval_shape(self.fn, given).values
        shape = (*table.shape[:row_axes], *rows.shape[1:])
        return table.update(shape=shape, dtype=rows.dtype)


def _type_of(x: Any) -> Aval:
    is_type = isinstance(x, ShapedArray | jax.ShapeDtypeStruct)
    return x if is_type else jax.typeof(x)


def per_entry(flags: jax.Array, like: jax.Array) -> jax.Array:
    """Appends axes of length 1 to `flags`, to broadcast over the rows of `like`."""
    return flags.reshape(flags.shape + (1,) * (like.ndim - flags.ndim))


def positions_of(ids: jax.Array) -> jax.Array:
    """Replaces each id with its position in `ids.ravel()`. Padding stays -1."""
    positions = jnp.arange(ids.size, dtype=ids.dtype).reshape(ids.shape)
    return jnp.where(ids >= 0, positions, -1)


def weighted(rows: jax.Array, weights: jax.Array | None) -> jax.Array:
    return rows if weights is None else rows * per_entry(weights, rows)


def listed_only(
    ids: jax.Array, values: jax.Array, otherwise: ArrayLike = 0
) -> jax.Array:
    otherwise = jnp.asarray(otherwise, values.dtype)
    return jnp.where(per_entry(ids >= 0, values), values, otherwise)
