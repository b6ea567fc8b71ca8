"""Warning of the work in a rewritten step that still costs a whole table."""

import math

from sparse_optax._src.base import jax_internals, jaxprs, warning
from sparse_optax._src.base.aliases import Shape
from sparse_optax._src.base.jax_internals import Jaxpr
from sparse_optax._src.catch_up import waiting
from sparse_optax._src.jaxpr.graph import Graph, reachable
from sparse_optax._src.jaxpr.survey import is_many, warn_of_whole_work
from sparse_optax._src.jaxpr.tracing import TracedCall
from sparse_optax._src.rewrite.interpreter import Interpreter
from sparse_optax._src.rewrite.values import Leak
from sparse_optax._src.rows import dispatch
from sparse_optax._src.sparsify import lagging


def updated_shapes(jaxpr: Jaxpr, with_state: bool = False) -> set[Shape]:
    """Returns the shapes of the arrays that row operations write.

    With `with_state`, only the operations that also write optimizer state count.
    """
    return {
        eqn.outvars[result].aval.shape
        for eqn in jaxprs.equations(jaxpr)
        if (row_op := dispatch.traced(eqn))
        and (row_op.operands.slots or not with_state)
        for result in row_op.written
    }


def warn_of_catching_up(jaxpr: Jaxpr) -> None:
    """Warns if a rewritten step still catches up all rows of a table that it trains."""
    updated = updated_shapes(jaxpr)
    is_large = lambda shape: is_many(math.prod(waiting.vector_dims(shape)))
    for shape in filter(is_large, lagging.caught_up_whole(jaxpr) & updated):
        warning.warn_dense(
            f"sparsify: a stage before the exact optimizer reads all of a table of "
            f"shape {shape}, so each step brings all its rows up to date. Keep the "
            "stage off the table with optax.masked."
        )
    updated = set(filter(is_large, updated_shapes(jaxpr, with_state=True)))
    catches_up = lambda eqn: waiting.SCOPE in jax_internals.scope_names(eqn)
    gives_table = lambda eqn: any(x.aval.shape in updated for x in eqn.outvars)
    is_whole = lambda eqn: catches_up(eqn) and gives_table(eqn)
    if not any(map(is_whole, jaxprs.equations(jaxpr))):
        return
    # A whole table that only feeds an unused operand of a custom derivative is never
    # computed. `Graph` omits such operands, so search it backwards from the outputs.
    graph = Graph(jaxpr)
    for node in reachable(graph.outputs, graph.sources):
        if node.made and is_whole(node.eqn):
            return warning.warn_dense(
                f"The step uses all of a table of shape {node.shape} or of its "
                f"optimizer state, which {jaxprs.user_line(node.blamed)} takes from a "
                "TrainState. So each step will cost the whole table. Use only "
                "looked-up rows in the step, and log, average or edit whole tables "
                "outside it, now and then. To skip steps, use optax.apply_if_finite."
            )


def warn_of_leaks(interp: Interpreter, traced: TracedCall, minds_small: bool) -> None:
    """Warns once for each table whose gradient turned dense."""

    def is_costly(leak: Leak) -> bool:
        rows = leak.rows.selection
        return minds_small or (is_many(rows.num_rows) and rows.is_short)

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
        # If the dense result was never added to a table, guess the table by its shape.
        is_loose = not (leak.tables or leak.is_contracted)
        if is_loose and leak.shape in first_of_shape and leak.shape not in named:
            tables.setdefault(f"a table shaped like {first_of_shape[leak.shape]}", leak)
    warn_of_whole_work([] if tables else interp.survey.unmovable)
    for name, leak in tables.items():
        warning.warn_dense(
            f"sparsify: the gradient of {name} turns dense at "
            f"{jaxprs.user_line(leak.origin)}, so each step will cost as much as "
            "the whole table. If that is a stock optax stage, let the "
            "`apply_gradients` of a sparse_optax.TrainState run it, or wrap it in "
            "`sparse_optax.lazy`. If it is the model, use only the looked-up rows "
            "there, or mark the leaf False in the state's `tables=` to accept the cost."
        )
