"""Checks an installed halfops, with NumPy alone. Run it with `python -I`, from anywhere."""

import contextlib
import io
import re
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import halfops

CHECKOUT = Path(__file__).resolve().parents[1]
THREADS = 8


def check_readme_example():
    """Each line that prints has its output in a comment, up to any semicolon."""
    code = re.findall(r"```python\n(.*?)```", (CHECKOUT / "README.md").read_text(), re.DOTALL)[0]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(code, {})
    expected = re.findall(r"^print\(.*\)  # ([^;\n]*)", code, re.MULTILINE)
    assert expected
    assert output.getvalue().splitlines() == expected, output.getvalue()


def check_threads():
    """Threads that meet at each first use, when tables are built, get what one gets alone."""
    x = np.random.default_rng(0).uniform(0.1, 0.9, (300, 300)).astype(halfops.bfloat16)
    calls = [np.exp, np.log, np.tanh, np.sin, np.arcsin, np.sum, np.square, np.sort]
    calls += [halfops.var, halfops.softmax, lambda x: x @ x[0], lambda x: np.dot(x[:9], x)]
    calls += [lambda x: halfops.asarray(halfops.to_dlpack(x)), lambda x: x[0].astype(str)]
    barrier = threading.Barrier(THREADS, timeout=60)

    def run_together(_):
        return [(barrier.wait(), call(x).tobytes())[1] for call in calls * 3]

    with ThreadPoolExecutor(THREADS) as pool:
        results = list(pool.map(run_together, range(THREADS)))
    assert results == [[call(x).tobytes() for call in calls * 3]] * THREADS


assert Path(halfops.__file__).resolve().parent != CHECKOUT / "halfops"
check_threads()
check_readme_example()
if sysconfig.get_config_var("Py_GIL_DISABLED"):
    assert not sys._is_gil_enabled()
halfops.show_config()
