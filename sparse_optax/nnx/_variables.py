"""NNX variables whose array is brought up to date when something reads it.

So calls, transformations and checkpoints all see the dense run's arrays. NNX reads and
writes a variable through its slot `_raw_value`, which is no stable interface. Only this
module knows of it.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
from flax import nnx

from sparse_optax._src.base import jax_internals
from sparse_optax._src.catch_up.waiting import WaitingTable
from sparse_optax._src.train import owning

_SLOT = vars(nnx.Variable)["_raw_value"]


@dataclasses.dataclass(eq=False)
class Cell:
    """Stored arrays, which nobody else holds, so that a step may write them in place.

    Attributes:
        table: They are a table and the state that waits with it, or one array whose
            `missed` is None.
        shown: Those that have been read, as the dense run has them.
        is_spent: Whether a step has taken them all.
    """

    table: WaitingTable
    shown: dict[str, jax.Array] = dataclasses.field(default_factory=dict)
    is_spent: bool = False
    trace: Any = dataclasses.field(default_factory=jax_internals.current_trace)

    def show(self, key: str) -> jax.Array:
        if key in self.shown:
            return self.shown[key]
        if not jax_internals.is_traced(self.table):
            with jax_internals.outside_traces():
                return self.shown.setdefault(key, self._dense(key))
        if self.trace != jax_internals.current_trace():
            return self._dense(key)  # kept, it would outlive its trace
        return self.shown.setdefault(key, self._dense(key))

    def _dense(self, key: str) -> jax.Array:
        if self.table.missed is not None and key in self.table.missed.factors:
            return self.table.shown(key)
        return owning.copy_of(self.table.arrays[key])


@dataclasses.dataclass(frozen=True)
class Pending:
    """One array of a cell."""

    cell: Cell
    key: str

    @property
    def stored(self) -> jax.Array:
        return self.cell.table.arrays[self.key]


def whole_cells(held: Any) -> set[Cell]:
    """Those that have a `Pending` in the tree `held` for each of their arrays."""
    pending = {x for x in jax.tree.leaves(held) if isinstance(x, Pending)}
    has_all = lambda cell: all(Pending(cell, x) in pending for x in cell.table.arrays)
    return set(filter(has_all, {x.cell for x in pending}))


class _Base(NamedTuple):
    """Makes a variable of NNX's own type when it is unpickled."""

    kind: type

    def __call__(self) -> nnx.Variable:
        return object.__new__(self.kind)


class Lazy:
    """The base of the variables that may hold a `Pending`."""

    __slots__ = ()

    @property
    def _raw_value(self) -> Any:
        value = _SLOT.__get__(self)
        return value.cell.show(value.key) if isinstance(value, Pending) else value

    @_raw_value.setter
    def _raw_value(self, value: Any) -> None:
        # A transformation writes back what it has read. The rows then go on waiting.
        try:
            old = _SLOT.__get__(self)
        except AttributeError:
            old = None
        if not (isinstance(old, Pending) and old.cell.shown.get(old.key, old) is value):
            _SLOT.__set__(self, value)

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return _Base(type(self).__bases__[1]), (), self.__getstate__()


@functools.cache
def _lazy_type(kind: type) -> type:
    return type(kind)(f"Lazy{kind.__name__}", (Lazy, kind), {"__module__": __name__})


def make_lazy(variable: nnx.Variable) -> None:
    """In place, since several modules may share the variable."""
    if not isinstance(variable, Lazy):
        object.__setattr__(variable, "__class__", _lazy_type(type(variable)))


def is_variable(x: Any) -> bool:
    return isinstance(x, nnx.Variable)


def peek(variable: Any) -> Any:
    """What a variable holds, with nothing brought up to date."""
    return (
        _SLOT.__get__(variable)
        if isinstance(variable, Lazy)
        else variable.get_raw_value()
    )


def put(variable: Any, value: Any) -> None:
    if isinstance(value, Pending) and not isinstance(variable, Lazy):
        value = value.cell.show(value.key)
    variable.set_raw_value(value)
