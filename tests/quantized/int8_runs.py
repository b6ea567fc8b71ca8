"""A small model with an int8 table, and its float32 twin."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sparse_optax as so
from support import normal

ROWS, WIDTH = 2048, 32
ADAMW = optax.adamw(0.05, eps=1e-3, weight_decay=0.5)
ADAGRAD = so.rowwise_adagrad(0.1)


def first_params(rows=ROWS, dtype=jnp.float32):
    return dict(table=normal(0, rows, WIDTH, dtype=dtype), head=normal(1, WIDTH) / 4)


def start(tx=ADAMW, params=None, **options):
    params = params or first_params()
    return so.TrainState.create(params=params, tx=tx, storage="int8", **options)


def batches(count, rows=ROWS):
    """Some ids repeat, and most rows wait."""
    return (rows * np.random.default_rng(0).random((count, 8, 4)) ** 3).astype(np.int32)


def loss(params, ids):
    scores = so.lookup(params["table"], ids) @ params["head"]
    return jnp.sum(jnp.sin(scores + ids))


def plain_step(state, ids):
    return state.apply_gradients(grads=jax.grad(loss)(state.params, ids))


step = so.jit(plain_step)


def trained(state, batches, step=step):
    for ids in batches:
        state = step(state, ids)
    return state


def stored(state, name="table"):
    """The codes, scales and counter that a checkpoint has."""
    is_field = lambda x: x is not state
    fields = {k[0].name: x for k, x in jax.tree.leaves_with_path(state, is_field)}
    return jax.device_get(fields["params"][name])


def as_float32(state, **options):
    """A state without int8 tables, at the same point of the run."""
    params, opt_state = state.to_dense()
    return so.TrainState.from_dense(
        params=params, opt_state=opt_state, tx=state.tx, step=state.step, **options
    )


def assert_within_codes(found, expected, count=1):
    """Each element within `count` code steps of its row."""
    found, expected = np.asarray(found, float), np.asarray(expected, float)
    steps = abs(expected).max(-1, keepdims=True) / 127
    errors = abs(found - expected).max(-1, keepdims=True)
    np.testing.assert_array_less(errors, count * 1.01 * steps + 1e-30)


def scratch(fun, *args):
    return so.jit(fun).lower(*args).compile().memory_analysis().temp_size_in_bytes
