"""Lookups of parts of the same rows, as in `t[ids, layer]`, list those rows once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sparse_optax as so
from gradient_checks import checked_grad, normal, temporary_bytes

LAYERS = 4
TABLE = normal(50, LAYERS, 2)
IDS = np.array([[3, 7, 3], [-1, 9, 0]], np.int32)


def layer(hidden, rows):
    return jnp.sin(hidden + rows.astype(jnp.float32))


def unrolled(read, wrap=lambda f: f):
    def loss(table, ids):
        hidden = jnp.zeros((*ids.shape, table.shape[-1]))
        apply = wrap(lambda x, table, ids, k: layer(x, read(table, ids, k)))
        for k in range(table.shape[1]):
            hidden = apply(hidden, table, ids, k)
        return hidden.sum()

    return loss


def scanned(read, wrap=lambda f: f):
    def loss(table, ids):
        body = wrap(lambda x, k: (layer(x, read(table, ids, k)), None))
        start = jnp.zeros((*ids.shape, table.shape[-1]))
        return jax.lax.scan(body, start, jnp.arange(table.shape[1]))[0].sum()

    return loss


def part(table, ids, k):
    return table[ids, k]


def dropping(table, ids, k):
    """The last layer, which comes first in the backward pass, lists no rows."""
    return table.at[ids + 42, k + 1].get(mode="fill", fill_value=0)


# Each has the number of entries that its gradient has for each id.
LOSSES = {
    "unrolled": (unrolled(part), 1),
    "scanned": (scanned(part), 1),
    "jitted_layers": (unrolled(part, jax.jit), 1),
    "rematerialized": (scanned(part, jax.checkpoint), 1),
    "dropped": (unrolled(dropping), 1),
    "overlapping": (scanned(lambda t, ids, k: t[ids, k // 2]), 1),
    "computed": (unrolled(lambda t, ids, k: t[ids % 5, k]), 1),
    "two_lists": (scanned(lambda t, ids, k: t[ids, k] * t[ids + 1, k]), 2),
    "with_whole_rows": (scanned(lambda t, ids, k: t[ids, k] * t[ids].sum(2)), 5),
    "ids_by_layer": (unrolled(lambda t, ids, k: t[ids + k, k]), LAYERS),
    "ids_by_iteration": (scanned(lambda t, ids, k: t[ids + k, k]), LAYERS),
    "ids_by_call": (unrolled(lambda t, ids, k: jax.jit(part)(t, ids + k, 1)), LAYERS),
}


@pytest.mark.parametrize(("loss", "entries"), LOSSES.values(), ids=LOSSES)
def test_the_gradient_is_that_of_jax(loss, entries):
    grad = checked_grad(loss, TABLE, IDS)
    assert grad.values.shape == (entries * IDS.size, LAYERS, 2)


def test_ids_that_a_loop_carries_or_scans_are_not_the_same():
    def loss(table, ids):
        def body(carried, given):
            total = jnp.sin(table[carried, 0] * table[given, 1]).sum()
            return carried + 1, total

        return jax.lax.scan(body, ids[0], ids)[1].sum()

    assert checked_grad(loss, TABLE, IDS).indices.size == 2 * IDS.size


def test_a_cast_in_each_layer():
    loss = unrolled(lambda t, ids, k: t.astype(jnp.bfloat16)[ids, k])
    assert checked_grad(loss, TABLE, IDS[1]).indices.size == 3


@pytest.mark.parametrize("is_sparsified", [False, True])
def test_other_ids_in_each_layer_warn_once_they_fill_the_table(is_sparsified):
    loss, tx = scanned(lambda t, ids, k: t[ids + k, k]), so.sgd(0.1)

    def step(table, ids):
        grad = (jax.grad if is_sparsified else so.grad)(loss)(table, ids)
        return so.apply_gradients(tx, grad, tx.init(table), table)

    step, table = so.sparsify(step) if is_sparsified else step, normal(2000, 8, 2)
    jax.eval_shape(step, table, jnp.arange(200))
    with pytest.warns(so.DenseGradientWarning, match="each of the 2400 parts"):
        jax.eval_shape(step, table, jnp.arange(300))


@pytest.mark.in_place
@pytest.mark.parametrize(
    ("form", "tx"), [(unrolled, so.adagrad(0.1)), (scanned, so.exact.adamw(0.1))]
)
def test_a_step_needs_a_few_copies_of_its_rows(form, tx):
    @jax.jit(donate_argnums=(0, 1))
    def step(table, state, ids):
        grad = so.grad(form(part), opt_state=state)(table, ids)
        return so.apply_gradients(tx, grad, state, table)

    table, ids = jax.ShapeDtypeStruct((10**5, 16, 8), jnp.float32), jnp.arange(1024)
    rows = ids.size * 16 * 8 * 4
    assert temporary_bytes(step, table, jax.eval_shape(tx.init, table), ids) < 12 * rows
