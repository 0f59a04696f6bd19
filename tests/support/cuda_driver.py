"""The CUDA driver through ctypes, for tests that play another library, and the emulator's controls.

Nothing here imports halfops or NumPy, so a fresh process can set up the emulator before them.
"""

import contextlib
import ctypes
import functools
import os
import subprocess
import sys
import textwrap
from ctypes import byref, c_char_p, c_int, c_longlong, c_size_t, c_void_p
from typing import ClassVar

EMULATED = os.environ.get("HALFOPS_TEST_CUDA") == "emulated"
LEGACY_STREAM, PER_THREAD_STREAM = 1, 2
OUT_OF_MEMORY, INVALID_CONTEXT, UNKNOWN_ERROR = 2, 201, 999


@functools.cache
def library():
    return ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    """Calls a driver function. Python integers are passed 64 bits wide."""
    status = getattr(library(), name)(*(c_size_t(a) if type(a) is int else a for a in arguments))
    assert status == 0, f"{name} returned {status}"


def create(name, *arguments):
    """Calls a driver function that gives back a handle through its first argument."""
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle.value


@contextlib.contextmanager
def context(device=0):
    call("cuInit", 0)
    call("cuCtxPushCurrent_v2", create("cuDevicePrimaryCtxRetain", device))
    try:
        yield
    finally:
        create("cuCtxPopCurrent_v2")


class Stream:
    """A stream of a device, by default a new non-blocking one."""

    # The driver may read what is to be copied at any time until the stream gets there.
    _sources: ClassVar[list] = []

    def __init__(self, handle=None, *, blocking=False, device=0):
        self.device = device
        with context(device):
            self.handle = handle or create("cuStreamCreate", int(not blocking))

    def _call(self, name, *arguments):
        with context(self.device):
            call(name, *arguments)

    def write(self, address, data):
        """Queues a copy of bytes to the device."""
        self._sources.append(data)
        self._call("cuMemcpyHtoDAsync_v2", address, data, len(data), self.handle)

    def read(self, address, size):
        """Device bytes, once this stream's work is done."""
        data = ctypes.create_string_buffer(size)
        self._call("cuMemcpyDtoHAsync_v2", data, address, size, self.handle)
        self._call("cuStreamSynchronize", self.handle)
        return data.raw

    def wait_for(self, other):
        with context(other.device):
            event = create("cuEventCreate", 2)
            call("cuEventRecord", event, other.handle)
        self._call("cuStreamWaitEvent", self.handle, event, 0)

    @contextlib.contextmanager
    def capture(self):
        """Captures a graph in the global mode, as PyTorch does. Fails if anything spoils it."""
        call("cuThreadExchangeStreamCaptureMode", byref(c_int(0)))
        self._call("cuStreamBeginCapture_v2", self.handle, 0)
        try:
            yield
        finally:
            self._call("cuStreamEndCapture", self.handle, byref(c_void_p()))


class Emulator:
    """`emulator[name]` is a setting, a counter, or the number of calls to a driver function.

    Settings: devices, driver_version, memory_bytes, memory_pools, multiprocessors, skip_launches,
    survey (see traffic.py), and schedule, which picks the next launch's order of blocks and
    threads. Counters: device_allocations, pinned_allocations, allocated_bytes, pool_growths and
    context_depth.
    """

    def __getitem__(self, name):
        return ctypes.CFUNCTYPE(c_longlong, c_char_p)(("emulator_get", library()))(name.encode())

    def __setitem__(self, name, value):
        library().emulator_set(name.encode(), c_longlong(value))

    @contextlib.contextmanager
    def setting(self, name, value):
        previous, self[name] = self[name], value
        try:
            yield
        finally:
            self[name] = previous

    @contextlib.contextmanager
    def failing(self, function, nth=1, status=UNKNOWN_ERROR):
        """Makes the nth call of a driver function from now return `status`."""
        library().emulator_fail(function.encode(), c_longlong(nth), c_int(status))
        try:
            yield
        finally:
            library().emulator_fail(function.encode(), c_longlong(0), c_int(0))


emulator = Emulator()


def run_fresh(code, **environment):
    """Runs code in a new interpreter that can import the tests' modules."""
    support = os.path.dirname(__file__)
    folders = [os.environ.get("PYTHONPATH"), support, os.path.join(support, os.pardir, "gpu")]
    path = os.pathsep.join(filter(None, folders))
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={**os.environ, "PYTHONPATH": path, **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )
