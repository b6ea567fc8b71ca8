"""`sparsify` against the undecorated step and the explicit one."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import sparse_optax as so
from gradient_checks import assert_close, normal, temporary_bytes

PARAMS = {"table": normal(5000, 8), "scale": normal(8, seed=1)}
BATCHES = np.array([[[1, 4, 1], [9, 0, 7]], [[4, 2, 2], [3, 3, 8]]], np.int32)
SCHEDULE = optax.linear_schedule(0.1, 0.01, 10)
NO_TABLE = PARAMS["table"].nbytes // 8


def loss(params, ids):
    return jnp.sin(params["table"][ids].sum(1) * params["scale"]).sum()


def step_with(tx, value_and_grad=jax.value_and_grad):
    def step(params, state, ids):
        value, grads = value_and_grad(loss)(params, ids)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


def train(step, tx, params=PARAMS):
    params = jax.tree.map(jnp.array, params)
    state = tx.init(params)
    for ids in BATCHES:
        params, state, value = step(params, state, ids)
    return params, state, value


def checked_training(step, tx, params=PARAMS):
    """Trains, once the compiled step is found to hold no copy of the table."""
    jitted = jax.jit(step, donate_argnums=(0, 1))
    assert temporary_bytes(jitted, params, tx.init(params), BATCHES[0]) < NO_TABLE
    return train(jitted, tx, params)


@pytest.mark.parametrize("has_our_stage", [True, False])
def test_stock_flax_step_on_a_million_rows(has_our_stage):
    clip = optax.clip_by_global_norm(1.0)
    stages = (clip, so.scale_by_adam(), optax.scale_by_learning_rate(SCHEDULE))
    stages = stages if has_our_stage else (clip, optax.sgd(SCHEDULE))

    def step(state, ids, grad=jax.grad, norm=optax.tree.norm):
        grads = grad(lambda p: jnp.sin(state.apply_fn(p, ids)).sum())(state.params)
        return state.apply_gradients(grads=grads), norm(grads)

    def create(chain, rows):
        params = {"params": {"embedding": jnp.linspace(0, 1, 32) * jnp.ones((rows, 1))}}
        apply_fn = nn.Embed(rows, 32).apply
        return TrainState.create(apply_fn=apply_fn, params=params, tx=chain(*stages))

    def run(step, chain):
        state, step = create(chain, 1000), jax.jit(step)
        for ids in BATCHES:
            state, norm = step(state, ids)
        return state.params, norm

    large = jax.eval_shape(lambda: create(optax.chain, 1_000_000))
    sparse_step = so.sparsify(step)
    donating = jax.jit(sparse_step, donate_argnums=0)
    assert temporary_bytes(donating, large, np.arange(1024)) < 4_000_000

    explicit = functools.partial(step, grad=so.grad, norm=so.global_norm)
    expected = run(explicit, so.chain) if has_our_stage else run(step, optax.chain)
    assert_close(run(sparse_step, optax.chain), expected)


STOCK = {
    "adagrad": lambda: optax.adagrad(0.1),
    "clip": lambda: optax.chain(optax.clip(0.3), optax.sgd(0.1)),
    "block_rms": lambda: optax.chain(optax.clip_by_block_rms(1e-3), optax.sgd(0.1)),
    "sign": lambda: optax.chain(optax.zero_nans(), optax.sign_sgd(0.1)),
    "if_finite": lambda: optax.apply_if_finite(optax.sgd(0.1), 3),
}


@pytest.mark.parametrize("name", STOCK)
def test_stock_stages_compute_what_they_did(name):
    tx = STOCK[name]()
    expected = train(jax.jit(step_with(tx)), tx)
    assert_close(checked_training(so.sparsify(step_with(tx)), tx), expected)


OURS = {
    "adam": lambda chain: so.adam(SCHEDULE),
    "traced_rate": lambda chain: optax.inject_hyperparams(so.adagrad)(SCHEDULE),
    "lazy": lambda chain: chain(
        so.lazy(optax.scale_by_rms()), so.sgd(0.1, momentum=0.9)
    ),
    "accumulate": lambda chain: chain(
        so.accumulate(so.scale_by_adam(), 2, max_ids={"table": 6, "scale": 0}),
        so.sgd(0.1),
    ),
}


@pytest.mark.parametrize("name", OURS)
def test_our_stages_equal_the_explicit_step(name):
    tx, explicit_tx = OURS[name](optax.chain), OURS[name](so.chain)
    params, _, _ = checked_training(so.sparsify(step_with(tx)), tx)
    explicit = jax.jit(step_with(explicit_tx, so.value_and_grad))
    assert_close(params, train(explicit, explicit_tx)[0])


def test_the_update_stays_one_pass():
    def custom_calls(step):
        compiled = jax.jit(step).lower(PARAMS, tx.init(PARAMS), BATCHES[0]).compile()
        return compiled.as_text().count(" custom-call(")

    tx = so.adagrad(0.1)
    explicit = step_with(tx, so.value_and_grad)
    assert custom_calls(so.sparsify(step_with(tx))) == custom_calls(explicit)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bit_table_is_rounded_as_in_the_explicit_step(dtype):
    tx, params = so.adagrad(0.01), {**PARAMS, "table": PARAMS["table"].astype(dtype)}
    actual = checked_training(so.sparsify(step_with(tx)), tx, params)
    assert_close(actual, train(jax.jit(step_with(tx, so.value_and_grad)), tx, params))


def test_float16_repeats_are_summed_before_they_are_scaled():
    tx, ids = optax.sgd(1e-3), np.zeros(1024, int)

    def step(table):
        grad = jax.grad(lambda t: 2.5e-5 * t[ids].astype("float32").sum())(table)
        return so.apply_gradients(tx, grad, tx.init(table), table)[0]

    table = jax.jit(so.sparsify(step))(jnp.zeros(2, "float16"))
    np.testing.assert_allclose(np.float32(table), [-2.56e-5, 0], rtol=3e-3)


@pytest.mark.parametrize("join", [optax.chain, so.chain])
def test_the_step_may_read_what_a_stage_adds_to_its_state(join):
    tx = join(so.adagrad(0.1), optax.monitor({"norm": optax.tree.norm}))

    def step(params):
        grads = jax.grad(loss)(params, BATCHES[0])
        return tx.update(grads, tx.init(params), params)[1][1].measurements["norm"]

    assert_close(jax.jit(so.sparsify(step))(PARAMS), jax.jit(step)(PARAMS))


@pytest.mark.parametrize(
    "tx",
    [optax.adam(0.1), optax.rmsprop(0.1), optax.sgd(0.1, momentum=0.9)],
    ids=["adam", "rmsprop", "momentum"],
)
def test_stage_that_densifies_is_right_and_warns_once(tx):
    arguments = PARAMS, tx.init(PARAMS), BATCHES[0]
    with pytest.warns(so.DenseGradientWarning) as caught:
        actual = jax.jit(so.sparsify(step_with(tx)))(*arguments)
    (warning,) = caught
    assert "params['table'] turns dense" in str(warning.message)
    assert "test_sparsify.py" in str(warning.message)
    assert_close(actual, jax.jit(step_with(tx))(*arguments))


def in_loop(step):
    return lambda *args: jax.lax.fori_loop(
        0, args[2][0, 0] * 0 + 1, lambda _, x: step(*x[:2], args[2]), (*args[:2], 0.0)
    )


def in_scan(step):
    def scanned(params, state, ids):
        body = lambda carry, ids: ((out := step(*carry, ids))[:2], out[2])
        carry, values = jax.lax.scan(body, (params, state), ids[None])
        return *carry, values[0]

    return scanned


def in_cond(step):
    skip = lambda params, state, ids: (params, state, 0.0)
    return lambda *args: jax.lax.cond(args[2][0, 0] >= 0, step, skip, *args)


@pytest.mark.parametrize(
    "wrap",
    [
        so.sparsify,
        lambda step: jax.jit(so.sparsify(jax.jit(step))),
        lambda step: jax.jit(so.sparsify(lambda *args: jax.jit(step)(*args))),
        lambda step: jax.jit(so.sparsify(in_scan(step))),
        lambda step: jax.jit(so.sparsify(in_loop(step))),
        lambda step: jax.jit(so.sparsify(in_cond(step))),
    ],
    ids=["eager", "jit_twice", "inner_jit", "scan", "while", "cond"],
)
def test_optimizer_turns_lazy_wherever_it_is_called(wrap):
    tx = so.sgd(0.1, momentum=0.9)
    expected = train(jax.jit(step_with(tx, so.value_and_grad)), tx)
    assert_close(train(wrap(step_with(tx)), tx), expected)


def test_around_a_jitted_step_compiles_once_and_donates():
    traces = []

    @so.sparsify
    @functools.partial(jax.jit, donate_argnums=0, static_argnames="mode")
    def step(table, ids, rate, mode="clip"):
        traces.append(mode)
        return table - rate * jax.grad(lambda t: jnp.take(t, ids, 0, mode=mode).sum())(
            table
        )

    table = step(jnp.zeros(4), np.array([9]), 1.0)
    count, updated = len(traces), step(table, np.array([1]), 2.0)
    assert table.is_deleted()
    assert len(traces) == count
    updated = step(updated, np.array([0]), 0.5, mode="wrap")
    count, updated = len(traces), step(updated, np.array([0]), -0.5, mode="wrap")
    assert len(traces) == count
    np.testing.assert_array_equal(
        step(updated, np.array([4]), 3.0, mode="wrap"), [-3, -2, 0, -1]
    )


def test_one_jitted_update_on_batches_of_two_sizes():
    tx = so.adam(0.1)

    def step(params, grad):
        state, update = tx.init(params), jax.jit(tx.update)
        for ids in BATCHES[0], BATCHES[1, :1]:
            updates, state = update(grad(loss)(params, ids), state, params)
            params = optax.apply_updates(params, updates)
        return params

    run = lambda step, grad: jax.jit(step, static_argnums=1)(PARAMS, grad)
    assert_close(run(so.sparsify(step), jax.grad), run(step, so.grad))


def test_micro_batches_summed_in_a_scan():
    def step(params):
        add = lambda total, ids: (
            optax.tree.add(total, jax.grad(loss)(params, ids)),
            None,
        )
        total, _ = jax.lax.scan(add, optax.tree.zeros_like(params), BATCHES)
        return optax.apply_updates(params, optax.tree.scale(-0.5, total))

    assert (
        temporary_bytes(jax.jit(so.sparsify(step), donate_argnums=0), PARAMS) < NO_TABLE
    )
    assert_close(jax.jit(so.sparsify(step))(PARAMS), jax.jit(step)(PARAMS))


@pytest.mark.parametrize(
    "use",
    [
        lambda g, h: g,
        lambda g, h: (g * h, jnp.maximum(g, h), g - h),
        lambda g, h: (g.max(), (-jnp.abs(g)).max(), g.min(0), g.sum(0)),
        lambda g, h: ((g + 1).sum(), (g**2 + 1).min(), g / (jnp.abs(g) + 0.5)),
        lambda g, h: (jnp.isfinite(g).all(), (g > 0).any(), g == 0),
    ],
)
def test_arithmetic_on_gradients_with_repeats(use):
    def step(table):
        grad = jax.grad(lambda t, ids: jnp.sin(t[ids]).sum())
        return use(grad(table, BATCHES[0]), grad(table, BATCHES[1]))

    table = normal(11, 2)
    assert_close(jax.jit(so.sparsify(step))(table), jax.jit(step)(table))


def test_gradient_that_is_broadcast_to_a_wider_table():
    def step(narrow, wide):
        g, h = jax.grad(lambda *ts: sum(t[BATCHES].sum() for t in ts), (0, 1))(
            narrow, wide
        )
        return (g * jnp.full_like(wide, 2)).sum() + (g + h).sum()

    tables = normal(11, 1), normal(11, 2)
    assert_close(jax.jit(so.sparsify(step))(*tables), jax.jit(step)(*tables))


def test_unlisted_rows_stay_zero_times_nan():
    step = so.sparsify(
        lambda t, x: t + x * jax.grad(lambda t: t[np.array([1])].sum())(t)
    )
    np.testing.assert_array_equal(step(jnp.ones(3), jnp.nan), [1, np.nan, 1])


def test_stage_under_vmap_raises():
    tx = so.sgd(0.1)
    step = so.sparsify(jax.vmap(step_with(tx), (None, None, 0)))
    with pytest.raises(
        NotImplementedError, match="Put `sparsify` on the function inside"
    ):
        step(PARAMS, tx.init(PARAMS), BATCHES)


def test_second_update_does_not_read_all_state_of_the_first():
    tx = so.rowwise_adagrad(0.1)

    def step(runs, ids):
        grad = jax.grad(lambda table: table[ids].sum())
        return [so.apply_gradients(tx, grad(t), state, t) for t, state in runs]

    runs = [(table, tx.init(table)) for table in jnp.zeros((2, 500, 4))]
    program = jax.make_jaxpr(so.sparsify(step))(runs, jnp.arange(3))
    sums = [e for e in program.eqns if e.primitive.name == "reduce_sum"]
    assert not [e for e in sums if 500 in e.invars[0].aval.shape]
