"""Catching up all rows of one table in place, as a step with no gradient."""

import math

import jax
import jax.numpy as jnp

from sparse_optax._src.base import dtypes
from sparse_optax._src.catch_up import ring
from sparse_optax._src.engine import step
from sparse_optax._src.engine.leaves import Leaf
from sparse_optax._src.engine.rule import Rows, Rule, rule
from sparse_optax._src.exact import history as history_lib
from sparse_optax._src.exact.history import History, Stale
from sparse_optax._src.rows import rounding, shards
from sparse_optax._src.rows.arrays import Pooled
from sparse_optax._src.sparse.entries import Entries, Known

# Elements to flush at a time. Flushing a table at once would make XLA copy its moments.
_BLOCK = 2**18


@rule
class _Flush(Rule):
    """Catches rows up. Its slots are the fields of `Stale` that `names` lists."""

    history: History
    names: tuple[str, ...] = jax.tree.static()

    def __call__(self, rows: Rows, *slots: jax.Array) -> tuple:
        old = Stale(rows.params, **dict(zip(self.names, slots, strict=True)))
        new = history_lib.caught_up(self.history, old)
        new = new._replace(last_step=ring.up_to_date(self.history, old.last_step))
        return new.params, *(getattr(new, name) for name in self.names)


@jax.jit
def flushed(history: History, rows: Stale, key: jax.Array) -> Stale:
    """Catches `rows` up on their missed steps. `key` seeds the 16-bit rounding."""
    names = tuple(name for name in Stale._fields[1:] if getattr(rows, name) is not None)
    keys = jnp.stack([rounding.subkey(key, name) for name in ("params", *names)])

    def part_for(rows: Stale) -> step.Part:
        slots = [getattr(rows, name) for name in names]
        return step.Part(_Flush(history, names), slots, keys, reads_table=True)

    as_stale = lambda table, slots: Stale(table, **dict(zip(names, slots, strict=True)))
    table = rows.params
    if table.size <= _BLOCK or not shards.mesh_of(*jax.tree.leaves(rows)).empty:
        leaf = Leaf("", jnp.zeros_like(table), table)
        change, slots = step.step_dense(part_for(rows), leaf, 1)
        if dtypes.is_16_bit(table.dtype):
            change = rounding.rounded_update(change, table, keys[0])
        return as_stale((table + change).astype(table.dtype), slots)

    # Stochastic rounding numbers the rows of a stack of tables by axis 0 alone. So if
    # any array is 16-bit, cut the blocks along that axis only.
    row_axes = 1 if dtypes.has_16_bits(rows) else max(rows.last_step.ndim, 1)
    row_dims, row_shape = table.shape[:row_axes], table.shape[row_axes:]
    count, size = math.prod(row_dims), max(_BLOCK // math.prod(row_shape), 1)

    def advance(number: jax.Array, rows: Stale) -> Stale:
        ids = number * size + jnp.arange(size, dtype=jnp.uint32)
        ids = jnp.where(ids < count, ids.astype(jnp.int32), -1)
        zeros = jnp.zeros((size, *row_shape), table.dtype)
        known = Known(unique=True, pooled=Pooled(zeros[:1]))
        leaf = Leaf("", Entries(ids, zeros, row_dims, keys[0], known), rows.params)
        change, slots = step.step_sparse([part_for(rows)], leaf, True)
        return as_stale(change.added_to(rows.params), slots)

    return jax.lax.fori_loop(
        jnp.uint32(0), jnp.uint32(-(-count // size)), advance, rows
    )
