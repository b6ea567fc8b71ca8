"""Calls, branches and loops, whose bodies the interpreter runs in turn."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from sparse_optax._src import dtypes, jax_internals, jaxprs
from sparse_optax._src.autodiff import (
    boundaries,
    forms,
    moving,
    recipes,
    uses,
    values,
)
from sparse_optax._src.autodiff.boundaries import Exit
from sparse_optax._src.autodiff.forms import Form, Parts
from sparse_optax._src.autodiff.interpreter import Interpreter
from sparse_optax._src.autodiff.rowwise import Made
from sparse_optax._src.autodiff.selection import Selection
from sparse_optax._src.autodiff.values import (
    Bags,
    Computed,
    Narrowed,
    Repeated,
    Sparse,
    Table,
)
from sparse_optax._src.ids import MAX_ROWS
from sparse_optax._src.jax_internals import Aval, Eqn, Jaxpr
from sparse_optax._src.rows import shards


def _call(interp: Interpreter, eqn: Eqn, *operands: Any) -> list[Any] | None:
    if not (any(isinstance(x, Narrowed) for x in operands) or interp.has_work_in(eqn)):
        return None
    body = jaxprs.called_jaxpr(eqn)
    if jax_internals.is_from_jax(body):
        interp = dataclasses.replace(interp, caller=interp.blamed(eqn))
    results = interp.run(body, *_constrained(operands, eqn.params.get("in_shardings")))
    return _constrained(results, eqn.params.get("out_shardings"))


def _constrained(arrays: Sequence[Any], shardings: Sequence[Any] | None) -> list[Any]:
    """Keeps the shardings that an inlined `jit` asked for, where arrays are dense."""

    def constrain(x: Any, sharding: Any) -> Any:
        if not isinstance(sharding, jax.NamedSharding):
            return x
        if isinstance(x, Table) and not x.deferred:
            return dataclasses.replace(x, source=constrain(x.source, sharding))
        if isinstance(x, Computed | Bags | Repeated):
            return dataclasses.replace(x, array=constrain(x.array, sharding))
        if not isinstance(x, jax.Array):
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
        groups: dict[frozenset[str], dict[int, Any]] = collections.defaultdict(dict)
        for i, x in enumerate(operands):
            is_plain = isinstance(x, Computed) and not (x.made or x.leak)
            x = x.array if is_plain or isinstance(x, Bags | Repeated) else x
            if isinstance(x, jax.Array) and x.dtype != jax.float0:
                groups[shards.varying_axes(x)][i] = x
        for group in groups.values():
            for i, x in jax.lax.optimization_barrier(group).items():
                inputs[i] = x
    return interp.run(jaxprs.called_jaxpr(eqn), *inputs)


def _custom_derivative(interp: Interpreter, eqn: Eqn, *operands: Any) -> Any:
    """Lets a lookup move into the function. Its own derivative was taken already."""
    is_tracked = [interp.has_table_shape(var.aval) for var in eqn.outvars]
    is_on_the_way = any(is_tracked) and bool(interp.survey.lengths)
    if eqn.effects or not (
        is_on_the_way or any(map(values.has_quicker_rows, operands))
    ):
        return None
    if any(isinstance(x, Sparse | Narrowed) for x in operands):
        return None
    wholes = interp.run_densely(eqn, *operands)
    inner = dataclasses.replace(interp, caller=interp.blamed(eqn))
    results = inner.run(jaxprs.called_jaxpr(eqn), *operands)

    def joined(i: int, whole: Any, result: Any) -> Any:
        if is_tracked[i]:
            return dataclasses.replace(whole, made=Made(eqn, [result], i))
        if not dtypes.is_inexact(eqn.outvars[i].aval.dtype):
            return values.dense(result)
        return moving.with_derivative_of(values.dense(result), whole)

    return list(map(joined, itertools.count(), wholes, results))


def _is_sparse(value: Any) -> bool:
    return isinstance(value, Sparse) or values.is_zero(value)


def _as_sparse(value: Any, exit: Exit) -> Sparse:
    return value if isinstance(value, Sparse) else values.no_rows(exit.aval)


def _common_result(exit: Exit, results: Sequence[Any], operands: Sequence[Any]) -> Any:
    """What one result of a `cond` is, given what each branch makes it.

    That is a value which is known without running it, the form of a sparse result,
    the recipe for what one branch saves for the backward pass, or None.
    """
    if not exit.interp.has_table_shape(exit.aval):
        return None
    may_be_sparse = exit.interp.may_be_sparse(exit.aval)
    if may_be_sparse and all(map(values.is_zero, results)):
        return values.filled(exit.aval, 0)
    if may_be_sparse and all(map(_is_sparse, results)):
        found = (forms.form_of(_as_sparse(x, exit), exit.aval) for x in results)
        form = functools.reduce(forms.covering, found)
        return None if form.count is None else form
    # A table that a branch saves for the backward pass would be copied.
    first, *others = [x for x in results if not getattr(x, "is_junk", False)] or [None]
    is_passed_on = isinstance(first, Table | Computed) and any(
        first is x for x in operands
    )
    if is_passed_on and all(x is first for x in others):
        return first
    if getattr(first, "made", None) and not others:
        return recipes.Recipe.of(first, operands)[0]
    return None


def _cond(interp: Interpreter, eqn: Eqn, index: Any, *operands: Any) -> Any:
    # Some branches of `platform_dependent` cannot be lowered, as a switch would.
    if eqn.params.get("branches_platforms") or not interp.has_work_in(eqn):
        return None
    branches, exits = eqn.params["branches"], boundaries.exits(interp, eqn)
    kinds: list[Any] = [None] * len(exits)
    if any(interp.has_table_shape(exit.aval) for exit in exits):

        def survey() -> None:
            results = zip(*(interp.run(b, *operands) for b in branches), strict=True)
            for i, result in enumerate(results):
                kinds[i] = _common_result(exits[i], result, operands)

        jax.eval_shape(survey)

    def send(exit: Exit, kind: Any, value: Any) -> Any:
        if isinstance(kind, recipes.Recipe):
            is_junk = getattr(value, "is_junk", False)
            return kind.zeros() if is_junk else recipes.Recipe.of(value, operands)[1]
        if not isinstance(kind, Form):
            return exit.send_array(value) if kind is None else None
        exit.send_rows(rows := _as_sparse(value, exit))
        return forms.take_apart(rows, exit.aval, kind)

    def receive(exit: Exit, kind: Any, result: Any) -> Any:
        if isinstance(kind, recipes.Recipe):
            return kind.follow(interp, result)
        if not isinstance(kind, Form):
            return exit.receive_array(result) if kind is None else kind
        return exit.receive_rows(result, unique=kind.unique)

    def run(branch: Jaxpr) -> list[Any]:
        return list(map(send, exits, kinds, interp.run(branch, *operands)))

    runs = [functools.partial(run, branch) for branch in branches]
    return list(map(receive, exits, kinds, jax.lax.switch(values.dense(index), runs)))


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
        if interp.may_be_sparse(eqn.outvars[i].aval)
        and _is_sparse(start)
        and uses.carry_only_sums(eqn, i)
    }

    def survey() -> None:
        _run_scan(interp, eqn, operands, sums)

    if sums:
        jax.eval_shape(survey)
    return _run_scan(interp, eqn, operands, sums)


def _run_scan(
    interp: Interpreter, eqn: Eqn, operands: Sequence[Any], sums: set[int]
) -> list[Any]:
    """Runs `eqn` with the carries in `sums` stacked.

    Those whose terms turn out to be dense are removed from `sums`. The results
    are then wrong, and the caller must run it again.
    """
    num_consts, num_carries = jaxprs.scan_arity(eqn)
    consts, rest = operands[:num_consts], operands[num_consts:]
    initial, exits = rest[:num_carries], boundaries.exits(interp, eqn)
    stacked = frozenset(sums)
    carried = [i for i in range(num_carries) if i not in stacked]

    xs, length = rest[num_carries:], eqn.params["length"]
    # A stack of tables stays whole, and the body looks up its own part.
    stacks = {
        i: var.aval
        for i, var in enumerate(eqn.invars[num_consts + num_carries :])
        if isinstance(xs[i], Table | Computed | Sparse)
        and not getattr(xs[i], "leak", None)
        and not interp.survey.lengths.isdisjoint(var.aval.shape[1:])
    }

    def body(carry: dict[int, Any], given: tuple[Any, dict]) -> tuple[dict, Any]:
        step, slices = given[0], dict(given[1])
        for i, aval in stacks.items():
            jaxpr = jax.make_jaxpr(_part_of_stack)(aval, step)
            (slices[i],) = interp.run(jaxpr, xs[i], step)
        inputs = [
            _carry_in(start, carry[i])
            if i in carry
            else values.filled(exits[i].aval, 0)
            for i, start in enumerate(initial)
        ]
        results = interp.run(
            eqn.params["jaxpr"], *consts, *inputs, *(slices[i] for i in range(len(xs)))
        )
        terms = {}
        for i in stacked:
            if isinstance(rows := results[i], Sparse):
                exits[i].send_rows(rows)
                terms[i] = Parts(rows.values, rows.ids, rows.known.pooled), rows.stamp
            elif not values.is_zero(rows):
                sums.discard(i)
        carry = {i: exits[i].send_array(results[i]) for i in carried}
        ys = list(map(send, exits[num_carries:], results[num_carries:]))
        return carry, (terms, ys)

    def send(exit: Exit, value: Any) -> Parts:
        is_part = isinstance(value, Sparse) and value.stamp is None
        if not (is_part and interp.may_be_sparse(exit.aval) and _fits_ids(exit.aval)):
            return Parts(exit.send_array(value))
        exit.send_rows(value)
        return Parts(value.values, value.ids)

    def receive(exit: Exit, parts: Parts) -> Any:
        if parts.ids is None:
            return exit.receive_array(parts.values)
        rows = exit.receive_rows(
            jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), parts)
        )
        axes = tuple(1 + axis for axis in rows.axes)
        own = Selection(exit.aval.shape, axes, rows.ids).indices()
        steps = jax.lax.broadcasted_iota(jnp.int32, parts.ids.shape, 0).ravel()
        listed = Selection.at(exit.aval.shape, {0: steps} | own)
        return dataclasses.replace(rows, ids=listed.ids, axes=listed.axes)

    sliced = [i for i in range(len(xs)) if i not in stacks]
    arrays = boundaries.arrays(interp, eqn, [xs[i] for i in sliced])

    carry, (terms, ys) = jax.lax.scan(
        body,
        {i: exits[i].send_array(initial[i]) for i in carried},
        (
            jnp.arange(length) if stacks else None,
            dict(zip(sliced, arrays, strict=True)),
        ),
        **{name: eqn.params[name] for name in ("length", "reverse", "unroll")},
    )

    def final(i: int) -> Any:
        if i in carry:
            return exits[i].receive_array(carry[i])
        if i not in terms:
            return initial[i]
        stacked, stamps = terms[i]
        parts = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), stacked)._replace(
            stamp=None if stamps is None else stamps.max(initial=0)
        )
        rows = exits[i].receive_rows(
            parts._replace(pooled=None) if parts.ids.size == 0 else parts
        )
        if values.is_zero(initial[i]):
            return rows
        total = values.sum_of(rows.aval, initial[i], rows)
        if total is None:
            leak = interp.new_leak(rows, interp.blamed(eqn))
            return interp.computed(
                initial[i].dense() + rows.dense(), rows.aval, eqn, leak
            )
        return total

    return [*map(final, range(num_carries)), *map(receive, exits[num_carries:], ys)]


def _part_of_stack(stack: jax.Array, step: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(stack, step, keepdims=False)


def _fits_ids(aval: Aval) -> bool:
    return (
        isinstance(aval.size, int) and aval.size // max(aval.shape[-1], 1) <= MAX_ROWS
    )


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


EVALUATORS = {
    **dict.fromkeys(jaxprs.CALLS, _call),
    **dict.fromkeys(jaxprs.CHECKPOINTS, _checkpoint),
    **dict.fromkeys(jaxprs.CUSTOM_DERIVATIVES, _custom_derivative),
    "cond": _cond,
    "scan": _scan,
    "while": _while,
}
