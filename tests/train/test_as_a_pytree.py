"""As a pytree a `TrainState` is Flax's. Under our `jit`, editing its leaves is loud."""

import copy

import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax.training import checkpoints

import sparse_optax as so
import twin_runs
from support import assert_close, assert_same_bits, cpu_mesh
from twin_runs import assert_alike, assert_same_run, batches, loss, states, trained

STEPS = so.jit(twin_runs.step), jax.jit(twin_runs.step)
EVALUATE = so.jit(lambda state, ids: loss(state.params, ids))
IDS = batches(12)
TX = optax.adamw(0.02, weight_decay=0.5)
OPTIMIZERS = {"stock": TX, "exact": so.exact.adamw(0.02)}
CURE = "Do that outside sparse_optax.jit"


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


def _with_orbax(folder, saved, target):
    with ocp.StandardCheckpointer() as saver:
        saver.save(folder / "run", saved)
        saver.wait_until_finished()
        return saver.restore(folder / "run", target)


def _with_flax_checkpoints(folder, saved, target):
    """This keeps the target's value for any path that the checkpoint lacks."""
    checkpoints.save_checkpoint(folder, saved, 0)
    return checkpoints.restore_checkpoint(folder, target)


def _with_msgpack(_, saved, target):
    return flax.serialization.from_bytes(target, flax.serialization.to_bytes(saved))


@pytest.mark.parametrize(
    "restored", [_with_orbax, _with_flax_checkpoints, _with_msgpack]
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
    restored = _with_msgpack(
        None, state := run(), jax.eval_shape(lambda: states(TX)[0])
    )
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


def assert_loud(state):
    assert np.isnan(EVALUATE(state, IDS[0]))
    state = STEPS[0](state, IDS[0])
    for use in (
        lambda: state.params,
        lambda: state.read_rows({"table": IDS[0]}),
        lambda: jax.tree.leaves(state),
    ):
        with pytest.raises(ValueError, match=CURE):
            use()


@pytest.mark.parametrize(
    ("edit", "tx"),
    [*((x, "stock") for x in EDITS), ("scaled", "exact"), ("one_row", "exact")],
)
def test_under_our_jit_an_edit_gives_nan_and_raises_at_the_next_read(edit, tx):
    assert_loud(so.jit(EDITS[edit])(run(tx=OPTIMIZERS[tx])))


def test_under_our_jit_a_cast_raises_at_once():
    cast = lambda state: on_floats(lambda w: w.astype(jnp.bfloat16), state)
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
def test_under_our_jit_the_mean_of_two_runs_is_loud(other):
    assert_loud(so.jit(mean)(run(), run(**other)))


def test_a_step_that_is_taken_back_only_in_its_floats_is_loud():
    @so.jit
    def step(state, ids, is_kept):
        choose = lambda new, old: jnp.where(is_kept, new, old)
        return on_floats(choose, twin_runs.step(state, ids), state)

    state = step(run(), IDS[0], True)
    assert np.isfinite(EVALUATE(state, IDS[0]))
    assert_loud(step(state, IDS[0], False))


def test_under_our_jit_a_leaf_that_does_not_wait_may_be_edited():
    state = run()
    edited = so.jit(lambda x: at_path("params['head']", lambda w: w * 2, x))(state)
    assert_same_bits(edited.params, state.params | {"head": state.params["head"] * 2})
