"""halfops.torch under DDP, ZeRO, FSDP and FSDP2. The scenarios are in the scripts beside it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import halfops
from oracles import peer

ENVIRONMENT = os.environ | {
    "PYTHONPATH": str(Path(halfops.__file__).parents[1]),
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "CUDA_VISIBLE_DEVICES": "",
}


# One test, so that the pair starts once however the tests are dealt out to workers.
@pytest.mark.heavy
def test_two_ranks(tmp_path):
    peer("torch")
    script = Path(__file__).with_name("two_ranks.py")
    logs = [tmp_path / f"{rank}.log" for rank in range(2)]
    ranks = []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as file:
                command = [sys.executable, script, str(rank), tmp_path]
                ranks.append(subprocess.Popen(command, env=ENVIRONMENT, stdout=file, stderr=file))
        statuses = [rank.wait(timeout=600) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    output = "\n".join(f"{log.name}:\n{log.read_text()}" for log in logs)
    assert statuses == [0, 0], output
    assert output.count("dtensor_partial_gradients_are_summed") == 2


@pytest.mark.heavy
def test_an_int8_checkpoint_from_two_ranks_loads_on_one_and_on_three(tmp_path):
    peer("torch")
    command = [sys.executable, Path(__file__).with_name("resharding.py"), tmp_path]
    result = subprocess.run(
        command, env=ENVIRONMENT, capture_output=True, text=True, timeout=600, check=False
    )
    assert result.stdout.endswith("resharded\n"), result.stderr
