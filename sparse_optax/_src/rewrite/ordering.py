"""Making the update of a table wait for the loss and the other results.

XLA writes a table in place only if all reads of it come first (see `rows/order.py`).
The update waits for the gradient, but the gradient need not depend on a metric. It need
not even depend on the loss, if the loss is linear in the rows or they are recomputed.
"""

from collections.abc import Callable, Sequence, Set
from typing import NamedTuple

import jax

from sparse_optax._src.base import jax_internals, jaxprs
from sparse_optax._src.base.jax_internals import Atom, Aval, Eqn, Jaxpr
from sparse_optax._src.rewrite import values
from sparse_optax._src.rewrite.dense_values import Annotated, Computed
from sparse_optax._src.rewrite.values import Sparse, Value
from sparse_optax._src.rows import dispatch, order, placement, shards


class Awaited:
    """The results computed so far that must be ready before a table is overwritten."""

    def __init__(self) -> None:
        self._waiting: list[jax.Array] = []
        # For each set of mesh axes, a scalar that depends on the awaited results that
        # vary over those axes in a `shard_map`.
        self._totals: dict[frozenset[str], jax.Array] = {}

    def copy(self) -> "Awaited":
        """Returns a copy for a loop's or a branch's body, so that no tracer escapes."""
        copy = Awaited()
        copy._waiting, copy._totals = list(self._waiting), dict(self._totals)
        return copy

    def add(self, result: object, *, if_scalar: bool) -> None:
        result = result.array if isinstance(result, Annotated | Computed) else result
        if not (isinstance(result, jax.Array) and jax_internals.is_traced(result)):
            return
        aval = jax.typeof(result)
        is_summable = values.is_numeric(aval) and placement.is_plain(aval)
        if is_summable and not (if_scalar and aval.ndim):
            self._waiting.append(result)

    def before(self, rows: Sparse) -> Sparse:
        """Returns `rows`, with ids that XLA must compute after the awaited results."""
        ids = self.ids_after(rows.ids, rows.aval)
        if ids is rows.ids:
            return rows
        if summands := rows.summands:
            pieces = {
                key: x._replace(ids=self.ids_after(x.ids, rows.aval))
                for key, x in summands.pieces.items()
            }
            summands = summands._replace(pieces=pieces)
        parts = (
            x._replace(ids=self.ids_after(x.ids, rows.aval))
            for x in rows.entries.noted_parts
        )
        return rows.replaced(ids=ids).with_summands(summands).with_parts(parts)

    def ids_after(self, ids: jax.Array, aval: Aval) -> jax.Array:
        while self._waiting:
            total = placement.sharded(order.summary(self._waiting.pop()), aval)
            axes = shards.varying_axes(total)
            earlier = placement.sharded(self._totals.get(axes, 0.0), aval)
            self._totals[axes] = earlier + total
        totals = (placement.sharded(x, aval) for x in self._totals.values())
        return order.after(ids, *totals)


class LateReads:
    """Backward-pass products that read a table, and so must precede its update."""

    def __init__(self) -> None:
        self._by_trace: list[tuple[object, Awaited]] = []

    def _of_this_trace(self) -> Awaited:
        trace = jax_internals.current_trace()
        for own, awaited in self._by_trace:
            if own == trace:
                return awaited
        self._by_trace.append((trace, awaited := Awaited()))
        return awaited

    def add(self, product: Value) -> None:
        array = product.values if isinstance(product, Sparse) else product
        self._of_this_trace().add(array, if_scalar=False)

    def before(self, rows: Sparse) -> Sparse:
        return self._of_this_trace().before(rows)


class Schedule(NamedTuple):
    """The equations of a jaxpr, in the order in which to interpret them.

    Attributes:
        late: Results computed from the lookups that `reads_first` moved earlier.
            Gradients and writes must wait for these results.
        writers: The `id()` of each equation that may write rows without depending on a
            gradient. No gradient orders such a write, so it must wait for reads itself.
    """

    eqns: Sequence[Eqn]
    late: Set[Atom] = frozenset()
    writers: Set[int] = frozenset()


def reads_first(jaxpr: Jaxpr, is_table: Callable[[Aval], bool]) -> Schedule:
    """Moves each lookup before the gradients and writes that it does not depend on.

    For example, a step may compute a loss from the old table after making the new one.
    """

    def has_on_table(eqn: Eqn, names: tuple[str, ...]) -> bool:
        return any(
            e.primitive.name in names and is_table(e.invars[0].aval)
            for e in jaxprs.with_inner(eqn)
        )

    def steps_rows(eqn: Eqn) -> bool:
        return any(
            e.primitive.name == jaxprs.DEFERRED_STEP
            or ((x := dispatch.traced(e)) and x.written)
            for e in jaxprs.with_inner(eqn)
        )

    # Equations are sorted by *round*: the largest number of gradients (scatter-adds
    # into tables) on any path up to and including the equation. A write of rows that
    # depends on no gradient also starts a round.
    rounds: dict[Atom, int] = {}
    ranked, late, writers, begun, last_effect = [], set(), set(), 0, 0
    for eqn in jaxpr.eqns:
        operands = [x for x in eqn.invars if not jaxprs.is_literal(x)]
        own = max((rounds.get(x, 0) for x in operands), default=0)
        if has_on_table(eqn, ("scatter-add",)) or (not own and steps_rows(eqn)):
            own += 1
            if not jaxprs.is_backward(eqn, False):
                writers.add(id(eqn))
        if eqn.effects:
            own = last_effect = max(own, last_effect)
        if own < begun and (
            any(x in late and rounds[x] == own for x in operands)
            or has_on_table(eqn, ("gather", "dynamic_slice", dispatch.NAME))
        ):
            late.update(eqn.outvars)
        begun = max(begun, own)
        rounds.update(dict.fromkeys(eqn.outvars, own))
        ranked.append((own, eqn))
    if not late:
        return Schedule(jaxpr.eqns, writers=writers)
    uses = [(x, own) for own, eqn in ranked for x in eqn.invars]
    uses += [(x, begun + 1) for x in jaxpr.outvars]
    is_late = lambda x: not jaxprs.is_literal(x) and x in late and not is_table(x.aval)
    needed = {x for x, own in uses if is_late(x) and rounds[x] < own}
    ranked.sort(key=lambda pair: pair[0])
    return Schedule([eqn for _, eqn in ranked], needed, writers)
