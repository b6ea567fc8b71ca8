"""Noticing that the pytree leaves of a `TrainState` have been edited.

Those leaves hold rows that still wait for their steps. So a `tree.map` that averages,
scales or casts them does not do that to the dense run's arrays. Such a state has to
raise, while one that was only moved, copied or restored has to work.

The state therefore has one more leaf, the tripwire: two floats, of which the second is
a hash of the first. Any arithmetic breaks that. Each step mixes its batch into them, so
the mean of two runs is broken too.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sparse_optax._src.base import jax_internals, trees
from sparse_optax._src.rows import rounding
from sparse_optax._src.sparse import sparse_grad

# The hash is in the mantissas. One float is large and negative and the other tiny, so
# that clipping, pruning and noise change them too. They are part of the state's format.
_SIGNS_AND_EXPONENTS = np.array([-(2.0**14), 2.0**-20], np.float32).view(np.uint32)
_MANTISSA = np.uint32(2**23 - 1)


def _from_number(number: jax.Array) -> jax.Array:
    first = number & _MANTISSA
    bits = jnp.stack([first, rounding.mix(~first) & _MANTISSA], axis=-1)
    exponents = jnp.broadcast_to(_SIGNS_AND_EXPONENTS, bits.shape)
    return jax.lax.bitcast_convert_type(bits | exponents, jnp.float32)


def _number_in(wire: jax.Array) -> jax.Array:
    bits = jax.lax.bitcast_convert_type(wire.astype(jnp.float32), jnp.uint32)
    return bits.max(axis=-1)  # the first float's, which has the sign bit


@jax.jit(inline=True)
def fresh(step: jax.Array) -> jax.Array:
    """A new tripwire for each element of `step`, which has axes if it is replicated."""
    return _from_number(jnp.zeros(jnp.shape(step), jnp.uint32))


@jax.jit(inline=True)
def is_broken(wire: jax.Array) -> jax.Array:
    return jnp.any(wire.astype(jnp.float32) != _from_number(_number_in(wire)))


@jax.jit(inline=True)
def advanced(wire: jax.Array, digest: jax.Array) -> jax.Array:
    """The tripwire after a change to the rows. A broken tripwire stays broken."""
    number = rounding.mix(_number_in(wire) + jnp.uint32(digest))
    return jnp.where(is_broken(wire), wire, _from_number(number).astype(wire.dtype))


def digest_of(grads: optax.Updates) -> jax.Array:
    """A uint32 that tells runs apart, but is the same on any mesh or back end."""
    leaves = jax.tree.leaves(grads, is_leaf=sparse_grad.is_sparse)
    listed = [sparse_grad.entries(x) for x in leaves if sparse_grad.is_sparse(x)]
    if not listed:
        return jnp.uint32(0)
    longest = max(listed, key=lambda x: x.ids.size)
    # Only signs, since the last bits of a gradient depend on the order of sums.
    positive = jnp.real(longest.values[:8]) > 0
    return longest.ids.astype(jnp.uint32).sum() + positive.sum(dtype=jnp.uint32)


def broken_if_changed(wire: jax.Array, old: Sequence, new: Sequence) -> jax.Array:
    """`wire`, broken if any array of `new` differs from its counterpart in `old`."""
    for before, after in zip(old, new, strict=True):
        if after is before or not trees.is_array(after):
            continue
        if not jax_internals.is_traced(before, after):
            before = jax.device_put(before, getattr(after, "sharding", None))
        is_same = jnp.array_equal(before, after, equal_nan=True)
        if jax_internals.is_traced(is_same):
            wire = jnp.where(is_same, wire, jnp.nan)
        elif not is_same:
            return wire * jnp.nan
    return wire


def check(wire: jax.Array) -> None:
    """Raises if `wire` is broken. Under a trace, only a narrowing cast can be seen."""
    if jax_internals.is_traced(wire):
        is_edited = jnp.finfo(wire.dtype).bits < 32
    else:
        with jax_internals.outside_traces():
            is_edited = bool(is_broken(wire))
    if is_edited:
        raise ValueError(
            "The pytree leaves of this TrainState have been edited, cast or averaged, "
            "as by jax.tree.map over the whole state. They hold rows that still wait "
            "for their steps, so the result is not what the dense run would have. Do "
            "that to `state.params` or `state.opt_state`, and pass the result to "
            "`state.replace`."
        )
