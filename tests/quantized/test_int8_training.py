"""Steps of a `TrainState` whose table is stored as int8."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparse_optax as so
from int8_runs import (
    ADAGRAD,
    ADAMW,
    ROWS,
    WIDTH,
    as_float32,
    assert_within_codes,
    batches,
    first_params,
    loss,
    plain_step,
    scratch,
    start,
    step,
    stored,
    trained,
)
from support import (
    ALL_OPTIMIZERS,
    BACKENDS,
    assert_close,
    assert_same_bits,
    in_turn,
    normal,
    on_backend,
)

OPTIMIZERS = {name: make() for name, make in ALL_OPTIMIZERS.items()} | {
    "stock_adamw": ADAMW,
    "stock_sgd": optax.sgd(0.1),
    "stock_adagrad": optax.adagrad(0.1),
    "stock_momentum": optax.sgd(0.1, momentum=0.9),
    "clipped": optax.chain(optax.clip_by_global_norm(1.0), ADAMW),
    "if_finite": optax.apply_if_finite(ADAMW, 3),
    "accumulated": so.accumulate(so.adam(0.1), 2, max_ids=dict(table=32, head=0)),
    "tracked": so.track_changes(
        so.freeze_rows(ADAMW, dict(table=np.arange(ROWS) < 2, head=None))
    ),
}
each_optimizer = pytest.mark.parametrize(
    ("name", "backend"),
    sorted(
        {*in_turn(OPTIMIZERS, BACKENDS)}
        | {(x, y) for x in ("stock_adamw", "rowwise_adagrad") for y in BACKENDS}
    ),
)
LARGE = 100_000


@pytest.mark.in_place
@each_optimizer
def test_a_step_is_that_of_float32_but_for_one_rounding(name, backend):
    ids, own_step = batches(4), so.jit(lambda *args: plain_step(*args))
    with on_backend(backend):
        state = trained(start(OPTIMIZERS[name]), ids[:3], own_step)
        before, twin = state.params["table"], own_step(as_float32(state), ids[3])
        state = own_step(state, ids[3])
        assert_within_codes(state.params["table"], twin.params["table"])
        # A step that is smaller than a code must show on average.
        moved, wanted = (x.params["table"] - before for x in (state, twin))
        assert abs((moved * wanted).sum() / (wanted**2).sum() - 1) < 0.15
        assert_close(state.params["head"], twin.params["head"], 1e-4)
        assert scratch(plain_step, state, ids[0]) < (
            scratch(plain_step, twin, ids[0]) + ROWS * WIDTH // 2
        )


def test_the_memory_at_width_32():
    table = stored(start())
    assert table.codes.dtype == "int8"
    assert sum(x.nbytes for x in table) <= 0.3 * first_params()["table"].nbytes


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("rate", [1e-3, -1e-3])
def test_steps_far_below_a_code_add_up(backend, rate):
    """A code step is 1/127, so rounding to nearest would lose each of these."""
    table = jnp.zeros((ROWS, 256)).at[:, 0].set(1)
    grad = so.SparseGrad(np.arange(64), jnp.full((64, 256), rate).at[:, 0].set(0), ROWS)
    turn = lambda _, state: state.apply_gradients(grads=grad)
    with on_backend(backend):
        state = start_with(table, so.sgd(1.0))
        state = so.jit(lambda x: jax.lax.fori_loop(0, 100, turn, x))(state)
    moved = np.asarray(state.params[:64, 1:]) * 127
    # Each step moves an element by one code, with this chance and on its own.
    chance = abs(rate) * 127
    spread = np.sqrt(100 * chance * (1 - chance))
    assert abs(moved.mean() + 100 * rate * 127) < 4 * spread / np.sqrt(moved.size)
    np.testing.assert_allclose(moved.std(), spread, rtol=0.05)
    for axis in 0, 1:
        assert moved.mean(axis).std() < 1.3 * spread / np.sqrt(moved.shape[axis])


def start_with(table, tx):
    return so.TrainState.create(params=table, tx=tx, storage="int8")


@pytest.mark.parametrize("jit", [lambda f: f, jax.jit, so.jit])
def test_small_changes_through_replace_add_up_too(jit):
    state = start_with(jnp.zeros((64, 64)).at[:, 0].set(1), optax.sgd(0.1))
    nudge = jit(lambda x: x.replace(params=x.params.at[:, 1:].add(1e-3)))
    for _ in range(30):
        state = nudge(state)
    assert abs(state.params[:, 1:].mean() - 0.03) < 1e-3
    assert state.params[:, 1:].std() < 0.02  # so each call had other random bits


@pytest.mark.parametrize(
    ("backend", "tx"), in_turn(BACKENDS, [ADAGRAD, optax.adam(0.1)])
)
def test_rows_that_nothing_moves_keep_their_bits(backend, tx):
    still = lambda state, ids: state.apply_gradients(
        grads=jax.grad(lambda params: 0 * loss(params, ids))(state.params)
    )
    with on_backend(backend):
        before = stored(state := start(tx))
        after = stored(trained(state, batches(3), so.jit(still)))
    assert_same_bits(after[:2], before[:2])


def test_frozen_rows_keep_their_bits_under_weight_decay():
    state = start(OPTIMIZERS["tracked"])
    before = state.params["table"]
    state = trained(state, np.int32([[0, 1, 2]] * 3))
    assert_same_bits(stored(state).dense()[:2], before[:2])
    assert (state.params["table"][2:] != before[2:]).any(1).all()


@pytest.mark.parametrize("tx", [ADAGRAD, ADAMW], ids=["adagrad", "adamw"])
def test_a_scan_gives_the_bits_of_single_steps(tx):
    turn = lambda state, ids: (plain_step(state, ids), None)
    epoch = so.jit(lambda state, ids: jax.lax.scan(turn, state, ids)[0])
    found = stored(epoch(start(tx), batches(3)))
    expected = stored(trained(start(tx), batches(3)))
    assert_same_bits((found.codes, found.counter), (expected.codes, expected.counter))
    assert_close(found.scales, expected.scales)


def _with_loss(loss):
    return lambda x, ids: x.apply_gradients(grads=jax.grad(loss)(x.params, ids))


def _looped(state, ids):
    turn = lambda carry: (carry[0] + 1, plain_step(carry[1], ids))
    return jax.lax.while_loop(
        lambda carry: carry[0] < ids[0, 0] * 0 + 1, turn, (0, state)
    )[1]


_EMBED = lambda table, ids: nn.Embed(*table.shape).apply(
    {"params": {"embedding": table}}, ids
)
STEPS = {
    "indexing": _with_loss(lambda p, ids: jnp.sin(p["table"][ids]).sum()),
    "flax": _with_loss(lambda p, ids: jnp.sin(_EMBED(p["table"], ids)).sum()),
    "scaled": _with_loss(lambda p, ids: jnp.sin((2 * p["table"])[ids]).sum()),
    "bags": _with_loss(lambda p, ids: jnp.sin(so.embedding_bag(p["table"], ids)).sum()),
    "weighted_bags": _with_loss(
        lambda p, ids: jnp.sin(
            so.embedding_bag(p["table"], ids, weights=jnp.cos(ids), combiner="mean")
        ).sum()
    ),
    "one_column": _with_loss(lambda p, ids: jnp.sin(p["table"][ids, -1]).sum()),
    "twice": _with_loss(lambda p, ids: loss(p, ids) + loss(p, ids // 2)),
    "remat": _with_loss(jax.checkpoint(loss)),
    "inner_jit": _with_loss(jax.jit(loss)),
    "vmap": _with_loss(lambda p, ids: jax.vmap(loss, (None, 0))(p, ids).sum()),
    "our_grad": lambda x, ids: x.apply_gradients(grads=so.grad(loss)(x.params, ids)),
    "nested": step,
    "cond": lambda x, ids: jax.lax.cond(
        ids[0, 0] >= 0, plain_step, lambda x, _: x, x, ids
    ),
    "while": _looped,
    "then_read": lambda x, ids: (y := plain_step(x, ids)).replace(
        step=y.step + (loss(y.params, ids) > 1e9)
    ),
}


@pytest.mark.in_place
@pytest.mark.parametrize("tx", [ADAGRAD, ADAMW], ids=["adagrad", "adamw"])
@pytest.mark.parametrize(("name", "backend"), in_turn(STEPS, BACKENDS))
def test_ways_to_write_a_step(name, backend, tx):
    ids, own_step = batches(2, LARGE), so.jit(lambda *args: STEPS[name](*args))
    with on_backend(backend):
        state = own_step(start(tx, first_params(LARGE)), ids[0])
        twin = own_step(as_float32(state), ids[1])
        sizes = [scratch(own_step.__wrapped__, x, ids[1]) for x in (state, twin)]
        assert sizes[0] < min(
            sizes[1] + LARGE, LARGE * WIDTH
        )  # nor are the scales copied
        assert_within_codes(
            own_step(state, ids[1]).params["table"], twin.params["table"]
        )


@pytest.mark.in_place
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("tx", [ADAGRAD, ADAMW], ids=["adagrad", "adamw"])
def test_evaluating_decodes_only_the_batch(tx, dtype):
    state, ids = start(tx, first_params(LARGE, dtype)), batches(2, LARGE)
    state = step(state, ids[0])
    read = lambda state, ids: state.params["table"][ids]
    assert scratch(read, state, ids) < LARGE * WIDTH // 8
    assert_close(so.jit(read)(state, ids), read(state, ids), jnp.finfo(dtype).eps * 4)


READS = {
    "elements": lambda table, ids: table[ids, ids % WIDTH],
    "filled": lambda table, ids: table.at[ids * 9, ids % 50].get(
        mode="fill", fill_value=0.5
    ),
    "blocks": lambda table, ids: jax.lax.map(
        lambda start: jax.lax.dynamic_slice_in_dim(table, start, 4), ids[0]
    ),
    "slice": lambda table, _: table[5:9, 1:],
}


@pytest.mark.in_place
@pytest.mark.parametrize("name", READS)
def test_parts_of_rows_and_blocks_are_decoded_alone(name):
    state, (ids,) = start(ADAGRAD, first_params(LARGE)), batches(1, LARGE)
    read = lambda state, ids: READS[name](state.params["table"], jnp.asarray(ids))
    assert scratch(read, state, ids) < LARGE
    assert_same_bits(so.jit(read)(state, ids), read(state, ids))


@pytest.mark.in_place
def test_a_table_that_is_stepped_whole_is_reported_as_in_float32():
    unused = _with_loss(lambda params, _: params["head"].sum())
    state, (ids,) = start(ADAGRAD, first_params(2**17)), batches(1)
    assert "codes" in str(so.explain(step, state, ids))
    with pytest.warns(so.DenseGradientWarning, match="codes"):
        so.jit(unused)(state, ids)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_table_is_shown_in_its_own_dtype(dtype):
    state = trained(start(ADAMW, first_params(dtype=dtype)), batches(2))
    assert state.params["table"].dtype == dtype
    assert jax.eval_shape(lambda x: x, state).params["table"].dtype == dtype
    assert so.jit(lambda x: x.params["table"][0])(state).dtype == dtype
    assert stored(state).codes.dtype == "int8"


def test_a_dense_gradient_takes_the_dense_step():
    tied = _with_loss(lambda p, ids: jnp.sin(p["table"] @ p["table"][ids[0, 0]]).sum())
    state, ids = trained(start(), batches(2)), batches(1)[0]
    with pytest.warns(so.DenseGradientWarning):
        twin, state = so.jit(tied)(as_float32(state), ids), so.jit(tied)(state, ids)
    assert_within_codes(state.params["table"], twin.params["table"])


@pytest.mark.parametrize("jit", [lambda f: f, jax.jit], ids=["eager", "jax.jit"])
def test_without_our_jit_a_step_is_right_and_warns(jit):
    state, ids = trained(start(), batches(2)), batches(3)[2]
    twin = step(as_float32(state), ids)
    with pytest.warns(so.DenseGradientWarning) as caught:
        state = jit(plain_step)(state, ids)
    assert "decode the whole of the int8 table 'table'" in str(caught[0].message)
    # `jax.jit` has rounded the rows that waited, as it took the state.
    assert_within_codes(state.params["table"], twin.params["table"], 3)


def test_an_ensemble_under_vmap():
    tables, ids = normal(0, 3, 16, WIDTH), jnp.array([1, 5])
    states = jax.vmap(lambda x: start_with(x, optax.sgd(0.5)))(tables)
    before = states.params
    turn = _with_loss(lambda table, ids: table[ids].sum())
    states = so.jit(jax.vmap(turn, (0, None)))(states, ids)
    assert_within_codes(states.params, before.at[:, ids].add(-0.5))


def test_a_gradient_that_is_not_finite_shows_in_its_row():
    grad = so.SparseGrad([3], jnp.zeros((1, WIDTH)).at[0, 1].set(jnp.inf), ROWS)
    state = start_with(normal(0, ROWS, WIDTH), so.sgd(0.1))
    table = so.jit(lambda x: x.apply_gradients(grads=grad))(state).params
    assert np.flatnonzero(~np.isfinite(table).all(1)).tolist() == [3]
