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

ARCHITECTURES = [75, 80, 90, 100, 120]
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


def choose_architectures(nvcc: str) -> list[int]:
    text = os.environ.get("HALFOPS_CUDA_ARCHS", "").strip()
    if text == "native":
        text = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    known = {int(n) for n in re.findall(r"sm_(\d+)", output_of(nvcc, "--list-gpu-code"))}
    if not text:
        return [number for number in ARCHITECTURES if number in known]
    words = re.split(r"[\s,;]+", text.replace(".", "").replace("sm_", "").strip())
    if not all(word.isdecimal() and int(word) in known for word in words):
        raise SystemExit(f"HALFOPS_CUDA_ARCHS is {text!r}; this nvcc takes {sorted(known)}")
    return sorted(set(map(int, words)))


def compile_module(command: list[str], source: Path, fingerprint: bytes) -> bytes:
    """Returns the fatbin. It is cached, with ptxas's report in a .log file beside it."""
    key = hashlib.sha256(fingerprint + source.read_bytes()).hexdigest()[:12]
    image = CACHE / f"{source.stem}-{key}.fatbin"
    if not image.with_suffix(".log").exists():
        for outdated in CACHE.glob(f"{source.stem}-*"):
            outdated.unlink()
        image.with_suffix(".log").write_text(output_of(*command, str(source), "-o", str(image)))
    return image.read_bytes()


def as_c_array(name: str, data: bytes) -> str:
    words = struct.iter_unpack("<Q", data + bytes(-len(data) % 8))
    body = ",\n".join(f"{word:#x}" for (word,) in words)
    return f"static const _Alignas(16) uint64_t {name}[] = {{\n{body}}};\n"


def embedding_source() -> str:
    text = '#include "gpu/device.h"\n'
    if not (nvcc := find_nvcc()):
        return text + 'const ho_gpu_images ho_images = {.architectures = ""};\n'

    numbers = choose_architectures(nvcc)
    version = output_of(nvcc, "--version")
    flags = [*FLAGS, *(f"-gencode=arch=compute_{n},code=sm_{n}" for n in numbers)]
    # PTX, which the driver compiles for a newer GPU.
    flags.append(f"-gencode=arch=compute_{numbers[-1]},code=compute_{numbers[-1]}")
    headers = sorted([*Path("cuda").glob("*.cuh"), *Path("csrc/core").glob("*.h")])
    fingerprint = repr((version, flags, [header.read_text() for header in headers])).encode()
    sources = sorted(Path("cuda").glob("*.cu"))
    CACHE.mkdir(parents=True, exist_ok=True)
    command = [nvcc, "--threads=0", *flags]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        images = pool.map(lambda source: compile_module(command, source, fingerprint), sources)
        for source, image in zip(sources, images, strict=True):
            text += as_c_array(f"{source.stem}_image", image)

    major = int(re.findall(r"release (\d+)", version)[0])
    architectures = " ".join(f"sm_{n}" for n in numbers)
    modules = ", ".join(f'{{"{source.stem}", {source.stem}_image}}' for source in sources)
    return (
        text
        + f'const ho_gpu_images ho_images = {{"{architectures}", {1000 * major}, {{{modules}}}}};\n'
    )


def write_embedding(directory: str) -> str:
    """Returns the path of the C file, which is touched only if it changes."""
    path, text = Path(directory, "cuda_images.c"), embedding_source()
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return str(path)
