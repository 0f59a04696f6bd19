"""DeviceArray, and exchange with stand-ins for other libraries, each with a stream of its own."""

import gc
import tracemalloc
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import halfops
from backends import NarrowDeviceView, require_cuda, require_two_devices
from cuda_driver import (
    AMD,
    DLPACK_GPU,
    EMULATED,
    LEGACY_STREAM,
    PER_THREAD_STREAM,
    Stream,
    emulator,
)
from halfops import _core
from oracles import assert_same_values, peer

pytestmark = pytest.mark.cuda
needs_emulator = pytest.mark.skipif(not EMULATED, reason="reads the emulator's counters")

SIZE = 3001
DTYPES = [halfops.bfloat16, np.float16, np.float32]


@pytest.fixture(autouse=True)
def _cuda():
    require_cuda()


def integers(seed, dtype=np.float32, size=SIZE):
    return np.random.default_rng(seed).integers(-30, 31, size).astype(dtype)


def byte_swapped(array):
    return array.astype(array.dtype.newbyteorder())


def address(array):
    return array.__cuda_array_interface__["data"][0]


class Foreign:
    """Device memory whose owner queues its reads and writes on `stream`."""

    def __init__(self, host, stream):
        self.host, self.stream = host, stream
        self.memory = halfops.cuda.to_device(np.zeros_like(host))
        Stream(LEGACY_STREAM).read(address(self.memory), 1)
        self.write(host)

    def write(self, values):
        self.stream.write(address(self.memory), values.tobytes())

    def read(self):
        data = self.stream.read(address(self.memory), self.host.nbytes)
        return np.frombuffer(data, self.host.dtype)


class WithInterface(Foreign):
    changes = ()

    @property
    def __cuda_array_interface__(self):
        interface = self.memory.__cuda_array_interface__
        return interface | {"stream": self.stream.in_interface} | dict(self.changes)


class WithDLPack(Foreign):
    def __dlpack_device__(self):
        return DLPACK_GPU, 0

    def __dlpack__(self, *, stream=-1, **options):
        if stream != -1:  # As in PyTorch, a consumer that names no stream gets no fence.
            Stream(stream).wait_for(self.stream)
        return self.memory.__dlpack__(stream=-1, **options)


class WithOldDLPack(WithDLPack):
    def __dlpack__(self, stream=-1):
        return super().__dlpack__(stream=stream)


class WithBoth(WithDLPack, WithInterface):
    pass


# A capsule from before DLPack 1.0 cannot say that it may be written.
each_writable_kind = pytest.mark.parametrize("kind", [WithInterface, WithDLPack, WithBoth])


@pytest.fixture(params=[WithInterface, WithDLPack, WithOldDLPack, WithBoth])
def foreign(request):
    stream = Stream()
    return lambda host: request.param(host, stream)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0,), (7,), (3, 0, 2), (5, 4, 3)])
def test_round_trip(dtype, shape):
    host = integers(0, dtype, shape)
    array = halfops.cuda.to_device(host)
    assert isinstance(array, halfops.cuda.DeviceArray)
    assert (array.shape, array.ndim, array.size) == (host.shape, host.ndim, host.size)
    assert (array.dtype, array.device) == (host.dtype, "cuda:0")
    assert array.to_numpy().dtype == host.dtype
    assert_same_values(array.to_numpy(), host)


def test_to_device_copies_a_view_at_once():
    host = integers(0, halfops.bfloat16, (6, 10))
    array = halfops.cuda.to_device(host.T[::-2, 1:])
    expected = host.T[::-2, 1:].copy()
    host[...] = 0
    assert_same_values(array.to_numpy(), expected)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T[::-1], byte_swapped])
def test_copies_of_many_chunks(view):
    host = view(integers(0, "f4", (301, 67)))
    previous = _core.cuda_set_staging_bytes(4096)
    tracemalloc.start()
    try:
        array = halfops.cuda.to_device(host)
        peak = tracemalloc.get_traced_memory()[1]
        assert array.to_numpy().tolist() == host.tolist()
    finally:
        tracemalloc.stop()
        _core.cuda_set_staging_bytes(previous)
    assert peak < host.nbytes / 4
    assert halfops.cuda.to_device(host[1, 2, ...]).item() == host[1, 2]


def test_item_keeps_a_subnormal_when_the_caller_flushes():
    torch, array = peer("torch"), halfops.cuda.to_device(np.float32(2.0**-140))
    assert torch.set_flush_denormal(True)
    try:
        value = array.item()
    finally:
        torch.set_flush_denormal(False)
    assert value == 2.0**-140


def test_dlpack_copies_to_the_host_when_asked():
    array = halfops.cuda.to_device(integers(0))
    for copy in None, True:
        assert_same_values(np.from_dlpack(array, device="cpu", copy=copy), integers(0))
    for options in {"dl_device": (1, 0), "copy": False}, {"dl_device": (DLPACK_GPU, 1)}:
        with pytest.raises(BufferError, match="dl_device"):
            array.__dlpack__(**options)


def test_dlpack_copies_on_the_device_when_asked():
    array = halfops.cuda.to_device(integers(0))
    capsule = array.__dlpack__(copy=True)
    halfops.cast(halfops.cuda.to_device(integers(1)), "f4", out=array)
    copy = types.SimpleNamespace(
        __dlpack__=lambda **_: capsule, __dlpack_device__=array.__dlpack_device__
    )
    assert_same_values(halfops.cast(copy, "f4").to_numpy(), integers(0))


def test_scalars():
    x = halfops.cuda.to_device(np.array([1.5, 4, -2], halfops.bfloat16))
    assert float(halfops.sum(x)) == halfops.sum(x).item() == 3.5
    assert halfops.argmax(x).item() == 1
    with pytest.raises(ValueError, match="3 elements"):
        x.item()


def test_numpy_does_not_copy_unasked():
    with pytest.raises(TypeError, match="to_numpy"):
        np.asarray(halfops.cuda.to_device(integers(0)))


@pytest.mark.parametrize(
    ("dtype", "typestr"), [(halfops.bfloat16, "<V2"), (np.float16, "<f2"), (np.float32, "<f4")]
)
def test_interface_names_a_stream_that_holds_the_result(dtype, typestr):
    host = integers(0, size=(4, 5))
    result = halfops.cast(halfops.cuda.to_device(host), dtype)
    interface = result.__cuda_array_interface__
    assert (interface["version"], interface["shape"], interface["typestr"]) == (3, (4, 5), typestr)
    expected = host.astype(dtype).tobytes()
    assert Stream(interface["stream"]).read(address(result), len(expected)) == expected


def test_dlpack_consumer_waits_for_the_result():
    consumer, result = Stream(), halfops.cast(halfops.cuda.to_device(integers(0, "f2")), "f4")
    assert result.__dlpack_device__() == (DLPACK_GPU, 0)
    assert '"dltensor"' in repr(result.__dlpack__(stream=consumer.handle))
    assert '"dltensor_versioned"' in repr(result.__dlpack__(max_version=(1, 0)))
    assert consumer.read(address(result), 4 * SIZE) == integers(0).tobytes()


def test_dlpack_streams_are_the_vendors():
    array = halfops.cuda.to_device(integers(0))
    for stream in None, -1, LEGACY_STREAM, PER_THREAD_STREAM:
        array.__dlpack__(stream=stream)
    for stream in -2, 2**70, "1", *([] if AMD else [0]):
        with pytest.raises(ValueError, match="stream is"):
            array.__dlpack__(stream=stream)


def test_array_of_the_other_vendor_is_refused():
    array = halfops.cuda.to_device(integers(0).astype(halfops.float8_e4m3fn))
    x = NarrowDeviceView(array.to_numpy(), 0, array)
    x.__dlpack_device__ = lambda: (2 if AMD else 10, 0)
    with pytest.raises(ValueError, match=f"x is on an {'NVIDIA' if AMD else 'AMD'} GPU"):
        halfops.cast(x, "f4")


def test_memory_outlives_a_consumers_pending_work():
    consumer, array = Stream(), halfops.cuda.to_device(integers(0))
    capsule = array.__dlpack__(stream=consumer.handle)
    consumer.write(address(array), integers(1).tobytes())
    del array, capsule
    later = halfops.cuda.to_device(integers(2))
    assert_same_values(later.to_numpy(), integers(2))
    assert consumer.read(address(later), 4 * SIZE) == integers(2).tobytes()


@pytest.mark.parametrize("dtype", DTYPES)
def test_input_waits_for_its_producer(foreign, dtype):
    assert float(halfops.sum(foreign(integers(1, dtype)))) == integers(1).sum()


@pytest.mark.parametrize("handle", [LEGACY_STREAM, PER_THREAD_STREAM])
def test_interface_may_name_a_default_stream(handle):
    assert float(halfops.sum(WithInterface(integers(1), Stream(handle)))) == integers(1).sum()


def test_input_is_read_before_its_producer_overwrites_it(foreign):
    x = foreign(integers(1))
    total = halfops.sum(x)
    x.write(integers(2))
    assert_same_values(x.read(), integers(2))
    assert float(total) == integers(1).sum()


@each_writable_kind
def test_out_is_written_between_its_owners_earlier_and_later_work(kind):
    out = kind(integers(1, halfops.bfloat16), Stream())
    assert halfops.cast(halfops.cuda.to_device(integers(2)), halfops.bfloat16, out=out) is out
    assert_same_values(out.read(), integers(2))


@each_writable_kind
def test_adam_step_is_ordered_with_each_owners_stream(kind):
    host = [abs(integers(seed, halfops.bfloat16)) for seed in range(4)]
    arrays = [kind(array, Stream()) for array in host]
    halfops.adam_step(*arrays, step=1, lr=0.5)
    halfops.adam_step(*host, step=1, lr=0.5)
    for array, expected in zip(arrays[::-1], host[::-1], strict=True):
        assert_same_values(array.read(), expected)


def test_producer_is_not_kept_alive(foreign):
    x = foreign(integers(1))
    alive, total = weakref.ref(x), halfops.sum(x)
    del x
    assert float(total) == integers(1).sum()
    assert alive() is None


@pytest.mark.parametrize(
    "changes",
    [
        {"typestr": "<i4"},
        {"typestr": ">f4"},
        {"shape": (-1,)},
        {"shape": None},
        {"strides": (4, 4)},
        {"shape": (5,), "strides": (6,)},
        {"data": (0, False)},
        {"mask": np.ones(SIZE, bool)},
    ],
    ids=lambda changes: "-".join(changes),
)
def test_bad_interface_is_refused(changes):
    x = WithInterface(integers(1), Stream(LEGACY_STREAM))
    x.changes = changes
    with pytest.raises((TypeError, ValueError)):
        halfops.sum(x).item()


def test_read_only_interface_is_not_written():
    out = WithInterface(integers(1), Stream())
    out.changes = {"data": (address(out.memory), True)}
    with pytest.raises(ValueError, match="out"):
        halfops.logaddexp(out, out, out=out)
    assert_same_values(out.read(), integers(1))


@needs_emulator
def test_repeated_calls_set_nothing_up_again():
    host = [abs(integers(seed, halfops.bfloat16)) for seed in range(4)]
    arrays = [halfops.cuda.to_device(array) for array in host]
    other = WithInterface(host[0], Stream())

    def work():
        halfops.adam_step(*arrays, step=1)
        halfops.adam_step(*host, step=1, device="cuda")
        halfops.sum(host[0], device="cuda")
        halfops.logsumexp(halfops.logaddexp(arrays[0], other)).item()

    costly = ["cuInit", "cuDevicePrimaryCtxRetain", "cuModuleLoadData", "cuModuleGetFunction"]
    costly += ["cuMemPoolCreate", "cuMemHostAlloc", "cuStreamCreate", "cuEventCreate"]
    costly += ["pool_growths", "device_allocations", "context_depth"]
    gc.collect()
    work()
    before = {name: emulator[name] for name in costly}
    for _ in range(3):
        work()
    assert {name: emulator[name] for name in costly} == before


@needs_emulator
def test_calls_on_device_arrays_do_not_wait_for_the_gpu():
    arrays = [halfops.cuda.to_device(abs(integers(seed))) for seed in range(4)]
    waits = emulator["cuStreamSynchronize"] + emulator["cuCtxSynchronize"]
    halfops.adam_step(*arrays, step=1)
    halfops.var(halfops.logaddexp(*arrays[:2]))
    assert emulator["cuStreamSynchronize"] + emulator["cuCtxSynchronize"] == waits


@needs_emulator
def test_hundreds_of_tensors_take_a_few_launches():
    lists = [[halfops.cuda.to_device(np.ones(1 + i, "f4")) for i in range(300)] for _ in range(4)]
    launches = emulator["cuLaunchKernel"]
    halfops.adam_step(*lists, step=1)
    assert 1 <= emulator["cuLaunchKernel"] - launches <= 10
    assert all((param.to_numpy() < 1).all() for param in lists[0])


@needs_emulator
def test_unconsumed_capsule_holds_memory_until_it_is_dropped():
    shared = halfops.cuda.to_device(integers(0))
    address(shared)

    def allocations():
        shared.to_numpy()  # It waits for the device, which frees what other libraries have seen.
        return emulator["device_allocations"]

    gc.collect()
    before = allocations()
    for version in None, (1, 0):
        capsule = halfops.cuda.to_device(integers(0)).__dlpack__(max_version=version)
        assert allocations() == before + 1
        del capsule
        assert allocations() == before


def test_tables_of_calls_that_are_still_queued():
    lists = [[halfops.cuda.to_device(np.ones(n, "f4")) for n in (3, 4)] for _ in range(3)]
    total = halfops.cuda.to_device(np.zeros(3, "f4"))
    expected = [[np.ones(n, "f4") for n in (3, 4)] for _ in range(3)]
    for step in range(1, 9):
        for arrays in lists, expected:
            halfops.adagrad_step(*arrays, step=step, lr=step / 16)
        halfops.weighted_sum([total, lists[1][0]], [1, step], out=total)
    assert total.to_numpy().tolist() == [36] * 3
    assert_same_values(lists[0][1].to_numpy(), expected[0][1])


def test_second_device():
    require_two_devices()
    x = halfops.cuda.to_device(integers(1), "cuda:1")
    total = halfops.sum(x)
    assert x.device == total.device == "cuda:1"
    assert x.__dlpack_device__() == (DLPACK_GPU, 1)
    assert float(total) == halfops.sum(integers(1), device="cuda:1") == integers(1).sum()
    with pytest.raises(ValueError, match="cuda:1"):
        halfops.logaddexp(x, halfops.cuda.to_device(integers(1)))


def test_eight_threads_at_once():
    def work(seed):
        host = [abs(integers(4 * seed + i, halfops.bfloat16)) for i in range(4)]
        arrays = [halfops.cuda.to_device(array) for array in host]
        other = WithInterface(integers(seed), Stream())
        for step in range(1, 6):
            halfops.adam_step(*arrays, step=step, lr=0.5)
            halfops.adam_step(*host, step=step, lr=0.5, device="cuda" if step % 2 else None)
            other.write(values := integers(seed + step))
            assert float(halfops.sum(other)) == halfops.sum(values, device="cuda") == values.sum()
        assert_same_values(arrays[0].to_numpy(), host[0])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
