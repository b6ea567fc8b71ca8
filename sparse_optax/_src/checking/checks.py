"""Checking each back end on JAX's default device against dense JAX."""

import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sparse_optax._src.base.warning import DenseGradientWarning
from sparse_optax._src.checking import timing
from sparse_optax._src.checking.cases import Case, Sizes
from sparse_optax._src.checking.runs import Trainer
from sparse_optax._src.inspection.in_place import assert_in_place
from sparse_optax._src.rows.backends import choice
from sparse_optax._src.rows.backends.native import library
from sparse_optax._src.rows.backends.ptx import launching


class Line(NamedTuple):
    """The verdict on one case and back end. Times are in seconds.

    Attributes:
        faults: What went wrong. It is empty if the case passed.
        error: `|ours - dense| / |dense - start|`, where `dense` is dense JAX's result.
    """

    backend: str
    faults: Sequence[str]
    error: float | None = None
    ours: float | None = None
    copy: float | None = None
    dense_optax: float | None = None
    torch: float | None = None


def backends() -> dict[str, str | None]:
    """Maps each back end for the default device to None, or to why it cannot run."""
    if jax.default_backend() == "cpu":
        try:
            library.registered()
        except library.UnavailableError as reason:
            return dict(native=str(reason), xla=None)
        return dict(native=None, xla=None)
    is_nvidia = "cuda" in jax.devices()[0].client.platform_version.lower()
    return (dict(ptx=launching.failure()) if is_nvidia else {}) | dict(xla=None)


def _on_device(run: Trainer, batches: Sequence) -> list:
    return jax.device_put([(run.encode(ids), targets) for ids, targets in batches])


def _trained(run: Trainer, table: jax.Array, batches: Sequence) -> tuple:
    """Trains on `batches`. Returns `(carry, (table, rows read by the last step))`."""
    carry = run.start(jnp.copy(table))
    for batch in _on_device(run, batches):
        carry, rows = run.step(carry, *batch)
    return carry, (jnp.copy(run.table(carry)), rows)


@jax.jit
def _distance(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.abs(jnp.float32(a) - jnp.float32(b)).sum()


def _error(found: jax.Array, expected: jax.Array, start: jax.Array | int) -> float:
    distance = _distance(found, expected)
    return float(jnp.where(distance == 0, 0, distance / _distance(expected, start)))


def _checked(
    case: Case, sizes: Sizes, backend: str, batches: Sequence, expected: tuple
) -> Line:
    run, table, faults = case.runs.ours(), case.table(sizes), []
    first = _trained(run, table, batches)[1]
    errors = _error(first[0], expected[0], table), _error(first[1], expected[1], 0)
    if not (error := float(np.max(errors))) <= case.tolerance:
        faults.append(f"It differs from dense JAX by more than {case.tolerance:g}.")
    carry, second = _trained(run, table, batches)
    if not all(jax.tree.map(jnp.array_equal, first, second)):
        faults.append("A second run gave other bits.")
    given = _on_device(run, batches)
    try:
        assert_in_place(run.step, carry, *given[0])
    except AssertionError as fault:
        faults.append(str(fault))
    copy = timing.of_copy(jax.eval_shape(run.start, table), sizes)
    return Line(backend, faults, error, timing.of_step(run.step, carry, given), copy)


def lines(case: Case, sizes: Sizes, backends: Sequence[str]) -> Iterator[Line]:
    """Checks and times `case` on each of the `backends`."""
    batches = case.batches(sizes)
    expected = _trained(case.runs.expected(), case.table(sizes), batches)[1]
    dense_optax = None
    if stock := case.runs.dense_optax():
        given = _on_device(stock, batches)
        dense_optax = timing.of_step(stock.step, stock.start(case.table(sizes)), given)
    torch = timing.of_torch(case.torch, sizes, batches) if case.torch else None
    for backend in backends:
        try:
            with choice.forced(backend), warnings.catch_warnings():
                warnings.simplefilter("error", DenseGradientWarning)
                line = _checked(case, sizes, backend, batches, expected)
        except Exception as fault:  # one crash must not hide the other lines
            line = Line(backend, [f"{type(fault).__name__}: {fault}"])
        yield line._replace(dense_optax=dense_optax, torch=torch)
