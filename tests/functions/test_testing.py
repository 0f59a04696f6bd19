"""halfops.testing."""

import numpy as np
import pytest

import halfops
from halfops import bfloat16
from halfops.testing import assert_max_ulp, ulp_distance
from oracles import as_float64, peer

pytestmark = pytest.mark.parametrize("dtype", [bfloat16, np.float16])


def from_bits(bits, dtype):
    return np.array(bits, np.uint16).view(dtype)


@pytest.mark.parametrize("flush", [False, True])
def test_distance_counts_the_values_between(dtype, flush):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    x = x[~np.isnan(as_float64(x))]
    values = as_float64(x)
    if flush:
        values[abs(values) < (2.0**-126 if dtype is bfloat16 else 2.0**-14)] = 0
    position = np.unique_inverse(values).inverse_indices
    other = np.random.default_rng(0).permutation(x.size)
    distances = ulp_distance(x, x[other], flush_subnormals=flush)
    assert distances.dtype == np.int32
    np.testing.assert_array_equal(distances, abs(position - position[other]))


def test_nan(dtype):
    a = from_bits([0x7FFF, 0x7FFF, 0], dtype)
    b = from_bits([0xFFC1, 0, 0xFFC1], dtype)
    assert ulp_distance(a, b).tolist() == [0, 65536, 65536]
    assert_max_ulp(a[0], b[0], 0)
    with pytest.raises(AssertionError, match="NaN against a number: 2"):
        assert_max_ulp(a, b, 10**30)


def test_shapes_and_byte_order(dtype):
    x = from_bits([[10, 12, 15]], dtype)
    assert ulp_distance(x, x.T).tolist() == [[0, 2, 5], [2, 0, 3], [5, 3, 0]]
    assert ulp_distance(x.astype(x.dtype.newbyteorder()), x[0, 0]).tolist() == [[0, 2, 5]]
    assert type(ulp_distance(x[0, 0], x[0, 1])) is np.int32
    assert_max_ulp(x, x[0, 1], 3)
    assert_max_ulp(x[:0], x[:0], 0)
    with pytest.raises(AssertionError, match=r"shape \(1, 3\).*shape \(3, 1\)"):
        assert_max_ulp(x, x.T, 100)
    with pytest.raises(AssertionError, match=r"index \(\): 2 ulp"):
        assert_max_ulp(x[0, 0], x[0, 1])


def test_the_limit_and_flushing(dtype):
    a, b = from_bits([3], dtype), from_bits([0x8001], dtype)
    assert_max_ulp(a, b, max_ulp=4)
    assert_max_ulp(a, b, 0, flush_subnormals=True)
    with pytest.raises(AssertionError):
        assert_max_ulp(a, b, 3)


def test_the_message(dtype):
    expected = np.full((2, 3), 2, dtype)
    actual = from_bits(0x4000 + np.array([[0, 1, 0], [2, 7, 6]]), dtype)
    with pytest.raises(AssertionError) as caught:
        assert_max_ulp(actual, expected)
    assert str(caught.value).splitlines() == [
        f"3 of 6 {dtype.__name__} values are more than 1 ulp apart",
        "worst at index (1, 1): 7 ulp",
        f"  actual   {2.109375 if dtype is bfloat16 else 2.013671875} (0x4007)",
        "  expected 2.0 (0x4000)",
        "distances: 0 ulp: 2, 1 ulp: 1, 2 ulp: 1, 5-8 ulp: 2",
    ]


def test_bad_arguments(dtype):
    x = np.ones(3, dtype)
    with pytest.raises(TypeError, match="expected has dtype float32; it must be bfloat16 or"):
        assert_max_ulp(x, np.ones(3, np.float32))
    with pytest.raises(TypeError, match="must be the same"):
        ulp_distance(x, x.astype(np.float16 if dtype is bfloat16 else bfloat16))
    with pytest.raises(ValueError, match="must broadcast"):
        ulp_distance(x, x[:2])
    with pytest.raises(ValueError, match="max_ulp is -1"):
        assert_max_ulp(x, x, -1)
    with pytest.raises(TypeError, match=r"max_ulp is 0\.5"):
        assert_max_ulp(x, x, 0.5)


def test_other_packages_arrays(dtype):
    torch, ml_dtypes = peer("torch"), peer("ml_dtypes")
    tensor = torch.tensor([1.0, 2.0], dtype=getattr(torch, dtype.__name__))
    array = from_bits([0x4000, 0x4001], getattr(ml_dtypes, dtype.__name__, dtype))
    assert halfops.testing.ulp_distance(tensor[1:], array).tolist() == [0, 1]
