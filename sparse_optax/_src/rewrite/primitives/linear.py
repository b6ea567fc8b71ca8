"""Linear work on the rows of a sparse array: the transposes of moved lookups."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from sparse_optax._src.base import dtypes, jax_internals, kinds
from sparse_optax._src.base.jax_internals import Aval, Eqn
from sparse_optax._src.jaxpr import rowwise
from sparse_optax._src.jaxpr.rowwise import Made
from sparse_optax._src.jaxpr.selection import Selection
from sparse_optax._src.rewrite import moving, values
from sparse_optax._src.rewrite.dense_values import Computed, Repeated, Table, WideSum
from sparse_optax._src.rewrite.interpreter import Evaluator, Interpreter
from sparse_optax._src.rewrite.values import Sparse
from sparse_optax._src.rows import placement
from sparse_optax._src.rows.arrays import listed_only

_ALL, _FIRST = slice(None), slice(1)
# Each of these is linear in these operands together.
_LINEAR_IN = {
    **dict.fromkeys(("add", "add_any", "complex", "concatenate", "sub"), _ALL),
    **dict.fromkeys(("dynamic_update_slice", "pad"), slice(2)),
    **dict.fromkeys(("scatter", "scatter-add"), slice(0, 3, 2)),
    **dict.fromkeys(("broadcast_in_dim", "reshape", "squeeze", "transpose"), _FIRST),
    **dict.fromkeys(
        ("dynamic_slice", "gather", "rev", "slice", "split", "tile"), _FIRST
    ),
    **dict.fromkeys(("conj", "convert_element_type", "imag", "name", "real"), _FIRST),
    **dict.fromkeys(("cumsum", "div", "fft", "neg", "reduce_sum"), _FIRST),
    "select_n": slice(1, None),
}
# These are linear in either operand.
_PRODUCTS = ("dot_general", "mul")
_MAX_COPIES = 8  # of a `tile` that is taken for a `concatenate`
_SUMS = ("dot_general", "reduce_sum")


def _is_zero(value: Any) -> bool:
    return values.is_zero(value) or (isinstance(value, Repeated) and value.is_zero)


def _keeps_zeros(eqn: Eqn, operands: Sequence[Any], sparse: list[int]) -> bool:
    name = eqn.primitive.name
    if name in (*_PRODUCTS, "div"):
        # Only a gradient stays zero times NaN.
        is_numerator = name != "div" or sparse == [0]
        return len(sparse) == 1 and is_numerator and operands[sparse[0]].is_gradient
    if (
        name == "gather"
        and eqn.params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP
    ):
        return sparse == [0] and eqn.params["fill_value"] == 0
    linear = range(len(operands))[_LINEAR_IN[name]]
    return set(sparse) <= set(linear) and all(
        i in sparse or _is_zero(operands[i]) for i in linear
    )


def _linear(interp: Interpreter, eqn: Eqn, *operands: Any) -> Any:
    """Takes the sparse operands one at a time, with zeros for the others."""
    sparse = [i for i, x in enumerate(operands) if isinstance(x, Sparse)]
    avals = [var.aval for var in eqn.outvars]
    if not sparse or not _keeps_zeros(eqn, operands, sparse):
        return None
    if not all(dtypes.is_inexact(x.dtype) and _has_fixed_rows(x) for x in avals):
        return None
    others = [
        values.filled(x.aval, 0) if isinstance(x, Sparse) else x for x in operands
    ]
    listed = {i: _worth_working_on(operands[i]) for i in sparse}
    results = []
    for result, aval in enumerate(avals):
        terms = [
            _term(Made(eqn, others, result), i, rows) for i, rows in listed.items()
        ]
        if any(term is None for term in terms):
            return None
        if not all(isinstance(term, Sparse) for term in terms):
            results.append(_summed_away(interp, eqn, terms[0], listed[sparse[0]]))
        elif (total := values.sum_of(aval, *terms)) is None:
            return None
        else:
            # Such as the gradient of a few extra rows, which needs no list.
            is_small = not total.selection.is_short or eqn.primitive.name in _SUMS
            is_kept = interp.may_be_sparse(aval) or not is_small
            results.append(total if is_kept else total.dense())
    if eqn.primitive.name in (*_PRODUCTS, "div", "select_n") and any(
        isinstance(x, Table | Computed | WideSum) for x in operands
    ):
        interp.late_reads.add(results[0])
    return results if eqn.primitive.multiple_results else results[0]


def _summed_away(interp: Interpreter, eqn: Eqn, array: jax.Array, rows: Sparse) -> Any:
    """A sum over the rows. If it has as many, as `graph @ table` does, it leaks."""
    aval = eqn.outvars[0].aval
    if not interp.has_table_shape(aval):
        return array
    leak = interp.new_leak(rows, interp.blamed(eqn))
    leak.is_contracted = True
    return interp.computed(array, aval, eqn, leak)


def _has_fixed_rows(aval: Aval) -> bool:
    is_fixed = all(isinstance(size, int) and size for size in aval.shape)
    return is_fixed and placement.is_plain(aval)


def _worth_working_on(rows: Sparse) -> Sparse:
    rows = rows.coalesced_if_free()
    if rows.values.dtype == jnp.float16:  # a repeat could vanish where the sum does not
        rows = rows.coalesced()
    return rows.compacted()


def _term(made: Made, position: int, rows: Sparse) -> Any:
    """The result if operand `position` is `rows`. None if it mixes them."""
    aval = made.eqn.outvars[made.result].aval
    own = rows.selection.without_unit_axes()
    own = own.with_unit_axes() if made.name in kinds.SHIFTING else own
    entries = rows.values.reshape(own.values_shape).astype(rows.aval.dtype)
    axes = _result_axes(made, position, own)
    if made.name in _SUMS and len(axes) < len(own.axes):
        new, entries = _summed(made, position, own, entries, axes)
        if new is None:
            return placement.like(entries.astype(aval.dtype), aval)
    elif (new := _selection_of_result(made, position, own, axes)) is None:
        return None
    else:
        operands = list(made.operands)
        operands[position] = moving.Given(entries)
        if (computed := moving.compute(made._replace(operands=operands), new)) is None:
            return None
        entries = computed
    if math.prod(aval.shape[: new.axes[-1] + 1]) > jnp.iinfo(jnp.int32).max:
        return None
    is_unique = rows.known.unique and new.ids is rows.ids
    entries = listed_only(new.ids, entries) if is_unique else entries
    entries = placement.like_rows_of(entries.astype(aval.dtype), aval, new.axes)
    return values.derived([rows], aval, new.ids, entries, new.axes, unique=is_unique)


def _result_axes(made: Made, position: int, own: Selection) -> dict[int, int]:
    """For those axes of `own` that the result has too, where it has them."""
    ndim = made.eqn.outvars[made.result].aval.ndim
    links = (rowwise.operand_axes(made.eqn, made.result, axis) for axis in range(ndim))
    found = {link[position]: axis for axis, link in enumerate(links) if link}
    return {axis: found[axis] for axis in own.axes if axis in found}


def _selection_of_result(
    made: Made, position: int, own: Selection, axes: dict[int, int]
) -> Selection | None:
    shape = made.eqn.outvars[made.result].aval.shape
    if made.name == "reshape":
        new = rowwise.reshaped_axes(own.shape, own.axes, shape)
        return None if new is None else Selection(shape, new, own.ids)
    if position == 0 and moving.writes_whole_rows(made, own.axes):
        return own
    if len(axes) < len(own.axes):
        return None
    spans = {a: rowwise.span(made, position, axes[a], values.dense) for a in axes}
    shifts = {axis: span.to_result for axis, span in spans.items() if span}
    return own.carried(shape, axes, shifts)


def _summed(
    made: Made, position: int, own: Selection, entries: jax.Array, axes: dict[int, int]
) -> tuple[Selection | None, jax.Array]:
    """A sum or a product over axes that number the rows. Repeats then add up.

    Gives the rows of the result and their values, or None and all of it.
    """
    eqn, entries = made.eqn, listed_only(own.ids, entries)
    new = own.carried(eqn.outvars[0].aval.shape, axes, {}) if axes else None
    if made.name == "reduce_sum":
        summed = own.positions_of(eqn.params["axes"])
        return new, dtypes.widen(entries).sum(summed if new else [0, *summed])

    contracted, batch = eqn.params["dimension_numbers"]
    other, var = 1 - position, eqn.invars[1 - position]
    pairs = zip(*((*contracted[i], *batch[i]) for i in (position, other)), strict=True)
    theirs = own.carried(var.aval.shape, {a: b for a, b in pairs if a in own.axes}, {})
    factors = listed_only(own.ids, moving.take(made.operands[other], var.aval, theirs))
    order = 1 if position == 0 else -1
    lists, operands = [own, theirs][::order], [entries, factors][::order]
    if new:
        listed = [x.axes for x in lists]
        made = made._replace(operands=operands)
        return new, rowwise.bind_on_entries(made, listed, new.axes, own.ids.size)
    numbers = (
        tuple((0, *x.positions_of(a)) for x, a in zip(lists, contracted, strict=True)),
        tuple(tuple(x.positions_of(a)) for x, a in zip(lists, batch, strict=True)),
    )
    params = eqn.params | dict(dimension_numbers=numbers, out_sharding=None)
    operands = rowwise.alike(eqn, operands)
    return None, jax_internals.bind(eqn.replace(params=params), *operands)[0]


def _as_simpler_primitives(interp: Interpreter, eqn: Eqn, *operands: Any) -> Any:
    """Spells out a primitive that is a few others in one."""
    name, params, shape = eqn.primitive.name, eqn.params, eqn.outvars[0].aval.shape
    if not any(interp.has_table_shape(var.aval) for var in eqn.invars):
        return None
    if name == "reshape" and params["dimensions"] is None:
        return _linear(interp, eqn, *operands)
    if name == "tile" and math.prod(params["reps"]) > _MAX_COPIES:
        return _linear(interp, eqn, *operands)

    def spelled_out(array: jax.Array, *others: jax.Array) -> list[jax.Array]:
        if name == "reshape":
            return [array.transpose(params["dimensions"]).reshape(shape)]
        if name == "tile":
            for axis, count in enumerate(params["reps"]):
                array = jax.lax.concatenate([array] * count, axis)
            return [array]
        axis = params["axis"]
        if name == "stack":
            parts = [jnp.expand_dims(x, axis) for x in (array, *others)]
            return [jax.lax.concatenate(parts, axis)]
        return [
            x.squeeze(axis) for x in jax.lax.split(array, [1] * len(eqn.outvars), axis)
        ]

    results = interp.run_instead(spelled_out, eqn, operands)
    return results if eqn.primitive.multiple_results else results[0]


EVALUATORS: dict[str, Evaluator] = {
    **dict.fromkeys((*_LINEAR_IN, *_PRODUCTS), _linear),
    **dict.fromkeys(("reshape", "stack", "tile", "unstack"), _as_simpler_primitives),
}
