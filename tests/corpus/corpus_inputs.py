"""Arrays whose bits are the same everywhere. They come from a hash and from exact operations, so
they depend neither on NumPy's generators nor on a mathematical library. Nothing may write to them.
"""

import functools
import hashlib

import numpy as np

import halfops

BFLOAT16 = np.dtype(halfops.bfloat16)
FLOAT16, FLOAT32, FLOAT64 = map(np.dtype, "efd")
WIDE = [BFLOAT16, FLOAT16, FLOAT32]
NARROW = [np.dtype(getattr(halfops, name)) for name in sorted(halfops.__all__) if "float" in name]
NARROW.remove(BFLOAT16)
OURS = [BFLOAT16, *NARROW]
E4M3, E8M0 = np.dtype(halfops.float8_e4m3fn), np.dtype(halfops.float8_e8m0fnu)


def bits_of(x):
    return x.view(f"u{x.itemsize}")


def noise(dtype, shape, seed=0):
    """Any bits."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    stream = hashlib.shake_128(repr((size, seed)).encode()).digest(size)
    return np.frombuffer(stream, dtype).reshape(shape)


@functools.cache
def every_value(dtype):
    return np.arange(1 << 8 * dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)


@functools.cache
def special(dtype):
    """Zero, the ends of the subnormals and of the normals, one, infinity and NaNs, of each sign."""
    if dtype.itemsize == 1:
        return every_value(dtype)
    unit, sign = 1 << int(np.finfo(dtype).nmant), 1 << 8 * dtype.itemsize - 1
    infinity = sign - unit
    one = infinity // unit // 2 * unit
    sizes = [0, 1, unit - 1, unit, one - unit, one, one + 1, one + unit + unit // 2, infinity - 1]
    sizes += [infinity, infinity + 1, infinity + unit // 2]
    return np.array(sizes + [sign | size for size in sizes], f"u{dtype.itemsize}").view(dtype)


@functools.cache
def wild(dtype, shape, seed=0):
    """Every exponent alike, with a special value in every fifth place."""
    x = noise(f"u{dtype.itemsize}", shape, seed).copy()
    places, values = x.reshape(-1)[::5], bits_of(special(dtype))
    places[:] = values[noise("u2", places.size, seed + 1) % values.size]
    return x.view(dtype)


@functools.cache
def tame(dtype, shape, seed=0, exponent=0):
    """Of either sign and with any fraction, from 1/16 to 16 times 2**exponent, if the format has
    that range. The narrow formats give any code but their highest ones."""
    bits = noise(f"u{dtype.itemsize}", shape, seed)
    if dtype.itemsize == 1:
        return (bits % 16 + 120 if dtype == E8M0 else bits & 0xBF | 1).view(dtype)
    fraction, sign = int(np.finfo(dtype).nmant), 1 << 8 * dtype.itemsize - 1
    bias = (sign >> fraction + 1) - 1
    lowest = min(max(bias - 4 + exponent, 0), 2 * bias - 7)
    return ((bits & (sign | (8 << fraction) - 1)) + (lowest << fraction)).view(dtype)


def positive(x):
    width = {"float4": 4, "float6": 6}.get(x.dtype.name[:6], 8 * x.itemsize)
    return (bits_of(x) & (1 << width - 1) - 1).view(x.dtype)


def kinds(dtype, shape, seed=0):
    """Ordinary values, those whose squares underflow, those whose sums overflow, and any."""
    exponents = [0] if dtype.itemsize == 1 else [0, -2000, 2000]
    return [*(tame(dtype, shape, seed, power) for power in exponents), wild(dtype, shape, seed)]


@functools.cache
def whole(dtype, shape, seed=0):
    """Integers from -8 to 7, whose sums and sums of products are exact in any order."""
    x = (noise("i1", shape, seed) >> 4).astype(np.float32)
    return x.astype(dtype) if dtype.kind == "f" else (bits_of(x) >> 16).astype("u2").view(dtype)


@functools.cache
def near_ties(dtype, count):
    """float32 or float64 values with few bits, and their neighbours. So many lie at, just
    under and just over a tie of each shorter format, from under its range to over it."""
    lengths = np.array([2, 3, 4, 5, 6, 9, 10, 12, 13, 25, 26])[noise("u1", count, 2) % 11]
    fractions = noise("i4", count, 1) & -(1 << 31 - lengths)
    exponents = noise("i1", count, 3).astype("i4") * 9 // 8 >> noise("u1", count, 4) % 4
    with np.errstate(all="ignore"):
        x = np.ldexp(fractions.astype(FLOAT64), exponents - 31).astype(dtype)
    return (bits_of(x) + noise("u1", count, 5) % 3 - 1).view(dtype)
