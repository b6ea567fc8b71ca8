"""Refusing a sparsified step that changes an exact optimizer's update.

Such a step sees the update as a plain array, which it may measure, cast or drop. So we
follow that array, and look at what reaches the parameters.
"""

import collections
import enum
import functools
from collections.abc import Iterable, Sequence

from sparse_optax._src.base import checks, jaxprs
from sparse_optax._src.base import kinds as kinds_lib
from sparse_optax._src.base.jaxprs import MARKER_PREFIX
from sparse_optax._src.jaxpr.graph import Graph, Node, reachable
from sparse_optax._src.rows import dispatch, row_map
from sparse_optax._src.sparsify import lagging

_KEEP_VALUES = (*kinds_lib.CASTS, "optimization_barrier", "select_n", "stop_gradient")


class _Kind(enum.IntEnum):
    """Of an array that may be either of two, the later kind counts."""

    OTHER = enum.auto()
    STORED = enum.auto()
    UPDATE = enum.auto()
    CHANGED = enum.auto()


def check(graph: Graph) -> None:
    """Raises if a final update is changed or dropped, or follows the wrong stage."""
    if finals := list(filter(_is_final_update, graph.computed)):
        _check_unchanged(graph)
        _check_kept_with_state(graph, finals)
        _check_caught_up_once(graph, finals)
        _check_earlier_stages(graph, finals)
        aware = {x: _aware_of_times(graph, x) for x in {x.shape for x in finals}}
        for update in finals:
            _check_not_edited_after(graph, update, aware[update.shape])


def _check_unchanged(graph: Graph) -> None:
    kinds: dict[Node, _Kind] = {}

    def kind_of(node: Node) -> _Kind:
        if node not in kinds:
            kinds[node] = max(map(kind_of, node.aliases), default=_Kind.STORED)
        return kinds[node]

    for node in graph.computed:
        alike = [x for x in node.sources if x.shape == node.shape]
        kinds[node] = _result(node, [kind_of(x) for x in alike])
        is_entering = _name(node) == MARKER_PREFIX + "enter"
        if is_entering and any(kind_of(x) >= _Kind.UPDATE for x in node.sources):
            raise _refusal(node)


class _Fate(enum.IntEnum):
    """Whether an array goes into the results of the step."""

    DROPPED = enum.auto()
    SOMETIMES = enum.auto()
    KEPT = enum.auto()


def _check_kept_with_state(graph: Graph, finals: Sequence[Node]) -> None:
    """Skipped rows follow the state, so it may not go on without the update."""
    readers, outputs = graph.readers, set(graph.outputs)

    def fate(start: Node) -> _Fate:
        onward = lambda x: [y for y in readers[x] if y.shape == start.shape]
        reached = reachable([start], onward)
        cases = lambda x: x.sources[1:] if _name(x) == "select_n" else x.aliases
        is_sure = lambda x: reached.issuperset(cases(x))
        sure = reachable([start], lambda x: filter(is_sure, onward(x)))
        return _Fate(1 + bool(reached & outputs) + bool(sure & outputs))

    first_slots = {
        id(x.sources): x
        for x in reversed(graph.computed)
        if x.made
        and (traced := dispatch.traced(x.made.eqn))
        and x.made.result in traced.results.slots
    }
    for update in finals:
        ancestors = collections.deque(update.sources)
        while ancestors and id(ancestors[0].sources) not in first_slots:
            ancestors += ancestors.popleft().sources[:1]
        if ancestors and fate(update) < fate(first_slots[id(ancestors[0].sources)]):
            raise ValueError(
                "sparsify: the step keeps the new state of a sparse_optax.exact "
                f"optimizer, but may drop its update of shape {update.shape}. Skipped "
                "rows would move all the same. To skip a step, put the state back too. "
                "To freeze a table, keep the optimizer off it with "
                "sparse_optax.partition."
            )


def _check_caught_up_once(graph: Graph, finals: Sequence[Node]) -> None:
    """Refuses the steps that `lagging` could not put right."""
    keeps_values = lambda x: not x.made or _name(x) in _KEEP_VALUES
    is_update = lambda x: _name(x) == MARKER_PREFIX + "leave"

    def readers(starts: Iterable[Node]) -> set[Node]:
        same = reachable(starts, lambda x: filter(keeps_values, graph.readers[x]))
        return {reader for x in same for reader in graph.readers[x]} - same

    def earlier(node: Node) -> Sequence[Node]:
        return () if is_update(node) or _name(node) == row_map.NAME else node.sources

    @functools.cache
    def read_as_stored(call: int) -> set[Node]:
        is_entering = lambda x: _name(x) == MARKER_PREFIX + "enter"
        entered = filter(is_entering, graph.computed)
        starts = (x for x in entered if x.made and x.made.eqn.params["call"] == call)
        return {x for x in reachable(starts, earlier) if earlier(x) or not x.made}

    given_current = readers(filter(lagging.is_for_the_loss, graph.computed))
    is_wrong = any(_name(x) == row_map.NAME for x in given_current)
    for update in finals:
        sums = {x for x in readers([update]) if _name(x) == "add"}
        alike = lambda x, shape=update.shape: [
            y for y in earlier(x) if y.shape == shape
        ]
        versions = reachable(sums, alike)
        call, _ = update.made.eqn.params["entered"]  # type: ignore[union-attr]
        if is_wrong or sums & given_current or versions & read_as_stored(call):
            raise ValueError(
                "sparsify: the loss reads the stored rows of a table of shape "
                f"{update.shape}, which lag behind its sparse_optax.exact optimizer, "
                "and they cannot be caught up in this step. Give `tx.update` the "
                "parameters that were differentiated, or take the gradient at "
                "sparse_optax.exact.current(params, opt_state)."
            )


def _aware_of_times(graph: Graph, shape: tuple) -> set[Node]:
    """What reads the new `last_step` of such a table: a flush, or a later step."""

    def is_times(x: Node) -> bool:
        is_per_row = bool(x.shape) and x.shape == shape[: len(x.shape)]
        return _name(x) == dispatch.NAME and is_per_row and x.aval.dtype == "uint32"

    return reachable(filter(is_times, graph.computed), lambda x: graph.readers[x])


def _check_not_edited_after(graph: Graph, update: Node, aware: set[Node]) -> None:
    """An edit of the new table, such as clipping it, would miss the steps it owes."""
    onward = lambda x: [y for y in graph.readers[x] if y.shape == update.shape]
    harmless = (*_KEEP_VALUES, *kinds_lib.IDENTITIES, dispatch.NAME, "")
    cast = reachable([update], lambda x: (y for y in onward(x) if _name(y) in harmless))
    sums = {y for x in cast for y in onward(x) if _name(y) == "add"}
    keeps = lambda x: x in aware or _name(x) in harmless
    kept = reachable(sums, lambda x: filter(keeps, onward(x)))
    edits = [y for x in kept for y in onward(x) if y not in kept]
    outputs = set(graph.outputs)
    if kept.isdisjoint(outputs) and reachable(edits, onward) & outputs:
        raise ValueError(
            f"sparsify: {jaxprs.user_line(edits[0].blamed)} edits a table after a "
            "sparse_optax.exact optimizer has stepped it. Its rows lag, so they would "
            "not end as in the dense run. Keep rows fixed with "
            "sparse_optax.freeze_rows, or use a lazy optimizer."
        )


def _check_earlier_stages(graph: Graph, finals: Sequence[Node]) -> None:
    """Raises if an exact optimizer's gradient is an update that has a caution."""
    params = lambda node: node.made.eqn.params
    calls = {
        params(x)["call"]: x
        for x in graph.computed
        if _name(x) == MARKER_PREFIX + "enter"
    }

    def earlier(node: Node) -> Sequence[Node]:
        if _name(node) == MARKER_PREFIX + "leave":
            call, position = params(node)["entered"]
            return [calls[call].sources[position]]
        is_plain = _name(node) != "gather" and not _name(node).startswith("scatter")
        return [x for x in node.sources if x.shape == node.shape and is_plain]

    for node in reachable(finals, earlier):
        is_update = _name(node) == MARKER_PREFIX + "leave" and not _is_final_update(
            node
        )
        if is_update and (fault := params(node)["caution"]):
            raise checks.before_exact(f"A table of shape {node.shape}", fault)


def _name(node: Node) -> str:
    return node.made.eqn.primitive.name if node.made else ""


def _is_final_update(node: Node) -> bool:
    is_leaving = _name(node) == MARKER_PREFIX + "leave"
    return is_leaving and node.made.eqn.params["is_final"]  # type: ignore[union-attr]


def _result(node: Node, operands: Sequence[_Kind]) -> _Kind:
    name, latest = _name(node), max(operands, default=_Kind.OTHER)
    if _is_final_update(node):
        return _Kind.UPDATE
    if name in _KEEP_VALUES:
        return latest
    if name in ("add", "sub") and _Kind.STORED in operands:
        if latest == _Kind.CHANGED or (latest, name) == (_Kind.UPDATE, "sub"):
            raise _refusal(node)
        return _Kind.STORED
    return _Kind.CHANGED if latest >= _Kind.UPDATE else _Kind.OTHER


def _refusal(node: Node) -> ValueError:
    line = jaxprs.user_line(node.blamed)
    return checks.changed_after_exact(f"sparsify: what is applied at {line}")
