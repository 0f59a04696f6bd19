"""tools/dependencies.py runs the compiler when an input has changed, and only then."""

import os
import runpy
import subprocess
import sys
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


@pytest.fixture
def built_once(tmp_path, monkeypatch):
    if sys.platform == "win32":
        pytest.skip("runs cc")
    monkeypatch.chdir(tmp_path)
    save("a.c", '#include "b.h"\n')
    save("b.h", f'#include "{HEADER}"\n')
    save(HEADER, "int x;\n")
    assert compiles()


def test_a_new_date_or_an_unrelated_header_compiles_nothing(built_once):
    HEADER.touch()
    save("other.h", "int y;\n")
    assert not compiles()


@pytest.mark.parametrize("name", ["a.c", "b.h", HEADER], ids=str)
def test_an_edit_compiles_once(name, built_once):
    save(name, "int y;\n")
    assert [compiles(), compiles()] == [True, False]


def test_a_missing_output_is_made_again(built_once):
    Path("out/a.o").unlink()
    assert compiles()


def test_a_removed_header_fails_until_it_is_back(built_once):
    HEADER.unlink()
    for _ in range(2):
        with pytest.raises(subprocess.CalledProcessError):
            compiles()
    save(HEADER, "int x;\n")
    assert compiles()


def test_an_edit_while_the_compiler_runs_is_not_missed(built_once):
    save(HEADER, "int y;\n")
    assert compiles(meanwhile=lambda: HEADER.write_text("int z;\n"))
    assert compiles()


def test_a_rule_as_clang_writes_it_on_windows(tmp_path):
    """It is UTF-8, whatever the system's language. There the paths have drives and backslashes."""
    header, output, runs = tmp_path / "Łódź office.h", tmp_path / "a.obj", []

    def make(rule):
        runs.append(output.touch())
        escaped = str(header).replace(" ", "\\ ")
        rule.write_text(f"{output}: \\\n  {escaped}\n", encoding="utf-8", newline="\r\n")

    for text, expected in [("int x;", 1), ("int x;", 1), ("int y;", 2)]:
        save(header, text)
        refresh(output, make)
        assert len(runs) == expected
