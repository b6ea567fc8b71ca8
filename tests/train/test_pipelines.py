"""Chains, wrappers and users' own rules wait for their steps, or warn."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparse_optax as so
import twin_runs
from support import normal
from twin_runs import ROWS, assert_same_run, batches, both_trained, loss, states

pytestmark = pytest.mark.in_place
RATE = optax.warmup_cosine_decay_schedule(0, 0.02, 5, 70, 0.002)
LABELS = {"table": "table", "head": "layers"}
CLIP = optax.clip_by_global_norm(0.5)


class RmsState(NamedTuple):
    mean_square: optax.Updates


def rowwise_rmsprop(rate, weight_decay):
    def update(grads, state, params):
        mix = lambda v, g: 0.9 * v + 0.1 * jnp.mean(g * g, -1)
        squares = jax.tree.map(mix, state.mean_square, grads)
        step = lambda g, v, w: (
            -rate * (g / jnp.sqrt(v + 1e-8)[..., None] + weight_decay * w)
        )
        return jax.tree.map(step, grads, squares, params), RmsState(squares)

    init = lambda params: RmsState(
        jax.tree.map(lambda w: jnp.zeros(w.shape[:-1]), params)
    )
    return optax.GradientTransformation(init, update)


def torch_style_adam(rate):
    """Its second moment is one number for each row, with the last axis kept."""

    def update(grads, state, params):
        count, mu, nu = state
        mu = jax.tree.map(lambda m, g: m + 0.1 * (g - m), mu, grads)
        nu = jax.tree.map(
            lambda v, g: 0.99 * v + (g * g).mean(-1, keepdims=True) / 100, nu, grads
        )
        divisor = lambda v: v**0.5 / (1 - 0.99 ** (count + 1)) ** 0.5 + 1e-8
        steps = jax.tree.map(lambda m, v: -rate * m / divisor(v), mu, nu)
        return steps, (count + 1, mu, nu)

    def init(params):
        rows = jax.tree.map(lambda w: jnp.zeros((len(w), 1)), params)
        return jnp.int32(0), optax.tree.zeros_like(params), rows

    return optax.GradientTransformation(init, update)


def with_a_bare_array_of_state():
    def update(grads, totals, params):
        totals += jnp.abs(grads["table"])
        steps = optax.tree.scale(-0.01, grads)
        return steps | {"table": steps["table"] / (1 + totals)}, totals

    return optax.GradientTransformation(lambda p: jnp.zeros_like(p["table"]), update)


def beside(other):
    return optax.chain(
        CLIP, optax.partition({"table": optax.adamw(RATE), "layers": other}, LABELS)
    )


AT_THE_BATCH_S_COST = {
    "decay_before_momentum": optax.chain(
        CLIP, optax.add_decayed_weights(0.1), optax.sgd(RATE, 0.9, True)
    ),
    "injected": optax.inject_hyperparams(optax.adamw)(
        RATE, b1=optax.linear_schedule(0.95, 0.85, 50), weight_decay=0.1
    ),
    "beside_muon": beside(optax.contrib.muon(RATE)),
    "beside_adafactor": beside(optax.adafactor(RATE)),
    "masked": optax.chain(
        optax.masked(optax.scale_by_lion(), {"table": True, "head": False}),
        optax.scale(-0.01),
    ),
    "average_of_updates": optax.chain(optax.adam(RATE), optax.ema(0.8)),
    "centered_rmsprop": optax.chain(
        optax.zero_nans(),
        optax.clip(0.01),
        optax.rmsprop(RATE, centered=True, momentum=0.9),
    ),
    "multi_steps_of_sgd": optax.MultiSteps(
        optax.sgd(RATE, 0.9), 3
    ).gradient_transformation(),
    "own_rmsprop": rowwise_rmsprop(0.01, 0.1),
    "own_adam": torch_style_adam(0.01),
    "own_row_extremes": optax.chain(
        optax.stateless_with_tree_map(
            lambda g, _: g / (1 + g.max(-1, keepdims=True) - g.min(-1, keepdims=True))
        ),
        optax.sgd(RATE, 0.9),
    ),
    "our_combinators": so.chain(
        CLIP,
        so.partition({"table": optax.nadamw(RATE), "layers": optax.sgd(RATE)}, LABELS),
    ),
}


@pytest.mark.parametrize("name", AT_THE_BATCH_S_COST)
def test_it_gives_the_dense_run_at_the_cost_of_the_batch(name):
    ours, stock = states(AT_THE_BATCH_S_COST[name])
    step, ids = so.jit(twin_runs.step), batches(70)
    ours = twin_runs.trained(step, ours, ids)
    assert_same_run((ours, twin_runs.trained(jax.jit(twin_runs.step), stock, ids)))
    so.assert_in_place(step, ours, ids[0])


def test_a_user_s_rule_gets_no_more_state_than_a_time_for_each_row():
    ours, stock = states(rowwise_rmsprop(0.01, 0.1))
    by_row = lambda x: sum(
        y.nbytes for y in twin_runs.stored_leaves(x) if jnp.shape(y)[:1] == (ROWS,)
    )
    assert by_row(ours) - by_row(stock) == 4 * ROWS


STAGES = (
    lambda rng: optax.clip_by_global_norm(rng.uniform(0.1, 1)),
    lambda rng: optax.add_decayed_weights(rng.uniform(0, 0.05)),
    lambda rng: optax.trace(rng.uniform(0.3, 0.9), bool(rng.integers(2))),
    lambda rng: optax.ema(rng.uniform(0.3, 0.9)),
    lambda rng: optax.scale_by_adam(rng.uniform(0.5, 0.95), rng.uniform(0.96, 1), 1e-6),
    lambda rng: optax.scale_by_rms(rng.uniform(0.8, 1), 1e-4),
    lambda rng: optax.scale_by_rss(),
    lambda rng: optax.scale_by_schedule(
        optax.linear_schedule(1, rng.uniform(0, 2), 40)
    ),
    lambda rng: optax.scale_by_optimistic_gradient(),
    lambda rng: optax.clip(rng.uniform(0.01, 1)),
)


@pytest.mark.parametrize("seed", range(8))
def test_a_random_chain_gives_the_dense_run_and_warns_if_it_costs_the_table(seed):
    rng = np.random.default_rng(seed)
    stages = [STAGES[i](rng) for i in rng.choice(len(STAGES), rng.integers(2, 5))]
    ours, stock = states(optax.chain(*stages, optax.scale(-0.005)))
    step, ids = so.jit(twin_runs.step), batches(40)
    with twin_runs.dense_warnings() as warned:
        ours = twin_runs.trained(step, ours, ids)
    assert_same_run((ours, twin_runs.trained(jax.jit(twin_runs.step), stock, ids)))
    assert ("dense" in so.explain(step, ours, ids[0])) == bool(warned)


def test_steps_that_are_not_finite_are_skipped():
    def step(state, ids):
        spoiled = lambda params: loss(params, ids) / (ids[0] % 3 != 0)
        return state.apply_gradients(grads=jax.grad(spoiled)(state.params))

    pair = states(optax.apply_if_finite(optax.chain(CLIP, optax.adamw(RATE)), 50))
    pair = both_trained(pair, ids := batches(70), step)
    assert pair[0].opt_state.total_notfinite > 10
    assert_same_run(pair)
    so.assert_in_place(so.jit(step), pair[0], ids[0])


@pytest.mark.parametrize(
    "tx",
    [
        optax.inject_hyperparams(optax.adam)(
            0.01, eps=lambda t: jnp.where(t < 20, 1e-8, 1e-2)
        ),
        optax.inject_hyperparams(optax.adam)(
            0.01, eps=lambda t: jnp.where(t < 20, 1e-2, 1e-8)
        ),
        optax.inject_hyperparams(optax.adam)(0.001, b1=0.7, b2=0.3, eps=1e-4),
    ],
    ids=["eps_leaps", "eps_drops", "b1_above_b2"],
)
def test_rows_catch_up_at_once_where_the_closed_form_would_fail(tx):
    assert_same_run(both_trained(states(tx), batches(45)))


def test_a_sign_ends_where_the_dense_run_s_momentum_underflows():
    pair = states(optax.signum(0.01, beta=0.02))  # which takes about 21 steps
    pair = both_trained(pair, batches(70))
    twin_runs.assert_alike(pair[0].params, pair[1].params)


@pytest.mark.parametrize(
    ("tx", "options", "words"),
    [
        (optax.MultiSteps(optax.adam(0.01), 3), {}, "sparse_optax.accumulate"),
        (
            optax.chain(optax.add_decayed_weights(0.1), optax.adam(0.01)),
            {},
            "sparse_optax.lazy",
        ),
        (optax.adam(0.001, 0.7, 0.5, 1e-4), {}, "every few steps"),
        (with_a_bare_array_of_state(), {}, "not laid out like the parameters"),
    ],
    ids=["multi_steps", "decay_before_adam", "b1_above_b2", "layout"],
)
def test_a_step_that_costs_the_table_is_right_and_names_its_cure(tx, options, words):
    with pytest.warns(so.DenseGradientWarning, match=words):
        assert_same_run(both_trained(states(tx, **options), batches(12)))


def test_tables_chooses_only_the_cost():
    params = {"table": normal(0, ROWS, 200), "head": normal(1, 200, 3) / 10}
    for tables, is_sparse, warns in (
        (None, False, True),
        (False, False, False),
        ({"table": True, "head": None}, True, False),
    ):
        pair = states(optax.adamw(0.01), params, tables=tables)
        with twin_runs.dense_warnings() as warned:
            assert_same_run(pair := both_trained(pair, batches(4)), params)
        assert bool(warned) == warns and all("Mark it True" in x for x in warned)
        ours, stock = map(twin_runs.stored_leaves, pair)
        assert (len(ours) > len(stock)) == is_sparse


def test_accumulate_around_a_stock_optimizer_costs_the_batch():
    inner = optax.chain(CLIP, optax.adamw(RATE, weight_decay=0.1))
    tx = so.accumulate(inner, 3, max_ids={"table": 12, "head": 0})
    ours, stock = both_trained(
        states(tx, dense_tx=optax.MultiSteps(inner, 3)), ids := batches(110)
    )
    twin_runs.assert_alike(ours.params, stock.params)
    so.assert_in_place(so.jit(twin_runs.step), ours, ids[0])


def test_an_exact_optimizer_needs_no_current():
    pair = states(
        optax.chain(CLIP, so.exact.adamw(RATE)),
        dense_tx=optax.chain(CLIP, optax.adamw(RATE)),
    )
    ours, stock = both_trained(pair, ids := batches(40))
    twin_runs.assert_alike(ours.params, stock.params)
    twin_runs.assert_alike(
        ours.opt_state[1].mu,
        stock.opt_state[1][0].mu,
        jax.tree.map(jnp.zeros_like, stock.params),
    )
    so.assert_in_place(so.jit(twin_runs.step), ours, ids[0])


@pytest.mark.parametrize(
    "lazy", [so.adam(0.01), so.lazy(optax.adamw(0.01))], ids=["ours", "so.lazy"]
)
def test_a_lazy_optimizer_stays_lazy_or_raises(lazy):
    def by_hand(state, ids):
        grads = so.grad(loss)(state.params, ids)
        params, opt_state = so.apply_gradients(
            so.chain(CLIP, lazy), grads, state.opt_state, state.params
        )
        return state.replace(params=params, opt_state=opt_state)

    ours, stock = states(optax.chain(CLIP, lazy))
    with pytest.raises(ValueError, match="which rows the batch looked up"):
        jax.jit(twin_runs.step)(ours, batches(1)[0])
    ours = twin_runs.trained(so.jit(twin_runs.step), ours, batches(10))
    assert_same_run(
        (ours, twin_runs.trained(jax.jit(by_hand), stock, batches(10))), tolerance=1e-5
    )


def test_a_lazy_table_beside_one_that_waits():
    params = twin_runs.start() | {"other": normal(2, ROWS, 4)}
    labels = {"table": "waits", "head": "waits", "other": "lazy"}
    both = lambda p, ids: loss(p, ids) + loss(p | {"table": p["other"]}, ids)
    step = lambda s, ids: s.apply_gradients(grads=jax.grad(both)(s.params, ids))
    tx = so.partition({"waits": optax.adamw(RATE), "lazy": so.adagrad(0.1)}, labels)
    assert_same_run(
        pair := both_trained(states(tx, params), ids := batches(40), step), params
    )
    so.assert_in_place(so.jit(step), pair[0], ids[0])
