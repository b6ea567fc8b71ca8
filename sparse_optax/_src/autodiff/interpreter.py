"""Runs a jaxpr while it carries "zero but for these rows" forward.

A rule may take over an equation. Where there is none, or it declines, the
equation runs as it is on dense operands. So a gap in the rules costs time,
never a part of the gradient.
"""

import dataclasses
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np

from sparse_optax._src.autodiff import jaxprs, ordering, placement, values
from sparse_optax._src.autodiff.jaxprs import Aval, Eqn, Jaxpr
from sparse_optax._src.autodiff.values import Computed, Leak, Patched, Rows, Uniform
from sparse_optax._src.jaxprs import equations
from sparse_optax._src.rows import rounding

# `rule(interpreter, eqn, *operands)` gives what `bind` would, or None to decline.
Rule = Callable[..., Any]
Shape = tuple[int, ...]

# Begins the name of each primitive that has no meaning but its rule.
MARKER_PREFIX = "sparsify_"

# These mix rows, so their result is not the gradient of what was looked up.
_CONTRACTIONS = ("dot_general", "conv_general_dilated")


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """The rules, and what they share.

    Attributes:
        rules: The rule for each primitive, by name.
        table_shapes: Only arrays of these shapes are tracked.
        leaks: Grows by one for each sparse array that is made dense.
        caller: The call of the JAX function that is being inlined. Its own
            equations are cached, with the source lines of whoever came first.
    """

    rules: Mapping[str, Rule]
    table_shapes: frozenset[Shape]
    leaks: list[Leak] = dataclasses.field(default_factory=list)
    caller: Eqn | None = None

    def run(self, jaxpr: Jaxpr, *args: Any, metrics: Container[int] = ()) -> list[Any]:
        """Evaluates `jaxpr`. Arguments and results may be `Symbolic`.

        Gradients wait for earlier results that are scalars, or listed in `metrics`.
        """
        jaxpr, consts = jaxprs.open_up(jaxpr)
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        env = dict(zip(inputs, [*consts, *args], strict=True))

        def read(atom: Any) -> Any:
            if not isinstance(atom, jaxprs.Literal):
                return env[atom]
            aval: Aval = atom.aval
            if aval.ndim or not values.is_numeric(aval):
                return atom.val
            return Uniform(aval, atom.val, np.asarray(atom.val, aval.dtype))

        # What is as long as a table is its state, which would be dear to wait for.
        lengths = {shape[:1] for shape in self.table_shapes}
        returned = {
            atom: i in metrics and getattr(atom.aval, "shape", ())[:1] not in lengths
            for i, atom in enumerate(jaxpr.outvars)
            if not isinstance(atom, jaxprs.Literal)
        }
        awaited = ordering.Awaited()
        for eqn in jaxpr.eqns:
            operands = list(map(read, eqn.invars))
            with jaxprs.context_of(eqn):
                results = self._apply(eqn, *operands)
                for var, result in zip(eqn.outvars, results, strict=True):
                    if isinstance(result, Rows) and _begins_gradient(eqn, operands):
                        result = awaited.before(result)
                    elif var in returned:
                        awaited.add(result, if_scalar=not returned[var])
                    env[var] = result
        return [read(atom) for atom in jaxpr.outvars]

    def _apply(self, eqn: Eqn, *operands: Any) -> Sequence[Any]:
        rule = self.rules.get(eqn.primitive.name)
        results = rule(self, eqn, *operands) if rule else None
        if results is None:
            return self.run_densely(eqn, *operands)
        return results if eqn.primitive.multiple_results else [results]

    def run_densely(self, eqn: Eqn, *operands: Any) -> list[Any]:
        """Runs `eqn` as it is."""
        leaks = [leak for x in operands if (leak := self.leak_of(x, eqn))]
        if eqn.primitive.name in _CONTRACTIONS:
            leaks = []
        results = jaxprs.bind(eqn, *map(values.dense, operands))
        return [
            self.computed(result, var.aval, eqn, *leaks)
            for result, var in zip(results, eqn.outvars, strict=True)
        ]

    def computed(self, array: Any, aval: Aval, eqn: Eqn, *leaks: Leak) -> Any:
        """Notes that `eqn` made `array` from operands that had `leaks`."""
        if not self.has_table_shape(aval):
            return array
        leak = next((leak for leak in leaks if leak.shape == aval.shape), None)
        return Computed(array, self.blamed(eqn), leak)

    def leak_of(self, value: Any, eqn: Eqn) -> Leak | None:
        """Where `value` turned dense, given that `eqn` needs it so."""
        if isinstance(value, Rows):
            return self.new_leak(value, self.blamed(eqn))
        if isinstance(value, Patched):
            return self.new_leak(value.patches, value.origin)
        return value.leak if isinstance(value, Computed) else None

    def new_leak(self, rows: Rows, origin: Eqn) -> Leak:
        self.leaks.append(Leak(rows, rows.aval.shape, origin))
        return self.leaks[-1]

    def blamed(self, eqn: Eqn) -> Eqn:
        """The equation that has the user's line for `eqn`."""
        return self.caller or eqn

    def has_table_shape(self, aval: Aval) -> bool:
        shape = getattr(aval, "shape", None)
        return shape in self.table_shapes and values.is_numeric(aval)

    def may_be_sparse(self, aval: Aval) -> bool:
        return (
            self.has_table_shape(aval)
            and rounding.is_float(aval.dtype)
            and placement.is_plain(aval)
        )

    def has_work_in(self, eqn: Eqn) -> bool:
        """Whether any rule could apply inside `eqn`, which has jaxprs."""
        inner = [e for body in jaxprs.bodies(eqn) for e in equations(body)]
        return any(
            e.primitive.name.startswith(MARKER_PREFIX)
            or any(self.has_table_shape(v.aval) for v in (*e.invars, *e.outvars))
            for e in (eqn, *inner)
        )


def _begins_gradient(eqn: Eqn, operands: Sequence[Any]) -> bool:
    is_marker = eqn.primitive.name.startswith(MARKER_PREFIX)
    return not is_marker and not any(isinstance(x, Rows | Patched) for x in operands)
