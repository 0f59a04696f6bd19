"""A run with remainders starts from float32 weights, and ends in them."""

import numpy as np
import pytest

import halfops
from oracles import as_float64, peer
from samples import array_of, assert_identical
from training_runs import (
    BF16,
    DeviceRun,
    DistributedCheckpointRun,
    NumpyRun,
    TorchCudaRun,
    TorchRun,
    as_parameters,
    assert_same_bits,
    available,
    from_tensor,
    random_arrays,
    to_tensor,
)

SHAPES = [(20,), (3, 37), (), (0, 4)]
ONES = np.ones(2, np.float32)


@pytest.fixture(params=as_parameters(NumpyRun, TorchRun, DeviceRun, TorchCudaRun))
def start(request):
    return available(request.param)


def load(run, arrays):
    tensors = isinstance(run, TorchRun)
    run.optimizer.load_float32_params([to_tensor(x) if tensors else x for x in arrays])


def masters(run):
    tensors = isinstance(run, TorchRun)
    return [from_tensor(x) if tensors else x for x in run.optimizer.float32_params()]


@pytest.mark.parametrize(
    ("kind", "options"),
    [("AdamW", {}), ("Adagrad", {}), ("SGD", {"momentum": 0.9, "dampening": 0.5}), ("Lion", {})],
)
def test_the_run_is_that_of_float32(start, kind, options):
    checkpoint = random_arrays(0, np.float32, SHAPES)
    wide = start(kind, checkpoint, **options)
    zeros = [np.zeros(shape, BF16) for shape in SHAPES]
    narrow = start(kind, zeros, rounding="remainder", **options)
    load(narrow, checkpoint)
    assert_same_bits(masters(narrow.train(range(3))), wide.train(range(3)).weights())
    for run in narrow, wide:
        load(run, checkpoint)
    assert_same_bits(masters(narrow.train([3])), wide.train([3]).weights())


def test_every_kind_of_value_comes_back(start):
    lows = np.array([0, 1, 0x7FFF, 0x8000, 0xFFFF], np.uint32)
    values = ((np.arange(1 << 16, dtype=np.uint32) << 16)[:, None] + lows).view(np.float32)
    run = start("SGD", [np.zeros(values.shape, BF16)], rounding="remainder")
    load(run, [values])
    assert_identical(masters(run)[0], values)
    # Apart from ties, the weight is the nearest.
    untied = lows != 0x8000
    with np.errstate(all="ignore"):
        assert_identical(run.weights()[0][:, untied], array_of(as_float64(values[:, untied]), BF16))


def test_without_a_remainder_weights_are_rounded_and_copied(start):
    dtypes = [BF16, np.float16, np.float32]
    run = start("Adam", [np.zeros(30, dtype) for dtype in dtypes])
    values = random_arrays(0, np.float32, [(30,)] * 3)
    load(run, values)
    rounded = [array_of(as_float64(x), np.dtype(d)) for x, d in zip(values, dtypes, strict=True)]
    for copy in run.optimizer.float32_params():
        copy[...] = 0
    assert_same_bits(run.weights(), rounded)
    assert_same_bits(masters(run), [x.astype(np.float32) for x in rounded])


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ([ONES], ValueError, "values has length 1; it must have one for each parameter, 2"),
        ([ONES, ONES[:1]], ValueError, r"values\[1\] has shape \(1,\)"),
        ([ONES, np.ones(2)], TypeError, r"values\[1\] has dtype float64"),
    ],
)
def test_bad_values_change_nothing(start, values, error, message):
    run = start("Adam", [np.zeros(2, BF16)] * 2, rounding="remainder").train([0])
    before = run.arrays()
    with pytest.raises(error, match=message):
        load(run, values)
    with pytest.raises(TypeError, match=r"values\[0\] is of type NoneType"):
        run.optimizer.load_float32_params([None, None])
    with pytest.raises(TypeError, match="values is of type dict; it must be a list"):
        run.optimizer.load_float32_params({})
    assert_same_bits(run.arrays(), before)


def test_named_arrays():
    optimizer = halfops.optim.SGD({"w": np.zeros(2, BF16)}, rounding="remainder")
    optimizer.load_float32_params({"other": None, "w": ONES / 3})
    np.testing.assert_equal(optimizer.float32_params(), {"w": ONES / 3})
    with pytest.raises(ValueError, match="values has no key 'w'"):
        optimizer.load_float32_params({})


def test_a_models_checkpoint_passes_by_name():
    torch = peer("torch")
    wide, narrow = (
        torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.BatchNorm2d(3)) for _ in range(2)
    )
    narrow.to(torch.bfloat16, memory_format=torch.channels_last)
    optimizer = halfops.torch.AdamW(narrow.named_parameters(), rounding="remainder")
    version = narrow[0].weight._version
    optimizer.load_float32_params(wide.state_dict())
    assert narrow[0].weight._version > version
    expected = {name: param.detach() for name, param in wide.named_parameters()}
    torch.testing.assert_close(optimizer.float32_params(), expected, rtol=0, atol=0)


def test_a_distributed_checkpoint_before_the_first_step(tmp_path):
    weights = [np.zeros(2, BF16), ONES]
    saved, loaded = (DistributedCheckpointRun("Adam", weights, rounding="remainder") for _ in "sl")
    load(saved, [ONES / 3] * 3)
    saved.save_to(tmp_path)
    assert_same_bits(masters(loaded.load_from(tmp_path)), [ONES / 3] * 3)
