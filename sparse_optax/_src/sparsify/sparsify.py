"""`sparsify`, which traces a whole step and runs it with sparse gradients."""

import dataclasses
import functools
from collections.abc import Callable, Set
from typing import Any, TypeVar

import jax

from sparse_optax._src.base import interception, jax_internals, jaxprs
from sparse_optax._src.base.aliases import PyTree, Shape
from sparse_optax._src.base.jax_internals import Jaxpr
from sparse_optax._src.jaxpr import tracing
from sparse_optax._src.jaxpr.graph import Graph
from sparse_optax._src.jaxpr.survey import Survey
from sparse_optax._src.jaxpr.tracing import TracedCall
from sparse_optax._src.rewrite import dense_values, values
from sparse_optax._src.rewrite.interpreter import Interpreter
from sparse_optax._src.rewrite.primitives import EVALUATORS, indexing
from sparse_optax._src.rewrite.table_writes import TableWrites
from sparse_optax._src.rewrite.values import Sparse
from sparse_optax._src.rows import joint, row_map
from sparse_optax._src.sparsify import (
    deferring,
    dense_work,
    final_updates,
    handover,
    lagging,
    rejit,
)

_MAX_TRACES = 32
_Trace = TypeVar("_Trace")


def sparsify(step: Callable) -> Callable:
    """Makes a stock JAX and optax training step cost only the rows that it looks up.

    Stock code runs as written, but only on the listed rows of each table's gradient.
    The other rows stay zero, even if multiplied by NaN. Our transformations see a
    `SparseGrad`, and so update the listed rows only. Code that needs a table's dense
    gradient gets it, with a `DenseGradientWarning`. Under an exact optimizer, the loss
    sees the rows of `exact.current`.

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
    step: Callable,
    args: tuple,
    kwargs: dict,
    *,
    minds_small: bool = True,
    table_shapes: Set[Shape] = frozenset(),
) -> PyTree:
    """Runs `step` sparsely. With `minds_small`, it warns about small tables too.

    Arguments of `table_shapes` count as tables even if the step only reads them.
    """
    plan: handover.KnownForms = {}
    for _ in range(_MAX_TRACES):
        traced, attempt = _attempt(plan, lambda: tracing.trace(step, args, kwargs))
        traced = dataclasses.replace(traced, jaxpr=lagging.caught_up(traced.jaxpr))
        jaxpr, interp = _rewrite(traced, attempt, table_shapes)
        if attempt.next_plan == plan:
            dense_work.warn_of_leaks(interp, traced, minds_small)
            dense_work.warn_of_catching_up(jaxpr)
            jaxpr = joint.joined(jaxpr)
            return traced.results.filled(jax_internals.evaluate(jaxpr, *traced.inputs))
        plan = attempt.next_plan
    raise ValueError(
        f"sparsify traced the step {_MAX_TRACES} times, and its sparse gradients kept "
        "changing. The step must do the same work each time it is called."
    )


def _attempt(
    plan: handover.KnownForms, trace: Callable[[], _Trace]
) -> tuple[_Trace, handover.Attempt]:

    def run(attempt: handover.Attempt) -> tuple[_Trace, handover.Attempt]:
        # JAX's trace cache is keyed on the interceptor, so inner `jit`s trace anew.
        with interception.interceptor(attempt.intercept):
            return trace(), attempt

    quick = handover.Attempt(plan)
    try:
        return run(quick)
    except Exception:
        if not quick.has_skipped:
            raise
    return run(handover.Attempt(plan, rehearses=True))


def _rewrite(
    traced: TracedCall, attempt: handover.Attempt, table_shapes: Set[Shape]
) -> tuple[Jaxpr, Interpreter]:
    """Returns the rewritten jaxpr, and its interpreter, which lists the `leaks`."""
    jaxpr = jax_internals.without_dead_code(traced.jaxpr)
    body, consts = jax_internals.open_up(jaxpr)
    graph = Graph(traced.jaxpr)
    # A table is an array that the step both takes and returns, or that it catches up.
    returned = {var.aval.shape for var in body.outvars}
    caught_up = {x.shape for x in graph.named(row_map.NAME)}
    known = returned | caught_up | table_shapes
    tables = {i for i, x in enumerate(traced.inputs) if x.shape in known}
    final_updates.check(graph)
    survey = Survey(graph, tables)
    ends = returned | {var.aval.shape for var in (*body.constvars, *body.invars)}
    updated = dense_work.updated_shapes(jaxpr) | deferring.written_shapes(jaxpr)
    shapes = (indexing.written_shapes(jaxpr) | updated) & ends
    shapes |= {traced.inputs[position].shape for position in survey.looked_up}

    def run(interp: Interpreter, *inputs: jax.Array) -> list[jax.Array]:
        tagged = interp.inputs_for(traced, inputs)
        # Integer state, such as `last_step`, is a constant of the trace, not an input.
        # The step writes rows of it too, so wrap it in a `Table` like the inputs.
        closed_over = [
            dense_values.Table(x, f"closed over {i}")
            if var.aval.shape in updated and var.aval.dtype == "uint32"
            else x
            for i, (x, var) in enumerate(zip(consts, body.constvars, strict=True))
        ]
        metrics = range(len(body.outvars))
        results = interp.run(jaxpr, *tagged, metrics=metrics, consts=closed_over)
        for result in results:
            dense_values.keep(result)
        shown = (x.as_shown() if isinstance(x, Sparse) else x for x in results)
        return list(map(values.dense, shown))

    def rewritten(writes: TableWrites) -> tuple[Jaxpr, Interpreter]:
        evaluators = EVALUATORS | attempt.evaluators
        evaluators[jaxprs.DEFERRED_STEP] = [deferring.evaluate]
        interp = Interpreter(evaluators, frozenset(shapes), survey, writes)
        sparse = jax.make_jaxpr(functools.partial(run, interp))(*traced.inputs)
        return jax_internals.without_dead_code(sparse), interp

    # The first pass learns which versions of each table are read after a write. If that
    # can save copying a table, rewrite the step again.
    first = rewritten(writes := TableWrites())
    better = None if attempt.has_skipped else writes.with_hindsight()
    return rewritten(better) if better else first
