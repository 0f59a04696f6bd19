"""tools/check_layers.py, on small trees that keep or break each of its rules."""

import os

import pytest

from processes import ROOT, python


@pytest.fixture
def complaints(tmp_path):
    def run(tree):
        """`tree` gives what each file includes."""
        for name, headers in tree.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text("".join(f"#include {x}\n" for x in headers.split()))
        result = python(ROOT / "tools/check_layers.py", tmp_path)
        assert result.returncode == bool(result.stderr)
        return result.stderr.replace(os.sep, "/").splitlines()

    return run


def test_includes_that_point_down(complaints):
    tree = {
        "csrc/core/a.h": "<stdint.h>",
        "cuda/a.cuh": '"core/a.h"',
        "cuda/b.cu": '"a.cuh"',
        "csrc/simd/a.h": '<immintrin.h> "core/a.h"',
        "csrc/kernels/ufunc/a.h": '"kernels/b.h"',
        "csrc/kernels/a.h": '"kernels/ufunc/a.h"',
        "csrc/kernels/b.h": "",
        "csrc/targets/a.c": '"simd/a.h" "kernels/a.h"',
        "csrc/runtime/platform_cpu.c": "<cpuid.h>",
        "csrc/gpu/a.h": '"core/a.h"',
        "csrc/gpu/a.c": '"gpu/a.h"',
        "csrc/python/module.h": "<Python.h>",
        "csrc/python/call/a.h": '"python/module.h" "gpu/a.h"',
        "csrc/python/module.c": '"python/module.h" "python/call/a.h"',
    }
    assert complaints(tree) == []


@pytest.mark.parametrize(
    ("lower", "upper"),
    [
        ("core", "simd"),
        ("simd", "kernels/ufunc"),
        ("kernels", "runtime"),
        ("kernels", "targets"),
        ("runtime", "plan"),
        ("plan", "cpu"),
        ("plan", "gpu"),
        ("cpu", "gpu"),
        ("gpu", "cpu"),
        ("cpu", "loops"),
        ("loops", "gpu"),
        ("loops", "python"),
        ("python", "python/dtype"),
        ("python/dtype", "python/ufunc"),
        ("python/dtype", "python/array"),
        ("python/ufunc", "python/array"),
        ("python/array", "python/ufunc"),
        ("python/array", "python/call"),
    ],
)
def test_an_include_that_points_up_or_across(complaints, lower, upper):
    found = complaints({f"csrc/{lower}/a.c": f'<math.h> "{upper}/b.h"', f"csrc/{upper}/b.h": ""})
    assert found == [f"csrc/{lower}/a.c:2: csrc/{upper}/b.h is not below csrc/{lower}"]


@pytest.mark.parametrize(
    ("source", "header", "words"),
    [
        ("cuda/a.cu", '"simd/b.h"', "is not below"),
        ("csrc/core/a.h", "<simd/b.h>", "is not below"),
        ("csrc/core/a.h", '"../simd/b.h"', "is not below"),
        ("csrc/core/a.h", "HEADER", "name the file"),
        ("csrc/core/a.h", '"Python.h"', "is not a source"),
        ("csrc/loops/a.c", "<Python.h>", "belongs in csrc/python/"),
        ("csrc/loops/a.c", "<numpy/arrayobject.h>", "belongs in csrc/python/"),
        ("csrc/kernels/a.h", "<arm_neon.h>", "belongs in csrc/simd/"),
        ("csrc/runtime/pool.c", "<xmmintrin.h>", "belongs in csrc/simd/"),
        ("csrc/python/new/a.c", "", "is no layer"),
    ],
)
def test_other_ways_to_leave_a_layer(complaints, source, header, words):
    [found] = complaints({source: header, "csrc/simd/b.h": ""})
    assert found.startswith(source)
    assert words in found


def test_each_circle_is_named_though_no_header_includes_another(complaints):
    tree = {f"csrc/cpu/{name}.h": "" for name in "abcde"}
    tree |= {f"csrc/cpu/{a}.c": f'"cpu/{b}.h"' for a, b in ["ab", "bc", "ca", "de", "ed"]}
    assert [line.replace("csrc/cpu/", "") for line in complaints(tree)] == [
        "a circle of includes: a -> b -> c -> a",
        "a circle of includes: d -> e -> d",
    ]


def test_an_empty_tree_does_not_pass(complaints):
    [found] = complaints({})
    assert "no sources" in found
