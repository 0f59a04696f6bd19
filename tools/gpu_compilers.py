"""nvcc and hipcc: where each is, which architectures it knows, and how it is called.

An architecture has its vendor's name for it, such as "sm_80" or "gfx90a".
"""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import ClassVar


def run(*command: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",  # cl.exe writes in the console's code page.
        env=os.environ | {"HIP_PLATFORM": "amd"},  # Or hipcc calls nvcc, if it finds one.
    )


def output_of(*command: str | Path) -> str:
    if (result := run(*command)).returncode:
        raise SystemExit(
            f"{result.stdout}\n{command[0]} failed; HALFOPS_CUDA=0 builds without GPU kernels"
        )
    return result.stdout


class Compiler:
    name: ClassVar[str]
    prefix: ClassVar[str]  # of its architectures
    vendor: ClassVar[str]  # in csrc/gpu/images.h
    homes: ClassVar[tuple[str, ...]]  # variables that say where it is installed
    usual_home: ClassVar[str]
    defaults: ClassVar[list[str]]

    def __init__(self, path: str, cl: str | None = None) -> None:
        """On Windows, `cl` is MSVC's compiler."""
        self.path, self.cl = path, cl

    @classmethod
    def find(cls) -> str | None:
        home = next(filter(None, map(os.environ.get, cls.homes)), cls.usual_home)
        return shutil.which(cls.name) or shutil.which(cls.name, path=os.path.join(home, "bin"))

    def version(self) -> str:
        return output_of(self.path, "--version")

    def major(self) -> int:
        return int(re.findall(r"(?:release|HIP version:) (\d+)", self.version())[0])

    def known(self, architectures: list[str]) -> list[str]:
        raise NotImplementedError

    def present(self) -> list[str]:
        """The architectures of this machine's GPUs."""
        raise NotImplementedError

    def flags(self, architectures: list[str]) -> list[str]:
        """For an image that the driver loads, with the CPU's arithmetic."""
        raise NotImplementedError


def needing_ptx(numbers: list[int]) -> list[int]:
    """Machine code runs only on its own major version, from its minor one on. For a GPU that has
    none, the driver compiles PTX, which must be of an earlier architecture.
    """
    following = [*numbers[1:], None]
    return [
        number
        for number, later in zip(numbers, following, strict=True)
        if later is None or later > (number // 10 + 1) * 10
    ]


class Nvcc(Compiler):
    name, prefix, vendor = "nvcc", "sm_", "HO_NVIDIA"
    homes, usual_home = ("CUDA_HOME", "CUDA_PATH"), "/usr/local/cuda"
    defaults: ClassVar = [f"sm_{number}" for number in (60, 70, 75, 80, 90, 100, 110, 120)]

    def known(self, architectures: list[str]) -> list[str]:
        listed = re.findall(r"sm_\d+", output_of(self.path, "--list-gpu-code"))
        return [name for name in architectures if name in listed]

    def present(self) -> list[str]:
        if not shutil.which("nvidia-smi"):
            return []
        listed = run("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader").stdout
        return [f"sm_{a}{b}" for a, b in re.findall(r"^(\d+)\.(\d)$", listed, re.M)]

    def flags(self, architectures: list[str]) -> list[str]:
        numbers = sorted(int(name.removeprefix(self.prefix)) for name in architectures)
        # Without contraction, only an explicit fma is fused, as on the CPU.
        flags = ["-fatbin", "-std=c++17", "-O3", "-fmad=false", "--threads=0"]
        flags += ["-Xptxas=-v", "-Xfatbin=-compress-all", "-Wno-deprecated-gpu-targets"]
        flags += [f"-gencode=arch=compute_{n},code=sm_{n}" for n in numbers]
        flags += [f"-gencode=arch=compute_{n},code=compute_{n}" for n in needing_ptx(numbers)]
        if self.cl:
            # cl.exe is on the PATH only in a developer's prompt. It preprocesses the kernels, and
            # unless told otherwise passes __VA_ARGS__ on as one argument.
            flags += ["-ccbin", self.cl, "-Xcompiler=/Zc:preprocessor"]
        return flags


class Hipcc(Compiler):
    name, prefix, vendor = "hipcc", "gfx", "HO_AMD"
    homes, usual_home = ("ROCM_PATH",), "/opt/rocm"
    # Instinct from the MI200, and Radeon from the RX 6800. Code runs on its own architecture alone.
    defaults: ClassVar = [
        f"gfx{number}" for number in ("90a", 942, 950, 1030, 1100, 1101, 1102, 1151, 1200, 1201)
    ]

    @classmethod
    def find(cls) -> str | None:
        return None if os.name == "nt" else super().find()

    def known(self, architectures: list[str]) -> list[str]:
        """Its clang may know one for which it has no device library, so each is tried."""
        with tempfile.TemporaryDirectory() as directory:
            (source := Path(directory, "empty.cu")).touch()
            return [
                name
                for name in architectures
                if name.startswith(self.prefix)
                and not run(self.path, "-fsyntax-only", *self.flags([name]), source).returncode
            ]

    def present(self) -> list[str]:
        folders = [os.path.dirname(self.path), *os.get_exec_path()]
        lister = shutil.which("rocm_agent_enumerator", path=os.pathsep.join(folders))
        return re.findall(r"gfx(?!000)\w+", run(lister).stdout) if lister else []

    def flags(self, architectures: list[str]) -> list[str]:
        # hipcc fuses by default. The other two are its defaults, but not those of every clang.
        flags = ["--genco", "-std=c++17", "-O3", "-ffp-contract=off"]
        flags += ["-fno-gpu-flush-denormals-to-zero", "-fhip-fp32-correctly-rounded-divide-sqrt"]
        flags += ["-Rpass-analysis=kernel-resource-usage", "-fno-caret-diagnostics"]
        return flags + [f"--offload-arch={name}" for name in architectures]


COMPILERS = (Nvcc, Hipcc)
