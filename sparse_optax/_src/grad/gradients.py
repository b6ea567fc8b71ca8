"""`grad` and `value_and_grad`."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sparse_optax._src.base import dtypes, interception, jax_internals, jaxprs, warning
from sparse_optax._src.base.aliases import PrefixTree, PyTree
from sparse_optax._src.base.jax_internals import Aval, Eqn
from sparse_optax._src.exact import current as current_lib
from sparse_optax._src.jaxpr import tracing
from sparse_optax._src.jaxpr.graph import Graph
from sparse_optax._src.jaxpr.survey import Survey, warn_of_whole_work
from sparse_optax._src.jaxpr.tracing import TracedCall
from sparse_optax._src.rewrite import values
from sparse_optax._src.rewrite.interpreter import Interpreter
from sparse_optax._src.rewrite.primitives import EVALUATORS, indexing
from sparse_optax._src.rewrite.values import Leak, Patched, Sparse, Value
from sparse_optax._src.rows import joint, placement
from sparse_optax._src.sparse import joining
from sparse_optax._src.sparse.sparse_grad import SparseGrad

_Argnums: TypeAlias = int | Sequence[int]


def value_and_grad(
    fun: Callable,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    sparse: PrefixTree = None,
    *,
    opt_state: optax.OptState | None = None,
) -> Callable:
    """Works like `jax.value_and_grad`, but gives a `SparseGrad` for each table.

    A leaf gets a `SparseGrad` if `fun` reads it only by looking up rows. Work that
    treats each row alone may come before the lookup. `SparseGrad.to_dense()` is JAX's
    gradient, with repeats summed in float32 or wider. Any other leaf gets JAX's dense
    gradient, and a `DenseGradientWarning` if it is looked up as well.

    Args:
        fun: A function that returns a scalar and can be jitted.
        argnums: The positional argument to differentiate, or several.
        has_aux: Whether `fun` returns `(scalar, aux)`.
        sparse: A prefix of the gradient's tree that chooses the kind of each leaf.
            `True` demands a `SparseGrad` and raises `ValueError` if that is impossible,
            `False` keeps the gradient dense, and `None` decides as above.
        opt_state: The state of an exact optimizer. If it is given, `fun` gets
            `exact.current` of the parameters. Other optimizers do not need it.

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
    sparse: PrefixTree = None,
    *,
    opt_state: optax.OptState | None = None,
) -> Callable:
    """Works like `jax.grad`, but gives a `SparseGrad` for each table.

    A leaf that `fun` only reads by looking up rows gets a `SparseGrad`.
    Any other leaf gets JAX's dense gradient. See `value_and_grad`.

    Args:
        fun: A function that returns a scalar and can be jitted.
        argnums: The positional argument to differentiate, or several.
        has_aux: Whether `fun` returns `(scalar, aux)`.
        sparse: A prefix of the gradient's tree: `True` demands a `SparseGrad`,
            `False` keeps the gradient dense, and `None` decides as above.
        opt_state: The state of an exact optimizer. If it is given, `fun` gets
            `exact.current` of the parameters. Other optimizers do not need it.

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
    sparse_fun = _with_sparse_grads(fun, dense_fun, argnums, sparse, opt_state)
    return grads_first(sparse_fun, has_aux)


def _at_current(fun: Callable, argnums: _Argnums, state: optax.OptState) -> Callable:
    """Wraps `fun` so that the tables that `state` steps are caught up before use."""
    if state is None:
        return fun

    @functools.wraps(fun)
    def fun_at_current(*args: Any, **kwargs: Any) -> Any:
        positions, given = np.ravel(argnums).tolist(), list(args)
        arguments = tuple(args[i] for i in positions)
        if (chosen := current_lib.chosen_by(arguments, state)) is None:
            caught_up = current_lib.current(arguments, state)
            for i, params in zip(positions, caught_up, strict=True):
                given[i] = params
        else:
            given[positions[chosen]] = current_lib.current(arguments[chosen], state)
        return fun(*given, **kwargs)

    return fun_at_current


def _with_sparse_grads(
    fun: Callable,
    dense_fun: Callable,
    argnums: _Argnums,
    sparse: PrefixTree,
    opt_state: optax.OptState,
) -> Callable:
    @functools.wraps(fun)
    def sparse_fun(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if opt_state is not None:
            caller = "A gradient with `opt_state=`"
            current_lib.refuse_caught_up(args, opt_state, caller)
        elif interception.interceptor.value is None and any(
            jax_internals.is_traced(x) and current_lib.is_caught_up(x) for x in args
        ):
            warning.warn_dense(
                "sparse_optax.grad got the result of exact.current, which is computed "
                "for whole tables. Give it the stored parameters, and `opt_state=`."
            )
        return call_with_sparse_grads(dense_fun, args, kwargs, sparse, argnums)

    return sparse_fun


def without_value(value_and_grad_fun: Callable, has_aux: bool) -> Callable:
    """Makes a `value_and_grad` return `(aux, grads)`, so the loss can be dead code."""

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


def call_with_sparse_grads(
    fun: Callable, args: tuple, kwargs: dict, sparse: PrefixTree, argnums: _Argnums
) -> tuple[PyTree, optax.Updates]:
    """Calls `fun`, which returns `(anything, grads)`, and keeps `grads` sparse."""
    traced = _trace(fun, args, kwargs, argnums)
    avals = traced.jaxpr.out_avals
    # Below, a gradient leaf is identified by its position among the jaxpr's results.
    _, positions = traced.results.filled(range(len(avals)))
    pins = _pins(sparse, positions)
    names = _leaf_names(fun, argnums, len(args), positions)
    allowed = {names[i]: i for i, pin in pins.items() if pin is not False}
    leaf_at = _results_by_input(traced.input_names, allowed)
    survey = Survey(Graph(traced.jaxpr), leaf_at)
    looked_up = {leaf_at[position] for position in survey.looked_up}
    trained = {leaf_at[position]: node for position, node in survey.trained.items()}
    wanted = {avals[i].shape for i, pin in pins.items() if pin is not False}
    tables = {avals[i].shape for i, pin in pins.items() if pin or i in looked_up}
    shapes = frozenset(wanted & (indexing.written_shapes(traced.jaxpr) | tables) - {()})
    interp = Interpreter(EVALUATORS, shapes, survey)

    def finished(i: int, result: Value) -> jax.Array | SparseGrad:
        if i not in pins:
            return _array(result)
        name, pin = names[i], pins[i]
        is_frozen = pin is None and i in looked_up and values.is_zero(result)
        origin = _leak_origin(result, avals[i], interp.leaks if i in trained else None)
        is_dense = not values.is_sparse(result)
        if is_dense and i in trained and not survey.lengths.isdisjoint(avals[i].shape):
            origin = origin or trained[i].blamed  # else the warning cites the lookup
        if isinstance(result, Sparse):
            result = interp.late_reads.before(result)
            if pin is None:
                survey.warn_of_parts(result.selection)
        return _gradient(result, avals[i], name, is_frozen or pin, origin)

    def run(*inputs: jax.Array) -> list[jax.Array | SparseGrad]:
        tagged = interp.inputs_for(traced, inputs)
        metrics = set(range(len(avals))) - pins.keys()
        results = interp.run(traced.jaxpr, *tagged, metrics=metrics)
        if any(isinstance(results[i], Sparse) for i in trained):
            warn_of_whole_work(survey.unmovable + survey.across_edges)
        return list(itertools.starmap(finished, enumerate(results)))

    if len(looked_up) > 1 and joint.may_join(traced.inputs):
        return traced.results.filled(joining.together(lambda: run(*traced.inputs)))
    if not survey.lengths or jax_internals.is_traced(traced.inputs):
        return traced.results.filled(run(*traced.inputs))
    # After a lookup in `exp(t)` becomes `exp(t[ids])`, the whole `exp(t)` is unused.
    # Outside `jit` it would still run, so trace `run` and remove the dead code.
    jaxpr, types = jax.make_jaxpr(run, return_shape=True)(*traced.inputs)
    pruned = jax_internals.without_dead_code(jaxpr)
    flat = jax_internals.evaluate(pruned, *traced.inputs)
    return traced.results.filled(jax.tree.structure(types).unflatten(flat))


def _results_by_input(input_names: list[str], by_name: dict) -> dict[int, int]:
    """Maps each input's position to that of its gradient, looked up in `by_name`."""
    # The name of an NNX input ends in `.value`, but the name of its gradient does not.
    names = (x if x in by_name else x.rpartition(".")[0] for x in input_names)
    return {position: by_name[x] for position, x in enumerate(names) if x in by_name}


def _trace(fun: Callable, args: tuple, kwargs: dict, argnums: _Argnums) -> TracedCall:
    """Traces `fun`. As in `jax.grad`, undifferentiated NumPy arguments stay NumPy."""
    chosen = np.ravel(argnums).tolist()
    to_jax = lambda x: jnp.asarray(x) if tracing.may_be_table(x) else x
    args = tuple(
        jax.tree.map(to_jax, arg) if i in chosen or i - len(args) in chosen else arg
        for i, arg in enumerate(args)
    )
    is_input = lambda x: isinstance(x, jax.Array) and tracing.may_be_table(x)
    return tracing.trace(fun, args, kwargs, is_input)


def _array(value: Value) -> jax.Array:
    array = values.dense(value)
    return array if isinstance(array, jax.Array) else jnp.asarray(array)


def _leaf_names(fun: Callable, argnums: _Argnums, count: int, grads: PyTree) -> dict:
    """Maps each leaf of `grads` to a name made of `fun`'s argument and a tree path."""
    names = dict(enumerate(tracing.parameter_names(fun, count)))
    own = [names.get(i + count if i < 0 else i, "") for i in np.ravel(argnums).tolist()]
    arguments = zip(own, grads if np.ndim(argnums) else [grads], strict=True)
    return {leaf: name for name, leaf in tracing.named_leaves(arguments)}


def _pins(sparse: PrefixTree, grads: PyTree) -> dict[int, bool | None]:
    """Maps each leaf of `grads` to its *pin*: its entry in the prefix tree `sparse`."""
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
    return {
        leaf: None if pin is None else bool(pin)
        for pin, subtree in zip(pins, subtrees, strict=True)
        for leaf in jax.tree.leaves(subtree)
    }


def _gradient(
    value: Value, aval: Aval, name: str, pin: bool | None, origin: Eqn | None
) -> jax.Array | SparseGrad:
    if pin is False:
        return _array(value)
    rows = value if isinstance(value, Sparse) and value.has_rows_of_a_table else None
    if pin and rows is None:
        return _demanded_rows(value, aval, name, origin).as_sparse_grad()
    if origin and aval.shape[0] > 1:
        warning.warn_dense(
            f"The gradient of {name} is dense: the table is looked up, but "
            f"{jaxprs.user_line(origin)} also uses it in another way, or mixes its "
            "rows. Each step will cost as much as the whole table, and optimizers will "
            "update every row. Use only the looked-up rows there, or mark the leaf "
            "False in `sparse=` to accept this."
        )
    return _array(value) if rows is None else rows.as_sparse_grad()


def _leak_origin(value: Value, aval: Aval, leaks: list[Leak] | None) -> Eqn | None:
    """Finds where a gradient turned dense.

    `leaks` is None unless the leaf is a table that gets a gradient from a lookup.
    """
    if isinstance(value, Patched):
        return value.origin if value.patches.is_gradient else None
    leak = getattr(value, "leak", None)
    if leaks is None:
        leak = leak if leak and leak.is_gradient_of(aval.shape) else None
    elif not (leak or isinstance(value, Sparse) or values.is_zero(value)):
        # A value that leaves a loop may lack its `leak`. So blame any gradient that
        # turned dense and has an axis as long as this table.
        is_like = lambda x: x.rows.is_gradient and aval.shape[0] in x.shape
        leak = next(filter(is_like, leaks), None)
    return leak.origin if leak and leak.rows.is_gradient else None


def _demanded_rows(value: Value, aval: Aval, name: str, origin: Eqn | None) -> Sparse:
    """Makes a gradient sparse if it is zero or its table has one row. Else raises."""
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
