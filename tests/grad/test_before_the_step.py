"""A table that is cast or mapped over before the library sees it is not copied."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparse_optax as so
from gradient_checks import assert_close, normal, temporary_bytes
from support import CPU_BACKENDS, on_backend

pytestmark = pytest.mark.in_place
TABLE = normal(20_000, 8)
IDS = np.array([[1, 4, 1], [9, -1, 4]], np.int32)
LESS_THAN_A_TABLE = TABLE.nbytes // 4


def loss(table, ids):
    return jnp.sin(table[ids]).sum()


def pmapped(step, **options):
    devices = jax.devices("cpu")[:2]
    return jax.pmap(step, "batch", devices=devices, **options)


def replicated(tree):
    return jax.tree.map(lambda x: np.stack([x, x]), tree)


def with_our_gradient(tx):
    def step(table, state, ids):
        grads = so.pmean(so.grad(loss, opt_state=state)(table, ids), "batch")
        return so.apply_gradients(tx, grads, state, table)

    return step


def sparsified(tx):
    @so.sparsify
    def step(table, state, ids):
        grads = jax.lax.pmean(jax.grad(loss)(table, ids), "batch")
        return so.apply_gradients(tx, grads, state, table)

    return step


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize(
    ("form", "tx", "dense"),
    [
        (with_our_gradient, so.exact.adamw(0.1), optax.adamw(0.1)),
        (sparsified, so.rowwise_adagrad(0.1), so.rowwise_adagrad(0.1)),
    ],
    ids=["grad", "sparsify"],
)
def test_pmap_writes_in_place(form, tx, dense, backend):
    @jax.jit
    def dense_step(table):
        grads = jax.grad(loss)(table, IDS) / 2
        return so.apply_gradients(dense, grads, dense.init(table), table)[0]

    arguments = *replicated((TABLE, tx.init(TABLE))), IDS
    with on_backend(backend):
        step = pmapped(form(tx), donate_argnums=(0, 1))
        so.assert_in_place(step, *arguments)
        assert temporary_bytes(step, *arguments) < LESS_THAN_A_TABLE
        second = jax.tree.map(lambda x: np.asarray(x)[1], step(*arguments))
    assert_close(jax.jit(so.exact.current)(*second), dense_step(TABLE))


def test_explain_takes_a_pmap_with_a_static_argument():
    def step(name, table, ids, rate):
        return table - rate * so.grad(loss)(table, ids)

    options = dict(static_broadcasted_argnums=0, in_axes=(None, 0, 0, None))
    report = so.explain(pmapped(step, **options), "train", replicated(TABLE), IDS, 0.1)
    assert "[2,20000,8]" in report and "copied: it is not donated" in report


def test_an_update_in_a_jit_in_a_pmap_warns_of_its_copy():
    tx = so.adagrad(0.1)
    step = pmapped(jax.jit(with_our_gradient(tx)), donate_argnums=(0, 1))
    with pytest.warns(so.DenseGradientWarning, match="pmap will copy.*20000 rows"):
        step.lower(*replicated((TABLE, tx.init(TABLE))), IDS)


@pytest.mark.parametrize(
    "read",
    [lambda t, ids: t[ids], so.embedding_bag],
    ids=["rows", "bags"],
)
def test_a_cast_before_grad_costs_only_the_rows(read):
    def step(table, ids, grad=so.value_and_grad):
        square = lambda t: jnp.sum(read(t, ids).astype(jnp.float32) ** 2)
        value, grads = grad(square)(table.astype(jnp.bfloat16))
        return table - grads, value

    # Only if the cast is made do these become halves, whose sums are exact.
    table = np.round(2 * TABLE) / 2 * np.float32(1.001)
    sparse = jax.jit(step, donate_argnums=0)
    so.assert_in_place(sparse, table, IDS)
    assert temporary_bytes(sparse, table, IDS) < LESS_THAN_A_TABLE
    expected = jax.jit(lambda *args: step(*args, jax.value_and_grad))(table, IDS)
    assert_close(sparse(table, IDS), expected)
