"""Times halfops beside its peers, and says which speed targets are met.

Each thread count has a process of its own, confined to that many cores, since some peers fix their
thread count at import. Within it, the libraries take turns on the same random data, and each one's
best time counts. Peers that are not installed are left out, as are single-threaded ones on more
than one thread.
"""

import argparse
import importlib.util
import json
import multiprocessing
import os
import platform
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import report

SUITES = [
    "main",
    "products",
    "narrow",
    "quantization",
    "minor",
    "cliffs",
    "small",
    "sizes",
    "growth",
    "costs",
    "finetune",
]
THREAD_VARIABLES = ["HALFOPS", "OMP", "OPENBLAS", "MKL"]


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def positive(text: str) -> int:
    """A number such as 1000 or 2^16."""
    base, _, exponent = text.partition("^")
    if (value := int(base) ** int(exponent or 1)) < 1:
        raise ValueError(text)
    return value


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--suites",
        nargs="+",
        choices=SUITES,
        default=["main", "products", "narrow", "quantization", "minor", "small", "costs"],
    )
    add("--rows", default="", help="only the rows whose names match this regular expression")
    add("--sizes", nargs="+", type=positive, help="such as 8 2^20; each suite has its own")
    add("--threads", nargs="+", type=positive, default=sorted({1, len(usable_cores())}))
    add("--repeats", type=positive, default=5, help="turns that each library gets")
    add("--output", type=Path, default=Path("build/bench"), help="folder for JSON, table and chart")
    return parser.parse_args()


def describe_machine() -> dict[str, str]:
    from halfops import _core
    from libraries import MODULES, installed, module

    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "processor": model[1] if model else platform.machine(),
        "target": _core.get_cpu_target(),
        "Python": platform.python_version(),
        **{MODULES[name]: module(name).__version__ for name in MODULES if installed(name)},
    }


def run_on(threads: int, options: argparse.Namespace) -> dict[str, Any]:
    """Runs in a new process, and imports the libraries only once their threads are limited."""
    os.environ.update({f"{name}_NUM_THREADS": str(threads) for name in THREAD_VARIABLES})
    os.environ["JAX_PLATFORMS"] = "cpu"
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, usable_cores()[:threads])
    import costs
    import harness
    import int8_state
    import suites

    def is_wanted(name: str) -> bool:
        return re.search(options.rows, name, re.IGNORECASE) is not None

    is_first = threads == options.threads[0]
    results = []
    for suite, (table, sizes) in suites.SUITES.items():
        if suite not in options.suites or (suite in ("minor", "small") and not is_first):
            continue
        cases = [
            (row, size) for size in options.sizes or sizes for row in table if row.size is None
        ]
        for row, size in cases + [(row, row.size) for row in table if row.size]:
            if not is_wanted(row.name):
                continue
            print(f"{report.threads_label(threads)}: {row.name}, {size}", file=sys.stderr)
            try:
                outcome = harness.measure(row, size, threads, options.repeats)
            except Exception as error:  # One row's failure is reported, and spares the others.
                outcome = {"error": f"{type(error).__name__}: {error}".splitlines()[0]}
            case = {"suite": suite, "row": row.name, "size": size, "fixed_size": bool(row.size)}
            results.append(case | {"threads": threads} | outcome)

    wanted_costs = costs.COSTS if is_first else []
    if threads == max(options.threads) > 1:
        wanted_costs = wanted_costs + costs.COSTS_OF_THREADS
    wanted_costs = wanted_costs if "costs" in options.suites else []
    if "finetune" in options.suites and is_first:
        wanted_costs = wanted_costs + int8_state.finetune_costs(options.output)
    measured = [
        {"name": name, "unit": unit, "most": most, "value": measure()}
        for name, unit, most, measure in wanted_costs
        if is_wanted(name)
    ]
    return {"machine": describe_machine(), "results": results, "costs": measured}


def main() -> int:
    options = parse_arguments()
    run: dict[str, Any] = {"command": sys.argv[1:], "results": [], "costs": []}
    for threads in options.threads:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            part = process.submit(run_on, threads, options).result()
        run["machine"] = part["machine"]
        run["results"] += part["results"]
        run["costs"] += part["costs"]
    if not run["results"] and not run["costs"]:
        sys.exit(f"no row of {', '.join(options.suites)} matches {options.rows!r}")

    text = report.tables(run)
    print(text)
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "results.json").write_text(json.dumps(run, indent=1) + "\n")
    (options.output / "results.md").write_text(text + "\n", encoding="utf-8")
    timed = [result for result in run["results"] if "seconds" in result]
    if timed and importlib.util.find_spec("matplotlib"):
        report.chart(timed, options.output / "chart.png")
    print(f"\nThe results are in {options.output}.")
    return 0 if len(timed) == len(run["results"]) else 1


if __name__ == "__main__":
    sys.exit(main())
