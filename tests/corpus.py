"""Prints a digest of what every function gives on seeded inputs, a line for each family of calls
and place to compute. Two builds give the same bits if they print the same lines:

    PYTHONPATH=BUILD:tests/support python tests/corpus.py
"""

import contextlib
import hashlib

import numpy as np

import halfops
from backends import map_arrays, open_backend
from calls import FAMILIES
from halfops import _core
from samples import FORMATS, array_of, bits_of, random_bits

LENGTHS = [1, 7, 33, 100, 1025, 4099, 70_001]
GPU_LENGTHS, GPU_FAMILIES = [7, 100], ["elementwise", "steps", "reductions"]


def spread(x, rng):
    return array_of(rng.normal(0, 3, x.shape), x.dtype)


def any_bits(x, rng):
    return random_bits(x.shape, x.dtype, rng.integers(1 << 32))


def canonical(x):
    """The bytes, with every NaN alike."""
    x = np.asarray(x)
    if x.dtype.name in FORMATS and x.dtype.isnative:
        return np.where(np.isnan(x), 0x7FFF, bits_of(x)).tobytes()
    return x.tobytes()


def add_outcome(digest, call, backend, fill, rng):
    arrays = []

    def refill(x):
        fits = x.dtype.name in FORMATS and x.dtype.isnative
        arrays.append(fill(x, rng) if fits else x.copy())
        return arrays[-1]

    args, kwargs = map_arrays(refill, (call.args, call.kwargs))
    result = backend.call(call.function, *args, **kwargs)
    map_arrays(arrays.append, np.asarray(result) if np.isscalar(result) else result)
    for array in arrays:
        digest.update(canonical(array))


def main():
    gpus = ["cuda", "cuda-staged"] if halfops.cuda.is_available() else []
    for name in *_core.cpu_targets(), *gpus:
        with contextlib.closing(open_backend(name)) as backend, np.errstate(all="ignore"):
            for family in GPU_FAMILIES if backend.is_cuda else FAMILIES:
                for length in GPU_LENGTHS if backend.is_cuda else LENGTHS:
                    digest, rng = hashlib.sha256(), np.random.default_rng(length)
                    for call in FAMILIES[family](length):
                        if name == "cuda-staged" and call.function is halfops.weighted_sum:
                            continue
                        for fill in (spread, any_bits):
                            add_outcome(digest, call, backend, fill, rng)
                    print(name, family, length, digest.hexdigest()[:16])


if __name__ == "__main__":
    main()
