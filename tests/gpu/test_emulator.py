"""The emulator catches the mistakes that it is there to catch."""

import ctypes

import pytest

from cuda_driver import (
    AMD,
    EMULATED,
    EMULATED_WARP,
    INVALID_CONTEXT,
    LEGACY_STREAM,
    Stream,
    context,
    emulator,
    library,
    run_fresh,
    status_of,
)
from specimens import allocate, launch

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not EMULATED, reason="tests the emulator")]

POISON = b"\xff" * 4


@pytest.mark.parametrize(
    ("kernel", "report"),
    [
        ("specimen_copy", "heap-buffer-overflow"),
        ("specimen_vector_load", "misaligned address"),
        ("specimen_shared_overflow", "global-buffer-overflow"),
        ("specimen_divergent_barrier", "is at the barrier"),
        ("specimen_divergent_shuffle", "is at the shuffle"),
    ],
)
def test_flaw_ends_the_process(kernel, report):
    launch(kernel, 301)
    result = run_fresh(f"from specimens import launch; launch({kernel!r}, 301, True)")
    assert result.returncode != 0
    assert report in result.stderr


def test_host_cannot_read_device_memory():
    result = run_fresh("from specimens import *; ctypes.string_at(allocate(64), 64)")
    assert "use-after-poison" in result.stderr


def test_missing_barrier_gives_a_wrong_sum():
    expected = [sum(range(256)), sum(range(256, 512))]
    assert all(launch("specimen_sum")[:2] == expected for _ in range(9))
    assert any(launch("specimen_sum", flawed=True)[:2] != expected for _ in range(3))


def test_order_of_blocks_and_threads_varies():
    last = {divmod(launch("specimen_last_thread", 1024)[0], 256) for _ in range(9)}
    assert last > {(0, 0), (0, 255), (3, 0), (3, 255)}


def test_work_is_run_only_when_waited_for():
    address, writer, reader = allocate(4), Stream(), Stream()
    writer.write(address, b"done")
    assert reader.read(address, 4) == POISON
    assert Stream(LEGACY_STREAM).read(address, 4) == POISON
    reader.wait_for(writer)
    assert reader.read(address, 4) == b"done"


def test_legacy_and_blocking_streams_wait_for_each_other():
    address, legacy, blocking = allocate(4), Stream(LEGACY_STREAM), Stream(blocking=True)
    for writer, reader, data in (legacy, blocking, b"this"), (blocking, legacy, b"that"):
        writer.write(address, data)
        assert reader.read(address, 4) == data


def test_pageable_memory_is_read_when_the_stream_gets_there():
    address, stream, source = allocate(4), Stream(), ctypes.create_string_buffer(b"soon", 4)
    stream.write(address, source)
    source.raw = b"late"
    assert stream.read(address, 4) == b"late"


@pytest.mark.parametrize(
    ("blocking", "spoil"),
    [
        (False, lambda: status_of("cuCtxSynchronize")),
        (False, lambda: status_of("cuMemAlloc", ctypes.byref(ctypes.c_void_p()), 4)),
        (True, lambda: status_of("cuEventRecord", None, LEGACY_STREAM)),
    ],
    ids=["waiting", "allocating", "the legacy stream"],
)
def test_capture_is_invalidated(blocking, spoil):
    stream = Stream(blocking=blocking)
    with stream.capture():
        pass
    with pytest.raises(AssertionError, match="returned 901"), stream.capture(), context():
        spoil()


@pytest.mark.skipif(AMD, reason="every thread has a device")
def test_call_without_a_context_is_refused():
    assert status_of("cuStreamSynchronize", Stream().handle) == INVALID_CONTEXT


@pytest.mark.skipif(not AMD, reason="tests HIP's ways")
def test_hip_has_none_of_cudas_names_and_keeps_an_error():
    assert not hasattr(library(), "cuInit")
    with context():
        assert status_of("cuStreamSynchronize", 1) != 0
        assert status_of("cuStreamSynchronize", 0) == 0
        assert [bool(status_of("hipGetLastError")) for _ in range(2)] == [True, False]


def test_shuffle_reaches_a_whole_warp():
    assert launch("specimen_last_lane", 256) == [n | (EMULATED_WARP - 1) for n in range(256)]


def test_only_the_chosen_call_fails():
    with emulator.failing("cuInit", 2, status=7):
        assert [status_of("cuInit", 0) for _ in range(3)] == [0, 7, 0]
