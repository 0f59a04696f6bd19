"""The corpus leaves out nothing that computes, and sees a change in any part of an outcome."""

import importlib
import inspect
import sys
from pathlib import Path

import numpy as np
import pytest
from corpus_digests import Written, case, digests
from corpus_inputs import BFLOAT16

import halfops
from oracles import peer

COMPUTE_NOTHING = {"asarray", "to_dlpack", "get_num_threads", "set_num_threads", "show_config"}
# Those of halfops.torch call the steps of halfops.optim, and halfops.cuda only moves data.
MODULES = ["halfops", "halfops.optim", "halfops.special", "halfops.testing"]


@pytest.fixture(scope="module")
def cases():
    for name in "scipy", "safetensors", "tqdm":
        peer(name)
    return importlib.import_module("corpus_cases").every_case()


def _public_functions():
    """By name. A Python function is its code, and a method in C its qualified name."""
    for line in (Path(__file__).parents[1] / "public_api.txt").read_text().splitlines():
        module, name = line.replace("(", " ").replace(":", "").split()[:2]
        if module in MODULES and name not in COMPUTE_NOTHING:
            value = importlib.import_module(module)
            for part in name.split("."):
                value = getattr(value, part)
            value = value.__init__ if inspect.isclass(value) else value
            if inspect.isfunction(value):
                yield name, inspect.unwrap(value).__code__
            elif isinstance(value, np.ufunc):
                yield name, value
            elif inspect.ismethoddescriptor(value) and "." in name:
                yield name, name


def test_every_public_function_is_called(cases):
    called = {each.function for each in cases}

    def record(frame, event, function):
        called.add(function.__qualname__ if event == "c_call" else frame.f_code)

    first_of_each_line = {each.line: each for each in reversed(cases)}.values()
    peer("tqdm").tqdm.monitor_interval = 0  # Its thread would outlive the test.
    sys.setprofile(record)
    try:
        digests(first_of_each_line)
    finally:
        sys.setprofile(None)
    functions = dict(_public_functions())
    assert {"sum", "Adam", "Adam.step", "erf", "bfloat16.is_integer"} <= functions.keys()
    assert [name for name, function in functions.items() if function not in called] == []


def _has_loop(ufunc):
    for last in BFLOAT16, np.dtype(np.int32):
        inputs = (BFLOAT16, *[last] * (ufunc.nin - 1))
        try:
            if ufunc.resolve_dtypes((*inputs, *[None] * ufunc.nout))[0] == BFLOAT16:
                return True
        except TypeError:
            continue
    return False


def test_every_ufunc_with_a_loop_is_called(cases):
    ufuncs = [x for x in vars(np._core._multiarray_umath).values() if isinstance(x, np.ufunc)]
    ours = set(filter(_has_loop, ufuncs))
    assert {np.exp, np.less, np.ldexp, np.matmul} <= ours
    called = {each.function for each in cases if BFLOAT16 in map(_dtype_of, each.args)}
    assert ours - called == set()


def _dtype_of(value):
    return value.dtype if isinstance(value, np.ndarray) else np.dtype(object)


def _digest(function, *args):
    return digests([case("line", function, *args)])["line"]


def _of_bits(*bits):
    return np.array(bits, np.uint16).view(BFLOAT16)


def test_a_digest_sees_all_but_the_bits_of_nan():
    arrays = [_of_bits(0, 0x7FC0), _of_bits(0x8000, 0x7FC0), _of_bits(0x7FC0, 0), _of_bits(0, 0)]
    assert len({_digest(np.copy, x) for x in arrays}) == len(arrays)
    assert _digest(np.copy, _of_bits(0, 0xFF81)) == _digest(np.copy, arrays[0])


def test_a_digest_sees_what_is_written_and_reported():
    zero, one = _of_bits(0), _of_bits(0x3F80)
    assert _digest(np.copyto, Written(zero), one) != _digest(np.copyto, Written(zero), zero)
    infinity = np.full(1, np.inf, halfops.bfloat16)
    assert _digest(np.divide, one, zero) != _digest(np.divide, infinity, one)
