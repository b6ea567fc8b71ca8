"""Finding out, without running it, how a transformation depends on the rows."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src import dtypes, jax_internals, jaxprs, sparse_grad
from sparse_optax._src.catch_up import state as exact_state
from sparse_optax._src.engine.leaves import Leaf
from sparse_optax._src.pipeline import padding
from sparse_optax._src.rows.programs import splitting
from sparse_optax._src.sparse_grad import is_sparse

_FIRST_PROBE = 1009

_ACCUMULATE = (
    "holds gradients back, and would lose those of rows that its last step does not "
    "list. Use sparse_optax.accumulate"
)
_DENSE_ONLY = "Give it the dense leaves only, with sparse_optax.partition"
_WHOLE_TABLE = f"needs the whole table. {_DENSE_ONLY}"
_FACTORED = (
    "keeps state that is factored, flattened or stacked, not one entry per row. Use "
    "sparse_optax.rowwise_adagrad or rowwise_adam for the tables. "
) + _DENSE_ONLY
_COUNTS_ROWS = (
    "divides by the number of rows, so its result would depend on padding and repeats. "
    "Use optax.clip_by_global_norm or sparse_optax.with_lars for the tables. "
) + _DENSE_ONLY
_CHOOSES_BY_SIZE = (
    "chooses what to do by the size of a leaf, and would see only the listed rows. "
    "Give labels and masks as trees, or use sparse_optax.partition or "
    "sparse_optax.masked, whose functions see whole shapes"
)
_HAS_ALL_ROWS = (
    "uses an array as long as the table, such as a mask. To keep some rows still, use "
    "sparse_optax.freeze_rows. For a factor on each row, scale the looked-up rows' "
    "gradient in the loss"
)
_REFUSED_STATES = {
    optax.MultiStepsState: _ACCUMULATE,
    optax.ApplyEvery: _ACCUMULATE,
    optax.LookaheadState: _WHOLE_TABLE,
    optax.ScaleByBacktrackingLinesearchState: _WHOLE_TABLE,
    optax.ScaleByZoomLinesearchState: _WHOLE_TABLE,
}


def node_types(state: Any) -> list[type]:
    """The types of all nodes of `state`, outermost first."""
    found: list[type] = []
    jax.tree.structure(state, is_leaf=lambda node: bool(found.append(type(node))))  # type: ignore[func-returns-value]
    return found


def _refusal(flat: Sequence[Leaf], state: Any, reason: str) -> ValueError:
    where = next(leaf.where for leaf in flat if is_sparse(leaf.grad))
    names = [t.__name__ for t in node_types(state) if hasattr(t, "_fields")]
    return ValueError(
        f"{where} is sparse, and sparse_optax.lazy cannot run this transformation "
        f"(state: {', '.join(dict.fromkeys(names)) or 'none'}) on its listed rows: it "
        f"{reason}."
    )


def refuse_known_states(flat: Sequence[Leaf], state: Any) -> None:
    for node_type in node_types(state):
        if reason := _REFUSED_STATES.get(node_type):
            raise _refusal(flat, state, reason)


def _resized(flat: Sequence[Leaf], tree: Any, rows: Callable, columns: int = 0) -> Any:
    """Stand-in parameters, in which the sparse leaf `i` has `rows(i, grad)` rows.

    A stack keeps its number of axes, and None leaves it its own shape.
    """

    def stand_in(i: int, leaf: Leaf) -> jax.ShapeDtypeStruct:
        shape = leaf.grad.shape
        if is_sparse(leaf.grad):
            own, count = leaf.grad.row_axes, rows(i, leaf.grad)
            leading = shape[:own] if count is None else (count, *[1] * (own - 1))
            shape = (*leading, *(size + columns for size in shape[own:]))
        return jax.ShapeDtypeStruct(shape, dtypes.widened_dtype(leaf.grad.dtype))

    return tree.unflatten(stand_in(i, leaf) for i, leaf in enumerate(flat))


def row_owners(
    tx: optax.GradientTransformation, flat: Sequence[Leaf], tree: Any, state: Any
) -> dict[tuple, int]:
    """The path of each per-row array of `state`, and the sparse leaf it follows."""
    sparse = {leaf.path: i for i, leaf in enumerate(flat) if is_sparse(leaf.grad)}
    # An exact state tells which these are. Its history grows with the rows too.
    known = exact_state.per_row_arrays(state)
    owners = {path: sparse[leaf] for path, leaf in known.items() if leaf in sparse}

    def others(state: Any) -> dict:
        rest = exact_state.replaced(lambda _: None, state)
        return dict(jax.tree.leaves_with_path(rest))

    arrays = others(state)
    if not sparse or not any(map(jnp.ndim, arrays.values())):
        return owners

    def state_at(rows: int) -> dict:
        params = _resized(flat, tree, lambda i, _: rows + i)
        return others(jax.eval_shape(tx.init, params))

    first, second = state_at(_FIRST_PROBE), state_at(2 * _FIRST_PROBE)
    # `state` may have more, as `optax.monitor` adds measurements, and other clocks.
    needed = {path for path, array in first.items() if array.ndim}
    if first.keys() != second.keys() or not needed <= arrays.keys():
        raise _refusal(flat, state, _CHOOSES_BY_SIZE)
    for path, a in first.items():
        b = second[path]
        if a.shape == b.shape:
            continue
        i = a.shape[0] - _FIRST_PROBE
        if not 0 <= i < len(flat) or b.shape != (2 * _FIRST_PROBE + i, *a.shape[1:]):
            raise _refusal(flat, state, _FACTORED)
        own = flat[i].grad.row_axes
        if a.ndim < own:
            raise _refusal(flat, state, _FACTORED)
        array, expected = arrays[path], (*flat[i].grad.shape[:own], *a.shape[own:])
        if array.shape != expected:
            raise ValueError(
                f"{flat[i].where}: a gradient that stands for shape "
                f"{flat[i].grad.shape} needs state of shape {expected}, but it has "
                f"shape {array.shape}. Check num_rows and the width of the values "
                "against the table that `init` was given."
            )
        owners[path] = i
    return owners


def check_keeps_final_updates(
    tx: optax.GradientTransformationExtraArgs,
    flat: Sequence[Leaf],
    tree: Any,
    extra: dict[str, Any],
) -> None:
    """Raises unless `tx` returns each final update as it got it."""
    if not any(sparse_grad.is_final(leaf.grad) for leaf in flat):
        return
    params = _resized(flat, tree, lambda i, _: _FIRST_PROBE + i)
    update = lambda *args: tx.update(*args, **extra)[0]
    closed = jax.make_jaxpr(update)(params, jax.eval_shape(tx.init, params), params)
    jaxpr, _ = jax_internals.open_up(closed)
    for leaf, given, result in zip(flat, jaxpr.invars, jaxpr.outvars, strict=False):
        if result is not given:
            sparse_grad.check_may_change(leaf.grad, leaf.where)


def _at_least_2(count: Any) -> int:
    """An axis of length 0 or 1, or a symbolic one, would be traced in another way."""
    return max(count, 2) if isinstance(count, int) else _FIRST_PROBE


def check_runs_on_listed_rows(
    tx: optax.GradientTransformationExtraArgs,
    flat: Sequence[Leaf],
    tree: Any,
    state: Any,
    extra: dict[str, Any],
) -> tuple[bool, int | None]:
    """Raises if `tx` has state per column, or minds how many rows it is given.

    Returns whether it has a sum or the like, which padding must be kept out of. Also
    a number of rows that no array has, if `tx` does the same with that many.
    """
    probes = [
        _resized(flat, tree, lambda i, _: _FIRST_PROBE + i),
        _resized(flat, tree, lambda i, _: 2 * _FIRST_PROBE + i),
        _resized(flat, tree, lambda i, _: _FIRST_PROBE + i, columns=1),
    ]
    states = [jax.eval_shape(tx.init, params) for params in probes]
    for base, longer, wider in zip(*map(jax.tree.leaves, states), strict=False):
        if base.shape == longer.shape != wider.shape:
            raise _refusal(flat, state, _FACTORED)

    def program(num_rows: Callable[[Any], int | None]) -> list[str]:
        params = _resized(flat, tree, lambda _, grad: num_rows(grad))
        update = lambda params, state: tx.update(params, state, params, **extra)
        own_state = jax.eval_shape(tx.init, params)
        return jaxprs.outline(jax.make_jaxpr(update)(params, own_state))

    whole = program(lambda x: None if x.row_axes > 1 else _at_least_2(x.num_rows))
    try:
        listed = program(lambda grad: _at_least_2(grad.indices.size))
        longer = program(lambda grad: _at_least_2(grad.indices.size) + 3)
    except (IndexError, TypeError, ValueError) as error:
        raise _refusal(flat, state, _HAS_ALL_ROWS) from error
    # A mean over rows shows as a constant that changes with their number.
    if listed != longer:
        raise _refusal(flat, state, _COUNTS_ROWS)
    if listed != whole:
        raise _refusal(flat, state, _CHOOSES_BY_SIZE)
    length = splitting.unused_length([x.grad for x in flat], state)
    reduces = any(line.split()[0] in padding.REDUCTIONS for line in listed)
    return reduces, length if listed == program(lambda _: length) else None
