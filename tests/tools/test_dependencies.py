"""tools/dependencies.py runs the compiler when an input has changed, and only then."""

import os
import runpy
import subprocess
from pathlib import Path

import pytest

from processes import ROOT

refresh = runpy.run_path(ROOT / "tools/dependencies.py")["refresh"]
HEADER = Path("odd #$ name.h")


def save(path, text):
    """With an old date, so that only the contents tell of a change."""
    Path(path).write_text(text)
    os.utime(path, (0, 0))


def compiles(meanwhile=lambda: None):
    runs = []

    def make(rule):
        command = ["cc", "-c", "a.c", "-o", "out/a.o", "-MMD", "-MF", rule]
        runs.append(subprocess.run(command, env=os.environ | {"LD_PRELOAD": ""}, check=True))
        meanwhile()

    refresh(Path("out/a.o"), make)
    return bool(runs)


@pytest.fixture(autouse=True)
def _built_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("a.c", '#include "b.h"\n')
    save("b.h", f'#include "{HEADER}"\n')
    save(HEADER, "int x;\n")
    assert compiles()


def test_a_new_date_or_an_unrelated_header_compiles_nothing():
    HEADER.touch()
    save("other.h", "int y;\n")
    assert not compiles()


@pytest.mark.parametrize("name", ["a.c", "b.h", HEADER], ids=str)
def test_an_edit_compiles_once(name):
    save(name, "int y;\n")
    assert [compiles(), compiles()] == [True, False]


def test_a_missing_output_is_made_again():
    Path("out/a.o").unlink()
    assert compiles()


def test_a_removed_header_fails_until_it_is_back():
    HEADER.unlink()
    for _ in range(2):
        with pytest.raises(subprocess.CalledProcessError):
            compiles()
    save(HEADER, "int x;\n")
    assert compiles()


def test_an_edit_while_the_compiler_runs_is_not_missed():
    save(HEADER, "int y;\n")
    assert compiles(meanwhile=lambda: HEADER.write_text("int z;\n"))
    assert compiles()
