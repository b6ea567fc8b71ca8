"""Making the loss of a sparsified step read caught-up rows, via `exact.current`.

An exact optimizer's stored rows *lag*: they have missed the steps that skipped them.
The loss needs them caught up, but is traced before `tx.update` reveals which optimizer
state belongs to the parameters. So a marker equation records that pair, and the trace
is edited afterwards. `final_updates` refuses a step in which the edit fails.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import optax

from sparse_optax._src.base import jax_internals, jaxprs, kinds, trees
from sparse_optax._src.base.jax_internals import Atom, Eqn, Jaxpr
from sparse_optax._src.exact import state as state_lib
from sparse_optax._src.exact.current import current
from sparse_optax._src.jaxpr.graph import Graph, Node, reachable
from sparse_optax._src.rows import row_map

_SCOPE = "sparsify_current"
_lag_p = jaxprs.marker(jaxprs.MARKER_PREFIX + "lag", lambda *avals, **_: avals[:1])


@dataclasses.dataclass(frozen=True, eq=False)
class _Layout:
    """`_lag_p` takes the `count` arrays of `(params, state)`, then the gradients."""

    skeleton: trees.Skeleton
    count: int
    times: dict[int, int]  # a waiting table's operand index -> its `last_step`'s index


class _Request(NamedTuple):
    """Asks to catch up the parameters at the positions `chosen` in `arrays`."""

    marker: Eqn
    chosen: Sequence[int]
    arrays: Sequence[Atom]


def mark(
    gradients: Sequence[jax.Array], state: optax.OptState, params: optax.Params
) -> None:
    """If `state` is an exact optimizer's, adds a marker that ties it to `params`."""
    if params is None or not state_lib.find(state):
        return
    skeleton, arrays = trees.Skeleton.of((params, state), trees.is_array)
    params, state = skeleton.filled(range(len(arrays)))
    named = trees.by_name(params)
    times = {
        named[name]: position
        for exact in state_lib.find(state)
        for name, position in trees.by_name(exact.last_step).items()
        if name in named
    }
    _lag_p.bind(*arrays, *gradients, layout=_Layout(skeleton, len(arrays), times))


def caught_up(jaxpr: Jaxpr) -> Jaxpr:
    """Removes the markers from `jaxpr`, and makes each loss read caught-up tables."""
    return _edited(jaxpr, _stale(Graph(jaxpr)))[0] if _has_marker(jaxpr) else jaxpr


def is_for_the_loss(eqn: Eqn) -> bool:
    """Whether `caught_up` inserted `eqn`, to catch up a table for the loss."""
    is_row_map = eqn.primitive.name == row_map.NAME
    return is_row_map and _SCOPE in jax_internals.scope_names(eqn)


def caught_up_whole(jaxpr: Jaxpr) -> set[tuple]:
    """Returns the shapes of the tables that `jaxpr` catches up whole for the loss."""
    eqns = filter(is_for_the_loss, jaxprs.equations(jaxpr))
    return {eqn.outvars[0].aval.shape for eqn in eqns}


def _has_marker(jaxpr: Jaxpr) -> bool:
    return any(eqn.primitive is _lag_p for eqn in jaxprs.equations(jaxpr))


def _stale(graph: Graph) -> dict[_Layout, list[int]]:
    """Finds, for each `_lag_p`, the tables that the loss reads without catching up."""
    stale: dict[_Layout, list[int]] = {}
    differentiated: list[Node] = []
    for node in graph.computed:
        if node.eqn.primitive is _lag_p:
            layout = node.eqn.params["layout"]
            ends = [*differentiated, *node.sources[layout.count :]]
            read = reachable(ends, lambda x: x.sources)
            is_read = [_origin(x) in read for x in node.sources]
            stale[layout] = [
                i
                for i in stale.get(layout, layout.times)  # a marker may be met twice
                if is_read[i] and not is_read[layout.times[i]]
            ]
        elif jaxprs.is_differentiated(node.blamed):
            differentiated.append(node)
    return stale


def _origin(node: Node) -> Node:
    while len(node.aliases) == 1:
        (node,) = node.aliases
    return node


def _edited(
    jaxpr: Jaxpr, stale: Mapping[_Layout, Sequence[int]]
) -> tuple[Jaxpr, list[_Request]]:
    """Replaces each `_lag_p` marker in `jaxpr` with code that catches tables up.

    Also returns the markers' `_Request`s, since the loss may lie in an outer jaxpr.
    """
    eqns: list[Eqn] = []
    requests: list[_Request] = []
    for eqn in jax_internals.open_up(jaxpr)[0].eqns:
        own: list[_Request] = []
        if eqn.primitive is _lag_p:
            layout = eqn.params["layout"]
            own.append(_Request(eqn, stale[layout], eqn.invars[: layout.count]))
        elif any(map(_has_marker, jax_internals.bodies(eqn))):
            edit = functools.partial(_edited_body, eqn, stale, own)
            eqn = jax_internals.with_bodies(eqn, edit)
        for request in own:
            eqns = _with_current(eqns, request, eqn.invars) if request.chosen else eqns
        requests += own
        if eqn.primitive is not _lag_p:
            eqns.append(eqn)
    return jax_internals.with_equations(jaxpr, eqns), requests


def _edited_body(
    eqn: Eqn, stale: Mapping[_Layout, Sequence[int]], outside: list, body: Jaxpr
) -> Jaxpr:
    """Runs `_edited` on a body of `eqn`, and passes its `_Request`s up in `outside`.

    The loss may be computed before `eqn`, so tables may need catching up there too. A
    request is passed up only if all its arrays are operands of `eqn`, or literals.
    """
    body, requests = _edited(body, stale)
    if eqn.primitive.name in (*kinds.CALLS, "cond"):
        invars = jax_internals.open_up(body)[0].invars
        given = dict(zip(invars[::-1], eqn.invars[::-1], strict=False))
        outer = lambda x: x if jaxprs.is_literal(x) else given.get(x)
        for request in requests:
            arrays = list(map(outer, request.arrays))
            if all(x is not None for x in arrays):
                outside.append(request._replace(arrays=arrays))
    return body


def _variables(atoms: Sequence[Atom]) -> Iterator[Atom]:
    return (x for x in atoms if not jaxprs.is_literal(x))


def _with_current(eqns: list[Eqn], request: _Request, ends: list[Atom]) -> list[Eqn]:
    """Inserts `current`, and makes the loss and whatever computes `ends` read it."""
    skeleton = request.marker.params["layout"].skeleton

    def catch_up(*arrays: jax.Array) -> list[jax.Array]:
        with jax.named_scope(_SCOPE):
            params = current(*skeleton.filled(arrays))
        leaves = list(filter(trees.is_array, jax.tree.leaves(params)))
        return [leaves[i] for i in request.chosen]

    with jax_internals.context_of(request.marker):
        call = jax_internals.call_of(catch_up, request.arrays)
    pairs = zip((request.arrays[i] for i in request.chosen), call.outvars, strict=True)
    new = {old: var for old, var in pairs if not jaxprs.is_literal(old)}
    operands, needed = set(_variables(request.arrays)), set(_variables(ends))
    earlier, later = list(eqns), collections.deque[Eqn]()
    while earlier and operands.isdisjoint(earlier[-1].outvars):
        eqn = earlier.pop()
        if jaxprs.is_differentiated(eqn) or not needed.isdisjoint(eqn.outvars):
            needed.update(_variables(eqn.invars))
            invars = [x if jaxprs.is_literal(x) else new.get(x, x) for x in eqn.invars]
            eqn = eqn.replace(invars=invars)
        later.appendleft(eqn)
    return [*earlier, call, *later]
