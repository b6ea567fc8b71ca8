"""Quantizing and reading sharded tables."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import sparse_optax as so
from support import (
    BACKENDS,
    assert_close,
    assert_same_bits,
    cpu_mesh,
    in_turn,
    normal,
    on_backend,
)

each_size = pytest.mark.parametrize("bits", [8, 4])
each_kind = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
LAYOUTS = {
    "rows": (jax.P("model"), 7),
    "all rows": (jax.P(("data", "model")), 8),
    "replicated": (jax.P(), 7),
    "columns": (jax.P(None, "model"), 8),
    "both": (jax.P("data", "model"), 12),
}


def put(x, mesh, spec):
    return jax.device_put(x, jax.NamedSharding(mesh, spec))


def collectives_in(compiled):
    kinds = r" (all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\("
    return set(re.findall(kinds, compiled.as_text()))


def reads(table, ids, weights):
    def bags(weights):
        ragged = dict(offsets=np.array([0, 3, 3, 20]), combiner="mean")
        return (
            so.embedding_bag(table, ids, weights=weights, combiner="sqrtn"),
            so.embedding_bag(table, ids, combiner="max"),
            so.embedding_bag(table, ids.ravel(), **ragged),
        )

    slopes = jax.grad(lambda x: jnp.sum(bags(x)[0] ** 2))(weights)
    return so.lookup(table, ids), bags(weights), slopes


@each_size
@each_kind
@pytest.mark.parametrize(("layout", "backend"), in_turn(LAYOUTS, BACKENDS))
def test_a_mesh_gives_the_results_of_one_device(layout, backend, kind, bits):
    mesh, (spec, width) = cpu_mesh(kind, data=2, model=2), LAYOUTS[layout]
    table, ids = normal(0, 16, width), np.random.default_rng(0).integers(-1, 16, (8, 3))
    batch = ids, normal(1, 8, 3)
    plain, sharded = so.quantize(table, bits), put(table, mesh, spec)
    with on_backend(backend):
        small = so.quantize(sharded, bits)
        with jax.set_mesh(mesh):
            found = jax.jit(reads)(small, *put(batch, mesh, jax.P("data")))
    assert_same_bits(small, plain)
    assert_same_bits(small.dequantize(), plain.dequantize())
    by_row = jax.NamedSharding(mesh, jax.P(*spec[:1]))
    assert small.scales.sharding.is_equivalent_to(by_row, 1)
    assert small.codes.sharding.shard_shape((16, 8))[0] == by_row.shard_shape((16,))[0]
    if bits == 8 or kind == AxisType.Explicit:  # else the compiler places the columns
        assert small.codes.sharding.is_equivalent_to(sharded.sharding, 2)
    assert_close(found, jax.jit(reads)(plain.dequantize(), *batch))


@pytest.mark.in_place
@each_size
@each_kind
def test_each_device_quantizes_its_own_rows_in_pieces(kind, bits):
    by_row = jax.NamedSharding(cpu_mesh(kind, rows=4), jax.P("rows"))
    table = jax.ShapeDtypeStruct((1_000_000, 64), jnp.float32, sharding=by_row)
    compiled = jax.jit(so.quantize, static_argnums=1).lower(table, bits).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**21
    assert not collectives_in(compiled)


@pytest.mark.in_place
@each_size
@each_kind
@pytest.mark.parametrize("backend", ["accelerator", BACKENDS[0]])
def test_no_device_gets_the_table(backend, kind, bits):
    mesh, table = cpu_mesh(kind, rows=4), jnp.ones((200_000, 33))
    batch = put((np.ones((8, 3), int), normal(1, 8, 3)), mesh, jax.P("rows"))
    with on_backend(backend), jax.set_mesh(mesh):
        small = so.quantize(put(table, mesh, jax.P("rows")), bits)
        compiled = jax.jit(reads).lower(small, *batch).compile()
    assert small.codes.addressable_shards[0].data.shape[0] == 50_000
    assert compiled.memory_analysis().temp_size_in_bytes < 200_000  # a byte a row


@each_size
@each_kind
@pytest.mark.parametrize("read", [so.lookup, so.embedding_bag])
def test_a_large_batch_goes_to_the_owners_as_for_a_float_table(read, kind, bits):
    mesh, table = cpu_mesh(kind, rows=8), normal(0, 4096, 63)
    ids = np.random.default_rng(0).integers(-1, 4096, (16_384, 2))
    small = so.quantize(put(table, mesh, jax.P("rows")), bits)
    given = small, put(ids, mesh, jax.P("rows"))
    with jax.set_mesh(mesh):
        compiled = jax.jit(read).lower(*given).compile()
    assert "all-to-all" in collectives_in(compiled)
    assert_close(compiled(*given), read(so.quantize(table, bits).dequantize(), ids))


@each_size
def test_inside_shard_map(bits):
    mesh, table, ids = cpu_mesh(rows=2), normal(0, 6000, 31), np.array([[2, 0], [1, 1]])
    own = lambda table, ids: so.embedding_bag(so.quantize(table, bits), ids)
    run = jax.jit(jax.shard_map(own, mesh=mesh, out_specs=jax.P("rows")))
    found = run(*put((table, ids), mesh, jax.P("rows")))
    assert_close(found, own(table, ids + np.array([[0], [3000]])))


@each_kind
def test_a_byte_cannot_lie_on_two_devices(kind):
    table = put(normal(0, 4, 6), cpu_mesh(kind, model=2), jax.P(None, "model"))
    with pytest.raises(Exception, match="odd number of them, 3"):
        so.quantize(table, 4)


def test_under_a_mesh_that_no_argument_is_on():
    table = np.asarray(normal(0, 64, 8))
    expected = so.quantize(table)
    with jax.set_mesh(cpu_mesh(jax.sharding.AxisType.Auto, x=4)):
        on_one = jnp.asarray(table, jnp.float32)
        found, rows = so.quantize(on_one), jax.jit(so.lookup)(on_one, np.int32([3]))
    assert_same_bits((found, rows), (expected, table[3:4]))
