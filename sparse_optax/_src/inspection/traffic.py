"""Calculating the bytes that a step delivers to a device for each sharded table.

Tables share their collectives, so the compiled program cannot tell whose bytes are
whose. Each row operation is asked instead which way it takes, for these shardings.
"""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from sparse_optax._src.base.aliases import PyTree
from sparse_optax._src.inspection.arguments import Argument
from sparse_optax._src.inspection.table_uses import StepGraph
from sparse_optax._src.jaxpr.graph import Node, reachable
from sparse_optax._src.rows import dispatch, exchange, placement
from sparse_optax._src.rows.arrays import Arrays


class Traffic(NamedTuple):
    """The bytes for one device: in one round to the rows' owners, and by gathers."""

    exchanged: int = 0
    gathered: int = 0


def of_tables(
    graph: StepGraph,
    tables: Sequence[Argument],
    arguments: Sequence[Argument],
    compiled: str,
) -> dict[Argument, Traffic]:
    """Returns the traffic of those `tables` that have any."""
    results = collections.defaultdict(list)  # by equation: its results share `sources`
    for node in graph.named(dispatch.NAME):
        if graph.readers.get(node) or node in graph.outputs:
            results[id(node.sources)].append(node)
    floats = (x for x in tables if _is_on_mesh(x) and not _is_integer(x.node))
    table_of = {version: x for x in floats for version in x.uses.versions}
    served = [(x, _table_for(graph, x[0], table_of)) for x in results.values()]
    is_joint = len({table for _, table in served} - {None}) > 1
    may_exchange = "all-to-all" in compiled  # a TPU may ignore our partitioner

    found: dict[Argument, list[Traffic]] = collections.defaultdict(list)
    for nodes, table in served:
        if table is not None:
            batch = _batch_of(nodes[0], arguments)
            own = _of_operation(nodes, table.sharding, batch, is_joint, may_exchange)
            found[table].append(own)
    totals = {x: Traffic(*map(sum, zip(*own, strict=True))) for x, own in found.items()}
    return {table: total for table, total in totals.items() if any(total)}


class _Batch(NamedTuple):
    """Where the ids of a row operation come from.

    Attributes:
        axes: The mesh axes that split them.
        new_share: The part of them that is new in each step, and not in a buffer.
    """

    axes: tuple[str, ...]
    new_share: float


def _is_on_mesh(x: Argument) -> bool:
    return isinstance(x.sharding, NamedSharding) and x.sharding.num_devices > 1


def _is_integer(node: Node) -> bool:
    return not jnp.issubdtype(node.aval.dtype, jnp.inexact)


def _operands(node: Node) -> Arrays:
    return jax.tree.structure(dispatch.operands_of(node.eqn)).unflatten(node.sources)


def _ids_of(node: Node) -> list[Node]:
    given = _operands(node)
    arrays = given.scalars if given.ids is None else [given.ids]
    return [x for x in arrays if _is_integer(x) and x.shape]


def _batch_of(node: Node, arguments: Sequence[Argument]) -> _Batch:
    upstream = reachable(_ids_of(node), lambda x: filter(_is_integer, x.sources))
    given = (x for x in arguments if x.node in upstream and not x.uses.writes)
    specs = (x.sharding.spec.partitions for x in given if _is_on_mesh(x))
    axes = max((placement.axis_names(*spec) for spec in specs), key=len, default=())
    buffers = (x for x in upstream if x.name == "dynamic_update_slice" and x.size)
    return _Batch(axes, min((x.sources[1].size / x.size for x in buffers), default=1))


def _table_for(
    graph: StepGraph, node: Node, table_of: Mapping[Any, Argument]
) -> Argument | None:
    """Returns the table whose rows or gradients the operation of `node` moves."""
    own = lambda x: next(filter(None, map(table_of.get, _operands(x).stored)), None)
    if _operands(node).values is None:
        return own(node) if node.row_op else None
    # A norm, or a buffer of `accumulate`, serves the update that gets the same ids.
    is_update = lambda x: bool(x.row_op and x.row_op.written)
    passes_on = lambda x: _is_integer(x) or is_update(x)
    onward = lambda x: [] if is_update(x) else filter(passes_on, graph.readers[x])
    updates = filter(is_update, reachable(_ids_of(node), onward))
    return own(node) or own(graph.first(updates) or node)


def _types(given: Arrays, table: NamedSharding, batch: _Batch) -> Arrays:
    """Returns the types of an operation's operands, with the shardings they have."""

    def typed(nodes: PyTree, *spec: object) -> PyTree:
        cut = lambda x: table.update(spec=jax.P(*spec[: len(x.shape)]))
        of = lambda x: jax.ShapeDtypeStruct(x.shape, x.aval.dtype, sharding=cut(x))
        return jax.tree.map(of, nodes)

    stored = typed(dict(table=given.table, slots=given.slots), *table.spec.partitions)
    axes = batch.axes if batch.new_share == 1 else ()  # such a buffer is replicated
    return typed(given)._replace(**stored, parts=typed(given.parts, axes))


def _bytes(*arrays: PyTree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def _of_operation(
    results: list[Node],
    table: NamedSharding,
    batch: _Batch,
    is_joint: bool,
    may_exchange: bool,
) -> Traffic:
    """Returns the traffic of one operation, given its results that are read."""
    eqn, mesh, row_op = results[0].eqn, table.mesh, results[0].row_op
    given = dispatch.as_sent(eqn, _types(_operands(results[0]), table, batch))
    read = {node.made.result: node.aval for node in results if node.made}
    is_read = [i in read for i in range(len(eqn.outvars))]
    shard = dispatch.planned(eqn, mesh, given, is_read, is_joint)
    size = lambda axes: math.prod(mesh.shape[axis] for axis in axes)
    columns = size(shard.column_mesh_axes)
    rows = _bytes(read.get(row_op.results.values) if row_op else None) // columns
    if shard.exchanges and not may_exchange:
        shard = dataclasses.replace(shard, batch_axes=(), exchanges=False)
    if shard.exchanges:
        # Devices that have the same ids share out the lookup, and then gather its rows.
        shared = rows // size(batch.axes) if size(batch.axes) < mesh.size else 0
        return Traffic(exchange.bytes_of_a_round(shard, mesh, given), shared)
    summed = rows if shard.row_mesh_axes else 0  # each shard adds the rows that it has
    if given.values is None:
        ids = _bytes(given.ids, given.weights) if batch.axes and summed else 0
        return Traffic(
            0, (ids + summed) * size(shard.gathers) // size(shard.batch_axes)
        )
    # A norm reads what XLA has gathered for the update, unless it gathers for itself.
    if not (shard.gathers or (batch.axes and given.stored)):
        return Traffic(0, summed)
    parts = given.parts or [given]
    gradient = sum(_bytes(x.ids) + _bytes(x.values) // columns for x in parts)
    return Traffic(0, summed + round(gradient * batch.new_share))
