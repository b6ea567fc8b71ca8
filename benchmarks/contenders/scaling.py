"""Weak scaling on CPU devices: each has the same batch, however many there are."""

import math
import time
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import sparse_optax as so
from sparse_optax._src.base.merging import Merger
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


def _step(run: tuple, ids: list[jax.Array]) -> tuple:
    squares = lambda table, ids: jnp.sum((so.lookup(table, ids) - 1) ** 2)
    loss = lambda tables: sum(map(squares, tables, ids))
    return so.apply_gradients(_TX, so.grad(loss)(run[0]), run[1], run[0])


def _sharding(devices: int) -> jax.NamedSharding:
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:devices]), "devices")
    return jax.NamedSharding(mesh, jax.P("devices"))


def _start(devices: int, tables: int) -> tuple:
    shape, rows = (devices * ROWS, WIDTH), _sharding(devices)
    params = [jnp.zeros(shape, device=rows) for _ in range(tables)]
    whole = rows.update(spec=jax.P())
    placed = lambda x: x if x.ndim else jax.device_put(x, whole)
    return jax.tree.map(placed, (params, _TX.init(params)))


def compiled_step(devices: int, tables: int = 1, num_ids: int = IDS) -> Any:
    """A whole step of row-wise Adagrad, with `num_ids` for each table and device."""
    jax.clear_caches()
    ids = jax.ShapeDtypeStruct((devices * num_ids,), "i4", sharding=_sharding(devices))
    step = jax.jit(_step, donate_argnums=0)
    return step.lower(_start(devices, tables), [ids] * tables).compile()


def sizes(compiled: Any) -> dict[str, float]:
    """The traffic and the scratch of a device, in multiples of its batch's rows."""
    own, scratch = 4 * IDS * WIDTH, compiled.memory_analysis().temp_size_in_bytes
    return {"delivered": delivered_bytes(compiled) / own, "scratch": scratch / own}


def _race(rounds: int, rival: str, patch: Any, *case: int) -> tuple[dict, dict]:
    """Times our step beside the one that is compiled under `patch`, on uniform ids."""
    (devices, tables, num_ids), steps = case, {"ours": compiled_step(*case)}
    with patch:
        steps[rival] = compiled_step(*case)
    run, rng = _start(devices, tables), np.random.default_rng(0)
    times: dict[str, list[float]] = {name: [] for name in steps}
    for name in [*steps] * (1 + rounds):
        shape = _STEPS_PER_TURN, tables, devices * num_ids
        ids = rng.integers(devices * ROWS, size=shape, dtype=np.int32)
        batches = jax.device_put(list(map(list, ids)), _sharding(devices))
        start = time.perf_counter()
        for batch in batches:
            run = jax.block_until_ready(steps[name](run, batch))
        times[name].append((time.perf_counter() - start) / _STEPS_PER_TURN)
    row = {f"{name}, ms": 1000 * float(np.median(x[1:])) for name, x in times.items()}
    return steps, row | {f"{rival} / ours": row[f"{rival}, ms"] / row["ours, ms"]}


def compare(rounds: int, devices: int) -> dict[str, float]:
    """Sets a step on one table beside the step that gathers the batch."""
    gathers = mock.patch.object(split, "may_pay", lambda *_: False)
    steps, row = _race(rounds, "gathering", gathers, devices, 1, IDS)
    for name, step in steps.items():
        row |= {f"{name}, {what}": x for what, x in sizes(step).items()}
    return row


def _keyed_step(state: so.TrainState, batch: list[jax.Array]) -> so.TrainState:
    state, ids = state.insert(batch) if state.keyed else (state, batch)
    rows = lambda tables: jnp.concatenate(list(map(so.lookup, tables, ids)), 1)
    loss = lambda tables: jnp.tanh(rows(tables).sum(1)).sum()
    return state.apply_gradients(grads=jax.grad(loss)(state.params))


def compare_keyed(rounds: int, devices: int) -> dict[str, float]:
    """Sets a step on 26 keyed tables beside one on row numbers, with Zipf ids."""
    split, rng, row = _sharding(devices), np.random.default_rng(0), {}
    tables = [jnp.zeros((ROWS + 4 * i, WIDTH), device=split) for i in range(26)]
    each = [so.Keyed(jax.nn.initializers.normal(0.01))] * len(tables)
    states, steps, times = {}, {}, dict[str, list[float]](plain=[], keyed=[])

    def batch(name: str) -> list[jax.Array]:
        ids = (rng.zipf(1.2, (len(tables), 2 * IDS)) % ROWS).astype(np.int32)
        return jax.device_put([*(so.as_keys(ids) if name == "keyed" else ids)], split)

    for name, keyed in ("plain", None), ("keyed", each):
        jax.clear_caches()
        state = so.TrainState.create(params=tables, tx=_TX, keyed=keyed)
        steps[name], start = so.jit(_keyed_step), time.perf_counter()
        compiled = steps[name].lower(state, batch(name)).compile()
        row[f"{name}, compiling, s"] = time.perf_counter() - start
        sends = (x.is_collective for x in hlo.entry(compiled.as_text()))
        row[f"{name}, collectives"], states[name] = sum(sends), state
    for name in [*steps] * (2 + rounds) * _STEPS_PER_TURN:
        given, start = batch(name), time.perf_counter()
        states[name] = jax.block_until_ready(steps[name](states[name], given))
        times[name].append(1000 * (time.perf_counter() - start))
    return row | {f"{name}, ms": float(np.median(x[2:])) for name, x in times.items()}


def compare_tables(rounds: int, num_ids: int) -> dict[str, float]:
    """Sets a step on 26 tables and 4 devices beside one whose tables travel apart."""
    apart = mock.patch.object(Merger, "merged", lambda _, jaxpr: jaxpr)
    steps, row = _race(rounds, "apart", apart, 4, 26, num_ids)
    for name, step in steps.items():
        sends = (x.is_collective for x in hlo.entry(step.as_text()))
        row[f"{name}, collectives"] = sum(sends)
    return row
