"""Recomputing a table-sized array outside the loop or branch that made it.

A body may return `f(table, x)` for the backward pass, which reads only a few rows of
it. So the body returns the small `x` instead, and a `Recipe` repeats the equations of
`f` outside, where lookups can move before them.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from sparse_optax._src.base import kinds
from sparse_optax._src.base.jax_internals import Aval, Eqn
from sparse_optax._src.jaxpr import recursion
from sparse_optax._src.jaxpr.rowwise import Made
from sparse_optax._src.rewrite import values
from sparse_optax._src.rewrite.dense_values import Computed, Table
from sparse_optax._src.rewrite.interpreter import Interpreter
from sparse_optax._src.rewrite.values import Uniform, Value
from sparse_optax._src.rows import placement


class _Input(NamedTuple):
    """A step of a `Recipe` that takes the next array that the loop or branch returned.

    If `spread` is set, the array is a scalar, to be broadcast to the type `spread`.
    """

    aval: Aval
    spread: Aval | None = None


class _Known(NamedTuple):
    """A recipe step whose value is the next item of `Recipe.known`."""


class _Restack(NamedTuple):
    """A recipe step that rebuilds a `Stacked`. Its lists index the earlier steps."""

    like: "Stacked"
    inputs: list[int]
    known: list[int]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The steps that recompute, outside a loop or branch, an array made inside it.

    Attributes:
        steps: The last one gives the array. A `Made`'s operands index earlier steps.
        known: The constants and the values from outside the body that the steps use.
    """

    steps: list[_Input | _Known | _Restack | Made]
    known: list[Value]

    @classmethod
    def of(cls, value: Value, outside: Sequence[Value]) -> tuple[Self, list[jax.Array]]:
        """Returns a recipe for `value`, and the arrays that the body must output."""
        recipe, inputs, positions = cls([], []), list[jax.Array](), dict[int, int]()
        is_outside = {id(x) for x in outside}
        sources = {id(x.source) for x in outside if isinstance(x, Table)}

        def add_all(parts: Sequence[Value]) -> recursion.Recursive:
            found = []
            for part in parts:
                found.append((yield (part,)))
            return found

        def add(value: Value) -> recursion.Recursive:
            if id(value) in positions:
                return positions[id(value)]
            made = getattr(value, "made", None)
            is_table_outside = isinstance(value, Table) and id(value.source) in sources
            step: _Input | _Known | _Restack | Made = _Known()
            if isinstance(value, Uniform) and value.constant is not None:
                recipe.known.append(values.filled(value.aval, value.constant))
            elif id(value) in is_outside or is_table_outside:
                recipe.known.append(value)
            elif isinstance(value, Stacked):
                own = yield from add_all(value.inputs)
                step = _Restack(value, own, (yield from add_all(value.recipe.known)))
            elif made and made.name in kinds.CUSTOM_DERIVATIVES:
                return (yield (made.operands[0],))
            elif made and not made.eqn.effects:
                step = made._replace(operands=(yield from add_all(made.operands)))
            elif isinstance(value, Uniform):
                inputs.append(value.scalar)
                step = _Input(jax.typeof(value.scalar), value.aval)
            else:
                inputs.append(values.dense(value))
                step = _Input(jax.typeof(inputs[-1]))
            recipe.steps.append(step)
            return positions.setdefault(id(value), len(recipe.steps) - 1)

        recursion.run(add, value)
        return recipe, inputs

    def zeros(self) -> list[jax.Array]:
        """Returns zeros that other `cond` branches output in place of the inputs."""
        avals = (step.aval for step in self.steps if isinstance(step, _Input))
        return [placement.like(jnp.zeros(x.shape, x.dtype), x) for x in avals]

    def follow(self, interp: Interpreter, inputs: Sequence[jax.Array]) -> Value:
        given, known, done = iter(inputs), iter(self.known), list[Value]()
        at = lambda positions: [done[position] for position in positions]
        for step in self.steps:
            match step:
                case _Input(spread=spread):
                    done.append(Uniform(spread, next(given)) if spread else next(given))
                case _Known():
                    done.append(next(known))
                case _Restack(like):
                    recipe = Recipe(like.recipe.steps, at(step.known))
                    done.append(_restacked(interp, like, recipe, at(step.inputs)))
                case Made(eqn, operands, result):
                    done.append(interp.run_densely(eqn, *at(operands))[result])
        return done[-1]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Stacked(Computed):
    """A `scan`'s stacked result. `recipe` makes slice `i` from each input's slice."""

    recipe: Recipe
    inputs: list[jax.Array]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Chosen(Computed):
    """The result of a `cond`, which is `cases[index]`."""

    index: Value
    cases: list[Value]


def in_branch(value: Value, index: Value, branch: int) -> Value:
    """If `value` came from a `cond` on this `index`, returns its case for `branch`."""
    if isinstance(value, Chosen) and value.index is index:
        return value.cases[branch]
    return value


def chosen(
    interp: Interpreter, eqn: Eqn, aval: Aval, index: Value, cases: list
) -> Value:
    """Returns `cases[index]`. A None in `cases` is a value that nothing will read."""
    first, *others = (case for case in cases if case is not None)
    if not others:
        return first
    cases = [first if case is None else case for case in cases]
    select = lambda i, *xs: jax.lax.select_n(jnp.broadcast_to(i, aval.shape), *xs)
    jaxpr = jax.make_jaxpr(select)(eqn.invars[0].aval, *[aval] * len(cases))
    (result,) = interp.run(jaxpr, index, *cases)
    if not isinstance(result, Computed):
        return result
    origin = interp.blamed(eqn)
    return Chosen(result.array, origin, made=result.made, index=index, cases=cases)


def _restacked(
    interp: Interpreter, like: Stacked, recipe: Recipe, inputs: list
) -> Stacked:
    part = lambda inputs: values.dense(recipe.follow(interp, inputs))
    arrays = list(map(values.dense, inputs))
    array = jax.vmap(part, axis_size=like.array.shape[0])(arrays)
    return Stacked(array, like.origin, recipe=recipe, inputs=arrays)


def has_recipe(value: Value) -> bool:
    """Whether `value` can be recomputed and holds no gradient that turned dense."""
    if not isinstance(value, Computed) or value.leak:
        return False
    return isinstance(value, Stacked) or value.made is not None
