"""The CPU time that Linux's control groups allow this process, as a number of cores."""

import os
import re
from collections.abc import Iterator


def _read(folder: str, name: str) -> str:
    """Nothing if there is no such file, as on other systems, or where no controller is enabled."""
    try:
        with open(os.path.join(folder, name), "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def _unescape(path: str) -> str:
    """mountinfo writes a space, tab, newline or backslash in octal."""
    return (
        re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path) if "\\" in path else path
    )


def _names(path: str) -> list[str]:
    return [name for name in path.split("/") if name]


def _groups(process: str) -> Iterator[tuple[str, str]]:
    """The file system and folder of the process's groups, and of the ancestors that it can see."""
    own = {}
    for line in _read(process, "cgroup").split("\n"):
        match line.split(":", 2):
            case ["0", "", path]:
                own["cgroup2"] = _names(path)
            case [_, controllers, path] if "cpu" in controllers.split(","):
                own["cgroup"] = _names(path)
    for line in _read(process, "mountinfo").split("\n"):
        if " - cgroup" not in line:
            continue
        match line.split(" "):
            case [_, _, _, root, point, *_, "-", kind, _, options] if kind in own:
                # A container's mount may begin part of the way down the hierarchy.
                hidden = _names(_unescape(root))
                above, below = own[kind][: len(hidden)], own[kind][len(hidden) :]
                has_cpu = kind == "cgroup2" or "cpu" in options.split(",")
                if has_cpu and above == hidden and ".." not in below:
                    for depth in range(len(below) + 1):
                        yield kind, os.path.join(_unescape(point), *below[:depth])


def cores_in_quota(process: str = "/proc/self") -> int | None:
    """The tightest quota, rounded up, or None if there is none."""
    cores = []
    for kind, folder in _groups(process):
        names = ["cpu.max"] if kind == "cgroup2" else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        words = [word for name in names for word in _read(folder, name).split()]
        # No limit is "max" in version 2, and -1 in version 1.
        if len(words) == 2 and all(word.isdecimal() and int(word) > 0 for word in words):
            quota, period = map(int, words)
            cores.append(-(-quota // period))
    return min(cores, default=None)
