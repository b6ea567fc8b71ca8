"""Telling lookups in tables from the other indexing in a program.

A gather is a lookup if the axis that it indexes leads back to the rows of a table.
Picking the logit of a label or the last token of a sequence does not, or only by
way of a dense layer.
"""

import dataclasses
import enum
import math
from collections.abc import Container, Iterator, Sequence

from sparse_optax._src.autodiff import accesses, one_hot, recursion, rowwise, selection
from sparse_optax._src.autodiff.accesses import Access
from sparse_optax._src.autodiff.graph import Graph, Node
from sparse_optax._src.autodiff.selection import Shape
from sparse_optax._src.jax_internals import Eqn
from sparse_optax._src.rows import dispatch


class _Met(enum.Flag):
    """What lies on the ways back from an axis."""

    NOTHING = 0
    TABLE = enum.auto()
    PRODUCT = enum.auto()
    MIXING = enum.auto()


@dataclasses.dataclass(frozen=True)
class Read:
    """`count` rows are read from `node`, along `axis`.

    Attributes:
        telling: Any of these, met on the way, makes it part of a dense model.
        is_product: Whether it is written as a product with a one-hot.
    """

    node: Node
    axis: int
    count: int
    telling: tuple[_Met, ...] = ()
    is_product: bool = False


class Survey:
    """The lookups of a program.

    Args:
        graph: The program.
        tables: The positions of the inputs that may be tables.

    Attributes:
        lookups: The shape and the main axis of each array that is looked up.
        others: The same for arrays that are indexed in another way.
        lengths: The numbers of rows of what is computed on the way to a lookup.
        looked_up: For each input that is a table, the most ids of one lookup.
        trained: The positions of those that get a gradient from one.
    """

    def __init__(self, graph: Graph, tables: Container) -> None:
        self.lookups: set[tuple[Shape, int]] = set()
        self.others: set[tuple[Shape, int]] = set()
        self.lengths: set[int] = set()
        self.looked_up: dict[int, int] = {}
        self.trained: set[int] = set()
        self._tables = tables
        self._met: dict[tuple[Node, int], _Met] = {}
        self._marked: set[tuple[Node, int, bool]] = set()
        reads = [read for node in graph.computed for read in reads_of(node)]
        for read in sorted(reads, key=_size, reverse=True):
            met = recursion.run(self._meets, read.node, read.axis)
            is_lookup = _Met.TABLE in met and not any(x in met for x in read.telling)
            (self.lookups if is_lookup else self.others).add(
                (read.node.shape, read.axis)
            )
            if is_lookup:
                self._mark(read)

    def _is_table(self, node: Node, axis: int) -> bool:
        is_input = node.position is not None and node.position in self._tables
        return is_input and selection.may_number_rows(node.shape, axis)

    def _meets(self, node: Node, axis: int) -> recursion.Recursive:
        if (node, axis) not in self._met:
            sources, met = _steps_back(node, axis)
            for source in sources:
                met |= yield source
            self._met[node, axis] = _Met.TABLE if self._is_table(node, axis) else met
        return self._met[node, axis]

    def _mark(self, read: Read) -> None:
        ways = [(read.node, read.axis, True)]
        while ways:
            if (way := ways.pop()) in self._marked:
                continue
            self._marked.add(way)
            node, axis, is_trained = way
            if self._is_table(node, axis) and node.position is not None:
                self.looked_up.setdefault(node.position, _size(read))
                self.trained |= {node.position} if is_trained else set()
            name = node.made.name if node.made else None
            sources = _steps_back(node, axis)[0]
            is_sliced = any(x.shape != node.shape for x in node.aliases)
            if is_sliced or name not in (None, *rowwise.CASTS, "stop_gradient"):
                self.lengths |= {x.shape[a] for x, a in [(node, axis), *sources]} - {1}
            is_trained &= name != "stop_gradient"
            ways += [(*source, is_trained) for source in sources]
        if read.is_product:
            self.lengths.add(read.node.shape[read.axis])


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
        for i in (0, 1) if len(contracted[0]) == 1 and not batch[0] else ():
            hot, axis = operands[i], contracted[i][0]
            if one_hot.find(hot, len(hot.shape), axis):
                count = math.prod(selection.without(hot.shape, [axis]))
                yield Read(
                    operands[1 - i], contracted[1 - i][0], count, is_product=True
                )
    elif (
        node.made.name in accesses.READS and (access := Access.of(eqn)) and access.axes
    ):
        yield Read(operands[0], access.axes[-1], access.count, _telling(access))


def _telling(access: Access) -> tuple[_Met, ...]:
    """Dense models also take fixed rows, columns and single elements of activations."""
    ndim, is_single = access.aval.ndim, not access.batch_shape
    is_column = access.axes[-1] == ndim - 1 and (ndim > 1 or is_single)
    is_pick = len(access.axes) > 1 and math.prod(access.window) == 1
    if access.eqn.primitive.name == "slice" or is_column or is_pick:
        return _Met.PRODUCT, _Met.MIXING
    return (_Met.PRODUCT | _Met.MIXING,) if is_single else ()  # such as attention


def _steps_back(node: Node, axis: int) -> tuple[list[tuple[Node, int]], _Met]:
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
            return sources + mixed, _Met.PRODUCT | (_Met.MIXING if mixed else _Met(0))
        if name in (*rowwise.ELEMENTWISE, "broadcast_in_dim"):
            # A parameter that is repeated for each example is no table.
            before = math.prod(node.shape[:axis])
            sources = [x for x in sources if math.prod(x[0].shape[: x[1]]) == before]
        return sources, _Met.NOTHING
    if name == "gather" or ((traced := dispatch.traced(eqn)) and traced.is_lookup):
        return [], _Met.NOTHING
    if name.startswith("scatter"):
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
