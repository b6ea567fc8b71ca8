"""`as_keys`, and a `Vocabulary` held to a Python dictionary."""

import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType

import sparse_optax as so
from sparse_optax._src.keys import key_index
from support import (
    BACKENDS,
    CPU_BACKENDS,
    assert_same_bits,
    cpu_mesh,
    in_turn,
    on_backend,
)

POOLS = {
    "random": lambda rng, n: rng.integers(-(2**63), 2**63 - 1, n).tolist(),
    "high bits": lambda _, n: [i << 44 for i in range(n)],
    "sequential": lambda _, n: list(range(-n // 2, n // 2)),
    "text": lambda rng, n: [
        "".join(map(chr, rng.integers(0, 0x110000, i % 4))) + "\0" * (i // 4)
        for i in range(n)
    ],
}


def inserter():
    return jax.jit(lambda v, keys: v.insert(keys, return_evicted=True))


def as_ints(keys):
    return so.from_keys(keys).tolist()


def batches(pool, size, steps=12):
    rng = np.random.default_rng(0)
    pool = [None, *POOLS[pool](rng, 300)]
    for step in range(steps):
        reach = min(len(pool), 20 * (step + 1) ** 2)
        yield so.as_keys([pool[i] for i in rng.integers(0, reach, size)])


def checked_step(held, keys, rows, fresh, evicted, vocabulary):
    """Follows one insertion in the dictionary `held`."""
    batch, capacity = set(keys) - {None}, vocabulary.capacity
    for key, row, new, old in zip(keys, rows, fresh, evicted, strict=True):
        if new >= 0:
            assert key is not None and key not in held and old not in batch
            assert new == (len(held) if old is None else held.pop(old)) < capacity
            assert old is None or len(held) == capacity - 1
            held[key] = new
        assert row == held.get(key, -1) and (old is None or new >= 0)
    assert len(set(held.values())) == len(held) == vocabulary.size
    if batch - held.keys() and vocabulary.min_count == 1:
        assert len(held) == capacity
        assert vocabulary.eviction is None or held.keys() <= batch


@pytest.mark.parametrize("eviction", ["lru", "lfu", None])
@pytest.mark.parametrize(
    ("pool", "capacity", "size", "min_count"),
    [
        ("random", 100, 40, 1),
        ("high bits", 33, 120, 1),
        ("sequential", 100, 40, 3),
        ("text", 1, 3, 1),
        ("text", 100, 40, 1),
    ],
)
def test_against_a_dictionary(pool, capacity, size, min_count, eviction):
    runs = []
    for backend in CPU_BACKENDS:
        vocabulary = so.Vocabulary.create(capacity, eviction, min_count)
        held, seen, insert, run = {}, set(), inserter(), []
        with on_backend(backend):
            for keys in batches(pool, size):
                vocabulary, rows, fresh, evicted = result = insert(vocabulary, keys)
                lists = as_ints(keys), rows.tolist(), fresh.tolist(), as_ints(evicted)
                checked_step(held, *lists, vocabulary)
                seen.update(lists[0])
                run.append(result)
            found = vocabulary.find(so.as_keys(list(seen)))
        assert found.tolist() == [held.get(key, -1) for key in seen]
        by_row = as_ints(vocabulary.keys_at(np.arange(-1, capacity)))
        assert by_row == [None, *sorted(held, key=held.get)] + [None] * (
            capacity - len(held)
        )
        assert held and (min_count > 1 or len(held) == capacity)
        runs.append(run)
    assert_same_bits(runs[0], runs[-1])


@pytest.mark.parametrize("eviction", ["lru", "lfu"])
def test_back_ends_agree_on_large_batches_and_when_the_clock_wraps(eviction):
    def run(backend):
        rng, insert = np.random.default_rng(0), inserter()
        vocabulary = so.Vocabulary.create(5003, eviction)
        vocabulary = jax.tree.map(
            lambda x: x.at[1].set(np.uint32(2**32 - 3)) if x.size == 3 else x,
            vocabulary,
        )
        with on_backend(backend):
            for _ in range(6):
                raw = np.where(
                    rng.random(70_000) < 0.95, 7, rng.integers(0, 20_000, 70_000)
                )
                vocabulary, *results = insert(vocabulary, so.as_keys(raw))
        assert np.any(results[2])
        return vocabulary, results

    assert_same_bits(run(CPU_BACKENDS[0]), run("xla"))


@pytest.mark.parametrize(
    ("eviction", "min_count", "capacity", "usual_chain"),
    [("lfu", 2, 300, 3), ("lru", 1, 300, 4), ("lfu", 1, 70, 10), (None, 2, 300, 2)],
)
def test_a_gpu_s_second_go_makes_up_for_any_loop_that_was_cut_short(
    eviction, min_count, capacity, usual_chain, monkeypatch
):
    def run(backend):
        rng, insert = np.random.default_rng(0), inserter()
        vocabulary, run = so.Vocabulary.create(capacity, eviction, min_count), []
        with on_backend(backend):
            for _ in range(150):
                raw = rng.integers(0, 2 * capacity, 40)
                keys = so.as_keys(np.ma.array(raw, mask=rng.random(40) < rng.random()))
                vocabulary, *results = insert(vocabulary, keys)
                run.append((vocabulary, results))
            return run, vocabulary.find(so.as_keys(np.arange(2 * capacity)))

    expected = run(CPU_BACKENDS[0])
    monkeypatch.setattr(key_index, "_LONGEST_USUAL_CHAIN", usual_chain)
    jax.clear_caches()
    assert_same_bits(run("accelerator"), expected)
    jax.clear_caches()


def test_a_gpu_waits_once():
    vocabulary, keys = so.Vocabulary.create(99, min_count=2), so.as_keys(np.arange(9))
    with on_backend("xla"):
        lowered = inserter().trace(vocabulary, keys).lower(lowering_platforms=("cuda",))
    (main, *_) = lowered.compiler_ir().body.operations
    loops = [x for x in main.body.blocks[0].operations if x.name == "stablehlo.while"]
    assert len(loops) == 1


@pytest.mark.parametrize(("eviction", "kept"), [("lru", "recent"), ("lfu", "frequent")])
def test_each_policy_keeps_its_keys(eviction, kept):
    groups = dict(frequent=np.arange(500), recent=np.arange(500, 1000))
    vocabulary = so.Vocabulary.create(1000, eviction)
    for raw in np.tile(groups["frequent"], 3), groups["recent"], np.arange(1000, 1300):
        vocabulary, rows, _ = vocabulary.insert(so.as_keys(raw))
        assert rows.min() >= 0
    left = {
        k: int((vocabulary.find(so.as_keys(x)) >= 0).sum()) for k, x in groups.items()
    }
    assert left.pop(kept) == 500 and list(left.values()) == [200]


def share_of_new_rows(eviction, raw):
    """For each batch of `raw`, the share of its keys that are given a row."""

    def step(vocabulary, keys):
        vocabulary, _, fresh = vocabulary.insert(keys)
        return vocabulary, jnp.mean(fresh >= 0)

    vocabulary = so.Vocabulary.create(400, eviction)
    return np.asarray(jax.lax.scan(step, vocabulary, so.as_keys(raw))[1])


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_lfu_lets_go_of_the_keys_of_yesterday(backend):
    days = np.random.default_rng(0).integers(0, 300, (3, 400, 32))
    days += 300 * np.arange(3)[:, None, None]
    with on_backend(backend):
        shares = share_of_new_rows("lfu", days.reshape(-1, 32)).reshape(3, -1)
    assert shares[:, 200:].max() == 0


def test_lfu_keeps_live_keys_through_a_flood_that_lru_does_not():
    live = np.random.default_rng(0).integers(0, 300, (600, 16))
    raw = np.hstack([live, 300 + np.arange(live.size).reshape(live.shape)])
    lost = {x: 2 * share_of_new_rows(x, raw)[300:].mean() - 1 for x in ("lru", "lfu")}
    assert lost["lfu"] < 0.1 and lost["lru"] > 0.4


def test_min_count_admits_on_time_and_keeps_out_a_flood():
    vocabulary, insert = so.Vocabulary.create(2000, min_count=3), inserter()
    shares = []
    for _ in range(3):
        vocabulary, rows, *_ = insert(vocabulary, so.as_keys(np.arange(500)))
        shares.append(np.mean(rows >= 0))
    assert shares[0] < 0.01 and shares[1] < 0.1 and shares[2] == 1
    for step in range(1, 200):
        once = np.arange(500) + step * 500
        once[:3] = -step
        vocabulary, rows, *_ = insert(vocabulary, so.as_keys(once))
        assert rows[0] >= 0 and np.mean(rows[3:] >= 0) < 0.1


def test_frequent_keys_get_rows_in_a_flood():
    vocabulary, insert = so.Vocabulary.create(10_000, min_count=10), inserter()
    for step in range(30):
        raw = np.r_[-np.arange(1, 21), np.arange(4076) + step * 4076]
        vocabulary, rows, *_ = insert(vocabulary, so.as_keys(raw))
    assert rows[:20].min() >= 0 and vocabulary.size < 50


@pytest.mark.parametrize("min_count", [1, 2])
def test_at_most_24_bytes_a_slot(min_count):
    arrays = jax.tree.leaves(so.Vocabulary.create(1000, min_count=min_count))
    assert sum(x.nbytes for x in arrays) <= 24_000


def test_it_resumes_from_orbax_bit_for_bit(tmp_path):
    start = lambda: so.Vocabulary.create(50, "lfu", min_count=2)
    (*early, last), vocabulary = batches("random", 40), start()
    for keys in early:
        vocabulary = vocabulary.insert(keys)[0]
    with ocp.StandardCheckpointer() as orbax:
        orbax.save(tmp_path / "saved", vocabulary)
        orbax.wait_until_finished()
        restored = orbax.restore(tmp_path / "saved", start())
    assert_same_bits(restored.insert(last), vocabulary.insert(last))


def test_it_grows_with_its_table():
    tx, old, new = so.adagrad(0.1), np.arange(60) << 33, -np.arange(1, 71)
    vocabulary = so.Vocabulary.create(30)
    for raw in old.reshape(3, 20):
        vocabulary = vocabulary.insert(so.as_keys(raw))[0]
    table, rows = jnp.arange(30.0), vocabulary.find(so.as_keys(old))
    larger, _ = so.resize(tx, table, tx.init(table), jnp.zeros(100))
    vocabulary, added, _ = vocabulary.grow(100).insert(so.as_keys(new))
    assert added.tolist() == list(range(30, 100))
    now = so.lookup(larger, vocabulary.find(so.as_keys(old)))
    assert_same_bits(now, so.lookup(table, rows))


@pytest.mark.in_place
@pytest.mark.parametrize(
    ("backend", "min_count"), [(BACKENDS[0], 1), *in_turn(BACKENDS, [2])]
)
def test_a_training_step_is_in_place(backend, min_count):
    tx, table = so.rowwise_adagrad(0.1), jnp.ones((5000, 8))

    def step(vocabulary, table, state, keys):
        vocabulary, rows, fresh = vocabulary.insert(keys)
        table, state = so.reset_rows(tx, table, state, fresh, 0.5)
        grad = so.grad(lambda t: jnp.sum(so.lookup(t, rows) ** 2))(table)
        return vocabulary, *so.apply_gradients(tx, grad, state, table)

    vocabulary = so.Vocabulary.create(5000, min_count=min_count)
    given = vocabulary, table, tx.init(table), so.as_keys(np.arange(64).reshape(8, 8))
    with on_backend(backend):
        so.assert_in_place(jax.jit(step, donate_argnums=(0, 1, 2)), *given)
        with pytest.raises(AssertionError, match=r"slots.*not donated"):
            so.assert_in_place(jax.jit(step, donate_argnums=(1, 2)), *given)


@pytest.mark.in_place
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("tx", [so.rowwise_adagrad(0.1), so.exact.adamw(0.1)])
def test_what_is_read_before_a_write_costs_no_copy(backend, tx):
    def step(vocabulary, table, state, keys, arriving):
        known = vocabulary.find(keys[::-1] + 1)
        metrics = so.lookup(table, known) * 2, so.embedding_bag(table, known)
        first = vocabulary.keys_at(jnp.arange(4))
        vocabulary, rows, fresh = vocabulary.insert(keys)
        leaving = jax.tree.map(jnp.negative, so.read_rows(tx, table, state, fresh))
        table, state = so.write_rows(tx, table, state, fresh, arriving)
        written = so.read_rows(tx, table, state, rows)
        table, state = so.reset_rows(tx, table, state, fresh + 1, 0.0)
        return vocabulary, table, state, metrics, first, leaving, written

    table, keys = jnp.ones((5000, 8)), so.as_keys(np.arange(64))
    arriving = so.read_rows(tx, table, tx.init(table), np.arange(64))
    given = so.Vocabulary.create(5000), table, tx.init(table), keys, arriving
    with on_backend(backend), jax.checking_leaks():
        so.assert_in_place(jax.jit(step, donate_argnums=(0, 1, 2)), *given)


def test_devices_may_not_insert_keys_of_their_own():
    mesh, vocabulary = cpu_mesh(batch=4), so.Vocabulary.create(9)
    insert = jax.shard_map(
        inserter(), in_specs=(jax.P(), jax.P("batch")), out_specs=jax.P()
    )
    with jax.set_mesh(mesh), pytest.raises(ValueError, match="before the shard_map"):
        keys = jax.device_put(so.as_keys(np.arange(4)), jax.P("batch"))
        insert(jax.device_put(vocabulary, jax.P()), keys)


@pytest.mark.parametrize(
    "form", ["vmap", "export", "x64", AxisType.Auto, AxisType.Explicit]
)
def test_under_transformations(form):
    vocabulary, keys = (
        so.Vocabulary.create(5, min_count=2),
        so.as_keys(np.arange(16) % 7),
    )
    insert, expected = inserter(), inserter()(vocabulary, keys)
    if form == "vmap":
        batched = jax.vmap(insert, (None, 0))(vocabulary, np.stack([keys * 0, keys]))
        result = jax.tree.map(lambda x: x[1], batched)
    elif form == "export":
        result = jax.export.export(insert)(vocabulary, keys).call(vocabulary, keys)
    elif form == "x64":
        with jax.enable_x64(), on_backend("xla"):
            result = insert(vocabulary, keys)
    else:
        with jax.set_mesh(cpu_mesh(form, batch=4)):
            on_all = jax.device_put(vocabulary, jax.P())
            result = insert(on_all, jax.device_put(keys, jax.P("batch")))
    assert_same_bits(result, expected)


def test_no_keys_and_one_key():
    vocabulary, rows, _ = so.Vocabulary.create(3, min_count=2).insert(so.as_keys([]))
    assert rows.shape == vocabulary.find(so.as_keys([])).shape == (0,)
    assert so.Vocabulary.create(3).insert(so.as_keys("a"))[1].tolist() == 0


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32", "int64", "uint64"])
def test_integers_are_kept_whole(dtype):
    ends = [np.iinfo(dtype).min, np.iinfo(dtype).max]
    keys = jax.jit(lambda x: x)(so.as_keys(np.array(ends, dtype)))
    assert_same_bits(keys, so.as_keys(ends))
    assert [x % 2**64 for x in as_ints(keys)] == [x % 2**64 for x in ends]


def test_text_has_a_fixed_hash_in_every_container():
    digest = hashlib.blake2b("é".encode(), digest_size=8).digest()
    expected = [int.from_bytes(digest, "little", signed=True)]
    for x in ["é"], ["é".encode()], np.array(["é"]), np.array(["é"], object):
        assert as_ints(so.as_keys(x)) == expected
    assert as_ints(so.as_keys([2**60 + 1, None, "é"])) == [2**60 + 1, None, *expected]
    masked = np.ma.masked_equal([3, 0], 0)
    assert as_ints(so.as_keys(masked)) == as_ints(so.as_keys([masked]))[0] == [3, None]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: so.as_keys(jnp.arange(3)), "cut to 32 bits"),
        (lambda: so.as_keys([1.0]), "Floats"),
        (lambda: so.as_keys(np.zeros(2)), "Floats"),
        (lambda: so.as_keys([2**64]), "more than 64 bits"),
        (lambda: jax.jit(so.as_keys)(np.arange(3)), "outside"),
        (lambda: so.Vocabulary.create(9).insert(np.arange(3)), "as_keys"),
        (lambda: so.Vocabulary.create(9).find(np.uint32([[5, 6, 7]])), "as_keys"),
        (lambda: so.Vocabulary.create(0), "capacity"),
        (lambda: so.Vocabulary.create(9).grow(8), "from 9"),
        (lambda: so.Vocabulary.create(9, "LRU"), "'lru'"),
        (lambda: so.Vocabulary.create(9, min_count=256), "255"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
