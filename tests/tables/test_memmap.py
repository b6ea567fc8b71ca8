"""The manual's recipe trains a table that is larger than the memory it may use."""

import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sparse_optax as so
from support import assert_same_bits

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "keys.md"
MEMORY, ROWS, WIDTH = 2 << 30, 50_000_000, 64

# The limit counts all private memory, but not the pages of a file.
BEFORE = f"""
import os, resource
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # stacks count too
resource.setrlimit(resource.RLIMIT_DATA, ({MEMORY}, {MEMORY}))
"""
AFTER = f"""
new = lambda name, *row: np.memmap(name, "float32", "w+", shape=({ROWS}, *row))
state = so.RowwiseAdamState(None, None, new("mu", {WIDTH}), new("nu"))
files = {{"params": new("table", {WIDTH}), "opt_state": state}}
loss = lambda table, ids: jnp.cos(so.lookup(table, ids).cumsum(0) + 1).sum()
tx, cache = so.rowwise_adam(0.1), jnp.zeros((50, {WIDTH}))
carry = cache, tx.init(cache)
for batches in np.split(np.load("batches.npy"), 2):
    carry = train_in_files(tx, loss, files, batches, *carry)
"""


@pytest.mark.in_place
@pytest.mark.skipif(sys.platform != "linux", reason="it needs RLIMIT_DATA and holes")
def test_it_gives_the_results_of_a_run_in_memory(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    used, batches = rng.choice(ROWS, 200, False), rng.integers(-1, 200, (30, 32))
    np.save(tmp_path / "batches.npy", np.where(batches < 0, -1, used[batches]))
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S)
    (recipe,) = (x for x in blocks if "def train_in_files" in x)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    subprocess.run(
        [sys.executable, "-c", BEFORE + recipe + AFTER], cwd=tmp_path, check=True
    )

    tx, table = so.rowwise_adam(0.1), jnp.zeros((200, WIDTH))
    loss = lambda table, ids: jnp.cos(so.lookup(table, ids).cumsum(0) + 1).sum()
    step = jax.jit(
        lambda t, s, ids: so.apply_gradients(tx, so.grad(loss)(t, ids), s, t)
    )
    carry = jax.device_put((table, tx.init(table)), jax.devices("cpu")[0])
    for ids in batches:
        carry = step(*carry, ids)
    for name, expected in dict(table=carry[0], mu=carry[1].mu, nu=carry[1].nu).items():
        file = np.memmap(tmp_path / name, "float32", "r").reshape(
            ROWS, *expected.shape[1:]
        )
        assert_same_bits(np.asarray(file[used]), expected)
    assert (tmp_path / "table").stat().st_size > 5 * MEMORY and carry[0].any()
