"""Timing our steps and their baselines: a plain memory copy, and PyTorch."""

import itertools
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from sparse_optax._src.base.aliases import PyTree
from sparse_optax._src.checking.cases import Sizes

_ROUNDS, _SECONDS_PER_ROUND = 5, 0.03


def seconds(step: Callable, carry: Any, batches: Sequence, wait: Callable) -> float:
    """Returns the median time of `carry = step(carry, batch)`, called back to back."""
    batch, times, count = itertools.cycle(batches), [], 1
    for _ in range(2 + _ROUNDS):  # two extra rounds, to compile and to choose `count`
        start = time.perf_counter()
        for _ in range(count):
            carry = step(carry, next(batch))
        wait(carry)
        times.append((time.perf_counter() - start) / count)
        count = max(int(_SECONDS_PER_ROUND / times[-1]), 1)
    return statistics.median(times[2:])


def of_step(step: Callable, carry: PyTree, batches: Sequence) -> float:
    stepped = lambda carry, batch: step(carry, *batch)[0]
    return seconds(stepped, carry, batches, jax.block_until_ready)


def of_copy(carry: PyTree, sizes: Sizes) -> float:
    """Times a contiguous read and write of as many bytes as one step's rows hold."""
    by_row = [x for x in jax.tree.leaves(carry) if jnp.shape(x)[:1] == (sizes.rows,)]
    row_bytes = sum(x.size * x.dtype.itemsize for x in by_row) // sizes.rows
    step = jax.jit(lambda block: (block + 1, None), donate_argnums=0)
    return of_step(step, jnp.zeros(sizes.ids * row_bytes // 4), [()])


def of_torch(optimizer: str, sizes: Sizes, batches: Sequence) -> float | None:
    """Times a step in PyTorch, if that is installed and has JAX's device."""
    try:
        import torch
    except ImportError:
        return None
    device = {"cpu": "cpu", "gpu": "cuda"}.get(jax.default_backend())
    if device is None or (device == "cuda" and not torch.cuda.is_available()):
        return None
    is_example = optimizer == "AdamW"
    table = torch.nn.Embedding(*sizes[:2], sparse=not is_example, device=device)
    layers = [torch.nn.Linear(sizes.width, 1, device=device)] if is_example else []
    model = torch.nn.Sequential(table, *layers)
    options = dict(fused=True) if is_example else {}
    own = getattr(torch.optim, optimizer)(model.parameters(), **options)

    def step(_: None, batch: list) -> None:
        own.zero_grad()
        outputs, targets = model(batch[0]), batch[1]
        if is_example:
            torch.nn.functional.mse_loss(outputs, targets[:, :1]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        else:
            (outputs * targets).sum().backward()
        own.step()

    given = [[torch.tensor(x, device=device) for x in batch] for batch in batches]
    wait = lambda _: torch.cuda.synchronize() if device == "cuda" else None
    with warnings.catch_warnings(action="ignore"):  # keeps the printed report clean
        return seconds(step, None, given, wait)
