"""halfops beside ml_dtypes and np.ma. Each import order needs an interpreter of its own."""

import numpy as np
import pytest

import halfops
from oracles import peer
from processes import output_of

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
    output_of("-W", "error", "-c", code)


# `pause` stops another thread's import of ml_dtypes, until halfops is loading and a while longer.
MEANWHILE = """
import sys, threading, time, numpy
from concurrent.futures import ThreadPoolExecutor
from importlib.machinery import ExtensionFileLoader, SourceFileLoader
begun, method = threading.Event(), {0}.{1}
def pause(loader, *args):
    if loader.name.startswith("ml_dtypes") and not begun.is_set():
        begun.set()
        while "halfops._import_hooks" not in sys.modules:
            time.sleep(0.01)
        time.sleep(0.3)
    return method(loader, *args)
{0}.{1} = pause
other = ThreadPoolExecutor().submit(__import__, "ml_dtypes")
begun.wait()
import halfops
ml_dtypes = other.result()
"""
LAZILY = """
import importlib.util as u, sys
spec = u.find_spec("ml_dtypes")
spec.loader = u.LazyLoader(spec.loader)
ml_dtypes = sys.modules["ml_dtypes"] = u.module_from_spec(spec)
spec.loader.exec_module(ml_dtypes)
"""
IMPORTS = {
    "before": "import ml_dtypes, halfops",
    "after": "import halfops, ml_dtypes",
    "looked for": "import halfops, importlib.util as u; u.find_spec('ml_dtypes'); import ml_dtypes",
    "by a submodule": "import halfops, ml_dtypes._finfo",
    "before, reloaded": "import ml_dtypes, halfops, importlib; importlib.reload(ml_dtypes)",
    "after, reloaded": "import halfops, ml_dtypes, importlib; importlib.reload(ml_dtypes)",
    "halfops reloaded": "import halfops, ml_dtypes, importlib; importlib.reload(halfops)",
    "forgotten": "import halfops, ml_dtypes, sys; del sys.modules['ml_dtypes']; import ml_dtypes",
    "blocked at first": "import sys; sys.modules['ml_dtypes'] = None; import halfops; "
    "del sys.modules['ml_dtypes']; import ml_dtypes",
    "lazily, before": f"{LAZILY}import halfops",
    "lazily, after": f"import halfops{LAZILY}",
    "meanwhile, found": MEANWHILE.format("SourceFileLoader", "create_module"),
    "meanwhile, running": MEANWHILE.format("ExtensionFileLoader", "create_module"),
    "before, by a finder of its own": "import sys, importlib.machinery as m; "
    "sys.meta_path.insert(0, m.PathFinder); import ml_dtypes, halfops",
}


@pytest.mark.parametrize("imports", IMPORTS.values(), ids=IMPORTS)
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
