"""`halfops diff`."""

import argparse
import math
from typing import Any

import numpy as np

import halfops
from halfops.checkpoint._console import Progress, Table, print_json, say, shape_text
from halfops.checkpoint._layouts import Checkpoint
from halfops.checkpoint._rounding_error import norm, ratio
from halfops.checkpoint._tensors import Array, Tensor

_COLUMNS = {"largest": ">13", "relative": ">13", "cosine": ">11", "changed": ">10"}


def _widen(x: Array, is_float: bool) -> Array:
    wide: Array = halfops.cast(x, np.float64) if is_float else x.astype(np.result_type(x, "f8"))
    return wide


@np.errstate(all="ignore")
def _compare(first: Tensor, second: Tensor, progress: Progress) -> dict[str, Any]:
    """NaN equals NaN here. A NaN or an infinity in one alone is an infinite error."""
    largest = error = size_a = size_b = cosine = 0.0
    changed = 0
    for piece in progress.pieces(first):
        x, y = first.read(piece).ravel(), second.read(piece).ravel()
        a, b = _widen(x, first.is_float), _widen(y, second.is_float)
        # float64 does not hold every integer.
        differs = a != b if first.is_float or second.is_float else x != y
        if not (finite := np.isfinite(a) & np.isfinite(b)).all():
            differs &= ~(np.isnan(a) & np.isnan(b))
            if (differs & ~finite).any():
                largest = error = math.inf
            a, b = a[finite], b[finite]
        changed += int(np.count_nonzero(differs))
        largest = max(largest, norm(gap := b - a, math.inf))
        error = math.hypot(error, norm(gap))
        # The cosine is kept as such, because a sum of products could overflow.
        norm_a, norm_b = norm(a), norm(b)
        total_a, total_b = math.hypot(size_a, norm_a), math.hypot(size_b, norm_b)
        if total_a and total_b:
            cosine *= size_a / total_a * (size_b / total_b)
            cosine += float(np.vdot(a / total_a, b / total_b).real)
        size_a, size_b = total_a, total_b
    return {
        "dtypes": [first.kind, second.kind],
        "largest_error": largest,
        "relative_error": ratio(error, size_a),
        "cosine": float(np.clip(cosine, -1, 1) if size_a and size_b else math.nan)
        if changed
        else 1.0,
        "changed": ratio(changed, first.size),
    }


def run(arguments: argparse.Namespace) -> int:
    first, second = map(Checkpoint, arguments.checkpoints)
    a, b = first.tensors, second.tensors
    shared = [name for name in a if name in b and a[name].shape == b[name].shape]
    reshaped = {
        name: [a[name].shape, b[name].shape]
        for name in a
        if name in b and a[name].shape != b[name].shape
    }
    alone = [name for name in a if name not in b], [name for name in b if name not in a]

    table = None if arguments.json else Table(shared, _COLUMNS)
    rows = {}
    with Progress(a[name] for name in shared) as progress:
        for name in shared:
            row = rows[name] = _compare(a[name], b[name], progress)
            tolerance = arguments.tolerance if a[name].is_float or b[name].is_float else 0
            row["same"] = not row["changed"] or 0 < tolerance >= row["relative_error"]
            if table:
                errors = row["largest_error"], row["relative_error"]
                table.row(name, *errors, f"{row['cosine']:.8f}", f"{100 * row['changed']:.4g}%")

    differing = sum(not row["same"] for row in rows.values()) + len(reshaped) + sum(map(len, alone))
    if arguments.json:
        lists = {"only_in_first": alone[0], "only_in_second": alone[1], "shapes_differ": reshaped}
        print_json({"same": not differing, **lists, "tensors": rows})
    else:
        for checkpoint, names in zip((first, second), alone, strict=True):
            for name in names:
                say(f"only in {checkpoint.source}: {name}")
        for name, shapes in reshaped.items():
            left, right = map(shape_text, shapes)
            say(f"shapes differ: {name} is {left} in {a[name].path} and {right} in {b[name].path}")
        margin = f" by more than {arguments.tolerance:g}" if arguments.tolerance else ""
        say(f"{differing} of {len(a.keys() | b.keys())} tensors differ{margin}")
    return 1 if differing else 0
