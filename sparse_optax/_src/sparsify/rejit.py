"""Putting a transformation inside a function that is already jitted."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from sparse_optax._src.base.aliases import PyTree

# The arguments of a call. The key of a positional one is its position, such as "0002",
# since JAX cannot sort a mix of integers and strings.
_Arguments = dict[str, Any]


@jax.tree_util.register_pytree_node_class
class _Unhashable:
    """Wraps an argument to learn if it is static: only then does `jit` hash it."""

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, value: object) -> None:
        self.value = value

    def tree_flatten(self) -> tuple[tuple, None]:
        return (self.value,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple) -> object:
        return children[0]


def rejitted(jitted: jax.stages.Wrapped, call: Callable, tracer: Callable) -> Callable:
    """Jits `call(jitted, args, kwargs)` with `jitted`'s static and donated arguments.

    Args:
        jitted: The result of `jax.jit`.
        call: Runs `jitted` with the transformation applied.
        tracer: Calls a given function in the context needed to trace `jitted`.
    """
    # JAX does not expose which arguments are static or donated, so trace to find out.
    signatures: dict[tuple, tuple[set[str], set[str]]] = {}

    def run(donated: _Arguments, kept: _Arguments, static: tuple) -> PyTree:
        arguments = donated | kept | {key: value for key, _, value in static}
        return call(jitted, *_as_call(arguments))

    compiled = jax.jit(run, donate_argnums=0, static_argnums=2)

    def trace(arguments: _Arguments) -> jax.stages.Traced:
        args, kwargs = _as_call(arguments)
        return tracer(lambda: jitted.trace(*args, **kwargs))

    @functools.wraps(jitted, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # Zero-pad the keys so that they sort by position: JAX reuses donated buffers
        # for results in the order of the keys.
        arguments = {f"{i:04}": x for i, x in enumerate(args)} | kwargs
        signature = tuple((key, type(x)) for key, x in arguments.items())
        if signature not in signatures:
            signatures[signature] = _static_and_donated(trace, arguments)
        static, donated = signatures[signature]
        rest = arguments.keys() - static - donated
        pick = lambda keys: {key: arguments[key] for key in keys}
        typed = tuple((key, type(x), x) for key, x in pick(sorted(static)).items())
        return compiled(pick(donated), pick(rest), typed)

    return wrapper


def _as_call(arguments: _Arguments) -> tuple[tuple, _Arguments]:
    args = tuple(arguments[key] for key in sorted(arguments) if key.isdigit())
    return args, {key: x for key, x in arguments.items() if not key.isdigit()}


def _static_and_donated(
    trace: Callable, arguments: _Arguments
) -> tuple[set[str], set[str]]:
    args_info, kwargs_info = trace(arguments).args_info
    positions = [key for key in arguments if key.isdigit()]
    static = set(arguments) - set(positions) - set(kwargs_info)

    def is_static(key: str) -> bool:
        try:
            hash(arguments[key])
        except TypeError:
            return False
        try:
            trace(arguments | {key: _Unhashable(arguments[key])})
        except ValueError:
            return True
        return False

    if len(args_info) < len(positions):
        static |= set(filter(is_static, positions))
    dynamic = [key for key in positions if key not in static]
    infos = dict(zip(dynamic, args_info, strict=True)) | kwargs_info
    is_donated = lambda info: any(x.donated for x in jax.tree.leaves(info))
    return static, {key for key, info in infos.items() if is_donated(info)}
