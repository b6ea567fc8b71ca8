"""The JAX primitive that all row operations go through.

The kernels are chosen at lowering, when the platform and the devices are known, so no
CPU call reaches a GPU, TPU or exported program. Results that nobody reads are never
computed, which lets one optimizer step offer both its updates and the updated table.
Under `vmap` and differentiation, an operation runs as plain JAX.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp

from sparse_optax._src.base import jax_internals, warning
from sparse_optax._src.base.jax_internals import Aval, Eqn, Jaxpr, Origin
from sparse_optax._src.rows import exchange, partitioning, shards
from sparse_optax._src.rows.arrays import Arrays, Listing, Mapped, RowFn, positions_of
from sparse_optax._src.rows.backends import choice, xla, xla_cpu
from sparse_optax._src.rows.backends.native import calls as native
from sparse_optax._src.rows.backends.ptx import calls as ptx
from sparse_optax._src.rows.partitioning import ShardedOp
from sparse_optax._src.rows.shards import Role, Shard

NAME = "sparse_optax_rows"
_ROLES = dict(table=Role.TABLE, slots=Role.TABLE, ids=Role.IDS, values=Role.ENTRIES)
_ROLES |= dict(parts=Role.PART)
_ACCELERATOR, _CPU = xla.Kernels(), xla_cpu.CpuKernels()


@dataclasses.dataclass(frozen=True)
class Site:
    """What a row operation is told about the device that it runs on.

    Attributes:
        kernels: The back end's kernels for this device.
        shard: The part of the table that the device holds.
        wanted: True for each result that is read, and None for the others.
    """

    kernels: xla.Kernels
    shard: Shard
    wanted: Arrays

    @property
    def as_owner(self) -> "Site":
        return dataclasses.replace(self, shard=exchange.as_owner(self.shard))

    def fetched(self, op: "RowOp", given: Arrays) -> Arrays:
        """Runs the lookup `op` on the devices that own the rows, and fetches them."""
        read = lambda ids: op(self.as_owner, given._replace(ids=ids)).values
        return Arrays(values=exchange.fetched(self.kernels, self.shard, given, read))

    def delivered(self, op: "RowOp", given: Arrays) -> Arrays:
        """Sends the gradient to the devices that own the rows, which each run `op`."""

        def write(ids: jax.Array, values: jax.Array, old: Arrays) -> Arrays:
            table = old.table if self.wanted.table else given.table
            own = Arrays(table, old.slots, ids, values, given.keys, given.scalars)
            new = _for_parts(op, ids.size - len(values))(self.as_owner, own)
            return Arrays(new.table if self.wanted.table else None, tuple(new.slots))

        old = Arrays(given.table if self.wanted.table else None, given.slots)
        return exchange.delivered(self.kernels, self.shard, given, write, old)

    def gathered(self, op: "RowOp", given: Arrays) -> Arrays:
        """Runs `op` on the whole batch, which it gathers from `given.parts`."""
        whole = exchange.gathered(self.kernels, self.shard, given)
        if given.values is None:
            return Arrays(values=exchange.own_share(self.shard, op(self, whole).values))
        return _for_parts(op, 0 if given.idle is None else given.idle.size)(self, whole)


def _for_parts(op: Any, num_idle: int) -> "RowOp":
    """Returns `op` for a gradient made of parts, whose ids may repeat."""
    return dataclasses.replace(op, listing=Listing(num_idle=num_idle))


class RowOp(Protocol):
    """A hashable operation on one shard. It may return None for an unread result.

    If it takes a gradient as `Arrays.parts`, it is a dataclass with a `listing`.
    """

    def __call__(self, site: Site, given: Arrays, /) -> Arrays: ...


@runtime_checkable
class TypedRowOp(Protocol):
    """An operation that states its unsharded result types, so it need not be traced."""

    def result_types(self, given: Arrays, /) -> Arrays: ...


@runtime_checkable
class MappedLookup(Protocol):
    """A lookup that reads its rows through `fn`. See `Mapped`."""

    @property
    def fn(self) -> RowFn: ...


def _roles(arrays: Arrays) -> list[Role]:
    fields = (name for name, x in arrays._asdict().items() for _ in jax.tree.leaves(x))
    return [_ROLES.get(name, Role.WHOLE) for name in fields]


@dataclasses.dataclass(frozen=True)
class _Call:
    """The primitive's parameter. `given` and `wanted` hold True in place of arrays."""

    op: RowOp
    given: Arrays
    wanted: Arrays
    backend: str
    row_axes: int

    def __repr__(self) -> str:
        return getattr(self.op, "__name__", type(self.op).__name__)

    def operands(self, flat: Sequence[object]) -> Arrays:
        return jax.tree.structure(self.given).unflatten(flat)

    def wanted_of(self, results: Arrays) -> list[Any]:
        select = lambda is_wanted, result: result if is_wanted else None
        kept = jax.tree.map(select, self.wanted, results, is_leaf=lambda x: x is None)
        return jax.tree.leaves(kept)

    def returning(self, is_read: Sequence[bool]) -> "_Call":
        wanted = jax.tree.structure(self.wanted).unflatten(x or None for x in is_read)
        return dataclasses.replace(self, wanted=wanted)

    def as_sent(self, types: Arrays) -> Arrays:
        """Gives the table of a lookup the type in which its rows cross devices."""
        if types.values is not None or not isinstance(self.op, MappedLookup):
            return types
        return types._replace(table=Mapped(self.op.fn, types).type(self.row_axes))

    def sharded(self, kernels: xla.Kernels, company: int = 0) -> ShardedOp:
        """`company` is the number of operations lowered together, or 0 if none is."""

        def per_shard(shard: Shard, *flat: jax.Array) -> list[jax.Array]:
            site, given = Site(kernels, shard, self.wanted), self.operands(flat)
            if shard.gathers:
                return self.wanted_of(site.gathered(self.op, given))
            if shard.batch_axes and given.values is None:
                (part,) = given.parts
                given = given._replace(ids=part.ids, weights=part.weights)
            return self.wanted_of(self.op(site, given))

        def planned(shard: Shard, mesh: object, types: Sequence) -> Shard:
            given = self.as_sent(self.operands(types))
            given = given if company else given._replace(parts=())
            return exchange.planned(shard, mesh, given, self.wanted, company > 1)

        roles = _roles(self.given), _roles(self.wanted)
        return ShardedOp(per_shard, *roles, self.row_axes, planned)


def run(op: RowOp, given: Arrays, wanted: Arrays, row_axes: int = 1) -> Arrays:
    """Applies `op` to whole arrays. The ids index a table's first `row_axes` axes.

    `wanted` has True for each result to compute, and None for the others.
    """
    operands = jax.tree.leaves(given)
    present = jax.tree.map(lambda _: True, given)
    call = _Call(op, present, wanted, choice.backend(), row_axes)
    witness = _partitioning_witness() if shards.has_auto_axes_only(operands) else None
    results = _row_op_p.bind(*operands, call=call, jaxpr=witness)
    return jax.tree.structure(wanted).unflatten(results)


def gather_op(site: Site, given: Arrays) -> Arrays:
    """Implements `ops.gather`. It is in this file because `_look_back` calls it."""
    if site.shard.exchanges:
        return site.fetched(gather_op, given)
    table, ids = given.table, site.shard.own_ids(given.ids, given.table)
    rows = site.kernels.gather(table, ids, site.shard.row_axes)
    return Arrays(values=site.shard.merge_entries(rows))


def scatter_op(site: Site, given: Arrays) -> Arrays:
    """Implements `ops.scatter`. It is in this file because `_batch` calls it."""
    ids = site.shard.own_ids(given.ids, given.table)
    return Arrays(table=site.kernels.scatter(given.table, ids, given.values))


def scatter(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    given, row_axes = Arrays(table, ids=ids, values=rows), table.ndim + 1 - rows.ndim
    return run(scatter_op, given, Arrays(table=True), row_axes).table


class RowEquation(NamedTuple):
    """A row operation in a jaxpr, with the position of each operand and result."""

    operands: Arrays
    results: Arrays
    row_axes: int

    @property
    def is_lookup(self) -> bool:
        return self.operands.table is not None and self.operands.values is None

    @property
    def is_plain_lookup(self) -> bool:
        return self.is_lookup and not (self.operands.slots or self.operands.scalars)

    @property
    def written(self) -> dict[int, int]:
        """Maps the position of each updated table or slot to its operand's position."""
        results = self.results.table, *(self.results.slots or ())
        pairs = zip(results, (self.operands.table, *self.operands.slots), strict=False)
        return {result: operand for result, operand in pairs if result is not None}


def traced(eqn: Eqn) -> RowEquation | None:
    if eqn.primitive is not _row_op_p or (call := eqn.params["call"]).given.ids is None:
        return None
    results = jax.tree.structure(call.wanted).unflatten(range(len(eqn.outvars)))
    return RowEquation(call.operands(range(len(eqn.invars))), results, call.row_axes)


def arguments_of(eqn: Eqn, operands: Sequence[object]) -> tuple[Any, ...]:
    """Returns the arguments for `run` that repeat the row operation `eqn`."""
    call = eqn.params["call"]
    return call.op, call.operands(operands), call.wanted, call.row_axes


def operands_of(eqn: Eqn) -> Arrays:
    """Returns True for each operand that `eqn` has, if it is a row operation."""
    return eqn.params["call"].given if eqn.primitive is _row_op_p else Arrays()


def as_sent(eqn: Eqn, types: Arrays) -> Arrays:
    """Returns the operands' `types` for counting the bytes that `eqn` sends."""
    return eqn.params["call"].as_sent(types)


def planned(
    eqn: Eqn, mesh: object, types: Arrays, is_read: list[bool], is_joint: bool
) -> Shard:
    """Returns how `eqn` would run on operands of these `types`."""
    call = eqn.params["call"].returning(is_read)
    plan = call.sharded(_CPU, company=1 + is_joint)
    return plan.shard_for(mesh, jax.tree.leaves(types))


@functools.cache
def _partitioning_witness() -> Jaxpr:
    """Returns a dummy jaxpr with a `custom_partitioning`, for the `jaxpr` parameter.

    It never runs. JAX gives a lowering the list of devices only if the program already
    holds a `custom_partitioning`, and we create the real one only during lowering.
    """
    identity = jax_internals.custom_partitioning(lambda x: x)
    identity.def_partition(None, sharding_rule="->")
    return jax.make_jaxpr(identity)(0.0)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _plain(call: _Call, kernels: xla.Kernels, *operands: jax.Array) -> list[jax.Array]:
    plans = [call.sharded(kernels)]
    return list(partitioning.on_typed_axes(plans, [operands], check_vma=True)[0])


def _plain_kernels(call: _Call, cpu_kernels: xla.Kernels) -> xla.Kernels:
    return _ACCELERATOR if choice.expects_accelerator(call.backend) else cpu_kernels


def _result_types(*avals: Aval, call: _Call, jaxpr: Jaxpr) -> list[Aval]:
    def with_rows(dims: tuple, types: Sequence[Aval], roles: Arrays) -> list[Aval]:
        resized = lambda x: x.update(shape=(*dims, *x.shape[len(dims) :]))
        pairs = zip(_roles(roles), types, strict=True)
        return [resized(x) if role is Role.TABLE else x for role, x in pairs]

    trace = lambda *types: _plain.trace(call, _CPU, *types).jaxpr
    sizes = {x.shape[: call.row_axes] for x in call.operands(avals).stored}
    is_sharded = any(not x.sharding.mesh.empty for x in avals)
    if not is_sharded and isinstance(call.op, TypedRowOp):
        types = call.op.result_types(call.operands(avals))
        return [x.update(weak_type=False) for x in call.wanted_of(types)]
    if len(sizes) != 1 or any(x.sharding.mesh.explicit_axes for x in avals):
        return trace(*avals).out_avals
    # Trace with two rows, so that one cached trace serves tables of every length.
    (dims,) = sizes
    results = trace(*with_rows((2,) * len(dims), avals, call.given)).out_avals
    return with_rows(dims, results, call.wanted)


def lowered(
    params: Sequence[dict], operands: Sequence[Sequence[jax.Array]], **target: Any
) -> Sequence[Sequence[jax.Array]]:
    """Lowers equations of the primitive, which have these `params` and one mesh."""
    mesh = shards.mesh_of(*operands[0])
    kernels, partitioned = zip(
        *(_way(mesh, **x, **target) for x in params), strict=True
    )
    pairs = zip(params, kernels, strict=True)
    plans = [x["call"].sharded(own, len(params)) for x, own in pairs]
    if all(partitioned):
        return partitioning.on_auto_axes(plans, operands)
    return partitioning.on_typed_axes(plans, operands, check_vma=False)


def _lower(
    *operands: jax.Array, call: _Call, jaxpr: Jaxpr, **target: Any
) -> Sequence[jax.Array]:
    return lowered([dict(call=call, jaxpr=jaxpr)], [operands], **target)[0]


def _way(
    mesh: jax.sharding.AbstractMesh,
    call: _Call,
    jaxpr: Jaxpr,
    platform: str,
    exporting: bool,
    num_devices: int,
    knows_mesh: bool,
) -> tuple[xla.Kernels, bool]:
    """Returns the kernels for `call`, and whether it needs our own partitioner."""
    backend = choice.on(platform, call.backend)
    # XLA can partition the plain JAX kernels of an accelerator itself, but gathers the
    # batch to do so. So they need our partitioner only to keep a batch split across
    # devices (`parts`). A TPU (platform "other") may never call our partitioner.
    is_needed = backend != "accelerator" or (call.given.parts and platform != "other")
    partitioned = jaxpr is not None and is_needed and knows_mesh and not exporting
    may_be_split = shards.has_split_auto_axes(mesh) or (mesh.empty and num_devices > 1)
    # Use plain JAX if XLA must partition: around a custom call it would copy the table.
    is_plain = exporting or (may_be_split and not partitioned)
    if backend == "accelerator" or (backend == "ptx" and is_plain):
        kernels = _ACCELERATOR
    elif backend == "ptx":
        kernels = ptx.PtxKernels(platform)
    elif backend == "native" and not is_plain:
        kernels = native.NativeKernels()
    elif is_plain or partitioned:
        kernels = xla_cpu.CpuKernels(xla_cpu.scatter_with_copy)
    else:
        kernels = xla_cpu.CpuKernels(xla_cpu.scatter_with_numpy)
    return kernels, bool(partitioned)


def _look_back(
    operands: Sequence[jax.Array], origins: Sequence[Origin], call: _Call, jaxpr: Jaxpr
) -> Sequence[jax.Array] | None:
    """Runs `call` on the table as it was before a cast or squeeze. None if unable.

    That saves a copy of the table. XLA can neither fuse a cast into our kernels, nor
    let them write through the reshapes that `pmap` puts around a function.
    """
    given = call.operands(operands)
    stored = range(len(given.stored))  # the table and its slots are the first operands
    if given.ids is None or not stored:
        return None
    count, rows = given.ids.size, math.prod(operands[stored[0]].shape[: call.row_axes])
    if not (isinstance(count + rows, int) and 0 < count < rows):
        return None
    if all(origins[i].unsqueezed is not None for i in stored):
        stacks = [
            origins[i].unsqueezed if i in stored else x for i, x in enumerate(operands)
        ]
        call = dataclasses.replace(call, row_axes=call.row_axes + 1)
        results = _row_op_p.bind(*stacks, call=call, jaxpr=jaxpr)
        pairs = zip(_roles(call.wanted), results, strict=True)
        return [x.squeeze(0) if role is Role.TABLE else x for role, x in pairs]
    is_lookup = RowEquation(given, call.wanted, call.row_axes).is_plain_lookup
    if is_lookup and (uncast := origins[stored[0]].uncast) is not None:
        return _lookup_before_cast(call, jaxpr, given, uncast)
    is_written = Role.TABLE in _roles(call.wanted) and rows >= warning.MANY_ROWS
    if is_written and any(origins[i].crosses_pmap for i in stored):
        warning.warn_dense(
            f"Each call of this pmap will copy a table of {rows} rows, as it is "
            "updated inside a jit, a loop or a branch. Take the inner jit off, or use "
            "jax.shard_map in place of pmap."
        )
    return None


def _lookup_before_cast(
    call: _Call, jaxpr: Jaxpr, given: Arrays, uncast: jax.Array
) -> Sequence[jax.Array]:
    """Gathers the rows from `uncast`, casts only those, and runs `call` on them."""
    if call.op is gather_op:
        operands = jax.tree.leaves(given._replace(table=uncast))
        (rows,) = _row_op_p.bind(*operands, call=call, jaxpr=jaxpr)
        return [rows.astype(given.table.dtype)]
    ids, present = given.ids.ravel(), Arrays(True, ids=True)
    gather = dataclasses.replace(call, op=gather_op, given=present)
    (rows,) = _row_op_p.bind(uncast, ids, call=gather, jaxpr=jaxpr)
    rows = rows.astype(given.table.dtype)
    given = given._replace(table=rows, ids=positions_of(given.ids), parts=())
    call = dataclasses.replace(call, given=call.given._replace(parts=()), row_axes=1)
    return _row_op_p.bind(*jax.tree.leaves(given), call=call, jaxpr=jaxpr)


def _for_jvp(*operands: jax.Array, call: _Call, jaxpr: Jaxpr) -> list[jax.Array]:
    return _plain(call, _plain_kernels(call, _CPU), *operands)


def _batch(operands: tuple, axes: tuple, call: _Call, jaxpr: Jaxpr) -> list[jax.Array]:
    if call.op is not scatter_op:
        kernels = xla_cpu.CpuKernels(scatter_bfloat16=scatter)
    elif jaxpr is None and not shards.mesh_of(*operands).explicit_axes:
        stacks = jax.vmap(lambda *xs: xs, axes)(*operands)
        return [_scatter_in_stack(call.operands(stacks))]
    else:
        kernels = xla_cpu.CpuKernels(xla_cpu.scatter_with_copy)
    plain = functools.partial(_plain, call, _plain_kernels(call, kernels))
    return shards.vmapped(plain, operands, axes)


def _scatter_in_stack(given: Arrays) -> jax.Array:
    """Scatters into a batch of tables. It avoids a reshape, which would copy them."""
    count, *row_axes = given.table.shape[: given.table.ndim + 2 - given.values.ndim]
    rows = math.prod(row_axes)
    if count * rows > jnp.iinfo(jnp.int32).max:
        return jax.vmap(_ACCELERATOR.scatter)(given.table, given.ids, given.values)
    firsts = jnp.arange(count, dtype=jnp.int32)[:, None] * rows
    ids = jnp.where(given.ids >= 0, given.ids + firsts, -1)
    return scatter(given.table, ids.ravel(), jax.lax.collapse(given.values, 0, 2))


def _drop_results(is_read: list[bool], call: _Call, jaxpr: Jaxpr) -> dict[str, object]:
    return dict(call=call.returning(is_read), jaxpr=jaxpr)


_row_op_p: jax_internals.Primitive = jax_internals.define_primitive(
    NAME,
    _result_types,
    lower=_lower,
    for_jvp=_for_jvp,
    batch=_batch,
    drop_results=_drop_results,
    look_back=_look_back,
)
