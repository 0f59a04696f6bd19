"""Inspects, converts or merges safetensors checkpoints.

A checkpoint is a .safetensors file, a folder of them, or the name of a model on Hugging Face.
Needs safetensors and tqdm, and huggingface_hub for model names.
"""

import argparse
import contextlib
import json
import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from tqdm import tqdm

import halfops

Array = NDArray[Any]
FLOATS = {"BF16", "F16", "F32", "F64"}
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


class CheckpointError(Exception):
    pass


def download(model: str) -> Path:
    try:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(model, allow_patterns=["model*.safetensors", INDEX]))
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise CheckpointError(
            f"{model} is no file, and could not be downloaded: {reason}"
        ) from None


def find_files(source: str) -> list[Path]:
    path = Path(source)
    if not path.exists():
        if path.suffix == ".safetensors" or path.is_absolute() or source.startswith("."):
            raise CheckpointError(f"{source} does not exist")
        path = download(source)
    if not path.is_dir():
        return [path]
    if (path / INDEX).exists():
        try:
            shards = json.loads((path / INDEX).read_text())["weight_map"].values()
            return [path / shard for shard in sorted(set(shards))]
        except (ValueError, LookupError, TypeError, AttributeError):
            raise CheckpointError(f"{path / INDEX} is no index of shards") from None
    files = [path / WEIGHTS] if (path / WEIGHTS).exists() else sorted(path.glob("*.safetensors"))
    if not files:
        raise CheckpointError(f"{source} has no .safetensors file")
    return files


class Checkpoint:
    """The tensors of one or more files, each read when it is asked for."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.metadata: dict[str, str] = {}
        self.files: dict[str, Any] = {}
        for path in find_files(source):
            try:
                file = safe_open(path, framework="numpy")
            except (SafetensorError, OSError) as error:
                raise CheckpointError(f"{path} is no whole safetensors file: {error}") from None
            self.metadata |= file.metadata() or {}
            names = file.keys()
            if repeated := self.files.keys() & names:
                raise CheckpointError(f"{source} has {min(repeated)} in more than one file")
            self.files |= dict.fromkeys(names, file)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.files[name].get_slice(name).get_shape())

    def dtype(self, name: str) -> str:
        return str(self.files[name].get_slice(name).get_dtype())

    def read(self, name: str) -> Array:
        try:
            return halfops.asarray(self.files[name].get_tensor(name))
        except (SafetensorError, TypeError, AttributeError):
            raise CheckpointError(
                f"{name} in {self.source} is {self.dtype(name)}, which NumPy cannot hold"
            ) from None

    def names(self) -> Iterator[str]:
        """Yields each name, under a progress bar if standard error is a terminal."""
        sizes = {name: math.prod(self.shape(name)) for name in sorted(self.files)}
        total = sum(sizes.values())
        with tqdm(total=total, unit=" values", unit_scale=True, leave=False, disable=None) as bar:
            for name, size in sizes.items():
                yield name
                bar.update(size)


def statistics(x: Array) -> tuple[float, float, float, int]:
    """The mean, standard deviation and norm of the finite values, and the number of others."""
    finite = np.isfinite(x)
    others = x.size - np.count_nonzero(finite)
    x = x[finite] if others else x
    if x.size == 0:
        return math.nan, math.nan, 0.0, others
    if x.dtype == np.float64:
        return x.mean(), x.std(), float(np.linalg.norm(x.ravel())), others
    mean, std, norm = (f(x, dtype=np.float64) for f in (halfops.mean, halfops.std, halfops.norm))
    return mean, std, norm, others


def print_statistics(checkpoint: Checkpoint) -> None:
    width = max(map(len, ["tensor", *checkpoint.files]))
    row = f"{{:{width}}}  {{:7}} {{:>14}} {{:>13}} {{:>13}} {{:>13}} {{:>10}}".format
    print(row("tensor", "dtype", "shape", "mean", "std", "norm", "non-finite"))
    for name in checkpoint.names():
        dtype, figures = checkpoint.dtype(name), ["-"] * 4
        if dtype in FLOATS:
            *moments, others = statistics(checkpoint.read(name))
            figures = [*(f"{value:.6e}" for value in moments), str(others)]
        shape = "x".join(map(str, checkpoint.shape(name))) or "scalar"
        tqdm.write(row(name, dtype, shape, *figures))


@contextlib.contextmanager
def folder_beside(output: Path) -> Iterator[Path]:
    """A temporary folder on the file system of `output`, so that a rename from it is atomic."""
    try:
        if output.is_dir():
            raise OSError("it is a folder")
        with tempfile.TemporaryDirectory(prefix=f".{output.name}.", dir=output.parent) as folder:
            yield Path(folder)
    except (SafetensorError, OSError) as error:
        reason = getattr(error, "strerror", None) or error
        raise CheckpointError(f"cannot write {output}: {reason}") from None


def write(output: Path, like: Checkpoint, compute: Callable[[str], Array]) -> None:
    """Saves `compute(name)` for each name of `like`, and replaces `output` once all is on disk."""
    with folder_beside(output) as folder:
        # save_file wants every tensor at once, so they wait in a file rather than in memory.
        places = {}
        with open(folder / "tensors", "wb") as spill:
            for name in like.names():
                tensor = np.asarray(compute(name), order="C")
                places[name] = tensor.shape, tensor.dtype, spill.tell()
                spill.write(tensor.reshape(-1).view(np.uint8).data)
            spill.write(b"\0")  # An empty file cannot be mapped.
        spilled = np.memmap(folder / "tensors", mode="r")
        tensors = {
            name: np.ndarray(shape, dtype, spilled, offset)
            for name, (shape, dtype, offset) in places.items()
        }
        save_file(tensors, folder / "whole", like.metadata or None)
        del tensors, spilled
        (folder / "whole").chmod((folder / "tensors").stat().st_mode)
        with open(folder / "whole", "r+b") as whole:
            os.fsync(whole.fileno())
        os.replace(folder / "whole", output)
    print(f"wrote {len(places)} tensors to {output}")


def convert(checkpoint: Checkpoint, output: Path) -> None:
    def converted(name: str) -> Array:
        x = checkpoint.read(name)
        return halfops.cast(x, halfops.bfloat16) if checkpoint.dtype(name) in FLOATS else x

    write(output, checkpoint, converted)


def merge(first: Checkpoint, second: Checkpoint, weights: list[float], output: Path) -> None:
    if unmatched := first.files.keys() ^ second.files.keys():
        raise CheckpointError(f"only one of the checkpoints has {min(unmatched)}")
    for name in first.files:
        if first.shape(name) != second.shape(name):
            raise CheckpointError(f"{name} has shapes {first.shape(name)} and {second.shape(name)}")

    def merged(name: str) -> Array:
        a, b = first.read(name), second.read(name)
        dtypes = {first.dtype(name), second.dtype(name)}
        if not dtypes <= FLOATS:
            if len(dtypes) > 1 or not np.array_equal(a, b):
                raise CheckpointError(f"{name} differs, and only floats can be merged")
            return a
        if "F64" in dtypes:
            return weights[0] * a.astype(np.float64) + weights[1] * b.astype(np.float64)
        return halfops.weighted_sum([a, b], weights)

    write(output, first, merged)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    stats = commands.add_parser("stats", help="print figures for each tensor's finite values")
    stats.add_argument("checkpoints", nargs=1, metavar="checkpoint")
    converting = commands.add_parser("convert", help="round every float tensor to bfloat16")
    converting.add_argument("checkpoints", nargs=1, metavar="checkpoint")
    merging = commands.add_parser("merge", help="take the weighted sum of two checkpoints")
    merging.add_argument("checkpoints", nargs=2, metavar="checkpoint")
    merging.add_argument("--weights", nargs=2, type=float, default=[0.5, 0.5], metavar="W")
    for command in (converting, merging):
        command.add_argument("-o", "--output", type=Path, required=True)
    arguments = parser.parse_args(argv)
    if arguments.command == "merge" and not all(map(math.isfinite, arguments.weights)):
        merging.error("the weights must be finite")
    return arguments


def main(argv: list[str] | None = None) -> int:
    arguments = parse(argv)
    try:
        first, *others = map(Checkpoint, arguments.checkpoints)
        if arguments.command == "stats":
            print_statistics(first)
        elif arguments.command == "convert":
            convert(first, arguments.output)
        else:
            merge(first, others[0], arguments.weights, arguments.output)
    except CheckpointError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would flush to it again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
