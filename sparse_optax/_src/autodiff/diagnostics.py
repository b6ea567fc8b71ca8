"""What the user is told when a table's gradient turns dense."""

import os
import sys
import warnings

from sparse_optax._src import jax_internals
from sparse_optax._src.jax_internals import Eqn

_LIBRARIES = ("jax", "optax", "flax", "equinox", "haiku", "sparse_optax._src")


class DenseGradientWarning(UserWarning):
    """A table that is looked up got a dense gradient.

    The result is right, but each step costs as much as the whole table, and a
    stateful optimizer then moves rows that were not looked up.

    Examples:
        To make it an error:

        >>> import warnings
        >>> warnings.simplefilter("error", so.DenseGradientWarning)
    """


def _library_paths() -> tuple[str, ...]:
    modules = filter(None, map(sys.modules.get, _LIBRARIES))
    paths = [path + os.sep for module in modules for path in module.__path__]
    nnx = sys.modules.get("sparse_optax.nnx")
    return (*paths, str(nnx.__file__)) if nnx else tuple(paths)


def user_line(eqn: Eqn) -> str:
    """The innermost line of the user's own code that led to `eqn`."""
    libraries = _library_paths()
    frames = (
        f for f in jax_internals.stack_of(eqn) if f and not f.startswith(libraries)
    )
    return next(frames, "an unknown line")


def warn_dense(message: str) -> None:
    """Warns from the user's call, so that their filters for a module apply."""
    libraries, frame, level = _library_paths(), sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(libraries):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, DenseGradientWarning, stacklevel=level)
