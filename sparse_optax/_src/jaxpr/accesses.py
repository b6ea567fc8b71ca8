"""Which rows, and which part of each, a gather, slice, scatter or pad touches."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import GatherScatterMode as Mode

from sparse_optax._src.base import ids as ids_lib
from sparse_optax._src.base import kinds
from sparse_optax._src.base.aliases import Shape
from sparse_optax._src.base.jax_internals import Aval, Eqn
from sparse_optax._src.jaxpr.selection import Axes, Selection, main_axis, without
from sparse_optax._src.rows import placement, shards

_MODES = (Mode.CLIP, Mode.FILL_OR_DROP, Mode.PROMISE_IN_BOUNDS)


@dataclasses.dataclass(frozen=True)
class Access:
    """The blocks (*windows*) of an array that a gather, slice, scatter or pad touches.

    All windows have one shape. The *windows' array* holds their contents: it is the
    result of a read, or the updates of a write.

    Attributes:
        aval: The type of the array that is indexed.
        indexed: The axes along which `eqn` is given a start for each window.
        window_axes: The axes of the windows' array that lie within a window.
        batch_shape: The sizes of the other axes of the windows' array.
        splits_rows: Whether `t[i, j]` counts as a whole row, not a part of row `i`.
    """

    eqn: Eqn
    aval: Aval
    window: Shape
    indexed: Axes
    window_axes: Axes
    batch_shape: Shape = ()
    splits_rows: bool = False

    @classmethod
    def of(cls, eqn: Eqn) -> Self | None:
        name, params = eqn.primitive.name, eqn.params
        if name not in (*kinds.READS, *kinds.WRITES, "scatter"):
            return None
        aval = (eqn.invars if name in kinds.READS else eqn.outvars)[0].aval
        if not all(isinstance(size, int) and size for size in aval.shape):
            return None
        if "dimension_numbers" in params:
            return cls._of_indices(eqn, aval) if params["mode"] in _MODES else None
        written = 0 if name == "pad" else 1
        part = eqn.outvars[0] if name in kinds.READS else eqn.invars[written]
        window, axes = part.aval.shape, tuple(range(aval.ndim))
        padding = params.get("padding_config", ())
        if any(min(low, high) < 0 for low, high, _ in padding):
            return None
        strides = params.get("strides") or [1 + gap for _, _, gap in padding]
        if any(s != 1 and size != 1 for s, size in zip(strides, window, strict=False)):
            return None
        return cls(eqn, aval, window, axes, axes)

    @classmethod
    def _of_indices(cls, eqn: Eqn, aval: Aval) -> Self:
        dims, batch_shape = eqn.params["dimension_numbers"], eqn.invars[1].aval.shape
        if eqn.primitive.name == "gather":
            window, indexed = eqn.params["slice_sizes"], dims.start_index_map
            window_axes = dims.offset_dims
        else:
            indexed = dims.scatter_dims_to_operand_dims
            window_axes = dims.update_window_dims
            sizes = (eqn.invars[2].aval.shape[axis] for axis in window_axes)
            units = (*dims.inserted_window_dims, *dims.operand_batching_dims)
            window = [1 if axis in units else next(sizes) for axis in range(aval.ndim)]
        indexed = (*indexed, *dims.operand_batching_dims)
        return cls(eqn, aval, tuple(window), indexed, window_axes, batch_shape[:-1])

    @property
    def count(self) -> int:
        return math.prod(self.batch_shape)

    @property
    def is_of_whole_rows(self) -> bool:
        """Whether the access takes whole rows by the first axis, as `array[ids]`."""
        return self.axes == (0,) and self.window[1:] == self.aval.shape[1:]

    @property
    def axes(self) -> Axes:
        """The axes that number the rows. Empty if the access is not by rows."""
        shape = self.aval.shape
        single = [a for a in sorted(self.indexed) if self.window[a] == 1 < shape[a]]
        if not single:
            is_only_row = shape[:1] == (1,) and self.window == shape
            return (0,) if is_only_row and 0 in self.indexed else ()
        main = main_axis(shape, single)
        if self.splits_rows and math.prod(shape[: single[-1] + 1]) <= ids_lib.MAX_ROWS:
            main = single[-1]
        if math.prod(shape[: main + 1]) > ids_lib.MAX_ROWS:
            return ()
        axes = tuple(axis for axis in single if axis <= main)
        if self.eqn.primitive.name in ("slice", "pad") and len(shape) > 1:
            # A fixed element or part of a row, as in `w[0, 0]`, is rarely a lookup.
            return axes if self.spans_rows_of(axes) and len(axes) < len(shape) else ()
        return axes

    @property
    def order(self) -> list[int]:
        """The permutation that moves `window_axes` last, after the batch axes."""
        ndim = len(self.batch_shape) + len(self.window_axes)
        return [*without(range(ndim), self.window_axes), *self.window_axes]

    def starts(self, operands: Sequence[Any], aval: Aval) -> dict[int, jax.Array]:
        """Returns each window's start on each indexed axis, or -1 if it is dropped.

        `operands` are the inputs of `eqn`. The starts are placed on the mesh of `aval`.
        """
        mode = self.eqn.params.get("mode", Mode.CLIP)
        clips = mode == Mode.CLIP or (
            mode == Mode.PROMISE_IN_BOUNDS and self.eqn.primitive.name == "gather"
        )

        def checked(axis: int, start: jax.Array) -> jax.Array:
            start = start.astype(jnp.int32) if start.dtype.itemsize < 4 else start
            last = self.aval.shape[axis] - self.window[axis]
            if clips:
                last = ids_lib.as_operand(last, start)
                return jnp.clip(start, 0, last).astype(jnp.int32)
            return ids_lib.pad_out_of_range(start, last + 1)

        given = self._given_starts(operands, aval)
        return {a: checked(a, x) for a, x in zip(self.indexed, given, strict=True)}

    def _given_starts(self, operands: Sequence[Any], aval: Aval) -> list[jax.Array]:
        name, params = self.eqn.primitive.name, self.eqn.params
        place = lambda x: placement.sharded(jnp.asarray(x), aval)
        if "dimension_numbers" not in params:
            starts = params.get("start_indices") or operands[-self.aval.ndim :]
            if name == "pad":
                starts = [np.int32(x[0]) for x in params["padding_config"]]
            return [place(start).reshape(1) for start in starts]
        indices, dims = place(operands[1]), params["dimension_numbers"]
        flat = indices.reshape(self.count, indices.shape[-1])
        batching = getattr(dims, "start_indices_batching_dims", None)
        if batching is None:
            batching = dims.scatter_indices_batching_dims
        iota = functools.partial(jax.lax.broadcasted_iota, jnp.int32, self.batch_shape)
        counters = (place(iota(axis)).ravel() for axis in batching)
        return [*(flat[:, i] for i in range(flat.shape[1])), *counters]

    def rows(self, starts: Mapping[int, jax.Array]) -> Selection:
        listed: bool | jax.Array = True
        axes = self.axes
        if len(starts) == 1:
            return Selection(self.aval.shape, axes, starts[axes[0]])
        for axis, start in starts.items():
            listed = listed if axis in axes else listed & (start >= 0)
        return Selection.at(self.aval.shape, {a: starts[a] for a in axes}, listed)

    def spans_rows_of(self, axes: Axes) -> bool:
        """Whether the windows span the whole array on every axis except `axes`."""
        return without(self.window, axes) == without(self.aval.shape, axes)

    def covered(self, starts: Mapping[int, jax.Array], axes: Axes) -> Selection:
        """Lists the rows inside each window in turn, where `axes` number the rows."""
        grid = self.count, *(self.window[axis] for axis in axes)
        spread = lambda x: jax.lax.broadcast_in_dim(x, grid, [0])
        indices = {
            axis: jax.lax.broadcasted_iota(jnp.int32, grid, position)
            + (spread(starts[axis]) if axis in starts else 0)
            for position, axis in enumerate(axes, 1)
        }
        is_kept = functools.reduce(jnp.logical_and, (x >= 0 for x in starts.values()))
        ids = Selection.at(self.aval.shape, indices, spread(is_kept)).ids
        return Selection(self.aval.shape, axes, ids.ravel())

    def flattened(self, windows: jax.Array) -> jax.Array:
        """Reshapes to one window for each id, and drops the axes that number rows."""
        windows = jnp.transpose(windows, self.order)
        windows = shards.replicate_leading(windows, len(self.batch_shape))
        return windows.reshape(self.count, *without(self.window, self.axes))

    def cut(self, rows: jax.Array, starts: Mapping[int, jax.Array]) -> jax.Array:
        """Takes from each of `rows` the columns that its gather window covers."""
        window = without(self.window, self.axes)
        if window == rows.shape[1:]:
            return rows
        cut_one = lambda row, corner: jax.lax.dynamic_slice(row, corner, window)
        rows = shards.replicate_leading(rows, rows.ndim)
        return jax.vmap(cut_one)(rows, corners(starts, self.aval.ndim, self.axes))


def pasted(
    windows: jax.Array, starts: Mapping[int, jax.Array], shape: Shape, axes: Axes
) -> jax.Array:
    """Returns a row of zeros for each window, with the window written at its start."""
    row_shape = without(shape, axes)
    if windows.shape[1:] == row_shape:
        return windows

    def paste(window: jax.Array, corner: list[jax.Array]) -> jax.Array:
        zeros = jnp.zeros_like(window, shape=row_shape)
        return jax.lax.dynamic_update_slice(zeros, window, corner)

    windows = shards.replicate_leading(windows, windows.ndim)
    return jax.vmap(paste)(windows, corners(starts, len(shape), axes))


def corners(starts: Mapping[int, jax.Array], ndim: int, axes: Axes) -> list[jax.Array]:
    """Returns where each window begins, on each axis that does not number rows."""
    zero = jnp.zeros_like(starts[axes[0]])
    return [starts.get(axis, zero) for axis in without(range(ndim), axes)]
