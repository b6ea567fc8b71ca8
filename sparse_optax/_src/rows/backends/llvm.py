"""LLVM, through llvmlite, which is slow to import and so is imported at first use."""

import contextlib
import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Any


@functools.cache
def binding() -> ModuleType:
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


@contextlib.contextmanager
def parsed(text: str, machine: Any) -> Iterator[Any]:
    llvm = binding()
    # An LLVM context never frees its constants, so each module gets its own context.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        yield module
