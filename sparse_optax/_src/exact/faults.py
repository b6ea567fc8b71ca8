"""Reporting that rows have missed steps which the history cannot reproduce.

Such a fault depends on array values, and a compiled step cannot raise. So the step puts
NaN in the history, which spreads to the rows. Reading them outside a trace then raises.
"""

import jax
import jax.numpy as jnp

from sparse_optax._src.base import jax_internals
from sparse_optax._src.exact.history import History

_SPOILED = (
    "{}: rows have missed steps that have no closed form, so '{}' is not finite. "
    "Either a jitted step has met a table that was added, a new `mask`, new frozen "
    "rows or an `eps` far above the last, or b1 has stayed above b2. Go back to an "
    "earlier state, and call sparse_optax.exact.flush right before the step that makes "
    "the change."
)


def refused_if(is_wrong: jax.Array, history: History, message: str) -> History:
    """Raises if `is_wrong`. Under a trace, puts NaN in the returned history instead."""
    if not jax_internals.is_traced(is_wrong):
        if is_wrong:
            raise ValueError(message)
        return history
    text = message.replace("{", "{{").replace("}", "}}")
    jax_internals.check_under_checkify(lambda require, x: require(~x, text), is_wrong)
    return history._replace(shrink=jnp.where(is_wrong, jnp.nan, history.shrink))


def check_result(result: jax.Array, history: History, where: str, name: str) -> None:
    """Outside a trace, raises if a fault noted in `history` has spoiled `result`."""
    is_finite = lambda tree: all(jnp.isfinite(x).all() for x in jax.tree.leaves(tree))
    if jax_internals.is_traced(result, history):
        return
    with jax.ensure_compile_time_eval():
        if not is_finite((history.shrink, history.drift)) and not is_finite(result):
            raise ValueError(_SPOILED.format(where, name))
