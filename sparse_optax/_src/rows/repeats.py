"""Finding and summing repeated ids in plain JAX, in an order that never varies."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sparse_optax._src.rows.arrays import per_entry


class Runs(NamedTuple):
    """A list of ids, sorted into runs of equal ones.

    Attributes:
        order: The positions in the list, sorted by id.
        sorted_firsts: In that order, where each id is first listed; -1 for padding.
        firsts: The same in the order of the list.
    """

    order: jax.Array
    sorted_firsts: jax.Array
    firsts: jax.Array


def _starts(ids: jax.Array) -> jax.Array:
    """Whether a run of equal ids begins at each."""
    return (jnp.arange(ids.size) == 0) | (ids != jnp.roll(ids, 1))


def find_runs(ids: jax.Array) -> Runs:
    positions = jnp.arange(ids.size, dtype=jnp.int32)
    sorted_ids, order = jax.lax.sort((ids, positions), num_keys=1, is_stable=True)
    sorted_firsts = order[jax.lax.cummax(jnp.where(_starts(sorted_ids), positions, 0))]
    sorted_firsts = jnp.where(sorted_ids >= 0, sorted_firsts, -1)
    firsts = jnp.zeros_like(order).at[order].set(sorted_firsts, unique_indices=True)
    return Runs(order, sorted_firsts, firsts)


@jax.jit(static_argnums=1)
def bags_of(offsets: jax.Array, count: int) -> jax.Array:
    """The bag of each of `count` ids, from where each starts; -1 before the first."""
    starts = jnp.zeros(count, jnp.int32).at[offsets].add(1, mode="drop")
    return jax.lax.platform_dependent(starts, cpu=_running_sum, default=jnp.cumsum) - 1


def _running_sum(x: jax.Array) -> jax.Array:
    """XLA's `cumsum` is a tree, which takes three times as long on the CPU."""
    add = lambda total, term: (total + term,) * 2
    return jax.lax.scan(add, jnp.zeros_like(x, shape=()), x)[1]


def sums_by_scan(targets: jax.Array, values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Sums each run of equal `targets` into its last entry. The others get -1."""

    def join(left: tuple, right: tuple) -> tuple:
        restart = per_entry(right[0], right[1])
        return left[0] | right[0], jnp.where(restart, right[1], left[1] + right[1])

    is_symbolic = jax.export.is_symbolic_dim(targets.size)
    scan = _scan_by_doubling if is_symbolic else jax.lax.associative_scan
    starts = _starts(targets)
    _, totals = scan(join, (starts, values))
    return jnp.where(jnp.roll(starts, -1), targets, -1), totals


def _scan_by_doubling(join: Callable, elements: tuple) -> tuple:
    """`associative_scan` needs a fixed length. This ends once all runs are summed."""

    def double(carry: tuple) -> tuple:
        shift, spans = carry
        return 2 * shift, join(tuple(jnp.roll(x, shift, 0) for x in spans), spans)

    return jax.lax.while_loop(lambda c: ~c[1][0].all(), double, (1, elements))[1]
