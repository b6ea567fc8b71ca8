"""Putting transformations in sequence, or side by side on parts of a tree."""

import contextlib
from collections.abc import Callable, Hashable, Mapping, Set
from typing import Any

import jax
import optax

from sparse_optax._src.base import trees
from sparse_optax._src.base.aliases import PrefixTree
from sparse_optax._src.engine import leaves, stages
from sparse_optax._src.engine.leaves import Leaves
from sparse_optax._src.engine.queue import Queue
from sparse_optax._src.exact.state import stepped_paths
from sparse_optax._src.lazy.lazy import as_stage
from sparse_optax._src.sparse.entries import Context
from sparse_optax._src.sparse.sparse_grad import is_sparse
from sparse_optax._src.state import flags, states
from sparse_optax._src.state.flags import FreezeRowsState


def chain(*txs: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Applies transformations in order, like `optax.chain`, to sparse gradients too.

    A stock stage gives the dense result, and reads only the listed rows where it can.
    But if a lazy optimizer of ours in the chain steps a leaf, stock stages that add no
    noise are lazy on that leaf too. A stock wrapper around a stage of ours, such as
    `optax.inject_hyperparams`, counts as ours. A 16-bit table is rounded once, at the
    end, using the last `rounding` argument in the chain. The state is a tuple.

    Args:
        *txs: The stages, in order.

    Examples:
        >>> tx = so.chain(optax.clip_by_global_norm(1.0), so.sgd(1.0))
        >>> table, grad = jnp.zeros(3), so.SparseGrad([1, 1], [3.0, 5.0], num_rows=3)
        >>> so.apply_gradients(tx, grad, tx.init(table), table)[0].tolist()
        [0.0, -1.0, 0.0]
    """
    parts = [as_stage(tx) for tx in txs]

    def update_fn(
        queue: Queue, flat: Leaves, state: optax.OptState, /, **extra: Any
    ) -> tuple[Leaves, optax.OptState]:
        if len(state) != len(parts):
            raise ValueError(
                f"This chain has {len(parts)} stages, but its state has {len(state)} "
                "parts. Make the state with this chain's `init`."
            )
        new_state, given = [], flat.contexts
        lazy_paths = states.lazily_stepped(state, given)
        lazy = dict.fromkeys(lazy_paths, Context.LAZY_OPTIMIZER)
        inside = lazy | {path: x for path, x in given.items() if x is not Context.NONE}
        for position, (part, own) in enumerate(zip(parts, state, strict=True), 1):
            later = dict.fromkeys(stepped_paths(state[position:]), Context.BEFORE_EXACT)
            before = flat.with_contexts(inside | later)
            is_last = position == len(parts)
            with contextlib.nullcontext() if is_last else stages.followed():
                flat, own = stages.update_in_turn(part, queue, before, own, extra)
            new_state.append(own)
            turned_dense = before.contexts.keys() - flat.contexts.keys()
            _check_frozen_rows_stay(state[: position - 1], turned_dense)
        return flat.with_contexts(given), tuple(new_state)

    init_fn = lambda params: tuple(part.init(params) for part in parts)
    result = stages.queueing_stage(init_fn, update_fn, takes_final=True)

    def rebuild(change: stages.Change, state: tuple) -> stages.Stage:
        # Apply `change` only to the last stage, whose update is the chain's result. Do
        # nothing if an earlier stage is ours, since it may make the last stage lazy.
        if not txs or states.holds_ours(state[:-1]):
            return result
        return chain(*txs[:-1], change(txs[-1], state[-1]))

    return stages.wrapper(result, rebuild)


def _check_frozen_rows_stay(earlier: optax.OptState, turned_dense: Set[str]) -> None:
    if not turned_dense:
        return
    found: list[FreezeRowsState] = []
    flags.mapped(found.append, FreezeRowsState, earlier)
    for state in found:
        for path in sorted(turned_dense & trees.by_path(state.frozen).keys()):
            raise ValueError(
                f"{leaves.describe(path)} has frozen rows, which a stage after "
                "freeze_rows would move. Put freeze_rows around the whole optimizer."
            )


def _with_choice(
    choice: PrefixTree, build: Callable[[Callable], stages.Transformation]
) -> stages.Stage:
    """Builds a `partition` or `masked` stage, whose labels or mask are `choice`.

    If `choice` is a function, optax would call it on the gradients, which may be
    sparse. We call it on `params`, or on the gradients' shapes if `params` is None.
    """
    is_function = trees.is_function(choice)

    def shape_of(x: optax.Updates) -> optax.Updates:
        return jax.ShapeDtypeStruct(x.shape, x.dtype) if is_sparse(x) else x

    def update_fn(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None,
        /,
        **extra: Any,
    ) -> stages.Stepped:
        chosen = choice
        if is_function:
            shapes = jax.tree.map(shape_of, updates, is_leaf=is_sparse)
            chosen = choice(shapes if params is None else params)
        return build(lambda _: chosen).update(updates, state, params, **extra)

    choose = choice if is_function else lambda _: choice
    init_fn = lambda params: build(choose).init(params)
    return stages.stage(init_fn, update_fn, takes_final=True)


def partition(
    transforms: Mapping[Hashable, optax.GradientTransformation],
    param_labels: PrefixTree,
    *,
    mask_compatible_extra_args: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Gives each leaf the transformation that its label names, like `optax.partition`.

    Args:
        transforms: A transformation for each label. Stock ones run as in `chain`.
        param_labels: A prefix tree of labels, or a function from the parameters
            to one.
        mask_compatible_extra_args: Whether to split, too, the extra arguments
            that have the tree structure of the parameters.

    Examples:
        >>> params = {"table": jnp.zeros((9, 2)), "head": jnp.zeros(2)}
        >>> tx = so.partition(
        ...     {"sparse": so.rowwise_adagrad(0.1), "dense": optax.adamw(1e-3)},
        ...     {"table": "sparse", "head": "dense"},
        ... )
        >>> sorted(tx.init(params).inner_states)
        ['dense', 'sparse']
    """
    parts = {label: as_stage(tx) for label, tx in transforms.items()}
    options = dict(mask_compatible_extra_args=mask_compatible_extra_args)

    def rebuild(change: stages.Change, state: optax.OptState) -> stages.Stage:
        own = lambda label: state.inner_states[label].inner_state
        changed = {label: change(tx, own(label)) for label, tx in transforms.items()}
        return partition(changed, param_labels, **options)

    build = lambda labels: optax.partition(parts, labels, **options)
    return stages.wrapper(_with_choice(param_labels, build), rebuild)


def masked(
    inner: optax.GradientTransformation,
    mask: PrefixTree,
    *,
    mask_compatible_extra_args: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Applies `inner` to some leaves and passes the others on, like `optax.masked`.

    Args:
        inner: The transformation. A stock one runs as in `chain`.
        mask: A prefix tree of booleans, or a function from the parameters to one.
        mask_compatible_extra_args: Whether to mask, too, the extra arguments
            that have the tree structure of the parameters.

    Examples:
        >>> tx = so.masked(optax.scale(10.0), {"a": True, "b": False})
        >>> grads = dict.fromkeys("ab", so.SparseGrad([0], [1.0], num_rows=2))
        >>> updates, _ = tx.update(grads, tx.init(so.to_dense(grads)))
        >>> updates["a"].values.tolist(), updates["b"].values.tolist()
        ([10.0], [1.0])
    """
    stage = as_stage(inner)
    options = dict(mask_compatible_extra_args=mask_compatible_extra_args)
    return stages.wrapper(
        _with_choice(mask, lambda f: optax.masked(stage, f, **options)),
        lambda change, x: masked(change(inner, x.inner_state), mask, **options),
    )
