"""What a compiled step costs for each of its large parameters, and why."""

import collections
import dataclasses
import re
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from sparse_optax._src.base import jax_internals, jaxprs, kinds, trees
from sparse_optax._src.base.jax_internals import Aval, Jaxpr
from sparse_optax._src.exact.history import History
from sparse_optax._src.inspection import arguments as arguments_lib
from sparse_optax._src.inspection import hlo, traffic
from sparse_optax._src.inspection.arguments import LARGE_IF_COMPUTED_ON, Argument
from sparse_optax._src.inspection.table_uses import StepGraph
from sparse_optax._src.inspection.traffic import Traffic
from sparse_optax._src.jaxpr.graph import Node
from sparse_optax._src.rows import dispatch

# Matches the names of the arguments that are fields of an exact optimizer's `History`.
_IN_HISTORY = re.compile(rf"\bhistory\W+({'|'.join(History._fields)})\b")
_ONE_SHARDING = "Give the table and its state the same sharding, on the way in and out."
_Fault = tuple[str, str]  # the kind and the cause of a `Finding`


@dataclasses.dataclass(frozen=True)
class Finding:
    """The verdict on one table. Only the kinds "dense" and "copied" have a cause."""

    name: str
    aval: Aval
    kind: str
    cause: str
    traffic: Traffic | None


def findings(jitted_fn: Callable, args: tuple, kwargs: dict) -> list[Finding]:
    jaxpr, lowered = _staged(jitted_fn, args, kwargs)
    compiled, graph = lowered.compile(), StepGraph(jaxpr)
    arguments = list(arguments_lib.arguments_of(graph, lowered, compiled))
    is_shared = lambda x: graph.is_shared(x.uses) or _IN_HISTORY.search(x.name)
    shared = list(filter(is_shared, arguments))
    unshared = [x for x in arguments if x not in shared]
    tables = arguments_lib.tables_among(graph, unshared)

    rewrites, text = collections.defaultdict(list), compiled.as_text()
    shapes = set().union(*(table.shapes for table in tables))
    for instruction, shape in hlo.whole_writes(text, shapes):
        rewrites[hlo.canonical(shape)].append(instruction)
    seen = {x: [i for shape in x.shapes for i in rewrites[shape]] for x in tables}

    faults = {x: fault for x in tables if (fault := _own_fault(graph, x, seen[x]))}
    faults |= _work_on_as_many_rows(graph, tables, faults)
    # The compiled program shows only shapes. So blame a table for a write of a whole
    # array only if no other array of the same shape explains that write.
    explained = set().union(*(x.shapes for x in (*faults, *shared)))
    for table in tables:
        alike = (x for x in tables if x.shapes & table.shapes)
        is_suspect = table.uses.writes or not any(x.uses.writes for x in alike)
        if seen[table] and is_suspect and explained.isdisjoint(table.shapes):
            faults[table] = _fault_in_program(table, seen[table])
    good = lambda table: ("sparse" if table.uses.writes else "read only", "")
    sent = traffic.of_tables(graph, tables, arguments, text)
    return [
        Finding(x.name, x.node.aval, *faults.get(x, good(x)), sent.get(x))
        for x in tables
    ]


def _staged(step: Any, args: tuple, kwargs: dict) -> tuple[Jaxpr, Any]:
    """Returns the jaxpr and the lowering of `step`, with the same flat arguments."""
    if hasattr(step, "trace"):
        stage = step.trace(*args, **kwargs)
        stage = getattr(stage, "traced", stage)  # `nnx.jit` wraps JAX's `Traced`
        return stage.jaxpr, stage.lower()
    # A `pmap` has no `trace`, but it calls one `jit`, whose body is the jaxpr we want.
    skeleton, arrays = trees.Skeleton.of((args, kwargs), lambda x: hasattr(x, "shape"))

    def call(*arrays: jax.Array) -> object:
        args, kwargs = skeleton.filled(arrays)
        return step(*args, **kwargs)

    eqn = jax.make_jaxpr(call)(*arrays).eqns[-1]
    return jaxprs.called_jaxpr(eqn), step.lower(*args, **kwargs)


def _at(node: Node) -> str:
    return jaxprs.user_line(node.blamed)


def _own_fault(
    graph: StepGraph, table: Argument, seen: list[hlo.HloOp]
) -> _Fault | None:
    """Returns why the step copies `table` or makes it dense, or None if not found.

    `seen` has the compiled instructions that write a whole array of the table's shape.
    """
    is_returned = any(node.shape == table.node.shape for node in graph.outputs)
    is_costly = lambda x: seen or (is_returned and not graph.is_only_looked_up(x))
    if use := graph.first(filter(is_costly, table.uses.whole)):
        return "dense", _why_dense(graph, table, use, seen)
    if table.is_resharded and seen:
        return _fault_in_program(table, seen)
    if not any(instruction.opcode == "copy" for instruction in seen):
        return None
    if not table.is_donated and not table.uses.versions.isdisjoint(graph.outputs):
        return "copied", (
            "it is not donated, so every step copies it. Name its argument in "
            "jax.jit(..., donate_argnums=...)."
        )
    if _changes_places(graph, table):
        return "copied", (
            "it changes places with another array. Return the parameters and the state "
            "in the order in which the step takes them, since JAX pairs donated "
            "arguments with results by position."
        )
    if table.is_by_column:
        return _fault_in_program(table, seen)
    if late := graph.late_reader(table.uses):
        return "copied", (
            f"its old value is still needed, at {_at(late)}, when its rows are "
            "written. Return what you read there from the loss, with `has_aux`, or "
            "read the new table, or put sparse_optax.sparsify on a step that uses "
            "jax.grad."
        )
    return None


def _work_on_as_many_rows(
    graph: StepGraph, tables: Sequence[Argument], faults: Container
) -> dict[Argument, _Fault]:
    """Reports a table of n rows as dense if the step computes an array of n rows."""
    length = lambda table: max(table.node.shape)
    own = {node for table in tables for node in table.uses.versions}
    others = {size for x in graph.inputs if x not in own for size in x.shape}
    free = {length(x) for x in tables if length(x) >= LARGE_IF_COMPUTED_ON * 4} - others
    free -= {length(x) for x in tables if x in faults}
    found: dict[Argument, _Fault] = {}
    for node in graph.computed if free else ():
        is_live = graph.readers.get(node) or node in graph.outputs
        lengths = free.intersection(node.shape)
        if is_live and lengths and not (node in own or graph.is_only_looked_up(node)):
            cause = (
                f"{_at(node)} computes an array with as many rows. Do that work on the "
                "looked-up rows, and do not build or return a dense gradient."
            )
            found |= {x: ("dense", cause) for x in tables if length(x) in lengths}
            free -= lengths
    return found


def _changes_places(graph: StepGraph, table: Argument) -> bool:
    key = lambda node: (node.shape, getattr(node.aval, "dtype", None))
    inputs, outputs = (
        [node for node in nodes if key(node) == key(table.node)]
        for nodes in (graph.inputs, graph.outputs)
    )
    is_paired = len(inputs) == len(outputs)
    return is_paired and outputs[inputs.index(table.node)] not in table.uses.versions


def _why_dense(
    graph: StepGraph, table: Argument, use: Node, seen: list[hlo.HloOp]
) -> str:
    near = [node for node in graph.whole_work_near(table.uses) if node.made]
    named = lambda *names: [x for x in near if x.name in names]
    is_in_loss = lambda x: x.is_backward or jaxprs.is_differentiated(x.blamed)
    if lookup := graph.first(x for x in named("scatter-add") if x.is_backward):
        return (
            f"the gradient of the lookup at {_at(lookup)} writes an array of its size. "
            "Use sparse_optax.grad or sparsify, and do not mark it False in `sparse=`. "
            "If you do, write the lookup as `table[ids]` and work on its result."
        )
    # Look for a gradient of exactly the table's size. A larger array proves nothing,
    # since the activations of a large batch can be larger than the table.
    gradients = (x for x in near if x.is_backward and x.size == table.node.size)
    if other := use if is_in_loss(use) else graph.first(gradients):
        return (
            f"the loss uses all of it, or mixes its rows, at {_at(other)}. Use only "
            "the looked-up rows there."
        )
    elementwise = named(*kinds.ELEMENTWISE, "broadcast_in_dim")
    if not table.uses.by_row and near and elementwise == near:
        return (
            f"the loss never uses it, so {_at(use)} steps it with a gradient of dense "
            "zeros. Mark it True in `sparse=`, or leave it out of the parameters."
        )
    if use.name == "select_n":
        return (
            f"`where` at {_at(use)} goes over all of it. Skip steps with "
            "sparse_optax.apply_if_finite, or put sparse_optax.sparsify on the step."
        )
    own = [x.opcode for x in seen if x.origin.endswith(use.name)]
    by_choice = (
        " A TrainState takes the dense step for a leaf that is small or not in its "
        "`tables`, and for a batch with as many ids as a quarter of the rows."
    )
    return (
        f"`{own[0] if own else use.name}` at {_at(use)} goes over all of it. Work "
        "on the looked-up rows instead. For a stock optax stage, use "
        "sparse_optax.chain or sparse_optax.lazy."
    ) + (by_choice if named(dispatch.NAME) else "")


def _fault_in_program(table: Argument, seen: list[hlo.HloOp]) -> _Fault:
    sent = [x for x in seen if x.is_collective]
    instruction = (sent or seen)[0]
    what = f"`{instruction.opcode}`"
    what += f" (from {instruction.origin})" if instruction.origin else ""
    is_old_bfloat16 = (
        table.node.aval.dtype == jnp.bfloat16
        and jax.default_backend() == "cpu"
        and not jax_internals.CPU_WRITES_BFLOAT16_IN_PLACE
    )
    if sent:
        return "copied", f"{what} sends all of it between devices. {_ONE_SHARDING}"
    if table.is_resharded:
        cause = "it leaves with another sharding than it came with."
        return "copied", f"{cause} {_ONE_SHARDING}"
    if table.is_by_column:
        return "copied", (
            "it is stored by column, as a TPU does for some widths, and is turned "
            "around to be read by row. Give it and its state a row-major "
            "jax.experimental.layout.Format, with jax.device_put and in the step's "
            "out_shardings, or pad its width to a multiple of 128."
        )
    if is_old_bfloat16 and any(x.opcode.endswith("convert") for x in seen):
        return "copied", (
            "before JAX 0.12, XLA cannot write bfloat16 rows in place on the CPU, so "
            "upgrade JAX, or build the native kernels."
        )
    if instruction.opcode == "copy":
        return "copied", (
            f"{what} copies it, or another array of its shape, whose old value is "
            "still needed. Skip steps with sparse_optax.apply_if_finite rather than "
            "`cond`."
        )
    return "dense", (
        f"{what} writes an array of its size. Do not return or build a dense gradient; "
        "use sparse_optax.global_norm for its norm."
    )
