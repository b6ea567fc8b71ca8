"""A `TrainState` whose own leaves were edited is loud, and one that was moved works."""

import copy
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparse_optax as so
import twin_runs
from support import assert_same_bits
from twin_runs import batches, loss, trained

STEP = so.jit(twin_runs.step)
EVALUATE = so.jit(lambda state, ids: loss(state.params, ids))
IDS = batches(12)
OPTIMIZERS = {"stock": optax.adamw(0.02), "exact": so.exact.adamw(0.02)}
CURE = r"Do that to `state\.params`"


def run(ids=IDS, tx=OPTIMIZERS["stock"], step=STEP):
    return trained(step, twin_runs.states(tx)[0], ids)


def on_floats(edit, *states):
    visit = lambda x, *rest: edit(x, *rest) if x.dtype == jnp.float32 else x
    return jax.tree.map(visit, *states)


def at_path(part, edit, state):
    visit = lambda path, x: edit(x) if part in jax.tree_util.keystr(path) else x
    return jax.tree.map_with_path(visit, state)


def mean(*states):
    return on_floats(lambda a, b: (a + b) / 2, *states)


EDITS = {
    "scaled": lambda x: on_floats(lambda w: w * 0.99, x),
    "clipped": lambda x: on_floats(lambda w: w.clip(-2, 2), x),
    "pruned": lambda x: on_floats(lambda w: jnp.where(abs(w) < 1e-3, 0, w), x),
    "shifted": lambda x: on_floats(lambda w: w + 1e-6, x),
    "params": lambda x: at_path(".params", lambda w: w * 0.5, x),
    "one_row": lambda x: at_path("params['table']", lambda w: w.at[3].set(0), x),
    "moment": lambda x: at_path(".mu['table']", jnp.zeros_like, x),
}


def assert_raises_on_any_use(state):
    for use in (
        lambda: state.params,
        lambda: state.opt_state,
        lambda: state.read_rows({"table": IDS[0]}),
        lambda: EVALUATE(state, IDS[0]),
        lambda: STEP(state, IDS[0]),
    ):
        with pytest.raises(ValueError, match=CURE):
            use()


@pytest.mark.parametrize("tx", OPTIMIZERS)
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_of_the_leaves_raises(edit, tx):
    assert_raises_on_any_use(EDITS[edit](run(tx=OPTIMIZERS[tx])))


@pytest.mark.parametrize("tx", OPTIMIZERS)
@pytest.mark.parametrize("edit", ["scaled", "one_row"])
def test_in_a_compiled_function_it_gives_nan_and_raises_at_the_next_read(edit, tx):
    state = so.jit(EDITS[edit])(run(tx=OPTIMIZERS[tx]))
    assert np.isnan(EVALUATE(state, IDS[0]))
    with pytest.raises(ValueError, match=CURE):
        loss(STEP(state, IDS[0]).params, IDS[0])


def test_a_cast_raises_even_in_a_compiled_function():
    cast = lambda state: on_floats(lambda w: w.astype(jnp.bfloat16), state)
    assert_raises_on_any_use(cast(run()))
    with pytest.raises(ValueError, match=CURE):
        so.jit(lambda state: cast(state).params)(run())


def _with_other_labels(state, ids):
    grads = jax.grad(lambda params: loss(params, ids) + params["table"][ids].mean())
    return state.apply_gradients(grads=grads(state.params))


@pytest.mark.parametrize(
    "other",
    [dict(ids=IDS[:8]), dict(ids=IDS[::-1]), dict(step=so.jit(_with_other_labels))],
    ids=["step", "ids", "labels"],
)
def test_the_mean_of_two_runs_raises(other):
    assert_raises_on_any_use(mean(run(), run(**other)))


def _tables_to_another_device(state):
    return at_path("table", lambda x: jax.device_put(x, jax.devices("cpu")[1]), state)


HARMLESS = {
    "copy": lambda x: jax.tree.map(jnp.copy, x),
    "deepcopy": copy.deepcopy,
    "mean_with_itself": lambda x: mean(x, x),
    "tables_to_host": lambda x: at_path("table", np.asarray, x),
    "tables_to_device": lambda x: jax.device_get(_tables_to_another_device(x)),
    "partition": lambda x: eqx.combine(*eqx.partition(x, eqx.is_inexact_array)),
    "pickled_leaves": lambda x: jax.tree.structure(x).unflatten(
        pickle.loads(pickle.dumps(jax.tree.leaves(x)))
    ),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_state_that_is_moved_or_copied_goes_on_with_the_same_bits(name):
    assert_same_bits(STEP(HARMLESS[name](run()), IDS[0]), STEP(run(), IDS[0]))


def test_a_leaf_that_does_not_wait_may_be_edited():
    state = run()
    edited = at_path("params['head']", lambda w: w * 2, state)
    assert_same_bits(edited.params, state.params | {"head": state.params["head"] * 2})
