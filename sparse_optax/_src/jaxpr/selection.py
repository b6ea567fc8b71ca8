"""A list of rows of an array, where any of its axes may number the rows."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sparse_optax._src.base import ids as ids_lib
from sparse_optax._src.base.aliases import Shape

Axes = tuple[int, ...]

# An array's last axis usually holds columns. It is taken to number rows only if it is
# at least this many times as long as each earlier axis, as in a stack of bias vectors.
_LAST_AXIS_RATIO = 4


def main_axis(shape: Shape, axes: Sequence[int]) -> int:
    """Guesses which of `axes` the user's ids index: roughly, the longest one."""
    weight = lambda a: shape[a] / (_LAST_AXIS_RATIO if a == len(shape) - 1 else 1)
    return max(axes, key=lambda axis: (weight(axis), axis))


def may_number_rows(shape: Shape, axis: int) -> bool:
    """Whether indexing a parameter along `axis` picks rows, rather than columns."""
    return main_axis(shape, range(axis + 1)) == axis


def without(shape: Sequence[object], axes: Sequence[int]) -> tuple:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


@dataclasses.dataclass(frozen=True, eq=False)
class Selection:
    """Some rows of an array of `shape`.

    Attributes:
        axes: The axes that number the rows, in order.
        ids: An int32 vector of row-major flat indices over `axes`. Padding is -1.
        is_mostly_padding: A hint that most ids are -1, as when a lookup in a
            concatenation becomes one lookup in each of its many operands.
    """

    shape: Shape
    axes: Axes
    ids: jax.Array
    is_mostly_padding: bool = False

    @classmethod
    def at(
        cls, shape: Shape, indices: Mapping[int, jax.Array], listed: ArrayLike = True
    ) -> Self:
        """Selects rows by one index per axis. Ids are -1 where `listed` is False."""
        axes = tuple(sorted(indices))
        ids = ids_lib.ravel([indices[a] for a in axes], [shape[a] for a in axes])
        return cls(shape, axes, ids if listed is True else jnp.where(listed, ids, -1))

    @property
    def row_dims(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.axes)

    @property
    def num_rows(self) -> int:
        return math.prod(self.row_dims)

    @property
    def values_shape(self) -> Shape:
        return self.ids.size, *without(self.shape, self.axes)

    @property
    def is_short(self) -> bool:
        """Whether there are fewer ids than rows, so that using the list saves work."""
        count = self.ids.size
        return jax.export.is_symbolic_dim(count) or count < self.num_rows

    def indices(self) -> dict[int, jax.Array]:
        indices = ids_lib.unravel(self.ids, self.row_dims)
        return dict(zip(self.axes, indices, strict=True))

    def without_unit_axes(self) -> Self:
        """Drops the axes of length 1 from `axes`, which leaves the ids unchanged."""
        axes = tuple(axis for axis in self.axes if self.shape[axis] != 1)
        return dataclasses.replace(self, axes=axes or self.axes)

    def with_unit_axes(self) -> Self:
        units = (axis for axis in range(self.axes[-1]) if self.shape[axis] == 1)
        return dataclasses.replace(self, axes=tuple(sorted({*self.axes, *units})))

    def carried(
        self, shape: Shape, axes: Mapping[int, int], shifts: Mapping[int, Callable]
    ) -> "Selection":
        """Maps these rows into an array of `shape`, where axis `a` becomes `axes[a]`.

        If given, `shifts[a]` maps each index on axis `a` to its new index, or to -1.
        """
        new = tuple(axes[axis] for axis in self.axes if axis in axes)
        if not shifts and len(new) == len(self.axes) and list(new) == sorted(new):
            # Keep the same `ids` object, so that `values.sum_of` sees equal ids.
            return Selection(shape, new, self.ids)
        own = self.indices()
        moved = {axes[a]: shifts[a](own[a]) if a in shifts else own[a] for a in axes}
        return Selection.at(shape, moved, self.ids >= 0)

    def refined(self, axes: Axes) -> "Selection":
        """Splits each row into smaller rows. `axes` must include `self.axes`."""
        if axes == self.axes:
            return self
        extra = [axis for axis in axes if axis not in self.axes]
        sizes = [self.shape[axis] for axis in extra]
        parts = ids_lib.unravel(jnp.arange(math.prod(sizes), dtype=jnp.int32), sizes)
        indices = {axis: index[:, None] for axis, index in self.indices().items()}
        indices |= {axis: part[None] for axis, part in zip(extra, parts, strict=True)}
        grid = Selection.at(self.shape, indices, self.ids[:, None] >= 0)
        return Selection(self.shape, axes, grid.ids.ravel())

    def positions_of(self, axes: Sequence[int]) -> list[int]:
        """Returns where `axes` lie in `values_shape`. Row axes are skipped."""
        rest = without(range(len(self.shape)), self.axes)
        return [1 + rest.index(axis) for axis in axes if axis in rest]

    def refine(self, values: jax.Array, axes: Axes) -> jax.Array:
        """Splits `values`, one row for each id, into the rows of `refined(axes)`."""
        moved = self.positions_of(axes)
        values = jnp.moveaxis(values, moved, range(1, 1 + len(moved)))
        return jax.lax.collapse(values, 0, 1 + len(moved))

    def unrefine(self, values: jax.Array, axes: Axes) -> jax.Array:
        """Joins `values`, the rows of `refined(axes)`, into one row for each id."""
        moved = self.positions_of(axes)
        sizes = [self.values_shape[position] for position in moved]
        values = values.reshape(self.ids.size, *sizes, *values.shape[1:])
        return jnp.moveaxis(values, range(1, 1 + len(moved)), moved)
