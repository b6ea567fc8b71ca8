"""Finding the arrays of each parameter in the state of an exact optimizer."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.base import trees
from sparse_optax._src.exact import state as state_lib
from sparse_optax._src.exact.history import Stale
from sparse_optax._src.exact.state import PER_ROW, ExactState
from sparse_optax._src.state.flags import FreezeRowsState


class MismatchError(ValueError):
    """The parameters are not those that the state was made for."""


def paired(
    params: optax.Params, opt_state: optax.OptState, caller: str
) -> list[tuple[ExactState, dict[str, Stale]]]:
    where = f"exact.{caller}"
    _check_arguments(params, opt_state, where)
    states = state_lib.find(opt_state)
    tables, seen = trees.by_name(params) if states else {}, set()

    def rows_of(name: str, fields: list[dict]) -> Stale:
        own = [field.get(name) for field in fields]
        rows = jax.tree.map(jnp.asarray, Stale(None, *own))
        shape = jnp.shape(tables[name]) if name in tables else None
        fits = lambda x: shape is not None and x.shape == shape[: x.ndim]
        if not all(map(fits, jax.tree.leaves(rows))):
            found = f"no such leaf among {list(tables)[:8]}"
            raise MismatchError(
                f"{where}: opt_state has state for the parameter '{name}', of shapes "
                f"{[x.shape for x in jax.tree.leaves(rows)]}, but params has "
                f"{found if shape is None else f'shape {shape} there'}. Pass the tree "
                "that the optimizer's `init` was given."
            )
        if name in seen:
            raise ValueError(
                f"{where}: opt_state holds two exact states for the parameter "
                f"'{name}'. Call it once for each optimizer, with the parameters "
                "that it steps. For a gradient, do that inside the loss."
            )
        seen.add(name)
        return rows._replace(params=jnp.asarray(tables[name]))

    def of_state(state: ExactState) -> dict[str, Stale]:
        if jnp.ndim(state_lib.history_of(state).now) != 1:
            raise ValueError(
                f"{where}: opt_state is a batch of states, as `vmap` or `pmap` gives. "
                "Put this call under `vmap` too, or take one of them."
            )
        fields = [trees.by_name(getattr(state, name)) for name in PER_ROW]
        for name in fields[0].keys() & _frozen_beside(state, opt_state):
            raise ValueError(
                f"{where}: the exact optimizer of '{name}' is outside its freeze_rows, "
                "and would move frozen rows. Put freeze_rows around the whole "
                "optimizer."
            )
        return {name: rows_of(name, fields) for name in fields[0]}

    return [(state, of_state(state)) for state in states]


def _frozen_beside(state: ExactState, opt_state: optax.OptState) -> set[str]:
    """Names the frozen tables that `state`'s optimizer could move by its momentum.

    Those are the tables of each `freeze_rows` that is not wrapped around the optimizer.
    """
    if not jax.tree.leaves((state.mu, state.nu, state.trace)):
        return set()
    names: set[str] = set()
    for node in trees.nodes(FreezeRowsState, opt_state):
        names |= _frozen_beside(state, node.inner_state)
        if not any(x is state for x in state_lib.find(node)):
            names |= trees.by_name(node.frozen).keys()
    return names


def _check_arguments(
    params: optax.Params, opt_state: optax.OptState, where: str
) -> None:
    """Raises for mistakes that would otherwise return stale rows silently."""
    is_raw = lambda x: isinstance(x, Mapping) and {"history", "last_step"} <= set(x)
    nodes = jax.tree.leaves(opt_state, is_leaf=is_raw)
    if state_lib.find(params) or opt_state is None or any(map(callable, nodes)):
        raise TypeError(
            f"{where} takes the parameters, and then the optimizer's state, but got "
            f"{type(params).__name__} and {type(opt_state).__name__}."
        )
    if state_lib.find(trees.nodes(optax.contrib.ScheduleFreeState, opt_state)):
        raise ValueError(
            f"{where}: optax.contrib.schedule_free adds updates to its own copy of the "
            "parameters, which an exact optimizer cannot follow. Use a dense optimizer."
        )
    if any(map(is_raw, nodes)):
        raise TypeError(
            f"{where}: opt_state holds a dict in place of an ExactState. Restore a "
            "checkpoint with `tx.init(params)` as its target. In NNX, pass "
            "`optimizer.opt_state`."
        )
