"""Keeping padding out of the statistics that a stock transformation takes.

Padding enters as rows of zeros, but one step of the transformation may turn them into
NaN or noise, which a later step would count in a norm. So we run its jaxpr ourselves,
and mask the padding in each reduction over the rows.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp

from sparse_optax._src.base import jax_internals, jaxprs, kinds
from sparse_optax._src.base.jax_internals import Eqn, Jaxpr
from sparse_optax._src.lazy.row_analysis import RowAxis


def evaluate(
    jaxpr: Jaxpr,
    arguments: Sequence[jax.Array],
    reductions: Iterator[Sequence[RowAxis | None]],
    is_padding: Mapping[int, jax.Array],
) -> list[jax.Array]:
    """Runs `jaxpr`, and masks each reduction as the next item of `reductions` says.

    `is_padding` maps each table to a flag for each of its gathered rows.
    """
    run = functools.partial(evaluate, reductions=reductions, is_padding=is_padding)

    def apply(eqn: Eqn, operands: list[jax.Array]) -> list[jax.Array]:
        name = eqn.primitive.name
        with jax_internals.context_of(eqn):
            if name in kinds.INLINED:
                return run(jaxprs.called_jaxpr(eqn), operands)
            if name == "cond":
                index, *rest = operands
                branch = lambda body: functools.partial(run, body, rest)
                return jax.lax.switch(index, list(map(branch, eqn.params["branches"])))
            if name in kinds.NEUTRAL:
                pairs = zip(operands, next(reductions), strict=True)
                operands = [_masked(x, rows, is_padding) for x, rows in pairs]
            return jax_internals.bind(eqn, *operands)

    results = jaxprs.walk(jaxpr, arguments, apply, lambda value, _: value)
    return list(map(jnp.asarray, results))


def _masked(
    array: jax.Array, rows: RowAxis | None, is_padding: Mapping[int, jax.Array]
) -> jax.Array:
    if rows is None or array.size == 0:
        return array
    flags, axis, fill = is_padding[rows.table], rows.axis, rows.fill
    if jnp.issubdtype(array.dtype, jnp.integer):
        info = jnp.iinfo(array.dtype)
        fill = min(max(fill, info.min), info.max)
    # The axis may hold several elements of each row, as it does after `ravel`.
    flags = jnp.repeat(flags, array.shape[axis] // flags.size)
    flags = jnp.expand_dims(flags, [x for x in range(array.ndim) if x != axis])
    return jnp.where(flags, jnp.array(fill, array.dtype), array)
