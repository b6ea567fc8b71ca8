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


def outline(jaxpr: Any) -> list[str]:
    """The primitives of `jaxpr` with their constants, but without shapes."""
    return [
        f"{e.primitive} {[x.val for x in e.invars if isinstance(x, core.Literal)]}"
        for e in equations(jaxpr)
    ]
