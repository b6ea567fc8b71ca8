"""A lookup in a row-by-row function of tables is that function of the lookups."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import sparse_optax as so
from gradient_checks import (
    assert_close,
    assert_costs_the_batch,
    checked_grad,
    normal,
    temporary_bytes,
)
from support import in_turn

IDS = np.array([[1, 4, 1], [-1, 0, 7]], np.int32)
W = normal(4, 2, seed=9)


def score(x):
    return jnp.sin(x).sum()


def scanned(term, xs):
    return lax.scan(lambda c, x: (c + score(term(x)), None), 0.0, xs)[0]


@jax.custom_jvp
def rounded_straight_through(x):
    return jnp.round(x - x.mean(-1, keepdims=True))


rounded_straight_through.defjvp(lambda x, dx: (rounded_straight_through(*x), dx[0]))


@jax.custom_vjp
def with_own_backward(x):
    return jnp.tanh(x)


with_own_backward.defvjp(lambda x: (jnp.tanh(x), x), lambda x, g: (g * jnp.cos(x),))

# Each takes a table of four columns, a dense layer and ids.
FORMS = {
    "columns": lambda t, w, i: t[i, :2],
    "element": lambda t, w, i: t[i, i % 4],
    "transposed": lambda t, w, i: t.T[:, i],
    "transposed_element": lambda t, w, i: t.T[i % 4, i],
    "reshaped": lambda t, w, i: t.reshape(len(t), 2, -1)[i],
    "flattened": lambda t, w, i: t.ravel()[i * 4 + 1],
    "regrouped": lambda t, w, i: t.reshape(2, -1, 4)[i % 2, i],
    "zero_row": lambda t, w, i: jnp.concatenate([jnp.zeros((1, 4)), t])[i],
    "padded": lambda t, w, i: jnp.pad(t, ((2, 1), (1, 0)), constant_values=0.5)[i],
    "set_row": lambda t, w, i: t.at[0].set(0)[i],
    "set_rows": lambda t, w, i: t.at[i[0]].set(w[:, 0])[i],
    "set_range": lambda t, w, i: t.at[:2].set(w.T)[i],
    "added_rows": lambda t, w, i: t.at[i[0]].add(w[:, 0])[i],
    "set_column": lambda t, w, i: t.at[:, 1].set(t[:, 0])[i],
    "masked": lambda t, w, i: (t * (jnp.arange(len(t)) != 0)[:, None])[i],
    "shifted": lambda t, w, i: (t[1:] - t[:-1])[i] + t[::-2][i % 5],
    "rolled": lambda t, w, i: jnp.roll(t, 2, (0, 1))[i],
    "exp": lambda t, w, i: jnp.exp(t)[i],
    "one_id": lambda t, w, i: (jnp.exp(t) @ w)[i[0, 1]],
    "unit_norm": lambda t, w, i: (t / jnp.linalg.norm(t, axis=1, keepdims=True))[i],
    "projected": lambda t, w, i: (t @ w)[i],
    "scored": lambda t, w, i: (t @ w[:, 0])[i],
    "lora": lambda t, w, i: (lax.stop_gradient(t) + t[:, :2] @ w.T)[i],
    "new_rows": lambda t, w, i: jnp.concatenate([lax.stop_gradient(t), t])[i - 2],
    "new_columns": lambda t, w, i: jnp.concatenate([t, t**2], 1)[i],
    "layer_norm": lambda t, w, i: jax.nn.standardize(t)[i],
    "sorted": lambda t, w, i: jnp.sort(t, 1).cumsum(1)[i] + lax.top_k(t, 1)[0][i],
    "extremes": lambda t, w, i: (t.max(1) * t.prod(1) + jax.nn.logsumexp(t, 1))[i],
    "permuted": lambda t, w, i: jnp.tile(t[:, np.array([2, 0])], (1, 2))[i],
    "per_row": lambda t, w, i: jax.vmap(lambda row: jnp.outer(row, row) @ w)(t)[i],
    "restacked": lambda t, w, i: jnp.stack([t, t * t])[i % 2, i],
    "stacked_across": lambda t, w, i: jnp.stack([t, t * t])[:, i],
    "cross": lambda t, w, i: jnp.cross(t[:, :3], W[:3, 0])[i],
    "tiled": lambda t, w, i: jnp.tile(t, (2, 1))[i - 3],
    "per_example": lambda t, w, i: jax.vmap(lambda a, j: (t * a)[j])(w.T, i),
    "vmapped_cond": lambda t, w, i: jax.vmap(
        lambda j: lax.cond(j > 2, lambda: 2 * t[j], lambda: t[j])
    )(i[0]),
    "custom_jvp": lambda t, w, i: rounded_straight_through(t)[i],
    "custom_vjp": lambda t, w, i: with_own_backward(t)[i],
    "fill": lambda t, w, i: jnp.exp(t).at[i * 10**6].get(mode="fill", fill_value=2),
    "our_lookup": lambda t, w, i: so.lookup(jnp.exp(t), i),
    "our_bag": lambda t, w, i: so.embedding_bag(t @ w, i),
    "outside_scan": lambda t, w, i: scanned(lambda j, u=t * w[0, 0]: u[j], i),
    "inside_scan": lambda t, w, i: scanned(lambda j: jnp.exp(t)[j], i),
    "changing_in_scan": lambda t, w, i: scanned(
        lambda j: scanned(lambda k: jax.nn.one_hot(j, len(t)) @ jnp.tanh(t * k), j), i
    ),
    "inside_cond": lambda t, w, i: lax.cond(
        i[0, 0] > 0, lambda: jnp.tanh(t @ w * i[0, 1])[i].sum(), lambda: t[i].sum()
    ),
    "in_both_branches": lambda t, w, i: lax.cond(
        i[0, 0] > 0,
        lambda: jax.nn.one_hot(i, len(t)) @ jnp.exp(t),
        lambda: jax.nn.one_hot(i + 1, len(t)) @ jnp.tanh(t),
    ),
    "chosen": lambda t, w, i: lax.cond(i[0, 0] > 0, jnp.exp, lambda t: t, t)[i],
    "remat": lambda t, w, i: jax.checkpoint(lambda u: jnp.tanh(u)[i])(jnp.exp(t)),
    "one_hot": lambda t, w, i: jax.nn.one_hot(i, len(t)) @ t,
    "one_hot_last": lambda t, w, i: jnp.einsum(
        "nd,anb->dab", jnp.exp(t), jax.nn.one_hot(i, len(t), axis=1)
    ),
} | {
    name: lambda t, w, i, name=name: getattr(jax.nn, name)(t)[i]
    for name in "relu softplus softmax log_softmax gelu elu glu mish hard_tanh".split()  # noqa: SIM905
}


def loss_of(form):
    return lambda p, ids: score(form(p["table"], p["layer"], ids))


def step_of(loss, grad):
    def step(params, ids):
        value, grads = grad(loss)(params, ids)
        return optax.apply_updates(params, grads), value

    return so.sparsify(step) if grad is jax.value_and_grad else step


GRADS = so.value_and_grad, jax.value_and_grad


def check(form, shape, large_shape, row_axes=1, costed=GRADS):
    loss, params = loss_of(form), {"table": normal(*shape), "layer": W}
    ways = (
        so.value_and_grad,
        jax.value_and_grad,
        lambda f: so.sparsify(jax.value_and_grad(f)),
    )
    ours, dense, sparsified = jax.jit(lambda *x: [way(loss)(*x) for way in ways])(
        params, IDS
    )
    assert ours[1]["table"].row_axes == row_axes
    assert isinstance(ours[1]["layer"], jax.Array)
    assert_close((ours, sparsified), (dense, dense))
    params["table"] = jax.ShapeDtypeStruct(large_shape, "float32")
    for grad in costed:
        assert_costs_the_batch(step_of(loss, grad), params, IDS)


@pytest.mark.parametrize(("name", "way"), in_turn(FORMS, [0, 1]))
def test_a_table(name, way):
    check(FORMS[name], (22, 4), (100_000, 4), costed=[GRADS[way]])


STACKS = {
    "together": lambda t, w, i: t[i % 2, i],
    "together_fixed": lambda t, w, i: t[1, i],
    "in_turn": lambda t, w, i: t[0][i] * t[1][i + 1],
    "in_turn_traced": lambda t, w, i: t[i[0, 0]][i],
    "unstacked": lambda t, w, i: sum(x[i] for x in jnp.unstack(t)),
    "vmap": lambda t, w, i: jax.vmap(lambda x, j: x[j])(t, i),
    "vmap_same_ids": lambda t, w, i: jax.vmap(lambda x: x[i])(t),
    "vmap_our_lookup": lambda t, w, i: jax.vmap(so.lookup)(t, i),
    "vmap_projected": lambda t, w, i: jax.vmap(lambda x, j, v: jnp.tanh(x @ v)[j])(
        t, i, jnp.stack([w, -w])
    ),
    "scan": lambda t, w, i: scanned(lambda x: x[0][x[1]], (t, i)),
    "scan_of_work": lambda t, w, i: scanned(lambda x: jnp.tanh(x[0])[x[1]], (t, i)),
    "vmap_one_hot": lambda t, w, i: jax.vmap(
        lambda x, j: jax.nn.one_hot(j, len(x)) @ x
    )(t, i),
    "part": lambda t, w, i: jnp.exp(t)[i % 2, i, 1:],
}


@pytest.mark.parametrize("name", STACKS)
def test_a_stack_of_tables(name):
    check(STACKS[name], (2, 22, 4), (2, 100_000, 4), row_axes=2)


def test_a_few_of_many_scores():
    check(lambda t, w, i: (w.T @ t.T)[:, i], (1024, 4), (100_000, 4))


@pytest.mark.parametrize(
    "work",
    [
        lambda t: t * jax.random.bernoulli(jax.random.key(0), 0.5, (len(t), 1)),
        lambda t: t + jax.random.normal(jax.random.key(0), t.shape),
    ],
)
def test_whole_work_before_a_sparse_lookup_says_so(work):
    line = work.__code__.co_firstlineno
    with pytest.warns(so.DenseGradientWarning, match=f"moved before .*py:{line}:"):
        grad = checked_grad(lambda t: score(work(t)[IDS]), normal(1024, 4))
    assert isinstance(grad, so.SparseGrad)


def test_part_of_a_row_lists_the_row_and_a_stack_counts_in_row_major_order():
    ids = np.array([3, 5])
    grad = so.grad(lambda t: t[ids, 1].sum())(normal(22, 4))
    assert (grad.indices.tolist(), grad.values.tolist()) == ([3, 5], [[0, 1, 0, 0]] * 2)
    grad = so.grad(lambda t: t[1][ids].sum())(normal(2, 22, 4))
    assert (grad.indices.tolist(), grad.shape, grad.num_rows) == (
        [25, 27],
        (2, 22, 4),
        44,
    )


def test_lora_with_a_frozen_table_that_is_closed_over():
    frozen = jnp.asarray(normal(22, 4))
    loss = lambda p, i: score(
        (frozen + p["a"] @ p["b"])[i] * jnp.concatenate([frozen, p["new"]])[i + 20]
    )
    params = {"a": normal(22, 2), "b": W.T, "new": normal(9, 4)}
    grads = checked_grad(loss, params, IDS)
    assert [type(x) is so.SparseGrad for x in grads.values()] == [True, False, True]


@pytest.mark.in_place
@pytest.mark.skipif(so.backend() != "native", reason="XLA sums each table's own copy")
def test_a_lookup_in_many_concatenated_tables_builds_its_rows_once():
    def loss(tables, ids):
        return score(jnp.concatenate(tables)[ids])

    def step(tables, ids):
        return optax.apply_updates(tables, so.grad(loss)(tables, ids))

    tables, ids = list(normal(12, 1000, 32)), np.arange(-1, 12_000, 47)
    checked_grad(loss, tables, ids)
    rows = ids.size * 32 * 4
    assert temporary_bytes(jax.jit(step, donate_argnums=0), tables, ids) < 3 * rows


def test_more_ids_than_rows_give_no_more_entries_than_rows():
    ids = np.arange(100) % 5
    grad = checked_grad(lambda t: score((t @ W)[ids]), normal(8, 4))
    assert grad.indices.tolist() == [0, 1, 2, 3, 4, -1, -1, -1]


def test_a_second_derivative_uses_the_custom_rule():
    def twice(grad):
        loss = lambda t: score(rounded_straight_through(t)[IDS])
        return jax.jit(jax.grad(lambda t: score(so.to_dense(grad(loss)(t)))))(
            normal(22, 4)
        )

    assert_close(twice(so.grad), twice(jax.grad))


def test_outside_jit():
    loss = loss_of(FORMS["unit_norm"])
    params = {"table": normal(22, 4), "layer": W}
    assert_close(so.grad(loss)(params, IDS), jax.grad(loss)(params, IDS))


@pytest.mark.parametrize("form", ["columns", "projected", "exp", "our_bag", "one_hot"])
def test_a_complex_table(form):
    table = normal(22, 4) + 1j * normal(22, 4, seed=1)
    loss = lambda t: jnp.abs(FORMS[form](t, W, IDS) + t[IDS].sum()).sum()
    grad = checked_grad(loss, table)
    assert grad.dtype == table.dtype and isinstance(grad, so.SparseGrad)


def test_the_program_grows_in_step_with_the_work_before_a_lookup():
    def size(layer, depth):
        loss = lambda t: functools.reduce(lambda t, _: layer(t), range(depth), t)[
            IDS
        ].sum()
        return len(jax.make_jaxpr(so.grad(loss))(normal(2000, 4)).eqns)

    residual, stencil = lambda t: t + jnp.tanh(t), lambda t: t[1:] + t[:-1]
    assert size(residual, 400) <= 4 * size(residual, 100)
    assert size(stencil, 20) < 3 * size(stencil, 10)


MIXING = {
    "centered": lambda t: t - t.mean(0),
    "cumsum": lambda t: jnp.cumsum(t, 0),
    "softmax": lambda t: jax.nn.softmax(t, 0),
    "graph": lambda t: normal(22, 22) @ t,
    "sorted": lambda t: jnp.sort(t @ W, 0).T.T,
    "packed": lambda t: t.reshape(11, 8),
    "recurrent": lambda t: lax.scan(lambda c, x: (c + x,) * 2, jnp.zeros(4), t)[1],
    "also_whole": lambda t: (u := jnp.exp(t.T)).T + u.sum(),
}


@pytest.mark.parametrize("name", MIXING)
def test_work_that_mixes_rows_is_dense_and_names_its_line(name):
    loss, line = (
        lambda t, i: score(MIXING[name](t)[i]),
        MIXING[name].__code__.co_firstlineno,
    )
    with pytest.warns(
        so.DenseGradientWarning, match=f"test_moved_lookups.py:{line}:"
    ) as caught:
        assert isinstance(checked_grad(loss, normal(22, 4), IDS), jax.Array)
    assert len(caught) == 1
    with pytest.warns(so.DenseGradientWarning, match="gradient of .*params"):
        jax.eval_shape(step_of(loss, jax.value_and_grad), normal(22, 4), IDS)


def picked(logits, labels):
    return logits[jnp.arange(len(labels)), labels]


def attended(p, x):
    h = x[:, None] + p["positions"]
    return h + nn.dot_product_attention(*[h[:, :, None]] * 3)[:, :, 0]


DENSE_MODELS = {
    "classifier": lambda p, x, y: optax.softmax_cross_entropy_with_integer_labels(
        x @ p["w"].T + p["b"], y
    ),
    "indexed": lambda p, x, y: picked(jax.nn.log_softmax(x @ p["w"].T + p["b"]), y),
    "q_values": lambda p, x, y: picked(x @ p["w"].T + p["b"], y),
    "per_example": lambda p, x, y: jax.vmap(lambda x, y: (p["w"] @ x + p["b"])[y])(
        x, y
    ),
    "one_example": lambda p, x, y: jax.nn.log_softmax(p["w"] @ x[0] + p["b"])[y[0]],
    "classes_first": lambda p, x, y: jax.nn.log_softmax(p["w"] @ x.T, 0)[
        y, np.arange(6)
    ],
    "one_hot_label": lambda p, x, y: (
        jax.nn.one_hot(y[0], len(p["b"])) @ (p["w"] @ x[0] + p["b"])
    ),
    "ensemble": lambda p, x, y: jax.vmap(lambda w: jnp.tanh(x * w) @ w[:, None])(
        p["w"][:3]
    )[y[:2]],
    "first_output": lambda p, x, y: (p["w"] @ x[0] + p["b"])[0],
    "some_features": lambda p, x, y: (x @ p["w"].T + p["b"])[:, np.array([2, 0])],
    "some_examples": lambda p, x, y: jnp.tanh(x @ p["w"].T + p["b"])[y[:2]],
    "first_token": lambda p, x, y: attended(p, x)[:, 0],
    "last_token": lambda p, x, y: picked(attended(p, x), y),
}


@pytest.mark.parametrize("classes", [3, 50])
@pytest.mark.parametrize("name", DENSE_MODELS)
def test_a_dense_model_gets_no_warning_and_no_sparse_gradient(name, classes):
    params = {
        "w": normal(classes, 4),
        "b": normal(classes),
        "positions": normal(classes, 4),
    }
    loss = lambda p, y: score(DENSE_MODELS[name](p, normal(6, 4, seed=2), y))
    labels = IDS.ravel() % 3
    grads = checked_grad(loss, params, labels)
    assert all(isinstance(grad, jax.Array) for grad in grads.values())
    jax.eval_shape(step_of(loss, jax.value_and_grad), params, labels)
