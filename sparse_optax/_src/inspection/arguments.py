"""Finding which arguments of a compiled step are tables or their per-row state."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.stages import Compiled, Lowered

from sparse_optax._src.base import jaxprs, kinds
from sparse_optax._src.inspection import hlo
from sparse_optax._src.inspection.table_uses import StepGraph, TableUses
from sparse_optax._src.jaxpr.graph import Node
from sparse_optax._src.jaxpr.survey import Survey

# An array that is never looked up counts as a table if it has `_LARGE` elements and is
# `_TALL` times taller than wide. If it feeds a matmul, it also needs `_LARGE` rows.
_LARGE, _TALL = 2**14, 16
# An array read as in `f(array)[ids]` needs this many elements to count as a table.
LARGE_IF_COMPUTED_ON = 2**10


@dataclasses.dataclass(eq=False)
class Argument:
    name: str
    node: Node
    uses: TableUses
    sharding: Any
    is_donated: bool
    is_resharded: bool
    is_by_column: bool
    # The `hlo.canonical` shapes of the whole array and of one device's shard.
    shapes: set[hlo.Shape]


def arguments_of(
    graph: StepGraph, lowered: Lowered, compiled: Compiled
) -> Iterator[Argument]:
    result_shares = collections.defaultdict(set)
    results = map(jax.tree.leaves, (lowered.out_info, compiled.output_shardings))
    for result, sharding in zip(*results, strict=True):
        result_shares[result.shape].add(sharding.shard_shape(result.shape))
    infos, tree = jax.tree.flatten_with_path(lowered.args_info)
    formats = tree.flatten_up_to(compiled.input_formats)
    for (path, info), stored, node in zip(infos, formats, graph.inputs, strict=True):
        if not (info.shape and jnp.issubdtype(info.dtype, jnp.number)):
            continue
        sharding, layout = stored.sharding, stored.layout
        order = list(layout.major_to_minor) if layout else []
        share = info.shape if sharding is None else sharding.shard_shape(info.shape)
        returned = result_shares[info.shape]
        is_resharded = bool(returned) and sharding is not None and share not in returned
        shapes = {info.shape, share, *(returned if is_resharded else ())}
        yield Argument(
            ("args", "kwargs")[path[0].idx] + jax.tree_util.keystr(path[1:]),
            node,
            graph.uses(node),
            sharding,
            info.donated,
            is_resharded,
            order != sorted(order),
            set(map(hlo.canonical, shapes)),
        )


def tables_among(graph: StepGraph, arguments: Sequence[Argument]) -> list[Argument]:
    """Returns the arguments that are tables, their per-row state, or vocabularies."""
    is_float = lambda x: jnp.issubdtype(x.node.aval.dtype, jnp.inexact)
    # The codes of an int8 table count as floats. They come with a scale for each row.
    scaled = {x.node.shape for x in arguments if is_float(x)}
    is_codes = lambda x: x.node.aval.dtype == jnp.int8 and x.node.shape[:-1] in scaled
    floats = [x for x in arguments if is_float(x) or is_codes(x)]
    survey = Survey(graph, [x.node.position for x in floats])
    returned = {node.shape for node in graph.outputs}
    products = graph.named(*kinds.CONTRACTIONS)
    multiplied = {hlo.canonical(x.shape) for node in products for x in node.sources}

    def is_table(x: Argument) -> bool:
        if any(math.prod(dims) > count for dims, count in x.uses.by_row if dims):
            return True
        rows, elements = max(x.node.shape), x.node.size
        if x.node.shape not in returned or any(dims for dims, _ in x.uses.by_row):
            return False
        if x.node.position in survey.looked_up:
            num_ids = survey.looked_up[x.node.position]
            return elements >= LARGE_IF_COMPUTED_ON and rows > num_ids
        is_layer = hlo.canonical(x.node.shape) in multiplied and rows < _LARGE
        return elements >= _LARGE and rows >= _TALL * elements // rows and not is_layer

    shapes = set()
    for shape in (x.node.shape for x in floats if is_table(x)):
        shapes |= {shape[: i + 1] for i in range(shape.index(max(shape)), len(shape))}
    is_state = lambda x: x.node.shape in returned or any(x.uses.by_row)
    has_table_rows = lambda x: x.node.shape in shapes and is_state(x)
    key_operations = graph.named(jaxprs.KEY_OPERATION)
    stored = (x for node in key_operations for x in node.sources[:-1])
    # Leave out `Index.counters`, which has 3 elements and is not per-row state.
    vocabularies = {x for x in stored if x.size > 3}
    return [x for x in arguments if has_table_rows(x) or x.uses.versions & vocabularies]
