"""The state of the exact optimizers, and finding it among other states."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.base import trees
from sparse_optax._src.base.aliases import PyTree
from sparse_optax._src.catch_up import ring, waiting
from sparse_optax._src.catch_up.waiting import WaitingState
from sparse_optax._src.exact.history import History, Stale
from sparse_optax._src.state import layout, states

# These fields of `ExactState` are trees with an array for each parameter.
PER_ROW = Stale._fields[1:]


@states.register(salt="ExactState")
@layout.register_fields(shared=["history"], positional=["last_step"])
class ExactState(NamedTuple):
    """State of the optimizers in `sparse_optax.exact`.

    A row's moments are those of the step that last listed it. `flush` brings them up
    to date. A field that an optimizer does not use is None.

    Attributes:
        count: Steps taken, as an int32 that stops at 2^31 - 1.
        clock: Steps taken, as a uint32 that wraps.
        history: The factors that catch a row up on the recent steps that it missed.
        last_step: For each row, the entry in `history` of the step that last listed it.
        mu: First moments.
        nu: Second moments, or Adagrad's sums of squares.
        trace: Momentum.
        average: Under `average`, the moving average of the parameters.
    """

    count: jax.Array  # type: ignore[assignment]
    clock: jax.Array
    history: History
    last_step: optax.Updates
    mu: optax.Updates | None = None
    nu: optax.Updates | None = None
    trace: optax.Updates | None = None
    average: optax.Params | None = None


class AverageState(NamedTuple):
    """State of `average`.

    Attributes:
        inner_state: The optimizer's state. Exact states in it hold their own averages.
        others: Holds the averages of the parameters that no exact optimizer steps.
    """

    inner_state: optax.OptState
    others: ExactState


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WithMasks:
    """Carries the masks of a `freeze_rows` to an exact optimizer inside it.

    It replaces `ExactState.history` during an `update`. As part of the state's pytree,
    the masks pass through stock wrappers, `jit` and `cond`.
    """

    history: Any
    masks: Any


def find(opt_state: optax.OptState) -> list[ExactState]:
    return trees.nodes(ExactState, opt_state)


def replaced(
    change: Callable[[ExactState], ExactState], opt_state: optax.OptState
) -> optax.OptState:
    return trees.map_nodes(change, ExactState, opt_state)


def paused(opt_state: optax.OptState, is_paused: jax.Array) -> optax.OptState:
    """If `is_paused`, stops the sweeps, so that a skipped step writes no row."""
    pause = lambda own: ring.paused(own, is_paused)
    in_each = lambda x: x._replace(missed={k: pause(v) for k, v in x.missed.items()})
    return waiting.map_waiting(in_each, with_histories(pause, opt_state))


def stepped_paths(opt_state: optax.OptState) -> set[str]:
    """Returns the paths of the parameters whose skipped rows catch up later."""
    paths: set[str] = set()
    for state in trees.nodes((ExactState, AverageState, WaitingState), opt_state):
        if not isinstance(state, AverageState):
            paths |= trees.by_path(state.last_step).keys()
        else:
            paths |= stepped_paths(state.inner_state)
    return paths


def with_histories(
    change: Callable[[History], History], opt_state: optax.OptState
) -> optax.OptState:
    def visit(history: History | WithMasks) -> Any:
        if isinstance(history, WithMasks):
            return dataclasses.replace(history, history=visit(history.history))
        return change(history)

    return replaced(lambda x: x._replace(history=visit(x.history)), opt_state)


def with_masks(opt_state: optax.OptState, masks: PyTree) -> optax.OptState:
    """Attaches the `masks` of frozen rows to each exact state, for one `update`."""
    told = lambda state: state._replace(history=WithMasks(state.history, masks))
    return replaced(told, opt_state)


def without_masks(opt_state: optax.OptState) -> optax.OptState:
    """Removes the masks that the latest `with_masks` attached."""
    unwrapped = lambda state: state._replace(history=state.history.history)
    return replaced(unwrapped, opt_state)


def history_of(state: ExactState) -> History:
    """Returns the history as plain arrays, without `WithMasks` or NNX's variables."""
    history: Any = state.history
    while isinstance(history, WithMasks):
        history = history.history
    arrays = (next(iter(jax.tree.leaves(x)), None) for x in history)
    return jax.tree.map(jnp.asarray, History(*arrays))


def with_history(state: ExactState, history: History) -> ExactState:
    boxed = lambda old: jax.tree.structure(old).unflatten(jax.tree.leaves(history))
    return with_histories(boxed, state)


def masks_by_name(state: ExactState) -> Callable[[str], list[jax.Array]]:
    """Returns a function from a table's name to its masks from `with_masks`."""
    history: Any = state.history
    found = []
    while isinstance(history, WithMasks):
        found.append(trees.by_name(history.masks))
        history = history.history
    return lambda name: [jnp.asarray(x[name]) for x in found if name in x]
