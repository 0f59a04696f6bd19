"""Compiles the kernels for every architecture, or for HALFOPS_CUDA_ARCHS, and reads ptxas's
reports. No kernel may use local memory on sm_90: for spilled registers, or for an array that did
not stay in registers."""

import os
import re
import sys

from cuda_build import ARCHITECTURES, choose_architectures, compile_modules, find_nvcc

SPILL_FREE = 90


def problems(report: str, numbers: list[int]) -> list[str]:
    # An entry's section runs to the next entry, and so includes the functions that it calls.
    _, *fields = re.split(r"Compiling entry function '(\w+)' for 'sm_(\d+)'", report)
    sections = {(fields[i], int(fields[i + 1])): fields[i + 2] for i in range(0, len(fields), 3)}
    kernels = sorted({kernel for kernel, _ in sections})
    found = [] if kernels else ["no kernel was compiled"]
    for number in numbers:
        if any((kernel, number) not in sections for kernel in kernels):
            found.append(f"not compiled for sm_{number}")
    for kernel in kernels:
        if section := sections.get((kernel, SPILL_FREE)):
            frame = max(map(int, re.findall(r"(\d+) bytes stack frame", section)))
            if frame:
                found.append(f"{kernel} has {frame} bytes of local memory on sm_{SPILL_FREE}")
    return found


def main() -> int:
    if not (nvcc := find_nvcc()):
        raise SystemExit("this check needs nvcc, and HALFOPS_CUDA must not be 0")
    failed = False
    wanted = os.environ.get("HALFOPS_CUDA_ARCHS", "").strip()
    numbers = choose_architectures(nvcc, wanted)
    required = sorted({*numbers, SPILL_FREE}) if wanted else ARCHITECTURES
    for image in compile_modules(nvcc, numbers):
        found = problems(image.with_suffix(".log").read_text(), required)
        verdict = "; ".join(found) or f"compiled for {numbers}, all in registers"
        print(f"cuda/{image.stem}.cu: {verdict}")
        failed |= bool(found)
    return failed


if __name__ == "__main__":
    sys.exit(main())
