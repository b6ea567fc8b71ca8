"""Taking a row-by-row function of tables out of a body without computing it.

A branch or a loop saves such arrays for the backward pass. Only their small inputs
leave the body, and the same equations are applied to those where they are needed.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sparse_optax._src.base import kinds
from sparse_optax._src.base.jax_internals import Aval, Eqn
from sparse_optax._src.jaxpr import recursion
from sparse_optax._src.jaxpr.rowwise import Made
from sparse_optax._src.rewrite import values
from sparse_optax._src.rewrite.dense_values import Computed, Table
from sparse_optax._src.rewrite.interpreter import Interpreter
from sparse_optax._src.rewrite.values import Uniform
from sparse_optax._src.rows import placement


class _Input(NamedTuple):
    """The next of the arrays that leave. If `spread`, it is all one element."""

    aval: Aval
    spread: Aval | None = None


class _Known(NamedTuple):
    """The next of the values that exist outside the body."""


class _Restack(NamedTuple):
    """A `Stacked`, with the positions of the steps that give its parts."""

    like: "Stacked"
    inputs: list[int]
    known: list[int]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to compute an array.

    Attributes:
        steps: Each is one of the above, or a `Made` whose operands are the positions
            of earlier steps.
        known: The values for the `_Known` steps.
    """

    steps: list[Any]
    known: list[Any]

    @classmethod
    def of(cls, value: Any, outside: Sequence[Any]) -> tuple["Recipe", list[Any]]:
        """The recipe for `value`, and the arrays that it needs from the body."""
        recipe, inputs, positions = cls([], []), list[Any](), dict[int, int]()
        is_outside = {id(x) for x in outside}
        sources = {id(x.source) for x in outside if isinstance(x, Table)}

        def add_all(parts: Sequence[Any]) -> recursion.Recursive:
            found = []
            for part in parts:
                found.append((yield (part,)))
            return found

        def add(value: Any) -> recursion.Recursive:
            if id(value) in positions:
                return positions[id(value)]
            made = getattr(value, "made", None)
            step: Any
            if isinstance(value, Uniform) and value.constant is not None:
                recipe.known.append(values.filled(value.aval, value.constant))
                step = _Known()
            elif (
                id(value) in is_outside or id(getattr(value, "source", None)) in sources
            ):
                recipe.known.append(value)
                step = _Known()
            elif isinstance(value, Stacked):
                own = yield from add_all(value.inputs)
                step = _Restack(value, own, (yield from add_all(value.recipe.known)))
            elif made and made.name in kinds.CUSTOM_DERIVATIVES:
                return (yield (made.operands[0],))
            elif made and not made.eqn.effects:
                step = made._replace(operands=(yield from add_all(made.operands)))
            else:
                spread = value.aval if isinstance(value, Uniform) else None
                inputs.append(value.scalar if spread else values.dense(value))
                step = _Input(jax.typeof(inputs[-1]), spread)
            recipe.steps.append(step)
            return positions.setdefault(id(value), len(recipe.steps) - 1)

        recursion.run(add, value)
        return recipe, inputs

    def zeros(self) -> list[jax.Array]:
        """Inputs from another branch, after which the result is never read."""
        avals = (step.aval for step in self.steps if isinstance(step, _Input))
        return [placement.like(jnp.zeros(x.shape, x.dtype), x) for x in avals]

    def follow(self, interp: Interpreter, inputs: Sequence[jax.Array]) -> Any:
        given, known, done = iter(inputs), iter(self.known), list[Any]()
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
    """What a `scan` stacks, where `recipe` gives each part from a slice of `inputs`."""

    recipe: Recipe
    inputs: list[jax.Array]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Chosen(Computed):
    """The result of a `cond`, which is `cases[index]`."""

    index: Any
    cases: list[Any]


def in_branch(value: Any, index: Any, branch: int) -> Any:
    """What `value` is inside a branch of a `cond` on `index`."""
    is_known = isinstance(value, Chosen) and value.index is index
    return value.cases[branch] if is_known else value


def chosen(interp: Interpreter, eqn: Eqn, aval: Aval, index: Any, cases: list) -> Any:
    """The result of the `cond` in `eqn`. A case is None if nothing reads it."""
    first, *others = (case for case in cases if case is not None)
    if not others:
        return first
    cases = [first if case is None else case for case in cases]
    select = lambda index, *xs: jax.lax.select_n(
        jnp.broadcast_to(index, aval.shape), *xs
    )
    jaxpr = jax.make_jaxpr(select)(eqn.invars[0].aval, *[aval] * len(cases))
    (result,) = interp.run(jaxpr, index, *cases)
    if not isinstance(result, Computed):
        return result
    return Chosen(
        result.array, interp.blamed(eqn), made=result.made, index=index, cases=cases
    )


def _restacked(
    interp: Interpreter, like: Stacked, recipe: Recipe, inputs: list
) -> Stacked:
    part = lambda inputs: values.dense(recipe.follow(interp, inputs))
    arrays = list(map(values.dense, inputs))
    array = jax.vmap(part, axis_size=like.array.shape[0])(arrays)
    return Stacked(array, like.origin, recipe=recipe, inputs=arrays)


def has_recipe(value: Any) -> bool:
    is_made = isinstance(value, Stacked) or getattr(value, "made", None) is not None
    return is_made and value.leak is None
