"""halfops beside PyTorch, JAX, joblib and Matplotlib."""

import importlib.util
import io
import os

import numpy as np
import pytest

import halfops
from oracles import as_float64, peer
from processes import ROOT, output_of
from samples import BFLOAT16, FLOAT32, assert_identical, normal


@pytest.mark.heavy
@pytest.mark.skipif(not hasattr(os, "fork"), reason="shares the imports between orders by forking")
def test_every_import_order():
    for name in ("torch", "jax", "ml_dtypes"):
        if not importlib.util.find_spec(name):
            peer(name)
    orders = output_of(
        ROOT / "tests" / "interop" / "import_orders.py", JAX_PLATFORMS="cpu"
    ).splitlines()
    assert len(set(orders)) == 12


def test_joblib_files(tmp_path):
    joblib, x = peer("joblib"), normal((30, 40), BFLOAT16)
    for saved in (x, x.T, x[::2, ::3]):
        for compress, mmap_mode in [(0, None), (0, "r"), (3, None)]:
            path = tmp_path / f"{saved.shape}{compress}{mmap_mode}"
            joblib.dump([saved, x[0, 0]], path, compress=compress)
            array, scalar = joblib.load(path, mmap_mode=mmap_mode)
            assert_identical(array, saved)
            assert (type(scalar), scalar) == (halfops.bfloat16, x[0, 0])
    assert joblib.hash(x) == joblib.hash(x.copy()) != joblib.hash(x.view(np.float16))


@pytest.mark.heavy
def test_joblib_workers():
    """They have not imported halfops, and get a large array as a memory map."""
    peer("joblib")
    code = """
import joblib, numpy as np, halfops
small, large = np.ones(3, halfops.bfloat16), np.ones(1 << 20, halfops.bfloat16)
work = joblib.delayed(lambda x: (type(x).__name__, x.sum(), (x * 2).max()))
print(joblib.Parallel(2)(map(work, [small, large])))
"""
    two = halfops.bfloat16(2)
    expected = [("ndarray", np.float32(3), two), ("memmap", np.float32(1 << 20), two)]
    assert output_of("-c", code).strip() == repr(expected)


PLOTS = {
    "plot": lambda axes, x: axes.plot(x[0], x[1]),
    "scatter": lambda axes, x: axes.scatter(x[0], x[1], c=x[2]),
    "bar": lambda axes, x: axes.bar(range(x.shape[1]), x[0]),
    "hist": lambda axes, x: axes.hist(x.ravel(), bins=8),
    "imshow": lambda axes, x: axes.figure.colorbar(axes.imshow(x)),
    "contourf": lambda axes, x: axes.contourf(x),
}


@pytest.mark.heavy
@pytest.mark.parametrize("plot", PLOTS.values(), ids=PLOTS)
def test_matplotlib_draws_what_it_draws_for_float32(plot):
    def pixels(x):
        figure, image = peer("matplotlib.figure").Figure((2, 2), dpi=50), io.BytesIO()
        plot(figure.subplots(), x)
        figure.savefig(image, format="rgba")
        return image.getvalue()

    # Quarters from 0 to 16, so that arithmetic in either dtype is exact.
    x = (np.random.default_rng(0).permutation(65).reshape(5, 13) / 4).astype(BFLOAT16)
    assert pixels(x) == pixels(as_float64(x).astype(FLOAT32))
