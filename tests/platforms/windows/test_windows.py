"""What Windows does differently: C's types, threads, and where libraries are looked for."""

import ctypes
import shutil

import numpy as np
import pytest

import halfops
from oracles import as_float64, bf16_round, peer
from processes import ROOT, output_of
from samples import BFLOAT16, assert_identical, normal
from win32 import only_on_windows

pytestmark = only_on_windows

# Either side of what a long holds, signed or not.
LARGE = [2**31 - 1, 2**31, 2**32 + 3, 5 * 2**32, -(2**31) - 1, -(2**40)]


def test_long_has_32_bits_and_long_double_64():
    """Or the other tests would prove nothing."""
    assert (np.dtype(np.long).itemsize, np.dtype(np.longdouble).itemsize) == (4, 8)
    assert np.dtype(np.long).num != np.dtype(np.intc).num
    assert np.dtype(np.longdouble).num != np.dtype(np.float64).num


@pytest.mark.parametrize("number", LARGE)
def test_python_integers_beyond_a_long(number):
    rounded, one = bf16_round(number), halfops.bfloat16(1)
    assert float(halfops.bfloat16(number)) == float(one * number) == rounded
    assert as_float64(np.ones(1, BFLOAT16) * number) == rounded
    assert int(halfops.bfloat16(number)) == round(halfops.bfloat16(number)) == int(rounded)
    assert hash(halfops.bfloat16(number)) == hash(int(rounded))


def test_arguments_keep_their_upper_32_bits():
    x, high = normal(4096, np.float32), 2**32

    def rounded(seed):
        return halfops.cast(x, BFLOAT16, rounding="stochastic", seed=seed).tobytes()

    def stepped(step):
        param = x.copy()
        halfops.adam_step(param, x, np.zeros_like(x), np.zeros_like(x), step=step)
        return param.tobytes()

    assert rounded(high + 1) != rounded(1)
    assert stepped(high + 1) != stepped(1)
    assert halfops.cross_entropy(x[None], np.array([1]), ignore_index=high + 1) > 0
    with pytest.raises((ValueError, OverflowError)):
        halfops.sum(x, axis=high)


@pytest.mark.parametrize("dtype", [np.intc, np.long, np.uintc, np.ulong, np.longdouble])
def test_casts_of_types_that_share_a_size(dtype):
    values = [0, 257, 2**24 + 2**16 + 1, 2**30]
    x = np.array(values, dtype).astype(BFLOAT16)
    assert x.astype(dtype).tolist() == as_float64(x).tolist() == bf16_round(values).tolist()


@pytest.mark.parametrize("dtype", [np.intc, np.long, np.longlong])
def test_ldexp_takes_each_exponent(dtype):
    exponents = np.array([3, -2, 1], dtype)
    assert_identical(np.ldexp(np.ones(3, BFLOAT16), exponents), np.array([8, 0.25, 2], BFLOAT16))


def test_default_thread_count_follows_the_affinity():
    cores = peer("psutil").Process().cpu_affinity()
    code = "import psutil; psutil.Process().cpu_affinity({}); import halfops; halfops.show_config()"
    for allowed in cores, cores[:1]:
        shown = output_of("-c", code.format(allowed), HALFOPS_NUM_THREADS="", OMP_NUM_THREADS="")
        assert f"Threads: {len(allowed)}\n" in shown


POOL = """
import time, numpy as np, psutil, halfops

def others():
    threads = psutil.Process().threads()
    return {each.id for each in threads if each.id not in before}

before = {each.id for each in psutil.Process().threads()}
x = np.ones(1 << 22, np.float32)
assert halfops.sum(x[:100]) == 100 and not others()
assert halfops.sum(x) == x.size and len(workers := others()) == 2

def work_of_workers():
    threads = psutil.Process().threads()
    return [each.user_time + each.system_time for each in threads if each.id in workers]

time.sleep(0.3)
asleep = work_of_workers()
time.sleep(0.3)
assert work_of_workers() == asleep
deadline = time.monotonic() + 60
while not all(now > then + 0.05 for now, then in zip(work_of_workers(), asleep)):
    assert halfops.sum(np.broadcast_to(x, (16, x.size))) == 16 * x.size
    assert time.monotonic() < deadline
assert others() == workers
"""


def test_workers_start_late_sleep_wake_and_let_the_process_end():
    peer("psutil")
    output_of("-c", POOL, HALFOPS_NUM_THREADS="3", OPENBLAS_NUM_THREADS="1")


def test_a_driver_is_not_taken_from_the_current_folder_or_the_path(tmp_path, monkeypatch):
    """platform.dll is csrc/runtime/platform_windows.c alone. A copy stands for a planted driver."""
    if not (library := ROOT / "build/windows/lib/platform.dll").exists():
        pytest.skip("`make test-windows` builds platform.dll")
    load = ctypes.CDLL(str(library)).ho_library_open
    load.restype = ctypes.c_void_p
    shutil.copy(library, tmp_path / "nvcuda.dll")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=";")
    assert load(b"version.dll")
    assert load(b"nvcuda.dll") is None
    # Windows' default search does find it.
    ctypes.windll.kernel32.FreeLibrary(
        ctypes.c_void_p(ctypes.CDLL("nvcuda.dll", winmode=0)._handle)
    )
