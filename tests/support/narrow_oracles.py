"""References for the narrow formats, from gfloat. Values are float64, and codes are uint8."""

import functools

import numpy as np
import pytest

import halfops
from oracles import as_float64, peer

NAMES = [
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "float6_e2m3fn",
    "float6_e3m2fn",
    "float4_e2m1fn",
]
NARROW = [np.dtype(getattr(halfops, name)) for name in NAMES]
E4M3, E5M2, E4M3UZ, E5M2UZ, E8M0, E2M3, E3M2, E2M1 = NARROW
each_narrow = pytest.mark.parametrize("dtype", NARROW, ids=NAMES)

GFLOAT_MODES = {
    "nearest": "TiesToEven",
    "nearest_away": "TiesToAway",
    "toward_zero": "TowardZero",
    "up": "TowardPositive",
    "down": "TowardNegative",
}
EXACT_MODES = [*GFLOAT_MODES, "odd"]


@functools.cache
def format_of(dtype):
    gfloat, formats = peer("gfloat"), peer("gfloat.formats")
    if dtype.name.endswith("fnuz"):
        precision, bias = {"float8_e4m3fnuz": (4, 8), "float8_e5m2fnuz": (3, 16)}[dtype.name]
        return gfloat.FormatInfo(
            dtype.name,
            8,
            precision,
            bias=bias,
            is_signed=True,
            domain=gfloat.Domain.Finite,
            has_nz=False,
            num_high_nans=0,
            has_subnormals=True,
            is_twos_complement=False,
        )
    wide = {"bfloat16": "bfloat16", "float16": "binary16", "float32": "binary32"}
    return getattr(formats, f"format_info_{wide.get(dtype.name) or 'ocp_' + dtype.name[7:11]}")


@functools.cache
def values_by_code(dtype):
    info = format_of(dtype)
    return np.array([peer("gfloat").decode_float(info, code).fval for code in range(2**info.k)])


def every_code(dtype):
    return np.arange(values_by_code(dtype).size, dtype=np.uint8).view(dtype)


def value_of(array):
    """The exact values of an array of any floating-point dtype."""
    array = np.asarray(array)
    if array.dtype.name not in NAMES:
        return as_float64(array)
    return values_by_code(NARROW[NAMES.index(array.dtype.name)])[array.view(np.uint8)]


def finite_codes(shape, dtype, seed=0, most=np.inf):
    """Random elements that are finite, and at most `most` in size."""
    sizes = np.abs(values_by_code(dtype))
    choices = np.flatnonzero(np.isfinite(sizes) & (sizes <= most)).astype(np.uint8)
    return np.random.default_rng(seed).choice(choices, shape).view(dtype)


def ties_of(dtype):
    """The values, the points halfway between them and those one step outside, of either sign."""
    values = values_by_code(dtype)
    grid = np.unique(np.abs(values[np.isfinite(values)]))
    beyond = 2 * grid[-1] if dtype == E8M0 else 2 * grid[-1] - grid[-2]
    grid = np.array([grid[0] / 2, *grid, beyond])
    points = np.concatenate([grid, (grid[1:] + grid[:-1]) / 2])
    return np.concatenate([points, -points])


@np.errstate(all="ignore")
def rounded(values, dtype, rounding="nearest", saturate=False):
    """What a cast must give. gfloat leaves open what a format has no value for."""
    gfloat, info = peer("gfloat"), format_of(dtype)
    values = np.asarray(values, np.float64)
    if rounding == "odd":
        inner = rounded(values, dtype, "toward_zero", saturate)
        outer = np.where(values < 0, *(rounded(values, dtype, way, True) for way in ("down", "up")))
        codes = gfloat.encode_ndarray(info, np.where(np.isfinite(inner), np.abs(inner), 1))
        return np.where((codes % 2 == 1) | ~np.isfinite(inner), inner, outer)
    if dtype == E8M0:
        rounding = "nearest_away" if rounding == "nearest" else rounding
        values = np.where(values > 0, np.maximum(values, info.smallest), np.nan)
    mode = gfloat.RoundMode[GFLOAT_MODES[rounding]]
    result = gfloat.round_ndarray(info, values, mode, saturate or not info.num_nans)
    return result if info.num_nans else np.where(np.isnan(values), info.max, result)
