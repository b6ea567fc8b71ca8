"""The stand-ins that the interpreter holds in place of arrays.

Each can build the array that it stands for, so an equation that no evaluator
understands still gets the right operands. The stand-ins in this file build the array
only on demand, while those in `dense_values.py` hold one already.
"""

import abc
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sparse_optax._src.base import dtypes, jax_internals
from sparse_optax._src.base.aliases import Shape
from sparse_optax._src.base.jax_internals import Aval, Eqn
from sparse_optax._src.jaxpr import accesses, selection
from sparse_optax._src.jaxpr.selection import Axes, Selection
from sparse_optax._src.rows import ops, placement
from sparse_optax._src.rows.arrays import Arrays, listed_only
from sparse_optax._src.sparse import entries as entries_lib
from sparse_optax._src.sparse import sparse_grad
from sparse_optax._src.sparse.entries import Entries, Known, common_stamp
from sparse_optax._src.sparse.sparse_grad import SparseGrad


class Symbolic(abc.ABC):
    @abc.abstractmethod
    def dense(self) -> jax.Array:
        """Returns the ordinary array that this stand-in represents."""


# What a variable of the interpreter holds: an array, or a stand-in for one. As in any
# jaxpr, a constant may be a NumPy array or a number, and is used like a `jax.Array`.
Value: TypeAlias = jax.Array | Symbolic


def dense(value: Value) -> jax.Array:
    return value.dense() if isinstance(value, Symbolic) else value


def is_numeric(aval: Aval) -> bool:
    return isinstance(aval, jax_internals.ShapedArray) and (
        dtypes.is_inexact(aval.dtype) or getattr(aval.dtype, "kind", "V") in "biu"
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Uniform(Symbolic):
    """An array of equal elements, or a scalar that is known while tracing.

    Attributes:
        scalar: The element, which may be traced.
        constant: The element as a NumPy scalar, if it is known.
        origin: The equation that made the array.
        is_junk: Whether the array is a placeholder from JAX, which nothing reads.
    """

    aval: Aval
    scalar: Any
    constant: Any = None
    origin: Eqn | None = None
    is_junk: bool = False

    def dense(self) -> jax.Array:
        if not self.aval.ndim:
            return self.scalar
        with placement.on_mesh_of(self.aval):
            scalar = placement.sharded(self.scalar, self.aval)
            return placement.like(jax.lax.broadcast(scalar, self.aval.shape), self.aval)


def filled(aval: Aval, constant: ArrayLike, origin: Eqn | None = None) -> Uniform:
    constant = np.asarray(constant).astype(aval.dtype)
    return Uniform(aval, constant, constant, origin)


def is_zero(value: object) -> bool:
    return isinstance(value, Uniform) and bool(value.constant == 0)


@dataclasses.dataclass(frozen=True, eq=False)
class Sparse(Symbolic):
    """A float array that is zero but for the listed rows. Repeats are summed.

    Attributes:
        entries: The listed rows, with `axes` moved to the front. Their values have
            the dtype of `aval` or, if they come from one of our stages, a wider one.
        axes: The axes that number the rows, as in `Selection`.
        leak: Where the gradient behind these values turned dense, if it did.
        target: The 16-bit table that this update is for, or None.
        summands: The terms that sum to this array, if some cover only parts of rows.
        is_gradient: Whether skipped rows stay zero even if multiplied by NaN, so that
            an optimizer can skip them. If False, `0 * NaN` is NaN as usual.
    """

    aval: Aval
    entries: Entries
    is_gradient: bool = True
    target: Any = None
    axes: tuple[int, ...] = (0,)
    leak: "Leak | None" = None
    # `dataclasses.replace` resets both fields below, since new entries make them stale.
    summands: "Summands | None" = dataclasses.field(default=None, init=False)
    _summed: list = dataclasses.field(default_factory=list, init=False, repr=False)

    @classmethod
    def of(
        cls,
        aval: Aval,
        ids: jax.Array,
        values: jax.Array,
        known: Known | None = None,
        stamp: jax.Array | None = None,
        axes: Axes = (0,),
        **fields: Any,
    ) -> Self:
        row_dims = tuple(aval.shape[axis] for axis in axes)
        listed = Entries(ids, values, row_dims, stamp, known or Known())
        return cls(aval, listed, axes=axes, **fields)

    @property
    def ids(self) -> jax.Array:
        return self.entries.ids

    @property
    def values(self) -> jax.Array:
        return self.entries.values

    @property
    def known(self) -> Known:
        return self.entries.known

    @property
    def stamp(self) -> jax.Array | None:
        return self.entries.stamp

    def replaced(self, **changes: Any) -> "Sparse":
        listed = dataclasses.replace(self.entries, **changes)
        return dataclasses.replace(self, entries=listed)

    def with_parts(self, parts: Iterable[Arrays]) -> "Sparse":
        rows = dataclasses.replace(self, entries=self.entries.with_parts(parts))
        return rows.with_summands(self.summands)

    def with_summands(self, summands: "Summands | None") -> "Sparse":
        rows = dataclasses.replace(self)
        object.__setattr__(rows, "summands", summands)
        return rows

    @property
    def selection(self) -> Selection:
        return Selection(self.aval.shape, self.axes, self.ids)

    def dense(self) -> jax.Array:
        zeros = filled(self.aval, 0).dense()
        with placement.on_mesh_of(self.aval):
            rows = self.over(tuple(range(self.axes[-1] + 1)))
            total = ops.add(zeros, rows.ids, rows.values, unique=rows.known.unique)
            return placement.like(total, self.aval)

    def over(self, axes: tuple[int, ...]) -> "Sparse":
        """Splits each row into smaller rows, numbered by a superset of `self.axes`."""
        if axes == self.axes:
            return self
        entries = self.selection.refine(placement.sharded(self.values, self.aval), axes)
        entries = placement.like_rows_of(entries, self.aval, axes)
        ids = self.selection.refined(axes).ids
        return derived([self], self.aval, ids, entries, axes, unique=self.known.unique)

    @property
    def has_rows_of_a_table(self) -> bool:
        main = selection.main_axis(self.aval.shape, self.axes)
        return selection.may_number_rows(self.aval.shape, main)

    def over_leading_axes(self) -> "Sparse":
        """Renumbers the rows over the array's leading axes, as `SparseGrad` needs."""
        shape, rows = self.aval.shape, self
        main = selection.main_axis(shape, self.axes)
        if main != self.axes[-1]:
            indices = self.selection.indices()
            axes = self.axes[: self.axes.index(main) + 1]
            parts = [1 if a in self.axes else size for a, size in enumerate(shape)]
            window = selection.without(parts, axes)
            windows = self.values.reshape(self.ids.size, *window)
            entries = accesses.pasted(windows, indices, shape, axes)
            entries = placement.like_rows_of(entries, self.aval, axes)
            ids = self.selection.carried(shape, {a: a for a in axes}, {}).ids
            rows = derived([self], self.aval, ids, entries, axes)
        return rows.over(tuple(range(main + 1)))

    @property
    def is_compact(self) -> bool:
        return self.known.unique and self.ids.size == self.selection.num_rows

    def compacted(self) -> "Sparse":
        """Sums repeated ids if there are more ids than rows, to shorten the list."""
        if self.selection.is_short or self.ids.size == self.selection.num_rows:
            return self
        count, dtype = self.selection.num_rows, self.values.dtype
        none = placement.sharded(jnp.full(count, -1, jnp.int32), self.aval)
        ids = none.at[self.ids].set(self.ids, mode="drop", wrap_negative_indices=False)
        summed = self.coalesced()
        zeros = jnp.zeros_like(summed.values, shape=(count, *self.values.shape[1:]))
        entries = ops.scatter(zeros, summed.ids, summed.values).astype(dtype)
        return derived([self], self.aval, ids, entries, unique=True)

    def as_sparse_grad(self) -> SparseGrad:
        update = sparse_grad.from_entries(self.over_leading_axes().entries)
        return sparse_grad.for_table(update, self.target)

    def as_shown(self) -> "Sparse":
        """Rounds this update as adding it to its 16-bit table, `target`, would."""
        if self.target is None:
            return self
        rows = self.over_leading_axes().coalesced()
        shown = rows.as_sparse_grad().values
        return Sparse.of(self.aval, rows.ids, shown, axes=rows.axes)

    def coalesced(self) -> "Sparse":
        rows = self.coalesced_if_free()
        if rows.known.unique:
            return rows
        summed = self.entries.coalesced()
        sums = summed.values.astype(self.values.dtype)
        rows = derived([self], self.aval, summed.ids, sums, unique=True)
        self._summed[:] = jax_internals.current_trace(), rows
        return rows

    def coalesced_if_free(self) -> "Sparse":
        if self._summed and self._summed[0] == jax_internals.current_trace():
            return self._summed[1]
        return self

    def map(self, fn: Callable, aval: Aval) -> "Sparse":
        """Applies `fn`, which must be linear and treat all rows alike, to each row."""
        pooled, unique = self.known.pooled, self.known.unique
        if pooled is not None:
            stays = aval.dtype == self.aval.dtype and aval.sharding.mesh.empty
            is_kept = pooled.is_plain or stays
            pooled = pooled._replace(values=fn(pooled.values)) if is_kept else None
        mapped = fn(self.values)
        return derived([self], aval, self.ids, mapped, unique=unique, pooled=pooled)

    def padded(self, count: int) -> "Sparse":
        extra = count - self.ids.size
        if extra == 0:
            return self
        longer, unique = self.entries.padded(extra), self.known.unique
        return derived([self], self.aval, longer.ids, longer.values, unique=unique)


class Pieces(NamedTuple):
    """The gradients of lookups of parts of the same rows, like `t[ids, j]` for each j.

    The first two axes of every field are `(lookups, ids)`.

    Attributes:
        ids: The same for all lookups, except that any of them may have padding.
        corners: Where each part begins, along each axis of a row.
        windows: The gradient of each part.
    """

    ids: jax.Array
    corners: jax.Array
    windows: jax.Array

    def joined(self, other: "Pieces") -> "Pieces":
        return jax.tree.map(lambda *both: jnp.concatenate(both), self, other)

    def rows(self, row_shape: Shape) -> tuple[jax.Array, jax.Array]:
        """Returns the ids, and each id's `windows` added into one row of zeros."""
        axes = tuple(range(len(row_shape)))
        numbers = jax.lax.ScatterDimensionNumbers(tuple(1 + a for a in axes), (), axes)

        def row(ids: jax.Array, corners: jax.Array, windows: jax.Array) -> jax.Array:
            wide = listed_only(ids, dtypes.widen(windows))
            zeros = jnp.zeros_like(wide, shape=row_shape)
            return jax.lax.scatter_add(zeros, corners, wide, numbers)

        return self.ids.max(0), jax.vmap(row, 1)(*self).astype(self.windows.dtype)


class Summands(NamedTuple):
    """A gradient's terms: `pieces` cover parts of rows, and `others` whole rows."""

    pieces: dict[Hashable, Pieces]
    others: tuple[Sparse, ...] = ()


def of_summands(like: Sparse, terms: Sequence[Summands]) -> Sparse:
    """Sums `terms`. Lookups of the same ids are merged, so those are listed once."""
    pieces: dict[Hashable, Pieces] = {}
    for key, new in (item for term in terms for item in term.pieces.items()):
        pieces[key] = pieces[key].joined(new) if key in pieces else new
    others = tuple(rows for term in terms for rows in term.others)
    row_shape = like.values.shape[1:]
    merged = [derived([like], like.aval, *x.rows(row_shape)) for x in pieces.values()]
    total = concatenate(like.aval, *merged, *others)
    return total.with_summands(Summands(pieces, others))


def is_sparse(value: object) -> bool:
    return isinstance(value, Sparse) or is_zero(value)


def no_rows(aval: Aval, axes: tuple[int, ...] = (0,)) -> Sparse:
    ids = placement.sharded(jnp.zeros(0, jnp.int32), aval)
    values = jnp.zeros((0, *selection.without(aval.shape, axes)), aval.dtype)
    values = placement.like_rows_of(values, aval, axes)
    return Sparse.of(aval, ids, values, Known(unique=True), axes=axes)


def derived(
    sources: Sequence[Sparse],
    aval: Aval,
    ids: jax.Array,
    values: jax.Array,
    axes: Axes | None = None,
    **facts: Any,
) -> Sparse:
    """Builds a `Sparse` that inherits stamp, target, leak and so on from `sources`."""
    stamp = common_stamp(*(source.stamp for source in sources))
    is_gradient = all(source.is_gradient for source in sources)
    targets = (x.target for x in sources if x.target is not None)
    target = next((x for x in targets if x.shape == aval.shape), None)
    leak = next((x.leak for x in sources if x.leak), None)
    known, axes = Known(**facts), axes or sources[0].axes
    inherited = dict(is_gradient=is_gradient, target=target, leak=leak)
    return Sparse.of(aval, ids, values, known, stamp, axes, **inherited)


def concatenate(aval: Aval, *terms: Sparse) -> Sparse:
    """Sums `terms` by joining their lists of rows. They must have the same `axes`."""
    joined = entries_lib.concatenate(*(rows.entries for rows in terms))
    rows = derived(terms, aval, joined.ids, joined.values, pooled=joined.known.pooled)
    return rows.with_parts(joined.noted_parts)


def sum_of(aval: Aval, *terms: Sparse) -> Sparse | None:
    """Sums `terms`, or returns None if some list rows and others list columns."""
    first = terms[0]
    if len(terms) == 1:
        return first
    if any(x.summands for x in terms) and len({x.axes for x in terms}) == 1:
        like = derived(terms, aval, first.ids, first.values)
        return of_summands(like, [x.summands or Summands({}, (x,)) for x in terms])
    if len({(id(x.ids), x.selection.without_unit_axes().axes) for x in terms}) == 1:
        total: Any = sum(x.values.reshape(first.values.shape) for x in terms)
        is_unique = all(x.known.unique for x in terms)
        return derived(terms, aval, first.ids, total, unique=is_unique)
    longest = max((set(x.axes) for x in terms), key=len)
    if not all(set(x.selection.without_unit_axes().axes) <= longest for x in terms):
        return None
    axes = tuple(sorted({axis for x in terms for axis in x.axes}))
    return concatenate(aval, *(x.over(axes) for x in terms))


@dataclasses.dataclass(frozen=True, eq=False)
class Patched(Symbolic):
    """An array that is constant outside the listed rows, like `isfinite(gradient)`.

    Attributes:
        patches: The rows that differ. No id repeats, and they may be boolean.
        constant: The value of every other element, as a NumPy scalar.
        origin: The equation that made the other elements differ from zero.
    """

    patches: Sparse
    constant: Any
    origin: Eqn

    def dense(self) -> jax.Array:
        aval = self.patches.aval
        is_inexact = dtypes.is_inexact(aval.dtype)
        carrier = aval if is_inexact else aval.update(dtype=np.dtype("f4"))
        rest = filled(carrier, self.constant).dense()
        rows = self.patches.over(tuple(range(self.patches.axes[-1] + 1)))
        whole = ops.scatter(rest, rows.ids, rows.values)
        return placement.like(whole.astype(aval.dtype), aval)


@dataclasses.dataclass(eq=False)
class Leak:
    """The place where a sparse gradient turned dense.

    Attributes:
        shape: The shape of the dense result. When that result leaves a `shard_map`,
            this changes from the shape of one shard to the global shape.
        tables: The names and shapes of the tables that the dense result was added to.
        has_left_body: Whether the dense result has since left a branch or a loop. If
            so, the tracers in `rows` are out of scope.
        is_contracted: Whether the dense result has since gone through a matrix product.
        is_accepted: Whether the leaf that gets this gradient is allowed to be dense.
    """

    rows: Sparse
    shape: tuple[int, ...]
    origin: Eqn
    tables: dict[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    has_left_body: bool = False
    is_contracted: bool = False
    is_accepted: bool = False

    def is_gradient_of(self, shape: tuple[int, ...]) -> bool:
        """Whether the dense result is still the gradient of an array of `shape`."""
        return self.shape == shape and not self.is_contracted
