"""As a pytree a `TrainState` is Flax's, under our `jit` and outside it."""

import copy
import functools

import equinox as eqx
import flax.serialization
import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training import checkpoints

import sparse_optax as so
import twin_runs
from round_trips import through_flax, through_orbax
from support import assert_close, assert_same_bits, cpu_mesh
from twin_runs import assert_alike, assert_same_run, batches, loss, states, trained

STEPS = so.jit(twin_runs.step), jax.jit(twin_runs.step)
IDS = batches(12)
TX = optax.adamw(0.02, weight_decay=0.5)
OPTIMIZERS = {"stock": TX, "exact": so.exact.adamw(0.02)}


def went_on(pair, ids=IDS):
    return [trained(step, x, ids) for step, x in zip(STEPS, pair, strict=True)]


def run(ids=IDS, tx=TX, step=STEPS[0]):
    return trained(step, states(tx)[0], ids)


def on_floats(edit, *trees):
    visit = lambda x, *rest: edit(x, *rest) if x.dtype == jnp.float32 else x
    return jax.tree.map(visit, *trees)


def at_path(part, edit, state):
    visit = lambda path, x: edit(x) if part in jax.tree_util.keystr(path) else x
    return jax.tree.map_with_path(visit, state)


def mean(*trees):
    return on_floats(lambda a, b: (a + b) / 2, *trees)


def _in_numpy(state):
    state = jax.tree.map(np.array, state)
    for x in jax.tree.leaves(state):
        x *= 1 if x.ndim < 2 else 2
    return state


EDITS = {
    "scaled": lambda x: on_floats(lambda w: w * 0.99, x),
    "clipped": lambda x: on_floats(lambda w: w.clip(-2, 2), x),
    "pruned": lambda x: on_floats(lambda w: jnp.where(abs(w) < 1e-9, 0, w), x),
    "shifted": lambda x: on_floats(lambda w: w + 1e-6, x),
    "one_row": lambda x: at_path("params['table']", lambda w: w.at[3].set(0), x),
    "moment": lambda x: at_path(".mu['table']", jnp.zeros_like, x),
}
OUTSIDE_EDITS = EDITS | {
    "in_numpy": _in_numpy,
    "deepcopy": copy.deepcopy,
    "partition": lambda x: eqx.combine(*eqx.partition(x, eqx.is_inexact_array)),
}


def test_its_leaves_are_those_of_flax_s_state():
    ours, stock = went_on(states(TX))
    assert_close(*(jax.tree.leaves(x) for x in (ours, stock)), 1e-4)
    paths = [[path for path, _ in jax.tree.leaves_with_path(x)] for x in (ours, stock)]
    assert paths[0] == paths[1]


@pytest.mark.parametrize("edit", OUTSIDE_EDITS)
def test_training_goes_on_from_an_edit_of_the_leaves(edit):
    assert_same_run(went_on(map(OUTSIDE_EDITS[edit], went_on(states(TX)))))


def test_training_goes_on_from_the_mean_of_two_runs():
    pairs = went_on(states(TX)), went_on(states(TX), IDS[::-1])
    assert_same_run(went_on(map(mean, *pairs)))


def test_an_exact_optimizer_s_state_is_flushed():
    state = run(tx=OPTIMIZERS["exact"])
    expected = state.params
    assert_close(jax.tree.leaves(state)[1:3], jax.tree.leaves(expected))
    params, opt_state = jax.device_get(state).to_dense()
    assert_close(so.exact.current(params, opt_state), expected)


def test_it_is_sharded_by_a_rule_on_its_leaves():
    pair = went_on(states(TX))
    with jax.set_mesh(cpu_mesh(jax.sharding.AxisType.Auto, x=4)):
        place = lambda x: jax.device_put(x, jax.P("x") if x.ndim == 2 else jax.P())
        ours = trained(STEPS[0], jax.tree.map(place, pair[0]), IDS)
    assert_same_run((jax.device_get(ours), trained(STEPS[1], pair[1], IDS)))


def _with_flax_checkpoints(folder, saved, target):
    """This keeps the target's value for any path that the checkpoint lacks."""
    checkpoints.save_checkpoint(folder, saved, 0)
    return checkpoints.restore_checkpoint(folder, target)


@pytest.mark.parametrize(
    "restored", [through_orbax, _with_flax_checkpoints, through_flax]
)
def test_checkpoints_open_in_the_other_kind_of_state(restored, tmp_path):
    pair, fresh = went_on(states(TX)), states(TX)
    swapped = [restored(tmp_path / str(i), pair[1 - i], fresh[i]) for i in (0, 1)]
    expected = trained(STEPS[1], pair[1], IDS)
    for state in went_on(swapped):
        assert_same_run((state, expected))


def test_a_checkpoint_gives_its_weights_to_a_run_with_another_optimizer(tmp_path):
    ours, stock = went_on(states(TX))
    restored = _with_flax_checkpoints(tmp_path, ours, states(optax.sgd(0.1))[0])
    assert_alike(restored.params, stock.params)


def test_a_run_that_was_saved_goes_on_as_its_checkpoint_does():
    restored = through_flax(None, state := run(), jax.eval_shape(lambda: states(TX)[0]))
    assert_same_bits(*(trained(STEPS[0], x, IDS) for x in (restored, state)))


def test_a_step_is_compiled_ahead_of_time_from_shapes():
    shapes = jax.eval_shape(lambda: run(IDS[:0]))
    compiled = STEPS[0].lower(shapes, IDS[0]).compile()
    ours = trained(compiled, states(TX)[0].replace(step=jnp.asarray(0)), IDS)
    assert_same_bits(ours, run())


def test_waiting_for_a_state_catches_no_row_up_but_a_loop_that_flattens_it_is_told():
    params = {"table": jnp.zeros((2**20, 4)), "head": jnp.ones((4, 3))}
    state = so.TrainState.create(params=params, tx=optax.sgd(0.1, 0.9))
    for ids in IDS[:6]:
        state = jax.block_until_ready(STEPS[0](state, ids))
    with pytest.warns(so.DenseGradientWarning, match="used as a pytree .* every step"):
        for ids in IDS[:5]:
            state = STEPS[0](state, ids)
            assert jax.jit(lambda x: x.params["table"][0].size)(state) == 4


def _rolled_back(a, b):
    """The parameters of one state, by a mask that is made outside the function."""
    is_param = lambda path, _: jax.tree_util.keystr(path).startswith(".params")
    mask = jax.tree.map_with_path(is_param, a)
    return lambda a, b: jax.tree.map(jnp.where, mask, a, b)


def _from_leaves(a, _):
    structure = jax.tree.structure(a)
    return lambda a, b: structure.unflatten([x * 2 for x in jax.tree.leaves(b)])


def _skipped_in_floats(a, b):
    return on_floats(lambda _, old: old, twin_runs.step(a, IDS[0]), a)


# Each gives a function of two states, from those two.
UNDER_OUR_JIT = {
    "one_row": lambda *_: lambda a, b: EDITS["one_row"](a),
    "mean": lambda *_: mean,
    "partial": lambda *_: functools.partial(jax.tree.map, jnp.maximum),
    "inner_partial": lambda *_: jax.jit(functools.partial(jax.tree.map, jnp.maximum)),
    "mask": _rolled_back,
    "treedef": _from_leaves,
    "skipped_in_floats": lambda *_: _skipped_in_floats,
    "state_dict": lambda *_: (
        lambda a, b: flax.serialization.from_state_dict(
            a, flax.serialization.to_state_dict(b)
        )
    ),
}


@pytest.mark.parametrize("name", UNDER_OUR_JIT)
def test_under_our_jit_its_leaves_are_the_dense_run_s_too(name):
    pairs = zip(went_on(states(TX)), went_on(states(TX), IDS[::-1]), strict=True)
    with twin_runs.dense_warnings():
        pair = [
            jit(UNDER_OUR_JIT[name](*two))(*two)
            for jit, two in zip((so.jit, jax.jit), pairs, strict=True)
        ]
    assert_same_run(went_on(pair))


def test_what_jax_computes_from_the_leaves_is_that_of_the_dense_run():
    def measures(state):
        gradient = jax.jit(jax.grad(lambda x: loss(x.params, IDS[0]), allow_int=True))
        total = jax.vmap(lambda _: jax.lax.psum(state, "i").params, axis_name="i")
        raveled, _ = jax.flatten_util.ravel_pytree(state)
        return (
            gradient(state).params,
            total(jnp.arange(2)),
            raveled,
            optax.tree.get(state, "mu"),
        )

    ours, stock = went_on(states(TX))
    with twin_runs.dense_warnings():
        assert_close(so.jit(measures)(ours), jax.jit(measures)(stock), 1e-4)


CARRIERS = {
    "fori_loop": lambda x: jax.lax.fori_loop(
        0, 2, lambda i, y: twin_runs.step(y, jnp.asarray(IDS)[i]), x
    ),
    "cond": lambda x: jax.lax.cond(
        x.step >= 0, lambda y: twin_runs.step(y, IDS[0]), lambda y: y, x
    ),
    "device_put": lambda x: twin_runs.step(jax.device_put(x), IDS[0]),
    "stop_gradient": lambda x: twin_runs.step(jax.lax.stop_gradient(x), IDS[0]),
    "checkpoint": lambda x: twin_runs.step(jax.checkpoint(lambda y: y)(x), IDS[0]),
}


@pytest.mark.parametrize("name", CARRIERS)
def test_jax_s_loops_and_calls_carry_a_state_with_its_rows_waiting(name):
    ours, stock = went_on(states(TX))
    assert_same_run((so.jit(CARRIERS[name])(ours), jax.jit(CARRIERS[name])(stock)))


def test_a_tree_of_none_from_outside_serves_as_the_axes_of_vmap():
    state = run()
    axes = jax.tree.map(lambda _: None, state), 0
    losses = jax.vmap(lambda x, ids: loss(x.params, ids), axes)
    assert_close(so.jit(losses)(state, IDS), losses(state, IDS))


def test_vmap_takes_any_axes_for_a_state():
    def members(state):
        step = lambda ids: twin_runs.step(state, ids)
        axes = state.replace(step=None, params=0, opt_state=0)
        return [jax.vmap(step, out_axes=x)(IDS[:2]).params for x in (-1, axes)]

    ours, stock = went_on(states(TX))
    with twin_runs.dense_warnings():
        assert_close(so.jit(members)(ours), jax.jit(members)(stock), 1e-4)


def test_a_state_of_numbers_is_returned_as_it_is():
    ones = so.jit(lambda state: jax.tree.map(lambda _: 1.0, state))(run())
    assert jax.tree.leaves(ones) == [1.0] * 8
