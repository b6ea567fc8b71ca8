"""Tracing a stock `update`, and splitting it into a program for each table's rows."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.base import jax_internals, trees
from sparse_optax._src.base.aliases import PyTree
from sparse_optax._src.engine import program_rule, step, together
from sparse_optax._src.engine.leaves import Leaf
from sparse_optax._src.engine.program_rule import FIRST_SLOT, GRADIENT, TABLE
from sparse_optax._src.engine.stages import Stepped
from sparse_optax._src.rows.programs import splitting
from sparse_optax._src.rows.programs.program import Expr, NotLocalError, Program
from sparse_optax._src.rows.programs.splitting import Shared

Arguments = tuple[optax.Updates, optax.OptState, optax.Params | None]
# `update(grads, state, params)`, with its extra arguments already bound.
Update = Callable[..., Stepped]

STATISTIC = "takes a statistic of the whole table or its state"
_OWN_VALUES = "gives each row something of its own, such as noise"


class TableArrays(NamedTuple):
    """Where the arrays of one table are among the inputs and outputs of a trace.

    Attributes:
        inputs: The positions of the gradient, and then of each per-row state array.
        outputs: The positions of the update and the new state arrays; None if absent.
        param: The position of the table itself, if the parameters were given.
        row_axes: How many leading axes of these arrays number the rows.
    """

    inputs: Sequence[int]
    outputs: Sequence[int | None]
    param: int | None
    row_axes: int


class TracedUpdate:
    """`update(*arguments)` as a jaxpr, which has an input for each array.

    An argument may have a `jax.ShapeDtypeStruct` in place of an array.

    Attributes:
        arrays: The arrays of the arguments.
        inputs: `arguments`, with each array replaced by its position in the inputs.
        outputs: `(updates, state)`, with each array replaced by its output position.
        results: Rebuilds `(updates, state)` from the outputs of `jaxpr`.
    """

    def __init__(self, update: Update, arguments: Arguments) -> None:
        self._arguments, self.arrays = trees.Skeleton.of(arguments, _is_input)

        def call(*arrays: jax.Array) -> list[jax.Array]:
            results = update(*self._arguments.filled(arrays))
            self.results, taken = trees.Skeleton.of(results, trees.is_array)
            return taken

        self.jaxpr = jax_internals.without_dead_code(jax.make_jaxpr(call)(*self.arrays))
        self.inputs = self._arguments.positions()
        self.outputs = self.results.positions()

    @functools.cached_property
    def inputs_read(self) -> set[int]:
        jaxpr, _ = jax_internals.open_up(self.jaxpr)
        operands = (x for eqn in jaxpr.eqns for x in eqn.invars)
        used = set(map(id, (*operands, *jaxpr.outvars)))
        return {i for i, var in enumerate(jaxpr.invars) if id(var) in used}

    def arrays_in(self, arguments: Arguments) -> list[jax.Array | None]:
        given = self._arguments.treedef.flatten_up_to(arguments)
        pairs = zip(given, self._arguments.kept, strict=True)
        return [x for x, kept in pairs if kept is None]


def _is_input(x: object) -> bool:
    return trees.is_array(x) or isinstance(x, jax.ShapeDtypeStruct)


class UnfitError(NotLocalError):
    """The update cannot step a table from its listed rows alone. The text says why."""


@dataclasses.dataclass
class RowPrograms:
    """A traced update, split into a program for each table and their shared work.

    `inlines` and `stand_in_lengths` are passed to `splitting.Split`.

    Raises:
        NotLocalError: If the update mixes rows other than by summing over all of them.
    """

    traced: TracedUpdate
    tables: Mapping[Any, TableArrays]
    inlines: Sequence[str]
    stand_in_lengths: Set[int] = frozenset()

    def __post_init__(self) -> None:
        jaxpr = self.traced.jaxpr
        self._inputs: list[Expr | Shared] = [Shared() for _ in jaxpr.in_avals]
        for key, ((gradient, *slots), _, param, row_axes) in self.tables.items():
            numbered = [(GRADIENT, gradient), (TABLE, param)]
            for number, i in (*numbered, *enumerate(slots, FIRST_SLOT)):
                if i is not None:
                    aval = jaxpr.in_avals[i]
                    self._inputs[i] = splitting.input_node(number, aval, key, row_axes)
        counts = {key: table.row_axes for key, table in self.tables.items()}
        self._split = splitting.Split(
            jaxpr, self._inputs, self.inlines, self.stand_in_lengths, counts
        )

    @property
    def totals(self) -> list[Expr]:
        """The expressions that the update sums over all rows of a table."""
        return self._split.totals

    def results_of(self, key: Hashable) -> list[Expr]:
        """Returns the expressions of table `key`'s update and new state arrays."""
        table, jaxpr, outputs = self.tables[key], self.traced.jaxpr, self._split.outputs
        positions = [j for j in table.outputs if j is not None]
        others = (x for j, x in enumerate(outputs) if j not in positions)
        has_other_rows = any(getattr(x, "table", None) == key for x in others)
        if None in table.outputs or has_other_rows:
            raise UnfitError("keeps state of the table that has no entry for each row")
        results: list[Expr] = []
        for i, j in zip(table.inputs, positions, strict=True):
            old, new = jaxpr.in_avals[i], jaxpr.out_avals[j]
            try:
                node = splitting.as_node(outputs[j], new)
            except NotLocalError:
                raise UnfitError(_OWN_VALUES) from None
            # The first result is the update, whose dtype need not be the gradient's.
            fits = old.shape == new.shape and (not results or old.dtype == new.dtype)
            if not fits or node.table not in (key, None):
                raise UnfitError("changes the type of the table's state")
            results.append(node)
        # Only the gradient may be summed over rows; other sums make XLA copy arrays.
        for total in self.totals:
            if total.table == key and Program.of([total])[0].inputs != {GRADIENT}:
                raise UnfitError(STATISTIC)
        return results

    def run(
        self, arguments: Arguments, leaves: Mapping[Any, Leaf], expressions: PyTree
    ) -> Stepped:
        """Runs the shared work. The tables' results come back as unevaluated `Expr`s.

        Args:
            arguments: The arguments of `update`. The tables' arrays are not read.
            leaves: The sparse gradient of each table, for the sums over its rows.
            expressions: A tree of the `Expr`s that will be evaluated afterwards.
        """
        arrays = self.traced.arrays_in(arguments)
        for shared, array in zip(self._inputs, arrays, strict=True):
            if isinstance(shared, Shared):
                shared.value = array
        needed = [x for x in self._split.outputs if isinstance(x, Shared)]
        needed += Program.of(jax.tree.leaves(expressions))[1]
        needed = [x for x in needed if x.value is None]

        def shared_work() -> list[jax.Array]:
            self._split.run(lambda node: _total(node, leaves[node.table]))
            return [jnp.asarray(x.value) for x in needed]

        # An inner `jit` makes this one equation, which `sparsify` interprets faster.
        is_traced = jax_internals.is_traced(arguments)
        grads = [leaf.grad for leaf in leaves.values()]
        joined = lambda: together.on_a_mesh(shared_work, grads)
        results = jax.jit(joined)() if is_traced else shared_work()
        for shared, result in zip(needed, results, strict=True):
            shared.value = result
        value = lambda x: jnp.asarray(x.value) if isinstance(x, Shared) else x
        return self.traced.results.filled(list(map(value, self._split.outputs)))


def _total(node: Expr, leaf: Leaf) -> jax.Array:
    return step.total(program_rule.ProgramRule.of([node], is_total=True), leaf)
