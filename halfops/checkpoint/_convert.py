"""`halfops convert`."""

import argparse
import fnmatch
from collections.abc import Iterator

import halfops
from halfops.checkpoint import _model
from halfops.checkpoint._console import Progress, print_json, say, warn
from halfops.checkpoint._errors import CheckpointError
from halfops.checkpoint._layouts import Checkpoint
from halfops.checkpoint._quantizing import Quantizer, fits, is_sensitive, linear_weights
from halfops.checkpoint._rounding_error import RoundingError
from halfops.checkpoint._shard import Entry
from halfops.checkpoint._tensors import DTYPES, Array, Stored, Tensor

_KINDS = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}


def _matching(names: list[str], option: str, patterns: list[str], among: str) -> set[str]:
    """A pattern may match a tensor's name, or that of any layer that it is in."""
    found: set[str] = set()
    for pattern in patterns:
        matches = [
            name
            for name in names
            if fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}.*")
        ]
        if not matches:
            example = f"; its names are like {names[len(names) // 2]}" if names else ""
            raise CheckpointError(f"{option} {pattern} matches no {among}{example}")
        found.update(matches)
    return found


def _choose(model: Checkpoint, arguments: argparse.Namespace) -> set[str]:
    if arguments.to in _KINDS:
        what, possible = "float tensor", [name for name, x in model.tensors.items() if x.is_float]
        chosen = set(possible)
    else:
        what, possible = "linear layer's weight", linear_weights(model)
        chosen = {name for name in possible if not is_sensitive(name)}
    if arguments.include:
        chosen = _matching(possible, "--include", arguments.include, f"{what} of {model.source}")
    names = [*model.tensors]
    chosen -= _matching(names, "--exclude", arguments.exclude, f"tensor of {model.source}")
    if arguments.to in _KINDS:
        return chosen

    unfit = {name for name in chosen if not fits(model.tensors[name], arguments.to)}
    if chosen == unfit:
        rule = " whose rows are a multiple of 16 long" if unfit else ""
        raise CheckpointError(f"{model.source} has no linear layer's weight to quantize{rule}")
    if unfit:
        warn(
            f"{len(unfit)} weights stay unquantized, as 16 does not divide their rows: {min(unfit)}"
        )
    if arguments.to == "nvfp4" and any(".experts." in name for name in chosen - unfit):
        warn(
            "transformers 5.27 ignores the global scales of experts, and so misreads them; "
            "for it, use --to fp8"
        )
    return chosen - unfit


def _cast(
    name: str, tensor: Tensor, kind: str, progress: Progress, error: RoundingError
) -> Iterator[tuple[str, Array]]:
    for piece in progress.pieces(tensor):
        if isinstance(tensor, Stored) and tensor.kind == kind:
            yield name, tensor.raw(piece)
            continue
        exact = tensor.read(piece)
        rounded = exact if exact.dtype == DTYPES[kind] else halfops.cast(exact, DTYPES[kind])
        if rounded is not exact:
            error.add(exact, rounded)
        yield name, rounded


def run(arguments: argparse.Namespace) -> int:
    [model], destination = _model.open_all(arguments)
    chosen = _choose(model, arguments)
    quantizer = None if arguments.to in _KINDS else Quantizer(model, arguments.to, chosen)
    if quantizer and destination.is_folder and (not model.folder or model.config is None):
        warn(f"{model.source} brings no config.json, so nothing will tell a loader of the scales")
    errors = {name: RoundingError() for name in model.tensors}
    kinds, jobs = {}, []
    with Progress(model.tensors.values()) as progress:
        for name, tensor in model.tensors.items():
            if quantizer and name in chosen:
                kinds[name], entries = arguments.to, quantizer.entries(name)
                parts = quantizer.parts(name, progress, errors[name].add)
            else:
                # Among quantized weights, float8 without a scale would be taken for one of them.
                is_narrow = tensor.is_float and tensor.kind not in (*_KINDS.values(), "F64")
                kept = model.plain_kind if is_narrow else tensor.kind
                kinds[name] = _KINDS[arguments.to] if name in chosen else kept
                entries = [Entry(name, kinds[name], tensor.shape)]
                parts = _cast(name, tensor, kinds[name], progress, errors[name])
            jobs.append(_model.Job(tensor, entries, parts))
        report = _model.write(destination, model, jobs, quantizer.config() if quantizer else None)

    overflow = {name: error.overflow for name, error in errors.items() if error.overflow}
    worst = max(errors, key=lambda name: errors[name].relative, default=None)
    worst = worst if worst is not None and errors[worst].relative else None
    if arguments.json:
        tensors = {
            name: {
                "from": model.tensors[name].kind,
                "to": kinds[name],
                "largest_error": error.largest,
                "relative_error": error.relative,
                "overflow": error.overflow,
            }
            for name, error in errors.items()
        }
        totals = {"worst": worst, "overflow": sum(overflow.values())}
        print_json(report | totals | {"tensors": tensors})
    else:
        _model.print_summary(report)
        if quantizer:
            say(f"quantized {len(chosen)} of {len(model.tensors)} tensors to {arguments.to}")
        if worst is not None:
            farthest = max(errors, key=lambda name: errors[name].largest)
            lines = [
                f"worst relative error: {errors[worst].relative:.3e} in {worst}",
                f"largest error: {errors[farthest].largest:.3e} in {farthest}",
            ]
        else:
            lines = [] if overflow else ["every value is exact"]
        for line in [] if arguments.as_example else lines:
            say(line)
    for name, count in overflow.items():
        warn(f"{count} values of {name} overflowed {DTYPES[kinds[name]].name}, and are infinite")
    return 0
