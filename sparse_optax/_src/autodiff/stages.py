"""Handing `SparseGrad`s to our transformations inside a sparsified step.

The step is traced with dense gradients, and only the interpreter can tell which
of them are sparse. But a transformation cannot wait for the interpreter, since
it may close over tracers. So the step is traced again: each trace runs the
transformations on what the last one found, until that stays the same.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sparse_optax._src import sparse_grad
from sparse_optax._src.autodiff import jaxprs, placement, tracing, values
from sparse_optax._src.autodiff.interpreter import MARKER_PREFIX, Interpreter, Rule
from sparse_optax._src.autodiff.jaxprs import Aval, Eqn
from sparse_optax._src.autodiff.values import Rows
from sparse_optax._src.sparse_grad import Known, SparseGrad

_MISUSE = (
    "sparsify cannot reach a sparse_optax transformation that the step calls under "
    "vmap, differentiation or a custom derivative. Put `sparsify` on the function "
    "inside that, or use `sparse_optax.grad` and `sparse_optax.chain`."
)


@dataclasses.dataclass(frozen=True)
class _Layout:
    """All that is static about a `SparseGrad` of a given array."""

    count: int
    pooled_count: int | None
    unique: bool
    rounded: bool
    lacks_params: bool


def _layout_of(value: Any) -> _Layout | None:
    if not isinstance(value, Rows):
        return None
    known = value.known
    pooled = None if known.pooled is None else len(known.pooled)
    flags = known.unique, known.rounded, known.lacks_params
    return _Layout(value.ids.size, pooled, *flags)


def _covering(a: _Layout | None, b: _Layout | None) -> _Layout | None:
    """A layout that fits both, for a jitted function that is called twice."""
    if a is None or b is None:
        return None
    if a == b:
        return a
    flags = (
        a.unique and b.unique,
        a.rounded or b.rounded,
        a.lacks_params or b.lacks_params,
    )
    return _Layout(max(a.count, b.count), None, *flags)


# For the n-th call of a transformation, the layout of each leaf, None if dense.
Plan = dict[int, tuple[_Layout | None, ...]]


def _part_types(aval: Aval, layout: _Layout | None) -> list[Aval]:
    if layout is None:
        return [aval]

    def part(shape: tuple, dtype: Any, *spec: Any) -> Aval:
        sharding = aval.sharding.update(spec=jax.P(None, *spec))
        return aval.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)

    columns = placement.partitions(aval)[1:]
    counts = [n for n in (layout.count, layout.pooled_count) if n is not None]
    rows = [part((n, *aval.shape[1:]), aval.dtype, *columns) for n in counts]
    return [part((layout.count,), np.dtype(np.int32)), *rows]


def _enter_types(*avals: Aval, call: int, layouts: tuple) -> list[Aval]:
    pairs = itertools.zip_longest(avals, layouts)
    return [part for aval, layout in pairs for part in _part_types(aval, layout)]


# Splits each update that has a layout into ids, values and perhaps pooled values.
_enter_p = jaxprs.marker(MARKER_PREFIX + "enter", _enter_types, _MISUSE)
# Joins ids and values, and perhaps a table and its updated self, into an array.
_leave_p = jaxprs.marker(
    MARKER_PREFIX + "leave", lambda *_, aval, **facts: [aval], _MISUSE
)


class Attempt:
    """One trace of a step, made on the assumption that `plan` holds."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._found: Plan = {}
        self._calls = itertools.count()

    @property
    def rules(self) -> dict[str, Rule]:
        return {_enter_p.name: self._enter, _leave_p.name: _leave}

    @property
    def next_plan(self) -> Plan:
        """`plan`, corrected by what the interpreter found."""
        return self._plan | self._found

    def intercept(self, update: Callable, updates: Any, state: Any, params: Any) -> Any:
        """Stands in for `update(updates, state, params)` while the step is traced."""
        leaves, treedef = jax.tree.flatten(updates, is_leaf=sparse_grad.is_sparse)
        slots = [i for i, x in enumerate(leaves) if tracing.may_be_table(x)]
        if not slots:
            return update(updates, state, params)
        call, arrays = next(self._calls), [leaves[i] for i in slots]
        layouts = self._plan.get(call)
        is_planned = layouts is not None and len(layouts) == len(arrays)

        # Until it is planned the call changes nothing. Its state passes through
        # the marker too, which is then dead code only if the whole call is.
        skeleton, stored = tracing.Skeleton.of(state, tracing.is_array)
        layouts = layouts if layouts and is_planned else (None,) * len(arrays)
        operands = arrays if is_planned else arrays + stored
        parts = iter(_enter_p.bind(*operands, call=call, layouts=layouts))
        for i, layout in zip(slots, layouts, strict=True):
            leaves[i] = _assemble(parts, layout, len(leaves[i]))
        if not is_planned:
            return treedef.unflatten(leaves), skeleton.filled(list(parts))

        updates, state = update(treedef.unflatten(leaves), state, params)
        results = treedef.flatten_up_to(updates)
        for i, array in zip(slots, arrays, strict=True):
            if sparse_grad.is_sparse(results[i]):
                results[i] = _disguise(results[i], jax.typeof(array))
        return treedef.unflatten(results), state

    def _enter(self, interp: Interpreter, eqn: Eqn, *operands: Any) -> list[Any]:
        call, layouts = eqn.params["call"], eqn.params["layouts"]
        found = tuple(map(_layout_of, operands[: len(layouts)]))
        self._found[call] = tuple(map(_covering, found, self._found.get(call, found)))
        parts: list[Any] = []
        for value, var, layout in itertools.zip_longest(operands, eqn.invars, layouts):
            parts += [value] if layout is None else _take_apart(value, var.aval, layout)
        return parts


def _assemble(parts: Any, layout: _Layout | None, num_rows: int) -> Any:
    if layout is None:
        return next(parts)
    ids, entries = next(parts), next(parts)
    return sparse_grad.from_entries(
        ids,
        entries,
        num_rows,
        pooled=None if layout.pooled_count is None else next(parts),
        unique=layout.unique,
        rounded=layout.rounded,
        lacks_params=layout.lacks_params,
    )


def _take_apart(value: Any, aval: Aval, layout: _Layout) -> Sequence[Any]:
    if _covering(_layout_of(value), layout) != layout:
        # The plan is wrong, so this trace is thrown away. Only the types matter.
        types = _part_types(aval, layout)
        return [placement.like(jnp.zeros(t.shape, t.dtype), t) for t in types]
    rows = value.padded(layout.count)
    parts = rows.ids, rows.values, rows.known.pooled
    return list(map(placement.like, parts, _part_types(aval, layout)))


def _disguise(update: SparseGrad, like: Aval) -> jax.Array:
    """An array that the rest of the step can use, and the interpreter sees through."""
    known = sparse_grad.known(update)
    ids, entries = sparse_grad.flat_entries(update)
    tables = [] if known.table is None else [known.table]
    tables += [] if known.table is None or known.applied is None else [known.applied]
    varying = jax.typeof(entries).manual_axis_type.varying
    manual = like.manual_axis_type.update(
        varying=like.manual_axis_type.varying | varying
    )
    (array,) = _leave_p.bind(
        ids,
        entries,
        *tables,
        aval=like.update(dtype=update.dtype, weak_type=False, manual_axis_type=manual),
        unique=known.unique,
        rounded=known.rounded,
        lacks_params=known.lacks_params,
    )
    return array


def _leave(interp: Interpreter, eqn: Eqn, *operands: Any) -> list[Rows]:
    facts = dict(eqn.params)
    aval = facts.pop("aval")
    ids, entries, *tables = map(values.dense, operands)
    known = Known(**facts, **dict(zip(("table", "applied"), tables, strict=False)))
    return [Rows(aval, ids, placement.like_rows_of(entries, aval), known)]
