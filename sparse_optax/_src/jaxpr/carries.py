"""Recognising the carries of a `scan` that only accumulate a sum."""

import collections
import weakref

from sparse_optax._src.base import jax_internals, jaxprs, kinds
from sparse_optax._src.base.jax_internals import Atom, Eqn, Jaxpr


def carry_only_sums(scan: Eqn, carry: int) -> bool:
    """Whether terms are added to this carry of `scan`, and nothing else reads it.

    JAX sums the gradient of whatever a loop's body closes over in such a carry.
    If the body is given zero for the carry, it returns the term of one iteration.
    """
    num_consts, _ = jaxprs.scan_arity(scan)
    return _sum_output(scan.params["jaxpr"], num_consts + carry) == carry


# Caches `_readers`, which would otherwise go through a loop's body once for each table.
_READERS: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()


def _readers(jaxpr: Jaxpr) -> dict[Atom, list[tuple[Eqn | None, int]]]:
    """Maps each variable to its uses, `(eqn, position)`. An output's eqn is None."""
    if jaxpr not in _READERS:
        readers = collections.defaultdict(list)
        for eqn in (*jaxpr.eqns, None):
            for position, atom in enumerate(eqn.invars if eqn else jaxpr.outvars):
                if not jaxprs.is_literal(atom):
                    readers[atom].append((eqn, position))
        _READERS[jaxpr] = readers
    return _READERS[jaxpr]


def _sum_output(jaxpr: Jaxpr, position: int) -> int | None:
    """Returns the index of the output `x + ...`, if input `x` has no other use."""
    jaxpr, _ = jax_internals.open_up(jaxpr)
    total = jaxpr.invars[position]
    while len(readers := _readers(jaxpr)[total]) == 1:
        ((eqn, position),) = readers
        if eqn is None:
            return position
        if (result := _sum_result(eqn, position)) is None:
            break
        total = eqn.outvars[result]
    return None


def _sum_result(eqn: Eqn, position: int) -> int | None:
    """Finds the result of `eqn` that is operand `position` plus other values."""
    name = eqn.primitive.name
    if name in ("add", "add_any") or (name in ("sub", "scatter-add") and position == 0):
        is_broadcast = eqn.invars[position].aval.shape != eqn.outvars[0].aval.shape
        return None if is_broadcast else 0
    if name in kinds.INLINED:
        return _sum_output(jaxprs.called_jaxpr(eqn), position)
    if name == "cond" and position:
        results = {_sum_output(b, position - 1) for b in eqn.params["branches"]}
        return results.pop() if len(results) == 1 else None
    if name == "scan":
        num_consts, num_carries = jaxprs.scan_arity(eqn)
        carry = position - num_consts
        if 0 <= carry < num_carries and carry_only_sums(eqn, carry):
            return carry
    return None
