"""Putting off a step until the interpreter knows which of its gradients are sparse.

`handover` traces a whole program again for that. A step that is a function of its
arguments alone can wait instead, as one equation. Anything but the interpreter runs
that equation as it was traced, with dense gradients.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sparse_optax._src.base import jax_internals, jaxprs, trees, warning
from sparse_optax._src.base.interception import interceptor
from sparse_optax._src.base.jax_internals import Aval, Eqn, Jaxpr
from sparse_optax._src.rewrite import forms, values
from sparse_optax._src.rewrite.interpreter import Interpreter
from sparse_optax._src.rewrite.values import Sparse
from sparse_optax._src.sparse import sparse_grad
from sparse_optax._src.sparsify import handover


class LeafInfo(NamedTuple):
    """What is known of the leaf that a gradient is for.

    Attributes:
        name: For a warning.
        table_shape: The leaf's shape, if it is taken for a table.
        may_be_dense: Whether the user accepts the cost of a dense gradient.
    """

    name: str
    table_shape: tuple[int, ...] | None
    may_be_dense: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """A step of flat arrays, of which the first are gradients.

    Attributes:
        step: It also takes a `SparseGrad` for a gradient.
        dense: Its trace with dense ones.
        gradients: One for each of those.
        written_shapes: Those of the arrays that it may write by rows.
        if_unreached: Called if the interpreter does not get to run it.
    """

    step: Callable[..., list[jax.Array]]
    dense: Jaxpr
    gradients: Sequence[LeafInfo]
    written_shapes: frozenset[tuple[int, ...]]
    if_unreached: Callable[[], None]

    def __repr__(self) -> str:
        return "step"


def deferred(
    step: Callable,
    grads: Any,
    rest: Any,
    gradients: Sequence[LeafInfo],
    written_shapes: frozenset[tuple[int, ...]],
    if_unreached: Callable[[], None],
) -> Any:
    """`step(grads, rest)`. `gradients` has an entry for each leaf of `grads`."""
    arguments, arrays = trees.Skeleton.of((grads, rest), trees.is_array)
    results = []

    def on_arrays(*arrays: Any) -> list[jax.Array]:
        # The interpreter names the mesh too. Both traces then share JAX's caches.
        mesh = jax.sharding.use_abstract_mesh(jax.sharding.get_abstract_mesh())
        with interceptor(None), mesh:
            result = step(*arguments.filled(arrays))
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


def written_shapes(jaxpr: Jaxpr) -> set[tuple[int, ...]]:
    calls = (
        x.params["call"] for x in jaxprs.equations(jaxpr) if x.primitive is _deferred_p
    )
    return {shape for call in calls for shape in call.written_shapes}


def evaluate(interp: Interpreter, eqn: Eqn, *operands: Any) -> list[Any]:
    call: Call = eqn.params["call"]
    interp = dataclasses.replace(interp, caller=interp.blamed(eqn))
    avals, given = [var.aval for var in eqn.invars], list(operands)
    count = len(call.gradients)
    given[:count] = map(
        functools.partial(_handed_over, interp), call.gradients, given, avals
    )
    sparse = {i: x for i, x in enumerate(given[:count]) if isinstance(x, Sparse)}
    for i in (i for i, rows in sparse.items() if rows.ids.size == 0):
        # A table with no gradient still writes some rows, after the loss has read it.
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

    def on_parts(*parts: jax.Array) -> list[jax.Array]:
        left = iter(parts)
        take = lambda i, aval: (
            handover.assemble(left, aval, form[i]) if i in form else next(left)
        )
        results = call.step(*map(take, range(len(avals)), avals))
        assert not any(map(sparse_grad.is_sparse, results))
        return [
            jnp.asarray(x, var.aval.dtype) if x.dtype != var.aval.dtype else x
            for x, var in zip(results, eqn.outvars, strict=True)
        ]

    jaxpr = jax.make_jaxpr(on_parts)(*jax.tree.leaves(types))
    return interp.run(jax_internals.without_dead_code(jaxpr), *jax.tree.leaves(given))


def _handed_over(
    interp: Interpreter, gradient: LeafInfo, value: Any, aval: Aval
) -> Any:
    name, shape, may_be_dense = gradient
    if values.is_zero(value) and aval.shape == shape:
        return values.no_rows(aval)
    value = handover.for_a_stage(interp, value)
    if isinstance(value, Sparse) and not shape:
        rows = value.selection.num_rows
        return (
            value.dense()
            if isinstance(rows, int) and rows < warning.MANY_ROWS
            else value
        )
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


def _densely(*operands: jax.Array, call: Call, **_: Any) -> list[jax.Array]:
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
