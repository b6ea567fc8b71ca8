"""Telling lookups in tables from the other indexing in a program.

A gather is a lookup if the axis that it indexes leads back to the rows of a table.
When a model picks a label's logit or a sequence's last token, the axis leads to no
table, or reaches one only through a dense layer.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Container, Hashable, Iterator, Sequence

from sparse_optax._src.base import jaxprs, kinds, warning
from sparse_optax._src.base.aliases import Shape, Size
from sparse_optax._src.base.jax_internals import Atom
from sparse_optax._src.base.jaxprs import MARKER_PREFIX
from sparse_optax._src.jaxpr import one_hot, recursion, rowwise, same_rows, selection
from sparse_optax._src.jaxpr.accesses import Access
from sparse_optax._src.jaxpr.graph import Graph, Node
from sparse_optax._src.jaxpr.selection import Selection
from sparse_optax._src.rows import dispatch, last_row


class _Upstream(enum.Flag):
    """What is found by following an axis of an array back to the program's inputs."""

    NOTHING = 0
    TABLE = enum.auto()  # the rows of an input that may be a table
    PRODUCT = enum.auto()  # a matrix product
    MIXING = enum.auto()  # an equation that may combine several rows into one
    ENSEMBLE = enum.auto()  # a product batched over the few members of an ensemble


_PRODUCT_OR_MIXING = _Upstream.PRODUCT, _Upstream.MIXING
# A matmul with a batch axis shorter than this is taken for a layer of an ensemble.
_ENSEMBLE_LIMIT = 16
# In `x[:, ids]`, a last axis at least this long is taken for items, not for features.
_MIN_SCORED_ITEMS = 1024


@dataclasses.dataclass(frozen=True)
class Read:
    """A possible lookup: an equation's read of `count` rows of `node`, along `axis`.

    Attributes:
        ruled_out_by: Kinds of operation. If one of them helped to compute `node`, the
            read is taken for a dense model indexing its activations, not for a lookup.
        is_product: Whether the read is written as a product with a one-hot.
        part: The number of elements read from each row, if that is not the whole row.
    """

    node: Node
    axis: int
    count: int
    ruled_out_by: tuple[_Upstream, ...] = ()
    is_product: bool = False
    part: int | None = None


class Survey:
    """Finds where a traced function looks up rows of its tables.

    Args:
        graph: The traced function.
        tables: The positions of the inputs that may be tables.

    Attributes:
        lookups: The shape of each array that is looked up, and the axis of its ids.
        others: The shape and the indexed axis of each dense activation that is indexed.
        lengths: The numbers of rows of the arrays that are computed on the way from a
            table to a lookup, as `2 * table` is in `(2 * table)[ids]`.
        looked_up: Maps a table's position to the number of ids in its largest lookup.
        trained: Maps a table's position to the result of a lookup that gives the table
            a gradient, if there is such a lookup.
        parts: If a lookup reads only part of each row, as `table[ids, :4]` does, maps
            the array's shape to the number of elements read for each id.
        unmovable: Large arrays that feed a lookup and cannot be computed for the
            listed rows alone, such as noise of a table's shape.
        across_edges: Large arrays that are computed from a table, and enter or leave
            a loop or a `shard_map` before their lookup.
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
        self._upstream: dict[tuple, _Upstream] = {}
        self._recorded: set[tuple] = set()
        reads = [(read, node) for node in graph.computed for read in _reads_of(node)]
        for read, result in sorted(reads, key=lambda x: _num_ids(x[0]), reverse=True):
            key = read.node.shape, read.axis
            # Trace the indexed axis back through broadcasts only if it then leads to
            # tables alone. Otherwise indexing `x + position_embedding`, which is
            # broadcast over the batch, would count as a lookup in that embedding.
            found = recursion.run(self._find_upstream, read.node, read.axis, True)
            if not (is_plain := found == _Upstream.TABLE):
                found = recursion.run(self._find_upstream, read.node, read.axis, False)
            is_dense = any(x in found for x in (*read.ruled_out_by, _Upstream.ENSEMBLE))
            if _Upstream.TABLE in found and not is_dense:
                self.lookups.add(key)
                if read.part:
                    self.parts[read.node.shape] = read.part
                self._record(read, result, via_broadcasts=is_plain)
            elif any(x in found for x in _PRODUCT_OR_MIXING):
                self.others.add(key)

    @functools.cached_property
    def table_lengths(self) -> set[int]:
        return {shape[axis] for shape, axis in self.lookups}

    @functools.cached_property
    def row_keys(self) -> dict[Atom, Hashable | None]:
        return same_rows.keys(self._graph)

    def warn_of_parts(self, rows: Selection) -> None:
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

    def _find_upstream(
        self, node: Node, axis: int, via_broadcasts: bool
    ) -> recursion.Recursive:
        if (key := (node, axis, via_broadcasts)) not in self._upstream:
            sources, found = _axis_sources(*key)
            for source in sources:
                found |= yield *source, via_broadcasts
            is_table = self._is_table(node, axis)
            self._upstream[key] = _Upstream.TABLE if is_table else found
        return self._upstream[key]

    def _record(self, read: Read, result: Node, via_broadcasts: bool) -> None:
        """Records the tables, row counts and whole-table work that lead to `read`."""
        pending = [(read.node, read.axis, True)]
        while pending:
            node, axis, is_trained = pending.pop()
            if (key := (node, axis, is_trained, via_broadcasts)) in self._recorded:
                continue
            self._recorded.add(key)
            if self._is_table(node, axis) and node.position is not None:
                self.looked_up.setdefault(node.position, _num_ids(read))
                if is_trained:
                    self.trained.setdefault(node.position, result)
            sources, own = _axis_sources(node, axis, via_broadcasts)
            is_sliced = any(len(x.shape) != len(node.shape) for x in node.aliases)
            if is_sliced or _does_work(node):
                self.lengths |= {x.shape[a] for x, a in [(node, axis), *sources]} - {1}
            if is_many(node.shape[axis]):
                self._note_cost(node, axis, via_broadcasts, own)
            is_trained &= node.name != "stop_gradient"
            pending += [(*source, is_trained) for source in sources]
        if read.is_product:
            self.lengths.add(read.node.shape[read.axis])

    def _note_cost(
        self, node: Node, axis: int, via_broadcasts: bool, own: _Upstream
    ) -> None:
        has_table = lambda x: _Upstream.TABLE in self._upstream[x, axis, via_broadcasts]
        if node.made and _Upstream.MIXING in own and not has_table(node):
            # Markers, row operations and `jnp.empty` do not compute a whole table.
            is_free = node.name.startswith(
                (MARKER_PREFIX, dispatch.NAME, last_row.NAME, "empty")
            )
            self.unmovable += [] if is_free or node.is_backward else [node]
        elif len(node.aliases) == 1 and len(node.aliases[0].shape) == len(node.shape):
            self.across_edges += filter(has_table, filter(_does_work, node.aliases))


def is_many(rows: Size) -> bool:
    """Whether work on this many rows is worth a warning. False for a symbolic size."""
    return isinstance(rows, int) and rows >= warning.MANY_ROWS


def _does_work(node: Node) -> bool:
    return bool(node.made) and node.name not in (*kinds.CASTS, "stop_gradient")


def _num_ids(read: Read) -> int:
    return read.count if isinstance(read.count, int) else 0


def _reads_of(node: Node) -> Iterator[Read]:
    """Yields the reads of rows by `node`'s equation, if it is in the forward pass."""
    if not node.made or node.is_backward or node.made.result:
        return
    eqn, operands, _ = node.made
    if (row_op := node.row_op) and row_op.is_lookup:
        count = operands[row_op.operands.ids].size
        yield Read(operands[row_op.operands.table], row_op.row_axes - 1, count)
    elif node.name == "dot_general":
        contracted, batch = eqn.params["dimension_numbers"]
        for i in (0, 1) if len(contracted[0]) == 1 else ():
            hot, axis, other = operands[i], contracted[i][0], operands[1 - i]
            if one_hot.find(hot, len(hot.shape), axis):
                count = math.prod(selection.without(hot.shape, [axis]))
                # `sum(one_hot(label) * logits)` picks a logit, and is not a lookup.
                is_pick = len(other.shape) == len(hot.shape) == len(batch[0]) + 1
                signs = _PRODUCT_OR_MIXING if is_pick else ()
                yield Read(other, contracted[1 - i][0], count, signs, is_product=True)
    elif node.name in kinds.READS and (access := Access.of(eqn)) and access.axes:
        ruled_out_by = _signs_of_dense_model(access, operands[-1])
        part = None if access.spans_rows_of(access.axes) else math.prod(access.window)
        yield Read(operands[0], access.axes[-1], access.count, ruled_out_by, part=part)


def _has_fixed_column(indices: Node) -> bool:
    """Whether `indices` come from `t[ids, j]`, with the same `j` for all ids."""
    if indices.name != "concatenate":
        return False
    column = indices.sources[-1]
    while column.size != 1 and column.made and len(column.sources) == 1:
        (column,) = column.sources
    return column.size == 1 != math.prod(indices.shape[:-1])


def _signs_of_dense_model(access: Access, indices: Node) -> tuple[_Upstream, ...]:
    """Returns the operations that rule out a lookup if the array came from them.

    Dense models index too, as in `(x @ w)[:, 0]`. A slice, a column or an element is
    usually ruled out by a matmul before it. No operation rules out `t[ids]`.
    """
    shape, main, is_single = access.aval.shape, access.axes[-1], not access.batch_shape
    is_column = main == len(shape) - 1 and (len(shape) > 1 or is_single)
    has_id_per_column = len(shape) > 1 and access.batch_shape == shape[1:]
    is_per_column = has_id_per_column and not _has_fixed_column(indices)
    is_pick = (len(access.axes) > 1 or is_per_column) and math.prod(access.window) == 1
    if access.eqn.primitive.name == "slice" or is_pick:
        return _PRODUCT_OR_MIXING
    if is_column:
        # Reading a few of very many columns suggests sampled items' scores: a lookup.
        is_few = isinstance(access.count, int) and 4 * access.count <= shape[main]
        is_sampled = is_few and not is_single and shape[main] >= _MIN_SCORED_ITEMS
        return (_Upstream.MIXING,) if is_sampled else _PRODUCT_OR_MIXING
    # In a dense model, `x[-1]` may take the last token after attention, which has both
    # a matrix product and a mixing of rows. So both together rule out a lookup.
    return (_Upstream.PRODUCT | _Upstream.MIXING,) if is_single else ()


def _axis_sources(
    node: Node, axis: int, via_broadcasts: bool
) -> tuple[list[tuple[Node, int]], _Upstream]:
    """Follows `axis` of `node` one step back, to `(source, axis)` pairs.

    Also returns flags for the kind of operation in that step. Unless `via_broadcasts`,
    an operand is left out if it is broadcast over the axes before `axis`.
    """
    if not node.made:
        # A loop slices its inputs along their first axis, and stacks its outputs.
        sources = [(x, axis + len(x.shape) - len(node.shape)) for x in node.aliases]
        if any(own < 0 for _, own in sources):
            return [(x, 0) for x in node.scanned], _Upstream.MIXING
        return sources, _Upstream.NOTHING
    (eqn, operands, result), name, rows = node.made, node.name, node.shape[axis]
    if name == "reshape":
        order = eqn.params["dimensions"] or range(len(operands[0].shape))
        old_shape = tuple(operands[0].shape[a] for a in order)
        own_axes = _axis_before_reshape(node.shape, axis, old_shape)
        return [(operands[0], order[own]) for own in own_axes], _Upstream.NOTHING
    if (axes := rowwise.operand_axes(eqn, result, axis)) is not None:
        pairs = zip(operands, axes, strict=True)
        sources = [(x, own) for x, own in pairs if own is not None]
        if name == "dot_general":
            mixed = _mixed_by_product(node, rows, axes)
            found = _Upstream.PRODUCT | _Upstream.MIXING if mixed else _Upstream.PRODUCT
            is_few = isinstance(rows, int) and rows < _ENSEMBLE_LIMIT
            is_layer = all(len(x.shape) > 1 for x in (*operands, node))
            if is_few and is_layer and len(sources) == 2:
                found |= _Upstream.ENSEMBLE
            return sources + mixed, found
        if name in (*kinds.ELEMENTWISE, "broadcast_in_dim") and not via_broadcasts:
            before = math.prod(node.shape[:axis])
            sources = [(x, a) for x, a in sources if math.prod(x.shape[:a]) == before]
        return sources, _Upstream.NOTHING
    if name == "gather" or ((row_op := node.row_op) and row_op.is_lookup):
        return [], _Upstream.NOTHING
    if name.startswith("scatter") or name == "tile":
        return [(operands[0], axis)], _Upstream.NOTHING
    is_as_long = lambda x: x.shape[axis : axis + 1] == (rows,)
    return [(x, axis) for x in operands if is_as_long(x)], _Upstream.MIXING


def _mixed_by_product(product: Node, rows: Size, axes: list) -> list[tuple[Node, int]]:
    """Lists each `(operand, axis)` of length `rows` that the matmul sums over."""
    contracted = product.eqn.params["dimension_numbers"][0]
    return [
        (operand, axis)
        for i, operand in enumerate(product.sources)
        for axis in contracted[i]
        if axes[i] is None and operand.shape[axis] == rows
    ]


def _axis_before_reshape(shape: Shape, axis: int, source: Shape) -> list[int]:
    """Returns the main axis of `source` that becomes `axis`, in a list; [] if none."""
    if not all(isinstance(size, int) for size in (*shape, *source)):
        return []
    low, high = math.prod(shape[:axis]), math.prod(shape[: axis + 1])
    bound = lambda own: math.prod(source[:own])
    overlaps = lambda a: max(low, bound(a)) < min(high, bound(a + 1))
    axes = list(filter(overlaps, range(len(source))))
    return [selection.main_axis(source, axes)] if axes else []


def warn_of_whole_work(nodes: Sequence[Node]) -> None:
    if nodes:
        warning.warn_dense(
            f"A lookup cannot be moved before {jaxprs.user_line(nodes[0].blamed)}, "
            f"which computes an array of shape {nodes[0].shape}. The gradient is "
            "sparse, but each step will cost as much as the whole table. Do that work, "
            "such as drawing noise, on the looked-up rows, and next to the lookup."
        )
