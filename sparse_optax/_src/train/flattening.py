"""The two forms in which a `TrainState` is a pytree.

Its *dense* form has the leaves of Flax's state, with every row up to date. That is what
checkpoints, `jax.tree.map` and any other code get, so none can mistake a waiting row
for a weight. The *stored* form, whose rows wait, is only for our `jit`, and for the
loops, branches and calls under it, which pass the leaves on unread. Both forms hold the
same run, so the choice between them changes only the cost.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator

from sparse_optax._src.base import jax_internals
from sparse_optax._src.base.trees import Shapes

_is_in_our_jit = contextvars.ContextVar("sparse_optax_in_our_jit", default=False)


@contextlib.contextmanager
def our_jit() -> Iterator[None]:
    """Marks the call of a function that has our `jit` on it."""
    token = _is_in_our_jit.set(True)
    try:
        yield
    finally:
        _is_in_our_jit.reset(token)


def is_in_our_jit() -> bool:
    return _is_in_our_jit.get()


def wants_stored_form(own_frames: int) -> bool:
    """Decides for a flattening, whose `own_frames` lie between this call and JAX."""
    caller = jax_internals.who_flattens(own_frames + 1)
    # People time a step with `block_until_ready`, which shows the leaves to no one.
    return caller == "waiting" or (caller == "carrying" and is_in_our_jit())


@dataclasses.dataclass(frozen=True, repr=False)
class Notes:
    """What a treedef tells the state that is made from it. All notes compare equal.

    Attributes:
        is_stored: Whether the leaves are those of the stored form.
        outline: The types of the stored optimizer state, if that is not the dense one.
            With it, a state of shapes or shardings can take the stored form too.
    """

    is_stored: bool = dataclasses.field(default=False, compare=False)
    outline: Shapes | None = dataclasses.field(default=None, compare=False)

    def __repr__(self) -> str:
        return "notes"
