"""Lookups, bags and `flush` catch rows up in one pass, with no gathered copies."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparse_optax as so
from sparse_optax._src.exact import flushing
from support import BACKENDS, assert_close, native_calls_in, normal, on_backend, train

ROWS, IDS = 400, np.int32([[3, 7, 3], [399, 0, 11]])
PADDED, WEIGHTS = np.where(IDS == 7, -1, IDS), normal(9, 2, 3)
READS = {
    "rows": lambda t: t[IDS],
    "padded": lambda t: so.lookup(t, PADDED),
    "sum": lambda t: t[IDS].sum(1),
    "weighted": lambda t: (t[IDS] * WEIGHTS[..., None]).sum(1),
    "bags": lambda t: so.embedding_bag(t, PADDED, weights=WEIGHTS),
    "ragged": lambda t: so.embedding_bag(
        t, PADDED.ravel(), offsets=np.int32([0, 4, 4])
    ),
}
GRADS = [so.SparseGrad([3, 399, i], normal(i, 3, 5), ROWS) for i in (7, 11, 1, 2)]


def lagging(kind):
    """Returns a state whose rows have missed steps, and its function for the table."""
    table = normal(0, ROWS, 5)
    if kind == "exact":
        run = train(so.exact.adamw(0.1, weight_decay=0.1), table, GRADS[:3])
        return run, lambda run: so.exact.current(*run)
    tx = {"adamw": optax.adamw, "lion": optax.lion}[kind](0.1, weight_decay=0.1)
    state = so.TrainState.create(params=table, tx=tx, tables=True)
    step = so.jit(lambda state, grad: state.apply_gradients(grads=grad))
    for grad in GRADS[:3]:
        state = step(state, grad)
    return state, lambda state: state.params


@pytest.mark.parametrize("kind", ["exact", "adamw", "lion"])
def test_a_read_of_waiting_rows_is_one_call(kind):
    state, table_of = lagging(kind)
    expected = {name: read(table_of(state)) for name, read in READS.items()}
    for backend in BACKENDS:
        with on_backend(backend):
            read = so.jit(lambda x: {k: read(table_of(x)) for k, read in READS.items()})
            assert_close(read(state), expected)
    for name, read in READS.items() if so.backend() == "native" else ():
        jitted = so.jit(lambda x, read=read: read(table_of(x)))
        text = jitted.lower(state).compile().as_text()
        calls = sorted(re.findall(r'custom_call_target="sparse_optax_(\w+)', text))
        # An exact optimizer also reads the times of two rows.
        assert calls == ["gather"] * (kind == "exact") + ["read"], name
        assert name in ("rows", "padded") or "f32[6,5]" not in text, name


def test_a_lookup_in_current_has_the_derivative_of_a_plain_one():
    (table, state), _ = lagging("exact")
    read = so.sparsify(lambda table: so.exact.current(table, state)[IDS].sum(1))
    found = jax.jit(jax.grad(lambda table: read(table).sum()))(table)
    assert_close(found, jnp.zeros_like(table).at[IDS].add(1))


@pytest.mark.skipif(so.backend() != "native", reason="no native kernels")
def test_a_large_table_is_flushed_by_one_call_in_a_loop():
    table, tx = jnp.ones((flushing._BLOCK, 3)), so.exact.adamw(0.1)
    traced = jax.jit(so.exact.flush).trace(table, tx.init(table))
    assert sorted(native_calls_in(traced)) == ["gather", "step"]
