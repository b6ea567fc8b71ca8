"""Handing `SparseGrad`s to our transformations inside a sparsified step.

The step is traced with dense gradients, and only the interpreter can tell which
of them are sparse. But a transformation cannot wait for the interpreter, since
it may close over tracers. So the step is traced again: each trace runs the
transformations on what the last one found, until that stays the same.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from sparse_optax._src.base import dtypes, jax_internals, trees
from sparse_optax._src.base.interception import Unfinished
from sparse_optax._src.base.jax_internals import Aval, Eqn
from sparse_optax._src.base.jaxprs import MARKER_MISUSE, MARKER_PREFIX
from sparse_optax._src.jaxpr import tracing
from sparse_optax._src.rewrite import forms, values
from sparse_optax._src.rewrite.dense_values import Narrowed
from sparse_optax._src.rewrite.forms import Form
from sparse_optax._src.rewrite.interpreter import Evaluator, Interpreter
from sparse_optax._src.rewrite.values import Sparse
from sparse_optax._src.rows import placement, shards
from sparse_optax._src.sparse import sparse_grad
from sparse_optax._src.sparse.entries import Entries, Known
from sparse_optax._src.sparsify import lagging

# For the n-th call of a transformation, the form of each leaf of its gradient.
KnownForms = dict[int, tuple[Form, ...]]


def _enter_types(*avals: Aval, call: int, planned: tuple[Form, ...]) -> list[Aval]:
    parts = list(map(forms.part_types, avals, planned))
    return [*jax.tree.leaves(parts), *avals[len(planned) :]]


# Takes each gradient apart, in its planned form. Further operands pass through.
_enter_p = jax_internals.marker(MARKER_PREFIX + "enter", _enter_types, MARKER_MISUSE)
# Joins the arrays of an update into one of the type `aval`.
_leave_p = jax_internals.marker(
    MARKER_PREFIX + "leave", lambda *_, aval, **params: [aval], MARKER_MISUSE
)


class Attempt:
    """One trace of a step, made on the assumption that `plan` holds.

    Args:
        plan: What earlier traces found.
        rehearses: Whether a call that has no plan yet runs on dense gradients. It
            is quicker to skip it, but the step may read what it adds to its state.
    """

    def __init__(self, plan: KnownForms, *, rehearses: bool = False) -> None:
        self._plan, self._rehearses = plan, rehearses
        self._found: KnownForms = {}
        self._calls = itertools.count()
        self.has_skipped = False

    @property
    def evaluators(self) -> dict[str, list[Evaluator]]:
        return {_enter_p.name: [self._enter], _leave_p.name: [_leave]}

    @property
    def next_plan(self) -> KnownForms:
        """`plan`, corrected by what the interpreter found."""
        return self._plan | self._found

    def intercept(self, update: Callable, updates: Any, state: Any, params: Any) -> Any:
        """Stands in for `update(updates, state, params)` while the step is traced."""
        leaves, treedef = jax.tree.flatten(updates, is_leaf=sparse_grad.is_sparse)
        floats = {i: x for i, x in enumerate(leaves) if tracing.is_float_array(x)}
        if not floats:
            return update(updates, state, params)
        call, arrays = next(self._calls), list(floats.values())
        avals, planned = list(map(jax.typeof, arrays)), self._plan.get(call, ())
        if len(planned) != len(arrays):
            self.has_skipped = True
            if self._rehearses:
                state = _rehearsed(update, updates, state, params)
            # The state passes through the marker too, which is then dead code only
            # if the whole call is.
            skeleton, stored = trees.Skeleton.of(state, trees.is_array)
            planned = tuple(Form(aval.dtype) for aval in avals)
            parts = iter(_enter_p.bind(*arrays, *stored, call=call, planned=planned))
            leaves = [next(parts) if i in floats else x for i, x in enumerate(leaves)]
            return treedef.unflatten(leaves), skeleton.filled(list(parts))

        lagging.mark(arrays, state, params)
        parts = iter(_enter_p.bind(*arrays, call=call, planned=planned))
        for i, aval, form in zip(floats, avals, planned, strict=True):
            leaves[i] = assemble(parts, aval, form)
        updates, state = update(treedef.unflatten(leaves), state, params)
        results = treedef.flatten_up_to(updates)
        tables = (
            [None] * len(leaves) if params is None else treedef.flatten_up_to(params)
        )
        for position, (i, aval) in enumerate(zip(floats, avals, strict=True)):
            results[i] = _disguise(results[i], aval, tables[i], (call, position))
        return treedef.unflatten(results), state

    def _enter(self, interp: Interpreter, eqn: Eqn, *operands: Any) -> list[Any]:
        call, planned = eqn.params["call"], eqn.params["planned"]
        avals = [var.aval for var in eqn.invars[: len(planned)]]
        operands = (
            *(for_a_stage(interp, x) for x in operands[: len(planned)]),
            *operands[len(planned) :],
        )
        found = tuple(map(forms.form_of, operands, avals))
        # A jitted function may be called twice, with gradients of two forms.
        self._found[call] = tuple(
            map(forms.covering, found, self._found.get(call, found))
        )
        parts = list(map(_planned_parts, operands, avals, planned))
        return [*jax.tree.leaves(parts), *operands[len(planned) :]]


def for_a_stage(interp: Interpreter, gradient: Any) -> Any:
    if not isinstance(gradient, Sparse):
        return gradient
    interp.survey.warn_of_parts(gradient.selection)
    gradient = interp.late_reads.before(gradient)
    return (
        gradient.over_leading_axes()
        if gradient.has_rows_of_a_table
        else gradient.dense()
    )


def _rehearsed(update: Callable, updates: Any, state: Any, params: Any) -> Any:
    """A state with the structure that the call will give."""
    try:
        return update(updates, state, params)[1]
    except ValueError:  # it needs its sparse gradients, as `accumulate` does
        return state


def _planned_parts(value: Any, aval: Aval, form: Form) -> forms.Parts:
    if forms.covering(forms.form_of(value, aval), form) == form:
        return forms.take_apart(value, aval, form)
    # The plan is wrong, so this trace is thrown away. Only the types matter.
    zeros = lambda t: placement.like(jnp.zeros(t.shape, t.dtype), t)
    is_dense = form.count is None
    return (
        forms.Parts(value)
        if is_dense
        else jax.tree.map(zeros, forms.part_types(aval, form))
    )


def assemble(arrays: Iterator[Any], aval: Aval, form: Form) -> Any:
    parts = jax.tree.map(lambda _: next(arrays), forms.part_types(aval, form))
    if form.count is None:
        return parts.values
    known = Known(form.unique, parts.pooled)
    listed = Entries(
        parts.ids, parts.values, aval.shape[: len(form.axes)], parts.stamp, known
    )
    return sparse_grad.from_entries(listed)


def _disguise(update: Any, given: Aval, table: Any, entered: tuple[int, int]) -> Any:
    """An array that the rest of the step can use, and the interpreter sees through.

    Like the result of a stock stage, it has 16 bits if the gradient `given` had.
    `entered` is the number of the call, and that of this leaf among its operands.
    """
    finish, arguments = None, ()
    parts: dict[str, Any]
    if isinstance(update, Unfinished):
        update, finish, arguments = update.update, update.finish, update.arguments
    if sparse_grad.is_sparse(update):
        listed = sparse_grad.entries(update)
        known, like = listed.known, given
        parts = dict(values=listed.values, ids=listed.ids, stamp=listed.stamp)
        parts |= dict(table=known.table, applied=known.applied)
        parts |= dict(target=table if dtypes.has_16_bits(table) else None)
    elif finish or (dtypes.is_16_bit(given.dtype) and update.dtype == jnp.float32):
        known, like = Known(), jax.typeof(update)
        parts = dict(values=update, arguments=arguments)
    else:
        return update
    is_narrowed = dtypes.is_16_bit(given.dtype) and update.dtype == jnp.float32
    manual = like.manual_axis_type
    varying = manual.varying | shards.varying_axes(parts["values"])
    aval = like.update(
        dtype=given.dtype if is_narrowed else update.dtype,
        weak_type=False,
        manual_axis_type=manual.update(varying=varying),
    )
    arrays, names = jax.tree.flatten(parts)
    params = dict(aval=aval, names=names, unique=known.unique, finish=finish)
    caution = listed.notes.caution if sparse_grad.is_sparse(update) else None
    params |= dict(is_final=sparse_grad.is_final(update), caution=caution)
    params |= dict(entered=entered)
    return _leave_p.bind(*arrays, **params)[0]


def _leave(interp: Interpreter, eqn: Eqn, *operands: Any) -> list[Any]:
    aval = eqn.params["aval"]
    parts = eqn.params["names"].unflatten(map(values.dense, operands))
    if "ids" not in parts:
        given = eqn.params["names"].unflatten(operands)["values"]
        wide, leak = parts["values"], getattr(given, "leak", None)
        finish = eqn.params["finish"]
        bound = finish and (lambda update: finish(update, *parts["arguments"]))
        return [
            Narrowed(wide.astype(aval.dtype), interp.blamed(eqn), leak, wide, bound)
        ]
    known = Known(eqn.params["unique"], None, parts["table"], parts["applied"])
    axes = tuple(range(aval.ndim + 1 - parts["values"].ndim))
    rows = placement.like_rows_of(parts["values"], aval, axes)
    return [
        Sparse.of(
            aval,
            parts["ids"],
            rows,
            known,
            parts["stamp"],
            target=parts["target"],
            axes=axes,
        )
    ]
