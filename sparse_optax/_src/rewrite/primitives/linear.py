"""Evaluators that apply a linear primitive to only the listed rows of a `Sparse`."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.lax import GatherScatterMode as Mode

from sparse_optax._src.base import dtypes, jax_internals, kinds
from sparse_optax._src.base.jax_internals import Aval, Eqn
from sparse_optax._src.jaxpr import rowwise
from sparse_optax._src.jaxpr.rowwise import Made
from sparse_optax._src.jaxpr.selection import Selection
from sparse_optax._src.rewrite import moving, values
from sparse_optax._src.rewrite.dense_values import Computed, Repeated, Table, WideSum
from sparse_optax._src.rewrite.interpreter import Evaluator, Interpreter, Results
from sparse_optax._src.rewrite.values import Sparse, Value
from sparse_optax._src.rows import placement
from sparse_optax._src.rows.arrays import listed_only

_ALL, _FIRST = slice(None), slice(1)
# For each primitive, the operands in which it is jointly linear.
_LINEAR_IN = {
    **dict.fromkeys(("add", "add_any", "complex", "concatenate", "sub"), _ALL),
    **dict.fromkeys(("dynamic_update_slice", "pad"), slice(2)),
    **dict.fromkeys(("scatter", "scatter-add"), slice(0, 3, 2)),
    **dict.fromkeys((*kinds.RESHAPES, "transpose"), _FIRST),
    **dict.fromkeys((*kinds.READS, "rev", "split", "tile"), _FIRST),
    **dict.fromkeys(("conj", "convert_element_type", "imag", "name", "real"), _FIRST),
    **dict.fromkeys(("cumsum", "div", "fft", "neg", "reduce_sum"), _FIRST),
    "select_n": slice(1, None),
}
# These are linear in either operand.
_PRODUCTS = ("dot_general", "mul")
_MAX_COPIES = 8  # a `tile` of up to this many copies is rewritten as a `concatenate`
_SUMS = ("dot_general", "reduce_sum")


def _is_zero(value: Value) -> bool:
    return values.is_zero(value) or (isinstance(value, Repeated) and value.is_zero)


def _keeps_zeros(eqn: Eqn, operands: Sequence[Value], sparse: list[int]) -> bool:
    """Whether rows that are zero in the `sparse` operands are zero in the result."""
    name = eqn.primitive.name
    if name in (*_PRODUCTS, "div"):
        # `0 * NaN` is NaN, but a gradient's skipped rows are defined to stay zero.
        is_numerator = name != "div" or sparse == [0]
        is_gradient = getattr(operands[sparse[0]], "is_gradient", False)
        return len(sparse) == 1 and is_numerator and is_gradient
    if name == "gather" and eqn.params["mode"] == Mode.FILL_OR_DROP:
        return sparse == [0] and eqn.params["fill_value"] == 0
    linear = range(len(operands))[_LINEAR_IN[name]]
    are_others_zero = all(i in sparse or _is_zero(operands[i]) for i in linear)
    return set(sparse) <= set(linear) and are_others_zero


def _linear(interp: Interpreter, eqn: Eqn, *operands: Value) -> Results:
    """Applies `eqn` to one `Sparse` at a time, the others zeroed; sums the results."""
    sparse = {i: x for i, x in enumerate(operands) if isinstance(x, Sparse)}
    avals = [var.aval for var in eqn.outvars]
    if not sparse or not _keeps_zeros(eqn, operands, list(sparse)):
        return None
    if not all(dtypes.is_inexact(x.dtype) and _has_fixed_rows(x) for x in avals):
        return None
    zeroed = lambda x: values.filled(x.aval, 0) if isinstance(x, Sparse) else x
    others = list(map(zeroed, operands))
    listed = {i: _shortened(rows) for i, rows in sparse.items()}
    results = []
    for result, aval in enumerate(avals):
        made = Made(eqn, others, result)
        terms: list = [_term(made, i, rows) for i, rows in listed.items()]
        if any(term is None for term in terms):
            return None
        if not all(isinstance(term, Sparse) for term in terms):
            results.append(_summed_away(interp, eqn, terms[0], listed[min(listed)]))
        elif (total := values.sum_of(aval, *terms)) is None:
            return None
        else:
            # Keep the result sparse if it has a table's shape. Otherwise keep it sparse
            # only if it has fewer ids than rows, and `eqn` is not a sum or a matmul.
            is_small = not total.selection.is_short or eqn.primitive.name in _SUMS
            is_kept = interp.may_be_sparse(aval) or not is_small
            results.append(total if is_kept else total.dense())
    reads_table = any(isinstance(x, Table | Computed | WideSum) for x in operands)
    if reads_table and eqn.primitive.name in (*_PRODUCTS, "div", "select_n"):
        interp.late_reads.add(results[0])
    return results


def _summed_away(
    interp: Interpreter, eqn: Eqn, array: jax.Array, rows: Sparse
) -> Value:
    """Returns `array`, a sum over `rows`. If table-shaped, marks it as turned dense."""
    aval = eqn.outvars[0].aval
    if not interp.has_table_shape(aval):
        return array
    leak = interp.new_leak(rows, interp.blamed(eqn))
    leak.is_contracted = True
    return interp.computed(array, aval, eqn, leak)


def _has_fixed_rows(aval: Aval) -> bool:
    is_fixed = all(isinstance(size, int) and size for size in aval.shape)
    return is_fixed and placement.is_plain(aval)


def _shortened(rows: Sparse) -> Sparse:
    rows = rows.coalesced_if_free()
    # Sum float16 repeats before they are scaled, as each alone might underflow to 0.
    if rows.values.dtype == jnp.float16:
        rows = rows.coalesced()
    return rows.compacted()


def _term(made: Made, position: int, rows: Sparse) -> Value | None:
    """Evaluates `made` with `rows` as operand `position`. None if `made` mixes rows."""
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
    """Maps each row axis of `own` that the result keeps to its place in the result."""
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
    """Evaluates a `reduce_sum` or `dot_general` that sums over some row axes of `own`.

    Returns the result's rows and values, or `(None, array)` if no row axis is left.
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


def _as_simpler_primitives(interp: Interpreter, eqn: Eqn, *operands: Value) -> Results:
    name, params, shape = eqn.primitive.name, eqn.params, eqn.outvars[0].aval.shape
    if not any(interp.has_table_shape(var.aval) for var in eqn.invars):
        return None
    is_plain = name == "reshape" and params["dimensions"] is None
    if is_plain or (name == "tile" and math.prod(params["reps"]) > _MAX_COPIES):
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
            slices = [jnp.expand_dims(x, axis) for x in (array, *others)]
            return [jax.lax.concatenate(slices, axis)]
        parts = jax.lax.split(array, [1] * len(eqn.outvars), axis)
        return [x.squeeze(axis) for x in parts]

    jaxpr = jax.make_jaxpr(spelled_out)(*(var.aval for var in eqn.invars))
    return interp.inlining(eqn).run(jaxpr, *operands)


EVALUATORS: dict[str, Evaluator] = {
    **dict.fromkeys((*_LINEAR_IN, *_PRODUCTS), _linear),
    **dict.fromkeys(("reshape", "stack", "tile", "unstack"), _as_simpler_primitives),
}
