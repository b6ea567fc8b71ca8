"""A small model with keyed tables, for the tests of `TrainState.insert`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sparse_optax as so

ROWS, WIDTH = 1200, 4
INIT = jax.nn.initializers.normal(1.0)
ADAMW = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1, eps=1e-3))


def start(tx=ADAMW, rows=ROWS, place=jnp.asarray, **policy):
    params = dict(table=place(np.ones((rows, WIDTH), "f")), bias=jnp.zeros(WIDTH))
    keyed = dict(table=so.Keyed(INIT, **policy))
    return so.TrainState.create(params=params, tx=tx, keyed=keyed)


def keys_of(ids):
    return dict(table=so.as_keys(ids))


def loss(params, rows):
    table, rows = params["table"], rows["table"]
    is_typed = jax.typeof(table).sharding.mesh.explicit_axes
    found = so.lookup(table, rows) if is_typed else table[rows]
    return jnp.sum(jnp.sin(found + params["bias"] + 1))


def plain_step(state, keys):
    state, rows = state.insert(keys)
    return state.apply_gradients(grads=jax.grad(loss)(state.params, rows)), rows


step = so.jit(plain_step)


def stream(seed, count, size=256, most=4 * ROWS):
    """Batches of keys with a gap in each."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(most, size=(count, size)) * 2**40
    return [keys_of(np.ma.masked_array(x, np.arange(size) == 3)) for x in ids]


def trained(state, batches):
    for keys in batches:
        state, _ = step(state, keys)
    return state


def counts(state):
    return {name: int(x) for name, x in state.key_counts()["table"].items()}
