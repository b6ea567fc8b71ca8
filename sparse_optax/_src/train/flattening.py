"""The two forms in which a `TrainState` is a pytree.

The *dense* form has the leaves of Flax's `TrainState`, with every row up to date.
Checkpoints, `jax.tree.map` and most other code get this form, so they never see a stale
row. In the *stored* form, rows may be waiting. It is for our `jit`, and for the loops,
branches and calls under it, which pass the leaves on unread. Training gives the same
results from either form, so the choice changes only the cost.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator

from sparse_optax._src.base import jax_internals
from sparse_optax._src.base.trees import Shapes

is_in_our_jit = contextvars.ContextVar("sparse_optax_in_our_jit", default=False)


@contextlib.contextmanager
def our_jit() -> Iterator[None]:
    token = is_in_our_jit.set(True)
    try:
        yield
    finally:
        is_in_our_jit.reset(token)


def wants_stored_form(own_frames: int) -> bool:
    """Whether the code that is flattening a `TrainState` should get the stored form."""
    caller = jax_internals.who_flattens(own_frames + 1)
    # The caller is "waiting" if it is `jax.block_until_ready`, and "carrying" if it
    # only passes the leaves through a call or a loop. Neither reads their values.
    return caller == "waiting" or (caller == "carrying" and is_in_our_jit.get())


@dataclasses.dataclass(frozen=True, repr=False)
class TreeNotes:
    """Extra data in a state's treedef, for unflattening. All `TreeNotes` compare equal.

    Attributes:
        is_stored: Whether the leaves are those of the stored form.
        outline: The shapes and dtypes of the stored optimizer state, or None if it is
            stock. A state that holds only shapes or shardings builds its stored form
            from this outline.
    """

    is_stored: bool = dataclasses.field(default=False, compare=False)
    outline: Shapes | None = dataclasses.field(default=None, compare=False)

    def __repr__(self) -> str:
        return "notes"
