"""Exact optimizers among other stages, and the pipelines that they refuse."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparse_optax as so
from exact.dense_runs import (
    IDS,
    ROWS,
    as_tree,
    dense_step,
    distance,
    given_grads,
    side_by_side,
    start_params,
    worst_error,
)
from support import assert_close, normal

RATE = optax.linear_schedule(0.02, 0.005, 100)
ADAMW, DENSE = (x.adamw(RATE, weight_decay=0.3) for x in (so.exact, optax))
LABELS = {"table": "a", "biases": "b", "dense": "a"}
MASK = {"table": True, "biases": False, "dense": False}
MAX_IDS = {"table": IDS, "biases": IDS, "dense": 0}
CLIP = optax.clip_by_global_norm(2.0)

# Each takes the module of the wrappers, and that of the optimizers.
PIPELINES = {
    "clipped": lambda w, o: w.chain(CLIP, optax.clip(0.5), o.adamw(RATE)),
    "stock_chain": lambda w, o: optax.chain(w.chain(CLIP), o.adamw(RATE)),
    "partition": lambda w, o: w.chain(
        CLIP, w.partition({"a": o.adamw(RATE), "b": o.sgd(RATE, 0.9)}, LABELS)
    ),
    "masked": lambda w, o: w.chain(
        w.masked(o.adamw(RATE), MASK),
        w.masked(optax.sgd(0.1), jax.tree.map(lambda x: not x, MASK)),
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_wrappers(name):
    make = PIPELINES[name]
    assert worst_error(make(so, so.exact), make(optax, optax)) < 1e-4


def test_accumulate():
    exact = so.accumulate(ADAMW, 3, max_ids=MAX_IDS)
    assert worst_error(exact, optax.MultiSteps(DENSE, 3)) < 1e-4


def test_steps_that_are_not_finite_are_skipped_whole():
    ids, values, dense = given_grads(200)
    values[5::7, 1] = np.inf
    twins = so.apply_if_finite(ADAMW, 3), optax.apply_if_finite(DENSE, 3)
    assert side_by_side(*twins, (ids, values, dense), start_params())[0] < 1e-4


@pytest.mark.parametrize(
    ("inner", "dense"),
    [
        (ADAMW, DENSE),
        (so.adagrad(0.1), so.adagrad(0.1)),
        (optax.sgd(0.1), optax.sgd(0.1)),
        tuple(
            w.partition({"a": adamw, "b": optax.sgd(0.1)}, LABELS)
            for w, adamw in ((so, ADAMW), (optax, DENSE))
        ),
        (so.accumulate(ADAMW, 2, max_ids=MAX_IDS), optax.MultiSteps(DENSE, 2)),
    ],
    ids=["exact", "lazy", "stock", "partition", "accumulate"],
)
def test_the_average_is_that_of_incremental_update(inner, dense):
    decay = lambda t: jnp.minimum(0.98, (1 + t) / (10 + t))
    tx, start = so.exact.average(inner, decay), start_params()

    def step(runs, given):
        t, (ours, state), (theirs, dense_state), average = runs
        grads = as_tree(*given)
        ours = so.apply_gradients(tx, grads, state, ours)
        theirs = dense_step(dense, so.to_dense(grads), dense_state, theirs)
        average = optax.incremental_update(theirs[0], average, 1 - decay(t))
        error = distance(so.exact.averaged(*ours), average, start)
        return (t + 1, ours, theirs, average), error

    runs = 0, (start, tx.init(start)), (start, dense.init(start)), start
    (_, ours, theirs, average), errors = jax.lax.scan(step, runs, given_grads(200))
    assert errors[1:].max() < 1e-4  # `accumulate` has not moved at first
    flushed = jax.jit(so.exact.flush)(*ours)
    assert_close(flushed[0], theirs[0])
    assert_close(jax.jit(so.exact.averaged)(*flushed), average)


def run(tx, params, state, grads):
    step = lambda run, x: (so.apply_gradients(tx, as_tree(*x), *run[::-1]), None)
    return jax.lax.scan(step, (params, state), grads)[0]


def test_training_goes_on_from_flush():
    start, grads = start_params(), given_grads(100)
    halfway = run(ADAMW, start, ADAMW.init(start), grads)
    ends = [run(ADAMW, *x, grads) for x in (halfway, jax.jit(so.exact.flush)(*halfway))]
    assert distance(*(so.exact.current(*x) for x in ends), start).max() < 1e-5


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_tables_get_decay_that_is_too_small_to_store(dtype):
    """Each step takes 1e-5 off, which rounding to nearest would lose."""
    options = dict(weight_decay=0.01, mu_dtype="bfloat16", nu_dtype="bfloat16")
    tx, table = so.exact.adamw(1e-3, **options), jnp.ones((256, 64), dtype)
    grad = so.SparseGrad([0], jnp.ones((1, 64), dtype), 256)
    step = lambda _, run: so.apply_gradients(tx, grad, *run[::-1])
    end = jax.lax.fori_loop(0, 500, step, (table, tx.init(table)))
    for rows in jax.jit(so.exact.current)(*end), jax.jit(so.exact.flush)(*end)[0]:
        assert rows.dtype == dtype
        moved = 1 - np.float64(rows)
        np.testing.assert_allclose(moved[1:].mean(), 0.00499, rtol=0.05)
        np.testing.assert_allclose(moved[0].mean(), 0.5037, rtol=0.02)


def test_a_stack_of_tables():
    tx, start = so.exact.adamw(RATE, weight_decay=0.3, row_axes=2), normal(0, 4, 250, 3)

    def step(runs, given):
        grad = so.SparseGrad(*given, (4, 250))
        ours = so.apply_gradients(tx, grad, *runs[0][::-1])
        return (ours, dense_step(DENSE, grad.to_dense(), *runs[1][::-1])), None

    runs = (start, tx.init(start)), (start, DENSE.init(start))
    ours, (dense, _) = jax.lax.scan(step, runs, given_grads(100)[:2])[0]
    assert ours[1].last_step.shape == (4, 250)
    assert distance(so.exact.current(*ours), dense, start) < 1e-4


def test_map_params_finds_the_state_of_each_row():
    state = ADAMW.init(jnp.zeros((ROWS, 3)))
    cut = optax.tree.map_params(ADAMW, lambda x: x[:5], state)
    assert [len(x) for x in (cut.last_step, cut.mu, cut.nu)] == [5, 5, 5]
    assert_close(cut.history, state.history, 0)


TABLE, GRAD = jnp.ones((ROWS, 3)), so.SparseGrad([1], jnp.ones((1, 3)), ROWS)
LAZY_DECAY = so.lazy(optax.add_decayed_weights(0.1))
REFUSED = {
    "scaled_after": (so.chain(ADAMW, optax.scale(0.5)), "is then changed"),
    "ours_after": (optax.chain(ADAMW, so.max_row_norm(1.0)), "is then changed"),
    "twice": (so.chain(ADAMW, ADAMW), "keeps state for each row|is then changed"),
    "decay_before": (so.chain(LAZY_DECAY, ADAMW), "moves rows"),
    "noise_before": (so.chain(so.lazy(optax.add_noise(1.0, 0.5, 0)), ADAMW), "noise"),
    "ours_before": (so.chain(so.scale_by_adam(), ADAMW), "keeps state for each row"),
    "lars_before": (so.chain(so.with_lars(CLIP), ADAMW), "reads the stored"),
    "reads_params": (
        optax.chain(so.chain(optax.stateless(jnp.multiply)), ADAMW),
        "reads the stored",
    ),
    "in_a_stock_chain": (optax.chain(LAZY_DECAY, so.lazy(CLIP), ADAMW), "moves rows"),
    "under_lazy": (so.lazy(optax.chain(CLIP, ADAMW)), "exact"),
}


@pytest.mark.parametrize(("tx", "words"), REFUSED.values(), ids=REFUSED)
def test_a_pipeline_that_skipped_rows_cannot_follow_is_refused(tx, words):
    with pytest.raises(ValueError, match=words):
        jax.eval_shape(lambda: so.apply_gradients(tx, GRAD, tx.init(TABLE), TABLE))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_an_update_that_is_set_to_zero_is_refused(wrap):
    frozen, free = (optax.chain(ADAMW, optax.freeze(x)) for x in (True, False))
    with pytest.raises(ValueError, match=r"set to zero.*partition"):
        wrap(frozen.update)(GRAD, frozen.init(TABLE), TABLE)
    assert wrap(free.update)(GRAD, free.init(TABLE), TABLE)[0].to_dense()[1].all()


def test_an_update_that_is_all_padding_is_not_taken_for_a_dropped_one():
    tx = so.accumulate(ADAMW, 2, max_ids=1)
    update, _ = jax.jit(tx.update)(GRAD, tx.init(TABLE), TABLE)
    assert (update.indices == -1).all()


def loss(table):
    return table[jnp.array([1])].sum()


def either(new, old):
    return jax.tree.map(lambda a, b: jnp.where(normal(0) > 0, a, b), new, old)


@pytest.mark.parametrize(
    ("tx", "finish", "words"),
    [
        (ADAMW, lambda table, update: table + 0.5 * update, "is then changed"),
        (ADAMW, lambda table, update: table, "may drop its update"),
        (ADAMW, lambda table, update: either(table + update, table), "may drop"),
        (optax.chain(ADAMW, optax.freeze(True)), jnp.add, "may drop"),
        (optax.chain(ADAMW, optax.keep_params_nonnegative()), jnp.add, "may drop"),
        (optax.chain(LAZY_DECAY, CLIP, ADAMW), jnp.add, "moves rows"),
        (ADAMW, lambda table, update: (table + update).at[0].set(0), "edits a table"),
        (ADAMW, lambda table, update: jnp.clip(table + update, -1, 1), "edits a table"),
    ],
)
def test_a_sparsified_step_is_held_to_the_same_rules(tx, finish, words):
    @so.sparsify
    def step(table, state):
        update, state = tx.update(jax.grad(loss)(table), state, table)
        return finish(table, update), state

    with pytest.raises(ValueError, match=words):
        jax.eval_shape(step, TABLE, tx.init(TABLE))


@pytest.mark.in_place
@pytest.mark.parametrize("tx", [ADAMW, so.smart_decay_adam(0.1)], ids=["exact", "lazy"])
def test_a_sparsified_step_may_put_the_table_and_the_state_back(tx):
    @jax.jit(donate_argnums=(0, 1))
    @so.sparsify
    def step(table, state, is_taken):
        new = so.apply_gradients(tx, jax.grad(loss)(table), state, table)
        return jax.tree.map(lambda *x: jnp.where(is_taken, *x), new, (table, state))

    start = lambda: (jnp.copy(TABLE), tx.init(TABLE))
    so.assert_in_place(step, *start(), True)
    assert_close(step(*start(), False), start(), 0)
    assert_close(step(*start(), True), so.apply_gradients(tx, GRAD, *start()[::-1]))


def test_a_sparsified_step_may_end_with_a_flush():
    def step(table, state):
        grad = jax.grad(loss)(table)
        return so.exact.flush(*so.apply_gradients(ADAMW, grad, state, table))[0]

    run = TABLE, ADAMW.init(TABLE)
    assert_close(jax.jit(so.sparsify(step))(*run), jax.jit(step)(*run))


def test_a_sparsified_stage_that_reads_the_whole_table_warns():
    tx, table = optax.chain(optax.adaptive_grad_clip(0.1), ADAMW), jnp.ones((2000, 3))
    step = lambda t, state: so.apply_gradients(tx, jax.grad(loss)(t), state, t)
    with pytest.warns(so.DenseGradientWarning, match="brings all its rows up to date"):
        jax.eval_shape(so.sparsify(step), table, tx.init(table))


def test_the_gradient_of_several_arguments_is_taken_where_the_state_fits():
    state = so.apply_gradients(ADAMW, GRAD, ADAMW.init(TABLE), TABLE)[1]
    both = so.value_and_grad(
        lambda a, b: a[-1].sum() + b[-1].sum(), (0, 1), opt_state=state
    )
    np.testing.assert_allclose(
        both(TABLE[:1], TABLE)[0], 3 + 3 * (1 - 0.02 * 0.3), 1e-6
    )
    with pytest.raises(ValueError, match="more than one"):
        both(TABLE, TABLE)


def test_a_gradient_of_the_result_of_current_warns_of_its_cost():
    step = lambda table, state: so.grad(loss)(so.exact.current(table, state))
    with pytest.warns(so.DenseGradientWarning, match="opt_state="):
        jax.eval_shape(step, TABLE, ADAMW.init(TABLE))


def test_a_new_run_may_start_from_the_result_of_current():
    table = so.exact.current(TABLE, ADAMW.init(TABLE))
    assert_close(so.exact.current(table, ADAMW.init(table)), TABLE)


def at_current(state):
    return so.exact.current(TABLE, state)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda state: so.exact.current(state, TABLE), "parameters, and then"),
        (lambda state: so.exact.current(TABLE, ADAMW), "parameters, and then"),
        (lambda state: so.exact.current(TABLE, state._asdict()), "as its target"),
        (lambda state: so.exact.current({"t": TABLE}, state), "no such leaf"),
        (lambda state: so.exact.flush(TABLE[:5], state), r"shape \(5, 3\)"),
        (lambda state: so.exact.current(TABLE, [state, state]), "two exact states"),
        (lambda state: so.exact.averaged(TABLE, state), "holds no average"),
        (lambda state: ADAMW.update(GRAD, state), "params"),
        (lambda state: ADAMW.update(GRAD, state, at_current(state)), "steps twice"),
        (lambda state: so.exact.flush(at_current(state), state), "steps twice"),
        (lambda state: so.grad(loss, opt_state=state)(at_current(state)), "twice"),
        (
            lambda state: so.exact.rmsprop(0.1).update(GRAD, state, TABLE),
            "another kind",
        ),
        (
            lambda _: at_current(optax.contrib.schedule_free(ADAMW, 0.1).init(TABLE)),
            "own copy",
        ),
        (lambda _: so.exact.adam(0.1, b1=0.99, b2=0.9), "no closed form.*TrainState"),
    ],
)
def test_mistakes_name_their_cure(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call(ADAMW.init(TABLE))
