"""The narrow formats: casts to and from each, and functions that read them."""

import numpy as np

import halfops
from libraries import ML_DTYPES, OURS, TORCH, Operand, square
from rows import Row, cast, only, times, torch

IN_TORCH = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]
NAMES = [*IN_TORCH, "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"]
E4M3 = NAMES[0]


def cast_row(source: str, target: str) -> Row:
    narrow = source if source in NAMES else target
    ratios = {ML_DTYPES: 10.0}
    if narrow in IN_TORCH:
        ratios[TORCH] = 10 if narrow == source else 2
    fill = "positive" if narrow == "float8_e8m0fnu" else "normal"
    return Row(
        f"cast {source} to {target}",
        (Operand(dtype=source, fill=fill), Operand(dtype=target, is_output=True)),
        only(cast(target), OURS, *ratios),
        times(ratios),
        traffic=5 if "float32" in (source, target) else 3,
        covers=(narrow,),
    )


def rounding_row(name: str, **options: object) -> Row:
    """Beside PyTorch's one mode, which is to nearest and saturates."""

    def ours(x: np.ndarray, out: np.ndarray) -> None:
        halfops.cast(x, out.dtype, out=out, **options)  # type: ignore[arg-type]

    operands = Operand(), Operand(dtype=E4M3, is_output=True)
    calls = only(cast(E4M3), TORCH) | {OURS: ours}
    return Row(f"cast bfloat16 to {E4M3}, {name}", operands, calls)


NARROW_HEADLINE = [
    cast_row(*pair) for wide in ("bfloat16", "float32") for pair in [(wide, E4M3), (E4M3, wide)]
]
NARROW = [
    *(cast_row(*pair) for name in NAMES[1:] for pair in [("bfloat16", name), (name, "bfloat16")]),
    rounding_row("saturating", saturate=True),
    rounding_row("toward zero", rounding="toward_zero"),
    rounding_row("stochastic", rounding="stochastic", seed=1),
    Row(
        f"sum of {E4M3}",
        (Operand(dtype=E4M3),),
        {OURS: halfops.sum, TORCH: lambda x: x.float().sum()},
        times({TORCH: 1}),
    ),
    Row(
        f"halfops.matmul, {E4M3} matrix by vector",
        (Operand(square, E4M3), Operand(lambda n: square(n)[1:])),
        {OURS: halfops.matmul, TORCH: lambda w, x: w.to(torch.bfloat16) @ x},
        times({TORCH: 1}),
    ),
]
