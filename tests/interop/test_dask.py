"""dask.array on a cluster of two worker processes. The scenario is in dask_cluster.py."""

import pytest

from oracles import peer
from processes import ROOT, output_of


@pytest.mark.heavy
def test_on_two_workers(tmp_path):
    peer("distributed")
    output_of(ROOT / "tests" / "interop" / "dask_cluster.py", cwd=tmp_path)
