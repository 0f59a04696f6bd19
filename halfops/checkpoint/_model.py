"""Writes the result of a command: one file, or a folder that loads as a model."""

import argparse
import itertools
import json
import os
import shutil
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from halfops.checkpoint._console import say
from halfops.checkpoint._destination import Destination
from halfops.checkpoint._errors import CheckpointError
from halfops.checkpoint._files import (
    CONFIG,
    INDEX,
    MODELOPT_CONFIG,
    MODULES,
    WEIGHTS,
    refuse_pointer,
)
from halfops.checkpoint._layouts import Checkpoint
from halfops.checkpoint._shard import Entry, write_shard
from halfops.checkpoint._tensors import WIDE, Array, Stored, Tensor

# Copies of the weights in other formats, and a trainer's state. They would be out of date.
_WEIGHT_FILES = [".safetensors", ".index.json", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack"]
_WEIGHT_FILES += [".ot", ".onnx", ".onnx_data", ".gguf", ".tflite", ".distcp"]
_QUANTIZATION_FILES = {MODELOPT_CONFIG, "recipe.yaml"}
_QUANTIZATION_KEYS = {"quantization_config", "compression_config"}
_DTYPE_KEYS = {"dtype", "torch_dtype"}


class Job(NamedTuple):
    """What becomes of one tensor. `parts` is lazy, and yields the pieces of `entries` by name."""

    source: Tensor
    entries: list[Entry]
    parts: Iterable[tuple[str, Array]]


def names_folder(arguments: argparse.Namespace, input_is_folder: bool = True) -> bool:
    output = arguments.output
    if arguments.as_example:
        return False
    if output.endswith(("/", os.sep)):
        return True
    return not output.endswith(".safetensors") and (input_is_folder or os.path.isdir(output))


def open_all(arguments: argparse.Namespace) -> tuple[list[Checkpoint], Destination]:
    """The first checkpoint gives a folder its shards, its configuration and its tokenizer."""
    first, *others = arguments.checkpoints
    inputs = [Checkpoint(first, companions=names_folder(arguments)), *map(Checkpoint, others)]
    for tensor in (tensor for each in inputs for tensor in each.tensors.values()):
        if isinstance(tensor, Stored):
            tensor.check_dtype()
    destination = Destination(
        Path(arguments.output),
        [] if arguments.as_example else inputs,
        is_folder=names_folder(arguments, inputs[0].folder is not None),
        force=arguments.force,
    )
    return inputs, destination


def _holds_weights(path: Path) -> bool:
    files = path.rglob("*") if path.is_dir() else [path]
    return any(file.name.endswith(tuple(_WEIGHT_FILES)) for file in files)


def _companions(model: Checkpoint, output: Path) -> tuple[list[Path], list[str]]:
    """The other files to copy, such as the tokenizer's, and the names of what is left out."""
    copied: list[Path] = []
    left_out: list[str] = []
    if not model.folder:
        return copied, left_out
    rewritten = {model.index, model.folder / CONFIG, *model.shards}
    rewritten |= {folder for shard in model.shards for folder in shard.parents}
    for path in sorted(model.folder.glob("[!.]*")):
        if path in rewritten or (output.exists() and path.exists() and output.samefile(path)):
            continue
        if path.name in _QUANTIZATION_FILES or (_holds_weights(path) and not path.match(MODULES)):
            left_out.append(path.name)
            continue
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            if file.is_file() or not file.exists():
                with open(file, "rb") as opened:
                    refuse_pointer(file, opened.read(64))
                copied.append(file)
    return copied, left_out


def _updated(config: dict[str, Any], dtype: str | None) -> dict[str, Any]:
    """Without quantization and with the dtype, also in parts such as `text_config`."""
    updated = {key: value for key, value in config.items() if key not in _QUANTIZATION_KEYS}
    for key, value in updated.items():
        if key in _DTYPE_KEYS and dtype:
            updated[key] = dtype
        elif key.endswith("config") and isinstance(value, dict):
            updated[key] = _updated(value, dtype)
    return updated


def _main_dtype(entries: Iterable[Entry]) -> str | None:
    """The dtype that most float values have."""
    counts: Counter[str] = Counter()
    for entry in entries:
        if entry.kind in WIDE:
            counts[WIDE[entry.kind].name] += entry.bytes // WIDE[entry.kind].itemsize
    return max(counts, key=counts.__getitem__, default=None)


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8", newline="\n")


def _write_jobs(path: Path, jobs: Sequence[Job], metadata: dict[str, str]) -> None:
    entries = [entry for job in jobs for entry in job.entries]
    write_shard(path, entries, metadata, itertools.chain.from_iterable(job.parts for job in jobs))


def _write_shards(folder: Path, model: Checkpoint, jobs: Sequence[Job]) -> None:
    """A tensor goes to the shard that it came from, with its scales beside it."""
    shards: dict[str, list[Job]] = {}
    for job in jobs:
        shard = job.source.path.relative_to(model.folder).as_posix() if model.folder else WEIGHTS
        shards.setdefault(shard, []).append(job)
    for shard, its_jobs in sorted(shards.items()):
        (folder / shard).parent.mkdir(parents=True, exist_ok=True)
        _write_jobs(folder / shard, its_jobs, {"format": "pt"} | model.metadata)
    # adapter_model.safetensors and its like are also found by their names.
    if model.index or len(shards) > 1 or not all(name.endswith(WEIGHTS) for name in shards):
        placed = {x: shard for shard in shards for job in shards[shard] for x in job.entries}
        index = {
            "metadata": {"total_size": sum(entry.bytes for entry in placed)},
            "weight_map": {entry.name: placed[entry] for entry in sorted(placed)},
        }
        _write_json(folder / (model.index.name if model.index else INDEX), index)


def write(
    destination: Destination,
    model: Checkpoint,
    jobs: Sequence[Job],
    quantization: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Runs the jobs, and returns the part of the report that `convert` and `merge` share."""
    entries = [entry for job in jobs for entry in job.entries]
    if twice := [name for name, n in Counter(entry.name for entry in entries).items() if n > 1]:
        raise CheckpointError(f"{model.source} already has {twice[0]}, the name that a scale needs")
    size = sum(entry.bytes for entry in entries)
    copied, left_out = _companions(model, destination.path) if destination.is_folder else ([], [])
    with destination.draft(size) as draft:
        if not destination.is_folder:
            _write_jobs(draft, jobs, model.metadata)
        else:
            if model.folder:
                for file in copied:
                    copy = draft / file.relative_to(model.folder)
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(file, copy)
            if model.folder and model.config is not None:
                dtype = _main_dtype(x for job in jobs if len(job.entries) == 1 for x in job.entries)
                config = _updated(model.config, dtype)
                config |= {"dtype": dtype} if dtype and not config.keys() & _DTYPE_KEYS else {}
                config |= {"quantization_config": quantization} if quantization else {}
                _write_json(draft / CONFIG, config)
            _write_shards(draft, model, jobs)
    return {
        "output": str(destination.path),
        "written": len(entries),
        "bytes": size,
        "left_out": left_out,
        "dropped": model.dropped,
    }


def print_summary(report: dict[str, Any]) -> None:
    say(f"wrote {report['written']} tensors to {report['output']}")
    if report["left_out"]:
        say(f"left out, since they describe the old weights: {', '.join(report['left_out'])}")
    if dropped := report["dropped"]:
        say(f"dropped {len(dropped)} scales of activations, such as {dropped[0]}")
