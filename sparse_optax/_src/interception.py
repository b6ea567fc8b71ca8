"""The base of all our transformations, and the place where `sparsify` meets them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import optax

# While `sparsify` traces a step, this holds a function that stands in for the
# outermost stage of ours: `interceptor(update, updates, state, params)`, where
# `update` takes the last three and returns `(updates, state)`.
interceptor = jax.make_user_context(None)


class Stage(optax.GradientTransformationExtraArgs):
    """A transformation that understands `SparseGrad` leaves."""

    __slots__ = ()


class RoundingStage(Stage):
    """A stage that rounds 16-bit tables by itself when nothing follows it."""

    __slots__ = ()


def stage(init: Callable, update: Callable, kind: type[Stage] = Stage) -> Stage:
    """Makes a transformation of `update(updates, state, params, **extra_args)`."""

    def update_fn(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple:
        bound = functools.partial(update, **extra)
        intercept = interceptor.value
        if intercept is None:
            return bound(updates, state, params)
        with interceptor(None):
            return intercept(bound, updates, state, params)

    return kind(init, update_fn)
