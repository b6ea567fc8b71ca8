"""Handing `SparseGrad`s to our transformations inside a sparsified step.

The step is traced with dense gradients, and only the interpreter can tell which are
sparse. But a transformation may close over tracers, so it has to run during the trace.
The step is therefore traced repeatedly. Each trace gives the transformations the kinds
of gradient found in the previous trace, until two traces agree.
"""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.base import dtypes, trees
from sparse_optax._src.base.aliases import PyTree
from sparse_optax._src.base.interception import Unfinished
from sparse_optax._src.base.jax_internals import Aval, Eqn
from sparse_optax._src.base.jaxprs import MARKER_PREFIX, marker
from sparse_optax._src.jaxpr import tracing
from sparse_optax._src.rewrite import forms, values
from sparse_optax._src.rewrite.dense_values import Narrowed
from sparse_optax._src.rewrite.forms import Form
from sparse_optax._src.rewrite.interpreter import Evaluator, Interpreter
from sparse_optax._src.rewrite.values import Sparse, Value
from sparse_optax._src.rows import placement, shards
from sparse_optax._src.sparse import sparse_grad
from sparse_optax._src.sparse.entries import Entries, Known
from sparse_optax._src.sparsify import lagging

# Maps n to the `Form` (dense, or how sparse) of each gradient in the step's n-th call
# of one of our transformations. Variables of this type are named `plan`.
KnownForms = dict[int, tuple[Form, ...]]
# The names of the marker primitives before and after a call of a transformation.
ENTER, LEAVE = MARKER_PREFIX + "enter", MARKER_PREFIX + "leave"


def _enter_types(*avals: Aval, call: int, planned: tuple[Form, ...]) -> list[Aval]:
    parts = list(map(forms.part_types, avals, planned))
    return [*jax.tree.leaves(parts), *avals[len(planned) :]]


# Splits each gradient into the arrays of its `Form`. Other operands pass through.
_enter_p = marker(ENTER, _enter_types)
# Joins the parts of an update, such as ids and values, into one array of type `aval`.
_leave_p = marker(LEAVE, lambda *_, aval, **__: [aval])


class Attempt:
    """One trace of a step, which assumes that the gradients have the forms in `plan`.

    Args:
        plan: The forms that earlier traces found, for each call of a transformation.
        rehearses: Whether a call that is missing from `plan` runs on dense gradients.
            Skipping the call is quicker, but fails if the step reads a field that the
            call adds to the optimizer state.
    """

    def __init__(self, plan: KnownForms, *, rehearses: bool = False) -> None:
        self._plan, self._rehearses = plan, rehearses
        self._found: KnownForms = {}
        self._calls = itertools.count()
        self.has_skipped = False

    @property
    def evaluators(self) -> dict[str, list[Evaluator]]:
        return {ENTER: [self._enter], LEAVE: [_leave]}

    @property
    def next_plan(self) -> KnownForms:
        return self._plan | self._found

    def intercept(
        self, update: Callable, updates: optax.Updates, state: PyTree, params: PyTree
    ) -> tuple[optax.Updates, optax.OptState]:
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
                # Ignore stages that refuse dense gradients, such as `accumulate`.
                with contextlib.suppress(ValueError):
                    state = update(updates, state, params)[1]
            # Pass the state through `_enter_p` too, or `_enter_p` would be removed as
            # dead code in a step that keeps the state but drops the update.
            skeleton, stored = trees.Skeleton.of(state, trees.is_array)
            planned = tuple(Form(aval.dtype) for aval in avals)
            parts = iter(_enter_p.bind(*arrays, *stored, call=call, planned=planned))
            leaves = [next(parts) if i in floats else x for i, x in enumerate(leaves)]
            return treedef.unflatten(leaves), skeleton.filled(list(parts))

        lagging.mark(arrays, state, params)
        entered = iter(_enter_p.bind(*arrays, call=call, planned=planned))
        for i, aval, form in zip(floats, avals, planned, strict=True):
            parts = jax.tree.map(lambda _: next(entered), forms.part_types(aval, form))
            leaves[i] = assemble(parts, aval, form)
        updates, state = update(treedef.unflatten(leaves), state, params)
        results = treedef.flatten_up_to(updates)
        tables = None if params is None else treedef.flatten_up_to(params)
        for position, (i, aval) in enumerate(zip(floats, avals, strict=True)):
            table = None if tables is None else tables[i]
            results[i] = _disguise(results[i], aval, table, (call, position))
        return treedef.unflatten(results), state

    def _enter(self, interp: Interpreter, eqn: Eqn, *operands: Value) -> list[Value]:
        call, planned = eqn.params["call"], eqn.params["planned"]
        avals = [var.aval for var in eqn.invars[: len(planned)]]
        gradients = [for_a_stage(interp, x) for x in operands[: len(planned)]]
        found = tuple(map(forms.form_of, gradients, avals))
        # A jitted function may be called twice, with gradients of two forms.
        earlier = self._found.get(call, found)
        self._found[call] = tuple(map(forms.covering, found, earlier))
        parts = list(map(_planned_parts, gradients, avals, planned))
        return [*jax.tree.leaves(parts), *operands[len(planned) :]]


def for_a_stage(interp: Interpreter, gradient: Value) -> Value:
    """Returns `gradient` as our stages need it: sparse over leading axes, or dense."""
    if not isinstance(gradient, Sparse):
        return gradient
    interp.survey.warn_of_parts(gradient.selection)
    gradient = interp.late_reads.before(gradient)
    is_by_row = gradient.has_rows_of_a_table
    return gradient.over_leading_axes() if is_by_row else gradient.dense()


def _planned_parts(value: Value, aval: Aval, form: Form) -> forms.Parts:
    if forms.covering(forms.form_of(value, aval), form) == form:
        return forms.take_apart(value, aval, form)
    # `form` cannot hold `value`, so the step will be traced again with a new plan.
    # Until then, any arrays of the right types will do.
    if form.count is None:
        return forms.Parts(value)
    zeros = lambda t: placement.like(jnp.zeros(t.shape, t.dtype), t)
    return jax.tree.map(zeros, forms.part_types(aval, form))


def assemble(parts: forms.Parts, aval: Aval, form: Form) -> optax.Updates:
    if form.count is None:
        return parts.values
    known, row_dims = Known(form.unique, parts.pooled), aval.shape[: len(form.axes)]
    listed = Entries(parts.ids, parts.values, row_dims, parts.stamp, known)
    return sparse_grad.from_entries(listed.with_parts(parts.split))


def _disguise(update: Any, given: Aval, table: PyTree, entered: tuple) -> jax.Array:
    """Returns `update` as a traced plain array, which `_leave` later unpacks.

    `given` is the gradient's type. If it is 16-bit, so is the result, as in stock
    optax. `entered` is `(index of the call, index of the gradient in that call)`.
    """
    finish, arguments, caution = None, (), None
    parts: dict[str, Any]
    if isinstance(update, Unfinished):
        update, finish, arguments = update.update, update.finish, update.arguments
    is_narrowed = dtypes.is_16_bit(given.dtype) and update.dtype == jnp.float32
    if sparse_grad.is_sparse(update):
        listed = sparse_grad.entries(update)
        known, like, caution = listed.known, given, listed.notes.caution
        parts = dict(values=listed.values, ids=listed.ids, stamp=listed.stamp)
        parts |= dict(table=known.table, applied=known.applied)
        parts |= dict(target=table if dtypes.has_16_bits(table) else None)
    elif finish or is_narrowed:
        known, like = Known(), jax.typeof(update)
        parts = dict(values=update, arguments=arguments)
    else:
        return update
    manual = like.manual_axis_type
    varying = manual.varying | shards.varying_axes(parts["values"])
    aval = like.update(
        dtype=given.dtype if is_narrowed else update.dtype,
        weak_type=False,
        manual_axis_type=manual.update(varying=varying),
    )
    arrays, names = jax.tree.flatten(parts)
    params = dict(aval=aval, names=names, unique=known.unique, finish=finish)
    params |= dict(is_final=sparse_grad.is_final(update), caution=caution)
    return _leave_p.bind(*arrays, **params, entered=entered)[0]


def _leave(interp: Interpreter, eqn: Eqn, *operands: Value) -> list[Value]:
    aval = eqn.params["aval"]
    parts = eqn.params["names"].unflatten(map(values.dense, operands))
    if "ids" not in parts:
        given = eqn.params["names"].unflatten(operands)["values"]
        wide, leak = parts["values"], getattr(given, "leak", None)
        finish = eqn.params["finish"]
        bound = finish and (lambda update: finish(update, *parts["arguments"]))
        narrow = wide.astype(aval.dtype)
        return [Narrowed(narrow, interp.blamed(eqn), leak, wide, bound)]
    known = Known(eqn.params["unique"], None, parts["table"], parts["applied"])
    axes = tuple(range(aval.ndim + 1 - parts["values"].ndim))
    rows = placement.like_rows_of(parts["values"], aval, axes)
    ids, stamp, target = parts["ids"], parts["stamp"], parts["target"]
    return [Sparse.of(aval, ids, rows, known, stamp, axes=axes, target=target)]
