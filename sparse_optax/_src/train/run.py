"""The parameters and the optimizer state that a `TrainState` stores."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from sparse_optax._src.base import interception, trees, warning
from sparse_optax._src.base.aliases import PyTree
from sparse_optax._src.base.trees import Shapes
from sparse_optax._src.catch_up import waiting
from sparse_optax._src.engine import leaves as leaves_lib
from sparse_optax._src.engine import stages
from sparse_optax._src.exact import current
from sparse_optax._src.exact import state as exact_state
from sparse_optax._src.sparse.sparse_grad import is_sparse
from sparse_optax._src.sparsify import deferring
from sparse_optax._src.state import boxes, flags, states
from sparse_optax._src.train import listed_rows, starting, stock_step, storage
from sparse_optax._src.train.choices import Choices

_NOT_SPARSIFIED = (
    "Put sparse_optax.jit on the step in place of jax.jit, or sparse_optax.nnx.jit in "
    "place of nnx.jit. In place of jax.pmap, put it around jax.shard_map."
)
_UNREACHED = (
    "The step lies under vmap or differentiation, where it cannot be sparse. Step each "
    "state of an ensemble apart."
)
# Flax keeps the state of its 8-bit layers under this key.
_OVERWRITTEN = "_overwrite_with_gradient"
_T = TypeVar("_T")


class _Plan(NamedTuple):
    """The user's optimizer, with a `waiting_stage` around each of its stock parts."""

    tx: optax.GradientTransformationExtraArgs
    is_stock: bool  # whether the whole optimizer is stock
    lazy: frozenset[str]  # the names of the leaves that a lazy optimizer steps


@functools.lru_cache(maxsize=32)
def _plan(tx: optax.GradientTransformation, choices: Choices, shapes: Shapes) -> _Plan:
    def change(
        part: optax.GradientTransformation, state: optax.OptState
    ) -> optax.GradientTransformation:
        if states.holds_ours(state):
            return stages.rebuilt(part, change, state)
        return stock_step.waiting_stage(part, choices)

    params = shapes.tree()
    outline = stages.outline(tx, params)
    names = dict(zip(trees.by_path(params), trees.by_name(params), strict=True))
    lazy_paths = states.lazily_stepped(outline, names)
    lazy_names = frozenset(names[x] for x in lazy_paths if x in names)
    changed = optax.with_extra_args_support(change(tx, outline))
    return _Plan(changed, not states.holds_ours(outline), lazy_names)


@functools.lru_cache(maxsize=32)
def _state_shapes(tx: optax.GradientTransformation, shapes: Shapes) -> optax.OptState:
    return jax.eval_shape(lambda params: tx.init(params), shapes.tree())


class Run(NamedTuple):
    """An optimizer with its stored parameters and state, whose rows may be waiting.

    Its int8 tables may be closed (see `storage.py`). So code that needs the values of
    `params` goes through `reading` or `writing`.
    """

    tx: optax.GradientTransformation
    choices: Choices
    params: optax.Params
    opt_state: optax.OptState

    def reading(self, read: Callable[[Self], _T]) -> _T:
        on_open = lambda params: (None, read(self._replace(params=params)))
        return self.choices.storage.calling(on_open, self.params)[1]

    def writing(self, write: Callable[[Self], "Run"]) -> Self:
        on_open = lambda params: write(self._replace(params=params))[2:]
        params, opt_state = self.choices.storage.calling(on_open, self.params)
        return self._replace(params=params, opt_state=opt_state)

    @property
    def layout(self) -> optax.Params:
        """An array with the shape and the sharding of each parameter."""
        return storage.as_codes(self.params) if self.choices.storage else self.params

    @property
    def types(self) -> optax.Params:
        """Something with the shape and the dtype of each open parameter."""
        return storage.as_types(self.params) if self.choices.storage else self.params

    def started(self, step: ArrayLike) -> optax.OptState:
        """Returns `opt_state`, which must be stock, in a form whose rows can wait."""
        if isinstance(self.params, Mapping) and _OVERWRITTEN in self.params:
            raise ValueError(
                f"TrainState does not support Flax's 8-bit layers, but params has "
                f"'{_OVERWRITTEN}'. Keep that collection in a field of a subclass, and "
                "replace it with its gradient."
            )
        if not self.tables:
            return self.opt_state
        shapes = _state_shapes(self._plan.tx, Shapes.of(self.types))
        try:
            waiting.map_waiting(lambda *_: None, shapes, self.opt_state)
        except ValueError:  # `replace` has changed `tx`, but not yet `opt_state`
            return self.opt_state
        return starting.started(shapes, self.layout, self.opt_state, step)

    @property
    def _plan(self) -> _Plan:
        return _plan(self.tx, self.choices, Shapes.of(self.types))

    @property
    def tables(self) -> dict[str, jax.Array]:
        arrays = trees.by_name(self.layout)
        return {name: arrays[name] for name in self.choices.tables_in(self.types)}

    @property
    def lags(self) -> bool:
        """Whether any rows may be waiting."""
        return bool(exact_state.stepped_paths(self.opt_state))

    @property
    def with_moved_rows_marked(self) -> Self:
        """Marks every row of each waiting table as changed, for `track_changes`."""
        paths = exact_state.stepped_paths(self.opt_state)
        return self._replace(opt_state=flags.all_changed(self.opt_state, paths))

    def with_edits_marked(self, before: "Run") -> Self:
        """Marks as changed the rows of the arrays that differ from those `before`."""
        old = {*map(id, jax.tree.leaves((before.params, before.opt_state)))}
        is_new = lambda x: id(x) not in old and bool(jnp.ndim(x))
        paths = {path for path, x in trees.by_path(self.layout).items() if is_new(x)}
        is_any = any(map(is_new, jax.tree.leaves(self.opt_state)))
        if not (paths or is_any):
            return self
        opt_state = flags.all_changed(self.opt_state, None if is_any else paths)
        return self._replace(opt_state=opt_state)

    @property
    def waiting_tables(self) -> list[jax.Array]:
        paths = exact_state.stepped_paths(self.opt_state)
        return [x for path, x in trees.by_path(self.layout).items() if path in paths]

    def dense_params(self) -> optax.Params:
        params = waiting.shown_params(self.params, self.opt_state)
        if not exact_state.find(self.opt_state):
            return params
        with jax.named_scope(waiting.SCOPE):
            return current.current(params, self.opt_state)

    def dense_state(self) -> optax.OptState:
        state = waiting.shown_state(self.params, self.with_moved_rows_marked.opt_state)
        if not exact_state.find(state):
            return state
        with jax.named_scope(waiting.SCOPE):
            return current.flush(self.params, state)[1]

    def stepped(
        self, grads: optax.Updates, extra: Mapping[str, PyTree], shown: optax.Params
    ) -> Self:
        """Takes one optimizer step. `shown` is a cached `dense_params()`, or None."""
        plan, intercept = self._plan, interception.interceptor.value
        jits: dict[Callable, Callable] = {}

        def step(grads: optax.Updates, rest: tuple) -> tuple:
            params, before, extra, shown = rest
            state, whole = before, _not_listed(grads, shown)
            if whole:
                # The tables in `whole` have dense gradients, so all their rows step.
                # Start from the caught-up tables, which the loss has already computed.
                state = waiting.without_tables(before, params, whole)
                params = boxes.with_params(params, whole)
            token = stock_step.jits_of_step.set(jits)
            try:
                updates, new = plan.tx.update(grads, state, params, **extra)
            finally:
                stock_step.jits_of_step.reset(token)
            params = optax.apply_updates(params, updates)
            if has_sparse(updates) or not plan.is_stock:
                params, new = listed_rows.after_restarts(params, state, new)
            return params, waiting.with_tables_again(new, before) if whole else new

        was_shown, is_dense = shown is not None, not has_sparse(grads)
        tables = {}
        if was_shown and isinstance(self.opt_state, waiting.WaitingState):
            arrays = trees.by_name(shown)
            names = arrays.keys() & trees.by_name(self.opt_state.last_step)
            # An int8 table that is shown in 16 bits has lost digits.
            stored = trees.by_name(self.params)
            tables = {k: arrays[k] for k in names if arrays[k].dtype == stored[k].dtype}
        rest = self.params, self.opt_state, dict(extra), tables
        if not intercept and is_dense:
            self._check_lazy_needs_no_ids()
        if not intercept and (is_dense or (was_shown and self.lags)):
            self._warn_of_dense(_NOT_SPARSIFIED)
        if intercept and plan.is_stock and is_dense:
            params, state = self._deferred(step, grads, rest)
        else:
            with interception.interceptor(None if plan.is_stock else intercept):
                params, state = step(grads, rest)
        return self._replace(params=params, opt_state=state)

    def _deferred(self, step: Callable, grads: optax.Updates, rest: tuple) -> tuple:
        """Defers `step(grads, rest)` until it is known which gradients are sparse."""
        shapes = {name: x.shape for name, x in self.tables.items()}
        gradients = [
            deferring.LeafInfo(name, shapes.get(name), name in self.choices.dense)
            for name in trees.by_name(grads)
        ]
        tables = waiting.all_tables(self.params, self.opt_state)
        arrays = jax.tree.leaves([(x.arrays, x.last_step) for x in tables])
        written = frozenset((*shapes.values(), *(x.shape for x in arrays)))
        if_unreached = functools.partial(self._warn_of_dense, _UNREACHED)
        return deferring.deferred(step, grads, rest, gradients, written, if_unreached)

    def warn_if_closed(self) -> None:
        for name, table in self.choices.storage.closed_in(self.params).items():
            if table.shape[-2] >= warning.MANY_ROWS and name not in self.choices.dense:
                return warning.warn_dense(
                    f"Each step will decode the whole of the int8 table '{name}'. Put "
                    "sparse_optax.jit on the step, and pass it the state as an "
                    "argument. To accept the cost, mark the leaf False in `tables=`."
                )

    def _warn_of_dense(self, cure: str) -> None:
        for name, table in self.tables.items():
            if math.prod(waiting.vector_dims(table.shape)) >= warning.MANY_ROWS:
                return warning.warn_dense(
                    f"Each step will cost the whole of the table '{name}'. {cure} To "
                    "accept the cost, mark the leaf False in `tables=`."
                )

    def _check_lazy_needs_no_ids(self) -> None:
        """Raises if a lazy optimizer needs row ids, which dense gradients lack."""
        arrays = trees.by_name(self.params)
        lazy_names = sorted(self._plan.lazy - self.choices.dense)
        names = [x for x in lazy_names if jnp.ndim(arrays[x])]
        tx = optax.with_extra_args_support(self.tx)
        state = waiting.unwrapped(self.opt_state)
        rows = stock_step.read_at_start(tx, state, self.params, names)
        for name in names:
            if not (name in rows and rows[name].idle.is_still):
                raise ValueError(
                    f"A lazy optimizer steps '{name}', and a dense gradient does not "
                    "tell it which rows the batch looked up. Put sparse_optax.jit on "
                    "the step, or take the gradient with sparse_optax.grad."
                )


def has_sparse(tree: PyTree) -> bool:
    return any(map(is_sparse, jax.tree.leaves(tree, is_leaf=is_sparse)))


def _not_listed(grads: optax.Updates, tables: dict[str, jax.Array]) -> dict:
    """Returns the `tables` whose gradient is dense, or lists too many rows."""
    leaves, tree = jax.tree.flatten(grads, is_leaf=is_sparse)
    is_listed = (stock_step.is_listed(leaves_lib.as_gradient(x)) for x in leaves)
    listed = dict(zip(trees.names_in(tree), is_listed, strict=True))
    return {name: x for name, x in tables.items() if not listed.get(name)}
