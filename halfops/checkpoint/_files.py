"""From a path or a model's name to validated safetensors files and their tensors."""

import json
import os
import re
import sys
from pathlib import Path, PureWindowsPath
from typing import Any

from safetensors import SafetensorError, safe_open

from halfops.checkpoint._console import warn
from halfops.checkpoint._errors import CheckpointError, reason
from halfops.checkpoint._tensors import Stored

WEIGHTS, INDEX, CONFIG = "model.safetensors", "model.safetensors.index.json", "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
# The folders of sentence-transformers' small layers, such as 2_Dense.
MODULES = "[0-9]_*"

_NUMBERED = re.compile(r"(.*)-(\d+)-of-(\d{1,6})\.safetensors")
_COMPANIONS = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py", "*.md", "LICENSE*"]
_COMPANIONS += [f"{MODULES}/*.safetensors"]
_LFS_POINTER = b"version https://git-lfs"
_OTHER_FORMATS = {b"GGUF": "a GGUF file", b"PK\3\4": "a zip archive, such as torch.save writes"}


def refuse_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise CheckpointError(f"{path} is a Git LFS pointer; `git lfs pull` fetches the file")


def read_json(path: Path) -> dict[str, Any]:
    content = path.read_bytes()
    refuse_pointer(path, content)
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} holds no JSON object")
    return value


def _read_index(path: Path) -> dict[str, str]:
    shards = read_json(path).get("weight_map")
    if not (isinstance(shards, dict) and shards and {*map(type, shards.values())} == {str}):
        raise CheckpointError(f"{path} is no index of shards: it needs a weight_map of file names")
    for shard in set(shards.values()):
        # By its name alone, since the files in Hugging Face's cache are links that lead outside.
        # Windows' rules know both separators, and drives.
        parsed = PureWindowsPath(shard)
        if parsed.anchor or ".." in parsed.parts:
            raise CheckpointError(f"{path} names the shard {shard}, which is outside its folder")
    return shards


def _download(model: str, companions: bool) -> Path:
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    patterns = ["model*.safetensors", INDEX, CONFIG, MODELOPT_CONFIG, *_COMPANIONS * companions]

    def fetch(*more: str) -> Path:
        try:
            from huggingface_hub import snapshot_download

            return Path(snapshot_download(model, allow_patterns=[*patterns, *more]))
        except Exception as error:
            raise CheckpointError(
                f"{model} is no file, and could not be downloaded: {reason(error)}"
            ) from None

    folder = fetch()
    if (folder / INDEX).exists():
        shards = set(_read_index(folder / INDEX).values())
        return folder if all((folder / shard).exists() for shard in shards) else fetch(*shards)
    return folder if any(folder.glob("model*.safetensors")) else fetch("*_model*.safetensors*")


def _why_invalid(path: Path, error: Exception) -> str:
    with open(path, "rb") as file:
        start = file.read(64)
    refuse_pointer(path, start)
    for magic, description in _OTHER_FORMATS.items():
        if start.startswith(magic):
            return f"it is {description}"
    if not start:
        return "it is empty"
    if start[8:9] == b"{" and re.search("incomplete metadata|header length", str(error)):
        return f"it is truncated, or not of the size that its header gives ({error})"
    return reason(error)


def read_header(path: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """The tensors and the metadata of a file whose header safetensors has checked against it."""
    try:
        if not path.is_file():
            cause = "it is not a regular file" if path.exists() else "it is missing"
            raise CheckpointError(f"{path} is no whole safetensors file: {cause}")
        with open(path, "rb") as file, safe_open(path, framework="numpy"):
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except SafetensorError as error:
        cause = _why_invalid(path, error)
        raise CheckpointError(f"{path} is no whole safetensors file: {cause}") from None
    except (OSError, MemoryError) as error:
        raise CheckpointError(f"cannot read {path}: {reason(error)}") from None
    metadata = header.pop("__metadata__", None) or {}
    tensors = {
        name: Stored(path, name, x["dtype"], tuple(x["shape"]), 8 + length + x["data_offsets"][0])
        for name, x in header.items()
    }
    return tensors, metadata


def _with_missing_shards(paths: list[Path]) -> list[Path]:
    """Adds the files that names like model-00001-of-00003.safetensors promise, from 0 or from 1."""
    series: dict[tuple[str, str], list[str]] = {}
    for match in filter(None, (_NUMBERED.fullmatch(path.name) for path in paths)):
        series.setdefault((match[1], match[3]), []).append(match[2])
    promised = set(paths)
    for (stem, total), numbers in series.items():
        first = min(1, *map(int, numbers))
        promised |= {
            paths[0].with_name(f"{stem}-{number:0{len(numbers[0])}}-of-{total}.safetensors")
            for number in range(first, first + int(total))
        }
    return sorted(promised)


class Files:
    """The files of a checkpoint. `folder` is None if it is a single file."""

    def __init__(self, source: str, companions: bool = False) -> None:
        path = Path(source)
        if not path.exists():
            is_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source)
            if not is_name or path.suffix == ".safetensors":
                raise CheckpointError(f"{source} does not exist")
            path = _download(source, companions)
        self.source = source
        self.folder = path if path.is_dir() else None
        self.index: Path | None = None
        listed: dict[str, str] = {}
        if not self.folder:
            self.shards = [path]
        elif index := self._find_index(path):
            self.index, listed = index, _read_index(index)
            self.shards = sorted({path / shard for shard in listed.values()})
            if (path / WEIGHTS).exists() and path / WEIGHTS not in self.shards:
                warn(f"reading the shards that {index} lists; transformers reads {WEIGHTS} instead")
        elif (path / WEIGHTS).exists():
            self.shards = [path / WEIGHTS]
        else:
            # macOS leaves a hidden "._" file beside each that it copies to another file system.
            self.shards = _with_missing_shards([*path.glob("[!.]*.safetensors")])
        if not self.shards:
            raise CheckpointError(f"{source} has no .safetensors file")

        self.stored: dict[str, Stored] = {}
        self.metadata: dict[str, str] = {}
        for shard in self.shards:
            tensors, metadata = read_header(shard)
            if repeated := self.stored.keys() & tensors:
                name = min(repeated)
                raise CheckpointError(
                    f"{source} has {name} in more than one file: "
                    f"{self.stored[name].path.name} and {shard.name}"
                )
            self.stored |= tensors
            self.metadata |= metadata
        if absent := listed.keys() - self.stored.keys():
            name = min(absent)
            raise CheckpointError(f"{path / listed[name]} lacks {name}, which the index puts there")

    @staticmethod
    def _find_index(folder: Path) -> Path | None:
        if (folder / INDEX).exists():
            return folder / INDEX
        others = [*folder.glob("[!.]*.safetensors.index.json")]
        return others[0] if len(others) == 1 and not (folder / WEIGHTS).exists() else None
