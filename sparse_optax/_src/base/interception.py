"""The place where `sparsify` meets our transformations."""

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
    """A dense update for the interceptor, which can see what the step does to it.

    `finish(update, *arguments)` must be the last thing that changes it.
    """

    update: jax.Array
    finish: Callable
    arguments: tuple[Any, ...]
