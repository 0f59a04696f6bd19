"""Times one row in every library, in turns, so that a disturbance hits them all alike."""

import itertools
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import halfops
from libraries import NUMPY, OURS, THREADED, bind, installed
from rows import ANY_SIZE, COPY, FROM_MEMORY, ONE_THREAD, Row, Target

SAMPLE_SECONDS = 0.003
# A slow contender sits out the remaining turns once it has had this long.
BUDGET_SECONDS = 0.5
# Idle OpenMP and BLAS workers spin for a while, on the cores that the next contender needs.
SETTLE_SECONDS = {False: 0.01, True: 0.12}

Call = Callable[[], Any]


def seconds_per_call(call: Call, count: int) -> float:
    start = time.perf_counter()
    for _ in itertools.repeat(None, count):
        call()
    return (time.perf_counter() - start) / count


def best_times(calls: dict[str, Call], repeats: int, settle: float = 0) -> dict[str, float]:
    """The least time that each call took, in seconds."""
    threads = halfops.get_num_threads()

    def sample(name: str, count: int) -> float:
        halfops.set_num_threads(1 if name == ONE_THREAD else threads)
        try:
            if count > 1:
                calls[name]()  # Brings the operands back into the cache, and wakes the workers.
            return seconds_per_call(calls[name], count)
        finally:
            halfops.set_num_threads(threads)

    # A first call may compile, start threads or build a table, so it stands only if it is so slow
    # that a second would hold up the run.
    best = {name: sample(name, 1) for name in calls}
    spent = {name: first if first > 4 * BUDGET_SECONDS else 0 for name, first in best.items()}
    for _ in range(1 + repeats):
        for name in calls:
            if spent[name] < BUDGET_SECONDS:
                time.sleep(settle)
                count = math.ceil(SAMPLE_SECONDS / best[name])
                seconds = sample(name, count)
                best[name], spent[name] = min(best[name], seconds), spent[name] + seconds * count
    return best


def plain_copy(traffic: int, pool: ThreadPoolExecutor, threads: int) -> Call:
    """A copy that reads and writes `traffic` bytes in all."""
    sources, destinations = np.ones((2, threads, traffic // 2 // threads), np.uint8)
    return lambda: list(pool.map(np.copyto, destinations, sources))


def measure(row: Row, size: int, threads: int, repeats: int) -> dict[str, Any]:
    """The times of one row, and how they stand to its targets."""
    calls = {}
    for library, function in row.calls.items():
        threaded = library in THREADED or (library == NUMPY and row.uses_blas)
        if installed(library) and (threads == 1 or threaded):
            operands = row.other_operands.get(library, row.operands)
            calls[library] = bind(library, function, operands, size)

    targets = list(row.targets)
    if threads > 1 and row.size is None:
        calls[ONE_THREAD] = calls[OURS]
        # Where threads cannot help, the two are the same code, and 5% is left for noise.
        scales = size in FROM_MEMORY and not row.traffic
        targets.append(Target(ONE_THREAD, 1.7 if scales else 0.95, (ANY_SIZE,)))

    with ThreadPoolExecutor(threads) as pool, np.errstate(all="ignore"):
        if row.traffic and size in FROM_MEMORY:
            calls[COPY] = plain_copy(row.traffic * size, pool, threads)
        seconds = best_times(calls, repeats, SETTLE_SECONDS[row.uses_blas] if threads > 1 else 0)

    verdicts = [
        {"peer": target.peer, "least": target.ratio, "ratio": seconds[target.peer] / seconds[OURS]}
        for target in targets
        if target.peer in seconds and any(size in sizes for sizes in target.sizes)
    ]
    return {"seconds": seconds, "targets": verdicts}
