"""`Entries`: a sparse array as flat ids and values, the form that we compute with."""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sparse_optax._src.base import checks, dtypes, jax_internals, warning
from sparse_optax._src.base import ids as ids_lib
from sparse_optax._src.rows import ops, shards, split
from sparse_optax._src.rows.arrays import Arrays, Grouping, Pooled, listed_only


class SplitBatch(NamedTuple):
    """A second copy of an `Entries`' batch, still split over the devices of a mesh.

    `parts` and `idle` are as in `Arrays`. The copy is used only while the `Entries` has
    these very `ids` and `values` objects, so that it cannot go stale.
    """

    ids: jax.Array
    values: jax.Array
    parts: tuple[Arrays, ...]
    idle: jax.Array | None


@dataclasses.dataclass(frozen=True, eq=False)
class Known:
    """Facts about an `Entries` that save work. Forgetting one changes no result.

    They are not part of a `SparseGrad`'s pytree, where they would make the branches
    of a `cond` differ. So they are lost on entering or leaving a `jit`.

    Attributes:
        unique: No id repeats, and padding holds zeros.
        pooled: The values stored once per bag, for the gradient of an embedding bag.
        table: The parameters that an optimizer computed this update for.
        applied: The sum of `table` and this update, which the optimizer's kernel
            computes along with the update.
        summed: The ids and values with repeats summed, if already computed.
        grouping: The ids in sorted runs, if already computed.
        before_zeros: The entries before `also_listing` appended rows of zeros.
        split: The same entries, still split over the devices of a mesh.
    """

    unique: bool = False
    pooled: Pooled | None = None
    table: Any = None
    applied: jax.Array | None = None
    summed: ops.Summed | None = None
    grouping: Grouping | None = None
    before_zeros: "Entries | None" = None
    split: SplitBatch | None = None


class Context(enum.Enum):
    """What the pipeline around a stage does with one sparse gradient."""

    NONE = enum.auto()
    LAZY = enum.auto()  # the stage is inside `lazy`
    LAZY_OPTIMIZER = enum.auto()  # a lazy optimizer in the chain steps this gradient
    BEFORE_EXACT = enum.auto()  # an exact optimizer steps this gradient later on


@dataclasses.dataclass(frozen=True)
class Notes:
    """What stages tell each other about a sparse array, as part of its pytree.

    Attributes:
        context: Whether the stage that gets this array is lazy, or before an exact one.
        caution: If set, an exact optimizer that gets this array raises, and gives this
            text as the reason. The field is left out of comparisons, so that the two
            branches of a `cond` may differ in it.
    """

    context: Context = Context.NONE
    caution: str | None = dataclasses.field(default=None, compare=False)


@dataclasses.dataclass(frozen=True, eq=False)
class Entries:
    """An array that is zero but for the listed rows.

    Attributes:
        ids: A vector of int32 in `[-1, num_rows)`, where -1 is padding.
        values: One row per id. The rows of a repeated id add up.
        row_dims: The sizes of the leading axes, over which the rows are numbered.
        stamp: The uint32 key with which `added_to` rounds a 16-bit table; None means 0.
            An optimizer sets it on its update, and arrays computed from that keep it.
        is_final: Whether this is an exact optimizer's update. That optimizer's state
            already fixes how skipped rows move, so the update must be added unchanged.
    """

    ids: jax.Array
    values: jax.Array
    row_dims: tuple[int, ...]
    stamp: jax.Array | None = None
    known: Known = dataclasses.field(default_factory=Known)
    is_final: bool = False
    notes: Notes = Notes()

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.row_dims, *self.values.shape[1:])

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def num_rows(self) -> int:
        return math.prod(self.row_dims)

    @property
    def row_axes(self) -> int:
        return len(self.row_dims)

    @property
    def shortest_values(self) -> jax.Array | Pooled:
        """The gradient's rows: one for each bag if it is `Pooled`, else for each id."""
        return self.values if self.known.pooled is None else self.known.pooled

    @property
    def without_idle(self) -> tuple[jax.Array | Pooled, int]:
        """The values without the zero rows of `also_listing`, and those rows' count."""
        nonzero = self.known.before_zeros or self
        return nonzero.shortest_values, self.ids.size - nonzero.ids.size

    @property
    def _split(self) -> SplitBatch | None:
        own = self.known.split
        return (
            own if own and own.ids is self.ids and own.values is self.values else None
        )

    @property
    def noted_parts(self) -> tuple[Arrays, ...]:
        """The batch as split over devices by `with_parts`, or `()` if incomplete."""
        return own.parts if (own := self._split) and own.idle is None else ()

    @property
    def parts(self) -> tuple[Arrays, ...]:
        pooled = self.known.pooled
        values = pooled.values if pooled and pooled.is_plain else self.values
        return self.noted_parts or (Arrays(ids=self.ids, values=values),)

    @property
    def idle_ids(self) -> jax.Array | None:
        return own.idle if (own := self._split) else None

    @property
    def _parts_of_use(self) -> tuple[Arrays, ...]:
        mesh, own = shards.mesh_of(self.ids, self.values), self._split
        parts = own.parts if own else () if mesh.explicit_axes else self.parts
        parts = tuple(x for x in parts if x.ids.size != 0)
        return parts if split.may_pay(parts) else ()

    @property
    def may_stay_split(self) -> bool:
        """Whether row operations may use the batch while it is split over devices."""
        return dtypes.is_float(self.dtype) and bool(self._parts_of_use)

    def split_parts(self) -> tuple[Arrays, ...]:
        """Returns the batch split evenly over the mesh, or `()` if that cannot pay."""
        mesh = shards.mesh_of(self.ids, self.values)
        return tuple(split.evenly(x, mesh) for x in self._parts_of_use)

    def with_parts(self, parts: Iterable[Arrays], idle: Any = None) -> Self:
        """Attaches `parts`, a copy of this gradient that is split over devices.

        `idle` has any ids that `also_listing` added, which the copy leaves out.
        """
        if not (parts := tuple(parts)):
            return self
        own = SplitBatch(self.ids, self.values, parts, idle)
        return dataclasses.replace(
            self, known=dataclasses.replace(self.known, split=own)
        )

    def check_may_change(self, where: str | None = None) -> None:
        if self.is_final:
            where = where or f"A SparseGrad of shape {self.shape}"
            raise checks.changed_after_exact(where)

    def with_notes(self, **changes: Any) -> Self:
        notes = dataclasses.replace(self.notes, **changes)
        return dataclasses.replace(self, notes=notes)

    def rows_of(self, array: ArrayLike) -> jax.Array:
        return ops.gather(jnp.asarray(array), self.ids, self.row_axes)

    def replaced(self, ids: jax.Array, values: jax.Array, **facts: Any) -> Self:
        return dataclasses.replace(self, ids=ids, values=values, known=Known(**facts))

    def from_split(self, ids: jax.Array, values: jax.Array) -> Self:
        """Like `replaced`, for `ids` and `values` that Explicit axes may split."""
        whole = self.replaced(*(shards.replicate_leading(x, 1) for x in (ids, values)))
        is_split = split.is_split(values)
        return whole.with_parts([Arrays(ids=ids, values=values)] if is_split else ())

    def coalesced(self) -> Self:
        """Sums repeats in float32 or wider, and zeroes the values of padding."""
        if self.known.summed and not self.known.unique:
            return self.replaced(*self.known.summed.in_listed_order(), unique=True)
        if not self.known.unique:
            sums = ops.coalesce(self.ids, self.shortest_values, self.known.grouping)
            return self.replaced(*sums, unique=True)
        if dtypes.is_16_bit(self.values.dtype):
            return self.replaced(self.ids, dtypes.widen(self.values), unique=True)
        return self

    def with_values(self, values: jax.Array) -> Self:
        """Returns a copy with new `values`, zeroed at padding. No id may repeat."""
        self.check_may_change()
        return self.replaced(self.ids, listed_only(self.ids, values), unique=True)

    def times(self, factor: jax.Array) -> Self:
        """Multiplies this array by a scalar, in float32 or wider."""
        scaled = lambda x: dtypes.widen(x) * factor
        pooled = self.known.pooled
        pooled = pooled and pooled._replace(values=scaled(pooled.values))
        parts = (x._replace(values=scaled(x.values)) for x in self.noted_parts)
        new = self.replaced(self.ids, scaled(self.values), pooled=pooled)
        return new.with_parts(parts)

    def only(self, is_kept: Callable[[jax.Array], jax.Array]) -> Self:
        """Turns the ids for which `is_kept(ids)` is false into padding."""
        masked = lambda ids: jnp.where(is_kept(ids), ids, -1)
        new = self.replaced(masked(self.ids), self.values, pooled=self.known.pooled)
        if self.known.unique:
            return new.with_values(new.values)
        return new.with_parts(x._replace(ids=masked(x.ids)) for x in self.noted_parts)

    def without_last_row(self) -> Self:
        """Drops the entries that lie in `array[-1]`."""
        end = self.num_rows - math.prod(self.row_dims[1:])
        return self.only(lambda ids: ids < ids_lib.as_operand(end, ids))

    def padded(self, count: int) -> Self:
        ids = jnp.pad(self.ids, (0, count), constant_values=-1)
        values = jnp.pad(self.values, [(0, count)] + [(0, 0)] * (self.values.ndim - 1))
        return self.replaced(ids, values, unique=self.known.unique)

    def also_listing(self, ids: jax.Array) -> Self:
        """Appends `ids`, each with a row of zeros."""
        padding = [(0, ids.size)] + [(0, 0)] * (self.values.ndim - 1)
        ids = shards.whole_on_auto_axes(ids, self.ids)  # else it is split and gathered
        all_ids = jnp.concatenate(shards.alike(self.ids, ids))
        values, pooled = jnp.pad(self.values, padding), None
        if self.known.pooled:
            zeros = Pooled(jnp.zeros((1, *self.values.shape[1:]), self.values.dtype))
            pooled = _joined([(self.ids, self.known.pooled), (ids, zeros)])
        before_zeros = self if self.ids.size != 0 else None
        new = self.replaced(all_ids, values, pooled=pooled, before_zeros=before_zeros)
        return new.with_parts(_parts_of([self]), idle=ids)

    def over(self, row_axes: int) -> "Entries":
        """Returns the same array, with ids that count over `row_axes` leading axes.

        Going to fewer axes builds the dense array, so it costs the whole table.
        """
        if row_axes == self.row_axes:
            return self
        row_dims, row_shape = self.shape[:row_axes], self.shape[row_axes:]
        count = math.prod(row_dims)
        if row_axes > self.row_axes:
            ids = ids_lib.subdivided(self.ids, count // max(self.num_rows, 1))
            values, unique = self.values, self.known.unique
        else:
            own = ids_lib.unravel(self.ids, (count, self.num_rows // count))[0]
            none = jnp.full(count, -1, jnp.int32)
            ids = none.at[own].set(own, mode="drop", wrap_negative_indices=False)
            values, unique = self.coalesced().dense(), True
        values = shards.replicate_leading(values, values.ndim - len(row_shape))
        values = values.reshape(ids.size, *row_shape)
        renumbered = self.replaced(ids, values, unique=unique)
        return dataclasses.replace(renumbered, row_dims=row_dims)

    def from_all(self, axis_name: Hashable) -> "Entries":
        """Sums the devices' gradients along `axis_name`, by joining ids and values."""
        self.check_may_change()
        join = lambda x: shards.gather_from_all(x, axis_name)
        stamp = None if self.stamp is None else join(self.stamp[None]).max()
        joined = self.replaced(join(self.ids), join(self.values))
        return dataclasses.replace(joined, stamp=stamp)

    def dense(self, like: Any = None) -> jax.Array:
        if getattr(like, "shape", None) == self.shape:
            zeros = ops.full_like(jnp.asarray(like), 0, self.dtype)
        else:
            zeros = jnp.zeros(self.shape, self.dtype)
        return dataclasses.replace(self, stamp=None).added_to(zeros)

    def added_to(self, table: Any) -> Any:
        """Adds this array to `table`, whose dtype stays. A NumPy table gives NumPy."""
        checks.check_inexact(table, "table + SparseGrad", "the parameter")
        checks.check_fits(self, table, "table + SparseGrad")
        if jnp.iscomplexobj(self.values) and not jnp.iscomplexobj(table):
            raise TypeError(
                f"table + SparseGrad: the values are {self.values.dtype}, but the "
                f"table is {table.dtype}. Make the table complex, or the values real."
            )
        if isinstance(table, np.memmap):
            warning.warn_dense(
                "table + SparseGrad: the table is a numpy.memmap. It is loaded whole, "
                "the result is in memory, and the file does not change. To train in a "
                "file, cache its rows with sparse_optax.Vocabulary and read_rows."
            )
        if table is self.known.table and self.known.applied is not None:
            return self.known.applied
        on_host = isinstance(table, np.ndarray)
        # Add in NumPy, since JAX would cast a 64-bit table to 32 bits unless x64 is on.
        if on_host and table.dtype in (np.float64, np.complex128):
            summed = self.coalesced()
            if not jax_internals.is_traced(summed.ids, summed.values):
                ids, values = jax.device_get((summed.ids, summed.values))
                total, listed = table.copy(), ids >= 0
                total[np.unravel_index(ids[listed], self.row_dims)] += values[listed]
                return total
        table, rows = jnp.asarray(table), self.shortest_values
        how = dict[str, Any](unique=self.known.unique, parts=self.split_parts())
        total = ops.add(table, self.ids, rows, key=self.stamp, **how)
        on_host = on_host and not jax_internals.is_traced(total)
        return np.array(total) if on_host else total


def common_stamp(*stamps: jax.Array | None) -> jax.Array | None:
    """Merges the operands' rounding keys (`Entries.stamp`) into one for a result."""
    found = [stamp for stamp in stamps if stamp is not None]
    return functools.reduce(jnp.maximum, found) if found else None


def _parts_of(terms: Sequence[Entries]) -> list[Arrays]:
    """Lists the terms' sharded batches unjoined, as joining would all-gather them."""
    mesh = shards.mesh_of(*(term.values for term in terms))
    is_split = not mesh.explicit_axes or any(term.noted_parts for term in terms)
    if not (is_split and split.may_be_split(mesh)):
        return []
    return [part for term in terms for part in term.parts]


def _joined(parts: Sequence[tuple[jax.Array, Pooled]]) -> Pooled | None:
    """Joins `Pooled` values. Returns None if they are on a mesh, or differ in dtype."""
    if not shards.mesh_of(*jax.tree.leaves(parts)).empty:
        return None
    if len({x.values.dtype for _, x in parts}) != 1:
        return None
    if not (parts := [(ids, x) for ids, x in parts if ids.size != 0]):
        return None
    is_weighted = any(x.weights is not None for _, x in parts)
    bags, weights, first = [], [], 0
    for ids, x in parts:
        count, own = x.values.shape[0], x.bags
        if own is None:
            own = jnp.arange(ids.size, dtype=jnp.int32) // (ids.size // count)
        bags.append(first + own)
        if x.weights is not None:
            weights.append(x.weights)
        elif is_weighted:
            weights.append(jnp.ones(ids.size, x.values.dtype))
        first += count
    return Pooled(
        jnp.concatenate([x.values for _, x in parts]),
        jnp.concatenate(bags),
        jnp.concatenate(weights) if is_weighted else None,
    )


def pooled_together(terms: Sequence[Entries]) -> Pooled | None:
    if not any(x.known.pooled for x in terms):
        return None
    return _joined([(x.ids, x.known.pooled or Pooled(x.values)) for x in terms])


def concatenate(*terms: Entries) -> Entries:
    """Adds `terms` by concatenating their ids and values."""
    first, value_dtypes = terms[0], {term.values.dtype for term in terms}
    for term in terms:
        term.check_may_change()
        if term.shape != first.shape:
            raise ValueError(
                f"Cannot add SparseGrads of shapes {first.shape} and {term.shape}. "
                "They must have the same num_rows and row shape."
            )
    terms = tuple(term.over(max(x.row_axes for x in terms)) for term in terms)
    is_mixed = len(value_dtypes) > 1
    dtype = dtypes.wide_dtype(*value_dtypes) if is_mixed else first.values.dtype
    return Entries(
        jnp.concatenate([term.ids for term in terms]),
        jnp.concatenate([term.values.astype(dtype) for term in terms]),
        terms[0].row_dims,
        common_stamp(*(term.stamp for term in terms)),
        Known(pooled=pooled_together(terms)),
        notes=next((x.notes for x in terms if x.notes.caution), first.notes),
    ).with_parts(_parts_of(terms))
