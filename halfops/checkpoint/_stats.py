"""`halfops stats`."""

import argparse
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

import halfops
from halfops.checkpoint._console import Progress, Table, print_json, shape_text
from halfops.checkpoint._files import Files
from halfops.checkpoint._layouts import Checkpoint
from halfops.checkpoint._rounding_error import norm
from halfops.checkpoint._tensors import DTYPES, Array, Tensor

_COLUMNS = {"dtype": "7", "shape": ">14", "mean": ">13", "std": ">13", "norm": ">13"}
_COLUMNS |= {"non-finite": ">10", "min": ">13", "max": ">13"}
_FIGURES = ("mean", "std", "norm", "non_finite", "min", "max")
_EXAMPLE_COLUMNS = 6


def _extremes(x: Array) -> tuple[float, float]:
    if x.dtype == np.float64:
        return float(x.min()), float(x.max())
    return float(halfops.min(x)), float(halfops.max(x))


def _mean_and_std(x: Array, largest: float) -> tuple[float, float]:
    if x.dtype != np.float64:
        return float(halfops.mean(x, dtype=np.float64)), float(halfops.std(x, dtype=np.float64))
    unit = 2.0 ** (math.frexp(largest)[1] - 1)  # Squares could overflow.
    x = x / unit
    return float(x.mean()) * unit, float(x.std()) * unit


class _Figures:
    """Of the finite values, gathered piece by piece."""

    def __init__(self) -> None:
        self.count = self.non_finite = 0
        self.mean = self.std = self.min = self.max = math.nan
        self.norm = 0.0

    @np.errstate(all="ignore")
    def add(self, x: Array) -> Array:
        """Returns the finite values."""
        low, high = _extremes(x)
        if not (math.isfinite(low) and math.isfinite(high)):
            size, x = x.size, x[np.isfinite(x)]
            self.non_finite += size - x.size
            if not x.size:
                return x
            low, high = _extremes(x)
        mean, std = _mean_and_std(x, max(-low, high))
        if self.count:
            new = x.size / (self.count + x.size)
            old, gap = 1 - new, mean - self.mean
            std = math.hypot(self.std * old**0.5, std * new**0.5, gap * (old * new) ** 0.5)
            mean, low, high = self.mean + gap * new, min(low, self.min), max(high, self.max)
        self.mean, self.std, self.min, self.max = mean, std, low, high
        self.count += x.size
        self.norm = math.hypot(self.norm, norm(x))
        return x


def run(arguments: argparse.Namespace) -> int:
    model: Files
    tensors: Mapping[str, Tensor]
    if arguments.as_example:
        model = Files(*arguments.checkpoints)
        tensors = dict(sorted(model.stored.items()))
    else:
        model = Checkpoint(*arguments.checkpoints)
        tensors = model.tensors
    plot = None
    if arguments.plot:
        from halfops.checkpoint._plot import Plot

        plot = Plot(arguments.plot, model, tensors)
    columns = dict([*_COLUMNS.items()][: _EXAMPLE_COLUMNS if arguments.as_example else None])
    table = None if arguments.json else Table(tensors, columns)
    rows: dict[str, Any] = {}
    with Progress(tensors.values()) as progress:
        for name, tensor in tensors.items():
            is_integer = tensor.kind in DTYPES and DTYPES[tensor.kind].kind in "biu"
            row: dict[str, Any] = dict.fromkeys(_FIGURES)
            if tensor.is_float or (is_integer and not arguments.as_example):
                figures = _Figures()
                for piece in progress.pieces(tensor):
                    x = tensor.read(piece)
                    finite = figures.add(x if tensor.is_float else x.astype(np.float64))
                    if plot and tensor.is_float:
                        plot.add(name, finite)
                row = {key: getattr(figures, key) for key in _FIGURES}
            else:
                progress.skip(tensor)
            if table:
                table.row(name, tensor.kind, shape_text(tensor.shape), *row.values())
            else:
                rows[name] = {"dtype": tensor.kind, "shape": tensor.shape} | row
    if plot:
        plot.save()
    if not table:
        print_json({"tensors": rows})
    return 0
