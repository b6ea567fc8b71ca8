"""Runs a GPU kernel's own IR on the CPU, as the launcher of the back end "ptx".

Each launch runs twice, with its threads in other orders and the guard pages at the
other end of each array. So a race gives an error, and a stray access a crash.
"""

import ctypes
import functools
import hashlib
import itertools
import pathlib
import re
import shutil
import subprocess
import sys
import tempfile

import jax
import numpy as np

from guard_pages import guarded
from sparse_optax._src.base.once import once
from sparse_optax._src.rows.backends.native import machine_code
from sparse_optax._src.rows.backends.ptx import launching
from sparse_optax._src.rows.compiler import cpu_loop
from sparse_optax._src.rows.compiler.team import THREADS_PER_BLOCK

# What the kernels ask of a GPU, and the function of `warps.c` that stands in.
_INTRINSICS = {
    "read.ptx.sreg.tid.x": "thread_index",
    "read.ptx.sreg.ctaid.x": "block_index",
    "shfl.sync.bfly.f32": "shuffle",
    "bar.warp.sync": "wait_for",
}


def _built(name, compiler):
    source = pathlib.Path(__file__).parent / "native" / name
    with tempfile.TemporaryDirectory() as folder:
        options = "-O2", "-shared", "-fPIC", "-w", f"-I{jax.ffi.include_dir()}"
        subprocess.run([compiler, *options, source, "-o", f"{folder}/x.so"], check=True)
        return ctypes.CDLL(f"{folder}/x.so")


@once
def _warps():
    library = _built("warps.c", "cc")
    library.launch.restype = ctypes.c_char_p
    return library


def _call_by_address(match):
    result, name, arguments = match.groups()
    types = ", ".join(x.split()[0] for x in arguments.split(", ") if x)
    address = ctypes.cast(_warps()[_INTRINSICS[name]], ctypes.c_void_p).value
    return f"call {result} inttoptr (i64 {address} to {result} ({types})*)({arguments})"


def _checked_alignment(match):
    """A GPU faults at an address that is not a multiple of the size of the access."""
    pointer, lanes, element = match.groups()
    size = int(lanes or 1) * {"i8": 1, "half": 2, "i16": 2}.get(element, 4)
    address = ctypes.cast(_warps().check_alignment, ctypes.c_void_p).value
    check = f"inttoptr (i64 {address} to void (i8*, i32)*)(i8* {pointer}, i32 {size})"
    return f"call void {check}\n{match[0]}"


@functools.lru_cache(64)
def _compiled(kernel):
    """The kernel as a function of a list of addresses."""
    text = re.sub(r"^declare .*nvvm.*$", "", kernel.text, flags=re.M)
    text = re.sub(r"call (\w+) @llvm\.nvvm\.([\w.]+)\((.*)\)", _call_by_address, text)
    access = r"%\w+ = bitcast i8\* (%\w+) to (?:<(\d) x )?(\w+)>?\*"
    text = re.sub(access, _checked_alignment, text)
    loads = "".join(
        f"%at_{name} = getelementptr i8*, i8** %addresses, i64 {i}\n"
        f"%{name} = load i8*, i8** %at_{name}\n"
        for i, name in enumerate(kernel.arrays)
    )
    header = f"define void @{cpu_loop.NAME}(i8** %addresses) {{\nentry:\n{loads}"
    text = header + text.partition("entry:\n")[2]
    return machine_code.Loaded(text, machine_code.host())


def _run_once(kernel, num_blocks, operands, types, aliases, seed):
    at_the_end = bool(seed % 2)
    inputs = [guarded(np.asarray(x), at_the_end) for x in operands]
    # A result starts as rubbish, which shows wherever a kernel reads what none wrote.
    rubbish = lambda x: np.full(x.size * x.dtype.itemsize, 255, np.uint8).view(x.dtype)
    results = [guarded(rubbish(x).reshape(x.shape), at_the_end) for x in types]
    for operand, result in aliases.items():
        results[result] = inputs[operand]
    addresses = np.uint64([x.ctypes.data for x in (*inputs, *results)])
    code = _compiled(kernel)
    pointers = map(ctypes.c_void_p, (code.address, addresses.ctypes.data))
    fault = _warps().launch(*pointers, num_blocks, THREADS_PER_BLOCK, seed)
    assert not fault, fault
    for i, (before, after) in enumerate(zip(operands, inputs, strict=True)):
        is_kept = i in aliases or np.asarray(before).tobytes() == after.tobytes()
        assert is_kept, f"the kernel wrote to {kernel.arrays[i]}"
    return [x.copy() for x in results]


_seeds = itertools.count(0, 2)


def run(kernel, num_blocks, operands, types, aliases):
    """Returns the results of a launch on NumPy arrays."""
    seed = next(_seeds)
    one, other = (
        _run_once(kernel, num_blocks, operands, types, aliases, seed + i)
        for i in (0, 1)
    )
    is_same = [a.tobytes() == b.tobytes() for a, b in zip(one, other, strict=True)]
    assert all(is_same), "the results depend on the order of the threads"
    return one


_launches, _errors = {}, []


def _at(address, like):
    memory = (ctypes.c_char * (like.size * like.dtype.itemsize)).from_address(address)
    return np.frombuffer(memory, like.dtype).reshape(like.shape)


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64, ctypes.POINTER(ctypes.c_void_p))
def _on_call(key, addresses):
    try:
        kernel, num_blocks, operands, types, aliases = _launches[key]
        arrays = [_at(addresses[i], x) for i, x in enumerate((*operands, *types))]
        found = run(kernel, num_blocks, arrays[: len(operands)], types, aliases)
        for result, x in zip(arrays[len(operands) :], found, strict=True):
            result[...] = x
    except Exception as error:
        _errors.append(ctypes.create_string_buffer(repr(error).encode()))
        return ctypes.addressof(_errors[-1])


@once
def _target():
    library = _built("call_python.cc", "c++")
    library.set_callback(_on_call)
    jax.ffi.register_ffi_target("emulated_gpu", jax.ffi.pycapsule(library.call_python))
    return "emulated_gpu"


def _launch(kernel, num_blocks, operands, types, aliases):
    launch = kernel, num_blocks, list(map(jax.typeof, operands)), types, aliases
    # The key is the same in each process, so that JAX's persistent cache can serve.
    key = int(hashlib.sha256(repr(launch).encode()).hexdigest()[:15], 16)
    _launches[key] = launch
    call = jax.ffi.ffi_call(_target(), types, input_output_aliases=aliases)
    return call(*operands, key=np.int64(key))


def install():
    """Returns `["ptx"]` if that back end can run here, and else `[]`."""
    can_emulate = sys.platform == "linux" and shutil.which("c++")
    if not (can_emulate and machine_code.host().converts_float16):
        return []
    launching.LAUNCHERS["cpu"] = _launch
    return ["ptx"]
