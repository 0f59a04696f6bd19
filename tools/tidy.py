"""Runs clang-tidy, with the checks in .clang-tidy, on the named files or on every source file."""

import os
import platform
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy

CLANG_TIDY = Path(sys.executable).with_name("clang-tidy")
C_FLAGS = ["-std=c11", "-isystem", sysconfig.get_path("include"), "-isystem", numpy.get_include()]

# The targets beside the scalar one: the machines whose headers can parse each, and its flags.
TARGETS = {
    "target_avx2.c": (("x86_64", "AMD64"), ["-mavx2", "-mfma", "-mf16c"]),
}


def flags_for(source: Path) -> list[str] | None:
    """The compiler's arguments, or None for a file that this machine cannot parse."""
    machines, flags = TARGETS.get(source.name, ((platform.machine(),), []))
    return C_FLAGS + flags if platform.machine() in machines else None


def is_clean(source: Path) -> bool:
    if (flags := flags_for(source)) is None:
        print(f"{source}: skipped on this machine")
        return True
    command = [CLANG_TIDY, "--quiet", source, "--", "-Icsrc", "-Wall", "-Wextra", *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        print(result.stdout + result.stderr, end="")
    return result.returncode == 0


def main() -> int:
    sources = [Path(name) for name in sys.argv[1:]] or sorted(Path("csrc").rglob("*.c"))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return 0 if all(list(pool.map(is_clean, sources))) else 1


if __name__ == "__main__":
    sys.exit(main())
