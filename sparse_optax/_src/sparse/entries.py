"""A sparse array as plain, flat arrays: the form in which we compute with one."""

import dataclasses
import enum
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sparse_optax._src.base import checks, dtypes, jax_internals, warning
from sparse_optax._src.base import ids as ids_lib
from sparse_optax._src.rows import ops, shards
from sparse_optax._src.rows.arrays import Pooled, listed_only


@dataclasses.dataclass(frozen=True, eq=False)
class Known:
    """Facts that save work. Any of them may be forgotten, and no result changes.

    They are not part of a `SparseGrad`'s pytree, where they would make the branches
    of a `cond` differ. So they are lost on entering or leaving a `jit`.

    Attributes:
        unique: No id repeats, and padding holds zeros.
        pooled: The values in the short form of a bag's gradient, where ids share rows.
        table: The parameters that an optimizer computed this update for.
        applied: The sum of `table` and this update, which the optimizer's kernel
            computes along with the update.
        summed: The same array with its repeats summed, if that has been done.
    """

    unique: bool = False
    pooled: Pooled | None = None
    table: Any = None
    applied: jax.Array | None = None
    summed: ops.Summed | None = None


class Context(enum.Enum):
    """What the pipeline around a stage does with a gradient."""

    NONE = enum.auto()
    LAZY = enum.auto()  # it is inside `lazy`
    LAZY_OPTIMIZER = enum.auto()  # its chain has one of our lazy optimizers for it
    BEFORE_EXACT = enum.auto()  # later in its chain, an exact optimizer steps it


@dataclasses.dataclass(frozen=True)
class Notes:
    """What stages tell each other about a sparse array, as part of its pytree.

    Attributes:
        context: Set by a pipeline for the stages inside it.
        caution: Why an exact optimizer may not take this update as its gradient. It is
            left out of comparisons, so that a `cond` may choose between an update and
            the gradient. It only ever leads to an error.
    """

    context: Context = Context.NONE
    caution: str | None = dataclasses.field(default=None, compare=False)


@dataclasses.dataclass(frozen=True, eq=False)
class Entries:
    """An array that is zero but for the listed rows.

    Attributes:
        ids: A vector of int32 in `[-1, num_rows)`, where -1 is padding.
        values: One row per id. Those of a repeated id add up.
        row_dims: The sizes of the leading axes, over which the rows are numbered.
        stamp: A uint32 that an optimizer puts on its update, and that stays on
            whatever is computed from it. `added_to` takes it as the key of
            `rows.rounding`. None means the same as 0.
        is_final: Whether this is an exact optimizer's update. Its state already fixes
            what the skipped rows will get, so the update must be added as it is.
        notes: See `Notes`.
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
        """The values for `rows.ops`, which also takes them pooled."""
        return self.values if self.known.pooled is None else self.known.pooled

    def check_may_change(self, where: str | None = None) -> None:
        if self.is_final:
            where = where or f"A SparseGrad of shape {self.shape}"
            raise checks.changed_after_exact(where)

    def with_notes(self, **changes: Any) -> Self:
        """A copy with these fields of its `Notes` changed."""
        notes = dataclasses.replace(self.notes, **changes)
        return dataclasses.replace(self, notes=notes)

    def rows_of(self, array: ArrayLike) -> jax.Array:
        """The listed rows of an array with as many rows as this one."""
        return ops.gather(jnp.asarray(array), self.ids, self.row_axes)

    def replaced(self, ids: jax.Array, values: jax.Array, **facts: Any) -> Self:
        """A copy with other ids and values, of which only `facts` are `Known`."""
        return dataclasses.replace(self, ids=ids, values=values, known=Known(**facts))

    def coalesced(self) -> Self:
        """The same array in float32 or wider, with no repeats and zero padding."""
        if self.known.summed and not self.known.unique:
            return self.replaced(*self.known.summed.in_listed_order(), unique=True)
        if not self.known.unique:
            sums = ops.coalesce(self.ids, self.shortest_values)
            return self.replaced(*sums, unique=True)
        if dtypes.is_16_bit(self.values.dtype):
            return self.replaced(self.ids, dtypes.widen(self.values), unique=True)
        return self

    def with_values(self, values: jax.Array) -> Self:
        """Replaces the values of coalesced entries, and zeroes those of padding."""
        self.check_may_change()
        return self.replaced(self.ids, listed_only(self.ids, values), unique=True)

    def times(self, factor: jax.Array) -> Self:
        """This array times a scalar, in float32 or wider."""
        scaled = lambda x: dtypes.widen(x) * factor
        pooled = self.known.pooled
        pooled = pooled and pooled._replace(values=scaled(pooled.values))
        return self.replaced(self.ids, scaled(self.values), pooled=pooled)

    def padded(self, count: int) -> Self:
        """The same array, with `count` more entries that are padding."""
        ids = jnp.pad(self.ids, (0, count), constant_values=-1)
        values = jnp.pad(self.values, [(0, count)] + [(0, 0)] * (self.values.ndim - 1))
        return self.replaced(ids, values, unique=self.known.unique)

    def also_listing(self, ids: jax.Array) -> Self:
        """The same array, with zeros listed for `ids`."""
        padding = [(0, ids.size)] + [(0, 0)] * (self.values.ndim - 1)
        all_ids, pooled = jnp.concatenate(shards.alike(self.ids, ids)), None
        if self.known.pooled:
            zeros = Pooled(jnp.zeros((1, *self.values.shape[1:]), self.values.dtype))
            pooled = _joined([(self.ids, self.known.pooled), (ids, zeros)])
        return self.replaced(all_ids, jnp.pad(self.values, padding), pooled=pooled)

    def over(self, row_axes: int) -> "Entries":
        """The same array, with its rows numbered over another count of axes.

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
        """The sum over the devices of an axis, as the list of all their entries."""
        self.check_may_change()
        join = lambda x: shards.gather_from_all(x, axis_name)
        stamp = None if self.stamp is None else join(self.stamp[None]).max()
        joined = self.replaced(join(self.ids), join(self.values))
        return dataclasses.replace(joined, stamp=stamp)

    def dense(self) -> jax.Array:
        zeros = jnp.zeros(self.shape, self.values.dtype)
        return dataclasses.replace(self, stamp=None).added_to(zeros)

    def added_to(self, table: Any) -> Any:
        """`table` plus this array, in the dtype of `table`; a NumPy table stays one."""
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
        # JAX may narrow a 64-bit table, so NumPy does the addition.
        if on_host and table.dtype in (np.float64, np.complex128):
            summed = self.coalesced()
            if not jax_internals.is_traced(summed.ids, summed.values):
                ids, values = jax.device_get((summed.ids, summed.values))
                total, listed = table.copy(), ids >= 0
                total[np.unravel_index(ids[listed], self.row_dims)] += values[listed]
                return total
        table, rows = jnp.asarray(table), self.shortest_values
        total = ops.add(table, self.ids, rows, unique=self.known.unique, key=self.stamp)
        on_host = on_host and not jax_internals.is_traced(total)
        return np.array(total) if on_host else total


def common_stamp(*stamps: jax.Array | None) -> jax.Array | None:
    """The stamp of an array that is computed from arrays with these stamps."""
    found = [stamp for stamp in stamps if stamp is not None]
    return functools.reduce(jnp.maximum, found) if found else None


def _joined(parts: Sequence[tuple[jax.Array, Pooled]]) -> Pooled | None:
    """Concatenates pooled values. None on a mesh, for mixed dtypes, or for no ids."""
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
    """The values of all `terms` as one `Pooled`, if any of them is pooled."""
    if not any(x.known.pooled for x in terms):
        return None
    return _joined([(x.ids, x.known.pooled or Pooled(x.values)) for x in terms])


def concatenate(*terms: Entries) -> Entries:
    """The sum of `terms`, as one list."""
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
    )
