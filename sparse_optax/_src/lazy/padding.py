"""Keeping padding out of the statistics that a stock transformation takes.

`lazy` gives it rows of zeros for padding, but one stage may turn those into NaN or
noise, which the next would count in a norm. So its traced program is run with those
rows masked in each reduction over the rows.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from sparse_optax._src.base import jax_internals, jaxprs, kinds
from sparse_optax._src.base.jax_internals import Eqn, Jaxpr
from sparse_optax._src.lazy.row_analysis import RowAxis


def evaluate(
    jaxpr: Jaxpr,
    arguments: Sequence[Any],
    reductions: Iterator[Sequence[RowAxis | None]],
    is_padding: Mapping[int, jax.Array],
) -> list[Any]:
    """Runs `jaxpr`, whose `reductions` are as `row_analysis` has found them.

    `is_padding` has a flag for each listed row of each table.
    """
    run = functools.partial(evaluate, reductions=reductions, is_padding=is_padding)

    def apply(eqn: Eqn, operands: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        with jax_internals.context_of(eqn):
            if name in kinds.INLINED:
                return run(jaxprs.called_jaxpr(eqn), operands)
            if name == "cond":
                index, *rest = operands
                branches = eqn.params["branches"]
                return jax.lax.switch(
                    index, [functools.partial(run, x, rest) for x in branches]
                )
            if name in kinds.NEUTRAL:
                operands = [
                    _masked(x, is_padding[rows.table], rows.axis, rows.fill)
                    if rows
                    else x
                    for x, rows in zip(operands, next(reductions), strict=True)
                ]
            return jax_internals.bind(eqn, *operands)

    results = jaxprs.walk(jaxpr, arguments, apply, lambda value, _: value)
    return list(map(jnp.asarray, results))


def _masked(array: jax.Array, is_padding: jax.Array, axis: int, fill: Any) -> jax.Array:
    if array.size == 0:
        return array
    if jnp.issubdtype(array.dtype, jnp.integer):
        info = jnp.iinfo(array.dtype)
        fill = min(max(fill, info.min), info.max)
    # The axis may hold several elements of each row, as it does after `ravel`.
    flags = jnp.repeat(is_padding, array.shape[axis] // is_padding.size)
    flags = jnp.expand_dims(flags, [x for x in range(array.ndim) if x != axis])
    return jnp.where(flags, jnp.array(fill, array.dtype), array)
