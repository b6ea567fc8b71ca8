"""The runs whose state is saved, and a program that saves or resumes all of them.

    cd tests
    python -m checkpoints.saved_runs resume FOLDER   # used by the tests
    python -m checkpoints.saved_runs release checkpoints/released   # adds missing files

The files in `released/` were written by a release. They must open in every later
one, so they are never rewritten.
"""

import pathlib
import sys

import flax.serialization
import jax.numpy as jnp
import orbax.checkpoint as ocp

import sparse_optax as so
from support import OPTIMIZERS, mixed_grads, mixed_params, train

MAX_IDS = {"table": 10, "vector": 10, "dense": 0, "scalar": 0}
RUNS = {name: make("bfloat16", seed=7) for name, make in OPTIMIZERS.items()} | {
    "accumulate": so.apply_if_finite(so.accumulate(so.adam(0.1), 2, max_ids=MAX_IDS), 3)
}


def fresh(name):
    params = mixed_params(jnp.bfloat16)
    return params, RUNS[name].init(params)


def advance(name, run, steps, step=None):
    return train(RUNS[name], run[0], map(mixed_grads, steps), run[1], step)


def resume(folder):
    """Takes three more steps from each checkpoint, and saves where they end."""
    with ocp.StandardCheckpointer() as orbax:
        restored = orbax.restore(folder / "orbax", {name: fresh(name) for name in RUNS})
    ends = {name: advance(name, restored[name], range(3, 6)) for name in RUNS}
    (folder / "ends").write_bytes(flax.serialization.to_bytes(ends))


def release(folder):
    for name in RUNS:
        if not (path := folder / f"{name}.msgpack").exists():
            run = advance(name, fresh(name), range(3))
            path.write_bytes(flax.serialization.to_bytes(run))


if __name__ == "__main__":
    {"resume": resume, "release": release}[sys.argv[1]](pathlib.Path(sys.argv[2]))
