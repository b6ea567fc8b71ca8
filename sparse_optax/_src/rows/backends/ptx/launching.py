"""Compiling a kernel to PTX, and having XLA launch it.

The custom call that launches PTX is not a stable interface, so `failure` tests it.
"""

import functools
import threading
from collections.abc import Sequence

import jax
import numpy as np

from sparse_optax._src.base import jax_internals
from sparse_optax._src.rows.backends import llvm
from sparse_optax._src.rows.compiler import team
from sparse_optax._src.rows.compiler.team import THREADS_PER_BLOCK, Kernel

_TARGET = "__gpu$xla.gpu.ptx"
# The kernels target Volta (sm_70), the first GPU on which the threads of a warp run
# independently. Newer GPUs can run the same PTX.
_OLDEST_CARD, _PTX_VERSION = "sm_70", "+ptx63"
_compiling = threading.Lock()


@functools.lru_cache(256)
def ptx_of(kernel: Kernel) -> str:
    with _compiling:
        target = llvm.binding().Target.from_triple("nvptx64-nvidia-cuda")
        machine = target.create_target_machine(_OLDEST_CARD, _PTX_VERSION)
        with llvm.parsed(kernel.text, machine) as module:
            return machine.emit_assembly(module)


def _launch(
    kernel: Kernel,
    num_blocks: int,
    operands: Sequence[jax.typing.ArrayLike],
    results: Sequence[jax.ShapeDtypeStruct],
    aliases: dict[int, int],
) -> Sequence[jax.Array]:
    """Runs `kernel`, which takes the addresses of the operands and then the results."""
    text = ptx_of(kernel).replace("\n", "\\n").replace("\t", " ").replace('"', '\\"')
    numbers = dict(grid_x=num_blocks, grid_y=1, grid_z=1, shared_mem_bytes=0)
    numbers |= dict(block_x=THREADS_PER_BLOCK, block_y=1, block_z=1)
    strings = dict(name=kernel.name, kernel_type="ptx", kernel_data=text)
    fields = [f'{name} = "{x}"' for name, x in strings.items()]
    fields += [f"{name} = {x} : i32" for name, x in numbers.items()]
    return jax.ffi.ffi_call(
        _TARGET,
        results,
        input_output_aliases=aliases,
        custom_call_api_version=2,
        legacy_backend_config=f"{{{', '.join(fields)}}}",
    )(*operands)


# How each platform runs a kernel. The tests add an emulator for the CPU.
LAUNCHERS = {"cuda": _launch}


def failure(platform: str = "cuda") -> str | None:
    """Tries a small kernel on the first card. Returns what went wrong, if anything."""
    own, dtype = team.Team(1), np.dtype(np.int32)
    doubled = own.f.binary(
        "add", own.number, own.load(own.array("old"), dtype, own.number)
    )
    own.store(doubled, own.array("new"), dtype, own.number)
    kernel = own.kernel("trial", ["old", "new"])
    numbers = np.arange(2 * THREADS_PER_BLOCK, dtype=dtype)
    types = [jax.ShapeDtypeStruct(numbers.shape, dtype)]
    try:
        card = jax.local_devices(backend=platform)[0]
        with jax_internals.outside_traces(), jax.set_mesh(None), jax.disable_jit(False):
            run = jax.jit(
                lambda old: LAUNCHERS[platform](kernel, 2, [old], types, {0: 0})[0]
            )
            found = np.asarray(run(jax.device_put(numbers, card)))
    except (ImportError, OSError, RuntimeError) as error:
        return str(error)
    return (
        None if (found == 2 * numbers).all() else "a trial kernel gave a wrong result"
    )
