"""MovieLens as a stream: raw keys, too few rows, and checkpoints of changed rows.

    python -m sparse_optax.examples.streaming --checkpoints=folder

Each batch is predicted before it is trained on. A `Vocabulary` maps keys to rows. The
baseline maps them by `key % capacity`, with extra rows so that it uses as much memory.
If you kill the program and start it again, it ends with exactly the same result.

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
    vocabulary: so.Vocabulary | None
    squared_error: jax.Array


def first_rows(seed: int | jax.Array, shape: tuple) -> jax.Array:
    rows = 0.02 * jax.random.normal(jax.random.key(seed), (*shape, WIDTH))
    return rows.at[..., 0].set(0)


def start(capacity: int, has_vocabulary: bool) -> Run:
    return Run.create(
        vocabulary=so.Vocabulary.create(capacity) if has_vocabulary else None,
        params=first_rows(0, (capacity,)),
        tx=TX,
        squared_error=jnp.zeros(()),
    ).replace(step=jnp.int32(0))


def loss(table: jax.Array, rows: jax.Array, stars: jax.Array) -> tuple:
    user, movie = jnp.unstack(so.lookup(table, rows), axis=1)
    guess = USUAL_STARS + user[:, 0] + movie[:, 0] + (user * movie)[:, 1:].sum(1)
    error = jnp.sum((guess - stars) ** 2)
    return error + REGULARIZATION * jnp.sum(user**2 + movie**2), error


@so.jit
def train_step(run: Run, ids: jax.Array, stars: jax.Array) -> Run:
    if run.vocabulary is not None:  # these lines are all that raw keys add
        vocabulary, ids, fresh = run.vocabulary.insert(ids)
        run = run.reset_rows(fresh, first_rows(run.step + 1, ids.shape))
        run = run.replace(vocabulary=vocabulary)
    grads, error = jax.grad(loss, has_aux=True)(run.params, ids, stars)
    return run.apply_gradients(grads=grads, squared_error=run.squared_error + error)


def without_rows(run: Run) -> dict[str, object]:
    """Returns the vocabulary and counters, which a delta checkpoint saves in full."""
    opt_state = jax.tree.map(lambda x: None if x.ndim else x, run.opt_state)
    names = "step", "vocabulary", "squared_error"
    return {name: getattr(run, name) for name in names} | {"opt_state": opt_state}


def save(manager: ocp.CheckpointManager, step: int, run: Run, is_full: bool) -> Run:
    ids, run = run.take_changes()
    items: dict[str, Any] = dict(full=run)
    if not is_full:
        changes = dict(ids=ids, rows=run.read_rows(ids))
        items = dict(changes=jax.device_get(changes), rest=without_rows(run))
    items = {name: ocp.args.StandardSave(x) for name, x in items.items()}
    manager.save(step, args=ocp.args.Composite(**items))
    count = len(run.params if is_full else ids)
    print(f"step {step}: saved {count:,} rows", flush=True)
    return run


def restore(manager: ocp.CheckpointManager, run: Run) -> Run:
    """Loads the last full checkpoint, and applies the deltas saved after it."""

    def load(step: int, **targets: object) -> ocp.args.Composite:
        items = {name: ocp.args.StandardRestore(x) for name, x in targets.items()}
        return manager.restore(step, args=ocp.args.Composite(**items))

    steps = sorted(manager.all_steps())
    full = max((x for x in steps if "full" in manager.item_metadata(x)), default=0)
    run = load(full, full=run).full if full else run
    for step in (x for x in steps if x > full):
        delta = load(step, changes=None, rest=without_rows(run))
        newer = lambda old, new: old if new is None else new
        opt_state = jax.tree.map(newer, run.opt_state, delta.rest["opt_state"])
        run = run.replace(**delta.rest | {"opt_state": opt_state})
        run = run.write_rows(**delta.changes).take_changes()[1]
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
        run = start(_CAPACITY.value, has_vocabulary=True)
        run = train_on_keys(run, keys, stars, _CHECKPOINTS.value or scratch)

    capacity = _CAPACITY.value * size_of(run) // size_of(run.to_dense())
    hashed = start(capacity, has_vocabulary=False)
    for step, ids in enumerate(so.from_keys(keys).data % capacity):
        hashed = train_step(hashed, ids, stars[step])

    for name, x in ("Vocabulary", run), ("key % capacity", hashed):
        rmse, rows = np.sqrt(x.squared_error / stars.size), len(x.params)
        print(f"{name}: RMSE {rmse:.4f} | {rows:,} rows | {size_of(x):,} bytes")


if __name__ == "__main__":
    app.run(main)
