"""Predicts the next movie that a MovieLens user rates, with AdamW in three ways.

    python -m sparse_optax.examples.ranking --optimizer=dense,lazy,exact --seeds=0,1,2

`dense` is Flax's `TrainState` under `jax.jit`, and `exact` is ours under `so.jit`.
`lazy` is like `exact`, but with `so.lazy` around the optimizer. A fourth, `adagrad`, is
row-wise Adagrad. With `--storage=int8`, all but `dense` keep their tables in 8 bits.

One tower encodes the user's last ten movies, the other a candidate. They are trained
with a sampled softmax. Each user's last five ratings are held out, and ranked among all
movies that the user has not rated before.

The ratings are by GroupLens Research. See `sparse_optax.examples.ratings` for their
terms.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags
from flax.training import train_state

import sparse_optax as so
from sparse_optax.examples.ratings import CREDIT, Ratings, load_ratings

CONTEXT, HELD_OUT, TOP = 10, 5, 10
WIDTH, BATCH_SIZE, NEGATIVES = 32, 128, 128
WEIGHT_DECAY = 0.1


def adamw(rate: optax.Schedule) -> optax.GradientTransformation:
    return optax.adamw(rate, weight_decay=WEIGHT_DECAY)


class Method(NamedTuple):
    state_type: Any = so.TrainState
    jit: Callable = so.jit
    optimizer: Callable = adamw
    peak_rate: float = 0.01


METHODS = {
    "dense": Method(train_state.TrainState, jax.jit),
    "exact": Method(),
    "lazy": Method(optimizer=lambda rate: so.lazy(adamw(rate))),
    "adagrad": Method(optimizer=so.rowwise_adagrad, peak_rate=0.2),
}

_METHODS = flags.DEFINE_list("optimizer", "exact", f"Any of {', '.join(METHODS)}.")
_SEEDS = flags.DEFINE_list("seeds", "0", "Each seeds the weights and the batches.")
_RATE = flags.DEFINE_float("learning_rate", None, "At its peak.", lower_bound=0)
_STORAGE = flags.DEFINE_enum("storage", None, ["int8"], "How the tables are kept.")
_EPOCHS = flags.DEFINE_integer("epochs", 5, "Passes over the data.", lower_bound=1)
flags.register_validator(
    _METHODS, lambda names: set(names) <= set(METHODS), f"choose from {list(METHODS)}"
)
flags.register_validator(_SEEDS, lambda x: all(map(str.isdigit, x)), "give numbers")


class Examples(NamedTuple):
    """Pairs each movie with the movies its user rated just before, padded with -1."""

    contexts: Any
    movies: Any


class Task(NamedTuple):
    """`is_known` marks, for each test example, the movies its user rated earlier."""

    train: Examples
    test: Examples
    is_known: np.ndarray


def make_task(ratings: Ratings) -> Task:
    users, movies, _ = ratings
    places = np.arange(len(movies))
    first, end = (np.searchsorted(users, users, side) for side in ("left", "right"))
    before = places[:, None] - np.arange(CONTEXT, 0, -1)
    contexts = np.where(before >= first[:, None], movies[before], -1)

    is_test = places >= end - HELD_OUT
    is_train = ~is_test & (places > first)
    is_known = np.zeros((is_test.sum(), movies.max() + 1), bool)
    for known, place in zip(is_known, places[is_test], strict=True):
        known[movies[first[place] : place]] = True
    train, test = (Examples(contexts[x], movies[x]) for x in (is_train, is_test))
    return Task(train, test, is_known)


class TwoTowers(nn.Module):
    num_movies: int

    def setup(self) -> None:
        init, shape = nn.initializers.normal(0.1), (self.num_movies, WIDTH)
        self.seen = self.param("seen", init, shape)
        self.candidates = nn.Embed(*shape, embedding_init=init)
        self.biases = nn.Embed(self.num_movies, 1, embedding_init=nn.initializers.zeros)
        self.recency = self.param("recency", nn.initializers.ones, (CONTEXT, 1))

    def __call__(self, contexts: jax.Array, movies: jax.Array) -> jax.Array:
        """Returns the score of each of `movies` as the next one after each context."""
        queries = (self.recency * so.lookup(self.seen, contexts)).mean(1)
        return queries @ self.candidates(movies).T + self.biases(movies).T


def train_epoch(
    state: so.TrainState, examples: Examples, key: jax.Array
) -> so.TrainState:
    num_movies = len(state.params["params"]["seen"])
    steps, keys = len(examples.movies) // BATCH_SIZE, jax.random.split(key)
    order = jax.random.permutation(keys[0], len(examples.movies))[: steps * BATCH_SIZE]
    negatives = jax.random.randint(keys[1], (steps, NEGATIVES), 0, num_movies)

    def loss(params: optax.Params, rows: jax.Array, negatives: jax.Array) -> jax.Array:
        movies = jnp.concatenate([examples.movies[rows], negatives])
        scores = state.apply_fn(params, examples.contexts[rows], movies)
        logits = jnp.column_stack([jnp.diagonal(scores), scores[:, BATCH_SIZE:]])
        return -jax.nn.log_softmax(logits)[:, 0].mean()

    def step(state: so.TrainState, batch: tuple) -> tuple[so.TrainState, None]:
        grads = jax.grad(loss)(state.params, *batch)
        return state.apply_gradients(grads=grads), None

    return jax.lax.scan(step, state, (order.reshape(steps, -1), negatives))[0]


def evaluate(state: so.TrainState, task: Task) -> tuple[jax.Array, jax.Array]:
    """Returns the hit rate and the NDCG of the top ten movies."""
    movies = jnp.arange(task.is_known.shape[1])
    scores = state.apply_fn(state.params, task.test.contexts, movies)
    own = jnp.take_along_axis(scores, task.test.movies[:, None], axis=1)
    ranks = (~(scores < own) & ~task.is_known).sum(1)
    is_hit = ranks <= TOP
    return is_hit.mean(), (is_hit / jnp.log2(ranks + 1)).mean()


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments: {' '.join(argv[1:])}")
    task = jax.device_put(make_task(load_ratings(by_time=True)))
    print(CREDIT)
    model = TwoTowers(task.is_known.shape[1])
    steps = _EPOCHS.value * (len(task.train.movies) // BATCH_SIZE)
    init, apply = jax.jit(model.init), model.apply

    for name in _METHODS.value:
        state_type, jit, optimizer, peak = METHODS[name]
        peak = peak if _RATE.value is None else _RATE.value
        tx = optimizer(optax.warmup_cosine_decay_schedule(0, peak, steps // 10, steps))
        options = dict(storage=_STORAGE.value) if state_type is so.TrainState else {}
        epoch, metrics = jit(train_epoch), jit(evaluate)
        for seed in map(int, _SEEDS.value):
            key, *epochs = jax.random.split(jax.random.key(seed), 1 + _EPOCHS.value)
            params = init(key, *task.test)
            state = state_type.create(apply_fn=apply, params=params, tx=tx, **options)
            for key in epochs:
                state = epoch(state, task.train, key)
            hits, ndcg = metrics(state, task)
            print(f"{name} | seed {seed} | hit rate {hits:.4f} | NDCG {ndcg:.4f}")


if __name__ == "__main__":
    app.run(main)
