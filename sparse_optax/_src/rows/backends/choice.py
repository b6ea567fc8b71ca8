"""The choice of a back end."""

import os

import jax
from absl import logging

from sparse_optax._src.base.once import once
from sparse_optax._src.rows.backends.native import library
from sparse_optax._src.rows.backends.ptx import launching

# `with forced("xla"):` picks a back end, so that one process can compare back ends.
# "accelerator" makes the CPU run the program that a GPU or TPU would.
forced = jax.make_user_context(None)
_SLOWER = "sparse_optax uses the slower xla back end: %s"


def _has_cpu() -> bool:
    platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
    return not platforms or "cpu" in platforms.split(",")


def _requested() -> str:
    requested = os.environ.get("SPARSE_OPTAX_BACKEND", "")
    if requested not in ("", "native", "ptx", "xla"):
        raise ValueError(
            f"SPARSE_OPTAX_BACKEND is {requested!r}. Set it to 'native', 'ptx' or "
            "'xla', or unset it."
        )
    return requested


@once
def _cpu_backend() -> str:
    if (requested := _requested()) == "xla":
        logging.info("sparse_optax uses the xla back end (SPARSE_OPTAX_BACKEND).")
        return "xla"
    if not _has_cpu():
        return "xla"
    try:
        instruction_set = library.registered().instruction_set
    except library.UnavailableError as reason:
        if requested == "native":
            raise
        logging.warning(_SLOWER, reason)
        return "xla"
    logging.info("sparse_optax uses the native back end (%s).", instruction_set)
    return "native"


@once
def _default_backend() -> str:
    if _requested() == "ptx":
        if not (failure := launching.failure()):
            return "ptx"
        logging.warning("sparse_optax cannot use the ptx back end: %s", failure)
    return _cpu_backend()


def backend() -> str:
    """Returns the back end that is in use: `"native"`, `"ptx"` or `"xla"`.

    `"native"` runs C++ and generated code on the CPU. It is the default if the C++
    kernels were built and load, and code generated with llvmlite can run. `"ptx"` runs
    generated kernels on NVIDIA GPUs, while the CPU keeps its default. Any other device
    uses plain XLA, as all devices do with `"xla"`.

    To choose, set the environment variable `SPARSE_OPTAX_BACKEND` to one of these names
    before the first step. With `native`, it is an error if that back end cannot load.

    Examples:
        >>> so.backend() in ("native", "ptx", "xla")
        True
    """
    default = _default_backend()
    return forced.value or default


def on(platform: str, chosen: str) -> str:
    """Returns the back end for `platform`. Plain JAX off the CPU is "accelerator"."""
    if chosen == "ptx" and platform in launching.LAUNCHERS:
        return "ptx"
    if platform != "cpu":
        return "accelerator"
    return _cpu_backend() if chosen == "ptx" else chosen


def expects_accelerator(chosen: str) -> bool:
    """Guesses the platform while tracing. A wrong guess is slower, but still runs."""
    return chosen in ("accelerator", "ptx") or jax.default_backend() != "cpu"
