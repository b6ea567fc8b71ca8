"""A stock stage gives the dense result, unless the user asked for a lazy step."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import sparse_optax as so
from support import (
    BACKENDS,
    assert_close,
    assert_same_bits,
    jitted_step,
    normal,
    on_backend,
    train,
)

ROWS = 50
TABLE = normal(0, ROWS, 4)
IDS = np.array([[30, 0, 7, 30, -1], [7, 9, -1, -1, 9], [1, 30, 2, 3, 4]])
GRADS = [so.SparseGrad(ids, normal(t, 5, 4), ROWS) for t, ids in enumerate(IDS, 1)]
CLIP, ADAMW = optax.clip_by_global_norm(0.5), optax.adamw(0.1, weight_decay=0.5)
DECAY, NOISE = optax.add_decayed_weights(0.5), optax.add_noise(1.0, 0.5, key=0)
stateless = optax.stateless_with_tree_map


def update_of(tx, grad=GRADS[0], table=TABLE):
    return jax.eval_shape(lambda: tx.update(grad, tx.init(table), table)[0])


def assert_like_dense(ours, stock, params=TABLE, grads=GRADS):
    trained = so.exact.current(*train(ours, params, grads))
    assert_close(trained, train(stock, params, so.to_dense(grads))[0])


MOVING = {
    "adamw": [ADAMW],
    "noise": [CLIP, NOISE, optax.sgd(0.1)],
    "adafactor": [optax.adafactor(0.1, min_dim_size_to_factor=2)],
    "multi_steps": [optax.MultiSteps(optax.sgd(0.1), 2)],
    "norm_of_parameters": [optax.scale_by_trust_ratio()],
    "largest_is_a_skipped_zero": [stateless(lambda g, _: g * (-jnp.abs(g) - 1).max())],
    "state_alone_moves": [optax.scale_by_rms(0.5)],
}


@pytest.mark.parametrize("stages", MOVING.values(), ids=MOVING)
def test_a_stage_that_skipped_rows_matter_to_gives_the_dense_result(stages):
    assert_like_dense(so.chain(*stages), optax.chain(*stages))


STILL = {
    "clipping": optax.chain(CLIP, optax.clip(0.1), optax.zero_nans(), optax.sgd(0.1)),
    "adagrad": optax.adagrad(0.1),
    "if_finite": optax.apply_if_finite(optax.adagrad(0.1), 1),
    "frozen": optax.set_to_zero(),
    "largest": stateless(lambda g, _: g / jnp.abs(g).max()),
    "flat": stateless(lambda g, p: g * jnp.vdot(g, p)),
}


@pytest.mark.parametrize("tx", STILL.values(), ids=STILL)
def test_a_stage_that_leaves_skipped_rows_alone_stays_sparse(tx):
    assert isinstance(update_of(so.chain(tx)), so.SparseGrad)
    assert_like_dense(so.chain(tx), tx)


def test_the_dense_part_of_a_partition_is_dense_for_a_leaf_that_is_looked_up():
    params = {"table": TABLE, "experts": TABLE + 1}
    grads = [dict.fromkeys(params, grad) for grad in GRADS]
    parts = {"table": so.exact.adamw(0.1, weight_decay=0.5), "experts": ADAMW}
    tx = so.chain(CLIP, so.partition(parts, {name: name for name in params}))
    assert_like_dense(tx, optax.chain(CLIP, ADAMW), params, grads)


@pytest.mark.parametrize("first", [DECAY, optax.trace(0.9), stateless(jnp.multiply)])
def test_a_stage_before_an_exact_optimizer_gives_the_dense_result(first):
    ours = so.chain(so.masked(first, True), so.exact.adam(0.1))
    assert_like_dense(ours, optax.chain(first, optax.adam(0.1)))


def test_a_lazy_optimizer_makes_its_chain_lazy_for_its_own_leaves():
    params = {"table": TABLE, "tokens": TABLE}
    parts = {"table": so.adagrad(0.1), "tokens": optax.sgd(0.1)}
    tx = so.chain(so.chain(DECAY), so.partition(parts, {x: x for x in params}))
    trained, _ = train(tx, params, [dict.fromkeys(params, GRADS[0])])
    assert_same_bits(trained["table"][31:], TABLE[31:])
    assert_close(trained["tokens"][31:], 0.95 * TABLE[31:])


def behind_jit(tx):
    return optax.GradientTransformation(tx.init, jax.jit(tx.update))


def test_one_jitted_stage_is_lazy_in_one_chain_and_dense_in_another():
    decay = behind_jit(so.chain(DECAY))
    lazy = so.chain(optax.chain(decay, so.sgd(0.1)))
    assert isinstance(update_of(lazy), so.SparseGrad)
    assert not isinstance(update_of(decay), so.SparseGrad)


@pytest.mark.parametrize(
    ("tx", "is_lazy"),
    [
        (so.chain(so.scale_by_adam(), DECAY), True),
        (so.chain(DECAY, optax.inject_hyperparams(so.sgd)(0.1)), True),
        (so.lazy(so.chain(CLIP, so.masked(ADAMW, True))), True),
        (so.lazy(NOISE), True),
        (so.with_lars(optax.sgd(0.1, 0.9)), True),
        (so.chain(NOISE, so.adam(0.1)), False),
        (so.chain(ADAMW, so.stochastic_round()), False),
        (so.chain(ADAMW, so.max_row_norm()), False),
        (so.chain(so.lazy(CLIP), ADAMW), False),
        (so.chain(optax.scale_by_sm3(), so.sgd(0.1)), False),
    ],
)
def test_what_is_lazy(tx, is_lazy):
    assert isinstance(update_of(tx), so.SparseGrad) == is_lazy


def test_a_large_table_that_goes_dense_is_named_with_the_cure():
    table, grad = jnp.ones((2000, 4)), so.SparseGrad([1], jnp.ones((1, 4)), 2000)
    with pytest.warns(
        so.DenseGradientWarning, match=r"'words'.*moves rows.*TrainState.*lazy"
    ):
        update_of(so.chain(ADAMW), {"words": grad}, {"words": table})


def test_a_small_leaf_that_needs_to_be_whole_leaves_a_large_one_sparse():
    params = {"words": jnp.ones((2000, 4)), "layers": TABLE}
    grads = {"words": so.SparseGrad([1], jnp.ones((1, 4)), 2000), "layers": GRADS[0]}
    parts = {"words": optax.sgd(0.1), "layers": MOVING["adafactor"][0]}
    tx = so.chain(optax.partition(parts, {name: name for name in params}))
    assert isinstance(update_of(tx, grads, params)["words"], so.SparseGrad)


NAMING = {
    "padding_row": lambda g: g.at[0].set(0),
    "top_k": lambda g: g * (g >= lax.top_k(g.ravel(), 15)[0][-1]) + (g != 0),
    "row_numbers": lambda g: g * jnp.arange(len(g))[:, None],
    "host_row_numbers": lambda g: g * np.arange(len(g))[:, None],
    "mask": lambda g: g * (np.arange(ROWS) > 8)[:, None],
    "first_row": lambda g: g * g[0],
    "running_sum": lambda g: g * g.cumsum(0),
    "reversed": lambda g: g * (1 + g[::-1]),
    "shifted": lambda g: g * (1 + lax.pad(g, 0.0, [(1, -1, 0), (0, 0, 0)])),
    "mean": lambda g: g * g.mean(0),
    "by_size": lambda g: 2 * g if len(g) > 20 else g,
    "by_column": lambda g: g * (1 + g.T.reshape(g.shape)),
    "gram": lambda g: (g @ g.T) ** 2 @ g,
    "loop": lambda g: lax.fori_loop(0, 2, lambda _, x: x * (1 + x[7]), g),
}


@pytest.mark.parametrize("f", NAMING.values(), ids=NAMING)
def test_a_stage_that_names_rows_sees_them_in_their_places(f):
    tx = so.lazy(stateless(lambda g, _: f(g)))
    update, _ = jax.jit(tx.update)(GRADS[0], tx.init(TABLE), TABLE)
    assert_close(update.to_dense(), jax.jit(f)(GRADS[0].to_dense()))


def test_a_lazy_optimizer_stays_lazy_after_a_stage_that_names_rows():
    protect = stateless(lambda g, _: g.at[0].set(0))
    masked = [g.to_dense().at[0].set(0)[ids] for g, ids in zip(GRADS, IDS, strict=True)]
    summed = [
        so.SparseGrad(ids, x, ROWS).coalesce("mean")
        for ids, x in zip(IDS, masked, strict=True)
    ]
    expected = train(so.lazy(ADAMW), TABLE, summed)
    found = train(so.lazy(optax.chain(protect, ADAMW)), TABLE, GRADS)
    assert_close(*map(jax.tree.leaves, (found, expected)))


def test_a_sum_over_one_axis_of_a_stack_sees_its_tables():
    f, stack = (lambda g, _: g * g.sum(1, keepdims=True)), TABLE.reshape(5, 10, 4)
    grad = so.SparseGrad([30, 31, 7], normal(0, 3, 4), (5, 10))
    update, _ = jax.jit(so.lazy(stateless(f)).update)(grad, optax.EmptyState(), stack)
    assert_close(update.to_dense(), f(grad.to_dense(), stack))


def test_tables_with_other_ids_are_not_added_entry_by_entry():
    tx = so.chain(optax.stateless(lambda g, _: [g[0] + g[1], g[0]]))
    updates, _ = jax.jit(tx.update)(GRADS[:2], tx.init([TABLE] * 2))
    first, second = so.to_dense(GRADS[:2])
    assert_close(so.to_dense(updates), [first + second, first])


def test_a_product_keeps_its_wider_result():
    def square(g, _):
        return lax.mul(*[g.astype("float16")] * 2, out_dtype=jnp.float32)

    tx, grad = (
        so.lazy(stateless(square)),
        so.SparseGrad([1], np.full((1, 4), 300.0), ROWS),
    )
    assert jax.jit(tx.update)(grad, tx.init(TABLE), TABLE)[0].values.max() == 90_000


def test_an_earlier_call_with_other_extra_arguments_changes_nothing():
    def update(grads, state, params=None, *, work):
        return work(grads), state

    tx = so.lazy(optax.GradientTransformationExtraArgs(optax.init_empty_state, update))
    grad = so.SparseGrad([1, -1], [0.0, 0.0], 2)
    step = lambda work: tx.update(grad, optax.EmptyState(), work=work)[0].to_dense()[1]
    assert step(jnp.exp) == 1
    np.testing.assert_allclose(
        step(lambda g: jnp.exp(g + jnp.exp(g).sum())), np.e, 1e-6
    )


def test_a_lazy_stage_before_an_exact_optimizer_is_refused_across_a_jit():
    stages = so.lazy(DECAY), so.lazy(CLIP), so.exact.adam(0.1)
    with pytest.raises(ValueError, match="a lazy stage before it moves rows"):
        update_of(optax.chain(*map(behind_jit, stages)))


def test_a_cond_may_choose_between_a_lazy_update_and_none():
    tx = so.lazy(ADAMW)
    state = tx.init(TABLE)
    step = functools.partial(tx.update, GRADS[0], state, TABLE)
    skip = lambda: (jax.tree.map(jnp.zeros_like, GRADS[0]), state)
    assert not lax.cond(False, step, skip)[0].to_dense().any()


def test_a_skipped_step_leaves_the_state_of_a_stage_that_runs_whole():
    assert_like_dense(
        so.accumulate(ADAMW, 2, max_ids=5), optax.MultiSteps(ADAMW, 2), grads=GRADS * 2
    )
    grads = [GRADS[0], GRADS[1] * jnp.nan, GRADS[2]]
    assert_like_dense(*(x.apply_if_finite(ADAMW, 3) for x in (so, optax)), grads=grads)


@pytest.mark.parametrize(
    "tx", [ADAMW, so.chain(DECAY, so.exact.adam(0.1))], ids=["stock", "exact"]
)
def test_a_stage_that_runs_whole_leaves_frozen_rows_alone(tx):
    frozen = np.isin(np.arange(ROWS), [7, 40])
    run = train(so.freeze_rows(tx, frozen), TABLE, GRADS)
    table, free = (
        so.exact.current(*run),
        so.exact.current(*train(so.chain(tx), TABLE, GRADS)),
    )
    assert_same_bits(table[frozen], TABLE[frozen])
    assert_close(table[~frozen], free[~frozen])
    assert not optax.tree.get(run[1], "mu")[frozen].any()


def test_a_stage_that_runs_whole_is_tracked_and_averaged_whole():
    tx = so.track_changes(so.exact.average(ADAMW, 0.5))
    table, state = train(tx, TABLE, GRADS[:1])
    assert len(so.take_changes(state)[0]) == ROWS
    assert_close(so.exact.averaged(table, state), (table + TABLE) / 2)


def test_a_16_bit_table_that_goes_dense_is_rounded_as_a_dense_leaf_is():
    tx, table = so.chain(ADAMW, so.stochastic_round()), TABLE.astype("bfloat16")
    assert_same_bits(*(train(tx, table, x)[0] for x in (GRADS, so.to_dense(GRADS))))


@pytest.mark.parametrize("is_jitted", [False, True])
def test_a_stage_follows_a_python_variable_that_has_changed(is_jitted):
    table, grad, decay = (
        jnp.ones((8, 2)),
        so.SparseGrad([1], jnp.ones((1, 2)), 8),
        [0.0],
    )
    decayed = lambda g, p: g + decay[0] * p if decay[0] else g
    tx = so.chain(optax.stateless(decayed), optax.sgd(1.0))
    for decay[0] in 0.0, 0.25:
        step = lambda table: so.apply_gradients(tx, grad, tx.init(table), table)[0]
        new = (jax.jit(step) if is_jitted else step)(table)
        assert_close(new, (1 - decay[0]) * table - grad.to_dense())


@pytest.mark.in_place
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_stage_that_keeps_a_norm_of_the_parameters_copies_no_table(backend):
    noted = lambda grads, _, params: (grads, optax.tree.norm(params))
    tx = so.chain(
        optax.GradientTransformation(lambda _: jnp.zeros(()), noted), so.adagrad(0.1)
    )
    table, grad = jnp.ones((4096, 4)), so.SparseGrad([1, 5], jnp.ones((2, 4)), 4096)
    with on_backend(backend):
        so.assert_in_place(jitted_step(tx, donate=True), table, tx.init(table), grad)
