"""Telling lookups in tables from the other indexing in a program.

A gather is a lookup if the axis that it indexes leads back to the rows of a table.
Picking the logit of a label or the last token of a sequence does not, or only by
way of a dense layer.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Container, Hashable, Iterator, Sequence
from typing import Any

from sparse_optax._src.base import jaxprs, kinds, warning
from sparse_optax._src.base.aliases import Shape
from sparse_optax._src.base.jax_internals import Eqn
from sparse_optax._src.base.jaxprs import MARKER_PREFIX
from sparse_optax._src.jaxpr import (
    one_hot,
    recursion,
    rowwise,
    same_rows,
    selection,
)
from sparse_optax._src.jaxpr.accesses import Access
from sparse_optax._src.jaxpr.graph import Graph, Node
from sparse_optax._src.jaxpr.selection import Selection
from sparse_optax._src.rows import dispatch


class _Met(enum.Flag):
    """What lies on the ways back from an axis."""

    NOTHING = 0
    TABLE = enum.auto()
    PRODUCT = enum.auto()
    MIXING = enum.auto()
    ENSEMBLE = enum.auto()  # a product of its own for each of a few rows


# Fewer rows than these may be the members of an ensemble, or the features of a layer.
_FEWEST_WITH_OWN_LAYERS, _FEWEST_AS_COLUMNS = 16, 1024


@dataclasses.dataclass(frozen=True)
class Read:
    """`count` rows are read from `node`, along `axis`.

    Attributes:
        telling: Any of these, met on the way, makes it part of a dense model.
        is_product: Whether it is written as a product with a one-hot.
        part: The number of elements read from each row, if that is not all.
    """

    node: Node
    axis: int
    count: int
    telling: tuple[_Met, ...] = ()
    is_product: bool = False
    part: int | None = None


class Survey:
    """The lookups of a program.

    Args:
        graph: The program.
        tables: The positions of the inputs that may be tables.

    Attributes:
        lookups: The shape and the main axis of each array that is looked up.
        others: The same for the outputs of dense layers that are indexed.
        lengths: The numbers of rows of what is computed on the way to a lookup.
        looked_up: For each input that is a table, the most ids of one lookup.
        trained: For those that get a gradient from one, its result.
        parts: For each array that is looked up by parts of rows, the size of a part.
        unmovable: Large arrays on the way to a lookup that it cannot move before,
            such as noise of a table's shape.
        across_edges: Likewise, those that enter or leave a loop or a `shard_map`.
    """

    def __init__(self, graph: Graph, tables: Container) -> None:
        self.lookups: set[tuple[Shape, int]] = set()
        self.others: set[tuple[Shape, int]] = set()
        self.lengths: set[int] = set()
        self.looked_up: dict[int, int] = {}
        self.trained: dict[int, Node] = {}
        self.parts: dict[Shape, int] = {}
        self.unmovable: list[Node] = []
        self.across_edges: list[Node] = []
        self._graph, self._tables = graph, tables
        self._met: dict[tuple, _Met] = {}
        self._marked: set[tuple] = set()
        reads = [(read, node) for node in graph.computed for read in reads_of(node)]
        for read, result in sorted(reads, key=lambda x: _size(x[0]), reverse=True):
            key = read.node.shape, read.axis
            met = functools.partial(recursion.run, self._meets, read.node, read.axis)
            # A parameter that is repeated for each example, as a position embedding is,
            # counts only where there is no sign of a dense layer.
            is_plain = met(True) == _Met.TABLE
            telling = (*read.telling, _Met.ENSEMBLE)
            if is_plain or (
                _Met.TABLE in met(False) and not any(x in met(False) for x in telling)
            ):
                self.lookups.add(key)
                if read.part:
                    self.parts[read.node.shape] = read.part
                self._mark(read, result, through_repeats=is_plain)
            elif met(False) & (_Met.PRODUCT | _Met.MIXING):
                self.others.add(key)

    @functools.cached_property
    def table_lengths(self) -> set[int]:
        return {shape[axis] for shape, axis in self.lookups}

    @functools.cached_property
    def row_keys(self) -> dict[Any, Hashable | None]:
        return same_rows.keys(self._graph)

    def warn_of_parts(self, rows: Selection) -> None:
        """Warns if a gradient fills a table only because it lists whole rows."""
        part, count = self.parts.get(rows.shape), rows.ids.size
        if not part or rows.is_short or rows.num_rows < warning.MANY_ROWS:
            return
        if 2 * count * part < math.prod(rows.shape):
            warning.warn_dense(
                f"A table of shape {rows.shape} is read by parts of rows, and its "
                f"gradient lists a whole row for each of the {count} parts. Each step "
                "will cost as much as the whole table. Look up `table[ids]` once and "
                "take the parts from that, or put the axis of the parts first."
            )

    def _is_table(self, node: Node, axis: int) -> bool:
        is_input = node.position is not None and node.position in self._tables
        return is_input and selection.may_number_rows(node.shape, axis)

    def _meets(
        self, node: Node, axis: int, through_repeats: bool
    ) -> recursion.Recursive:
        if (key := (node, axis, through_repeats)) not in self._met:
            sources, met = _steps_back(*key)
            for source in sources:
                met |= yield *source, through_repeats
            self._met[key] = _Met.TABLE if self._is_table(node, axis) else met
        return self._met[key]

    def _mark(self, read: Read, result: Node, through_repeats: bool) -> None:
        ways = [(read.node, read.axis, True)]
        while ways:
            node, axis, is_trained = way = ways.pop()
            if (*way, through_repeats) in self._marked:
                continue
            self._marked.add((*way, through_repeats))
            if self._is_table(node, axis) and node.position is not None:
                self.looked_up.setdefault(node.position, _size(read))
                if is_trained:
                    self.trained.setdefault(node.position, result)
            sources, met = _steps_back(node, axis, through_repeats)
            is_sliced = any(len(x.shape) != len(node.shape) for x in node.aliases)
            if is_sliced or _does_work(node):
                self.lengths |= {x.shape[a] for x, a in [(node, axis), *sources]} - {1}
            if (
                isinstance(node.shape[axis], int)
                and node.shape[axis] >= warning.MANY_ROWS
            ):
                self._note_cost(node, axis, through_repeats, met)
            is_trained &= not node.made or node.made.name != "stop_gradient"
            ways += [(*source, is_trained) for source in sources]
        if read.is_product:
            self.lengths.add(read.node.shape[read.axis])

    def _note_cost(
        self, node: Node, axis: int, through_repeats: bool, own: _Met
    ) -> None:
        has_table = lambda x: _Met.TABLE in self._met[x, axis, through_repeats]
        if node.made and _Met.MIXING in own and not has_table(node):
            is_free = node.made.name.startswith((MARKER_PREFIX, dispatch.NAME, "empty"))
            self.unmovable += [] if is_free or node.is_backward else [node]
        elif len(node.aliases) == 1 and len(node.aliases[0].shape) == len(node.shape):
            self.across_edges += (
                x for x in node.aliases if _does_work(x) and has_table(x)
            )


def _does_work(node: Node) -> bool:
    return bool(node.made and node.made.name not in (*kinds.CASTS, "stop_gradient"))


def _size(read: Read) -> int:
    return read.count if isinstance(read.count, int) else 0


def reads_of(node: Node) -> Iterator[Read]:
    """The rows that the forward pass reads to compute `node`."""
    if not node.made or node.is_backward or node.made.result:
        return
    eqn, operands, _ = node.made
    if (traced := dispatch.traced(eqn)) and traced.is_lookup:
        count = math.prod(operands[traced.operands.ids].shape)
        yield Read(operands[traced.operands.table], traced.row_axes - 1, count)
    elif node.made.name == "dot_general":
        contracted, batch = eqn.params["dimension_numbers"]
        for i in (0, 1) if len(contracted[0]) == 1 else ():
            hot, axis = operands[i], contracted[i][0]
            if one_hot.find(hot, len(hot.shape), axis):
                count = math.prod(selection.without(hot.shape, [axis]))
                # One element for each example may be the logit of its label.
                is_pick = (
                    len(operands[1 - i].shape) == len(hot.shape) == len(batch[0]) + 1
                )
                telling = (_Met.PRODUCT, _Met.MIXING) if is_pick else ()
                yield Read(operands[1 - i], contracted[1 - i][0], count, telling, True)
    elif node.made.name in kinds.READS and (access := Access.of(eqn)) and access.axes:
        signs = _telling(access, operands[-1])
        part = None if access.spans_rows_of(access.axes) else math.prod(access.window)
        yield Read(operands[0], access.axes[-1], access.count, signs, part=part)


def _has_fixed_column(indices: Node) -> bool:
    """Whether these are the indices of `t[ids, j]`, with one `j` for all ids."""
    if not indices.made or indices.made.name != "concatenate":
        return False
    column = indices.sources[-1]
    while math.prod(column.shape) != 1 and column.made and len(column.sources) == 1:
        (column,) = column.sources
    return math.prod(column.shape) == 1 != math.prod(indices.shape[:-1])


def _telling(access: Access, indices: Node) -> tuple[_Met, ...]:
    """Dense models also take fixed rows, columns and single elements of activations."""
    shape, main, is_single = access.aval.shape, access.axes[-1], not access.batch_shape
    is_column = main == len(shape) - 1 and (len(shape) > 1 or is_single)
    is_for_each = len(access.axes) > 1 or (
        len(shape) > 1
        and access.batch_shape == shape[1:]
        and not _has_fixed_column(indices)
    )
    is_pick = is_for_each and math.prod(access.window) == 1
    if access.eqn.primitive.name == "slice" or is_pick:
        return _Met.PRODUCT, _Met.MIXING
    if is_column:  # a few of very many are sampled scores, not features
        is_few = isinstance(access.count, int) and 4 * access.count <= shape[main]
        is_sampled = is_few and not is_single and shape[main] >= _FEWEST_AS_COLUMNS
        return (_Met.MIXING,) if is_sampled else (_Met.PRODUCT, _Met.MIXING)
    return (_Met.PRODUCT | _Met.MIXING,) if is_single else ()  # such as attention


def _steps_back(
    node: Node, axis: int, through_repeats: bool
) -> tuple[list[tuple[Node, int]], _Met]:
    """The axes of other arrays that this axis of `node` comes from."""
    if not node.made:
        # A loop slices its inputs along their first axis, and stacks its outputs.
        sources = [(x, axis + len(x.shape) - len(node.shape)) for x in node.aliases]
        if any(own < 0 for _, own in sources):
            return [(x, 0) for x in node.scanned], _Met.MIXING
        return sources, _Met.NOTHING
    (eqn, operands, result), name = node.made, node.made.name
    if name == "reshape":
        order = eqn.params["dimensions"] or range(len(operands[0].shape))
        found = _overlapping(
            node.shape, axis, tuple(operands[0].shape[a] for a in order)
        )
        return [(operands[0], order[own]) for own in found], _Met.NOTHING
    if (axes := rowwise.operand_axes(eqn, result, axis)) is not None:
        pairs = zip(operands, axes, strict=True)
        sources = [(x, own) for x, own in pairs if own is not None]
        if name == "dot_general":
            mixed = _contracted_like(eqn, node.shape[axis], operands, axes)
            met = _Met.PRODUCT | _Met.MIXING if mixed else _Met.PRODUCT
            is_few = (
                isinstance(rows := node.shape[axis], int)
                and rows < _FEWEST_WITH_OWN_LAYERS
            )
            is_layer = all(len(x.shape) > 1 for x in operands) and len(node.shape) > 1
            is_ensemble = is_few and is_layer and len(sources) == 2
            return sources + mixed, met | _Met.ENSEMBLE if is_ensemble else met
        if name in (*kinds.ELEMENTWISE, "broadcast_in_dim") and not through_repeats:
            before = math.prod(node.shape[:axis])
            sources = [x for x in sources if math.prod(x[0].shape[: x[1]]) == before]
        return sources, _Met.NOTHING
    if name == "gather" or ((traced := dispatch.traced(eqn)) and traced.is_lookup):
        return [], _Met.NOTHING
    if name.startswith("scatter") or name == "tile":
        return [(operands[0], axis)], _Met.NOTHING
    is_like = lambda x: x.shape[axis : axis + 1] == (node.shape[axis],)
    return [(x, axis) for x in operands if is_like(x)], _Met.MIXING


def _contracted_like(eqn: Eqn, size: int, operands: Sequence, axes: list) -> list:
    """The rows that a product with a square matrix, as of a graph, mixes."""
    contracted = eqn.params["dimension_numbers"][0]
    return [
        (operands[i], axis)
        for i in (0, 1)
        for axis in (contracted[i] if axes[i] is None else ())
        if operands[i].shape[axis] == size
    ]


def _overlapping(shape: Shape, axis: int, source: Shape) -> list[int]:
    """The main one of the axes of `source` that a reshape makes `axis` from."""
    if not all(isinstance(size, int) for size in (*shape, *source)):
        return []
    low, high = math.prod(shape[:axis]), math.prod(shape[: axis + 1])
    bound = lambda own: math.prod(source[:own])
    axes = [
        a for a in range(len(source)) if max(low, bound(a)) < min(high, bound(a + 1))
    ]
    return [selection.main_axis(source, axes)] if axes else []


def warn_of_whole_work(nodes: Sequence[Node]) -> None:
    if nodes:
        warning.warn_dense(
            f"A lookup cannot be moved before {jaxprs.user_line(nodes[0].blamed)}, "
            f"which computes an array of shape {nodes[0].shape}. The gradient is "
            "sparse, but each step will cost as much as the whole table. Do that work, "
            "such as drawing noise, on the looked-up rows, and next to the lookup."
        )
