"""Builds halfops._core: one compiler call per file, since each CPU target has flags of its own."""

import hashlib
import os
import runpy
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# With contraction the compiler would fuse some products and not others, and targets would differ.
FLAGS = ["-std=c11", "-O3", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]
FLAGS += ["-Wall", "-Wextra"]

# The targets beside the scalar one: the architectures that have each, and its flags.
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
TARGETS = {
    "target_avx2.c": (("x86_64", "amd64"), AVX2),
    "target_avx512.c": (("x86_64", "amd64"), AVX512),
    "target_neon.c": (("aarch64", "arm64"), []),
}


def find(*patterns: str) -> list[str]:
    return sorted(path.as_posix() for pattern in patterns for path in Path().glob(pattern))


def is_for_this_platform(source: str) -> bool:
    name = Path(source).name
    return name not in TARGETS or sysconfig.get_platform().endswith(TARGETS[name][0])


def is_stale(output: str, inputs: list[str]) -> bool:
    return not os.path.exists(output) or os.path.getmtime(output) < max(
        map(os.path.getmtime, inputs)
    )


class BuildExtension(build_ext):
    def build_extension(self, ext: Extension) -> None:
        # Objects are kept between builds, apart for each NumPy and each set of flags.
        settings = repr((numpy.__version__, self.compiler.compiler_so, FLAGS, TARGETS))
        directory = os.path.join(self.build_temp, hashlib.sha256(settings.encode()).hexdigest()[:8])

        def compile_one(source: str) -> str:
            [output] = self.compiler.object_filenames([source], output_dir=directory)
            if self.force or is_stale(output, [source, *ext.depends]):
                flags = FLAGS + TARGETS.get(Path(source).name, ((), []))[1]
                self.compiler.compile(
                    [source], directory, include_dirs=ext.include_dirs, extra_postargs=flags
                )
            return output

        # The targets take longest, so they go first.
        sources = sorted(ext.sources, key=lambda source: "/targets/" not in source)
        sources.append(runpy.run_path("tools/cuda_build.py")["write_embedding"](self.build_temp))
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, sources))
        output = self.get_ext_fullpath(ext.name)
        Path(output).unlink(missing_ok=True)
        self.compiler.link_shared_object(objects, output, libraries=ext.libraries)


setup(
    ext_modules=[
        Extension(
            "halfops._core",
            sources=list(filter(is_for_this_platform, find("csrc/**/*.c"))),
            depends=find("csrc/**/*.h"),
            include_dirs=["csrc", numpy.get_include()],
            libraries=["m"],
        )
    ],
    cmdclass={"build_ext": BuildExtension},
)
