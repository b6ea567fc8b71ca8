"""Keyed tables on meshes, in checkpoints and deltas, and in exported programs."""

import contextlib
import itertools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import sparse_optax as so
from keyed_runs import (
    ADAMW,
    INIT,
    ROWS,
    WIDTH,
    counts,
    keys_of,
    loss,
    start,
    step,
    stream,
    trained,
)
from round_trips import through_flax, through_orbax
from sparse_optax._src.inspection import hlo
from support import assert_close, assert_same_bits, cpu_mesh

KINDS = AxisType.Auto, AxisType.Explicit
LAZY = so.rowwise_adagrad(0.1)


def on_mesh(kind, devices=4):
    """A context, and a function that splits the first axis of a tree's arrays."""
    mesh = cpu_mesh(kind, devices=devices)
    context = jax.set_mesh(mesh) if mesh.explicit_axes else contextlib.nullcontext()
    return context, lambda x: jax.device_put(
        x, jax.NamedSharding(mesh, jax.P("devices"))
    )


@pytest.mark.parametrize("through", [through_orbax, through_flax])
def test_a_state_resumes_bit_for_bit_and_only_with_its_policy(through, tmp_path):
    batches, policy = stream(0, 16), dict(eviction="lfu", min_count=2)
    state = trained(start(**policy), batches[:12]).remove(batches[0])
    restored = through(tmp_path, state, start(**policy))
    for other in dict(min_count=2), dict(eviction="lfu", min_count=3):
        with pytest.raises(ValueError, match=r"eviction_l.u_min_count"):
            through(tmp_path, state, start(**other))
    with pytest.raises(ValueError, match=r"vocabularies|keyed tables"):
        through(tmp_path, state, so.TrainState.create(params=state.params, tx=ADAMW))
    assert_same_bits(trained(restored, batches[12:]), trained(state, batches[12:]))


def test_flax_saves_a_state_that_has_a_bare_vocabulary():
    class State(so.TrainState):
        vocabulary: so.Vocabulary

    make = lambda x: State.create(params=jnp.ones((9, 2)), tx=ADAMW, vocabulary=x)
    full = so.Vocabulary.create(9, min_count=2).insert(so.as_keys([4, 4, 5]))[0]
    restored = through_flax(
        None, make(full), make(so.Vocabulary.create(9, min_count=2))
    )
    assert_same_bits(restored.vocabulary, full)


@pytest.mark.in_place
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_run_moves_to_a_mesh_and_spreads_its_keys(kind, tmp_path):
    batches = stream(0, 8)
    state, (context, place) = trained(start(LAZY), batches[:4]), on_mesh(kind)
    with context:
        _, first = start(LAZY, place=place).insert(place(keys_of(np.arange(64))))
        moved = through_orbax(
            tmp_path, state, step(start(LAZY, place=place), place(batches[0]))[0]
        )
        moved = trained(moved.remove(batches[0]), map(place, batches[4:]))
        so.assert_in_place(step, moved, place(batches[0]))
        assert not moved.params["table"].sharding.is_fully_replicated
        moved = jax.device_get(moved)
    assert abs(np.bincount(np.asarray(first["table"]) // (ROWS // 4)) - 16).max() <= 2
    state = trained(state.remove(batches[0]), batches[4:])
    assert_same_bits(moved.vocabularies, state.vocabularies)
    assert_close(moved.params, state.params, 1e-4)


@pytest.mark.in_place
@pytest.mark.parametrize(("kind", "tx"), list(zip(KINDS, [ADAMW, LAZY], strict=True)))
def test_keys_add_one_collective_for_all_tables(kind, tx):
    def count(keyed):
        @so.jit
        def step(state, batch):
            state, rows = state.insert(batch) if keyed else (state, batch)
            read = lambda tables: jnp.concatenate(list(map(so.lookup, tables, rows)), 1)
            grads = jax.grad(lambda x: jnp.tanh(read(x).sum(1)).sum())(state.params)
            return state.apply_gradients(grads=grads)

        tables = [place(np.ones((8 * ROWS, WIDTH), "f")) for _ in range(5)]
        state = so.TrainState.create(params=tables, tx=tx, keyed=keyed)
        batch = so.as_keys(np.arange(256)) if keyed else np.arange(256, dtype="i4")
        program = step.lower(state, place([batch] * 5)).compile().as_text()
        return sum(
            x.is_collective for body in hlo.parse(program).values() for x in body
        )

    context, place = on_mesh(kind)
    with context:
        plain = count(None)
        assert 0 < plain < count([so.Keyed(INIT)] * 5) <= 1.5 * plain


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_step_does_not_gather_the_mask_of_frozen_rows(kind):
    context, place = on_mesh(kind)
    with context:
        tx = so.freeze_rows(LAZY, dict(table=np.arange(ROWS) < 32))
        state, (keys,) = start(tx, place=place), place(stream(0, 1))
        program = hlo.parse(step.lower(state, keys).compile().as_text())
        assert step(state, keys)[1]["table"].astype("u4").min() >= 32
    sent = (x.shapes for body in program.values() for x in body if x.is_collective)
    assert {(ROWS,), (ROWS - 1,)}.isdisjoint(itertools.chain(*sent))


@pytest.mark.filterwarnings("ignore::sparse_optax.DenseGradientWarning")
@pytest.mark.parametrize("how", ["pmap", "shard_map"])
def test_replicas_share_their_keys(how):
    def replica(state, keys):
        state, rows = state.insert(keys)
        grads = jax.grad(loss)(state.params, rows)
        grads = jax.lax.psum(grads, "devices") if how == "pmap" else grads
        return state.apply_gradients(grads=grads), rows

    (keys,), devices = stream(0, 1), jax.devices("cpu")[:4]
    if how == "pmap":
        copies = jax.tree.map(lambda x: np.stack([x] * 4), start())
        split = dict(table=keys["table"].reshape(4, -1, 3))
        copies, rows = jax.pmap(replica, "devices", devices=devices)(copies, split)
        state = jax.tree.map(lambda x: np.asarray(x)[3], copies)
    else:
        specs, mesh = (jax.P(), jax.P("devices")), cpu_mesh(AxisType.Auto, devices=4)
        mapped = jax.shard_map(replica, mesh=mesh, in_specs=specs, out_specs=specs)
        state, rows = so.jit(mapped)(start(), keys)
    expected, expected_rows = step(start(), keys)
    np.testing.assert_array_equal(np.ravel(rows["table"]), expected_rows["table"])
    assert_same_bits(state.vocabularies, expected.vocabularies)
    assert_close(state.params, expected.params, 1e-4)


@pytest.mark.filterwarnings("ignore::sparse_optax.DenseGradientWarning")
def test_keys_that_replicas_have_in_common_count_once():
    insert = lambda keys: start(min_count=2).insert(keys)[1]["table"]
    keys = keys_of([[1, 2], [1, 2], [2, 3], [2, 3]])
    rows = jax.pmap(insert, devices=jax.devices("cpu")[:4])(keys)
    assert (rows == ROWS - 1).tolist() == [[True, False]] * 2 + [[False, True]] * 2


def test_a_bare_vocabulary_refuses_a_pmap():
    insert = lambda keys: so.Vocabulary.create(9).insert(keys)[1]
    with pytest.raises(ValueError, match="rows would clash"):
        jax.pmap(insert, devices=jax.devices("cpu")[:2])(so.as_keys([[1], [2]]))


TRACKED = {
    "lazy": so.adam(0.1),
    "frozen": so.freeze_rows(so.adam(0.1), dict(table=np.arange(ROWS) < 32)),
    "waiting": ADAMW,
    "exact": so.exact.adamw(0.1),
    "accumulate": so.accumulate(so.adagrad(0.1), 2, max_ids=dict(table=256, bias=0)),
}


@pytest.mark.parametrize("name", TRACKED)
def test_deltas_rebuild_the_state_bit_for_bit(name, tmp_path):
    tx, batches = so.track_changes(TRACKED[name]), stream(0, 14)
    state = trained(start(tx), batches[:6])
    restored, deltas = through_flax(None, state, start(tx)), []
    changes = (
        lambda x: trained(x, batches[6:9]),
        lambda x: x,
        lambda x: x.replace(params=x.params | dict(table=2 * x.params["table"])),
        lambda x: x.insert(batches[9])[0].remove(batches[7]),
        lambda x: trained(
            x.resize(dict(table=jnp.ones((2 * ROWS, WIDTH)))), batches[10:11]
        ),
        lambda x: trained(x, batches[11:12]),
    )
    for change in changes:
        delta, state = change(state).take_delta()
        deltas.append(through_orbax(tmp_path, delta, None))
    with pytest.raises(ValueError, match="apply every later delta in order"):
        restored.apply_delta(deltas[1])
    for delta in deltas:
        restored = restored.apply_delta(delta)
    with pytest.raises(ValueError, match="Apply every later delta in order"):
        restored.apply_delta(deltas[0])
    assert_same_bits(restored, state)
    assert_same_bits(trained(restored, batches[12:]), trained(state, batches[12:]))


def test_a_delta_holds_only_the_changed_rows_and_keys():
    state = trained(start(so.track_changes(so.adam(0.1)), rows=50_000), stream(0, 4))
    _, state = state.take_delta()
    delta, state = trained(state, [keys_of(np.arange(256) % 10)]).take_delta()
    assert max(np.shape(x)[:1] for x in delta.values()) == (10,)
    assert counts(state)["size"] > 500
    with pytest.raises(ValueError, match="another kind of state"):
        start(so.track_changes(so.adam(0.1)), eviction="lfu").apply_delta(delta)
    with pytest.raises(ValueError, match="track_changes"):
        start().take_delta()
    with pytest.raises(ValueError, match="outside jit"):
        so.jit(lambda state: state.take_delta()[1])(state)


def test_a_delta_with_bfloat16_and_a_random_key_goes_through_numpy(tmp_path):
    class State(so.TrainState):
        rng: jax.Array

    params, tx = jnp.ones((ROWS, 2), "bfloat16"), so.track_changes(so.sgd(1.0))
    base = State.create(
        params=params, tx=tx, rng=jax.random.key(0), keyed=so.Keyed(INIT)
    )
    delta, state = (
        base.insert(so.as_keys([7]))[0].replace(rng=jax.random.key(1)).take_delta()
    )
    np.savez(tmp_path / "delta", **delta)
    restored = base.apply_delta(np.load(tmp_path / "delta.npz"))
    assert_same_bits(restored.params, state.params)
    assert restored.rng == state.rng


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_table_that_grows_stays_sharded(kind):
    context, place = on_mesh(kind)
    with context:
        state = start(place=place)
    grown = state.resize(dict(table=jnp.ones((2 * ROWS, WIDTH))))
    assert grown.params["table"].sharding.shard_shape((2 * ROWS, WIDTH))[0] == ROWS // 2


def test_deltas_of_a_sharded_table_without_keys():
    (context, place), tx = (
        on_mesh(AxisType.Explicit),
        so.track_changes(optax.adagrad(0.1)),
    )
    with context:
        make = lambda: so.TrainState.create(
            params=place(np.ones((ROWS, 2), "f")), tx=tx
        )
        grad = so.SparseGrad([3, ROWS - 1], jnp.ones((2, 2)), ROWS)
        _, base = make().take_delta()
        delta, state = base.apply_gradients(grads=grad).take_delta()
        restored = base.apply_delta(delta)
        assert len(delta["params"]) == 2
        assert restored.params.sharding.is_equivalent_to(state.params.sharding, 2)
        assert_same_bits(restored.to_dense(), state.to_dense())


def test_vocabularies_are_exported_with_a_symbolic_batch(tmp_path):
    (keys,) = stream(0, 1)
    own = trained(start(), [keys]).vocabularies["table"]
    bare = so.Vocabulary.create(99, None, 2).insert(np.tile(keys["table"][:9], (2, 1)))[
        0
    ]
    find = lambda vocabularies, keys: jnp.stack([x.find(keys) for x in vocabularies])
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), "uint32")
    exported = jax.export.export(jax.jit(find))((own, bare), batch)
    (tmp_path / "find").write_bytes(exported.serialize())
    np.savez(tmp_path / "arrays", *jax.tree.leaves((own, bare)), keys["table"][:20])
    program = (
        "import jax, numpy as np, sparse_optax; "
        "f = jax.export.deserialize(bytearray(open('find', 'rb').read())); "
        "args, _ = f.in_tree.unflatten(np.load('arrays.npz').values()); "
        "np.save('rows', f.call(*args))"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    expected = find((own, bare), keys["table"][:20])
    np.testing.assert_array_equal(np.load(tmp_path / "rows.npy"), expected)
    assert (expected[1] >= 0).sum() == 8
