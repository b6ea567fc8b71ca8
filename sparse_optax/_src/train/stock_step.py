"""A stock optimizer as a stage whose skipped rows wait for their steps.

If a table has a sparse gradient, its listed rows catch up and are then stepped. Any
other table catches up all its rows, and takes the dense step.
"""

import contextvars
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from sparse_optax._src.base import dtypes, jax_internals, trees, warning
from sparse_optax._src.base.aliases import PyTree, Shaped
from sparse_optax._src.catch_up import missed as missed_lib
from sparse_optax._src.catch_up import ring, waiting
from sparse_optax._src.catch_up.idle import PARAMS
from sparse_optax._src.catch_up.missed import Missed
from sparse_optax._src.catch_up.waiting import WaitingState, key_of
from sparse_optax._src.engine import leaves as leaves_lib
from sparse_optax._src.engine import stages, together
from sparse_optax._src.engine.leaves import Gradient, Leaf, Leaves
from sparse_optax._src.engine.queue import Queue
from sparse_optax._src.rows import rounding
from sparse_optax._src.sparse import sparse_grad
from sparse_optax._src.sparse.entries import Entries
from sparse_optax._src.sparse.sparse_grad import is_sparse
from sparse_optax._src.state import boxes
from sparse_optax._src.train import listed_rows
from sparse_optax._src.train.choices import Choices
from sparse_optax._src.train.reading import Reading, RowWork

# Reasons for a dense step. In a warning, they follow "The optimizer of <leaf>".
_NOT_WAITING = (
    "moves rows that have no gradient, and the leaf was not taken for a table"
)
_CHANGED = "moves rows in another way than when the state was made"
# Maps each stock `update` to its jitted form. It lasts for one `apply_gradients` call.
jits_of_step = contextvars.ContextVar[dict[Callable, Callable]]("sparse_optax_jits")


def waiting_stage(tx: optax.GradientTransformation, choices: Choices) -> stages.Stage:
    """Wraps `tx` so that skipped rows wait, if the state given is a `WaitingState`."""
    stock = optax.with_extra_args_support(tx)

    def stock_update(*arguments: Any, **extra: Any) -> tuple:
        """Calls `tx.update`, under `jit` if possible, so that it is traced once."""
        leaves, jits = jax.tree.leaves((arguments, extra)), jits_of_step.get(None)
        may_jit = all(map(trees.is_array, leaves)) and jax_internals.is_traced(leaves)
        if jits is None or not may_jit:
            return stock.update(*arguments, **extra)
        # Jit a new `partial`, so that JAX cannot reuse the trace of an earlier step:
        # Python variables that `update` reads may have changed since.
        jitted = jits.setdefault(stock.update, jax.jit(functools.partial(stock.update)))
        return jitted(*arguments, **extra)

    def init_fn(params: optax.Params) -> optax.OptState:
        tables = choices.tables_in(params)
        wide = widened(params, tables)
        state = stock.init(wide)
        rows = read_at_start(stock, state, wide, tables)
        moving = {name: x for name, x in rows.items() if not x.idle.is_still}

        def start(name: str, work: RowWork) -> Missed:
            shape, dtype = tables[name].shape, dtypes.wide_dtype(tables[name].dtype)
            length = ring.length_for(math.prod(waiting.vector_dims(shape)))
            missed = missed_lib.start(work.idle, 1, length, dtype, work.needs_watching)
            return missed._replace(holds_for=work.holds_for)

        clocks = {
            key_of(k): jnp.uint32(0) for k, x in tables.items() if dtypes.has_16_bits(x)
        }
        if not (moving or clocks):
            return state
        zeros = lambda _, x: jnp.zeros(waiting.vector_dims(x.shape), jnp.uint32)
        return WaitingState(
            state,
            boxes.fitted(trees.changed(zeros, moving, params, keep=False), params),
            {key_of(name): start(name, work) for name, work in moving.items()},
            clocks,
        )

    def update_fn(
        grads: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None,
        /,
        **extra: Any,
    ) -> stages.Stepped:
        waits = isinstance(state, WaitingState)
        own = state if waits else WaitingState(state, None, {}, {})
        update = functools.partial(stock_update, **sparse_grad.to_dense(extra))
        updates, new = _StockUpdate(update, grads, own, params, choices).run()
        return updates, new if waits else new.inner_state

    return stages.stage(init_fn, update_fn)


def widened(tree: PyTree, names: Collection[str]) -> PyTree:
    return trees.changed(lambda _, x: dtypes.widen(x), names, tree)


def read_at_start(
    tx: optax.GradientTransformationExtraArgs,
    state: optax.OptState,
    params: optax.Params,
    tables: Collection[str],
) -> dict[str, RowWork]:
    """Traces `tx.update`, and returns what it does to the rows of each table.

    Required keyword arguments are passed as 0. If tracing fails, the result is `{}`: no
    table then waits, and the first training step reports the problem.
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
class _StockUpdate:
    """One call of a stock `update(grads, state, params)`."""

    update: Callable
    grads: optax.Updates
    state: WaitingState
    params: optax.Params
    choices: Choices

    def __post_init__(self) -> None:
        state, self._stored = self.state, trees.by_name(self.params)
        grads, self._tree = jax.tree.flatten(self.grads, is_leaf=is_sparse)
        names = trees.names_in(self._tree)
        self._grads = dict(zip(names, map(leaves_lib.as_gradient, grads), strict=True))
        self._sparse = {k: x for k, x in self._grads.items() if isinstance(x, Entries)}
        self._waiting = {x.name: x for x in waiting.tables_in(self.params, state)}
        # The random key for the stochastic rounding of each 16-bit table.
        self._keys = {
            x: rounding.subkey(rounding.step_key(0, state.clocks[key_of(x)]), x)
            for x in self._stored
            if key_of(x) in state.clocks
        }

    def run(self) -> tuple[optax.Updates, WaitingState]:
        reading = self._reading()
        rows = reading.rows if reading else {}
        changes, arguments = self._whole_arguments(rows)
        missed = {k: missed_lib.cleared(x) for k, x in self.state.missed.items()}
        last_step = self.state.last_step
        if reading and rows:
            leaves = list(map(self._leaf, rows))
            if reading.has_totals:
                summed = together.with_sums(leaf.grad for leaf in leaves)
                leaves = list(map(Leaf.with_grad, leaves, summed))
            updates, inner_state = reading.run(arguments, {x.path: x for x in leaves})
            steps, slots, times, advanced = self._on_rows(rows, leaves)
            updates = trees.changed(lambda name, _: steps[name], steps, updates)
            inner_state = waiting.with_slots(inner_state, slots)
            last_step = trees.changed(lambda name, _: times[name], times, last_step)
            missed |= advanced
        else:
            updates, inner_state = self.update(*arguments)

        def finished(path: tuple, update: optax.Updates) -> optax.Updates:
            if (name := trees.name_of(path)) in changes:
                update = changes[name] + update
            if name not in self._keys or is_sparse(update):
                return update
            return rounding.rounded_update(update, self._stored[name], self._keys[name])

        clocks = {key: clock + 1 for key, clock in self.state.clocks.items()}
        updates = jax.tree.map_with_path(finished, updates, is_leaf=is_sparse)
        return updates, WaitingState(inner_state, last_step, missed, clocks)

    def _leaf(self, name: str) -> Leaf:
        """Returns a table and its gradient. A row is a vector along the last axis.

        The gradient also lists the rows that this step sweeps (see `catch_up/ring.py`).
        They are added here so that a gradient norm and the step can share one sort.
        """
        grad = self._sparse[name]
        row_axes = len(waiting.vector_dims(grad.shape))
        leaf = Leaf(name, grad.over(row_axes), self._stored[name])
        return listed_rows.with_swept(leaf, self._waiting.get(name))

    def _reading(self) -> Reading | None:
        """Analyses `update` for the tables worth stepping by rows; None if none is."""
        listed = []
        for name, grad in self._sparse.items():
            if getattr(self._stored.get(name), "shape", None) != grad.shape:
                self._warn(name, "takes gradients that are not like the parameters")
            elif self._is_worth_listing(name):
                listed.append(name)
            elif grad.num_rows >= warning.MANY_ROWS:
                warning.note_dense_by_choice()
        if not listed:
            return None

        def type_of(name: str, like: Shaped, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
            table = self._stored.get(name)
            fits = getattr(table, "shape", None) == like.shape
            own = jax.typeof(table).sharding if fits else None
            sharding = own if own and own.mesh.explicit_axes else None
            return jax.ShapeDtypeStruct(like.shape, dtype, sharding=sharding)

        types = {k: type_of(k, x, x.dtype) for k, x in self._sparse.items()}
        grads = self._tree.unflatten((self._grads | types).values())
        wide = lambda name, x: type_of(name, x, jnp.float32)
        grads = trees.changed(wide, self._keys, grads)
        params = trees.changed(wide, self._keys, self.params)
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
        """Whether stepping the leaf by rows is possible, and beats the dense step."""
        grad = self._sparse[name]
        is_large = name in self._waiting or grad.num_rows >= warning.MANY_ROWS
        has_vectors = grad.row_axes <= len(waiting.vector_dims(grad.shape))
        is_real = dtypes.is_float(grad.dtype)
        return is_large and has_vectors and is_real and is_listed(grad)

    def _cannot_wait(self, name: str, work: RowWork) -> str | None:
        """Returns why the table's skipped rows cannot wait, or None if they can."""
        if not (table := self._waiting.get(name)):
            return None if work.idle.is_still else _NOT_WAITING
        is_watched = table.missed.misfit is not None
        has_slots = table.arrays.keys() <= work.results.keys()
        fits = has_slots and table.missed.can_follow(work.idle)
        is_same = list(table.missed.holds_for or ()) == list(work.holds_for or ())
        can_wait = fits and (is_watched or (is_same and not work.needs_watching))
        return None if can_wait else _CHANGED

    def _warn(self, name: str, fault: str) -> None:
        grad = self._sparse[name]
        if name in self.choices.dense or grad.num_rows < warning.MANY_ROWS:
            return
        cure = "Put sparse_optax.lazy around the optimizer to leave skipped rows alone"
        if trees.nodes((optax.MultiStepsState, optax.ApplyEvery), self.state):
            cure = "Use sparse_optax.accumulate to sum micro-batches"
        elif fault == _NOT_WAITING:
            cure = "Mark it True in `tables=` of TrainState.create"
        warning.warn_dense(
            f"The optimizer of '{name}' {fault}. So each step will cost all "
            f"{grad.num_rows} rows. {cure}, or mark the leaf False in `tables=` to "
            "accept the cost."
        )

    def _whole_arguments(self, rows: Collection[str]) -> tuple[dict, tuple]:
        """Catches up the tables that are not in `rows`, for their dense step.

        Returns the change in each such table, and the arguments for `update`.
        """
        changes, slots = {}, dict[str, jax.Array]()
        for name, table in self._waiting.items():
            if name not in rows:
                slots |= table.shown_slots()
                changes[name] = table.caught_up(PARAMS)

        def whole(name: str, grad: Gradient) -> Gradient:
            if name in rows:
                return grad
            if isinstance(grad, Entries):
                grad = grad.dense(like=self._stored.get(name))
            return dtypes.widen(grad) if name in self._keys else grad

        params = widened(self.params, self._keys.keys() - set(rows))
        params = trees.changed(lambda name, x: x + changes[name], changes, params)
        grads = self._tree.unflatten(whole(*item) for item in self._grads.items())
        inner_state = waiting.with_slots(self.state.inner_state, slots)
        return changes, (grads, inner_state, params)

    def _on_rows(
        self, rows: Mapping[str, RowWork], given: Sequence[Leaf]
    ) -> tuple[dict, dict, dict, dict]:
        """Steps the listed rows. Returns new `(updates, slots, last_step, missed)`."""
        stored, queue = waiting.slots_in(self.state.inner_state), Queue()
        leaves, slots, times, advanced = [], dict[str, Any](), {}, {}
        for (name, work), leaf in zip(rows.items(), given, strict=True):
            table, own = self._waiting.get(name), [stored[x] for x in work.slots]
            part = listed_rows.part_for(work, own, table)
            grad, new = queue.add(part, leaf, self._keys.get(name))
            leaves.append(leaf.with_grad(grad))
            if table:
                times[name], *new = new
                advanced[key_of(name)] = listed_rows.advanced(table, work)
            slots |= dict(zip(work.slots, new, strict=True))
        flat = Leaves(leaves, jax.tree.structure([0] * len(leaves)), None)
        updates, (slots, times) = stages.finished(queue, flat, (slots, times))
        return dict(zip(rows, updates, strict=True)), slots, times, advanced


def is_listed(grad: Gradient) -> bool:
    """Whether `grad` is sparse, and lists few enough rows to beat the dense step."""
    return isinstance(grad, Entries) and waiting.is_short(grad.ids.size, grad.num_rows)
