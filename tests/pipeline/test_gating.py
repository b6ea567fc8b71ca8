"""`accumulate` and `apply_if_finite`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparse_optax as so
from support import (
    CPU_BACKENDS,
    OPTIMIZERS,
    assert_close,
    assert_same_bits,
    jitted_step,
    mixed_grads,
    mixed_params,
    on_backend,
    train,
)

MAX_IDS = {"table": 10, "vector": 16, "dense": 0, "scalar": 0}
INNER = ["adam", "counted_rowwise_adagrad", "lazy_adamw", "wngrad", "with_lars", "ftrl"]


def mean_of(batches):
    is_sparse = lambda x: isinstance(x, so.SparseGrad)
    return jax.tree.map(lambda *g: sum(g) / len(g), *batches, is_leaf=is_sparse)


def spoiled(leaf, bad=np.nan):
    grads = mixed_grads(9)
    return grads | {leaf: grads[leaf] * bad}


@pytest.mark.parametrize("name", INNER)
def test_accumulating_equals_one_batch_of_the_mean(name):
    inner, micro = OPTIMIZERS[name](), [mixed_grads(t) for t in range(6)]
    tx = so.accumulate(inner, 3, max_ids=MAX_IDS)
    step = jitted_step(tx)
    params, state = train(tx, mixed_params(), micro[:2], step=step)
    assert_same_bits((params, state.inner_state), (mixed_params(), inner.init(params)))
    params, state = train(tx, params, micro[2:], state, step)
    expected = train(inner, mixed_params(), [mean_of(micro[:3]), mean_of(micro[3:])])
    assert_close((params, state.inner_state), expected)
    assert (state.mini_step, state.gradient_step) == (0, 2)


def test_a_schedule_for_every_k():
    every_k = lambda step: jnp.array([3, 1, 2])[step % 3]
    tx = so.accumulate(optax.sgd(0.1), every_k, max_ids=MAX_IDS)
    grads = [mixed_grads(t) for t in range(10)]
    params, state = train(tx, mixed_params(), grads)
    stock = optax.MultiSteps(optax.sgd(0.1), every_k)
    assert_close(params, train(stock, mixed_params(), so.to_dense(grads))[0])
    assert (state.gradient_step, len(state.indices["table"])) == (5, 30)


def test_a_schedule_may_not_outgrow_its_room():
    with pytest.raises(ValueError, match="max_every_k"):
        so.accumulate(so.sgd(1.0), lambda step: 1 + step // 2, max_ids=1)
    tx = so.accumulate(so.sgd(1.0), lambda step: 1 + step, max_ids=1, max_every_k=1)
    grad = so.SparseGrad([0], [1.0], 2)
    table, state = train(tx, jnp.zeros(2), [grad])
    with pytest.raises(ValueError, match=r"gave 2.*max_every_k"):
        tx.update(grad, state, table)
    assert np.isnan(train(tx, table, [grad], state)[0][0])


def test_accumulating_fewer_ids_forgets_the_last_round():
    tx, table = so.accumulate(so.sgd(1.0), 2, max_ids=2), jnp.zeros(3)
    grads = [so.SparseGrad(ids, np.ones(len(ids)), 3) for ids in ([0, 1], [1], [2], [])]
    assert train(tx, table, grads)[0].tolist() == [-0.5, -1, -0.5]


@pytest.mark.parametrize(
    ("max_ids", "words"),
    [
        (MAX_IDS | {"table": 9}, r"\['table'\] lists 10 ids.*at least 10"),
        (MAX_IDS | {"dense": 4}, r"\['dense'\] has a dense gradient.*to 0"),
        ({"other": 1}, "no prefix"),
        (1.5, "Python integer"),
    ],
)
def test_wrong_max_ids(max_ids, words):
    with pytest.raises(ValueError, match=words):
        train(
            so.accumulate(so.sgd(1.0), 2, max_ids=max_ids),
            mixed_params(),
            [mixed_grads(0)],
        )


def test_a_sparse_leaf_with_no_room_for_ids_is_summed_densely_and_says_so():
    tx, grads = so.accumulate(so.adam(0.1), 1, max_ids=0), [mixed_grads(0)]
    with pytest.warns(so.DenseGradientWarning, match="lists 10 ids.*max_ids is 0"):
        actual = train(tx, mixed_params(), grads)
    assert_close(actual, train(tx, mixed_params(), so.to_dense(grads)))


@pytest.mark.parametrize("name", INNER)
def test_a_skipped_step_keeps_every_bit(name):
    tx = so.apply_if_finite(OPTIMIZERS[name]("bfloat16"), 5)
    step = jitted_step(tx)
    params, state = train(tx, mixed_params("bfloat16"), [mixed_grads(0)], step=step)
    assert (
        state.last_finite
        and (params["table"] != mixed_params("bfloat16")["table"]).any()
    )
    bad = [spoiled("table"), spoiled("dense", np.inf)]
    after, new_state = train(tx, params, bad, state, step)
    assert_same_bits((after, new_state.inner_state), (params, state.inner_state))
    assert new_state[:3] == (2, False, 2)


def test_gives_up_after_too_many_skips_as_optax_does():
    grads = [spoiled("dense"), mixed_grads(0), *[spoiled("dense")] * 3]
    ours = train(so.apply_if_finite(optax.sgd(0.1), 2), mixed_params(), grads)
    stock = train(
        optax.apply_if_finite(optax.sgd(0.1), 2), mixed_params(), so.to_dense(grads)
    )
    assert (
        np.isnan(ours[0].pop("dense")).all() and np.isnan(stock[0].pop("dense")).all()
    )
    assert_close(ours, stock)


def test_a_skipped_micro_batch_is_as_if_it_never_came():
    tx = so.apply_if_finite(so.accumulate(so.adam(0.1), 2, max_ids=MAX_IDS), 5)
    step, good = jitted_step(tx), [mixed_grads(0), mixed_grads(1)]
    params, state = train(
        tx, mixed_params(), [good[0], spoiled("table"), good[1]], step=step
    )
    expected, expected_state = train(tx, mixed_params(), good, step=step)
    assert_same_bits(
        (params, state.inner_state), (expected, expected_state.inner_state)
    )


@pytest.mark.in_place
@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_no_table_sized_work(backend, dtype):
    inner = so.chain(optax.clip_by_global_norm(1.0), optax.trace(0.9), so.adam(0.1))
    tx = so.apply_if_finite(so.accumulate(inner, 4, max_ids=64), 3)
    table = jax.ShapeDtypeStruct((1_000_000, 32), dtype)
    grad = so.SparseGrad(np.arange(64), jnp.ones((64, 32)), 1_000_000)
    with on_backend(backend):
        step = jitted_step(tx, donate=True)
        so.assert_in_place(step, table, jax.eval_shape(tx.init, table), grad)


@pytest.mark.parametrize("max_ids", [2, {"table": 2}])
def test_map_params_leaves_pending_gradients_alone(max_ids):
    tx = so.accumulate(so.sgd(1.0, momentum=0.5), 2, max_ids=max_ids)
    grads = [{"table": so.SparseGrad([i, 2], jnp.ones(2), 4)} for i in (3, 1, 3, 1)]
    params, state = train(tx, {"table": jnp.zeros(4)}, grads[:3])
    reset = optax.tree.map_params(tx, lambda x: x.at[:2].set(0), state)
    assert optax.tree.get(reset, "velocity")["table"].tolist() == [0, 0, 1, 0.5]
    assert_same_bits((reset.indices, reset.values), (state.indices, state.values))
    assert train(tx, params, grads[3:], reset)[0]["table"].tolist() == [
        0,
        -1,
        -2.5,
        -1.25,
    ]
