"""Errors name the leaf, what was found and the cure."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparse_optax as so
from support import OPTIMIZERS, assert_same_bits, jitted_step

PARAMS = {"items": np.ones((4, 3), np.float32)}


def sparse(width=3, rows=4, dtype="float32"):
    return {"items": so.SparseGrad([1, 2], jnp.ones((2, width), dtype), rows)}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_gradients_that_do_not_fit_change_nothing(name):
    tx, params = OPTIMIZERS[name](), jax.tree.map(jnp.array, PARAMS)
    state, step = tx.init(params), jitted_step(tx, donate=True)
    cut = jax.tree.map(lambda x: x[:1] if x.ndim == 2 else x, sparse())
    for grads, error, words in [
        (sparse(rows=5), ValueError, r"\['items'\].*num_rows=5.*4 rows.*table.shape"),
        (sparse(width=2), ValueError, r"\['items'\].*\(4, 2\).*rows of shape \(3,\)"),
        (cut, ValueError, r"\['items'\].*\(1, 3\).*one row per id"),
        ({"items": jnp.ones((1, 3))}, ValueError, r"\['items'\].*\(1, 3\).*\(4, 3\)"),
        ({"items": jnp.ones((4, 3), int)}, TypeError, r"\['items'\].*int32. Cast"),
        ({"users": sparse()["items"]}, ValueError, "different tree structures"),
    ]:
        with pytest.raises(error, match=words):
            step(params, state, grads)
    assert_same_bits((params, state), (PARAMS, tx.init(PARAMS)))


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("dtype", ["int32", "complex64"])
def test_tables_must_be_real_floats(name, dtype):
    tx, bad = OPTIMIZERS[name](), {"items": jnp.ones((4, 3), dtype)}
    with pytest.raises(TypeError, match=rf"\['items'\].*{dtype}. Cast"):
        tx.init(bad)
    with pytest.raises(TypeError, match=rf"\['items'\].*{dtype}. Cast"):
        tx.update(sparse(), tx.init(PARAMS), bad)


@pytest.mark.parametrize("tx", [so.rowwise_adagrad(0.1), so.lazy(optax.adam(0.1))])
def test_wrong_num_rows_is_found_without_params(tx):
    with pytest.raises(ValueError, match=r"\['items'\].*\(5, 3\).*Check num_rows"):
        tx.update(sparse(rows=5), tx.init(PARAMS))


@pytest.mark.parametrize(
    ("tx", "dtype"),
    [
        (so.adagrad(0.1, weight_decay=0.1), "float32"),
        (so.ftrl(0.1), "float32"),
        (so.max_row_norm(), "float32"),
        (so.with_lars(so.sgd(0.1)), "float32"),
        (so.stochastic_round(), "float32"),
    ],
)
def test_missing_params(tx, dtype):
    with pytest.raises(
        ValueError, match=r"\['items'\].*tx.update\(grads, state, params"
    ):
        tx.update(sparse(dtype=dtype), tx.init(PARAMS))


@pytest.mark.parametrize("tx", [so.adam(0.1), so.wngrad(0.1)])
def test_a_dense_16_bit_leaf_cannot_be_rounded_without_params(tx):
    grads = so.to_dense(sparse(dtype="bfloat16"))
    with pytest.raises(ValueError, match=r"\['items'\].*rounding has to read it"):
        tx.update(grads, tx.init(grads))


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (so.adagrad, "learning_rate", -0.1),
        (so.adam, "learning_rate", np.nan),
        (so.sgd, "learning_rate", np.ones(2)),
        (so.adam, "learning_rate", None),
        (so.adagrad, "eps", -1e-5),
        (so.adagrad, "accumulator_decay", 1.5),
        (so.adagrad, "initial_accumulator_value", -1),
        (so.adagrad, "accumulator_dtype", "int8"),
        (so.rowwise_adagrad, "counter_halflife", -1),
        (so.rowwise_adagrad, "weight_decay", np.inf),
        (so.adam, "b1", 1.0),
        (so.rowwise_adam, "b2", jnp.array(-0.5)),
        (so.smart_decay_adam, "b2", 1),
        (so.sgd, "momentum", 1.1),
        (so.sgd, "rounding", "up"),
        (so.sgd, "seed", 0.5),
        (so.wngrad, "initial_b", 0),
        (so.ftrl, "lambda1", -1),
        (lambda learning_rate, **k: so.with_lars(so.sgd(1), **k), "max_scale", -1),
        (lambda learning_rate, **k: so.max_row_norm(**k), "max_norm", 0),
    ],
)
def test_hyperparameter_out_of_range(make, name, value):
    with pytest.raises((ValueError, TypeError), match=f"^{name} .*must"):
        make(**{"learning_rate": 0.1, name: value})


def test_inject_hyperparams_traps():
    inject = optax.inject_hyperparams(so.adam)
    with pytest.raises(TypeError, match="hyperparam_dtype"):
        inject(0.1).init(jnp.ones(2, jnp.bfloat16))
    with pytest.raises(TypeError, match="mu_dtype='bfloat16'"):
        inject(0.1, mu_dtype=jnp.bfloat16).init(jnp.ones(2))


def test_other_misuse():
    with pytest.raises(TypeError, match="Pass a direction"):
        so.adapt_learning_rate(so.adam(0.1), 0.1)
    with pytest.raises(TypeError, match="call it"):
        so.chain(optax.adam)
    with pytest.raises(TypeError, match=r"\['items'\] is a SparseGrad"):
        so.adam(0.1).init(sparse())
    with pytest.raises(ValueError, match="found 0 Adagrad states"):
        so.adagrad_effective_lr(so.adam(0.1).init(PARAMS), 0.1)
    tx = so.sgd(0.1, weight_decay=0.1, weight_decay_mask={"users": True})
    with pytest.raises(ValueError, match=r"weight_decay_mask.*no prefix"):
        tx.update(sparse(), tx.init(PARAMS), PARAMS)
