"""The geometry of gathers, slices and their transposes: which rows, and what part."""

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
from sparse_optax._src.jaxpr import selection
from sparse_optax._src.jaxpr.selection import Axes, Selection
from sparse_optax._src.rows import placement, shards

_MODES = (Mode.CLIP, Mode.FILL_OR_DROP, Mode.PROMISE_IN_BOUNDS)


@dataclasses.dataclass(frozen=True)
class Access:
    """Windows of one shape into an array, each at a start of its own.

    Attributes:
        aval: The array's type.
        indexed: The axes along which `eqn` is given a start.
        window_axes: Those axes of the windows' array that lie within a window.
        batch_shape: The sizes of its other axes, which count the windows.
        splits_rows: Whether to take each part for a row, in `t[ids, part]`.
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
        part = eqn.outvars[0] if name in kinds.READS else eqn.invars[name != "pad"]
        window, axes = part.aval.shape, tuple(range(aval.ndim))
        if name == "pad" and any(min(x[:2]) < 0 for x in params["padding_config"]):
            return None
        strides = [1 + x[2] for x in params.get("padding_config", ())]
        strides = params.get("strides") or strides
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
            indexed, window_axes = (
                dims.scatter_dims_to_operand_dims,
                dims.update_window_dims,
            )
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
        """Whether it is `array[ids]`, the plainest of lookups."""
        return self.axes == (0,) and self.window[1:] == self.aval.shape[1:]

    @property
    def axes(self) -> Axes:
        """The axes that number the rows. If there are none, it is no lookup."""
        shape = self.aval.shape
        single = [a for a in sorted(self.indexed) if self.window[a] == 1 < shape[a]]
        if not single:
            is_only_row = shape[:1] == (1,) and self.window == shape
            return (0,) if is_only_row and 0 in self.indexed else ()
        main = selection.main_axis(shape, single)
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
        """The axes of the windows' array that count them, and then the others."""
        ndim = len(self.batch_shape) + len(self.window_axes)
        return [*selection.without(range(ndim), self.window_axes), *self.window_axes]

    def starts(self, operands: Sequence[Any], aval: Aval) -> dict[int, jax.Array]:
        """For each indexed axis, where each window begins; -1 if it is dropped.

        `operands` are those of `eqn`, and the results are on the mesh of `aval`.
        """
        mode = self.eqn.params.get("mode", Mode.CLIP)
        clips = mode == Mode.CLIP or (
            mode == Mode.PROMISE_IN_BOUNDS and self.eqn.primitive.name == "gather"
        )

        def checked(axis: int, start: Any) -> jax.Array:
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
        counters = (
            place(jax.lax.broadcasted_iota(jnp.int32, self.batch_shape, axis)).ravel()
            for axis in (
                dims.scatter_indices_batching_dims if batching is None else batching
            )
        )
        return [*(flat[:, i] for i in range(flat.shape[1])), *counters]

    def rows(self, starts: Mapping[int, jax.Array]) -> Selection:
        """The row that each window lies in."""
        listed: Any = True
        axes = self.axes
        if len(starts) == 1:
            return Selection(self.aval.shape, axes, starts[axes[0]])
        for axis, start in starts.items():
            listed = listed if axis in axes else listed & (start >= 0)
        return Selection.at(self.aval.shape, {a: starts[a] for a in axes}, listed)

    def spans_rows_of(self, axes: Axes) -> bool:
        """Whether each window holds whole rows over `axes`, however many."""
        return selection.without(self.window, axes) == selection.without(
            self.aval.shape, axes
        )

    def covered(self, starts: Mapping[int, jax.Array], axes: Axes) -> Selection:
        """The rows over `axes` that the windows hold, window by window."""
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
        """The windows' array with one leading axis, less the axes of the rows."""
        windows = jnp.transpose(windows, self.order)
        windows = shards.replicate_leading(windows, len(self.batch_shape))
        return windows.reshape(self.count, *selection.without(self.window, self.axes))

    def cut(self, rows: jax.Array, starts: Mapping[int, jax.Array]) -> jax.Array:
        """The window in each of `rows`."""
        window = selection.without(self.window, self.axes)
        if window == rows.shape[1:]:
            return rows
        cut_one = lambda row, corner: jax.lax.dynamic_slice(row, corner, window)
        rows = shards.replicate_leading(rows, rows.ndim)
        return jax.vmap(cut_one)(rows, corners(starts, self.aval.ndim, self.axes))


def pasted(
    windows: jax.Array, starts: Mapping[int, jax.Array], shape: Shape, axes: Axes
) -> jax.Array:
    """The transpose of `Access.cut`: each window in a row of zeros."""
    row_shape = selection.without(shape, axes)
    if windows.shape[1:] == row_shape:
        return windows

    def paste(window: jax.Array, corner: list) -> jax.Array:
        zeros = jnp.zeros_like(window, shape=row_shape)
        return jax.lax.dynamic_update_slice(zeros, window, corner)

    windows = shards.replicate_leading(windows, windows.ndim)
    return jax.vmap(paste)(windows, corners(starts, len(shape), axes))


def corners(starts: Mapping[int, jax.Array], ndim: int, axes: Axes) -> list[jax.Array]:
    """Where each window begins in its row."""
    zero = jnp.zeros_like(starts[axes[0]])
    return [starts.get(axis, zero) for axis in selection.without(range(ndim), axes)]
