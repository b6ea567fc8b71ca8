"""The warning for a step whose cost grows with the size of a whole table."""

import contextlib
import contextvars
import os
import sys
import warnings
from collections.abc import Iterator

# A table with this many rows counts as large: dense work on it is worth a warning.
MANY_ROWS = 1024
_LIBRARIES = ("jax", "optax", "flax", "equinox", "haiku")
_OURS = ("sparse_optax._src", "sparse_optax.nnx")
_dense_work = contextvars.ContextVar[list[bool]]("sparse_optax_dense_work")


class DenseGradientWarning(UserWarning):
    """A step costs as much as a whole table. The message says why.

    The result is that of the dense run. So a lazy optimizer that gets a dense gradient
    moves rows that were not looked up.

    Examples:
        To make it an error:

        >>> import warnings
        >>> warnings.simplefilter("error", so.DenseGradientWarning)
    """


def library_paths() -> tuple[str, ...]:
    """Returns the folders of the libraries whose stack frames are not the user's."""
    modules = filter(None, map(sys.modules.get, (*_LIBRARIES, *_OURS)))
    return tuple(path + os.sep for module in modules for path in module.__path__)


@contextlib.contextmanager
def noting_dense_work() -> Iterator[list[bool]]:
    """Yields a list that grows with each `warn_dense` or `note_dense_by_choice`."""
    found: list[bool] = []
    token = _dense_work.set(found)
    try:
        yield found
    finally:
        _dense_work.reset(token)


def note_dense_by_choice() -> None:
    """Records work on a whole table that is intended, and so gets no warning."""
    _dense_work.get([]).append(True)


def warn_dense(message: str) -> None:
    """Issues a `DenseGradientWarning` at the user's line, so module filters apply."""
    _dense_work.get([]).append(True)
    libraries, frame, level = library_paths(), sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(libraries):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, DenseGradientWarning, stacklevel=level)
