"""Runs a jaxpr, and keeps arrays that are zero outside a few rows in sparse form.

An evaluator may take over an equation. Where there is none, or it declines, the
equation runs as it is on dense operands. So a gap in the evaluators costs time,
never a part of the gradient.
"""

import dataclasses
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Concatenate, Self, TypeAlias

import jax
import numpy as np

from sparse_optax._src.base import dtypes, jax_internals, jaxprs, kinds
from sparse_optax._src.base.aliases import Shape
from sparse_optax._src.base.jax_internals import Aval, Eqn, Jaxpr
from sparse_optax._src.base.jaxprs import MARKER_PREFIX
from sparse_optax._src.jaxpr.rowwise import Made
from sparse_optax._src.jaxpr.survey import Survey
from sparse_optax._src.jaxpr.tracing import TracedCall
from sparse_optax._src.rewrite import dense_values, ordering, values
from sparse_optax._src.rewrite.dense_values import Computed
from sparse_optax._src.rewrite.ordering import Awaited, LateReads
from sparse_optax._src.rewrite.table_writes import TableWrites
from sparse_optax._src.rewrite.values import Leak, Patched, Sparse, Uniform, Value
from sparse_optax._src.rows import placement

# An evaluator returns a list of results, a single result, or None to decline.
Results: TypeAlias = Value | list[Value] | None
# Takes over the equations of a primitive: `evaluator(interpreter, eqn, *operands)`.
Evaluator: TypeAlias = Callable[Concatenate["Interpreter", Eqn, ...], Results]


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """Runs jaxprs through the evaluators, and holds the state that they share.

    Attributes:
        evaluators: For each primitive's name, the evaluators to try in turn.
        table_shapes: An array may get a stand-in only if it has one of these shapes, or
            an axis whose length is in `survey.lengths`.
        survey: The lookups of the program.
        writes: The writes to tables. None unless the program is a whole training step.
        leaks: A `Leak` for each sparse array that has been made dense so far.
        late_reads: The backward pass's reads of tables, which must precede updates.
        awaited: Results, like the loss, to compute before a table is overwritten.
        caller: The call of a JAX library function that is being inlined. Warnings name
            its line, since JAX's cached body has the source lines of an earlier call.
        is_backward: Whether the equations belong to a backward pass.
    """

    evaluators: Mapping[str, Sequence[Evaluator]]
    table_shapes: frozenset[Shape]
    survey: Survey
    writes: TableWrites | None = None
    leaks: list[Leak] = dataclasses.field(default_factory=list)
    late_reads: LateReads = dataclasses.field(default_factory=LateReads)
    awaited: Awaited = dataclasses.field(default_factory=Awaited)
    caller: Eqn | None = None
    is_backward: bool = False

    def run(
        self,
        jaxpr: Jaxpr,
        *args: Value,
        metrics: Container[int] = (),
        consts: Sequence[Value] = (),
    ) -> list[Value]:
        """Evaluates `jaxpr`. Arguments and results may be `Symbolic`.

        So that XLA can update tables in place, each sparse gradient is made to depend
        on the earlier outputs that are scalars or whose positions are in `metrics`
        (see `ordering.py`). `consts`, if given, replace the constants of `jaxpr`.
        """
        opened, own_consts = jax_internals.open_up(jaxpr)
        # Treat an output as long as a table as optimizer state, not as a metric.
        # Making a gradient depend on such an output would read the whole array.
        lengths = {shape[:1] for shape in self.table_shapes}
        # So is an unsigned array that the step also takes, such as a vocabulary's.
        kind = lambda x: (
            getattr(x.aval, "shape", ()),
            str(getattr(x.aval, "dtype", "")),
        )
        taken = map(kind, (*opened.constvars, *opened.invars))
        state = {(shape, dtype) for shape, dtype in taken if dtype.startswith("uint")}
        is_metric = {
            atom: i in metrics
            and getattr(atom.aval, "shape", ())[:1] not in lengths
            and not self.has_table_shape(atom.aval)
            for i, atom in enumerate(opened.outvars)
            if not jaxprs.is_literal(atom)
        }
        awaited = self.awaited.copy()
        for_writers = dataclasses.replace(self, awaited=awaited)
        for_others = dataclasses.replace(self, awaited=Awaited())
        eqns, late, writers = ordering.Schedule(opened.eqns)
        if self.writes:
            eqns, late, writers = ordering.reads_first(opened, self.has_table_shape)

        def apply(eqn: Eqn, operands: list[Value]) -> list[Value]:
            with jax_internals.context_of(eqn, self.caller):
                interp = for_writers if id(eqn) in writers else for_others
                results = interp._apply(eqn, *operands)
                for i, var in enumerate(eqn.outvars):
                    result = results[i]
                    if isinstance(result, Sparse) and _begins_gradient(eqn, operands):
                        results[i] = awaited.before(result)
                    elif kind(var) in state:
                        continue
                    elif var in late:
                        awaited.add(result, if_scalar=False)
                    elif var in is_metric:
                        awaited.add(result, if_scalar=not is_metric[var])
            return results

        consts = consts or own_consts
        return jaxprs.walk(jaxpr, args, apply, _literal, consts=consts, eqns=eqns)

    def inputs_for(self, call: TracedCall, arrays: Sequence[jax.Array]) -> list[Value]:
        """Wraps the table-shaped `arrays` as `Table`s, named after `call`'s inputs."""
        return [
            dense_values.Table(x, name) if self.has_table_shape(jax.typeof(x)) else x
            for x, name in zip(arrays, call.input_names, strict=True)
        ]

    def inlining(self, eqn: Eqn) -> Self:
        """Returns an interpreter for `eqn`'s body, whose warnings name `eqn`'s line."""
        return dataclasses.replace(self, caller=self.blamed(eqn))

    def _apply(self, eqn: Eqn, *operands: Value) -> list[Value]:
        interp, is_backward = self, jaxprs.is_backward(eqn, self.is_backward)
        if is_backward != self.is_backward:
            interp = dataclasses.replace(self, is_backward=is_backward)
        for evaluator in self.evaluators.get(eqn.primitive.name, ()):
            if (results := evaluator(interp, eqn, *operands)) is not None:
                return list(results) if isinstance(results, list) else [results]
        return self.run_densely(eqn, *operands)

    def run_densely(self, eqn: Eqn, *operands: Value) -> list[Value]:
        leaks = [leak for x in operands if (leak := self.leak_of(x, eqn))]
        for leak in leaks if eqn.primitive.name in kinds.CONTRACTIONS else ():
            leak.is_contracted = True
        results = jax_internals.bind(eqn, *map(values.dense, operands))
        # Hide the operands of a custom derivative's call. A lookup that moved into them
        # would bypass the derivative rule. `control_flow.py` handles such calls.
        sources = None if eqn.primitive.name in kinds.CUSTOM_DERIVATIVES else operands
        return [
            self.computed(array, var.aval, eqn, *leaks, operands=sources, result=i)
            for i, (array, var) in enumerate(zip(results, eqn.outvars, strict=True))
        ]

    def computed(
        self,
        array: jax.Array,
        aval: Aval,
        eqn: Eqn,
        *leaks: Leak,
        operands: Sequence[Value] | None = None,
        result: int = 0,
    ) -> Value:
        if not self.has_table_shape(aval):
            return array
        leak = min(leaks, key=lambda leak: leak.shape != aval.shape, default=None)
        made = None if operands is None else Made(eqn, operands, result)
        return Computed(array, self.blamed(eqn), leak, made=made)

    def leak_of(self, value: Value, eqn: Eqn) -> Leak | None:
        if isinstance(value, Sparse):
            return self.new_leak(value, self.blamed(eqn))
        if isinstance(value, Patched):
            return self.new_leak(value.patches, value.origin)
        return value.leak if isinstance(value, Computed) else None

    def new_leak(self, rows: Sparse, origin: Eqn) -> Leak:
        self.leaks.append(Leak(rows, rows.aval.shape, origin))
        return self.leaks[-1]

    def blamed(self, eqn: Eqn) -> Eqn:
        """Returns the equation whose source line a warning about `eqn` should name."""
        return self.caller or eqn

    def has_table_shape(self, aval: Aval) -> bool:
        shape = getattr(aval, "shape", ())
        has_length = not self.survey.lengths.isdisjoint(shape)
        return (shape in self.table_shapes or has_length) and values.is_numeric(aval)

    def may_be_sparse(self, aval: Aval) -> bool:
        return (
            self.has_table_shape(aval)
            and dtypes.is_inexact(aval.dtype)
            and placement.is_plain(aval)
        )

    def has_work_in(self, eqn: Eqn) -> bool:
        """Whether `eqn` or its bodies use a table-sized array or a marker primitive."""
        return any(
            e.primitive.name.startswith(MARKER_PREFIX)
            or any(self.has_table_shape(v.aval) for v in (*e.invars, *e.outvars))
            for e in jaxprs.with_inner(eqn)
        )


def _literal(value: jax.Array, aval: Aval) -> Value:
    if aval.ndim or not values.is_numeric(aval):
        return value
    return Uniform(aval, value, np.asarray(value, aval.dtype))


def _begins_gradient(eqn: Eqn, operands: Sequence[Value]) -> bool:
    is_marker = eqn.primitive.name.startswith(MARKER_PREFIX)
    return not is_marker and not any(isinstance(x, Sparse | Patched) for x in operands)
