"""Stand-ins that hold a dense array, and what is known of where it came from."""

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
        before: The table as it was before the write that made this version.
        update: The `Sparse` that the write added, unless it was rounded stochastically.
        overwritten: The ids written and their old rows, if a `where` may undo it.
        is_transient: Whether to skip the write: lookups sum `before` and `update` rows.
        is_looked_up: Whether a lookup reads rows of this version.
        is_kept: Whether the step needs the whole array, so that it must be written.
    """

    before: "Table | None" = None
    update: Any = None
    overwritten: tuple[jax.Array, jax.Array] | None = None
    is_transient: bool = False
    is_looked_up: bool = False
    is_kept: bool = False


def keep(value: object) -> None:
    """Marks a `Table` and all its earlier versions as needing to be written."""
    while isinstance(value, Table) and not value.version.is_kept:
        value.version.is_kept, value = True, value.version.before


def has_quicker_rows(value: Value) -> bool:
    """Whether rows of `value` may be computed without building the whole array."""
    if isinstance(value, Table):
        return bool(value.casts) or value.version.update is not None
    return isinstance(value, WideSum) or getattr(value, "made", None) is not None


@dataclasses.dataclass(frozen=True, eq=False)
class Table(Symbolic):
    """A stored, table-shaped array: an input, or an input with some rows updated.

    Attributes:
        deferred: The casts, copies and reshardings of `source` that have not run yet.
            A lookup reads `source` itself, and casts only the rows that it reads.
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
    """A deferred `table.astype(wider) + update`. If cast back, it is added in place."""

    table: Table
    update: Sparse

    def dense(self) -> jax.Array:
        if self.update.stamp is None or not dtypes.has_16_bits(self.table.source):
            return self.table.dense() + self.update.as_sparse_grad()
        # Add in the stored dtype, so that the update's random key rounds the sum.
        total = self.table.source + self.update.as_sparse_grad()
        return dataclasses.replace(self.table, source=total).dense()


@dataclasses.dataclass(frozen=True, eq=False)
class Computed(Symbolic):
    """A table-sized result of the equation `origin`, whose line any warning names.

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
    """A dense update from a sparse_optax stage, with its unrounded value in `wide`.

    `array` has the dtype that stock optax would give, but arithmetic reads `wide`.

    Attributes:
        finish: Rounds `wide` to the update to apply. See `interception.Unfinished`.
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
    """An array with a row for each id. Subclasses record how it was built."""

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
    """An array that equals `rows[bags]`, like the gradient of a `segment_sum`."""

    rows: jax.Array
    bags: jax.Array


@dataclasses.dataclass(frozen=True, eq=False)
class Weighted(Annotated):
    """An array that equals `shared * weights`, where `weights` is broadcast."""

    shared: Repeated | Taken
    weights: jax.Array


@dataclasses.dataclass(frozen=True, eq=False)
class Bags(Annotated):
    """Looked-up rows whose sum over `axis` can be read straight from the table.

    Attributes:
        pool: Takes `weights`, and returns the weighted sum of the rows over `axis`.
        weights: The factor that each row has been multiplied by, or None for 1.
    """

    axis: int
    pool: Callable[[jax.Array | None], jax.Array]
    weights: jax.Array | None = None
