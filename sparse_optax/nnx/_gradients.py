"""`grad`, `value_and_grad` and `sparsify` for functions of NNX modules."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from sparse_optax._src.base import trees
from sparse_optax._src.base.aliases import PrefixTree, PyTree
from sparse_optax._src.exact.current import chosen_by, current
from sparse_optax._src.grad import gradients
from sparse_optax._src.sparse.sparse_grad import is_sparse
from sparse_optax._src.sparsify.sparsify import call_sparsely

_Argnums = int | nnx.DiffState | Sequence[int | nnx.DiffState]


def value_and_grad(
    fun: Callable,
    argnums: _Argnums = 0,
    has_aux: bool = False,
    sparse: PrefixTree = None,
    *,
    optimizer: nnx.Optimizer | None = None,
) -> Callable:
    """`nnx.value_and_grad`, with a `SparseGrad` in the `Param` of each table.

    Tables are found as in `sparse_optax.value_and_grad`. Changes that `fun` makes to
    its modules, such as to batch statistics and random streams, are kept.

    Args:
        fun: A function that returns a scalar and can be jitted.
        argnums: The argument to differentiate, an `nnx.DiffState`, or several.
        has_aux: Whether `fun` returns `(scalar, aux)`.
        sparse: A prefix of the gradient, in which dicts may stand for `nnx.State`.
            `True` demands a `SparseGrad`, `False` keeps the gradient dense, and
            `None` decides by how `fun` reads the leaf.
        optimizer: Pass the model's optimizer if it is from `sparse_optax.exact`.
            `fun` then sees the module with its rows caught up, as by `exact.current`.

    Returns:
        A function of `fun`'s arguments that returns `(value, grads)`, or with
        `has_aux`, `((value, aux), grads)`.

    Examples:
        >>> model = nnx.Embed(1000, 2, rngs=nnx.Rngs(0))
        >>> loss = lambda model, ids: model(ids).sum()
        >>> value, grads = so.nnx.value_and_grad(loss)(model, jnp.array([7, 3]))
        >>> print(grads["embedding"].get_value().indices)
        [7 3]
    """
    fun = _at_current(fun, argnums, optimizer)
    dense_fun = nnx.value_and_grad(fun, argnums=argnums, has_aux=has_aux)
    return _with_sparse_grads(fun, dense_fun, argnums, sparse)


def grad(
    fun: Callable,
    argnums: _Argnums = 0,
    has_aux: bool = False,
    sparse: PrefixTree = None,
    *,
    optimizer: nnx.Optimizer | None = None,
) -> Callable:
    """`nnx.grad`, with a `SparseGrad` in the `Param` of each table.

    Args:
        fun: A function that returns a scalar and can be jitted.
        argnums: The argument to differentiate, an `nnx.DiffState`, or several.
        has_aux: Whether `fun` returns `(scalar, aux)`.
        sparse: Forces a leaf's gradient to be sparse or dense, as in `value_and_grad`.
        optimizer: Pass the model's optimizer if it is from `sparse_optax.exact`.

    Returns:
        A function of `fun`'s arguments that returns `grads`, or with `has_aux`,
        `(grads, aux)`.

    Examples:
        >>> model = nnx.Embed(1000, 2, rngs=nnx.Rngs(0))
        >>> grads = so.nnx.grad(lambda model: model(jnp.array([7])).sum())(model)
        >>> print(grads["embedding"].get_value().values)
        [[1. 1.]]
    """
    fun = _at_current(fun, argnums, optimizer)
    both = nnx.value_and_grad(fun, argnums=argnums, has_aux=has_aux)
    dense_fun = gradients.without_value(both, has_aux)
    sparse_fun = _with_sparse_grads(fun, dense_fun, argnums, sparse)
    return gradients.grads_first(sparse_fun, has_aux)


def sparsify(step: Callable) -> Callable:
    """`sparse_optax.sparsify` for a step that changes modules and optimizers in place.

    Args:
        step: A function written with stock `nnx.grad` and `nnx.Optimizer`.

    Returns:
        A function with the same arguments, results and effects. Put `nnx.jit`
        around it, and donate the model and the optimizer.

    Examples:
        >>> @nnx.jit(donate_argnums=(0, 1))
        ... @so.nnx.sparsify
        ... def step(model, optimizer, ids):
        ...     optimizer.update(model, nnx.grad(lambda m: m(ids).sum())(model))
        >>> ones = nnx.initializers.ones
        >>> model = nnx.Embed(3, 1, embedding_init=ones, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, so.sgd(0.5), wrt=nnx.Param)
        >>> step(model, optimizer, jnp.array([1]))
        >>> print(model.embedding[:, 0])
        [1.  0.5 1. ]
    """

    @functools.wraps(step, updated=())
    def sparse_step(*args: Any, **kwargs: Any) -> Any:
        return call_purely(call_sparsely, step, args, kwargs)

    return sparse_step


def _positions(argnums: _Argnums) -> Any:
    if isinstance(argnums, Sequence):
        return list(map(_positions, argnums))
    return argnums.argnum if isinstance(argnums, nnx.DiffState) else argnums


def _at_current(fun: Callable, argnums: _Argnums, optimizer: object) -> Callable:
    """Wraps `fun` so that its modules' tables are caught up before it reads them."""
    if optimizer is None:
        return fun
    if not isinstance(optimizer, nnx.Optimizer):
        raise TypeError(
            f"optimizer must be an nnx.Optimizer, but is a {type(optimizer).__name__}."
        )

    @functools.wraps(fun)
    def fun_at_current(*args: Any, **kwargs: Any) -> Any:
        models = tuple(args[i] for i in np.ravel(_positions(argnums)))
        states = [nnx.state(model, optimizer.wrt) for model in models]
        chosen = chosen_by(states, optimizer.opt_state)
        model = models if chosen is None else models[chosen]
        stored = jax.tree.map(lambda x: x, nnx.state(model, optimizer.wrt))
        nnx.update(model, current(stored, optimizer.opt_state))
        result = fun(*args, **kwargs)
        nnx.update(model, stored)
        return result

    return fun_at_current


def _with_sparse_grads(
    fun: Callable, dense_fun: Callable, argnums: _Argnums, sparse: PrefixTree
) -> Callable:
    positions = _positions(argnums)

    def run(pure_fun: Callable, args: tuple, kwargs: dict) -> tuple:
        structures = []

        @functools.wraps(fun)  # for the names of its arguments
        def grads_last(*args: Any, **kwargs: Any) -> tuple:
            (value, grads), state = pure_fun(*args, **kwargs)
            structures.append(jax.tree.structure(grads))
            return (value, state), _with_dicts(grads)

        (value, state), grads = gradients.call_with_sparse_grads(
            grads_last, args, kwargs, _with_dicts(sparse), positions
        )
        grads = structures[0].unflatten(jax.tree.leaves(grads, is_leaf=is_sparse))
        return (value, grads), state

    @functools.wraps(fun)
    def sparse_fun(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        return call_purely(run, dense_fun, args, kwargs)

    return sparse_fun


def _is_stateful(x: object) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def _with_dicts(tree: PyTree) -> PyTree:
    """Replaces each `nnx.State` in `tree` with a dict, keeping the order of leaves."""
    return trees.map_nodes(nnx.to_pure_dict, nnx.State, tree)


def call_purely(run: Callable, fun: Callable, args: tuple, kwargs: dict) -> PyTree:
    """Turns `fun` into a pure function of its modules' state, and calls it via `run`.

    `run(pure_fun, args, kwargs)` must return `(result of fun, new state)`, just as
    `pure_fun` does. The new state is then written to the caller's modules.
    """
    leaves, treedef = jax.tree.flatten((args, kwargs), is_leaf=_is_stateful)
    # Split all modules together, so that shared variables stay shared.
    nodes = {i: x for i, x in enumerate(leaves) if _is_stateful(x)}
    tag = object()
    graphdefs: list[nnx.GraphDef] = []

    @functools.wraps(fun, updated=())
    def pure_fun(*args: Any, **kwargs: Any) -> tuple[Any, nnx.State]:
        given = treedef.flatten_up_to((args, kwargs))
        with nnx.merge_context(tag, True) as context:
            own = context.merge(graphdef, nnx.State({i: given[i] for i in nodes}))
        args, kwargs = treedef.unflatten(own.get(i, x) for i, x in enumerate(given))
        result = fun(*args, **kwargs)
        with nnx.split_context(tag) as context:
            new_graphdef, new_state = context.split(own)
        graphdefs.append(new_graphdef)
        return result, new_state

    with nnx.update_context(tag):
        with nnx.split_context(tag) as context:
            graphdef, state = context.split(nodes)
        pure = (state.get(i, {}) if i in nodes else x for i, x in enumerate(leaves))
        result, state = run(pure_fun, *treedef.unflatten(pure))
        with nnx.merge_context(tag, False) as context:
            context.merge(graphdefs[-1], state)
    return result
