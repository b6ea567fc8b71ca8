"""Tables that share one sort on an accelerator get what each would get alone."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import sparse_optax as so
from support import (
    ALL_OPTIMIZERS,
    BACKENDS,
    CPU_BACKENDS,
    assert_close,
    cpu_mesh,
    in_turn,
    jitted_step,
    normal,
    on_backend,
    train,
)

# The rows, the width and the number of ids of each table.
SIZES = [(8, 4, 40), (1, 4, 3), (24, 4, 16), (8, 6, 8), (16, 6, 1), (8, 4, 0)]
PIPELINES = {name: make() for name, make in ALL_OPTIMIZERS.items()} | {
    "clipped": so.chain(optax.clip_by_global_norm(1.0), so.rowwise_adagrad(0.1)),
    "if_finite": so.apply_if_finite(so.rowwise_adagrad(0.1), 3),
    "lamb": so.lazy(optax.lamb(0.1)),
    "two_passes": optax.chain(so.scale_by_adam(), so.sgd(0.1, momentum=0.9)),
}


def tables():
    return [normal(i, rows, width) for i, (rows, width, _) in enumerate(SIZES)]


def grads(seed):
    """The first and last rows, which are neighbours once joined; padding with NaN."""
    rng, found = np.random.default_rng(seed), []
    for rows, width, count in SIZES:
        ids = rng.choice([-1, 0, rows // 2, rows - 1], count)
        values = np.where(ids[:, None] < 0, np.nan, rng.normal(size=(count, width)))
        found.append(so.SparseGrad(ids, values.astype("float32"), rows))
    return found


ON_ACCELERATORS = BACKENDS[len(CPU_BACKENDS) :]
each_backend = pytest.mark.parametrize("backend", ON_ACCELERATORS)


def on_both(backend, run):
    with on_backend(backend):
        together = run()
    with on_backend(CPU_BACKENDS[0]):
        return together, run()


def sorts(backend, fun, *args):
    with on_backend(backend):
        text = jax.jit(fun).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    return text.count('"stablehlo.sort"')


@pytest.mark.parametrize(("name", "backend"), in_turn(PIPELINES, ON_ACCELERATORS))
def test_training(name, backend):
    assert_close(
        *on_both(backend, lambda: train(PIPELINES[name], tables(), map(grads, (0, 1))))
    )


@pytest.mark.parametrize("name", ["rowwise_adam", "lazy_adamw", "lamb", "two_passes"])
@each_backend
def test_updates_keep_the_listed_order(name, backend):
    def run():
        tx = PIPELINES[name]
        update = jax.jit(lambda *args: tx.update(*args)[0])
        updates = update(grads(0), tx.init(tables()), tables())
        return [(x.indices, x.values) for x in updates]

    assert_close(*on_both(backend, run))


@each_backend
def test_a_nan_stays_in_its_row(backend):
    listed = [so.SparseGrad([7, 0], [x, 1.0], 8) for x in (np.nan, 1.0)]
    with on_backend(backend):
        stepped = np.array(train(so.sgd(1.0), [jnp.zeros(8)] * 2, [listed])[0])
    np.testing.assert_array_equal(stepped[:, [0, 7]], [[-1, np.nan], [-1, -1]])
    assert not stepped[:, 1:7].any()


@pytest.mark.parametrize(
    "name",
    [
        *("rowwise_adagrad", "exact_adamw", "lazy_adamw", "if_finite"),
        *("with_lars", "adapt_learning_rate", "wngrad"),
    ],
)
@each_backend
def test_one_sort_for_each_width(name, backend):
    tx = PIPELINES[name]
    step = lambda *args: jitted_step(tx)(*args)
    assert sorts(backend, step, tables()[:5], tx.init(tables()[:5]), grads(0)[:5]) == 2


@each_backend
def test_more_rows_in_all_than_int32_can_number(backend):
    rows = 2**30 - 1
    listed = [so.SparseGrad([rows - 1, 0, rows - 1], [1.0, 2.0, 3.0], rows)] * 5
    with on_backend(backend):
        assert jax.jit(lambda x: so.global_norm(x))(listed) == 10


@pytest.mark.parametrize("form", ["grad", "sparsify", AxisType.Auto, AxisType.Explicit])
@each_backend
def test_whole_steps_on_bags_and_rows(form, backend):
    tx, ids = so.rowwise_adagrad(0.1), jnp.arange(24).reshape(8, 3) ** 2 % 11 - 1

    def loss(p):
        bags = so.embedding_bag(p[0], ids, weights=1.0 + ids)
        return jnp.sin((bags * so.lookup(p[1], ids[:, 0])).sum(1) + p[2].sum()).sum()

    def run():
        def step(p, state):
            grad = jax.grad if form == "sparsify" else so.grad
            return so.apply_gradients(tx, grad(loss)(p), state, p)

        p = [normal(0, 400, 4), normal(1, 800, 4), normal(2, 4, 4)]
        if isinstance(form, AxisType):
            mesh = cpu_mesh(form, rows=4)
            p = jax.device_put(p, jax.NamedSharding(mesh, jax.P("rows")))
        step = so.sparsify(step) if form == "sparsify" else step
        step = jax.jit(step, donate_argnums=(0, 1))
        so.assert_in_place(step, p, tx.init(p))
        return jax.device_get(step(p, tx.init(p)))

    assert_close(*on_both(backend, run))


@pytest.mark.in_place
@pytest.mark.parametrize("rows", [AxisType.Auto, AxisType.Explicit])
def test_one_table_does_not_hand_its_sharding_on(rows):
    mesh = cpu_mesh((rows, AxisType.Auto), rows=2, columns=2)
    specs, tx = (jax.P("rows", "columns"), jax.P("rows"), jax.P()), so.adam(0.1)

    @jax.jit(donate_argnums=(0, 1))
    def step(tables, state, ids):
        loss = lambda tables: sum(jnp.sin(so.lookup(x, ids)).sum() for x in tables)
        return so.apply_gradients(tx, so.grad(loss)(tables), state, tables)

    with on_backend("accelerator"), jax.set_mesh(mesh):
        tables = [jax.device_put(jnp.ones((400, 8)), spec) for spec in specs]
        stepped, _ = step(tables, tx.init(tables), jnp.arange(6))
    shares = [x.sharding.shard_shape(x.shape) for x in stepped]
    assert shares == [(200, 4), (200, 8), (400, 8)]


def test_a_constant_of_the_table_s_length_keeps_its_shape():
    ids = jnp.zeros((10, 1), int)
    loss = lambda t: t[ids[:3, 0]].sum() * (ids + jnp.full((10, 2), 10)).sum()
    assert so.value_and_grad(loss)(jnp.ones((10, 2)))[0] == 1200


@pytest.mark.in_place
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only on the CPU")
@pytest.mark.parametrize("read", [so.lookup, lambda table, ids: table[ids]])
def test_the_lengths_of_tables_are_not_built_into_kernels(read):
    def grad(table, ids):
        return so.grad(lambda t: jnp.sum(read(t, ids) ** 2))(table).indices

    text = jax.jit(grad).lower(jnp.ones((777, 4)), jnp.arange(9)).compile().as_text()
    assert "777" in text and "s32[] constant(77" not in text
