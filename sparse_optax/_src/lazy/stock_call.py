"""Tracing a stock transformation as if its tables had other numbers of rows."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import optax

from sparse_optax._src.base import trees
from sparse_optax._src.base.aliases import Shaped
from sparse_optax._src.engine.leaves import Leaves
from sparse_optax._src.lazy.row_state import wide_shape
from sparse_optax._src.lazy.traced_update import TableArrays, TracedUpdate, Update

# Maps the position of a sparse leaf to the sizes of the axes that number its rows.
RowDims = Mapping[int, tuple[int, ...]]


class Probe(NamedTuple):
    """A trace of a stock `update`, with the sparse leaves' row counts replaced.

    Attributes:
        tables: For each of those leaves, its arrays' positions in the trace.
        slots: For each of those leaves, the paths of its per-row state arrays.
    """

    traced: TracedUpdate
    tables: dict[int, TableArrays]
    slots: dict[int, list[str]]


@dataclasses.dataclass(frozen=True)
class StockCall:
    """A stock `update` with its arguments.

    `owners` maps the path of each per-row state array to its table's index in `flat`.
    """

    update: Update
    flat: Leaves
    state: optax.OptState
    owners: Mapping[str, int]

    def trace(self, row_dims: RowDims) -> Probe:
        """Traces the call on dense gradients, with row counts taken from `row_dims`."""
        flat = self.flat

        def resized(array: Shaped, table: int | None) -> jax.ShapeDtypeStruct:
            dims = () if table is None else row_dims.get(table, ())
            is_weak = getattr(array, "weak_type", False)
            shape = (*dims, *array.shape[len(dims) :])
            return jax.ShapeDtypeStruct(shape, array.dtype, weak_type=is_weak)

        def like_leaves(arrays: list) -> optax.Updates:
            shapes = (resized(wide_shape(x), i) for i, x in enumerate(arrays))
            return flat.tree.unflatten(shapes)

        owner_of = self.owners.get
        slot = lambda path, x: resized(x, owner_of(path)) if trees.is_array(x) else x
        params = None if flat.params is None else like_leaves([x.param for x in flat])
        arguments = like_leaves(flat.grads), trees.map_by_path(slot, self.state), params
        traced = TracedUpdate(self.update, arguments)

        grads, state, params = map(trees.by_path, traced.inputs)
        updates, new_state = map(trees.by_path, traced.outputs)
        slots = {i: [x for x in self.owners if owner_of(x) == i] for i in row_dims}
        tables = {
            i: TableArrays(
                [grads[flat[i].path], *(state[path] for path in slots[i])],
                [updates.get(flat[i].path), *map(new_state.get, slots[i])],
                params.get(flat[i].path),
                len(dims),
            )
            for i, dims in row_dims.items()
        }
        return Probe(traced, tables, slots)
