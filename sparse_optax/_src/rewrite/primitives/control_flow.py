"""Evaluators for calls and branches, which interpret the jaxprs inside them."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax

from sparse_optax._src.base import dtypes, jax_internals, jaxprs, kinds
from sparse_optax._src.base.aliases import PyTree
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
from sparse_optax._src.rewrite.interpreter import Interpreter, Results
from sparse_optax._src.rewrite.values import Sparse, Uniform, Value
from sparse_optax._src.rows import dispatch, shards

# How a result leaves a `cond`. A `Value`: it exists outside, so no branch returns it.
# A `Form`: each branch returns the `Parts` of a sparse array. A list of recipes: each
# branch returns the inputs of its own `Recipe`. None: each returns a dense array.
_Plan: TypeAlias = Value | Form | list[recipes.Recipe | None] | None


def _call(interp: Interpreter, eqn: Eqn, *operands: Value) -> Results:
    if not (any(isinstance(x, Narrowed) for x in operands) or interp.has_work_in(eqn)):
        return None
    body = jaxprs.called_jaxpr(eqn)
    if jax_internals.is_from_jax(body):
        interp = interp.inlining(eqn)
    results = interp.run(body, *_constrained(operands, eqn.params.get("in_shardings")))
    return _constrained(results, eqn.params.get("out_shardings"))


def _constrained(arrays: Sequence[Value], shardings: Sequence | None) -> list[Value]:

    def constrain(x: Any, sharding: object) -> Any:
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


def _checkpoint(interp: Interpreter, eqn: Eqn, *operands: Value) -> Results:
    if not interp.has_work_in(eqn):
        return None
    inputs = list(operands)
    if eqn.params.get("differentiated") and eqn.params.get("prevent_cse"):
        # Inlining the `checkpoint` drops its barrier, so add one, or XLA would keep
        # the forward values instead of recomputing them. A barrier's operands must
        # vary over the same `shard_map` axes, so each set of axes gets its own.
        groups: dict[frozenset[str], dict] = collections.defaultdict(dict)
        for i, x in enumerate(operands):
            if isinstance(x, Computed) and (x.made or x.leak):
                continue
            x = x.array if isinstance(x, Computed | Annotated) else x
            if isinstance(x, jax.Array) and x.dtype != jax.float0:
                groups[shards.varying_axes(x)][i] = x
        for group in groups.values():
            for i, x in jax.lax.optimization_barrier(group).items():
                inputs[i] = x
    return interp.run(jaxprs.called_jaxpr(eqn), *inputs)


def _custom_derivative(interp: Interpreter, eqn: Eqn, *operands: Value) -> Results:
    """Makes a lookup in a `custom_jvp` or `custom_vjp` result compute just its rows."""
    is_tracked = [interp.has_table_shape(var.aval) for var in eqn.outvars]
    is_on_the_way = any(is_tracked) and bool(interp.survey.lengths)
    body = jaxprs.called_jaxpr(eqn)
    # Inline our `lookup`, so that it casts only the rows it reads, not the whole table.
    has_table = any(isinstance(x, Table) for x in operands)
    is_lookup = has_table and any(map(dispatch.traced, body.eqns))
    has_quicker_rows = any(map(dense_values.has_quicker_rows, operands))
    if eqn.effects or not (is_on_the_way or is_lookup or has_quicker_rows):
        return None
    if any(isinstance(x, Sparse | Narrowed) for x in operands):
        return None
    wholes = interp.run_densely(eqn, *operands)
    results = interp.inlining(eqn).run(body, *operands)

    def joined(i: int, whole: Any, result: Value) -> Value:
        if is_tracked[i]:
            return dataclasses.replace(whole, made=Made(eqn, [result], i))
        if not dtypes.is_inexact(eqn.outvars[i].aval.dtype):
            return values.dense(result)
        return moving.with_derivative_of(values.dense(result), whole)

    return list(map(joined, itertools.count(), wholes, results))


def _as_sparse(value: Value, exit: Exit) -> Sparse:
    return value if isinstance(value, Sparse) else values.no_rows(exit.aval)


def _plan(exit: Exit, results: Sequence[Value], outside: Sequence[Value]) -> _Plan:
    """Chooses how a result leaves a `cond`, given its value in each branch."""
    if not exit.interp.has_table_shape(exit.aval):
        return None
    may_be_sparse = exit.interp.may_be_sparse(exit.aval)
    if may_be_sparse and all(map(values.is_zero, results)):
        return values.filled(exit.aval, 0)
    if may_be_sparse and all(map(values.is_sparse, results)):
        found = (forms.form_of(_as_sparse(x, exit), exit.aval) for x in results)
        form = functools.reduce(forms.covering, found)
        return None if form.count is None else form
    is_junk = lambda x: isinstance(x, Uniform) and x.is_junk
    is_given = lambda x: any(x is y for y in outside)
    if not (used := [x for x in results if not is_junk(x)]):
        return None
    # If the branches just hand back an operand, use it directly, or XLA would copy it.
    is_same = all(x is used[0] for x in used)
    if is_same and isinstance(used[0], Table | Computed) and is_given(used[0]):
        return used[0]
    # A `Recipe` repeats every branch's work outside the `cond`. That is cheap only if
    # the result is looked up later, so that the work runs on the looked-up rows alone.
    if exit.interp.survey.lengths.isdisjoint(exit.aval.shape):
        return None
    is_given_table = lambda x: isinstance(x, Table) and is_given(x)
    if all(recipes.has_recipe(x) or is_given_table(x) for x in used):
        recipe_of = lambda x: recipes.Recipe.of(x, outside)[0]
        return [None if is_junk(x) else recipe_of(x) for x in results]
    return None


def _cond(interp: Interpreter, eqn: Eqn, index: Value, *operands: Value) -> Results:
    # Skip `platform_dependent`: `lax.switch` would lower other platforms' branches too.
    if eqn.params.get("branches_platforms") or not interp.has_work_in(eqn):
        return None
    branches, exits = eqn.params["branches"], boundaries.exits(interp, eqn)
    plans: list[_Plan] = [None] * len(exits)
    numbers = range(len(branches))
    inputs = [[recipes.in_branch(x, index, i) for x in operands] for i in numbers]
    outside = [*operands, *itertools.chain(*inputs)]

    def interpret(i: int) -> list[Value]:
        return interp.run(branches[i], *inputs[i])

    def make_plans() -> None:
        results = zip(*map(interpret, numbers), strict=True)
        plans[:] = map(_plan, exits, results, itertools.repeat(outside))

    if any(interp.has_table_shape(exit.aval) for exit in exits):
        jax.eval_shape(make_plans)

    def send(branch: int, exit: Exit, plan: _Plan, value: Value) -> PyTree:
        if isinstance(plan, list):
            own = lambda: recipes.Recipe.of(value, outside)[1]
            inputs_of = lambda i, recipe: own() if i == branch else recipe.zeros()
            return [x and inputs_of(i, x) for i, x in enumerate(plan)]
        if not isinstance(plan, Form):
            return exit.send_array(value) if plan is None else None
        exit.send_rows(rows := _as_sparse(value, exit))
        return forms.take_apart(rows, exit.aval, plan)

    def receive(exit: Exit, plan: _Plan, result: PyTree) -> Value:
        if isinstance(plan, list):
            pairs = zip(plan, result, strict=True)
            cases = [recipe and recipe.follow(interp, own) for recipe, own in pairs]
            return recipes.chosen(interp, eqn, exit.aval, index, cases)
        if not isinstance(plan, Form):
            return exit.receive_array(result) if plan is None else plan
        return exit.receive_rows(result, unique=plan.unique)

    def run(i: int) -> list[PyTree]:
        return list(map(functools.partial(send, i), exits, plans, interpret(i)))

    runs = [functools.partial(run, i) for i in numbers]
    return list(map(receive, exits, plans, jax.lax.switch(values.dense(index), runs)))


EVALUATORS = {
    **dict.fromkeys(kinds.CALLS, _call),
    **dict.fromkeys(kinds.CHECKPOINTS, _checkpoint),
    **dict.fromkeys(kinds.CUSTOM_DERIVATIVES, _custom_derivative),
    "cond": _cond,
}
