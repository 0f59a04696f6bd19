"""The calls of Windows' own that the tests make. It can be imported anywhere."""

import contextlib
import ctypes
import os
import signal
import sys

import pytest

ON_WINDOWS = sys.platform == "win32"
only_on_windows = pytest.mark.skipif(not ON_WINDOWS, reason="needs Windows")
PAGE_NOACCESS, PAGE_READWRITE = 1, 4


def kernel32(name, *arguments):
    """For functions that return zero on failure. Integers and addresses are passed in 64 bits."""
    function = getattr(ctypes.WinDLL("kernel32", use_last_error=True), name)
    function.restype = ctypes.c_void_p
    if not (result := function(*(ctypes.c_int64(x) if type(x) is int else x for x in arguments))):
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def forbid(address, size):
    kernel32("VirtualProtect", address, size, PAGE_NOACCESS, ctypes.byref(ctypes.c_uint32()))


def press_ctrl_c():
    """It reaches all processes of the console, so have one of your own."""
    # A process may inherit that Ctrl-C is ignored.
    kernel32("SetConsoleCtrlHandler", None, 0)
    os.kill(0, signal.CTRL_C_EVENT)


def make_link(path, target):
    """A symbolic link. Windows needs a privilege for one, and wine 8 only pretends."""
    with contextlib.suppress(OSError) if ON_WINDOWS else contextlib.nullcontext():
        os.symlink(target, path)
    if not os.path.islink(path):
        pytest.skip("no symbolic link can be made")
