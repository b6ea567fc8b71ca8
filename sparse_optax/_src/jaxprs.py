"""Reading traced programs."""

from collections.abc import Iterator
from typing import Any

from jax.extend import core


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every equation of `jaxpr`, those of the programs it calls included."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def literals(jaxpr: Any) -> list[str]:
    operands = (x for equation in equations(jaxpr) for x in equation.invars)
    return [str(x.val) for x in operands if isinstance(x, core.Literal)]
