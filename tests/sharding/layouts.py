"""Meshes of eight devices, and batches that are more and less evenly spread."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding

ROWS, WIDTH, IDS = 24_000, 6, 8 * 256
KINDS = AxisType.Auto, AxisType.Explicit
each_kind = pytest.mark.parametrize("kind", KINDS, ids=str)
# The shape of the mesh, and the specs of the table and of the batch.
LAYOUTS = {
    "rows": ((8, 1), P("a"), P("a")),
    "both_axes": ((2, 4), P(("b", "a")), P(("a", "b"))),
    "data_and_table": ((2, 4), P("b"), P(("a", "b"))),
    "batch_on_data": ((2, 4), P(("a", "b")), P("a")),
    "replicated": ((8, 1), P(), P("a")),
    "columns": ((4, 2), P(None, "b"), P("a")),
}
CLIP = optax.clip_by_global_norm(1.0)


def batches():
    rng, shard = np.random.default_rng(0), ROWS // 8
    ids = {
        "uniform": rng.integers(ROWS, size=IDS),
        "by frequency": rng.zipf(1.1, IDS) % ROWS,
        "on one shard, in order": 3 * shard + np.arange(IDS),
        "all equal": np.full(IDS, ROWS - 1),
        "all padding": np.full(IDS, -1),
    }
    return [x.astype(np.int32) for x in ids.values()]


def on_devices(layout, kind):
    """A context, and functions that place a table and a batch."""
    if layout is None:
        return contextlib.nullcontext(), jnp.asarray, jnp.asarray
    sizes, *specs = LAYOUTS[layout]
    mesh = Mesh(np.reshape(jax.devices("cpu"), sizes), ("a", "b"), (kind, kind))
    context = jax.set_mesh(mesh) if mesh.explicit_axes else contextlib.nullcontext()
    place = lambda spec: lambda x: jax.device_put(x, NamedSharding(mesh, spec))
    return context, *map(place, specs)
