"""Pipelines against their dense optax twins."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparse_optax as so
from support import assert_close, mixed_grads, mixed_params, train

GRADS = [mixed_grads(step) for step in range(3)]
SCHEDULE = optax.linear_schedule(0.1, 0.01, 4)


def assert_like_dense(ours, stock):
    dense = train(stock, mixed_params(), so.to_dense(GRADS))
    assert_close(train(ours, mixed_params(), GRADS), dense)


def test_global_norm_sums_repeats_and_ignores_padding():
    assert_close(so.global_norm(GRADS[0]), optax.tree.norm(so.to_dense(GRADS[0])))
    assert so.global_norm({}) == 0


def test_clipping_by_global_norm_equals_dense_when_ids_repeat():
    stages = optax.clip_by_global_norm(0.5), optax.adagrad(SCHEDULE)
    assert_like_dense(so.chain(*stages), optax.chain(*stages))
    assert_like_dense(optax.chain(*map(so.lazy, stages)), optax.chain(*stages))


@pytest.mark.parametrize("by_function", [False, True])
def test_partition_and_masked_equal_optax(by_function):
    def choice(yes, no):
        choose = lambda tree: jax.tree.map(lambda x: yes if x.ndim > 1 else no, tree)
        return choose if by_function else choose(mixed_params())

    parts = {"a": optax.adagrad(0.1), "b": optax.sgd(SCHEDULE)}
    labels, mask = choice("a", "b"), choice(True, False)
    assert_like_dense(so.partition(parts, labels), optax.partition(parts, labels))
    assert_like_dense(so.masked(parts["a"], mask), optax.masked(parts["a"], mask))


def test_label_function_sees_the_dense_shape_without_params():
    tx = so.masked(optax.scale(2.0), lambda g: jax.tree.map(lambda x: x.ndim > 1, g))
    updates, _ = tx.update(GRADS[0], tx.init(mixed_params()))
    expected = so.to_dense(GRADS[0] | {k: 2 * GRADS[0][k] for k in ("table", "dense")})
    assert_close(so.to_dense(updates), expected)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda make: optax.inject_hyperparams(make)(SCHEDULE),
        lambda make: optax.partition({"all": make(SCHEDULE)}, "all"),
        lambda make: optax.chain(make(SCHEDULE)),
        lambda make: optax.inject_hyperparams(lambda lr: so.chain(make(lr)))(SCHEDULE),
    ],
)
def test_a_stock_wrapper_around_ours_counts_as_ours(wrap):
    # Rounding shows it: made lazy, the optimizer would not see a 16-bit table.
    params, clip = mixed_params("bfloat16"), optax.clip(1.0)

    def make(rate):
        return so.sgd(
            jnp.asarray(rate(0) if callable(rate) else rate, float) * 0 + 1e-3
        )

    expected = train(so.chain(clip, so.sgd(1e-3)), params, GRADS)[0]
    assert_close(train(so.chain(clip, wrap(make)), params, GRADS)[0], expected, 0)


def test_extra_arguments_reach_the_stages():
    def update(updates, state, params=None, *, factor, **_):
        return jax.tree.map(lambda x: factor * x, updates), state

    scale = optax.GradientTransformationExtraArgs(optax.init_empty_state, update)
    tx = so.apply_if_finite(so.chain(optax.identity(), scale, so.sgd(1.0)), 1)
    table, grad = jnp.zeros(2), so.SparseGrad([1], [1.0], 2)
    table, _ = so.apply_gradients(tx, grad, tx.init(table), table, factor=3.0)
    assert table.tolist() == [0, -3]


def test_nan_in_padding_slots_stays_out():
    table, grad = jnp.ones((3, 2)), so.SparseGrad([1, 1, -1], jnp.ones((3, 2)), 3)
    stages = optax.scale_by_adam(eps=0.0), optax.clip_by_global_norm(1.0)
    tx = so.lazy(so.chain(*stages))
    result = train(tx, table, [grad])
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(result))


def test_the_updated_table_is_not_reused_for_another_table():
    @jax.jit
    def step(table, other):
        tx = so.sgd(1.0)
        update, _ = tx.update(so.SparseGrad([1], [1.0], 2), tx.init(table), table)
        return table + update, other + update, table + 2 * update, table, update.values

    results = [x.tolist() for x in step(jnp.zeros(2), jnp.ones(2))]
    assert results == [[0, -1], [1, 0], [0, -2], [0, 0], [-1]]


def test_only_the_last_stage_may_return_updates_that_do_not_fit():
    params = {"a": jnp.ones(3), "b": jnp.ones(2)}
    for change, message in (
        (lambda grads, _: jax.tree.map(lambda x: x[:1], grads), "shape"),
        (lambda grads, _: {"a": grads["a"]}, "tree structures"),
    ):
        last = so.chain(optax.scale(1.0), optax.stateless(change))
        assert_close(
            last.update(params, last.init(params), params)[0], change(params, None)
        )
        first = so.chain(optax.stateless(change), so.sgd(0.1))
        with pytest.raises(ValueError, match=message):
            first.update(params, first.init(params), params)
