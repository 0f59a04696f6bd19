"""The demo and the benchmark run, at a size that takes moments. No time is checked here."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import halfops

ROOT = Path(__file__).parents[1]
DEMO = "examples/train_language_model.py"


def run_script(script, *arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(halfops.__file__).parents[1])}
    command = [sys.executable, ROOT / script, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_demo_learns_a_named_file(tmp_path):
    (tmp_path / "text").write_text("größer als die Summe. " * 200, encoding="utf-8")
    result = run_script(DEMO, tmp_path / "text", "--steps", "60")
    assert result.returncode == 0, result.stderr
    rows = [line.split() for line in result.stdout.splitlines() if line.endswith("KiB")]
    assert len(rows) == 3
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
def test_every_benchmark_row_runs(tmp_path):
    suites = ["main", "cliffs", "small", "sizes", "growth"]
    options = ["--suites", *suites, "--sizes", "256", "--threads", "1", "--repeats", "1"]
    options += ["--rows", "^(?!matrix @ matrix|np.dot|sort)"]
    result = run_script("benchmarks/run.py", *options, "--output", tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert {row["suite"] for row in results} == set(suites)
    assert all(row["seconds"]["halfops"] > 0 for row in results)
