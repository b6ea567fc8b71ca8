"""Reading, writing, resetting, resizing, freezing and tracking rows."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType

import sparse_optax as so
from sparse_optax._src.base import jaxprs
from support import (
    ALL_OPTIMIZERS,
    BACKENDS,
    assert_close,
    assert_same_bits,
    cpu_mesh,
    in_turn,
    jitted_step,
    normal,
    on_backend,
    train,
)

ROWS, WIDTH = 400, 4
EXACT = so.exact.adamw(0.1, weight_decay=0.1)
LIMITS = {"table": 4, "head": 0}
by_size = lambda p: jax.tree.map(lambda x: "long" if len(x) > 100 else "short", p)
MASK = {"table": np.arange(ROWS) == 9}
WRAPPED = {
    "partition": so.partition({"long": so.adam(0.1), "short": optax.sgd(0.1)}, by_size),
    "masked": so.masked(EXACT, {"table": True, "head": False}),
    "accumulate": so.accumulate(so.adam(0.1), 2, max_ids=LIMITS),
    "accumulate_exact": so.accumulate(EXACT, 2, max_ids=LIMITS),
    "if_finite": so.apply_if_finite(so.lazy(optax.adagrad(0.1)), 3),
    "injected": optax.inject_hyperparams(so.rowwise_adagrad)(0.1),
    "average": so.exact.average(so.adagrad(0.1), 0.9),
    "flags": so.track_changes(so.freeze_rows(EXACT, MASK)),
}
OPTIMIZERS = {name: make() for name, make in ALL_OPTIMIZERS.items()} | WRAPPED
# These have a statistic of the whole table, through which rows affect each other.
COUPLED = "wngrad", "with_lars", "adapt_learning_rate"
each_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)
# The row functions go by the shapes of a state, and the others have no new ones.
LAYOUTS = [
    *("counted_rowwise_adagrad", "smart_decay_adam", "sgd", "adapt_learning_rate"),
    *("lazy_adamw", "exact_average", "exact_rowwise_adam", *WRAPPED),
]
each_layout = pytest.mark.parametrize("name", LAYOUTS)


def start(rows=ROWS, dtype="float32"):
    # The head has as many rows as there are ids, and is no table.
    return {"table": normal(0, rows, WIDTH, dtype=dtype), "head": normal(1, 4, WIDTH)}


def grads(seed, ids, rows=ROWS):
    values = normal(seed, 4, WIDTH)
    return {"table": so.SparseGrad(ids, values, rows), "head": normal(seed, 4, WIDTH)}


def steps(tx, carry, *batches, rows=ROWS, step=None):
    listed = [grads(seed, ids, rows) for seed, ids in enumerate(batches)]
    return train(tx, carry[0], listed, carry[1], step)


def warm(tx, ids=(1, 2, 1, 3), step=None):
    """Three steps, after which `accumulate` has a gradient pending."""
    return steps(tx, (start(), tx.init(start())), ids, ids, [*ids[:3], -1], step=step)


def read(tx, carry, ids):
    return so.read_rows(tx, *carry, {"table": ids})


def table_of(carry):
    return jax.jit(so.exact.current)(*carry)["table"]


@each_optimizer
def test_a_reset_row_trains_as_a_fresh_one(name):
    tx, value = OPTIMIZERS[name], start()["table"][7]
    step = jitted_step(tx)
    used = warm(tx, step=step)
    carry = so.reset_rows(tx, *used, {"table": [1, -1, 7, 1]}, {"table": value})
    assert_same_bits(carry[0]["head"], used[0]["head"])
    assert_same_bits(read(tx, carry, [2, 3]), read(tx, used, [2, 3]))
    if (table_of(used)[7] == value).all():  # no decay has reached it
        assert_same_bits(read(tx, carry, [7]), read(tx, used, [7]))
    twins = grads(5, [1, 7, 2, 2])
    twins["table"] = so.SparseGrad(
        [1, 7, 2, 2], normal(5, 3, WIDTH)[np.array([0, 0, 1, 2])], ROWS
    )
    carry = train(tx, carry[0], [twins] * 3, carry[1], step)
    assert_close(read(tx, carry, [1]), read(tx, carry, [7]))
    assert (table_of(carry)[1] != value).all()


@each_layout
def test_rows_that_are_moved_go_on_as_they_would_have(name):
    tx = OPTIMIZERS[name]
    step = jitted_step(tx)
    used = warm(tx, step=step)
    rows = jax.device_get(read(tx, used, [[1, 2], [-1, 300]]))
    assert all(x.shape[:2] == (2, 2) for x in jax.tree.leaves(rows))
    moved = so.write_rows(tx, *used, {"table": [[2, 300], [-1, 1]]}, rows)
    stayed = steps(tx, used, [1, 2, 3, 300], [2, 2, 3, 3], step=step)
    moved = steps(tx, moved, [2, 300, 3, 1], [300, 300, 3, 3], step=step)
    assert_close(read(tx, moved, [2, 300, 1, 3]), read(tx, stayed, [1, 2, 300, 3]))


def test_exact_rows_can_be_written_back_long_after():
    used = warm(EXACT)
    rows, step = read(EXACT, used, [3]), jitted_step(EXACT)
    assert_close(rows["params"]["table"][0], table_of(used)[3])
    later = steps(EXACT, used, *[[0, 0, 0, 0]] * 37, step=step)
    assert_same_bits(
        read(EXACT, so.write_rows(EXACT, *later, {"table": [8]}, rows), [8]), rows
    )


@each_layout
def test_resizing_changes_no_old_row_and_adds_fresh_ones(name):
    tx, fresh = OPTIMIZERS[name], normal(3, 4000, WIDTH)
    used = warm(tx)
    grown = jax.jit(so.resize, static_argnums=0)(tx, *used, {"table": fresh})
    assert_close(read(tx, grown, [1, 3, 9]), read(tx, used, [1, 3, 9]))
    reset = so.reset_rows(tx, *used, {"table": [5]}, {"table": fresh[3999]})
    assert_same_bits(read(tx, grown, [3999]), read(tx, reset, [5]))
    grown = steps(tx, grown, [3999, 1, 2, 2], [2, 2, 2, 3], rows=4000)
    reset = steps(tx, reset, [5, 1, 2, 2], [2, 2, 2, 3])
    assert_close(read(tx, grown, [3999, 1, 2, 9]), read(tx, reset, [5, 1, 2, 9]))


def test_shrinking_drops_the_pending_gradients_of_lost_rows():
    tx = WRAPPED["accumulate"]
    carry = so.resize(tx, *warm(tx), {"table": jnp.zeros((2, WIDTH))})
    assert carry[1].indices["table"].tolist()[:4] == [1, -1, 1, -1]


def test_copying_a_pending_gradient_needs_room():
    tx = WRAPPED["accumulate"]
    used = warm(tx)
    rows = read(tx, used, [1, 1])
    with pytest.raises(ValueError, match=r"no room.* 1 rows"):
        so.write_rows(tx, *used, {"table": [5, 6]}, rows)
    del rows["pending"]
    copied = so.write_rows(tx, *used, {"table": [5, 6]}, rows)
    assert_same_bits(copied[0]["table"][6], used[0]["table"][1])


@pytest.mark.parametrize(
    ("name", "is_dense"), in_turn(OPTIMIZERS, [False]) + in_turn(LAYOUTS, [True])
)
def test_frozen_rows_and_their_state_never_change(name, is_dense):
    inner = OPTIMIZERS[name]
    if is_dense and "accumulate" in name:
        inner = so.accumulate(EXACT, 2, max_ids=0)
    tx = so.freeze_rows(
        inner, {"table": np.isin(np.arange(ROWS), [1, 200]), "head": None}
    )
    convert = so.to_dense if is_dense else lambda x: x
    batches = lambda ids: [convert(grads(i, ids)) for i in range(20)]
    frozen = train(tx, start(), batches([1, 2, 1, 3]))
    before = read(tx, (start(), tx.init(start())), [1, 200])
    assert_same_bits(read(tx, frozen, [1, 200]), before)
    flushed = jax.jit(so.exact.flush)(*frozen)[0]
    for table in frozen[0]["table"], table_of(frozen), flushed["table"]:
        assert_same_bits(np.asarray(table)[[1, 200]], before["params"]["table"])
    free = train(inner, start(), batches([-1, 2, -1, 3]))
    if not (is_dense and name in COUPLED):
        assert_close(table_of(frozen)[2:200], table_of(free)[2:200])


@each_layout
def test_the_changed_rows_restore_a_run(name):
    tx = OPTIMIZERS[name] if name == "flags" else so.track_changes(OPTIMIZERS[name])
    step = jitted_step(tx)
    params, state = warm(tx, step=step)
    base = params, so.take_changes(state)[1]
    carry = so.reset_rows(tx, *base, {"table": [77]}, {"table": 3.0})
    params, state = steps(tx, carry, [5, 6, -1, 5], [6, 6, 6, 6], step=step)
    ids, state = so.take_changes(state)
    assert {5, 77} <= set(ids["table"].tolist()) and len(ids["table"]) < ROWS / 3
    assert not so.take_changes(state)[0]["table"].size

    rows = so.read_rows(tx, params, state, ids)
    old_rows = lambda listed, old, new: new if listed is None else old
    is_none = lambda x: x is None
    shared = jax.tree.map(old_rows, rows["opt_state"], base[1], state, is_leaf=is_none)
    restored = so.write_rows(tx, base[0], shared, ids, rows)
    everything = np.arange(ROWS)
    assert_close(read(tx, restored, everything), read(tx, (params, state), everything))
    assert_close(restored[0]["head"], so.exact.current(params, state)["head"])


def test_a_flush_changes_every_row():
    tx = so.track_changes(EXACT)
    params, state = warm(tx)
    ids, _ = so.take_changes(so.exact.flush(params, so.take_changes(state)[1])[1])
    assert len(ids["table"]) == ROWS


IN_PLACE = "rowwise_adagrad", "lazy_adamw", "exact_average", "flags", "accumulate"


def editing_step(tx):
    def step(params, state, ids):
        rows = so.read_rows(tx, params, state, {"table": ids})
        params, state = so.write_rows(tx, params, state, {"table": ids + 1}, rows)
        params, state = so.reset_rows(tx, params, state, {"table": ids}, {"table": 1.0})
        loss = lambda p: jnp.sum(jnp.sin(so.lookup(p["table"], ids) @ p["head"]))
        grads = so.grad(loss, opt_state=state)(params)
        return so.apply_gradients(tx, grads, state, params)

    return jax.jit(step, donate_argnums=(0, 1))


@pytest.mark.in_place
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *in_turn(IN_PLACE, BACKENDS[:1]),
        *in_turn(IN_PLACE, BACKENDS[1:]),
    ],
)
def test_they_work_in_place(name, backend):
    tx = OPTIMIZERS[name]
    with on_backend(backend):
        so.assert_in_place(
            editing_step(tx), start(), tx.init(start()), jnp.arange(4) * 3
        )


@pytest.mark.in_place
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", ["rowwise_adam", "accumulate", "flags"])
def test_they_keep_shardings(name, kind):
    tx, ids = OPTIMIZERS[name], np.array([0, 99, 99, 250])

    def run(put, check):
        params = start() | {"table": put(start()["table"])}
        carry, step = (params, tx.init(params)), editing_step(tx)
        if put is not jnp.asarray:
            so.assert_in_place(step, *carry, put(ids))
        carry = check(step(*carry, put(ids)))
        carry = check(so.reset_rows(tx, *carry, {"table": [399]}, {"table": 2.0}))
        carry = check(so.resize(tx, *carry, {"table": put(np.ones((800, WIDTH), "f"))}))
        return jax.device_get(read(tx, carry, [0, 100, 251, 399, 799]))

    def check(carry):
        for x in (x for x in jax.tree.leaves(carry) if x.shape[:1] in ((400,), (800,))):
            assert x.sharding.shard_shape(x.shape)[0] == len(x) // 4
        return carry

    with jax.set_mesh(cpu_mesh(kind, rows=4)):
        sharded = run(lambda x: jax.device_put(x, jax.P("rows")), check)
    assert_close(sharded, run(jnp.asarray, lambda x: x))


@pytest.mark.in_place
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_resetting_builds_no_state_for_other_rows(kind):
    tx = so.exact.average(EXACT, 0.9)
    reset = jax.jit(lambda *x: so.reset_rows(tx, *x, 0.5), donate_argnums=(0, 1))
    with jax.set_mesh(cpu_mesh(kind, rows=4)):
        table = jax.device_put(jnp.ones((100_000, 2)), jax.P("rows"))
        given = table, tx.init(table), jnp.arange(8)
        so.assert_in_place(reset, *given)
        assert (
            reset.lower(*given).compile().memory_analysis().temp_size_in_bytes < 50_000
        )


@pytest.mark.in_place
def test_under_sparsify():
    tx, ids = WRAPPED["flags"], jnp.array([3, 9, 3, 20])

    def step(grad, params, state):
        params, state = so.reset_rows(
            tx, params, state, {"table": ids[2:]}, {"table": 1.0}
        )
        loss = lambda p: jnp.sin(p["table"][ids] @ p["head"]).sum()
        grads = grad(loss)(so.exact.current(params, state))
        return so.apply_gradients(tx, grads, state, params)

    sparse = jax.jit(so.sparsify(lambda *x: step(jax.grad, *x)), donate_argnums=(0, 1))
    so.assert_in_place(sparse, *warm(tx))
    assert_close(table_of(sparse(*warm(tx))), table_of(step(jax.grad, *warm(tx))))


def test_a_stack_of_tables():
    inner = so.accumulate(
        so.exact.rowwise_adam(0.1, row_axes=2), 2, max_ids=2, row_axes=2
    )
    tx = so.track_changes(so.freeze_rows(inner, np.eye(3, 50, dtype=bool)), row_axes=2)
    stack, grad = (
        normal(0, 3, 50, 2),
        so.SparseGrad([51, 52], jnp.ones((2, 2)), (3, 50)),
    )
    used = train(tx, stack, [grad] * 3)
    assert 52 in so.take_changes(used[1])[0] and (used[0][1, 1] == stack[1, 1]).all()
    grown = so.resize(tx, *used, jnp.zeros((3, 60, 2)), row_axes=2)
    rows = so.read_rows(tx, *used, [51, 52], row_axes=2)
    assert_close(so.read_rows(tx, *grown, [61, 62], row_axes=2), rows)
    reset = so.reset_rows(tx, *used, [52], 5.0, row_axes=2)
    assert reset[0][1, 2].tolist() == [5, 5]
    assert not so.read_rows(tx, *reset, [52], row_axes=2)["pending"]["0.is_listed"]
    assert_same_bits(so.read_rows(tx, *used, [51, 52]), rows)
    with pytest.raises(ValueError, match="row_axes=2"):
        so.read_rows(tx, *used, [1], row_axes=1)


def test_an_average_around_frozen_rows():
    inner = so.exact.average(so.freeze_rows(EXACT, MASK), 0.9)
    tx = so.accumulate(inner, 2, max_ids=LIMITS)
    carry = warm(tx, (9, 2, 1, 3))
    carry = so.reset_rows(tx, *carry, {"table": [2]}, {"table": 5.0})
    averaged = jax.jit(so.exact.averaged)(*carry)["table"]
    assert averaged[2].tolist() == [5] * WIDTH
    assert_same_bits(averaged[9], start()["table"][9])


def test_resetting_each_of_many_tables_probes_the_optimizer_once():
    def cost(count):
        inner, calls = so.accumulate(so.adam(0.1), 2, max_ids=2), []
        tx = inner._replace(init=lambda params: calls.append(1) or inner.init(params))

        def reset_each(*carry):
            for name in carry[0]:
                carry = so.reset_rows(tx, *carry, {name: [1]}, {name: 0.0})
            return carry

        params = {str(i): jnp.ones((9, 2)) for i in range(count)}
        program = jax.make_jaxpr(reset_each)(params, inner.init(params))
        return len(calls), len(list(jaxprs.equations(program))) / count

    assert cost(4) == cost(2)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bits_keep_their_bits(dtype):
    mask = {"table": np.arange(ROWS) == 1, "head": np.arange(4) == 1}
    tx = so.freeze_rows(ALL_OPTIMIZERS["adam"](dtype), mask)
    params = jax.tree.map(lambda x: x.astype(dtype), start())
    used = train(tx, params, [grads(0, [1, 2, 3, 3])] * 2)
    assert_same_bits(*(jax.tree.map(lambda x: x[1], p) for p in (used[0], params)))
    assert_same_bits(
        so.write_rows(tx, *used, {"table": [2]}, read(tx, used, [2])), used
    )


def test_flax_boxes():
    tx = WRAPPED["average"]
    boxed = {"table": nn.Partitioned(jnp.ones((9, 2)), ("rows", None))}
    params, _ = so.reset_rows(tx, boxed, tx.init(boxed), {"table": [3]}, {"table": 0.0})
    assert params["table"].value.sum() == 16

    model = nnx.Embed(9, 2, rngs=nnx.Rngs(0))
    tx = so.track_changes(so.freeze_rows(EXACT, {"embedding": np.arange(9) < 2}))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    carry = nnx.state(model, nnx.Param), optimizer.opt_state
    params, state = so.reset_rows(tx, *carry, {"embedding": [3]}, {"embedding": 7.0})
    nnx.update(model, params)
    optimizer.opt_state = state
    assert model(jnp.array([3])).tolist() == [[7, 7]]
    ids, _ = so.take_changes(optimizer.opt_state)
    rows = so.read_rows(tx, params, optimizer.opt_state, ids)
    assert jax.tree.leaves(rows["params"])[0].tolist() == [[7, 7]]


def test_a_memmap_is_not_updated_without_a_word(tmp_path):
    table, tx = np.memmap(tmp_path / "table", "float32", "w+", shape=(9,)), so.sgd(1.0)
    with pytest.warns(so.DenseGradientWarning, match="file does not change"):
        so.apply_gradients(tx, so.SparseGrad([1], [1.0], 9), tx.init(table), table)


ADAM = so.adam(0.1)
CARRY = start(), ADAM.init(start())


def read_with(tx):
    return read(tx, (start(), tx.init(start())), [1])


def write(rows):
    return so.write_rows(ADAM, *CARRY, {"table": [1]}, rows)


def reset(values):
    return so.reset_rows(ADAM, *CARRY, {"table": [1, 2]}, {"table": values})


def resize(tx, *shape):
    return so.resize(tx, start(), tx.init(start()), {"table": jnp.ones(shape)})


def changes(tx):
    return so.take_changes(tx.init(start()))


BAD_CALLS = {
    "tree like the parameters": lambda: so.read_rows(ADAM, *CARRY, np.arange(3)),
    "'tabel": lambda: so.read_rows(ADAM, *CARRY, {"tabel": [1]}),
    "out of range": lambda: read(ADAM, CARRY, [ROWS]),
    "integers": lambda: read(ADAM, CARRY, [1.0]),
    "of shape .401, 4.": lambda: read(EXACT, (start(401), CARRY[1]), [1]),
    "no such array": lambda: read(so.adagrad(0.1), CARRY, [1]),
    "no entry for each": lambda: read_with(optax.lbfgs()),
    "reset_rows": lambda: write(CARRY[0]),
    "as many ids": lambda: write(read(ADAM, CARRY, [1, 2])),
    "shape None": lambda: reset(None),
    "shape .2,.": lambda: reset([1.0, 2.0]),
    "only the number": lambda: resize(ADAM, 9, 5),
    "as trees": lambda: resize(WRAPPED["partition"], 9, 4),
    "boolean": lambda: so.freeze_rows(ADAM, {"table": [3, 5]}).init(start()),
    "one boolean for each": lambda: warm(so.freeze_rows(ADAM, {"table": [True]})),
    "0 states": lambda: changes(ADAM),
    "whole optimizer": lambda: changes(so.chain(so.track_changes(ADAM), EXACT)),
    "stages after": lambda: changes(
        so.chain(so.track_changes(optax.sgd(0.1)), optax.add_decayed_weights(0.1))
    ),
    "after freeze_rows would move": lambda: warm(
        so.chain(so.freeze_rows(optax.sgd(0.1), MASK), optax.add_decayed_weights(0.1))
    ),
    "leaves outside": lambda: changes(
        so.partition({"long": so.track_changes(ADAM), "short": so.sgd(0.1)}, by_size)
    ),
    "no ids": lambda: so.reset_rows(ADAM, *CARRY, {"table": [1]}, start()),
    "outside its freeze_rows": lambda: table_of(
        warm(so.chain(so.freeze_rows(optax.identity(), MASK), EXACT))
    ),
    "outside jit": lambda: jax.jit(so.take_changes)(WRAPPED["flags"].init(start())),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input(message):
    with pytest.raises((IndexError, TypeError, ValueError), match=message):
        BAD_CALLS[message]()
