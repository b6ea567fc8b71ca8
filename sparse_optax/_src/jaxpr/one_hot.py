"""Recognising `one_hot(ids, n)`, whose product with a table is a lookup."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from sparse_optax._src.base import kinds
from sparse_optax._src.base.jax_internals import Aval
from sparse_optax._src.jaxpr import rowwise


class OneHot(NamedTuple):
    """A one-hot array: the comparison `ids == arange(n)`, perhaps cast or transposed.

    Attributes:
        ids: The operand of the comparison that holds the ids.
        aval: The type of that operand.
        order: For each axis of the one-hot, the matching axis of the comparison.
    """

    ids: Any
    aval: Aval
    order: list[int]


def find(value: Any, ndim: int, axis: int) -> OneHot | None:
    """Returns a `OneHot` if `value` (a `Node` or `Value`) is one-hot along `axis`."""
    order = list(range(ndim))
    while (made := getattr(value, "made", None)) and made.name != "eq":
        if made.name == "transpose":
            order = [made.eqn.params["permutation"][a] for a in order]
        elif made.name not in kinds.CASTS:
            return None
        value = made.operands[0]
    if not made or not jnp.issubdtype(made.eqn.invars[0].aval.dtype, jnp.integer):
        return None
    axes = rowwise.operand_axes(made.eqn, 0, order[axis]) or []
    variations = list(map(_variation, made.operands, axes))
    if sorted(variations) != ["counter", "none"]:
        return None
    position = variations.index("none")
    return OneHot(made.operands[position], made.eqn.invars[position].aval, order)


def _variation(value: object, axis: int | None) -> str:
    """How `value` varies along `axis`: "none", "counter" (as `arange`) or "other"."""
    while axis is not None:
        if not (made := getattr(value, "made", None)):
            return "other"
        aval = made.eqn.outvars[0].aval
        is_integer = jnp.issubdtype(aval.dtype, jnp.integer)
        if not is_integer or jnp.iinfo(aval.dtype).max < aval.shape[axis] - 1:
            return "other"
        if made.name == "iota":
            return "counter" if made.eqn.params["dimension"] == axis else "none"
        if made.name not in (*kinds.CASTS, "broadcast_in_dim"):
            return "other"
        value, axis = made.operands[0], rowwise.operand_axes(made.eqn, 0, axis)[0]  # type: ignore[index]
    return "none"
