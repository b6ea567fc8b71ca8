"""Arrays that exist, with what the interpreter knows of where they come from."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from sparse_optax._src.base import dtypes, jax_internals
from sparse_optax._src.base.jax_internals import Eqn
from sparse_optax._src.jaxpr.rowwise import Made
from sparse_optax._src.rewrite.values import Leak, Sparse, Symbolic, Value


@dataclasses.dataclass(eq=False)
class Version:
    """The contents of a table at one point of a step. See `table_writes.py`.

    Attributes:
        before: The table that a write turned into this one.
        update: What that write added, if it was a plain sum.
        overwritten: The write's ids and the old rows there, if it may be undone.
        is_transient: Whether lookups should read `before` and `update` instead.
        is_kept: Whether the step needs the whole array, so that it must be written.
    """

    before: "Table | None" = None
    update: Any = None
    overwritten: tuple[jax.Array, jax.Array] | None = None
    is_transient: bool = False
    is_looked_up: bool = False
    is_kept: bool = False


def keep(value: object) -> None:
    """Notes that the step needs all of `value`, and so the writes that led to it."""
    while isinstance(value, Table) and not value.version.is_kept:
        value.version.is_kept, value = True, value.version.before


def has_quicker_rows(value: Value) -> bool:
    """Whether rows of `value` may be had without building the whole array."""
    if isinstance(value, Table):
        return bool(value.casts) or value.version.update is not None
    return isinstance(value, WideSum) or getattr(value, "made", None) is not None


@dataclasses.dataclass(frozen=True, eq=False)
class Table(Symbolic):
    """A stored array of a table's shape: an input, or one with rows updated.

    Attributes:
        deferred: Casts and moves of the whole of `source` that are still to be
            done. A lookup does them on its own rows instead.
    """

    source: Any
    name: str
    deferred: tuple[Eqn, ...] = ()
    version: Version = dataclasses.field(default_factory=Version)

    @property
    def casts(self) -> list[np.dtype]:
        """The dtypes that `source` goes through, in order."""
        changes = ((e.invars[0].aval, e.outvars[0].aval) for e in self.deferred)
        return [new.dtype for old, new in changes if new.dtype != old.dtype]

    def dense(self) -> jax.Array:
        array = self.source
        for eqn in self.deferred:
            with jax_internals.context_of(eqn):
                (array,) = jax_internals.bind(eqn, array)
        return array


@dataclasses.dataclass(frozen=True, eq=False)
class WideSum(Symbolic):
    """`table + update`, where `table` was cast up and may be cast back next."""

    table: Table
    update: Sparse

    def dense(self) -> jax.Array:
        if self.update.stamp is None or not dtypes.has_16_bits(self.table.source):
            return self.table.dense() + self.update.as_sparse_grad()
        # Add in the stored dtype, so that the sum is rounded with the update's stamp.
        total = self.table.source + self.update.as_sparse_grad()
        return dataclasses.replace(self.table, source=total).dense()


@dataclasses.dataclass(frozen=True, eq=False)
class Computed(Symbolic):
    """A dense array of a tracked shape, and the equation that warnings blame for it.

    Attributes:
        made: How it was computed, so that a lookup can compute only the rows it needs.
        taken: A cache of the rows that lookups have computed, by their axes and ids.
    """

    array: Any
    origin: Eqn
    leak: Leak | None = None
    made: Made | None = dataclasses.field(default=None, kw_only=True, repr=False)
    taken: dict = dataclasses.field(default_factory=dict, init=False, repr=False)

    def dense(self) -> jax.Array:
        return self.array


@dataclasses.dataclass(frozen=True, eq=False)
class Narrowed(Computed):
    """A dense result of one of our transformations, which the step may change.

    The step sees the dtype that stock optax would give. Arithmetic uses `wide`.

    Attributes:
        finish: Turns `wide` into the update to apply, as in `Unfinished`.
    """

    wide: Any = None
    finish: Callable | None = None

    @property
    def finished(self) -> jax.Array:
        return self.finish(self.wide) if self.finish else self.wide

    def dense(self) -> jax.Array:
        return self.finished.astype(self.array.dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Annotated(Symbolic):
    """An array with a row for each id, and a shorter form that may make it unused."""

    array: jax.Array

    def dense(self) -> jax.Array:
        return self.array


@dataclasses.dataclass(frozen=True, eq=False)
class Repeated(Annotated):
    """An array that does not change along `axes`, like the gradient of a sum."""

    axes: frozenset[int]
    is_zero: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Taken(Annotated):
    """`rows[bags]`, like the gradient of a sum by segments."""

    rows: jax.Array
    bags: jax.Array


@dataclasses.dataclass(frozen=True, eq=False)
class Weighted(Annotated):
    """`shared * weights`, where `weights` has length 1 on axes it is constant along."""

    shared: Repeated | Taken
    weights: jax.Array


@dataclasses.dataclass(frozen=True, eq=False)
class Bags(Annotated):
    """Looked-up rows whose sum over `axis` can be read straight from the table.

    Attributes:
        pool: Gives that sum, from `weights`.
        weights: What each row has been multiplied by.
    """

    axis: int
    pool: Callable[[jax.Array | None], jax.Array]
    weights: jax.Array | None = None
