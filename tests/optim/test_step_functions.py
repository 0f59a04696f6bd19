"""What adam_step and adagrad_step share: dtypes, rounding, remainders, layouts and lists.

test_adam.py and test_adagrad.py tie the float32 step to its formula. These tests tie every other
way of storing the arrays to the float32 step, bit for bit.
"""

import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import halfops
import strategies
from halfops import _core
from oracles import as_float64
from samples import (
    BFLOAT16,
    DTYPES,
    FLOAT16,
    FLOAT32,
    LAYOUTS,
    array_of,
    assert_identical,
    assert_surroundings_untouched,
    bits_of,
    each_layout,
    full,
    lengths,
    normal,
    special_values,
    ulp,
)

STATE_NAMES = {
    "adam": ["exp_avg", "exp_avg_sq"],
    "amsgrad": ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"],
    "adagrad": ["state_sum"],
}
pytestmark = pytest.mark.parametrize("kind", STATE_NAMES)


def make_arrays(kind, shape, param=BFLOAT16, grad=BFLOAT16, state=BFLOAT16, seed=0):
    """The array arguments of a step, by name, as they might be in the middle of training."""
    arrays = {"param": normal(shape, param, seed), "grad": normal(shape, grad, seed + 1)}
    for offset, name in enumerate(STATE_NAMES[kind], 2):
        values = np.random.default_rng(seed + offset).normal(size=shape)
        arrays[name] = array_of(values if name == "exp_avg" else values**2, state)
    return arrays


def with_remainder(arrays):
    rng = np.random.default_rng(7)
    return arrays | {"remainder": rng.integers(-(2**15), 2**15, arrays["param"].shape, np.int16)}


def each_of(function, arrays):
    return {name: function(array) for name, array in arrays.items()}


def widened(arrays):
    return each_of(lambda array: array_of(as_float64(array), FLOAT32), arrays)


def as_lists(tensors):
    return {name: [arrays[name] for arrays in tensors] for name in tensors[0]}


def step(on, arrays, **options):
    """One step in place, on a backend or on `halfops` itself. Returns `arrays`."""
    adam = "exp_avg" in arrays
    positional = ["param", "grad", *STATE_NAMES["adam" if adam else "adagrad"]]
    keywords = {name: array for name, array in arrays.items() if name not in positional}
    keywords |= {"step": 3, "lr": 0.05, "weight_decay": 0.1} | options
    function = on.adam_step if adam else on.adagrad_step
    assert function(*(arrays[name] for name in positional), **keywords) is None
    return arrays


def stepped(on, arrays, **options):
    return step(on, each_of(np.copy, arrays), **options)


def assert_all_identical(actual, expected):
    for name, array in expected.items():
        assert_identical(actual[name], array)


def test_every_dtype_mix_rounds_the_float32_step(backend, kind):
    for dtypes in itertools.product(DTYPES, DTYPES, [BFLOAT16, FLOAT32]):
        arrays = make_arrays(kind, 531, *dtypes)
        exact = step(backend, widened(arrays))
        nearest = stepped(backend, arrays, rounding="nearest")
        stochastic = stepped(backend, arrays)
        for name, array in arrays.items():
            value = as_float64(exact[name])
            assert_identical(nearest[name], array_of(value, array.dtype))
            assert (np.abs(as_float64(stochastic[name]) - value) < ulp(value, array.dtype)).all()
        _core.set_cpu_target("scalar")
        assert_all_identical(stochastic, stepped(halfops, arrays))
        if not backend.is_cuda:
            _core.set_cpu_target(backend.name)


def test_each_state_array_has_a_dtype_of_its_own(backend, kind):
    for name in STATE_NAMES[kind]:
        arrays = make_arrays(kind, 100)
        arrays[name] = widened(arrays)[name]
        exact = step(backend, widened(arrays))
        for other, array in step(backend, arrays, rounding="nearest").items():
            assert_identical(array, array_of(as_float64(exact[other]), array.dtype))


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
def test_stochastic_rounding_is_unbiased_and_independent(backend, kind, dtype):
    size = 1 << 13
    arrays = each_of(lambda array: np.repeat(array, size), make_arrays(kind, 1, dtype))
    arrays["grad"] = full(size, 7.3, BFLOAT16)
    exact = each_of(as_float64, step(backend, widened(arrays)))
    errors = []
    for options in [{}, {"seed": 1}, {"seed": 2**63}]:
        for name, array in stepped(backend, arrays, **options).items():
            error = (as_float64(array) - exact[name]) / ulp(exact[name], array.dtype)
            assert abs(error.mean()) < 5 * 0.5 / np.sqrt(size)
            if error.any() and name != "max_exp_avg_sq":
                errors += [error, np.roll(error, 1), np.roll(error, 16)]
    assert len(errors) >= 18
    correlations = np.corrcoef(errors) - np.eye(len(errors))
    assert np.abs(correlations).max() < 5 / np.sqrt(size)


@pytest.mark.parametrize("grad", [7.3, -0.61])
def test_no_two_roundings_in_a_neighbourhood_are_correlated(kind, grad):
    """Neighbours share a hash, so this looks at every pair of places, in every pair of arrays."""
    shape = (1 << 13, 64)
    arrays = each_of(lambda array: np.tile(array, shape), make_arrays(kind, 1))
    arrays["grad"] = full(shape, grad, BFLOAT16)
    step(halfops, arrays)
    columns = np.hstack([as_float64(arrays[name]) for name in ["param", *STATE_NAMES[kind][:2]]])
    correlations = np.corrcoef(columns.T) - np.eye(columns.shape[1])
    assert np.abs(correlations).max() < 5.5 / np.sqrt(shape[0])


def test_each_step_has_random_bits_of_its_own(backend, kind):
    """The state does not depend on `step` other than by its rounding."""
    arrays, name = make_arrays(kind, 1000), STATE_NAMES[kind][0]
    results = [stepped(backend, arrays, step=n)[name].tobytes() for n in (1, 2, 2**32 + 1, 1)]
    assert results[0] == results[3]
    assert len(set(results)) == 3


@pytest.mark.parametrize("state", [BFLOAT16, FLOAT32], ids=str)
def test_every_length(backend, kind, state):
    sizes = lengths(backend)
    arrays = make_arrays(kind, max(sizes), state=state)
    arrays = with_remainder(arrays) if state == FLOAT32 else arrays
    expected = stepped(halfops, arrays)
    for size in sizes:
        actual = stepped(backend, {name: array[:size] for name, array in arrays.items()})
        assert_all_identical(actual, {name: array[:size] for name, array in expected.items()})


@each_layout
def test_layout_does_not_change_the_result(backend, kind, layout):
    backend.use_small_chunks()
    plain = make_arrays(kind, (3, 21, 53))
    for arrays in (plain, with_remainder(plain)):
        expected = stepped(halfops, arrays)
        for moved in (arrays, ["param"], ["grad"]):
            actual = {
                name: (layout if name in moved else LAYOUTS["offset"])(array)
                for name, array in arrays.items()
            }
            assert_all_identical(step(backend, actual), expected)
            for array in actual.values():
                assert_surroundings_untouched(array)


def test_any_shape_and_strides(backend, kind):
    @settings(max_examples=backend.scaled(30, 15))
    @given(st.data())
    def run(data):
        shape = data.draw(strategies.shapes(backend.scaled(5_000, 2_000)))
        state = data.draw(st.sampled_from([BFLOAT16, FLOAT32]))
        arrays = make_arrays(kind, shape, data.draw(strategies.dtypes), state=state)
        arrays["grad"] = data.draw(strategies.views(shape, data.draw(strategies.dtypes)))
        expected = step(halfops, each_of(lambda array: array.copy(order="C"), arrays))
        for name in ["param", *STATE_NAMES[kind]]:
            view = data.draw(strategies.views(shape, arrays[name].dtype, broadcast=False))
            bits_of(view)[...] = bits_of(arrays[name])
            arrays[name] = view
        assert_all_identical(step(backend, arrays), expected)

    run()


def master_of(arrays):
    bits = (bits_of(arrays["param"]).astype(np.int64) << 16) + arrays["remainder"]
    return bits.astype(np.uint32).view(np.float32)


@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
@pytest.mark.parametrize("state", [BFLOAT16, FLOAT32], ids=str)
def test_remainder_follows_the_float32_trajectory(backend, kind, state, rounding):
    narrow = make_arrays(kind, 777, state=state) | {"remainder": np.zeros(777, np.int16)}
    wide = make_arrays(kind, 777, state=state) | {"param": master_of(narrow)}
    for number in range(1, 13):
        narrow["grad"] = wide["grad"] = normal(777, BFLOAT16, 100 + number)
        for arrays in (narrow, wide):
            step(backend, arrays, step=number, lr=1e-3, rounding=rounding)
        assert_all_identical(narrow | {"param": master_of(narrow)}, wide)
    assert narrow["remainder"].any()


def test_remainder_at_its_limits(backend, kind):
    """A tie goes away from zero, which is the only way for the remainder to fit."""
    arrays = make_arrays(kind, 40)
    arrays["param"] = array_of(np.resize([1, -1], 40), BFLOAT16)
    arrays["remainder"] = np.repeat(np.array([-(2**15), -1, 0, 1, 2**15 - 1], np.int16), 8)
    actual = stepped(backend, arrays, lr=0.0)
    assert_identical(actual["param"], arrays["param"])
    assert_identical(actual["remainder"], arrays["remainder"])


@pytest.mark.parametrize("rounding", ["nearest", "stochastic", "remainder"])
def test_special_values(backend, kind, rounding):
    values = special_values(BFLOAT16)
    nans = np.array([0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001], np.uint32).view(np.float32)
    grads = np.concatenate([array_of(as_float64(values), FLOAT32), nans])
    arrays = make_arrays(kind, (values.size, grads.size))
    arrays["param"], arrays["grad"] = map(np.copy, np.broadcast_arrays(values[:, None], grads))
    with np.errstate(all="raise"):
        exact = step(backend, widened(arrays) | {"grad": arrays["grad"]})
        if rounding == "remainder":
            actual = step(backend, arrays | {"remainder": np.zeros(exact["grad"].shape, np.int16)})
        else:
            actual = step(backend, arrays, rounding=rounding)
    assert np.isnan(exact["param"][:, -3:]).all()
    for name, array in exact.items():
        value, wanted = as_float64(actual[name]), as_float64(array)
        np.testing.assert_array_equal(np.isnan(value), np.isnan(wanted))
        np.testing.assert_array_equal(value[np.isinf(wanted)], wanted[np.isinf(wanted)])


def test_every_nan_of_bfloat16_survives_stochastic_rounding(backend, kind):
    bits = np.arange(0x7F80, 0x8000, dtype=np.uint16)  # Infinity too, which makes new NaNs.
    values = np.tile(np.concatenate([bits, bits | 0x8000]), 4).view(BFLOAT16)
    for name in ["param", "grad", *STATE_NAMES[kind]]:
        arrays = make_arrays(kind, values.size) | {name: values.copy()}
        exact = step(backend, widened(arrays))
        for other, array in step(backend, arrays).items():
            np.testing.assert_array_equal(np.isnan(as_float64(array)), np.isnan(exact[other]))


def make_tensors(kind, count):
    shapes = itertools.cycle([(5, 7), (0,), (), (1025,), (3, 1), (64,), (2, 3, 700), (17,)])
    mixes = itertools.cycle(itertools.product(DTYPES, DTYPES[:2], [BFLOAT16, FLOAT32]))
    return [make_arrays(kind, next(shapes), *next(mixes), seed=i) for i in range(count)]


def test_list_equals_its_arrays_one_by_one(backend, kind):
    backend.use_small_chunks()
    tensors = make_tensors(kind, backend.scaled(300, 100))
    tensors[0]["param"] = LAYOUTS["transposed"](tensors[0]["param"])
    steps, seeds = [1 + i % 5 for i in range(len(tensors))], [i * i for i in range(len(tensors))]
    expected = [stepped(halfops, x, step=steps[i], seed=seeds[i]) for i, x in enumerate(tensors)]
    step(backend, as_lists(tensors), step=steps, seed=seeds)
    for actual, wanted in zip(tensors, expected, strict=True):
        assert_all_identical(actual, wanted)


@pytest.mark.parametrize("seed", [0, 2**64 - 1, -5, 2**70 + 1])
def test_int_seed_gives_each_array_its_own_stream(backend, kind, seed):
    tensors = [make_arrays(kind, 300) for _ in range(3)]
    streams = [(seed + i * 0x9E3779B97F4A7C15) % 2**64 for i in range(3)]
    expected = [stepped(backend, tensors[0], seed=stream) for stream in streams]
    step(backend, as_lists(tensors), seed=seed)
    for actual, wanted in zip(tensors, expected, strict=True):
        assert_all_identical(actual, wanted)
    assert len({arrays["param"].tobytes() for arrays in tensors}) == 3


def test_list_with_remainders_for_some(backend, kind):
    tensors = [with_remainder(make_arrays(kind, 50)), make_arrays(kind, 60, FLOAT32)]
    expected = [stepped(backend, arrays, seed=4) for arrays in tensors]
    tensors[1]["remainder"] = None
    step(backend, as_lists(tensors), seed=[4, 4])
    for actual, wanted in zip(tensors, expected, strict=True):
        assert_all_identical(actual, wanted)


def test_gradient_may_be_read_only_and_shared(backend, kind):
    tensors = [make_arrays(kind, 50), make_arrays(kind, 50)]
    expected = stepped(backend, tensors[0])
    tensors[1]["grad"] = tensors[0]["grad"]
    tensors[0]["grad"].flags.writeable = False
    step(backend, as_lists(tensors), seed=[0, 0])
    assert_all_identical(tensors[1], expected)


def test_arrays_may_be_neighbours_in_one_buffer(backend, kind):
    arrays = make_arrays(kind, 50)
    expected = stepped(backend, arrays)
    packed = dict(zip(arrays, np.stack(list(arrays.values())), strict=True))
    assert_all_identical(step(backend, packed), expected)


def test_empty_list_is_a_step_with_the_usual_checks(kind):
    arrays = make_arrays(kind, 5)
    empty = {name: [] for name in arrays}
    assert step(halfops, empty) == {name: [] for name in arrays}
    with pytest.raises(ValueError, match="lr"):
        step(halfops, empty, lr=-1.0)
    for name in list(arrays)[1:]:
        with pytest.raises(ValueError, match=name):
            step(halfops, empty | {name: [arrays[name]]})
    assert_all_identical(arrays, make_arrays(kind, 5))


def test_same_bits_on_every_target_and_thread_count(kind, cpu_target):
    tensors = [*make_tensors(kind, 10), make_arrays(kind, 300_001)]
    tensors.append(each_of(LAYOUTS["transposed"], make_arrays(kind, (300, 401))))

    def results(target, threads):
        _core.set_cpu_target(target)
        halfops.set_num_threads(threads)
        copies = [each_of(np.copy, arrays) for arrays in tensors]
        step(halfops, as_lists(copies))
        return copies

    expected = results("scalar", 1)
    for threads in (2, 5):
        for actual, wanted in zip(results(cpu_target, threads), expected, strict=True):
            assert_all_identical(actual, wanted)


def test_no_temporary_of_the_inputs_size(kind):
    arrays = {name: np.zeros((1024, 1024), BFLOAT16) for name in make_arrays(kind, 0)}
    tracemalloc.start()
    try:
        step(halfops, arrays)
        step(halfops, each_of(lambda array: array.T[::-1], arrays))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < arrays["param"].nbytes / 8
