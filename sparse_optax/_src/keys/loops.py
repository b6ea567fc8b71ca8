"""Running `while` loops on a GPU with few waits by the host.

The host must wait for the GPU at each test of a loop's condition. So `with_one_wait`
first unrolls each loop a fixed number of times, which is nearly always enough. If a
loop is not done by then, all later writes are skipped, and a second pass makes them.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from sparse_optax._src.base.aliases import PyTree


class Loops:
    """Runs ordinary `while` loops. Subclasses run the two passes of `with_one_wait`.

    Code that takes a `Loops` may thus run twice. It must pass each write's indices
    through `due`, so that only one pass writes. If it reads an array that it also
    writes, and uses the value after a later loop, it must pass the value through
    `kept`, or the second pass would read newer data. A loop's results need no `kept`.
    """

    def due(self, rows: jax.Array) -> jax.Array:
        """Returns `rows`, or all -1 to skip a write that the other pass performs."""
        return rows

    def kept(self, values: PyTree) -> PyTree:
        """Returns `values`. A second pass gets the first pass's instead, if valid."""
        return values

    def run(
        self, goes_on: Callable, turn: Callable, stored: PyTree, own: PyTree, usual: int
    ) -> tuple[Any, Any]:
        """Repeats `stored, own = turn(stored, own)` while `goes_on(own)`.

        `_FirstPass` always calls `turn` `usual` times, so extra calls must do no harm.
        """
        test, body = lambda carry: goes_on(carry[1]), lambda carry: turn(*carry)
        return jax.lax.while_loop(test, body, (stored, own))


class _FirstPass(Loops):
    def __init__(self) -> None:
        self.is_due: Any = True  # whether all loops so far have finished
        self.log: list[tuple[Any, PyTree]] = []

    def due(self, rows: jax.Array) -> jax.Array:
        return jnp.where(self.is_due, rows, -1)

    def kept(self, values: PyTree) -> PyTree:
        self.log.append((self.is_due, values))
        return values

    def run(
        self, goes_on: Callable, turn: Callable, stored: PyTree, own: PyTree, usual: int
    ) -> tuple[Any, Any]:
        for _ in range(usual):
            stored, own = turn(stored, own)
        self.kept(own)
        self.is_due &= ~goes_on(own)
        return stored, own


class _SecondPass(Loops):
    def __init__(self, log: Iterator[tuple[Any, PyTree]]) -> None:
        self._log, self._is_due = log, False

    def due(self, rows: jax.Array) -> jax.Array:
        return jnp.where(self._is_due, rows, -1)

    def kept(self, values: PyTree) -> PyTree:
        was_done, before = next(self._log)
        return jax.tree.map(lambda *pair: jnp.where(was_done, *pair), before, values)

    def run(
        self, goes_on: Callable, turn: Callable, stored: PyTree, own: PyTree, usual: int
    ) -> tuple[Any, Any]:
        own = self.kept(own)
        self._is_due |= goes_on(own)
        return super().run(goes_on, turn, stored, own, usual)


def with_one_wait(work: Callable[[PyTree, Loops], tuple], stored: PyTree) -> tuple:
    """Computes `work(stored, Loops())`. The host usually waits for the GPU once."""
    first = _FirstPass()
    results = work(stored, first)

    def finish(carry: tuple) -> tuple:
        is_done, (stored, _) = carry
        return ~is_done, work(stored, _SecondPass(iter(first.log)))

    # This `while_loop` runs at most once. A `cond` would copy the stored arrays.
    return jax.lax.while_loop(lambda x: ~x[0], finish, (first.is_due, results))[1]
