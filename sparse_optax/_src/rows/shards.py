"""The part of a table that a device holds, and helpers for arrays on a mesh.

Each device works on the rows it holds, so what crosses between devices has the size of
the batch, never that of the table. A device sees all ids, unless `exchange.py` is used.
"""

import dataclasses
import enum
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from sparse_optax._src.base.aliases import PyTree
from sparse_optax._src.base.ids import ravel, unravel

Axes = tuple[str, ...]
SpecEntry: TypeAlias = str | Axes | None  # what a `PartitionSpec` has for one axis


class Role(enum.Enum):
    """What the axes of an operand or result mean."""

    TABLE = enum.auto()  # the shape of a table, or of only its row axes
    ENTRIES = enum.auto()  # one row for each id, with the table's columns
    IDS = enum.auto()  # the ids, replicated on every device
    PART = enum.auto()  # ids or gradient rows, split over devices along axis 0
    WHOLE = enum.auto()  # other replicated arrays, such as scalars and keys


@dataclasses.dataclass(frozen=True)
class Shard:
    """The part of a table that this device holds. The default is the whole table.

    Attributes:
        leading_axes: For each axis that numbers the rows, the mesh axes that split it.
        column_axes: For each axis within a row, the mesh axes that split it.
        ids_are_local: Whether ids count from this shard's first row already.
        row_dims: The sizes of the whole table's leading axes, if they are split.
        batch_axes: The mesh axes that split the batch. Empty if each device has it all.
        exchanges: Whether ids are sent to the devices that own their rows.
        gathers: The `batch_axes` along which the operation itself gathers the batch.
    """

    leading_axes: tuple[Axes, ...] = ((),)
    column_axes: tuple[Axes, ...] = ()
    ids_are_local: bool = False
    row_dims: tuple[int, ...] = ()
    batch_axes: Axes = ()
    exchanges: bool = False
    gathers: Axes = ()

    @property
    def row_axes(self) -> int:
        return len(self.leading_axes)

    @property
    def row_mesh_axes(self) -> Axes:
        return tuple(itertools.chain(*self.leading_axes))

    @property
    def column_mesh_axes(self) -> Axes:
        return tuple(itertools.chain(*self.column_axes))

    @property
    def _splits_ids(self) -> bool:
        return bool(self.row_mesh_axes) and not self.ids_are_local

    def first_row(self, table: jax.Array) -> jax.Array:
        """Returns how many rows the shards before this shard hold."""
        if not self.row_mesh_axes:
            return jnp.zeros((), jnp.int32)
        count = math.prod(table.shape[: self.row_axes])
        return jax.lax.axis_index(self.row_mesh_axes) * count

    def _first_indices(self, table: jax.Array) -> list[jax.Array | int]:
        pairs = zip(self.leading_axes, table.shape, strict=False)
        return [jax.lax.axis_index(axes) * size if axes else 0 for axes, size in pairs]

    def own_ids(self, ids: jax.Array, table: jax.Array) -> jax.Array:
        """Counts `ids` from this shard's first row. Ids of other shards become -1."""
        if not self._splits_ids:
            return ids
        own = map(operator.sub, unravel(ids, self.row_dims), self._first_indices(table))
        return ravel(list(own), table.shape[: self.row_axes])

    def merge_ids(self, ids: jax.Array, table: jax.Array) -> jax.Array:
        """Turns all shards' local `ids` back into one list of the whole table's ids."""
        if not self._splits_ids:
            return ids
        own = unravel(ids, table.shape[: self.row_axes])
        indices = list(map(operator.add, own, self._first_indices(table)))
        whole = ravel(indices, self.row_dims)
        return jax.lax.pmax(jnp.where(ids >= 0, whole, -1), self.row_mesh_axes)

    def merge_entries(self, entries: jax.Array) -> jax.Array:
        """Sums looked-up rows over the shards. A shard has 0 for rows it lacks."""
        if not self._splits_ids:
            return entries
        return jax.lax.psum(entries, self.row_mesh_axes).astype(entries.dtype)

    def columns(self, row_shape: tuple[int, ...]) -> jax.Array:
        """Returns, for each element of this shard of a row, its index in the row."""
        flat = jnp.zeros(row_shape, jnp.uint32)
        for axis, size in enumerate(row_shape):
            index = jax.lax.broadcasted_iota(jnp.uint32, row_shape, axis)
            if axis < len(self.column_axes) and (names := self.column_axes[axis]):
                index += (jax.lax.axis_index(names) * size).astype(jnp.uint32)
                size *= jax.lax.axis_size(names)
            flat = flat * size + index
        return flat

    def spec(self, role: Role, ndim: int) -> PartitionSpec:
        if role in (Role.IDS, Role.WHOLE):
            return PartitionSpec()
        if role is Role.PART:
            return PartitionSpec(self.batch_axes or None)
        leading = self.leading_axes if role is Role.TABLE else ((),)
        return PartitionSpec(*(a or None for a in (*leading, *self.column_axes)[:ndim]))

    def result_spec(self, role: Role, ndim: int) -> PartitionSpec:
        spec = self.spec(role, ndim)
        is_part = self.batch_axes and role is Role.ENTRIES
        return PartitionSpec(self.batch_axes, *spec[1:]) if is_part else spec


def mesh_of(*arrays: object) -> AbstractMesh:
    """Returns the mesh of `arrays`, or else the current mesh, which may be empty."""
    meshes = (jax.typeof(x).sharding.mesh for x in arrays)
    return next((m for m in meshes if not m.empty), jax.sharding.get_abstract_mesh())


def has_auto_axes_only(operands: Sequence[object]) -> bool:
    mesh = mesh_of(*operands)
    return not mesh.empty and mesh.size > 1 and mesh.are_all_axes_auto


def has_split_auto_axes(mesh: AbstractMesh) -> bool:
    return any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def varying_axes(x: object) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying


def vary(x: Any, axes: Iterable[str]) -> Any:
    missing = set(axes) - varying_axes(x)
    return jax.lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x


def sum_over_shards(x: jax.Array, kept_in: PyTree) -> jax.Array:
    axes = varying_axes(x).difference(*map(varying_axes, jax.tree.leaves(kept_in)))
    return jax.lax.psum(x, tuple(sorted(axes))) if axes else x


def gather_from_all(x: jax.Array, axis_name: Any) -> jax.Array:
    """Concatenates every device's `x` along axis 0. All devices get the same result."""
    names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    if not set(names) <= set(jax.sharding.get_abstract_mesh().manual_axes):
        return jax.lax.all_gather(x, axis_name, tiled=True)
    return jax.lax.all_gather(vary(x, names), axis_name, tiled=True, to="invarying")


def replicate_leading(x: jax.Array, count: int) -> jax.Array:
    """Replicates the first `count` axes of `x`, if Explicit mesh axes split them."""
    sharding = jax.typeof(x).sharding
    spec = tuple(sharding.spec.partitions)
    if not any(spec[:count]):
        return x
    return jax.reshard(x, sharding.update(spec=jax.P(*[None] * count, *spec[count:])))


def whole_on_auto_axes(x: jax.Array, *others: jax.Array) -> jax.Array:
    """Keeps the compiler from splitting `x`, on its own mesh or that of `others`."""
    if not has_split_auto_axes(mesh := mesh_of(x, *others)):
        return x
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, jax.P()))


def vmapped(fn: Callable, operands: Sequence[jax.Array], axes: Sequence) -> list:
    """Runs `jax.vmap(fn, axes)`, with the mapped axes replicated while it runs.

    If a mapped axis were sharded, `vmap` would hide that from the `shard_map` in `fn`.
    """
    given, split = list(operands), None
    for i, axis in enumerate(axes):
        sharding = jax.typeof(given[i]).sharding
        spec = list(sharding.spec.partitions)
        if axis is not None and any(spec[axis : axis + 1]):
            split, spec[axis] = spec[axis], None
            given[i] = jax.reshard(given[i], sharding.update(spec=jax.P(*spec)))

    def split_again(x: jax.Array) -> jax.Array:
        sharding = jax.typeof(x).sharding
        is_free = lambda own: set(as_axes(own)).isdisjoint(as_axes(split))
        rest = (own if is_free(own) else None for own in sharding.spec.partitions[1:])
        return jax.reshard(x, sharding.update(spec=jax.P(split, *rest)))

    results = jax.vmap(fn, tuple(axes))(*given)
    return list(map(split_again, results)) if split else results


def take(whole: jax.Array, indices: jax.Array) -> jax.Array:
    """Returns `whole[indices]`, sharded like `indices`. Indices are clipped."""
    sharding = jax.typeof(indices).sharding
    split = sharding if sharding.mesh.explicit_axes else None
    return whole.at[indices].get(
        mode="clip", out_sharding=split, wrap_negative_indices=False
    )


def alike(*arrays: jax.Array) -> Sequence[jax.Array]:
    """Shards all `arrays` like the first, if any of them is on an Explicit mesh."""
    if not (mesh := mesh_of(*arrays)).explicit_axes:
        return arrays
    spec = jax.typeof(arrays[0]).sharding.spec
    return jax.reshard(arrays, NamedSharding(mesh, spec))


def as_axes(entry: SpecEntry) -> Axes:
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def manual_shard(
    roles: Sequence[Role], operands: Sequence[jax.Array], row_axes: int = 1
) -> Shard:
    """Infers the shard inside a user's `shard_map`, where only varying axes are known.

    Each mesh axis along which the table varies splits either rows or columns. It splits
    rows if the arrays with one number a row vary along it too. If there are no such
    arrays, it splits rows if the ids vary along it.
    """
    pairs = list(zip(roles, operands, strict=True))
    tables = [x for role, x in pairs if role is Role.TABLE]
    if not tables:
        return Shard(((),) * row_axes)
    ids = [x for role, x in pairs if role is Role.IDS]
    per_row = [x for x in tables if x.ndim == row_axes] or ids or tables
    axes = [a for a in mesh_of(*operands).axis_names if a in varying_axes(tables[0])]
    rows = tuple(a for a in axes if all(a in varying_axes(x) for x in per_row))
    columns = tuple(a for a in axes if a not in rows)
    return Shard((rows, *[()] * (row_axes - 1)), (columns,), ids_are_local=True)
