"""halfops.cross_entropy, against float64."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import halfops
import strategies
from halfops import _core
from oracles import as_float64, peer
from samples import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    array_of,
    assert_identical,
    assert_surroundings_untouched,
    assert_within,
    each_dtype,
    each_layout,
    full,
    largest,
    normal,
    smallest,
    ulp,
)


def targets_for(logits, seed=0):
    """Random classes, and every fourth ignored."""
    targets = np.array(
        np.random.default_rng(seed).integers(logits.shape[-1], size=logits.shape[:-1])
    )
    targets.reshape(-1)[3::4] = -100
    return targets


def exact(logits, targets, scale):
    """Both are written so that they do not cancel where the target's probability is near 1."""
    x = as_float64(logits)
    chosen = np.arange(x.shape[-1]) == targets[..., None]
    shifted = x - x.max(-1, keepdims=True)
    terms = np.exp(shifted)
    others = np.where(chosen, 0, terms).sum(-1, keepdims=True)
    own = np.where(chosen, shifted, 0).sum(-1, keepdims=True)
    loss = np.log1p(others + np.expm1(own)) - own
    grad = scale * np.where(chosen, -others, terms) / terms.sum(-1, keepdims=True)
    counts = chosen.any(-1, keepdims=True)
    return np.where(counts, loss, 0)[..., 0], np.where(counts, grad, 0)


def check_values(loss, grad, logits, targets, scale=1.0):
    with np.errstate(all="ignore"):
        exact_loss, exact_grad = exact(logits, targets, scale)
        exact_loss = np.where(exact_loss > largest(FLOAT32), np.inf, exact_loss)
    assert loss.dtype == FLOAT32
    assert_within(loss, exact_loss, 1e-5 * exact_loss + 1e-40)
    relative = 1e-5 * (grad.dtype == FLOAT32)
    assert_within(grad, exact_grad, ulp(exact_grad, grad.dtype) + relative * np.abs(exact_grad))


def check(backend, logits, targets, scale=1.0, dtype=None):
    grad = full(logits.shape, 7, logits.dtype if dtype is None else dtype)
    loss = backend.cross_entropy(logits, targets, grad=grad, grad_scale=scale)
    check_values(loss, grad, logits, targets, scale)
    check_values(backend.cross_entropy(logits, targets), grad, logits, targets, scale)


@each_dtype
def test_every_length(backend, dtype):
    usual = [1, 2, 10, 31, 32, 33, 64, 1000, 1024, 2049, 8192, 8193, 50_257]
    for classes in backend.scaled(usual, [1, 10, 32, 1000, 8200]):
        logits = normal((40 if classes < 100 else 4, classes), dtype, classes, scale=3)
        check(backend, logits, targets_for(logits), -1 / 3)


def test_any_shape_strides_and_dtypes(backend):
    backend.use_small_chunks()

    @settings(max_examples=backend.scaled(30, 10))
    @given(st.data())
    def run(data):
        shape = data.draw(strategies.shapes(backend.scaled(10_000, 2_000), min_dims=1))
        logits = data.draw(strategies.views(shape, data.draw(strategies.dtypes)))
        targets = np.array(targets_for(logits), order=data.draw(st.sampled_from("CF")))
        check(backend, logits, targets, 512.0, data.draw(strategies.dtypes))

    run()


def test_split_rows(backend):
    backend.use_small_chunks()
    for classes, dtype in backend.scaled([(262_177, BFLOAT16)], [(9001, FLOAT32)]):
        logits = normal((4, classes), dtype, scale=3)
        targets = np.array([0, classes - 1, -100, 1 << 13])
        for order in "CF":
            grad = np.array(logits, order=order)
            alone = backend.cross_entropy(grad, targets)
            loss = backend.cross_entropy(grad, targets, grad=grad)
            check_values(loss, grad, logits, targets)
            assert_identical(alone, loss)
    row = normal(backend.scaled(1 << 19, 70_000), FLOAT16)
    check(backend, row, np.array(row.size - 9), 1024.0)


@each_dtype
def test_a_confident_prediction_keeps_its_small_loss_and_gradient(backend, dtype):
    logits = array_of([[0, -gap, -gap - 1] for gap in range(80)], dtype)
    for target in (0, 1):
        check(backend, logits, np.full(80, target), 1024.0)


@each_dtype
def test_extreme_values(backend, dtype):
    big, tiny = largest(dtype), smallest(dtype)
    rows = [[big, big, 0], [big, -big, 0], [-big] * 3, [tiny, 0, -tiny], [1, -np.inf, 2]]
    logits = array_of([*rows, [min(1e30, big), 0, 0], [np.nan, 1, 2], [np.inf, 1, 2]], dtype)
    with np.errstate(all="raise"):
        for target, repeats in itertools.product((0, 1, -100), (1, 30)):
            check(backend, np.tile(logits, repeats), np.full(len(logits), target))


@each_dtype
def test_a_row_of_minus_infinity_is_as_softmax_has_it(backend, dtype):
    for classes in (3, 1100):
        grad = full((2, classes), -np.inf, dtype)
        loss = backend.cross_entropy(grad, np.array([2, -100]), grad=grad, grad_scale=4)
        expected = np.zeros((2, classes))
        expected[0, 2] = -4
        assert_identical(loss, array_of([np.inf, 0], FLOAT32))
        assert_identical(grad, array_of(expected, dtype))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_minus_infinity_takes_no_part_in_a_row_of_nans(backend, value):
    grad = array_of([[value, 1, -np.inf]] * 2, BFLOAT16)
    loss = backend.cross_entropy(grad, np.array([1, 2]), grad=grad)
    assert_identical(loss, array_of([np.nan, np.inf], FLOAT32))
    assert_identical(grad, array_of([[np.nan, np.nan, 0], [np.nan, np.nan, -1]], BFLOAT16))


def test_ignore_index_may_be_a_class(backend):
    logits, grad = normal((3, 5), BFLOAT16), full((3, 5), 7, BFLOAT16)
    loss = backend.cross_entropy(logits, np.array([0, 2, 0]), ignore_index=0, grad=grad)
    check_values(loss, grad, logits, np.array([-100, 2, -100]))


@pytest.mark.parametrize("target", [-1, 40, 2**32 + 1, -(2**63)])
def test_a_target_out_of_range(backend, target):
    logits = normal((2, 3, 40), BFLOAT16)
    targets, grad = targets_for(logits), logits.copy()
    targets[1, 2] = target
    if backend.name == "cuda":
        loss = backend.cross_entropy(grad, targets, grad=grad)
        assert np.isnan(loss[1, 2])
        assert np.isnan(grad[1, 2]).all()
        loss[1, 2] = grad[1, 2] = 0
        check_values(loss, grad, logits, targets)
        return
    with pytest.raises(ValueError, match=rf"targets\[1, 2\] is {target};.* 0 to 39.* -100"):
        backend.cross_entropy(grad, targets, grad=grad)
    assert_identical(grad, logits)


@each_layout
def test_the_gradient_goes_anywhere_or_over_the_logits(backend, layout):
    backend.use_small_chunks()
    logits = normal((3, 19, 32), BFLOAT16)
    targets, same = targets_for(logits), layout(logits)
    for operand, grad in [(logits, layout(np.zeros_like(logits))), (same, same)]:
        loss = backend.cross_entropy(operand, layout(targets), grad=grad)
        check_values(loss, grad, logits, targets)
        assert_surroundings_untouched(grad)


def test_targets_of_any_integer_type():
    logits = normal((2, 5), BFLOAT16)
    expected = halfops.cross_entropy(logits, np.array([4, 1]))
    for targets in ([4, 1], *(np.array([4, 1], code) for code in ("u1", "i2", "i4", ">i8"))):
        assert_identical(halfops.cross_entropy(logits, targets), expected)
    assert_identical(halfops.cross_entropy(logits[0], 4), expected[0])
    assert halfops.cross_entropy(logits[:0], []).shape == (0,)


@pytest.mark.parametrize("shape", [(1, 300_001), (70, 1000), (3000, 10)], ids=str)
def test_same_bits_alone_and_on_every_target_layout_and_thread_count(shape):
    def outcome(logits, targets):
        grad = np.empty_like(logits)
        return np.column_stack([halfops.cross_entropy(logits, targets, grad=grad), grad])

    logits = normal(shape, FLOAT32, scale=3)
    targets = targets_for(logits)
    expected = outcome(logits, targets)
    assert_identical(outcome(np.asfortranarray(logits), targets), expected)
    assert_identical(outcome(logits[-2:][:1], targets[-2:][:1]), expected[-2:][:1])
    for target, threads in itertools.product(_core.cpu_targets(), (1, 5)):
        _core.set_cpu_target(target)
        halfops.set_num_threads(threads)
        assert_identical(outcome(logits, targets), expected)


@pytest.mark.heavy
def test_tensors_get_what_autograd_gives():
    torch = peer("torch")
    logits = torch.from_numpy(normal((8, 100), FLOAT32)).requires_grad_()
    targets, grad = torch.from_numpy(targets_for(logits)), torch.empty(8, 100)
    expected = torch.nn.functional.cross_entropy(logits, targets)
    expected.backward()
    loss = halfops.cross_entropy(logits.detach(), targets, grad=grad, grad_scale=1 / 6)
    assert loss.sum() / 6 == pytest.approx(expected.item(), rel=1e-6)
    torch.testing.assert_close(grad, logits.grad, rtol=1e-5, atol=0)


X = np.ones((2, 3), BFLOAT16)


@pytest.mark.parametrize(
    ("logits", "options", "error", "message"),
    [
        (X, {"targets": [0.0, 1.0]}, TypeError, "targets has dtype float64.*int64"),
        (X, {"targets": [[0], [1]]}, ValueError, r"targets has shape \(2, 1\).*\(2,\)"),
        (X, {"targets": [[0], [1, 2]]}, ValueError, "targets is ragged"),
        (X, {"targets": np.zeros(2, np.uint64)}, TypeError, "targets has dtype uint64.*int64"),
        (X[0], {"targets": 3}, ValueError, "targets is 3"),
        (X[0, 0], {"targets": 0}, ValueError, "logits has no axes"),
        (X[:, :0], {}, ValueError, "logits has no classes"),
        (X, {"grad": X[0]}, ValueError, r"grad has shape \(3,\)"),
        (X, {"grad": X[::-1]}, ValueError, "grad.*logits"),
        (X, {"grad": np.ones((2, 3))}, TypeError, "grad has dtype float64"),
        (X, {"grad": np.broadcast_to(X, (2, 3))}, ValueError, "grad is read-only"),
        (X, {"grad": X, "grad_scale": 1e39}, ValueError, r"grad_scale is 1e\+39"),
        (X, {"ignore_index": None}, TypeError, "ignore_index is None"),
        (X, {"ignore_index": 2**63}, ValueError, "ignore_index is 9"),
    ],
)
def test_bad_arguments(logits, options, error, message):
    with pytest.raises(error, match=message):
        halfops.cross_entropy(logits, **{"targets": [0, 1]} | options)
    assert (X == 1).all()
