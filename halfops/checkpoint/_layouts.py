"""Tells which stored tensors make up one quantized weight, and refuses layouts it does not know."""

import dataclasses
import functools
import math
import re
from collections.abc import Container, Iterator
from typing import Any

import numpy as np

from halfops.checkpoint._errors import CheckpointError
from halfops.checkpoint._files import CONFIG, MODELOPT_CONFIG, Files, read_json
from halfops.checkpoint._tensors import (
    DTYPES,
    FLOAT8,
    WIDE,
    Scaled,
    Stored,
    Tensor,
    Transposed,
    pieces,
)

_METHODS = re.compile(r"fp8|fbgemm_fp8|compressed[-_]tensors|modelopt.*|mxfp4")
# The ends of the names by which other layouts are known, where no config.json says.
_FOREIGN = {
    "GPTQ": re.compile(r"(^|[._])g_idx$"),
    "GPTQ or AWQ": re.compile(r"(^|\.)q(weight|zeros)$"),
    "ModelOpt's AWQ or SmoothQuant": re.compile(r"\.pre_quant_scale$"),
    "bitsandbytes": re.compile(r"\.(SCB|weight\.absmax|quant_state\.bitsandbytes\w*)$"),
    "EXL2": re.compile(r"\.q_invperm$"),
    "HQQ": re.compile(r"\.W_q$"),
    "quanto": re.compile(r"\.weight\._data($|\.)"),
    # Its NVFP4 has ModelOpt's names and shapes, with the values in another order.
    "ComfyUI": re.compile(r"\.comfy_quant$"),
}
_COMFYUI_METADATA = "_quantization_metadata"
# What quantizes activations and the KV cache. It has no use beside weights that are not quantized.
_RUNTIME_SCALES = re.compile(
    r"(^|[._])((input|output|activation|[qkv]|kv|prob)_(global_)?scale(_ub)?"
    r"|(input|output|[qkv])_zero_point)$"
)
_SCALES = ("_scale_inv", "_scale", "_scale_2", "_global_scale")
_ALL = "give the folder of all shards"
_ELEMENTS = {"F8_E4M3": "fp8", "F8_E5M2": "fp8_e5m2"}


def json_objects(value: Any) -> Iterator[dict[str, Any]]:
    """Each JSON object in a value, at any depth of objects."""
    if isinstance(value, dict):
        yield value
        for each in value.values():
            yield from json_objects(each)


def _unknown(where: object, layout: str) -> CheckpointError:
    return CheckpointError(
        f"{where} is quantized with {layout}, a layout that halfops does not read"
    )


def _place(stored: Stored) -> str:
    return f"{stored.name} in {stored.path}"


def _number(stored: Stored | None) -> float:
    if stored is None:
        return 1.0
    if stored.size != 1 or not stored.is_float:
        raise CheckpointError(
            f"{_place(stored)} is {stored.kind} of shape {stored.shape}; it must be one float"
        )
    return float(stored.read(next(pieces(stored.shape)))[0, 0])


def _is_runtime(x: Stored, weights: Container[str]) -> bool:
    """Some parameters have such names too, like the vector `correct_output_scale` of Gemma 3n."""
    if not (match := _RUNTIME_SCALES.search(x.name)):
        return False
    owner = x.name[: match.start()]
    if any(owner + end in weights for end in ("", ".weight", "_weight")):
        return True
    # One for the whole of a layer, or one for each head.
    return match[1] != "_" and x.shape[-1:] in ((), (1,))


def _guess_lengths(length: int, count: int) -> set[int]:
    """The usual lengths of which `count` blocks cover `length`: a divisor, or a power of two."""
    if count in (1, length):
        return {length // count}
    least = -(-length // count)
    guesses = {1 << (least - 1).bit_length(), *([least] if length % count == 0 else [])}
    return {guess for guess in guesses if -(-length // guess) == count}


class Checkpoint(Files):
    """`tensors` has the weights by name, in order, each quantized one with its scales folded in."""

    def __init__(self, source: str, companions: bool = False) -> None:
        super().__init__(source, companions)
        self._home = self.folder or self.shards[0].parent
        if self.folder:
            self._check_config()
        self._check_names()

        self._rest = dict(self.stored)
        weights = dict(filter(None, map(self._fold, self.stored.values())))
        self.dropped: list[str] = []
        if weights:
            if not self.folder:
                self._check_config()
            if _COMFYUI_METADATA in self.metadata:
                raise _unknown(source, "ComfyUI")
            self.dropped = sorted(x.name for x in self._rest.values() if _is_runtime(x, weights))
            for name in self.dropped:
                del self._rest[name]
        self._check_rest(bool(weights))
        if twice := weights.keys() & self._rest:
            raise CheckpointError(f"{source} has {min(twice)} both quantized and not")
        self.tensors: dict[str, Tensor] = dict(sorted((weights | self._rest).items()))

    @functools.cached_property
    def config(self) -> dict[str, Any] | None:
        """A single file may lie beside any config.json, so that is read only if it is narrow."""
        path = self._home / CONFIG
        return read_json(path) if path.exists() or path.is_symlink() else None

    @property
    def plain_kind(self) -> str:
        """The dtype of the model, which its quantized weights get when no other is asked for."""
        config = (self.folder and self.config) or {}
        name = config.get("dtype") or config.get("torch_dtype")
        return next((kind for kind, dtype in WIDE.items() if dtype.name == name), "BF16")

    def _quantization(self) -> list[dict[str, Any]]:
        found = (
            each.get(key)
            for each in json_objects(self.config)
            for key in ("quantization_config", "compression_config")
        )
        return [each for each in found if each and isinstance(each, dict)]

    def _check_config(self) -> None:
        where = self._home / CONFIG
        settings = self._quantization()
        for each in settings:
            method = each.get("quant_method")
            if method and not _METHODS.fullmatch(str(method).lower()):
                raise _unknown(where, str(method).upper() if method in ("gptq", "awq") else method)
            for key in "transform_config", "sparsity_config":
                extra = each.get(key)
                if extra and isinstance(extra, dict) and extra.get("format") != "dense":
                    raise _unknown(where, f"compressed-tensors' {key}")
            for part in json_objects(each):
                weights = part.get("weights")
                if isinstance(weights, dict) and weights.get("type", "float") != "float":
                    raise _unknown(where, f"{weights['type']}{weights.get('num_bits', '')} weights")
        if (self._home / MODELOPT_CONFIG).exists():
            settings.append(read_json(self._home / MODELOPT_CONFIG))
        for part in (part for each in settings for part in json_objects(each)):
            if re.search("AWQ|SVD|INT", algorithm := str(part.get("quant_algo"))):
                raise _unknown(self._home, f"ModelOpt's {algorithm}")

    def _check_names(self) -> None:
        for layout, pattern in _FOREIGN.items():
            if name := next(filter(pattern.search, self.stored), None):
                raise _unknown(_place(self.stored[name]), layout)

    def _check_rest(self, has_scaled: bool) -> None:
        """No element that needs a scale, and no scale of a weight, may pass for a plain number."""
        narrow = [x for x in self._rest.values() if x.kind not in WIDE and len(x.shape) >= 2]
        asks_config = self.folder or any(x.kind in FLOAT8 for x in narrow)
        quantized = has_scaled or bool(asks_config and self._quantization())
        scales = {}
        for name, x in self._rest.items():
            layer, dot, leaf = name.rpartition(".")
            if re.search("scale|absmax", leaf):
                scales[layer] = name
            if leaf.startswith("weight") and leaf.removeprefix("weight") in _SCALES:
                weight = self._rest.get(f"{layer}{dot}weight")
                if not (weight or f"{layer}{dot}weight_packed" in self._rest):
                    raise CheckpointError(f"{_place(x)} is a scale without its weight; {_ALL}")
                if quantized and weight and weight.kind in WIDE:
                    raise _unknown(_place(x), "scales beside weights that are not yet compressed")
        for x in narrow:
            layer, _, leaf = x.name.rpartition(".")
            is_weight = "weight" in leaf or x.kind.startswith("F")
            scale = scales.get(x.name) or scales.get(layer)
            if scale and (is_weight or scale.startswith(x.name)):
                mlx = x.kind == "U32" and scale.endswith(".scales")
                raise _unknown(_place(x), "MLX" if mlx else f"{x.kind} elements and {scale}")
            if x.kind == "U8" and re.search("bias|mask", leaf):
                continue  # The causal masks of GPT-NeoX and its like.
            is_packed = leaf == "weight_packed" or (leaf.endswith("_blocks") and x.shape[-1] == 16)
            if (x.kind == "U8" and is_packed) or (quantized and x.kind in ("U8", *FLOAT8)):
                raise CheckpointError(f"{_place(x)} is quantized, and its scale is missing; {_ALL}")
            if quantized and (is_weight or x.kind == "I8"):
                raise _unknown(_place(x), f"{x.kind} elements")

    def _fold(self, x: Stored) -> tuple[str, Tensor] | None:
        """If `x` is the elements of a quantized weight, takes its parts and returns the weight."""
        if x.kind not in (*_ELEMENTS, "U8", "F4") or len(x.shape) < 2 or x.name not in self._rest:
            return None
        if x.kind == "U8" and x.name.endswith(("_blocks", ".blocks")):
            return self._fold_blocks(x)
        name = x.name.removesuffix("_packed")
        scales = self._rest.get(f"{name}_scale_inv") or self._rest.get(f"{name}_scale")
        if scales is None:
            return None
        is_mx = scales.kind in ("U8", "F8_E8M0")
        if x.kind in _ELEMENTS and (is_mx or scales.is_float):
            shape, elements = x.shape, x
            kind = _ELEMENTS[x.kind]
            block, grid = self._blocks_of(x, scales)
            kind = f"mx{kind}" if is_mx and block == (1, 32) else kind
        elif x.kind not in _ELEMENTS and (is_mx or scales.kind == "F8_E4M3"):
            shape = (*x.shape[:-1], x.shape[-1] * (2 if x.kind == "U8" else 1))
            elements = dataclasses.replace(x, kind="U8", shape=(*shape[:-1], shape[-1] // 2))
            kind, block = ("mxfp4", (1, 32)) if is_mx else ("nvfp4", (1, 16))
            grid = (*shape[:-1], -(-shape[-1] // block[1]))
            if scales.shape != grid or shape[-1] % 2:
                raise self._mismatch(x, scales)
        else:
            return None

        del self._rest[x.name], self._rest[scales.name]
        factor, divisor = (self._rest.pop(name + end, None) for end in _SCALES[2:])
        if kind == "nvfp4" and not (factor or divisor):
            missing = name + ("_scale_2" if name == x.name else "_global_scale")
            raise CheckpointError(f"{_place(x)} lacks {missing}; {_ALL}")
        self._rest.pop(f"{name}_shape", None)
        zeros = self._rest.pop(f"{name}_zero_point", None)
        if zeros and any(np.any(zeros.read(piece)) for piece in pieces(zeros.shape)):
            raise _unknown(_place(zeros), "zero points")
        scales = dataclasses.replace(scales, shape=grid)
        numbers = _number(factor), _number(divisor)
        return name, Scaled(x.path, kind, shape, elements, scales, block, *numbers)

    def _fold_blocks(self, x: Stored) -> tuple[str, Tensor] | None:
        """gpt-oss. Without quantization, transformers keeps its experts the other way round."""
        scales = self._rest.get(x.name.removesuffix("blocks") + "scales")
        if scales is None:
            return None
        if (
            x.shape != (*scales.shape, 16)
            or len(x.shape) < 3
            or DTYPES.get(scales.kind) != np.uint8
        ):
            raise self._mismatch(x, scales)
        del self._rest[x.name], self._rest[scales.name]
        name = x.name[: -len("_blocks")]
        *leading, groups = scales.shape
        elements = dataclasses.replace(x, shape=(*leading, groups * 16))
        weight = Scaled(x.path, "mxfp4", (*leading, groups * 32), elements, scales, (1, 32))
        return name, Transposed(weight) if len(leading) == 2 and name.endswith("_proj") else weight

    @staticmethod
    def _mismatch(x: Stored, scales: Stored) -> CheckpointError:
        return CheckpointError(
            f"{_place(scales)} is {scales.kind} of shape {scales.shape}, "
            f"which does not fit {x.name} of shape {x.shape}"
        )

    @functools.cached_property
    def _stated_blocks(self) -> list[tuple[int, int]]:
        stated = []
        for part in (part for each in self._quantization() for part in json_objects(each)):
            for key in "weight_block_size", "block_structure", "group_size":
                match part.get(key):
                    case [int(down), int(across)] if down > 0 < across:
                        stated.append((down, across))
                    case int(across) if across > 0:
                        stated.append((1, across))
        return stated

    def _blocks_of(self, x: Stored, scales: Stored) -> tuple[tuple[int, int], tuple[int, ...]]:
        """The block of a float8 weight, and the shape of its scales with as many axes."""
        *matrices, height, width = x.shape
        grid = scales.shape
        if scales.size == 1 or not x.size:
            grid = (*(1 for _ in matrices), 1, 1)
        elif grid in (x.shape[:-1], x.shape[:-2]):
            grid = (*grid, 1, 1)[: len(x.shape)]
        elif not matrices and len(grid) == 4 and grid[1] == grid[3] == 1:
            grid = grid[::2]
        fits = len(grid) == len(x.shape) and (grid[:-2] == x.shape[:-2] or math.prod(grid) == 1)
        if not fits or 0 in grid:
            raise self._mismatch(x, scales)

        def covers(block: tuple[int, int]) -> bool:
            return grid[-2:] == (-(-height // block[0]), -(-width // block[1]))

        whole = max(height, 1), max(width, 1)
        stated = self._stated_blocks
        if scales.name.endswith("_scale_inv") and stated:
            # This layout has no other blocks than those that the configuration gives.
            known = [*stated, (1, 32), whole]
        else:
            known = [*stated, whole, (1, whole[1])]
            in_squares = scales.name.endswith("_scale_inv") or len(scales.shape) == 4
            known += [(128, 128)] if in_squares else []
            known += [(1, 32)] if scales.kind == "U8" else []
        if block := next(filter(covers, known), None):
            return block, grid
        down, across = _guess_lengths(height, grid[-2]), _guess_lengths(width, grid[-1])
        if stated or not (down and across):
            raise self._mismatch(x, scales)
        if len(down) > 1 or len(across) > 1:
            raise CheckpointError(
                f"{_place(x)} could have blocks of {min(down)}x{min(across)} or of "
                f"{max(down)}x{max(across)}; put the model's {CONFIG} beside it"
            )
        return (down.pop(), across.pop()), grid
