"""Sums of looked-up rows, which never need an array with a row for each id."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparse_optax as so
from gradient_checks import assert_close, checked_grad, normal, temporary_bytes
from support import BACKENDS, on_backend

BAGS, SIZE, WIDTH = 6, 50, 64
TABLE, WEIGHTS = normal(1000, WIDTH) / 8, normal(BAGS, SIZE, seed=1) / 8
IDS = np.random.default_rng(0).integers(0, 200, (BAGS, SIZE))
PADDED = np.where(IDS % 7, IDS, -1)
OFFSETS = np.array([0, 0, 13, 150, 150, 299])
# Some lie outside the bags.
SEGMENTS = np.random.default_rng(1).integers(-1, BAGS + 1, IDS.size)
ragged = functools.partial(so.embedding_bag, ids=PADDED.ravel(), offsets=OFFSETS)

READS = {
    "sum": lambda t, w: t[IDS].sum(1),
    "mean": lambda t, w: t[IDS].mean(1),
    "weighted": lambda t, w: (t[IDS] * w[..., None]).sum(1),
    "masked": lambda t, w: (
        w[..., None] * jnp.take(t, IDS, 0) * (IDS > 9)[..., None]
    ).sum(1),
    "filled": lambda t, w: (jnp.take(t, 6 * IDS, 0, fill_value=2) * w[..., None]).sum(
        1
    ),
    "bag": lambda t, w: so.embedding_bag(t, PADDED, combiner="sqrtn"),
    "weighted bag": lambda t, w: so.embedding_bag(
        t, PADDED, weights=w, combiner="sqrtn"
    ),
    "ragged": lambda t, w: ragged(t, combiner="mean"),
    "weighted and ragged": lambda t, w: ragged(t, weights=w.ravel()),
    "shared table": lambda t, w: (
        t[IDS].sum(1) * ragged(t, weights=w.ravel()) + t[IDS[:, 0]]
    ),
    "scanned": lambda t, w: jax.lax.map(
        lambda ids: ragged(t, ids=ids, weights=w.ravel()),
        jnp.stack([IDS.ravel(), PADDED.ravel()[::-1]]),
    ),
}
OTHERS = {
    "segments": lambda t, w: jax.ops.segment_sum(
        t[IDS.ravel()] * w.reshape(-1, 1), SEGMENTS, BAGS
    ),
    "by column": lambda t, w: (t[IDS] * TABLE[0]).sum(1),
    "by bag": lambda t, w: (t[IDS] * w[:, :1, None]).sum(1),
    "over bags": lambda t, w: (t[IDS] * w[..., None]).sum(0),
    "part of a row": lambda t, w: (t[IDS, :3] * w[..., None]).sum(1),
    "in a function": lambda t, w: ragged(jnp.tanh(t), weights=w.ravel()),
}


def step_for(read, tx, grad=so.grad):
    def step(table, state, weights):
        gradient = grad(lambda t: jnp.sin(read(t, weights)).sum())(table)
        updates, state = tx.update(gradient, state, table)
        return optax.apply_updates(table, updates), state

    return step


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", READS | OTHERS)
def test_a_step_equals_the_dense_one(name, backend):
    read, tx = (READS | OTHERS)[name], so.adagrad(0.1, eps=1.0)
    arguments = TABLE, tx.init(TABLE), WEIGHTS
    with on_backend(backend):
        actual = jax.jit(step_for(read, tx))(*arguments)
    assert_close(actual, jax.jit(step_for(read, tx, jax.grad))(*arguments))


@pytest.mark.parametrize("name", ["masked", "weighted bag", "weighted and ragged"])
def test_weights_get_their_gradient(name):
    loss = lambda params: jnp.sin(READS[name](*params)).sum()
    assert isinstance(checked_grad(loss, (TABLE, WEIGHTS))[0], so.SparseGrad)


@pytest.mark.parametrize("backend", BACKENDS)
def test_ragged_bags_equal_their_definition(backend):
    rows = (TABLE[PADDED] * (WEIGHTS * (PADDED >= 0))[..., None]).reshape(-1, WIDTH)
    expected = np.stack([x.sum(0) for x in np.split(rows, OFFSETS[1:])])
    with on_backend(backend):
        assert_close(ragged(TABLE, weights=WEIGHTS.ravel()), expected)


@pytest.mark.skipif(so.backend() != "native", reason="no native kernels")
@pytest.mark.parametrize("way", ["grad", "sparsify", "program", "exact"])
@pytest.mark.parametrize("name", READS)
def test_a_step_needs_no_row_for_each_id(name, way):
    tx = {
        "program": so.lazy(optax.adam(0.1)),
        "exact": so.chain(optax.clip_by_global_norm(1.0), so.exact.adam(0.1)),
    }.get(way, so.rowwise_adagrad(0.1))
    step = step_for(READS[name], tx, jax.grad if way == "sparsify" else so.grad)
    step = so.sparsify(step) if way == "sparsify" else step
    jitted, arguments = (
        jax.jit(step, donate_argnums=(0, 1)),
        (TABLE, tx.init(TABLE), WEIGHTS),
    )
    assert temporary_bytes(jitted, *arguments) < 4 * IDS.size * WIDTH / 2
    # Rebuilding the pytree leaves a plain row for each id.
    plain = lambda loss: lambda t: jax.tree.map(lambda x: x, so.grad(loss)(t))
    expected = jax.jit(step_for(READS[name], tx, plain))(*arguments)
    assert_close(jitted(*arguments)[1], expected[1])


@pytest.mark.skipif(so.backend() != "native", reason="no native kernels")
def test_as_many_ragged_bags_as_rows():
    table, tx = TABLE[:BAGS], so.sgd(0.1)
    read = lambda t, w: ragged(t, ids=IDS.ravel() % BAGS)
    jitted, arguments = jax.jit(step_for(read, tx)), (table, tx.init(table), WEIGHTS)
    assert temporary_bytes(jitted, *arguments) < 4 * IDS.size * WIDTH / 2
    assert_close(jitted(*arguments), step_for(read, tx, jax.grad)(*arguments))


def test_an_eager_ragged_bag_compiles_once(caplog):
    gradient = jax.grad(lambda t: ragged(t).sum())
    gradient(TABLE)
    with jax.log_compiles():
        gradient(TABLE)
        assert "Compiling" not in caplog.text
        gradient(TABLE[:999])
        assert "Compiling" in caplog.text


@pytest.mark.parametrize("name", ["weighted bag", "ragged", "weighted and ragged"])
def test_accelerators_add_no_floats_in_an_order_that_varies(name):
    tx = so.sgd(0.1)
    traced = jax.jit(step_for(READS[name], tx)).trace(TABLE, tx.init(TABLE), WEIGHTS)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    bodies = [
        x[: x.index("stablehlo.return")] for x in text.split('"stablehlo.scatter"')[1:]
    ]
    sums = [x for x in bodies if "stablehlo.add" in x and "f32" in x]
    assert bodies and all("unique_indices = true" in x for x in sums)
