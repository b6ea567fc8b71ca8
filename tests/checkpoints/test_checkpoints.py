"""Saving and resuming with Orbax and `flax.serialization`."""

import os
import pathlib
import pickle
import subprocess
import sys

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import sparse_optax as so
from saved_runs import (
    LATE_ROUNDINGS,
    RESUMED,
    ROW_IDS,
    RUNS,
    TRAIN_STATES,
    VOCABULARIES,
    advance,
    exact_rows,
    filled_vocabulary,
    fresh,
    int8_state,
    keyed_state,
    late_rounding,
    on_stack,
    pickled_runs,
    train_state,
    train_state_goes_on,
)
from support import assert_close, assert_same_bits

RELEASED = pathlib.Path(__file__).parent / "released"


def test_three_steps_then_three_more_in_a_new_process_equal_six(tmp_path):
    halfway = {name: advance(name, fresh(name), range(3)) for name in RESUMED}
    expected = {name: advance(name, halfway[name], range(3, 6)) for name in RESUMED}
    for name, run in halfway.items():
        saved = flax.serialization.to_bytes(run)
        restored = flax.serialization.from_bytes(fresh(name), saved)
        assert_same_bits(advance(name, restored, range(3, 6)), expected[name])

    with ocp.StandardCheckpointer() as orbax:
        orbax.save(tmp_path / "orbax", halfway)
    command = [sys.executable, "-m", "checkpoints.saved_runs", "resume", tmp_path]
    path = {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run(command, env=os.environ | path, check=True)
    ends = flax.serialization.from_bytes(expected, (tmp_path / "ends").read_bytes())
    assert_same_bits(ends, expected)


def test_orbax_restores_every_state(tmp_path):
    runs = {name: released(name) for name in RUNS}
    with ocp.StandardCheckpointer() as orbax:
        orbax.save(tmp_path / "runs", runs)
        orbax.wait_until_finished()
        restored = orbax.restore(tmp_path / "runs", {x: fresh(x) for x in RUNS})
    assert_same_bits(restored, runs)


def released(name):
    saved = (RELEASED / f"{name}.msgpack").read_bytes()
    return jax.device_put(flax.serialization.from_bytes(fresh(name), saved))


@pytest.mark.optimized
@pytest.mark.parametrize("name", RUNS)
def test_released_state_opens_whole_and_goes_on_with_the_same_bits(name):
    saved = (RELEASED / f"{name}.msgpack").read_bytes()
    run = flax.serialization.from_bytes(fresh(name), saved)
    chex.assert_trees_all_equal_shapes_and_dtypes(run, fresh(name))
    # Nothing in the file is left unread.
    assert_same_bits(
        flax.serialization.to_state_dict(run), flax.serialization.msgpack_restore(saved)
    )
    assert_rounded_as_released(advance(name, run, [3]), f"{name}.next")


@pytest.mark.optimized
@pytest.mark.parametrize("name", LATE_ROUNDINGS)
def test_a_late_rounding_uses_the_released_bits(name):
    assert_rounded_as_released(late_rounding(name), f"late_rounding.{name}")


@pytest.mark.optimized
@pytest.mark.parametrize("name", TRAIN_STATES)
def test_a_released_train_state_opens_whole_and_goes_on_alike(name):
    saved = (RELEASED / f"train_state.{name}.msgpack").read_bytes()
    state = flax.serialization.from_bytes(train_state(name, []), saved)
    expected = flax.serialization.msgpack_restore(saved)
    if "stored_params" in expected:  # this file has rows that wait
        expected["params"] = expected.pop("stored_params")
        found = flax.serialization.to_state_dict(
            {k: state._stored[k] for k in expected}
        )
    else:
        found = flax.serialization.to_state_dict(state)
    assert_same_bits(found, expected)
    assert_rounded_as_released(
        train_state_goes_on(name, saved), f"train_state.{name}.next"
    )


def test_a_released_keyed_state_and_its_delta_open_and_go_on_alike():
    read = lambda name: (RELEASED / f"{name}.msgpack").read_bytes()
    state = flax.serialization.from_bytes(keyed_state([]), read("keyed"))
    state = state.apply_delta(flax.serialization.msgpack_restore(read("keyed.delta")))
    assert flax.serialization.to_bytes(keyed_state([4], state)) == read("keyed.next")


def test_a_released_int8_state_opens_and_goes_on_with_the_same_random_bits():
    read = lambda name: (RELEASED / f"{name}.msgpack").read_bytes()
    state = flax.serialization.from_bytes(int8_state([]), read("int8"))
    assert flax.serialization.to_bytes(state) == read("int8")
    found = flax.serialization.to_state_dict(int8_state([3], state))["params"]
    expected = flax.serialization.msgpack_restore(read("int8.next"))["params"]
    assert_close(found.pop("scales"), expected.pop("scales"))
    assert_same_bits(found, expected)


@pytest.mark.parametrize(("file", "count"), [("format_1", 2), ("format_2", 4)])
def test_a_released_pickle_opens_and_goes_on(file, count):
    runs = pickle.loads((RELEASED / f"{file}.pickle").read_bytes())
    assert len(runs) == count
    if vocabulary := runs.pop("vocabulary", None):
        assert vocabulary.find(so.as_keys(["b", "c"])).tolist() == [1, -1]

    def step(tx, run, t):
        grads = {"table": so.SparseGrad([t, 11], np.ones((2, 2), np.float32), 12)}
        return so.apply_gradients(tx, grads, run[1], run[0])

    for name, saved in runs.items():
        tx, params = pickled_runs()[name], {"table": jnp.arange(24.0).reshape(12, 2)}
        own, jitted = (params, tx.init(params)), jax.jit(step, static_argnums=0)
        for t in range(3):
            own = jitted(tx, own, t)
        assert_close(jitted(tx, saved, 3), jitted(tx, own, 3))


def test_a_released_pickle_opens_before_the_library_is_imported():
    program = "import pickle, sys; pickle.load(open(sys.argv[1], 'rb'))"
    subprocess.run(
        [sys.executable, "-c", program, RELEASED / "format_2.pickle"], check=True
    )


@pytest.mark.parametrize("name", VOCABULARIES)
def test_a_vocabulary_has_the_released_fields_and_hashes(name):
    saved = (RELEASED / f"vocabulary.{name}.msgpack").read_bytes()
    assert_same_bits(filled_vocabulary(name), flax.serialization.msgpack_restore(saved))


@pytest.mark.filterwarnings("ignore::sparse_optax.DenseGradientWarning")
def test_gradients_that_were_held_by_whole_tables_of_a_stack_open():
    target = on_stack([], row_axes=1)
    run = flax.serialization.from_bytes(
        target, (RELEASED / "stack.msgpack").read_bytes()
    )
    chex.assert_trees_all_equal_shapes_and_dtypes(run, target)
    assert_close(on_stack([3], run, row_axes=1)[0], on_stack(range(4))[0])


def test_released_rows_can_be_written():
    run = fresh("exact_flags")
    saved = (RELEASED / "rows.msgpack").read_bytes()
    rows = flax.serialization.from_bytes(exact_rows(run), saved)
    written = exact_rows(so.write_rows(RUNS["exact_flags"], *run, ROW_IDS, rows))
    assert_same_bits(written["params"], rows["params"])
    assert_same_bits(*(optax.tree.get(x["opt_state"], "nu") for x in (written, rows)))


def assert_rounded_as_released(tree, name):
    saved = (RELEASED / f"{name}.msgpack").read_bytes()
    expected = flax.serialization.from_bytes(tree, saved)
    for actual, wanted in zip(*map(jax.tree.leaves, (tree, expected)), strict=True):
        if actual.dtype.itemsize == 2:
            # Another CPU may tip one rounding; other bits would tip a third of them.
            assert (actual != wanted).sum() <= 1
        else:
            # `accumulate` may hold the NaN of padding.
            is_nan = np.isnan(wanted)
            assert (np.isnan(actual) == is_nan).all()
            assert_close(np.asarray(actual)[~is_nan], np.asarray(wanted)[~is_nan])
