"""Rows go to their owners: the results of one device, and the bytes of a few rows."""

import contextlib
import functools
import json
import math
import pathlib
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import sparse_optax as so
from benchmarks.contenders.scaling import delivered_bytes
from layouts import (
    CLIP,
    IDS,
    KINDS,
    LAYOUTS,
    ROWS,
    WIDTH,
    batches,
    each_kind,
    on_devices,
)
from sparse_optax._src.rows import exchange, split
from support import (
    ALL_OPTIMIZERS,
    BACKENDS,
    assert_close,
    assert_same_bits,
    in_turn,
    normal,
    on_backend,
)

pytestmark = pytest.mark.in_place


@pytest.fixture(autouse=True)
def _small_savings_count(monkeypatch):
    monkeypatch.setattr(split, "_LEAST_SAVING", 1)
    monkeypatch.setattr(split, "_LEAST_SAVING_ON_ACCELERATORS", 1)


def indexed(table, ids):
    """`table[ids]`, which on Explicit axes has to say how its result is sharded."""
    sharding = jax.typeof(ids).sharding
    return table.at[ids].get(
        out_sharding=sharding if sharding.mesh.explicit_axes else None
    )


def pairs(ids):
    return jnp.stack([ids, ids // 3], 1)


READS = {
    "lookup": so.lookup,
    "indexed": indexed,
    "twice": lambda t, ids: indexed(t, ids) * so.lookup(t, ids // 2),
    "cast": lambda t, ids: indexed(t.astype("bfloat16"), ids).astype("float32"),
    "summed": lambda t, ids: indexed(t, pairs(ids)).sum(1),
    "bags": lambda t, ids: so.embedding_bag(t, pairs(ids), combiner="mean"),
    "weighted": lambda t, ids: so.embedding_bag(
        t, pairs(ids), weights=1.0 + pairs(ids) % 3
    ),
}


def loss(read, table, ids):
    return jnp.sum(jnp.sin(READS[read](table, ids).astype("float32") + 1))


def with_train_state(tx, read="lookup"):
    def step(state, ids):
        grad = jax.grad(functools.partial(loss, read))(state.params, ids)
        return state.apply_gradients(grads=grad), None

    start = lambda table: so.TrainState.create(params=table, tx=tx)
    return start, so.jit(step), lambda state: state.to_dense()


def by_hand(tx, read="lookup"):
    def step(run, ids):
        grad = so.grad(functools.partial(loss, read), opt_state=run[1])(run[0], ids)
        return so.apply_gradients(tx, grad, run[1], run[0]), so.global_norm(grad)

    start = lambda table: (table, tx.init(table))
    return start, jax.jit(step, donate_argnums=0), lambda run: run


def from_a_sparse_grad(tx, row_dims=(ROWS,)):
    def step(run, ids):
        # Eighths have exact sums, in any order.
        values = (ids % 7 - 3)[:, None] / 8 * jnp.arange(1.0, WIDTH + 1)[None]
        grad = so.SparseGrad(ids, values, row_dims)
        if tx is None:
            return (run[0] + grad, None), None
        return so.apply_gradients(tx, grad, run[1], run[0]), None

    start = lambda table: (table, tx and tx.init(table))
    return start, jax.jit(step, donate_argnums=0), lambda run: run


def trained(way, layout=None, kind=None, dtype="float32", shape=(ROWS, WIDTH)):
    """The results after each kind of batch, and the compiled step."""
    (start, step, finish), norms = way, []
    context, as_table, as_batch = on_devices(layout, kind)
    table = as_table(np.asarray(normal(0, *shape, dtype=dtype)))
    with context:
        run = start(table)
        for ids in map(as_batch, batches()):
            run, norm = step(run, ids)
            norms.append(jax.device_get(norm))
        compiled = step.lower(run, ids).compile()
        if layout:
            so.assert_in_place(step, run, ids)
        return jax.device_get((finish(run), norms)), compiled


def assert_like_one_device(way, layout, kind, most=math.inf, **table):
    """`most` bounds the bytes that a device gets, in multiples of its batch's rows."""
    found, compiled = trained(way, layout, kind, **table)
    assert_close(found, trained(way, **table)[0], 1e-4)
    assert 0 < delivered_bytes(compiled) <= most * (IDS // 8 * WIDTH * 4)


# A gather would deliver 8 times a device's rows, and an exchange delivers 2 times.
ONE_EXCHANGE = 2.3


@pytest.mark.parametrize(("name", "kind"), in_turn(ALL_OPTIMIZERS, KINDS), ids=str)
def test_every_optimizer(name, kind):
    # Norms take an exchange each, and an adapted rate needs the whole update.
    counts = dict(wngrad=2, with_lars=3, adapt_learning_rate=math.inf)
    most = counts.get(name, 1) * ONE_EXCHANGE
    assert_like_one_device(
        from_a_sparse_grad(ALL_OPTIMIZERS[name]()), "rows", kind, most
    )


@pytest.mark.parametrize(
    ("read", "kind"),
    [("bags", AxisType.Auto), *in_turn(READS, [AxisType.Explicit])],
    ids=str,
)
def test_lookups_under_the_two_names(read, kind):
    tx = optax.chain(CLIP, optax.adamw(0.1, eps=1e-3))
    ids_per_row = 1 if read in ("lookup", "indexed", "cast") else 2
    most = 3 * ids_per_row * ONE_EXCHANGE  # the lookup, the norm and the step
    assert_like_one_device(with_train_state(tx, read), "rows", kind, most)


@pytest.mark.parametrize(
    ("read", "kind"), in_turn(["twice", "weighted"], KINDS), ids=str
)
def test_lookups_by_hand(read, kind):
    tx = so.chain(CLIP, so.exact.adamw(0.1, eps=1e-3))
    most = 4 * 2 * ONE_EXCHANGE  # with the norm that the step returns, on pairs of ids
    assert_like_one_device(by_hand(tx, read), "rows", kind, most)


@each_kind
@pytest.mark.parametrize("layout", [x for x in LAYOUTS if x != "rows"])
def test_every_layout(layout, kind):
    tx = so.chain(CLIP, so.rowwise_adagrad(0.1))
    assert_like_one_device(with_train_state(tx), layout, kind)


@each_kind
def test_micro_batches_in_a_scan(monkeypatch, kind):
    def read(table, ids):
        both = jnp.stack([ids, ids // 2])
        _, rows = jax.lax.scan(lambda _, x: (None, READS["bags"](table, x)), None, both)
        return rows

    monkeypatch.setitem(READS, "scanned", read)
    way = with_train_state(so.adagrad(0.1), "scanned")
    found, compiled = trained(way, "rows", kind)
    assert_close(found, trained(way)[0], 1e-4)
    assert "all-gather" not in compiled.as_text()


def test_accumulate_around_a_stock_optimizer_in_a_train_state():
    way = with_train_state(so.accumulate(optax.adagrad(0.1), 2, max_ids=IDS))
    assert "all-gather" not in trained(way, "rows", AxisType.Auto)[1].as_text()


@each_kind
def test_gates_and_frozen_rows(kind):
    inner = so.accumulate(so.adagrad(0.1), 2, max_ids=IDS)
    tx = so.freeze_rows(so.apply_if_finite(inner, 1), np.arange(ROWS) % 3 == 0)
    start, step, _ = by_hand(tx)
    # The order within the buffers of `accumulate` depends on the mesh.
    finish = lambda run: (run[0], run[1].inner_state.inner_state.inner_state)
    assert_like_one_device((start, step, finish), "rows", kind)


@each_kind
def test_a_skipped_step_needs_no_gather(kind):
    way = from_a_sparse_grad(so.apply_if_finite(so.adagrad(0.1), 1))
    assert_like_one_device(way, "rows", kind, 2 * ONE_EXCHANGE)
    start, step, _ = by_hand(so.apply_if_finite(so.adagrad(0.1), 1))
    context, as_table, as_batch = on_devices("rows", kind)
    table = np.ones((ROWS, WIDTH), "f")
    table[batches()[0][-1]] = np.inf
    with context:
        (new, state), _ = step(start(as_table(table)), as_batch(batches()[0]))
    np.testing.assert_array_equal(new, table)
    assert state.total_notfinite == 1


@pytest.mark.parametrize(
    ("every_k", "layout", "kind", "read"),
    [
        (2, "rows", AxisType.Auto, "lookup"),
        (3, "rows", AxisType.Explicit, "bags"),
        (3, "data_and_table", AxisType.Auto, "twice"),
        (2, "both_axes", AxisType.Explicit, "indexed"),
        (lambda step: 3 - step % 2, "batch_on_data", AxisType.Explicit, "lookup"),
    ],
)
def test_accumulate_keeps_its_buffers_split(monkeypatch, every_k, layout, kind, read):
    monkeypatch.setattr(split, "pays", lambda *_, **__: True)
    tx = so.accumulate(so.adam(0.1, eps=1e-3), every_k, max_ids=2 * IDS + 8)
    start, step, _ = by_hand(tx, read)
    way = start, step, lambda run: (run[0], run[1].inner_state)
    found, compiled = trained(way, layout, kind)
    assert_close(found, trained(way)[0], 1e-4)
    for shardings in compiled.input_shardings[0][0], compiled.output_shardings[0]:
        assert not shardings[1].values.is_fully_replicated


@each_kind
def test_accumulate_moves_to_and_from_a_mesh_between_micro_batches(kind):
    start, step, _ = by_hand(so.accumulate(so.adagrad(0.1), 2, max_ids=IDS))
    table = np.asarray(normal(0, ROWS, WIDTH))

    def final_table(layouts):
        run = start(jnp.asarray(table))
        for layout, ids in zip(layouts, batches(), strict=False):
            context, as_table, as_batch = on_devices(layout, kind)
            with context:
                like = start(as_table(table))
                put = lambda x, like: jax.device_put(x, like.sharding) if x.ndim else x
                run = jax.device_get(
                    step(jax.tree.map(put, run, like), as_batch(ids))[0]
                )
                if layout:
                    text = step.lower(like, as_batch(ids)).compile().as_text()
                    assert "collective-permute" in text and "all-gather" not in text
        return run[0]

    assert_close(final_table([None, "rows", "rows", None]), final_table([None] * 4))


@pytest.mark.parametrize(
    ("layout", "kind"),
    in_turn(["rows", "data_and_table", "replicated"], KINDS),
    ids=str,
)
@pytest.mark.parametrize("least_saving", [1, 2**20])
def test_explain_gives_the_bytes_of_the_compiled_step(
    monkeypatch, layout, kind, least_saving
):
    monkeypatch.setattr(split, "_LEAST_SAVING", least_saving)
    start, step, _ = with_train_state(optax.chain(CLIP, optax.adamw(0.1)))
    context, as_table, as_batch = on_devices(layout, kind)
    with context:
        given = start(as_table(np.ones((ROWS, WIDTH), "f"))), as_batch(batches()[0])
        report, compiled = so.explain(step, *given), step.lower(*given).compile()
    sizes = re.findall(r"(\S+) kB by (exchange|gathering)", report)
    assert ("exchange" in report) == ("all-to-all" in compiled.as_text())
    # XLA may gather the ids more than once.
    total = sum(1000 * float(size) for size, _ in sizes)
    assert total == pytest.approx(delivered_bytes(compiled), abs=2.2 * 4 * IDS)


@each_kind
def test_adding_a_gradient_to_a_stack_of_tables(kind):
    way, shape = from_a_sparse_grad(None, (24, ROWS // 24)), (24, ROWS // 24, WIDTH)
    assert_like_one_device(way, "rows", kind, ONE_EXCHANGE, shape=shape)


@pytest.mark.optimized
@pytest.mark.parametrize(("backend", "kind"), in_turn(BACKENDS, KINDS), ids=str)
def test_16_bits_are_rounded_as_on_one_device(backend, kind):
    way = lambda: from_a_sparse_grad(ALL_OPTIMIZERS["nesterov_sgd"]("float16"))
    with on_backend(backend):
        found, compiled = trained(way(), "rows", kind, "float16")
    assert "all-to-all" in compiled.as_text()
    assert_same_bits(found, trained(way(), dtype="float16")[0])


def test_a_run_repeats_bit_for_bit_and_keeps_copies_of_a_table_equal(monkeypatch):
    monkeypatch.setattr(split, "pays", lambda *_, **__: True)
    way = by_hand(so.adam(0.1))
    first, compiled = trained(way, "data_and_table", AxisType.Auto)
    assert "all-to-all" in compiled.as_text()
    assert_same_bits(trained(way, "data_and_table", AxisType.Auto)[0], first)
    assert_close(first, trained(way)[0], 1e-4)


def test_what_each_kind_of_batch_sends(monkeypatch):
    """Counts the elements that pass through all rounds, for each device."""
    sizes, swapped = [], exchange._Owners.swapped

    def counted(self, x):
        jax.debug.callback(lambda _: sizes.append(x.size), x)
        return swapped(self, x)

    monkeypatch.setattr(exchange._Owners, "swapped", counted)
    context, as_table, as_batch = on_devices("rows", AxisType.Explicit)
    tx, sent = so.sgd(0.1), []

    @jax.jit
    def step(table, ids):
        grad = so.SparseGrad(ids, so.lookup(table, ids), ROWS)
        return so.apply_gradients(tx, grad, tx.init(table), table)

    with context:
        for ids in batches():
            jax.block_until_ready(
                step(as_table(np.ones((ROWS, WIDTH), "f")), as_batch(ids))
            )
            jax.effects_barrier()
            sent.append(sum(sizes) / 8)
            sizes.clear()
    uniform, by_frequency, on_one_shard, equal, padding = sent
    assert uniform == equal == padding < by_frequency < on_one_shard
    assert on_one_shard <= 1.5 * 2 * IDS * (WIDTH + 1)  # what gathering sends


def test_on_64_devices_and_on_2():
    program = (
        "import json; from benchmarks.contenders import scaling as s; s.describe(); "
        "many, two = s.compiled_step(64), s.compiled_step(2); "
        "print(json.dumps([s.sizes(many), two.as_text()]))"
    )
    root = pathlib.Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", program], cwd=root)
    many, two = json.loads(output)
    assert 2 < many["delivered"] <= 5 and many["scratch"] <= 12
    assert "all-gather" in two and "all-to-all" not in two


def test_two_processes_get_the_result_of_one_device():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    script = pathlib.Path(__file__).with_name("one_of_two_processes.py")
    with contextlib.ExitStack() as stack:
        workers = []
        for number in range(2):
            command = [sys.executable, script, str(port), str(number)]
            workers.append(stack.enter_context(subprocess.Popen(command)))
            stack.callback(workers[-1].kill)
        assert [worker.wait(600) for worker in workers] == [0, 0]
