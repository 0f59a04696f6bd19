"""Matrix products of host arrays."""

from typing import Any

from halfops import _core


def matmul(a: object, b: object, /, *, dtype: object = None, out: object = None) -> Any:
    """Return `a @ b` for any mix of formats, accumulated in float32 or better and rounded once.

    The result has `dtype`, else the dtype of `out`, else that of the operands, or float32 if theirs
    differ. Shapes broadcast as for `@`. Neither operand is widened whole.
    """
    return _core.matmul(a, b, dtype, out)
