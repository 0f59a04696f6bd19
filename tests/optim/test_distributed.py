"""halfops.torch under DDP, ZeRO, FSDP and FSDP2. The scenarios are in two_ranks.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import halfops
from oracles import peer


# One test, so that the pair starts once however the tests are dealt out to workers.
@pytest.mark.heavy
def test_two_ranks(tmp_path):
    peer("torch")
    environment = os.environ | {
        "PYTHONPATH": str(Path(halfops.__file__).parents[1]),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    script = Path(__file__).with_name("two_ranks.py")
    logs = [tmp_path / f"{rank}.log" for rank in range(2)]
    ranks = []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as file:
                command = [sys.executable, script, str(rank), tmp_path]
                ranks.append(subprocess.Popen(command, env=environment, stdout=file, stderr=file))
        statuses = [rank.wait(timeout=600) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    output = "\n".join(f"{log.name}:\n{log.read_text()}" for log in logs)
    assert statuses == [0, 0], output
    assert output.count("dtensor_partial_gradients_are_summed") == 2
