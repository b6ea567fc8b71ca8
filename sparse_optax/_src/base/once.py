"""Setting something up only once, even if several threads ask at the same time."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

_Result = TypeVar("_Result")


def once(set_up: Callable[..., _Result]) -> "functools._lru_cache_wrapper[_Result]":
    """Like `functools.cache`, but locked, so two threads cannot both run `set_up`."""
    cached, lock = functools.cache(set_up), threading.RLock()

    @functools.cache  # so that later calls need no lock
    @functools.wraps(set_up)
    def locked(*args: Any) -> _Result:
        with lock:
            return cached(*args)

    return locked
