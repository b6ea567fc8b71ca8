"""The table of optimizers that every contract runs over, and small helpers."""

import functools
import itertools
import math
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

import emulated_gpu
import sparse_optax as so
from sparse_optax._src.rows.backends import choice

CPU_BACKENDS = (
    ("xla",) if choice.on("cpu", so.backend()) == "xla" else ("native", "xla")
)
# The programs that a GPU or TPU gets, run on whatever device there is.
BACKENDS = (*CPU_BACKENDS, "accelerator", *emulated_gpu.install())
on_backend = choice.forced

_RATE = optax.linear_schedule(0.1, 0.05, 8)

# Each takes the dtype of its state, and the rounding arguments.
OPTIMIZERS = {
    "adagrad": lambda d=None, **k: so.adagrad(
        _RATE, accumulator_decay=0.9, weight_decay=0.1, accumulator_dtype=d, **k
    ),
    "rowwise_adagrad": lambda d=None, **k: so.rowwise_adagrad(
        _RATE, weight_decay=0.1, accumulator_dtype=d, **k
    ),
    "counted_rowwise_adagrad": lambda d=None, **k: so.rowwise_adagrad(
        _RATE, weight_decay=0.1, counter_halflife=3, accumulator_dtype=d, **k
    ),
    "adam": lambda d=None, **k: so.adam(_RATE, mu_dtype=d, nu_dtype=d, **k),
    "rectified_adam": lambda d=None, **k: so.adam(
        _RATE, rectified=True, mu_dtype=d, nu_dtype=d, **k
    ),
    "rowwise_adam": lambda d=None, **k: so.rowwise_adam(
        _RATE, mu_dtype=d, nu_dtype=d, **k
    ),
    "smart_decay_adam": lambda d=None, **k: so.smart_decay_adam(
        _RATE, b2=0.9, mu_dtype=d, nu_dtype=d, **k
    ),
    "sgd": lambda d=None, **k: so.sgd(_RATE, weight_decay=0.1, **k),
    "nesterov_sgd": lambda d=None, **k: so.sgd(
        _RATE, momentum=0.9, nesterov=True, weight_decay=0.1, accumulator_dtype=d, **k
    ),
    "ftrl": lambda d=None, **k: so.ftrl(_RATE, accumulator_dtype=d, **k),
    "wngrad": lambda d=None, **k: so.wngrad(_RATE, initial_b=2.0, **k),
    "with_lars": lambda d=None, **k: so.with_lars(
        so.adagrad(_RATE, accumulator_dtype=d, **k)
    ),
    "adapt_learning_rate": lambda d=None, **k: so.adapt_learning_rate(
        so.scale_by_rowwise_adam(mu_dtype=d, nu_dtype=d, **k), 0.1, **k
    ),
    "max_row_norm": lambda d=None, **k: so.chain(
        so.sgd(_RATE, momentum=0.5, accumulator_dtype=d, **k), so.max_row_norm(2.0, **k)
    ),
    "direction": lambda d=None, **k: so.chain(
        so.scale_by_adagrad(accumulator_dtype=d, **k),
        optax.scale_by_learning_rate(_RATE),
        so.stochastic_round(),
    ),
    "lazy_adamw": lambda d=None, **k: so.chain(
        so.lazy(optax.adamw(_RATE)), so.stochastic_round()
    ),
}
# These also move the rows that a batch skips.
EXACT_OPTIMIZERS = {
    "exact_adamw": lambda d=None, **k: so.exact.adamw(
        _RATE, weight_decay=0.1, mu_dtype=d, nu_dtype=d, **k
    ),
    "exact_average": lambda d=None, **k: so.exact.average(
        so.exact.rmsprop(_RATE, momentum=0.9, accumulator_dtype=d, **k), 0.9
    ),
    "exact_rowwise_adam": lambda d=None, **k: so.exact.rowwise_adam(
        _RATE,
        weight_decay=0.1,
        mask=lambda params: jax.tree.map(lambda x: x.ndim > 1, params),
        mu_dtype=d,
        nu_dtype=d,
        **k,
    ),
}
ALL_OPTIMIZERS = OPTIMIZERS | EXACT_OPTIMIZERS
# The most used optimizers, which some tests take through more cases.
CLASSIC = ("adagrad", "rowwise_adagrad", "adam", "rowwise_adam", "sgd", "nesterov_sgd")


def in_turn(names, choices):
    """Each name with the next of `choices`, where their product costs too much."""
    return list(zip(names, itertools.cycle(choices)))


def cpu_mesh(axis_types=jax.sharding.AxisType.Explicit, **sizes):
    """A machine with a GPU may have only one, so meshes are of the CPU's devices."""
    if not isinstance(axis_types, tuple):
        axis_types = (axis_types,) * len(sizes)
    devices = jax.devices("cpu")[: math.prod(sizes.values())]
    return jax.make_mesh(
        tuple(sizes.values()), tuple(sizes), axis_types, devices=devices
    )


def normal(seed, *shape, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape).astype(dtype))


def mixed_params(dtype=jnp.float32):
    shapes = {"table": (12, 13), "vector": (12,), "dense": (3, 2), "scalar": ()}
    return {k: normal(i, *v, dtype=dtype) for i, (k, v) in enumerate(shapes.items())}


def mixed_grads(step, dtype=jnp.float32):
    """For `mixed_params`: repeats, padding that holds NaN; rows 8 to 11 unlisted."""
    rng = np.random.default_rng(100 + step)
    ids = rng.integers(0, 8, (2, 5))
    ids[0, :2], ids[1, 2] = ids[1, 0], -1
    grads = {}
    for name, row_shape in (("table", (13,)), ("vector", ())):
        values = rng.normal(size=ids.shape + row_shape)
        values[1, 2] = np.nan
        grads[name] = so.SparseGrad(ids, values.astype(dtype), 12)
    dense = {"dense": (3, 2), "scalar": ()}
    return grads | {k: normal(200 + step, *v, dtype=dtype) for k, v in dense.items()}


@functools.cache  # so that tests of one optimizer share its traces
def jitted_step(tx, donate=False):
    def step(params, state, grads):
        return so.apply_gradients(tx, grads, state, params)

    return jax.jit(step, donate_argnums=(0, 1) if donate else ())


def train(tx, params, grads, state=None, step=None):
    state = tx.init(params) if state is None else state
    step = step or jitted_step(tx)
    for grad in grads:
        params, state = step(params, state, grad)
    return params, state


def native_calls_in(traced):
    """The handlers that a traced step calls on the CPU, in order."""
    text = traced.lower(lowering_platforms=("cpu",)).as_text()
    return re.findall(r'custom_call @"sparse_optax_(\w+)', text)


def assert_close(actual, expected, tolerance=1e-5):
    """Each array within `tolerance` of its largest expected entry, and finite."""
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    pairs = jax.tree.leaves_with_path(actual), jax.tree.leaves(expected)
    for (path, a), b in zip(*pairs, strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        bound = tolerance * np.abs(b).max(initial=0)
        where = jax.tree_util.keystr(path)
        assert np.isfinite(a).all(), where
        np.testing.assert_allclose(a, b, rtol=0, atol=bound, err_msg=where)


def assert_same_bits(actual, expected):
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    pairs = jax.tree.leaves_with_path(actual), jax.tree.leaves(expected)
    for (path, a), b in zip(*pairs, strict=True):
        same = np.asarray(a).tobytes() == np.asarray(b).tobytes()
        assert same, f"{jax.tree_util.keystr(path)}: {a} != {b}"
