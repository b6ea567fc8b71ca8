"""What `quantize` makes of a table, and the memory that it takes to do so."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sparse_optax as so
from support import BACKENDS, assert_same_bits, in_turn, normal, on_backend

each_size = pytest.mark.parametrize("bits", [8, 4])
DTYPES = "float32", "bfloat16", "float16"


@each_size
@pytest.mark.parametrize(
    ("shape", "dtype"), in_turn([(9, 32), (9, 7), (9, 1), (9, 2, 3), (1, 2)], DTYPES)
)
def test_each_element_is_within_half_a_small_step(shape, dtype, bits):
    sizes = 2.0 ** np.arange(-4, shape[0] - 4).reshape(-1, *[1] * len(shape[1:]))
    table = (normal(0, *shape) * sizes).astype(dtype)
    small = so.quantize(table, bits)
    whole = small.dequantize()
    assert (small.shape, small.dtype) == (whole.shape, whole.dtype) == (shape, dtype)
    found, wanted = (np.asarray(x, float).reshape(shape[0], -1) for x in (whole, table))
    steps, largest = abs(np.asarray(small.scales, float)), abs(wanted).max(1)
    assert (steps <= largest / (2 ** (bits - 1) - 1) * (1 + 2**-23)).all()
    cast = largest * float(jnp.finfo(dtype).eps)
    assert (abs(found - wanted).max(1) <= steps / 2 + cast).all()


@pytest.mark.optimized
def test_quantizing_again_changes_nothing_at_8_bits():
    largest = np.arange(2**23, 2**24, 3).astype(np.float32)  # a third of the mantissas
    small = so.quantize(largest[:, None] * np.float32([1, -0.3]))
    assert (small.scales == largest / np.float32(127)).all()
    assert_same_bits(so.quantize(small.dequantize()), small)


def test_the_saved_format():
    table = jnp.array([[-4, 0.5, 3.5, -0.5, 1], [8, -7, 0, 1, 2]])
    wide, narrow = so.quantize(table), so.quantize(table, 4)
    paths = [jax.tree_util.keystr(x) for x, _ in jax.tree.leaves_with_path(wide)]
    assert paths == [".codes", ".scales"]
    codes = np.int8([[-127, 16, 111, -16, 32], [127, -111, 0, 16, 32]])
    assert_same_bits(jax.tree.leaves(wide), [codes, np.float32([4 / 127, 8 / 127])])
    pairs = np.uint8([[0x18, 0xF7, 0x02], [0x78, 0xF0, 0x0E]])
    assert_same_bits(jax.tree.leaves(narrow), [pairs, np.float32([0.5, -1])])


@pytest.mark.parametrize(("bits", "share"), [(8, 0.3), (4, 0.16)])
def test_the_memory_at_width_32(bits, share):
    table = normal(0, 10, 32)
    arrays = jax.tree.leaves(so.quantize(table, bits))
    assert sum(x.nbytes for x in arrays) <= share * table.nbytes


@each_size
@pytest.mark.parametrize("dtype", DTYPES)
def test_zeros_stay_zero_and_the_largest_floats_stay_finite(dtype, bits):
    most, tiny = float(jnp.finfo(dtype).max), float(jnp.finfo(dtype).tiny)
    rows = [0, 0, 0], [most, -most, 0], [-most, 0.99 * most, 0], [tiny, 0, 0]
    table = np.array(rows).astype(jnp.dtype(dtype))
    whole = so.quantize(table, bits).dequantize()
    assert_same_bits(whole[0], table[0])
    assert not whole[:, 2].any()
    found = np.asarray(whole, float)
    np.testing.assert_allclose(found[1:3], rows[1:3], rtol=2 ** (1 - bits) + 2**-7)
    assert 0 <= found[3, 0] <= tiny


@each_size
@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
@pytest.mark.parametrize("zeros", [np.zeros, jnp.zeros])
def test_an_empty_table(zeros, shape, bits):
    small = so.quantize(zeros(shape, "float32"), bits)
    assert small.dequantize().shape == shape
    assert so.embedding_bag(small, [[-1, -1]]).tolist() == [[0] * shape[1]]


@each_size
def test_pieces_give_the_same_bits_on_every_way(bits, tmp_path):
    table = normal(0, 40_001, 33)
    np.save(tmp_path / "table.npy", table)
    mapped = np.load(tmp_path / "table.npy", mmap_mode="r")
    with on_backend("accelerator"):  # which takes the table at once
        whole = so.quantize(table, bits)
    for given in table, np.asfortranarray(table), np.asarray(table, float), mapped:
        assert_same_bits(so.quantize(given, bits), whole)
    assert_same_bits(jax.jit(so.quantize, static_argnums=1)(table, bits), whole)
    assert_same_bits(jax.jit(lambda: so.quantize(mapped, bits))(), whole)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_stack_of_tables_under_vmap(backend):
    tables, ids = normal(0, 2, 5, 3), jnp.array([[4, -1], [0, 2]])
    read = lambda table, ids: so.lookup(so.quantize(table, 4), ids)
    with on_backend(backend):
        found = jax.vmap(read)(tables, ids)
        assert_same_bits(found, jnp.stack(list(map(read, tables, ids))))


@pytest.mark.in_place
@each_size
@pytest.mark.parametrize("dtype", DTYPES)
def test_there_is_no_temporary_of_the_tables_size(dtype, bits):
    table = jax.ShapeDtypeStruct((1_000_000, 63), dtype)
    compiled = jax.jit(so.quantize, static_argnums=1).lower(table, bits).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**21


def test_a_host_array_is_read_in_pieces():
    table = np.broadcast_to(np.arange(64.0), (200_000, 64))  # any copy would be traced
    so.quantize(table[:1])
    tracemalloc.start()
    try:
        small = so.quantize(table)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert small.shape == table.shape and peak < table.size * 2


@each_size
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_row_that_is_not_finite_raises_or_under_jit_is_nan(bad, bits):
    table = jnp.ones((5, 40)).at[3, 17].set(bad).at[4].set(bad)
    for given in table, np.asarray(table):
        with pytest.raises(ValueError, match="in 2 of its rows, first in row 3"):
            so.quantize(given, bits)
    whole = jax.jit(lambda x: so.quantize(x, bits).dequantize())(table)
    assert (whole[:3] == 1).all() and jnp.isnan(whole[3:]).all()


@pytest.mark.parametrize(
    ("table", "bits", "error", "words"),
    [
        *((np.ones((2, 2)), x, ValueError, "bits is") for x in (2, 16, 8.0, "8", None)),
        (np.ones((2, 2), np.int32), 8, TypeError, "dtype int32"),
        (np.ones((2, 2), bool), 8, TypeError, "dtype bool"),
        (np.ones((2, 2), np.complex64), 8, TypeError, "dtype complex64"),
        (np.ones(2), 8, ValueError, "Leave a vector"),
        ({"a": np.ones((2, 2))}, 8, TypeError, "jax.tree.map"),
    ],
)
def test_bad_input(table, bits, error, words):
    with pytest.raises(error, match=words):
        so.quantize(table, bits)
