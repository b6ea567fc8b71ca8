"""Refusing a sparsified step that changes an exact optimizer's update.

That update is *final*: the optimizer's state assumes that it is applied unchanged. But
the step sees a plain array, and may measure, cast or drop it. So we follow that array
through the graph, and check what reaches the parameters.
"""

import collections
import enum
import functools
from collections.abc import Iterable, Sequence

from sparse_optax._src.base import checks, jaxprs, kinds
from sparse_optax._src.base.aliases import Shape
from sparse_optax._src.jaxpr.graph import Graph, Neighbours, Node, reachable
from sparse_optax._src.rows import dispatch, row_map
from sparse_optax._src.sparsify import lagging
from sparse_optax._src.sparsify.handover import ENTER, LEAVE

_KEEP_VALUES = (*kinds.CASTS, "optimization_barrier", "select_n", "stop_gradient")


class _Kind(enum.IntEnum):
    """What an array holds. If two kinds are possible, the one listed later is used."""

    OTHER = enum.auto()
    STORED = enum.auto()  # an input of the step, perhaps with updates added
    UPDATE = enum.auto()  # an exact optimizer's update, which must not be changed
    CHANGED = enum.auto()  # the result of arithmetic on a final update


def check(graph: Graph) -> None:
    """Raises if the traced step misuses the update of an exact optimizer."""
    if finals := list(filter(_is_final_update, graph.computed)):
        _check_unchanged(graph)
        _check_kept_with_state(graph, finals)
        _check_caught_up_once(graph, finals)
        _check_earlier_stages(graph, finals)
        aware = {x: _after_last_step(graph, x) for x in {x.shape for x in finals}}
        for update in finals:
            _check_not_edited_after(graph, update, aware[update.shape])


def _check_unchanged(graph: Graph) -> None:
    found: dict[Node, _Kind] = {}

    def kind_of(node: Node) -> _Kind:
        if node not in found:
            found[node] = max(map(kind_of, node.aliases), default=_Kind.STORED)
        return found[node]

    for node in graph.computed:
        alike = [x for x in node.sources if x.shape == node.shape]
        found[node] = _result(node, [kind_of(x) for x in alike])
        if node.name == ENTER and any(kind_of(x) >= _Kind.UPDATE for x in node.sources):
            raise _refusal(node)


def _check_kept_with_state(graph: Graph, finals: Sequence[Node]) -> None:
    """Raises if the step keeps an optimizer's new state, but may drop its update."""
    outputs = set(graph.outputs)

    def fate(start: Node) -> tuple[bool, bool]:
        """Returns `(may reach an output, always reaches an output)` for `start`."""
        onward = _readers_of_shape(graph, start.shape)
        reached = reachable([start], onward)
        cases = lambda x: x.sources[1:] if x.name == "select_n" else x.aliases
        is_sure = lambda x: reached.issuperset(cases(x))
        sure = reachable([start], lambda x: filter(is_sure, onward(x)))
        return bool(reached & outputs), bool(sure & outputs)

    # `id(x.sources)` identifies an equation, since all its results share that list.
    is_slot = lambda x: (op := x.row_op) and x.made.result in op.results.slots
    first_slots = {id(x.sources): x for x in reversed(graph.computed) if is_slot(x)}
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
    """Raises unless the rows that the loss reads were caught up exactly once."""
    keeps_values = lambda x: not x.made or x.name in _KEEP_VALUES

    def readers(starts: Iterable[Node]) -> set[Node]:
        same = reachable(starts, lambda x: filter(keeps_values, graph.readers[x]))
        return {reader for x in same for reader in graph.readers[x]} - same

    def earlier(node: Node) -> Sequence[Node]:
        return () if node.name in (LEAVE, row_map.NAME) else node.sources

    earlier_of_shape = lambda shape, x: [y for y in earlier(x) if y.shape == shape]

    @functools.cache
    def read_as_stored(call: int) -> set[Node]:
        starts = (x for x in graph.named(ENTER) if x.eqn.params["call"] == call)
        return {x for x in reachable(starts, earlier) if earlier(x) or not x.made}

    given_current = readers(x for x in graph.computed if lagging.is_for_the_loss(x.eqn))
    is_wrong = any(x.name == row_map.NAME for x in given_current)
    for update in finals:
        sums = {x for x in readers([update]) if x.name == "add"}
        versions = reachable(sums, functools.partial(earlier_of_shape, update.shape))
        call, _ = update.eqn.params["entered"]
        if is_wrong or sums & given_current or versions & read_as_stored(call):
            raise ValueError(
                "sparsify: the loss reads the stored rows of a table of shape "
                f"{update.shape}, which lag behind its sparse_optax.exact optimizer, "
                "and they cannot be caught up in this step. Give `tx.update` the "
                "parameters that were differentiated, or take the gradient at "
                "sparse_optax.exact.current(params, opt_state)."
            )


def _after_last_step(graph: Graph, shape: Shape) -> set[Node]:
    """Returns the nodes that depend on the new `last_step` of a table of `shape`."""
    is_per_row = lambda x: x.shape and x.shape == shape[: len(x.shape)]
    per_row = filter(is_per_row, graph.named(dispatch.NAME))
    last_steps = (x for x in per_row if x.aval.dtype == "uint32")
    return reachable(last_steps, lambda x: graph.readers[x])


def _check_not_edited_after(graph: Graph, update: Node, aware: set[Node]) -> None:
    """Raises if the step edits a table after adding `update`, while its rows wait.

    Edits by the nodes in `aware` are allowed: like `flush`, they read `last_step`.
    """
    onward = _readers_of_shape(graph, update.shape)
    harmless = (*_KEEP_VALUES, dispatch.NAME, "")
    cast = reachable([update], lambda x: (y for y in onward(x) if y.name in harmless))
    sums = {y for x in cast for y in onward(x) if y.name == "add"}
    keeps = lambda x: x in aware or x.name in harmless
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
    """Raises if an exact optimizer follows a lazy stage that would make it inexact."""
    calls = {x.eqn.params["call"]: x for x in graph.named(ENTER)}

    def earlier(node: Node) -> Sequence[Node]:
        if node.name == LEAVE:
            call, position = node.eqn.params["entered"]
            return [calls[call].sources[position]]
        is_plain = node.name != "gather" and not node.name.startswith("scatter")
        return [x for x in node.sources if x.shape == node.shape and is_plain]

    for node in reachable(finals, earlier):
        is_update = node.name == LEAVE and not _is_final_update(node)
        if is_update and (fault := node.eqn.params["caution"]):
            raise checks.before_exact(f"A table of shape {node.shape}", fault)


def _readers_of_shape(graph: Graph, shape: Shape) -> Neighbours:
    return lambda node: [x for x in graph.readers[node] if x.shape == shape]


def _is_final_update(node: Node) -> bool:
    return node.name == LEAVE and node.eqn.params["is_final"]


def _result(node: Node, operands: Sequence[_Kind]) -> _Kind:
    name, latest = node.name, max(operands, default=_Kind.OTHER)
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
