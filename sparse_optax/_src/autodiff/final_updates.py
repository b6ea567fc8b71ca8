"""Refusing a sparsified step that changes an exact optimizer's update.

Such a step sees the update as a plain array, which it may measure, cast or drop. So we
follow that array, and look at what reaches the parameters.
"""

import enum
from collections.abc import Sequence

from sparse_optax._src import checks, jaxprs
from sparse_optax._src.autodiff.graph import Graph, Node
from sparse_optax._src.jaxprs import MARKER_PREFIX

_KEEP_VALUES = (
    *("convert_element_type", "copy", "device_put", "optimization_barrier", "pvary"),
    *("reshard", "select_n", "sharding_constraint", "stop_gradient"),
)


class _Kind(enum.IntEnum):
    """Of an array that may be either of two, the later kind counts."""

    OTHER = enum.auto()
    STORED = enum.auto()
    UPDATE = enum.auto()
    CHANGED = enum.auto()


def check(graph: Graph) -> None:
    """Raises if a final update is changed and then applied, or given to a stage."""
    if not any(map(_is_final_update, graph.computed)):
        return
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
