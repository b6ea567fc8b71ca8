"""Making the first values of new keys' rows, with a JAX initializer."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from sparse_optax._src.base import jax_internals
from sparse_optax._src.base.aliases import Shape
from sparse_optax._src.rows import rounding, shards

_CHUNK = 256


def _generator(seed: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(seed, impl="threefry2x32")


def check(init: Callable, where: str, row_shape: Shape, dtype: np.dtype) -> None:
    """Raises if the rows that `init` makes depend on how many it is asked for."""
    with jax_internals.outside_traces(), jax.threefry_partitionable(True):
        rng = _generator(jnp.uint32([0, 1]))
        one, three = (np.asarray(init(rng, (n, *row_shape), dtype)) for n in (1, 3))
    if one.shape != (1, *row_shape) or not np.allclose(one.astype(complex), three[:1]):
        raise ValueError(
            f"The `init` of {where} must make each row alone, but gives another first "
            "row for a longer table, as one that scales by the number of rows does. "
            "Use one such as jax.nn.initializers.normal(stddev)."
        )


def seeds_of(keys: jax.Array, table: str) -> jax.Array:
    """Returns 64 bits for each key, which differ between tables."""
    return keys[:, :2] ^ rounding.subkey(jnp.uint32(0), table)


@jax.jit(static_argnums=(0, 1, 2))
def made(
    init: Callable,
    row_shape: Shape,
    dtype: np.dtype,
    seeds: jax.Array,
    is_new: jax.Array,
) -> jax.Array:
    """Returns a row for each of `seeds`. Only those that `is_new` marks are defined."""
    one = lambda seed: init(_generator(seed), (1, *row_shape), dtype)[0].astype(dtype)
    only_new = functools.partial(_only_new, jax.vmap(one))
    every = lambda seeds, _: jax.vmap(one)(seeds)
    rows = jax.lax.platform_dependent(seeds, is_new, cpu=only_new, default=every)
    return shards.whole_on_auto_axes(rows)


def _only_new(make: Callable, seeds: jax.Array, is_new: jax.Array) -> jax.Array:
    """Makes the new rows alone, since random rows cost a CPU more than a step does."""
    count, size = len(seeds), min(_CHUNK, len(seeds))
    ranks = jnp.cumsum(is_new, dtype=jnp.int32)

    def chunk(number: jax.Array, rows: jax.Array) -> jax.Array:
        wanted = number * size + jnp.arange(1, size + 1, dtype=jnp.int32)
        places = jnp.searchsorted(ranks, wanted)  # `count` past the last new key
        return rows.at[places].set(make(seeds.at[places].get(mode="clip")), mode="drop")

    like = jax.eval_shape(make, seeds)
    varying = shards.varying_axes(seeds) | shards.varying_axes(is_new)
    start = shards.vary(jnp.zeros((count, *like.shape[1:]), like.dtype), varying)
    turns = -(-ranks[-1] // size)
    return jax.lax.fori_loop(turns * 0, turns, chunk, start)
