"""Putting a transformation inside a function that is already jitted."""

import functools
from collections.abc import Callable
from typing import Any

import jax

# A call's arguments, by position or by name. Keys of one type can be sorted.
_Arguments = dict[str, Any]


@jax.tree_util.register_pytree_node_class
class _Unhashable:
    """`jit` refuses this as a static argument. Otherwise the function gets `value`."""

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, value: Any) -> None:
        self.value = value

    def tree_flatten(self) -> tuple[tuple, None]:
        return (self.value,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple) -> Any:
        return children[0]


def rejitted(jitted: Any, call: Callable, tracer: Callable) -> Callable:
    """A `jit` of `call(jitted, args, kwargs)`, static and donating as `jitted` is.

    Args:
        jitted: The result of `jax.jit`.
        call: Runs it in the transformed way.
        tracer: Runs a function that traces `jitted`, and returns its result.
    """
    # A `jit` does not tell what it keeps static or donates, but its traces show it.
    signatures: dict[tuple, tuple[set[str], set[str]]] = {}

    def run(donated: _Arguments, kept: _Arguments, static: tuple) -> Any:
        arguments = donated | kept | {key: value for key, _, value in static}
        return call(jitted, *_as_call(arguments))

    compiled = jax.jit(run, donate_argnums=0, static_argnums=2)

    def trace(arguments: _Arguments) -> Any:
        args, kwargs = _as_call(arguments)
        return tracer(lambda: jitted.trace(*args, **kwargs))

    @functools.wraps(jitted, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # Donated arguments are paired with results in the order of their keys.
        arguments = {f"{i:04}": x for i, x in enumerate(args)} | kwargs
        signature = tuple((key, type(x)) for key, x in arguments.items())
        if signature not in signatures:
            signatures[signature] = _static_and_donated(trace, arguments)
        static, donated = signatures[signature]
        rest = arguments.keys() - static - donated
        return compiled(
            {key: arguments[key] for key in donated},
            {key: arguments[key] for key in rest},
            tuple(
                (key, type(arguments[key]), arguments[key]) for key in sorted(static)
            ),
        )

    return wrapper


def _as_call(arguments: _Arguments) -> tuple[tuple, dict[str, Any]]:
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
