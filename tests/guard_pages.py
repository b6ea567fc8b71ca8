"""Arrays beside pages that fault, since the sanitizers cannot see generated code."""

import ctypes
import mmap

import numpy as np


def guarded(array, at_the_end):
    """A copy of `array` that touches a page with no access, after or before it."""
    pages = -(-array.nbytes // mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    for page in 0, pages + 1:
        address = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
        assert not ctypes.CDLL(None).mprotect(
            address, ctypes.c_size_t(mmap.PAGESIZE), 0
        )
    start = mmap.PAGESIZE + at_the_end * (pages * mmap.PAGESIZE - array.nbytes)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
