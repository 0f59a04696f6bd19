"""Every GPU from the oldest that a build names finds an image that it can run."""

import pytest

from processes import ROOT

GPUS = [75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121, 130]


@pytest.mark.parametrize("unknown_to_nvcc", [[], [110], [100, 110, 120], [90, 100]], ids=str)
def test_no_gpu_is_left_out(unknown_to_nvcc, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    from cuda_build import ARCHITECTURES, needing_ptx

    built = [number for number in ARCHITECTURES if number not in unknown_to_nvcc]
    for gpu in GPUS:
        has_machine_code = any(number // 10 == gpu // 10 and number <= gpu for number in built)
        assert has_machine_code or any(number <= gpu for number in needing_ptx(built)), gpu
