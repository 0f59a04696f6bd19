"""Trains a small character model four times, to show that bfloat16 can learn like float32.

The model reads eight characters and predicts the next, through one normalized layer. Every run
starts from the same weights and sees the same batches. In the bfloat16 runs the weights,
activations and gradients are all bfloat16. Only the rounding of the update and the moments' dtype
differ.
"""

import argparse
import os
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

# The matrices are too small for threads to pay, and on a busy machine BLAS's threads cost dearly.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np

import halfops

CONTEXT, EMBEDDING, HIDDEN, BATCH = 8, 16, 256, 64
LEARNING_RATE = 1e-3
MAX_ALPHABET = 128
MIN_CHARACTERS = 2_000

BF16 = halfops.bfloat16
# The dtype of the weights, and the optimizer's options.
RUNS: dict[str, tuple[type, dict[str, Any]]] = {
    "float32": (np.float32, {}),
    "bfloat16, rounded to nearest": (BF16, {"state_dtype": BF16, "rounding": "nearest"}),
    "bfloat16, halfops' rounding": (BF16, {"state_dtype": BF16}),
    "bfloat16, 8-bit moments": (BF16, {"state_dtype": np.int8}),
}


class Outcome(NamedTuple):
    loss: float
    seconds_per_step: float
    state_bytes: int


def read_text(path: Path | None) -> str:
    if path is None:
        return "\n".join(dict.fromkeys(topics[name] for name in sorted(topics)))
    try:
        text = path.read_text(encoding="utf-8")
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} is not UTF-8 text: byte {error.start} cannot be decoded")
    if len(text) < MIN_CHARACTERS:
        sys.exit(f"{path} has {len(text)} characters; training needs at least {MIN_CHARACTERS}")
    return text


def encode(text: str) -> np.ndarray:
    """Numbers the characters by frequency. The rarest of a large alphabet share one number."""
    points = np.frombuffer(text.encode("utf-32-le"), "<u4")
    _, index, counts = np.unique(points, return_inverse=True, return_counts=True)
    rank = np.argsort(np.argsort(-counts, kind="stable"))
    return np.minimum(rank, MAX_ALPHABET - 1).astype(np.uint8)[index]


def initial_weights(alphabet: int, dtype: type) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    inputs = CONTEXT * EMBEDDING
    weights = [
        rng.normal(0, 1, (alphabet, EMBEDDING)),
        rng.normal(0, inputs**-0.5, (inputs, HIDDEN)),
        np.zeros(HIDDEN),
        rng.normal(0, HIDDEN**-0.5, (HIDDEN, alphabet)),
        np.zeros(alphabet),
    ]
    return [array.astype(dtype) for array in weights]


def forward(weights: list[np.ndarray], windows: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each window is a context and the character after it."""
    embedding, hidden_weight, hidden_bias, output_weight, output_bias = weights
    inputs = embedding[windows[:, :-1]].reshape(len(windows), -1)
    hidden = np.tanh(inputs @ hidden_weight + hidden_bias)
    normalized = halfops.rms_norm(hidden)
    return inputs, hidden, normalized, normalized @ output_weight + output_bias


def mean_loss(weights: list[np.ndarray], windows: np.ndarray) -> float:
    logits = forward(weights, windows)[-1]
    return float(halfops.mean(halfops.cross_entropy(logits, windows[:, -1])))


def gradients(weights: list[np.ndarray], windows: np.ndarray) -> list[np.ndarray]:
    embedding, hidden_weight, _, output_weight, _ = weights
    dtype = embedding.dtype
    inputs, hidden, normalized, d_logits = forward(weights, windows)

    # The gradient takes the place of the logits.
    halfops.cross_entropy(d_logits, windows[:, -1], grad=d_logits, grad_scale=1 / len(windows))
    # A norm passes back only what is at right angles to its output, divided as its input was.
    d_normalized = d_logits @ output_weight.T
    along = halfops.mean(d_normalized * normalized, axis=1, keepdims=True, dtype=dtype)
    length = halfops.norm(hidden, axis=1, keepdims=True, dtype=dtype)
    d_tanh = (d_normalized - along * normalized) * (HIDDEN**0.5 / length)
    d_hidden = d_tanh * (1 - hidden * hidden)
    d_inputs = (d_hidden @ hidden_weight.T).reshape(-1, EMBEDDING)
    one_hot = np.eye(len(embedding), dtype=dtype)[windows[:, :-1].ravel()]
    return [
        one_hot.T @ d_inputs,
        inputs.T @ d_hidden,
        halfops.sum(d_hidden, axis=0, dtype=dtype),
        normalized.T @ d_logits,
        halfops.sum(d_logits, axis=0, dtype=dtype),
    ]


def train(codes: np.ndarray, steps: int, dtype: type, options: dict[str, Any]) -> Outcome:
    split = len(codes) * 9 // 10
    training, held_out = (
        np.lib.stride_tricks.sliding_window_view(part, CONTEXT + 1)
        for part in (codes[:split], codes[split:])
    )
    held_out = held_out[:: max(1, len(held_out) // 10_000)]
    weights = initial_weights(int(codes.max()) + 1, dtype)
    optimizer = halfops.optim.Adam(weights, **options)

    rng = np.random.default_rng(1)
    seconds = 0.0
    for step in range(1, steps + 1):
        start = time.perf_counter()
        grads = gradients(weights, training[rng.integers(len(training), size=BATCH)])
        optimizer.lr = LEARNING_RATE * (1 - (step - 1) / steps)
        optimizer.step(grads)
        seconds += time.perf_counter() - start
        if step % max(1, steps // 5) == 0 or step == steps:
            loss = mean_loss(weights, held_out)
            print(f"  step {step:>6} of {steps}: held-out loss {loss:.3f}", flush=True)
    moments = [array for key, array in optimizer.state_dict().items() if "exp_avg" in key]
    state_bytes = sum(array.nbytes for array in weights + grads + moments)
    return Outcome(loss, seconds / steps, state_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="UTF-8 text; Python's help by default")
    parser.add_argument("--steps", type=int, default=8000)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps is {options.steps}; it must be at least 1")
    codes = encode(read_text(options.file))
    if not codes.any():
        sys.exit(f"{options.file} repeats one character; there is nothing to learn")
    print(f"{len(codes):,} characters, of which the last tenth is held out")

    outcomes = {}
    for name, run in RUNS.items():
        print(name)
        outcomes[name] = train(codes, options.steps, *run)

    print(f"\n{'':<30}{'held-out loss':>14}{'vs float32':>12}{'ms per step':>13}{'memory':>10}")
    for name, (loss, seconds, state_bytes) in outcomes.items():
        excess = loss / outcomes["float32"].loss - 1
        memory = f"{state_bytes / 1024:.0f} KiB"
        print(f"{name:<30}{loss:>14.4f}{excess:>+12.1%}{1e3 * seconds:>13.2f}{memory:>10}")
    print("\nLoss is in nats per character. Memory is that of weights, gradients and moments.")


if __name__ == "__main__":
    main()
