"""Which weights to quantize, and their tensors and configuration in compressed-tensors' layout."""

import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import halfops
from halfops.checkpoint._console import Progress
from halfops.checkpoint._errors import CheckpointError
from halfops.checkpoint._layouts import Checkpoint, json_objects
from halfops.checkpoint._shard import Entry
from halfops.checkpoint._tensors import FLOAT32, Array, Piece, Tensor, pieces

# A file does not say what kind of layer a matrix belongs to, so its name has to.
_TABLES = re.compile(
    r"(^|\.)([^.]*(embed|_emb)[^.]*|[^.]*(norm|relative_attention_bias|_tokens?)|emb|wte|wpe|shared"
    r"|codebook|queries_features|query_feat|transformer\.w)(\.\d+)?$"
)
_HEADS_AND_ROUTERS = re.compile(
    r"(^|\.)(lm_head|head|classifier|score|proj_out|router|gate|shared_expert_gate)(\.|$)|^output$"
)
# Linear layers whose weight may be that of the embedding, and so in no file.
_TIED_HEADS = ["lm_head", "lm_head.decoder", "cls.predictions.decoder", "proj_out"]
_TIED_HEADS += ["vocab_projector", "output_projection", "decoder", "generator_lm_head", "lm_loss"]
_TIED_HEADS += ["pred_layer.proj", "lm_head.out_proj", "embed_out", "ctc_head", "head", "output"]
# Their layers are transformers' Conv1D, which compressed-tensors does not load.
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
# Servers join these layers into one matrix, which has one global scale.
_JOINED = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj", "w3": "w1"}
_JOINED |= {"kv_a_proj_with_mqa": "q_a_proj"}

_GROUP = 16
_WEIGHTS = {
    "fp8": {"num_bits": 8, "strategy": "channel"},
    "nvfp4": {
        "num_bits": 4,
        "strategy": "tensor_group",
        "group_size": _GROUP,
        "scale_dtype": "torch.float8_e4m3fn",
    },
}
_FORMATS = {"fp8": "float-quantized", "nvfp4": "nvfp4-pack-quantized"}

# Is told each piece of a weight, and what it has become.
Observer = Callable[[Array, Array], None]


def _layer(name: str) -> str:
    return name.removesuffix(".weight")


def _is_matrix(name: str, tensor: Tensor) -> bool:
    return name.rpartition(".")[2] == "weight" and len(tensor.shape) == 2 and tensor.is_float


def linear_weights(model: Checkpoint) -> list[str]:
    config = (model.folder and model.config) or {}
    for part in json_objects(config):
        if part.get("model_type") in _CONV1D_MODELS:
            raise CheckpointError(
                f"{model.source} holds a {part['model_type']} model, whose Conv1D layers "
                "compressed-tensors cannot load once they are quantized"
            )
    return [
        name
        for name, tensor in model.tensors.items()
        if _is_matrix(name, tensor) and tensor.size and not _TABLES.search(_layer(name))
    ]


def is_sensitive(name: str) -> bool:
    """Output layers and the routers of experts are quantized only on request."""
    return bool(_HEADS_AND_ROUTERS.search(_layer(name)))


def fits(tensor: Tensor, scheme: str) -> bool:
    return scheme == "fp8" or tensor.shape[1] % _GROUP == 0


def _endings(layer: str) -> list[tuple[str, ...]]:
    """From the shortest on, and without the parts named `model`, which come and go."""
    parts = [part for part in layer.split(".") if part != "model"]
    return [tuple(parts[-count:]) for count in range(1, len(parts) + 1)]


def _ignore_list(plain: set[str], quantized: set[str]) -> list[str]:
    """The layers that a loader must not take for quantized: by name, and by how their names end.

    transformers looks them up after it has renamed them, as `visual` to `model.visual`.
    """
    taken = {ending for layer in quantized for ending in _endings(layer)}
    endings = {_endings(head)[-1] for head in _TIED_HEADS} - taken
    for layer in plain:
        endings.update([ending for ending in _endings(layer) if ending not in taken][:1])
    choices = "|".join(r"(\.model)*\.".join(map(re.escape, x)) for x in sorted(endings))
    return [*sorted((plain | {*_TIED_HEADS}) - quantized), rf"re:(.*\.)?({choices})$"]


class Quantizer:
    def __init__(self, model: Checkpoint, scheme: str, names: set[str]) -> None:
        self._model, self._scheme, self._names = model, scheme, names
        self._largest = functools.cache(self._largest_of_tensor)
        self._joined: dict[str, list[str]] = {}
        for name in sorted(names):
            self._joined.setdefault(self._leader(name), []).append(name)

    @staticmethod
    def _leader(name: str) -> str:
        parent, dot, leaf = _layer(name).rpartition(".")
        return parent + dot + _JOINED.get(leaf, leaf)

    def config(self) -> dict[str, Any]:
        tensors = self._model.tensors
        matrices = {_layer(name) for name, x in tensors.items() if _is_matrix(name, x)}
        quantized = {*map(_layer, self._names)}
        weights = {"type": "float", "symmetric": True, "dynamic": False} | _WEIGHTS[self._scheme]
        group = {"targets": ["Linear"], "weights": weights, "input_activations": None}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": _FORMATS[self._scheme],
            "config_groups": {"group_0": group | {"format": _FORMATS[self._scheme]}},
            "ignore": _ignore_list(matrices - quantized, quantized),
        }

    def entries(self, name: str) -> list[Entry]:
        height, width = self._model.tensors[name].shape
        if self._scheme == "fp8":
            return [
                Entry(name, "F8_E4M3", (height, width)),
                Entry(f"{name}_scale", "F32", (height, 1)),
            ]
        return [
            Entry(f"{name}_packed", "U8", (height, width // 2)),
            Entry(f"{name}_scale", "F8_E4M3", (height, width // _GROUP)),
            Entry(f"{name}_global_scale", "F32", (1,)),
        ]

    def parts(
        self, name: str, progress: Progress, observe: Observer
    ) -> Iterator[tuple[str, Array]]:
        return (self._fp8 if self._scheme == "fp8" else self._nvfp4)(name, progress, observe)

    def _read(self, name: str, piece: Piece) -> tuple[Array, float]:
        """A piece, and its largest magnitude."""
        tensor = self._model.tensors[name]
        x = tensor.read_as(piece, FLOAT32) if tensor.kind == "F64" else tensor.read(piece)
        if not math.isfinite(largest := float(halfops.norm(x, ord=np.inf))):
            raise CheckpointError(
                f"{name} in {tensor.path} holds NaN or infinity, which would spoil the values "
                "that share its scale; --exclude leaves it unquantized"
            )
        return x, largest

    def _largest_of_tensor(self, name: str) -> float:
        return max(self._read(name, piece)[1] for piece in pieces(self._model.tensors[name].shape))

    def _fp8(self, name: str, progress: Progress, observe: Observer) -> Iterator[tuple[str, Array]]:
        tensor = self._model.tensors[name]
        width, largest = tensor.shape[1], 0.0
        for piece in progress.pieces(tensor):
            x = padded = self._read(name, piece)[0]
            if len(piece.columns) < width:
                # Each part of a long row is quantized with the row's largest magnitude after it.
                if piece.columns.start == 0:
                    row = (Piece(piece.rows, part.columns) for part in pieces((width,)))
                    largest = max(self._read(name, part)[1] for part in row)
                padded = np.concatenate([x, np.full((1, 1), largest, x.dtype)], axis=1)
            q = halfops.quantize(padded, "fp8_e4m3", block=(1, -1))
            observe(x, halfops.dequantize(q, FLOAT32)[:, : x.shape[1]])
            yield name, q.data[:, : x.shape[1]]
            if piece.columns.start == 0:
                yield f"{name}_scale", q.scales

    def _nvfp4(
        self, name: str, progress: Progress, observe: Observer
    ) -> Iterator[tuple[str, Array]]:
        # `quantize` takes the global scale from the largest magnitude that it sees, so each piece
        # is followed by a block of the largest of all. Below 2^-100 the scale's reciprocal, which
        # is what the layout stores, could overflow.
        largest = max(2.0**-100, *map(self._largest, self._joined[self._leader(name)]))
        tensor = self._model.tensors[name]
        for piece in progress.pieces(tensor):
            x = tensor.read(piece).reshape(-1, _GROUP)
            padded = np.empty((len(x) + 1, _GROUP), FLOAT32)
            halfops.cast(x, FLOAT32, out=padded[:-1])
            padded[-1] = largest
            q = halfops.quantize(padded, "nvfp4")
            observe(padded[:-1], halfops.dequantize(q, FLOAT32)[:-1])
            yield f"{name}_packed", q.data[:-1]
            yield f"{name}_scale", q.scales[:-1]
        yield f"{name}_global_scale", 1 / np.array([q.global_scale], FLOAT32)
