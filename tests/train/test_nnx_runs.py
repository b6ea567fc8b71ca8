"""With our `Optimizer` and `jit`, an NNX model is always that of the dense run."""

import copy
import pickle

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import sparse_optax as so
import support
import twin_runs
from support import assert_close
from twin_runs import ROWS, batches

TX = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(0.02, weight_decay=0.5))
IDS = batches(40)


class Model(nnx.Module):
    def __init__(self, rngs):
        self.users, self.items = (nnx.Embed(ROWS, 4, rngs=rngs) for _ in range(2))
        self.again = self.items
        self.norm, self.drop = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, ids):
        rows = self.users(ids) * self.items(ids // 2) + self.again(ids // 3)
        return self.drop(self.norm(rows)).sum(-1)


def loss(model, ids):
    return jnp.mean((model(ids) - jnp.sin(ids)) ** 2)


def step(model, optimizer, ids):
    value, grads = nnx.value_and_grad(loss)(model, ids)
    optimizer.update(model, grads)
    return value


STEPS = so.nnx.jit(step), nnx.jit(step)


def runs(tx=TX, **options):
    ours, stock = (Model(nnx.Rngs(0)) for _ in range(2))
    return (
        (ours, so.nnx.Optimizer(ours, tx, wrt=nnx.Param, **options)),
        (stock, nnx.Optimizer(stock, tx, wrt=nnx.Param)),
    )


def train(pair, ids, steps=STEPS):
    for jitted, run in zip(steps, pair, strict=True):
        for batch in ids:
            jitted(*run, batch)
    return pair


def weights(model):
    return nnx.to_pure_dict(nnx.state(model, nnx.Param))


def assert_same_run(pair):
    begin = weights(Model(nnx.Rngs(0)))
    twin_runs.assert_alike(*(weights(model) for model, _ in pair), begin)
    assert_close(*(jax.tree.leaves(optimizer) for _, optimizer in pair), 1e-3)


@pytest.mark.in_place
@pytest.mark.parametrize("tx", [TX, optax.adagrad(0.1)], ids=["adamw", "adagrad"])
def test_a_step_gives_the_dense_run_at_the_cost_of_the_batch(tx):
    assert_same_run(pair := train(runs(tx), IDS))
    so.assert_in_place(STEPS[0], *pair[0], IDS[0])


@pytest.mark.in_place
def test_the_model_can_be_called_in_any_way_at_any_time():
    pair, evaluate = train(runs(), IDS[:10]), so.nnx.jit(loss)
    for call in (
        loss,
        nnx.jit(loss),
        evaluate,
        lambda *xs: nnx.grad(loss)(*xs)["users"]["embedding"][...],
    ):
        found = call(pair[0][0], IDS[0])
        assert_close(
            found, (loss if call is evaluate else call)(pair[1][0], IDS[0]), 1e-3
        )
        train(pair, IDS[10:12])
    assert_same_run(pair)
    so.assert_in_place(evaluate, pair[0][0], IDS[0])


def test_what_was_read_outlives_later_steps():
    pair = train(runs(), IDS[:10])
    kept = [
        (
            weights(m),
            nnx.clone(m),
            copy.deepcopy(m),
            pickle.loads(pickle.dumps(m.users.embedding)),
        )
        for m, _ in pair
    ]
    train(pair, IDS[10:15])
    floats = lambda tree: [x for x in jax.tree.leaves(tree) if x.dtype == "float32"]
    assert_close(*map(floats, kept), 1e-3)


def test_training_goes_on_from_an_edit():
    pair = train(runs(), IDS[:10])
    for model, _ in pair:
        model.users.embedding[:5] = 0.0
    assert_same_run(train(pair, IDS[10:20]))


def test_under_the_jit_of_nnx_only_the_cost_differs():
    pair = train(runs(), IDS[:10])
    with pytest.warns(so.DenseGradientWarning, match="sparse_optax.nnx.jit"):
        train(pair, IDS[10:13], (STEPS[1], STEPS[1]))
    assert_same_run(train(pair, IDS[13:20]))


def test_a_checkpoint_is_that_of_the_stock_run(tmp_path):
    pair, fresh = train(runs(), IDS[:10]), runs()
    with ocp.StandardCheckpointer() as saver:
        for i, (run, target) in enumerate(zip(pair, fresh[::-1], strict=True)):
            saver.save(tmp_path / str(i), nnx.state(run))
            saver.wait_until_finished()
            nnx.update(target, saver.restore(tmp_path / str(i), nnx.state(target)))
    assert_same_run(train(fresh, IDS[10:20]))
    assert_same_run((fresh[0], train(pair, IDS[10:20])[1]))


@pytest.mark.in_place
def test_sharded_tables_stay_sharded():
    pair = runs()
    with jax.set_mesh(support.cpu_mesh(jax.sharding.AxisType.Auto, x=4)):
        model = Model(nnx.Rngs(0))
        for layer in model.users, model.items:
            layer.embedding.set_value(jax.device_put(layer.embedding[...], jax.P("x")))
        ours = model, so.nnx.Optimizer(model, TX, wrt=nnx.Param)
        train([ours], IDS[:5], STEPS[:1])
        so.assert_in_place(STEPS[0], *ours, IDS[0])
        assert model.users.embedding[...].sharding.spec[0] == "x"
    assert_same_run((ours, train(pair[1:], IDS[:5], STEPS[1:])[0]))


def test_what_it_cannot_do_is_refused():
    with pytest.raises(ValueError, match=r"such as optax\.adamw"):
        runs(so.exact.adamw(0.1))
    with pytest.raises(TypeError, match="in_shardings"):
        so.nnx.jit(step, in_shardings=None)


def test_a_loop_that_calls_the_model_outside_our_jit_after_every_step_is_told():
    model = nnx.Embed(2**20, 4, rngs=nnx.Rngs(0), embedding_init=nnx.initializers.ones)
    optimizer = so.nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)
    with pytest.warns(so.DenseGradientWarning, match="after every step"):
        for ids in IDS[:6, :4]:
            STEPS[0](model, optimizer, ids)
            assert model(ids).shape == (4, 4)


@pytest.mark.filterwarnings("ignore::sparse_optax.DenseGradientWarning")
def test_two_optimizers_take_turns_on_one_model():
    first, other = runs(), optax.sgd(0.1, 0.9)
    second = [(model, type(own)(model, other, wrt=nnx.Param)) for model, own in first]
    for pair, ids in zip(
        (first, second, first), IDS[:9].reshape(3, 3, -1), strict=True
    ):
        train(pair, ids)
    assert_same_run(first)
    assert_same_run(second)


def test_update_returns_the_changes():
    def logging_step(model, optimizer, ids):
        return optax.tree.norm(optimizer.update(model, nnx.grad(loss)(model, ids)))

    ours, stock = train(runs(), IDS[:5])
    with pytest.warns(so.DenseGradientWarning, match="uses all of a table"):
        norm = so.nnx.jit(logging_step)(*ours, IDS[5])
    assert_close(norm, nnx.jit(logging_step)(*stock, IDS[5]), 1e-3)


@pytest.mark.in_place
def test_a_table_that_is_not_trained_is_not_copied():
    model, wrt = Model(nnx.Rngs(0)), nnx.All(nnx.Param, nnx.PathContains("norm"))
    optimizer = so.nnx.Optimizer(model, TX, wrt=wrt)

    @so.nnx.jit
    def step(model, optimizer, ids):
        optimizer.update(
            model, nnx.grad(loss, argnums=nnx.DiffState(0, wrt))(model, ids)
        )

    step(model, optimizer, IDS[0])
    so.assert_in_place(step, model, optimizer, IDS[0])
    assert (model.users.embedding[...] == Model(nnx.Rngs(0)).users.embedding[...]).all()


def test_a_step_warns_inside_the_stock_jit():
    model = nnx.Embed(2**20, 4, rngs=nnx.Rngs(0), embedding_init=nnx.initializers.ones)
    optimizer = so.nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)

    @so.nnx.jit
    def inner(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: m(jnp.array([7])).sum())(model))

    so.nnx.jit(lambda *run: inner(*run))(model, optimizer)
    with pytest.warns(so.DenseGradientWarning, match="outermost function"):
        nnx.jit(lambda *run: inner(*run))(model, optimizer)


def test_evaluating_under_the_stock_jit_after_every_step_warns():
    model = nnx.Embed(2**20, 4, rngs=nnx.Rngs(0), embedding_init=nnx.initializers.ones)
    optimizer = so.nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)
    value = lambda model: model(jnp.array([7])).sum()

    @so.nnx.jit
    def update(model, optimizer):
        optimizer.update(model, nnx.grad(value)(model))

    def run(evaluate):
        for _ in range(6):
            update(model, optimizer)
            evaluate(model)

    run(so.nnx.jit(value))
    with pytest.warns(so.DenseGradientWarning, match="after every step"):
        run(nnx.jit(value))
