"""Trains two tables on a mesh over two processes, and checks this process's shards."""

import copy
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sparse_optax as so

ROWS, WIDTH, IDS = 80_000, 64, 8192


def step(state, ids):
    loss = lambda tables: jnp.sin(tables[0][ids] * tables[1][ids // 2]).sum()
    return state.apply_gradients(grads=jax.grad(loss)(state.params))


def trained(place):
    rng, jitted = np.random.default_rng(0), so.jit(step)
    tables = list(map(place, rng.normal(size=(2, ROWS, WIDTH)).astype("float32")))
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1, eps=1e-3))
    state = so.TrainState.create(params=tables, tx=tx)
    for ids in rng.integers(ROWS, size=IDS), np.arange(IDS):
        ids = place(ids.astype("int32"))
        state = jitted(state, ids)
    return state.params, jitted.lower(state, ids).compile().as_text()


def check_deltas(place):
    tx, keyed = so.track_changes(so.adagrad(0.1)), so.Keyed(jax.nn.initializers.ones)
    table = place(np.zeros((2048, 4), "float32"))
    state = so.TrainState.create(params=table, tx=tx, keyed=keyed, storage="int8")

    @so.jit
    def keyed_step(state, keys):
        state, rows = state.insert(keys)
        return state.apply_gradients(
            grads=jax.grad(lambda x: x[rows].sum())(state.params)
        )

    state = keyed_step(state, place(so.as_keys(np.arange(16)))).take_delta()[1]
    full = copy.deepcopy(state)
    delta, state = keyed_step(state, place(so.as_keys(np.arange(8, 24)))).take_delta()
    assert len(delta["params/codes"]) == 16
    assert (full.apply_delta(delta).params == state.params).all()


def main(port, number):
    jax.config.update("jax_num_cpu_devices", 4)
    jax.distributed.initialize(f"127.0.0.1:{port}", 2, int(number))
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), "devices")
    split = jax.NamedSharding(mesh, jax.P("devices"))
    place = lambda x: jax.make_array_from_callback(x.shape, split, x.__getitem__)
    (found, program), (expected, _) = trained(place), trained(jnp.asarray)
    assert mesh.size == 8 and "all-to-all" in program and "all-gather" not in program
    for table, whole in zip(found, jax.device_get(expected), strict=True):
        for shard in table.addressable_shards:
            np.testing.assert_allclose(shard.data, whole[shard.index], atol=1e-5)
    check_deltas(place)


if __name__ == "__main__":
    main(*sys.argv[1:])
