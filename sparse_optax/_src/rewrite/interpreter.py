"""Runs a jaxpr while it carries "zero but for these rows" forward.

An evaluator may take over an equation. Where there is none, or it declines, the
equation runs as it is on dense operands. So a gap in the evaluators costs time,
never a part of the gradient.
"""

import dataclasses
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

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
from sparse_optax._src.rewrite.table_writes import TableWrites
from sparse_optax._src.rewrite.values import Leak, Patched, Sparse, Uniform
from sparse_optax._src.rows import placement

# `evaluator(interpreter, eqn, *operands)` gives what `bind` would, or None to decline.
Evaluator = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """The evaluators, and what they share.

    Attributes:
        evaluators: Those for each primitive, by name.
        table_shapes: Arrays of these shapes are tracked, and those that have as many
            rows as something on the way to a lookup.
        survey: The lookups of the program.
        writes: If the program is a whole step, what happens to its tables.
        leaks: Grows by one for each sparse array that is made dense.
        late_reads: What a finished gradient has to wait for.
        awaited: What a write has to wait for, if no gradient has done so for it.
        caller: The call of the JAX function that is being inlined. Its own
            equations are cached, with the source lines of whoever came first.
        is_backward: Whether the equations belong to a backward pass.
    """

    evaluators: Mapping[str, Sequence[Evaluator]]
    table_shapes: frozenset[Shape]
    survey: Survey
    writes: TableWrites | None = None
    leaks: list[Leak] = dataclasses.field(default_factory=list)
    late_reads: ordering.LateReads = dataclasses.field(
        default_factory=ordering.LateReads
    )
    awaited: ordering.Awaited = dataclasses.field(default_factory=ordering.Awaited)
    caller: Eqn | None = None
    is_backward: bool = False

    def run(
        self, jaxpr: Jaxpr, *args: Any, metrics: Container[int] = (), consts: Any = None
    ) -> list[Any]:
        """Evaluates `jaxpr`. Arguments and results may be `Symbolic`.

        Gradients wait for earlier results that are scalars, or listed in `metrics`.
        `consts` stand in for those of `jaxpr`.
        """
        opened, own_consts = jax_internals.open_up(jaxpr)
        # A result as long as a table is taken for optimizer state, not for a metric:
        # waiting for it would mean reading all of it.
        lengths = {shape[:1] for shape in self.table_shapes}
        returned = {
            atom: i in metrics
            and getattr(atom.aval, "shape", ())[:1] not in lengths
            and not self.has_table_shape(atom.aval)
            for i, atom in enumerate(opened.outvars)
            if not jaxprs.is_literal(atom)
        }
        awaited = self.awaited.copy()
        for_writers = dataclasses.replace(self, awaited=awaited)
        for_others = dataclasses.replace(self, awaited=ordering.Awaited())
        eqns, late, writers = (
            ordering.reads_first(opened, self.has_table_shape)
            if self.writes
            else ordering.Schedule(opened.eqns)
        )

        def apply(eqn: Eqn, operands: list[Any]) -> list[Any]:
            with jax_internals.context_of(eqn, self.caller):
                interp = for_writers if id(eqn) in writers else for_others
                results = list(interp._apply(eqn, *operands))
                for i, (var, result) in enumerate(
                    zip(eqn.outvars, results, strict=True)
                ):
                    if isinstance(result, Sparse) and _begins_gradient(eqn, operands):
                        results[i] = awaited.before(result)
                    elif var in late:
                        awaited.add(result, if_scalar=False)
                    elif var in returned:
                        awaited.add(result, if_scalar=not returned[var])
            return results

        consts = consts or own_consts
        return jaxprs.walk(jaxpr, args, apply, _literal, consts=consts, eqns=eqns)

    def inputs_for(self, call: TracedCall, arrays: Sequence[jax.Array]) -> list[Any]:
        """`arrays`, which stand for the inputs of `call`, with the tables marked."""
        return [
            dense_values.Table(x, name) if self.has_table_shape(jax.typeof(x)) else x
            for x, name in zip(arrays, call.input_names, strict=True)
        ]

    def run_instead(
        self, fun: Callable, eqn: Eqn, operands: Sequence[Any]
    ) -> list[Any]:
        """Evaluates `fun`, which computes what `eqn` does."""
        jaxpr = jax.make_jaxpr(fun)(*(var.aval for var in eqn.invars))
        return dataclasses.replace(self, caller=self.blamed(eqn)).run(jaxpr, *operands)

    def _apply(self, eqn: Eqn, *operands: Any) -> Sequence[Any]:
        interp, is_backward = self, jaxprs.is_backward(eqn, self.is_backward)
        if is_backward != self.is_backward:
            interp = dataclasses.replace(self, is_backward=is_backward)
        for evaluator in self.evaluators.get(eqn.primitive.name, ()):
            if (results := evaluator(interp, eqn, *operands)) is not None:
                return results if eqn.primitive.multiple_results else [results]
        return self.run_densely(eqn, *operands)

    def run_densely(self, eqn: Eqn, *operands: Any) -> list[Any]:
        """Runs `eqn` as it is."""
        leaks = [leak for x in operands if (leak := self.leak_of(x, eqn))]
        for leak in leaks if eqn.primitive.name in kinds.CONTRACTIONS else ():
            leak.is_contracted = True
        results = jax_internals.bind(eqn, *map(values.dense, operands))
        if eqn.primitive.name in kinds.CUSTOM_DERIVATIVES:
            operands = None  # type: ignore[assignment]
        return [
            self.computed(array, var.aval, eqn, *leaks, operands=operands, result=i)
            for i, (array, var) in enumerate(zip(results, eqn.outvars, strict=True))
        ]

    def computed(
        self,
        array: Any,
        aval: Aval,
        eqn: Eqn,
        *leaks: Leak,
        operands: Any = None,
        result: int = 0,
    ) -> Any:
        """Notes that `eqn` made `array`, from `operands` that had `leaks`."""
        if not self.has_table_shape(aval):
            return array
        leak = min(leaks, key=lambda leak: leak.shape != aval.shape, default=None)
        made = None if operands is None else Made(eqn, operands, result)
        return Computed(array, self.blamed(eqn), leak, made=made)

    def leak_of(self, value: Any, eqn: Eqn) -> Leak | None:
        """Where `value` turned dense, given that `eqn` needs it so."""
        if isinstance(value, Sparse):
            return self.new_leak(value, self.blamed(eqn))
        if isinstance(value, Patched):
            return self.new_leak(value.patches, value.origin)
        return value.leak if isinstance(value, Computed) else None

    def new_leak(self, rows: Sparse, origin: Eqn) -> Leak:
        self.leaks.append(Leak(rows, rows.aval.shape, origin))
        return self.leaks[-1]

    def blamed(self, eqn: Eqn) -> Eqn:
        """The equation that has the user's line for `eqn`."""
        return self.caller or eqn

    def has_table_shape(self, aval: Aval) -> bool:
        shape = getattr(aval, "shape", ())
        is_tracked = shape in self.table_shapes or not self.survey.lengths.isdisjoint(
            shape
        )
        return is_tracked and values.is_numeric(aval)

    def may_be_sparse(self, aval: Aval) -> bool:
        return (
            self.has_table_shape(aval)
            and dtypes.is_inexact(aval.dtype)
            and placement.is_plain(aval)
        )

    def has_work_in(self, eqn: Eqn) -> bool:
        """Whether any evaluator could apply inside `eqn`, which has jaxprs."""
        inner = [
            e for body in jax_internals.bodies(eqn) for e in jaxprs.equations(body)
        ]
        return any(
            e.primitive.name.startswith(MARKER_PREFIX)
            or any(self.has_table_shape(v.aval) for v in (*e.invars, *e.outvars))
            for e in (eqn, *inner)
        )


def _literal(value: Any, aval: Aval) -> Any:
    if aval.ndim or not values.is_numeric(aval):
        return value
    return Uniform(aval, value, np.asarray(value, aval.dtype))


def _begins_gradient(eqn: Eqn, operands: Sequence[Any]) -> bool:
    is_marker = eqn.primitive.name.startswith(MARKER_PREFIX)
    return not is_marker and not any(isinstance(x, Sparse | Patched) for x in operands)
