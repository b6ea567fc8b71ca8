"""The arrays that row operations take and give."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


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
        """Whether the bags are equally long and unweighted."""
        return self.bags is None and self.weights is None


class Listing(NamedTuple):
    """What is known of a gradient's ids while tracing.

    Attributes:
        unique: Whether no id repeats.
        num_idle: How many ids at the end have a gradient of zero, which is left out of
            the values, bags and weights.
    """

    unique: bool = False
    num_idle: int = 0


class Grouping(NamedTuple):
    """The ids of one or more gradients, end to end, sorted into runs of equal ones.

    The sorted list is cut into *pieces* of `repeats.piece_length`.

    Attributes:
        keys: The sorted ids, each table's shifted past those of the tables before it.
        order: The position of each of `keys` before the sort.
        pieces: For each piece whose first run began before it, the float32 sum of that
            run's gradients in this piece. The other rows may hold anything.
        start: Where the ids of the gradient at hand begin, before and after the sort.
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
        parts: On a mesh, the batch again, as one or more `Arrays` with `ids`, and with
            `values` or `weights`. See `split.py`.
        idle: The ids that `parts` leave out, whose gradients are zero.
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

    @property
    def stored(self) -> list[jax.Array]:
        """The table, if there is one, and the slots."""
        return jax.tree.leaves((self.table, self.slots))

    def with_values(self, values: "jax.Array | Pooled") -> "Arrays":
        pooled = values if isinstance(values, Pooled) else Pooled(values)
        return self._replace(**pooled._asdict())

    def key(self, index: int) -> jax.Array | None:
        return None if self.keys is None else self.keys[index]


# Takes the listed rows' `values`, `table` and `slots`, with the `scalars`, and returns
# new ones that are not yet rounded. Its traces are cached, so it must be hashable.
RowFn = Callable[[Arrays], Arrays]


class Mapped(NamedTuple):
    """A table that is not stored: its rows are the `values` that `fn` makes.

    Attributes:
        fn: A function that is elementwise, and keeps the type of the table.
        operands: The `table`, `slots` and `scalars` that `fn` takes.
    """

    fn: RowFn
    operands: Arrays


def per_entry(flags: jax.Array, like: jax.Array) -> jax.Array:
    """Appends axes of length 1 to `flags`, to broadcast over the rows of `like`."""
    return flags.reshape(flags.shape + (1,) * (like.ndim - flags.ndim))


def positions_of(ids: jax.Array) -> jax.Array:
    """Returns the ids that read the same rows from a flat list of a row for each id."""
    positions = jnp.arange(ids.size, dtype=ids.dtype).reshape(ids.shape)
    return jnp.where(ids >= 0, positions, -1)


def weighted(rows: jax.Array, weights: jax.Array | None) -> jax.Array:
    """Multiplies each row by its weight, unless `weights` is None."""
    return rows if weights is None else rows * per_entry(weights, rows)


def listed_only(
    ids: jax.Array, values: jax.Array, otherwise: ArrayLike = 0
) -> jax.Array:
    """Returns `values`, with `otherwise` in the rows whose id is padding."""
    otherwise = jnp.asarray(otherwise, values.dtype)
    return jnp.where(per_entry(ids >= 0, values), values, otherwise)
