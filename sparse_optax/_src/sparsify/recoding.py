"""Running a function of float tables on tables that are stored as 8-bit codes.

The function is traced and made sparse as if its tables were float32. This last pass
then gives each row operation the codes instead. Any other equation gets the whole table
decoded, so a gap here is slow and never wrong.
"""

import dataclasses
import functools
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from sparse_optax._src.base import jax_internals, jaxprs, kinds
from sparse_optax._src.base.aliases import PyTree
from sparse_optax._src.base.jax_internals import Eqn, Jaxpr
from sparse_optax._src.base.trees import Skeleton
from sparse_optax._src.jaxpr.graph import Graph, reachable
from sparse_optax._src.quantized import coded
from sparse_optax._src.quantized.coded import Coded, is_coded
from sparse_optax._src.rows import dispatch, joint, ops, placement, shards

Value: TypeAlias = Any  # an array, or a `Coded`


def call(fn: Callable[[PyTree], tuple[PyTree, PyTree]], tables: PyTree) -> PyTree:
    """Calls `fn` on the float tables that the `Coded`s in `tables` stand for.

    `fn` returns its result, and a tree of the arrays in it that will be stored as
    codes. The writes that lead to those are rounded at once, so they may come back as
    `Coded`s. All other writes and results are floats.
    """
    leaves, structure = jax.tree.flatten(tables, is_coded)
    skeletons, positions = [], set[int]()

    def on_floats(*floats: jax.Array) -> list[jax.Array]:
        result, stored = fn(structure.unflatten(floats))
        skeleton, arrays = Skeleton.of(result, jax_internals.is_traced)
        skeletons.append(skeleton)
        own = set(map(id, jax.tree.leaves(stored)))
        positions.update(i for i, x in enumerate(arrays) if id(x) in own)
        return arrays

    types = (jax.typeof(x.codes).update(dtype=x.dtype) for x in leaves)
    results = _evaluate(jax.make_jaxpr(on_floats)(*types), leaves, positions)
    return skeletons[0].filled(results)


def _evaluate(
    jaxpr: Jaxpr, tables: Sequence[Coded], stored: Container[int]
) -> list[Value]:
    jaxpr = jax_internals.without_dead_code(jaxpr)
    graph = Graph(jaxpr)
    ends = [node for i, node in enumerate(graph.outputs) if i in stored]
    on_the_way = reachable(ends, graph.earlier_versions)
    writes = (x for x in graph.computed if x.row_op and x.made.result == 0)  # type: ignore[union-attr]
    in_floats = {id(x.eqn) for x in writes if x not in on_the_way}
    results = _Pass(frozenset(in_floats)).run(jaxpr, *tables)
    return [x if i in stored else _dense(x) for i, x in enumerate(results)]


def _dense(value: Value) -> jax.Array:
    return value.dense() if is_coded(value) else value


def _kept_if(flags: Sequence[bool], values: Sequence[Value]) -> list[Value]:
    """Decodes each of `values` whose flag is False."""
    return [x if ok else _dense(x) for ok, x in zip(flags, values, strict=True)]


def _carries(body: Callable[[list], Sequence], initial: Sequence[Value]) -> list[bool]:
    """Tells for each carry of a loop whether it is `Coded` in every iteration."""
    flags = list(map(is_coded, initial))
    while any(flags):
        new = jax.eval_shape(lambda flags=flags: body(_kept_if(flags, initial)))
        still = [ok and is_coded(x) for ok, x in zip(flags, new, strict=False)]
        if still == flags:
            break
        flags = still
    return flags


@dataclasses.dataclass(frozen=True)
class _Pass:
    """`in_floats` has the `id()` of each equation whose written table is not stored."""

    in_floats: frozenset[int]

    def run(self, jaxpr: Jaxpr, *inputs: Value) -> list[Value]:
        return jaxprs.walk(jaxpr, inputs, self._apply, lambda value, _: value)

    def _apply(self, eqn: Eqn, operands: list[Value]) -> Sequence[Value]:
        with jax_internals.context_of(eqn):
            evaluator = _EVALUATORS.get(eqn.primitive.name)
            has_codes = any(map(is_coded, operands))
            results = (
                evaluator(self, eqn, *operands) if evaluator and has_codes else None
            )
            if results is not None:
                return results
            return jax_internals.bind(eqn, *map(_dense, operands))

    def _row_operation(self, eqn: Eqn, table: Value, *others: Value) -> list | None:
        operands = table, *map(_dense, others)
        op, given, wanted, row_axes = dispatch.arguments_of(eqn, operands)
        if not is_coded(given.table):
            return None
        if op is dispatch.gather_op and row_axes == table.ndim:  # of single elements
            rows = jnp.where(given.ids >= 0, given.ids // table.shape[-1], -1)
            codes = ops.gather(table.codes, given.ids, row_axes).astype(table.dtype)
            return [codes * ops.gather(table.scales, rows, row_axes - 1)]
        is_by_row = given.ids is not None and row_axes == table.scales.ndim
        if not is_by_row or (wanted.table and id(eqn) in self.in_floats):
            return None
        return jax.tree.leaves(coded.run(op, given, wanted, row_axes), is_coded)

    def _slice(self, eqn: Eqn, table: Value, *starts: Value) -> list[Value]:
        """Reads the same elements of the codes and of their scales."""
        scales = jnp.broadcast_to(table.scales[..., None], table.shape)
        scales = placement.like(scales, jax.typeof(table.codes))
        (codes,), (scales,) = (
            jax_internals.bind(eqn, x, *starts) for x in (table.codes, scales)
        )
        return [codes.astype(table.dtype) * scales]

    def _identity(self, eqn: Eqn, *operands: Value) -> list[Value]:
        def result(old: Value, new: jax.Array) -> Value:
            if not is_coded(old):
                return new
            aval = jax.typeof(new)
            scales = placement.sharded(
                old.scales, aval, *placement.partitions(aval)[:-1]
            )
            scales = shards.vary(scales, shards.varying_axes(new))
            return old._replace(codes=new, scales=scales)

        arrays = (x.codes if is_coded(x) else x for x in operands)
        return list(map(result, operands, jax_internals.bind(eqn, *arrays)))

    def _call(self, eqn: Eqn, *operands: Value) -> list[Value]:
        run = lambda: self.run(jaxprs.called_jaxpr(eqn), *operands)
        return joint.together(run) if eqn.primitive.name == kinds.JOINT_CALL else run()

    def _cond(self, eqn: Eqn, index: Value, *operands: Value) -> list[Value] | None:
        if eqn.params.get("branches_platforms"):
            return None
        runs = [
            functools.partial(self.run, x, *operands) for x in eqn.params["branches"]
        ]
        results = zip(*(jax.eval_shape(run) for run in runs), strict=True)
        flags = [all(map(is_coded, cases)) for cases in results]
        return jax.lax.switch(index, [lambda f=f: _kept_if(flags, f()) for f in runs])

    def _while(self, eqn: Eqn, *operands: Value) -> list[Value]:
        params, tested = eqn.params, eqn.params["cond_nconsts"]
        end = tested + params["body_nconsts"]
        test = lambda xs: self.run(params["cond_jaxpr"], *operands[:tested], *xs)[0]
        body = lambda xs: self.run(params["body_jaxpr"], *operands[tested:end], *xs)
        kept = functools.partial(_kept_if, _carries(body, operands[end:]))
        return jax.lax.while_loop(test, lambda xs: kept(body(xs)), kept(operands[end:]))

    def _scan(self, eqn: Eqn, *operands: Value) -> list[Value]:
        start, count = jaxprs.scan_arity(eqn)
        initial, stacks = operands[start:][:count], operands[start + count :]
        options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}

        def body(carry: list, slices: list) -> list[Value]:
            return self.run(eqn.params["jaxpr"], *operands[:start], *carry, *slices)

        def turn(carry: list, slices: list) -> tuple[list, list]:
            results = body(carry, slices)
            return _kept_if(flags, results[:count]), list(map(_dense, results[count:]))

        types = eqn.params["jaxpr"].in_avals[start + count :]
        blanks = lambda: [placement.like(jnp.zeros(x.shape, x.dtype), x) for x in types]
        flags = _carries(lambda carry: body(carry, blanks()), initial)
        given = _kept_if(flags, initial), list(map(_dense, stacks))
        carry, stacked = jax.lax.scan(turn, *given, **options)
        return [*carry, *stacked]

    def _shard_map(self, eqn: Eqn, *operands: Value) -> list[Value]:
        params = eqn.params
        ndims = [var.aval.ndim for var in (*eqn.invars, *eqn.outvars)]
        specs = [*params["in_specs"], *params["out_specs"]]
        # A device that held part of a row could not work out the row's scale.
        flags = [
            not any(x.partitions[n - 1 :]) for x, n in zip(specs, ndims, strict=True)
        ]
        specs = [
            Coded(x, jax.P(*x.partitions[: n - 1]), jax.P())
            for x, n in zip(specs, ndims, strict=True)
        ]
        count = len(operands)

        def packed(values: Sequence[Value], flags: Sequence[bool]) -> list[Coded]:
            return [
                x if is_coded(x) else Coded(x, None) for x in _kept_if(flags, values)
            ]

        def unpacked(values: Sequence[Coded]) -> list[Value]:
            return [x.codes if x.scales is None else x for x in values]

        def per_shard(*given: Coded) -> list[Coded]:
            inputs = map(_with_own_counter, unpacked(given))
            results = map(_with_one_counter, self.run(params["jaxpr"], *inputs))
            return packed(list(results), flags[count:])

        results = jax.shard_map(
            per_shard,
            mesh=params["mesh"],
            in_specs=tuple(specs[:count]),
            out_specs=specs[count:],
            axis_names=jaxprs.manual_axes(eqn),
            check_vma=params["check_vma"],
        )(*packed(operands, flags[:count]))
        return unpacked(results)


def _with_own_counter(x: Value) -> Value:
    """Lets the devices that hold different rows count different numbers of writes."""
    if not is_coded(x):
        return x
    return x._replace(counter=shards.vary(x.counter, shards.varying_axes(x.codes)))


def _with_one_counter(x: Value) -> Value:
    axes = is_coded(x) and tuple(sorted(shards.varying_axes(x.counter)))
    return x._replace(counter=jax.lax.pmax(x.counter, axes)) if axes else x


_EVALUATORS: dict[str, Callable] = {
    dispatch.NAME: _Pass._row_operation,
    **dict.fromkeys((*kinds.IDENTITIES, "stop_gradient"), _Pass._identity),
    **dict.fromkeys(kinds.INLINED, _Pass._call),
    **dict.fromkeys(("slice", "dynamic_slice"), _Pass._slice),
    "cond": _Pass._cond,
    "while": _Pass._while,
    "scan": _Pass._scan,
    "shard_map": _Pass._shard_map,
}
