"""Checks of a stored state, for both modules."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from halfops.optim import _blocks
from halfops.optim._algorithms import PARAM_DTYPES
from halfops.optim._options import dtype_name


def require_keys(label: str, saved: Any, keys: Collection[str]) -> None:
    if not isinstance(saved, Mapping):
        raise TypeError(f"{label} is of type {type(saved).__name__}; it must be a dict")
    for key in keys:
        if key not in saved:
            raise ValueError(f"{label} has no key {key!r}, which this optimizer needs")


def read_count(label: str, value: Any, bits: int) -> int:
    """Return a stored whole number, which may be a float or an array with one element."""
    try:
        number = value.item() if hasattr(value, "item") else value
        if number == int(number) and 0 <= number < 2**bits:
            return int(number)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    raise ValueError(f"{label} is {value!r}; it must be a whole number from 0 to 2**{bits} - 1")


def check_version(label: str, value: Any, newest: int) -> None:
    """Every release reads all earlier versions."""
    version = read_count(label, value, 31)
    if not 1 <= version <= newest:
        raise ValueError(
            f"{label} is {version}; this halfops reads versions 1 to {newest}, and a newer "
            "state needs a newer halfops"
        )


def moment_dtypes(first: Any) -> tuple[str, ...]:
    """Return the dtypes that a stored moment may have, given the first moment of its state."""
    return ("int8",) if _blocks.in_blocks(first) else (*PARAM_DTYPES, "float64")


def check_stored_shape(label: str, array: Any, shape: Sequence[int]) -> None:
    if tuple(array.shape) != (wanted := _blocks.stored_shape(array, shape)):
        whose = "its parameter's blocks" if _blocks.in_blocks(array) else "its parameter"
        raise ValueError(
            f"{label} has shape {tuple(array.shape)}; it must have the shape of {whose}, {wanted}"
        )


def check_stored_array(label: str, array: Any, shape: Sequence[int], dtypes: Sequence[str]) -> None:
    """Refuse a stored array unless it has this shape and one of these dtypes."""
    found = dtype_name(getattr(array.dtype, "name", array.dtype))
    if found not in dtypes:
        raise TypeError(f"{label} has dtype {found}; it must be {' or '.join(dtypes)}")
    check_stored_shape(label, array, shape)
