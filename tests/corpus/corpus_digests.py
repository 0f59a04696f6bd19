"""Runs the corpus' cases and hashes all that they return, write and report."""

import collections
import hashlib
import warnings
from typing import NamedTuple

import numpy as np
from corpus_inputs import OURS, bits_of

import halfops


class Case(NamedTuple):
    line: str  # Cases with the same line share a digest.
    function: object
    args: tuple
    kwargs: dict


class Written(NamedTuple):
    """An argument that the function writes to. It gets a copy, which counts as a result."""

    array: np.ndarray


def case(line, function, /, *args, **kwargs):
    return Case(line, function, args, kwargs)


def _bytes_of(value):
    """The sign and the payload of a computed NaN are unspecified, so all NaNs are alike here."""
    if isinstance(value, np.ndarray | np.generic):
        x = np.asarray(value)
        yield repr((x.dtype.kind, x.itemsize, x.shape)).encode()
        if x.dtype.kind == "c":
            yield from _bytes_of((x.real, x.imag))
        elif x.dtype.kind in "OT":
            yield repr(x.tolist()).encode()
        elif (x.dtype.kind == "f" or x.dtype in OURS) and np.count_nonzero(nan := np.isnan(x)):
            yield nan.tobytes() + (bits_of(x) * ~nan).tobytes()
        else:
            yield x.tobytes()
    elif isinstance(value, halfops.Quantized):
        yield from _bytes_of(vars(value))
    elif isinstance(value, dict):
        yield from _bytes_of(sorted(value.items()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _bytes_of(item)
    else:
        assert isinstance(value, int | float | str | bytes | None), type(value)
        yield repr(value).encode()


def _call(function, *args, **kwargs):
    return function(*args, **kwargs)


def digests(cases, call=_call):
    """The digest of each line. It includes what each call reports to np.errstate."""
    hashes, outcome = collections.defaultdict(hashlib.sha256), []

    def place(value):
        if isinstance(value, Written):
            outcome.append(value := value.array.copy())
        return value

    errors = np.errstate(all="call", call=lambda error, _: outcome.append(error))
    with errors, warnings.catch_warnings(action="ignore", category=np.exceptions.ComplexWarning):
        for line, function, args, kwargs in cases:
            outcome.clear()
            options = {name: place(value) for name, value in kwargs.items()}
            try:
                outcome.append(call(function, *map(place, args), **options))
            except Exception as error:
                error.add_note(f"in the corpus' line {line!r}")
                raise
            for part in _bytes_of(outcome.copy()):
                hashes[line].update(part)
    return {line: state.hexdigest()[:16] for line, state in hashes.items()}
