"""`grad` and `value_and_grad`."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sparse_optax._src.base import dtypes, interception, jax_internals, jaxprs, warning
from sparse_optax._src.base.jax_internals import Aval
from sparse_optax._src.exact.current import (
    chosen_by,
    current,
    is_caught_up,
    refuse_caught_up,
)
from sparse_optax._src.jaxpr import tracing
from sparse_optax._src.jaxpr.graph import Graph
from sparse_optax._src.jaxpr.survey import Survey, warn_of_whole_work
from sparse_optax._src.rewrite import values
from sparse_optax._src.rewrite.interpreter import Interpreter
from sparse_optax._src.rewrite.primitives import EVALUATORS, indexing
from sparse_optax._src.rewrite.values import Leak, Patched, Sparse
from sparse_optax._src.rows import placement


def value_and_grad(
    fun: Callable,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    sparse: Any = None,
    *,
    opt_state: Any = None,
) -> Callable:
    """`jax.value_and_grad`, with a `SparseGrad` for each table.

    A leaf that `fun` only reads by looking up rows, also after work that treats each
    row alone, gets a `SparseGrad`. Its `to_dense()` is JAX's gradient, with repeats
    summed in float32 or wider. Any other leaf gets JAX's dense gradient, and a
    `DenseGradientWarning` if it is looked up as well.

    Args:
        fun: A function that returns a scalar and can be jitted.
        argnums: The positional argument to differentiate, or several.
        has_aux: Whether `fun` returns `(scalar, aux)`.
        sparse: A prefix of the gradient's tree that pins the choice. `True`
            demands a `SparseGrad` and raises `ValueError` if there is none,
            `False` keeps the gradient dense, and `None` leaves it to the rule.
        opt_state: The optimizer's state. With it, `fun` gets the parameters of
            `exact.current`, as an exact optimizer needs. Others need none.

    Returns:
        A function of `fun`'s arguments that returns `(value, grads)`, or with
        `has_aux`, `((value, aux), grads)`.

    Examples:
        >>> loss = lambda table, ids: table[ids].sum()
        >>> value, g = so.value_and_grad(loss)(jnp.ones((1000, 2)), jnp.array([7, 3]))
        >>> print(value, g.indices, g.shape)
        4.0 [7 3] (1000, 2)
    """
    fun = _at_current(fun, argnums, opt_state)
    dense_fun = jax.value_and_grad(fun, argnums, has_aux)
    return _with_sparse_grads(fun, dense_fun, argnums, sparse, opt_state)


def grad(
    fun: Callable,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    sparse: Any = None,
    *,
    opt_state: Any = None,
) -> Callable:
    """`jax.grad`, with a `SparseGrad` for each table.

    A leaf that `fun` only reads by looking up rows gets a `SparseGrad`.
    Any other leaf gets JAX's dense gradient. See `value_and_grad`.

    Args:
        fun: A function that returns a scalar and can be jitted.
        argnums: The positional argument to differentiate, or several.
        has_aux: Whether `fun` returns `(scalar, aux)`.
        sparse: A prefix of the gradient's tree: `True` demands a `SparseGrad`,
            `False` keeps the gradient dense, and `None` leaves it to the rule.
        opt_state: The optimizer's state. With it, `fun` gets the parameters of
            `exact.current`, as an exact optimizer needs. Others need none.

    Returns:
        A function of `fun`'s arguments that returns `grads`, or with `has_aux`,
        `(grads, aux)`.

    Examples:
        >>> params = {"table": jnp.ones((1000, 2)), "scale": jnp.array(3.0)}
        >>> loss = lambda p, ids: p["scale"] * p["table"][ids].sum()
        >>> g = so.grad(loss)(params, jnp.array([7]))
        >>> print(g["table"].indices, g["table"].values, g["scale"])
        [7] [[3. 3.]] 2.0
    """
    fun = _at_current(fun, argnums, opt_state)
    dense_fun = without_value(jax.value_and_grad(fun, argnums, has_aux), has_aux)
    return grads_first(
        _with_sparse_grads(fun, dense_fun, argnums, sparse, opt_state), has_aux
    )


def _at_current(
    fun: Callable, argnums: int | Sequence[int], opt_state: Any
) -> Callable:
    if opt_state is None:
        return fun

    @functools.wraps(fun)
    def fun_at_current(*args: Any, **kwargs: Any) -> Any:
        positions, given = np.ravel(argnums).tolist(), list(args)
        arguments = tuple(args[i] for i in positions)
        if (chosen := chosen_by(arguments, opt_state)) is None:
            for i, params in zip(positions, current(arguments, opt_state), strict=True):
                given[i] = params
        else:
            given[positions[chosen]] = current(arguments[chosen], opt_state)
        return fun(*given, **kwargs)

    return fun_at_current


def _with_sparse_grads(
    fun: Callable,
    dense_fun: Callable,
    argnums: int | Sequence[int],
    sparse: Any,
    opt_state: Any,
) -> Callable:
    @functools.wraps(fun)
    def sparse_fun(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if opt_state is not None:
            refuse_caught_up(args, opt_state, "A gradient with `opt_state=`")
        elif interception.interceptor.value is None and any(
            jax_internals.is_traced(x) and is_caught_up(x) for x in args
        ):
            warning.warn_dense(
                "sparse_optax.grad got the result of exact.current, which is computed "
                "for whole tables. Give it the stored parameters, and `opt_state=`."
            )
        return call_with_sparse_grads(dense_fun, args, kwargs, sparse, argnums)

    return sparse_fun


def without_value(value_and_grad_fun: Callable, has_aux: bool) -> Callable:
    """Returns `(aux, grads)` only, so that nothing waits for a loss nobody reads."""

    @functools.wraps(value_and_grad_fun)
    def aux_and_grad_fun(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        value, grads = value_and_grad_fun(*args, **kwargs)
        return value[1] if has_aux else None, grads

    return aux_and_grad_fun


def grads_first(aux_and_grad_fun: Callable, has_aux: bool) -> Callable:
    @functools.wraps(aux_and_grad_fun)
    def grad_fun(*args: Any, **kwargs: Any) -> Any:
        aux, grads = aux_and_grad_fun(*args, **kwargs)
        return (grads, aux) if has_aux else grads

    return grad_fun


def _argument_names(
    fun: Callable, argnums: int | Sequence[int], count: int
) -> str | tuple[str, ...]:
    """The name of each differentiated argument, in the structure of `argnums`."""
    names = dict(enumerate(tracing.parameter_names(fun, count)))
    name = lambda i: names.get(i + count if i < 0 else i, "")
    return tuple(map(name, argnums)) if np.ndim(argnums) else name(argnums)  # type: ignore[arg-type]


def call_with_sparse_grads(
    fun: Callable, args: tuple, kwargs: dict, sparse: Any, argnums: int | Sequence[int]
) -> tuple[Any, Any]:
    """Calls `fun`, which returns `(anything, grads)`, and keeps `grads` sparse."""
    names = _argument_names(fun, argnums, len(args))
    traced = _trace(fun, args, kwargs, argnums)
    avals = traced.jaxpr.out_avals
    _, positions = traced.results.filled(range(len(avals)))
    pins = _pins(sparse, positions)
    indices, leaf_names = jax.tree.leaves(positions), _leaf_names(names, positions)
    leaves = dict(zip(indices, zip(leaf_names, pins, strict=True), strict=True))
    leaf_at = _results_by_input(traced.input_names, leaves)
    survey = Survey(Graph(traced.jaxpr), leaf_at)
    looked_up = {leaf_at[position] for position in survey.looked_up}
    trained = {leaf_at[position]: node for position, node in survey.trained.items()}
    wanted = {avals[i].shape for i, (_, pin) in leaves.items() if pin is not False}
    tables = {avals[i].shape for i, (_, pin) in leaves.items() if pin or i in looked_up}
    shapes = frozenset(wanted & (indexing.written_shapes(traced.jaxpr) | tables) - {()})
    interp = Interpreter(EVALUATORS, shapes, survey)

    def finished(i: int, result: Any) -> Any:
        if i not in leaves:
            return _array(result)
        name, pin = leaves[i]
        is_frozen = pin is None and i in looked_up and values.is_zero(result)
        origin = _leak_origin(result, avals[i], interp.leaks if i in trained else None)
        is_dense = not values.is_sparse(result)
        if is_dense and i in trained and not survey.lengths.isdisjoint(avals[i].shape):
            origin = origin or trained[i].blamed  # a lookup that could not be moved
        if isinstance(result, Sparse):
            result = interp.late_reads.before(result)
            if pin is None:
                survey.warn_of_parts(result.selection)
        return _gradient(result, avals[i], name, is_frozen or pin, origin)

    def run(*inputs: jax.Array) -> list[Any]:
        results = interp.run(
            traced.jaxpr,
            *interp.inputs_for(traced, inputs),
            metrics=set(range(len(avals))) - leaves.keys(),
        )
        if any(isinstance(results[i], Sparse) for i in trained):
            warn_of_whole_work(survey.unmovable + survey.across_edges)
        return list(itertools.starmap(finished, enumerate(results)))

    if survey.lengths and not jax_internals.is_traced(traced.inputs):
        run = _without_dead_code(run)  # no `jit` will drop the work on whole tables
    return traced.results.filled(run(*traced.inputs))


def _results_by_input(
    input_names: list[str], leaves: dict[int, tuple]
) -> dict[int, int]:
    """Which result is the gradient of each input, unless that is pinned as dense."""
    by_name = {name: i for i, (name, pin) in leaves.items() if pin is not False}
    # NNX adds `.value` to the name of an argument.
    names = (x if x in by_name else x.rpartition(".")[0] for x in input_names)
    return {position: by_name[x] for position, x in enumerate(names) if x in by_name}


def _without_dead_code(fun: Callable) -> Callable:
    def pruned(*args: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(fun, return_shape=True)(*args)
        results = jax_internals.evaluate(jax_internals.without_dead_code(jaxpr), *args)
        return jax.tree.structure(shapes).unflatten(results)

    return pruned


def _trace(
    fun: Callable, args: tuple, kwargs: dict, argnums: int | Sequence[int]
) -> tracing.TracedCall:
    """As under `jax.grad`, NumPy arguments that are not differentiated stay NumPy."""
    chosen = np.ravel(argnums).tolist()
    to_jax = lambda x: jnp.asarray(x) if tracing.may_be_table(x) else x
    args = tuple(
        jax.tree.map(to_jax, arg) if i in chosen or i - len(args) in chosen else arg
        for i, arg in enumerate(args)
    )
    is_input = lambda x: isinstance(x, jax.Array) and tracing.may_be_table(x)
    return tracing.trace(fun, args, kwargs, is_input)


def _array(value: Any) -> jax.Array:
    array = values.dense(value)
    return array if isinstance(array, jax.Array) else jnp.asarray(array)


def _leaf_names(names: str | tuple[str, ...], grads: Any) -> list[str]:
    pairs = (
        [(names, grads)] if isinstance(names, str) else zip(names, grads, strict=True)
    )
    return [
        name + jax.tree_util.keystr(path)
        for name, tree in pairs
        for path, _ in jax.tree.leaves_with_path(tree)
    ]


def _pins(sparse: Any, grads: Any) -> list[bool | None]:
    """The entry of the prefix tree `sparse` for each leaf of `grads`."""
    pins, treedef = jax.tree.flatten(sparse, is_leaf=lambda x: x is None)
    for pin in pins:
        if not isinstance(pin, bool | np.bool_ | None):
            raise TypeError(f"`sparse` must hold True, False or None, but has {pin!r}.")
    try:
        subtrees = treedef.flatten_up_to(grads)
    except ValueError as error:
        raise ValueError(
            f"`sparse` has the structure {treedef}, which is not a prefix of the "
            f"gradient's, {jax.tree.structure(grads)}. Give every key, with None "
            "where either kind will do, and a tuple if `argnums` is one."
        ) from error
    return [
        None if pin is None else bool(pin)
        for pin, subtree in zip(pins, subtrees, strict=True)
        for _ in jax.tree.leaves(subtree)
    ]


def _gradient(value: Any, aval: Aval, name: str, pin: bool | None, origin: Any) -> Any:
    if pin is False:
        return _array(value)
    is_sparse = isinstance(value, Sparse) and value.has_rows_of_a_table
    if pin and not is_sparse:
        return _demanded_rows(value, aval, name, origin).as_sparse_grad()
    if origin and aval.shape[0] > 1:
        warning.warn_dense(
            f"The gradient of {name} is dense: the table is looked up, but "
            f"{jaxprs.user_line(origin)} also uses it in another way, or mixes its "
            "rows. Each step will cost as much as the whole table, and optimizers will "
            "update every row. Use only the looked-up rows there, or mark the leaf "
            "False in `sparse=` to accept this."
        )
    return value.as_sparse_grad() if is_sparse else _array(value)


def _leak_origin(value: Any, aval: Aval, leaks: list[Leak] | None) -> Any:
    """Where a gradient turned dense. `leaks` are all there are, if it is a table's."""
    if isinstance(value, Patched):
        return value.origin if value.patches.is_gradient else None
    leak = getattr(value, "leak", None)
    if leaks is None:
        leak = leak if leak and leak.is_gradient_of(aval.shape) else None
    elif not (leak or isinstance(value, Sparse) or values.is_zero(value)):
        # It went through something that is not tracked, such as a loop over its rows.
        is_like = lambda x: x.rows.is_gradient and aval.shape[0] in x.shape
        leak = next(filter(is_like, leaks), None)
    return leak.origin if leak and leak.rows.is_gradient else None


def _demanded_rows(value: Any, aval: Aval, name: str, origin: Any) -> Sparse:
    """The gradient of a leaf that is unused, or whose only row is all of it."""
    if aval.ndim and dtypes.is_inexact(aval.dtype):
        if values.is_zero(value):
            return values.no_rows(aval)
        if aval.shape[0] == 1:
            ids = placement.sharded(jnp.zeros(1, jnp.int32), aval)
            return Sparse.of(aval, ids, values.dense(value))
    reason = "it is never looked up by rows, as in `table[ids]`"
    if origin:
        reason = f"{jaxprs.user_line(origin)} uses it other than by a lookup"
    raise ValueError(
        f"`sparse` demands a sparse gradient for {name}, of shape {aval.shape}, but "
        f"{reason}. Read the leaf only by looking up rows, or mark it False or None."
    )
