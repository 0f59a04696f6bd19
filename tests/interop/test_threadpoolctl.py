"""threadpoolctl sees and limits the thread pool."""

import subprocess
import sys

import pytest

import halfops
from oracles import peer

# SciPy's linear programming has an extension named _core too.
CHECK = """
import scipy.optimize
halfops.set_num_threads(5)
[pool] = [each for each in threadpoolctl.threadpool_info() if each["user_api"] == "halfops"]
assert pool["num_threads"] == 5 and pool["version"] == halfops.__version__, pool
assert os.path.samefile(pool["filepath"], halfops._core.__file__), pool
with threadpoolctl.threadpool_limits(1):
    assert halfops.get_num_threads() == 1
assert halfops.get_num_threads() == 5
"""


@pytest.mark.parametrize(
    "imports",
    [
        "import halfops; assert 'threadpoolctl' not in sys.modules; import threadpoolctl",
        "import threadpoolctl; threadpoolctl.threadpool_info(); import halfops",
    ],
)
def test_either_import_order(imports):
    peer("threadpoolctl")
    peer("scipy")
    subprocess.run([sys.executable, "-c", f"import os, sys; {imports}{CHECK}"], check=True)


@pytest.mark.parametrize(("user_api", "expected"), [("halfops", 2), ("blas", 3)])
def test_limit_by_name(user_api, expected):
    threadpoolctl = peer("threadpoolctl")
    halfops.set_num_threads(3)
    with threadpoolctl.threadpool_limits(2, user_api=user_api):
        assert halfops.get_num_threads() == expected
    assert halfops.get_num_threads() == 3


def test_limit_out_of_range_is_clamped():
    controller = peer("threadpoolctl").ThreadpoolController().select(user_api="halfops")
    for limit, expected in [(0, 1), (10**6, halfops._core.MAX_THREADS)]:
        with controller.limit(limits=limit):
            assert halfops.get_num_threads() == expected
