"""MovieLens as a stream: raw keys, too few rows, and checkpoints of changed rows.

    python -m sparse_optax.examples.streaming --checkpoints=folder

Each batch is predicted before it is trained on. The table is keyed, so each key has
its own row. The baseline maps keys by `key % capacity`, with extra rows so that it uses
as much memory. If you kill the program and start it again, it ends with exactly the
same result.

The ratings are by GroupLens Research. See `sparse_optax.examples.ratings` for their
terms.
"""

import os
import tempfile
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from absl import app, flags, logging

import sparse_optax as so
from sparse_optax.examples.ratings import CREDIT, load_stream

BATCH_SIZE = 20
WIDTH = 16  # a bias, and then the factors
USUAL_STARS = 3.5
REGULARIZATION = 0.05
DELTA_EVERY, FULL_EVERY = 250, 1000
TX = so.track_changes(so.adagrad(0.15, initial_accumulator_value=1.0))

_CAPACITY = flags.DEFINE_integer("capacity", 4000, "Rows for keys.", lower_bound=1)
_CHECKPOINTS = flags.DEFINE_string(
    "checkpoints", None, "A folder to save in and resume from."
)


class Run(so.TrainState):
    squared_error: jax.Array


def first_rows(rng: jax.Array, shape: tuple, dtype: jnp.dtype) -> jax.Array:
    return 0.02 * jax.random.normal(rng, shape, dtype).at[:, 0].set(0)


def start(capacity: int, keyed: so.Keyed | None) -> Run:
    table = first_rows(jax.random.key(0), (capacity, WIDTH), jnp.dtype("float32"))
    run = Run.create(params=table, tx=TX, keyed=keyed, squared_error=jnp.zeros(()))
    return run.replace(step=jnp.int32(0))


def loss(table: jax.Array, rows: jax.Array, stars: jax.Array) -> tuple:
    user, movie = jnp.unstack(so.lookup(table, rows), axis=1)
    guess = USUAL_STARS + user[:, 0] + movie[:, 0] + (user * movie)[:, 1:].sum(1)
    error = jnp.sum((guess - stars) ** 2)
    return error + REGULARIZATION * jnp.sum(user**2 + movie**2), error


@so.jit
def train_step(run: Run, ids: jax.Array, stars: jax.Array) -> Run:
    if run.keyed:  # this line is all that raw keys add
        run, ids = run.insert(ids)
    grads, error = jax.grad(loss, has_aux=True)(run.params, ids, stars)
    return run.apply_gradients(grads=grads, squared_error=run.squared_error + error)


def save(manager: ocp.CheckpointManager, step: int, run: Run, is_full: bool) -> Run:
    delta, run = run.take_delta()
    item = dict(full=run) if is_full else dict(delta=delta)
    args = {name: ocp.args.StandardSave(x) for name, x in item.items()}
    manager.save(step, args=ocp.args.Composite(**args))
    count = len(run.params if is_full else delta["params"])
    print(f"step {step}: saved {count:,} rows", flush=True)
    return run


def restore(manager: ocp.CheckpointManager, run: Run) -> Run:
    """Loads the last full checkpoint, and applies the deltas saved after it."""

    def load(step: int, name: str, target: Run | None = None) -> Any:
        args = ocp.args.Composite(**{name: ocp.args.StandardRestore(target)})
        return manager.restore(step, args=args)[name]

    steps = sorted(manager.all_steps())
    full = max((x for x in steps if "full" in manager.item_metadata(x)), default=0)
    run = load(full, "full", run) if full else run
    for step in (x for x in steps if x > full):
        run = run.apply_delta(load(step, "delta"))
    return run


def train_on_keys(run: Run, keys: np.ndarray, stars: np.ndarray, folder: str) -> Run:
    options = ocp.CheckpointManagerOptions(
        enable_async_checkpointing=False, cleanup_tmp_directories=True
    )
    with ocp.CheckpointManager(os.path.abspath(folder), options=options) as manager:
        run = restore(manager, run)
        if saved := int(run.step):
            print(f"resumed from step {saved}")
        for step in range(saved + 1, len(stars) + 1):
            run = train_step(run, keys[step - 1], stars[step - 1])
            if step % DELTA_EVERY == 0:
                run = save(manager, step, run, is_full=step % FULL_EVERY == 0)
    return run


def size_of(tree: object) -> int:
    return sum(x.nbytes for x in jax.tree.leaves(tree))


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments: {' '.join(argv[1:])}")
    logging.set_verbosity(logging.ERROR)
    ratings = load_stream()
    ratings = ratings.at(np.arange(len(ratings.stars) // BATCH_SIZE * BATCH_SIZE))
    names = np.stack([ratings.users, ratings.movies], 1).reshape(-1, BATCH_SIZE, 2)
    keys, stars = so.as_keys(names), ratings.stars.reshape(-1, BATCH_SIZE)
    print(f"{CREDIT}\n{len(np.unique(names)):,} users and movies")

    with tempfile.TemporaryDirectory() as scratch:
        run = start(_CAPACITY.value, so.Keyed(first_rows))
        run = train_on_keys(run, keys, stars, _CHECKPOINTS.value or scratch)

    capacity = _CAPACITY.value * size_of(run) // size_of(run.to_dense())
    hashed = start(capacity, keyed=None)
    for step, ids in enumerate(so.from_keys(keys).data % capacity):
        hashed = train_step(hashed, ids, stars[step])

    for name, x in ("Keyed", run), ("key % capacity", hashed):
        rmse, rows = np.sqrt(x.squared_error / stars.size), len(x.params)
        print(f"{name}: RMSE {rmse:.4f} | {rows:,} rows | {size_of(x):,} bytes")


if __name__ == "__main__":
    app.run(main)
