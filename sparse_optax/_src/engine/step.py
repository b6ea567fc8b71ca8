"""Running one step of a rule, or of a sequence of rules, on one leaf."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from sparse_optax._src.base import dtypes, jax_internals
from sparse_optax._src.base.aliases import TreeDef
from sparse_optax._src.engine.leaves import Leaf
from sparse_optax._src.engine.rule import InSequence, Rows, Rule
from sparse_optax._src.rows import dispatch, exchange, ops, order, rounding, shards
from sparse_optax._src.rows.arrays import Arrays, Listing, listed_only, per_entry
from sparse_optax._src.rows.order import replacing
from sparse_optax._src.rows.shards import Role, Shard
from sparse_optax._src.sparse.entries import Entries, Known

_WHOLE = Shard()


@dataclasses.dataclass(frozen=True)
class _RuleFn:
    """Calls a rule on `Arrays` of gathered rows, as the back ends require (`RowFn`).

    The rule is rebuilt from its pytree structure, `fields`, and its hyperparameters,
    which arrive in `Arrays.scalars`. It computes in `dtype`.
    """

    fields: TreeDef
    dtype: np.dtype
    reads_table: bool

    def __call__(
        self, rows: Arrays, shard: Shard = _WHOLE, row_axes: int = 1
    ) -> Arrays:
        """Runs the rule on gathered rows, and rounds nothing."""

        def load(x: jax.Array) -> jax.Array:
            x = x.astype(self.dtype) if dtypes.is_float(x.dtype) else x
            return per_entry(x, rows.values)

        table = None if rows.table is None else load(rows.table)
        params = table if self.reads_table else None
        update, *slots = self.fields.unflatten(rows.scalars)(
            Rows(load(rows.values), params, shard, row_axes), *map(load, rows.slots)
        )
        update = update.astype(self.dtype)
        new = None if table is None else table + per_entry(update, table)
        return Arrays(new, slots, values=update)

    def rounded(self, shard: Shard, rows: Arrays, row_axes: int = 1) -> Arrays:
        """Runs the rule on gathered rows, and rounds new slots to their dtypes."""

        def store(index: int, new: jax.Array) -> jax.Array:
            old, key = rows.slots[index], rows.key(1 + index)
            new = new.squeeze(range(old.ndim, new.ndim))
            new = rounding.round_rows(new, old.dtype, key, rows.ids, shard)
            return new.astype(old.dtype)

        new = self(rows, shard, row_axes)
        return new._replace(slots=tuple(itertools.starmap(store, enumerate(new.slots))))


@dataclasses.dataclass(frozen=True)
class _RuleOp:
    """Runs a rule on a table's listed rows.

    A call returns `Arrays` with the ids (repeats merged), their unrounded updates as
    `values`, the new slots, and the table with the updates added.
    """

    rule: _RuleFn
    listing: Listing

    def __call__(self, site: dispatch.Site, given: Arrays) -> Arrays:
        shard, wanted = site.shard, site.wanted
        if shard.exchanges:
            return site.delivered(self, given)
        stored = given.stored
        own = ops.own_part(shard, given) if stored else given
        if not (self.rule.reads_table or wanted.table):
            own = own._replace(table=None)

        result = None
        if self.rule.dtype == jnp.float32 and not shard.column_mesh_axes:
            result = site.kernels.run_in_one_pass(
                self.rule, own, wanted, self.listing, shard.row_axes
            )
        result = result or self._unfused(site, own)
        if not (stored and (wanted.ids or wanted.values)):
            return result
        ids = shard.merge_ids(result.ids, stored[0])
        return result._replace(ids=ids, values=shard.merge_entries(result.values))

    def result_types(self, given: Arrays) -> Arrays:
        shape = given.ids.shape + given.values.shape[1:]
        values = given.values.update(shape=shape, dtype=self.rule.dtype)
        return Arrays(given.table, given.slots, given.ids, values)

    def _unfused(self, site: dispatch.Site, given: Arrays) -> Arrays:
        kernels, (unique, num_idle) = site.kernels, self.listing
        if num_idle:
            given = given.with_values(kernels.expanded(given, num_idle))
        emits = site.wanted.ids or site.wanted.values
        ids, values = kernels.distinct(given, unique=unique, in_any_order=not emits)
        gather = lambda array: kernels.gather(array, ids, site.shard.row_axes)
        stored = None if given.table is None else gather(given.table)
        old = Arrays(stored, tuple(map(gather, given.slots)))
        rows = given._replace(table=old.table, slots=old.slots, ids=ids)
        new = self.rule.rounded(site.shard, rows.with_values(values))

        table = None
        if site.wanted.table:
            table = ops.add_distinct(site, given, ids, new.values, old.table)
        slots = []
        for slot, before, after in zip(given.slots, old.slots, new.slots, strict=True):
            late_ids = _after_gradient(ids, values, slot)
            slots.append(kernels.scatter(slot, late_ids, replacing(ids, before, after)))
        return Arrays(table, tuple(slots), ids, listed_only(ids, new.values))


@dataclasses.dataclass(frozen=True)
class _TotalOp:
    rule: _RuleFn
    listing: Listing

    def __call__(self, site: dispatch.Site, given: Arrays) -> Arrays:
        site = dataclasses.replace(site, wanted=Arrays(ids=True, values=True))
        if not site.shard.exchanges:
            updates = _RuleOp(self.rule, self.listing)(site, given).values
            return Arrays(scalars=(updates.sum(),))

        def add(ids: jax.Array, values: jax.Array, total: jax.Array) -> jax.Array:
            own = Arrays(given.table, ids=ids, values=values, scalars=given.scalars)
            return total + _TotalOp(self.rule, Listing())(site.as_owner, own).scalars[0]

        zero, given = jnp.zeros((), self.rule.dtype), given._replace(idle=None)
        total = exchange.delivered(site.kernels, site.shard, given, add, zero)
        owners = exchange.owner_axes(site.shard, given.stored)
        return Arrays(scalars=(jax.lax.psum(total, owners),))

    def result_types(self, given: Arrays) -> Arrays:
        return Arrays(scalars=(given.values.update(shape=(), dtype=self.rule.dtype),))


def _after_gradient(ids: jax.Array, values: jax.Array, slot: jax.Array) -> jax.Array:
    """Returns `ids`, made to depend on the gradient `values` if `slot` has integers.

    The loss may read such a slot (`last_step`), and XLA copies the slot unless the read
    surely precedes the write. So one operand of the write must depend on the loss. The
    new integers do not, which leaves the ids.
    """
    is_alike = shards.varying_axes(values) <= shards.varying_axes(slot)
    if dtypes.is_float(slot.dtype) or not is_alike:
        return ids
    is_nan = jnp.isnan(jax.lax.collapse(values[..., None], 1)[:, :1]).any(1)
    return order.each_after(ids, is_nan)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _dense_step(
    rule: _RuleFn, row_axes: int, given: Arrays
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    table, slots, values = jax.tree.map(
        jnp.atleast_1d, (given.table, given.slots, given.values)
    )
    rows = given._replace(table=table, slots=slots, values=values)
    row_axes = min(row_axes, values.ndim)
    shard = shards.manual_shard([Role.TABLE] * len(rows.stored), rows.stored, row_axes)
    ids = shard.first_row(values) + jnp.arange(len(values), dtype=jnp.int32)
    new = rule.rounded(shard, rows._replace(ids=ids), row_axes)
    as_given = lambda array, like: array.reshape(like.shape)
    return jax.tree.map(as_given, (new.values, new.slots), (given.values, given.slots))


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """What one stage does to one leaf: a rule, and the state arrays that it updates.

    Attributes:
        keys: The rounding keys of the table and each slot, if any may have 16 bits.
        clock: The stage's step counter. If it varies across the devices of a
            `shard_map`, each device has a whole table of its own, not a shard.
        reads_table: Whether the rule gets the parameter's rows.
        is_direction: Whether the update still lacks the learning rate and the sign.
    """

    rule: Rule
    slots: Sequence[jax.Array] = ()
    keys: jax.Array | None = None
    clock: jax.typing.ArrayLike = 0
    reads_table: bool = False
    is_direction: bool = False


def _prepared(parts: Sequence[Part], leaf: Leaf) -> tuple[_RuleFn, Arrays]:
    slots = tuple(jnp.asarray(x) for part in parts for x in part.slots)
    arrays = (leaf.grad, leaf.param, *slots)
    dtype = dtypes.wide_dtype(*(x.dtype for x in arrays if x is not None))
    rules = tuple(part.rule.with_arrays(dtype) for part in parts)
    reads = tuple(part.reads_table for part in parts)
    counts = tuple(len(part.slots) for part in parts)
    rule = rules[0] if len(parts) == 1 else InSequence(rules, counts, reads)
    fields, tree = jax.tree.flatten(rule)
    table = jnp.asarray(leaf.param) if any(reads) else None
    given = Arrays(table, slots, keys=parts[0].keys, scalars=tuple(fields))
    return _RuleFn(tree, dtype, any(reads)), given


def step_dense(part: Part, leaf: Leaf, row_axes: int) -> tuple[jax.Array, tuple]:
    """Runs `part` on a dense leaf. Returns the unrounded update and the new slots."""
    rule, given = _prepared([part], leaf)
    return _dense_step(rule, row_axes, given._replace(values=leaf.grad))


def _with_gradient(given: Arrays, grad: Entries) -> tuple[Arrays, Listing]:
    given = given._replace(parts=grad.split_parts(), grouping=grad.known.grouping)
    given = given._replace(idle=grad.idle_ids) if given.parts else given
    if summed := grad.known.summed:
        return given._replace(ids=summed.ids, values=summed.values), Listing(True)
    values, num_idle = grad.without_idle
    given = given._replace(ids=grad.ids).with_values(values)
    return given, Listing(grad.known.unique, num_idle)


def total(rule: Rule, leaf: Leaf, reads_table: bool = False) -> jax.Array:
    """Sums `rule`'s output over the listed rows. `rule` must map zero rows to zero."""
    fn, given = _prepared([Part(rule, reads_table=reads_table)], leaf)
    if leaf.grad.ids.size == 0:
        return leaf.grad.values.astype(fn.dtype).sum()
    given, listing = _with_gradient(given, leaf.grad)
    wanted, row_axes = Arrays(scalars=(True,)), leaf.grad.row_axes
    return dispatch.run(_TotalOp(fn, listing), given, wanted, row_axes).scalars[0]


def step_sparse(
    parts: Sequence[Part], leaf: Leaf, is_last: bool
) -> tuple[Entries, tuple[jax.Array, ...]]:
    """Runs `parts` on a sparse leaf. Returns the unrounded update and all new slots.

    The update keeps the gradient's rounding key. `is_last` says that no stage follows.
    """
    rule, given = _prepared(parts, leaf)
    grad = leaf.grad
    if grad.ids.size == 0:
        values = grad.values.astype(rule.dtype)
        return grad.replaced(grad.ids, values, unique=True), given.slots
    if len(parts) > 1 or given.keys is None:
        given = given._replace(keys=_joined_keys(parts, grad.stamp))
    # The same pass can also compute `table + update`, which saves a pass if the caller
    # adds them later. If the caller does not, `jit` drops the unused result.
    may_be_added = is_last and not parts[-1].is_direction
    offers_table = may_be_added and jax_internals.is_traced(leaf.param)
    varying = (axis for part in parts for axis in shards.varying_axes(part.clock))
    given, listing = _with_gradient(given, grad)
    result = dispatch.run(
        _RuleOp(rule, listing),
        given._replace(
            table=leaf.param if offers_table else given.table,
            ids=shards.vary(given.ids, varying),
        ),
        Arrays(offers_table or None, (True,) * len(given.slots), ids=True, values=True),
        grad.row_axes,
    )
    ids, values = result.ids, result.values
    if summed := grad.known.summed:
        summed = summed._replace(ids=ids, values=values)
        ids, values = summed.in_listed_order()
    table = leaf.param if offers_table else None
    known = Known(True, summed=summed, table=table, applied=result.table)
    return dataclasses.replace(grad, ids=ids, values=values, known=known), result.slots


def _joined_keys(parts: Sequence[Part], stamp: jax.Array | None) -> jax.Array | None:
    """Returns `stamp`, the table's rounding key, followed by the key of each slot."""
    if stamp is None and all(part.keys is None for part in parts):
        return None
    plain = lambda part: jnp.full(len(part.slots), rounding.PLAIN)
    of_slots = (plain(part) if part.keys is None else part.keys[1:] for part in parts)
    return jnp.hstack([rounding.PLAIN if stamp is None else stamp, *of_slots])
