"""Compiling routines for this CPU with llvmlite, and keeping the code for the C++.

Each kernel call holds its routine's IR, so it can run in any process. The C++ calls
back to have the IR compiled if it lacks the machine code: after a serialized step is
loaded, or after the code was dropped to make room for newer routines.
"""

import base64
import contextlib
import ctypes
import functools
import hashlib
import os
import threading
import zlib
from typing import Any, NamedTuple

from sparse_optax._src.rows.backends import llvm
from sparse_optax._src.rows.compiler import cpu_loop

# How many routines stay loaded. Each takes some tens of kilobytes.
CAPACITY = 512
_KEY_LENGTH = 32  # as in `code_cache.h`
_Loader = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_size_t)


class Target(NamedTuple):
    """A CPU, in LLVM's names."""

    triple: str
    cpu: str
    features: str = ""

    @property
    def converts_float16(self) -> bool:
        """Whether the CPU converts float16 itself. If not, LLVM calls a library."""
        return self.triple.startswith(("aarch64", "arm64")) or "+f16c" in self.features

    @property
    def lanes(self) -> int:
        """How many floats to work on at once. A 4-lane CPU uses two vectors for 8."""
        return 16 if "+avx512f" in self.features else 8


@functools.cache
def host() -> Target:
    binding, features = llvm.binding(), ""
    # On some systems LLVM can name the CPU, but raises when asked for its features.
    with contextlib.suppress(RuntimeError):
        features = binding.get_host_cpu_features().flatten()
    return Target(binding.get_process_triple(), binding.get_host_cpu_name(), features)


def _machine(target: Target) -> Any:
    own = llvm.binding().Target.from_triple(target.triple)
    return own.create_target_machine(
        target.cpu, target.features, reloc="pic", codemodel="small", jit=True
    )


_compiling_machine = functools.cache(_machine)


def object_code(text: str, target: Target) -> bytes:
    """Compiles LLVM IR to an object file. Our IR needs no optimization passes."""
    machine = _compiling_machine(target)
    with llvm.parsed(text, machine) as module:
        return machine.emit_object(module)


class Loaded:
    """Machine code, which can be called at `address` while this object lives."""

    def __init__(self, text: str, target: Target) -> None:
        binding = llvm.binding()
        # `use_lmm` keeps the code close enough to its constants to address them. It
        # leaves no room for links to other libraries, so a routine must call none.
        self._engine = binding.create_mcjit_compiler(
            binding.parse_assembly(""), _machine(target), use_lmm=True
        )
        self._engine.add_object_file(
            binding.ObjectFileRef.from_data(object_code(text, target))
        )
        self._engine.finalize_object()
        self.address = self._engine.get_function_address(cpu_loop.NAME)


class CodeCache:
    """Owns the generated machine code, which the C++ finds through `code_cache.h`.

    Raises:
        ImportError: If llvmlite is missing.
        OSError: If llvmlite does not load, or the system forbids generated code.
    """

    def __init__(self, library: ctypes.CDLL, build: str) -> None:
        llvm.binding().check_jit_execution()
        self._library, self._build = library, build
        self._loaded: dict[int, Loaded] = {}
        self._lock = threading.Lock()
        # Hold the lock over a fork, or the child could inherit it locked for ever.
        release = self._lock.release
        os.register_at_fork(
            before=self._lock.acquire, after_in_parent=release, after_in_child=release
        )
        library.sparse_optax_drop_code.restype = ctypes.c_void_p
        library.sparse_optax_has_code.restype = ctypes.c_bool
        self._loader = _Loader(lambda *text: self._load(ctypes.string_at(*text)))
        library.sparse_optax_set_loader(self._loader)

    def __len__(self) -> int:
        return len(self._loaded)

    def _key(self, payload: bytes) -> bytes:
        """Hashes the IR with the C++ sources' hash, so other builds' IR is refused."""
        digest = hashlib.sha256(self._build.encode() + payload).hexdigest()
        return digest[:_KEY_LENGTH].encode()

    def packed(self, text: str) -> str:
        """Compiles the IR `text`. Returns its key and its compressed form, joined."""
        payload = base64.b64encode(zlib.compress(text.encode()))
        self._load(packed := self._key(payload) + payload)
        return packed.decode()

    def _load(self, packed: bytes) -> bool:
        """Loads the code if needed. Returns False if it was made for different C++."""
        key, payload = packed[:_KEY_LENGTH], packed[_KEY_LENGTH:]
        if key != self._key(payload):
            return False
        with self._lock:
            if not self._library.sparse_optax_has_code(key):
                while len(self) >= CAPACITY and (
                    idle := self._library.sparse_optax_drop_code()
                ):
                    del self._loaded[idle]
                code = Loaded(
                    zlib.decompress(base64.b64decode(payload)).decode(), host()
                )
                self._loaded[code.address] = code
                self._library.sparse_optax_add_code(key, ctypes.c_void_p(code.address))
        return True
