"""Running loops whose ends depend on data, with few waits for a GPU.

The host must wait for a GPU at each test of such a loop. So `with_one_wait` first gives
each loop a fixed number of turns, which are nearly always enough. If one loop is not
finished by then, all later writes are left out, and a second pass makes up for them.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from sparse_optax._src.base.aliases import PyTree


class Loops:
    """Runs each loop to its end. Its subclasses divide the work between two passes.

    Code that uses them must wrap the rows of each write to a *stored* array in `due`,
    so that only one pass writes. If it reads a value from such an array and uses it
    after a later loop, it must wrap the value in `kept`, unless a loop returned it.
    """

    def due(self, rows: jax.Array) -> jax.Array:
        """Returns `rows`, or all -1 if the other pass makes this write."""
        return rows

    def kept(self, values: PyTree) -> PyTree:
        """Returns `values`, as they were in the pass that did this part of the work."""
        return values

    def run(
        self, goes_on: Callable, turn: Callable, stored: PyTree, own: PyTree, usual: int
    ) -> tuple[Any, Any]:
        """Repeats `stored, own = turn(stored, own)` while `goes_on(own)`.

        `usual` turns should nearly always be enough, and further ones must do no harm.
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
    """Returns `work(stored, Loops())`: the new stored arrays, and other results."""
    first = _FirstPass()
    results = work(stored, first)

    def finish(carry: tuple) -> tuple:
        is_done, (stored, _) = carry
        return ~is_done, work(stored, _SecondPass(iter(first.log)))

    # It loops once or never, since a `cond` would copy the stored arrays.
    return jax.lax.while_loop(lambda x: ~x[0], finish, (first.is_due, results))[1]
