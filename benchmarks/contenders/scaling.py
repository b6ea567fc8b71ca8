"""Weak scaling on CPU devices: each has the same batch, however many there are."""

import math
import time
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import sparse_optax as so
from sparse_optax._src.inspection import hlo
from sparse_optax._src.rows import split

# For each device.
ROWS, WIDTH, IDS = 32_768, 64, 1024
_MOST_DEVICES, _STEPS_PER_TURN = 64, 3
_TX = so.rowwise_adagrad(0.1)


def describe() -> str:
    jax.config.update("jax_num_cpu_devices", _MOST_DEVICES)
    return f"Scaling: up to {_MOST_DEVICES} CPU devices in one process"


def delivered_bytes(compiled: Any) -> int:
    """What the collectives outside loops give a device, if all have 4-byte elements."""
    sent = (x for x in hlo.entry(compiled.as_text()) if x.is_collective)
    return 4 * sum(math.prod(shape) for x in sent for shape in x.shapes)


def _step(run: tuple, ids: jax.Array) -> tuple:
    loss = lambda table: jnp.sum((so.lookup(table, ids) - 1) ** 2)
    return so.apply_gradients(_TX, so.grad(loss)(run[0]), run[1], run[0])


def _sharding(devices: int) -> jax.NamedSharding:
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:devices]), "devices")
    return jax.NamedSharding(mesh, jax.P("devices"))


def _start(devices: int) -> tuple:
    table = jnp.zeros((devices * ROWS, WIDTH), device=_sharding(devices))
    run = table, _TX.init(table)
    whole = _sharding(devices).update(spec=jax.P())
    return jax.tree.map(lambda x: x if x.ndim else jax.device_put(x, whole), run)


def compiled_step(devices: int, gathers: bool = False) -> Any:
    """A whole step of row-wise Adagrad. With `gathers`, no row goes to its owner."""
    jax.clear_caches()
    ids = jax.ShapeDtypeStruct((devices * IDS,), jnp.int32, sharding=_sharding(devices))
    with mock.patch.object(
        split, "pays", (lambda *_, **__: False) if gathers else split.pays
    ):
        return jax.jit(_step, donate_argnums=0).lower(_start(devices), ids).compile()


def sizes(compiled: Any) -> dict[str, float]:
    """The traffic and the scratch of a device, in multiples of its batch's rows."""
    own, scratch = 4 * IDS * WIDTH, compiled.memory_analysis().temp_size_in_bytes
    return {"delivered": delivered_bytes(compiled) / own, "scratch": scratch / own}


def compare(devices: int, rounds: int) -> dict[str, float]:
    """Times the step beside the one that gathers the batch, with uniform ids."""
    steps = {"ours": compiled_step(devices), "gathering": compiled_step(devices, True)}
    run, rng = _start(devices), np.random.default_rng(0)
    times: dict[str, list[float]] = {name: [] for name in steps}
    for name in [*steps] * (1 + rounds):
        ids = rng.integers(devices * ROWS, size=(_STEPS_PER_TURN, devices * IDS))
        batches = jax.device_put(list(ids.astype(np.int32)), _sharding(devices))
        start = time.perf_counter()
        for batch in batches:
            run = jax.block_until_ready(steps[name](run, batch))
        times[name].append((time.perf_counter() - start) / _STEPS_PER_TURN)
    row = {f"{name}, ms": 1000 * float(np.median(x[1:])) for name, x in times.items()}
    for name, step in steps.items():
        row |= {f"{name}, {what}": x for what, x in sizes(step).items()}
    return row | {"gathering / ours": row["gathering, ms"] / row["ours, ms"]}
