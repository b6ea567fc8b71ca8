"""Finding and summing repeated ids in plain JAX, in an order that never varies."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from sparse_optax._src.rows.arrays import per_entry


class Runs(NamedTuple):
    """A list of ids, sorted into runs of equal ones.

    Attributes:
        sorted_ids: The ids, in ascending order.
        order: The position of each of `sorted_ids` in the original list.
        sorted_firsts: Each sorted id's first position in that list; -1 for padding.
        firsts: The values of `sorted_firsts`, in the order of the original list.
    """

    sorted_ids: jax.Array
    order: jax.Array
    sorted_firsts: jax.Array
    firsts: jax.Array


def run_starts(ids: jax.Array) -> jax.Array:
    return (jnp.arange(ids.size) == 0) | (ids != jnp.roll(ids, 1))


def sort(ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the sorted ids and their old positions. Equal ids keep their order."""
    positions = jnp.arange(ids.size, dtype=jnp.int32)
    return jax.lax.sort_key_val(ids, positions, is_stable=True)


def piece_length(count: int) -> int:
    """Returns a power of 2 near `sqrt(count)`, so that pieces are short and few."""
    return 2 ** max(count.bit_length() // 2, 2)


def sum_pieces(keys: jax.Array, in_order: jax.Array) -> jax.Array:
    """Computes `Grouping.pieces` from sorted ids, `keys`, and their gradient rows."""
    length = piece_length(keys.size)
    goes_on = keys == keys[jnp.arange(keys.size) // length * length]
    rows = jnp.where(per_entry(goes_on, in_order), in_order, 0).astype(jnp.float32)
    return _in_blocks(rows, length).sum(1)


def _in_blocks(x: jax.Array, size: int) -> jax.Array:
    padding = [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, padding).reshape(-(-len(x) // size), size, *x.shape[1:])


def find_runs(ids: jax.Array) -> Runs:
    positions = jnp.arange(ids.size, dtype=jnp.int32)
    sorted_ids, order = sort(ids)
    sorted_firsts = order[
        jax.lax.cummax(jnp.where(run_starts(sorted_ids), positions, 0))
    ]
    sorted_firsts = jnp.where(sorted_ids >= 0, sorted_firsts, -1)
    firsts = jnp.zeros_like(order).at[order].set(sorted_firsts, unique_indices=True)
    return Runs(sorted_ids, order, sorted_firsts, firsts)


@jax.jit(static_argnums=1)
def bags_of(offsets: jax.Array, count: int) -> jax.Array:
    """Returns the bag number of each of `count` ids, or -1 before the first offset."""
    starts = jnp.zeros(count, jnp.int32).at[offsets].add(1, mode="drop")
    return jax.lax.platform_dependent(starts, cpu=_running_sum, default=jnp.cumsum) - 1


def _running_sum(x: jax.Array) -> jax.Array:
    """Computes `cumsum` in a loop, which is three times as fast as XLA's on the CPU."""
    add = lambda total, term: (total + term,) * 2
    return jax.lax.scan(add, jnp.zeros_like(x, shape=()), x)[1]


def sums_of_runs(targets: jax.Array, values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Sums `values` over each run of equal `targets`, and returns `(targets, sums)`.

    A run's sum is in its last entry. The targets of its other entries become -1.
    """
    is_symbolic = jax.export.is_symbolic_dim(targets.size)
    totals = (_by_doubling if is_symbolic else _by_blocks)(targets, values)
    return jnp.where(jnp.roll(run_starts(targets), -1), targets, -1), totals


def _by_blocks(targets: jax.Array, values: jax.Array, size: int = 16) -> jax.Array:
    """Returns the cumulative sum of `values` within each run of equal `targets`.

    Each entry adds the earlier ones in its block of `size`, and a carry from earlier
    blocks. That takes a few kernels, where a scan takes log(n). It masks with `where`,
    because multiplying by a mask would spread one row's NaN to its whole block.
    """
    count, size = len(targets), min(size, len(targets))
    only = lambda flags, x: jnp.where(per_entry(flags, x), x, 0)
    own, rows = _in_blocks(targets, size), _in_blocks(values, size)
    is_earlier = (own[:, :, None] == own[:, None]) & jnp.tri(size, dtype=bool)
    totals = only(is_earlier, rows[:, None]).sum(2)
    if count > size:
        lasts = own[:, -1]
        tails = only(own == lasts[:, None], rows).sum(1)
        carried = _by_blocks(lasts, tails, 64)
        before = lambda x: jnp.roll(x, 1, 0)[:, None]
        goes_on = (own == before(lasts)) & (jnp.arange(len(own)) > 0)[:, None]
        totals += only(goes_on, before(carried))
    return jax.lax.collapse(totals, 0, 2)[:count]


def _by_doubling(targets: jax.Array, values: jax.Array) -> jax.Array:
    """Does `_by_blocks` for a symbolic length, by summing 2, 4, 8, ... neighbours."""

    def double(carry: tuple) -> tuple:
        shift, is_whole, sums = carry
        longer = jnp.roll(sums, shift, 0) + sums
        sums = jnp.where(per_entry(is_whole, sums), sums, longer)
        return 2 * shift, is_whole | jnp.roll(is_whole, shift), sums

    start = 1, run_starts(targets), values
    return jax.lax.while_loop(lambda carry: ~carry[1].all(), double, start)[2]
