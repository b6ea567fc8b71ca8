"""The JAX primitive that all row operations go through.

It puts off two choices until they can be made well. The kernels are chosen at
lowering, when the platform and the devices are known, so no CPU call reaches a
GPU, TPU or exported program. And results that nobody reads are never computed,
which lets one optimizer step offer both its updates and the updated table.
Under `vmap` and differentiation an operation is its plain JAX form.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from sparse_optax._src.rows import backend, shards, xla
from sparse_optax._src.rows.native import calls
from sparse_optax._src.rows.shards import Layout, Shard


@dataclasses.dataclass(frozen=True)
class Site:
    """Where an operation runs, and which of its results are read."""

    kernels: xla.Kernels
    shard: Shard
    wanted: tuple[bool, ...]


class RowOp(Protocol):
    """A hashable operation on one shard. It may give None for an unwanted result."""

    @property
    def inputs(self) -> tuple[Layout, ...]: ...

    @property
    def outputs(self) -> tuple[Layout, ...]: ...

    def __call__(self, site: Site, /, *operands: Any) -> Sequence[Any]: ...


@dataclasses.dataclass(frozen=True)
class _Call:
    op: RowOp
    wanted: tuple[bool, ...]
    native: bool

    def __repr__(self) -> str:
        return type(self.op).__name__

    def plan(self, kernels: xla.Kernels) -> tuple[shards.PerShard, tuple, tuple]:
        def per_shard(shard: Shard, *operands: jax.Array) -> list[jax.Array]:
            results = self.op(Site(kernels, shard, self.wanted), *operands)
            return list(itertools.compress(results, self.wanted))

        outputs = tuple(itertools.compress(self.op.outputs, self.wanted))
        return per_shard, self.op.inputs, outputs


_row_op_p = core.Primitive("sparse_optax_rows")
_row_op_p.multiple_results = True


def run(op: RowOp, *operands: Any, wanted: Sequence[bool] | None = None) -> list[Any]:
    """Applies `op` to whole arrays. Results that are not `wanted` are None."""
    wanted = (True,) * len(op.outputs) if wanted is None else tuple(wanted)
    call = _Call(op, wanted, native=backend.backend() == "native")
    witness = _partitioning_witness() if has_auto_axes_only(operands) else None
    results = iter(_row_op_p.bind(*operands, call=call, jaxpr=witness))
    return [next(results) if is_wanted else None for is_wanted in wanted]


def tables_and_id_count(equation: Any) -> tuple[list[Any], int]:
    """The types of the tables that a traced operation takes, and how many ids."""
    if equation.primitive is not _row_op_p:
        return [], 0
    operands = list(
        zip(equation.params["call"].op.inputs, equation.invars, strict=True)
    )
    ids = [x.aval for layout, x in operands if layout is Layout.IDS]
    tables = [x.aval for layout, x in operands if layout is Layout.TABLE]
    return (tables, ids[0].size) if ids else ([], 0)


def has_auto_axes_only(operands: Sequence[Any]) -> bool:
    mesh = shards.mesh_of(*operands)
    return not mesh.empty and mesh.size > 1 and mesh.are_all_axes_auto


@functools.cache
def _partitioning_witness() -> Any:
    # JAX hands the devices to a lowering only if it finds `custom_partitioning`
    # in the program, and ours does not appear until the lowering itself.
    identity = custom_partitioning(lambda x: x)
    identity.def_partition(None, sharding_rule="->")
    return jax.make_jaxpr(identity)(0.0)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _plain(call: _Call, on_cpu: bool, *operands: jax.Array) -> list[jax.Array]:
    kernels = xla.CpuKernels() if on_cpu else xla.Kernels()
    return list(shards.on_typed_axes(*call.plan(kernels), operands, check_vma=True))


def _transformable(call: _Call) -> Any:
    return functools.partial(_plain, call, jax.default_backend() == "cpu")


@_row_op_p.def_abstract_eval
def _result_types(*avals: Any, call: _Call, jaxpr: Any) -> list[Any]:
    return jax.make_jaxpr(functools.partial(_plain, call, True))(*avals).out_avals


@functools.partial(jax.jit, static_argnames=("call", "jaxpr"))
def _compiled(*operands: jax.Array, call: _Call, jaxpr: Any) -> list[jax.Array]:
    return _row_op_p.bind(*operands, call=call, jaxpr=jaxpr)


@_row_op_p.def_impl
def _run_eagerly(*operands: jax.Array, **params: Any) -> list[jax.Array]:
    with jax.disable_jit(False):
        return _compiled(*operands, **params)


def _lower(on_cpu: bool, ctx: Any, *values: Any, call: _Call, jaxpr: Any) -> Any:
    module = ctx.module_context
    exporting = module.lowering_parameters.for_export

    def lowered(*operands: jax.Array) -> Sequence[jax.Array]:
        mesh = shards.mesh_of(*operands)
        partitioned = jaxpr is not None and not exporting
        # Left to XLA's partitioner, a native call would gather the table.
        left_to_xla = not partitioned and (
            any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
            or (mesh.empty and getattr(module.axis_context, "num_devices", 1) > 1)
        )
        kernels = xla.Kernels()
        if on_cpu and not left_to_xla:
            is_native = call.native and not exporting
            kernels = calls.NativeKernels() if is_native else xla.CpuKernels()
        if partitioned:
            return shards.on_auto_axes(*call.plan(kernels), operands)
        return shards.on_typed_axes(*call.plan(kernels), operands, check_vma=False)

    return mlir.lower_fun(lowered, multiple_results=True)(ctx, *values)


def _jvp(primals: tuple, tangents: tuple, *, call: _Call, jaxpr: Any) -> tuple:
    moving = [i for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)]

    def of_moving(*values: jax.Array) -> list[jax.Array]:
        given = dict(zip(moving, values, strict=True))
        return _transformable(call)(*(given.get(i, x) for i, x in enumerate(primals)))

    results, result_tangents = jax.jvp(
        of_moving, [primals[i] for i in moving], [tangents[i] for i in moving]
    )
    return results, [
        ad.Zero(jax.typeof(x).to_tangent_aval()) if t.dtype == jax.float0 else t
        for x, t in zip(results, result_tangents, strict=True)
    ]


def _batch(operands: tuple, axes: tuple, *, call: _Call, jaxpr: Any) -> tuple:
    results = jax.vmap(_transformable(call), in_axes=tuple(axes))(*operands)
    return results, [0] * len(results)


def _drop_unread(is_read: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    eqn = rest[-1]  # newer JAX passes the live inputs before it
    if not any(is_read):
        return [False] * len(eqn.invars), None
    call, flags = eqn.params["call"], iter(is_read)
    wanted = tuple(was_wanted and next(flags) for was_wanted in call.wanted)
    return [True] * len(eqn.invars), eqn.replace(
        outvars=list(itertools.compress(eqn.outvars, is_read)),
        params={**eqn.params, "call": dataclasses.replace(call, wanted=wanted)},
    )


mlir.register_lowering(_row_op_p, functools.partial(_lower, False))
mlir.register_lowering(_row_op_p, functools.partial(_lower, True), platform="cpu")
ad.primitive_jvps[_row_op_p] = _jvp
batching.primitive_batchers[_row_op_p] = _batch
partial_eval.dce_rules[_row_op_p] = _drop_unread
