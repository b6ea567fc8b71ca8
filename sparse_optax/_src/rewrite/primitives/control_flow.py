"""Calls and branches, whose bodies the interpreter runs in turn."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax

from sparse_optax._src.base import dtypes, jax_internals, jaxprs
from sparse_optax._src.base import kinds as kinds_lib
from sparse_optax._src.base.jax_internals import Eqn
from sparse_optax._src.jaxpr.rowwise import Made
from sparse_optax._src.rewrite import (
    boundaries,
    dense_values,
    forms,
    moving,
    recipes,
    values,
)
from sparse_optax._src.rewrite.boundaries import Exit
from sparse_optax._src.rewrite.dense_values import Annotated, Computed, Narrowed, Table
from sparse_optax._src.rewrite.forms import Form
from sparse_optax._src.rewrite.interpreter import Interpreter
from sparse_optax._src.rewrite.values import Sparse
from sparse_optax._src.rows import dispatch, shards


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
        if isinstance(x, Computed | Annotated):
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
            x = x.array if is_plain or isinstance(x, Annotated) else x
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
    # A lookup of ours must be outside the call to see a cast that came before `grad`.
    is_lookup = any(isinstance(x, Table) for x in operands) and any(
        map(dispatch.traced, jaxprs.called_jaxpr(eqn).eqns)
    )
    has_quicker_rows = any(map(dense_values.has_quicker_rows, operands))
    if eqn.effects or not (is_on_the_way or is_lookup or has_quicker_rows):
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


def _as_sparse(value: Any, exit: Exit) -> Sparse:
    return value if isinstance(value, Sparse) else values.no_rows(exit.aval)


def _common_result(exit: Exit, results: Sequence[Any], operands: Sequence[Any]) -> Any:
    """What one result of a `cond` is, given what each branch makes it.

    That is a value which is known without running it, the form of a sparse result,
    the recipe of each branch that computes it from tables, or None.
    """
    if not exit.interp.has_table_shape(exit.aval):
        return None
    may_be_sparse = exit.interp.may_be_sparse(exit.aval)
    if may_be_sparse and all(map(values.is_zero, results)):
        return values.filled(exit.aval, 0)
    if may_be_sparse and all(map(values.is_sparse, results)):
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
    is_junk = [getattr(x, "is_junk", False) for x in results]
    # Computed outside, every branch's work is done. That is free if only rows are read.
    may_recompute = not exit.interp.survey.lengths.isdisjoint(exit.aval.shape)
    is_given = lambda x: isinstance(x, Table) and any(x is y for y in operands)
    is_movable = lambda x: recipes.has_recipe(x) or is_given(x)
    pairs = list(zip(results, is_junk, strict=True))
    if (
        may_recompute
        and not all(is_junk)
        and all(junk or is_movable(x) for x, junk in pairs)
    ):
        return [
            None if junk else recipes.Recipe.of(x, operands)[0] for x, junk in pairs
        ]
    return None


def _cond(interp: Interpreter, eqn: Eqn, index: Any, *operands: Any) -> Any:
    # Some branches of `platform_dependent` cannot be lowered, as a switch would.
    if eqn.params.get("branches_platforms") or not interp.has_work_in(eqn):
        return None
    branches, exits = eqn.params["branches"], boundaries.exits(interp, eqn)
    kinds: list[Any] = [None] * len(exits)
    inputs = [
        [recipes.in_branch(x, index, i) for x in operands] for i in range(len(branches))
    ]
    outside = [*operands, *itertools.chain(*inputs)]

    def interpret(i: int) -> list[Any]:
        return interp.run(branches[i], *inputs[i])

    def find_kinds() -> None:
        results = zip(*map(interpret, range(len(branches))), strict=True)
        kinds[:] = map(_common_result, exits, results, itertools.repeat(outside))

    if any(interp.has_table_shape(exit.aval) for exit in exits):
        jax.eval_shape(find_kinds)

    def send(branch: int, exit: Exit, kind: Any, value: Any) -> Any:
        if isinstance(kind, list):
            own = lambda: recipes.Recipe.of(value, outside)[1]
            return [
                x and (own() if i == branch else x.zeros()) for i, x in enumerate(kind)
            ]
        if not isinstance(kind, Form):
            return exit.send_array(value) if kind is None else None
        exit.send_rows(rows := _as_sparse(value, exit))
        return forms.take_apart(rows, exit.aval, kind)

    def receive(exit: Exit, kind: Any, result: Any) -> Any:
        if isinstance(kind, list):
            cases = [
                x and x.follow(interp, own) for x, own in zip(kind, result, strict=True)
            ]
            return recipes.chosen(interp, eqn, exit.aval, index, cases)
        if not isinstance(kind, Form):
            return exit.receive_array(result) if kind is None else kind
        return exit.receive_rows(result, unique=kind.unique)

    def run(i: int) -> list[Any]:
        return list(map(functools.partial(send, i), exits, kinds, interpret(i)))

    runs = [functools.partial(run, i) for i in range(len(branches))]
    return list(map(receive, exits, kinds, jax.lax.switch(values.dense(index), runs)))


EVALUATORS = {
    **dict.fromkeys(kinds_lib.CALLS, _call),
    **dict.fromkeys(kinds_lib.CHECKPOINTS, _checkpoint),
    **dict.fromkeys(kinds_lib.CUSTOM_DERIVATIVES, _custom_derivative),
    "cond": _cond,
}
