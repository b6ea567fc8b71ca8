"""Making the first values of new keys' rows, with a JAX initializer."""

import functools
import math
import zlib
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sparse_optax._src.base import jax_internals
from sparse_optax._src.base.aliases import Shape
from sparse_optax._src.rows import rounding, shards

_CHUNK = 256
_STRIDE = np.uint32(0x9E3779B1)


def _hashed(key: jax.Array, numbers: ArrayLike, use: int) -> jax.Array:
    """Returns 32 random bits for each of `numbers`. Each `use` gets other bits."""
    offset = np.uint32(zlib.crc32(bytes([use])))  # not 0, which `mix` leaves at 0
    start = rounding.mix(key[0] + rounding.mix(key[1] + offset))
    return rounding.mix(rounding.mix(start + numbers * _STRIDE) ^ key[1])


def _numbered(shape: Shape) -> jax.Array:
    return jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)


def _random_bits(key: jax.Array, width: int, shape: Shape) -> jax.Array:
    bits = lambda use: _hashed(key, _numbered(shape), use).astype(f"uint{width}")
    return bits(0) if width < 64 else bits(0) | bits(1) << 32


def _derived(key: jax.Array, numbers: ArrayLike, use: int) -> jax.Array:
    return jnp.stack([_hashed(key, numbers, use + i) for i in range(2)], -1)


# JAX's own generator takes a CPU twice as long, to compile and to run.
_GENERATOR = jax_internals.define_prng_impl(
    key_shape=(2,),
    name="sparse_optax_rows",
    tag="rows",
    seed=lambda seed: _derived(jnp.zeros(2, jnp.uint32), jnp.uint32(seed), 0),
    split=lambda key, shape: _derived(key, _numbered(shape), 2),
    fold_in=lambda key, number: _derived(key, jnp.uint32(number), 4),
    random_bits=_random_bits,
)


def _generator(seed: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(seed, impl=_GENERATOR)


def check(init: Callable, where: str, row_shape: Shape, dtype: np.dtype) -> None:
    """Raises if the rows that `init` makes depend on how many it is asked for."""
    with jax_internals.outside_traces():
        rng = _generator(jnp.uint32([0, 1]))
        one, three = (np.asarray(init(rng, (n, *row_shape), dtype)) for n in (1, 3))
    if one.shape != (1, *row_shape) or not np.allclose(one.astype(complex), three[:1]):
        raise ValueError(
            f"The `init` of {where} must make each row alone, but gives another first "
            "row for a longer table, as one that scales by the number of rows does. "
            "Use one such as jax.nn.initializers.normal(stddev)."
        )


def seeds_of(keys: Mapping[str, jax.Array]) -> jax.Array:
    """Returns 64 bits for each of each table's `keys`, which differ between tables."""
    salts = [np.uint32(zlib.crc32(name.encode())) for name in keys]
    lengths = list(map(len, keys.values()))
    each = jnp.concatenate(list(map(jnp.full, lengths, salts)))
    return jnp.concatenate(list(keys.values()))[:, :2] ^ rounding.mix(each)[:, None]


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
