"""The dtype itself: names, promotion, limits, and the forms in which it is stored."""

import copy
import io
import multiprocessing
import pickle
import types
from pathlib import Path

import numpy as np
import pytest

from halfops import bfloat16
from oracles import assert_same_values, bf16_round

NATIVE = np.dtype(bfloat16)
SWAPPED = NATIVE.newbyteorder()
RECORD = np.dtype([("id", "u1"), ("weight", bfloat16, (2,)), ("other", SWAPPED)])
DATA = Path(__file__).parents[1] / "data"
# Written by halfops 0.1. They must open in every later release, so they are never written again.
STORED_BITS = [[0x3F80, 0xC020, 0x0001], [0x7F80, 0x8000, 0x7FC1]]


def sample(dtype):
    return np.arange(24 * dtype.itemsize, dtype=np.uint8).view(dtype).reshape(4, 6)


def test_names():
    assert (NATIVE.name, str(NATIVE), NATIVE.str) == ("bfloat16", "bfloat16", "halfops.bfloat16")
    assert (NATIVE.itemsize, NATIVE.alignment, NATIVE.type) == (2, 2, bfloat16)
    assert np.issubdtype(bfloat16, np.floating)
    assert type(NATIVE)() is NATIVE
    assert NATIVE not in (SWAPPED, np.float16, np.uint16, np.dtype("V2"))
    assert hash(SWAPPED.newbyteorder()) == hash(NATIVE)
    for dtype in (NATIVE, SWAPPED):
        assert np.dtype(dtype.str) == eval(repr(dtype), {"dtype": np.dtype}) == dtype
    assert "weight" in repr(RECORD)


def test_every_value_of_sctypedict_is_a_scalar_type():
    for scalar_type in np.sctypeDict.values():
        assert issubclass(scalar_type, np.generic)
    swapped = np.sctypeDict[SWAPPED.str]
    assert np.dtype(swapped) == np.ones(2, swapped).dtype == SWAPPED
    assert (type(swapped(1.5)), swapped(1.5)) == (bfloat16, 1.5)
    assert np.issubdtype(swapped, np.floating)
    assert pickle.loads(pickle.dumps(swapped)) is swapped


@pytest.mark.skipif(not hasattr(np.dtypes, "FloatingAbstractDType"), reason="needs NumPy 2.6")
def test_is_a_float_to_isdtype():
    for dtype in (NATIVE, SWAPPED):
        assert np.isdtype(dtype, "real floating")
        assert not np.isdtype(dtype, ("integral", "complex floating", np.float16))


@pytest.mark.parametrize("size", ["V", "V1", "V2", "V5"])
def test_cast_to_void_gives_the_bytes(size):
    x = sample(NATIVE)[::2, ::-1]
    expected = x.view(np.float16).astype(size)
    np.testing.assert_array_equal(x.astype(size), expected, strict=True)


def test_finfo():
    info = np.finfo(bfloat16)
    assert (info.bits, info.nmant, info.nexp, info.precision) == (16, 7, 8, 2)
    assert (info.minexp, info.maxexp, info.machep, info.negep) == (-126, 128, -7, -8)
    limits = [info.eps, info.epsneg, info.max, info.min, info.tiny, info.smallest_subnormal]
    assert {type(limit) for limit in limits} == {bfloat16}
    largest = 255 * 2.0**120
    assert list(map(float, limits)) == [2**-7, 2**-8, largest, -largest, 2**-126, 2**-133]
    assert repr(info) == "finfo(resolution=0.01, min=-3.39e+38, max=3.39e+38, dtype=bfloat16)"


@pytest.mark.parametrize("limits", [(5,), (0, 1, 0.1), (256, 300), (1000, -1000, -0.37), (2, 2)])
@pytest.mark.parametrize("dtype", [NATIVE, SWAPPED])
def test_arange_rounds_each_element_once(limits, dtype):
    assert_same_values(np.arange(*limits, dtype=dtype), bf16_round(np.arange(*limits)))


def test_byte_order():
    x = np.array([1, -2.5], SWAPPED)
    assert x.tobytes() == np.array([1, -2.5], bfloat16).byteswap().tobytes()
    x[0] = 3
    assert (x.tolist(), float(x[1])) == ([3, -2.5], -2.5)
    assert np.nonzero(np.array([-0.0, 2.0**-126], SWAPPED))[0].tolist() == [1]


@pytest.mark.parametrize("dtype", [NATIVE, SWAPPED, RECORD])
def test_array_interface(dtype):
    x = sample(dtype)[::2]
    view = np.asarray(types.SimpleNamespace(__array_interface__=x.__array_interface__))
    assert view.dtype == dtype
    assert np.shares_memory(view, x)


@pytest.mark.parametrize("dtype", [NATIVE, SWAPPED, RECORD])
def test_npy_and_npz(dtype, tmp_path):
    for index, x in enumerate([sample(dtype), sample(dtype).T, sample(dtype)[::2, ::-3]]):
        npy, npz = tmp_path / f"{index}.npy", tmp_path / f"{index}.npz"
        np.save(npy, x, allow_pickle=False)
        np.savez_compressed(npz, x=x, allow_pickle=False)
        with np.load(npz) as archive:
            for loaded in (np.load(npy), np.load(npy, mmap_mode="r"), archive["x"]):
                assert (loaded.dtype, loaded.shape) == (dtype, x.shape)
                assert loaded.tobytes() == x.tobytes()


def test_memmap(tmp_path):
    x = np.memmap(tmp_path / "raw", bfloat16, "w+", shape=3)
    x[:] = [1, 2, 3]
    x.flush()
    assert np.fromfile(tmp_path / "raw", bfloat16).tolist() == [1, 2, 3]


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
@pytest.mark.parametrize("dtype", [NATIVE, SWAPPED, RECORD])
def test_pickle(dtype, protocol):
    for x in (sample(dtype), sample(dtype).T, sample(dtype)[::2]):
        for clone in (pickle.loads(pickle.dumps(x, protocol)), copy.deepcopy(x)):
            assert clone.dtype.newbyteorder("=") == dtype.newbyteorder("=")
            assert clone.astype(dtype).tobytes() == x.tobytes()
    assert pickle.loads(pickle.dumps(dtype, protocol)) == dtype
    assert pickle.loads(pickle.dumps(bfloat16, protocol)) is bfloat16
    assert np.dtype(bfloat16).isnative


@pytest.mark.parametrize(
    "method", sorted({"fork", "spawn"} & {*multiprocessing.get_all_start_methods()})
)
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_multiprocessing(method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        array, scalar = pool.map(np.negative, [np.array([1, 2.5], bfloat16), bfloat16(3)])
    assert (array.dtype, array.tolist()) == (NATIVE, [-1, -2.5])
    assert (type(scalar), float(scalar)) == (bfloat16, -3)


def test_stored_npy():
    x = np.load(DATA / "bfloat16.npy")
    assert (x.dtype, x.view(np.uint16).tolist()) == (NATIVE, STORED_BITS)
    file = io.BytesIO()
    np.save(file, x)
    assert b"'descr': 'halfops.bfloat16'" in file.getvalue()
    records = np.load(DATA / "bfloat16_records.npy")
    assert records.dtype == RECORD
    assert (records["weight"].tolist(), records["other"].tolist()) == ([[1, -2.5]], [0.5])


def test_stored_pickle():
    array, scalar, dtype = pickle.loads((DATA / "bfloat16.pickle").read_bytes())
    assert (array.dtype, array.view(np.uint16).tolist()) == (NATIVE, STORED_BITS)
    assert (type(scalar), float(scalar), dtype) == (bfloat16, -2.5, NATIVE)
