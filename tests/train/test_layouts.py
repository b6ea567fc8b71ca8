"""Tables of every shape, dtype and sharding wait, and are saved and resumed."""

import equinox as eqx
import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import sparse_optax as so
import support
import twin_runs
from support import normal
from twin_runs import (
    ROWS,
    assert_alike,
    assert_same_run,
    batches,
    both_trained,
    states,
    trained,
)

pytestmark = pytest.mark.in_place
TX = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(0.02, weight_decay=0.5))
STEP, DENSE_STEP, IDS = so.jit(twin_runs.step), jax.jit(twin_runs.step), batches(40)
AXES = jax.sharding.AxisType


def _layers(stack, ids):
    return jax.lax.scan(
        lambda x, table: (jnp.tanh(x + table[ids]), None), jnp.zeros((12, 4)), stack
    )[0]


SHAPES = {
    "vector": ((2**14,), lambda t, ids: t[ids]),
    "column": ((ROWS, 1), lambda t, ids: t[ids]),
    "stack": ((3, ROWS, 4), lambda t, ids: t[ids % 3, ids]),
    "scanned_layers": ((3, ROWS, 4), _layers),
    "part_for_each_layer": ((ROWS, 3, 4), lambda t, ids: t[ids, 0] * t[ids, 2]),
    "bags": ((ROWS, 4), lambda t, ids: so.embedding_bag(t, ids.reshape(3, 4))),
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_table_of_any_shape_waits(name):
    shape, look_up = SHAPES[name]
    loss = lambda table, ids: jnp.sum(jnp.sin(look_up(table, ids)))
    step = lambda x, ids: x.apply_gradients(grads=jax.grad(loss)(x.params, ids))
    assert_same_run(
        pair := both_trained(states(TX, table := normal(0, *shape)), IDS, step), table
    )
    so.assert_in_place(so.jit(step), pair[0], IDS[0])


@pytest.mark.parametrize("backend", support.BACKENDS[1:])
def test_each_back_end_gives_the_dense_run(backend):
    with support.on_backend(backend):
        assert_same_run(both_trained(states(TX), IDS))


def test_a_batch_that_lists_most_of_a_table_takes_the_dense_step_in_silence():
    pair = both_trained(states(TX), IDS[:5])
    large = batches(2, size=ROWS // 2)
    assert "a quarter of the rows" in so.explain(STEP, pair[0], large[0])
    assert_same_run(both_trained(both_trained(pair, large), IDS))


def test_explain_does_not_blame_the_loss_for_a_table_smaller_than_the_batch():
    model, ids = nn.Embed(672, 32), jnp.zeros(1024, int)
    state = so.TrainState.create(params=model.init(jax.random.key(0), ids), tx=TX)
    gradient = jax.grad(lambda params, ids: jnp.sum(model.apply(params, ids) ** 2))
    step = so.jit(lambda s, ids: s.apply_gradients(grads=gradient(s.params, ids)))
    report = so.explain(step, state, ids)
    assert "a leaf that is small" in report
    assert "the loss uses all of it" not in report


@pytest.mark.parametrize("jit", [so.jit, jax.jit])
@pytest.mark.filterwarnings("ignore::sparse_optax.DenseGradientWarning")
def test_a_16_bit_table_is_rounded_stochastically(jit):
    table = jnp.ones((ROWS, 64), jnp.bfloat16)
    state = so.TrainState.create(params=table, tx=optax.sgd(1e-4, 0.5))
    step = lambda x, ids: x.apply_gradients(
        grads=jax.grad(lambda t: t[ids].astype(float).sum())(x.params)
    )
    state = trained(jit(step), state, np.tile(np.arange(100), (30, 1)))
    assert (
        state.params.dtype == jnp.bfloat16
        and state.opt_state[0].trace.dtype == "float32"
    )
    np.testing.assert_allclose(
        1 - state.params[:100].astype(float).mean(), 58e-4, rtol=0.05
    )
    assert (state.params[100:] == 1).all()


def placed(params, mesh, spec=jax.P("x")):  # noqa: B008
    specs = {"table": spec, "head": jax.P()}
    return jax.device_put(
        params, jax.tree.map(lambda x: jax.NamedSharding(mesh, x), specs)
    )


def _sharded_step(state, ids):
    look_up = lambda p: p | {"table": so.lookup(p["table"], ids)}
    scores = lambda p: jnp.tanh(p["table"]) @ p["head"] - jnp.sin(ids)[:, None]
    return state.apply_gradients(
        grads=jax.grad(lambda p: jnp.mean(scores(look_up(p)) ** 2))(state.params)
    )


@pytest.mark.parametrize("axes", [AXES.Auto, AXES.Explicit])
def test_a_sharded_run_resumes_on_another_mesh(axes, tmp_path):
    step, stock = so.jit(_sharded_step), trained(DENSE_STEP, states(TX)[1], IDS)
    with jax.set_mesh(mesh := support.cpu_mesh(axes, x=4)):
        state = so.TrainState.create(params=placed(twin_runs.start(), mesh), tx=TX)
        state = trained(step, state, IDS[:20])
        so.assert_in_place(step, state, IDS[0])
        leaves = twin_runs.stored_leaves(state), state.params, jax.tree.leaves(state)
        by_row = [x for x in jax.tree.leaves(leaves) if x.shape[:1] == (ROWS,)]
        assert len(by_row) == 8 and all(x.sharding.spec[0] == "x" for x in by_row)
    with ocp.StandardCheckpointer() as saver:
        saver.save(tmp_path / "run", state)
        saver.wait_until_finished()
        with jax.set_mesh(mesh := support.cpu_mesh(axes, x=2)):
            target = so.TrainState.create(params=placed(twin_runs.start(), mesh), tx=TX)
            state = trained(step, saver.restore(tmp_path / "run", target), IDS[20:])
    assert_same_run((jax.device_get(state), stock))


def test_shardings_come_from_linen_s_boxes():
    init = nn.with_partitioning(nn.initializers.normal(1.0), ("x", None))
    model, mesh = (
        nn.Embed(ROWS, 4, embedding_init=init),
        support.cpu_mesh(AXES.Auto, x=4),
    )

    def create():
        return so.TrainState.create(params=model.init(jax.random.key(0), IDS[0]), tx=TX)

    def step(state, ids):
        loss = lambda params: jnp.sin(model.apply(params, ids)).sum()
        return state.apply_gradients(grads=jax.grad(loss)(state.params))

    begin = create().params
    stock = trained(jax.jit(step), states(TX, begin)[1], IDS[:5])
    with jax.set_mesh(mesh):
        shardings = nn.get_sharding(jax.eval_shape(create), mesh)
        jitted = so.jit(step, in_shardings=(shardings, None), out_shardings=shardings)
        state = trained(jitted, jax.jit(create, out_shardings=shardings)(), IDS[:5])
        so.assert_in_place(jitted, state, IDS[0])
    assert_alike(state.params, stock.params, begin)
    assert all(
        x.sharding.spec[0] == "x"
        for x in twin_runs.stored_leaves(state)
        if x.shape[:1] == (ROWS,)
    )


def test_a_run_goes_to_a_dense_one_and_back():
    ours, stock = both_trained(states(TX), IDS[:10])
    params, opt_state = ours.to_dense()
    dense = trained(
        DENSE_STEP, stock.replace(params=params, opt_state=opt_state), IDS[10:20]
    )
    ours = so.TrainState.from_dense(
        params=dense.params, tx=TX, opt_state=dense.opt_state, step=dense.step
    )
    assert_same_run(
        pair := (trained(STEP, ours, IDS[20:]), trained(DENSE_STEP, stock, IDS[10:]))
    )
    assert pair[0].step == 40


def test_an_equinox_module():
    model = eqx.nn.Sequential(
        [eqx.nn.Embedding(ROWS, 4, key=jax.random.key(0)), eqx.nn.Lambda(jnp.sin)]
    )
    params, static = eqx.partition(model, eqx.is_inexact_array)
    loss = lambda params, ids: jax.vmap(eqx.combine(params, static))(ids).sum()
    step = lambda x, ids: x.apply_gradients(grads=jax.grad(loss)(x.params, ids))
    dense = twin_runs.FlaxState(0, None, params, TX, TX.init(params))
    pair = both_trained(
        (so.TrainState.create(params=params, tx=TX), dense), IDS[:10], step
    )
    assert_same_run(pair, params)
    so.assert_in_place(so.jit(step), pair[0], IDS[0])


def test_a_checkpoint_gives_its_weights_alone(tmp_path):
    ours, stock = both_trained(states(TX), IDS[:3])
    with ocp.PyTreeCheckpointer() as saver:
        saver.save(tmp_path / "run", ours)
        only = ocp.args.PyTreeRestore(
            {"params": twin_runs.start()}, partial_restore=True
        )
        assert_alike(saver.restore(tmp_path / "run", args=only)["params"], stock.params)


def test_rows_that_waited_under_one_eps_go_on_under_another():
    first, tx = optax.adam(0.01, eps=1e-3), optax.adam(0.01, eps=1e-8)
    pair = both_trained(states(first), IDS[:10])
    replaced = [x.replace(tx=tx) for x in pair]
    restored = flax.serialization.from_bytes(
        states(tx)[0], flax.serialization.to_bytes(pair[0])
    )
    ours, stock = both_trained(replaced, IDS[10:])
    assert_same_run((ours, stock))
    assert_same_run((trained(STEP, restored, IDS[10:]), stock))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_gate_and_a_vmapped_lookup_on_explicit_axes(dtype):
    tx = optax.apply_if_finite(optax.adam(0.1, eps=1e-3), 5)

    def run(place):
        def step(state, ids):
            each = lambda table: jax.vmap(lambda own: so.lookup(table, own))(ids)
            grads = jax.grad(lambda table: each(table).sum())(state.params)
            return state.apply_gradients(grads=grads)

        state = so.TrainState.create(
            params=place(normal(0, ROWS, 4, dtype=dtype)), tx=tx
        )
        return np.asarray(
            so.jit(step)(state, place(np.arange(24).reshape(8, 3))).params
        )

    expected = run(jnp.asarray)
    with jax.set_mesh(support.cpu_mesh(rows=4)):
        support.assert_close(run(lambda x: jax.device_put(x, jax.P("rows"))), expected)
