"""Prints digests of what every function gives on fixed inputs, one to a line. They are the same on
every platform, so two builds give the same bits if they print the same. It runs on each CPU target
of the machine, and fails if they disagree.

    PYTHONPATH=BUILD:tests/support python tests/corpus
"""

import argparse
import contextlib
import inspect
import sys

import numpy as np
from corpus_cases import every_case
from corpus_digests import digests
from corpus_inputs import NARROW

import halfops
from halfops import _core


def on_cpu(cases):
    results = {}
    for target in _core.cpu_targets():
        _core.set_cpu_target(target)
        results[target] = digests(cases)
    first, *others = results.values()
    if lines := [line for line in first if any(each[line] != first[line] for each in others)]:
        sys.exit("\n  ".join([f"the targets {', '.join(results)} disagree on:", *lines]))
    return first


def runs_on_gpu(case):
    function = case.function
    takes_device = (
        inspect.isfunction(function) and "device" in inspect.signature(function).parameters
    )
    narrow = any(isinstance(x, np.ndarray) and x.dtype in NARROW for x in case.args)
    return takes_device and (function is halfops.cast or not narrow)


def on_gpu(cases):
    from backends import CUDA_BACKENDS, open_backend  # It imports pytest, which takes a while.

    results = {}
    for name in CUDA_BACKENDS:
        with contextlib.closing(open_backend(name)) as backend:
            lines = digests(filter(runs_on_gpu, cases), backend.call)
        results |= {f"{name}: {line}": digest for line, digest in lines.items()}
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    parser.add_argument("--gpu", action="store_true", help="add lines for each way to use the GPU")
    gpu = parser.parse_args().gpu
    if gpu and not halfops.cuda.is_available():
        parser.error("--gpu needs a GPU, and halfops.show_config() says why there is none")
    cases = every_case()
    sys.stdout.reconfigure(newline="\n")
    for line, digest in (on_cpu(cases) | (on_gpu(cases) if gpu else {})).items():
        print(digest, line)


if __name__ == "__main__":
    main()
