"""Rounding a dense 16-bit leaf once, after the last stage that changes its update.

Our optimizers give unrounded updates, each with a key that says how to round it. A
sparse update holds its key in `stamp`, and `table + update` rounds. A dense update is a
plain array, so its key travels in the state: while our outermost stage runs, the
`clock` (step counter) of each optimizer in it is a `ClockWithKeys`, a pytree that can
pass through stock wrappers, `jit` and `cond`. The outermost stage then takes the keys
out again, and replaces each dense update by `round(param + update) - param`.
"""

import dataclasses
from collections.abc import Callable, Container
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from sparse_optax._src.base import dtypes
from sparse_optax._src.base.interception import Unfinished
from sparse_optax._src.engine import leaves
from sparse_optax._src.engine.leaves import Leaf, Leaves
from sparse_optax._src.rows import rounding
from sparse_optax._src.sparse import sparse_grad
from sparse_optax._src.sparse.sparse_grad import is_sparse
from sparse_optax._src.state import states

Stepped = tuple[optax.Updates, optax.OptState]
# Maps a leaf's path to its rounding key if it is dense and 16-bit, and else to None.
_Keys = dict[str, Any]

_CLOCK_MISUSE = (
    "While a sparse_optax stage updates dense 16-bit parameters, the `clock` of each "
    "optimizer inside it is a `ClockWithKeys`. Put a wrapper that resets or reads that "
    "field around sparse_optax.chain, not inside it."
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ClockWithKeys:
    """An optimizer's step counter, and the rounding keys of its dense updates.

    Attributes:
        keys: A leaf's key is `rounding.PLAIN` until the optimizer sets it.
        has_params: Whether the stage that will round can read the parameters.
    """

    clock: jax.Array
    keys: _Keys
    has_params: bool = jax.tree.static()


def clock_of(state: optax.OptState) -> jax.Array:
    return state.clock.clock if isinstance(state.clock, ClockWithKeys) else state.clock


def advanced(
    old: jax.Array | ClockWithKeys,
    clock: jax.Array,
    flat: Leaves,
    key_of: Callable[[str], ArrayLike] | None,
) -> jax.Array | ClockWithKeys:
    """Returns the value to store in a state's `clock` field, in place of `old`.

    That is `clock`. If `old` is a `ClockWithKeys`, the result is one too, and has
    `key_of(path)` as the rounding key of each dense 16-bit leaf of `flat`.
    """
    if not isinstance(old, ClockWithKeys):
        return clock
    paths = {leaf.path for leaf in flat}
    if not paths <= old.keys.keys():
        # A wrapper such as `optax.flatten` has changed the paths, so we cannot tell
        # which leaves are this optimizer's. Give all a stochastic key, which is safe.
        paths = {p for p in old.keys if key_of and key_of(p) is not rounding.NEAREST}
    asked = {p: key_of(p) for p in sorted(paths) if key_of and old.keys[p] is not None}
    for path, key in asked.items():
        if not old.has_params and key is not rounding.NEAREST:
            raise ValueError(
                f"{leaves.describe(path)} has 16 bits, and stochastic rounding has to "
                "read it. Call `tx.update(grads, state, params)`, or pass "
                "rounding='nearest'."
            )
    return ClockWithKeys(clock, old.keys | asked, old.has_params)


def around(
    update: Callable[..., Stepped],
    updates: optax.Updates,
    state: optax.OptState,
    params: optax.Params | None,
    hands_over: bool = False,
) -> Stepped:
    """Calls `update(updates, state, params)`, and rounds its dense 16-bit updates.

    With `hands_over`, it wraps those in `Unfinished` instead, for `sparsify` to round.
    """
    stored = updates if params is None else params
    if not dtypes.has_16_bits(stored) or not _is_outermost(state):
        return update(updates, state, params)

    def run(paths: Container[str]) -> Stepped:
        """Calls `update`, and rounds the dense 16-bit updates at `paths`."""
        keys: _Keys = {
            leaf.path: rounding.PLAIN if leaf.path in paths else None
            for leaf in leaves.flatten(updates, params)
        }
        call = lambda state: update(updates, state, params)
        steps, new_state = _collecting(keys, call, state, params is not None)
        if params is None:
            return steps, new_state
        flat = leaves.flatten(steps, params)
        rounded = (_rounded(leaf, keys, hands_over) for leaf in flat)
        return flat.tree.unflatten(rounded), new_state

    result = run(expected := _dense_with_16_bits(updates, params))
    # If a stock stage has made a sparse leaf dense, run again to collect its key too.
    plain = lambda x: x.update if isinstance(x, Unfinished) else x
    steps = jax.tree.map(plain, result[0], is_leaf=is_sparse)
    found = _dense_with_16_bits(steps, params)
    return result if found <= expected else run(expected | found)


def _collecting(
    keys: _Keys, call: Callable[..., Stepped], state: optax.OptState, has_params: bool
) -> Stepped:
    """Returns `call(state)`. Stores in `keys` the rounding keys that optimizers set."""
    if all(key is None for key in keys.values()):
        return call(state)

    def attach_keys(clock: jax.Array) -> ClockWithKeys:
        # If a wrapper vmaps over the state, each key needs the clock's batch axes too.
        like_clock = lambda key: jnp.full_like(clock, key) if jnp.ndim(clock) else key
        return ClockWithKeys(clock, jax.tree.map(like_clock, keys), has_params)

    def take_keys(carrier: ClockWithKeys) -> jax.Array:
        for path, key in carrier.keys.items():
            if key is not None and key is not rounding.PLAIN:
                is_unset = jnp.max(key) == rounding.PLAIN
                keys[path] = jnp.where(is_unset, keys[path], jnp.max(key))
        return carrier.clock

    try:
        updates, state = call(_map_clocks(attach_keys, state))
    except (TypeError, ValueError, AttributeError) as error:
        if ClockWithKeys.__name__ in str(error):
            error.add_note(_CLOCK_MISUSE)
        raise
    return updates, _map_clocks(take_keys, state)


def _rounded(leaf: Leaf, keys: _Keys, hands_over: bool) -> optax.Updates:
    if leaf.is_sparse:
        return sparse_grad.for_table(sparse_grad.from_entries(leaf.grad), leaf.param)
    if (key := keys[leaf.path]) is None or key is rounding.PLAIN:
        return leaf.grad
    if hands_over:
        return Unfinished(leaf.grad, rounding.rounded_update, (leaf.param, key))
    return rounding.rounded_update(leaf.grad, leaf.param, key)


def _dense_with_16_bits(updates: optax.Updates, params: optax.Params) -> set[str]:
    stored = lambda leaf: leaf.grad if leaf.param is None else leaf.param
    dense = (x for x in leaves.flatten(updates, params) if not x.is_sparse)
    return {leaf.path for leaf in dense if dtypes.has_16_bits(stored(leaf))}


def _is_outermost(state: optax.OptState) -> bool:
    """Whether `state` has clocks, and no enclosing stage will do the rounding."""
    clocks: list[object] = []
    _map_clocks(clocks.append, state)
    return bool(clocks) and not isinstance(clocks[0], ClockWithKeys)


def _map_clocks(change: Callable, state: optax.OptState) -> optax.OptState:
    """Applies `change` to our optimizers' clocks, in the order that they step."""

    def visit(node: optax.OptState) -> optax.OptState:
        if not states.is_ours(node):
            return node
        if hasattr(node, "inner_state"):
            node = node._replace(inner_state=_map_clocks(change, node.inner_state))
        if hasattr(node, "clock"):
            node = node._replace(clock=change(node.clock))
        return node

    return jax.tree.map(visit, state, is_leaf=states.is_ours)
