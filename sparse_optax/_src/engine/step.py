"""One step of a rule on one leaf."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from sparse_optax._src import ids as ids_lib
from sparse_optax._src import sparse_grad
from sparse_optax._src.engine.leaves import Leaf
from sparse_optax._src.engine.rule import Rows, Rule
from sparse_optax._src.rows import dispatch, rounding, shards, xla
from sparse_optax._src.rows.shards import Layout, Shard


@dataclasses.dataclass(frozen=True)
class _Step:
    """The static part of a step.

    Its operands are the table if `has_table`, the slots, the gradient, the ids
    of a sparse one, the rounding keys if `stochastic`, and the rule's fields.
    Its results are the coalesced ids, their updates, the new table and slots.
    """

    rule_type: type[Rule]
    num_slots: int
    has_table: bool
    reads_table: bool
    rounds_table: bool
    stochastic: bool
    unique: bool = False

    @property
    def inputs(self) -> tuple[Layout, ...]:
        num_whole = self.stochastic + len(dataclasses.fields(self.rule_type))
        tables = (Layout.TABLE,) * (self.has_table + self.num_slots)
        return (*tables, Layout.ENTRIES, Layout.IDS, *(Layout.WHOLE,) * num_whole)

    @property
    def outputs(self) -> tuple[Layout, ...]:
        return (Layout.IDS, Layout.ENTRIES, *(Layout.TABLE,) * (1 + self.num_slots))

    def __call__(self, site: dispatch.Site, *operands: Any) -> tuple:
        rest = iter(operands)
        table = next(rest) if self.has_table else None
        slots = [next(rest) for _ in range(self.num_slots)]
        values, ids = next(rest), next(rest)
        keys = next(rest) if self.stochastic else None
        fields = list(rest)

        kernels, shard, held = site.kernels, site.shard, operands[0]
        emit, write_table = any(site.wanted[:2]), site.wanted[2]
        if not (self.reads_table or self.rounds_table or write_table):
            table = None
        if keys is not None:
            keys = rounding.skip_rows(keys, shard.first_row(held))
        ids = shard.own_ids(ids, held)

        results = None
        if self.rule_type.kernel and not shard.all_column_axes:
            results = kernels.fused_step(
                self.rule_type.kernel,
                ids,
                values,
                table,
                slots,
                jnp.stack(fields) if fields else None,
                keys,
                unique=self.unique,
                write_table=write_table,
                emit=emit,
                round_updates=self.rounds_table,
            )
        if results is None:
            results = self._unfused(site, ids, values, table, slots, keys, fields)
        ids, updates, *tables = results
        if not emit:
            return (None, None, *tables)
        return (shard.merge_ids(ids, held), shard.merge_entries(updates), *tables)

    def _unfused(
        self,
        site: dispatch.Site,
        ids: jax.Array,
        values: jax.Array,
        table: Any,
        slots: list[jax.Array],
        keys: Any,
        fields: list[jax.Array],
    ) -> tuple:
        kernels = site.kernels
        if not self.unique:
            ids, values = kernels.coalesce(ids, values)
        old_rows = [kernels.gather(slot, ids) for slot in slots]
        updates, rows, slot_rows = self.on_rows(
            site.shard,
            ids,
            kernels.expand(ids, values),
            None if table is None else kernels.gather(table, ids),
            old_rows,
            keys,
            fields,
        )
        return (
            ids,
            jnp.where(xla.per_entry(ids >= 0, updates), updates, 0),
            kernels.scatter(table, ids, rows) if site.wanted[2] else None,
            *(
                kernels.scatter(slot, ids, xla.replacing(ids, old, new))
                for slot, old, new in zip(slots, old_rows, slot_rows, strict=True)
            ),
        )

    def on_rows(
        self,
        shard: Shard,
        ids: jax.Array,
        gradient: jax.Array,
        rows: Any,
        slots: list[jax.Array],
        keys: Any,
        fields: list[jax.Array],
    ) -> tuple[jax.Array, Any, list[jax.Array]]:
        """Runs the rule on stored rows; gives the update and the new stored rows."""
        stored = [gradient, *slots, *([] if rows is None else [rows])]
        dtype = rounding.wide_dtype(*(x.dtype for x in stored))

        def load(x: jax.Array) -> jax.Array:
            is_float = jnp.issubdtype(x.dtype, jnp.floating)
            return xla.per_entry(x.astype(dtype) if is_float else x, gradient)

        def rounded(x: jax.Array, like: jax.Array, key_index: int) -> jax.Array:
            bits = None
            if keys is not None and rounding.is_16_bit(like.dtype):
                bits = rounding.noise(
                    keys[key_index], ids, shard.columns(like.shape[1:])
                )
            x = x.squeeze(range(like.ndim, x.ndim))
            return rounding.round_to(x, like.dtype, bits)

        params = load(rows) if self.reads_table else None
        update, *new_slots = self.rule_type(*fields)(
            Rows(load(gradient), params, shard), *map(load, slots)
        )
        new_slots = [
            rounded(new, old, 1 + i).astype(old.dtype)
            for i, (new, old) in enumerate(zip(new_slots, slots, strict=True))
        ]
        if rows is None:
            return update, None, new_slots
        new_rows = rounded(load(rows) + update, rows, 0)
        if self.rounds_table:
            update = new_rows - load(rows)
        return update.astype(dtype), new_rows.astype(rows.dtype), new_slots


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _dense_step(
    step: _Step, grad: jax.Array, table: Any, slots: list, keys: Any, fields: list
) -> tuple[jax.Array, list[jax.Array]]:
    shape, slot_shapes = grad.shape, [slot.shape for slot in slots]
    grad, table, slots = jax.tree.map(jnp.atleast_1d, (grad, table, slots))
    held = jax.tree.leaves((table, slots))
    shard = shards.manual_shard([Layout.TABLE] * len(held), held)
    ids = shard.first_row(grad) + jnp.arange(len(grad), dtype=jnp.int32)
    update, _, slots = step.on_rows(shard, ids, grad, table, slots, keys, fields)
    return update.reshape(shape), list(map(jnp.reshape, slots, slot_shapes))


def step_leaf(
    rule: Rule,
    leaf: Leaf,
    slots: Sequence[jax.Array],
    keys: jax.Array | None,
    *,
    reads_table: bool,
    rounds_table: bool,
    may_be_applied: bool,
    lacks_params: bool = False,
    clock: Any = 0,
) -> tuple[Any, list[jax.Array]]:
    """Returns the update for `leaf`, and its new slots.

    Args:
        rule: The maths.
        leaf: The gradient, and the parameter if there is one.
        slots: The leaf's state arrays.
        keys: One for the table and for each slot, or None to round to nearest.
        reads_table: Whether the rule gets the parameter's rows.
        rounds_table: Whether the update must lead to rounded 16-bit rows.
        may_be_applied: Whether the update may go straight to `apply_updates`.
            The step then also offers the updated table, which costs nothing
            unless it is taken, and saves a pass over the rows when it is.
        lacks_params: Whether the update should refuse a 16-bit table.
        clock: The state's. Devices that each have their own do not share a table.
    """
    grad = leaf.grad
    is_sparse = sparse_grad.is_sparse(grad)
    # Outside a trace nothing drops an unread result, and the table would be copied.
    offers_table = is_sparse and may_be_applied and ids_lib.is_traced(leaf.param)
    has_table = reads_table or rounds_table or offers_table
    tables = [jnp.asarray(leaf.param)] if has_table else []
    slots = [jnp.asarray(slot) for slot in slots]
    step = _Step(
        type(rule), len(slots), has_table, reads_table, rounds_table, keys is not None
    )
    dtype = rounding.wide_dtype(*(x.dtype for x in (grad, *tables, *slots)))
    fields = [_as_field(getattr(rule, f.name), dtype) for f in dataclasses.fields(rule)]
    if not is_sparse:
        return _dense_step(
            step, grad, tables[0] if tables else None, slots, keys, fields
        )

    ids, values = sparse_grad.entries(grad)
    if not ids.size:
        rows = values.astype(dtype)
        return sparse_grad.from_entries(ids, rows, grad.num_rows, unique=True), slots
    ids = shards.vary(ids, shards.varying_axes(clock))
    ids, updates, applied, *slots = dispatch.run(
        dataclasses.replace(step, unique=sparse_grad.known(grad).unique),
        *(*tables, *slots, values, ids, *([] if keys is None else [keys]), *fields),
        wanted=(True, True, offers_table, *[True] * len(slots)),
    )
    update = sparse_grad.from_entries(
        ids,
        updates,
        grad.num_rows,
        unique=True,
        table=leaf.param if offers_table else None,
        applied=applied,
        rounded=rounds_table,
        lacks_params=lacks_params,
    )
    return update, slots


def _as_field(value: Any, dtype: Any) -> jax.Array:
    is_clock = getattr(value, "dtype", None) == jnp.uint32
    return jnp.asarray(value, jnp.uint32 if is_clock else dtype)
