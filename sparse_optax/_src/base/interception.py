"""The hook through which `sparsify` intercepts calls of our transformations."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

# While `sparsify` traces a step, this holds a function that stands in for the
# outermost stage of ours: `interceptor(update, updates, state, params)`, where
# `update` takes the last three and returns `(updates, state)`.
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
