"""Rounding a dense 16-bit leaf once, after the last stage that changes its update.

Our optimizers give exact updates. A sparse one carries its rounding key as its stamp,
and `table + update` rounds. A plain array has no room for a key, so that one goes
back in the state: while the outermost stage of ours runs, the `clock` of each
optimizer inside is a `Pending`. Being part of a pytree, it passes through stock
wrappers, `jit` and `cond`. That stage then makes each update `rounded - param`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from sparse_optax._src import dtypes
from sparse_optax._src.engine import leaves, states
from sparse_optax._src.engine.leaves import Leaf
from sparse_optax._src.rows import rounding, shards
from sparse_optax._src.sparse_grad import is_sparse


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pending:
    """An optimizer's clock, and the roundings that it asks for.

    Attributes:
        keys: By the path of each leaf, a key if it has 16 bits, else None.
        has_params: Whether the stage that will round can read the parameters.
    """

    clock: Any
    keys: dict[str, Any]
    has_params: bool = dataclasses.field(metadata=dict(static=True))


def clock_of(state: Any) -> Any:
    return state.clock.clock if isinstance(state.clock, Pending) else state.clock


def advanced(old: Any, clock: jax.Array, flat: Sequence[Leaf], key_of: Any) -> Any:
    """The successor of the field `old`. It asks for `key_of(path)` for dense leaves."""
    if not isinstance(old, Pending):
        return clock
    paths = {leaf.path for leaf in flat if not is_sparse(leaf.grad)}
    if not paths <= old.keys.keys():  # rearranged, as by `optax.flatten`
        paths = set(old.keys)
    asked = {p: key_of(p) for p in sorted(paths) if key_of and old.keys[p] is not None}
    for path, key in asked.items():
        if not old.has_params and key is not rounding.NEAREST:
            raise ValueError(
                f"{leaves.describe(path)} has 16 bits, and stochastic rounding has to "
                "read it. Call `tx.update(grads, state, params)`, or pass "
                "rounding='nearest'."
            )
    return Pending(clock, old.keys | asked, old.has_params)


def around(update: Callable, updates: Any, state: Any, params: Any) -> tuple[Any, Any]:
    """`update(updates, state, params)`, and the roundings that it asks for."""
    stored = updates if params is None else params
    if not dtypes.has_16_bits(stored) or not _is_outermost(state):
        return update(updates, state, params)
    keys: dict[str, Any] = {
        jax.tree_util.keystr(path): rounding.PLAIN if dtypes.has_16_bits(x) else None
        for path, x in jax.tree.leaves_with_path(stored, is_leaf=is_sparse)
    }
    begin = lambda clock: Pending(clock, dict(keys), params is not None)
    updates, state = update(updates, _map_clocks(begin, state), params)

    def end(pending: Pending) -> Any:
        for path, key in pending.keys.items():
            if key is not None and key is not rounding.PLAIN:
                keys[path] = jnp.where(key == rounding.PLAIN, keys[path], key)
        return pending.clock

    def finished(leaf: Leaf) -> Any:
        key = keys[leaf.path]
        if key is None or key is rounding.PLAIN or is_sparse(leaf.grad):
            return leaf.grad
        return _rounded_update(leaf.grad, leaf.param, key)

    state = _map_clocks(end, state)
    if params is None:
        return updates, state
    flat, tree = leaves.flatten(updates, params)
    return tree.unflatten(map(finished, flat)), state


def _is_outermost(state: Any) -> bool:
    """Whether `state` has optimizers, and no stage is waiting for their keys yet."""
    clocks: list[Any] = []
    _map_clocks(clocks.append, state)
    return bool(clocks) and not isinstance(clocks[0], Pending)


def _map_clocks(change: Callable, state: Any) -> Any:
    """Changes the clock of each of our optimizers, in the order in which they step."""

    def visit(node: Any) -> Any:
        if not states.is_ours(node):
            return node
        if hasattr(node, "inner_state"):
            node = node._replace(inner_state=_map_clocks(change, node.inner_state))
        return (
            node._replace(clock=change(node.clock)) if hasattr(node, "clock") else node
        )

    return jax.tree.map(visit, state, is_leaf=states.is_ours)


@jax.jit(inline=True)
def _rounded_update(update: jax.Array, param: jax.Array, key: jax.Array) -> jax.Array:
    old = jnp.atleast_1d(dtypes.widen(param))
    shard = shards.manual_shard([shards.Role.TABLE], [old])
    ids = shard.first_row(old) + jnp.arange(len(old), dtype=jnp.int32)
    new = rounding.round_rows(old + update, param.dtype, key, ids, shard)
    return jnp.where(key == rounding.PLAIN, update, (new - old).reshape(param.shape))
