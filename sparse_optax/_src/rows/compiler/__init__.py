"""Turning a `Routine` into LLVM IR. Nothing here needs llvmlite, or knows the CPU."""
