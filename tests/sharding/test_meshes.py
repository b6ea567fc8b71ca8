"""Sharded steps against the single-device run, and what they send."""

import contextlib
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding

import sparse_optax as so
from sparse_optax._src.base.jax_internals import CPU_WRITES_BFLOAT16_IN_PLACE
from sparse_optax._src.inspection import hlo
from support import (
    ALL_OPTIMIZERS,
    BACKENDS,
    assert_close,
    assert_same_bits,
    cpu_mesh,
    in_turn,
    native_calls_in,
    normal,
    on_backend,
    train,
)

ROWS, WIDTH, IDS = 4000, 12, 32
# The shape of the mesh, and the table's sharding on it.
LAYOUTS = {
    "rows": ((4, 1), P("a")),
    "columns": ((4, 1), P(None, "a")),
    "both": ((2, 2), P("a", "b")),
    "rows_twice": ((2, 2), P(("a", "b"))),
    "replicated": ((4, 1), P()),
}
each_kind = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)


def make_mesh(shape, kind=AxisType.Auto):
    devices = np.reshape(jax.devices("cpu")[: math.prod(shape)], shape)
    return Mesh(devices, ("a", "b"), axis_types=(kind, kind))


def entering(mesh):
    return jax.set_mesh(mesh) if mesh.explicit_axes else contextlib.nullcontext()


def batch(step):
    """The last device's share is all padding."""
    ids = np.random.default_rng(step).integers(0, 40, IDS) * (ROWS // 40) + 1
    ids[-IDS // 4 :] = -1
    return ids, np.asarray(normal(step, IDS, WIDTH))


def make_step(tx):
    def step(table, state, ids, values):
        return so.apply_gradients(
            tx, so.SparseGrad(ids, values, len(table)), state, table
        )

    return jax.jit(step, donate_argnums=(0, 1))


@functools.cache
def single_device(name, dtype="float32"):
    grads = [so.SparseGrad(*batch(t), ROWS) for t in range(2)]
    table = normal(9, ROWS, WIDTH, dtype=dtype)
    return jax.device_get(train(ALL_OPTIMIZERS[name](dtype), table, grads))


def assert_holds_its_share(tree, mesh, spec):
    for x in jax.tree.leaves(tree):
        if x.shape[:1] == (ROWS,):
            assert x.sharding.is_equivalent_to(
                NamedSharding(mesh, P(*spec[: x.ndim])), x.ndim
            )


def sharded_run(name, layout, kind, dtype="float32", check=so.assert_in_place):
    (shape, spec), tx = LAYOUTS[layout], ALL_OPTIMIZERS[name](dtype)
    mesh, step = make_mesh(shape, kind), make_step(tx)
    put = lambda x, spec: jax.device_put(x, NamedSharding(mesh, spec))
    table = put(np.asarray(normal(9, ROWS, WIDTH, dtype=dtype)), spec)
    batches = [put(batch(t), P("a")) for t in range(2)]
    with entering(mesh):
        assert_holds_its_share(tx.init(table), mesh, spec)
        state = jax.jit(tx.init)(table)
        assert_holds_its_share(state, mesh, spec)
        check(step, table, state, *batches[0])
        for ids, values in batches:
            table, state = step(table, state, ids, values)
    assert_holds_its_share((table, state), mesh, spec)
    return jax.device_get((table, state))


@each_kind
@pytest.mark.parametrize("name", ALL_OPTIMIZERS)
def test_every_optimizer_on_a_2_by_2_mesh(name, kind):
    assert_close(sharded_run(name, "both", kind), single_device(name))


@each_kind
@pytest.mark.parametrize("layout", ["rows", "columns", "rows_twice", "replicated"])
@pytest.mark.parametrize("name", ["rowwise_adam", "lazy_adamw", "exact_adamw"])
def test_every_layout(name, layout, kind):
    assert_close(sharded_run(name, layout, kind), single_device(name))


@pytest.mark.parametrize("layout", ["rows", "columns", "both"])
@pytest.mark.parametrize("name", ["rowwise_adam", "lazy_adamw", "exact_adamw"])
def test_accelerators_leave_auto_axes_to_the_compiler(name, layout):
    def check(step, *arguments):
        assert "CustomSPMDPartitioning" not in step.lower(*arguments).as_text()
        so.assert_in_place(step, *arguments)

    with on_backend("accelerator"):
        result = sharded_run(name, layout, AxisType.Auto, check=check)
    assert_close(result, single_device(name))


@pytest.mark.optimized
@each_kind
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("layout", ["rows", "both"])
def test_stochastic_rounding_uses_the_same_bits(layout, backend, kind):
    def assert_converts(*arguments):
        with pytest.raises(AssertionError, match="upgrade JAX"):
            so.assert_in_place(*arguments)

    converts = not CPU_WRITES_BFLOAT16_IN_PLACE and jax.default_backend() == "cpu"
    warns = converts and (backend, kind) == ("xla", AxisType.Auto)
    is_plain = backend == "accelerator" or (backend, layout) == ("ptx", "both")
    converts = warns or (converts and is_plain)
    check = assert_converts if converts else so.assert_in_place
    warning = pytest.warns(match="Upgrade JAX") if warns else contextlib.nullcontext()
    with on_backend(backend), warning:
        result = sharded_run("nesterov_sgd", layout, kind, "bfloat16", check)
    assert_same_bits(result, single_device("nesterov_sgd", "bfloat16"))


@each_kind
def test_gates_on_a_mesh(kind, monkeypatch):
    inner = so.chain(optax.clip_by_global_norm(1.0), so.rowwise_adagrad(0.1))
    tx = so.apply_if_finite(so.accumulate(inner, 2, max_ids=IDS), 1)
    monkeypatch.setitem(ALL_OPTIMIZERS, "gated", lambda _: tx)

    def summed(run):
        """On a mesh, repeated ids may be summed only after they leave the buffer."""
        table, state = jax.device_get(run)
        held = state.inner_state
        total = so.SparseGrad(held.indices, held.values, ROWS).to_dense()
        return table, state._replace(
            inner_state=held._replace(indices=(), values=total)
        )

    expected = summed(single_device("gated"))
    assert_close(summed(sharded_run("gated", "both", kind)), expected)
    monkeypatch.setattr(jax, "set_mesh", contextlib.nullcontext)
    assert_close(summed(sharded_run("gated", "both", kind)), expected)


def shard_map_run(name, layout, dtype, reduce=so.psum):
    """Each device sums the replicas' gradients, and keeps the part that it holds."""
    (shape, spec), tx = LAYOUTS[layout], ALL_OPTIMIZERS[name](dtype)
    mesh, rows_axis, columns_axis = make_mesh(shape), *(*spec, None, None)[:2]

    def step(table, state, ids, values):
        grad = reduce(so.SparseGrad(ids, values, ROWS), "a")
        ids = grad.indices
        if rows_axis:
            ids -= jax.lax.axis_index(rows_axis) * len(table)
        ids = jnp.where(ids < len(table), ids, -1)
        return so.apply_gradients(
            tx, so.SparseGrad(ids, grad.values, len(table)), state, table
        )

    table = normal(9, ROWS, WIDTH, dtype=dtype)
    run = table, tx.init(table)
    specs = jax.tree.map(lambda x: P(*spec[: x.ndim * (ROWS in x.shape)]), run)
    in_specs = (*specs, P("a"), P("a", columns_axis))
    step = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=in_specs, out_specs=specs))
    for t in range(2):
        run = step(*run, *batch(t))
    return jax.device_get(run)


@pytest.mark.parametrize(
    ("name", "layout"),
    in_turn(ALL_OPTIMIZERS, ["both"]) + in_turn(ALL_OPTIMIZERS, ["replicated", "rows"]),
)
def test_inside_shard_map(name, layout):
    assert_close(shard_map_run(name, layout, "float32"), single_device(name))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("layout", ["replicated", "rows", "both"])
def test_same_bits_inside_shard_map(layout, backend):
    with on_backend(backend):
        result = shard_map_run("nesterov_sgd", layout, "bfloat16")
    assert_same_bits(result, single_device("nesterov_sgd", "bfloat16"))


@pytest.mark.parametrize("name", ["with_lars", "max_row_norm", "wngrad"])
def test_devices_with_models_of_their_own_share_no_norms(name):
    tx, tables = ALL_OPTIMIZERS[name](), 3 * normal(0, 2, 5, 3)
    grad = so.SparseGrad([1, 3], normal(1, 2, 3), 5)
    step = lambda table, state: so.apply_gradients(tx, grad, state, table)

    def on_own_device(*run):
        result = step(*jax.tree.map(lambda x: x[0], run))
        return jax.tree.map(lambda x: x[None], result)

    specs = dict(mesh=make_mesh((2, 1)), in_specs=P("a"), out_specs=P("a"))
    run = tables, jax.vmap(tx.init)(tables)
    assert_close(
        jax.jit(jax.shard_map(on_own_device, **specs))(*run), jax.vmap(step)(*run)
    )


@pytest.mark.parametrize("check_vma", [True, False])
def test_pmean_gathers_ids_and_averages_values(check_vma):
    def mean(ids, values):
        return so.pmean([so.SparseGrad(ids, values, ROWS), values], "a")

    options = dict(in_specs=P("a"), out_specs=P(), check_vma=check_vma)
    ids, values = batch(0)
    sparse, dense = jax.shard_map(mean, mesh=make_mesh((4, 1)), **options)(ids, values)
    np.testing.assert_array_equal(sparse.indices, ids)
    np.testing.assert_array_equal(sparse.values, values / 4)
    assert_close(dense, values.reshape(4, -1, WIDTH).mean(0))


def test_pmean_of_a_gradient_that_is_already_summed():
    def mean(table, ids):
        return so.pmean(so.grad(lambda t: t[ids].sum())(table), "a").to_dense()

    specs = dict(mesh=make_mesh((2, 1)), in_specs=(P(), P("a")), out_specs=P())
    result = jax.jit(jax.shard_map(mean, **specs))(jnp.ones(3), jnp.array([0, 2, 2, 2]))
    assert result.tolist() == [1, 0, 3]


def sharded_arguments(tx, devices, rows, kind=AxisType.Auto, state_spec=None):
    mesh = make_mesh((devices, 1), kind)

    def on_mesh(x, spec=None):
        spec = P("a") if spec is None else spec
        sharding = NamedSharding(mesh, spec if x.ndim else P())
        return jax.ShapeDtypeStruct(
            x.shape, jax.dtypes.canonicalize_dtype(x.dtype), sharding=sharding
        )

    table = jax.ShapeDtypeStruct((rows, WIDTH), "float32")
    state = jax.tree.map(
        lambda x: on_mesh(x, state_spec), jax.eval_shape(tx.init, table)
    )
    return on_mesh(table), state, *map(on_mesh, batch(0))


def compiled_step(tx, devices, rows, kind):
    with entering(make_mesh((devices, 1), kind)):
        return (
            make_step(tx).lower(*sharded_arguments(tx, devices, rows, kind)).compile()
        )


def collective_bytes(compiled):
    """The sizes of the results of each kind of collective; all have 4-byte elements."""
    sizes = {}
    for body in hlo.parse(compiled.as_text()).values():
        for i in body:
            if i.is_collective:
                sizes[i.opcode] = sizes.get(i.opcode, 0) + 4 * sum(
                    map(math.prod, i.shapes)
                )
    return sizes


@each_kind
@pytest.mark.parametrize("devices", [2, 4, 8])
def test_bytes_moved_follow_the_formula_whatever_the_rows(devices, kind):
    small, large = (
        compiled_step(so.rowwise_adagrad(0.1), devices, rows, kind)
        for rows in (8000, 8_000_000)
    )
    for compiled in (small, large):
        assert collective_bytes(compiled) == {"all-gather": IDS * (4 + 4 * WIDTH)}
        assert ("sparse_optax_step" in compiled.as_text()) == (so.backend() == "native")
    memory = large.memory_analysis()
    assert memory.temp_size_in_bytes == small.memory_analysis().temp_size_in_bytes
    share = 8_000_000 // devices * 4 * (WIDTH + 1)
    assert share <= memory.argument_size_in_bytes < share + 4096


@each_kind
@pytest.mark.parametrize("devices", [2, 4, 8])
def test_bytes_moved_by_a_whole_step(devices, kind):
    tx = so.rowwise_adagrad(0.1)

    def step(table, state, ids, targets):
        loss = lambda table: jnp.sum((so.lookup(table, ids) - targets) ** 2)
        return so.apply_gradients(tx, so.grad(loss)(table), state, table)

    step = jax.jit(step, donate_argnums=(0, 1))
    with entering(make_mesh((devices, 1), kind)):
        compiled = step.lower(
            *sharded_arguments(tx, devices, 8_000_000, kind)
        ).compile()
    assert collective_bytes(compiled) == {
        "all-gather": IDS * (8 + 4 * WIDTH),
        "all-reduce": IDS * 4 * WIDTH,
    }


def test_assert_in_place_reports_a_gathered_table():
    tx, mesh = so.rowwise_adagrad(0.1), make_mesh((4, 1))
    arguments = sharded_arguments(tx, 4, ROWS)
    gathering = jax.jit(make_step(tx), out_shardings=NamedSharding(mesh, P()))
    with pytest.raises(AssertionError, match=r"all-gather.*between devices"):
        so.assert_in_place(gathering, *arguments)
    arguments = sharded_arguments(tx, 4, ROWS, state_spec=P())
    with pytest.raises(AssertionError, match=r"accumulator.*sharding"):
        so.assert_in_place(make_step(tx), *arguments)


def test_rows_and_columns_that_do_not_divide():
    tx, mesh = ALL_OPTIMIZERS["rowwise_adam"](), make_mesh((2, 2))
    table, grad = normal(0, 7, 5), so.SparseGrad([6, 0, 3, 6], normal(1, 4, 5), 7)

    @jax.jit
    def step(table):
        table = jax.lax.with_sharding_constraint(
            table, NamedSharding(mesh, P("a", "b"))
        )
        return so.apply_gradients(tx, grad, tx.init(table), table)

    result = step(jax.device_put(table, NamedSharding(mesh, P())))
    assert_close(result, train(tx, table, [grad]))


def test_a_checkpoint_from_4_devices_restores_on_2(tmp_path):
    tx = ALL_OPTIMIZERS["nesterov_sgd"]("bfloat16")

    def fresh(devices):
        mesh = make_mesh((devices, 1))
        table = normal(9, ROWS, WIDTH, dtype="bfloat16")
        run = table, tx.init(table)
        shard = lambda x: NamedSharding(mesh, P("a") if x.ndim else P())
        return jax.device_put(run, jax.tree.map(shard, run))

    with ocp.StandardCheckpointer() as orbax:
        orbax.save(tmp_path / "run", make_step(tx)(*fresh(4), *batch(0)))
        orbax.wait_until_finished()
        run = make_step(tx)(*orbax.restore(tmp_path / "run", fresh(2)), *batch(1))
    assert_holds_its_share(run, make_mesh((2, 1)), P("a"))
    assert_same_bits(run, single_device("nesterov_sgd", "bfloat16"))


@pytest.mark.skipif(so.backend() != "native", reason="no native kernels")
def test_stock_stages_on_a_mesh_gather_no_rows():
    tx = so.chain(optax.clip_by_global_norm(1.0), so.lazy(optax.adamw(0.1)))
    table, grad = normal(0, 40, 4), so.SparseGrad([3, 39, 3, -1], normal(1, 4, 4), 40)
    step = jax.jit(
        lambda grad, table: so.apply_gradients(tx, grad, tx.init(table), table)
    )
    expected = step(grad, table)
    with jax.set_mesh(cpu_mesh(rows=4)):
        table = jax.device_put(table, jax.P("rows"))
        assert native_calls_in(step.trace(grad, table)) == ["step", "step"]
        assert_close(step(grad, table), expected)
