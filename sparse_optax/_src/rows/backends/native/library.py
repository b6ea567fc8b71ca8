"""Finding the compiled kernels and handing them to XLA."""

import ctypes
import hashlib
import importlib.util
import os
import pathlib
from typing import NamedTuple

import jax

from sparse_optax._src.base.once import once
from sparse_optax._src.rows.backends.native import machine_code

_SOURCES = pathlib.Path(__file__).parent
_HANDLERS = ("step", "read", "gather", "scatter", "find", "insert")
_CURE = "Reinstall sparse_optax where a C++17 compiler (GCC or Clang) is on the PATH."


class UnavailableError(RuntimeError):
    """The native kernels cannot be used; the message says why."""


def _source_hash() -> str | None:
    """Hashes the C++ as `CMakeLists.txt` does. Returns None in a wheel (no C++)."""
    sha256 = lambda data: hashlib.sha256(data).hexdigest()
    sources = sorted(x for x in _SOURCES.iterdir() if x.suffix in (".cc", ".h"))
    hashes = "".join(sha256(path.read_bytes()) for path in sources)
    return sha256(hashes.encode()) if sources else None


def _wants_huge_pages() -> bool:
    setting = os.environ.get("SPARSE_OPTAX_HUGE_PAGES", "")
    if setting not in ("", "0", "1"):
        raise ValueError(
            f"SPARSE_OPTAX_HUGE_PAGES is {setting!r}. Set it to 0 or 1, or unset it."
        )
    return setting != "0"


def _text(library: ctypes.CDLL, name: str) -> str:
    function = library[f"sparse_optax_{name}"]
    function.restype = ctypes.c_char_p
    return function().decode()


def target(handler: str) -> str:
    """Returns the name under which XLA knows a handler of `handlers.cc`.

    If a process loads a serialized step before it has registered the handlers, XLA's
    error quotes only this name. So the name itself tells the user what to do.
    """
    return f"sparse_optax_{handler} (to load it, call sparse_optax.backend)"


class Library(NamedTuple):
    instruction_set: str
    code: machine_code.CodeCache


@once
def registered() -> Library:
    """Registers the kernels with XLA, the first time that it is called."""
    # The library sits outside the package, so that a checkout in the working
    # directory, which shadows the installed package, still finds it.
    spec = importlib.util.find_spec("_sparse_optax_kernels")
    if spec is None or spec.origin is None:
        raise UnavailableError(f"its native kernels were not built. {_CURE}")
    try:
        library = ctypes.CDLL(spec.origin)
        if _source_hash() not in (None, build := _text(library, "source_hash")):
            raise RuntimeError(f"they were built from other sources than {_SOURCES}")
        # Start the CPU client, or XLA would defer a registration error until it starts.
        jax.devices("cpu")
        for name in _HANDLERS:
            handler = jax.ffi.pycapsule(library[f"sparse_optax_{name}"])
            jax.ffi.register_ffi_target(target(name), handler)
    except (AttributeError, OSError, RuntimeError) as error:
        message = f"the kernels in {spec.origin} do not load ({error}). {_CURE}"
        raise UnavailableError(message) from error
    try:
        code = machine_code.CodeCache(library, build)
    except (ImportError, OSError) as error:
        message = f"generated code cannot run ({error}). It needs llvmlite, on a system"
        raise UnavailableError(f"{message} that allows such code.") from error
    library.sparse_optax_use_huge_pages(ctypes.c_bool(_wants_huge_pages()))
    return Library(_text(library, "instruction_set"), code)
