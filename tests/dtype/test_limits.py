"""The limits in docs/numpy.md that have an example give what it says, and so do their remedies."""

import re

import numpy as np
import pytest

import halfops
from oracles import peer
from processes import ROOT

MANUAL = (ROOT / "docs" / "numpy.md").read_text(encoding="utf-8")
LIMITS = re.search(r"\n## Limits\n(.*?)\n## ", MANUAL, re.DOTALL)[1]
SETUP = re.search(r"```python\n(.*?)```", LIMITS, re.DOTALL)[1]
EXAMPLES = re.findall(r"`([^`]+)` (?:gives|raises) ([\w.]*\w)", LIMITS)


@pytest.fixture(scope="module")
def names():
    peer("pandas")
    names = {"np": np, "halfops": halfops}
    exec(SETUP, names)
    return names


def marked(code, outcome):
    return pytest.param(code, outcome, id=code, marks=[pytest.mark.heavy] * ("2**2" in code))


@pytest.mark.parametrize(("code", "outcome"), [marked(*example) for example in EXAMPLES])
def test_example(code, outcome, names):
    if outcome.endswith("Error"):
        with pytest.raises((TypeError, ValueError)) as raised:
            eval(code, names)
        assert raised.typename == outcome
    else:
        with np.errstate(over="ignore"):
            value = float(eval(code, names))
        assert f"{value:.{len(outcome.partition('.')[2])}f}" == outcome


def test_each_example_has_a_remedy():
    rows = [row for row in LIMITS.splitlines() if re.search(r"` (gives|raises) ", row)]
    assert len(EXAMPLES) == 2 * len(rows) >= 30
