"""A stock optimizer as a stage whose skipped rows wait for their steps.

A table with a sparse gradient steps its listed rows, which first get the steps that
they missed. Any other table is brought up to date whole, and takes the dense step.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src import dtypes, jax_internals, sparse_grad, warning
from sparse_optax._src.autodiff import tracing
from sparse_optax._src.catch_up import missed as missed_lib
from sparse_optax._src.catch_up import pairing, ring, waiting
from sparse_optax._src.catch_up.idle import PARAMS
from sparse_optax._src.catch_up.missed import Missed
from sparse_optax._src.catch_up.state import WaitingState, is_waiting
from sparse_optax._src.catch_up.waiting import key_of
from sparse_optax._src.engine import stages, states, together
from sparse_optax._src.engine.leaves import Leaf
from sparse_optax._src.engine.queue import Queue
from sparse_optax._src.pipeline import row_state, stock_rules
from sparse_optax._src.rows import ops, rounding
from sparse_optax._src.sparse_grad import is_sparse
from sparse_optax._src.train import listed_rows
from sparse_optax._src.train.choices import Choices
from sparse_optax._src.train.reading import Reading, RowWork, row_axes_of

_NOT_WAITING = (
    "moves rows that have no gradient, and the leaf was not taken for a table"
)
_CHANGED = "moves rows in another way than when the state was made"


def stock_stage(tx: optax.GradientTransformation, choices: Choices) -> stages.Stage:
    """`tx`, with a `WaitingState`. It also takes the plain state, if no table waits."""
    stock = optax.with_extra_args_support(tx)
    jitted = jax.jit(stock.update)

    def stock_update(*arguments: Any, **extra: Any) -> tuple:
        """Under `jit` if it can be, since a step is traced more than once."""
        leaves = jax.tree.leaves((arguments, extra))
        may_jit = all(map(tracing.is_array, leaves)) and jax_internals.is_traced(leaves)
        return (jitted if may_jit else stock.update)(*arguments, **extra)

    def init_fn(params: optax.Params) -> WaitingState:
        tables = choices.names_in(params)
        arrays, wide = pairing.by_name(params), widened(params, tables)
        state = stock.init(wide)
        rows = read_at_start(stock, state, wide, tables)
        moving = {name: x for name, x in rows.items() if not x.idle.is_still}

        def last_step(name: str, table: jax.Array) -> jax.Array | None:
            shape = table.shape[: row_axes_of(table.shape)] if name in moving else None
            return None if shape is None else jnp.zeros(shape, jnp.uint32)

        def start(name: str, work: RowWork) -> Missed:
            shape, dtype = arrays[name].shape, dtypes.wide_dtype(arrays[name].dtype)
            length = ring.length_for(math.prod(shape[: row_axes_of(shape)]))
            missed = missed_lib.start(work.idle, 1, length, dtype, work.needs_watching)
            return missed._replace(holds_for=work.holds_for)

        names = jax.tree.map_with_path(lambda path, _: pairing.name_of(path), params)
        return WaitingState(
            state,
            states.for_each_param(lambda x, name: last_step(name, x), params, names),
            {key_of(name): start(name, work) for name, work in moving.items()},
            {key_of(x): jnp.uint32(0) for x in tables if dtypes.has_16_bits(arrays[x])},
        )

    def update_fn(grads: Any, state: Any, params: Any, **extra: Any) -> tuple:
        own = state if is_waiting(state) else WaitingState(state, None, {}, {})
        update = functools.partial(stock_update, **sparse_grad.to_dense(extra))
        updates, new = _Step(update, grads, own, params, choices).run()
        return updates, new if is_waiting(state) else new.inner_state

    return stages.stage(init_fn, update_fn)


def widened(tree: Any, names: Collection[str]) -> Any:
    return pairing.changed(lambda _, x: dtypes.widen(x), names, tree)


def read_at_start(
    tx: optax.GradientTransformationExtraArgs,
    state: Any,
    params: Any,
    tables: list[str],
) -> dict[str, RowWork]:
    """Reads `tx` before its first step, with a number for each extra argument.

    If that fails, no table waits, and the first step says why.
    """
    extra: dict[str, jax.Array] = {}
    while tables:
        try:
            update = functools.partial(tx.update, **extra)
            return Reading(update, (params, state, params), tables).rows
        except Exception as error:
            missing = re.search(r"required keyword-only arguments?: (.*)", str(error))
            names = set(re.findall(r"'(\w+)'", missing[1] if missing else ""))
            if names <= extra.keys():
                break
            extra |= dict.fromkeys(names, jnp.zeros(()))
    return {}


@dataclasses.dataclass
class _Step:
    """One call of a stock `update(grads, state, params)`."""

    update: Callable
    grads: Any
    state: WaitingState
    params: Any
    choices: Choices

    def __post_init__(self) -> None:
        state, self._stored = self.state, pairing.by_name(self.params)
        grads, self._tree = jax.tree.flatten(self.grads, is_leaf=is_sparse)
        names = pairing.names_in(self._tree)
        self._grads = dict(zip(names, map(_unbatched, grads), strict=True))
        self._waiting = {x.name: x for x in waiting.tables_in(self.params, state)}
        self._keys = {
            name: rounding.subkey(
                rounding.step_key(0, state.clocks[key_of(name)]), name
            )
            for name in self._stored
            if key_of(name) in state.clocks
        }

    def run(self) -> tuple[Any, WaitingState]:
        reading = self._reading()
        rows = reading.rows if reading else {}
        changes, arguments = self._whole_arguments(rows)
        missed = {k: missed_lib.cleared(x) for k, x in self.state.missed.items()}
        last_step = self.state.last_step
        if reading and rows:
            leaves = [Leaf(x, self._grads[x], self._stored[x]) for x in rows]
            leaves = together.with_sums(leaves) if reading.has_totals else leaves
            by_name = {leaf.path: leaf for leaf in leaves}
            total = lambda node: stock_rules.total(
                node, _by_vectors(by_name[node.table])
            )
            updates, inner_state = reading.run(arguments, total)
            steps, slots, times, advanced = self._on_rows(rows)
            updates = pairing.changed(lambda name, _: steps[name], steps, updates)
            inner_state = waiting.with_slots(inner_state, slots)
            last_step = pairing.changed(lambda name, _: times[name], times, last_step)
            missed |= advanced
        else:
            updates, inner_state = self.update(*arguments)

        def finished(path: tuple, update: Any) -> Any:
            if (name := pairing.name_of(path)) in changes:
                update = changes[name] + update
            if name in self._keys and not is_sparse(update):
                return rounding.rounded_update(
                    update, self._stored[name], self._keys[name]
                )
            return update

        clocks = {key: clock + 1 for key, clock in self.state.clocks.items()}
        updates = jax.tree.map_with_path(finished, updates, is_leaf=is_sparse)
        return updates, WaitingState(inner_state, last_step, missed, clocks)

    def _reading(self) -> Reading | None:
        """Chooses the tables that step by rows, and warns of the others."""
        listed = []
        for name, grad in self._grads.items():
            if (
                is_sparse(grad)
                and getattr(self._stored.get(name), "shape", None) != grad.shape
            ):
                self._warn(name, "takes gradients that are not like the parameters")
            elif is_sparse(grad) and self._is_worth_listing(name):
                listed.append(name)
            elif is_sparse(grad) and grad.num_rows >= warning.MANY_ROWS:
                warning.note_dense_by_choice()
        if not listed:
            return None
        like = lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype) if is_sparse(x) else x
        wide = lambda _, x: jax.ShapeDtypeStruct(x.shape, jnp.float32)
        grads = self._tree.unflatten(map(like, self._grads.values()))
        grads, params = (
            pairing.changed(wide, self._keys, x) for x in (grads, self.params)
        )
        reading = Reading(self.update, (grads, self.state.inner_state, params), listed)
        while faults := {
            k: fault
            for k, x in reading.rows.items()
            if (fault := self._cannot_wait(k, x))
        }:
            reading.exclude(faults)
        for name, fault in reading.faults.items():
            self._warn(name, fault)
        return reading

    def _is_worth_listing(self, name: str) -> bool:
        """The dense step is quicker for a small leaf, or for a long list of rows."""
        grad = self._grads[name]
        is_large = name in self._waiting or grad.num_rows >= warning.MANY_ROWS
        has_vectors = grad.row_axes <= row_axes_of(grad.shape)
        is_real = dtypes.is_float(grad.dtype)
        return is_large and has_vectors and is_real and is_listed(grad)

    def _cannot_wait(self, name: str, work: RowWork) -> str | None:
        if not (table := self._waiting.get(name)):
            return None if work.idle.is_still else _NOT_WAITING
        is_watched = table.missed.misfit is not None
        has_slots = table.arrays.keys() <= work.results.keys()
        fits = has_slots and table.missed.can_follow(work.idle)
        is_same = list(table.missed.holds_for or ()) == list(work.holds_for or ())
        return (
            None
            if fits and (is_watched or (is_same and not work.needs_watching))
            else _CHANGED
        )

    def _warn(self, name: str, fault: str) -> None:
        grad = self._grads[name]
        if name in self.choices.dense or grad.num_rows < warning.MANY_ROWS:
            return
        cure = "Put sparse_optax.lazy around the optimizer to leave skipped rows alone"
        kinds = row_state.node_types(self.state.inner_state)
        if optax.MultiStepsState in kinds or optax.ApplyEvery in kinds:
            cure = "Use sparse_optax.accumulate to sum micro-batches"
        elif fault == _NOT_WAITING:
            cure = "Mark it True in `tables=` of TrainState.create"
        warning.warn_dense(
            f"The optimizer of '{name}' {fault}. So each step will cost all "
            f"{grad.num_rows} rows. {cure}, or mark the leaf False in `tables=` to "
            "accept the cost."
        )

    def _whole_arguments(self, rows: Collection[str]) -> tuple[dict, tuple]:
        """Those of `update`, true but for `rows`, and how far that moved each table."""
        changes, slots = {}, dict[str, Any]()
        for name, table in self._waiting.items():
            if name not in rows:
                slots |= table.shown_slots()
                changes[name] = table.caught_up(PARAMS)[PARAMS]

        def whole(name: str, grad: Any) -> Any:
            if is_sparse(grad) and name not in rows:
                grad = _as_dense(grad, self._stored.get(name))
            return (
                dtypes.widen(grad) if name in self._keys and name not in rows else grad
            )

        params = widened(self.params, self._keys.keys() - set(rows))
        params = pairing.changed(lambda name, x: x + changes[name], changes, params)
        grads = self._tree.unflatten(whole(*item) for item in self._grads.items())
        return changes, (
            grads,
            waiting.with_slots(self.state.inner_state, slots),
            params,
        )

    def _on_rows(self, rows: Mapping[str, RowWork]) -> tuple[dict, dict, dict, dict]:
        """The updates, state, `last_step` and `Missed` of these tables."""
        stored, queue = waiting.slots_in(self.state.inner_state), Queue()
        leaves, slots, times, advanced = [], dict[str, Any](), {}, {}
        for name, work in rows.items():
            leaf = _by_vectors(Leaf(name, self._grads[name], self._stored[name]))
            table = self._waiting.get(name)
            part, leaf = listed_rows.part_for(
                work, leaf, [stored[x] for x in work.slots], table
            )
            grad, new = queue.add(part, leaf, self._keys.get(name))
            leaves.append(dataclasses.replace(leaf, grad=grad))
            if table:
                times[name], *new = new
                advanced[key_of(name)] = listed_rows.advanced(table, work)
            slots |= dict(zip(work.slots, new, strict=True))
        steps = {x.path: x.grad for x in queue.run_on_all(leaves, stages.may_be_last())}
        slots, times = jax.tree.map(lambda later: later.value, (slots, times))
        return steps, slots, times, advanced


def is_listed(grad: Any) -> bool:
    """Whether a gradient is sparse, and short enough to beat the dense step."""
    return is_sparse(grad) and waiting.is_short(grad.indices.size, grad.num_rows)


def _unbatched(grad: Any) -> Any:
    return sparse_grad.unbatched(grad) if is_sparse(grad) else grad


def _by_vectors(leaf: Leaf) -> Leaf:
    listed = sparse_grad.entries(leaf.grad).over(row_axes_of(leaf.grad.shape))
    return dataclasses.replace(leaf, grad=sparse_grad.from_entries(listed))


def _as_dense(grad: sparse_grad.SparseGrad, table: Any) -> jax.Array:
    """Sharded as its table is."""
    if getattr(table, "shape", None) != grad.shape:
        return grad.to_dense()
    return ops.full_like(jnp.asarray(table), 0, grad.dtype) + grad
