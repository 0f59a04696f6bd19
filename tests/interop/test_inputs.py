"""The kinds of host array that the `halfops.*` functions take, and exchange without copies."""

import array
import ctypes
import gc
import sys
import types
import weakref
from multiprocessing import shared_memory

import numpy as np
import pytest

import halfops
from oracles import as_float64, peer
from samples import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    assert_identical,
    bits_of,
    each_dtype,
    each_layout,
    full,
    normal,
)

REDUCTIONS = ["sum", "mean", "var", "std", "norm", "logsumexp", "min", "max", "argmin", "argmax"]
CALLS = {name: getattr(halfops, name) for name in [*REDUCTIONS, "isinf", "isnan", "isfinite"]}
CALLS |= {
    "logaddexp": lambda x: halfops.logaddexp(x, x),
    "logaddexp2": lambda x: halfops.logaddexp2(x, 0.5),
    "cast": lambda x: halfops.cast(x, BFLOAT16, rounding="stochastic", seed=1),
    "weighted_sum": lambda x: halfops.weighted_sum([x, x], [0.3, 0.4]),
}


def assert_treated_as(x, plain):
    """Every function gives for `x` what it gives for the ordinary array `plain`."""
    for call in CALLS.values():
        assert_identical(call(x), call(plain))


def assert_updated_in_place(wrap, dtype):
    """An Adam step on `wrap(array)` leaves in it what a step on the arrays leaves in them."""
    plain = [normal(70, dtype, 1), normal(70, dtype, 2), *np.zeros((2, 70), FLOAT32)]
    wrapped = [wrap(x.copy()) for x in plain]
    halfops.adam_step(*plain, step=1, lr=0.1)
    halfops.adam_step(*wrapped, step=1, lr=0.1)
    for actual, expected in zip(wrapped, plain, strict=True):
        np.testing.assert_array_equal(as_float64(halfops.asarray(actual)), as_float64(expected))


def unaligned(x):
    copy = np.frombuffer(bytearray(b"\0" + x.tobytes()), x.dtype, offset=1).reshape(x.shape)
    assert not copy.flags.aligned
    return copy


def byte_swapped(x):
    return bits_of(x).byteswap().view(x.dtype.newbyteorder())


def packed_field(x):
    records = np.zeros(x.shape, [("flag", "u1"), ("value", x.dtype)])
    bits_of(records["value"])[...] = bits_of(x)
    return records["value"]


class OnlyDLPack:
    def __init__(self, source):
        self.__dlpack__, self.__dlpack_device__ = source.__dlpack__, source.__dlpack_device__


class OldDLPack:
    """A producer from before DLPack 1.0, which knows no `max_version`."""

    def __init__(self, source):
        self.source = source

    def __dlpack__(self, stream=None):
        return self.source.__dlpack__()

    def __dlpack_device__(self):
        return self.source.__dlpack_device__()


each_awkward_copy = pytest.mark.parametrize("awkward", [unaligned, byte_swapped, packed_field])


@each_dtype
@each_awkward_copy
def test_unaligned_and_byte_swapped_input(awkward, dtype, cpu_target):
    # Sums of these are exact in any order, as are the means of their 2^12 values.
    plain = halfops.cast(np.random.default_rng(0).integers(-8, 8, (32, 128)) / 4, dtype)
    x = awkward(plain)
    for call in CALLS.values():
        np.testing.assert_allclose(*(np.array(call(a), float) for a in (x, plain)), rtol=1e-6)
    assert_identical(halfops.sum(x, 0), halfops.sum(plain, 0))


@each_dtype
@each_awkward_copy
def test_unaligned_and_byte_swapped_output(awkward, dtype):
    x = normal((30, 70), dtype)
    out = awkward(np.zeros_like(x))
    halfops.logaddexp(x, 1.0, out=out)
    np.testing.assert_array_equal(as_float64(out), as_float64(halfops.logaddexp(x, 1.0)))
    out = awkward(np.zeros(70, dtype))
    halfops.max(x, 0, out=out)
    np.testing.assert_array_equal(as_float64(out), as_float64(x).max(0))
    assert_updated_in_place(awkward, dtype)


@each_dtype
def test_zero_dimensions_and_numpy_scalars(dtype):
    x = full((), 3, dtype)
    assert_treated_as(x[()], x)
    assert [float(CALLS[name](x)) for name in REDUCTIONS] == [3, 3, 0, 0, 3, 3, 3, 3, 0, 0]


def test_64_dimensions():
    plain = normal((2,) * 8, BFLOAT16).T
    x = plain[(slice(None), *[None] * 7) * 8]
    assert x.ndim == 64
    for call in CALLS.values():
        assert call(x).tobytes() == call(plain).tobytes()
    assert halfops.max(x, (0, 56, 63)).tobytes() == halfops.max(plain, (0, 7)).tobytes()


def test_more_than_2_to_the_32_elements():
    x = np.broadcast_to(full(1 << 16, 1, BFLOAT16), ((1 << 16) + 1, 1 << 16))
    assert halfops.sum(x, dtype=np.float64) == 2**32 + 2**16


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("wrap", [memoryview, OnlyDLPack])
@each_layout
def test_buffer_protocol_and_dlpack(layout, wrap, dtype):
    x = layout(normal((9, 31), dtype))
    assert_treated_as(wrap(x), x)
    assert np.shares_memory(halfops.asarray(wrap(x)), x)
    assert_updated_in_place(lambda array: wrap(layout(array)), dtype)


def test_dlpack_producer_without_versions():
    x = normal(50, FLOAT32)
    assert_treated_as(OldDLPack(x), x)


def test_standard_library_buffers():
    x = normal(70, FLOAT32)
    assert_treated_as(array.array("f", x), x)
    assert_treated_as((ctypes.c_float * 70)(*x), x)
    assert_treated_as(memoryview(x.tobytes()).cast("f", (7, 10)), x.reshape(7, 10))
    assert_updated_in_place(lambda values: array.array("f", values), FLOAT32)


def test_buffer_as_out():
    x, out = normal((5, 7), BFLOAT16), array.array("f", [0] * 7)
    assert halfops.sum(x, 0, out=out) is out
    assert out.tolist() == halfops.sum(x, 0).tolist()


def test_shared_memory_is_released_after_the_call():
    memory = shared_memory.SharedMemory(create=True, size=4096)
    try:
        with memory.buf.cast("f") as view:
            view[5] = 2.5
            assert halfops.sum(view) == 2.5
        assert halfops.max(np.frombuffer(memory.buf, halfops.bfloat16)) == 2.5
    finally:
        memory.close()
        memory.unlink()


def test_memory_mapped_file(tmp_path):
    x = normal((20, 30), BFLOAT16)
    np.save(tmp_path / "x.npy", x)
    assert_treated_as(np.load(tmp_path / "x.npy", mmap_mode="r"), x)


def test_ml_dtypes_array():
    theirs = peer("ml_dtypes").bfloat16
    x = normal((9, 31), BFLOAT16)
    assert_treated_as(x.view(theirs), x)
    assert_identical(halfops.asarray(x.view(theirs)), x)
    assert np.shares_memory(halfops.asarray(x.view(theirs)), x)
    assert_updated_in_place(lambda a: a.view(theirs) if a.dtype == BFLOAT16 else a, BFLOAT16)


def as_tensor(x):
    return peer("torch").from_dlpack(halfops.to_dlpack(x))


@each_dtype
def test_torch_tensor(dtype):
    x = normal((9, 31), dtype).T
    tensor = as_tensor(x)
    assert str(tensor.dtype) == f"torch.{dtype.name}"
    assert tensor.tolist() == as_float64(x).tolist()
    assert_treated_as(tensor, x)
    assert_updated_in_place(as_tensor, dtype)


def test_torch_round_trip_shares_memory():
    torch = peer("torch")
    tensor = torch.zeros(4, 6, dtype=torch.bfloat16)[1:, ::2]
    ours = halfops.asarray(tensor)
    assert ours.dtype == BFLOAT16
    ours[0, 1] = 2
    as_tensor(ours)[2, 2] = 3
    assert tensor.tolist() == [[0, 2, 0], [0, 0, 0], [0, 0, 3]]


@each_dtype
@each_layout
def test_dlpack_round_trip(layout, dtype):
    x = layout(normal((9, 31), dtype))
    back = halfops.asarray(halfops.to_dlpack(x))
    assert_identical(back, x)
    assert (back.ctypes.data, back.strides) == (x.ctypes.data, x.strides)


each_exported_dtype = pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32, "int32"], ids=str)


@each_exported_dtype
def test_reversed_array_is_not_handed_to_pytorch(dtype):
    torch = peer("torch")
    x = np.arange(6).astype(dtype).reshape(2, 3)
    for backwards in x[::-1], x[:, ::-2], x.ravel()[::-1]:
        exported = halfops.to_dlpack(backwards)
        for again in exported, halfops.to_dlpack(exported):
            with pytest.raises(BufferError, match=r"^x has a negative stride"):
                torch.from_dlpack(again)
        assert torch.from_dlpack(exported, copy=True).tolist() == backwards.tolist()


@each_exported_dtype
def test_negative_stride_that_is_never_taken(dtype):
    x = np.arange(6).astype(dtype).reshape(2, 3)
    row = as_tensor(x[::-2, ::2])
    assert (row.tolist(), row.data_ptr()) == ([[3, 5]], x[1].ctypes.data)
    assert min(row.stride()) >= 0
    assert as_tensor(x[::-1, :0]).shape == (2, 0)


def test_producer_that_refuses():
    swapped = byte_swapped(normal(4, FLOAT32))
    without_device = types.SimpleNamespace(__dlpack__=swapped.__dlpack__)
    for x, cause in (OnlyDLPack(swapped), BufferError), (without_device, AttributeError):
        with pytest.raises(TypeError, match=r"^b ") as caught:
            halfops.logaddexp(swapped, x)
        assert isinstance(caught.value.__cause__, cause)
    with memoryview(swapped) as released:
        pass
    with pytest.raises(ValueError, match=r"^x .*released"):
        halfops.sum(released)


def test_dlpack_keeps_an_array_read_only():
    x = normal(5, BFLOAT16)
    x.flags.writeable = False
    assert not halfops.asarray(halfops.to_dlpack(x)).flags.writeable


def test_dlpack_keeps_the_array_alive_and_then_lets_go():
    x = np.zeros(5, BFLOAT16)
    alive = weakref.ref(x)
    exported = halfops.to_dlpack(x)
    unused_capsule, back = exported.__dlpack__(), halfops.asarray(exported)
    del x, exported
    gc.collect()
    assert alive() is not None
    del unused_capsule, back
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("wrap", [np.asarray, memoryview, OnlyDLPack])
def test_calls_keep_no_reference(wrap):
    x = normal(10, FLOAT32)
    before = sys.getrefcount(x)
    for call in CALLS.values():
        call(wrap(x))
    with pytest.raises(np.exceptions.AxisError):
        halfops.sum(wrap(x), 3)
    gc.collect()
    assert sys.getrefcount(x) == before
