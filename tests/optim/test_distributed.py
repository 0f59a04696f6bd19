"""halfops.torch under DDP, ZeRO and FSDP2. The scenarios are in two_ranks.py."""

import json
import os
import subprocess
import sys
from pathlib import Path

import halfops
from oracles import peer


# One test, so that the pair starts once however the tests are dealt out to workers.
def test_two_ranks(tmp_path):
    peer("torch")
    environment = os.environ | {
        "PYTHONPATH": str(Path(halfops.__file__).parents[1]),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    script = Path(__file__).with_name("two_ranks.py")
    ranks = [
        subprocess.Popen([sys.executable, script, rank, tmp_path], env=environment) for rank in "01"
    ]
    try:
        assert [rank.wait(timeout=600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    for rank in "01":
        failures = json.loads((tmp_path / f"{rank}.json").read_text())
        assert failures
        assert not any(failures.values()), f"rank {rank}:\n{''.join(failures.values())}"
