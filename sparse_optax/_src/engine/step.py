"""One step of a rule on one leaf."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sparse_optax._src import dtypes, jax_internals, sparse_grad
from sparse_optax._src.engine import stages
from sparse_optax._src.engine.leaves import Leaf
from sparse_optax._src.engine.rule import Rows, Rule
from sparse_optax._src.entries import Known
from sparse_optax._src.rows import dispatch, ops, rounding, shards
from sparse_optax._src.rows.arrays import Arrays, listed_only, per_entry, replacing
from sparse_optax._src.rows.shards import Role, Shard


@dataclasses.dataclass(frozen=True)
class _Step:
    """A row operation that runs a rule, whose leaves are the given scalars.

    It gives the coalesced ids, their exact updates as the values, the new slots,
    and the table with the updates added.

    Attributes:
        rule: The tree of the rule.
        kernel: Its fused twin, if it has one.
        dtype: What the rule computes in.
        reads_table: Whether the rule gets the table's rows.
        unique: Whether the ids are known to have no repeats.
    """

    rule: Any
    kernel: str | None
    dtype: np.dtype
    reads_table: bool
    unique: bool = False

    def __call__(self, site: dispatch.Site, given: Arrays) -> Arrays:
        shard, wanted, kernel = site.shard, site.wanted, self.kernel
        stored = given.stored
        own = ops.own_part(shard, given) if stored else given
        if not (self.reads_table or wanted.table):
            own = own._replace(table=None)

        result = None
        if kernel and self.dtype == jnp.float32 and not shard.all_column_axes:
            result = site.kernels.fused_step(kernel, own, wanted, unique=self.unique)
        result = result or self._unfused(site, own)
        if not (stored and (wanted.ids or wanted.values)):
            return result
        return result._replace(
            ids=shard.merge_ids(result.ids, stored[0]),
            values=shard.merge_entries(result.values),
        )

    def _unfused(self, site: dispatch.Site, given: Arrays) -> Arrays:
        kernels, ids, values = site.kernels, given.ids, given.values
        if not self.unique:
            ids, values = kernels.coalesce(ids, values)
        gather = lambda array: kernels.gather(array, ids, site.shard.row_ndim)
        old = Arrays(*jax.tree.map(gather, (given.table, given.slots)))
        rows = given._replace(table=old.table, slots=old.slots, ids=ids)
        new = self.on_rows(
            site.shard, rows._replace(values=kernels.expand(ids, values))
        )

        table = None
        if site.wanted.table:
            dtype, sums = given.table.dtype, dtypes.widen(old.table) + new.values
            sums = rounding.round_rows(sums, dtype, given.key(0), ids, site.shard)
            table = kernels.scatter(given.table, ids, sums.astype(dtype))
        slots = tuple(
            kernels.scatter(slot, ids, replacing(ids, before, after))
            for slot, before, after in zip(
                given.slots, old.slots, new.slots, strict=True
            )
        )
        return Arrays(table, slots, ids, listed_only(ids, new.values))

    def on_rows(self, shard: Shard, rows: Arrays, row_axes: int = 1) -> Arrays:
        """Runs the rule on gathered rows. Gives their updates and their new slots."""

        def load(x: jax.Array) -> jax.Array:
            x = x.astype(self.dtype) if dtypes.is_float(x.dtype) else x
            return per_entry(x, rows.values)

        def store(index: int, new: jax.Array) -> jax.Array:
            old, key = rows.slots[index], rows.key(1 + index)
            new = new.squeeze(range(old.ndim, new.ndim))
            new = rounding.round_rows(new, old.dtype, key, rows.ids, shard)
            return new.astype(old.dtype)

        params = load(rows.table) if self.reads_table else None
        update, *slots = self.rule.unflatten(rows.scalars)(
            Rows(load(rows.values), params, shard, row_axes), *map(load, rows.slots)
        )
        new_slots = tuple(itertools.starmap(store, enumerate(slots)))
        return Arrays(slots=new_slots, values=update.astype(self.dtype))


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _dense_step(
    step: _Step, row_axes: int, given: Arrays
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    table, slots, values = jax.tree.map(
        jnp.atleast_1d, (given.table, given.slots, given.values)
    )
    rows = given._replace(table=table, slots=slots, values=values)
    row_axes = min(row_axes, values.ndim)
    shard = shards.manual_shard([Role.TABLE] * len(rows.stored), rows.stored, row_axes)
    ids = shard.first_row(values) + jnp.arange(len(values), dtype=jnp.int32)
    new = step.on_rows(shard, rows._replace(ids=ids), row_axes)
    as_given = lambda array, like: array.reshape(like.shape)
    return jax.tree.map(as_given, (new.values, new.slots), (given.values, given.slots))


def step_leaf(
    rule: Rule,
    leaf: Leaf,
    slots: Sequence[jax.Array],
    *,
    keys: jax.Array | None,
    clock: Any,
    reads_table: bool,
    is_direction: bool,
    row_axes: int,
) -> tuple[Any, tuple[jax.Array, ...]]:
    """Returns the exact update for `leaf`, and its new slots.

    Args:
        rule: The maths.
        leaf: The gradient, and the parameter if there is one.
        slots: The leaf's state arrays.
        keys: For rounding the table and each slot, if any may have 16 bits.
        clock: The state's clock. If it differs between the devices of a
            `shard_map`, each has a whole table of its own, not a part of one.
        reads_table: Whether the rule gets the parameter's rows.
        is_direction: Whether later stages must scale the update.
        row_axes: For a dense leaf, how many leading axes number its rows.
    """
    slots = tuple(map(jnp.asarray, slots))
    arrays = (leaf.grad, leaf.param, *slots)
    dtype = dtypes.wide_dtype(*(x.dtype for x in arrays if x is not None))
    step = _Step(jax.tree.structure(rule), rule.kernel, dtype, reads_table)
    fields = [_as_field(x, dtype) for x in jax.tree.leaves(rule)]
    table = jnp.asarray(leaf.param) if reads_table else None
    given = Arrays(table, slots, keys=keys, scalars=tuple(fields))
    if not sparse_grad.is_sparse(leaf.grad):
        return _dense_step(step, row_axes, given._replace(values=leaf.grad))

    grad = sparse_grad.entries(leaf.grad)
    if grad.ids.size == 0:
        empty = grad.replaced(grad.ids, grad.values.astype(dtype), unique=True)
        return sparse_grad.from_entries(empty), slots
    # The step can also write the updated table. That saves a pass over the rows if
    # `table + update` asks for it, and inside a trace it is dropped if not.
    offers_table = (
        not is_direction
        and stages.may_be_last()
        and jax_internals.is_traced(leaf.param)
    )
    result = dispatch.run(
        dataclasses.replace(step, unique=grad.known.unique),
        given._replace(
            table=leaf.param if offers_table else table,
            ids=shards.vary(grad.ids, shards.varying_axes(clock)),
            values=grad.shortest_values,
        ),
        Arrays(offers_table or None, (True,) * len(slots), ids=True, values=True),
        grad.row_axes,
    )
    known = Known(
        True, table=leaf.param if offers_table else None, applied=result.table
    )
    stamp = grad.stamp if is_direction else given.key(0)
    update = dataclasses.replace(
        grad, ids=result.ids, values=result.values, stamp=stamp, known=known
    )
    return sparse_grad.from_entries(update), result.slots


def _as_field(value: Any, dtype: Any) -> jax.Array:
    is_clock = getattr(value, "dtype", None) == jnp.uint32
    return jnp.asarray(value, jnp.uint32 if is_clock else dtype)
