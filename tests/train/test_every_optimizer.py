"""Every optax optimizer gives the dense run, and the manual knows what each costs."""

import functools
import inspect
import pathlib
import re

import jax
import optax
import pytest
from optax import contrib

import sparse_optax as so
import twin_runs

MANUAL = pathlib.Path(__file__).parents[2] / "docs" / "training.md"
RATE = optax.cosine_decay_schedule(0.02, 60, 0.1)
KEY = jax.random.key(0)
# For those that need more than a learning rate, or would hardly move with it.
SPECIAL = {
    "cocob": lambda: contrib.cocob(),
    "dadapt_adamw": lambda: contrib.dadapt_adamw(estim_lr0=0.01),
    "dog": lambda: contrib.dog(init_step=("distance", 0.1)),
    "dowg": lambda: contrib.dowg(init_estim_sq_dist=0.01),
    "dpsgd": lambda: contrib.dpsgd(0.1, 1.0, 0.01, KEY),
    "galore": lambda: contrib.galore(0.02, rank=2),
    "lbfgs": lambda: optax.lbfgs(0.002, linesearch=None),
    "lookahead": lambda: optax.lookahead(optax.adam(RATE), 3, 0.5),
    "mechanize": lambda: contrib.mechanize(optax.adam(1.0), s_init=0.01),
    "noisy_sgd": lambda: optax.noisy_sgd(RATE, key=KEY),
    "optimistic_adam": lambda: optax.optimistic_adam(0.02),
    "polyak_sgd": lambda: optax.polyak_sgd(),
    "prodigy": lambda: contrib.prodigy(estim_lr0=0.01),
    "reduce_on_plateau": lambda: optax.chain(
        optax.adamw(RATE), contrib.reduce_on_plateau(0.5, patience=4)
    ),
    "rprop": lambda: optax.rprop(0.02),
    "sam": lambda: contrib.sam(
        optax.sgd(0.1), optax.chain(contrib.normalize(), optax.sgd(0.01))
    ),
    "schedule_free": lambda: contrib.schedule_free(optax.adam(0.02, b1=0.0), 0.02),
    "schedule_free_adamw": lambda: contrib.schedule_free_adamw(0.02, weight_decay=0.1),
    "schedule_free_sgd": lambda: contrib.schedule_free_sgd(0.5, weight_decay=0.01),
    "sm3": lambda: optax.sm3(0.02),
}


def takes_a_rate(value):
    is_function = inspect.isfunction(value) or isinstance(value, functools.partial)
    return is_function and "learning_rate" in inspect.signature(value).parameters


EXPORTED = {
    name: value
    for module in (optax, contrib)
    for name, value in vars(module).items()
    if not name.startswith(("_", "scale_by"))
    and (takes_a_rate(value) or name in SPECIAL)
}


def manual_costs():
    rows = re.findall(
        r"^\| (The batch|The table) \|.*\| (.*) \|$", MANUAL.read_text(), re.M
    )
    return {name: cost for cost, cell in rows for name in re.findall(r"`(\w+)`", cell)}


def step_for(name):
    def step(state, ids):
        params = state.params.fast if name == "lookahead" else state.params
        value, grads = jax.value_and_grad(twin_runs.loss)(params, ids)
        if name == "dpsgd":
            grads = jax.vmap(jax.grad(twin_runs.loss), (None, 0))(params, ids[:, None])
        extra = {} if name == "sam" else dict(value=value)
        if name == "sophia":
            extra = dict(obj_fn=lambda params: twin_runs.loss(params, ids))
        return state.apply_gradients(grads=grads, extra_args=extra)

    return step


@pytest.mark.in_place
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", sorted(EXPORTED))
def test_it_gives_the_dense_run_at_the_cost_in_the_manual(name):
    tx = SPECIAL[name]() if name in SPECIAL else EXPORTED[name](RATE)
    params, ids = twin_runs.start(), twin_runs.batches(45)
    if name == "lookahead":
        params = optax.LookaheadParams.init_synced(params)
    ours, stock = twin_runs.states(tx, params)
    step = so.jit(step_for(name))
    with twin_runs.dense_warnings() as warned:
        ours = twin_runs.trained(step, ours, ids)
    stock = twin_runs.trained(jax.jit(step_for(name)), stock, ids)
    twin_runs.assert_same_run((ours, stock), params)
    if not warned:
        so.assert_in_place(step, ours, ids[0])
    assert manual_costs().get(name) == ("The table" if warned else "The batch")


def test_the_manual_names_no_other():
    assert len(EXPORTED) > 45 and manual_costs().keys() <= EXPORTED.keys()
