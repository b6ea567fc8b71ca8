"""Checking ids, and hiding them from code that would take them for numbers."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify
from jax.extend import core
from jax.extend.random import define_prng_impl

MAX_ROWS = 2**31 - 1
_OUT_OF_RANGE = (
    "sparse_optax: id {} is out of range for a table of {} rows. Ids must be below "
    "num_rows; use a negative id for padding."
)


def is_traced(*trees: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(trees))


def _not_a_key(*_: Any) -> NoReturn:
    raise TypeError("The ids of a sparse_optax.SparseGrad are not a random key.")


# Key dtypes are the one public kind of array that refuses arithmetic. JAX prints
# the tag in its error, which makes it the place for our advice.
_SEALED = define_prng_impl(
    key_shape=(1,),
    seed=_not_a_key,
    split=_not_a_key,
    random_bits=_not_a_key,
    fold_in=_not_a_key,
    name="sparse_optax_ids",
    tag=(
        "ids of a SparseGrad: use sparse_optax.chain for optax.chain, "
        "sparse_optax.lazy around a stock stage, or sparse_optax.sparsify"
    ),
)


@jax.jit
def seal(ids: jax.Array) -> jax.Array:
    """Stores id + 1, so that `zeros_like` of the result is all padding."""
    data = (ids + 1).astype(jnp.uint32)[..., None]
    return jax.random.wrap_key_data(data, impl=_SEALED)


@jax.jit
def unseal(sealed: jax.Array) -> jax.Array:
    return jax.random.key_data(sealed).squeeze(-1).astype(jnp.int32) - 1


def as_integers(ids: Any, what: str) -> jax.Array | np.ndarray:
    """`ids` as an array. NumPy ids stay on the host, where they keep all 64 bits."""
    if not isinstance(ids, jax.Array | np.ndarray):
        ids = jnp.asarray(ids) if is_traced(ids) else np.asarray(ids)
        ids = ids if ids.size else ids.astype(np.int32)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(
            f"{what} must be integers, but have dtype {ids.dtype}. Keep ids in an "
            "integer dtype throughout: float32 cannot tell ids apart above 2^24."
        )
    return ids


def pad_out_of_range(ids: Any, num_rows: int) -> jax.Array:
    """`ids` as int32, with -1 for any that is outside `[0, num_rows)`."""
    xp = jnp if isinstance(ids, jax.Array) else np
    ids = ids.astype(np.int32) if ids.dtype.itemsize < 4 else ids
    inside = (ids >= 0) & (ids < num_rows)
    return jnp.asarray(xp.where(inside, ids.astype(np.int32), np.int32(-1)))


def checked(ids: Any, num_rows: int) -> jax.Array:
    """`pad_out_of_range`, which first reports an id that is too large."""
    if ids.size and is_traced(ids):
        _report_to_checkify(ids, num_rows)
    elif ids.size:
        with jax.ensure_compile_time_eval():
            largest = int(ids.max())
        if largest >= num_rows:
            raise IndexError(_OUT_OF_RANGE.format(largest, num_rows))
    return pad_out_of_range(ids, num_rows)


def _report_to_checkify(ids: jax.Array, num_rows: int) -> None:
    @jax.jit
    def check(ids: jax.Array) -> None:
        largest = ids.max().astype(jnp.int32 if ids.dtype.itemsize < 4 else ids.dtype)
        message = _OUT_OF_RANGE.format("{}", num_rows)
        checkify.debug_check(largest < num_rows, message, largest)

    if jax.config.jax_enable_checks:  # type: ignore[attr-defined]
        return check(ids)
    # A check's effect takes the whole jitted step off JAX's fast dispatch path,
    # at 0.1 ms a call. Undeclared, the check is dead code to all but checkify.
    (call,) = jax.make_jaxpr(lambda ids: check(ids))(ids).eqns
    body = call.params["jaxpr"]
    body = core.ClosedJaxpr(body.jaxpr.replace(effects=core.no_effects), body.consts)
    call.primitive.bind(ids, **{**call.params, "jaxpr": body})
