"""Biased matrix factorisation of MovieLens ratings, with sparse gradients.

    python -m sparse_optax.examples.movielens --optimizer=rowwise_adagrad

The model and the step are stock Flax, with our `TrainState` and `jit`. `adamw` is
optax's, and the other optimizers are ours.

The ratings are by GroupLens Research. See `sparse_optax.examples.ratings` for their
terms.
"""

import functools
import time
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import tqdm
from absl import app, flags

import sparse_optax as so
from sparse_optax.examples.ratings import CREDIT, Ratings, load_ratings

BATCH_SIZE = 1024
NUM_TRAIN = 90_003
REGULARIZATION = 0.1
DTYPES = "float32", "bfloat16", "float16"

# Each function takes the dtype in which to store the optimizer's state.
OPTIMIZERS: dict[str, Callable[[str], optax.GradientTransformation]] = {
    "adagrad": lambda d: so.adagrad(0.1, accumulator_dtype=d),
    "rowwise_adagrad": lambda d: so.rowwise_adagrad(0.1, accumulator_dtype=d),
    "adamw": lambda _: optax.adamw(0.005),
    "adam": lambda d: so.adam(0.005, mu_dtype=d, nu_dtype=d),
    "rowwise_adam": lambda d: so.rowwise_adam(0.005, mu_dtype=d, nu_dtype=d),
    "sgd": lambda d: so.sgd(1.0, momentum=0.9, accumulator_dtype=d),
}

_OPTIMIZER = flags.DEFINE_enum("optimizer", "adagrad", OPTIMIZERS, "The optimizer.")
_WIDTH = flags.DEFINE_integer("width", 32, "Factors per row.", lower_bound=1)
_EPOCHS = flags.DEFINE_integer("epochs", 10, "Passes over the data.", lower_bound=1)
_SEED = flags.DEFINE_integer("seed", 0, "Seeds factors and order.", lower_bound=0)
_DTYPE = flags.DEFINE_enum(
    "dtype", "float32", DTYPES, "Storage of the tables and of the optimizer's state."
)


class Factorization(nn.Module):
    """Predicts `mean + user bias + movie bias + user factors . movie factors`."""

    num_users: int
    num_movies: int
    width: int
    mean: float
    param_dtype: jnp.dtype

    @nn.compact
    def __call__(self, users: jax.Array, movies: jax.Array) -> tuple[jax.Array, ...]:
        """Returns the predictions, and the squared norms of the rows they used."""
        embed = functools.partial(
            nn.Embed, dtype=jnp.float32, param_dtype=self.param_dtype
        )
        factors = functools.partial(embed, embedding_init=nn.initializers.normal(0.1))
        biases = functools.partial(embed, embedding_init=nn.initializers.zeros)
        rows = (
            factors(self.num_users, self.width, name="user_factors")(users),
            factors(self.num_movies, self.width, name="movie_factors")(movies),
            biases(self.num_users, 1, name="user_biases")(users),
            biases(self.num_movies, 1, name="movie_biases")(movies),
        )
        stars = self.mean + (rows[0] * rows[1]).sum(-1) + (rows[2] + rows[3]).sum(-1)
        return stars, jnp.square(jnp.concatenate(rows, axis=-1)).sum(-1)


@so.jit
def train_step(state: so.TrainState, batch: Ratings) -> tuple[so.TrainState, jax.Array]:
    def loss(params: optax.Params) -> jax.Array:
        stars, norms = state.apply_fn(params, batch.users, batch.movies)
        return jnp.mean((stars - batch.stars) ** 2 + REGULARIZATION * norms)

    value, grads = jax.value_and_grad(loss)(state.params)
    return state.apply_gradients(grads=grads), value


@so.jit
def rmse(state: so.TrainState, ratings: Ratings) -> jax.Array:
    stars, _ = state.apply_fn(state.params, ratings.users, ratings.movies)
    return jnp.sqrt(jnp.mean((stars - ratings.stars) ** 2))


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments: {' '.join(argv[1:])}")
    ratings = load_ratings()
    split = np.random.default_rng(0).permutation(len(ratings.stars))
    train, test = ratings.at(split[:NUM_TRAIN]), ratings.at(split[NUM_TRAIN:])
    print(CREDIT)

    model = Factorization(
        num_users=int(ratings.users.max()) + 1,
        num_movies=int(ratings.movies.max()) + 1,
        width=_WIDTH.value,
        mean=float(train.stars.mean()),
        param_dtype=jnp.dtype(_DTYPE.value),
    )
    key = jax.random.key(_SEED.value)
    state = so.TrainState.create(
        apply_fn=model.apply,
        params=jax.jit(model.init)(key, train.users[:1], train.movies[:1]),
        tx=OPTIMIZERS[_OPTIMIZER.value](_DTYPE.value),
    )
    # Compiled ahead, so that the speed reported is that of training.
    step = train_step.lower(state, train.at(np.arange(BATCH_SIZE))).compile()

    rng, steps = np.random.default_rng(_SEED.value), NUM_TRAIN // BATCH_SIZE
    start = time.perf_counter()
    for _ in (progress := tqdm.trange(_EPOCHS.value, unit="epoch")):
        order = rng.permutation(NUM_TRAIN)[: steps * BATCH_SIZE]
        for rows in order.reshape(steps, BATCH_SIZE):
            state, loss = step(state, train.at(rows))
        progress.set_postfix(loss=f"{loss:.3f}")
    jax.block_until_ready(state)
    speed = _EPOCHS.value * steps * BATCH_SIZE / (time.perf_counter() - start)

    backend = so.backend() if jax.default_backend() == "cpu" else "xla"
    error = rmse(state, test)
    print(f"test RMSE {error:.4f} | {backend} back end | {speed:,.0f} examples/s")


if __name__ == "__main__":
    app.run(main)
