"""The warning for a step that costs a whole table."""

import os
import sys
import warnings

# Work on this many rows is worth a warning.
MANY_ROWS = 1024
_LIBRARIES = ("jax", "optax", "flax", "equinox", "haiku")
_OURS = ("sparse_optax._src", "sparse_optax.nnx")


class DenseGradientWarning(UserWarning):
    """A table that is looked up got a dense gradient.

    The result is right, but each step costs as much as the whole table, and a
    stateful optimizer then moves rows that were not looked up.

    Examples:
        To make it an error:

        >>> import warnings
        >>> warnings.simplefilter("error", so.DenseGradientWarning)
    """


def library_paths() -> tuple[str, ...]:
    """Where the code lies that is not the user's."""
    modules = filter(None, map(sys.modules.get, (*_LIBRARIES, *_OURS)))
    return tuple(path + os.sep for module in modules for path in module.__path__)


def warn_dense(message: str) -> None:
    """Warns from the user's call, so that their filters for a module apply."""
    libraries, frame, level = library_paths(), sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(libraries):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, DenseGradientWarning, stacklevel=level)
