"""The suites of timed rows, and the sizes at which each runs unless it is given others."""

from dataclasses import replace
from typing import NamedTuple

from cliffs import CLIFFS
from int8_state import INT8_ROWS
from layers import LAYER_CLIFFS, LAYERS
from libraries import OURS
from minor import MINOR
from narrow import NARROW, NARROW_HEADLINE
from products import HEADLINE, PRODUCTS
from quantization import QUANTIZATION, QUANTIZATION_HEADLINE
from rows import MAIN, SMALL, Row, only


class Suite(NamedTuple):
    rows: list[Row]
    sizes: tuple[int, ...] = (1 << 16, 1 << 25)


def without_targets(*names: str) -> list[Row]:
    by_name = {row.name: row for row in MAIN}
    return [replace(by_name[name], targets=(), scales=False, traffic=0) for name in names]


SWEPT = without_targets(
    "add",
    "cast from float32",
    "exp",
    "logaddexp",
    "sum",
    "max",
    "var",
    "logsumexp",
    "softmax",
    "Adam, bfloat16 moments, one tensor",
)
SUITES = {
    "main": Suite(MAIN + LAYERS + INT8_ROWS + HEADLINE + NARROW_HEADLINE + QUANTIZATION_HEADLINE),
    "narrow": Suite(NARROW),
    "products": Suite(PRODUCTS),
    "quantization": Suite(QUANTIZATION),
    "minor": Suite(MINOR, (1 << 18,)),
    "cliffs": Suite(CLIFFS + LAYER_CLIFFS),
    "small": Suite(SMALL),
    "sizes": Suite(SWEPT, tuple(1 << power for power in range(0, 28, 3))),
    "growth": Suite(
        [replace(row, calls=only(row.calls, OURS)) for row in SWEPT],
        tuple(1 << power for power in range(24, 29)),
    ),
}
