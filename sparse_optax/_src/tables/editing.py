"""Reading, writing and resetting rows of tables together with their optimizer state."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.base import jax_internals, trees
from sparse_optax._src.base.aliases import PrefixTree, PyTree
from sparse_optax._src.rows import earlier_reads
from sparse_optax._src.tables import arguments, compiled, row_call

_NO_ROOM = (
    "write_rows: `accumulate` has no room for the pending gradients of {} rows. Write "
    "them before its next step, and not as copies; or drop them with "
    "`del rows['pending']`."
)


def read_rows(
    tx: optax.GradientTransformation,
    params: optax.Params,
    opt_state: optax.OptState,
    ids: PyTree,
    *,
    row_axes: PrefixTree = None,
) -> dict[str, PyTree]:
    """Returns some rows of the tables with their optimizer state, for `write_rows`.

    Under an exact optimizer the rows are brought up to date, so they may be written
    back at any later step.

    Args:
        tx: Any optimizer that keeps its state row by row, stock optax included.
        params: The parameters that `tx` trains.
        opt_state: The state of `tx`.
        ids: A tree like `params` of integer arrays, which may leave out a leaf or have
            None for it. A negative id is padding, and reads zeros.
        row_axes: For a stack of tables, how many leading axes number the rows. A
            number, or a prefix tree of numbers. The default is the optimizer's
            `row_axes`, or 1 if the optimizer keeps no state by row.

    Returns:
        A dict of plain arrays, whose shapes begin with the shape of their table's ids.
        `"params"` and `"opt_state"` are trees like those arguments, with None where no
        rows were read. Under `accumulate`, `"pending"` has the rows' pending gradients.

    Examples:
        >>> table, tx = jnp.arange(5.0), so.adagrad(0.1, initial_accumulator_value=2.0)
        >>> rows = so.read_rows(tx, table, tx.init(table), [3, 1])
        >>> print(rows["params"], rows["opt_state"].accumulator)
        [3. 1.] [2. 2.]
    """
    call, ids = row_call.checked("read_rows", tx, params, opt_state, ids, row_axes)
    return _noted(compiled.read(call, params, opt_state, ids), ids, params)


def write_rows(
    tx: optax.GradientTransformation,
    params: optax.Params,
    opt_state: optax.OptState,
    ids: PyTree,
    rows: Mapping[str, Any],
    *,
    row_axes: PrefixTree = None,
) -> tuple[optax.Params, optax.OptState]:
    """Puts rows from `read_rows` at any ids, and returns `(params, opt_state)`.

    Padding is skipped, and an id that repeats gets the first of its rows. The write is
    in place inside a `jit` that `params` and `opt_state` are donated to. See
    `read_rows` for the arguments.

    Examples:
        >>> table, tx = jnp.arange(5.0), so.adagrad(0.1)
        >>> rows = so.read_rows(tx, table, state := tx.init(table), [3, 1])
        >>> print(so.write_rows(tx, table, state, [0, -1], rows)[0])
        [3. 1. 2. 3. 4.]
    """
    if not (isinstance(rows, Mapping) and "params" in rows):
        raise TypeError(
            f"write_rows needs the dict that read_rows gives, but got {type(rows)}. To "
            "set new values with fresh state, use reset_rows."
        )
    call, ids = row_call.checked("write_rows", tx, params, opt_state, ids, row_axes)
    rows = _noted(trees.by_name(rows), ids, params)  # `rows` may come from `params`
    ids = after_reads(ids, params)
    params, opt_state, lost = compiled.write(call, params, opt_state, ids, rows)
    if lost is not None and jax_internals.is_traced(lost):
        report = lambda require, lost: require(lost == 0, _NO_ROOM, lost)
        jax_internals.check_under_checkify(report, lost)
    elif lost:
        raise ValueError(_NO_ROOM.format(lost))
    return params, opt_state


def reset_rows(
    tx: optax.GradientTransformation,
    params: optax.Params,
    opt_state: optax.OptState,
    ids: PyTree,
    values: PyTree,
    *,
    row_axes: PrefixTree = None,
) -> tuple[optax.Params, optax.OptState]:
    """Sets rows to `values`, with the state that `tx.init` would give them.

    The rows then train as if no batch had listed them yet, and `accumulate` drops their
    pending gradients. State that all rows share, such as the count of steps, stays.
    Returns `(params, opt_state)`, and is otherwise like `write_rows`.

    `values` is a tree like `ids`, with a row for each id, or one row or number for all.

    Examples:
        >>> table, tx = jnp.ones(3), so.adagrad(0.5)
        >>> grad = so.SparseGrad([0, 1], [2.0, 2.0], num_rows=3)
        >>> table, state = so.apply_gradients(tx, grad, tx.init(table), table)
        >>> table, state = so.reset_rows(tx, table, state, [1], 7.0)
        >>> print(table.round(2), state.accumulator)
        [0.5 7.  1. ] [4. 0. 0.]
    """
    call, ids = row_call.checked("reset_rows", tx, params, opt_state, ids, row_axes)
    values = arguments.for_tables(values, params, "reset_rows: `values`")
    for name in values.keys() - ids.keys():
        raise ValueError(
            f"reset_rows: {arguments.describe(name)} has values but no ids. Give it "
            "both, or neither."
        )
    values = {name: jnp.asarray(x) for name, x in values.items()}
    return compiled.reset(call, params, opt_state, after_reads(ids, params), values)


def _noted(rows: dict, names: Iterable[str], params: optax.Params) -> dict[str, PyTree]:
    """Records `rows` as reads of the named tables, which later writes must wait for."""
    for table in map(trees.by_name(params).get, names):
        earlier_reads.noted(table, rows)
    return rows


def after_reads(ids: dict, params: optax.Params) -> dict[str, jax.Array]:
    tables = trees.by_name(params)
    return {name: earlier_reads.awaited_by(x, tables[name]) for name, x in ids.items()}
