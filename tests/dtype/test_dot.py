"""np.dot and its relatives. On small integers float32 sums are exact, so the bits are known."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from halfops import bfloat16
from oracles import as_float64, assert_same_values, bf16_bits, bf16_round


def integers(*shape, seed=0):
    values = np.random.default_rng([seed, *shape]).integers(1, 60, shape) * 2 - 41
    return bf16_bits(values).view(bfloat16)


def check(function, a, b, *args):
    result = function(a, b, *args)
    assert result.dtype == bfloat16
    expected = bf16_round(function(as_float64(a), as_float64(b), *args))
    np.testing.assert_array_equal(as_float64(result), expected, strict=True)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [
        (1, 1, 1),
        (3, 0, 4),
        (0, 3, 2),
        (5, 3, 2),
        (4, 33, 17),
        (7, 100, 1),
        (3, 5, 4100),
        (2, 5000, 3),
    ],
)
def test_matrices_in_every_layout(rows, depth, columns, cpu_target):
    def layouts(x):
        spaced = np.repeat(x, 2, axis=1)[:, ::2]
        repeated = np.broadcast_to(x[:, :1], x.shape)
        return [x, np.asfortranarray(x), x[::-1, ::-1], spaced, repeated, x.astype(">E2")]

    for a in layouts(integers(rows, depth)):
        for b in layouts(integers(depth, columns, seed=1)):
            check(np.dot, a, b)


@pytest.mark.filterwarnings("ignore:numpy.dot received arrays")  # deprecated in NumPy 2.6
def test_stacks():
    a, b = integers(2, 3, 40), integers(4, 40, 5)
    for operand in (b, b[:1], b[::-1, :, :1], np.broadcast_to(b[0], b.shape), b.transpose(2, 1, 0)):
        check(np.dot, a, operand)
    check(np.tensordot, a, b, ([2], [1]))
    check(np.inner, a, a)


@pytest.mark.parametrize("length", [1, 31, 32, 33, 4097])
def test_vectors(length, threads):
    a, b = integers(length), integers(length, seed=1)
    for function in (np.dot, np.vdot, np.inner):
        check(function, a, b[::-1])
    for mode in ("full", "same", "valid"):
        check(np.convolve, a, integers(40), mode)
        check(np.correlate, a, integers(3), mode)


def test_long_sums_do_not_stall():
    ones = np.broadcast_to(bfloat16(1), 2**25)
    assert float(np.dot(ones, ones)) == 2**25


def test_nothing_is_carried_from_one_call_to_the_next():
    """Each out= starts where the last ended, as within one call, but the operands change."""
    a, b = integers(2, 40), integers(40, 20)
    outs = np.zeros((4, 2, 20), bfloat16)
    repeated = np.broadcast_to(a[0], a.shape)
    steps = [(out, integers(40, 20, seed=seed)) for seed, out in enumerate(outs)]
    b_bits = b.view(np.uint16)
    for out, weights in [(out, weights.view(np.uint16)) for out, weights in steps]:
        b_bits[...] = weights
        np.dot(repeated, b, out=out)
    for out, weights in steps:
        assert_same_values(out, bf16_round(as_float64(repeated) @ as_float64(weights)))


def test_threads_do_not_share_results():
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda n: check(np.dot, integers(30, 70, seed=n), integers(70, 50 + n)), range(16)
            )
        )


@pytest.mark.parametrize("depth", [2, 64])
@pytest.mark.parametrize(
    ("x", "y", "message"),
    [(1e30, 1e30, "overflow"), (np.inf, 0, "invalid"), (1e-20, 1e-20, "underflow")],
)
def test_errstate(depth, x, y, message):
    a, b = np.zeros((3, depth), bfloat16), np.zeros((depth, 20), bfloat16)
    a[2, 1], b[1] = x, y
    with np.errstate(all="raise"):
        for operands in [(a, b), (a[2], b[:, 0])]:
            with pytest.raises(FloatingPointError, match=message):
                np.dot(*operands)
        a[2, 1] = np.nan
        assert np.isnan(as_float64(np.dot(a, b))[2]).all()
