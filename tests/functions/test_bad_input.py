"""Bad input gets an error that names the argument, and a refused call has written nothing."""

import re

import numpy as np
import pytest

import halfops
from backends import map_arrays
from samples import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, full, normal

ACCUMULATING = ["sum", "mean", "var", "std", "norm", "logsumexp"]
SELECTING = ["min", "max", "argmin", "argmax"]
each_reduction = pytest.mark.parametrize("name", ACCUMULATING + SELECTING)
each_step = pytest.mark.parametrize("name", ["adam_step", "adagrad_step"])
STEP_ARRAYS = {
    "adam_step": ["param", "grad", "exp_avg", "exp_avg_sq"],
    "adagrad_step": ["param", "grad", "state_sum"],
}


def refused(error, words, function, *args, **kwargs):
    """The call raises `error` with each of `words` in its message, and changes no array."""

    def contents():
        found = []
        map_arrays(lambda array: found.append(array.tobytes()), (args, kwargs))
        return found

    before = contents()
    with pytest.raises(error) as caught:
        function(*args, **kwargs)
    assert contents() == before
    for word in words.split():
        assert re.search(rf"(?<!\w){word}(?!\w)", str(caught.value)), f"no {word!r} in the message"


def read_only(array):
    array = array.view()
    array.flags.writeable = False
    return array


def self_overlapping(array):
    return np.lib.stride_tricks.as_strided(array, strides=(0,) * array.ndim)


def matrix(dtype=BFLOAT16):
    return normal((4, 6), dtype)


@each_reduction
@pytest.mark.parametrize("dtype", ["float64", "int32"])
def test_reduction_of_another_dtype(backend, name, dtype):
    function = getattr(backend, name)
    refused(TypeError, f"x {dtype} bfloat16 float16 float32", function, np.zeros(4, dtype))


@pytest.mark.parametrize("x", [None, "text", 1j, {}, np.array(["a"]), np.array([None])], ids=repr)
def test_not_an_array_of_numbers(x):
    refused(TypeError, "x", halfops.sum, x)
    refused(TypeError, "x", halfops.isnan, x)
    refused(TypeError, "b", halfops.logaddexp, matrix(), x)


@pytest.mark.parametrize("x", [bytes(8), bytearray(8), memoryview(bytes(8)).cast("H")], ids=type)
def test_untyped_buffer_points_to_frombuffer(x):
    refused(TypeError, "frombuffer bfloat16", halfops.sum, x)


def test_masked_array_is_not_read_through_its_mask():
    x = np.ma.array(np.array([1, 100], np.float32), mask=[False, True])
    refused(TypeError, "x", halfops.sum, x)


@each_reduction
def test_bad_axis(backend, name):
    function = getattr(backend, name)
    for axis in (2, -3):
        refused(np.exceptions.AxisError, "axis", function, matrix(), axis)
    for axis in (1.0, "0"):
        refused(TypeError, "axis", function, matrix(), axis)
    if name.startswith("arg"):
        refused(TypeError, "axis", function, matrix(), (0, 1))
    else:
        refused(np.exceptions.AxisError, "axis", function, matrix(), (0, 2))
        refused(ValueError, "axis", function, matrix(), (0, 0))
        refused(ValueError, "axis", function, matrix(), (1, -1))


@pytest.mark.parametrize("value", [np.array([1, 1]), np.array(1.0)], ids=repr)
def test_array_in_place_of_an_int(value):
    refused(TypeError, "axis", halfops.sum, matrix(), value)
    for key in "step", "seed":
        arguments = step_arguments("adam_step") | {key: value}
        step_refused(TypeError, key, halfops, "adam_step", arguments)


@pytest.mark.parametrize("name", SELECTING)
def test_extreme_of_nothing(backend, name):
    function = getattr(backend, name)
    refused(ValueError, "x", function, np.zeros(0, BFLOAT16))
    refused(ValueError, "x", function, np.zeros((3, 0), BFLOAT16), 1)


def test_bad_reduction_options(backend):
    refused(TypeError, "dtype int32 float32", backend.sum, matrix(), dtype=np.int32)
    refused(TypeError, "dtype", backend.max, matrix(), dtype=np.float32)
    for order in (0, 3, -np.inf, np.nan):
        refused(ValueError, "ord 1 2 inf", backend.norm, matrix(), ord=order)
    refused((TypeError, ValueError), "ord", backend.norm, matrix(), ord="fro")
    refused(TypeError, "ddof", backend.var, matrix(), ddof="1")


@each_reduction
def test_bad_out_of_a_reduction(backend, name):
    function = getattr(backend, name)
    dtype = np.int64 if name.startswith("arg") else np.float32
    x = matrix(FLOAT32)
    for shape in [(4,), (1, 6), ()]:
        refused(ValueError, "out shape", function, x, 0, out=np.ones(shape, dtype))
    refused(TypeError, "out int32", function, x, 0, out=np.ones(6, np.int32))
    refused(ValueError, "out", function, x, 0, out=read_only(np.ones(6, dtype)))
    refused(ValueError, "out", function, x, 0, out=self_overlapping(np.ones(6, dtype)))
    refused(ValueError, "out", function, x, 0, out=x.reshape(-1).view(dtype)[-6:])
    refused(TypeError, "out", function, x, 0, out=[0] * 6)


def test_out_that_disagrees_with_the_result_dtype(backend):
    refused(TypeError, "out", backend.sum, matrix(), 0, dtype=FLOAT64, out=full(6, 1, FLOAT32))
    refused(TypeError, "out", backend.max, matrix(), 0, out=full(6, 1, FLOAT16))
    refused(TypeError, "out", backend.cast, matrix(), FLOAT32, out=matrix(FLOAT16))
    refused(TypeError, "out bool", backend.isnan, matrix(), out=matrix())


@pytest.mark.parametrize("name", ["logaddexp", "logaddexp2"])
def test_bad_operands(backend, name):
    function = getattr(backend, name)
    refused(ValueError, r"\(4,\s?6\) \(4,\)", function, matrix(), normal(4, BFLOAT16))
    refused(TypeError, "a float64", function, matrix(FLOAT64), matrix())
    refused(TypeError, "b int32", function, matrix(), np.zeros(6, np.int32))


@pytest.mark.parametrize(
    "call",
    [
        lambda backend, x, out: backend.logaddexp(x, 1.0, out=out),
        lambda backend, x, out: backend.cast(x, BFLOAT16, out=out),
    ],
    ids=["logaddexp", "cast"],
)
def test_bad_elementwise_out(backend, call):
    x = normal(9, BFLOAT16)
    refused(ValueError, "out shape", call, backend, x, full(8, 1, BFLOAT16))
    refused(ValueError, "out shape", call, backend, x, full((2, 9), 1, BFLOAT16))
    refused(TypeError, "out", call, backend, x, np.ones(9, np.int16))
    refused(ValueError, "out", call, backend, x, read_only(x.copy()))
    refused(ValueError, "out", call, backend, x, self_overlapping(x.copy()))
    refused(ValueError, "out", call, backend, x[1:], x[:-1])
    refused(ValueError, "out", call, backend, x, x[::-1])


def test_out_over_an_input_that_is_broadcast(backend):
    x = matrix()
    refused(ValueError, "out", backend.logaddexp, x, x[0], out=x)


def test_bad_cast(backend):
    x = matrix(FLOAT32)
    refused(TypeError, "dtype int8 bfloat16", backend.cast, x, np.int8)
    refused(TypeError, "x int32", backend.cast, np.zeros(3, np.int32), BFLOAT16)
    refused(ValueError, "rounding even toward_zero", backend.cast, x, BFLOAT16, rounding="even")
    refused(TypeError, "seed", backend.cast, x, BFLOAT16, rounding="stochastic", seed=0.5)


def test_bad_weighted_sum():
    x = matrix()
    refused(ValueError, "arrays", halfops.weighted_sum, [], [])
    refused(ValueError, "weights", halfops.weighted_sum, [x, x], [1])
    refused(TypeError, "weights", halfops.weighted_sum, [x], ["1"])
    refused(TypeError, "arrays float64", halfops.weighted_sum, [x, matrix(FLOAT64)], [1, 1])
    refused(ValueError, r"\(4,\s?6\) \(6,\s?4\)", halfops.weighted_sum, [x, x.T], [1, 1])
    refused(ValueError, "out", halfops.weighted_sum, [x, x], [1, 1], out=x[::-1])


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:-1", "cuda:x", ""])
def test_bad_device(device):
    refused(ValueError, "device cuda", halfops.sum, matrix(), device=device)


def step_arguments(name, count=None):
    """Good arguments by name: single arrays, or lists of `count`."""
    arguments = {"step": 1, "lr": 0.5}
    for key in STEP_ARRAYS[name]:
        arrays = [full((4, 6), 1, BFLOAT16) for _ in range(count or 1)]
        arguments[key] = arrays if count else arrays[0]
    return arguments


def step_refused(error, words, backend, name, arguments):
    arguments = dict(arguments)
    positional = [arguments.pop(key) for key in STEP_ARRAYS[name]]
    refused(error, words, getattr(backend, name), *positional, **arguments)


@each_step
def test_bad_hyperparameters(backend, name):
    cases = [(ValueError, "step", value) for value in (0, -1, 2**70)]
    cases += [(TypeError, "step", value) for value in (1.5, None)]
    cases += [(TypeError, "seed", "0")]
    cases += [(ValueError, "rounding", "up"), (ValueError, "grad_scale", np.nan)]
    for key in ["lr", "eps", "weight_decay"] + ["lr_decay"] * (name == "adagrad_step"):
        cases += [(ValueError, key, -0.1), (ValueError, key, np.nan), (TypeError, key, "0.1")]
    if name == "adam_step":
        for betas in [(1.0, 0.9), (0.9, 1.0), (-0.1, 0.9), (0.9, np.nan)]:
            cases.append((ValueError, "betas", betas))
        cases += [((TypeError, ValueError), "betas", betas) for betas in (0.9, (0.9,), (0, 0, 0))]
    for error, key, value in cases:
        step_refused(error, key, backend, name, step_arguments(name) | {key: value})


@each_step
def test_one_bad_array_at_the_end_of_a_list(backend, name):
    for key in STEP_ARRAYS[name]:
        cases = [(TypeError, "float64", matrix(FLOAT64)), (TypeError, "", None)]
        cases += [(ValueError, "shape", bad) for bad in (matrix().T, matrix()[0], matrix().ravel())]
        if key != "grad":
            cases += [(ValueError, "", bad(matrix())) for bad in (read_only, self_overlapping)]
        if key not in ("param", "grad"):
            cases.append((TypeError, "float16 underflows?", matrix(FLOAT16)))
        for error, words, bad in cases:
            arguments = step_arguments(name, 3)
            arguments[key][2] = bad
            step_refused(error, f"{key} {words}", backend, name, arguments)


@each_step
def test_lists_of_different_lengths(backend, name):
    good = step_arguments(name, 3)
    for key, value in [("grad", good["grad"][:2]), ("step", [1, 1]), ("seed", [0] * 4)]:
        step_refused(ValueError, key, backend, name, good | {key: value})
    step_refused(ValueError, "step", backend, name, good | {"step": [1, 1, 0]})
    step_refused((TypeError, ValueError), "grad", backend, name, good | {"grad": matrix()})


@each_step
def test_overlapping_arrays(backend, name):
    state = STEP_ARRAYS[name][-1]
    good = step_arguments(name)
    step_refused(ValueError, f"param {state}", backend, name, good | {state: good["param"]})
    step_refused(ValueError, f"grad {state}", backend, name, good | {state: good["grad"]})
    rows = normal((7, 6), BFLOAT16)
    step_refused(ValueError, "param", backend, name, good | {"param": rows[:4], "grad": rows[3:]})
    lists = step_arguments(name, 3)
    lists["param"][2] = lists["param"][0][::-1]
    step_refused(ValueError, "param", backend, name, lists)


@each_step
@pytest.mark.parametrize("spacing", [3, 100, 5000])
def test_one_shared_element_is_found_among_many_arrays(name, spacing):
    names, count = STEP_ARRAYS[name], 60
    memory = np.ones(spacing * count * len(names), BFLOAT16)
    rng = np.random.default_rng(spacing)
    starts = spacing * rng.permutation(count * len(names)).reshape(len(names), count)
    lists = [[memory[start : start + 3] for start in row] for row in starts]
    lists[1][:9] = [np.ones(3, BFLOAT16) for _ in range(9)]  # Some lie far from the others.
    getattr(halfops, name)(*lists, step=1)
    for i in np.flatnonzero(starts[0] > 0):
        lists[-1][7] = memory[starts[0, i] - 2 : starts[0, i] + 1]
        refused(ValueError, "overlaps", getattr(halfops, name), *lists, step=1)


@each_step
def test_bad_remainder(backend, name):
    good, zeros = step_arguments(name), np.zeros((4, 6), np.int16)
    for error, words, changes in [
        (TypeError, "int16", {"remainder": zeros.astype(np.int32)}),
        (ValueError, "shape", {"remainder": zeros.T}),
        (ValueError, "", {"remainder": read_only(zeros)}),
        (ValueError, "", {"remainder": good["param"].view(np.int16)}),
        (TypeError, "bfloat16", {"remainder": zeros, "param": matrix(FLOAT16)}),
        (TypeError, "bfloat16", {"remainder": zeros, "param": matrix(FLOAT32)}),
    ]:
        step_refused(error, f"remainder {words}", backend, name, good | changes)


def test_bad_max_exp_avg_sq(backend):
    good = step_arguments("adam_step")
    cases = [(TypeError, matrix(FLOAT16)), (ValueError, matrix().T)]
    for error, bad in [*cases, (ValueError, good["exp_avg_sq"])]:
        step_refused(error, "max_exp_avg_sq", backend, "adam_step", good | {"max_exp_avg_sq": bad})


def test_step_on_something_that_cannot_be_written():
    good = step_arguments("adam_step")
    frozen = memoryview(bytes(96)).cast("f", (4, 6))
    step_refused(ValueError, "param", halfops, "adam_step", good | {"param": frozen})
    scalars = {key: full((), 1, FLOAT32) for key in STEP_ARRAYS["adam_step"]}
    scalars |= {"param": np.float32(1), "step": 1}
    step_refused((TypeError, ValueError), "param", halfops, "adam_step", scalars)
