"""Checks two-argument bfloat16 ufuncs on all 2^32 pairs of operands.

pairs_oracle.c computes every result in float64. A pair that it cannot decide, or on which it
disagrees with halfops, goes to tests/support/pair_oracles.py, which has mpmath.
"""

import argparse
import ctypes
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import sampling

import halfops
from halfops import _core

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "support"))

from oracles import as_float64, bf16_value  # noqa: E402
from pair_oracles import NAMES, expected  # noqa: E402

VALUES = 1 << 16
# The oracle computes these once for (a, b) and (b, a). halfops still computes both.
SYMMETRIC = {"add", "multiply", "logaddexp", "logaddexp2", "hypot"}
# More suspects than this are not near-ties, and would keep mpmath busy for hours.
MAX_SUSPECTS = 5_000_000


def build_oracle(directory):
    library = os.path.join(directory, "pairs_oracle.so")
    flags = ["-O3", "-march=native", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]
    compiler = shlex.split(os.environ.get("CC", "cc"))
    source = HERE / "pairs_oracle.c"
    subprocess.run(
        [*compiler, *flags, "-shared", "-fPIC", source, "-o", library, "-lm"], check=True
    )
    return ctypes.CDLL(library)


def address(array):
    return ctypes.c_void_p(array.ctypes.data)


def find_suspects(oracle, name, a_values):
    """Yields (output index, a bits, b bits, results), for the pairs that need a second opinion."""
    ufunc = getattr(np, name)
    parts = ["floor_divide", "remainder"] if name == "divmod" else [name]
    every = np.arange(VALUES, dtype=np.uint16).view(halfops.bfloat16)
    dtype = ufunc.resolve_dtypes((every.dtype, every.dtype, *[None] * ufunc.nout))[-1]
    assert dtype in (np.dtype(bool), every.dtype)
    actual = np.empty((len(parts), VALUES), dtype)
    wanted = np.empty((len(parts), VALUES), np.uint16)
    suspects = np.empty(VALUES, np.uint16)
    rows = [(address(w), address(r)) for w, r in zip(wanted, actual, strict=True)]
    suspects_address = address(suspects)

    for a in a_values:
        # The pairs with a smaller b were met in earlier rows, if no row is left out.
        first = a if name in SYMMETRIC and len(a_values) == VALUES else 0
        for part, (wanted_row, _) in zip(parts, rows, strict=True):
            getattr(oracle, f"expect_{part}")(a, first, wanted_row)
        for order in (1, -1) if name in SYMMETRIC else (1,):
            ufunc(*(every[a : a + 1], every[first:])[::order], out=tuple(actual[:, first:]))
            for output, row in enumerate(rows):
                if count := oracle.find_suspects(*row, dtype.itemsize, first, suspects_address):
                    b = suspects[:count].copy()
                    yield output, *(np.full_like(b, a), b)[::order], actual[output, b]


def check(oracle, name, a_values):
    """Returns the number of pairs that had a second opinion, and the number of wrong results."""
    reviewed = misses = 0
    for output, a, b, actual in find_suspects(oracle, name, a_values):
        right = expected(name, bf16_value(a), bf16_value(b))[output].astype(np.float64)
        found = actual.astype(np.float64) if actual.dtype == bool else as_float64(actual)
        same = (found.view(np.uint64) == right.view(np.uint64)) | (
            np.isnan(found) & np.isnan(right)
        )
        for i in np.flatnonzero(~same)[: max(0, 10 - misses)]:
            print(f"  {name}({a[i]:#06x}, {b[i]:#06x}) is {found[i]}, not {right[i]}")
        reviewed += len(a)
        misses += int((~same).sum())
        if reviewed > MAX_SUSPECTS:
            sys.exit(f"{name}: stopped after {reviewed} suspect pairs, {misses} of them wrong")
    return reviewed, misses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="ufunc", help=f"from {', '.join(NAMES)}")
    sampling.add_options(parser)
    options = parser.parse_args()
    names, a_values = options.names or NAMES, sampling.rows_of(parser, options)
    if unknown := set(names) - set(NAMES):
        parser.error(f"no oracle for {', '.join(sorted(unknown))}")
    halfops.set_num_threads(1)
    failed = False
    with tempfile.TemporaryDirectory() as directory, np.errstate(all="ignore"):
        oracle = build_oracle(directory)
        for name in names:
            start = time.process_time()
            reviewed, misses = check(oracle, name, a_values)
            failed |= misses > 0
            print(
                f"{name} on {_core.get_cpu_target()}: {misses} wrong "
                f"of {len(a_values) * VALUES:,} pairs ({reviewed} had a second opinion; "
                f"{time.process_time() - start:.0f} s of CPU)",
                flush=True,
            )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
