"""Running row operations on each device of a mesh, with Explicit axes or Auto ones.

The functions take several operations at once, whose collectives are then shared.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sparse_optax._src.base.aliases import Shaped
from sparse_optax._src.base.jax_internals import SdyShardingRule, custom_partitioning
from sparse_optax._src.base.merging import in_lists
from sparse_optax._src.rows import collectives, shards
from sparse_optax._src.rows.shards import Role, Shard, as_axes

_Lists = Sequence[Sequence[Any]]  # the operands or the results of each operation


class ShardedOp(NamedTuple):
    """An operation to run on each shard.

    Attributes:
        fn: `(shard, *operands) -> results`, whose roles are `inputs` and `outputs`.
        row_axes: How many leading axes of each table number its rows.
        planned: Chooses how the batch moves between devices. See `exchange.planned`.
    """

    fn: Callable[..., Sequence[jax.Array]]
    inputs: Sequence[Role]
    outputs: Sequence[Role]
    row_axes: int
    planned: Callable[..., Shard]

    @property
    def returns_part(self) -> bool:
        """Whether this is a lookup with split ids, whose result is split likewise."""
        return Role.PART in self.inputs and Role.ENTRIES not in self.inputs

    def on_whole_tables(self, *operands: jax.Array) -> list[jax.Array]:
        return list(self.fn(Shard(((),) * self.row_axes), *operands))

    def shard_for(self, mesh: Any, operands: Sequence[Any]) -> Shard:
        """Shards rows like the first table, and columns like the widest operand."""
        padded = lambda x: [*map(as_axes, x.sharding.spec.partitions), *[()] * x.ndim]
        split = lambda x: list(zip(x.shape, padded(x), strict=False))
        pairs, ndim = list(zip(self.inputs, operands, strict=True)), self.row_axes
        tables = [x for role, x in pairs if role is Role.TABLE]
        leading = tuple(padded(tables[0])[:ndim]) if tables else ((),) * ndim
        rows = [split(x)[ndim:] for x in tables]
        rows += [split(x)[1:] for role, x in pairs if role is Role.ENTRIES]

        def for_columns(size: int, axes: shards.Axes) -> shards.Axes:
            axes = tuple(a for a in axes if a not in itertools.chain(*leading))
            # Keep columns whole if they split unevenly: padding would spoil a mean.
            return () if size % math.prod(mesh.shape[a] for a in axes) else axes

        widest = max(rows, key=len)
        columns = tuple(itertools.starmap(for_columns, widest))
        shard = Shard(
            leading, columns, row_dims=tables[0].shape[:ndim] if tables else ()
        )
        return self.planned(shard, mesh, operands)


def _specs(spec_of: Callable, roles: Iterable[Role], arrays: Iterable[Any]) -> list:
    return [spec_of(role, x.ndim) for role, x in zip(roles, arrays, strict=True)]


def _on_one_device(
    plans: Sequence[ShardedOp], own: Sequence[Shard], operands: _Lists
) -> list[list[jax.Array]]:
    triples = list(zip(plans, own, operands, strict=True))
    run = lambda: [list(plan.fn(shard, *arrays)) for plan, shard, arrays in triples]
    return collectives.shared(run) if len(plans) > 1 else run()


def on_typed_axes(
    plans: Sequence[ShardedOp], operands: _Lists, *, check_vma: bool
) -> _Lists:
    """Runs `plans` on the shards that the operands' Explicit or Manual axes give."""
    mesh = shards.mesh_of(*itertools.chain(*operands))
    pairs = list(zip(plans, operands, strict=True))
    if not mesh.explicit_axes:
        manual = lambda plan, xs: shards.manual_shard(plan.inputs, xs, plan.row_axes)
        return [plan.fn(manual(plan, xs), *xs) for plan, xs in pairs]
    whole = NamedSharding(mesh, PartitionSpec())
    as_whole = lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole)

    def layout(plan: ShardedOp, arrays: Sequence[jax.Array]) -> tuple:
        shard = plan.shard_for(mesh, list(map(jax.typeof, arrays)))
        types = jax.eval_shape(plan.on_whole_tables, *map(as_whole, arrays))
        in_specs = _specs(shard.spec, plan.inputs, arrays)
        return shard, in_specs, _specs(shard.result_spec, plan.outputs, types)

    def like_ids(pair: tuple, results: list[jax.Array]) -> list[jax.Array]:
        plan, arrays = pair
        if not plan.returns_part:
            return results
        first = jax.typeof(arrays[plan.inputs.index(Role.PART)]).sharding.spec[0]
        return jax.reshard(results, PartitionSpec(first))

    with jax.sharding.use_abstract_mesh(mesh):
        own, in_specs, out_specs = zip(*itertools.starmap(layout, pairs), strict=True)
        results = jax.shard_map(
            lambda *arrays: _on_one_device(plans, own, arrays),
            in_specs=in_specs,
            out_specs=list(out_specs),
            axis_names=frozenset(mesh.explicit_axes),
            check_vma=check_vma,
        )(*map(jax.reshard, map(list, operands), in_specs))
        return list(map(like_ids, pairs, results))


def on_auto_axes(plans: Sequence[ShardedOp], operands: _Lists) -> _Lists:
    """Runs `plans` on the shards that the compiler will choose."""
    inputs_in = lambda flat: in_lists(flat, (len(plan.inputs) for plan in plans))
    outputs_in = lambda flat: in_lists(flat, (len(plan.outputs) for plan in plans))
    joined = lambda lists: tuple(itertools.chain(*lists))

    def on_whole_tables(*flat: jax.Array) -> tuple[jax.Array, ...]:
        pairs = zip(plans, inputs_in(flat), strict=True)
        return joined(plan.on_whole_tables(*arrays) for plan, arrays in pairs)

    def partition(mesh: Mesh, arguments: tuple, results: tuple) -> tuple:
        own, in_specs, out_specs = [], [], []
        lists = zip(plans, inputs_in(arguments), outputs_in(results), strict=True)
        for plan, given, returned in lists:
            own.append(shard := plan.shard_for(mesh, given))
            in_specs += _specs(shard.spec, plan.inputs, given)
            out_specs += _specs(shard.result_spec, plan.outputs, returned)
        on_one = lambda *flat: joined(_on_one_device(plans, own, inputs_in(flat)))
        shardings = lambda specs: tuple(NamedSharding(mesh, x) for x in specs)
        return mesh, on_one, shardings(out_specs), shardings(in_specs)

    def sharding_rule(_: object, arguments: list, results: list) -> SdyShardingRule:
        unshared: list[str] = []

        def factors(side: str, lists: _Lists) -> tuple:
            return tuple(
                _factors(plan, f"op{i}", role, array, unshared)
                for i, (plan, arrays) in enumerate(zip(plans, lists, strict=True))
                for role, array in zip(getattr(plan, side), arrays, strict=True)
            )

        return SdyShardingRule(
            factors("inputs", inputs_in(arguments)),
            factors("outputs", outputs_in(results)),
            need_replication_factors=tuple(unshared),
        )

    partitioned = custom_partitioning(on_whole_tables)
    partitioned.def_partition(partition, sharding_rule=sharding_rule)
    return outputs_in(partitioned(*joined(operands)))


def _factors(
    plan: ShardedOp, prefix: str, role: Role, array: Shaped, unshared: list[str]
) -> tuple[str, ...]:
    """Names each axis of `array`. The compiler shards axes with one name alike.

    An axis that is like no other gets a new name, which is added to `unshared`.
    """
    names = []
    # Axes with one name must be equally long, and packed rows are shorter than others.
    for axis, size in enumerate(array.shape):
        if role is Role.TABLE:
            names.append(f"{prefix}_axis{axis}_of{size}")
        elif role is Role.ENTRIES and axis:
            names.append(f"{prefix}_axis{axis + plan.row_axes - 1}_of{size}")
        elif plan.returns_part and role in (Role.PART, Role.ENTRIES) and not axis:
            names.append(f"{prefix}_batch")
        else:
            unshared.append(f"whole{len(unshared)}")
            names.append(unshared[-1])
    return tuple(names)
