"""A primitive that zeroes the last row of a gradient, which may prove to be sparse.

The interpreter runs it on a sparse gradient's ids alone, and keeps the `Known` facts.
"""

import jax
import jax.numpy as jnp

from sparse_optax._src.base import jax_internals
from sparse_optax._src.rows import placement
from sparse_optax._src.rows.arrays import per_entry

NAME = "sparse_optax_without_last_row"


def dropped(x: jax.Array) -> jax.Array:
    return _dropped_p.bind(x)[0]


def _dense(x: jax.Array, **_: object) -> list[jax.Array]:
    aval = jax.typeof(x)
    with placement.on_mesh_of(aval):
        is_last = per_entry(jnp.arange(len(x)) == len(x) - 1, x)
        return [placement.like(jnp.where(is_last, 0, x), aval)]


_dropped_p: jax_internals.Primitive = jax_internals.define_primitive(
    NAME,
    lambda aval: [aval],
    lower=_dense,
    for_jvp=_dense,
    batch=lambda operands, axes: jax.vmap(_dense, axes)(*operands),
)
