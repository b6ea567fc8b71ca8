"""Tracing a function whose arguments and results need not all be arrays."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from sparse_optax._src.base import dtypes, trees
from sparse_optax._src.base.aliases import PyTree
from sparse_optax._src.base.jax_internals import Jaxpr
from sparse_optax._src.base.trees import Skeleton


def is_float_array(x: Any) -> bool:
    return trees.is_array(x) and dtypes.is_inexact(x.dtype)


def may_be_table(x: Any) -> bool:
    return is_float_array(x) and x.ndim > 0


@dataclasses.dataclass(frozen=True)
class TracedCall:
    """One call of a function, as a jaxpr of the arguments that may be tables.

    The other arguments are closed over, so concrete values do not become tracers.
    """

    jaxpr: Jaxpr
    inputs: list[jax.Array]
    input_names: list[str]
    results: Skeleton


def trace(
    fun: Callable, args: tuple, kwargs: dict, is_input: Callable = may_be_table
) -> TracedCall:
    arguments, inputs = Skeleton.of((args, kwargs), is_input)
    inputs = [jnp.asarray(x) for x in inputs]
    skeletons = []

    def flat_fun(*inputs: jax.Array) -> list[jax.Array]:
        args, kwargs = arguments.filled(inputs)
        is_result = lambda x: isinstance(x, jax.Array)
        skeleton, results = Skeleton.of(fun(*args, **kwargs), is_result)
        skeletons.append(skeleton)
        return results

    jaxpr = jax.make_jaxpr(flat_fun)(*inputs)
    positional = zip(parameter_names(fun, len(args)), args, strict=True)
    leaves = named_leaves([*positional, *sorted(kwargs.items())])
    names = [name for name, leaf in leaves if is_input(leaf)]
    return TracedCall(jaxpr, inputs, names, skeletons[0])


def named_leaves(arguments: Iterable[tuple[str, PyTree]]) -> list[tuple[str, object]]:
    """Returns each leaf of `arguments`, with a name such as `params['table']`."""
    return [
        (name + jax.tree_util.keystr(path), leaf)
        for name, tree in arguments
        for path, leaf in jax.tree.leaves_with_path(tree)
    ]


def parameter_names(fun: Callable, count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(fun).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][:count]
    return names + [f"args[{i}]" for i in range(len(names), count)]
