"""`lookup` and `embedding_bag` read a quantized table as they read its float form."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparse_optax as so
from support import (
    BACKENDS,
    CPU_BACKENDS,
    assert_close,
    assert_same_bits,
    in_turn,
    native_calls_in,
    normal,
    on_backend,
)

each_size = pytest.mark.parametrize("bits", [8, 4])
IDS = np.random.default_rng(0).integers(-2, 11, (6, 5))
WEIGHTS, OFFSETS = abs(normal(1, 6, 5)), np.array([0, 0, 1, 14, 30])
ROW_SHAPES = (1,), (2,), (5,), (6,), (16,), (3, 3), (46,), (139,)


def bags(table, ids=IDS, weights=WEIGHTS):
    ragged = dict(ids=ids.ravel(), offsets=OFFSETS)
    return [
        so.embedding_bag(table, ids, padding_id=3),
        so.embedding_bag(table, ids, weights=weights, combiner="sqrtn"),
        so.embedding_bag(table, ids, combiner="max"),
        so.embedding_bag(table, **ragged, combiner="mean"),
        so.embedding_bag(table, **ragged, weights=weights.ravel()),
        so.embedding_bag(table, **ragged, combiner="max"),
    ]


@each_size
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("row_shape", "dtype"),
    in_turn(ROW_SHAPES, ["float32", "float32", "float32", "bfloat16", "float16"]),
)
def test_reads_equal_those_of_the_float_table(row_shape, dtype, backend, bits):
    small = so.quantize(normal(0, 11, *row_shape).astype(dtype), bits)
    read = lambda table: (so.lookup(table, IDS), bags(table))
    with on_backend(backend):
        (rows, sums), wanted = (jax.jit(read)(x) for x in (small, small.dequantize()))
    assert_same_bits(rows, wanted[0])
    assert_close(sums, wanted[1], max(1e-6, float(jnp.finfo(dtype).eps)))


@each_size
def test_float64(bits):
    with jax.enable_x64():
        small = so.quantize(np.asarray(normal(0, 11, 5), float), bits)
        assert small.dtype == np.float64
        assert_close(jax.jit(bags)(small), jax.jit(bags)(small.dequantize()), 1e-12)


@pytest.mark.skipif("native" not in CPU_BACKENDS, reason="no native back end")
@each_size
@pytest.mark.parametrize("read", [so.lookup, so.embedding_bag])
def test_a_read_is_one_routine(read, bits):
    traced = jax.jit(read).trace(so.quantize(normal(0, 11, 7), bits), IDS)
    assert native_calls_in(traced) == ["read"]


@pytest.mark.in_place
@each_size
@pytest.mark.parametrize(
    ("backend", "dtype"), in_turn(BACKENDS, ["float32", "bfloat16"])
)
def test_reads_and_their_gradients_cost_the_batch(backend, dtype, bits):
    table = jax.ShapeDtypeStruct((1_000_000, 33), dtype)
    small = jax.eval_shape(lambda x: so.quantize(x, bits), table)

    def work(table, ids, weights):
        loss = lambda weights: sum(x.sum() for x in bags(table, ids, weights))
        each = jax.vmap(so.lookup, (None, 0))(table, ids)
        return jax.value_and_grad(loss)(weights), each

    with on_backend(backend):
        compiled = jax.jit(work).lower(small, IDS, WEIGHTS).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1_000_000  # a byte a row


def loss(params, table, ids=IDS):
    total = sum(
        jnp.tanh(x @ params["head"]).sum() for x in bags(table, ids, params["w"])
    )
    return total + jnp.sum(so.lookup(table, ids) * so.lookup(params["other"], ids))


def some_params():
    return dict(w=WEIGHTS, head=normal(2, 5), other=normal(3, 2000, 5))


@pytest.mark.parametrize(
    ("grad", "bits"),
    in_turn(
        [
            jax.grad,
            lambda f: lambda *xs: so.to_dense(so.grad(f)(*xs)),
            lambda f: jax.grad(jax.checkpoint(jax.jit(f))),
            lambda f: jax.grad(lambda *xs: optax.tree.norm(jax.grad(f)(*xs))),
        ],
        [4, 8],
    ),
)
def test_other_things_can_be_differentiated(grad, bits):
    small, run = so.quantize(normal(0, 11, 5), bits), jax.jit(grad(loss))
    assert_close(run(some_params(), small), run(some_params(), small.dequantize()))


@each_size
def test_a_train_state_steps_beside_a_quantized_table(bits):
    small = so.quantize(normal(0, 2000, 5), bits)

    @so.jit
    def step(state, table, ids):
        return state.apply_gradients(grads=jax.grad(loss)(state.params, table, ids))

    start = lambda: so.TrainState.create(params=some_params(), tx=optax.sgd(0.1, 0.9))
    found, wanted = (step(start(), x, IDS).params for x in (small, small.dequantize()))
    assert_close(found, wanted)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize(
    "read", [so.lookup, so.embedding_bag, lambda x, _: x.dequantize()]
)
def test_the_table_has_no_gradient(read, wrap):
    table, total = normal(0, 11, 4), wrap(lambda small: read(small, IDS).sum())
    with pytest.raises(TypeError, match="QuantizedTable has no gradient"):
        jax.grad(total, allow_int=True)(so.quantize(table))
    for grad in jax.grad, so.grad:
        with pytest.raises(TypeError, match="QuantizedTable has no gradient"):
            grad(lambda x: total(so.quantize(x)))(table)
    stopped = lambda x: total(jax.lax.stop_gradient(so.quantize(x)))
    assert not jax.grad(stopped)(table).any()


def test_bad_reads():
    small = so.quantize(normal(0, 11, 4))
    with pytest.raises(IndexError, match="id 11 is out of range"):
        so.lookup(small, [11])
    for as_an_array in lambda x: x[IDS], np.asarray, jnp.asarray:
        with pytest.raises(TypeError, match=r"sparse_optax\.lookup"):
            as_an_array(small)
    cast = jax.tree.map(lambda x: x.astype("bfloat16"), small)
    for broken in cast, dataclasses.replace(small, scales=small.scales[:5]):
        with pytest.raises(ValueError, match="do not cast its arrays"):
            so.embedding_bag(broken, IDS)
