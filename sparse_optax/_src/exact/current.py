"""`current`, `averaged` and `flush`, which apply the steps that rows have missed."""

import weakref
from collections.abc import Sequence

import jax
import optax

from sparse_optax._src.base import dtypes, trees
from sparse_optax._src.base.aliases import PyTree
from sparse_optax._src.exact import corrections, faults, flushing, pairing
from sparse_optax._src.exact import history as history_lib
from sparse_optax._src.exact import state as state_lib
from sparse_optax._src.exact.corrections import Masks, Standing
from sparse_optax._src.exact.history import History, Stale
from sparse_optax._src.exact.state import PER_ROW, ExactState
from sparse_optax._src.rows import rounding, row_map
from sparse_optax._src.rows.arrays import per_entry
from sparse_optax._src.state import boxes, flags

# For each live array that `current` returned, maps its `id` to a leaf of the optimizer
# state that caught it up. `is_caught_up` reads this.
_CAUGHT_UP: dict[int, weakref.ref] = {}


def current(params: optax.Params, opt_state: optax.OptState) -> optax.Params:
    """Returns the parameters that the dense run would hold now.

    Use the result to evaluate and export. Go on training from `params` and `opt_state`
    as they are, or from the pair that `flush` gives, but never from this result: its
    rows would get their missed steps twice.

    A lookup in the result costs only its rows under `sparse_optax.grad` or `sparsify`.
    The derivative with respect to `params` is the identity.

    Args:
        params: The stored parameters. Those that no exact optimizer steps are returned
            unchanged.
        opt_state: Any optimizer state. It may hold exact states at any depth.

    Examples:
        >>> table, tx = jnp.zeros(100), so.exact.sgd(1.0, momentum=0.5)
        >>> state = tx.init(table)
        >>> for row in (0, 1):
        ...     grad = so.SparseGrad([row], [1.0], num_rows=100)
        ...     table, state = so.apply_gradients(tx, grad, state, table)
        >>> print(table[:2], so.exact.current(table, state)[:2])
        [-1. -1.] [-1.5 -1. ]
    """
    return _read(params, opt_state, "current")


def chosen_by(arguments: Sequence[PyTree], opt_state: optax.OptState) -> int | None:
    """Returns the index of the argument that `opt_state` fits, or None if none does."""

    def fits(params: optax.Params) -> bool:
        try:
            pairing.paired(params, opt_state, "current")
        except pairing.MismatchError:
            return False
        return True

    if len(arguments) == 1 or not state_lib.find(opt_state):
        return 0
    fitting = [i for i, params in enumerate(arguments) if fits(params)]
    if len(fitting) > 1:
        raise ValueError(
            "The optimizer's state fits more than one of the differentiated arguments. "
            "Leave it out, and call sparse_optax.exact.current inside the loss, on "
            "each argument with its own state."
        )
    return fitting[0] if fitting else None


def is_caught_up(params: optax.Params, opt_state: optax.OptState = None) -> bool:
    """Returns whether `params` came from `current`, called with `opt_state` if given.

    It misses arrays that have entered or left a `jit`, so use it only to report errors.
    """
    used = [_CAUGHT_UP[id(x)]() for x in jax.tree.leaves(params) if id(x) in _CAUGHT_UP]
    if opt_state is None or not used:
        return bool(used)
    return not set(map(id, used)).isdisjoint(map(id, jax.tree.leaves(opt_state)))


def refuse_caught_up(
    params: optax.Params, opt_state: optax.OptState, where: str
) -> None:
    if is_caught_up(params, opt_state):
        raise ValueError(
            f"{where} got the result of sparse_optax.exact.current, whose rows would "
            "get their missed steps twice. Pass the stored parameters, or go on from "
            "the pair that sparse_optax.exact.flush gives."
        )


def averaged(params: optax.Params, opt_state: optax.OptState) -> optax.Params:
    """Returns the moving average that `average` keeps, in the dtypes of `params`.

    Args:
        params: The stored parameters. A leaf with no average gets its `current` value.
        opt_state: An optimizer state that contains the state of `average`.

    Examples:
        >>> table, tx = jnp.zeros(2), so.exact.average(so.sgd(1.0), 0.75)
        >>> grad = so.SparseGrad([1], [1.0], num_rows=2)
        >>> table, state = so.apply_gradients(tx, grad, tx.init(table), table)
        >>> print(so.exact.averaged(table, state))
        [ 0.   -0.25]
    """
    result = _read(params, opt_state, "averaged")
    if all(x.history.average_kept is None for x in state_lib.find(opt_state)):
        raise ValueError(
            "exact.averaged: opt_state holds no average. Wrap the optimizer in "
            "sparse_optax.exact.average, and make the state with its `init`."
        )
    return result


def _read(params: optax.Params, opt_state: optax.OptState, caller: str) -> optax.Params:
    results = {}
    refuse_caught_up(params, opt_state, f"exact.{caller}")
    pairs = pairing.paired(params, opt_state, caller)
    masks = corrections.masks_of_tables(opt_state)
    for state, stored in pairs:
        history = jax.lax.stop_gradient(state_lib.history_of(state))
        for name, rows in stored.items():
            rows = rows._replace(average=rows.average if caller == "averaged" else None)
            own = corrections.standing(history, rows.last_step, masks[name])
            results[name] = row_map.row_map(
                _catch_up, (rows, masks[name]), (history, own)
            )
            faults.check_result(results[name], history, f"exact.{caller}", name)
            _CAUGHT_UP[id(results[name])] = weakref.ref(jax.tree.leaves(state)[-1])
            weakref.finalize(results[name], _CAUGHT_UP.pop, id(results[name]))
    return boxes.with_params(params, results)


def _catch_up(rows: tuple[Stale, Masks], shared: tuple[History, Standing]) -> jax.Array:
    (stale, masks), (history, own) = rows, shared
    entries = corrections.corrected_rows(history, own, stale.last_step, masks)
    dtype = dtypes.wide_dtype(*(x.dtype for x in jax.tree.leaves(stale)))
    cast = lambda x: x.astype(dtype) if dtypes.is_float(x.dtype) else x
    load = lambda x: per_entry(cast(x), stale.params)
    wide = jax.tree.map(load, stale._replace(last_step=entries))
    new = history_lib.caught_up(jax.tree.map(cast, history), wide)
    result = wide.params + new.params if new.average is None else new.average
    return result.astype(stale.params.dtype)


def flush(
    params: optax.Params, opt_state: optax.OptState
) -> tuple[optax.Params, optax.OptState]:
    """Brings every stored row and its state up to date. It costs the whole table.

    Training can go on from the result, whose parameters and moments are those of the
    dense run. Flush before you change rows by hand, or hand the state to another
    optimizer. 16-bit arrays are rounded stochastically.

    Args:
        params: The stored parameters.
        opt_state: Any optimizer state. It may hold exact states at any depth.

    Examples:
        >>> table, tx = jnp.zeros(100), so.exact.sgd(1.0, momentum=0.5)
        >>> state = tx.init(table)
        >>> for row in (0, 1):
        ...     grad = so.SparseGrad([row], [1.0], num_rows=100)
        ...     table, state = so.apply_gradients(tx, grad, state, table)
        >>> table, state = so.exact.flush(table, state)
        >>> print(table[:2], state.trace[:2])
        [-1.5 -1. ] [0.5 1. ]
    """
    refuse_caught_up(params, opt_state, "exact.flush")
    pairing.paired(params, opt_state, "flush")
    return settled(params, corrections.all_corrected(opt_state))


def settled(
    params: optax.Params, opt_state: optax.OptState
) -> tuple[optax.Params, optax.OptState]:
    """Flushes all rows. `corrections.all_corrected` must have run on `opt_state`."""
    new_params = {}
    new_states = []
    for state, stored in pairing.paired(params, opt_state, "flush"):
        history, (clock,) = state_lib.history_of(state), jax.tree.leaves(state.clock)
        key = rounding.subkey(rounding.step_key(0, clock), "flush")
        flushed = {
            name: flushing.flushed(history, rows, rounding.subkey(key, name))
            for name, rows in stored.items()
        }
        for name, rows in flushed.items():
            faults.check_result(rows.params, history, "exact.flush", name)
            new_params[name] = rows.params
        new_states.append(_with_rows(state, history_lib.cleared(history), flushed))
    states = iter(new_states)
    opt_state = state_lib.replaced(lambda _: next(states), opt_state)
    params = boxes.with_params(params, new_params)
    return params, flags.all_changed(opt_state) if new_states else opt_state


def _with_rows(
    state: ExactState, history: History, rows: dict[str, Stale]
) -> ExactState:
    def field(name: str) -> PyTree:
        take = lambda path, _: getattr(rows[trees.name_of(path)], name)
        return jax.tree.map_with_path(take, getattr(state, name))

    fields = {name: field(name) for name in PER_ROW}
    return state_lib.with_history(state, history)._replace(**fields)
