"""Finding the compiled kernels and handing them to XLA."""

import ctypes
import importlib.util

import jax

# Changes with the operands of any handler; `handlers.cc` has its twin.
_INTERFACE_VERSION = 1
_HANDLERS = ("step", "gather", "scatter", "pool")
_CURE = "Reinstall sparse_optax where a C++17 compiler (GCC or Clang) is on the PATH."


class UnavailableError(RuntimeError):
    """The native kernels cannot be used; the message says why."""


def register() -> str:
    """Registers the kernels with XLA, and returns the instruction set they use."""
    # The library sits outside the package, so that a checkout in the working
    # directory, which shadows the installed package, still finds it.
    spec = importlib.util.find_spec("_sparse_optax_kernels")
    if spec is None or spec.origin is None:
        raise UnavailableError(f"its native kernels were not built. {_CURE}")
    try:
        library = ctypes.CDLL(spec.origin)
        if library.sparse_optax_interface_version() != _INTERFACE_VERSION:
            raise RuntimeError("they belong to another version of sparse_optax")
        # Until the CPU client exists, XLA would defer a refusal and raise it there.
        jax.devices("cpu")
        for name in _HANDLERS:
            target = f"sparse_optax_{name}"
            jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(library[target]))
    except (OSError, RuntimeError) as error:
        message = f"the kernels in {spec.origin} do not load ({error}). {_CURE}"
        raise UnavailableError(message) from error
    library.sparse_optax_instruction_set.restype = ctypes.c_char_p
    return library.sparse_optax_instruction_set().decode()
