"""Runs a GPU kernel's own IR on the CPU, as the launcher of the back end "ptx".

Each launch runs twice, with its threads in other orders and the guard pages at the
other end of each array. So a race gives an error, and a stray access a crash.
"""

import ctypes
import functools
import itertools
import pathlib
import re
import shutil
import subprocess
import sys
import tempfile

import numpy as np

from guard_pages import guarded
from sparse_optax._src.base import jax_internals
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


@functools.cache
def _warps():
    source = pathlib.Path(__file__).parent / "native" / "warps.c"
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-O2", "-shared", "-fPIC", source, "-o", f"{folder}/warps.so"]
        subprocess.run(command, check=True)
        library = ctypes.CDLL(f"{folder}/warps.so")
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
    size = int(lanes or 1) * (2 if element in ("half", "i16") else 4)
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


def _launch(kernel, num_blocks, operands, types, aliases):
    _compiled(kernel)  # now, since XLA may run two callbacks at once

    def on_host(_, results, *operands):
        found = run(kernel, num_blocks, list(map(np.asarray, operands)), types, aliases)
        for result, x in zip(results, found, strict=True):
            np.asarray(result)[...] = x

    call = jax_internals.buffer_callback(on_host, types, input_output_aliases=aliases)
    return call(*operands)


def install():
    """Returns `["ptx"]` if that back end can run here, and else `[]`."""
    can_emulate = sys.platform == "linux" and shutil.which("cc")
    if not (can_emulate and machine_code.host().converts_float16):
        return []
    launching.LAUNCHERS["cpu"] = _launch
    return ["ptx"]
