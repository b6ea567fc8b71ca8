"""Making, editing, saving and sharding a `TrainState` with an int8 table."""

import copy
import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization
from jax.sharding import AxisType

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
    plain_step,
    scratch,
    start,
    step,
    stored,
    trained,
)
from round_trips import through_flax, through_orbax
from support import assert_close, assert_same_bits, cpu_mesh, normal

each_tx = pytest.mark.parametrize("tx", [ADAGRAD, ADAMW], ids=["adagrad", "adamw"])
each_jit = pytest.mark.parametrize(
    "jit", [lambda f: f, jax.jit, so.jit], ids=["eager", "jax.jit", "so.jit"]
)
each_kind = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])


def coded_names(state):
    paths = (
        x
        for x, leaf in jax.tree.leaves_with_path(state)
        if jnp.result_type(leaf) == "int8"
    )
    return [jax.tree_util.keystr(x[1:-1], simple=True, separator="/") for x in paths]


_MODEL = dict(
    big=dict(embedding=np.ones((ROWS, 4), "f"), bias=np.ones((ROWS, 1), "f")),
    small=dict(embedding=np.ones((9, 4), "f")),
    dense=dict(kernel=np.ones((4, 4), "f"), bias=np.ones(4, "f")),
)


@pytest.mark.parametrize(
    ("storage", "names"),
    [
        (None, []),
        ("int8", ["big/embedding"]),
        (dict(big="int8", small=None), ["big/embedding"]),
        (dict(small=jnp.int8), ["small/embedding"]),
        (dict(dense=dict(kernel="int8")), ["dense/kernel"]),
    ],
)
def test_which_leaves_storage_means(storage, names):
    state = so.TrainState.create(params=_MODEL, tx=ADAMW, storage=storage)
    assert coded_names(state) == names
    assert_close(state.params, _MODEL)


@pytest.mark.parametrize(
    ("params", "storage", "words"),
    [
        (_MODEL, "int4", "'int8' or None"),
        (_MODEL, jnp.bfloat16, "'int8' or None"),
        (_MODEL, dict(bog="int8"), "at 'bog'"),
        (_MODEL, dict(dense="int8"), "none of them looks like a table"),
        (_MODEL, dict(dense=dict(bias="int8")), "only a matrix"),
        (np.ones((2, ROWS, 4), "f"), "int8", "only a matrix"),
        (np.ones((ROWS, 4), "i"), "int8", "only a matrix of floats"),
        (np.full((ROWS, 4), np.nan, "f"), "int8", "NaN or infinity"),
    ],
)
def test_bad_storage(params, storage, words):
    with pytest.raises(ValueError, match=words):
        so.TrainState.create(params=params, tx=ADAMW, storage=storage)


def test_a_quantized_table_is_not_a_parameter():
    params = dict(table=so.quantize(jnp.ones((ROWS, 4))))
    with pytest.raises(ValueError, match="dequantize"):
        so.TrainState.create(params=params, tx=ADAMW, storage="int8")


@each_jit
def test_the_first_table_is_that_of_quantize_and_serving_loses_nothing(jit):
    state = jit(lambda params: start(ADAGRAD, params))(first_params())
    small = so.quantize(first_params()["table"])
    assert_same_bits(stored(state)[:2], (small.codes, small.scales))
    state = trained(state, batches(2))
    small = so.quantize(state.params["table"])
    assert_same_bits(stored(state)[:2], (small.codes, small.scales))


def test_from_dense_turns_a_run_to_int8():
    floats = trained(so.TrainState.create(params=first_params(), tx=ADAMW), batches(2))
    state = as_float32(floats, storage="int8")
    assert coded_names(state) == ["table"]
    assert_within_codes(state.params["table"], floats.params["table"])
    assert_same_bits(state.opt_state, floats.opt_state)


def test_a_keyed_run_changes_its_storage():
    keyed, keys = dict(table=so.Keyed(jax.nn.initializers.ones)), so.as_keys([7, 9])
    old, rows = start(keyed=keyed).insert(dict(table=keys))
    new = as_float32(old, keyed=old.keyed, vocabularies=old.vocabularies)
    assert not coded_names(new)
    assert_same_bits(new.find(dict(table=keys)), rows)


WAYS = {
    "flax": through_flax,
    "orbax": lambda folder, x, like: through_orbax(
        folder, x, jax.eval_shape(lambda: like)
    ),
    "copy": lambda _, x, __: copy.deepcopy(x),
}


@each_tx
@pytest.mark.parametrize("way", WAYS)
def test_a_run_resumes_bit_for_bit(tx, way, tmp_path):
    state = trained(start(tx), batches(3))
    _ = state.params  # what was read before saving must not be shown after it
    restored = WAYS[way](tmp_path, state, start(tx))
    assert_same_bits(restored.params, state.params)
    ends = (trained(x, batches(6)[3:]) for x in (restored, state))
    assert_same_bits(*map(jax.tree.leaves, ends))


def test_checkpoints_of_another_storage_are_refused():
    states = start(), so.TrainState.create(params=first_params(), tx=ADAMW)
    for saved, target in states, states[::-1]:
        with pytest.raises(ValueError, match=r"'table'.*from_dense"):
            serialization.from_bytes(target, serialization.to_bytes(saved))


def test_averaging_the_leaves_is_refused():
    average = jax.tree.map(lambda a, b: (a + b) / 2, start(), start())
    with pytest.raises(ValueError, match=r"state\.replace"):
        _ = average.params


@each_tx
@each_jit
def test_rows_are_read_written_and_reset(tx, jit):
    state, ids = trained(start(tx), batches(2)), dict(table=jnp.array([0, 900]))
    stored(state)
    before, new = state.params["table"], normal(3, 2, WIDTH)
    rows = jit(lambda x: x.read_rows(ids))(state)
    assert_close(rows["params"]["table"], before[ids["table"]])
    state = jit(lambda x: x.reset_rows(ids, dict(table=new)))(state)
    assert_within_codes(state.params["table"][ids["table"]], new)
    state = jit(lambda x: x.write_rows(ids, rows))(state)
    assert_close(state.params["table"], before)


@each_tx
@each_jit
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_replacing_another_leaf_leaves_the_table_alone(tx, jit, dtype):
    state = trained(start(tx, first_params(dtype=dtype)), batches(2))
    before = stored(state)
    state = jit(lambda x: x.replace(params=x.params | dict(head=jnp.ones(WIDTH))))(
        state
    )
    assert_same_bits(stored(state)[:2], before[:2])
    assert (state.params["head"] == 1).all()


@each_tx
def test_a_table_is_replaced_or_resized(tx):
    state, new = trained(start(tx), batches(2)), normal(5, ROWS + 8, WIDTH)
    state.params["table"] = new[:ROWS]
    assert_within_codes(stored(state).dense(), new[:ROWS])
    state = state.resize(dict(table=-new)).replace(tables=dict(table=True, head=False))
    assert_within_codes(stored(state).dense(), new.at[ROWS:].multiply(-1))
    state = dataclasses.replace(state, step=7)
    assert coded_names(step(state, batches(1)[0])) == ["table"]
    with pytest.raises(ValueError, match="no such matrix"):
        start(tx).replace(params=dict(head=jnp.ones(WIDTH)))


def test_a_table_that_is_shown_in_16_bits_is_not_rounded_to_them():
    params = first_params(dtype="bfloat16")
    state = start(ADAGRAD, params | dict(other=params["table"]))
    before = stored(state)
    state = state.replace(params=state.params | dict(other=-params["table"]))
    state = state.resize(dict(table=jnp.zeros((ROWS + 1, WIDTH), "bfloat16")))
    assert_same_bits([x[:ROWS] for x in stored(state)[:2]], list(before[:2]))
    assert_within_codes(stored(state, "other").dense(), -params["table"])


@each_tx
def test_a_keyed_table_with_deltas(tx):
    keyed = dict(table=so.Keyed(jax.nn.initializers.constant(0.25)))
    state = start(so.track_changes(tx), keyed=keyed)

    @so.jit
    def keyed_step(state, keys):
        state, rows = state.insert(dict(table=keys))
        return plain_step(state, rows["table"])

    _, state = keyed_step(state, so.as_keys([1, 2])).take_delta()
    replica = copy.deepcopy(state)
    state, rows = keyed_step(state, so.as_keys([2, 3])).insert(
        dict(table=so.as_keys([4]))
    )
    state = state.remove(dict(table=so.as_keys([1])))
    delta, state = state.take_delta()
    assert_same_bits(*map(jax.tree.leaves, (replica.apply_delta(delta), state)))
    assert len(delta["params/table/codes"]) == (4 if tx is ADAGRAD else ROWS)
    assert_close(state.params["table"][rows["table"]], jnp.full((1, WIDTH), 0.25))
    assert not state.params["table"][-1].any()


def test_an_nnx_model():
    graph, params = nnx.split(nnx.Embed(ROWS, WIDTH, rngs=nnx.Rngs(0)))
    state, ids = start(ADAMW, params), jnp.array([1, 5])
    loss = lambda params: jnp.sin(nnx.merge(graph, params)(ids)).sum()
    own_step = so.jit(lambda x: x.apply_gradients(grads=jax.grad(loss)(x.params)))
    twin, state = own_step(as_float32(state)), own_step(state)
    assert len(coded_names(state)) == 1
    assert_within_codes(*jax.tree.leaves((state.params, twin.params)))


def _placed(mesh, spec, rows):
    put = lambda x, spec: jax.device_put(x, jax.NamedSharding(mesh, spec))
    return jax.tree.map(put, first_params(rows), dict(table=spec, head=jax.P()))


@pytest.mark.in_place
@each_tx
@each_kind
@pytest.mark.parametrize("spec", [jax.P("x"), jax.P(), jax.P(None, "x")], ids=str)
def test_on_a_mesh_a_step_is_that_of_one_device(tx, kind, spec):
    rows, mesh = 2**17, cpu_mesh(kind, x=4)
    ids = np.random.default_rng(0).integers(rows, size=(3, 256), dtype=np.int32)
    fun = lambda state, ids: state.apply_gradients(
        grads=jax.grad(lambda p: jnp.sin(so.lookup(p["table"], ids)).sum())(
            state.params
        )
    )
    expected = stored(trained(start(tx, first_params(rows)), ids, so.jit(fun)))
    with jax.set_mesh(mesh):
        state = start(tx, _placed(mesh, spec, rows))
        ids = [
            jax.device_put(x, jax.P("x" if spec == jax.P("x") else None)) for x in ids
        ]
        state = trained(state, ids, so.jit(fun))
        assert scratch(fun, state, ids[0]) < rows * WIDTH // 8
        table = state.params["table"]
        assert table.sharding.is_equivalent_to(jax.NamedSharding(mesh, spec), 2)
        found = stored(state)
    # The random bits are the same, so only an error of float32 can change a code.
    assert (found.codes != expected.codes).sum() <= 0.002 * 3 * 256 * WIDTH
    assert_within_codes(found.dense(), expected.dense(), 2)


@pytest.mark.in_place
@each_tx
def test_data_parallel_in_a_shard_map(tx):
    mesh, ids = cpu_mesh(AxisType.Auto, x=4), batches(1, 2**17)[0]
    mapped = jax.shard_map(
        plain_step, mesh=mesh, in_specs=(jax.P(), jax.P("x")), out_specs=jax.P()
    )
    state = start(tx, _placed(mesh, jax.P(), 2**17))
    twin = so.jit(mapped)(as_float32(state), ids)
    assert scratch(mapped, state, ids) < 2**17 * WIDTH // 8
    assert_within_codes(
        so.jit(mapped)(state, ids).params["table"], twin.params["table"]
    )


@each_tx
def test_shardings_from_flax_boxes(tx):
    mesh, ids = cpu_mesh(AxisType.Auto, x=4), jnp.array([1, 900])
    init = nn.with_partitioning(nn.initializers.normal(1.0), ("x", None))
    model = nn.Embed(ROWS, WIDTH, embedding_init=init)
    create = lambda: start(tx, model.init(jax.random.key(0), ids))
    shardings = nn.get_sharding(jax.eval_shape(create), mesh)

    def own_step(state):
        grads = jax.grad(lambda params: model.apply(params, ids).sum())(state.params)
        return jax.lax.with_sharding_constraint(
            state.apply_gradients(grads=grads), shardings
        )

    state = jax.jit(create, out_shardings=shardings)()
    own_step = so.jit(own_step, in_shardings=(shardings,), out_shardings=shardings)
    state = own_step(state)
    by_row = [x for x in jax.tree.leaves(state) if x.shape[:1] == (ROWS,)]
    assert {len(x.addressable_shards[0].data) for x in by_row} == {ROWS // 4}
    assert len(coded_names(state)) == 1
