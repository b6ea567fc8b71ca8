"""NNX variables whose array is brought up to date when something reads it.

Model calls, transformations and checkpoints thus see the arrays of dense training. NNX
reads and writes a variable through its slot `_raw_value`, which is not a stable
interface, so only this module uses it.
"""

import dataclasses
from typing import Any, SupportsIndex

import jax
from flax import nnx

from sparse_optax._src.base import jax_internals
from sparse_optax._src.base.aliases import PyTree
from sparse_optax._src.base.once import once
from sparse_optax._src.catch_up.waiting import WaitingTable
from sparse_optax._src.train import owning

_SLOT = vars(nnx.Variable)["_raw_value"]


@dataclasses.dataclass(eq=False)
class Cell:
    """Holds arrays that nothing else refers to, so a step may write them in place.

    Attributes:
        table: A waiting table with its optimizer state. If `table.missed` is None, it
            holds just one array, whose rows do not wait.
        shown: The caught-up copies of the arrays that have been read.
        is_spent: Whether a step has replaced all the arrays.
    """

    table: WaitingTable
    shown: dict[str, jax.Array] = dataclasses.field(default_factory=dict)
    is_spent: bool = False
    trace: object = dataclasses.field(default_factory=jax_internals.current_trace)

    def show(self, key: str) -> jax.Array:
        if key in self.shown:
            return self.shown[key]
        if not jax_internals.is_traced(self.table):
            with jax_internals.outside_traces():
                return self.shown.setdefault(key, self._dense(key))
        if self.trace != jax_internals.current_trace():
            return self._dense(key)  # caching it would leak a tracer
        return self.shown.setdefault(key, self._dense(key))

    def _dense(self, key: str) -> jax.Array:
        if self.table.missed is not None and key in self.table.missed.factors:
            return self.table.shown(key)
        return owning.copy_of(self.table.arrays[key])


@dataclasses.dataclass(frozen=True)
class Pending:
    """Points to the array `key` of `cell`. A `Lazy` variable holds it as its value."""

    cell: Cell
    key: str

    @property
    def stored(self) -> jax.Array:
        return self.cell.table.arrays[self.key]


def dense(held: PyTree) -> PyTree:
    return held.cell.show(held.key) if isinstance(held, Pending) else held


def whole_cells(held: PyTree) -> set[Cell]:
    """Returns each `Cell` for which `held` has a `Pending` to every array."""
    pending = {x for x in jax.tree.leaves(held) if isinstance(x, Pending)}
    has_all = lambda cell: all(Pending(cell, x) in pending for x in cell.table.arrays)
    return set(filter(has_all, {x.cell for x in pending}))


class Lazy:
    """A base for variables that may hold a `Pending`. It is unrelated to `so.lazy`."""

    __slots__ = ()

    @property
    def _raw_value(self) -> PyTree:
        return dense(_SLOT.__get__(self))

    @_raw_value.setter
    def _raw_value(self, value: PyTree) -> None:
        # NNX transformations write back the array that they read. If `value` is that
        # same array, keep the `Pending`, so that the rows can go on waiting.
        try:
            old = _SLOT.__get__(self)
        except AttributeError:
            old = None
        if not (isinstance(old, Pending) and old.cell.shown.get(old.key, old) is value):
            _SLOT.__set__(self, value)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple:
        """Pickles the variable as its original NNX type."""
        return object.__new__, (type(self).__bases__[1],), self.__getstate__()


@once
def _lazy_type(kind: type) -> type:
    return type(kind)(f"Lazy{kind.__name__}", (Lazy, kind), {"__module__": __name__})


def make_lazy(variable: nnx.Variable) -> None:
    """Makes `variable` a `Lazy` in place, since several modules may share it."""
    if not isinstance(variable, Lazy):
        object.__setattr__(variable, "__class__", _lazy_type(type(variable)))


def is_variable(x: object) -> bool:
    return isinstance(x, nnx.Variable)


def peek(variable: nnx.Variable | Lazy) -> PyTree:
    """Returns a variable's array or `Pending`, without catching anything up."""
    if isinstance(variable, Lazy):
        return _SLOT.__get__(variable)
    return variable.get_raw_value()


def put(variable: Any, value: object) -> None:
    variable.set_raw_value(value if isinstance(variable, Lazy) else dense(value))
