"""A gradient whose square overflows moves nothing, as in dense optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparse_optax as so
from support import BACKENDS, CPU_BACKENDS, assert_close, on_backend

RATE = 1e-3
CLASSIC = {
    "adagrad": so.adagrad(RATE),
    "rowwise_adagrad": so.rowwise_adagrad(RATE),
    "adam": so.adam(RATE),
    "rowwise_adam": so.rowwise_adam(RATE),
}
OTHERS = {
    "smart_decay_adam": so.smart_decay_adam(RATE),
    "ftrl": so.ftrl(RATE),
    "exact_rowwise_adam": so.exact.rowwise_adam(RATE),
    "centered_rmsprop": so.exact.rmsprop(RATE, centered=True),
}
TABLE = np.full((3, 2), 0.5, np.float32)
# Row 0 gets the huge gradient, misses two steps, and then gets an ordinary one.
IDS = np.array([[0, 1], [1, 2], [2, 1], [0, 1]])
VALUES = np.ones((4, 2, 2), np.float32)
VALUES[0, 0] = 1e25, -3e38


def trained(tx, values=VALUES, convert=lambda grad: grad):
    def step(carry, batch):
        grad = convert(so.SparseGrad(*batch, len(TABLE)))
        return so.apply_gradients(tx, grad, carry[1], carry[0]), None

    @jax.jit
    def run(table, batches):
        table, state = jax.lax.scan(step, (table, tx.init(table)), batches)[0]
        return so.exact.current(table, state), state

    return jax.device_get(run(TABLE, (IDS, values)))


@pytest.mark.parametrize(
    ("name", "backend"),
    [(name, backend) for name in CLASSIC for backend in CPU_BACKENDS]
    + [(name, BACKENDS[i % len(BACKENDS)]) for i, name in enumerate(OTHERS)],
)
def test_the_row_stays_and_the_state_is_finite(name, backend):
    with on_backend(backend):
        table, state = trained((CLASSIC | OTHERS)[name])
    np.testing.assert_allclose(table[0], TABLE[0], rtol=1e-6)
    assert (table[1] < TABLE[1] - RATE).all()
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state))


@pytest.mark.parametrize(
    ("name", "options"),
    [("adam", {}), ("adam", {"nesterov": True}), ("rmsprop", {"momentum": 0.9})],
)
def test_exact_optimizers_end_where_optax_does(name, options):
    values = VALUES.copy()
    values[0, 0, 1] = 1  # the rest of the row must still train
    ours, _ = trained(getattr(so.exact, name)(RATE, **options), values)
    dense, _ = trained(getattr(optax, name)(RATE, **options), values, so.to_dense)
    assert_close(ours, dense)


@pytest.mark.parametrize("name", ["adam", "ftrl"])
def test_an_infinite_gradient_still_shows(name):
    values = np.where(VALUES == 1, VALUES, jnp.inf)
    table, _ = trained((CLASSIC | OTHERS)[name], values)
    assert np.isnan(table[0]).all() and np.isfinite(table[1:]).all()
