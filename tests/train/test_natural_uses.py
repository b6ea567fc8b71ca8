"""What people do with Flax's `TrainState` gives the same weights with ours."""

import copy
import dataclasses
import functools
import pickle
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import jax_utils, struct

import sparse_optax as so
import twin_runs
from support import assert_close, assert_same_bits, cpu_mesh, normal
from twin_runs import ROWS, assert_alike, assert_same_run, batches, loss, trained

TX = optax.inject_hyperparams(optax.adamw, ("b1", "b2", "eps", "eps_root"))(
    0.02, weight_decay=0.5
)
STEPS = so.jit(twin_runs.step), jax.jit(twin_runs.step)
IDS = batches(40)


def went_on(pair, ids=IDS[:10]):
    return tuple(
        trained(step, state, ids) for step, state in zip(STEPS, pair, strict=True)
    )


@pytest.fixture
def pair():
    """Both runs after some steps, when most rows wait."""
    return went_on(twin_runs.states(TX), IDS[10:20])


def test_what_was_read_or_given_outlives_later_steps():
    first = twin_runs.start()
    pair = went_on(twin_runs.states(TX, first))
    best = [(x.params, x.opt_state, x.step) for x in pair]
    went_on([x.replace(params=first) for x in went_on(pair)])
    assert_same_bits(first, twin_runs.start())
    assert_alike(best[0][0], best[1][0])
    assert best[0][2] == 10 and best[0][1].count == 10


def test_a_state_that_a_step_has_used_names_the_cure(pair):
    kept, given, shallow = copy.deepcopy(pair[0]), pair[0], copy.copy(pair[0])
    went_on(pair)
    twice = so.jit(
        lambda state, best: (twin_runs.step(state, IDS[0]), best.params["head"] + 1)
    )
    with pytest.raises(ValueError, match=r"twice.*copy\.deepcopy"):
        twice(*[copy.deepcopy(kept)] * 2)
    for use in (
        lambda: given.params,
        lambda: STEPS[0](given, IDS[0]),
        lambda: STEPS[0](shallow, IDS[0]),
    ):
        with pytest.raises(RuntimeError, match=r"copy\.deepcopy"):
            use()
    assert_same_run(went_on((kept, pair[1])))


def _assigned_into(state):
    state.params["table"] = state.params["table"] * 0.5
    return state


def _with_rate(state):
    state.opt_state.hyperparams["learning_rate"] = jnp.float32(0.005)
    return state


def _by_hand(state):
    grads = jax.grad(loss)(state.params, IDS[0])
    updates, opt_state = state.tx.update(grads, state.opt_state, state.params)
    return state.replace(
        params=optax.apply_updates(state.params, updates), opt_state=opt_state
    )


def _with_another_table(state):
    params = state.params | {"more": normal(5, ROWS, 4)}
    fresh, old = state.tx.init(params), state.opt_state
    adam = old.inner_state[0]
    moments = {
        x: getattr(fresh.inner_state[0], x) | getattr(adam, x) for x in ("mu", "nu")
    }
    inner = adam._replace(**moments), *old.inner_state[1:]
    return state.replace(params=params).replace(
        opt_state=old._replace(inner_state=inner)
    )


EDITS = {
    "nothing": lambda x: x.replace(params=x.params, opt_state=x.opt_state),
    "table": lambda x: x.replace(
        params=jax.tree.map(lambda w: w.clip(-1, 1), x.params)
    ),
    "head": lambda x: x.replace(params=x.params | {"head": normal(7, 4, 3)}),
    "assigned_into": _assigned_into,
    "rate": _with_rate,
    "new_moments": lambda x: x.replace(opt_state=x.tx.init(x.params)),
    "new_optimizer": lambda x: x.replace(
        tx=(tx := optax.sgd(0.1, 0.9)), opt_state=tx.init(x.params)
    ),
    "other_betas": lambda x: x.replace(
        tx=optax.inject_hyperparams(
            optax.nadamw, ("b1", "b2", "eps", "eps_root", "nesterov")
        )(0.02, b1=0.8)
    ),
    "by_hand": _by_hand,
    "dataclasses": lambda x: dataclasses.replace(x, step=0),
    "device_get": jax.device_get,
    "through_jit": jax.jit(lambda x: x.replace(params=x.params)),
    "another_table": _with_another_table,
}


@pytest.mark.parametrize("edit", EDITS)
def test_training_goes_on_from_an_edit(pair, edit):
    pair = went_on(map(EDITS[edit], pair))
    begin = twin_runs.start() | {"more": normal(5, ROWS, 4)}
    assert_same_run(pair, {name: begin[name] for name in pair[1].params})


@pytest.mark.in_place
def test_an_edit_of_small_leaves_in_the_step_costs_nothing():
    def step(state, ids):
        state = twin_runs.step(_with_rate(state), ids)
        return state.replace(
            params=state.params | {"head": state.params["head"].clip(-1, 1)}
        )

    pair = twin_runs.both_trained(twin_runs.states(TX), IDS, step)
    assert_same_run(pair)
    so.assert_in_place(so.jit(step), pair[0], IDS[0])


def _skipping(state, ids):
    new = twin_runs.step(state, ids)
    return jax.tree.map(lambda a, b: jnp.where(ids[0] % 2 == 0, a, b), new, state)


WHOLE_IN_THE_STEP = {
    "skipping": lambda x, ids: (_skipping(x, ids), 0.0),
    "norm": lambda x, ids: (twin_runs.step(x, ids), optax.tree.norm(x.params)),
    "edit": lambda x, ids: (EDITS["table"](twin_runs.step(x, ids)), 0.0),
    "by_hand": lambda x, ids: (_by_hand(x), 0.0),
    "tied": lambda x, ids: (
        x.apply_gradients(
            grads=jax.grad(lambda p: loss(p, ids) + jnp.mean(p["table"] ** 2))(x.params)
        ),
        0.0,
    ),
}


@pytest.mark.parametrize("name", WHOLE_IN_THE_STEP)
def test_a_step_that_uses_a_whole_table_is_right_and_says_so_once(pair, name):
    step = WHOLE_IN_THE_STEP[name]
    with twin_runs.dense_warnings() as warned:
        ours, metric = so.jit(step)(pair[0], IDS[0])
    stock, expected = jax.jit(step)(pair[1], IDS[0])
    assert len(warned) == 1
    assert_close(metric, expected)
    assert_same_run(went_on((ours, stock)))


def _with_so_grad(state, ids):
    return state.apply_gradients(grads=so.grad(loss)(state.params, ids))


@pytest.mark.parametrize(
    "step",
    [jax.jit(twin_runs.step), twin_runs.step, jax.jit(_with_so_grad)],
    ids=["jax.jit", "eager", "so.grad"],
)
def test_without_our_jit_only_the_cost_differs(pair, step):
    with twin_runs.dense_warnings() as warned:
        ours = trained(step, pair[0], IDS[:3])
    assert "Put sparse_optax.jit on the step" in warned[0]
    assert_same_run(went_on((ours, trained(STEPS[1], pair[1], IDS[:3]))))


def _many_steps(state, ids):
    return jax.lax.scan(lambda x, own: (twin_runs.step(x, own), None), state, ids)[0]


def _micro_batches(state, ids):
    add = lambda total, own: (
        jax.tree.map(jnp.add, total, jax.grad(loss)(state.params, own)),
        None,
    )
    zeros = jax.tree.map(jnp.zeros_like, state.params)
    return state.apply_gradients(grads=jax.lax.scan(add, zeros, ids)[0])


def _in_bfloat16(state, ids):
    cast = lambda params: jax.tree.map(lambda x: x.astype(jnp.bfloat16), params)
    linear = lambda p: (
        p["table"][jnp.unique(ids, size=8, fill_value=ROWS)].sum() + p["head"].sum()
    )
    return state.apply_gradients(
        grads=jax.grad(lambda p: linear(cast(p)).astype(float))(state.params)
    )


SHAPES_OF_STEP = {
    "scan": _many_steps,
    "micro_batches": _micro_batches,
    "bfloat16": _in_bfloat16,
    "remat": lambda x, ids: x.apply_gradients(
        grads=jax.grad(jax.checkpoint(loss))(x.params, ids)
    ),
    "so.grad": _with_so_grad,
    "inner_jit": jax.jit(twin_runs.step),
    "two_steps": lambda x, ids: twin_runs.step(twin_runs.step(x, ids[0]), ids[1]),
    "stop_gradient": lambda x, ids: x.apply_gradients(
        grads=jax.grad(
            lambda p: loss(p | {"table": jax.lax.stop_gradient(p["table"])}, ids)
        )(x.params)
    ),
}


@pytest.mark.in_place
@pytest.mark.parametrize("name", SHAPES_OF_STEP)
def test_a_step_of_any_shape_costs_the_batch(name):
    ids, (ours, stock) = batches(36).reshape(18, 2, -1), twin_runs.states(TX)
    step = so.jit(SHAPES_OF_STEP[name])
    dense = jax.jit(twin_runs.step if name == "so.grad" else SHAPES_OF_STEP[name])
    assert_same_run((ours := trained(step, ours, ids), trained(dense, stock, ids)))
    so.assert_in_place(step, ours, ids[0])


@pytest.mark.in_place
def test_evaluation_and_decoding_cost_the_batch_and_keep_the_state(pair):
    def decode(state, first):
        params = state.params

        def next_id(id, _):
            score = params["table"][id].sum()
            return (id * 7 + 3) % ROWS, score

        return jax.lax.scan(next_id, first, length=9)[1] + loss(state.params, IDS[0])

    assert_close(so.jit(decode)(pair[0], 1), jax.jit(decode)(pair[1], 1), 1e-4)
    so.assert_in_place(so.jit(decode), pair[0], 1)
    closed_over = lambda state: jax.jit(lambda ids: loss(state.params, ids))
    metrics = list(map(closed_over, pair))
    assert_close(metrics[0](IDS[0]), metrics[1](IDS[0]))
    assert_same_run(went_on(pair))
    assert_close(metrics[0](IDS[1]), metrics[1](IDS[1]))


class WithMore(so.TrainState):
    total: Any
    key: jax.Array = None
    name: str = struct.field(pytree_node=False, default="run")


def test_a_subclass_has_more_fields():
    key = jax.random.key(0)
    state = WithMore.create(
        params=twin_runs.start(), tx=TX, total={"loss": 0.0}, key=key
    )

    @so.jit(static_argnames="trains")
    def step(state, ids, trains):
        value, grads = jax.value_and_grad(loss)(state.params, ids)
        total = {"loss": state.total["loss"] + value}
        return (
            state.apply_gradients(grads=grads, total=total)
            if trains
            else state.replace(total=total)
        )

    state = step(step(state, IDS[0], True), IDS[1], trains=True)
    total, tested = state.total, step(state, IDS[2], False)
    assert tested.total["loss"] > total["loss"] > 0 and state.name == "run"
    table = lambda x: twin_runs.stored_leaves(x)[2].unsafe_buffer_pointer()
    assert table(tested) == table(state)
    assert step(state, IDS[2], True).key == key and total["loss"] > 0
    with pytest.raises(TypeError, match="no field 'totals'"):
        tested.replace(totals=0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        tested.step = 0


def test_only_a_state_that_is_stepped_is_donated(pair):
    @so.jit
    def step(both, key, *, teacher):
        student, frozen = both
        targets = lambda p: (
            loss(p, IDS[0])
            * (loss(teacher.params, IDS[1]) + loss(frozen.params, IDS[2]))
        )
        return (
            student.apply_gradients(grads=jax.grad(targets)(student.params)),
            frozen,
        ), key

    student, frozen, teacher = (copy.deepcopy(pair[0]) for _ in range(3))
    step((student, frozen), jax.random.key(0), teacher=teacher)
    is_gone = lambda x: twin_runs.stored_leaves(x)[2].is_deleted()
    assert list(map(is_gone, (student, frozen, teacher))) == [True, False, False]


def test_a_model_with_no_table_has_the_stock_state():
    ours, stock = twin_runs.states(optax.adamw(0.01), twin_runs.start(rows=50))
    pair = twin_runs.both_trained((ours, stock), batches(5, 50))
    paths = [
        [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(x)]
        for x in pair
    ]
    assert paths[0] == paths[1]
    assert_same_run(pair, twin_runs.start(rows=50), 1e-5)


def test_pmap_with_a_replicated_state(pair):
    @functools.partial(jax.pmap, axis_name="batch", devices=jax.devices("cpu")[:2])
    @so.sparsify
    def step(state, ids):
        grads = jax.lax.pmean(jax.grad(loss)(state.params, ids), "batch")
        return state.apply_gradients(grads=grads)

    copies = jax_utils.replicate(pair[0], jax.devices("cpu")[:2])
    with twin_runs.dense_warnings() as warned:
        ours = trained(step, copies, IDS[:3].reshape(3, 2, -1))
    assert "shard_map in place of pmap" in warned[0]
    stock = trained(STEPS[1], pair[1], IDS[:3])
    assert_alike(jax.tree.map(lambda x: np.asarray(x)[1], ours.params), stock.params)
    assert_same_run((jax_utils.unreplicate(ours), stock))


@pytest.mark.in_place
def test_shard_map_in_place_of_pmap_costs_the_batch(pair):
    @so.jit
    @jax.shard_map(in_specs=(jax.P(), jax.P("batch")), out_specs=jax.P())
    def step(state, ids):
        mean_loss = lambda params: jax.lax.pmean(loss(params, ids), "batch")
        return state.apply_gradients(grads=jax.grad(mean_loss)(state.params))

    stock = trained(STEPS[1], pair[1], IDS[:3])
    with jax.set_mesh(cpu_mesh(jax.sharding.AxisType.Auto, batch=2)):
        ours = trained(step, jax.device_put(pair[0], jax.P()), IDS[:3])
        so.assert_in_place(step, ours, IDS[0])
    assert_same_run((jax.device_get(ours), stock))


def test_an_ensemble_under_vmap():
    members = jax.tree.map(lambda x: jnp.stack([x, -x]), twin_runs.start())
    create = jax.vmap(lambda params: so.TrainState.create(params=params, tx=TX))
    stock = trained(STEPS[1], twin_runs.states(TX)[1], IDS[:5])
    first = lambda state: jax.tree.map(lambda x: x[0], state.params)
    with twin_runs.dense_warnings() as warned:
        ours = trained(
            so.jit(jax.vmap(twin_runs.step, (0, None))), create(members), IDS[:5]
        )
    assert_alike(first(ours), stock.params)
    assert "under vmap" in warned[0]


def test_a_loop_that_reads_the_tables_after_every_step_is_told():
    params = {"table": jnp.zeros((2**20, 4)), "head": jnp.ones((4, 3))}
    state = so.TrainState.create(params=params, tx=optax.sgd(0.1, 0.9))
    with pytest.warns(so.DenseGradientWarning, match="after every step"):
        for ids in IDS[:5]:
            state = STEPS[0](state, ids)
            assert state.params["head"].shape == (4, 3)


def test_trees_like_a_state_can_be_printed_and_edited(pair):
    shapes = jax.tree.map(jnp.shape, pair[0])
    assert shapes.params["table"] == (ROWS, 4) and "(1024, 4)" in repr(shapes)
    abstract = jax.eval_shape(lambda: pair[0])
    edited = abstract.replace(params=abstract.params, opt_state=abstract.opt_state)
    assert jax.tree.structure(edited) == jax.tree.structure(pair[0])
    assert_alike(
        pickle.loads(pickle.dumps(jax.device_get(pair[0]).params)), pair[1].params
    )


def test_containers_that_were_given_or_read_earlier_are_still_the_state_s():
    given = twin_runs.start()
    pair = twin_runs.states(TX, given)
    given["table"] = given["table"] + 1
    pair = went_on(pair)
    rates = [x.opt_state.hyperparams for x in pair]
    pair = [x.replace(step=0) for x in pair]
    for own in rates:
        own["learning_rate"] = jnp.float32(0.001)
    assert_same_run(went_on(pair), given)


def _new_or_old(state, ids):
    new = twin_runs.step(state, ids)
    return jax.lax.cond(ids[0] > 0, lambda: new, lambda: state)


def _first_rows(state, ids):
    grads = jax.grad(lambda params: params["table"][:16].sum())(state.params)
    return state.apply_gradients(grads=grads)


@pytest.mark.in_place
@pytest.mark.parametrize("step", [_new_or_old, _first_rows])
def test_whatever_else_costs_a_large_table_is_found_in_the_compiled_step(step):
    params = {"table": jnp.zeros((2**20, 4)), "head": jnp.ones((4, 3))}
    state = so.TrainState.create(params=params, tx=optax.sgd(0.1, 0.9))
    with pytest.warns(so.DenseGradientWarning, match="the whole of"):
        assert so.jit(step)(state, IDS[0] + 1).step == 1


def _epoch(step):
    return lambda state, ids: jax.lax.scan(lambda s, x: (step(s, x), ()), state, ids)[0]


@pytest.mark.parametrize(
    ("around", "warns"),
    [
        (lambda step: lambda state, ids: jax.jit(step)(state, ids[0]), True),
        (_epoch, True),
        (lambda step: jax.jit(_epoch(step)), True),
        (lambda step: so.jit(_epoch(step)), False),
    ],
)
def test_a_step_warns_inside_a_jit_or_a_loop_that_is_not_ours(around, warns):
    params = {"table": jnp.zeros((2**20, 4)), "head": jnp.ones((4, 3))}
    state = so.TrainState.create(params=params, tx=optax.sgd(0.1, 0.9))
    with warnings.catch_warnings(record=True, action="always") as found:
        around(so.jit(twin_runs.step))(state, jnp.stack(IDS[:2]))
    assert {"outermost function" in str(x.message) for x in found} == {True} & {warns}


def test_to_jit_a_function_again_does_not_trace_it_again(pair):
    traces = []

    def evaluate(state):
        traces.append(None)
        return loss(state.params, IDS[0])

    def doubled(state):
        return 2 * loss(state.params, IDS[0])

    values = [so.jit(evaluate)(pair[0]) for _ in range(3)]
    assert len(traces) == 1
    assert so.jit(functools.wraps(evaluate)(doubled))(pair[0]) == 2 * values[0]


def test_a_new_jit_sees_the_python_variables_of_the_optimizer_anew():
    rate = [0.02]
    pair = twin_runs.states(optax.adamw(lambda _: rate[0]))
    for rate[0] in 0.01, 0.05, 0.002:
        pair = twin_runs.both_trained(pair, IDS[:3], lambda *x: twin_runs.step(*x))
    assert_same_run(pair)
