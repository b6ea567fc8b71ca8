"""Rounding a dense 16-bit leaf once, after the last stage that changes its update.

Our optimizers give exact updates. A sparse one carries its rounding key as its stamp,
and `table + update` rounds. A plain array has no room for a key, so that one goes
back in the state: while the outermost stage of ours runs, the `clock` of each
optimizer inside is a `ClockWithKeys`. Being part of a pytree, it passes through stock
wrappers, `jit` and `cond`. That stage then makes each update `rounded - param`.
"""

import dataclasses
import functools
from collections.abc import Callable, Container
from typing import Any

import jax
import jax.numpy as jnp

from sparse_optax._src.base import dtypes
from sparse_optax._src.base.interception import Unfinished
from sparse_optax._src.engine import leaves
from sparse_optax._src.engine.leaves import Leaf, Leaves
from sparse_optax._src.rows import rounding
from sparse_optax._src.sparse import sparse_grad
from sparse_optax._src.sparse.sparse_grad import is_sparse
from sparse_optax._src.state import states

_MET_PENDING = (
    "While a sparse_optax stage updates dense 16-bit parameters, the `clock` of each "
    "optimizer inside it is a `ClockWithKeys`. Put a wrapper that resets or reads that "
    "field around sparse_optax.chain, not inside it."
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ClockWithKeys:
    """An optimizer's clock, and the roundings that it asks for.

    Attributes:
        keys: By the path of each leaf, a key if it has 16 bits, else None.
        has_params: Whether the stage that will round can read the parameters.
    """

    clock: Any
    keys: dict[str, Any]
    has_params: bool = dataclasses.field(metadata=dict(static=True))


def clock_of(state: Any) -> Any:
    return state.clock.clock if isinstance(state.clock, ClockWithKeys) else state.clock


def advanced(old: Any, clock: jax.Array, flat: Leaves, key_of: Any) -> Any:
    """The successor of the field `old`. It asks for `key_of(path)` for these leaves."""
    if not isinstance(old, ClockWithKeys):
        return clock
    paths = {leaf.path for leaf in flat}
    if not paths <= old.keys.keys():
        # Rearranged, as by `optax.flatten`. Other optimizers' leaves may be among
        # these, which random rounding does no harm.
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
    update: Callable,
    updates: Any,
    state: Any,
    params: Any,
    hands_over: bool = False,
) -> tuple[Any, Any]:
    """`update(updates, state, params)`, and the roundings that it asks for."""
    stored = updates if params is None else params
    if not dtypes.has_16_bits(stored) or not _is_outermost(state):
        return update(updates, state, params)
    run = functools.partial(_rounded, update, updates, state, params, hands_over)
    result = run(expected := _dense_with_16_bits(updates, params))
    # A stock stage may make a sparse leaf dense, which then needs its key after all.
    plain = lambda x: x.update if isinstance(x, Unfinished) else x
    steps = jax.tree.map(plain, result[0], is_leaf=is_sparse)
    found = _dense_with_16_bits(steps, params)
    return result if found <= expected else run(expected | found)


def _rounded(
    update: Callable,
    updates: Any,
    state: Any,
    params: Any,
    hands_over: bool,
    paths: Container[str],
) -> tuple[Any, Any]:
    """`around`, if the leaves at `paths` are those that end dense and have 16 bits."""
    keys: dict[str, Any] = {
        leaf.path: rounding.PLAIN if leaf.path in paths else None
        for leaf in leaves.flatten(updates, params)
    }

    def begin(clock: Any) -> ClockWithKeys:
        # A wrapper that maps over the state needs them shaped like the clock.
        like_clock = lambda key: jnp.full_like(clock, key) if jnp.ndim(clock) else key
        return ClockWithKeys(clock, jax.tree.map(like_clock, keys), params is not None)

    def end(pending: ClockWithKeys) -> Any:
        for path, key in pending.keys.items():
            if key is not None and key is not rounding.PLAIN:
                keys[path] = jnp.where(
                    jnp.max(key) == rounding.PLAIN, keys[path], jnp.max(key)
                )
        return pending.clock

    def finished(leaf: Leaf) -> Any:
        if leaf.is_sparse:
            return sparse_grad.for_table(
                sparse_grad.from_entries(leaf.grad), leaf.param
            )
        if (key := keys[leaf.path]) is None or key is rounding.PLAIN:
            return leaf.grad
        if hands_over:
            return Unfinished(leaf.grad, rounding.rounded_update, (leaf.param, key))
        return rounding.rounded_update(leaf.grad, leaf.param, key)

    if all(key is None for key in keys.values()):
        updates, state = update(updates, state, params)
    else:
        try:
            updates, state = update(updates, _map_clocks(begin, state), params)
        except (TypeError, ValueError, AttributeError) as error:
            if ClockWithKeys.__name__ in str(error):
                error.add_note(_MET_PENDING)
            raise
        state = _map_clocks(end, state)
    if params is None:
        return updates, state
    flat = leaves.flatten(updates, params)
    return flat.tree.unflatten(map(finished, flat)), state


def _dense_with_16_bits(updates: Any, params: Any) -> set[str]:
    stored = lambda leaf: leaf.grad if leaf.param is None else leaf.param
    dense = (x for x in leaves.flatten(updates, params) if not x.is_sparse)
    return {leaf.path for leaf in dense if dtypes.has_16_bits(stored(leaf))}


def _is_outermost(state: Any) -> bool:
    """Whether `state` has optimizers, and no stage is waiting for their keys yet."""
    clocks: list[Any] = []
    _map_clocks(clocks.append, state)
    return bool(clocks) and not isinstance(clocks[0], ClockWithKeys)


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
