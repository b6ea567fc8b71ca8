"""Keeping a batch split between devices, so that `exchange.py` can send its rows.

A row operation always gets the whole batch. On a mesh it may also get the same batch as
`Arrays.parts`, which nothing has gathered yet. When the step is compiled, the operation
reads the form that moves fewer bytes, and XLA drops the work for the other.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding

from sparse_optax._src.base import dtypes
from sparse_optax._src.base.aliases import Shape, Shaped
from sparse_optax._src.base.jax_internals import Aval
from sparse_optax._src.rows import placement, shards
from sparse_optax._src.rows.arrays import Arrays, Mapped, RowFn
from sparse_optax._src.rows.backends import choice

# The bytes that an exchange must save to beat a gather, which has fewer steps. On a GPU
# an exchange adds about 20 launches and a wait for the host, so it must save more.
_LEAST_SAVING, _LEAST_SAVING_ON_ACCELERATORS = 2**20, 2**24
# Up to this many bytes, a gather's time goes to its latency, which tables can share.
_SMALL_BATCH = 2**22


def room_for(num_ids: int, num_owners: int) -> int:
    """Returns how many of its ids a device may send to each other device at a time.

    That is the mean for random ids, plus five standard deviations.
    """
    mean = num_ids / num_owners
    return min(math.ceil(mean + 5 * math.sqrt(mean)), num_ids)


def pays(
    parts: Sequence[Arrays],
    devices: int,
    owners: int,
    row_bytes: int,
    copies: int = 1,
    groups: int = 1,
    on_accelerator: bool = False,
) -> bool:
    """Whether sending rows to their owners moves far fewer bytes than an all-gather.

    Args:
        parts: The batch, split over `devices` devices. The table has `owners` shards.
        copies: How many devices hold each shard, and so must each get its gradients.
        groups: How many copies of the table each serve their own share of the lookups.
    """
    # An all-gather of gradients moves one row per bag, but an exchange one per id.
    gathered = sum((x.ids if x.values is None else x.values).shape[0] for x in parts)
    num_ids = sum(math.prod(x.ids.shape) for x in parts)
    if not (isinstance(gathered + num_ids + row_bytes, int) and num_ids):
        return False
    sent = copies * owners * room_for(-(-num_ids // devices), owners)
    least = _LEAST_SAVING_ON_ACCELERATORS if on_accelerator else _LEAST_SAVING
    return (gathered // groups - 2 * sent) * row_bytes >= least


def is_small(parts: Sequence[Arrays], row_bytes: int) -> bool:
    rows = sum((x.ids if x.values is None else x.values).shape[0] for x in parts)
    num_ids = sum(math.prod(x.ids.shape) for x in parts)
    is_fixed = isinstance(rows + num_ids + row_bytes, int)
    return is_fixed and num_ids > 0 and rows * row_bytes <= _SMALL_BATCH


def bytes_of_row(array: Shaped, row_axes: int = 1) -> int:
    return math.prod(array.shape[row_axes:]) * array.dtype.itemsize


def may_be_split(mesh: AbstractMesh) -> bool:
    """Whether `mesh` has several devices, and only Auto or only Explicit axes."""
    is_uniform = mesh.are_all_axes_auto or mesh.are_all_axes_explicit
    return not mesh.empty and mesh.size > 1 and is_uniform


def may_pay(parts: Sequence[Arrays], row_bytes: int | None = None) -> bool:
    """Whether an operation may read `parts`, once the table's sharding is known.

    It may exchange them, which pays best if the table is split over all the devices. On
    the CPU it may also gather them itself. A GPU's compiler merges gathers on its own.
    """
    if not (parts and may_be_split(mesh := shards.mesh_of(*jax.tree.leaves(parts)))):
        return False
    row_bytes = bytes_of_row(parts[0].values) if row_bytes is None else row_bytes
    on_accelerator = choice.expects_accelerator(choice.backend())
    if not on_accelerator and is_small(parts, row_bytes):
        return True
    return pays(parts, mesh.size, mesh.size, row_bytes, on_accelerator=on_accelerator)


def is_split(x: jax.Array) -> bool:
    """Whether Explicit mesh axes split the first axis of `x`, and no other."""
    first, *others = placement.partitions(jax.typeof(x)) or [None]
    return bool(first) and not any(others)


def on_all_devices(x: jax.Array, mesh: AbstractMesh) -> jax.Array:
    """Moves `x` to `mesh`, with axis 0 split over all of the mesh's Explicit axes."""
    if not (mesh.explicit_axes or shards.mesh_of(x).explicit_axes):
        return x
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.reshard(x, NamedSharding(mesh, jax.P(mesh.explicit_axes or None)))


def evenly(part: Arrays, mesh: AbstractMesh) -> Arrays:
    """Pads the gradient `part` to a multiple of `mesh.size`, and splits it evenly."""
    count = len(part.values)
    missing = -count % mesh.size

    def padded(x: jax.Array, value: int) -> jax.Array:
        if not missing:
            return x
        widths = [(0, missing * (len(x) // count))] + [(0, 0)] * (x.ndim - 1)
        with placement.on_mesh_of(jax.typeof(x)):
            return jnp.pad(
                shards.replicate_leading(x, 1), widths, constant_values=value
            )

    even = Arrays(ids=padded(part.ids, -1), values=padded(part.values, 0))
    return jax.tree.map(lambda x: on_all_devices(x, mesh), even)


def reshaped(x: jax.Array, shape: Shape) -> jax.Array:
    """Reshapes `x`. Axis 0 stays split if the new size divides evenly over devices."""
    mesh = jax.typeof(x).sharding.mesh
    first = shards.as_axes(placement.partitions(jax.typeof(x))[0]) if x.ndim else ()
    count = math.prod(mesh.shape[axis] for axis in first)
    if is_split(x) and shape and x.size and shape[0] % count == 0:
        return jax.lax.reshape(x, shape, out_sharding=NamedSharding(mesh, jax.P(first)))
    return shards.replicate_leading(x, 1).reshape(shape)


def suits_lookup(table: Aval, part: Arrays, row_axes: int) -> bool:
    """Whether an exchange may be the cheaper way to look up `part` in `table`."""
    return (
        dtypes.is_inexact(table.dtype)
        and not any(placement.partitions(table)[row_axes:])
        and may_pay([part], bytes_of_row(table, row_axes))
        and len(part.ids) % shards.mesh_of(part.ids).size == 0
    )


def for_lookup(fn: RowFn, given: Arrays, row_axes: int) -> Arrays:
    """Replicates a lookup's ids. If it may save traffic, `parts` gets them unchanged.

    The lookup reads its rows through `fn`. On an Explicit mesh, `parts` is set only if
    the ids are already split over devices.
    """
    part = Arrays(ids=given.ids, weights=given.weights)
    is_gathered = shards.mesh_of(given.ids).explicit_axes and not is_split(given.ids)
    may_stay_split = given.offsets is None and not is_gathered
    table = Mapped(fn, given).type(row_axes)
    if may_stay_split and suits_lookup(table, part, row_axes):
        given = given._replace(parts=(part,))
    whole = jax.tree.map(lambda x: shards.replicate_leading(x, x.ndim), part)
    return given._replace(ids=whole.ids, weights=whole.weights)
