"""Layers of a network in bfloat16 or float16, each a few lines on halfops' functions.

None makes a float32 copy of its input, and each rounds once. So a result is within 1 ulp of the one
in float64 or, where its terms cancel, within 1 ulp of their size. Arguments are as in
torch.nn.functional: images are [batch, channel, height, width].
"""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

import halfops

Array = NDArray[Any]


def linear(x: Array, weight: Array, bias: Array | None = None) -> Any:
    if bias is None:
        return halfops.matmul(x, weight.T, dtype=x.dtype)
    product = halfops.matmul(x, weight.T, dtype=np.float32)
    return halfops.weighted_sum([product, bias], [1, 1], out=np.empty(product.shape, x.dtype))


@dataclass
class BatchNorm:
    """For [batch, channel, ...], so in one dimension or two. Keep the running statistics in
    float32: in 16 bits, an update by a tenth of a small difference would round away."""

    weight: Array
    bias: Array
    running_mean: Array
    running_var: Array
    momentum: float = 0.1
    eps: float = 1e-5

    def train(self, x: Array) -> Any:
        """Normalizes by the batch's own statistics, and moves the running ones toward them."""
        others, shape = (0, *range(2, x.ndim)), (-1, *[1] * (x.ndim - 2))
        weight, bias = self.weight.reshape(shape), self.bias.reshape(shape)
        if x.size <= x.shape[1]:
            raise ValueError(f"x has shape {x.shape}; a variance needs two values in each channel")
        result = halfops.layer_norm(x, weight, bias, axis=others, eps=self.eps)
        seen = halfops.mean(x, others), halfops.var(x, others, ddof=1)
        for old, new in zip((self.running_mean, self.running_var), seen, strict=True):
            halfops.weighted_sum([old, new], [1 - self.momentum, self.momentum], out=old)
        return result

    def infer(self, x: Array) -> Array:
        """Normalizes by the running statistics."""
        scales = self.weight / np.sqrt(self.running_var.astype(np.float64) + self.eps)
        result = np.empty_like(x)
        for channel, scale in zip(range(x.shape[1]), scales, strict=True):
            terms = [x[:, channel], self.running_mean[channel], self.bias[channel]]
            if np.isnan(scale):  # Training has seen an infinity or a NaN in this channel.
                result[:, channel] = np.nan
            else:
                halfops.weighted_sum(terms, [scale, -scale, 1], out=result[:, channel])
        return result


def windows(x: Array, size: int, stride: int | None) -> Array:
    """A view, in which two new axes go over each window."""
    step = stride or size
    return sliding_window_view(x, (size, size), (-2, -1))[..., ::step, ::step, :, :]


def max_pool2d(x: Array, size: int, stride: int | None = None) -> Any:
    return halfops.max(windows(x, size, stride), (-2, -1))


def avg_pool2d(x: Array, size: int, stride: int | None = None) -> Any:
    return halfops.mean(windows(x, size, stride), (-2, -1), dtype=x.dtype)


def upscale_bilinear(x: Array, factor: int) -> Array:
    """With align_corners=False. Each place within an enlarged pixel is one weighted sum of four
    shifted views of the image. A neighbour of no weight is left out, for it may be infinite."""
    *outer, height, width = x.shape
    padded = np.pad(x, [(0, 0)] * len(outer) + [(1, 1)] * 2, "edge")
    shifted = sliding_window_view(padded, (height, width), (-2, -1))
    offsets = (np.arange(factor) + 0.5) / factor - 0.5
    shares = np.maximum(0, 1 - abs(offsets[:, None] - [-1, 0, 1]))
    result = np.empty((*outer, height * factor, width * factor), x.dtype)
    for i, j in itertools.product(range(factor), repeat=2):
        weights = np.outer(shares[i], shares[j])
        terms = [shifted[..., down, right, :, :] for down, right in np.argwhere(weights)]
        halfops.weighted_sum(terms, weights[weights > 0], out=result[..., i::factor, j::factor])
    return result
