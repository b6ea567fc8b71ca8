"""Every back end against the cases recorded from Caffe2."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import recorded
import sparse_optax as so
from recorded import assert_matches, assert_moved_alike
from support import BACKENDS, in_turn, on_backend

# Caffe2's names for our state fields.
STATE_NAMES = {
    "accumulator": "accum",
    "counter": "counter",
    "last_seen": "last_seen",
    "mu": "mu",
    "nu": "nu",
    "velocity": "velocity",
    "b": "seq_b",
}


def each(*operators):
    """Every case on the default back end, and a sparse one on one of the others too."""
    cases = recorded.cases(*operators)
    pairs = in_turn(cases, BACKENDS[:1])
    pairs += in_turn([case for case in cases if "indices" in case], BACKENDS[1:])
    ids = [f"{case.operator}-{case.name}-{backend}" for case, backend in pairs]
    return pytest.mark.parametrize(("case", "backend"), pairs, ids=ids)


def gradient(case, t):
    if "indices" not in case:
        return case["grad"][t]
    grad = so.SparseGrad(case["indices"][t], case["grad"][t], len(case["param0"]))
    return grad.coalesce("mean") if case.duplicates == "mean" else grad


def per_entry(case, t, update):
    """An update in the order of Caffe2's per-entry outputs."""
    if "indices" not in case:
        return update
    ids = case["unique_indices" if case.duplicates else "indices"][t]
    row_of = dict(zip(update.indices.tolist(), np.asarray(update.values), strict=True))
    return np.reshape([row_of[i] for i in ids], (len(ids), *update.shape[1:]))


def rates(case):
    return lambda count: jnp.asarray(case["lr"])[count]


def replay(case, backend, tx):
    """Checks the parameter and the state after each step, and yields the step."""

    @jax.jit
    def step(grad, state, table):
        update, state = tx.update(grad, state, table)
        return update, state, optax.apply_updates(table, update)

    table = case["param0"]
    state = tx.init(table)
    for t in range(len(case["param"])):
        with on_backend(backend):
            update, state, table = step(gradient(case, t), state, table)
        assert_moved_alike(table, case["param"][t], case["param0"], f"step {t}")
        for field, name in STATE_NAMES.items():
            if name in case:
                actual = optax.tree.get(state, field)
                assert_matches(actual.reshape(case[name][t].shape), case[name][t], name)
        yield t, update, state


def adagrad_of(case):
    args = case.args
    options = dict(eps=args["epsilon"], weight_decay=args.get("weight_decay", 0))
    if not case.operator.startswith("RowWise"):
        return so.adagrad(
            rates(case), accumulator_decay=args.get("decay", 1), **options
        )
    halflife = args.get("counter_halflife", -1)
    halflife = halflife if halflife > 0 else None
    return so.rowwise_adagrad(rates(case), counter_halflife=halflife, **options)


def adam_options(case):
    args = case.args
    options = dict(b1=args["beta1"], b2=args["beta2"], eps=args["epsilon"])
    return options | ({"rectified": True} if args.get("enableRAdam") else {})


def adam_direction(case):
    is_rowwise = case.operator.startswith("RowWise")
    make = so.scale_by_rowwise_adam if is_rowwise else so.scale_by_adam
    return make(**adam_options(case))


@each("Adagrad", "SparseAdagrad", "RowWiseSparseAdagrad")
def test_adagrad(case, backend):
    for t, update, state in replay(case, backend, adagrad_of(case)):
        if "update" in case:
            assert_matches(update, case["update"][t])
        if "effective_lr" in case:
            rate = so.adagrad_effective_lr(state, rates(case), case.args["epsilon"])
            assert_matches(rate, case["effective_lr"][t])
        if "prev_iter" in case:
            np.testing.assert_array_equal(state.last_seen, case["prev_iter"][t])


@each("Adam", "SparseAdam", "RowWiseSparseAdam")
def test_adam(case, backend):
    make = so.rowwise_adam if case.operator.startswith("RowWise") else so.adam
    direction = adam_direction(case)
    state, step = direction.init(case["param0"]), jax.jit(direction.update)
    for t, _, _ in replay(case, backend, make(rates(case), **adam_options(case))):
        if "effective_grad" in case:
            with on_backend(backend):
                update, state = step(gradient(case, t), state)
            assert_matches(per_entry(case, t, update), case["effective_grad"][t])


@each("SmartDecaySparseAdam")
def test_smart_decay_adam(case, backend):
    tx = so.smart_decay_adam(rates(case), **adam_options(case))
    assert list(replay(case, backend, tx))


@each("MomentumSGDUpdate", "SparseMomentumSGDUpdate")
def test_momentum(case, backend):
    for t, update, _ in replay(case, backend, so.sgd(rates(case), **case.args)):
        assert_matches(-per_entry(case, t, update), case["adjusted_grad"][t])


@each("Wngrad")
def test_wngrad(case, backend):
    b, eps = case["seq_b0"][0], case.args["epsilon"]
    tx = so.wngrad(rates(case), eps=eps, initial_b=b)
    for t, update, _ in replay(case, backend, tx):
        if "update" in case:
            assert_matches(update, case["update"][t])
        if "effective_lr" in case:
            assert_matches(update, -case["effective_lr"][t] * case["grad"][t])


@each("SparseFtrl")
def test_ftrl(case, backend):
    for t, _, state in replay(case, backend, so.ftrl(rates(case), **case.args)):
        assert_matches(np.stack([state.n, state.z], axis=-1), case["n_z"][t])


@each("SparseNormalize")
def test_max_row_norm(case, backend):
    tx = so.max_row_norm(case.args["norm"], rescale_all=not case.args["use_max_norm"])
    table = case["param0"]
    for ids, expected in zip(case["indices"], case["param"], strict=True):
        still = so.SparseGrad(ids, np.zeros(ids.shape + table.shape[1:]), len(table))
        with on_backend(backend):
            table, _ = so.apply_gradients(tx, still, tx.init(table), table)
        assert_moved_alike(table, expected, case["param0"])


@each(*(f"{k}Adam_LearningRateAdaption" for k in ("", "Sparse", "RowWiseSparse")))
def test_adam_with_adapted_rate(case, backend):
    tx = so.adapt_learning_rate(
        adam_direction(case),
        case["lr"][0],
        lr_alpha=case.args["lr_alpha"],
        normalized=case.args["normalized_lr_adaption"],
    )
    for t, update, state in replay(case, backend, tx):
        assert_matches(state.learning_rate, case["lr_out"][t])
        direction = per_entry(case, t, update) / -case["lr"][t]
        assert_matches(direction, case["effective_grad"][t])


@each("LearningRateAdaption")
def test_adapted_rate(case, backend):
    for t, grad in enumerate(case["grad"]):
        tx = so.adapt_learning_rate(
            optax.stateless(lambda *_, t=t: jnp.asarray(case["effective_grad"][t])),
            case["lr"][t],
            lr_alpha=case.args["lr_alpha"],
            normalized=case.args["normalized_lr_adaption"],
        )
        assert_matches(
            tx.update(grad, tx.init(grad))[1].learning_rate, case["lr_out"][t]
        )


def lars_scale(grad, table, **options):
    """Read off a stage whose update is all ones."""
    tx = so.with_lars(optax.stateless(lambda g, _: jnp.ones_like(g)), **options)
    return so.to_dense(tx.update(grad, tx.init(table), table)[0]).max()


@each("Lars")
def test_lars_scale(case, backend):
    options = dict(case.args)
    options["min_scale"], options["max_scale"] = map(options.pop, ("lr_min", "lr_max"))
    scales = [lars_scale(grad, case["param0"], **options) for grad in case["grad"]]
    assert_matches(np.array(scales), case["lars_scale"])


@each("Adagrad_Lars", "SparseAdagrad_Lars", "RowWiseSparseAdagrad_Lars")
def test_adagrad_with_lars(case, backend):
    offset = case.args["lars"]
    for t, _, _ in replay(case, backend, so.with_lars(adagrad_of(case), offset=offset)):
        before = case["param"][t - 1] if t else case["param0"]
        scale = lars_scale(gradient(case, t), before, offset=offset)
        assert_matches(scale, case["lars_scale"][t])
