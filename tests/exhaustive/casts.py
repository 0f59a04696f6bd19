"""Checks astype from float32 to bfloat16 on all 2^32 values. The exit status is 1 on a miss.

The oracle does no rounding of its own bits. Between two neighbouring bfloat16 values lie 2^16
float32 values: those nearer to the first must give it, those nearer to the second must give that,
and the one halfway must give whichever is even.
"""

import argparse
import sys

import numpy as np
import sampling

import halfops

HALFWAY = 0x8000
INFINITY = 0x7F80


def count_misses(first: int, results: np.ndarray) -> int:
    """Of the float32 values whose high half is `first`, the number with a wrong result."""
    if first & 0x7FFF < INFINITY:
        end = HALFWAY + (first % 2 == 0)
        return int(
            np.count_nonzero(results[:end] != first) + np.count_nonzero(results[end:] != first + 1)
        )
    right = results & 0x7FFF > INFINITY
    if first & 0x7FFF == INFINITY:
        right[0] = results[0] == first
    return int(np.count_nonzero(~right))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    sampling.add_options(parser)
    rows = sampling.rows_of(parser, parser.parse_args())
    low_halves = np.arange(2**16, dtype=np.uint32)
    failed = False
    for target in halfops._core.cpu_targets():
        halfops._core.set_cpu_target(target)
        misses = 0
        with np.errstate(over="ignore"):
            for first in rows:
                results = (low_halves + (first << 16)).view(np.float32).astype(halfops.bfloat16)
                misses += count_misses(first, results.view(np.uint16))
        values = len(rows) * low_halves.size
        print(f"astype float32 to bfloat16, {target}: {misses} wrong of {values:,}", flush=True)
        failed |= misses > 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
