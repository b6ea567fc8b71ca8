"""Giving every device the keys of all, so that their copies of a vocabulary agree."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from sparse_optax._src.base import jax_internals
from sparse_optax._src.rows import collectives, shards, split


def unchecked_axes() -> tuple[str, ...]:
    """Returns the axes of a `pmap`, or of a `shard_map` with `check_vma=False`.

    JAX does not track there whether a value differs between devices.
    """
    mesh = jax.sharding.get_abstract_mesh()
    is_tracked = lambda axis: shards.varying_axes(jax.lax.axis_index(axis))
    return tuple(a for a in mesh.manual_axes if mesh.shape[a] > 1 and not is_tracked(a))


def from_replicas(keys: jax.Array) -> tuple[jax.Array, Callable]:
    """Concatenates flat `keys` over the replicas of a `pmap` or `shard_map`, if any.

    Also returns a function that cuts this replica's share out of a result for each key.
    """
    axes = tuple(sorted(shards.varying_axes(keys))) + unchecked_axes()
    if not axes:
        return keys, lambda rows: rows
    number, count = jax.lax.axis_index(axes), len(keys)
    if unchecked_axes() and count:
        # Along an axis that splits the model, replicas have the same keys. Only the
        # first of them passes those on, or `min_count` would count each key many times.
        everyone = shards.gather_from_all(keys[None], axes)
        first = (everyone == keys[None]).all((1, 2)).argmax()
        keys, number = jnp.where(first == number, keys, 0), first
    own = lambda rows: jax.lax.dynamic_slice_in_dim(rows, number * count, count)
    return shards.gather_from_all(keys, axes), own


def from_mesh(given: Sequence[jax.typing.ArrayLike]) -> list[jax.Array]:
    """Replicates keys, with one collective for all that split evenly."""
    keys, mesh = list(map(jnp.asarray, given)), shards.mesh_of(*given)
    is_even = lambda x: x.ndim > 1 and x.size and x.shape[0] % mesh.size == 0
    if not (split.may_be_split(mesh) and jax_internals.is_traced(keys)):
        return keys
    even = {i: split.on_all_devices(x, mesh) for i, x in enumerate(keys) if is_even(x)}
    gather = lambda x: jax.lax.all_gather(x, mesh.axis_names, tiled=True)
    whole = even and jax.shard_map(
        lambda own: collectives.shared(lambda: jax.tree.map(gather, own)),
        mesh=mesh,
        in_specs=jax.P(mesh.axis_names),
        out_specs=jax.P(),
        check_vma=False,
    )(even)
    return [whole.get(i, x) for i, x in enumerate(keys)]
