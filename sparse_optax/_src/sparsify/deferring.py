"""Deferring an optimizer's update until it is known which gradients are sparse.

Only the interpreter knows that, after the step is traced. So an update that closes over
no tracer is recorded as one equation, which the interpreter expands with sparse
gradients. This saves the second trace that `handover.py` needs. Outside the
interpreter, the equation runs the dense update.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.base import jax_internals, jaxprs, trees, warning
from sparse_optax._src.base.aliases import PyTree, Shape
from sparse_optax._src.base.interception import interceptor
from sparse_optax._src.base.jax_internals import Aval, Eqn, Jaxpr
from sparse_optax._src.rewrite import forms, values
from sparse_optax._src.rewrite.interpreter import Interpreter
from sparse_optax._src.rewrite.values import Sparse, Value
from sparse_optax._src.sparse import sparse_grad
from sparse_optax._src.sparsify import handover


class LeafInfo(NamedTuple):
    name: str
    table_shape: Shape | None  # None if the parameter is not a table
    may_be_dense: bool  # whether the user accepts the cost of a dense gradient


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """A deferred update.

    Attributes:
        update: A function of flat arrays, with the gradients first. Any of the
            gradients may be a `SparseGrad`.
        dense: The trace of `update` with dense gradients.
        gradients: A `LeafInfo` for each gradient.
        written_shapes: The shapes of the arrays that `update` may write by rows.
        if_unreached: Called if anything but the interpreter runs the equation.
    """

    update: Callable[..., list[jax.Array]]
    dense: Jaxpr
    gradients: Sequence[LeafInfo]
    written_shapes: frozenset[Shape]
    if_unreached: Callable[[], None]

    def __repr__(self) -> str:
        return "step"


def deferred(
    update: Callable,
    grads: optax.Updates,
    rest: PyTree,
    gradients: Sequence[LeafInfo],
    written_shapes: frozenset[Shape],
    if_unreached: Callable[[], None],
) -> PyTree:
    """Traces `update(grads, rest)` as one equation, for the interpreter to fill in.

    An `update` that has effects, or closes over a tracer, is just called instead.
    """
    arguments, arrays = trees.Skeleton.of((grads, rest), trees.is_array)
    results = []

    def on_arrays(*arrays: object) -> list[jax.Array]:
        # The interpreter later calls this with the mesh set explicitly. Set it in the
        # first call too, so that both calls share JAX's tracing caches.
        mesh = jax.sharding.use_abstract_mesh(jax.sharding.get_abstract_mesh())
        with interceptor(None), mesh:
            result = update(*arguments.filled(arrays))
        skeleton, taken = trees.Skeleton.of(result, trees.is_array)
        results.append(skeleton)
        return taken

    dense = jax.make_jaxpr(on_arrays)(*arrays)
    if dense.effects or jax_internals.is_traced(dense.consts):
        return results[0].filled(on_arrays(*arrays))
    pairs = zip(jax.tree.leaves(grads), gradients, strict=True)
    gradients = [gradient for x, gradient in pairs if trees.is_array(x)]
    call = Call(on_arrays, dense, gradients, written_shapes, if_unreached)
    return results[0].filled(_deferred_p.bind(*arrays, call=call))


def written_shapes(jaxpr: Jaxpr) -> set[Shape]:
    eqns = jaxprs.equations(jaxpr)
    calls = (eqn.params["call"] for eqn in eqns if eqn.primitive is _deferred_p)
    return {shape for call in calls for shape in call.written_shapes}


def evaluate(interp: Interpreter, eqn: Eqn, *operands: Any) -> list[Any]:
    call: Call = eqn.params["call"]
    interp = interp.inlining(eqn)
    avals, given = [var.aval for var in eqn.invars], list(operands)
    count = len(call.gradients)
    for i, leaf in enumerate(call.gradients):
        given[i] = _as_given(interp, leaf, given[i], avals[i])
    sparse = {i: x for i, x in enumerate(given[:count]) if isinstance(x, Sparse)}
    for i in (i for i, rows in sparse.items() if rows.ids.size == 0):
        # The update catches up a few rows even if the gradient lists none. XLA would
        # copy the table unless the loss reads it first, so wait for all the gradients.
        awaited = interp.awaited.copy()
        for other in given[:count]:
            awaited.add(getattr(other, "values", other), if_scalar=False)
        sparse[i] = awaited.before(sparse[i].padded(1))
    if not sparse:
        return interp.run(call.dense, *given)
    form = {i: forms.form_of(x, avals[i]) for i, x in sparse.items()}
    types = list(avals)
    for i, rows in sparse.items():
        given[i] = forms.take_apart(rows, avals[i], form[i])
        types[i] = forms.part_types(avals[i], form[i])

    def on_parts(*parts: PyTree) -> list[jax.Array]:
        grads = {i: handover.assemble(parts[i], avals[i], form[i]) for i in form}
        results = call.update(*(grads.get(i, x) for i, x in enumerate(parts)))
        assert not any(map(sparse_grad.is_sparse, results))
        return [
            jnp.asarray(x, var.aval.dtype) if x.dtype != var.aval.dtype else x
            for x, var in zip(results, eqn.outvars, strict=True)
        ]

    jaxpr = jax.make_jaxpr(on_parts)(*types)
    return interp.run(jax_internals.without_dead_code(jaxpr), *jax.tree.leaves(given))


def _as_given(interp: Interpreter, leaf: LeafInfo, value: Value, aval: Aval) -> Value:
    """Returns the gradient for `tx.update`. Warns if a table's gradient is dense."""
    name, shape, may_be_dense = leaf
    if values.is_zero(value) and aval.shape == shape:
        return values.no_rows(aval)
    value = handover.for_a_stage(interp, value)
    if isinstance(value, Sparse) and not shape:
        rows = value.selection.num_rows
        is_small = isinstance(rows, int) and rows < warning.MANY_ROWS
        return value.dense() if is_small else value
    if leak := getattr(value, "leak", None):
        leak.is_accepted |= may_be_dense
    elif shape and not isinstance(value, Sparse):
        lengths = (shape[axis] for own, axis in interp.survey.lookups if own == shape)
        if max(lengths, default=0) >= warning.MANY_ROWS:
            warning.warn_dense(
                f"The table '{name}' is looked up, but its gradient is dense, as it is "
                "if it is taken for each example apart. So each step will cost the "
                "whole table. Take one gradient for the whole batch, or mark the leaf "
                "False in `tables=` to accept the cost."
            )
    return value


def _densely(*operands: jax.Array, call: Call, **_: object) -> list[jax.Array]:
    call.if_unreached()
    return jax_internals.evaluate(call.dense, *operands)


def _batched(operands: tuple, axes: tuple, *, call: Call) -> list[jax.Array]:
    return jax.vmap(lambda *xs: _densely(*xs, call=call), axes)(*operands)


_deferred_p: jax_internals.Primitive = jax_internals.define_primitive(
    jaxprs.DEFERRED_STEP,
    lambda *_, call: call.dense.out_avals,
    run=_densely,
    lower=_densely,
    for_jvp=_densely,
    batch=_batched,
)
