"""One step function, run with Flax's `TrainState` and `jax.jit`, and with ours."""

import contextlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training import train_state

import sparse_optax as so
from support import normal

ROWS = 1024  # the fewest that earn a warning; a row then waits up to 32 steps


def start(rows=ROWS):
    return {"table": normal(0, rows, 4), "head": normal(1, 4, 3)}


def batches(count, rows=ROWS, size=12, seed=0):
    """Some ids are frequent, so rows wait for short times and for long ones."""
    rng = np.random.default_rng(seed)
    return (rows * rng.random((count, size)) ** 3).astype(np.int32)


def loss(params, ids):
    scores = jnp.tanh(params["table"][ids]) @ params["head"]
    return jnp.mean((scores - jnp.sin(ids)[..., None]) ** 2)


def step(state, ids):
    return state.apply_gradients(grads=jax.grad(loss)(state.params, ids))


class FlaxState(train_state.TrainState):
    def apply_gradients(self, *, grads, extra_args=None, **fields):
        updates, opt_state = optax.with_extra_args_support(self.tx).update(
            grads, self.opt_state, self.params, **extra_args or {}
        )
        params = optax.apply_updates(self.params, updates)
        return self.replace(
            step=self.step + 1, params=params, opt_state=opt_state, **fields
        )


def states(tx, params=None, dense_tx=None, **options):
    params = start() if params is None else params
    return (
        so.TrainState.create(params=params, tx=tx, **options),
        FlaxState.create(apply_fn=None, params=params, tx=dense_tx or tx),
    )


def trained(jitted, state, ids):
    for batch in ids:
        state = jitted(state, batch)
    return state


def both_trained(pair, ids, step=step):
    return trained(so.jit(step), pair[0], ids), trained(jax.jit(step), pair[1], ids)


def stored_leaves(state):
    """Those that our `jit` gets, whose rows wait."""
    fields = vars(state).get("_stored") and state._started()._stored
    return jax.tree.leaves(state if fields is None else list(fields.values()))


def assert_alike(found, expected, begin=None, tolerance=1e-3):
    """Each leaf within `tolerance` of the distance that it has moved."""
    trees = found, expected, start() if begin is None else begin
    paths = jax.tree.leaves_with_path(expected)
    for (path, _), *leaves in zip(paths, *map(jax.tree.leaves, trees), strict=True):
        a, b, first = (np.asarray(x, np.float64) for x in leaves)
        error, moved = np.linalg.norm(a - b), np.linalg.norm(b - first)
        assert error <= tolerance * moved, (jax.tree_util.keystr(path), error, moved)


def assert_same_run(pair, begin=None, tolerance=1e-3):
    ours, stock = pair
    assert_alike(ours.params, stock.params, begin, tolerance)
    assert jax.tree.structure(ours.opt_state) == jax.tree.structure(stock.opt_state)
    floats = lambda x: [y for y in jax.tree.leaves(x.opt_state) if y.dtype == "float32"]
    zeros = jax.tree.map(np.zeros_like, floats(stock))
    assert_alike(floats(ours), floats(stock), zeros, tolerance)


@contextlib.contextmanager
def dense_warnings():
    """Gives a list, which has the messages afterwards."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", so.DenseGradientWarning)
        yield messages
    messages += [
        str(x.message) for x in caught if x.category is so.DenseGradientWarning
    ]
