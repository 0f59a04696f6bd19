"""No kernel touches a byte outside its arrays, however they lie and however long they are."""

import ctypes
import errno
import os
import sys

import numpy as np
import pytest

import halfops
from address_space import between_guard_pages, copy_into, mostly_aliased
from calls import FAMILIES, every_call
from samples import BFLOAT16

pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="uses memfd_create")

# The distance between elements, whether the address is odd, and the lengths to try. Between them
# the lengths leave short and long tails after vectors and blocks.
PLACEMENTS = {
    "contiguous": (1, False, [1, 3, 8, 15, 17, 31, 32, 63, 65, 127, 256, 1025, 4099]),
    "reversed": (-1, False, [7, 32, 95]),
    "stride2": (2, False, [8, 32, 95]),
    "stride3": (3, False, [16, 95]),
    "odd_address": (1, True, [1, 95]),
}


@pytest.fixture(scope="module")
def regions():
    return [between_guard_pages(1 << 23) for _ in range(5)]


def assert_stay_in_bounds(calls, regions, step=1, odd=False):
    """A stray access ends the process. Away from the guards, the results must be the same."""

    def outcome(call, where):
        unused = iter(regions)
        return call.outcome(lambda x: copy_into(next(unused), x, where, step, odd))

    for call in calls:
        assert outcome(call, "start") == outcome(call, "middle") == outcome(call, "end"), call


def test_the_guards_are_there(regions, tmp_path):
    x = np.zeros(3, BFLOAT16)
    first, last = (copy_into(regions[0], x, end, 1, False).ctypes.data for end in ("start", "end"))
    refusal = errno.EINVAL if sys.platform == "win32" else errno.EFAULT
    with open(tmp_path / "bytes", "wb", buffering=0) as file:
        for inside, outside in [(first, first - 1), (last + 5, last + 6)]:
            assert file.write(ctypes.c_char.from_address(inside)) == 1
            with pytest.raises(OSError, match=os.strerror(refusal)):
                file.write(ctypes.c_char.from_address(outside))


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_beside_unmapped_pages(family, placement, regions, cpu_target):
    step, odd, lengths = PLACEMENTS[placement]
    for length in lengths:
        assert_stay_in_bounds(FAMILIES[family](length), regions, step, odd)


@pytest.mark.parametrize("family", FAMILIES)
def test_beside_unmapped_pages_in_several_tasks(family, regions):
    halfops.set_num_threads(2)
    assert_stay_in_bounds(FAMILIES[family](70_001), regions)


LONG = 2**31 + 100


# One test, since mapping the arrays costs as much as running through them.
@pytest.mark.heavy
def test_more_than_2_to_the_31_elements():
    x, y, z = (mostly_aliased(LONG, BFLOAT16) for _ in range(3))
    x[-2:] = [-1, 4]
    assert (halfops.argmin(x), halfops.argmax(x), np.argmax(x)) == (LONG - 2, LONG - 1, LONG - 1)
    assert (halfops.sum(x), halfops.max(x), x.min(), x @ x) == (3, 4, -1, 17)
    assert halfops.sum(x.reshape(-1, 2), axis=0).tolist() == [-1, 4]

    np.add(x, x, out=y)
    assert y[-3:].tolist() == [0, -2, 8]
    halfops.cast(x, BFLOAT16, out=y)
    assert y[-3:].tolist() == [0, -1, 4]
    halfops.adagrad_step(y, x, z, step=1, lr=1, rounding="nearest")
    assert (y[-3:].tolist(), z[-3:].tolist()) == ([0, 0, 3], [0, 1, 16])


def test_offsets_beyond_2_to_the_32_bytes():
    """Few elements, far apart, in memory that is otherwise never touched."""
    regions = [between_guard_pages(2**32 + 2**16) for _ in range(5)]

    def outcome(call, step_for):
        unused = iter(regions)
        return call.outcome(lambda x: copy_into(next(unused), x, "end", step_for(x), False))

    def far_apart(x):
        return (2**32 + 2**10) // (x.itemsize * max(x.size - 1, 1))

    for call in every_call(3):
        assert outcome(call, far_apart) == outcome(call, lambda x: 2), call


def test_a_result_too_large_to_index():
    column = np.broadcast_to(np.ones(1, BFLOAT16), (2**40, 1))
    with pytest.raises(ValueError, match="too big"):
        halfops.logaddexp(column, column.T)
