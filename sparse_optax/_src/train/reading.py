"""Reading a stock optimizer: what it does to a row, with and without a gradient."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sparse_optax._src import dtypes, jax_internals, jaxprs
from sparse_optax._src.autodiff import tracing
from sparse_optax._src.catch_up import idle, pairing, waiting
from sparse_optax._src.catch_up.idle import PARAMS, IdleStep
from sparse_optax._src.engine.program_rule import FIRST_SLOT, GRADIENT, TABLE
from sparse_optax._src.rows.programs import splitting
from sparse_optax._src.rows.programs.program import Node, NotLocalError, Program
from sparse_optax._src.rows.programs.splitting import Shared

NO_FORM = "moves rows that have no gradient, in a way that has no closed form"
_STATISTIC = "takes a statistic of the whole table or its state"


def row_axes_of(shape: tuple[int, ...]) -> int:
    """A row is a vector along the last axis, or one number of a table with one axis."""
    return max(len(shape) - 1, 1)


class RowWork(NamedTuple):
    """What an optimizer does to each row of one table.

    Attributes:
        results: The table's update, and the new value of each array of its state.
        idle: The same with no gradient, if such steps compose.
    """

    results: dict[str, Node]
    idle: IdleStep

    @property
    def slots(self) -> list[str]:
        return [name for name in self.results if name != PARAMS]

    @property
    def needs_watching(self) -> bool:
        """False if the fit of `missed.py` is known to hold, as for the usual Adam."""
        if not (divisor := self.idle.divisor):
            return False
        decays = self.decays
        is_constant = None not in (divisor.under.number, divisor.beside.number)
        is_steady = is_constant and idle.is_bias_correction(divisor.factor)
        if not (is_steady and decays):
            return True
        b1, b2 = decays
        return not (0 <= b1 <= 0.951 and (1 + b1) / 2 <= b2 + 1e-6 and b2 <= 1)

    @property
    def holds_for(self) -> dict[str, jax.Array] | None:
        """See `Missed`."""
        if not (divisor := self.idle.divisor) or self.needs_watching:
            return None
        name = (
            f"eps {divisor.beside.number:.3g} and eps_root {divisor.under.number:.3g}"
        )
        return {name: jnp.zeros((), bool)}

    @property
    def decays(self) -> tuple[float, float] | None:
        """The slowest decay above the root and that under it, if they are constants."""
        sources = [
            idle.Source.parse(x) for own in self.idle.terms.values() for x in own
        ]
        decay = lambda name: 1 if (x := self.idle.decay_of(name)) is None else x.number
        pairs = [(decay(x.array), decay(x.over)) for x in sources if x.over]
        return max(pairs) if pairs and all(None not in x for x in pairs) else None


@dataclasses.dataclass
class Reading:
    """One call of `update(grads, state, params)`, traced on arrays of the true sizes.

    Args:
        update: The function.
        arguments: Its three arguments, of which only the types count.
        tables: The names of the leaves to read.

    Attributes:
        rows: By name, the tables whose listed rows can step alone.
        faults: For each of the others, why not.
    """

    update: Callable
    arguments: tuple[Any, Any, Any]
    tables: Collection[str]

    def __post_init__(self) -> None:
        skeleton, arrays = tracing.Skeleton.of(self.arguments, _is_input)

        def call(*arrays: jax.Array) -> list[jax.Array]:
            results = self.update(*skeleton.filled(arrays))
            self._results, taken = tracing.Skeleton.of(results, tracing.is_array)
            return taken

        self._jaxpr = jax_internals.without_dead_code(jax.make_jaxpr(call)(*arrays))
        # By name, the position of each array among the inputs or the outputs.
        position = lambda count: [_At(i) for i in range(count)]
        grads, state, params = skeleton.filled(position(len(arrays)))
        updates, new_state = self._results.filled(position(len(self._jaxpr.out_avals)))
        self._grads, self._params, self._updates = (
            _positions(pairing.by_name(x)) for x in (grads, params, updates)
        )
        self._slots, self._new_slots = (
            _positions(waiting.slots_in(x)) for x in (state, new_state)
        )
        self.rows: dict[str, RowWork] = {}
        self.faults: dict[str, str] = {}
        self.exclude({})

    def exclude(self, faults: Mapping[str, str]) -> None:
        """Reads the call again, with these tables whole."""
        self.faults |= faults
        while left := [x for x in self.tables if x not in self.faults]:
            if not (faults := self._read(left)):
                return
            self.faults |= faults
        self.rows = {}

    @property
    def has_totals(self) -> bool:
        return bool(self._split.totals)

    def run(self, arguments: tuple, total: Callable[[Node], jax.Array]) -> tuple:
        """`(updates, state)`, with a `Node` or anything for the arrays of `rows`."""
        leaves, tree = jax.tree.flatten(self.arguments)
        pairs = zip(leaves, tree.flatten_up_to(arguments), strict=True)
        arrays = (given for like, given in pairs if _is_input(like))
        for shared, array in zip(self._inputs, arrays, strict=True):
            if isinstance(shared, Shared):
                shared.value = array
        works = [(x.results, x.idle) for x in self.rows.values()]
        needed = [x for x in self._split.outputs if isinstance(x, Shared)]
        needed += Program.of(jax.tree.leaves(works))[1]

        def shared_work() -> list[jax.Array]:
            self._split.run(total)
            return [jnp.asarray(x.value) for x in needed]

        # As one equation, the work on all dense leaves is quick to pass on.
        results = (
            jax.jit(shared_work) if jax_internals.is_traced(arguments) else shared_work
        )()
        for shared, result in zip(needed, results, strict=True):
            shared.value = result
        return self._results.filled(
            [getattr(x, "value", x) for x in self._split.outputs]
        )

    @functools.cached_property
    def _slots_of(self) -> dict[str, list[str]]:
        """A guess from paths and shapes. `Split` refuses a table if it is wrong."""
        avals, found = self._jaxpr.in_avals, {name: list[str]() for name in self.tables}
        for slot, position in self._slots.items():
            parts = slot.split("/")
            ends = ("/".join(parts[i:]) for i in range(1, len(parts) + 1))
            if (table := next((x for x in ends if x in self._params), None)) in found:
                shape = avals[self._params[table]].shape
                rows = shape[: row_axes_of(shape)]
                if avals[position].shape in (shape, rows, (*rows, 1)):
                    found[table].append(slot)
        return found

    def _read(self, tables: list[str]) -> dict[str, str]:
        """Sets `rows`, or gives the faults of some tables."""
        avals = self._jaxpr.in_avals
        self._inputs: list[Node | Shared] = [Shared() for _ in avals]
        row_axes = {x: row_axes_of(avals[self._params[x]].shape) for x in tables}
        for name in tables:
            slots = (self._slots[x] for x in self._slots_of[name])
            own = {GRADIENT: self._grads[name], TABLE: self._params[name]}
            for number, i in (own | dict(enumerate(slots, FIRST_SLOT))).items():
                self._inputs[i] = splitting.input_node(
                    number, avals[i], name, row_axes[name]
                )
        try:
            inlines = (*jaxprs.CALLS, "custom_jvp_call")
            self._split = splitting.Split(
                self._jaxpr, self._inputs, inlines, row_axes=row_axes
            )
        except NotLocalError as error:
            what = f"`{error.eqn.primitive.name}`" if error.eqn else str(error)
            return dict.fromkeys(
                error.tables or tables, f"does not treat each row alone (it has {what})"
            )
        found = {name: self._row_work(name) for name in tables}
        self.rows = {k: x for k, x in found.items() if isinstance(x, RowWork)}
        return {k: x for k, x in found.items() if isinstance(x, str)}

    def _row_work(self, name: str) -> RowWork | str:
        slots, outputs = self._slots_of[name], self._split.outputs
        before = [self._grads[name], *map(self._slots.get, slots)]
        after = [self._updates.get(name), *map(self._new_slots.get, slots)]
        strays = (x for i, x in enumerate(outputs) if i not in after)
        if None in after or any(getattr(x, "table", None) == name for x in strays):
            return "keeps state of the table that has no entry for each row"
        results = {}
        for key, i, j in zip([PARAMS, *slots], before, after, strict=True):
            old, new = self._jaxpr.in_avals[i], self._jaxpr.out_avals[j]  # type: ignore[index]
            try:
                results[key] = splitting.as_node(outputs[j], new)  # type: ignore[index]
            except NotLocalError:
                return "gives each row something of its own, such as noise"
            is_alike = old.shape == new.shape and (
                key == PARAMS or old.dtype == new.dtype
            )
            if not is_alike or results[key].table not in (name, None):
                return "changes the type of the table's state"
        dtype = dtypes.wide_dtype(*(x.dtype for x in results.values()))
        reader = idle.Reader(
            {TABLE: PARAMS} | dict(enumerate(slots, FIRST_SLOT)), dtype
        )
        for total in self._split.totals:
            if total.table == name and not (
                Program.of([total])[0].inputs == {GRADIENT} and reader.is_zero(total)
            ):
                return _STATISTIC
        step = reader.idle_step(results)
        return RowWork(results, step) if step else NO_FORM


def _is_input(x: Any) -> bool:
    return tracing.is_array(x) or isinstance(x, jax.ShapeDtypeStruct)


@dataclasses.dataclass
class _At:
    position: int


def _positions(named: Mapping[str, Any]) -> dict[str, int]:
    return {name: x.position for name, x in named.items() if isinstance(x, _At)}
