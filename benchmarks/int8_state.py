"""The 8-bit optimizer state: its speed, its bytes and its error, and a fine-tuning run with it."""

import functools
import importlib
import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import halfops
import update_error
from libraries import BITSANDBYTES, OURS, TORCH, Operand, rows_of
from minor import Call, fused_step, torch_step
from rows import FROM_MEMORY, Row, times

FINETUNE = Path(__file__).parents[1] / "examples" / "finetune.py"
# Name, unit, the most that it should be, and how to measure it.
Cost = tuple[str, str, float, Callable[[], float]]


def ours(param: np.ndarray, grad: np.ndarray) -> Call:
    return functools.partial(halfops.optim.AdamW([param], state_dtype="int8").step, [grad])


def bitsandbytes(*pair: Any) -> Call:
    return torch_step(importlib.import_module("bitsandbytes.optim").AdamW8bit, *pair)


INT8_ROWS = [
    Row(
        "AdamW, int8 state",
        (Operand(rows_of(1024)),) * 2,
        {OURS: ours, TORCH: fused_step("AdamW"), BITSANDBYTES: bitsandbytes},
        times({TORCH: 1, BITSANDBYTES: 20}, FROM_MEMORY),
        prepares=True,
    )
]


def bytes_per_parameter() -> float:
    param = np.zeros((256, 256), halfops.bfloat16)
    state = halfops.optim.AdamW([param], state_dtype="int8").state_dict()
    return sum(array.nbytes for array in state.values() if array.ndim) / param.size


def error_costs(case: Callable[..., Any], most: float) -> list[Cost]:
    errors = functools.partial(update_error.errors, case)
    name, ratio = f"int8 Adam's update, {case.__name__} gradients", update_error.LARGEST_RATIO
    return [
        (f"error of {name}", "RMS", most, lambda: errors().rms),
        (f"largest of {name}, over float32's", "times", ratio, lambda: errors().largest),
    ]


INT8_COSTS: list[Cost] = [
    ("int8 state of Adam, per parameter", "bytes", 2.125, bytes_per_parameter),
    *(cost for case in update_error.CASES.items() for cost in error_costs(*case)),
]


def finetune_costs(folder: Path) -> list[Cost]:
    """Runs the example, which downloads a model and takes minutes. It leaves its plot there."""
    folder.mkdir(parents=True, exist_ok=True)
    files = ["--json", folder / "finetune.json", "--plot", folder / "finetune.png"]
    subprocess.run([sys.executable, FINETUNE, *files], stdout=sys.stderr, check=True)
    runs = json.loads((folder / "finetune.json").read_text())
    reference, own = runs["torch AdamW, float32"], runs["halfops AdamW, int8, in backward"]
    gap = 100 * ([*own["losses"].values()][-1] / [*reference["losses"].values()][-1] - 1)
    name = "fine-tuning with int8 state in backward"
    return [(f"{name}: held-out loss over float32's", "%", 0.5, lambda: gap)] + [
        (
            f"{name}: peak memory over that of {peer}",
            "times",
            1,
            lambda run=run: own["peak_mib"] / run["peak_mib"],
        )
        for peer, run in runs.items()
        if not peer.startswith("halfops")
    ]
