"""A small language model with a table of a million hashed n-grams, stock or ours.

    python -m sparse_optax.examples.ngrams --run=stock,ours

It predicts the next byte of the help topics that ship with Python. The input at each
byte embeds that byte and the 2-, 3- and 4-grams that end there. A transformer block
follows. The two runs differ only in their `TrainState` and `jit`.
"""

import pydoc_data.topics
import time
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags
from flax.training import train_state

import sparse_optax as so

RUNS: dict[str, tuple[Any, Callable]] = {
    "stock": (train_state.TrainState, jax.jit),
    "ours": (so.TrainState, so.jit),
}
WIDTH, LENGTH, BATCH_SIZE = 32, 64, 16
NGRAM_LENGTHS = 2, 3, 4

_RUNS = flags.DEFINE_list("run", "stock,ours", f"Any of {', '.join(RUNS)}.")
_ROWS = flags.DEFINE_integer("rows", 2**20, "Of the table; 0 for none.", lower_bound=0)
_STEPS = flags.DEFINE_integer("steps", 300, "Training steps.", lower_bound=10)
flags.register_validator(
    _RUNS, lambda names: set(names) <= set(RUNS), f"choose from {list(RUNS)}"
)


def ngram_ids(text: jax.Array, rows: int) -> jax.Array:
    """Returns, for each byte, the hashed ids of the n-grams that end there."""
    hashes, ids = text.astype(jnp.uint32), []
    for length in range(2, max(NGRAM_LENGTHS) + 1):
        earlier = jnp.pad(text, ((0, 0), (length - 1, 0)))[:, : text.shape[1]]
        hashes = (hashes + length) * np.uint32(0x9E3779B1) ^ earlier
        if length in NGRAM_LENGTHS:
            ids.append(hashes * np.uint32(0x85EBCA77) // 16 % rows)
    return jnp.stack(ids, -1).astype(jnp.int32)


class LanguageModel(nn.Module):
    rows: int

    @nn.compact
    def __call__(self, text: jax.Array) -> jax.Array:
        x = nn.Embed(256, WIDTH)(text) + nn.Embed(LENGTH, WIDTH)(jnp.arange(LENGTH))
        if self.rows:
            table = nn.Embed(self.rows, WIDTH, embedding_init=nn.initializers.zeros)
            x += table(ngram_ids(text, self.rows)).sum(-2)
        mask = nn.make_causal_mask(text)
        x += nn.MultiHeadAttention(2)(nn.LayerNorm()(x), mask=mask)
        x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(256)(nn.LayerNorm()(x))


def load_text() -> tuple[np.ndarray, np.ndarray]:
    """Returns the training bytes, and the held-out text cut into windows."""
    topics = [text.encode() for text in sorted(set(pydoc_data.topics.topics.values()))]
    join = lambda texts: np.frombuffer(b"".join(texts), np.uint8)
    train = join(text for i, text in enumerate(topics) if i % 10)
    held_out, size = join(topics[::10]), LENGTH + 1
    return train, held_out[: len(held_out) // size * size].reshape(-1, size)


def loss(params: optax.Params, apply_fn: Callable, windows: jax.Array) -> jax.Array:
    logits, targets = apply_fn(params, windows[:, :-1]), windows[:, 1:].astype(int)
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def train(name: str, text: np.ndarray, held_out: np.ndarray) -> tuple[float, float]:
    """Trains a model. Returns its validation loss and the median seconds per step."""
    state_type, jit = RUNS[name]
    model = LanguageModel(_ROWS.value)
    rate = optax.warmup_cosine_decay_schedule(0, 0.01, _STEPS.value // 10, _STEPS.value)
    state = state_type.create(
        apply_fn=model.apply,
        params=jax.jit(model.init)(jax.random.key(0), held_out[:1, :-1]),
        tx=optax.chain(
            optax.clip_by_global_norm(1.0),
            optax.adamw(rate, eps=1e-6, weight_decay=0.1),
        ),
    )

    @jit(donate_argnums=0)  # `so.jit` would donate the state even without this
    def step(state: so.TrainState, windows: jax.Array) -> so.TrainState:
        grads = jax.grad(loss)(state.params, state.apply_fn, windows)
        return state.apply_gradients(grads=grads)

    rng, seconds = np.random.default_rng(0), []
    for starts in rng.integers(len(text) - LENGTH, size=(_STEPS.value, BATCH_SIZE, 1)):
        begun = time.perf_counter()
        state = jax.block_until_ready(step(state, text[starts + np.arange(LENGTH + 1)]))
        seconds.append(time.perf_counter() - begun)
    evaluate = jit(lambda state, windows: loss(state.params, state.apply_fn, windows))
    return float(evaluate(state, held_out)), float(np.median(seconds))


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments: {' '.join(argv[1:])}")
    data = load_text()
    for name in _RUNS.value:
        value, seconds = train(name, *data)
        print(f"{name} | validation loss {value:.4f} | {1000 * seconds:.1f} ms a step")


if __name__ == "__main__":
    app.run(main)
