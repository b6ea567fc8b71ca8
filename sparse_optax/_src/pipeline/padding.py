"""Keeping padding out of the statistics that a stock transformation takes.

`lazy` gives it rows of zeros for padding, but one stage may turn those into NaN or
noise, which the next would count in a norm. So its traced program is run with a mask
beside each array, true where that stems from padding, and reductions skip those.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sparse_optax._src import jax_internals, jaxprs
from sparse_optax._src.jax_internals import Eqn, Jaxpr
from sparse_optax._src.rows.arrays import per_entry

# The value that leaves each kind of reduction as it is.
REDUCTIONS = {
    "dot_general": 0,
    "reduce_and": True,
    "reduce_max": -jnp.inf,
    "reduce_min": jnp.inf,
    "reduce_or": False,
    "reduce_prod": 1,
    "reduce_sum": 0,
}
# These only move elements, so the masks move likewise.
_MOVES = (
    *("broadcast_in_dim", "concatenate", "reshape", "rev", "slice", "split"),
    *("squeeze", "stack", "transpose"),
)


class _Masked(NamedTuple):
    array: Any
    mask: jax.Array | None = None  # None if no element stems from padding

    def whole_mask(self) -> jax.Array:
        return jnp.zeros_like(self.array, bool) if self.mask is None else self.mask


def call_ignoring(fun: Callable, arguments: Any, is_padding: Sequence[Any]) -> Any:
    """`fun(*arguments)`. `is_padding` has a flag per row, or None, for each leaf."""
    jaxpr, shapes = jax.make_jaxpr(fun, return_shape=True)(*arguments)
    inputs = [
        _Masked(
            x, None if flags is None else jnp.zeros_like(x, bool) | per_entry(flags, x)
        )
        for x, flags in zip(jax.tree.leaves(arguments), is_padding, strict=True)
    ]
    results = (jnp.asarray(result.array) for result in _run(jaxpr, inputs))
    return jax.tree.structure(shapes).unflatten(results)


def _run(jaxpr: Jaxpr, inputs: Sequence[_Masked]) -> list[_Masked]:
    jaxpr, consts = jax_internals.open_up(jaxpr)
    variables = [*jaxpr.constvars, *jaxpr.invars]
    env = dict(zip(variables, [*map(_Masked, consts), *inputs], strict=True))
    read = lambda atom: _Masked(atom.val) if jaxprs.is_literal(atom) else env[atom]
    for eqn in jaxpr.eqns:
        with jax_internals.context_of(eqn):
            results = _apply(eqn, list(map(read, eqn.invars)))
        env.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(eqn: Eqn, operands: list[_Masked]) -> list[_Masked]:
    name, arrays = eqn.primitive.name, [x.array for x in operands]
    masks = [x.mask for x in operands if x.mask is not None]
    if not masks:
        return list(map(_Masked, jax_internals.bind(eqn, *arrays)))
    if name in (*jaxprs.CALLS, *jaxprs.CHECKPOINTS, "custom_jvp_call"):
        return _run(jaxprs.called_jaxpr(eqn), operands)
    if name == "cond" and not eqn.params.get("branches_platforms"):
        return _cond(eqn, arrays[0], operands[1:])
    if name in REDUCTIONS:
        return [_reduce(eqn, operands)]

    results = jax_internals.bind(eqn, *arrays)
    if name in _MOVES:
        moved = jax_internals.bind(eqn, *(x.whole_mask() for x in operands))
        return list(map(_Masked, results, moved))
    if 0 in (eqn.params.get("axis"), eqn.params.get("dimension")):  # such as a sort
        return list(map(_Masked, results))
    return [_Masked(x, _inherited_mask(x, operands)) for x in results]


def _inherited_mask(result: Any, operands: list[_Masked]) -> jax.Array | None:
    """Any other primitive is taken to leave each row in its place."""
    if not _is_number(result):
        return None
    masks = []
    for mask in (x.mask for x in operands if x.mask is not None):
        if mask.shape == result.shape:
            masks.append(mask)
        elif mask.shape[:1] == result.shape[:1]:
            masks.append(per_entry(mask.all(tuple(range(1, mask.ndim))), result))
    none = jnp.zeros_like(result, bool)
    return functools.reduce(jnp.logical_or, masks, none) if masks else None


def _is_number(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool


def _reduce(eqn: Eqn, operands: list[_Masked]) -> _Masked:
    neutral = REDUCTIONS[eqn.primitive.name]

    def without_padding(array: Any, mask: jax.Array | None) -> Any:
        fill: Any = neutral
        if jnp.issubdtype(array.dtype, jnp.integer):
            info = jnp.iinfo(array.dtype)
            fill = min(max(neutral, info.min), info.max)
        return (
            array
            if mask is None
            else jnp.where(mask, jnp.array(fill, array.dtype), array)
        )

    (result,) = jax_internals.bind(eqn, *(without_padding(*x) for x in operands))
    if "axes" not in eqn.params or not result.ndim:
        return _Masked(result)
    return _Masked(result, operands[0].whole_mask().all(eqn.params["axes"]))


def _cond(eqn: Eqn, index: Any, operands: list[_Masked]) -> list[_Masked]:
    def run(branch: Jaxpr) -> list[_Masked]:
        has_rows = lambda x: jnp.ndim(x.array) and _is_number(x.array)
        return [
            _Masked(x.array, x.whole_mask() if has_rows(x) else None)
            for x in _run(branch, operands)
        ]

    branches = [functools.partial(run, branch) for branch in eqn.params["branches"]]
    return jax.lax.switch(index, branches)
