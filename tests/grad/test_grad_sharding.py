"""Sparse gradients of sharded tables."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import sparse_optax as so
from gradient_checks import assert_close, largest_collective, normal

ROWS = 4096
TABLE = normal(ROWS, 4)
IDS = np.array([[1, 4000, 1], [2048, 0, 7], [7, 4095, 3], [1, 9, 2047]], np.int32)
SPECS = [P(), P("x"), P(None, "y"), P("x", "y")]


def mesh_of(axis_type):
    return jax.make_mesh(
        (2, 2), ("x", "y"), (axis_type,) * 2, devices=jax.devices("cpu")[:4]
    )


def score(rows):
    return jnp.sin(rows).sum()


@functools.cache
def expected_step(loss=lambda t: score(t[IDS].sum(1))):
    value, grad = jax.jit(jax.value_and_grad(loss))(TABLE)
    return TABLE - grad, value


def check_step(step, spec, expected):
    """Runs `step` on the current mesh, where nothing may grow with the table."""
    args = jax.device_put(TABLE, spec), jax.device_put(IDS, P("x"))
    sharding = args[0].sharding
    compiled = jax.jit(step, donate_argnums=0).lower(*args).compile()
    table, value = compiled(*args)
    assert table.sharding.is_equivalent_to(sharding, 2)
    assert_close(jax.device_get((table, value)), jax.device_get(expected))
    assert largest_collective(compiled) < ROWS / 4
    assert compiled.memory_analysis().temp_size_in_bytes < ROWS * 2


def explicit_step(loss):
    def step(table, ids):
        value, grad = so.value_and_grad(loss, sparse=True)(table, ids)
        return table - grad, value

    return step


def sparsified_step(loss):
    @so.sparsify
    def step(table, ids):
        tx = optax.chain(optax.clip_by_global_norm(1e3), so.sgd(1.0))
        value, grad = jax.value_and_grad(loss)(table, ids)
        updates, _ = tx.update(grad, tx.init(table), table)
        return optax.apply_updates(table, updates), value

    return step


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("make_step", "spec"),
    [*((explicit_step, spec) for spec in SPECS), (sparsified_step, P("x", "y"))],
)
def test_indexing(make_step, axis_type, spec):
    def loss(table, ids):
        sharding = P("x") if axis_type is AxisType.Explicit else None
        return score(table.at[ids].get(out_sharding=sharding).sum(1))

    expected = expected_step()
    with jax.set_mesh(mesh_of(axis_type)):
        check_step(make_step(loss), spec, expected)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_our_lookups_in_control_flow(axis_type):
    def loss(table, ids):
        offsets, weights = np.array([0, 3]), np.arange(12.0).reshape(4, 3) / 12
        term = lambda j: score(so.lookup(table, j))
        either = lambda j: jax.lax.cond(j.sum() > 5000, term, lambda j: term(j[:2]), j)
        return (
            score(so.embedding_bag(table, ids, combiner="mean"))
            + score(so.embedding_bag(table, ids, weights=weights))
            + score(so.embedding_bag(table, ids[:, 0], offsets=offsets))
            + jax.lax.map(either, ids.T).sum()
        )

    expected = expected_step(lambda t: loss(t, jnp.asarray(IDS)))
    with jax.set_mesh(mesh_of(axis_type)):
        check_step(explicit_step(loss), P("x", "y"), expected)
        args = jax.device_put(TABLE, P("x", "y")), jax.device_put(IDS, P("x"))
        dense = np.asarray(jax.jit(jax.grad(loss))(*args))
    assert_close(TABLE - dense, expected[0])


def test_sharding_constraint_on_the_table():
    def loss(table, ids):
        return score(jax.lax.with_sharding_constraint(table, P("x"))[ids].sum(1))

    expected = expected_step()
    with jax.set_mesh(mesh_of(AxisType.Auto)):
        check_step(explicit_step(loss), P("x"), expected)


def local_loss(table, ids):
    return jax.lax.psum(score(table[ids].sum(1)), "x")


@pytest.mark.parametrize("make_step", [explicit_step, sparsified_step])
def test_inside_shard_map_the_gradient_is_already_summed(make_step):
    step = jax.shard_map(make_step(local_loss), in_specs=(P(), P("x")), out_specs=P())
    expected = expected_step()
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        check_step(step, P(), expected)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("make_step", [explicit_step, sparsified_step])
def test_shard_map_inside_the_loss(make_step, check_vma):
    loss = jax.shard_map(
        local_loss, in_specs=(P(), P("x")), out_specs=P(), check_vma=check_vma
    )
    expected = expected_step()
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        check_step(make_step(loss), P(), expected)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [P("x"), P("x", "y")], ids=str)
def test_shard_map_that_looks_up_its_own_rows(spec, axis_type):
    @jax.shard_map(in_specs=(spec, P("x")), out_specs=P(None, *spec[1:]))
    def bags(table, ids):
        ids = jax.lax.all_gather(ids, "x", tiled=True)
        ids -= jax.lax.axis_index("x") * len(table)
        return jax.lax.psum(so.embedding_bag(table, ids), "x")

    expected = expected_step()
    with jax.set_mesh(mesh_of(axis_type)):
        check_step(explicit_step(lambda t, i: score(bags(t, i))), spec, expected)
