"""halfops beside ml_dtypes and np.ma. Each import order needs an interpreter of its own."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import halfops
from oracles import peer

BOTH = """
import io, pickle
import numpy as np
bits = np.arange(2**16, dtype=np.uint16)
ours, theirs = bits.view(halfops.bfloat16), bits.view(ml_dtypes.bfloat16)
for source, target in [(ours, theirs), (theirs, ours), (ours[::-3], theirs[::-3])]:
    assert np.can_cast(source.dtype, target.dtype)
    result = source.astype(target.dtype)
    assert result.dtype.type is target.dtype.type and result.tobytes() == target.tobytes()
assert theirs.astype(ours.dtype.newbyteorder()).tobytes() == bits.byteswap().tobytes()
assert ours.dtype != theirs.dtype
assert np.dtype("bfloat16") == theirs.dtype

a, b = np.array([1.5], halfops.bfloat16), np.array([2], ml_dtypes.bfloat16)
assert (b + b).dtype == b.dtype
for mixed in (a + b, b + a):
    assert mixed.dtype == a.dtype and mixed.tolist() == [3.5], mixed
assert np.concatenate([b, a]).dtype == np.concatenate([a, b]).dtype == a.dtype
assert float(halfops.bfloat16(b[0])) == 2

file = io.BytesIO()
np.save(file, a)
file.seek(0)
assert np.load(file).dtype == pickle.loads(pickle.dumps(a)).dtype == a.dtype
if hasattr(np.dtypes, "register_dlpack_dtype"):
    assert np.from_dlpack(a).tolist() == [1.5] and np.from_dlpack(b).tolist() == [2]
    assert np.dtypes.register_dlpack_dtype.__module__.startswith("numpy")
assert "halfops" not in repr([ml_dtypes.__loader__, ml_dtypes.__spec__.loader])
"""


def run(code):
    root = Path(halfops.__file__).parents[1]
    command = [sys.executable, "-W", "error", "-c", code]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "imports",
    [
        "import ml_dtypes, halfops",
        "import halfops, ml_dtypes",
        "import halfops, importlib.util as u; assert u.find_spec('ml_dtypes'); import ml_dtypes",
    ],
)
def test_ml_dtypes(imports):
    peer("ml_dtypes")
    run(imports + BOTH)


@pytest.mark.parametrize("imports", ["import numpy.ma, halfops", "import halfops"])
def test_masked_arrays(imports):
    run(f"""{imports}
import numpy as np
x = np.ma.array(np.array([1, np.inf, -2], halfops.bfloat16), mask=[0, 0, 1])
assert (x.min(), x.max(), x[1:].min(), (-x[1:]).max()) == (1, np.inf, np.inf, -np.inf)
assert x.filled().dtype == x.dtype and x.filled()[2] == 1e20
""")


def test_alone():
    run("""
import sys, numpy as np, halfops
assert not {"ml_dtypes", "numpy.ma", "halfops.testing"} & sys.modules.keys()
assert halfops.testing.ulp_distance
assert np.dtype("bfloat16") == halfops.bfloat16
if hasattr(np.dtypes, "register_dlpack_dtype"):
    assert np.from_dlpack(np.ones(2, halfops.bfloat16)).dtype == halfops.bfloat16
""")


@pytest.mark.skipif(not hasattr(np.dtypes, "register_dlpack_dtype"), reason="needs NumPy 2.5")
def test_numpy_exports_through_dlpack():
    torch = peer("torch")
    x = np.array([1, 2.5], halfops.bfloat16)
    tensor = torch.from_dlpack(x)
    x[0] = 7
    assert (tensor.dtype, tensor.tolist()) == (torch.bfloat16, [7, 2.5])
