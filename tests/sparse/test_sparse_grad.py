"""The `SparseGrad` type: its ids, its arithmetic and its guard."""

import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify

import sparse_optax as so
from support import BACKENDS, assert_same_bits, on_backend

DENSE = np.array([[3, 4], [0, 0], [6, 8], [0, 0]], np.float32)


def example():
    values = [[[1.0, 2.0], [3.0, 4.0]], [[5.0, 6.0], [np.nan, np.inf]]]
    return so.SparseGrad([[2, 0], [2, -7]], values, 4)


def test_describes_the_dense_array():
    g = example()
    assert (g.shape, g.dtype, g.num_rows) == ((4, 2), jnp.float32, 4)
    assert g.indices.tolist() == [[2, 0], [2, -1]]
    np.testing.assert_array_equal(g.to_dense(), DENSE)
    np.testing.assert_array_equal(so.to_dense([g, None, 1])[0], DENSE)


@pytest.mark.parametrize("jit", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_arithmetic(jit):
    def results(g, table):
        return so.to_dense([g + g, -g, 2 * g, g / 2, g - 3 * g, sum([g, g]), table - g])

    expected = [
        2 * DENSE,
        -DENSE,
        2 * DENSE,
        DENSE / 2,
        -2 * DENSE,
        2 * DENSE,
        1 - DENSE,
    ]
    np.testing.assert_array_equal(jit(results)(example(), jnp.ones((4, 2))), expected)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, jnp.bfloat16])
def test_numpy_table_keeps_its_dtype_and_is_not_changed(dtype):
    table = np.ones((4, 2), dtype)
    total = table + example()
    assert total.dtype == dtype and (table == 1).all()
    np.testing.assert_array_equal(total.astype(np.float32), 1 + DENSE)


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_thousand_16_bit_repeats_sum_to_a_thousand(name, dtype):
    g = so.SparseGrad(np.ones(1000, int), jnp.ones((1000, 9), dtype), 2)
    with on_backend(name):
        assert (g.coalesce().values[0] == 1000).all()
        assert (g.coalesce("mean").values[0] == 1).all()
        total = jnp.zeros((2, 9), dtype) + g
    assert total.dtype == dtype and (total[1] == 1000).all()


@pytest.mark.parametrize(
    "ids",
    [[4], np.array([2**32 + 1]), np.array([2**63 + 1], np.uint64), np.int8([127])],
    ids=str,
)
def test_concrete_id_past_the_end_raises(ids):
    with pytest.raises(IndexError, match=f"id {ids[0]} is out of range.*4 rows"):
        so.SparseGrad(ids, [1.0], 4)


def test_wide_negative_id_is_padding():
    assert not so.SparseGrad(np.array([1 - 2**32]), [1.0], 4).to_dense().any()


@pytest.mark.parametrize(
    ("dtype", "bad"), [("int32", 4), ("uint32", 2**32 - 1), ("int64", 2**32 + 1)]
)
def test_traced_id_past_the_end_is_dropped_and_reported(dtype, bad):
    dense = jax.jit(lambda ids: so.SparseGrad(ids, jnp.ones(2), 4).to_dense())
    with jax.enable_x64(dtype == "int64"):
        ids = jnp.array(np.array([3, bad], dtype))
        assert dense(ids).tolist() == [0, 0, 0, 1]
        assert f"id {bad} is out of range" in checkify.checkify(dense)(ids)[0].get()
        assert checkify.checkify(dense)(ids.at[1].set(0))[0].get() is None


def test_id_check_keeps_the_step_free_of_effects():
    dense = lambda ids: so.SparseGrad(ids, jnp.ones(2), 4).to_dense()
    assert not jax.make_jaxpr(dense)(jnp.arange(2)).effects
    with jax.enable_checks(True):
        assert jax.jit(lambda ids: dense(ids))(jnp.arange(2)).tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: so.SparseGrad([0.0], [1.0], 4), TypeError, "must be integers"),
        (lambda: so.SparseGrad([True], [1.0], 4), TypeError, "must be integers"),
        (lambda: so.SparseGrad([0], [1], 4), TypeError, "dtype int32. Cast"),
        (lambda: so.SparseGrad([0, 1], [1.0], 4), ValueError, "one row per id"),
        (lambda: so.SparseGrad([0], [1.0], 4.0), TypeError, "static integer"),
        (lambda: so.SparseGrad([], [], -1), ValueError, "num_rows is -1"),
        (lambda: so.SparseGrad([], [], 2**31), ValueError, "Split"),
        (lambda: jnp.ones((5, 2)) + example(), ValueError, "num_rows=4.*5 rows"),
        (lambda: jnp.ones((4, 3)) + example(), ValueError, r"rows of shape \(3,\)"),
        (lambda: jnp.ones((4, 2), int) + example(), TypeError, "dtype int32"),
        (lambda: example() + so.SparseGrad([], [], 4), ValueError, "same num_rows"),
        (lambda: example() * jnp.ones(2), TypeError, "by a scalar"),
        (lambda: example() + 1.0, TypeError, "unsupported operand"),
        (lambda: example().coalesce("max"), ValueError, "'sum' or 'mean'"),
        (lambda: example().astype(int), TypeError, "dtype int32. Cast"),
        (lambda: jax.tree.map(jnp.linalg.norm, example()), TypeError, "global_norm"),
        (lambda: jax.jit(optax.tree.norm)(example()), TypeError, "global_norm"),
        (lambda: np.asarray(example()), TypeError, "to_dense"),
    ],
)
def test_bad_input(make, error, words):
    with pytest.raises(error, match=words):
        make()


def test_passes_through_jax():
    g = example()
    mesh = jax.make_mesh((1,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    stacked = jax.vmap(lambda scale: g * scale)(jnp.ones(3))
    survivors = [
        jax.jit(lambda g: g)(g),
        jax.device_get(g),
        pickle.loads(pickle.dumps(g)),
        jax.lax.scan(lambda g, _: (-g, None), g, length=2)[0],
        jax.lax.cond(True, lambda g: g.coalesce(), lambda g: -g, g.coalesce() * 1),
        jax.shard_map(lambda g: g, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())(g),
        jax.tree.map(lambda x: x[1], stacked),
    ]
    for survivor in survivors:
        np.testing.assert_array_equal(survivor.to_dense(), DENSE)
    assert jax.eval_shape(lambda g: g, g).shape == (4, 2)
    assert (jax.tree.map(jnp.zeros_like, g).indices == -1).all()


def test_orbax_restores_it_with_its_guard(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    saved = {"grad": example()}
    with ocp.StandardCheckpointer() as orbax:
        orbax.save(tmp_path / "saved", saved)
        orbax.wait_until_finished()
        restored = orbax.restore(tmp_path / "saved", jax.eval_shape(lambda: saved))
    # Both branches must have the same types.
    either = jax.lax.cond(True, lambda: restored, lambda: saved)
    np.testing.assert_array_equal(either["grad"].to_dense(), DENSE)
    with pytest.raises(TypeError, match=r"ids of a SparseGrad: use sparse_optax"):
        jax.tree.map(jnp.negative, restored)


def test_a_dense_carry_for_micro_batches_is_told_the_cure():
    add = lambda total, _: (jax.tree.map(jnp.add, total, example()), None)
    with pytest.raises(TypeError, match=r"micro-batches, return them from the scan"):
        jax.lax.scan(add, jnp.zeros((4, 2)), length=2)


def test_is_printed_under_jit(capsys):
    jax.jit(lambda g: jax.debug.print("{}", g))(so.SparseGrad([3, -1], [7.0, 0.0], 4))
    jax.effects_barrier()
    assert re.match(
        r"SparseGrad\(\[ 3 -1\], .*7\..*num_rows=4", capsys.readouterr().out
    )


def test_a_stack_keeps_its_batch_axis_and_is_summed_into_one_table():
    stack = jax.vmap(lambda scale: example() * scale)(jnp.arange(3.0))
    expected = np.arange(3.0)[:, None, None] * DENSE
    assert stack.shape == expected.shape
    for same in stack, stack.coalesce(), (stack + stack) / 2, stack.astype("float16"):
        np.testing.assert_array_equal(same.to_dense(), expected)
    np.testing.assert_array_equal(jnp.ones(stack.shape) + stack, 1 + expected)
    tx, table = so.sgd(0.1), jnp.ones((4, 2))
    stepped, _ = so.apply_gradients(tx, stack, tx.init(table), table)
    np.testing.assert_allclose(stepped, 1 - 0.1 * expected.sum(0), atol=1e-6)
    np.testing.assert_array_equal(table + stack, 1 + expected.sum(0))
    with pytest.raises(ValueError, match=r"batch of tables.*under `vmap`"):
        tx.update(stack, tx.init(table), jnp.ones(stack.shape))


@pytest.mark.parametrize(
    "shrink",
    [
        lambda g: g.astype("float16") * 1e-3,
        lambda g: g.astype("float16") / 1e3,
        lambda g: (g * 1e-3).astype("float16"),
    ],
)
def test_float16_repeats_do_not_vanish_one_by_one(shrink):
    small = shrink(so.SparseGrad(np.ones(1024, int), jnp.full(1024, 2.5e-5), 2))
    assert small.dtype == "float16" and small.indices.shape == (1024,)
    np.testing.assert_allclose(np.float32(small.to_dense()), [0, 2.56e-5], rtol=3e-3)


def test_is_differentiable_in_its_values():
    weights = jnp.arange(4.0)
    total = lambda v: (jnp.ones(4) + so.SparseGrad([2, 3, 2, -1], v, 4)) @ weights
    assert_same_bits(jax.grad(total)(jnp.ones(4)), jnp.array([2.0, 3.0, 2.0, 0.0]))


def _stock(tx):
    return lambda g: tx.update(g, tx.init(jnp.ones((4, 2))), jnp.ones((4, 2)))


@pytest.mark.parametrize(
    "misuse",
    [
        _stock(optax.scale_by_learning_rate(lambda _: 0.1)),
        _stock(optax.clip(1.0)),
        _stock(optax.clip_by_global_norm(1.0)),
        _stock(optax.adam(0.1)),
        optax.tree.norm,
        lambda g: jax.tree.map(jnp.add, g, g),
        lambda g: jax.tree.map(lambda x: x.astype(jnp.bfloat16), g),
    ],
)
def test_stock_code_raises(misuse):
    errors = (TypeError, ValueError, NotImplementedError)
    with pytest.raises(errors):
        misuse(example())
    with pytest.raises(errors, match=r"sparse_optax|SparseGrad"):
        jax.jit(misuse)(example())
