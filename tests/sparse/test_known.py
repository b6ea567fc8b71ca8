"""What is noted outside a pytree only saves work: forgetting it changes no result."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparse_optax as so
from sparse_optax._src.sparse import sparse_grad
from sparse_optax._src.sparse.entries import Known
from support import ALL_OPTIMIZERS, assert_close, in_turn, normal

# A single id is known to be unique, and a bag's gradient to be pooled.
LOOKUPS = {"one": lambda t: t[3], "bags": lambda t: t[BAGS].sum(1)}
BAGS = np.array([[1, 4, 1], [4, 0, 6]])
# The squares of these vanish and overflow in float16.
SLOPES = np.float32([1e-4, 200.0, 1.0, -0.3] * 4)
each_dtype = pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])


@contextlib.contextmanager
def forgetting():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Known, "__init__", lambda *args, **facts: None)
        yield


def problem(dtype):
    params = {name: normal(0, 8, 16, dtype=dtype) for name in LOOKUPS}

    def loss(params):
        rows = (read(params[name].astype("float32")) for name, read in LOOKUPS.items())
        return sum(jnp.sum(x * SLOPES) for x in rows)

    return params, loss


def rebuilt(tree):
    return jax.tree.map(lambda x: x, tree)


def assert_forgetting_changes_nothing(run, params):
    """`run(params, cross)` may call `cross` where a `jit` could begin."""
    expected = jax.jit(lambda params: run(params, lambda tree: tree))(params)
    with forgetting():
        actual = jax.jit(lambda params: run(params, rebuilt))(params)
    # A fused multiply-add may change the last bit of a float32.
    assert_close(actual, expected, 1e-6)


def test_there_are_facts_and_they_can_be_forgotten():
    def facts():
        params, loss = problem("float32")
        grads, tx = so.grad(loss)(params), so.sgd(0.1)
        update = tx.update(grads, tx.init(params), params)[0]["one"]
        one, bags, update = (
            sparse_grad.entries(x).known for x in (grads["one"], grads["bags"], update)
        )
        found.append((one.unique, bags.pooled is not None, update.unique))

    found = []
    facts()
    with forgetting():
        facts()
    assert found == [(True,) * 3, (False,) * 3]


PIPELINES = ALL_OPTIMIZERS | {
    "clipped_exact": lambda d: so.chain(
        optax.clip_by_global_norm(1.0), so.exact.adamw(0.1)
    ),
    "lazy": lambda d: so.lazy(optax.adam(1e-3)),
    "clipped": lambda d: so.chain(optax.clip_by_global_norm(1.0), so.adagrad(0.1)),
    "scaled": lambda d: so.chain(so.adam(0.1), optax.scale(0.3)),
    "stock_chain": lambda d: optax.chain(so.adam(0.1), so.lazy(optax.scale(0.3))),
    "accumulate": lambda d: so.accumulate(so.adam(0.1), 1, max_ids=6),
    "if_finite": lambda d: so.apply_if_finite(so.adam(0.1), 1),
    "masked": lambda d: so.masked(so.adam(0.1), {"one": True, "bags": False}),
    "partition": lambda d: so.partition(
        {0: so.adam(0.1), 1: optax.adam(0.1)}, {"one": 1, "bags": 0}
    ),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    in_turn(PIPELINES, ["float16"]) + in_turn(PIPELINES, ["float32", "bfloat16"]),
)
def test_a_step(name, dtype):
    (params, loss), tx = problem(dtype), PIPELINES[name](None)

    def run(params, cross):
        grads = cross(so.grad(loss)(params))
        updates, state = tx.update(grads, tx.init(params), params)
        return optax.apply_updates(params, cross(updates)), state

    assert_forgetting_changes_nothing(run, params)


@each_dtype
def test_a_sparsified_step(dtype):
    params, loss = problem(dtype)
    tx = optax.chain(optax.clip(100.0), so.adam(0.1), optax.scale(0.3))

    def step(params):
        return so.apply_gradients(tx, jax.grad(loss)(params), tx.init(params), params)

    assert_forgetting_changes_nothing(lambda p, _: so.sparsify(step)(p), params)


@each_dtype
def test_the_helpers(dtype):
    params, loss = problem(dtype)

    def helpers(grad, table):
        over_devices = lambda reduce: jax.vmap(
            lambda: reduce(grad, "i"), axis_name="i", axis_size=2
        )()
        return so.to_dense(
            [
                *(so.global_norm(grad), table + grad, table - grad, grad + grad),
                *(
                    grad * 1e-3,
                    grad / 7,
                    grad.astype("float16"),
                    grad.astype("float32"),
                ),
                *(grad.coalesce(), grad.coalesce("mean"), grad.coalesce().values),
                *(over_devices(so.psum), over_devices(so.pmean)),
            ]
        )

    def run(params, cross):
        grads = cross(so.grad(loss)(params))
        return [helpers(grads[name], params[name]) for name in params]

    assert_forgetting_changes_nothing(run, params)


def test_a_float16_table_under_a_float32_model_is_stepped_in_float32():
    params, loss = problem("float16")
    grads, tx = so.grad(loss)(params), so.lazy(optax.adam(1e-3))
    updates, _ = tx.update(grads, tx.init(params), params)
    for update, row in ((updates["one"], 3), (updates["bags"], 0)):
        steps = update.to_dense()[row]
        np.testing.assert_allclose(steps, -1e-3 * np.sign(SLOPES), rtol=1e-3)
    norm = np.linalg.norm(SLOPES) * np.sqrt(1 + 2 + 2 * 2**2)
    np.testing.assert_allclose(so.global_norm(grads), norm, rtol=1e-3)
