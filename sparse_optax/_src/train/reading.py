"""Finding out what a stock optimizer does to a row, with and without a gradient."""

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
from sparse_optax._src.rows.programs.program import Expr, NotLocalError

NO_FORM = "moves rows that have no gradient, in a way that has no closed form"


class RowWork(NamedTuple):
    """What an optimizer does to each row of one table."""

    results: dict[str, Expr]  # the table's update, and each state array's new value
    idle: IdleStep  # the optimizer's step for a row with no gradient, in closed form

    @property
    def slots(self) -> list[str]:
        return [name for name in self.results if name != PARAMS]

    @property
    def needs_watching(self) -> bool:
        """Whether each step must measure the error of approximating missed steps.

        Missed steps that divide by `sqrt(nu) + eps` are summed approximately (see
        `catch_up/missed.py`). That is known to be accurate only for a constant `eps`
        and the usual b1 and b2.
        """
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
        if not (divisor := self.idle.divisor) or self.needs_watching:
            return None
        eps, eps_root = divisor.beside.number, divisor.under.number
        return {f"eps {eps:.3g} and eps_root {eps_root:.3g}": jnp.zeros((), bool)}

    @property
    def decays(self) -> tuple[float, float] | None:
        """The decay rates of `m` and `v` in `m / sqrt(v)`; None if not constant."""
        terms = self.idle.terms.values()
        sources = [idle.Source.parse(x) for own in terms for x in own]
        decay = lambda name: 1 if (x := self.idle.decay_of(name)) is None else x.number
        pairs = [(decay(x.array), decay(x.over)) for x in sources if x.over]
        return max(pairs) if pairs and all(None not in x for x in pairs) else None


@dataclasses.dataclass
class Reading:
    """Traces `update(grads, state, params)`, and finds what it does to each table.

    Args:
        update: The `update` of a stock optimizer.
        arguments: The three arguments. Only their shapes and dtypes are used.
        tables: The names of the leaves to analyse.

    Attributes:
        rows: The `RowWork` of each table that can be stepped on its listed rows alone.
        faults: Why each other table needs the dense step, as a phrase for a warning.
    """

    update: Update
    arguments: Arguments
    tables: Collection[str]

    def __post_init__(self) -> None:
        self._traced = TracedUpdate(self.update, self.arguments)
        grads, state, params = self._traced.inputs
        updates, new = self._traced.outputs
        # These map an array's name to its position in the trace's inputs or outputs.
        self._grads, self._params = trees.by_name(grads), trees.by_name(params)
        self._updates = trees.by_name(updates)
        self._slots, self._new_slots = map(waiting.slots_in, (state, new))
        self.rows: dict[str, RowWork] = {}
        self.faults: dict[str, str] = {}
        self.exclude({})

    def exclude(self, faults: Mapping[str, str]) -> None:
        """Analyses the call again. `faults` names tables to leave dense, and why."""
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
        """Runs `update`, but returns placeholders for the tables in `self.rows`."""
        works = [(x.results, x.idle) for x in self.rows.values()]
        return self._programs.run(arguments, leaves, works)

    @functools.cached_property
    def _slots_of(self) -> dict[str, list[str]]:
        """Guesses each table's slots from paths and shapes. `_read` checks them."""
        avals = self._traced.jaxpr.in_avals
        found: dict[str, list[str]] = {name: [] for name in self.tables}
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
        """Puts each table's `RowWork` in `self.rows`. Returns why others have none."""
        arrays = {name: self._arrays_of(name) for name in tables}
        inlines = splitting.WITH_CUSTOM_JVP
        try:
            self._programs = RowPrograms(self._traced, arrays, inlines)
        except NotLocalError as error:
            return {
                name: self._why_not_local(name, error)
                for name in error.tables or tables
            }
        found = {name: self._row_work(name) for name in tables}
        self.rows = {k: x for k, x in found.items() if isinstance(x, RowWork)}
        return {k: x for k, x in found.items() if isinstance(x, str)}

    def _why_not_local(self, name: str, error: NotLocalError) -> str:
        avals = self._traced.jaxpr.in_avals
        rows = avals[self._params[name]].shape[:1]
        has_rows = lambda slot: avals[self._slots[slot]].shape[:1] == rows
        ends_like = lambda slot: any(f"/{slot}".endswith(f"/{x}") for x in self._params)
        if any(has_rows(x) and not ends_like(x) for x in self._slots):
            return "keeps its state in a tree that is not laid out like the parameters"
        what = f"`{error.eqn.primitive.name}`" if error.eqn else str(error)
        return f"mixes rows, or cannot be followed row by row (it has {what})"

    def _row_work(self, name: str) -> RowWork | str:
        slots = self._slots_of[name]
        try:
            nodes = self._programs.results_of(name)
        except UnfitError as error:
            return str(error)
        results = dict(zip([PARAMS, *slots], nodes, strict=True))
        dtype = dtypes.wide_dtype(*(x.dtype for x in results.values()))
        inputs = {TABLE: PARAMS} | dict(enumerate(slots, FIRST_SLOT))
        reader = idle.Reader(inputs, dtype)
        # Table-wide sums will run over listed rows only, so skipped rows must add zero.
        if not all(reader.is_zero(x) for x in self._programs.totals if x.table == name):
            return STATISTIC
        step = reader.idle_step(results)
        return RowWork(results, step) if step else NO_FORM
