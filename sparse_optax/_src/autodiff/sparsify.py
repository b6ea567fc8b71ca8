"""`sparsify`."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from sparse_optax._src import interception
from sparse_optax._src.autodiff import diagnostics, jaxprs, stages, tracing, values
from sparse_optax._src.autodiff.interpreter import Interpreter
from sparse_optax._src.autodiff.jaxprs import Jaxpr
from sparse_optax._src.autodiff.rules import RULES, indexing
from sparse_optax._src.autodiff.tracing import Skeleton, Traced
from sparse_optax._src.autodiff.values import Leak

_MAX_TRACES = 32


def sparsify(step: Callable) -> Callable:
    """Makes a training step written with stock JAX and optax cost what it looks up.

    Stock code computes what it did, on the listed rows of each table's gradient:
    the other rows stay zero, even times NaN. Our transformations see a
    `SparseGrad`, and so update the listed rows only. Code that needs a table's
    gradient dense gets it, with a `DenseGradientWarning`.

    Args:
        step: A pure function that can be jitted. It is traced twice or more.
            Arguments that are not arrays stay static.

    Returns:
        A function with the same arguments and results, all of them dense. Jit it
        and donate the tables, so that they are updated in place.

    Examples:
        >>> tx = optax.chain(optax.clip_by_global_norm(1.0), so.sgd(0.5))
        >>> @jax.jit
        ... @so.sparsify
        ... def step(table, state, ids):
        ...     grads = jax.grad(lambda table: table[ids].sum())(table)
        ...     updates, state = tx.update(grads, state, table)
        ...     return optax.apply_updates(table, updates), state
        >>> table = jnp.ones(4)
        >>> print(step(table, tx.init(table), jnp.array([2]))[0])
        [1.  1.  0.5 1. ]
    """
    if not callable(step):
        raise TypeError(f"sparsify takes a function, but got {step!r}.")
    if isinstance(step, jax.stages.Wrapped):
        return _sparsify_jitted(step)

    @functools.wraps(step)
    def sparse_step(*args: Any, **kwargs: Any) -> Any:
        return call_sparsely(step, args, kwargs)

    return sparse_step


def call_sparsely(step: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    plan: stages.Plan = {}
    for _ in range(_MAX_TRACES):
        attempt = stages.Attempt(plan)
        # A new context also keeps inner `jit`s from reusing their last trace.
        with interception.interceptor(attempt.intercept):
            traced = tracing.trace(step, args, kwargs)
        jaxpr, leaks = _rewrite(traced, attempt)
        if attempt.next_plan == plan:
            _warn_of(leaks, traced)
            return traced.results.filled(jaxprs.evaluate(jaxpr, *traced.inputs))
        plan = attempt.next_plan
    raise ValueError(
        f"sparsify traced the step {_MAX_TRACES} times, and its sparse gradients kept "
        "changing. The step must do the same work each time it is called."
    )


def _rewrite(traced: Traced, attempt: stages.Attempt) -> tuple[Jaxpr, list[Leak]]:
    """The sparse form of a traced step, and the places where it is not sparse."""
    jaxpr = jaxprs.without_dead_code(traced.jaxpr)
    body, _ = jaxprs.open_up(jaxpr)
    ends = [*body.constvars, *body.invars, *body.outvars]
    shapes = frozenset(indexing.written_shapes(jaxpr) & {v.aval.shape for v in ends})
    interp = Interpreter(RULES | attempt.rules, shapes)

    def run(*inputs: jax.Array) -> list[Any]:
        tagged = traced.symbolic_inputs(shapes, inputs)
        results = interp.run(jaxpr, *tagged, metrics=range(len(body.outvars)))
        return list(map(values.dense, results))

    return jaxprs.without_dead_code(jax.make_jaxpr(run)(*traced.inputs)), interp.leaks


def _warn_of(leaks: list[Leak], traced: Traced) -> None:
    """Warns once per table. What the step does not take and return is none."""
    pairs = zip(traced.inputs[::-1], traced.input_names[::-1], strict=True)
    returned = {aval.shape for aval in traced.jaxpr.out_avals}
    first_of_shape = {x.shape: name for x, name in pairs if x.shape in returned}
    named = {leak.shape for leak in leaks if leak.table_name}
    tables: dict[str, Leak] = {}
    for leak in leaks:
        if leak.table_name:
            tables.setdefault(leak.table_name, leak)
        elif leak.shape in first_of_shape and leak.shape not in named:
            tables.setdefault(f"a table shaped like {first_of_shape[leak.shape]}", leak)
    for name, leak in tables.items():
        diagnostics.warn_dense(
            f"sparsify: the gradient of {name} turns dense at "
            f"{diagnostics.user_line(leak.origin)}, so each step will cost as much as "
            "the whole table. If that is a stock optax stage, use its sparse_optax "
            "twin or wrap it in `sparse_optax.lazy`. If it is the model, use only the "
            "looked-up rows there."
        )


def _sparsify_jitted(step: Callable) -> Callable:
    """Rewriting inlines the `jit`, so a new one compiles and donates in its place."""

    @functools.lru_cache(maxsize=128)
    def compiled(arguments: Skeleton, donated: tuple[int, ...]) -> Callable:
        def flat_step(*leaves: Any) -> Any:
            return call_sparsely(step, *arguments.filled(leaves))

        return jax.jit(flat_step, donate_argnums=donated)

    @functools.wraps(step, updated=())
    def sparse_step(*args: Any, **kwargs: Any) -> Any:
        with interception.interceptor(_skip):
            dynamic = step.trace(*args, **kwargs).args_info  # type: ignore[attr-defined]
        infos = jax.tree.leaves(dynamic)
        arguments, leaves = Skeleton.of((args, kwargs), lambda _: True)
        if len(leaves) != len(infos):  # some are static, and no array can be
            arguments, leaves = Skeleton.of((args, kwargs), tracing.is_array)
        return compiled(arguments, _donated(leaves, infos))(*leaves)

    return sparse_step


def _skip(update: Callable, updates: Any, state: Any, params: Any) -> tuple:
    return updates, state


def _donated(leaves: list[Any], infos: list[Any]) -> tuple[int, ...]:
    """Which `leaves` are donated. `infos` may list scalars that they lack."""
    positions = [i for i, x in enumerate(leaves) if getattr(x, "ndim", 0)]
    flags = [info.donated for info in infos if info.shape]
    return tuple(
        i for i, is_donated in zip(positions, flags, strict=True) if is_donated
    )
