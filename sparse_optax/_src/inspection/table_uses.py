"""What a traced step does with each of its arguments."""

import dataclasses
import math
from collections.abc import Iterable

from sparse_optax._src.base import jaxprs, kinds
from sparse_optax._src.base.aliases import Shape
from sparse_optax._src.base.jax_internals import Jaxpr
from sparse_optax._src.jaxpr.accesses import Access
from sparse_optax._src.jaxpr.graph import Graph, Node, reachable
from sparse_optax._src.rows import dispatch


@dataclasses.dataclass
class TableUses:
    """What a step does with one argument.

    Attributes:
        versions: The argument, and the arrays made from it by copies and row writes.
        by_row: `(row_dims, count)` for each read or write of some rows: the sizes of
            the axes that number the rows, and how many rows are listed.
        writes: For each write of rows, the version before it and the version after it.
        whole: The results of the equations that work on every row of a version.
    """

    versions: set[Node] = dataclasses.field(default_factory=set)
    by_row: list[tuple[Shape, int]] = dataclasses.field(default_factory=list)
    writes: list[tuple[Node, Node]] = dataclasses.field(default_factory=list)
    whole: list[Node] = dataclasses.field(default_factory=list)


class StepGraph(Graph):
    def __init__(self, jaxpr: Jaxpr) -> None:
        super().__init__(jaxpr)
        self._order = {node: i for i, node in enumerate(self.computed)}

    def first(self, nodes: Iterable[Node]) -> Node | None:
        return min(nodes, key=lambda x: self._order.get(x, math.inf), default=None)

    def uses(self, argument: Node) -> TableUses:
        uses = TableUses()

        def next_versions(table: Node) -> Iterable[Node]:
            for reader in self.readers[table]:
                if not reader.made or _only_passes_on(table, reader):
                    yield reader
                elif (access := _access(table, reader)) is None:
                    uses.whole.append(reader)
                else:
                    row_dims, count, is_write = access
                    uses.by_row.append((row_dims, count))
                    if is_write:
                        uses.writes.append((table, reader))
                        yield reader

        uses.versions = reachable([argument], next_versions)
        return uses

    def is_shared(self, uses: TableUses) -> bool:
        """Whether the argument is a non-table input of one of our row operations.

        Such inputs, like a `History` or `accumulate`'s buffers, are rightly read whole.
        """
        is_listed = any(dims for dims, _ in uses.by_row)
        is_copy = lambda x: not (is_listed or x.is_backward) and _keeps_entries(x)
        copies = reachable(uses.versions, lambda x: filter(is_copy, self.readers[x]))
        return any(
            reader.name == dispatch.NAME and _access(copy, reader) is None
            for copy in copies
            for reader in self.readers[copy]
        )

    def is_only_looked_up(self, node: Node) -> bool:
        """Returns whether `node` feeds only lookups, so XLA need not build it whole."""
        onward = lambda x: self.readers[x] if _is_fusible(x) else []
        found = reachable([node], onward)
        ends = [x for x in found if not _is_fusible(x)]
        is_read = lambda x: x.size < node.size and _reads_through(node, x)
        return found.isdisjoint(self.outputs) and all(map(is_read, ends))

    def whole_work_near(self, uses: TableUses) -> set[Node]:
        """Returns the table-sized or larger arrays before and after `uses.whole`."""
        least = min(x.size for x in uses.versions)
        large = lambda nodes: [x for x in nodes if x.size >= least]
        later = reachable(large(uses.whole), lambda x: large(self.readers[x]))
        return reachable(later, lambda x: large(self.sources(x)))

    def late_reader(self, uses: TableUses) -> Node | None:
        """Returns a node that may read the old table after a write, forcing a copy."""
        for table, write in uses.writes:
            # Skip the results of the write's own equation, which share its `sources`.
            readers = (x for x in self.readers[table] if x.made)
            others = [x for x in readers if x.sources is not write.sources]
            before = reachable([write], lambda x: x.sources) if others else set()
            if late := self.first(x for x in others if x not in before):
                return late
            if table in self.outputs:
                return write
        return None


def _keeps_entries(node: Node) -> bool:
    """Whether `node` is an input, or could just scale, mask, cast or pad rows."""
    names = ("concatenate", "dynamic_update_slice", "mul", "pad", "select_n")
    return not node.made or node.name in (*names, *kinds.CASTS)


def _reads_through(node: Node, reader: Node) -> bool:
    """Returns whether `reader` is a lookup that XLA can run without building `node`."""
    if not (row_op := reader.row_op):
        return reader.name in kinds.READS
    is_cast = node.name == "convert_element_type"
    return is_cast and row_op.is_plain_lookup and node in reader.sources


def _is_fusible(node: Node) -> bool:
    if node.name == dispatch.NAME:
        return not node.row_op  # a call with no ids only fills or shards an array
    return not node.made or node.name in (*kinds.ELEMENTWISE, "broadcast_in_dim")


def _only_passes_on(table: Node, reader: Node) -> bool:
    assert reader.made
    if reader.name == "optimization_barrier":
        return reader.made.operands[reader.made.result] is table
    is_same = reader.size == table.size and reader.aval.dtype == table.aval.dtype
    return is_same and reader.name in (*kinds.CASTS, *kinds.RESHAPES, "stop_gradient")


def _access(table: Node, reader: Node) -> tuple[Shape, int, bool] | None:
    """Returns `(row_dims, count, is_write)` if `reader` uses only some of the rows."""
    assert reader.made
    eqn, operands, result = reader.made
    if reader.name == jaxprs.KEY_OPERATION:
        if table is operands[-1]:
            return None
        is_rewritten = result < len(eqn.outvars) - 3  # the last three are for each key
        return table.shape[:1], 1, is_rewritten and operands[result] is table
    if reader.name in ("optimization_barrier", dispatch.NAME):
        if not (row_op := reader.row_op):
            if dispatch.operands_of(eqn).values:
                return None  # it fills the buffers of `accumulate`
            return (), 0, False  # reads no rows, as when it copies the table's sharding
        if not any(operands[int(i)] is table for i in row_op.operands.stored):
            return None
        writes = result in row_op.written and operands[row_op.written[result]] is table
        count = operands[row_op.operands.ids].size
        return table.shape[: row_op.row_axes], count, writes
    access = Access.of(eqn) if reader.name != "pad" else None
    if not access or operands[0] is not table:
        return None
    is_read, count = reader.name in kinds.READS, access.count
    if not access.axes and 2 * count * math.prod(access.window) > table.size:
        return None
    is_listed = reader.name != "slice" and access.axes
    return table.shape[: access.axes[-1] + 1] if is_listed else (), count, not is_read
