"""Exact optimizers where they go over whole arrays: dense leaves, and `flush`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparse_optax as so
from sparse_optax._src.exact import flushing
from support import assert_close, assert_same_bits, jitted_step, normal, train


def test_a_large_leaf_may_have_sparse_and_dense_gradients_in_turn():
    table = normal(0, 1024, 16)
    sparse = [so.SparseGrad([i, 900], normal(i, 2, 16), 1024) for i in range(3)]
    grads = [*sparse, normal(5, 1024, 16), normal(6, 1024, 16), *sparse]
    tx = so.exact.average(so.exact.adamw(0.1, weight_decay=0.1), 0.5)
    dense = optax.adamw(0.1, weight_decay=0.1)
    expected, average, step = (table, dense.init(table)), table, jitted_step(dense)
    for grad in so.to_dense(grads):
        expected = step(*expected, grad)
        average = optax.incremental_update(expected[0], average, 0.5)
    run = train(tx, table, grads)
    assert_close(jax.jit(so.exact.current)(*run), expected[0])
    assert_close(jax.jit(so.exact.averaged)(*run), average)


def test_on_a_cpu_a_dense_leaf_is_caught_up_only_if_it_lags():
    tx, table = so.exact.adamw(0.1), jnp.ones((1024, 16))
    traced = jitted_step(tx).trace(table, tx.init(table), table)
    for platform, has_branch in ("cpu", True), ("tpu", False):
        text = traced.lower(lowering_platforms=(platform,)).compiler_ir("hlo")
        assert ("branch_computations" in text.as_hlo_text()) == has_branch


@pytest.mark.in_place
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_donated_flush_needs_no_table_of_scratch(dtype):
    tx = so.exact.average(so.exact.adamw(0.1), 0.9)
    table = jax.ShapeDtypeStruct((10**6, 16), dtype)
    flush = jax.jit(so.exact.flush, donate_argnums=(0, 1))
    compiled = flush.lower(table, jax.eval_shape(tx.init, table)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < table.size


@pytest.mark.in_place
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only on the CPU")
def test_a_dense_leaf_s_moments_are_not_copied():
    tx, leaf = so.exact.adamw(0.1), jax.ShapeDtypeStruct((2048, 1024), "float32")
    step = jitted_step(tx, donate=True).lower(leaf, jax.eval_shape(tx.init, leaf), leaf)
    assert not re.search(r"\[2048,1024\]\S* copy\(", step.compile().as_text())


def test_blocks_change_no_bit_of_a_flush(monkeypatch):
    tx = so.exact.average(so.exact.adamw(0.1, weight_decay=0.1), 0.5)
    grads = [so.SparseGrad([i, 97], normal(i, 2, 4), 100) for i in range(3)]
    run = train(tx, normal(0, 100, 4, dtype="bfloat16"), grads)
    whole = so.exact.flush(*run)
    monkeypatch.setattr(flushing, "_BLOCK", 30 * 4)
    monkeypatch.setattr(flushing, "flushed", flushing.flushed.__wrapped__)
    assert_same_bits(so.exact.flush(*run), whole)


@pytest.mark.parametrize(
    "tx",
    [
        so.exact.adamw(0.1, mask=True, nesterov=True),
        so.exact.rmsprop(0.1, momentum=0.9),
        so.exact.rowwise_adam(0.1),
    ],
    ids=["adamw", "rmsprop", "rowwise_adam"],
)
def test_no_rank_is_promoted(tx):
    tx = so.exact.average(so.freeze_rows(tx, {"t": np.arange(100) == 1}), 0.9)
    tx = so.accumulate(tx, 2, max_ids={"t": 1, "d": 0, "s": 0})

    def everything(params):
        state, ids = tx.init(params), jnp.zeros(1, int)
        loss = lambda p: (p["t"][ids] @ p["d"] * p["s"]).sum()
        grads = so.grad(
            loss, opt_state=state, sparse={"t": True, "d": False, "s": False}
        )(params)
        run = so.apply_gradients(tx, grads, state, params)
        run = so.write_rows(tx, *run, {"t": ids}, so.read_rows(tx, *run, {"t": ids}))
        return so.exact.averaged(*run), so.exact.flush(*run)[0]

    params = {"t": jnp.ones((100, 2)), "d": jnp.ones((2, 2**16)), "s": jnp.ones(())}
    with jax.numpy_rank_promotion("raise"):
        results = jax.eval_shape(everything, params)
    assert [x["t"].shape for x in results] == [(100, 2)] * 2
