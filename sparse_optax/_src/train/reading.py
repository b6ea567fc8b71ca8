"""Reading a stock optimizer: what it does to a row, with and without a gradient."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sparse_optax._src.base import dtypes, trees
from sparse_optax._src.catch_up import idle, waiting
from sparse_optax._src.catch_up.idle import PARAMS, IdleStep
from sparse_optax._src.engine import stages
from sparse_optax._src.engine.leaves import Leaf
from sparse_optax._src.engine.program_rule import FIRST_SLOT, TABLE
from sparse_optax._src.lazy.traced_update import (
    STATISTIC,
    Arguments,
    RowPrograms,
    TableArrays,
    TracedUpdate,
    UnfitError,
    Update,
)
from sparse_optax._src.rows.programs import splitting
from sparse_optax._src.rows.programs.program import Node, NotLocalError

NO_FORM = "moves rows that have no gradient, in a way that has no closed form"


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

    update: Update
    arguments: Arguments
    tables: Collection[str]

    def __post_init__(self) -> None:
        self._traced = TracedUpdate(self.update, self.arguments)
        (grads, state, params), (updates, new) = (
            self._traced.inputs,
            self._traced.outputs,
        )
        # By name, the position of each array among the inputs or the outputs.
        self._grads, self._params, self._updates = map(
            trees.by_name, (grads, params, updates)
        )
        self._slots, self._new_slots = map(waiting.slots_in, (state, new))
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
        return bool(self._programs.totals)

    def run(self, arguments: Arguments, leaves: Mapping[str, Leaf]) -> stages.Stepped:
        """See `RowPrograms.run`. The results have anything for the arrays of `rows`."""
        works = [(x.results, x.idle) for x in self.rows.values()]
        return self._programs.run(arguments, leaves, works)

    @functools.cached_property
    def _slots_of(self) -> dict[str, list[str]]:
        """A guess from paths and shapes. `Split` refuses a table if it is wrong."""
        avals, found = (
            self._traced.jaxpr.in_avals,
            {name: list[str]() for name in self.tables},
        )
        for slot, position in self._slots.items():
            parts = slot.split("/")
            ends = ("/".join(parts[i:]) for i in range(1, len(parts) + 1))
            if (table := next((x for x in ends if x in self._params), None)) in found:
                shape = avals[self._params[table]].shape
                rows = waiting.vector_dims(shape)
                if avals[position].shape in (shape, rows, (*rows, 1)):
                    found[table].append(slot)
        return found

    def _arrays_of(self, name: str) -> TableArrays:
        slots, param = self._slots_of[name], self._params[name]
        return TableArrays(
            [self._grads[name], *(self._slots[x] for x in slots)],
            [self._updates.get(name), *map(self._new_slots.get, slots)],
            param,
            len(waiting.vector_dims(self._traced.arrays[param].shape)),
        )

    def _read(self, tables: list[str]) -> dict[str, str]:
        """Sets `rows`, or gives the faults of some tables."""
        arrays = {name: self._arrays_of(name) for name in tables}
        try:
            self._programs = RowPrograms(
                self._traced, arrays, splitting.WITH_CUSTOM_JVP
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
        slots = self._slots_of[name]
        try:
            results = dict(
                zip([PARAMS, *slots], self._programs.results_of(name), strict=True)
            )
        except UnfitError as error:
            return str(error)
        dtype = dtypes.wide_dtype(*(x.dtype for x in results.values()))
        reader = idle.Reader(
            {TABLE: PARAMS} | dict(enumerate(slots, FIRST_SLOT)), dtype
        )
        # Skipped rows may not count in a sum.
        if not all(reader.is_zero(x) for x in self._programs.totals if x.table == name):
            return STATISTIC
        step = reader.idle_step(results)
        return RowWork(results, step) if step else NO_FORM
