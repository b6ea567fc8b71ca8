"""Random losses, composed of lookups, other uses and control flow."""

import functools
import itertools
import math
import os
import random
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import sparse_optax as so
from gradient_checks import assert_close, checked_grad, normal
from sparse_optax._src.engine import stages

TABLES = {
    "a": normal(13, 2, seed=1),
    "b": normal(13, 2, seed=2),
    "c": normal(11, seed=3),
}

# After a matrix product, these are what a dense model does with its outputs.
SINGLE_LOOKUPS = [lambda t, i: t[i[0] % len(t)], lambda t, i: t[2]]
LOOKUPS = [
    *SINGLE_LOOKUPS,
    lambda t, i: t[i],
    lambda t, i: t[jnp.stack([i, i + 1])].mean(1),
    lambda t, i: jnp.take(t, i, axis=0, mode="clip"),
    lambda t, i: jnp.take(t, i, axis=0, mode="wrap"),
    lambda t, i: jnp.take(t, i, axis=0, fill_value=0.5),
    lambda t, i: jax.vmap(lambda j: t[j])(i),
    lambda t, i: so.lookup(t, i % (len(t) + 1) - 1),
    lambda t, i: t[i, ..., -1:] if t.ndim > 1 else t[i],
    lambda t, i: jnp.tensordot(jax.nn.one_hot(i, len(t)), t, 1),
    lambda t, i: so.embedding_bag(t, i % (len(t) + 1) - 1, combiner="mean"),
]
OTHER_USES = [
    lambda t, i: t.mean(),
    lambda t, i: t * t,
    lambda t, i: t[1:4],
]
columns = lambda t: t.reshape(len(t), -1)
ROW_BY_ROW = [
    lambda t, i: jnp.tanh(t) * t,
    lambda t, i: jax.nn.softplus(t),
    lambda t, i: t * jnp.cos(i[1]),
    lambda t, i: jnp.where(i[0] > 0, t, 1 - t),
    lambda t, i: t / jnp.sqrt(1 + jnp.sum(t * t, range(1, t.ndim), keepdims=True)),
    lambda t, i: jax.nn.softmax(columns(t)),
    lambda t, i: jnp.stack([t, -t * t], 1),
    lambda t, i: columns(t).T[::-1].cumsum(0).T,
    lambda t, i: columns(t).max(1),
    lambda t, i: jnp.concatenate([columns(t), columns(t)[:, :1] ** 2], 1),
    lambda t, i: jnp.concatenate([jnp.zeros_like(t[:2]), t]),
    lambda t, i: jnp.concatenate([t[1:], 2 * t[:3]]),
    lambda t, i: t[::-1] + t,
    lambda t, i: t.at[i[0]].set(1.0),
    lambda t, i: t.at[i[:2]].add(0.5),
    lambda t, i: lax.pad(t, 0.5, [(1, 0, 1)] + [(0, 0, 0)] * (t.ndim - 1)),
    # In range: under `jit`, XLA merges two dynamic slices without clamping each.
    lambda t, i: lax.dynamic_slice_in_dim(t, i[2] % 2, len(t) - 1),
    lambda t, i: t * jnp.arange(t.size).reshape(t.shape) / t.size,
]
PRODUCTS = [lambda t, i: columns(t) @ normal(math.prod(t.shape[1:]), 3, seed=4)]
MIXING = [
    lambda t, i: jnp.cumsum(t, axis=0) / 4,
    lambda t, i: t - t.mean(0),
    lambda t, i: jax.nn.softmax(t, axis=0),
    lambda t, i: jnp.tensordot(normal(len(t), len(t), seed=5), t, 1) / 4,
]


def scan(f, g):
    def loss(p, i):
        step = lambda c, j: (jnp.sin(c) + f(p, j), g(p, j))
        total, terms = lax.scan(step, 0.0, jnp.stack([i, i[::-1] - 1]))
        return total + terms.sum()

    return loss


COMBINERS = [
    lambda f, g: lambda p, i: f(p, i) * g(p, i + 2),
    lambda f, g: lambda p, i: jax.jit(f)(p, i) - g(p, i),
    lambda f, g: lambda p, i: jax.checkpoint(f)(p, i) + g(p, i),
    lambda f, g: lambda p, i: lax.cond(i[0] % 2, f, g, p, i),
    scan,
]


def random_loss(rng, depth, looked_up, otherwise_used):
    """A loss. Adds the names of the tables that it reads to the two sets."""
    if depth:
        parts = [
            random_loss(rng, rng.randrange(depth), looked_up, otherwise_used),
            random_loss(rng, depth - 1, looked_up, otherwise_used),
        ]
        return rng.choice(COMBINERS)(*rng.sample(parts, 2))
    name, is_lookup = rng.choice(list(TABLES)), rng.random() < 0.85
    read = rng.choice(LOOKUPS if is_lookup else OTHER_USES)
    is_single = read in SINGLE_LOOKUPS
    work = ROW_BY_ROW + ([] if is_single else PRODUCTS)
    work = rng.sample(work, rng.randrange(3)) if is_lookup else []
    (looked_up if is_lookup else otherwise_used).add(name)
    if is_lookup and not is_single and rng.random() < 0.1:
        work.insert(rng.randint(0, len(work)), rng.choice(MIXING))
        otherwise_used.add(name)

    def loss(p, i):
        table = functools.reduce(lambda t, f: f(t, i), work, p[name])
        return jnp.sin(read(table, i)).mean()

    return loss


# Seed 416 reads one element of as many rows as a product has columns.
@pytest.mark.parametrize(
    "seed", sorted({*range(int(os.environ.get("SPARSE_OPTAX_PROGRAMS", 48))), 416})
)
def test_gradient_equals_jax(seed):
    rng, looked_up, otherwise_used = random.Random(seed), set(), set()
    loss = random_loss(
        rng, 3 if seed < 12 else rng.choice([0, 0, 0, 1]), looked_up, otherwise_used
    )
    ids = np.array([rng.randrange(-15, 15) for _ in range(4)])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", so.DenseGradientWarning)
        grads = checked_grad(loss, TABLES, ids)

    for name, grad in grads.items():
        is_sparse = isinstance(grad, so.SparseGrad)
        count = sum(f"['{name}']" in str(warning.message) for warning in caught)
        if name not in otherwise_used:
            assert (is_sparse, count) == (name in looked_up, 0)
        elif name in looked_up:
            assert (is_sparse, count) == (False, 1)


def drawn(seed, looked_up, otherwise_used):
    rng = random.Random(seed)
    loss = random_loss(rng, 2, looked_up, otherwise_used)
    return rng, loss, np.array([rng.randrange(-15, 15) for _ in range(4)])


# Each leaves a row of zeros at zero, so that the sparse step is the dense one.
STAGES = [
    optax.clip(0.05),
    optax.clip_by_global_norm(0.1),
    optax.clip_by_block_rms(0.01),
    optax.scale_by_schedule(lambda count: 1.5 + count),
    optax.zero_nans(),
    optax.apply_if_finite(optax.scale(0.5), 1),
    so.scale_by_adagrad(eps=0.1),
    so.scale_by_rowwise_adagrad(eps=0.1),
    so.lazy(optax.scale_by_rss()),
]


@pytest.mark.filterwarnings("ignore::sparse_optax.DenseGradientWarning")
@pytest.mark.parametrize("seed", range(100, 112))
def test_sparsified_step_equals_the_dense_one(seed):
    looked_up, otherwise_used, seen = set(), set(), []
    rng, loss, ids = drawn(seed, looked_up, otherwise_used)

    def note(grads, state, params=None):
        seen.append({k for k, x in grads.items() if isinstance(x, so.SparseGrad)})
        return grads, state

    spy = stages.stage(optax.init_empty_state, note)
    tx = optax.chain(spy, *rng.sample(STAGES, 3))

    def step(params, state, ids):
        value, grads = jax.value_and_grad(loss)(params, ids)
        return so.apply_gradients(tx, grads, state, params), value, grads

    both = jax.jit(lambda *args: (step(*args), so.sparsify(step)(*args)))
    dense, sparsified = both(TABLES, tx.init(TABLES), ids)
    assert_close(sparsified, dense)
    assert seen[-1] >= looked_up - otherwise_used


@pytest.mark.filterwarnings("ignore::sparse_optax.DenseGradientWarning")
@pytest.mark.parametrize("seed", range(200, 212))
def test_16_bit_gradient_is_the_float32_one_but_for_rounding(seed):
    rng, loss, ids = drawn(seed, set(), set())
    dtype = rng.choice([jnp.bfloat16, jnp.float16])
    tables = optax.tree.cast(TABLES, dtype)
    wide_loss = lambda p: loss(optax.tree.cast(p, jnp.float32), ids)

    @jax.jit
    def gradients(p):
        sparse = so.to_dense(so.grad(wide_loss)(p)), so.sparsify(jax.grad(wide_loss))(p)
        return sparse, jax.grad(wide_loss)(optax.tree.cast(p, jnp.float32))

    results, expected = gradients(tables)
    info = jnp.finfo(dtype)
    for grads, name in itertools.product(results, tables):
        assert grads[name].dtype == dtype
        np.testing.assert_allclose(
            np.float32(grads[name]), expected[name], rtol=float(info.eps), atol=1e-6
        )
