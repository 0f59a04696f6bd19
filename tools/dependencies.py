"""Runs a compiler only if a file that it read last time has changed.

Contents are compared, not dates, so outputs stay valid through a checkout or a copy of the tree.
"""

import hashlib
import json
import re
from collections.abc import Callable
from pathlib import Path


def prerequisites(rule: str) -> list[Path]:
    """The files after the colon of a rule for make, as a compiler writes it."""
    words = re.findall(r"(?:\\ |\S)+", rule.replace("\\\n", " ").partition(": ")[2])
    return [Path(re.sub(r"\\([ #])", r"\1", word).replace("$$", "$")) for word in words]


def digest(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else None


def refresh(output: Path, make: Callable[[Path], object], force: bool = False) -> None:
    """`make` writes `output`, and the compiler's dependency file at the path that it is given."""
    rule, record = output.with_suffix(".d"), output.with_suffix(".json")
    if not force and output.exists() and record.exists():
        recorded = json.loads(record.read_text())
        if all(digest(Path(name)) == value for name, value in recorded.items()):
            return
    record.unlink(missing_ok=True)
    output.parent.mkdir(parents=True, exist_ok=True)
    # The file system's clock can lag behind the system's, so the start is read from a file.
    rule.touch()
    started = rule.stat().st_mtime
    make(rule)
    # Clang writes UTF-8 on Windows too, where that is not the default.
    inputs = prerequisites(rule.read_text(encoding="utf-8", errors="surrogateescape"))
    digests = {str(path): digest(path) for path in inputs}
    # A file that was saved while the compiler ran may not be the one that it read.
    if digests and all(value and Path(n).stat().st_mtime < started for n, value in digests.items()):
        # The rule's file becomes the record in one step, so an interrupt leaves no half of one.
        rule.write_text(json.dumps(digests))
        rule.replace(record)
