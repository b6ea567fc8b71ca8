"""`grad` and `value_and_grad` against JAX's."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import sparse_optax as so
from gradient_checks import (
    assert_close,
    checked_grad,
    normal,
    temporary_bytes,
)

TABLE = normal(11, 3)
IDS = np.array([[1, 4, 1], [-1, 0, 7]], np.int32)
WILD_IDS = np.array([[1, 11, -12], [-1, 1, 400]], np.int32)


def score(x):
    return jnp.sin(x).sum()


@jax.custom_vjp
def vjp_lookup(table, ids):
    return table[ids]


vjp_lookup.defvjp(
    lambda table, ids: (table[ids], (table, ids)),
    lambda saved, g: (jnp.zeros_like(saved[0]).at[saved[1]].add(2 * g), None),
)


@jax.custom_jvp
def jvp_lookup(table, ids):
    return table[ids]


jvp_lookup.defjvp(lambda x, dx: (x[0][x[1]], 3 * dx[0][x[1]]))


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.5, 0.5),))


def scanned(term, xs, **options):
    return lax.scan(lambda c, x: (c + term(x), None), 0.0, xs, **options)[0]


def recurrent(t, ids):
    step = lambda h, i: (jnp.tanh(h * t[i].sum(0)),) * 2
    return score(lax.scan(step, t[2], ids, reverse=True)[1])


def either(t, i):
    return lax.cond(i[0] > 0, lambda: score(t[i]), lambda: score(t[i[1]]) * 2)


LOOKUPS = {
    "index": lambda t, i: score(t[i]),
    "traced_scalar": lambda t, i: score(t[i[0, 1]]),
    "static_scalar": lambda t, i: score(t[3]) + score(t[-1]),
    "dynamic_slice": lambda t, i: score(lax.dynamic_index_in_dim(t, i[1, 2])),
    "several": lambda t, i: score(t[i[0]] * t[i[1]]) + score(t[0]),
    "ids_from_table": lambda t, i: score(t[jnp.argmax(t, axis=0)]),
    "take_along_axis": lambda t, i: score(jnp.take_along_axis(t, i[1][:, None] % 9, 0)),
    "narrow_ids": lambda t, i: score(t[i.astype(jnp.int8)]),
    "unsigned_ids": lambda t, i: score(t[i.astype(jnp.uint32)]),
    "sum": lambda t, i: score(t[i].sum(1)),
    "mean": lambda t, i: score(t[i].mean(1)),
    "sum_over_batch": lambda t, i: score(t[i].sum(0)),
    "max": lambda t, i: score(t[i].max(1)),
    "jit": lambda t, i: jax.jit(lambda t: score(t[i]))(t),
    "vmap": lambda t, i: score(jax.vmap(jax.vmap(lambda j: t[j]))(i)),
    "vmap_out_axis": lambda t, i: score(jax.vmap(lambda j: t[j], 1, 2)(i)[0]),
    "remat": lambda t, i: jax.checkpoint(lambda t: score(t[i]))(t),
    "custom_vjp": lambda t, i: score(vjp_lookup(t, i)),
    "custom_jvp": lambda t, i: score(jvp_lookup(t, i)),
    "clipped_gradient": lambda t, i: score(clip_gradient(t)[i]),
    "scan": lambda t, i: scanned(lambda j: score(t[j]), i),
    "scan_pooled": lambda t, i: scanned(lambda j: score(t[j].sum(0)), i, unroll=2),
    "scan_nested": lambda t, i: scanned(lambda j: scanned(lambda k: score(t[k]), j), i),
    "scan_remat": lambda t, i: scanned(jax.checkpoint(lambda j: score(t[j])), i),
    "scan_empty": lambda t, i: scanned(lambda j: score(t[j]), i[:0]) + score(t[i]),
    "recurrent": recurrent,
    "cond": lambda t, i: either(t, i[0]) + either(t, i[1]),
    "cond_one_sided": lambda t, i: lax.cond(
        i[0, 0] > 1, lambda: t[i].sum(), lambda: 0.0
    ),
    "cond_in_scan": lambda t, i: scanned(lambda j: either(t, j), i),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_lookups_give_jax_gradient_sparsely(name):
    assert isinstance(checked_grad(LOOKUPS[name], TABLE, WILD_IDS), so.SparseGrad)


@pytest.mark.parametrize("name", ["mean", "scan"])
def test_without_jit(name):
    grad = so.grad(LOOKUPS[name])(TABLE, IDS)
    assert isinstance(grad, so.SparseGrad)
    assert_close(grad, jax.grad(LOOKUPS[name])(TABLE, IDS))


@pytest.mark.parametrize("mode", [None, "fill", "clip", "wrap"])
@pytest.mark.parametrize("pooled", [False, True])
def test_take_with_ids_out_of_range(mode, pooled):
    def loss(table, ids):
        rows = jnp.take(table, ids, axis=0, mode=mode)
        return score(rows.sum(1) if pooled else rows)

    ids = np.array([[1, 11], [-1, 1], [-12, 400]])
    assert isinstance(checked_grad(loss, TABLE, ids), so.SparseGrad)


def test_pooling_adds_the_fill_value():
    loss = lambda t, i: score(t.at[i].get(mode="fill", fill_value=2.5).sum(1))
    assert isinstance(checked_grad(loss, TABLE, WILD_IDS), so.SparseGrad)


@pytest.mark.parametrize("shape", [(11,), (11, 1), (11, 2, 3)])
@pytest.mark.parametrize("name", ["several", "vmap", "mean"])
def test_table_shapes(shape, name):
    assert isinstance(checked_grad(LOOKUPS[name], normal(*shape), IDS), so.SparseGrad)


@pytest.mark.parametrize(
    "loss",
    [
        lambda t, i: score(t),
        lambda t, i: score(t[:, i[0] % 3]),
        lambda t, i: score(t[2:5]),
    ],
)
def test_other_uses_are_dense_without_a_warning(loss):
    assert isinstance(checked_grad(loss, TABLE, IDS), jax.Array)


def tied(params, ids):
    hidden = params["table"][ids]
    return score(hidden @ params["table"].T)  # the dense use


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        jax.jit,
        jax.checkpoint,
        lambda f: lambda params, ids: scanned(lambda i: f(params, i), ids),
        lambda f: lambda params, ids: lax.cond(True, f, lambda *_: 0.0, params, ids),
    ],
)
def test_tied_table_warns_once_with_its_name_and_line(wrap):
    with pytest.warns(so.DenseGradientWarning) as caught:
        grads = checked_grad(wrap(tied), {"table": TABLE}, IDS)
    assert isinstance(grads["table"], jax.Array)
    (warning,) = caught
    assert "params['table']" in str(warning.message)
    assert f"test_grad.py:{inspect.getsourcelines(tied)[1] + 2}:" in str(
        warning.message
    )


@pytest.mark.parametrize(
    "other_use",
    [
        lambda t: t.sum(),
        lambda t: 2 * jnp.mean(t),
        lambda t: score(t[:, 0]),
        lambda t: lax.scan(lambda c, _: (c * 0.5, c[1]), t, length=2)[1].sum(),
        lambda t: scanned(score, t),
    ],
)
def test_no_part_of_a_mixed_gradient_is_lost(other_use):
    with pytest.warns(so.DenseGradientWarning, match="test_grad.py"):
        checked_grad(lambda t, i: score(t[i]) + other_use(t), TABLE, IDS)


def test_pins():
    params = {"a": TABLE, "b": TABLE, "unused": TABLE, "single": TABLE[:1]}
    loss = lambda p: score(p["a"][IDS] * p["b"][IDS] * p["single"]) + p["a"].sum()
    pins = {"a": False, "b": None, "unused": True, "single": True}
    grads = checked_grad(loss, params, sparse=pins)
    sparse = {name for name, g in grads.items() if isinstance(g, so.SparseGrad)}
    assert sparse == {"b", "unused", "single"}


@pytest.mark.parametrize(
    ("loss", "sparse", "error", "message"),
    [
        (tied, True, ValueError, r"params\['table'\].*test_grad.py"),
        (lambda p, i: score(p["table"]), True, ValueError, "never looked up"),
        (tied, {"tabel": True}, ValueError, "not a prefix"),
        (tied, "table", TypeError, "True, False or None"),
    ],
)
def test_bad_pins_raise(loss, sparse, error, message):
    with pytest.raises(error, match=message):
        so.grad(loss, sparse=sparse)({"table": TABLE}, IDS)


def test_argnums_aux_and_static_arguments():
    def loss(scale, table, count, *, mode):
        rows = jnp.take(table, IDS[:count], axis=0, mode=mode)
        return scale * score(rows), {"rows": rows, "mode": mode}

    args, options = (2.0, TABLE, 1), {"argnums": (1, 0), "has_aux": True}
    grads, aux = so.grad(loss, **options, sparse=(True, None))(*args, mode="clip")
    assert aux["mode"] == "clip"
    assert_close(aux["rows"], TABLE[IDS[:1]])
    assert_close(grads, jax.grad(loss, **options)(*args, mode="clip")[0])


def test_under_vmap():
    def per_example(grad):
        grads = jax.vmap(grad(LOOKUPS["index"]), (None, 0))(TABLE, IDS)
        return jax.vmap(so.to_dense)(grads), so.to_dense(grads)

    run = jax.jit(per_example, static_argnums=0)
    assert_close(run(so.grad), run(jax.grad))


def test_a_numpy_argument_that_is_not_differentiated_keeps_float64():
    def loss(table, times):
        return score(table[IDS] * (times - times.min()).astype(np.float32))

    times = 1.7e9 + np.arange(3.0)
    assert_close(so.grad(loss)(TABLE, times), jax.grad(loss)(TABLE, times))


@pytest.mark.parametrize("factor", [np.nan, np.inf])
def test_a_forward_sum_by_id_has_the_arithmetic_of_jax(factor):
    def loss(t):
        return (jax.ops.segment_sum(t[IDS[0]], IDS[0], len(t)) * factor)[0].sum()

    assert np.isnan(jax.value_and_grad(loss)(TABLE)[0])
    assert np.isnan(so.value_and_grad(loss)(TABLE)[0])


@pytest.mark.filterwarnings("ignore::sparse_optax.DenseGradientWarning")
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_float16_gradient_overflows_so_that_loss_scaling_sees_it(is_tied):
    def loss(t):
        rows = t[np.full(1024, 2)].astype("float32")
        return 256 * rows.sum() + (t.sum() if is_tied else 0)

    grad = so.to_dense(so.grad(loss)(TABLE.astype("float16")))
    assert np.isposinf(grad[2]).all() and np.isfinite(np.delete(grad, 2, 0)).all()


def test_second_order():
    def after_a_step(grad):
        loss = LOOKUPS["mean"]
        return jax.jit(jax.grad(lambda t: loss(t - 0.1 * grad(loss)(t, IDS), IDS)))(
            TABLE
        )

    assert_close(after_a_step(so.grad), after_a_step(jax.grad))


def test_float64_table_and_int64_ids():
    with jax.enable_x64():
        table, ids = TABLE.astype(np.float64), np.array([[1, 2**20], [3, 3]])
        loss = lambda t, i: score(jnp.take(t, i, axis=0, fill_value=0).sum(1))
        grad = checked_grad(loss, table, ids)
        assert grad.dtype == np.float64
        np.testing.assert_array_equal(grad.indices, [1, -1, 3, 3])
        # XLA itself wraps this id around to row 1.
        ids[0, 1] = 2**32 + 1
        np.testing.assert_array_equal(so.grad(loss)(table, ids).indices, grad.indices)


def test_effects_happen_once():
    calls = []

    def term(table, i):
        jax.debug.callback(calls.append, i[0])
        return score(table[i])

    jax.block_until_ready(so.grad(lambda t: scanned(lambda i: term(t, i), IDS))(TABLE))
    jax.effects_barrier()
    assert len(calls) == len(IDS)


@pytest.mark.parametrize("stored", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("computed", [jnp.float32, jnp.bfloat16])
def test_repeats_are_summed_in_float32(stored, computed):
    loss = lambda t: t.astype(computed)[np.full(1000, 2)].sum().astype(jnp.float32)
    grad = jax.jit(so.grad(loss))(TABLE.astype(stored))
    assert grad.dtype == stored
    np.testing.assert_array_equal(np.float32(grad.to_dense()[2]), 1000)


@pytest.mark.parametrize("stored", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    "loss",
    [
        lambda t, i: score(t[i]),
        lambda t, i: t[i].sum(),
        lambda t, i: scanned(lambda j: score(t.astype(jnp.float16)[j]), i),
        lambda t, i: scanned(lambda j: jax.checkpoint(either)(t, j), i),
        lambda t, i: lax.cond(True, jax.checkpoint(either), lambda *_: 0.0, t, i[0]),
    ],
    ids=["plain", "linear", "cast_in_scan", "cond_in_remat", "remat_in_cond"],
)
def test_donated_step_has_no_table_sized_buffer(loss, stored):
    def step(table, ids):
        wide_loss = lambda t: jnp.float32(loss(t.astype(jnp.float32), ids))
        value, grad = so.value_and_grad(wide_loss)(table)
        return table - 0.1 * grad, value

    table = jax.ShapeDtypeStruct((100_000, 16), stored)
    assert temporary_bytes(jax.jit(step, donate_argnums=0), table, IDS) < 50_000


def test_program_is_linear_in_the_number_of_tables():
    def size(count):
        loss = lambda ts: scanned(lambda i: sum(score(t[i]) for t in ts), IDS)
        return len(str(jax.make_jaxpr(so.grad(loss))([TABLE] * count)).split(" = "))

    assert size(12) - size(8) == size(8) - size(4)


@pytest.mark.parametrize(
    "frozen",
    [
        lambda t, i: jax.lax.stop_gradient(t[i]),
        lambda t, i: jnp.take(jax.lax.stop_gradient(t), i, axis=0),
        lambda t, i: jax.lax.stop_gradient(so.lookup(t, i)),
    ],
)
def test_frozen_table_lists_no_rows(frozen):
    loss = lambda p, i: score(frozen(p["table"], i) * p["scale"])
    grads = checked_grad(loss, {"table": TABLE, "unused": TABLE, "scale": 2.0}, IDS)
    assert grads["table"].indices.size == 0
    assert isinstance(grads["unused"], jax.Array)


@pytest.mark.in_place
@pytest.mark.parametrize("decorated", [False, True])
@pytest.mark.parametrize(
    "metric", [lambda x: x, lambda x: x @ jnp.ones(8), lambda x: (x > 0).sum()]
)
def test_metric_of_other_rows_costs_no_copy_of_the_table(metric, decorated):
    def step(table, ids, others):
        loss = lambda table: (score(table[ids]), metric(table[others]))
        grad, aux = (jax.grad if decorated else so.grad)(loss, has_aux=True)(table)
        return table - grad, aux

    step = jax.jit(so.sparsify(step) if decorated else step, donate_argnums=0)
    so.assert_in_place(step, jnp.zeros((5000, 8)), jnp.arange(4), jnp.arange(6))


def test_a_tree_of_tables_may_be_put_on_a_device_before_the_lookup():
    params, ids = (
        {"table": normal(50, 4), "scale": jnp.float32(2)},
        jnp.array([3, 7]),
    )

    def loss(params):
        params = jax.device_put(params)
        return jnp.sum((params["table"][ids] * params["scale"]) ** 2)

    grads = jax.jit(so.grad(loss))(params)
    assert isinstance(grads["table"], so.SparseGrad)
    assert_close(so.to_dense(grads), jax.grad(loss)(params))
