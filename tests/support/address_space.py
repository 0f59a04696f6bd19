"""Arrays in unusual places: beside unmapped pages, and larger than the memory behind them."""

import ctypes
import mmap
import os
import weakref

import numpy as np

from win32 import ON_WINDOWS, PAGE_NOACCESS, PAGE_READWRITE, forbid, kernel32

PROT_NONE, MAP_FIXED = 0, 0x10
MEM_COMMIT, MEM_RESERVE, MEM_RELEASE, FILE_MAP_WRITE = 0x1000, 0x2000, 0x8000, 2


def _check(failed):
    if failed:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _at(address, size):
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


def _anonymous(size):
    if ON_WINDOWS:
        address = kernel32("VirtualAlloc", None, size, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE)
        memory = _at(address, size)
        weakref.finalize(memory, kernel32, "VirtualFree", address, 0, MEM_RELEASE)
        return memory
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), np.uint8)


def between_guard_pages(size):
    """`size` bytes, a whole number of pages. Touching a byte before or after them is a fault."""
    memory, page = _anonymous(size + 2 * mmap.PAGESIZE), mmap.PAGESIZE
    for guard in (memory.ctypes.data, memory[-page:].ctypes.data):
        if ON_WINDOWS:
            forbid(guard, page)
        else:
            protect = ctypes.CDLL(None, use_errno=True).mprotect
            _check(protect(ctypes.c_void_p(guard), ctypes.c_size_t(page), PROT_NONE))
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


def _aliased_on_windows(size, window):
    """A view cannot be mapped over other memory, so the addresses are found and given up first."""
    start = kernel32("VirtualAlloc", None, size, MEM_RESERVE, PAGE_NOACCESS)
    section = kernel32("CreateFileMappingW", -1, None, PAGE_READWRITE, 0, window, None)
    views = range(start, start + size - size % window, window)
    kernel32("VirtualFree", start, 0, MEM_RELEASE)
    for address in views:
        kernel32("MapViewOfFileEx", section, FILE_MAP_WRITE, 0, 0, window, address)
    if size % window:
        kernel32(
            "VirtualAlloc", views.stop, size % window, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE
        )
    return _at(start, size)


def mostly_aliased(length, dtype, window=1 << 22):
    """Contiguous zeros that cost little memory: all whole windows of bytes are the same pages.

    What is left over at the end is memory of its own. Linux and Windows only.
    """
    if ON_WINDOWS:
        return _aliased_on_windows(length * np.dtype(dtype).itemsize, window).view(dtype)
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
