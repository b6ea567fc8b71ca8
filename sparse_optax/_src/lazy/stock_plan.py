"""Choosing, for each sparse leaf, how a stock transformation runs on it.

It runs on the listed rows if that gives the dense result, or if the user asked for a
lazy step. Otherwise it runs on the whole table, which is slow but correct.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import jax
import numpy as np
import optax

from sparse_optax._src.base import jax_internals, jaxprs, kinds, warning
from sparse_optax._src.base.aliases import Size
from sparse_optax._src.base.jax_internals import Eqn, Jaxpr
from sparse_optax._src.engine.leaves import Leaf, Leaves
from sparse_optax._src.lazy import row_state
from sparse_optax._src.lazy.row_analysis import Analysis, Reductions, Skipped
from sparse_optax._src.lazy.stock_call import Probe, StockCall
from sparse_optax._src.lazy.traced_update import TracedUpdate, Update
from sparse_optax._src.sparse.entries import Context
from sparse_optax._src.state import states

# The *faults*: ways in which a run on the listed rows differs from the dense run.
MOVES = "moves rows whose gradient is zero, or takes a statistic of them"
NOISE = "adds noise to every row"
READS = "reads the stored parameters, which lag under an exact optimizer"
WHOLE = "names or mixes rows, minds their number, or does something unknown to them"

# When `_is_alike` compares two traces, it ignores the `_LAYOUT` primitives (they vary
# with sharding and axes of length 1) and the `_SIZES` parameters (the row counts).
_LAYOUT = (*kinds.INLINED, *kinds.IDENTITIES, *kinds.RESHAPES)
_SIZES = ("limit_indices", "new_sizes", "shape", "slice_sizes")


class StockPlan(NamedTuple):
    """How a stock transformation runs. Leaves are named by their flat positions.

    Attributes:
        owners: Maps the path of each per-row state array to its leaf.
        whole: The sparse leaves that must be made dense, each with the reason.
        lazy: The leaves in `whole` whose skipped rows stay unchanged all the same.
        cautions: The leaves whose updates a later exact optimizer must refuse, and why.
        reductions: Which axes hold rows in each reduction, for masking padding.
        probe: The trace that `row_analysis` read, or None if no leaf stays sparse.
    """

    owners: dict[str, int]
    whole: dict[int, str]
    lazy: set[int]
    cautions: dict[int, str]
    reductions: Reductions
    probe: Probe | None


class _Findings(NamedTuple):
    """For each leaf, how a run on its listed rows would differ from the dense run."""

    faults: dict[int, list[str]]
    reductions: Reductions = ()
    probe: Probe | None = None


def plan(
    tx: optax.GradientTransformation,
    update: Update,
    flat: Leaves,
    state: optax.OptState,
) -> StockPlan:
    """Traces `update` to choose which sparse leaves of `flat` must be made dense."""
    grads = flat.sparse
    contexts = {i: x.notes.context for i, x in grads.items()}
    inside_lazy = {i for i in grads if contexts[i] is Context.LAZY}
    lazy = inside_lazy | {i for i in grads if contexts[i] is Context.LAZY_OPTIMIZER}
    owners = row_state.row_owners(tx, flat, state)
    if lazy and (reason := row_state.why_never_lazy(tx, flat, state, owners)):
        if inside_lazy:
            raise _refusal(flat[min(inside_lazy)], state, reason)
        lazy = set()
    call = StockCall(update, flat, state, owners)
    dense = call.trace({i: x.row_dims for i, x in grads.items()})
    finals = _final_updates(flat, dense)
    may_skip_noise = inside_lazy | finals

    # Making one leaf dense changes the trace, so the others are then analysed again.
    whole: dict[int, str] = {}
    while listed := [i for i in grads if i not in whole]:
        found = _findings(call, dense.traced, listed)
        for i in listed:
            harmless = set() if contexts[i] is Context.BEFORE_EXACT else {READS}
            harmless |= {MOVES} if i in lazy | finals else set()
            harmless |= {NOISE} if i in may_skip_noise else set()
            if left := [x for x in found.faults[i] if x not in harmless]:
                whole[i] = left[0]
        if whole.keys().isdisjoint(listed):
            break
    else:
        found = _Findings({})
    cut = {i for i in whole if i in may_skip_noise or (i in lazy and whole[i] != NOISE)}
    cautions = {i: whole[i] for i in cut}
    cautions |= {i: faults[0] for i, faults in found.faults.items() if faults}
    return StockPlan(owners, whole, cut, cautions, found.reductions, found.probe)


def _final_updates(flat: Leaves, dense: Probe) -> set[int]:
    """Finds exact optimizers' updates in `flat`. Raises if the stage changes one."""
    jaxpr, _ = jax_internals.open_up(dense.traced.jaxpr)
    for i, ((gradient, *_), (update, *_), _, _) in dense.tables.items():
        if update is None or jaxpr.outvars[update] is not jaxpr.invars[gradient]:
            flat[i].grad.check_may_change(flat[i].where)
    return {i for i, grad in flat.sparse.items() if grad.is_final}


def _findings(call: StockCall, dense: TracedUpdate, listed: list[int]) -> _Findings:
    """Finds what would go wrong if the leaves at the positions `listed` stay sparse."""
    grads = {i: call.flat[i].grad for i in listed}
    unused = _primes_apart_from({size for x in dense.arrays for size in x.shape})
    primes = {i: tuple(itertools.islice(unused, x.row_axes)) for i, x in grads.items()}
    analysis = Analysis(primes)
    # Keep the rank of a stack of tables: a transformation may branch on `ndim`.
    gathered = {i: (x.ids.size, *[1] * (x.row_axes - 1)) for i, x in grads.items()}
    try:
        probe = call.trace(primes)
        others = dense, call.trace(gathered).traced
        is_alike = all(_is_alike(analysis, probe.traced.jaxpr, x.jaxpr) for x in others)
    except (AssertionError, IndexError, KeyError, TypeError, ValueError):
        is_alike = False
    if not is_alike:
        # We cannot tell which leaf made the traces differ. Small tables are cheap to
        # make dense, so blame them first; `plan` then tries again with the others.
        small = [i for i, x in grads.items() if x.num_rows < warning.MANY_ROWS]
        return _Findings({i: [WHOLE] if i in (small or listed) else [] for i in listed})
    return _Findings(_faults(analysis, probe), analysis.reductions, probe)


def _faults(analysis: Analysis, probe: Probe) -> dict[int, list[str]]:
    """Lists, for each table, why skipping its zero-gradient rows would be wrong."""
    jaxpr, _ = jax_internals.open_up(probe.traced.jaxpr)
    gradients = {table.inputs[0] for table in probe.tables.values()}
    inputs = [
        Skipped(np.zeros((), var.aval.dtype)) if n in gradients else Skipped(source=n)
        for n, var in enumerate(jaxpr.invars)
    ]
    results = analysis.run(probe.traced.jaxpr, inputs)
    own = {n for table in probe.tables.values() for n in table.outputs}
    others = (x for n, x in enumerate(jaxpr.outvars) if n not in own)
    analysis.whole |= analysis.tables_in(others)
    moved, read = set(analysis.summed), set()
    for i, table in probe.tables.items():
        for old, new in zip(table.inputs, table.outputs, strict=True):
            shape = jaxpr.invars[old].aval.shape
            if new is None or jaxpr.outvars[new].aval.shape != shape:
                analysis.whole.add(i)
                continue
            held = results[new]
            if not (held.is_zero if old in gradients else held.source == old):
                moved.add(i)
        if table.param in probe.traced.inputs_read:
            read.add(i)
    found = {NOISE: analysis.noisy, WHOLE: analysis.whole, MOVES: moved, READS: read}
    return {i: [x for x, own in found.items() if i in own] for i in probe.tables}


def _primes_apart_from(sizes: Collection[Size]) -> Iterator[int]:
    """Yields the primes above 1000 that divide none of `sizes`."""
    fixed = [size for size in sizes if isinstance(size, int) and size]
    for n in itertools.count(1009, 2):
        is_prime = all(n % x for x in range(3, math.isqrt(n) + 1, 2))
        if is_prime and all(size % n for size in fixed):
            yield n


def _is_alike(analysis: Analysis, probe: Jaxpr, other: Jaxpr) -> bool:
    """Returns whether two traces are the same apart from their numbers of rows.

    They are not if the code uses the row count, as in a mean or an `if` on the size.
    """

    def signature(eqn: Eqn) -> tuple:
        is_plain = lambda x: isinstance(x, int | float | str | np.dtype | np.generic)
        params = {k: x for k, x in eqn.params.items() if k not in _SIZES}
        literals = [x.val for x in eqn.invars if jaxprs.is_literal(x)]
        plain = filter(is_plain, jax.tree.leaves(params))
        return eqn.primitive, repr((literals, list(plain)))

    def work(jaxpr: Jaxpr) -> list[Eqn]:
        has_literal = lambda eqn: any(map(jaxprs.is_literal, eqn.invars))
        is_work = lambda eqn: eqn.primitive.name not in _LAYOUT or has_literal(eqn)
        return list(filter(is_work, jaxprs.equations(jaxpr)))

    def is_same_eqn(a: Eqn, b: Eqn) -> bool:
        shapes = [[getattr(x.aval, "shape", ()) for x in e.outvars] for e in (a, b)]
        has_rows = bool(analysis.tables_in(a.outvars))
        return signature(a) == signature(b) and (has_rows or shapes[0] == shapes[1])

    def is_same_constant(a: jax.Array, b: jax.Array) -> bool:
        is_known = not jax_internals.is_traced(a, b)
        return a is b or (is_known and np.array_equal(a, b, equal_nan=True))

    def all_same(is_same: Callable[..., bool], own: list, theirs: list) -> bool:
        return len(own) == len(theirs) and all(map(is_same, own, theirs))

    has_same_work = all_same(is_same_eqn, work(probe), work(other))
    return has_same_work and all_same(is_same_constant, probe.consts, other.consts)


def _refusal(leaf: Leaf, state: optax.OptState, reason: str) -> ValueError:
    names = [t.__name__ for t in states.node_types(state) if hasattr(t, "_fields")]
    return ValueError(
        f"{leaf.where} is sparse, and sparse_optax.lazy cannot run this transformation "
        f"(state: {', '.join(dict.fromkeys(names)) or 'none'}) on its listed rows: it "
        f"{reason}."
    )
