"""The narrow formats beside ml_dtypes and PyTorch, and through DLPack."""

import numpy as np
import pytest

import halfops
from narrow_oracles import (
    E2M1,
    E4M3,
    NARROW,
    each_narrow,
    every_code,
    format_of,
    rounded,
    ties_of,
    value_of,
)
from oracles import assert_same_values, peer
from samples import BFLOAT16, FLOAT16, FLOAT32, every_value

OURS = [BFLOAT16, *NARROW]


def twin(dtype):
    return np.dtype(getattr(peer("ml_dtypes"), dtype.name))


def samples_of(dtype):
    return every_code(dtype) if dtype in NARROW else every_value(dtype)[::31]


@each_narrow
def test_asarray_views_ml_dtypes(dtype):
    theirs = every_code(dtype).view(twin(dtype))
    ours = halfops.asarray(theirs)
    assert ours.dtype == dtype != theirs.dtype
    assert np.shares_memory(ours, theirs)
    assert_same_values(halfops.cast(theirs, FLOAT32), value_of(ours))
    assert halfops.cast(ours, theirs.dtype).dtype == dtype
    assert np.dtype(dtype.name) == theirs.dtype


@pytest.mark.parametrize("source", OURS, ids=str)
@np.errstate(all="ignore")
def test_casts_to_and_from_the_same_formats_in_ml_dtypes(source):
    x = samples_of(source)
    for target in OURS:
        expected = rounded(value_of(x), target)
        assert_same_values(value_of(x.astype(twin(target)).view(target)), expected)
        assert_same_values(value_of(x.view(twin(source)).astype(target)), expected)
        common = source if source == target else BFLOAT16
        assert np.result_type(twin(source), target) == common or source == target
        assert np.result_type(target, twin(source)) == common


@pytest.mark.parametrize("name", ["float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "int4"])
@np.errstate(all="ignore")
def test_casts_to_and_from_the_other_types_of_ml_dtypes(name):
    other = getattr(peer("ml_dtypes"), name)
    theirs = np.arange(1200).astype(np.uint8).view(other)
    for dtype in OURS:
        expected = rounded(theirs.astype(np.float64), dtype)
        assert_same_values(value_of(theirs.astype(dtype)), expected)
        x = samples_of(dtype)
        x = x[np.abs(value_of(x)) < 8]
        assert x.astype(other).tobytes() == value_of(x).astype(FLOAT32).astype(other).tobytes()


def test_their_narrow_formats_meet_our_bfloat16():
    w = np.array([0.5, 300], BFLOAT16)
    for name in "float8_e4m3fn", "float8_e5m2", "float8_e3m4", "int4":
        x = np.array([3, 2], getattr(peer("ml_dtypes"), name))
        for product in x * w, w * x:
            assert (product.dtype, product.tolist()) == (BFLOAT16, [1.5, 600])
        assert (x * x).dtype == x.dtype


@each_narrow
@np.errstate(all="ignore")
def test_ml_dtypes_agrees_but_for_the_listed_differences(dtype):
    ties = ties_of(dtype).astype(FLOAT32)
    x = [value_of(every_value(source)).astype(FLOAT32) for source in (BFLOAT16, FLOAT16)]
    x = np.concatenate([*x, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties)])
    ours, theirs = value_of(x.astype(dtype)), value_of(x.astype(twin(dtype)))
    differ = np.isnan(x) & (format_of(dtype).num_nans == 0)
    assert (theirs[differ] == 0).all()
    assert_same_values(ours[~differ], theirs[~differ])
    x = every_code(dtype)
    assert_same_values(x.astype(FLOAT32), x.view(twin(dtype)).astype(FLOAT32))


@each_narrow
def test_dlpack_round_trip(dtype):
    x = every_code(dtype).reshape(2, -1).T
    view = halfops.asarray(halfops.to_dlpack(x))
    assert (view.dtype, view.strides, view.ctypes.data) == (dtype, x.strides, x.ctypes.data)
    if hasattr(np.dtypes, "register_dlpack_dtype") and format_of(dtype).k == 8:
        assert np.from_dlpack(x).dtype.name == dtype.name


def test_an_old_consumer_would_take_four_bits_for_packed():
    with pytest.raises(BufferError, match="a byte to itself"):
        halfops.to_dlpack(np.ones(4, E2M1)).__dlpack__()


@pytest.mark.parametrize("dtype", NARROW[:5], ids=str)
def test_pytorch_shares_memory(dtype):
    torch = peer("torch")
    x = every_code(dtype)
    tensor = torch.from_dlpack(halfops.to_dlpack(x))
    assert tensor.dtype == getattr(torch, dtype.name)
    assert_same_values(tensor.float().numpy(), value_of(x))
    view = halfops.asarray(tensor)
    assert (view.dtype, view.ctypes.data) == (dtype, x.ctypes.data)
    halfops.cast(torch.full((256,), 2.0), tensor.dtype, out=tensor)
    assert (value_of(x) == 2).all()


def test_pytorch_saturates_e4m3fn():
    torch = peer("torch")
    x = every_value(BFLOAT16)
    theirs = torch.from_dlpack(halfops.to_dlpack(x)).to(torch.float8_e4m3fn)
    ours = halfops.cast(x, E4M3, saturate=True)
    assert_same_values(value_of(ours), value_of(halfops.asarray(theirs)))


def test_pytorch_rounds_float64_twice():
    torch = peer("torch")
    x = np.array([1.0625 + 2**-40])
    assert (x.astype(E4M3).item(), torch.from_numpy(x).to(torch.float8_e4m3fn).item()) == (1.125, 1)


def test_pytorchs_packed_float4_is_refused():
    torch = peer("torch")
    packed = torch.zeros(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    with pytest.raises(TypeError, match="2x4 bits"):
        halfops.cast(packed, FLOAT32)
