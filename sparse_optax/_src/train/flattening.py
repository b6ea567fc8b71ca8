"""The two forms in which a `TrainState` is a pytree.

Its *dense* form has the leaves of Flax's state, with every row up to date. That is what
checkpoints, `jax.tree.map` and JAX's own transformations get, so none of them can
mistake a waiting row for a weight. Only our `jit`, and the function under it, get the
*stored* form, whose rows wait.
"""

import contextlib
import contextvars
import dataclasses
import weakref
from collections.abc import Iterator

import jax

from sparse_optax._src.base import jax_internals
from sparse_optax._src.base.trees import Shapes

_is_in_our_jit = contextvars.ContextVar("sparse_optax_stored_form", default=False)


@contextlib.contextmanager
def stored_form() -> Iterator[None]:
    """Inside this, states flatten to their stored form."""
    token = _is_in_our_jit.set(True)
    try:
        yield
    finally:
        _is_in_our_jit.reset(token)


def wants_stored_form(has_missed: bool) -> bool:
    # People time a step with `block_until_ready`, which shows the leaves to no one.
    is_only_awaited = lambda: jax_internals.is_called_by(jax.block_until_ready)
    return _is_in_our_jit.get() or (has_missed and is_only_awaited())


@dataclasses.dataclass(frozen=True, repr=False)
class Notes:
    """What a treedef tells the state that is made from it. All notes compare equal.

    Attributes:
        source: For the stored form, the state that was flattened.
        outline: The types of the stored optimizer state, if that is not the dense one.
            With it, a state of shapes or shardings can take the stored form too.
    """

    source: weakref.ref | None = dataclasses.field(default=None, compare=False)
    outline: Shapes | None = dataclasses.field(default=None, compare=False)

    def __reduce__(self) -> tuple:
        return Notes, ()

    def __repr__(self) -> str:
        return "notes"
