"""Arrays in unusual places: beside unmapped pages, and larger than the memory behind them."""

import ctypes
import mmap
import os

import numpy as np

PROT_NONE, MAP_FIXED = 0, 0x10


def _check(failed):
    if failed:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _anonymous(size):
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), np.uint8)


def between_guard_pages(size):
    """`size` bytes, a whole number of pages. Touching a byte before or after them is a fault."""
    memory, page = _anonymous(size + 2 * mmap.PAGESIZE), mmap.PAGESIZE
    protect = ctypes.CDLL(None, use_errno=True).mprotect
    for guard in (memory[:page], memory[-page:]):
        _check(protect(ctypes.c_void_p(guard.ctypes.data), ctypes.c_size_t(page), PROT_NONE))
    return memory[page:-page]


def copy_into(memory, x, where, step, odd):
    """A copy of `x` at the "start", "middle" or "end" of `memory`, `step` elements apart.

    With `odd` it is moved one byte inwards, to an odd address.
    """
    span = ((x.size - 1) * abs(step) + 1) * x.itemsize
    start = {"start": odd, "middle": 4096 + odd, "end": memory.size - span - odd}[where]
    view = memory[start : start + span].view(x.dtype)[::step].reshape(x.shape)
    raw = f"V{x.itemsize}"
    view.view(raw)[...] = x.view(raw)
    return view


def mostly_aliased(length, dtype, window=1 << 22):
    """Contiguous zeros that cost little memory: all whole windows of bytes are the same pages.

    What is left over at the end is memory of its own. Linux only.
    """
    memory = _anonymous(length * np.dtype(dtype).itemsize)
    map_at = ctypes.CDLL(None, use_errno=True).mmap
    map_at.restype = ctypes.c_void_p
    map_at.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    flags = mmap.MAP_SHARED | mmap.MAP_POPULATE | MAP_FIXED
    with open(os.memfd_create("window"), "wb") as file:
        file.truncate(window)
        for index in range(memory.size // window):
            address = memory.ctypes.data + index * window
            access = mmap.PROT_READ | mmap.PROT_WRITE
            _check(map_at(address, window, access, flags, file.fileno(), 0) != address)
    return memory.view(dtype)
