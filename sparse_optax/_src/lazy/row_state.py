"""The state that a stock transformation keeps for the rows of its sparse leaves."""

from collections.abc import Container

import jax
import optax

from sparse_optax._src.base import dtypes, trees
from sparse_optax._src.engine.leaves import Gradient, Leaves
from sparse_optax._src.state import layout, states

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
_NEVER_LAZY = {
    optax.MultiStepsState: _ACCUMULATE,
    optax.ApplyEvery: _ACCUMULATE,
    optax.LookaheadState: _WHOLE_TABLE,
    optax.ScaleByBacktrackingLinesearchState: _WHOLE_TABLE,
    optax.ScaleByZoomLinesearchState: _WHOLE_TABLE,
}


def row_owners(
    tx: optax.GradientTransformation, flat: Leaves, state: optax.OptState
) -> dict[str, int]:
    """Maps the path of each per-row array of `state` to its sparse leaf's position."""
    row_axes = {i: grad.row_axes for i, grad in flat.sparse.items()}
    if not row_axes or not (held := layout.shapes_in(state)):
        return {}
    owners, initial = {}, layout.probe(tx, _as_params(flat), row_axes)
    for path, array in trees.by_path(initial).items():
        if array.table is None or path not in held:
            continue
        if held[path] != array.shape:
            leaf = flat[array.table]
            raise ValueError(
                f"{leaf.where}: a gradient that stands for shape {leaf.grad.shape} "
                f"needs state of shape {array.shape}, but it has shape {held[path]}. "
                "Check num_rows and the width of the values against the table that "
                "`init` was given."
            )
        owners[path] = array.table
    return owners


def why_never_lazy(
    tx: optax.GradientTransformation,
    flat: Leaves,
    state: optax.OptState,
    owners: Container[str],
) -> str | None:
    """Returns why `tx` cannot take a lazy step with this state, or None if it can."""
    for node_type in states.node_types(state):
        if reason := _NEVER_LAZY.get(node_type):
            return reason
    others = {k: x for k, x in layout.shapes_in(state).items() if k not in owners}
    if not others:
        return None
    growth = lambda i, axis: int(flat[i].is_sparse)
    larger = layout.shapes_in(layout.grown_state(tx, _as_params(flat), growth))
    # If an array in `others` grows with a table, it is factored, as in Adafactor.
    # `larger` may lack a path, since `optax.monitor` adds to its state after `init`.
    is_factored = any(larger.get(path, x) != x for path, x in others.items())
    return _FACTORED if is_factored else None


def _as_params(flat: Leaves) -> optax.Params:
    """Returns shapes to stand in for the parameters, as `flat.params` may be None."""
    return flat.tree.unflatten(wide_shape(leaf.grad) for leaf in flat)


def wide_shape(array: Gradient) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, dtypes.widened_dtype(array.dtype))
