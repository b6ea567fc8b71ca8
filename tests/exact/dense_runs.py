"""Stepping an exact optimizer beside its dense twin."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sparse_optax as so
from support import normal

ROWS, WIDTH, IDS = 1000, 3, 6
NEVER_LISTED = slice(900, None)


def start_params():
    shapes = {"table": (ROWS, WIDTH), "biases": (ROWS,), "dense": (4, 2)}
    return {k: 0.1 * normal(i, *v) for i, (k, v) in enumerate(shapes.items())}


def given_grads(steps, scale=1.0, seed=0):
    """Stacked over steps: common and rare rows, repeats, and padding that holds NaN."""
    rng = np.random.default_rng(seed)
    ids = (NEVER_LISTED.start * rng.random((steps, IDS)) ** 4).astype(np.int32)
    ids[::3, 0] = -1
    draw = lambda *shape: (scale * rng.normal(size=(steps, *shape))).astype(np.float32)
    values = draw(IDS, WIDTH)
    values[::3, 0] = np.nan
    return ids, values, draw(4, 2)


def as_tree(ids, values, dense):
    return {
        "table": so.SparseGrad(ids, values, ROWS),
        "biases": so.SparseGrad(ids, values[:, 0], ROWS),
        "dense": dense,
    }


def dense_step(tx, grads, state, params):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def distance(actual, expected, start):
    """For each leaf, the error over the distance that it has moved."""
    norm = lambda x: jnp.linalg.norm(x.astype(jnp.float32).ravel())
    ratio = lambda a, b, s: norm(a - b) / jnp.maximum(norm(b - s), 1e-30)
    return jnp.array(jax.tree.leaves(jax.tree.map(ratio, actual, expected, start)))


def side_by_side(exact, dense, grads, params, prepare=lambda state: state):
    """The largest `distance` at any step, and the last parameters and state of each."""

    def step(runs, given):
        (ours, state), (theirs, dense_state) = runs
        sparse = as_tree(*given)
        ours, state = so.apply_gradients(exact, sparse, state, ours)
        theirs, dense_state = dense_step(
            dense, so.to_dense(sparse), dense_state, theirs
        )
        error = distance(so.exact.current(ours, state), theirs, params)
        return ((ours, state), (theirs, dense_state)), error

    runs = tuple((params, prepare(tx.init(params))) for tx in (exact, dense))
    runs, errors = jax.lax.scan(step, runs, grads)
    return errors.max(), *runs


def worst_error(exact, dense, steps=300, scale=1.0, seed=0, **kwargs):
    grads = given_grads(steps, scale, seed)
    return float(side_by_side(exact, dense, grads, start_params(), **kwargs)[0])
