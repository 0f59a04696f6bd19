"""The dtype of a result, which never depends on the order of the operands."""

import itertools

import numpy as np
import pytest

from halfops import bfloat16
from oracles import peer

SWAPPED = np.dtype(bfloat16).newbyteorder()
NUMBERS = [*map(np.dtype, "?bBhHiIqQefdgFDG"), True, 1, 0.5, 0j]


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        (["?", "i1", "u1", SWAPPED, True, 1000, 0.1], bfloat16),
        (["f2", "i2", "u2", "f4"], np.float32),
        (["i4", "u4", "i8", "u8", "f8"], np.float64),
        (["g"], np.longdouble),
        (["c8", 1j], np.complex64),
        (["c16"], np.complex128),
        (["O"], object),
        (["U3"], "U32"),
    ],
)
def test_promotion(others, expected):
    for other in others:
        assert np.result_type(bfloat16, other) == np.result_type(other, bfloat16) == expected


def test_python_scalars_are_weak_in_any_position():
    x = np.ones(2, bfloat16)
    for operands in itertools.permutations([x, 0.5, 2, True]):
        assert np.result_type(*operands) == bfloat16
    assert (0.5 * x).dtype == np.where([True, False], 0.0, x).dtype == bfloat16
    assert np.result_type(0.5, x, np.float16(1)) == np.float32
    assert (np.result_type(0.5, np.int8(1)), np.result_type(2, np.int8(1))) == (np.float64, np.int8)


def test_text_is_never_equal():
    x = np.ones(2, bfloat16)
    assert (x == "1.0").tolist() == [False, False]
    with pytest.raises(TypeError):
        np.less(x, "2")


def test_promotion_of_three_and_of_dates():
    assert np.result_type(np.int8, np.uint8, bfloat16) == bfloat16
    assert np.result_type(1, 2.0, bfloat16) == bfloat16
    with pytest.raises(TypeError):
        np.result_type(bfloat16, "M8[s]")


def outcomes(*operands):
    """The results of every order, with None for a refusal."""
    found = set()
    for order in itertools.permutations(operands):
        try:
            found.add(np.result_type(*order))
        except TypeError:
            found.add(None)
    return found


def expected_with(others):
    """NumPy's answer with float16 in bfloat16's place, since that promotes alike with the rest."""
    result = np.result_type(np.float16, *others)
    if result != np.float16:
        return result
    return np.dtype(np.float32 if any(other == np.float16 for other in others) else bfloat16)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_every_order_of_numbers(count):
    for others in itertools.combinations_with_replacement(NUMBERS, count):
        assert outcomes(bfloat16, *others) == {expected_with(others)}, others


def test_long_mixes():
    rng = np.random.default_rng(0)
    for _ in range(2000):
        others = [NUMBERS[i] for i in rng.integers(len(NUMBERS), size=rng.integers(4, 9))]
        operands = others.copy()
        operands.insert(rng.integers(len(others) + 1), bfloat16)
        assert np.result_type(*operands) == expected_with(others), operands


def test_every_order_beside_objects_and_ml_dtypes():
    theirs = peer("ml_dtypes").bfloat16
    for others in itertools.combinations(NUMBERS, 2):
        assert outcomes(bfloat16, theirs, *others) == {expected_with(others)}, others
        assert outcomes(bfloat16, object, *others) == {np.dtype(object)}, others
        assert outcomes(bfloat16, object, theirs, others[0]) == {np.dtype(object)}, others


def test_functions_of_three_operands():
    x, small = np.ones(2, bfloat16), np.ones(2, np.int8)
    for operands in itertools.permutations([x, small, 0j]):
        assert (
            np._core.umath.clip(*operands).dtype
            == np.choose([0, 1], operands).dtype
            == np.complex64
        )
