"""A stack of tables trains as one long table does, and so does a complex table."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType, Mesh

import sparse_optax as so
from support import BACKENDS, assert_close, jitted_step, normal, on_backend, train

SHAPE = 2, 400, 6
IDS = np.array([3, 404, -1, 3, 799, 260])
PIPELINES = {
    "adam": lambda **_: so.adam(0.1),
    "rowwise_adagrad": functools.partial(so.rowwise_adagrad, 0.1, weight_decay=0.1),
    "rowwise_adam": functools.partial(so.rowwise_adam, 0.1),
    "smart_decay_adam": functools.partial(so.smart_decay_adam, 0.1),
    "max_row_norm": lambda **k: so.chain(
        so.with_lars(so.sgd(1.0)), so.max_row_norm(**k)
    ),
    "lazy": lambda **_: so.lazy(
        so.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))
    ),
    "gated": lambda **k: so.apply_if_finite(
        so.accumulate(so.scale_by_rowwise_adagrad(**k), 2, max_ids=6, **k), 1
    ),
}


def grads(num_rows):
    return [so.SparseGrad(IDS, normal(t, 6, 6), num_rows) for t in range(2)]


@functools.cache
def as_one_table(name, dtype="float32"):
    table = normal(0, *SHAPE, dtype=dtype).reshape(800, 6)
    return train(PIPELINES[name](), table, grads(800))[0].reshape(SHAPE)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, "float32") for name in PIPELINES), ("rowwise_adam", "bfloat16")],
)
def test_equals_one_long_table(name, dtype, backend):
    tx, stack = PIPELINES[name](row_axes=2), normal(0, *SHAPE, dtype=dtype)
    step, expected = jitted_step(tx, donate=True), as_one_table(name, dtype)
    with on_backend(backend):
        if backend != "accelerator":
            so.assert_in_place(step, stack, tx.init(stack), grads(SHAPE[:2])[0])
        assert_close(train(tx, stack, grads(SHAPE[:2]), step=step)[0], expected)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("spec", [P("a", "b"), P(None, "a", "b")], ids=str)
def test_a_sharded_stack(spec, kind):
    tx = so.chain(optax.trace(0.5), so.rowwise_adagrad(0.1, row_axes=2))

    def step(stack, state):
        lookup = lambda t: t.at[IDS % 2, IDS % 400].get(**placed)
        grad = so.grad(lambda t: jnp.sin(lookup(t)).sum())(stack)
        return so.apply_gradients(tx, grad, state, stack)

    placed, stack = {}, normal(0, *SHAPE)
    expected = jax.device_get(step(stack, tx.init(stack)))
    placed = {"out_sharding": P()} if kind == AxisType.Explicit else {}
    devices = np.reshape(jax.devices("cpu")[:4], (2, 2))
    with jax.set_mesh(Mesh(devices, ("a", "b"), axis_types=(kind, kind))):
        stack, step = (
            jax.device_put(np.asarray(stack), spec),
            jax.jit(step, donate_argnums=(0, 1)),
        )
        so.assert_in_place(step, stack, state := tx.init(stack))
        assert_close(jax.device_get(step(stack, state)), expected)


def test_a_dense_gradient_has_the_same_rows():
    tx, stack = so.rowwise_adagrad(0.1, row_axes={"t": 2}), {"t": normal(0, *SHAPE)}
    sparse = [{"t": grad} for grad in grads(SHAPE[:2])]
    assert tx.init(stack).accumulator["t"].shape == SHAPE[:2]
    assert_close(train(tx, stack, so.to_dense(sparse)), train(tx, stack, sparse))


def test_too_few_row_axes_take_each_table_for_a_row_and_warn():
    tx, stack = so.rowwise_adagrad(0.1), normal(0, *SHAPE)
    with pytest.warns(so.DenseGradientWarning, match="Pass row_axes=2"):
        actual = train(tx, stack, grads(SHAPE[:2]))
    assert_close(actual, train(tx, stack, so.to_dense(grads(SHAPE[:2]))))


def test_more_row_axes_than_the_gradient_has():
    tx, stack = so.rowwise_adagrad(0.1, row_axes=2), normal(0, 5, 3, 4)
    grad = so.SparseGrad([4, -1, 1], normal(1, 3, 3, 4), 5)
    assert_close(train(tx, stack, [grad]), train(tx, stack, [grad.to_dense()]))
    fine = so.SparseGrad([7], normal(2, 1, 4), (5, 3))
    assert_close((grad + fine).to_dense(), grad.to_dense() + fine.to_dense())


def test_row_axes_stays_out_of_injected_hyperparameters():
    inject, table = optax.inject_hyperparams(so.rowwise_adagrad), jnp.ones(SHAPE)
    assert "row_axes" not in inject(0.1).init(table).hyperparams
    with pytest.raises(ValueError, match="static_args"):
        inject(0.1, row_axes=2).init(table)


def test_a_complex_table_takes_stock_optimizers_and_ours_name_lazy():
    table = normal(0, 3, 4) + 1j * normal(1, 3, 4)
    grad = so.SparseGrad([2, 0, 1, 2], normal(2, 4, 4) * (1 - 2j), 3)
    stages = optax.clip_by_global_norm(1.0), optax.adam(0.1)
    expected = train(optax.chain(*stages), table, [grad.to_dense()])
    chex.assert_trees_all_close(
        train(so.chain(*stages), table, [grad]), expected, rtol=1e-5
    )
    with pytest.raises(TypeError, match=r"complex64.*sparse_optax\.lazy"):
        so.adam(0.1).init(table)
    with pytest.raises(TypeError, match="Make the table complex"):
        table.real + grad
