"""Fresh interpreters, for tests that change the process or depend on what it has imported."""

import os
import subprocess
import sys
from pathlib import Path

import halfops

ROOT = Path(__file__).parents[2]


def python(*arguments, cwd=None, encoding=None, **variables):
    """Runs Python with this halfops and the tests' modules on its path.

    On Windows it has a console of its own, so that it can press Ctrl-C there.
    """
    path = os.pathsep.join(map(str, [Path(halfops.__file__).parents[1], Path(__file__).parent]))
    return subprocess.run(
        [sys.executable, "-P", *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path} | variables,
        cwd=cwd,
        capture_output=True,
        text=True,
        encoding=encoding,
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        timeout=600,
    )


def output_of(*arguments, **options):
    """What Python prints. It must succeed."""
    result = python(*arguments, **options)
    assert result.returncode == 0, f"exit status {result.returncode}\n{result.stderr}"
    return result.stdout
