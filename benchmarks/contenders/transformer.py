"""A small transformer, with Flax's `TrainState` and `jax.jit`, and with ours."""

import gc
import time
import warnings
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training import train_state

import sparse_optax as so

_WIDTH, _LAYERS, _BATCH, _OUTPUTS = 128, 4, (8, 32), 256
_ROWS = {"no table": _OUTPUTS, "table": 50_000, "tied table": 8192}
_NAMES: dict[str, tuple[Any, Callable]] = {
    "stock": (train_state.TrainState, jax.jit),
    "ours": (so.TrainState, so.jit),
}
_STEPS_PER_TURN = 4


class Transformer(nn.Module):
    kind: str

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        embed = nn.Embed(_ROWS[self.kind], _WIDTH)
        x = embed(ids) + self.param(
            "places", nn.initializers.zeros, (_BATCH[1], _WIDTH)
        )
        for _ in range(_LAYERS):
            x += nn.MultiHeadAttention(4)(
                nn.LayerNorm()(x), mask=nn.make_causal_mask(ids)
            )
            x += nn.Dense(_WIDTH)(nn.gelu(nn.Dense(4 * _WIDTH)(nn.LayerNorm()(x))))
        return embed.attend(x) if self.kind == "tied table" else nn.Dense(_OUTPUTS)(x)


def _step(state: Any, ids: jax.Array) -> Any:
    def loss(params: Any) -> jax.Array:
        logits, labels = state.apply_fn(params, ids), ids % _OUTPUTS
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return state.apply_gradients(grads=jax.grad(loss)(state.params))


def _seconds(work: Callable) -> float:
    start = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - start


def compare(kind: str, rounds: int) -> dict[str, float]:
    """The medians of the time to trace and compile a step, and of a step."""
    model, rng = Transformer(kind), np.random.default_rng(0)
    batches = list(
        jnp.asarray(rng.integers(_ROWS[kind], size=(_STEPS_PER_TURN, *_BATCH)))
    )
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
    params = jax.jit(model.init)(jax.random.key(0), batches[0])

    def start(state_type: Any) -> Any:
        own = jax.tree.map(jnp.copy, params)
        return state_type.create(apply_fn=model.apply, params=own, tx=tx)

    def compiling(name: str) -> float:
        jax.clear_caches()
        gc.collect()
        return _seconds(lambda: steps[name].lower(states[name], batches[0]).compile())

    def turn(name: str) -> float:
        def train() -> Any:
            for ids in batches:
                states[name] = steps[name](states[name], ids)
            return states[name]

        return _seconds(train) / len(batches)

    def medians(measure: Callable, count: int) -> list[float]:
        return np.median([[*map(measure, _NAMES)] for _ in range(count)], 0).tolist()

    states = {name: start(state_type) for name, (state_type, _) in _NAMES.items()}
    steps = {name: jit(_step, donate_argnums=0) for name, (_, jit) in _NAMES.items()}
    with warnings.catch_warnings(action="ignore", category=so.DenseGradientWarning):
        stock_compiling, our_compiling = medians(compiling, 3)
        stock_step, step = medians(turn, 5 * rounds)
    return {
        "stock step, ms": 1000 * stock_step,
        "step / stock": step / stock_step,
        "stock tracing and compiling, s": stock_compiling,
        "tracing and compiling / stock": our_compiling / stock_compiling,
    }
