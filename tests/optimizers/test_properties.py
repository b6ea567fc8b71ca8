"""Seeded properties over ids and widths, against NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import sparse_optax as so
from support import (
    BACKENDS,
    CLASSIC,
    OPTIMIZERS,
    assert_close,
    in_turn,
    on_backend,
    train,
)

ROWS = 100
quick = functools.partial(settings, derandomize=True, deadline=None, database=None)
widths = st.sampled_from([0, 1, 3, 8, 13, 31, 70])


@st.composite
def id_arrays(draw):
    dtype = draw(st.sampled_from([np.int8, np.uint8, np.int16, np.int32, np.int64]))
    size = draw(st.sampled_from([0, 1, 9, 3000]))
    low, high = draw(
        st.sampled_from([(0, ROWS), (-40, ROWS), (7, 8), (-3, 0), (-1, 3)])
    )
    if dtype == np.uint8:
        low, high = max(low, 0), max(high, 1)
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    return rng.integers(low, high, size).astype(dtype)


def problem(ids, width):
    """Values, NaN for padding, that sum exactly; and their dense sum."""
    values = np.random.default_rng(0).integers(-8, 9, (len(ids), width)) / 8
    dense = np.zeros((ROWS, width), np.float32)
    np.add.at(dense, ids[ids >= 0], values[ids >= 0])
    values[ids < 0] = np.nan
    return values.astype(np.float32), dense


def check_coalesced(ids, values, original_ids, dense):
    first = np.full(len(original_ids), -1)
    unique, positions = np.unique(original_ids, return_index=True)
    first[positions] = np.maximum(unique.astype(int), -1)
    np.testing.assert_array_equal(ids, first)
    np.testing.assert_array_equal(
        values, np.where(first[:, None] >= 0, dense[first], 0)
    )


@pytest.mark.parametrize("backend", BACKENDS)
@quick(max_examples=20)
@given(id_arrays(), widths)
@example(np.arange(-5, 95) // 3, 3)
def test_coalesce_and_to_dense(backend, ids, width):
    values, dense = problem(ids, width)
    with on_backend(backend):
        grad = so.SparseGrad(ids, values, ROWS)
        merged, actual = jax.jit(lambda g: (g.coalesce(), g.to_dense()))(grad)
    np.testing.assert_array_equal(actual, dense)
    check_coalesced(merged.indices, merged.values, ids, dense)


@pytest.mark.parametrize(
    ("name", "other"), in_turn([*CLASSIC, "smart_decay_adam"], BACKENDS[1:])
)
@quick(max_examples=6)
@given(id_arrays(), widths)
@example(np.arange(3000) % 97 - 5, 31)
@example(np.arange(3000) % 97 - 5, 32)
@example(np.arange(9), 0)
def test_a_sparse_step_is_the_dense_step_on_listed_rows(name, other, ids, width):
    tx, (values, dense) = OPTIMIZERS[name](), problem(ids, width)
    table = np.random.default_rng(1).normal(size=(ROWS, width)).astype(np.float32)
    listed = np.isin(np.arange(ROWS), ids)

    def on_listed(new, old):
        return np.where(listed, new.T, old.T).T if new.ndim else new

    expected = jax.tree.map(
        on_listed, train(tx, table, [dense] * 2), (table, tx.init(table))
    )
    for backend in BACKENDS[0], other:
        with on_backend(backend):
            actual = train(tx, jnp.array(table), [so.SparseGrad(ids, values, ROWS)] * 2)
        assert_close(actual, expected)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("stride", [1, 16, 30_011])
def test_many_ids_are_summed_and_a_nan_stays_in_its_row(backend, stride):
    rng = np.random.default_rng(0)
    ids = np.where(rng.random(70_001) < 0.3, 17, rng.integers(0, 70_000, 70_001))
    values = rng.integers(-8, 9, (len(ids), 2)).astype(np.float32)
    values[np.flatnonzero(ids != 17)[:9], 0] = np.nan
    sums, expected = np.zeros((70_000, 2), np.float32), np.zeros_like(values)
    np.add.at(sums, ids, values)
    unique, firsts = np.unique(ids, return_index=True)
    expected[firsts] = sums[unique]
    with on_backend(backend):
        merged = jax.jit(so.SparseGrad.coalesce)(
            so.SparseGrad(ids * stride, values, 2**31 - 1)
        )
        added = jax.jit(so.SparseGrad.to_dense)(so.SparseGrad(ids, values, 70_000))
    np.testing.assert_array_equal(np.flatnonzero(merged.indices >= 0), np.sort(firsts))
    np.testing.assert_array_equal(merged.values, expected)
    np.testing.assert_array_equal(added, sums)
