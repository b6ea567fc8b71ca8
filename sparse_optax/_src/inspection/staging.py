"""Tracing and lowering a step, whether `jit` or `pmap` made it."""

from typing import Any

import jax

from sparse_optax._src.base import jaxprs, trees
from sparse_optax._src.base.jax_internals import Jaxpr


def can_stage(step: object) -> bool:
    return hasattr(step, "trace") or (callable(step) and hasattr(step, "lower"))


def staged(step: Any, args: tuple, kwargs: dict) -> tuple[Jaxpr, Any]:
    """The jaxpr and the lowering of `step`, which have the same flat arguments."""
    if hasattr(step, "trace"):
        stage = step.trace(*args, **kwargs)
        stage = getattr(stage, "traced", stage)  # `nnx.jit` wraps JAX's `Traced`
        return stage.jaxpr, stage.lower()
    # A `pmap` has no `trace`, but it calls one `jit`, whose body is the jaxpr we want.
    skeleton, arrays = trees.Skeleton.of((args, kwargs), lambda x: hasattr(x, "shape"))

    def call(*arrays: jax.Array) -> object:
        args, kwargs = skeleton.filled(arrays)
        return step(*args, **kwargs)

    eqn = jax.make_jaxpr(call)(*arrays).eqns[-1]
    return jaxprs.called_jaxpr(eqn), step.lower(*args, **kwargs)
