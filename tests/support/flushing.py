"""The mode that a library built with -ffast-math leaves a thread in."""

import contextlib
import ctypes
import platform
import sys

import numpy as np

from oracles import peer

# The word of Linux's fenv_t that is MXCSR or FPCR, and its bits that flush inputs and results.
FLUSH_BITS = {"x86_64": (7, 1 << 15 | 1 << 6), "aarch64": (0, 1 << 24)}


def _set_flushing(on):
    if sys.platform != "linux":
        assert peer("torch").set_flush_denormal(on)
        return
    process, environment = ctypes.CDLL(None), (ctypes.c_uint32 * 8)()
    word, bits = FLUSH_BITS[platform.machine()]
    assert process.fegetenv(environment) == 0
    environment[word] = environment[word] | bits if on else environment[word] & ~bits
    assert process.fesetenv(environment) == 0


def is_flushing():
    with np.errstate(under="ignore"):
        return (np.float32(2e-38) / np.float32(4)).tobytes() == bytes(4)


@contextlib.contextmanager
def flushing_subnormals():
    """The body runs with subnormals taken for zeros, and must leave the mode so."""
    _set_flushing(True)
    try:
        assert is_flushing()
        yield
        assert is_flushing()
    finally:
        _set_flushing(False)
