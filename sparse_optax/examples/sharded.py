"""A small DLRM-style click model whose tables are sharded by row.

    python -m sparse_optax.examples.sharded                  # the devices present
    python -m sparse_optax.examples.sharded --cpu_devices=4  # four CPU devices
    python -m sparse_optax.examples.sharded --processes=2    # two local processes

The clicks are synthetic. Each batch is a function of the step, so with
`--checkpoints` a run that is stopped resumes to the very same result.
"""

import functools
import os
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from absl import app, flags, logging
from jax.sharding import AxisType, Mesh, NamedSharding

import sparse_optax as so

TABLE_ROWS = (100_003, 20_011, 5_003)
WIDTH = 16
NUM_DENSE = 8
BATCH_SIZE = 512
# Row counts are padded to a multiple of this, so that they divide by the number
# of shards, and one checkpoint fits every power-of-two number of devices.
ROW_MULTIPLE = 1024

_STEPS = flags.DEFINE_integer("steps", 300, "Training steps.", lower_bound=1)
_CPU_DEVICES = flags.DEFINE_integer(
    "cpu_devices", None, "Use this many CPU devices in each process.", lower_bound=1
)
_PROCESSES = flags.DEFINE_integer(
    "processes", 1, "Local CPU processes, joined on loopback.", lower_bound=1
)
_CHECKPOINTS = flags.DEFINE_string("checkpoints", None, "Folder to save and resume.")
_SAVE_EVERY = flags.DEFINE_integer("save_every", 100, "Steps.", lower_bound=1)
_PROCESS_ID = flags.DEFINE_integer("process_id", None, "Set for each process.")
_PORT = flags.DEFINE_integer("port", None, "Set for each process.")


class ClickModel(nn.Module):
    """Embeds each feature, takes all pairwise dot products, and scores them."""

    @nn.compact
    def __call__(self, dense: jax.Array, ids: jax.Array) -> jax.Array:
        vectors = [nn.Dense(WIDTH)(nn.relu(nn.Dense(32)(dense)))]
        for i, rows in enumerate(TABLE_ROWS):
            padded = rows + -rows % ROW_MULTIPLE
            vectors.append(nn.Embed(padded, WIDTH, name=f"table{i}")(ids[:, i]))
        stacked = jnp.stack(vectors, axis=1)
        dots = jnp.einsum("bid,bjd->bij", stacked, stacked).reshape(len(ids), -1)
        hidden = nn.relu(nn.Dense(32)(jnp.concatenate([*vectors, dots], axis=1)))
        return nn.Dense(1)(hidden)[:, 0]


def make_batch(step: int) -> tuple[np.ndarray, ...]:
    """Returns dense features, Zipf-distributed ids, and clicks that depend on both."""
    rng = np.random.default_rng(step)
    dense = rng.normal(size=(BATCH_SIZE, NUM_DENSE)).astype(np.float32)
    ids = rng.zipf(1.3, (BATCH_SIZE, len(TABLE_ROWS))) % TABLE_ROWS * 7919 % TABLE_ROWS
    logits = dense[:, 0] + 2 * np.sin(ids).sum(axis=1)
    clicks = rng.logistic(size=BATCH_SIZE) < logits
    return dense, ids.astype(np.int32), clicks.astype(np.float32)


def is_table(path: tuple) -> bool:
    return "embedding" in jax.tree_util.keystr(path)


def make_state(mesh: Mesh) -> so.TrainState:
    """Builds each shard on its own device, so no device ever holds a whole table."""
    model = ClickModel()
    label = lambda path, _: "tables" if is_table(path) else "dense"
    tx = optax.partition(
        {"tables": so.rowwise_adagrad(0.05), "dense": optax.adam(3e-3)},
        functools.partial(jax.tree.map_with_path, label),
    )

    def create() -> so.TrainState:
        params = model.init(jax.random.key(0), *make_batch(0)[:2])
        return so.TrainState.create(apply_fn=model.apply, params=params, tx=tx)

    def sharding(path: tuple, _: object) -> NamedSharding:
        return NamedSharding(mesh, jax.P("shards") if is_table(path) else jax.P())

    shardings = jax.tree.map_with_path(sharding, jax.eval_shape(create))
    state = jax.jit(create, out_shardings=shardings)()
    return state.replace(step=jnp.asarray(state.step, jnp.int32))


@so.jit
def train_step(state: so.TrainState, batch: tuple) -> tuple[so.TrainState, jax.Array]:
    def loss(params: optax.Params) -> jax.Array:
        logits = state.apply_fn(params, *batch[:2])
        return optax.sigmoid_binary_cross_entropy(logits, batch[2]).mean()

    value, grads = jax.value_and_grad(loss)(state.params)
    return state.apply_gradients(grads=grads), value


def say(message: str) -> None:
    if jax.process_index() == 0:
        print(message, flush=True)


def train() -> None:
    mesh = Mesh(jax.devices(), "shards", axis_types=(AxisType.Auto,))
    if ROW_MULTIPLE % mesh.size or BATCH_SIZE % mesh.size:
        raise app.UsageError(
            f"{mesh.size} devices cannot share the rows and the batch evenly. Use a "
            "power of two, or make ROW_MULTIPLE and BATCH_SIZE multiples of it."
        )

    def sharded_batch(step: int) -> tuple:
        sharding = NamedSharding(mesh, jax.P("shards"))
        return tuple(
            jax.make_array_from_callback(x.shape, sharding, x.__getitem__)
            for x in make_batch(step)
        )

    state, manager = make_state(mesh), None
    if _CHECKPOINTS.value:
        options = ocp.CheckpointManagerOptions(
            max_to_keep=2,
            enable_async_checkpointing=False,
            cleanup_tmp_directories=True,
        )
        folder = os.path.abspath(_CHECKPOINTS.value)
        manager = ocp.CheckpointManager(folder, options=options)
        if (saved := manager.latest_step()) is not None:
            state = manager.restore(saved, args=ocp.args.StandardRestore(state))
            say(f"resumed from step {saved}")
    so.assert_in_place(train_step, state, sharded_batch(0))

    for step in range(int(state.step) + 1, _STEPS.value + 1):
        state, loss = train_step(state, sharded_batch(step))
        # Wait for each step, or CPU devices may run out of threads for collectives.
        loss = float(loss)
        if step % _SAVE_EVERY.value == 0 or step == _STEPS.value:
            if manager:
                manager.save(step, args=ocp.args.StandardSave(state))
            say(f"step {step}: loss {loss:.4f}")
    if manager:
        manager.close()
    say(f"devices: {mesh.size} | processes: {jax.process_count()}")


def launch_processes() -> None:
    """Runs this program once for each process, and stops all if one fails."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], f"--port={port}"]
    workers = [
        subprocess.Popen([*command, f"--process_id={i}"])
        for i in range(_PROCESSES.value)
    ]
    try:
        while None in (codes := [x.poll() for x in workers]) and not any(codes):
            time.sleep(0.1)
    finally:
        for worker in workers:
            worker.kill()
    if any(codes):
        raise SystemExit(f"A process failed; the exit codes were {codes}.")


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments: {' '.join(argv[1:])}")
    logging.set_verbosity(logging.WARNING)
    if _PROCESSES.value > 1 and _PROCESS_ID.value is None:
        return launch_processes()
    if _CPU_DEVICES.value or _PROCESSES.value > 1:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", _CPU_DEVICES.value or 1)
    if _PROCESSES.value > 1:
        address, count = f"127.0.0.1:{_PORT.value}", _PROCESSES.value
        jax.distributed.initialize(
            address, count, _PROCESS_ID.value, coordinator_bind_address=address
        )
    train()


if __name__ == "__main__":
    app.run(main)
