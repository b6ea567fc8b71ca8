"""The choice between the native kernels and XLA on the CPU."""

import functools
import os

import jax
from absl import logging

from sparse_optax._src.rows.backends.native import library

# `with forced("xla"):` picks a back end, so that one process can compare back ends.
# "accelerator" makes the CPU run the program that a GPU or TPU would.
forced = jax.make_user_context(None)


def _has_cpu() -> bool:
    platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
    return not platforms or "cpu" in platforms.split(",")


@functools.cache
def _default_backend() -> str:
    requested = os.environ.get("SPARSE_OPTAX_BACKEND", "")
    if requested not in ("", "native", "xla"):
        raise ValueError(
            f"SPARSE_OPTAX_BACKEND is {requested!r}. Set it to 'native' or 'xla', "
            "or unset it."
        )
    if requested == "xla":
        logging.info("sparse_optax uses the xla back end (SPARSE_OPTAX_BACKEND).")
        return "xla"
    if not _has_cpu():
        return "xla"
    try:
        instruction_set = library.registered().instruction_set
    except library.UnavailableError as reason:
        if requested == "native":
            raise
        logging.warning("sparse_optax uses the slower xla back end: %s", reason)
        return "xla"
    logging.info("sparse_optax uses the native back end (%s).", instruction_set)
    return "native"


def backend() -> str:
    """Returns the back end that runs on the CPU: `"native"` or `"xla"`.

    It is `"native"` when the C++ kernels were built and load, and code generated with
    llvmlite can run. GPUs and TPUs always use XLA. Before the first step, set the
    environment variable `SPARSE_OPTAX_BACKEND` to `xla` to do without the kernels, or
    to `native` to make their absence an error.

    Examples:
        >>> so.backend() in ("native", "xla")
        True
    """
    default = _default_backend()
    return forced.value or default


def expects_accelerator(chosen: str) -> bool:
    """Guesses the platform while tracing. A wrong guess is slower, but still runs."""
    return chosen == "accelerator" or jax.default_backend() != "cpu"
