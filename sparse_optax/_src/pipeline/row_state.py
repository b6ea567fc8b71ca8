"""Finding the arrays of a transformation's state that follow a table's rows."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src import dtypes
from sparse_optax._src.catch_up import state as exact_state
from sparse_optax._src.engine.leaves import Leaf
from sparse_optax._src.sparse_grad import is_sparse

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


def node_types(state: Any) -> list[type]:
    """The types of all nodes of `state`, outermost first."""
    found: list[type] = []
    jax.tree.structure(state, is_leaf=lambda node: bool(found.append(type(node))))  # type: ignore[func-returns-value]
    return found


def _shapes_in(state: Any) -> dict[tuple, tuple]:
    """By path, but for scalars and histories, which grow with the rows too."""
    state = exact_state.map_waiting(lambda x: x._replace(missed=None), state)
    pairs = jax.tree.leaves_with_path(exact_state.replaced(lambda _: None, state))
    return {path: jnp.shape(x) for path, x in pairs if jnp.ndim(x)}


def _initial_shapes(
    tx: optax.GradientTransformation, flat: Sequence[Leaf], tree: Any, growth: Callable
) -> dict[tuple, tuple]:
    """Those of `tx.init`, once each axis of a sparse leaf has grown by `growth`."""

    def stand_in(i: int, grad: Any) -> jax.ShapeDtypeStruct:
        shape = grad.shape
        if is_sparse(grad):
            sizes = enumerate(shape)
            shape = [size + growth(i, axis < grad.row_axes) for axis, size in sizes]
        return jax.ShapeDtypeStruct(shape, dtypes.widened_dtype(grad.dtype))

    params = tree.unflatten(stand_in(i, leaf.grad) for i, leaf in enumerate(flat))
    return _shapes_in(jax.eval_shape(tx.init, params))


def row_owners(
    tx: optax.GradientTransformation, flat: Sequence[Leaf], tree: Any, state: Any
) -> dict[tuple, int]:
    """The path of each per-row array of `state`, and the sparse leaf that it follows.

    They are those that `init` makes longer for a longer table. Each table grows by
    another small number, which tells them apart, and keeps labels that go by size.
    """
    sparse = {leaf.path: i for i, leaf in enumerate(flat) if is_sparse(leaf.grad)}
    known = exact_state.per_row_arrays(state)
    owners = {path: sparse[leaf] for path, leaf in known.items() if leaf in sparse}
    if not sparse or not (held := _shapes_in(state)):
        return owners

    by_growth = dict(enumerate(sparse.values(), 1))
    growths = {i: growth for growth, i in by_growth.items()}
    expected = _initial_shapes(tx, flat, tree, lambda i, is_row: 0)
    longer = _initial_shapes(tx, flat, tree, lambda i, is_row: is_row * growths[i])
    for path in expected.keys() & longer.keys() & held.keys():
        shape = expected[path]
        if (i := by_growth.get(growth := longer[path][0] - shape[0])) is None:
            continue
        grad = flat[i].grad
        dims, rest = grad.shape[: grad.row_axes], shape[grad.row_axes :]
        if (shape, longer[path]) != (dims + rest, (*(x + growth for x in dims), *rest)):
            continue
        if held[path] != shape:
            raise ValueError(
                f"{flat[i].where}: a gradient that stands for shape {grad.shape} needs "
                f"state of shape {shape}, but it has shape {held[path]}. Check "
                "num_rows and the width of the values against the table that `init` "
                "was given."
            )
        owners[path] = i
    return owners


def why_never_lazy(
    tx: optax.GradientTransformation,
    flat: Sequence[Leaf],
    tree: Any,
    state: Any,
    owners: dict[tuple, int],
) -> str | None:
    """Why it has no meaning to leave the skipped rows of `state` as they are, if so."""
    for node_type in node_types(state):
        if reason := _NEVER_LAZY.get(node_type):
            return reason
    others = {path: x for path, x in _shapes_in(state).items() if path not in owners}
    if not others:
        return None
    larger = _initial_shapes(tx, flat, tree, lambda i, is_row: 1)
    # `state` may have more than `init` gives, as `optax.monitor` adds measurements.
    is_factored = any(larger.get(path, x) != x for path, x in others.items())
    return _FACTORED if is_factored else None
