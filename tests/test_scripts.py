"""The demo and the benchmark run, at a size that takes moments. No time is checked here."""

import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import halfops
from oracles import peer

ROOT = Path(__file__).parents[1]
DEMO = "examples/train_language_model.py"
# The public names that have no row in benchmarks/run.py, and why.
WITHOUT_A_ROW = {
    "cuda": "It is a module.",
    "get_num_threads": "It reads a setting.",
    "set_num_threads": "It writes a setting.",
    "show_config": "It prints settings.",
    "cuda.device_count": "It asks the driver a question.",
    "cuda.is_available": "It asks the driver a question.",
    "cuda.DeviceArray": "It needs a GPU, and belongs to benchmarks/gpu.py.",
    "cuda.to_device": "It needs a GPU, and belongs to benchmarks/gpu.py.",
}


def run_script(script, *arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(halfops.__file__).parents[1])}
    environment.pop("PYTHONSAFEPATH", None)  # A script imports its neighbours.
    command = [sys.executable, ROOT / script, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_demo_learns_a_named_file(tmp_path):
    (tmp_path / "text").write_text("größer als die Summe. " * 200, encoding="utf-8")
    result = run_script(DEMO, tmp_path / "text", "--steps", "60")
    assert result.returncode == 0, result.stderr
    rows = [line.split() for line in result.stdout.splitlines() if line.endswith("KiB")]
    assert len(rows) == 4
    assert all(float(row[-5]) < 0.5 for row in rows)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot read"), (b"short", "at least 2000"), (b"\xff" * 3000, "not UTF-8")],
    ids=["missing", "short", "undecodable"],
)
def test_demo_refuses_a_bad_file(tmp_path, content, message):
    if content:
        (tmp_path / "text").write_bytes(content)
    result = run_script(DEMO, tmp_path / "text")
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert message in line
    assert str(tmp_path / "text") in line


@pytest.mark.heavy
def test_every_public_name_has_a_benchmark_row_beside_a_peer(monkeypatch):
    for name in ("torch", "scipy", "ml_dtypes"):
        peer(name)
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    suites, libraries = map(importlib.import_module, ["suites", "libraries"])
    covered = {
        name
        for suite in suites.SUITES.values()
        for row in suite.rows
        if any(each.peer in row.calls and libraries.installed(each.peer) for each in row.targets)
        for name in row.covers
    }
    # A class's row stands for its members.
    lines = re.findall(r"^([\w.]+): (\w+)", (ROOT / "tests/public_api.txt").read_text(), re.M)
    public = {f"{module}.{name}".removeprefix("halfops.") for module, name in lines}
    assert covered == public - WITHOUT_A_ROW.keys()
    assert WITHOUT_A_ROW.keys() <= public


@pytest.mark.heavy
def test_every_benchmark_row_runs(tmp_path):
    suites = ["main", "narrow", "quantization", "minor", "cliffs", "small", "sizes", "growth"]
    options = ["--suites", *suites, "--sizes", "256", "--threads", "1", "--repeats", "1"]
    options += ["--rows", "^(?!matrix @ matrix|np.dot|sort)"]
    result = run_script("benchmarks/run.py", *options, "--output", tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert {row["suite"] for row in results} == set(suites)
    assert all(row["seconds"]["halfops"] > 0 for row in results)
