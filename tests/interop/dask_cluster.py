"""Starts a Dask cluster on loopback, in the current folder, and checks bfloat16 on it."""

import os
import pickle
import subprocess
import sys

import dask
import dask.array as da
import numpy as np

MEMORY_LIMIT = 400_000_000


def check_arithmetic(client):
    import halfops
    from oracles import assert_same_values, bf16_round

    values = np.random.default_rng(0).integers(-8, 100, (600, 40)).astype(float)
    host = values.astype(halfops.bfloat16)
    # Each worker gets half, so that chunks have to travel between them.
    workers = list(client.nthreads())
    halves = [
        da.from_delayed(client.scatter(half, [worker]), half.shape, half.dtype)
        for half, worker in zip(np.split(host, 2), workers, strict=True)
    ]
    x = da.concatenate(halves).rechunk((200, 40))
    ones = da.ones((40, 3), dtype=host.dtype)
    exact = [
        (x * 0.5 + x[::-1], host.dtype, bf16_round(values * 0.5 + values[::-1])),
        (da.sqrt(abs(x)).T, host.dtype, bf16_round(np.sqrt(abs(values))).T),
        (da.where(x > 0, x, 0 * abs(x)), host.dtype, np.maximum(values, 0)),
        (x.max(0), host.dtype, values.max(0)),
        (x.min(), host.dtype, values.min()),
        (x.sum(), np.float32, values.sum()),
        (x.sum(0), np.float32, values.sum(0)),
        (x.cumsum(0), np.float32, values.cumsum(0)),
        (x @ ones, host.dtype, bf16_round(values @ np.ones((40, 3)))),
        ((x.astype(float) / 3).astype(host.dtype), host.dtype, bf16_round(values / 3)),
    ]
    for lazy, dtype, expected in exact:
        result = lazy.compute()
        assert lazy.dtype == result.dtype == dtype, (lazy, result.dtype)
        assert_same_values(result, expected)
    for name in ("mean", "var", "std"):
        lazy = getattr(x, name)(0)
        result = lazy.compute()
        assert lazy.dtype == result.dtype == np.float32, (lazy, result.dtype)
        np.testing.assert_allclose(result, getattr(values, name)(0), rtol=1e-5)
    assert x.argmax(0).compute().tolist() == values.argmax(0).tolist()


def check_a_file_larger_than_memory(client):
    """Most of the file is a hole, which reads as zeros."""
    import halfops

    path, length, chunk = os.path.abspath("large.npy"), 1 << 28, 1 << 23
    file = np.lib.format.open_memmap(path, "w+", halfops.bfloat16, (length,))
    file[:: 1 << 20], file[-1] = 3, 7
    file.flush()
    assert os.path.getsize(path) > MEMORY_LIMIT

    def read(start):
        return np.array(np.load(path, mmap_mode="r")[start : start + chunk])

    parts = [dask.delayed(read)(start) for start in range(0, length, chunk)]
    x = da.concatenate([da.from_delayed(part, (chunk,), file.dtype) for part in parts])
    processes = client.run(os.getpid)
    assert dask.compute(x.sum(), x.max()) == (3 * 256 + 7, 7)
    assert client.run(os.getpid) == processes, "a worker passed its limit and was restarted"
    limits = client.run(lambda dask_worker: dask_worker.memory_manager.memory_limit)
    assert list(limits.values()) == [MEMORY_LIMIT] * 2


def check_the_error_without_preload():
    """What a worker does with a chunk that it receives, in a process that lacks the import."""
    from distributed.protocol import serialize

    import halfops

    header, frames = serialize(np.ones(3, halfops.bfloat16))
    code = "import pickle, sys, distributed.protocol as p\n"
    code += "p.deserialize(*pickle.load(sys.stdin.buffer))"
    message = pickle.dumps((header, [bytes(frame) for frame in frames]))
    result = subprocess.run([sys.executable, "-c", code], input=message, capture_output=True)
    assert b"TypeError: data type 'halfops.bfloat16' not understood" in result.stderr, result.stderr


# Workers import this file too, so halfops is imported inside the functions: only the preload may
# give it to them.
if __name__ == "__main__":
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": "."}
    options |= {"scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"}}
    options |= {"n_workers": 2, "threads_per_worker": 1, "memory_limit": MEMORY_LIMIT}
    with LocalCluster(preload=["halfops"], **options) as cluster, Client(cluster) as client:
        assert len({os.getpid(), *client.run(os.getpid).values()}) == 3
        check_arithmetic(client)
        check_a_file_larger_than_memory(client)
    check_the_error_without_preload()
