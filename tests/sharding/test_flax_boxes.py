"""Tables that Flax shards by the axis names of `with_partitioning`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import sparse_optax as so
from support import EXACT_OPTIMIZERS, OPTIMIZERS, assert_close, train

IDS = np.array([1, 14, 1, 9])
NAMES = "rows", None
# Those with state of another shape than the table's.
PIPELINES = {
    name: OPTIMIZERS[name]()
    for name in ("counted_rowwise_adagrad", "smart_decay_adam", "wngrad")
} | {
    "adapted_rowwise_adam": OPTIMIZERS["adapt_learning_rate"](),
    "exact_average": EXACT_OPTIMIZERS["exact_average"](),
    "accumulate": so.accumulate(so.rowwise_adagrad(0.1), 1, max_ids=5),
}
each_pipeline = pytest.mark.parametrize("tx", PIPELINES.values(), ids=PIPELINES)


@pytest.fixture(autouse=True)
def mesh():
    with jax.set_mesh(jax.sharding.Mesh(jax.devices("cpu")[:4], "rows")):
        yield


def check(tx, table, trained, state):
    grad = so.SparseGrad(IDS, jnp.ones((4, 3)), 16)
    assert_close(trained, train(tx, table, [grad])[0])
    for x in jax.tree.leaves(state):
        if x.shape[:1] == (16,):
            assert x.sharding.shard_shape(x.shape)[0] == 4


@each_pipeline
def test_nnx(tx):
    init = nnx.with_partitioning(nnx.initializers.normal(), NAMES)
    model = nnx.Embed(16, 3, embedding_init=init, rngs=nnx.Rngs(0))
    table, optimizer = model.embedding[...], nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, so.nnx.grad(lambda m: m(IDS).sum())(model))

    step(model, optimizer)
    check(tx, table, model.embedding[...], nnx.state(optimizer))


@each_pipeline
def test_linen(tx):
    model = nn.Embed(
        16, 3, embedding_init=nn.with_partitioning(nn.initializers.normal(), NAMES)
    )

    def start():
        params = model.init(jax.random.key(0), IDS)
        return params, tx.init(params)

    def step(params, state):
        grads = so.grad(lambda p: model.apply(p, IDS).sum())(params)
        return so.apply_gradients(tx, grads, state, params)

    specs = nn.get_partition_spec(jax.eval_shape(start))
    before = jax.jit(start, out_shardings=specs)()
    params, state = jax.jit(step, out_shardings=specs)(*before)
    check(tx, *jax.tree.leaves((before[0], params)), state)
