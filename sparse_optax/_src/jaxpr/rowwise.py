"""Which primitives work row by row, and how to run one on a list of rows."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sparse_optax._src.base import jax_internals, kinds
from sparse_optax._src.base.aliases import Shape
from sparse_optax._src.base.jax_internals import Eqn
from sparse_optax._src.jaxpr.selection import Axes, without
from sparse_optax._src.rows import placement, row_map, shards


class Made(NamedTuple):
    """How an array was computed: it is output number `result` of `eqn(*operands)`."""

    eqn: Eqn
    operands: Sequence[Any]
    result: int = 0

    @property
    def name(self) -> str:
        return self.eqn.primitive.name


def operand_axes(eqn: Eqn, result: int, axis: int) -> list[int | None] | None:
    """Returns the axis of each operand that lines up with `axis` of output `result`.

    An operand with no such axis gets None. Returns None instead of a list if one slice
    of the output along `axis` may depend on several slices of an operand.
    """
    name, params = eqn.primitive.name, eqn.params
    shapes = [getattr(var.aval, "shape", ()) for var in eqn.invars]
    shape = eqn.outvars[result].aval.shape
    first_only = lambda own: [own, *[None] * (len(shapes) - 1)]
    if name == "device_put":  # each result is one of its operands
        return [axis if i == result else None for i in range(len(shapes))]
    if name in kinds.ELEMENTWISE:
        return [axis if x and x[axis] == shape[axis] else None for x in shapes]
    if name in kinds.SHIFTING:
        return [axis if x else None for x in shapes]
    if name in kinds.ALONG_ONE_AXIS:
        mixed = params[kinds.ALONG_ONE_AXIS[name]] % len(shape)
        return None if axis == mixed else [axis] * len(shapes)
    if name in (*kinds.REDUCTIONS, "squeeze", "unstack"):
        gone = params.get("axes", params.get("dimensions", [params.get("axis")]))
        return [without(range(len(shapes[0])), gone)[axis]]
    match name:
        case "iota":
            return []
        case row_map.NAME:
            return row_map.operand_axes(eqn, axis)
        case "transpose":
            return [params["permutation"][axis]]
        case "broadcast_in_dim":
            dims = list(params["broadcast_dimensions"])
            is_kept = axis in dims and shapes[0][dims.index(axis)] == shape[axis]
            return first_only(dims.index(axis) if is_kept else None)
        case "stack" if axis != params["axis"]:
            return [axis - (axis > params["axis"])] * len(shapes)
        case "tile" if params["reps"][axis] == 1:
            return [axis]
        case "fft" if axis < len(shape) - len(params["fft_lengths"]):
            return [axis]
        case "dot_general":
            return _dot_axes(params["dimension_numbers"], shapes)[axis]
        case "gather":
            return _gather_axes(eqn, axis)
    return _scatter_axes(eqn, axis) if name.startswith("scatter") else None


def _dot_axes(dimension_numbers: tuple, shapes: Sequence[Shape]) -> list[list]:
    contracted, batch = dimension_numbers
    left, right = (
        without(range(len(shapes[i])), (*contracted[i], *batch[i])) for i in (0, 1)
    )
    return [
        *map(list, zip(*batch, strict=True)),
        *([axis, None] for axis in left),
        *([None, axis] for axis in right),
    ]


def _gather_axes(eqn: Eqn, axis: int) -> list[int | None] | None:
    dims, shape = eqn.params["dimension_numbers"], eqn.invars[0].aval.shape
    if axis in dims.offset_dims:
        units = (*dims.collapsed_slice_dims, *dims.operand_batching_dims)
        own = without(range(len(shape)), units)[dims.offset_dims.index(axis)]
        return [own, None] if eqn.params["slice_sizes"][own] == shape[own] else None
    of_indices = without(range(eqn.outvars[0].aval.ndim), dims.offset_dims).index(axis)
    if of_indices not in (batching := dims.start_indices_batching_dims):
        return None
    return [dims.operand_batching_dims[batching.index(of_indices)], of_indices]


def _scatter_axes(eqn: Eqn, axis: int) -> list[int | None] | None:
    dims, (operand, _, updates) = eqn.params["dimension_numbers"], eqn.invars
    if axis in dims.operand_batching_dims:
        own = dims.scatter_indices_batching_dims[dims.operand_batching_dims.index(axis)]
        of_updates = without(range(updates.aval.ndim), dims.update_window_dims)[own]
        return [axis, own, of_updates]
    units = (*dims.inserted_window_dims, *dims.operand_batching_dims)
    if axis in units:
        return None
    own = dims.update_window_dims[without(range(operand.aval.ndim), units).index(axis)]
    is_whole = updates.aval.shape[own] == operand.aval.shape[axis]
    return [axis, None, own] if is_whole else None


def reshaped_axes(shape: Shape, axes: Axes, new_shape: Shape) -> Axes | None:
    """Returns the axes of `new_shape` that number the same rows as `axes`, or None."""
    bounds = lambda s: [math.prod(s[:axis]) for axis in range(len(s) + 1)]
    old, new = bounds(shape), bounds(new_shape)
    starts, ends = {old[axis] for axis in axes}, {old[axis + 1] for axis in axes}
    # `bounds` of shape (2, 3, 4) is [1, 2, 6, 24]. Row axes (0, 1) span 1 to 6 there,
    # and may merge, so `new_shape` needs only the bounds 1 and 6, as (6, 4) has.
    edges = sorted(starts ^ ends)
    if not edges or not set(edges) <= set(new):
        return None
    runs = list(zip(edges[::2], edges[1::2], strict=True))
    inside = lambda a: any(low <= new[a] < new[a + 1] <= high for low, high in runs)
    return tuple(filter(inside, range(len(new_shape))))


class Span(NamedTuple):
    """The positions of `count` evenly spaced rows in an operand and in the result."""

    count: int  # type: ignore[assignment]
    in_operand: tuple[int | jax.Array, int] = (0, 1)  # the first row, and the stride
    in_result: tuple[int | jax.Array, int] = (0, 1)

    def to_operand(self, index: jax.Array) -> jax.Array:
        return self._moved(index, self.in_result, self.in_operand)

    def to_result(self, index: jax.Array) -> jax.Array:
        return self._moved(index, self.in_operand, self.in_result)

    def _moved(self, index: jax.Array, source: tuple, target: tuple) -> jax.Array:
        nth, is_on_a_row = index - source[0], True
        if source[1] != 1:
            nth, is_on_a_row = nth // source[1], nth % source[1] == 0
        is_inside = (nth >= 0) & (nth < self.count) & is_on_a_row
        return jnp.where(is_inside, target[0] + nth * target[1], -1)


def span(made: Made, operand: int, axis: int, array_of: Callable) -> Span | None:
    """Returns where `made` moves an operand's rows along `axis`; None if they stay."""
    eqn, params = made.eqn, made.eqn.params
    if made.name not in kinds.SHIFTING:
        return None
    size = eqn.invars[operand].aval.shape[axis]
    new_size = eqn.outvars[made.result].aval.shape[axis]

    def clamped_start(first: int) -> jax.Array:
        start = jnp.asarray(array_of(made.operands[first + axis]))
        start = start.astype(jnp.int32) if start.dtype.itemsize < 4 else start
        return jnp.clip(start, 0, abs(new_size - size)).astype(jnp.int32)

    match made.name:
        case "rev" if axis in params["dimensions"]:
            return Span(size, in_result=(size - 1, -1))
        case "pad" if any(config := params["padding_config"][axis]):
            return Span(size, in_result=(int(config[0]), int(config[2]) + 1))
        case _ if size == new_size:
            return None
        case "concatenate":
            before = sum(var.aval.shape[axis] for var in eqn.invars[:operand])
            return Span(size, in_result=(before, 1))
        case "split":
            return Span(new_size, (int(sum(params["sizes"][: made.result])), 1))
        case "slice":
            stride = params["strides"][axis] if params["strides"] else 1
            return Span(new_size, (int(params["start_indices"][axis]), int(stride)))
        case "dynamic_slice":
            return Span(new_size, (clamped_start(1), 1))
    return Span(size, in_result=(clamped_start(2), 1))


def _for_one_row(eqn: Eqn, axes: Axes, first_operands: Axes) -> Eqn:

    def put(sizes: Sequence, where: Axes, new: object) -> tuple:
        return tuple(new if axis in where else x for axis, x in enumerate(sizes))

    edits = {
        "shape": lambda x: put(x, axes, 1),
        "start_indices": lambda x: put(x, axes, 0),
        "limit_indices": lambda x: put(x, axes, 1),
        "padding_config": lambda x: put(x, axes, (0, 0, 0)),
        "slice_sizes": lambda x: put(x, first_operands, 1),
        "sharding": lambda x: None,
        "out_sharding": lambda x: None,
    }
    params = {k: edits[k](x) if k in edits else x for k, x in eqn.params.items()}
    return eqn.replace(params=params)


def alike(eqn: Eqn, arrays: Sequence[Any]) -> list[Any]:
    """Replicates `arrays` on `eqn`'s mesh, varying over the same `shard_map` axes."""
    arrays = [placement.sharded(x, eqn.outvars[0].aval) for x in arrays]
    varying = frozenset().union(*map(shards.varying_axes, arrays))
    return [shards.vary(x, varying) for x in arrays]


def bind_on_entries(
    made: Made, listed: Sequence[Axes], axes: Axes, count: int
) -> jax.Array:
    """Computes `count` rows of an equation's result, each from its operands' rows.

    Args:
        made: The equation. Each operand is either `count` rows or a whole array.
        listed: For each operand, the axes that number its rows; empty if it is whole.
        axes: The axes that number the rows of the result.
    """
    eqn = _for_one_row(made.eqn, axes, listed[0])
    if made.name in kinds.ELEMENTWISE:
        pairs = zip(listed, eqn.invars, strict=True)
        if all(own == axes or not var.aval.shape for own, var in pairs):
            return jax_internals.bind(eqn, *alike(eqn, made.operands))[0]

    def on_one(*operands: jax.Array) -> jax.Array:
        pairs = zip(operands, listed, strict=True)
        rows = (jax.lax.expand_dims(x, own) if own else x for x, own in pairs)
        return jax.lax.squeeze(jax_internals.bind(eqn, *rows)[made.result], axes)

    in_axes = [0 if own else None for own in listed]
    return jax.vmap(on_one, in_axes, axis_size=count)(*alike(eqn, made.operands))
