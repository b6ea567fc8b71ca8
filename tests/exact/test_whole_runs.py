"""Training with an exact optimizer ends where dense optax does, and costs the batch."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import sparse_optax as so
from exact.dense_runs import dense_step, distance
from support import BACKENDS, assert_close, assert_same_bits, normal, on_backend

ROWS, STEPS = 1000, 400
RATE = optax.warmup_cosine_decay_schedule(0.0, 0.02, 40, STEPS)
IDS = (ROWS * np.random.default_rng(0).random((STEPS, 16, 2)) ** 3).astype(np.int32)
TRUTH = normal(1, ROWS)


def pipeline(library, chain):
    return chain(optax.clip_by_global_norm(1.0), library.adamw(RATE, weight_decay=0.1))


EXACT, DENSE = pipeline(so.exact, so.chain), pipeline(optax, optax.chain)


def start(rows=ROWS):
    table = 0.1 * normal(2, rows, 4)
    return {"table": table, "small": table[:40], "head": normal(3, 4)}


def error(predictions, ids):
    return jnp.mean((predictions - TRUTH[ids].sum(-1)) ** 2)


def loss(params, ids):
    head = params["head"] + params["small"][ids[:, 0] % 7].mean(0)
    return error(jnp.tanh(params["table"][ids]).sum(1) @ head, ids)


def dense(params, state, ids):
    return dense_step(DENSE, jax.grad(loss)(params, ids), state, params)


def with_opt_state(params, state, ids):
    grads = so.grad(loss, opt_state=state)(params, ids)
    return dense_step(EXACT, grads, state, params)


@so.sparsify
def sparsified(params, state, ids):
    grads = jax.grad(loss)(so.exact.current(params, state), ids)
    return dense_step(EXACT, grads, state, params)


@so.sparsify
def sparsified_inside(params, state, ids):
    grads = jax.grad(lambda p: loss(so.exact.current(p, state), ids))(params)
    return dense_step(EXACT, grads, state, params)


def trained(step, tx):
    run = start(), tx.init(start())
    run, _ = jax.lax.scan(lambda run, ids: (step(*run, ids), None), run, IDS)
    return so.exact.current(*run)


@pytest.fixture(scope="module")
def dense_end():
    return trained(dense, DENSE)


each_step = pytest.mark.parametrize(
    "step",
    [with_opt_state, sparsified, sparsified_inside],
    ids=["grad", "sparsify", "sparsify_inside"],
)


@each_step
def test_a_run_ends_where_the_dense_one_does(step, dense_end):
    assert distance(trained(step, EXACT), dense_end, start()).max() < 1e-3


def assert_costs_the_batch(step, *arguments):
    step = jax.jit(step, donate_argnums=(0, 1))
    so.assert_in_place(step, *arguments)
    memory = step.lower(*arguments).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 10**6


@pytest.mark.in_place
@each_step
def test_a_step_costs_the_batch(step):
    # One table is as long as the history, which must not be taken for its state.
    params = start(10**6) | {"small": jnp.ones((4096, 4))}
    assert_costs_the_batch(step, params, EXACT.init(params), IDS[0])


@pytest.mark.in_place
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_times_are_not_copied_when_the_loss_is_dropped(backend):
    tx = so.chain(optax.clip(1.0), so.exact.adamw(RATE, mask=True))

    def step(table, state, ids):
        loss = lambda t: jnp.sin(so.lookup(t, ids) @ jnp.ones((4, 4))).sum()
        grad = so.grad(loss, opt_state=state)(table)
        return so.apply_gradients(tx, grad, state, table)

    table = jnp.ones((5000, 4))
    with on_backend(backend):
        assert_costs_the_batch(step, table, tx.init(table), jnp.arange(4))


@pytest.mark.in_place
@pytest.mark.parametrize(
    "inner", [EXACT, so.rowwise_adagrad(0.1)], ids=["exact", "lazy"]
)
def test_an_average_and_a_lookup_in_it_cost_the_batch(inner):
    tx, params = so.exact.average(inner, 0.99), start(10**6)

    @so.sparsify
    def step(params, state, ids):
        grads = jax.grad(loss)(so.exact.current(params, state), ids)
        params, state = dense_step(tx, grads, state, params)
        return params, state, loss(so.exact.averaged(params, state), ids)

    assert_costs_the_batch(step, params, tx.init(params), IDS[0])


@pytest.mark.in_place
def test_evaluating_alone_costs_the_batch():
    params = start(10**6)
    evaluate = so.sparsify(lambda *run: loss(so.exact.current(*run), IDS[0]))
    compiled = jax.jit(evaluate).lower(params, EXACT.init(params)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10**6


def test_a_lookup_with_an_out_sharding_on_explicit_axes():
    tx, table = so.exact.adamw(0.1, weight_decay=1.0), start()["table"]
    ids = IDS[0, :, 0]
    grad = so.SparseGrad(ids, table[ids], ROWS)
    table, state = so.apply_gradients(tx, grad, tx.init(table), table)
    expected = so.exact.current(table, state)[ids + 1]
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])
    spec = lambda x: jax.NamedSharding(mesh, jax.P("x") if ROWS in x.shape else jax.P())
    run = jax.device_put((table, state), jax.tree.map(spec, (table, state)))
    half_square = lambda t: (t.at[ids + 1].get(out_sharding=jax.P()) ** 2).sum() / 2
    with jax.set_mesh(mesh):
        found = jax.jit(lambda t, s: so.grad(half_square, opt_state=s)(t))(*run)
    assert_close(found.values, expected)


def test_opt_state_changes_nothing_for_other_optimizers():
    grad = lambda **options: so.value_and_grad(loss, **options)(start(), IDS[0])
    assert_same_bits(*so.to_dense((grad(opt_state=DENSE.init(start())), grad())))


def test_linen_with_a_train_state():
    model = nn.Sequential([nn.Embed(ROWS, 4), nn.Dense(1)])
    params = model.init(jax.random.key(0), IDS[0])
    loss = lambda p, ids: error(model.apply(p, ids).sum((1, 2)), ids)

    def end(tx, grad):
        step = lambda s, ids: (s.apply_gradients(grads=grad(s)(s.params, ids)), None)
        state = TrainState.create(apply_fn=None, params=params, tx=tx)
        state, _ = jax.lax.scan(step, state, IDS)
        return so.exact.current(state.params, state.opt_state)

    ours = end(EXACT, lambda state: so.grad(loss, opt_state=state.opt_state))
    assert distance(ours, end(DENSE, lambda _: jax.grad(loss)), params).max() < 1e-3


class Model(nnx.Module):
    def __init__(self, rows=ROWS):
        self.embed = nnx.Embed(rows, 4, rngs=nnx.Rngs(0))
        self.head = nnx.Linear(4, 1, rngs=nnx.Rngs(1))
        self.calls = nnx.BatchStat(jnp.zeros(()))

    def loss(self, ids):
        self.calls[...] += 1
        return error(self.head(self.embed(ids)).sum((1, 2)), ids)


def nnx_dense(model, optimizer, ids):
    optimizer.update(model, nnx.grad(Model.loss)(model, ids))


def nnx_exact(model, optimizer, ids):
    optimizer.update(model, so.nnx.grad(Model.loss, optimizer=optimizer)(model, ids))


def as_pure(step, tx, rows=ROWS):
    model = Model(rows)
    graph, state = nnx.split((model, nnx.Optimizer(model, tx, wrt=nnx.Param)))

    def pure(model, optimizer, ids):
        nodes = nnx.merge(graph, nnx.State({0: model, 1: optimizer}), copy=True)
        step(*nodes, ids)
        return tuple(nnx.state(nodes).values())

    return graph, pure, (state[0], state[1])


def test_nnx_trains_evaluates_and_flushes():
    def end(step, tx):
        graph, pure, run = as_pure(step, tx)
        run, _ = jax.lax.scan(lambda run, ids: (pure(*run, ids), None), run, IDS[:99])
        return nnx.merge(graph, nnx.State(dict(enumerate(run))))

    (model, optimizer), (expected, _) = end(nnx_exact, EXACT), end(nnx_dense, DENSE)
    weights = lambda model: nnx.to_pure_dict(nnx.state(model, nnx.Param))
    gap = lambda model: distance(*map(weights, (model, expected, Model()))).max()
    assert model.calls[...] == 99
    assert gap(so.exact.current(model, optimizer.opt_state)) < 1e-3 < gap(model)

    flushed = so.exact.flush(nnx.state(model, nnx.Param), optimizer.opt_state)
    nnx.update(model, flushed[0])
    optimizer.opt_state = flushed[1]
    assert gap(model) < 1e-3
    assert_close(
        weights(so.exact.current(model, optimizer.opt_state)), weights(model), 0
    )


@pytest.mark.in_place
def test_an_nnx_step_costs_the_batch():
    _, pure, run = as_pure(nnx_exact, EXACT, 10**6)
    assert_costs_the_batch(pure, *run, IDS[0])
