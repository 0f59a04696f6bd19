"""Inputs off the main path. Nothing may be slower than ml_dtypes, and no reduction than PyTorch."""

import re
from dataclasses import replace

import numpy as np

import halfops
from libraries import ML_DTYPES, OURS, TORCH, Operand, rows_of, square
from rows import LEVEL, OUT, Row, X, on_numpy, only, reduction, softmax, times, ufunc

AWKWARD = {
    "stride 2": Operand(lambda n: (2 * n,), view=lambda x: x[::2]),
    "transposed": Operand(lambda n: square(n)[::-1], view=lambda x: x.T),
    "NaN": Operand(fill="NaN"),
    "-inf": Operand(fill="infinite"),
    "subnormal": Operand(fill="subnormal"),
}


def elementwise_cliffs(name: str) -> list[Row]:
    calls, unary = only(ufunc(name), OURS, ML_DTYPES, TORCH), getattr(np, name).nin == 1
    cases = {}
    for label, x in AWKWARD.items():
        out = replace(OUT, shape=square) if label == "transposed" else OUT
        cases[label] = ((x, out) if unary else (x, x, out)), calls
    if not unary:
        for last in (3, 64):
            x, row = Operand(rows_of(last)), Operand(lambda n, last=last: (last,))
            cases[f"last axis of {last}"] = (x, row, replace(OUT, shape=x.shape)), calls
        cases["scalar operand"] = (X, Operand(lambda n: ()), OUT), calls
        in_place = {key: lambda a, b, call=call: call(a, b, a) for key, call in calls.items()}
        cases["in place"] = (X, X), in_place
    return [Row(f"{name}, {label}", *case, times({ML_DTYPES: 1})) for label, case in cases.items()]


def reduction_cliffs(name: str) -> list[Row]:
    cases: dict[str, tuple[Operand, int | None]] = {key: (x, None) for key, x in AWKWARD.items()}
    cases |= {dtype: (Operand(dtype=dtype), None) for dtype in ("float16", "float32")}
    for last in (3, 64):
        cases[f"rows of {last}"] = Operand(rows_of(last)), 1
        cases[f"{last} columns"] = Operand(rows_of(last)), 0
    rows = []
    for label, (x, axis) in cases.items():
        peers = [ML_DTYPES, TORCH] if x.dtype == "bfloat16" else [TORCH]
        calls = only(reduction(name, axis), OURS, *peers)
        rows.append(Row(f"{name}, {label}", (x,), calls, times(dict.fromkeys(peers, 1))))
    return rows


def other_dtypes() -> list[Row]:
    """NumPy has its own ufunc loops for these, so it is the halfops functions that are timed."""
    calls = only(ufunc("logaddexp"), TORCH) | {
        OURS: lambda a, b, out: halfops.logaddexp(a, b, out=out)
    }
    inputs = [Operand(dtype=dtype) for dtype in ("float16", "float32")]
    return [
        Row(f"logaddexp, {x.dtype}", (x, x, replace(x, is_output=True)), calls, LEVEL)
        for x in inputs
    ]


def softmax_cliffs(name: str) -> list[Row]:
    cases = {f"rows of {last}": (Operand(rows_of(last)), 1) for last in (3, 50, 64, 50257)}
    cases["axis 0"] = Operand(square), 0
    cases["-inf"] = Operand(square, fill="infinite"), 1
    cases |= {dtype: (Operand(square, dtype), 1) for dtype in ("float16", "float32")}
    cases["float32 rows of 20"] = Operand(rows_of(20), "float32"), 1
    return [
        Row(
            f"{name}, {label}",
            (x, replace(x, is_output=True)),
            only(softmax(name, axis), OURS, TORCH),
            LEVEL,
        )
        for label, (x, axis) in cases.items()
    ]


def short_loops() -> list[Row]:
    """NumPy calls the dtype once for every few elements."""
    triples, mask = Operand(rows_of(3)), Operand(dtype="bool", fill="half")
    cases = {
        "np.add, random where=": (
            (X, X, mask, OUT),
            lambda a, b, where, out: np.add(a, b, out, where=where),
        ),
        "np.sum, rows of 3": ((triples,), lambda x: x.sum(1)),
        "np.sum, 3 columns": ((triples,), lambda x: x.sum(0)),
        "np.sum with dtype=bfloat16, 3 columns": ((triples,), lambda x: x.sum(0, x.dtype)),
        "np.max, rows of 3": ((triples,), lambda x: x.max(1)),
        "np.max, 3 columns": ((triples,), lambda x: x.max(0)),
        "np.argmax, rows of 3": ((triples,), lambda x: x.argmax(1)),
        "np.convolve, 9 taps": ((X, Operand(lambda n: (9,))), np.convolve),
    }
    return [
        Row(name, operands, only(on_numpy(call), OURS, ML_DTYPES), times({ML_DTYPES: 1}))
        for name, (operands, call) in cases.items()
    ]


# Memory limits the first kind, and NumPy calls the others a row or a few elements at a time.
CANNOT_SCALE = re.compile(
    r"^(add|sum|max|argmax|norm),|^np\.|^(logaddexp|exp), (transposed|last axis)"
)
REDUCTIONS = ("sum", "max", "argmax", "norm", "var", "logsumexp")
CLIFFS = [
    replace(row, scales=not CANNOT_SCALE.search(row.name))
    for rows in (
        *map(elementwise_cliffs, ("add", "logaddexp", "exp")),
        other_dtypes(),
        *map(reduction_cliffs, REDUCTIONS),
        *map(softmax_cliffs, ("softmax", "log_softmax")),
        short_loops(),
    )
    for row in rows
]
