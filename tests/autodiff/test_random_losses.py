"""Random losses, composed of lookups, other uses and control flow."""

import random
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import sparse_optax as so
from gradient_checks import checked_grad, normal

TABLES = {"a": normal(9, 2, seed=1), "b": normal(9, 2, seed=2), "c": normal(7, seed=3)}

LOOKUPS = [
    lambda t, i: t[i],
    lambda t, i: t[i[0]],
    lambda t, i: t[2],
    lambda t, i: t[jnp.stack([i, i + 1])].mean(1),
    lambda t, i: jnp.take(t, i, axis=0, mode="clip"),
    lambda t, i: jnp.take(t, i, axis=0, mode="wrap"),
    lambda t, i: jnp.take(t, i, axis=0, fill_value=0.5),
    lambda t, i: jax.vmap(lambda j: t[j])(i),
    lambda t, i: so.lookup(t, i),
    lambda t, i: so.embedding_bag(t, i, combiner="mean"),
]
OTHER_USES = [
    lambda t, i: t.mean(),
    lambda t, i: t * t,
    lambda t, i: t[1:4],
    lambda t, i: jnp.tanh(t)[i],
    lambda t, i: jnp.cumsum(t, axis=0)[i],
    lambda t, i: t.at[i[0]].set(1.0)[i],
    lambda t, i: jnp.where(i[0] > 0, t, 1 - t)[i] + t[::-1][i],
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
    name, is_lookup = rng.choice(list(TABLES)), rng.random() < 0.8
    (looked_up if is_lookup else otherwise_used).add(name)
    read = rng.choice(LOOKUPS if is_lookup else OTHER_USES)
    return lambda p, i: jnp.sin(read(p[name], i)).mean()


@pytest.mark.parametrize("seed", range(16))
def test_gradient_equals_jax(seed):
    rng, looked_up, otherwise_used = random.Random(seed), set(), set()
    loss = random_loss(rng, 3, looked_up, otherwise_used)
    ids = np.array([rng.randrange(-11, 11) for _ in range(4)])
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
