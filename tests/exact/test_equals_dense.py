"""With given gradients, `exact.current` is the dense run at every step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparse_optax as so
from exact.dense_runs import (
    NEVER_LISTED,
    dense_step,
    distance,
    given_grads,
    side_by_side,
    start_params,
    worst_error,
)
from support import BACKENDS, assert_close, normal, on_backend

WARM_UP = optax.warmup_cosine_decay_schedule(0.0, 0.02, 40, 300)
DIP = optax.piecewise_constant_schedule(0.02, {60: 0.01, 160: 100.0})
MASK = {"table": True, "biases": False, "dense": True}

CASES = {
    "adam": ("adam", 0.01, {}),
    "nadam": ("adam", WARM_UP, {"nesterov": True}),
    "adamw": ("adamw", 0.01, {}),
    "warm_up": ("adamw", WARM_UP, {"weight_decay": 0.3}),
    "dip": ("adamw", DIP, {"weight_decay": 0.3}),
    "mask": ("adamw", WARM_UP, {"weight_decay": 0.3, "mask": MASK}),
    "nadamw": ("adamw", DIP, {"weight_decay": 0.3, "nesterov": True}),
    "short_memory": ("adamw", 0.01, {"b2": 0.95, "weight_decay": 0.1}),
    "long_momentum": ("adamw", 0.01, {"b1": 0.99, "weight_decay": 0.1}),
    "no_momentum": ("adamw", 0.01, {"b1": 0.0, "weight_decay": 0.1}),
    "eps_root": ("adamw", 0.01, {"eps": 0.0, "eps_root": 1e-16}),
    "sgd": ("sgd", WARM_UP, {}),
    "momentum": ("sgd", DIP, {"momentum": 0.9}),
    "nesterov": ("sgd", WARM_UP, {"momentum": 0.99, "nesterov": True}),
    "rmsprop": ("rmsprop", WARM_UP, {"initial_scale": 1.0}),
    "rmsprop_momentum": ("rmsprop", DIP, {"momentum": 0.9, "nesterov": True}),
    "centered": ("rmsprop", 0.01, {"centered": True, "eps_in_sqrt": False}),
    "corrected": ("rmsprop", 0.01, {"bias_correction": True, "momentum": 0.5}),
}


def twins(case):
    name, rate, arguments = CASES[case]
    return [getattr(x, name)(rate, **arguments) for x in (so.exact, optax)]


@pytest.mark.parametrize("case", CASES)
def test_the_optimizers_of_optax(case):
    assert worst_error(*twins(case)) < 1e-4


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_the_other_back_ends(backend):
    with on_backend(backend):
        assert worst_error(*twins("mask")) < 1e-4


def test_the_comparison_tells_a_lazy_optimizer_from_the_dense_one():
    dense = twins("warm_up")[1]
    assert worst_error(so.lazy(dense), dense) > 0.3


@pytest.mark.parametrize("case", ["adam", "short_memory", "eps_root"])
def test_gradients_near_eps(case):
    # Each step has its own scale, from far below `eps` to far above.
    scales = 1e-8 * 10 ** np.random.default_rng(0).uniform(-1, 3, (300, 1, 1))
    assert worst_error(*twins(case), scale=scales) < 1e-2


@pytest.mark.parametrize("name", ["rowwise_adam", "rowwise_adagrad"])
def test_row_wise_optimizers_are_ours_on_the_dense_gradient_with_decay(name):
    def with_decay(updates, params):
        return jax.tree.map(lambda u, p, m: u - 0.003 * m * p, updates, params, MASK)

    dense = so.chain(getattr(so, name)(0.01), optax.stateless(with_decay))
    exact = getattr(so.exact, name)(0.01, weight_decay=0.3, mask=MASK)
    assert worst_error(exact, dense) < 1e-4


def test_betas_and_decay_that_change():
    wave = lambda low, high, period: (
        lambda t: low + (high - low) * jnp.sin(t / period) ** 2
    )
    make = lambda library: optax.inject_hyperparams(library.adamw)(
        DIP, wave(0.8, 0.95, 9), wave(0.96, 0.999, 23), weight_decay=wave(0, 0.5, 14)
    )
    assert worst_error(make(so.exact), make(optax)) < 1e-4


def test_an_eps_that_drops_at_once():
    eps = lambda t: jnp.where(t < 150, 1e-5, 1e-8)
    make = lambda library: optax.inject_hyperparams(library.adam)(0.01, eps=eps)
    assert worst_error(make(so.exact), make(optax), scale=1e-2) < 1e-2


def test_a_decay_schedule():
    decay = optax.linear_schedule(0.5, 0.0, 200)
    dense = optax.inject_hyperparams(optax.adamw)(0.01, weight_decay=decay)
    assert worst_error(so.exact.adamw(0.01, weight_decay=decay), dense) < 1e-4


def test_counts_that_reach_their_limits():
    def late(state):
        is_count = lambda path: path[-1].name in ("count", "clock")
        near_limit = lambda x: jnp.full_like(x, np.iinfo(x.dtype).max - 100)
        return jax.tree.map_with_path(
            lambda path, x: near_limit(x) if x.ndim == 0 and is_count(path) else x,
            state,
        )

    make = lambda library: library.adamw(0.01, weight_decay=0.3, nesterov=True)
    assert worst_error(make(so.exact), make(optax), prepare=late) < 1e-4


def test_rows_never_listed_decay_and_flush_gives_the_dense_state():
    start = start_params()
    _, (params, state), (dense, (moments, *_)) = side_by_side(
        *twins("dip"), given_grads(300), start
    )
    assert np.abs(dense["table"][NEVER_LISTED]).max() < np.abs(start["table"]).max() / 2
    params, state = so.exact.flush(params, state)
    assert_close(params["table"][NEVER_LISTED], dense["table"][NEVER_LISTED])
    assert_close((params, state.mu, state.nu), (dense, moments.mu, moments.nu))
    assert_close(so.exact.current(params, state), params, 0)


@pytest.mark.optimized
def test_a_row_left_alone_for_300_000_steps():
    make = lambda library: library.adamw(1e-3, weight_decay=0.01)
    start, steps = normal(0, 4096, 2), 300_002

    def run(step, params, tx):
        def body(t, carry):
            is_listed = (t == 0) | (t == steps - 1)
            grad = so.SparseGrad(jnp.where(is_listed, 0, -1)[None], start[:1], 4096)
            return step(tx, grad, *carry[::-1])

        return jax.lax.fori_loop(0, steps, body, (params, tx.init(params)))

    ours = so.exact.current(*run(so.apply_gradients, start, make(so.exact)))
    on_two_rows = lambda tx, grad, *rest: dense_step(tx, grad.to_dense()[:2], *rest)
    dense, _ = run(on_two_rows, start[:2], make(optax))
    assert distance(list(ours[:2]), list(dense), list(start[:2])).max() < 1e-4


def test_random_settings():
    def make(library, x):
        rate = lambda t: x["rate"] * x["dip"] ** jnp.sin(t / x["period"]) ** 2
        return library.adamw(
            rate, x["b1"], x["b2"], x["eps"], weight_decay=x["decay"], mask=MASK
        )

    @jax.jit
    def error(x, grads):
        return side_by_side(make(so.exact, x), make(optax, x), grads, start_params())[0]

    for seed in range(24):
        rng = np.random.default_rng(seed)
        spread = lambda low, high, rng=rng: np.exp(rng.uniform(*np.log([low, high])))
        b1, b2 = sorted([1 - spread(0.01, 1), 1 - spread(1e-4, 0.1)])
        settings = {"b1": b1, "b2": b2, "eps": spread(1e-10, 1e-3)}
        settings |= {"rate": spread(3e-3, 0.1), "decay": spread(1e-3, 1)}
        settings |= {"dip": spread(0.01, 1), "period": spread(2, 50)}
        is_near_eps = seed % 2
        scale = settings["eps"] * (spread(0.3, 300) if is_near_eps else 1e5)
        found = error(settings, given_grads(120, scale, seed))
        assert found < (1e-2 if is_near_eps else 1e-4), (seed, settings, scale)


def test_the_state_is_four_bytes_a_row_more_than_that_of_dense_adam():
    table = jax.ShapeDtypeStruct((10**6, 64), jnp.float32)
    states = [jax.eval_shape(x.adamw(0.1).init, table) for x in (so.exact, optax)]
    ours, dense = (sum(4 * x.size for x in jax.tree.leaves(s)) for s in states)
    assert 4e6 < ours - dense < 4.25e6
