"""`halfops merge`."""

import argparse
import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

import halfops
from halfops.checkpoint import _model
from halfops.checkpoint._console import Progress, print_json, warn
from halfops.checkpoint._errors import CheckpointError
from halfops.checkpoint._layouts import Checkpoint
from halfops.checkpoint._rounding_error import norm
from halfops.checkpoint._shard import Entry
from halfops.checkpoint._tensors import DTYPES, WIDE, Array, Piece, Tensor

# The most checkpoints of which a whole piece is in memory at once.
_AT_ONCE = 16


def _check_alike(first: Checkpoint, other: Checkpoint) -> None:
    if unmatched := first.tensors.keys() ^ other.tensors.keys():
        name = min(unmatched)
        lacking = other if name in first.tensors else first
        raise CheckpointError(f"only one of the checkpoints has {name}: {lacking.source} lacks it")
    for name, a in first.tensors.items():
        b = other.tensors[name]
        if a.shape != b.shape:
            raise CheckpointError(
                f"{name} has shapes {a.shape} and {b.shape}, in {a.path} and {b.path}"
            )
        if a.kind != b.kind and not (a.is_float and b.is_float):
            raise _differs(name, a, b)


def _differs(name: str, a: Tensor, b: Tensor) -> CheckpointError:
    return CheckpointError(
        f"{name} differs in {a.path} and {b.path}, and only floats can be merged"
    )


def _kind_of_sum(name: str, models: list[Checkpoint]) -> str:
    if not (first := models[0].tensors[name]).is_float:
        return first.kind
    kinds = {
        kind if (kind := model.tensors[name].kind) in WIDE else model.plain_kind for model in models
    }
    return kinds.pop() if len(kinds) == 1 else "F64" if "F64" in kinds else "F32"


@np.errstate(all="ignore")
def _sum(terms: list[Array], weights: list[float], kind: str) -> Array:
    total = np.empty(terms[0].shape, DTYPES[kind])
    if kind != "F64":
        halfops.weighted_sum(terms, weights, out=total)
        return total
    np.multiply(halfops.cast(terms[0], np.float64), weights[0], out=total)
    for term, weight in zip(terms[1:], weights[1:], strict=True):
        total += weight * halfops.cast(term, np.float64)
    return total


def _split(piece: Piece, count: int) -> Iterator[Piece]:
    """Cuts a piece into `count` or so, within rows only at multiples of any block."""
    rows, columns = piece
    height = -(-len(rows) // count)
    width = len(columns) if len(rows) >= count else -(-len(columns) * len(rows) // count // 32) * 32
    height = height if width >= len(columns) else 1
    for top in range(0, len(rows), height):
        for left in range(0, len(columns), width):
            yield Piece(rows[top : top + height], columns[left : left + width])


def _parts(
    entry: Entry,
    tensors: list[Tensor],
    weights: list[float],
    progress: Progress,
    overflow: Counter[str],
) -> Iterator[tuple[str, Array]]:
    first, *others = tensors
    for whole in progress.pieces(first):
        if first.is_float:
            for piece in _split(whole, -(-len(tensors) // _AT_ONCE)):
                # A mapping holds a file descriptor, of which a process may have few.
                terms = [np.require(tensor.read(piece), requirements="O") for tensor in tensors]
                total = _sum(terms, weights, entry.kind)
                if not math.isfinite(norm(total, math.inf)):
                    finite = np.all([np.isfinite(term) for term in terms], axis=0)
                    overflow[entry.name] += int(np.count_nonzero(finite & ~np.isfinite(total)))
                yield entry.name, total
        else:
            x = first.read(whole)
            for other in others:
                if not np.array_equal(x, other.read(whole)):
                    raise _differs(entry.name, first, other)
            yield entry.name, x


def run(arguments: argparse.Namespace) -> int:
    models, destination = _model.open_all(arguments)
    first = models[0]
    for other in models[1:]:
        _check_alike(first, other)
    jobs = []
    overflow: Counter[str] = Counter()
    with Progress(first.tensors.values()) as progress:
        for name, tensor in first.tensors.items():
            entry = Entry(name, _kind_of_sum(name, models), tensor.shape)
            terms = [model.tensors[name] for model in models]
            parts = _parts(entry, terms, arguments.weights, progress, overflow)
            jobs.append(_model.Job(tensor, [entry], parts))
        report = _model.write(destination, first, jobs)
    if arguments.json:
        print_json(report | {"weights": arguments.weights, "overflow": overflow.total()})
    else:
        _model.print_summary(report)
    for name, count in (+overflow).items():
        warn(f"{count} values of {name} overflowed, and are not finite")
    return 0
