"""The parameters and the optimizer state that a `TrainState` stores."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src import interception, warning
from sparse_optax._src.autodiff import deferring
from sparse_optax._src.catch_up import current, pairing, waiting
from sparse_optax._src.catch_up import state as exact_state
from sparse_optax._src.engine import stages, states
from sparse_optax._src.pipeline import lazy
from sparse_optax._src.sparse_grad import is_sparse
from sparse_optax._src.tables.layout import Shapes
from sparse_optax._src.train import listed_rows, stock_step
from sparse_optax._src.train.choices import Choices

_NOT_SPARSIFIED = "Put sparse_optax.jit on the step, in place of jax.jit, or sparse_optax.sparsify under jax.pmap."
_UNREACHED = (
    "The step lies under vmap or differentiation: put sparse_optax.jit inside those."
)
# Flax keeps the state of its 8-bit layers under this key.
_OVERWRITTEN = "_overwrite_with_gradient"


class _Plan(NamedTuple):
    """How an optimizer runs in a `TrainState`.

    Attributes:
        tx: The same, with a `stock_stage` for each stock optimizer that can be reached.
        is_stock: Whether that is all of it.
        lazy: The names of the leaves that a lazy optimizer steps.
    """

    tx: optax.GradientTransformationExtraArgs
    is_stock: bool
    lazy: frozenset[str]


@functools.lru_cache(maxsize=32)
def _plan(tx: Any, choices: Choices, shapes: Shapes) -> _Plan:
    def change(part: Any, state: Any) -> Any:
        if states.holds_ours(state):
            return stages.rebuilt(part, change, state)
        return stock_step.stock_stage(part, choices)

    params = shapes.tree()
    outline = lazy.outline(tx, params)
    names = {
        jax.tree_util.keystr(x): pairing.name_of(x)
        for x, _ in jax.tree.leaves_with_path(params)
    }
    lazy_names = frozenset(
        names[x] for x in states.lazily_stepped(outline, names) if x in names
    )
    changed = optax.with_extra_args_support(change(tx, outline))
    return _Plan(changed, not states.holds_ours(outline), lazy_names)


@functools.lru_cache(maxsize=32)
def _state_shapes(tx: Any, shapes: Shapes) -> Any:
    return jax.eval_shape(lambda params: tx.init(params), shapes.tree())


@dataclasses.dataclass(frozen=True)
class Run:
    """A row of `params` and of `opt_state` is as the step that last listed it left it."""

    tx: optax.GradientTransformation
    choices: Choices
    params: optax.Params
    opt_state: optax.OptState

    def started(self, step: Any) -> optax.OptState:
        """`opt_state`, which must be that of a stock run, as one whose rows can wait."""
        if isinstance(self.params, Mapping) and _OVERWRITTEN in self.params:
            raise ValueError(
                f"TrainState does not support Flax's 8-bit layers, but params has "
                f"'{_OVERWRITTEN}'. Keep that collection in a field of a subclass, and "
                "replace it with its gradient."
            )
        if not self.choices.names_in(self.params):
            return self.opt_state
        shapes = _state_shapes(self._plan.tx, Shapes.of(self.params))
        try:
            exact_state.map_waiting(lambda *_: None, shapes, self.opt_state)
        except ValueError:  # it is not the state of `tx`, as between two `replace`s
            return self.opt_state
        return waiting.started(shapes, self.params, self.opt_state, step)

    @property
    def _plan(self) -> _Plan:
        return _plan(self.tx, self.choices, Shapes.of(self.params))

    @property
    def lags(self) -> bool:
        return bool(exact_state.stepped_paths(self.opt_state))

    def dense_params(self) -> optax.Params:
        params = waiting.shown_params(self.params, self.opt_state)
        if not exact_state.find(self.opt_state):
            return params
        with jax.named_scope(waiting.SCOPE):
            return current.current(params, self.opt_state)

    def dense_state(self) -> optax.OptState:
        state = waiting.shown_state(self.params, self.opt_state)
        if not exact_state.find(state):
            return state
        with jax.named_scope(waiting.SCOPE):
            return current.flush(self.params, state)[1]

    def stepped(self, grads: Any, extra: Mapping[str, Any], was_shown: bool) -> Self:
        """After one step. `was_shown` is whether `dense_params` has been computed."""
        plan, is_sparsified = self._plan, interception.interceptor.value is not None
        has_sparse = any(map(is_sparse, jax.tree.leaves(grads, is_leaf=is_sparse)))

        def step(grads: Any, rest: tuple) -> tuple:
            params, before, extra = rest
            updates, state = plan.tx.update(grads, before, params, **extra)
            params = optax.apply_updates(params, updates)
            is_listed = any(map(is_sparse, jax.tree.leaves(updates, is_leaf=is_sparse)))
            if is_listed or not plan.is_stock:
                return listed_rows.after_restarts(params, before, state)
            return params, state

        rest = self.params, self.opt_state, dict(extra)
        if is_sparsified and plan.is_stock and not has_sparse:
            is_accepted = pairing.changed(
                lambda name, _: name in self.choices.dense,
                pairing.by_name(grads),
                grads,
            )
            tables = waiting.all_tables(self.params, self.opt_state)
            arrays = jax.tree.leaves([(x.arrays, x.last_step) for x in tables])
            arrays += map(
                pairing.by_name(self.params).get, self.choices.names_in(self.params)
            )
            shapes = frozenset(x.shape for x in arrays)
            unreached = functools.partial(self._warn_of_dense, _UNREACHED)
            params, state = deferring.deferred(
                step, grads, rest, is_accepted, shapes, unreached
            )
        else:
            if not (is_sparsified or has_sparse):
                self._check_lazy_needs_no_ids(extra)
            if not is_sparsified and (not has_sparse or (was_shown and self.lags)):
                self._warn_of_dense(_NOT_SPARSIFIED)
            with interception.interceptor(
                None if plan.is_stock else interception.interceptor.value
            ):
                params, state = step(grads, rest)
        return dataclasses.replace(self, params=params, opt_state=state)

    def _warn_of_dense(self, cause: str) -> None:
        arrays = pairing.by_name(self.params)
        for name in self.choices.names_in(self.params):
            if (
                arrays[name].size
                // (arrays[name].shape[-1] if arrays[name].ndim > 1 else 1)
                >= warning.MANY_ROWS
            ):
                warning.warn_dense(
                    f"Each step will cost the whole of the table '{name}'. "
                    f"{cause} To accept the cost, mark the leaf False in `tables=`."
                )
                return

    def _check_lazy_needs_no_ids(self, extra: Mapping[str, Any]) -> None:
        """A dense gradient does not tell which rows a lazy optimizer should skip."""
        arrays = pairing.by_name(self.params)
        names = [
            x
            for x in sorted(self._plan.lazy - self.choices.dense)
            if jnp.ndim(arrays[x])
        ]
        tx = optax.with_extra_args_support(self.tx)
        state = waiting.unwrapped(self.opt_state)
        rows = stock_step.read_at_start(tx, state, self.params, names)
        for name in names:
            if not (name in rows and rows[name].idle.is_still):
                raise ValueError(
                    f"A lazy optimizer steps '{name}', and a dense gradient does not tell "
                    "it which rows the batch looked up. Put sparse_optax.jit on the step, "
                    "or take the gradient with sparse_optax.grad."
                )
