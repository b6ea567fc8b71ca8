"""Giving a new array the sharding and the varying axes that a jaxpr expects."""

import contextlib
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from sparse_optax._src.base.jax_internals import Aval
from sparse_optax._src.rows import shards


def partitions(aval: Aval) -> tuple[shards.SpecEntry, ...]:
    """Returns, for each axis of `aval`, the Explicit mesh axes that split it."""
    spec = tuple(aval.sharding.spec.partitions)
    return spec + (None,) * (aval.ndim - len(spec))


def axis_names(*entries: shards.SpecEntry) -> tuple[str, ...]:
    return tuple(name for entry in entries for name in shards.as_axes(entry))


def on_mesh_of(aval: Aval) -> contextlib.AbstractContextManager:
    """Enters the mesh of `aval`, if that mesh or the current mesh has Explicit axes."""
    mesh = aval.sharding.mesh
    if mesh.explicit_axes or (not mesh.empty and shards.mesh_of().explicit_axes):
        return jax.sharding.use_abstract_mesh(mesh)
    return contextlib.nullcontext()


def sharded(x: Any, aval: Aval, *spec: Any) -> Any:
    """Reshards `x` to `spec` on the mesh of `aval`. Auto axes are left to XLA."""
    mesh, now = aval.sharding.mesh, jax.typeof(x)
    if mesh.empty or not (mesh.explicit_axes or now.sharding.mesh.explicit_axes):
        return x
    spec += (None,) * (now.ndim - len(spec))
    if now.sharding.mesh == mesh and partitions(now) == spec:
        return x
    with on_mesh_of(aval):
        return jax.reshard(x, NamedSharding(mesh, PartitionSpec(*spec)))


def like(x: Any, aval: Aval) -> Any:
    x = sharded(x, aval, *partitions(aval))
    return shards.vary(x, aval.manual_axis_type.varying)


def like_rows_of(values: Any, aval: Aval, axes: tuple[int, ...] = (0,)) -> Any:
    """Shards gathered rows `values` like the axes of `aval` that are not in `axes`."""
    columns = (x for axis, x in enumerate(partitions(aval)) if axis not in axes)
    values = sharded(values, aval, None, *columns)
    return shards.vary(values, aval.manual_axis_type.varying)


def is_plain(aval: Aval) -> bool:
    """Whether `aval` has no `reduced` or `unreduced` mesh axes (for a pending sum)."""
    spec, manual = aval.sharding.spec, aval.manual_axis_type
    return not (spec.unreduced or spec.reduced or manual.unreduced or manual.reduced)
