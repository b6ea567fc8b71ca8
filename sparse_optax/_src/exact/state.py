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

# The fields that have an array for each parameter.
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
        history: What recent steps do to a row that missed them.
        last_step: For each row, its entry in `history`.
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
        others: Holds the averages of all other parameters.
    """

    inner_state: optax.OptState
    others: ExactState


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WithMasks:
    """Stands for the `history` of an exact state while a `freeze_rows` around it runs.

    Being part of a pytree, the masks pass through stock wrappers, `jit` and `cond`.
    """

    history: Any
    masks: Any


def find(opt_state: optax.OptState) -> list[ExactState]:
    return trees.nodes(ExactState, opt_state)


def replaced(
    change: Callable[[ExactState], ExactState], opt_state: optax.OptState
) -> optax.OptState:
    """`opt_state` with `change(state)` for each exact state in it."""
    return trees.map_nodes(change, ExactState, opt_state)


def paused(opt_state: optax.OptState, is_paused: jax.Array) -> optax.OptState:
    """`opt_state` with `ring.paused` for every ring, those of a `TrainState` too."""
    pause = lambda own: ring.paused(own, is_paused)
    in_each = lambda x: x._replace(missed={k: pause(v) for k, v in x.missed.items()})
    return waiting.map_waiting(in_each, with_histories(pause, opt_state))


def stepped_paths(opt_state: optax.OptState) -> set[str]:
    """The paths of the parameters whose rows wait, under `exact` or a `TrainState`."""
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
    """`opt_state` for one `update`, in which exact states know of these frozen rows."""
    told = lambda state: state._replace(history=WithMasks(state.history, masks))
    return replaced(told, opt_state)


def without_masks(opt_state: optax.OptState) -> optax.OptState:
    """The inverse of `with_masks`."""
    unwrapped = lambda state: state._replace(history=state.history.history)
    return replaced(unwrapped, opt_state)


def history_of(state: ExactState) -> History:
    """The state's history as plain arrays, without `WithMasks` or NNX's variables."""
    history: Any = state.history
    while isinstance(history, WithMasks):
        history = history.history
    arrays = (next(iter(jax.tree.leaves(x)), None) for x in history)
    return jax.tree.map(jnp.asarray, History(*arrays))


def with_history(state: ExactState, history: History) -> ExactState:
    """The inverse of `history_of`."""
    boxed = lambda old: jax.tree.structure(old).unflatten(jax.tree.leaves(history))
    return with_histories(boxed, state)


def masks_by_name(state: ExactState) -> Callable[[str], list[jax.Array]]:
    """A function from a table's name to the masks that `with_masks` gave for it."""
    history: Any = state.history
    found = []
    while isinstance(history, WithMasks):
        found.append(trees.by_name(history.masks))
        history = history.history
    return lambda name: [jnp.asarray(x[name]) for x in found if name in x]
