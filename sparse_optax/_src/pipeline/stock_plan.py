"""Choosing, for each sparse leaf, how a stock transformation runs on it.

It runs on the listed rows if that gives the dense result, or if the user asked for a
lazy step. Otherwise it runs on the whole table, which is slow and right.
"""

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from sparse_optax._src import dtypes, jax_internals, jaxprs, sparse_grad, warning
from sparse_optax._src.autodiff import rowwise, tracing
from sparse_optax._src.engine.leaves import Leaf
from sparse_optax._src.entries import Context
from sparse_optax._src.jax_internals import Eqn, Jaxpr
from sparse_optax._src.pipeline import row_state
from sparse_optax._src.pipeline.row_analysis import INLINED, Analysis, Skipped
from sparse_optax._src.sparse_grad import is_sparse

MOVES = "moves rows whose gradient is zero, or takes a statistic of them"
NOISE = "adds noise to every row"
READS = "reads the stored parameters, which lag under an exact optimizer"
WHOLE = "names or mixes rows, minds their number, or does something unknown to them"

# Whether these appear depends on the sharding, and on which axes have length 1.
_LAYOUT = (*INLINED, *rowwise.IDENTITIES, "broadcast_in_dim", "reshape", "squeeze")
_SIZES = ("limit_indices", "new_sizes", "shape", "slice_sizes")


class Plan(NamedTuple):
    """How a transformation runs. Leaves are given by their positions.

    Attributes:
        owners: The sparse leaf that each per-row array of the state follows.
        whole: The sparse leaves that it must get as dense arrays, each with the reason.
        lazy: Those of them of whose results only the listed rows are kept.
        cautions: Why no exact optimizer may follow, for leaves that stay sparse.
        reductions: See `Analysis`.
    """

    owners: dict[tuple, int]
    whole: dict[int, str]
    lazy: set[int]
    cautions: dict[int, str]
    reductions: list


@dataclasses.dataclass
class _Call:
    """A call of `tx.update`, which can be traced with other numbers of rows."""

    tx: optax.GradientTransformationExtraArgs
    flat: Sequence[Leaf]
    tree: Any
    state: Any
    extra: Mapping[str, Any]
    owners: Mapping[tuple, int]

    def __post_init__(self) -> None:
        self.skeleton, state = tracing.Skeleton.of(self.state, tracing.is_array)
        pairs = jax.tree.leaves_with_path(self.state)
        self.paths = [path for path, x in pairs if tracing.is_array(x)]
        self.has_params = self.flat[0].param is not None
        wide = lambda x: jax.ShapeDtypeStruct(x.shape, dtypes.widened_dtype(x.dtype))
        params = [wide(x.param) for x in self.flat] if self.has_params else []
        leaves = list(range(len(self.flat)))
        # The gradients, then the state, then the parameters, and whose rows they have.
        self.arrays = [*(wide(x.grad) for x in self.flat), *state, *params]
        self.tables = [
            *leaves,
            *map(self.owners.get, self.paths),
            *leaves[: len(params)],
        ]

    def trace(self, row_dims: Mapping[int, tuple]) -> Jaxpr:
        """With these sizes for the axes that number the rows of some leaves."""
        count, end = len(self.flat), len(self.flat) + len(self.paths)

        def stand_in(array: Any, table: int | None) -> jax.ShapeDtypeStruct:
            dims = row_dims.get(table, ())  # type: ignore[arg-type]
            is_weak = getattr(array, "weak_type", False)
            shape = (*dims, *array.shape[len(dims) :])
            return jax.ShapeDtypeStruct(shape, array.dtype, weak_type=is_weak)

        def update(*arrays: jax.Array) -> tuple:
            grads = self.tree.unflatten(arrays[:count])
            params = self.tree.unflatten(arrays[end:]) if self.has_params else None
            state = self.skeleton.filled(arrays[count:end])
            steps, state = self.tx.update(grads, state, params, **self.extra)
            new = dict(jax.tree.leaves_with_path(state))
            owned = [new.pop(x) if x in self.owners else 0 for x in self.paths]
            return self.tree.flatten_up_to(steps), owned, list(new.values())

        jaxpr = jax.make_jaxpr(update)(*map(stand_in, self.arrays, self.tables))
        return jax_internals.without_dead_code(jaxpr)


def plan(
    tx: optax.GradientTransformationExtraArgs,
    flat: Sequence[Leaf],
    tree: Any,
    state: Any,
    extra: Mapping[str, Any],
) -> Plan:
    """Traces `tx.update` for these leaves, of which some are sparse."""
    grads = {i: x.grad for i, x in enumerate(flat) if is_sparse(x.grad)}
    contexts = {i: sparse_grad.notes(x).context for i, x in grads.items()}
    named = {i for i in grads if contexts[i] is Context.LAZY}
    lazy = named | {i for i in grads if contexts[i] is Context.LAZY_OPTIMIZER}
    owners = row_state.row_owners(tx, flat, tree, state)
    if lazy and (reason := row_state.why_never_lazy(tx, flat, tree, state, owners)):
        if named:
            raise _refusal(flat[min(named)], state, reason)
        lazy = set()
    call = _Call(tx, flat, tree, state, extra, owners)
    program = call.trace({})
    finals = _final_updates(flat, program)

    whole: dict[int, str] = {}
    while listed := [i for i in grads if i not in whole]:
        faults, reductions = _faults(call, program, listed)
        for i in listed:
            harmless = set() if contexts[i] is Context.BEFORE_EXACT else {READS}
            harmless |= {MOVES} if i in lazy | finals else set()
            harmless |= {NOISE} if i in named | finals else set()
            if left := [x for x in faults[i] if x not in harmless]:
                whole[i] = left[0]
        if whole.keys().isdisjoint(listed):
            break
    else:
        faults, reductions = {}, []
    cut = {i for i in whole if i in named | finals or (i in lazy and whole[i] != NOISE)}
    cautions = {i: whole[i] for i in cut} | {i: x[0] for i, x in faults.items() if x}
    return Plan(owners, whole, cut, cautions, reductions)


def _final_updates(flat: Sequence[Leaf], program: Jaxpr) -> set[int]:
    """The updates of exact optimizers. Raises unless each is returned as it came."""
    jaxpr, _ = jax_internals.open_up(program)
    for leaf, given, result in zip(flat, jaxpr.invars, jaxpr.outvars, strict=False):
        if result is not given:
            sparse_grad.check_may_change(leaf.grad, leaf.where)
    return {i for i, leaf in enumerate(flat) if sparse_grad.is_final(leaf.grad)}


def _faults(
    call: _Call, program: Jaxpr, listed: Collection[int]
) -> tuple[dict[int, list[str]], list]:
    """How a run on the rows of the `listed` leaves would differ from `program`."""
    grads = {i: call.flat[i].grad for i in listed}
    unused = _primes_apart_from({size for x in call.arrays for size in x.shape})
    primes = {i: tuple(itertools.islice(unused, x.row_axes)) for i, x in grads.items()}
    analysis = Analysis(primes)
    # A stack keeps its number of axes, by which a transformation may tell leaves apart.
    gathered = {i: (x.indices.size, *[1] * (x.row_axes - 1)) for i, x in grads.items()}
    try:
        probe = call.trace(primes)
        others = program, call.trace(gathered)
        is_alike = all(_is_alike(analysis, probe, other) for other in others)
    except (AssertionError, IndexError, KeyError, TypeError, ValueError):
        is_alike = False
    if not is_alike:
        # Any leaf may be the cause, so those that cost little are made whole first.
        small = [i for i, x in grads.items() if x.num_rows < warning.MANY_ROWS]
        return {i: [WHOLE] if i in (small or listed) else [] for i in listed}, []

    count, jaxpr = len(call.flat), jax_internals.open_up(probe)[0]
    inputs = [
        Skipped(np.zeros((), var.aval.dtype)) if n in listed else Skipped(source=n)
        for n, var in enumerate(jaxpr.invars)
    ]
    results = analysis.run(probe, inputs)
    end, moved = count + len(call.paths), set(analysis.summed)
    for n, (result, var) in enumerate(zip(results, jaxpr.outvars, strict=True)):
        table = call.tables[n] if n < end else None
        if table is None or table not in listed:
            analysis.whole |= analysis.tables_in([var])
        elif var.aval.shape != jaxpr.invars[n].aval.shape:
            analysis.whole.add(table)
        elif not (result.is_zero if n < count else result.source == n):
            moved.add(table)
    used = {id(x) for eqn in jaxpr.eqns for x in eqn.invars} | {*map(id, jaxpr.outvars)}
    read = {i for i, var in enumerate(jaxpr.invars[end:]) if id(var) in used}
    found = {NOISE: analysis.noisy, WHOLE: analysis.whole, MOVES: moved, READS: read}
    faults = {i: [x for x, own in found.items() if i in own] for i in listed}
    return faults, analysis.reductions


def _primes_apart_from(sizes: Collection[Any]) -> Iterator[int]:
    """Large primes that divide none of `sizes`."""
    fixed = [size for size in sizes if isinstance(size, int) and size]
    for n in itertools.count(1009, 2):
        is_prime = all(n % x for x in range(3, math.isqrt(n) + 1, 2))
        if is_prime and all(size % n for size in fixed):
            yield n


def _is_alike(analysis: Analysis, probe: Jaxpr, other: Jaxpr) -> bool:
    """Whether two traces differ in nothing but their numbers of rows.

    A mean over rows shows as another constant, and a choice by size as other work.
    """

    def outline(eqn: Eqn) -> tuple:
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
        return outline(a) == outline(b) and (has_rows or shapes[0] == shapes[1])

    def is_same_constant(a: Any, b: Any) -> bool:
        is_known = not jax_internals.is_traced(a, b)
        return a is b or (is_known and np.array_equal(a, b, equal_nan=True))

    return all(
        len(own) == len(theirs) and all(map(is_same, own, theirs))
        for is_same, own, theirs in (
            (is_same_eqn, work(probe), work(other)),
            (is_same_constant, probe.consts, other.consts),
        )
    )


def _refusal(leaf: Leaf, state: Any, reason: str) -> ValueError:
    names = [t.__name__ for t in row_state.node_types(state) if hasattr(t, "_fields")]
    return ValueError(
        f"{leaf.where} is sparse, and sparse_optax.lazy cannot run this transformation "
        f"(state: {', '.join(dict.fromkeys(names)) or 'none'}) on its listed rows: it "
        f"{reason}."
    )
