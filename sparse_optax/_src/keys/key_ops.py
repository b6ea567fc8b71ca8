"""The primitive for `find` and `insert`, which picks their kernels at lowering."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sparse_optax._src.base import jax_internals, jaxprs
from sparse_optax._src.keys import key_index
from sparse_optax._src.keys.key_index import Index
from sparse_optax._src.rows import shards
from sparse_optax._src.rows.backends import choice
from sparse_optax._src.rows.backends.native import library


@dataclasses.dataclass(frozen=True)
class _Call:
    """The primitive's one parameter. `name` is "find" or "insert"."""

    name: str
    backend: str
    eviction: str | None = None

    @property
    def policy(self) -> dict[str, Any]:
        time_mask = np.uint32(2**16 - 1 if self.eviction == "lfu" else 2**32 - 1)
        return dict(evicts=self.eviction is not None, time_mask=time_mask)


def find(index: Index, keys: jax.Array) -> jax.Array:
    if not len(keys):
        return jnp.zeros(0, jnp.int32)
    return _keys_p.bind(*index[:2], keys, call=_Call("find", choice.backend()))[0]


def insert(index: Index, keys: jax.Array, eviction: str | None) -> tuple:
    """Runs `key_index.insert`, or the native kernel that has the same results."""
    if not len(keys):
        return index, jnp.zeros(0, jnp.int32), jnp.zeros(0, jnp.int32), keys
    call = _Call("insert", choice.backend(), eviction)
    results = _keys_p.bind(*index, keys, call=call)
    return Index(*results[:3]), *results[3:]


@jax.jit(static_argnames="call", inline=True)
def _plain(*operands: jax.Array, call: _Call) -> list[jax.Array]:
    if call.name == "find":
        return [key_index.find(*operands)]
    *index, keys = operands
    return jax.tree.leaves(key_index.insert(Index(*index), keys, **call.policy))


def _lower(
    *operands: jax.Array, call: _Call, platform: str, exporting: bool, num_devices: int
) -> Any:
    has_mesh = not shards.mesh_of(*operands).empty
    if exporting or has_mesh or choice.on(platform, call.backend) != "native":
        return _plain(*operands, call=call)
    results = _plain.eval_shape(*operands, call=call)
    target = functools.partial(jax.ffi.ffi_call, library.target(call.name), results)
    if call.name == "find":
        return target()(*operands)
    return target(input_output_aliases={0: 0, 1: 1, 2: 2})(*operands, **call.policy)


@jax.jit(static_argnames="call")
def _compiled(*operands: jax.Array, call: _Call) -> list[jax.Array]:
    return _keys_p.bind(*operands, call=call)


def _run_eagerly(*operands: jax.Array, call: _Call) -> list[jax.Array]:
    with jax.disable_jit(False):
        return _compiled(*operands, call=call)


def _batch(operands: tuple, axes: tuple, *, call: _Call) -> list[jax.Array]:
    return jax.vmap(functools.partial(_plain, call=call), axes)(*operands)


_keys_p: jax_internals.Primitive = jax_internals.define_primitive(
    jaxprs.KEY_OPERATION,
    lambda *avals, call: _plain.trace(*avals, call=call).jaxpr.out_avals,
    run=_run_eagerly,
    lower=_lower,
    for_jvp=_plain,
    batch=_batch,
)
