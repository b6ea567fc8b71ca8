"""`sparsify`."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax

from sparse_optax._src import interception, jax_internals, jaxprs, warning
from sparse_optax._src.autodiff import (
    deferring,
    dense_values,
    final_updates,
    handover,
    lagging,
    rejit,
    tracing,
    values,
)
from sparse_optax._src.autodiff.graph import Graph, reachable
from sparse_optax._src.autodiff.history import History
from sparse_optax._src.autodiff.interpreter import Interpreter
from sparse_optax._src.autodiff.primitives import EVALUATORS, indexing
from sparse_optax._src.autodiff.selection import Shape
from sparse_optax._src.autodiff.survey import Survey, warn_of_whole_work
from sparse_optax._src.autodiff.tracing import Traced
from sparse_optax._src.autodiff.values import Leak, Sparse
from sparse_optax._src.catch_up import waiting
from sparse_optax._src.jax_internals import Jaxpr
from sparse_optax._src.rows import dispatch, row_map

_MAX_TRACES = 32


def sparsify(step: Callable) -> Callable:
    """Makes a training step written with stock JAX and optax cost what it looks up.

    Stock code computes what it did, on the listed rows of each table's gradient:
    the other rows stay zero, even times NaN. Our transformations see a
    `SparseGrad`, and so update the listed rows only. Code that needs a table's
    gradient dense gets it, with a `DenseGradientWarning`. Under an exact optimizer,
    the loss sees the rows of `exact.current`.

    Args:
        step: A pure function that can be jitted. It is traced twice or more.
            Arguments that are not arrays stay static.

    Returns:
        A function with the same arguments and results, all of them dense. Jit it
        and donate the tables, so that they are updated in place.

    Examples:
        >>> tx = optax.chain(optax.clip_by_global_norm(1.0), so.sgd(0.5))
        >>> @jax.jit
        ... @so.sparsify
        ... def step(table, state, ids):
        ...     grads = jax.grad(lambda table: table[ids].sum())(table)
        ...     updates, state = tx.update(grads, state, table)
        ...     return optax.apply_updates(table, updates), state
        >>> table = jnp.ones(4)
        >>> print(step(table, tx.init(table), jnp.array([2]))[0])
        [1.  1.  0.5 1. ]
    """
    if not callable(step):
        raise TypeError(f"sparsify takes a function, but got {step!r}.")
    if isinstance(step, jax.stages.Wrapped):
        return rejit.rejitted(step, call_sparsely, lambda trace: _attempt({}, trace)[0])

    @functools.wraps(step)
    def sparse_step(*args: Any, **kwargs: Any) -> Any:
        return call_sparsely(step, args, kwargs)

    return sparse_step


def call_sparsely(
    step: Callable, args: tuple, kwargs: dict[str, Any], *, minds_small: bool = True
) -> Any:
    """Without `minds_small`, there is no warning where dense work costs little."""
    plan: handover.Plan = {}
    for _ in range(_MAX_TRACES):
        traced, attempt = _attempt(plan, lambda: tracing.trace(step, args, kwargs))
        traced = dataclasses.replace(traced, jaxpr=lagging.caught_up(traced.jaxpr))
        jaxpr, interp = _rewrite(traced, attempt)
        if attempt.next_plan == plan:
            _warn_of(interp, traced, minds_small)
            _warn_of_catching_up(jaxpr)
            return traced.results.filled(jax_internals.evaluate(jaxpr, *traced.inputs))
        plan = attempt.next_plan
    raise ValueError(
        f"sparsify traced the step {_MAX_TRACES} times, and its sparse gradients kept "
        "changing. The step must do the same work each time it is called."
    )


def _attempt(plan: handover.Plan, trace: Callable) -> tuple[Any, handover.Attempt]:
    """Calls `trace` with our transformations intercepted."""

    def run(attempt: handover.Attempt) -> tuple[Any, handover.Attempt]:
        # A new context also keeps inner `jit`s from reusing their last trace.
        with interception.interceptor(attempt.intercept):
            return trace(), attempt

    quick = handover.Attempt(plan)
    try:
        return run(quick)
    except Exception:
        if not quick.has_skipped:
            raise
    return run(handover.Attempt(plan, rehearses=True))


def _rewrite(traced: Traced, attempt: handover.Attempt) -> tuple[Jaxpr, Interpreter]:
    """The sparse form of a traced step, and the interpreter that knows its leaks."""
    jaxpr = jax_internals.without_dead_code(traced.jaxpr)
    body, consts = jax_internals.open_up(jaxpr)
    graph = Graph(traced.jaxpr)
    # A table is an array that the step both takes and returns, or that it catches up.
    returned = {var.aval.shape for var in body.outvars}
    caught_up = {
        x.shape for x in graph.computed if x.made and x.made.name == row_map.NAME
    }
    tables = {i for i, x in enumerate(traced.inputs) if x.shape in returned | caught_up}
    final_updates.check(graph)
    survey = Survey(graph, tables)
    ends = returned | {var.aval.shape for var in (*body.constvars, *body.invars)}
    stepped = _stepped_shapes(jaxpr) | deferring.written_shapes(jaxpr)
    shapes = (indexing.written_shapes(jaxpr) | stepped) & ends
    shapes |= {traced.inputs[position].shape for position in survey.looked_up}

    def run(interp: Interpreter, *inputs: jax.Array) -> list[Any]:
        tagged = traced.symbolic_inputs(interp.has_table_shape, inputs)
        # State that counts steps is closed over, as all integers are.
        closed_over = [
            dense_values.Table(x, f"closed over {i}")
            if var.aval.shape in stepped and var.aval.dtype == "uint32"
            else x
            for i, (x, var) in enumerate(zip(consts, body.constvars, strict=True))
        ]
        metrics = range(len(body.outvars))
        results = interp.run(jaxpr, *tagged, metrics=metrics, consts=closed_over)
        for result in results:
            dense_values.keep(result)
        shown = (x.as_shown() if isinstance(x, Sparse) else x for x in results)
        return list(map(values.dense, shown))

    def rewritten(history: History) -> tuple[Jaxpr, Interpreter]:
        evaluators = (
            EVALUATORS
            | attempt.evaluators
            | {jaxprs.DEFERRED_STEP: [deferring.evaluate]}
        )
        interp = Interpreter(evaluators, frozenset(shapes), survey, history)
        sparse = jax.make_jaxpr(functools.partial(run, interp))(*traced.inputs)
        return jax_internals.without_dead_code(sparse), interp

    first = rewritten(history := History())
    better = None if attempt.has_skipped else history.with_hindsight()
    return rewritten(better) if better else first


def _stepped_shapes(jaxpr: Jaxpr, with_state: bool = False) -> set[Shape]:
    """The shapes of the arrays that our optimizers write rows of."""
    return {
        eqn.outvars[result].aval.shape
        for eqn in jaxprs.equations(jaxpr)
        if (traced := dispatch.traced(eqn))
        and (traced.operands.slots or not with_state)
        for result in traced.written
    }


def _warn_of_catching_up(jaxpr: Jaxpr) -> None:
    stepped = _stepped_shapes(jaxpr)
    is_large = lambda x: (
        isinstance(n := math.prod(x[:-1] or x), int) and n >= warning.MANY_ROWS
    )
    for shape in filter(is_large, lagging.caught_up_whole(jaxpr) & stepped):
        warning.warn_dense(
            f"sparsify: a stage before the exact optimizer reads all of a table of "
            f"shape {shape}, so each step brings all its rows up to date. Keep the "
            "stage off the table with optax.masked."
        )
    stepped = set(filter(is_large, _stepped_shapes(jaxpr, with_state=True)))
    is_shown = lambda eqn: waiting.SCOPE in jax_internals.scope_names(eqn)
    is_whole = lambda eqn: (
        is_shown(eqn) and any(x.aval.shape in stepped for x in eqn.outvars)
    )
    if not any(map(is_whole, jaxprs.equations(jaxpr))):
        return
    # The graph also knows what a custom derivative takes and does not use.
    graph = Graph(jaxpr)
    for node in reachable(graph.outputs, graph.sources):
        if node.made and is_whole(node.made.eqn):
            return warning.warn_dense(
                f"The step uses all of a table of shape {node.shape} or of its "
                f"optimizer state, which {jaxprs.user_line(node.blamed)} takes from a "
                "TrainState. So each step will cost the whole table. Use only "
                "looked-up rows in the step, and log, average or edit whole tables "
                "outside it, now and then."
            )


def _warn_of(interp: Interpreter, traced: Traced, minds_small: bool) -> None:
    """Warns once for each table whose gradient turned dense."""

    def is_costly(leak: Leak) -> bool:
        rows = leak.rows.selection
        is_large = isinstance(rows.num_rows, int) and rows.num_rows >= warning.MANY_ROWS
        return minds_small or (is_large and rows.is_short)

    leaks = [x for x in interp.leaks if not x.is_accepted and is_costly(x)]
    trained = {traced.input_names[position] for position in interp.survey.trained}
    pairs = zip(traced.inputs[::-1], traced.input_names[::-1], strict=True)
    returned = {aval.shape for aval in traced.jaxpr.out_avals}
    first_of_shape = {x.shape: name for x, name in pairs if x.shape in returned}
    named = {leak.shape for leak in leaks if leak.tables}
    tables: dict[str, Leak] = {}
    for leak in leaks:
        for name, shape in leak.tables.items():
            if name in trained or leak.is_gradient_of(shape):
                tables.setdefault(name, leak)
        is_loose = not (leak.tables or leak.is_contracted)
        if is_loose and leak.shape in first_of_shape and leak.shape not in named:
            tables.setdefault(f"a table shaped like {first_of_shape[leak.shape]}", leak)
    warn_of_whole_work([] if tables else interp.survey.unmovable)
    for name, leak in tables.items():
        warning.warn_dense(
            f"sparsify: the gradient of {name.replace('.stored_', '.')} turns dense at "
            f"{jaxprs.user_line(leak.origin)}, so each step will cost as much as "
            "the whole table. If that is a stock optax stage, let the "
            "`apply_gradients` of a sparse_optax.TrainState run it, or wrap it in "
            "`sparse_optax.lazy`. If it is the model, use only the looked-up rows "
            "there, or mark the leaf False in the state's `tables=` to accept the cost."
        )
