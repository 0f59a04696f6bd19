"""Compiles the kernels for every architecture, and reads ptxas's reports. No kernel may use local
memory on sm_90: for spilled registers, or for an array that did not stay in registers."""

import re
import sys

from cuda_build import ARCHITECTURES, choose_architectures, compile_modules, find_nvcc

SPILL_FREE = 90


def problems(report: str) -> list[str]:
    # An entry's section runs to the next entry, and so includes the functions that it calls.
    _, *fields = re.split(r"Compiling entry function '(\w+)' for 'sm_(\d+)'", report)
    sections = {(fields[i], int(fields[i + 1])): fields[i + 2] for i in range(0, len(fields), 3)}
    kernels = sorted({kernel for kernel, _ in sections})
    found = [] if kernels else ["no kernel was compiled"]
    for number in ARCHITECTURES:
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
    for image in compile_modules(nvcc, choose_architectures(nvcc, "")):
        found = problems(image.with_suffix(".log").read_text())
        verdict = "; ".join(found) or "compiled for every architecture, all in registers"
        print(f"cuda/{image.stem}.cu: {verdict}")
        failed |= bool(found)
    return failed


if __name__ == "__main__":
    sys.exit(main())
