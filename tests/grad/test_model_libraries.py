"""The stock embedding layers of Flax and Equinox, and `sparse_optax.nnx`."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import sparse_optax as so
from gradient_checks import assert_close, checked_grad, normal

IDS = np.array([[1, 4, 9], [-1, 0, 7]], np.int32)


def score(x):
    return jnp.sin(x.astype(jnp.float32)).sum()


def linen_embed(rows, dtype):
    params = {"params": {"embedding": normal(rows, 3)}}
    return params, nn.Embed(rows, 3, dtype=dtype).bind


def nnx_embed(rows, dtype):
    graphdef, params = nnx.split(nnx.Embed(rows, 3, dtype=dtype, rngs=nnx.Rngs(0)))
    return params, lambda params: nnx.merge(graphdef, params)


def kinds(grads):
    is_sparse = lambda x: isinstance(x, so.SparseGrad)
    return list(map(is_sparse, jax.tree.leaves(grads, is_leaf=is_sparse)))


@pytest.mark.parametrize("make", [linen_embed, nnx_embed])
class TestFlaxEmbed:
    @pytest.mark.parametrize("dtype", [None, jnp.bfloat16, jnp.float16])
    def test_lookup(self, make, dtype):
        params, layer = make(11, dtype)
        loss = lambda p: (
            layer(p)(IDS).astype(jnp.float32).sum(1).sum(0) @ jnp.arange(3.0)
        )
        grads = jax.jit(so.grad(loss))(params)
        assert kinds(grads) == [True]
        assert_close(grads, jax.grad(loss)(params))

    def test_attend_warns_with_the_users_line(self, make):
        params, layer = make(11, None)
        with pytest.warns(so.DenseGradientWarning, match=r"embedding.*test_model_lib"):
            grads = checked_grad(
                lambda p: score(layer(p).attend(layer(p)(IDS))), params
            )
        assert kinds(grads) == [False]

    @pytest.mark.parametrize("sparse", [None, True])
    def test_single_row(self, make, sparse):
        params, layer = make(1, None)
        grads = checked_grad(lambda p: score(layer(p)(0 * IDS)), params, sparse=sparse)
        assert kinds(grads) == [bool(sparse)]


def test_equinox_embedding():
    model = eqx.nn.Embedding(weight=jnp.asarray(normal(11, 3)))
    loss = lambda m, ids: score(jax.vmap(m)(ids[0])) + score(m(ids[1, 2]))
    assert kinds(checked_grad(loss, model, IDS)) == [True]


class Model(nnx.Module):
    def __init__(self, rows=11):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(rows, 3, rngs=rngs)
        self.norm = nnx.BatchNorm(3, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, ids):
        return self.dropout(self.norm(self.embed(ids)))


def model_loss(model, ids):
    return score(model(ids))


def arrays(*nodes):
    is_key = lambda x: jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return [x for x in jax.tree.leaves(nnx.state(nodes)) if not is_key(x)]


def step_with(value_and_grad):
    def step(model, optimizer, ids):
        loss, grads = value_and_grad(model_loss)(model, ids)
        optimizer.update(model, grads)
        return loss

    return step


STEPS = {
    "explicit": step_with(so.nnx.value_and_grad),
    "sparsified": so.nnx.sparsify(step_with(nnx.value_and_grad)),
}


@pytest.mark.parametrize("name", STEPS)
def test_nnx_training_equals_the_dense_loop(name):
    def train(step):
        model = Model()
        optimizer = nnx.Optimizer(model, so.adagrad(0.1, eps=0.1), wrt=nnx.Param)
        losses = [step(model, optimizer, IDS + i) for i in range(2)]
        return losses, arrays(model, optimizer)

    expected = train(nnx.jit(step_with(nnx.value_and_grad)))
    assert_close(train(nnx.jit(STEPS[name])), expected)


@pytest.mark.parametrize("name", STEPS)
def test_nnx_step_has_no_table_sized_buffer(name):
    model = Model(rows=100_000)
    optimizer = nnx.Optimizer(model, so.adagrad(0.1), wrt=nnx.Param)
    step = nnx.jit(STEPS[name], donate_argnums=(0, 1))
    memory = step.lower(model, optimizer, IDS).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 50_000


def test_nnx_grad_without_jit_keeps_mutations_and_aux():
    def loss(ids, model):
        model.seen = nnx.Intermediate(jnp.asarray(ids))
        return model_loss(model, ids), "aux"

    argnums = nnx.DiffState(1, nnx.PathContains("embed"))
    model, twin = Model(), Model()
    grads, aux = so.nnx.grad(loss, argnums, True, sparse={"embed": True})(IDS, model)
    expected = nnx.grad(lambda *args: loss(*args)[0], argnums=argnums)(IDS, twin)
    assert (kinds(grads), aux) == ([True], "aux")
    assert_close(grads, expected)
    assert_close(arrays(model), arrays(twin))


def test_nnx_sparsify_warns_of_a_dense_stage():
    model = Model()
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    with pytest.warns(
        so.DenseGradientWarning, match=r"model\['embed'\]\['embedding'\]"
    ):
        nnx.jit(STEPS["sparsified"]).lower(model, optimizer, IDS)


def test_nnx_sparsify_keeps_changes_to_modes_and_structure():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Embed(50, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    model.stale = nnx.Intermediate(jnp.ones(()))

    @nnx.jit
    @so.nnx.sparsify
    def step(model):
        model.eval()
        del model.stale
        model.fresh = nnx.Intermediate(jnp.ones(()))

    step(model)
    assert model.layers[1].deterministic
    assert hasattr(model, "fresh") and not hasattr(model, "stale")


def test_assert_in_place_takes_nnx_jit_and_a_frozen_table():
    model = nnx.List(nnx.Embed(rows, 4, rngs=nnx.Rngs(0)) for rows in (500, 600))
    optimizer = nnx.Optimizer(model, so.adagrad(0.1), wrt=nnx.Param)

    def step(model, optimizer, ids):
        loss = lambda m: (m[0](ids) * jax.lax.stop_gradient(m[1](ids))).sum()
        optimizer.update(model, so.nnx.grad(loss)(model))

    arguments = model, optimizer, jnp.arange(3)
    so.assert_in_place(nnx.jit(step, donate_argnums=(0, 1)), *arguments)
    with pytest.raises(AssertionError, match="not donated"):
        so.assert_in_place(nnx.jit(step), *arguments)
