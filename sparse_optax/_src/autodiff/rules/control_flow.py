"""Calls, branches and loops, whose bodies the interpreter runs in turn."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax

from sparse_optax._src.autodiff import (
    accumulators,
    boundaries,
    jaxprs,
    placement,
    values,
)
from sparse_optax._src.autodiff.boundaries import Exit
from sparse_optax._src.autodiff.interpreter import Interpreter
from sparse_optax._src.autodiff.jaxprs import Eqn, Jaxpr
from sparse_optax._src.autodiff.rules import arithmetic
from sparse_optax._src.autodiff.values import Bags, Repeated, Rows, Table
from sparse_optax._src.rows import shards


def _call(interp: Interpreter, eqn: Eqn, *operands: Any) -> list[Any] | None:
    if not interp.has_work_in(eqn):
        return None
    body = jaxprs.called_jaxpr(eqn)
    if jaxprs.is_from_jax(body):
        interp = dataclasses.replace(interp, caller=interp.blamed(eqn))
    results = interp.run(body, *_constrained(operands, eqn.params.get("in_shardings")))
    return _constrained(results, eqn.params.get("out_shardings"))


def _constrained(arrays: Sequence[Any], shardings: Sequence[Any] | None) -> list[Any]:
    """Keeps the shardings that an inlined `jit` asked for, where arrays are dense."""

    def constrain(x: Any, sharding: Any) -> Any:
        if not isinstance(sharding, jax.NamedSharding) or not isinstance(x, jax.Array):
            return x
        if sharding.mesh.explicit_axes:
            return jax.reshard(x, sharding)
        return jax.lax.with_sharding_constraint(x, sharding)

    return list(map(constrain, arrays, shardings)) if shardings else list(arrays)


def _checkpoint(interp: Interpreter, eqn: Eqn, *operands: Any) -> list[Any] | None:
    if not interp.has_work_in(eqn):
        return None
    inputs = list(operands)
    if eqn.params.get("differentiated") and eqn.params.get("prevent_cse"):
        # As JAX does, or XLA would keep the forward pass instead of redoing it.
        # A barrier makes its operands vary alike, hence the groups.
        groups = collections.defaultdict(dict)
        for i, x in enumerate(operands):
            x = x.array if isinstance(x, Bags | Repeated) else x
            if isinstance(x, jax.Array) and x.dtype != jax.float0:
                groups[shards.varying_axes(x)][i] = x
        for group in groups.values():
            for i, x in jax.lax.optimization_barrier(group).items():
                inputs[i] = x
    return interp.run(jaxprs.called_jaxpr(eqn), *inputs)


def _entry_count(value: Any) -> int | None:
    """How many entries `value` has as `Rows`: -1 for plain zeros, None if dense."""
    if isinstance(value, Rows):
        return value.ids.size
    return -1 if values.is_zero(value) else None


def _cond(interp: Interpreter, eqn: Eqn, index: Any, *operands: Any) -> Any:
    # Some branches of `platform_dependent` cannot be lowered, as a switch would.
    if eqn.params.get("branches_platforms") or not interp.has_work_in(eqn):
        return None
    branches, exits = eqn.params["branches"], boundaries.exits(interp, eqn)
    counts: list[list[Any]] = [[] for _ in exits]

    def survey(branch: Jaxpr) -> None:
        for seen, result in zip(counts, interp.run(branch, *operands), strict=True):
            seen.append(_entry_count(result))

    if any(interp.may_be_sparse(exit.aval) for exit in exits):
        for branch in branches:
            jax.eval_shape(functools.partial(survey, branch))
    sizes = [
        max(seen) if interp.may_be_sparse(exit.aval) and None not in seen else None
        for exit, seen in zip(exits, counts, strict=True)
    ]

    def send(exit: Exit, size: int | None, value: Any) -> Any:
        if size is None:
            return exit.send_array(value)
        if size < 0:
            return None
        is_rows = isinstance(value, Rows)
        rows = value.padded(size) if is_rows else values.no_rows(exit.aval, size)
        exit.send_rows(rows)
        ids = placement.varying(rows.ids, exit.aval.manual_axis_type.varying)
        return ids, placement.like_rows_of(rows.values, exit.aval)

    def receive(exit: Exit, size: int | None, result: Any) -> Any:
        if size is None:
            return exit.receive_array(result)
        if size < 0:
            return values.filled(exit.aval, 0)
        return exit.receive_rows(*result, keeps_unique=True)

    def run(branch: Jaxpr) -> list[Any]:
        return list(map(send, exits, sizes, interp.run(branch, *operands)))

    runs = [functools.partial(run, branch) for branch in branches]
    return list(map(receive, exits, sizes, jax.lax.switch(values.dense(index), runs)))


def _carry_in(initial: Any, array: Any) -> Any:
    """What a loop's body may assume of a carry that started as `initial`."""
    return Table(array, initial.name) if isinstance(initial, Table) else array


def _scan(interp: Interpreter, eqn: Eqn, *operands: Any) -> list[Any] | None:
    """Turns each carry that only sums up rows into a stack of those rows."""
    if not interp.has_work_in(eqn):
        return None
    num_consts, num_carries = jaxprs.scan_arity(eqn)
    initial = operands[num_consts : num_consts + num_carries]
    sums = {
        i
        for i, start in enumerate(initial)
        if interp.may_be_sparse(eqn.outvars[i].aval) and _entry_count(start) is not None
    }
    sums = {i for i in sums if accumulators.carry_only_sums(eqn, i)} if sums else sums
    if sums:
        jax.eval_shape(lambda: _run_scan(interp, eqn, operands, sums) and None)
    return _run_scan(interp, eqn, operands, sums)


def _run_scan(
    interp: Interpreter, eqn: Eqn, operands: Sequence[Any], sums: set[int]
) -> list[Any]:
    """Runs `eqn` with the carries in `sums` stacked.

    Those whose terms turn out to be dense are removed from `sums`, and then the
    results are void.
    """
    num_consts, num_carries = jaxprs.scan_arity(eqn)
    consts, rest = operands[:num_consts], operands[num_consts:]
    initial, exits = rest[:num_carries], boundaries.exits(interp, eqn)
    stacked = frozenset(sums)
    carried = [i for i in range(num_carries) if i not in stacked]

    def body(carry: dict[int, Any], slices: list[Any]) -> tuple:
        inputs = [
            _carry_in(start, carry[i])
            if i in carry
            else values.filled(exits[i].aval, 0)
            for i, start in enumerate(initial)
        ]
        results = interp.run(eqn.params["jaxpr"], *consts, *inputs, *slices)
        terms = {}
        for i in stacked:
            if isinstance(rows := results[i], Rows):
                exits[i].send_rows(rows)
                terms[i] = rows.ids, rows.values, rows.known.pooled
            elif not values.is_zero(rows):
                sums.discard(i)
        carry = {i: exits[i].send_array(results[i]) for i in carried}
        ys = list(map(Exit.send_array, exits[num_carries:], results[num_carries:]))
        return carry, (terms, ys)

    for x in rest[num_carries:]:
        interp.leak_of(x, eqn)
    carry, (terms, ys) = jax.lax.scan(
        body,
        {i: exits[i].send_array(initial[i]) for i in carried},
        [values.dense(x) for x in rest[num_carries:]],
        **{name: eqn.params[name] for name in ("length", "reverse", "unroll")},
    )

    def final(i: int) -> Any:
        if i in carry:
            return exits[i].receive_array(carry[i])
        if i not in terms:
            return initial[i]
        ids, entries, pooled = jax.tree.map(
            lambda x: jax.lax.collapse(x, 0, 2), terms[i]
        )
        rows = exits[i].receive_rows(ids, entries, pooled=pooled if ids.size else None)
        if values.is_zero(initial[i]):
            return rows
        return arithmetic.concatenate(rows.aval, initial[i], rows)

    stacks = map(Exit.receive_array, exits[num_carries:], ys)
    return [*map(final, range(num_carries)), *stacks]


def _while(interp: Interpreter, eqn: Eqn, *operands: Any) -> list[Any] | None:
    if not interp.has_work_in(eqn):
        return None
    params, exits = eqn.params, boundaries.exits(interp, eqn)
    if params["cond_jaxpr"].out_avals[0].ndim:  # batched, which `while_loop` refuses
        return None
    split = params["cond_nconsts"]
    start = split + params["body_nconsts"]

    def run(jaxpr: Jaxpr, consts: Sequence[Any], carry: list[Any]) -> list[Any]:
        return interp.run(jaxpr, *consts, *map(_carry_in, operands[start:], carry))

    def goes_on(carry: list[Any]) -> Any:
        return values.dense(run(params["cond_jaxpr"], operands[:split], carry)[0])

    def body(carry: list[Any]) -> list[Any]:
        results = run(params["body_jaxpr"], operands[split:start], carry)
        return list(map(Exit.send_array, exits, results))

    initial = list(map(Exit.send_array, exits, operands[start:]))
    final = jax.lax.while_loop(goes_on, body, initial)
    return list(map(Exit.receive_array, exits, final))


RULES = {
    **dict.fromkeys(jaxprs.CALLS, _call),
    **dict.fromkeys(jaxprs.CHECKPOINTS, _checkpoint),
    "cond": _cond,
    "scan": _scan,
    "while": _while,
}
