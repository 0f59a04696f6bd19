"""Compiles the kernels with nvcc and hipcc, for every default architecture or HALFOPS_CUDA_ARCHS.

It reads the compilers' reports for local memory, which holds spilled registers and arrays that did
not stay in registers. And it reads the assembly of kernel_probes.cu for the CPU's arithmetic.
"""

import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from cuda_build import choose_compilers, compile_modules
from gpu_compilers import Compiler, Nvcc, output_of

PROBES = Path(__file__).with_name("kernel_probes.cu")
# Without HALFOPS_CUDA_ARCHS, the compilers must know these.
REQUIRED = {"sm_60", "sm_70", "sm_90", "gfx90a", "gfx1030"}
# On the first, a careless use of a kernel's parameters would copy them to each thread.
WITHOUT_LOCAL_MEMORY = {"sm_60", "sm_90"}
# In bytes a thread. Elsewhere a few registers may spill, but the parameters are larger than this.
MOST_LOCAL_MEMORY = 200

# For each property: a probe, what its assembly must have, and what it must not.
PTX_RULES = {
    "fuses no product": ("product_and_sum", r"mul\.rn.*add\.rn", r"fma\."),
    "keeps subnormals": ("fma", r"fma\.rn\.f32", r"\.ftz"),
    "rounds a quotient correctly": ("division", r"div\.rn\.", r"approx|\.full"),
    "rounds a root correctly": ("root", r"sqrt\.rn\.", r"approx"),
}
AMD_RULES = {
    "fuses no product": ("product_and_sum", r"v_mul_f32.*v_add_f32", r"v_(fma|mad|mac)c?_f32"),
    "keeps subnormals": ("fma", r"v_fma.*denorm_mode_32 3.*denorm_mode_16_64 3", r"v_ma[dc]_f32"),
    "rounds a quotient correctly": ("division", r"v_div_scale.*v_div_fmas.*v_div_fixup", "v_ldexp"),
    # The instruction alone is within an ulp, and the residuals of its neighbours decide.
    "rounds a root correctly": ("root", r"v_sqrt_f32.*v_fma.*v_fma", r"v_ma[dc]_f32"),
}
CARELESS = {
    "nvcc": ["-fmad=true", "--use_fast_math"],
    "hipcc": [
        "-ffast-math",
        "-fgpu-flush-denormals-to-zero",
        "-fno-hip-fp32-correctly-rounded-divide-sqrt",
    ],
}


def probes(compiler: Compiler, architecture: str, extra_flags: list[str]) -> dict[str, str]:
    """The assembly of each probe, with the build's flags. The last has the file's metadata."""
    flags = [*compiler.flags([architecture]), *extra_flags, "-Icsrc", "-Icuda", "-w"]
    if isinstance(compiler, Nvcc):
        flags = [flag for flag in flags if flag != "-fatbin" and "code=sm_" not in flag]
    with tempfile.TemporaryDirectory() as directory:
        path, mode = Path(directory, "probes"), "-ptx" if isinstance(compiler, Nvcc) else "-S"
        output_of(compiler.path, mode, *flags, PROBES, "-o", path)
        _, *fields = re.split(
            r"^(?:\.visible \.entry )?probe_(\w+)[(:]", path.read_text(), flags=re.M
        )
    return dict(zip(fields[::2], fields[1::2], strict=True))


def broken_rules(rules: dict[str, tuple[str, str, str]], assembly: dict[str, str]) -> list[str]:
    return [
        rule
        for rule, (probe, needed, banned) in rules.items()
        if not re.search(needed, assembly[probe], re.S) or re.search(banned, assembly[probe])
    ]


def arithmetic_problems(compiler: Compiler, architecture: str) -> Iterator[str]:
    rules = PTX_RULES if isinstance(compiler, Nvcc) else AMD_RULES
    assembly = probes(compiler, architecture, [])
    yield from (f"it is not so that it {rule}" for rule in broken_rules(rules, assembly))
    caught = broken_rules(rules, probes(compiler, architecture, CARELESS[compiler.name]))
    yield from (f"careless flags pass the rule that it {rule}" for rule in rules.keys() - caught)
    if not isinstance(compiler, Nvcc):
        if "v_cvt_f16_f32" not in assembly["half_of_fma"]:
            yield "a rounding to float16 is fused with the operation before it"
        [lanes] = set(re.findall(r"\.wavefront_size: +(\d+)", assembly["warp"]))
        if f"{0x7A00 + int(lanes):#x}" not in assembly["warp"]:
            yield f"HO_WARP is not the hardware's {lanes}"


def local_memory(compiler: Compiler, report: str, names: list[str]) -> dict[str, dict[str, int]]:
    """The bytes for each architecture and kernel."""
    found: dict[str, dict[str, int]] = {name: {} for name in names}
    if isinstance(compiler, Nvcc):
        # An entry's section runs to the next entry, and so includes the functions that it calls.
        _, *fields = re.split(r"Compiling entry function '(\w+)' for '(\w+)'", report)
        for kernel, name, section in zip(fields[::3], fields[1::3], fields[2::3], strict=True):
            found[name][kernel] = max(map(int, re.findall(r"(\d+) bytes stack frame", section)))
    else:
        # The report names no architecture. clang takes them in alphabetical order.
        for kernel, size in re.findall(r"Name: (ho_\w+).*?ScratchSize.*?: (\d+)", report, re.S):
            found[next(name for name in sorted(names) if kernel not in found[name])][kernel] = int(
                size
            )
    return found


def module_problems(sizes: dict[str, dict[str, int]]) -> Iterator[str]:
    kernels = set().union(*sizes.values())
    for architecture, of_kernels in sizes.items():
        if not of_kernels or of_kernels.keys() != kernels:
            yield f"not compiled for {architecture}"
        most = 0 if architecture in WITHOUT_LOCAL_MEMORY else MOST_LOCAL_MEMORY
        for kernel, size in of_kernels.items():
            if size > most:
                yield f"{kernel} has {size} bytes of local memory on {architecture}"


def verdicts() -> Iterator[tuple[str, list[str], str]]:
    """What was checked, its problems, and what to say if there are none."""
    os.environ["HALFOPS_CUDA"] = "1"
    chosen = choose_compilers()
    if not os.environ.get("HALFOPS_CUDA_ARCHS"):
        missing = REQUIRED.difference(*chosen.values())
        yield "compilers", [f"none for {name}" for name in sorted(missing)], "all at hand"
    for compiler, names in chosen.items():
        # A probe takes seconds, so those that are not built are tried too.
        for name in dict.fromkeys([*names, *compiler.known(sorted(REQUIRED))]):
            yield name, list(arithmetic_problems(compiler, name)), "has the CPU's arithmetic"
        for image in compile_modules(compiler, names):
            sizes = local_memory(compiler, image.with_suffix(".log").read_text("utf-8"), names)
            most = {name: max(found.values(), default=0) for name, found in sizes.items()}
            yield f"cuda/{image.stem}.cu", list(module_problems(sizes)), f"local memory {most}"


def main() -> int:
    failed = False
    for subject, problems, otherwise in verdicts():
        print(f"{subject}: {'; '.join(problems) or otherwise}", flush=True)
        failed |= bool(problems)
    return failed


if __name__ == "__main__":
    sys.exit(main())
