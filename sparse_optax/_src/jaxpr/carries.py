"""Following an input of a jaxpr to the equations that use it."""

import collections
import weakref
from typing import Any

from sparse_optax._src.base import jax_internals, jaxprs, kinds
from sparse_optax._src.base.jax_internals import Eqn, Jaxpr


def carry_only_sums(scan: Eqn, carry: int) -> bool:
    """Whether terms are added to this carry of `scan`, and nothing else reads it.

    JAX sums the gradient of whatever a loop's body closes over in such a carry.
    Started at zero, the body gives just one iteration's term for it.
    """
    num_consts, _ = jaxprs.scan_arity(scan)
    return _sum_output(scan.params["jaxpr"], num_consts + carry) == carry


# Read once per table, so without this the work would be quadratic in their number.
_READERS: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()


def _readers(jaxpr: Jaxpr) -> dict[Any, list[tuple[Eqn | None, int]]]:
    """Where each variable is an operand, or with None, an output of `jaxpr`."""
    if jaxpr not in _READERS:
        readers = collections.defaultdict(list)
        for eqn in (*jaxpr.eqns, None):
            for position, atom in enumerate(eqn.invars if eqn else jaxpr.outvars):
                if not jaxprs.is_literal(atom):
                    readers[atom].append((eqn, position))
        _READERS[jaxpr] = readers
    return _READERS[jaxpr]


def _sum_output(jaxpr: Jaxpr, position: int) -> int | None:
    """The output that is input `position` plus terms, if that is its only use."""
    jaxpr, _ = jax_internals.open_up(jaxpr)
    total = jaxpr.invars[position]
    while len(uses := _readers(jaxpr)[total]) == 1:
        ((eqn, position),) = uses
        if eqn is None:
            return position
        if (result := _sum_result(eqn, position)) is None:
            break
        total = eqn.outvars[result]
    return None


def _sum_result(eqn: Eqn, position: int) -> int | None:
    """The result that is operand `position` plus terms, if that is its only use."""
    name = eqn.primitive.name
    if name in ("add", "add_any") or (name in ("sub", "scatter-add") and position == 0):
        return (
            0 if eqn.invars[position].aval.shape == eqn.outvars[0].aval.shape else None
        )
    if name in kinds.INLINED:
        return _sum_output(jaxprs.called_jaxpr(eqn), position)
    if name == "cond" and position:
        results = {_sum_output(b, position - 1) for b in eqn.params["branches"]}
        return results.pop() if len(results) == 1 else None
    if name == "scan":
        num_consts, num_carries = jaxprs.scan_arity(eqn)
        carry = position - num_consts
        return (
            carry if 0 <= carry < num_carries and carry_only_sums(eqn, carry) else None
        )
    return None
