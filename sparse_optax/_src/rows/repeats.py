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
        starts: In that order, whether a run begins here.
        sorted_firsts: In that order, where each id is first listed; -1 for padding.
        firsts: The same in the order of the list.
    """

    order: jax.Array
    starts: jax.Array
    sorted_firsts: jax.Array
    firsts: jax.Array


def find_runs(ids: jax.Array) -> Runs:
    positions = jnp.arange(ids.size, dtype=jnp.int32)
    sorted_ids, order = jax.lax.sort((ids, positions), num_keys=1, is_stable=True)
    starts = (positions == 0) | (sorted_ids != jnp.roll(sorted_ids, 1))
    sorted_firsts = order[jax.lax.cummax(jnp.where(starts, positions, 0))]
    sorted_firsts = jnp.where(sorted_ids >= 0, sorted_firsts, -1)
    firsts = jnp.zeros_like(order).at[order].set(sorted_firsts, unique_indices=True)
    return Runs(order, starts, sorted_firsts, firsts)


def sums_by_scan(runs: Runs, values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Positions in the list, none repeated but -1, and the sum to write at each."""

    def join(left: tuple, right: tuple) -> tuple:
        restart = per_entry(right[0], right[1])
        return left[0] | right[0], jnp.where(restart, right[1], left[1] + right[1])

    is_symbolic = jax.export.is_symbolic_dim(runs.order.size)
    scan = _scan_by_doubling if is_symbolic else jax.lax.associative_scan
    _, totals = scan(join, (runs.starts, values[runs.order]))
    ends_run = jnp.roll(runs.starts, -1)
    return jnp.where(ends_run, runs.sorted_firsts, -1), totals


def _scan_by_doubling(join: Callable, elements: tuple) -> tuple:
    """`associative_scan` needs a fixed length. This ends once all runs are summed."""

    def double(carry: tuple) -> tuple:
        shift, spans = carry
        return 2 * shift, join(tuple(jnp.roll(x, shift, 0) for x in spans), spans)

    return jax.lax.while_loop(lambda c: ~c[1][0].all(), double, (1, elements))[1]
