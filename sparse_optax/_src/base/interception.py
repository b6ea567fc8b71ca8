"""The hook through which `sparsify` intercepts calls of our transformations."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

# While `sparsify` traces a step, this holds a function. Our outermost stage then calls
# `interceptor(update, updates, state, params)` instead of
# `update(updates, state, params)`. Both return `(updates, state)`.
interceptor = jax.make_user_context(None)


@dataclasses.dataclass(frozen=True)
class Unfinished:
    """A dense update that is not yet rounded, as it is handed to the interceptor.

    The step may still change the update. The interceptor sees those changes, and must
    apply `finish(update, *arguments)` after the last of them.
    """

    update: jax.Array
    finish: Callable
    arguments: tuple[Any, ...]
