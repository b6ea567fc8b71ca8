"""Tracing and lowering a step, whether `jit` or `pmap` made it."""

from typing import Any

import jax

from sparse_optax._src.base import jaxprs, trees
from sparse_optax._src.base.jax_internals import Jaxpr


def can_stage(step: Any) -> bool:
    return hasattr(step, "trace") or (callable(step) and hasattr(step, "lower"))


def staged(step: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[Jaxpr, Any]:
    """The jaxpr of `step`, with an input for each leaf of its lowering's arguments."""
    if hasattr(step, "trace"):
        traced = step.trace(*args, **kwargs)
        traced = getattr(traced, "traced", traced)  # `nnx.jit` wraps it
        return traced.jaxpr, traced.lower()
    # A `pmap` cannot be asked for its trace, but it calls one `jit`.
    skeleton, arrays = trees.Skeleton.of((args, kwargs), lambda x: hasattr(x, "shape"))

    def call(*arrays: jax.Array) -> Any:
        args, kwargs = skeleton.filled(arrays)
        return step(*args, **kwargs)

    eqn = jax.make_jaxpr(call)(*arrays).eqns[-1]
    return jaxprs.called_jaxpr(eqn), step.lower(*args, **kwargs)
