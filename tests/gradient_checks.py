"""Assertions that the tests of sparse gradients share."""

import math
import re

import jax
import numpy as np

import sparse_optax as so


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def assert_close(actual, expected):
    """Equal trees, up to the order of float32 sums. `actual` may be sparse."""

    def check(actual, expected):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        actual, expected = (np.asarray(x, np.complex128) for x in (actual, expected))
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)

    jax.tree.map(check, so.to_dense(actual), expected)


def checked_grad(loss, *args, sparse=None):
    """The jitted `so.grad`, once it and the value are found equal to JAX's."""

    def both(*args):
        value, grads = so.value_and_grad(loss, sparse=sparse)(*args)
        return grads, (value, so.to_dense(grads)), jax.value_and_grad(loss)(*args)

    grads, actual, expected = jax.jit(both)(*args)
    assert_close(actual, expected)
    return grads


def temporary_bytes(jitted, *args):
    return jitted.lower(*args).compile().memory_analysis().temp_size_in_bytes


def largest_collective(compiled):
    """The most elements that any collective of a compiled program gives."""
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    results = re.findall(rf"= (.*?) (?:{kinds})(?:-start)?\(", compiled.as_text())
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(results))
    return max((math.prod(map(int, s.split(","))) for s in shapes), default=0)


def assert_costs_the_batch(step, tables, *args):
    """`step` takes and returns `tables` first. It must do no work on all rows."""
    compiled = jax.jit(step, donate_argnums=0).lower(tables, *args).compile()
    rows = max(max(x.shape, default=0) for x in jax.tree.leaves(tables))
    assert compiled.memory_analysis().temp_size_in_bytes < rows
    cost = compiled.cost_analysis()
    assert cost.get("flops", 0) + cost.get("transcendentals", 0) < rows
