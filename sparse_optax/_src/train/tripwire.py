"""Noticing that a function under our `jit` has edited the leaves of a `TrainState`.

There they hold rows that still wait for their steps. So a `tree.map` that averages,
scales or casts them does not do that to the dense run's arrays. Such a state has to be
loud, while one that was only moved, or chosen from two, has to work.

The stored form therefore has one more leaf, the tripwire: two floats, of which the
second is a hash of the first and of `Run.position`. Any arithmetic breaks that, and so
does taking the floats from one state and the integers from another. Each step mixes its
batch into the first float, so the mean of two runs is broken too.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sparse_optax._src.base import jax_internals, trees
from sparse_optax._src.rows import order, rounding
from sparse_optax._src.sparse import sparse_grad
from sparse_optax._src.sparse.sparse_grad import SparseGrad

# The hash is in the mantissas. One float is large and negative and the other tiny, so
# that clipping, pruning and noise change them too.
_SIGNS_AND_EXPONENTS = np.array([-(2.0**14), 2.0**-100], np.float32).view(np.uint32)
_MANTISSA = np.uint32(2**23 - 1)
TYPE = jax.ShapeDtypeStruct((2,), np.float32)


def _from_number(number: jax.Array, position: jax.Array) -> jax.Array:
    first = number & _MANTISSA
    bits = jnp.stack([first, rounding.mix(~first ^ position << 8) & _MANTISSA], axis=-1)
    exponents = jnp.broadcast_to(_SIGNS_AND_EXPONENTS, bits.shape)
    return jax.lax.bitcast_convert_type(bits | exponents, jnp.float32)


def _number_in(wire: jax.Array) -> jax.Array:
    bits = jax.lax.bitcast_convert_type(wire.astype(jnp.float32), jnp.uint32)
    return bits.max(axis=-1)  # the first float's, which has the sign bit


@jax.jit(inline=True)
def fresh(position: jax.Array) -> jax.Array:
    """A new tripwire for each element of `position`, which has axes under `vmap`."""
    return _from_number(jnp.zeros_like(position), position)


@jax.jit(inline=True)
def _is_broken(wire: jax.Array, position: jax.Array) -> jax.Array:
    expected = _from_number(_number_in(wire), position)
    return jnp.any(wire.astype(jnp.float32) != expected)


@jax.jit(inline=True)
def advanced(
    wire: jax.Array, digest: jax.Array, before: jax.Array, after: jax.Array
) -> jax.Array:
    """The tripwire after a step between two positions. A broken one stays broken."""
    new = _from_number(rounding.mix(_number_in(wire) + jnp.uint32(digest)), after)
    return jnp.where(_is_broken(wire, before), jnp.nan, new).astype(wire.dtype)


def digest_of(grads: optax.Updates, params: optax.Params) -> jax.Array:
    """A uint32 that tells runs apart, from a step's ids and its smallest parameter.

    It reads no row of a gradient, since XLA would then compute all of them apart.
    """
    ids = [x.indices for x in trees.nodes(SparseGrad, grads)]
    if not ids:
        return jnp.uint32(0)
    digest = max(ids, key=lambda x: x.size).astype(jnp.uint32).sum(dtype=jnp.uint32)
    leaves, tree = jax.tree.flatten(grads, sparse_grad.is_sparse)
    pairs = zip(leaves, tree.flatten_up_to(params), strict=True)
    dense = [x for grad, x in pairs if trees.is_array(grad)]
    for x in sorted(filter(_is_small, dense), key=jnp.size)[:1]:
        digest += jax.lax.bitcast_convert_type(order.summary(x), jnp.uint32)
    return digest


def _is_small(x: jax.Array) -> bool:
    """Whether its sum costs next to nothing, and no exchange between devices."""
    is_local = jax.typeof(x).sharding.mesh.empty
    return is_local and isinstance(x.size, int) and x.size <= 2**14


def broken_if_changed(wire: jax.Array, old: Sequence, new: Sequence) -> jax.Array:
    """`wire`, broken if any array of `new` differs from its counterpart in `old`."""
    for before, after in zip(old, new, strict=True):
        if after is not before and trees.is_array(after):
            wire = jnp.where(
                jnp.array_equal(before, after, equal_nan=True), wire, jnp.nan
            )
    return wire


def checked(wire: jax.Array, position: jax.Array) -> jax.Array:
    """Whether `wire` is broken. It raises if that can be seen now."""
    is_broken = _is_broken(wire, position)
    is_cast = jnp.finfo(wire.dtype).bits < 32
    if is_cast or (not jax_internals.is_traced(is_broken) and is_broken):
        raise ValueError(
            "The pytree leaves of this TrainState have been edited, cast or averaged "
            "under sparse_optax.jit, as by jax.tree.map over the whole state. There "
            "they hold rows that still wait for their steps, so the result is not what "
            "the dense run would have. Do that outside sparse_optax.jit, or to "
            "`state.params`. To skip a step, choose all leaves of the old state."
        )
    return is_broken
