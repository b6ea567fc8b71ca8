"""Checkpoints of changed rows."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparse_optax as so
from support import assert_close, jitted_step, normal

ROWS = 1000
ADAMW = so.exact.adamw(0.1, weight_decay=0.1)
DELTAS = {
    "exact": ADAMW,
    "wrapped": so.exact.average(so.freeze_rows(ADAMW, np.arange(ROWS) % 7 == 0), 0.9),
}


@pytest.mark.parametrize("name", DELTAS)
def test_several_deltas_restore_an_exact_run(name):
    tx, table = so.track_changes(DELTAS[name]), normal(0, ROWS, 2)
    step, rng = jitted_step(tx), np.random.default_rng(0)
    grad = lambda: so.SparseGrad(rng.integers(0, ROWS, 4), normal(1, 4, 2), ROWS)
    restored = table, state = table, tx.init(table)
    take = jax.jit(lambda state: so.take_changes(state, size=300))
    for _ in range(9):  # more steps than the history has entries
        for _ in range(4):
            table, state = step(table, state, grad())
        ids, state = take(state)
        assert ids[-1] == -1
        rows = so.read_rows(tx, table, state, ids)
        unlisted = lambda array, listed: array if listed is None else None
        listed = rows["params"], rows["opt_state"]
        rest = jax.tree.map(unlisted, (table, state), listed)
        # Of each row, the rest has only its flags.
        assert all(x.dtype == bool for x in jax.tree.leaves(rest) if ROWS in x.shape)
        restored = jax.tree.map(lambda a, b: a if b is None else b, restored, rest)
        restored = so.write_rows(tx, *restored, ids, rows)
    last = grad()
    ends = step(*restored, last), step(table, state, last)
    assert_close(*(so.read_rows(tx, *x, np.arange(ROWS)) for x in ends))


@pytest.mark.parametrize("make", [so.sgd, optax.sgd], ids=["counted", "stateless"])
def test_rows_that_change_at_each_step_keep_no_other_waiting(make):
    tx, table = so.track_changes(make(0.1)), jnp.zeros(ROWS)
    cold, hot = np.arange(100, 900, 10), so.SparseGrad(np.arange(64), np.ones(64), ROWS)
    table, state = so.reset_rows(tx, table, tx.init(table), cold, 1.0)
    take, step = jax.jit(lambda x: so.take_changes(x, size=64)), jitted_step(tx)
    seen = set()
    for _ in range(12):
        table, state = step(table, state, hot)
        ids, state = take(state)
        assert (np.diff(ids) > 0).all()
        seen.update(ids.tolist())
    assert seen == {*range(64), *cold}
