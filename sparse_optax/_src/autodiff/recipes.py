"""Taking a row-by-row function of tables out of a branch without computing it.

A branch saves such arrays for the backward pass. Only its small inputs leave the
branch, and the same equations are applied to them outside.
"""

import dataclasses
from collections.abc import Generator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from sparse_optax._src import jaxprs
from sparse_optax._src.autodiff import placement, recursion, values
from sparse_optax._src.autodiff.interpreter import Interpreter
from sparse_optax._src.autodiff.rowwise import Made
from sparse_optax._src.autodiff.values import Table, Uniform
from sparse_optax._src.jax_internals import Aval


@dataclasses.dataclass(frozen=True)
class _Input:
    """The next of the arrays that leave. If `spread`, it is all one element."""

    aval: Aval
    spread: Aval | None = None


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to compute an array.

    Attributes:
        steps: Each is a value from outside the branch, an `_Input`, or a `Made`
            whose operands are the positions of earlier steps.
    """

    steps: list[Any]

    @classmethod
    def of(cls, value: Any, outside: Sequence[Any]) -> tuple["Recipe", list[Any]]:
        """The recipe for `value`, and the arrays that it needs from the branch."""
        steps: list[Any] = []
        positions: dict[int, int] = {}
        inputs, known = [], {id(x) for x in outside}
        sources = {id(x.source) for x in outside if isinstance(x, Table)}

        def add(value: Any) -> Generator:
            if id(value) in positions:
                return positions[id(value)]
            made = getattr(value, "made", None)
            is_known = isinstance(value, Uniform) and value.constant is not None
            if is_known:
                step = values.filled(value.aval, value.constant)
            elif id(value) in known or id(getattr(value, "source", None)) in sources:
                step = value
            elif made and made.name in jaxprs.CUSTOM_DERIVATIVES:
                return (yield (made.operands[0],))
            elif made and not made.eqn.effects:
                operands = []
                for operand in made.operands:
                    operands.append((yield (operand,)))
                step = made._replace(operands=operands)
            else:
                is_uniform = isinstance(value, Uniform)
                inputs.append(value.scalar if is_uniform else values.dense(value))
                step = _Input(
                    jax.typeof(inputs[-1]), value.aval if is_uniform else None
                )
            steps.append(step)
            return positions.setdefault(id(value), len(steps) - 1)

        recursion.run(add, value)
        return cls(steps), inputs

    def zeros(self) -> list[jax.Array]:
        """Inputs from another branch, after which the result is never read."""
        avals = (step.aval for step in self.steps if isinstance(step, _Input))
        return [placement.like(jnp.zeros(x.shape, x.dtype), x) for x in avals]

    def follow(self, interp: Interpreter, inputs: Sequence[jax.Array]) -> Any:
        given, done = iter(inputs), []
        for step in self.steps:
            if isinstance(step, _Input):
                step = Uniform(step.spread, next(given)) if step.spread else next(given)
            elif isinstance(step, Made):
                operands = (done[position] for position in step.operands)
                step = interp.run_densely(step.eqn, *operands)[step.result]
            done.append(step)
        return done[-1]
