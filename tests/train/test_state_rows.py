"""The row functions of a `TrainState` act as they do on the dense run."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparse_optax as so
import twin_runs
from support import assert_close, normal
from twin_runs import (
    ROWS,
    assert_alike,
    assert_same_run,
    batches,
    both_trained,
    states,
    trained,
)

TX = optax.adamw(0.02, weight_decay=0.5)
STEPS, IDS = (so.jit(twin_runs.step), jax.jit(twin_runs.step)), batches(60)
SOME = {"table": np.array([[0, 900], [-1, 3]])}


def went_on(pair, ids):
    return tuple(trained(step, x, ids) for step, x in zip(STEPS, pair, strict=True))


def on_dense(edit, state, *args):
    params, opt_state = edit(state.tx, state.params, state.opt_state, *args)
    return state.replace(params=params, opt_state=opt_state)


def test_rows_are_read_and_written_up_to_date():
    ours, stock = went_on(states(TX), IDS[:10])
    rows = ours.read_rows(SOME)
    assert_close(rows, so.read_rows(TX, stock.params, stock.opt_state, SOME), 1e-4)
    ours, stock = went_on((ours, stock), IDS[10:15])
    places = {"table": np.array([[1000, 1], [7, 1000]])}
    pair = ours.write_rows(places, rows), on_dense(so.write_rows, stock, places, rows)
    assert_same_run(went_on(pair, IDS[15:20]))


@pytest.mark.in_place
def test_rows_are_reset_in_place_in_the_step():
    def step(state, ids):
        arguments = {"table": ids[:2] + 1}, {"table": 0.5}
        is_ours = isinstance(state, so.TrainState)
        state = (
            state.reset_rows(*arguments)
            if is_ours
            else on_dense(so.reset_rows, state, *arguments)
        )
        return twin_runs.step(state, ids)

    assert_same_run(pair := both_trained(states(TX), IDS[:20], step))
    so.assert_in_place(so.jit(step), pair[0], IDS[0])


def test_a_table_grows():
    ours, stock = went_on(states(TX), IDS[:10])
    new = {"table": normal(3, 2 * ROWS, 4)}
    pair = went_on((ours.resize(new), on_dense(so.resize, stock, new)), 2 * IDS[10:20])
    begin = twin_runs.start() | {
        "table": new["table"].at[:ROWS].set(twin_runs.start()["table"])
    }
    assert_same_run(pair, begin)


@pytest.mark.in_place
def test_frozen_rows_stay_and_thaw():
    frozen = np.arange(ROWS) % 2 == 0
    pair = went_on(states(so.freeze_rows(TX, {"table": frozen})), IDS[:40])
    assert (pair[0].params["table"][frozen] == twin_runs.start()["table"][frozen]).all()
    so.assert_in_place(STEPS[0], pair[0], IDS[0])
    others = {"table": jnp.asarray(~frozen), "head": None}
    pair = [x.replace(opt_state=x.opt_state._replace(frozen=others)) for x in pair]
    assert_same_run(went_on(pair, IDS[40:]))


@pytest.mark.parametrize("is_lazy", [False, True])
def test_checkpoints_of_changed_rows_restore_the_run(is_lazy):
    tx = so.track_changes(so.lazy(TX) if is_lazy else TX)
    state, restored = (states(tx)[0] for _ in range(2))
    for ids in IDS.reshape(3, 20, -1):
        delta, state = trained(STEPS[0], state, ids).take_delta()
        # An optimizer that is not lazy moves every row.
        assert (len(delta["params/table"]) < ROWS) == is_lazy
        restored = restored.apply_delta(delta)
    assert_alike(restored.params, state.params, tolerance=1e-5)


@pytest.mark.in_place
def test_a_function_that_only_writes_rows_does_so_in_place():
    reset = so.jit(lambda state, ids: state.reset_rows({"table": ids}, {"table": 0.0}))
    state = trained(STEPS[0], states(TX)[0], IDS[:3])
    so.assert_in_place(reset, state, IDS[0])
    assert not reset(state, IDS[0]).params["table"][IDS[0]].any()
