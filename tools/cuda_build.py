"""Compiles cuda/*.cu with nvcc, and writes the C file that embeds the result in the extension.

HALFOPS_CUDA=0 skips CUDA, and HALFOPS_CUDA=1 makes a missing nvcc an error. HALFOPS_CUDA_ARCHS
lists the architectures, such as "80 90", or is "native".
"""

import hashlib
import os
import re
import shutil
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dependencies import refresh

ARCHITECTURES = [75, 80, 90, 100, 110, 120]
CACHE = Path("build/cuda")
# Without contraction, only an explicit fma is fused, as on the CPU.
FLAGS = [
    "-fatbin",
    "-std=c++17",
    "-O3",
    "-fmad=false",
    "-Icsrc",
    "-Icuda",
    "-Xptxas=-v",
    "-Xfatbin=-compress-all",
]


def find_nvcc() -> str | None:
    wanted = os.environ.get("HALFOPS_CUDA", "")
    if wanted not in ("", "0", "1"):
        raise SystemExit(f"HALFOPS_CUDA is {wanted!r}; it must be 0, 1 or unset")
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    nvcc = shutil.which("nvcc") or shutil.which("nvcc", path=os.path.join(home, "bin"))
    if wanted == "1" and not nvcc:
        raise SystemExit("HALFOPS_CUDA is 1, but there is no nvcc on the PATH or in CUDA_HOME")
    return None if wanted == "0" else nvcc


def output_of(*command: str) -> str:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        raise SystemExit(
            f"{result.stdout}\n{command[0]} failed; HALFOPS_CUDA=0 builds without CUDA"
        )
    return result.stdout


def choose_architectures(nvcc: str, text: str) -> list[int]:
    if text == "native":
        text = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    known = {int(n) for n in re.findall(r"sm_(\d+)", output_of(nvcc, "--list-gpu-code"))}
    if not text:
        return [number for number in ARCHITECTURES if number in known]
    words = re.split(r"[\s,;]+", text.replace(".", "").replace("sm_", "").strip())
    if not all(word.isdecimal() and int(word) in known for word in words):
        raise SystemExit(f"HALFOPS_CUDA_ARCHS is {text!r}; this nvcc takes {sorted(known)}")
    return sorted(set(map(int, words)))


def needing_ptx(numbers: list[int]) -> list[int]:
    """Machine code runs only on its own major version. For a major version that has none, the
    driver compiles PTX, which must be of an earlier architecture.
    """
    following = [*numbers[1:], None]
    return [
        number
        for number, later in zip(numbers, following, strict=True)
        if later is None or later // 10 > number // 10 + 1
    ]


def compile_modules(nvcc: str, numbers: list[int]) -> list[Path]:
    """Returns a fatbin for each source, with ptxas's report in a .log file beside it.

    Each nvcc and each set of architectures has a folder of its own in the cache.
    """
    flags = [*FLAGS, *(f"-gencode=arch=compute_{n},code=sm_{n}" for n in numbers)]
    flags += [f"-gencode=arch=compute_{n},code=compute_{n}" for n in needing_ptx(numbers)]
    settings = repr((output_of(nvcc, "--version"), flags))
    directory = CACHE / hashlib.sha256(settings.encode()).hexdigest()[:8]

    def image_of(source: Path) -> Path:
        image = directory / f"{source.stem}.fatbin"
        command = [nvcc, "--threads=0", *flags, str(source), "-o", str(image), "-MMD", "-MF"]
        log = image.with_suffix(".log")
        refresh(image, lambda rule: log.write_text(output_of(*command, str(rule))))
        return image

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(image_of, sorted(Path("cuda").glob("*.cu"))))


def as_c_array(name: str, data: bytes) -> str:
    words = struct.iter_unpack("<Q", data + bytes(-len(data) % 8))
    body = ",\n".join(f"{word:#x}" for (word,) in words)
    return f"static const _Alignas(16) uint64_t {name}[] = {{\n{body}}};\n"


def embedding_source() -> str:
    text = '#include "gpu/device.h"\n'
    if not (nvcc := find_nvcc()):
        return text + 'const ho_gpu_images ho_images = {.architectures = ""};\n'

    numbers = choose_architectures(nvcc, os.environ.get("HALFOPS_CUDA_ARCHS", "").strip())
    images = compile_modules(nvcc, numbers)
    text += "".join(as_c_array(f"{image.stem}_image", image.read_bytes()) for image in images)
    major = int(re.findall(r"release (\d+)", output_of(nvcc, "--version"))[0])
    architectures = " ".join(f"sm_{n}" for n in numbers)
    modules = ", ".join(f'{{"{image.stem}", {image.stem}_image}}' for image in images)
    return (
        text
        + f'const ho_gpu_images ho_images = {{"{architectures}", {1000 * major}, {{{modules}}}}};\n'
    )


def write_embedding(directory: str, cl: str | None = None) -> str:
    """Returns the path of the C file, which is touched only if it changes."""
    path, text = Path(directory, "cuda_images.c"), embedding_source()
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return str(path)
