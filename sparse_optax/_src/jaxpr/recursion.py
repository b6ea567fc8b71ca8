"""Recursion without Python's limit on its depth, which a long program would reach."""

from collections.abc import Callable, Generator
from typing import Any

Recursive = Generator[tuple, Any, Any]


def run(function: Callable[..., Recursive], *arguments: Any) -> Any:
    """Calls the generator `function`, which recurses by `result = yield arguments`."""
    calls, result = [function(*arguments)], None
    while calls:
        try:
            calls.append(function(*calls[-1].send(result)))
            result = None
        except StopIteration as returned:
            calls.pop()
            result = returned.value
    return result
