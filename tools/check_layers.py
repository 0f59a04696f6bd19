"""Checks that the includes of csrc/ and cuda/ point down the layers and make no circle.

The argument is the root of the tree, by default the current directory.
"""

import graphlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Each layer, and those straight below it. A file may include its own layer and all that is below.
BELOW = {
    "csrc/core": [],
    "cuda": ["csrc/core"],
    "csrc/simd": ["csrc/core"],
    "csrc/kernels": ["csrc/simd"],
    "csrc/runtime": ["csrc/kernels"],
    "csrc/plan": ["csrc/runtime"],
    "csrc/cpu": ["csrc/plan"],
    "csrc/gpu": ["csrc/plan"],
    "csrc/loops": ["csrc/cpu"],
    "csrc/python": ["csrc/loops", "csrc/gpu"],
    "csrc/python/dtype": ["csrc/python"],
    "csrc/python/ufunc": ["csrc/python/dtype"],
    "csrc/python/array": ["csrc/python/dtype"],
    "csrc/python/call": ["csrc/python/ufunc", "csrc/python/array"],
}
SHARES_A_LAYER = {"csrc/kernels/ufunc": "csrc/kernels", "csrc/targets": "csrc/runtime"}
# It ties the layers together, so it stands above them all, apart from its own header.
ENTRY_POINT = Path("csrc/python/module.c")

# Headers from outside the tree, and how the paths begin that may include them.
CONFINED = {
    r"Python\.h|numpy/.*": ("csrc/python/",),
    r"\w*intrin\.h|arm_\w+\.h|cpuid\.h": ("csrc/simd/", "csrc/runtime/platform"),
}
SUFFIXES = {".c", ".h", ".cu", ".cuh"}
INCLUDE = re.compile(r"\s*#\s*include\b\s*(.*)")


def layer_of(path: Path) -> str:
    folder = path.parent.as_posix()
    return SHARES_A_LAYER.get(folder, folder)


def may_include(layer: str, other: str) -> bool:
    return layer == other or any(may_include(below, other) for below in BELOW[layer])


def unit_of(path: Path) -> str:
    """A source file and its header are one unit."""
    return (path if path == ENTRY_POINT else path.with_suffix("")).as_posix()


def circles(includes: dict[str, set[str]]) -> Iterator[list[str]]:
    """Cuts an edge of each circle that it finds, until none is left."""
    while True:
        try:
            graphlib.TopologicalSorter({u: sorted(v) for u, v in includes.items()}).prepare()
            return
        except graphlib.CycleError as error:
            circle = error.args[1][::-1]
        includes[circle[0]].remove(circle[1])
        yield circle


def resolve(name: str, source: Path, files: list[Path]) -> Path | None:
    """The file of the tree that the compiler finds: beside the source, or by -Icsrc or -Icuda."""
    paths = (Path(os.path.normpath(Path(at, name))) for at in (source.parent, "csrc", "cuda"))
    return next((path for path in paths if path in files), None)


def problems(root: Path) -> Iterator[str]:
    found = (path for top in ("csrc", "cuda") for path in (root / top).rglob("*"))
    files = sorted(path.relative_to(root) for path in found if path.suffix in SUFFIXES)
    if not files:
        yield f"{root} has no sources in csrc/ or cuda/"
    includes: dict[str, set[str]] = {unit_of(path): set() for path in files}
    for source in files:
        if (layer := layer_of(source)) not in BELOW:
            yield f"{source}: {layer} is no layer; give it a place in tools/check_layers.py"
            continue
        for number, line in enumerate((root / source).read_text("utf-8").splitlines(), 1):
            if not (directive := INCLUDE.match(line)):
                continue
            where = f"{source}:{number}"
            if not (match := re.match(r'["<]([^">]+)[">]', directive[1])):
                yield f"{where}: {directive[1]} hides what is included; name the file"
            elif header := resolve(match[1], source, files):
                if source != ENTRY_POINT and not may_include(layer, layer_of(header)):
                    yield f"{where}: {header} is not below {layer}"
                elif unit_of(header) != unit_of(source):
                    includes[unit_of(source)].add(unit_of(header))
            elif match[0].startswith('"'):
                yield f"{where}: {match[0]} is not a source in csrc/ or cuda/"
            else:
                for pattern, places in CONFINED.items():
                    if re.fullmatch(pattern, match[1]) and not source.as_posix().startswith(places):
                        yield f"{where}: {match[0]} belongs in {'* or '.join(places)}*"
    for circle in circles(includes):
        yield f"a circle of includes: {' -> '.join(circle)}"


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path(*sys.argv[1:2]))) or None)
