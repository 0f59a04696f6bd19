"""Checks astype from float32 to each narrow format on all 2^32 values. Exits with 1 on a miss.

A row is the 2^16 values that share their high half. gfloat rounds its first, its second and its
last. The latter two must agree, and since rounding keeps the order, so must all between them.
"""

import argparse
import functools
import sys
from pathlib import Path

import numpy as np
import sampling

import halfops

sys.path.append(str(Path(__file__).parents[1] / "support"))
import narrow_oracles
from oracles import assert_same_values


def expected_values(rows: list[int], dtype: np.dtype) -> np.ndarray:
    """For each row, the value of its first element and that of the others."""
    bits = np.array(rows, np.uint32)[:, None] << 16 | np.array([0, 1, 0xFFFF], np.uint32)
    values = narrow_oracles.rounded(bits.view(np.float32), dtype)
    assert_same_values(values[:, 1], values[:, 2])
    return values[:, :2]


def count_misses(results: np.ndarray, value: float) -> int:
    codes = results.view(np.uint8)
    found = narrow_oracles.value_of(results[:1] if codes.min() == codes.max() else results)
    same = (found == value) & (np.signbit(found) == np.signbit(value))
    wrong = ~np.isnan(found) if np.isnan(value) else ~same
    return int(np.count_nonzero(wrong)) * (results.size // found.size)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    sampling.add_options(parser)
    parser.add_argument("--cuda", action="store_true", help="check halfops.cast on the GPU instead")
    options = parser.parse_args()
    rows = list(sampling.rows_of(parser, options))
    convert = functools.partial(halfops.cast, device="cuda") if options.cuda else np.astype
    low_halves = np.arange(2**16, dtype=np.uint32)
    failed = False
    for dtype in narrow_oracles.NARROW:
        expected = expected_values(rows, dtype)
        for target in ["cuda"] if options.cuda else halfops._core.cpu_targets():
            if not options.cuda:
                halfops._core.set_cpu_target(target)
            misses = 0
            with np.errstate(all="ignore"):
                for row, (first, others) in zip(rows, expected, strict=True):
                    results = convert((low_halves + (row << 16)).view(np.float32), dtype)
                    misses += count_misses(results[:1], first) + count_misses(results[1:], others)
            values = len(rows) * low_halves.size
            print(f"float32 to {dtype}, {target}: {misses} wrong of {values:,}", flush=True)
            failed |= misses > 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
