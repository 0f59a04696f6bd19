"""The C compiler's flags, for every build and for the linter.

As a script, it prints those of the named source file.
"""

import sys
from pathlib import Path

# Contraction would fuse some products and not others, and the targets would differ.
FLAGS = ["-std=c11", "-O3", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]
# A new row of a table must not compile until every switch on that table has its case.
FLAGS += ["-Wall", "-Wextra", "-Werror=switch"]

# The targets beside the scalar one: the architectures that have each, and its flags.
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
TARGETS = {
    "target_avx2.c": (("x86_64", "amd64"), AVX2),
    "target_avx512.c": (("x86_64", "amd64"), AVX512),
    "target_neon.c": (("aarch64", "arm64"), []),
}


def flags_of(source: str | Path) -> list[str]:
    name = Path(source).name
    return FLAGS + (TARGETS[name][1] if name in TARGETS else [])


def is_built_for(platform: str, source: str | Path) -> bool:
    """`platform` ends with an architecture, as "linux-x86_64" and "AMD64" do."""
    name = Path(source).name
    return name not in TARGETS or platform.lower().endswith(TARGETS[name][0])


if __name__ == "__main__":
    print(*flags_of(sys.argv[1]))
