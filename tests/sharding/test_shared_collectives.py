"""The tables of a step travel together, and get the results that they would alone."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import sparse_optax as so
from layouts import CLIP, IDS, KINDS, ROWS, batches, each_kind, on_devices
from sparse_optax._src.inspection import hlo
from sparse_optax._src.rows import split
from support import assert_close, cpu_mesh, normal

pytestmark = pytest.mark.in_place
AUTO, EXPLICIT = KINDS
ADAMW = optax.chain(CLIP, optax.adamw(0.1, eps=1e-3))


@pytest.fixture
def way(request, monkeypatch):
    """Batches this small are gathered, unless any saving counts."""
    if request.param == "all-to-all":
        monkeypatch.setattr(split, "_LEAST_SAVING", 1)
    return request.param


def collectives(compiled):
    bodies = hlo.parse(compiled.as_text()).values()
    return [x.opcode for body in bodies for x in body if x.is_collective]


def two_names(loss, tx):
    step = lambda state, ids: state.apply_gradients(
        grads=jax.grad(loss)(state.params, ids)
    )
    start = lambda params: so.TrainState.create(params=params, tx=tx)
    return start, so.jit(step), lambda state: state.to_dense()


def by_hand(loss, tx):
    def step(run, ids):
        grads = so.grad(loss, opt_state=run[1])(run[0], ids)
        return so.apply_gradients(tx, grads, run[1], run[0])

    start = lambda params: (params, tx.init(params))
    return start, jax.jit(step, donate_argnums=0), lambda run: run


@pytest.mark.parametrize(
    ("way", "kind", "trainer", "tx"),
    [
        ("all-gather", AUTO, two_names, ADAMW),
        ("all-gather", EXPLICIT, by_hand, so.rowwise_adagrad(0.1)),
        ("all-to-all", AUTO, by_hand, so.chain(CLIP, so.rowwise_adagrad(0.1))),
    ],
    indirect=["way"],
)
def test_26_tables_on_4_devices_have_at_most_15_collectives(way, kind, trainer, tx):
    def loss(params, ids):
        rows = jnp.concatenate(list(map(so.lookup, params["tables"], ids)), 1)
        return jnp.tanh(rows @ params["layer"]).sum()

    start, step, _ = trainer(loss, tx)
    mesh = cpu_mesh(kind, devices=4)
    rows = jax.NamedSharding(mesh, jax.P("devices"))
    with jax.set_mesh(mesh):
        tables = [jnp.ones((ROWS, 8), device=rows) for _ in range(26)]
        run = start(dict(tables=tables, layer=jnp.ones((26 * 8, 4))))
        ids = [jax.device_put(batches()[0], rows) for _ in tables]
        found = collectives(step.lower(run, ids).compile())
        so.assert_in_place(step, run, ids)
    assert way in found and len(found) <= 15


def mixed_loss(tables, ids):
    """Tables of other widths, dtypes and batches. Only the first has uneven ids."""
    spread = (ids * 7919 + jnp.arange(IDS, dtype=ids.dtype) * 31) % ROWS
    bags = jnp.stack([spread, spread // 3], 1)
    rows = (
        so.lookup(tables[0], ids),
        so.lookup(tables[1], spread) * so.lookup(tables[1], spread // 2),
        so.embedding_bag(tables[2], bags, combiner="mean"),
    )
    return jnp.sin(jnp.concatenate(rows, 1) + 1).sum()


def mixed_tables():
    shapes = (ROWS, 6), (ROWS + 8, 3), (2 * ROWS, 6)
    return [np.asarray(normal(i, *shape)) for i, shape in enumerate(shapes)]


def trained(trainer, layout=None, kind=None):
    start, step, finish = trainer
    context, as_table, as_batch = on_devices(layout, kind)
    with context:
        run = start(list(map(as_table, mixed_tables())))
        for ids in map(as_batch, batches()):
            run = step(run, ids)
        so.assert_in_place(step, run, ids)
        return jax.device_get(finish(run)), step.lower(run, ids).compile()


@functools.cache
def on_one_device(trainer, tx):
    return trained(trainer(mixed_loss, tx))[0]


BY_HAND = by_hand, so.chain(CLIP, so.exact.adamw(0.1, eps=1e-3))


@pytest.mark.parametrize(
    ("way", "layout", "kind", "trainer", "tx"),
    [
        ("all-gather", "rows", EXPLICIT, two_names, ADAMW),
        ("all-gather", "data_and_table", AUTO, *BY_HAND),
        ("all-gather", "both_axes", EXPLICIT, *BY_HAND),
        ("all-gather", "replicated", AUTO, two_names, ADAMW),
        ("all-to-all", "rows", AUTO, two_names, ADAMW),
        ("all-to-all", "data_and_table", EXPLICIT, *BY_HAND),
    ],
    indirect=["way"],
)
def test_tables_of_all_kinds_get_the_results_of_one_device(
    way, layout, kind, trainer, tx
):
    found, compiled = trained(trainer(mixed_loss, tx), layout, kind)
    assert_close(found, on_one_device(trainer, tx), 1e-4)
    assert way in collectives(compiled)


def two_steps(tables, ids):
    tx = so.sgd(0.1)

    def one(run, ids):
        grads = so.grad(mixed_loss)(run[0], ids)
        return so.apply_gradients(tx, grads, run[1], run[0]), None

    return jax.lax.scan(one, (tables, tx.init(tables)), jnp.stack([ids, ids // 2]))[0][
        0
    ]


def scaled_steps(tables, ids):
    return lambda factor: two_steps([factor * x for x in tables], ids)[0].sum()


TRANSFORMED = {
    "scan": two_steps,
    "sparsify": so.sparsify(two_steps),
    "vmap": lambda *xs: jax.vmap(scaled_steps(*xs))(jnp.array([1.0, 2.0])),
    "jvp": lambda *xs: jax.jvp(scaled_steps(*xs), [1.0], [1.0]),
}


@each_kind
@pytest.mark.parametrize("name", TRANSFORMED)
def test_a_joined_step_can_be_transformed(name, kind):
    def result(layout):
        context, as_table, as_batch = on_devices(layout, kind)
        with context:
            given = list(map(as_table, mixed_tables())), as_batch(batches()[1])
            return jax.device_get(jax.jit(TRANSFORMED[name])(*given))

    assert_close(result("rows"), result(None), 1e-4)


def test_16_bits_and_complex_rows_travel_beside_float32():
    context, as_table, as_batch = on_devices("rows", AxisType.Auto)
    table, ids = mixed_tables()[0], batches()[0]
    tables = [table.astype(x) for x in ("f4", "f2", jnp.bfloat16, "c8", "c8")]

    def loss(tables, ids):
        rows = [so.lookup(x, ids) for x in tables]
        return sum(abs(x).sum(dtype="f4") for x in rows), rows

    read = jax.jit(lambda *given: so.grad(loss, has_aux=True)(*given)[1])
    with context, pytest.MonkeyPatch.context() as patch:
        patch.setattr(split, "_LEAST_SAVING", 1)
        given = list(map(as_table, tables)), as_batch(ids)
        compiled = read.lower(*given).compile()
        for rows, whole in zip(read(*given), tables, strict=True):
            np.testing.assert_array_equal(rows, whole[ids])
    # The ids, and rows of 2, 4 and 8 bytes; in the first round and in the loop.
    assert collectives(compiled).count("all-to-all") == 2 * 4
