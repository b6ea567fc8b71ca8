"""Every transformation that optax exports, held to the table in docs/lazy.md."""

import inspect
import pathlib
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparse_optax as so
from support import assert_close, assert_same_bits, normal, train

PAGE = (pathlib.Path(__file__).parents[2] / "docs" / "lazy.md").read_text()
RESULTS = {
    name: result
    for result, names in re.findall(r"^\| (.*) \| (`.*`) \|$", PAGE, re.MULTILINE)
    for name in re.findall(r"`(\w+)`", names)
}

ADAM = optax.adam(0.1)
REQUIRED = dict(
    learning_rate=0.1,
    step_size=0.1,
    step_size_fn=lambda count: 0.1 * (count + 1),
    clipping=0.1,
    threshold=0.5,
    max_delta=0.5,
    max_norm=0.5,
    decay=0.9,
    eta=0.1,
    gamma=0.5,
    inner=ADAM,
    optimizer=ADAM,
    fast_optimizer=ADAM,
    tx=ADAM,
    transforms={"all": ADAM},
    param_labels="all",
    mask=True,
    freeze_mask=False,
    should_transform_fn=lambda step: step != 1,
    max_consecutive_errors=2,
    max_backtracking_steps=2,
    max_linesearch_steps=2,
    sync_period=2,
    slow_step_size=0.5,
    measure=optax.tree.norm,
    measure_name="norm",
    f=lambda g, p: g + p,
)
SPECIAL = {
    "MultiSteps": lambda: optax.MultiSteps(ADAM, 2),
    "adadelta": lambda: optax.adadelta(0.1),
    "adafactor": lambda: optax.adafactor(0.1, min_dim_size_to_factor=2),
    "add_decayed_weights": lambda: optax.add_decayed_weights(0.1),
    "add_noise": lambda: optax.add_noise(0.1, 0.5, key=0),
    "chain": lambda: optax.chain(optax.clip(1.0), ADAM),
    "freeze": lambda: optax.freeze(False),
    "inject_hyperparams": lambda: optax.inject_hyperparams(optax.adam)(0.1),
    "inject_stateful_hyperparams": lambda: optax.inject_stateful_hyperparams(
        optax.adam
    )(0.1),
    "measure_with_ema": lambda: optax.monitor(
        {"norm": optax.measure_with_ema(optax.tree.norm, 0.9)}
    ),
    "monitor": lambda: optax.monitor({"norm": optax.tree.norm}),
    "named_chain": lambda: optax.named_chain(("adam", ADAM)),
    "noisy_sgd": lambda: optax.noisy_sgd(0.1, key=0),
    "scale_by_factored_rms": lambda: optax.scale_by_factored_rms(
        min_dim_size_to_factor=2
    ),
    "scale_by_learning_rate": lambda: optax.scale_by_learning_rate(0.1),
}
LISTED = np.array([5, 1, 2])
IDS = np.array([5, -1, 1, 5, 2, 5])
TABLE = normal(0, 7, 4)
GRADS = [so.SparseGrad(IDS, normal(1 + t, 6, 4), 7) for t in range(3)]


def build(name):
    if name in SPECIAL:
        return SPECIAL[name]()
    make = getattr(optax, name)
    parameters = inspect.signature(make).parameters.values()
    return make(
        **{p.name: REQUIRED[p.name] for p in parameters if p.default is p.empty}
    )


def trained(tx, table, grads):
    tx = optax.with_extra_args_support(tx)
    step = jax.jit(lambda *arguments: so.apply_gradients(tx, *arguments, value=2.0))
    state = tx.init(table)
    for grad in grads:
        table, state = step(grad, state, table)
    return np.asarray(table)


def test_the_table_lists_all_that_optax_exports():
    functions = inspect.getmembers(
        optax, lambda f: callable(f) and hasattr(f, "__annotations__")
    )
    exported = {
        name
        for name, function in functions
        if not name.startswith("_")
        and "GradientTransformation" in str(function.__annotations__.get("return"))
    }
    assert len(exported) > 80 and not exported - set(RESULTS)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", [name for name in RESULTS if hasattr(optax, name)])
def test_does_what_the_table_says(name):
    tx, result = build(name), RESULTS[name]
    if result.startswith("Refused"):
        alternative = re.search(r"`so\.(\w+)`", result)[1]
        with pytest.raises(ValueError, match=f"sparse_optax.{alternative}"):
            trained(so.lazy(tx), TABLE, GRADS)
        return

    table, dense = trained(so.lazy(tx), TABLE, GRADS), so.to_dense(GRADS)
    assert_same_bits(np.delete(table, LISTED, 0), np.delete(TABLE, LISTED, 0))
    if result.startswith("Adds noise"):
        assert np.isfinite(table).all() and (table != TABLE)[LISTED].all()
    elif result.startswith("Sees listed rows"):
        assert_close(
            table[LISTED], trained(tx, TABLE[LISTED], [g[LISTED] for g in dense])
        )
    else:
        assert_close(table[LISTED], trained(tx, TABLE, dense)[LISTED])


# These never compute with the ids. Every other transformation would, and must raise.
RUN_WITHOUT_LAZY = "centralize freeze identity set_to_zero stateless zero_nans".split()  # noqa: SIM905
# These would raise on the dense gradient too, for want of their own kind of argument.
NEED_MORE = (
    "lookahead",
    "scale_by_backtracking_linesearch",
    "scale_by_zoom_linesearch",
)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "name", [name for name in RESULTS if hasattr(optax, name) and name not in NEED_MORE]
)
def test_without_lazy_it_is_right_or_raises(name):
    tx = build(name)
    if name in RUN_WITHOUT_LAZY:
        assert_close(trained(tx, TABLE, GRADS), trained(tx, TABLE, so.to_dense(GRADS)))
    else:
        with pytest.raises((TypeError, ValueError), match="SparseGrad"):
            trained(tx, TABLE, GRADS)


@pytest.mark.parametrize(
    "makes_nan",
    [
        optax.contrib.cocob(),
        optax.stateless(lambda g, _: jnp.arcsinh(g / jnp.abs(g)).cumsum(1)[:, ::-1]),
        optax.stateless(lambda g, _: (g - g.max(1, keepdims=True)).at[:, 0].set(0)),
        optax.stateless(lambda g, _: (g / jnp.abs(g))[:, np.array([1, 0, 3, 2])]),
        optax.stateless(lambda g, _: jax.lax.cond(True, jnp.log, jnp.exp, g * g)),
    ],
)
def test_what_a_stage_makes_of_padding_reaches_no_statistic(makes_nan):
    tx = optax.chain(makes_nan, optax.clip_by_global_norm(0.01))
    listed = [g.to_dense()[LISTED] for g in GRADS]
    assert_close(
        trained(so.lazy(tx), TABLE, GRADS)[LISTED] - TABLE[LISTED],
        trained(tx, TABLE[LISTED], listed) - TABLE[LISTED],
        1e-4,  # of a movement that is a hundredth of the table's size
    )


def test_a_dense_complex_leaf_passes_through_stock_stages():
    params = {"table": TABLE, "phase": jnp.array([1 + 2j, 3j])}
    grads = {"table": GRADS[0], "phase": jnp.array([2 - 1j, 1])}
    labels, clip = {"table": 0, "phase": 1}, optax.clip_by_global_norm(0.5)
    ours = so.chain(clip, so.partition({0: so.sgd(0.1), 1: ADAM}, labels))
    stock = optax.chain(clip, optax.partition({0: optax.sgd(0.1), 1: ADAM}, labels))
    ours = so.apply_if_finite(
        so.accumulate(ours, 1, max_ids={"table": 6, "phase": 0}), 1
    )
    chex.assert_trees_all_close(
        train(ours, params, [grads])[0],
        train(stock, params, [so.to_dense(grads)])[0],
        rtol=1e-5,
    )


def test_each_table_keeps_its_own_state_when_shapes_coincide():
    params = {name: TABLE for name in ("a", "b", "dense")}
    grads = {
        "a": GRADS[0],
        "b": so.SparseGrad([0], jnp.ones((1, 4)), 7),
        "dense": TABLE,
    }
    tx = so.lazy(ADAM)
    _, state = tx.update(grads, tx.init(params), params)
    assert_close(state, ADAM.update(so.to_dense(grads), ADAM.init(params), params)[1])


def test_what_is_refused_for_tables_runs_on_dense_leaves():
    tx = optax.MultiSteps(optax.adafactor(0.1), 2)
    dense = so.to_dense(GRADS)
    assert_close(trained(so.chain(tx), TABLE, dense), trained(tx, TABLE, dense))


@pytest.mark.parametrize(
    "make",
    [
        lambda is_big: optax.masked(optax.scale(2.0), is_big),
        lambda is_big: optax.adamw(0.1, mask=is_big),
        lambda is_big: optax.masked(ADAM, is_big),
        lambda is_big: optax.partition(
            {True: optax.sgd(1.0), False: optax.sgd(0.1)}, is_big
        ),
    ],
)
@pytest.mark.parametrize("threshold", [100, 1500, 4000])
def test_a_choice_by_size_is_made_for_the_whole_table(make, threshold):
    tx, table = make(lambda x: len(x) > threshold), normal(0, 5000, 4)
    grad = so.SparseGrad(IDS, GRADS[0].values, 5000)
    with pytest.warns(so.DenseGradientWarning, match="minds their number"):
        found = trained(so.lazy(tx), table, [grad])
    assert_close(found[LISTED], trained(tx, table, [grad.to_dense()])[LISTED])
