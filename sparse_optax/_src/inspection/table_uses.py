"""What a traced step does with each of its arguments."""

import dataclasses
import math
from collections.abc import Iterable

from sparse_optax._src.base import jaxprs, kinds
from sparse_optax._src.jaxpr.accesses import Access
from sparse_optax._src.jaxpr.graph import Graph, Node, reachable
from sparse_optax._src.rows import dispatch


def size(node: Node) -> int:
    return math.prod(node.shape)


@dataclasses.dataclass
class TableUses:
    """The uses of one argument, and of what writing rows of it gives.

    Attributes:
        versions: Those arrays.
        by_row: For each access to some rows, the axes that number them and how
            many it lists.
        writes: The version that each write is made in, and its result.
        whole: The results of the equations that work on all of it.
    """

    versions: set[Node] = dataclasses.field(default_factory=set)
    by_row: list[tuple[tuple[int, ...], int]] = dataclasses.field(default_factory=list)
    writes: list[tuple[Node, Node]] = dataclasses.field(default_factory=list)
    whole: list[Node] = dataclasses.field(default_factory=list)


class StepGraph:
    """The part of a graph that its results need."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.readers = graph.readers
        self._order = {node: i for i, node in enumerate(graph.computed)}

    def first(self, nodes: Iterable[Node]) -> Node | None:
        return min(
            nodes, key=lambda node: self._order.get(node, math.inf), default=None
        )

    def uses(self, argument: Node) -> TableUses:
        uses = TableUses()

        def next_versions(table: Node) -> Iterable[Node]:
            for reader in self.readers[table]:
                if not reader.made or _only_passes_on(table, reader):
                    yield reader
                elif (access := _access(table, reader)) is None:
                    uses.whole.append(reader)
                else:
                    uses.by_row.append(access[:2])
                    if access[2]:
                        uses.writes.append((table, reader))
                        yield reader

        uses.versions = reachable([argument], next_versions)
        return uses

    def is_shared(self, uses: TableUses) -> bool:
        """Whether an update takes all of an argument, which is then not its table.

        So it does with a `History`, and with the entries that `accumulate` holds.
        """
        is_listed = any(dims for dims, _ in uses.by_row)
        is_copy = lambda x: not (is_listed or x.is_backward) and _keeps_entries(x)
        copies = reachable(uses.versions, lambda x: filter(is_copy, self.readers[x]))
        return any(
            reader.made
            and reader.made.name == dispatch.NAME
            and _access(copy, reader) is None
            for copy in copies
            for reader in self.readers[copy]
        )

    def is_only_looked_up(self, node: Node) -> bool:
        """Whether XLA may fuse the element-wise work that gives `node` into lookups."""
        onward = lambda x: self.readers[x] if _is_fusible(x) else []
        found = reachable([node], onward)
        ends = [x for x in found if not _is_fusible(x)]
        is_read = lambda x: size(x) < size(node) and _reads_through(node, x)
        return found.isdisjoint(self.graph.outputs) and all(map(is_read, ends))

    def whole_work_near(self, uses: TableUses) -> set[Node]:
        """The arrays of a table's size that go into its new value."""
        least = min(map(size, uses.versions))
        large = lambda nodes: [x for x in nodes if size(x) >= least]
        later = reachable(large(uses.whole), lambda x: large(self.readers[x]))
        return reachable(later, lambda x: large(self.graph.sources(x)))

    def late_reader(self, uses: TableUses) -> Node | None:
        """What needs a version of the table that a write does not wait for."""
        for table, write in uses.writes:
            # The results of one equation share their list of operands.
            readers = (x for x in self.readers[table] if x.made)
            others = [x for x in readers if x.sources is not write.sources]
            before = reachable([write], lambda x: x.sources) if others else set()
            if late := self.first(x for x in others if x not in before):
                return late
            if table in self.graph.outputs:
                return write
        return None


def _keeps_entries(node: Node) -> bool:
    """Whether `node` may be a list of entries that is scaled, masked or extended."""
    names = ("concatenate", "dynamic_update_slice", "mul", "pad", "select_n")
    return not node.made or node.made.name in (*names, *kinds.CASTS)


def _reads_through(node: Node, reader: Node) -> bool:
    """Whether `reader` is a lookup that does without the whole of `node`."""
    assert reader.made
    if not (traced := dispatch.traced(reader.made.eqn)):
        return reader.made.name in kinds.READS
    is_cast = bool(node.made and node.made.name == "convert_element_type")
    return is_cast and traced.is_lookup and node in reader.sources


def _is_fusible(node: Node) -> bool:
    if node.made and node.made.name == dispatch.NAME:
        return not dispatch.traced(node.made.eqn)  # it fills or shards an array
    return not node.made or node.made.name in (*kinds.ELEMENTWISE, "broadcast_in_dim")


def _only_passes_on(table: Node, reader: Node) -> bool:
    assert reader.made
    if reader.made.name == "optimization_barrier":
        return reader.made.operands[reader.made.result] is table
    is_same = size(reader) == size(table) and reader.aval.dtype == table.aval.dtype
    return is_same and reader.made.name in (
        *kinds.CASTS,
        *kinds.RESHAPES,
        "stop_gradient",
    )


def _access(table: Node, reader: Node) -> tuple[tuple[int, ...], int, bool] | None:
    """The sizes of the axes that `reader` lists rows of, how many, and if it writes."""
    assert reader.made
    eqn, operands, result = reader.made
    if reader.made.name == jaxprs.KEY_OPERATION:
        if table is operands[-1]:
            return None
        writes = (
            result < len(operands) - 1 < len(eqn.outvars) and operands[result] is table
        )
        return table.shape[:1], 1, writes
    if reader.made.name in ("optimization_barrier", dispatch.NAME):
        if not (traced := dispatch.traced(eqn)):
            return (), 0, False  # such as making state that is sharded alike
        if not any(operands[int(i)] is table for i in traced.operands.stored):
            return None
        writes = result in traced.written and operands[traced.written[result]] is table
        return (
            table.shape[: traced.row_axes],
            size(operands[traced.operands.ids]),
            writes,
        )
    access = Access.of(eqn) if reader.made.name != "pad" else None
    if not access or operands[0] is not table:
        return None
    is_read, count = reader.made.name in kinds.READS, access.count
    if not access.axes and 2 * count * math.prod(access.window) > size(table):
        return None
    is_listed = reader.made.name != "slice" and access.axes
    return table.shape[: access.axes[-1] + 1] if is_listed else (), count, not is_read
