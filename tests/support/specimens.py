"""Launches the kernels of tests/emulator/specimens.cu, without halfops."""

import array
import ctypes
import struct

from cuda_driver import AMD, LEGACY_STREAM, Stream, call, context, create


@context()
def allocate(size):
    """Device memory, ready for any stream."""
    pool = create("cuMemPoolCreate", struct.pack("4i72x", 1, 0, 1, 0))
    address = create("cuMemAllocFromPoolAsync", size, pool, LEGACY_STREAM)
    call("cuStreamSynchronize", LEGACY_STREAM)
    return address


@context()
def enqueue(name, source, target, count, flawed):
    """Queues a specimen with a thread for each of `count` words."""
    function = create("cuModuleGetFunction", create("cuModuleLoadData", b"-"), name.encode())
    parameters, length = (ctypes.c_uint64 * 4)(source, target, count, flawed), ctypes.c_size_t(32)
    end = 3 if AMD else 0
    extra = (ctypes.c_void_p * 5)(1, ctypes.addressof(parameters), 2, ctypes.addressof(length), end)
    call("cuLaunchKernel", function, -(-count // 256), 1, 1, 256, 1, 1, 0, LEGACY_STREAM, 0, extra)


@context()
def launch(name, count=512, flawed=False):
    """Runs a specimen on the words 0 to count - 1, and returns as many words of output."""
    stream, size = Stream(LEGACY_STREAM), 4 * count
    source, target = allocate(size), allocate(size)
    stream.write(source, array.array("I", range(count)).tobytes())
    enqueue(name, source, target, count, flawed)
    words = array.array("I", stream.read(target, size)).tolist()
    for address in source, target:
        call("cuMemFreeAsync", address, LEGACY_STREAM)
    return words
