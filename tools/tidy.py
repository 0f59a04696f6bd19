"""Runs clang-tidy, with the checks in .clang-tidy, on the named files or on every source file."""

import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy

from c_flags import flags_of, is_built_for
from gpu_compilers import Hipcc

CLANG_TIDY = Path(sys.executable).with_name("clang-tidy")
PYTHON_HEADERS = ["-isystem", sysconfig.get_path("include"), "-isystem", numpy.get_include()]

# Kernels are read as the emulator compiles them: as C++, after its stand-in for the CUDA language.
KERNEL_FLAGS = ["-xc++", "-std=c++17", "-Icuda", "-include", "tests/emulator/device.h"]
# The analyzer's budget for each function, a third of its default, which keeps CI within its time.
BUDGET = ["-Xclang", "-analyzer-config", "-Xclang", "max-nodes=75000"]
PATTERNS = ["csrc/**/*.c", "cuda/*.cu", "tests/emulator/*.cpp"]


def output_of(*command: str) -> str:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return (result.stdout + result.stderr).strip()


def emulator_flags() -> list[str] | None:
    """The emulator needs the vendors' headers, and the sanitizers', which come with c++."""
    if shutil.which("nvcc") is None:
        return None
    [cuda] = re.findall(r' INCLUDES="-I([^"]*)"', output_of("nvcc", "--dryrun", "-c", "none.cu"))
    hip = os.path.join(os.environ.get("ROCM_PATH", "/opt/rocm"), "include")
    sanitizers = output_of("c++", "-print-file-name=include")
    return ["-std=c++17", "-isystem", cuda, "-isystem", hip, "-idirafter", sanitizers]


def flags_for(source: Path) -> list[str] | None:
    """The compiler's arguments, or None for a file that this machine cannot parse."""
    if source.suffix == ".cu":
        return KERNEL_FLAGS
    if source.name == "amd.cpp" and Hipcc.find() is None:
        return None
    if source.suffix == ".cpp":
        return emulator_flags()
    return flags_of(source) + PYTHON_HEADERS if is_built_for(platform.machine(), source) else None


def is_clean(source: Path) -> bool:
    if (flags := flags_for(source)) is None:
        print(f"{source}: skipped on this machine")
        return True
    command = [CLANG_TIDY, "--quiet", source, "--", "-Icsrc", "-Wall", "-Wextra", *BUDGET, *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        print(result.stdout + result.stderr, end="")
    return result.returncode == 0


def main() -> int:
    everything = [path for pattern in PATTERNS for path in sorted(Path().glob(pattern))]
    sources = [Path(name) for name in sys.argv[1:]] or everything
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return 0 if all(list(pool.map(is_clean, sources))) else 1


if __name__ == "__main__":
    sys.exit(main())
