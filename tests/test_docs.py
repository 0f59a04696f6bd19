"""The Python samples of README.md and docs/ run. The blocks of a page share a namespace."""

import importlib.util
import re

import pytest

from oracles import peer
from processes import ROOT, output_of

BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PRELUDE = "import numpy as np, halfops"


def program(page):
    """The page with all but its samples blanked, so that a traceback gives the page's lines."""
    text, code = page.read_text(encoding="utf-8"), ""
    for block in BLOCK.finditer(text):
        code += "\n" * (text.count("\n", 0, block.start(1)) - code.count("\n")) + block[1]
    return code


@pytest.mark.heavy
@pytest.mark.parametrize("page", [*filter(program, PAGES)], ids=lambda page: page.name)
def test_samples_run_and_print_what_their_comments_say(page, tmp_path):
    code = program(page)
    for name in re.findall(r"^ *(?:import|from) (\w+)", code, re.MULTILINE):
        if not importlib.util.find_spec(name):
            peer(name)
    script = tmp_path / f"{page.stem}_samples.py"
    script.write_text(PRELUDE + code, encoding="utf-8")
    printed = iter(output_of(script, cwd=tmp_path).splitlines())
    # What follows a semicolon in the comment is a remark.
    for expected in re.findall(r"^ *print\(.*\)  # ([^;\n]*)", code, re.MULTILINE):
        assert expected in printed


def test_the_readme_has_a_sample_with_its_output():
    assert re.search(r"^print\(.*\)  # ", program(PAGES[0]), re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
