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

    So that code works in both passes, it must pass the indices of each in-place write
    through `due`. A value that it reads from a written array and uses after a later
    loop must go through `kept`, unless a loop returned the value.
    """

    def due(self, rows: jax.Array) -> jax.Array:
        """Returns a write's indices, `rows`, or -1s if the other pass writes them."""
        return rows

    def kept(self, values: PyTree) -> PyTree:
        """Returns `values`, or the first pass's values if that pass got this far."""
        return values

    def run(
        self, goes_on: Callable, turn: Callable, stored: PyTree, own: PyTree, usual: int
    ) -> tuple[Any, Any]:
        """Repeats `stored, own = turn(stored, own)` while `goes_on(own)`.

        The first pass runs exactly `usual` turns, so needless turns must do no harm.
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
    """Computes `work(stored, Loops())`, but usually with one wait for the GPU."""
    first = _FirstPass()
    results = work(stored, first)

    def finish(carry: tuple) -> tuple:
        is_done, (stored, _) = carry
        return ~is_done, work(stored, _SecondPass(iter(first.log)))

    # This `while_loop` runs at most once. A `cond` would copy the stored arrays.
    return jax.lax.while_loop(lambda x: ~x[0], finish, (first.is_due, results))[1]
