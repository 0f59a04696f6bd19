"""The command line. It needs none of the extra's packages until it has been parsed."""

import argparse
import contextlib
import errno
import io
import math
import os
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import halfops
from halfops.checkpoint._errors import CheckpointError, printable, reason

_BROKEN_PIPE = {errno.EPIPE, errno.EINVAL} if os.name == "nt" else {errno.EPIPE}
_EXTRA = {"safetensors", "tqdm", "matplotlib"}
_SOURCES = "A checkpoint is a .safetensors file, a folder of them, or a model on Hugging Face."
_EXAMPLES = {
    "stats": [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "model.safetensors --plot weights.png",
    ],
    "diff": ["before after", "original quantized --tolerance 0.05 --json"],
    "convert": [
        "fp8-model -o bf16-model",
        "bf16-model --to nvfp4 --exclude '*.down_proj' -o nvfp4-model",
        "float32.safetensors --to float16 -o float16.safetensors",
    ],
    "merge": ["step-800 step-900 step-1000 -o average", "a b --weights 0.7 0.3 -o ab"],
}


def _examples(*commands: str) -> str:
    lines = (f"\n  halfops {name} {line}" for name in commands for line in _EXAMPLES[name])
    return f"{_SOURCES}\n\nexamples:" + "".join(lines)


def _tolerance(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"it is {text!r}; it must be a number from 0, such as 0.01")


def _parse(argv: list[str] | None, program: str | None) -> argparse.Namespace:
    raw = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        program,
        description="Inspects, compares, converts and merges safetensors checkpoints.",
        epilog=_examples(*_EXAMPLES),
        formatter_class=raw,
    )
    parser.add_argument("--version", action="version", version=f"halfops {halfops.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, count: int | str, job: str, more: str = "") -> argparse.ArgumentParser:
        description = f"{job[0].upper()}{job[1:]}.\n{more}"
        command = commands.add_parser(
            name, help=job, description=description, epilog=_examples(name), formatter_class=raw
        )
        command.add_argument("checkpoints", nargs=count, metavar="checkpoint")
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        return command

    stats = add("stats", 1, "print figures for each tensor's finite values")
    stats.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw the distributions, as .png, .svg or .pdf"
    )
    diff = add(
        "diff",
        2,
        "compare two checkpoints, tensor by tensor",
        "The exit status is 0 if they are the same, 1 if they differ, and 2 on trouble.",
    )
    diff.add_argument(
        "--tolerance",
        type=_tolerance,
        default=0.0,
        metavar="T",
        help="the relative error, norm(b - a) / norm(a), that a tensor may have (default: none)",
    )
    convert = add("convert", 1, "round, quantize or dequantize a checkpoint")
    convert.add_argument(
        "--to",
        choices=["bfloat16", "float16", "float32", "fp8", "nvfp4"],
        default="bfloat16",
        help="fp8 and nvfp4 take the linear layers' weights, the others every float tensor "
        "(default: bfloat16)",
    )
    for option, job in ("--include", "convert only"), ("--exclude", "do not convert"):
        convert.add_argument(
            option,
            action="append",
            default=[],
            metavar="PATTERN",
            help=f"{job} the tensors or layers that match, as in '*.mlp.*'; may be repeated",
        )
    merge = add("merge", "*", "take the weighted sum of checkpoints, rounded once")
    merge.add_argument(
        "--weights", nargs="+", metavar="W", help="one for each checkpoint (default: their mean)"
    )
    for command in convert, merge:
        command.add_argument(
            "-o",
            "--output",
            required=True,
            help="a .safetensors file, a folder/, or else the same kind of thing as the input",
        )
        command.add_argument("--force", action="store_true", help="replace an existing folder")

    arguments = parser.parse_args(argv)
    if arguments.command == "merge":
        _settle_weights(merge, arguments)
    return arguments


def _settle_weights(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    words = arguments.weights or []
    if not arguments.checkpoints:
        # `--weights 0.7 0.3 a b` has taken the checkpoints too.
        half = len(words) // 2
        words, arguments.checkpoints = words[:half], words[half:]
    if not (count := len(arguments.checkpoints)):
        parser.error("name the checkpoints to merge")
    try:
        arguments.weights = [*map(float, words)] if arguments.weights else [1 / count] * count
    except ValueError:
        parser.error(f"the weights must be numbers, not {' '.join(words)}")
    if len(arguments.weights) != count:
        parser.error(f"{count} checkpoints need {count} weights, not {len(words)}")
    if not all(map(math.isfinite, arguments.weights)):
        parser.error("the weights must be finite")


@contextlib.contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Lets `kill`, Ctrl-Break and a closed terminal remove unfinished output, as Ctrl-C does."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for name in "SIGTERM", "SIGHUP", "SIGBREAK":
                number = getattr(signal, name, None)
                if number and signal.getsignal(number) is signal.SIG_DFL:
                    signal.signal(number, lambda received, _: sys.exit(128 + received))
                    stack.callback(signal.signal, number, signal.SIG_DFL)
        yield


def _run(arguments: argparse.Namespace) -> int:
    try:
        from halfops.checkpoint import _convert, _diff, _merge, _stats

        commands = {"stats": _stats, "diff": _diff, "convert": _convert, "merge": _merge}
        status: int = commands[arguments.command].run(arguments)
    except ModuleNotFoundError as error:
        if (package := str(error.name).partition(".")[0]) not in _EXTRA:
            raise
        raise CheckpointError(f"{package} is missing: pip install 'halfops[checkpoints]'") from None
    sys.stdout.flush()
    return status


def main(argv: list[str] | None = None, *, as_example: bool = False) -> int:
    """Runs the command and returns its exit status.

    With `as_example` it keeps the promises of examples/checkpoint.py: the output is one file, which
    may replace an input, `stats` lists tensors as they are stored, and what it prints has no
    further columns or lines.
    """
    arguments = _parse(argv, None if as_example else "halfops")
    arguments.as_example = as_example
    trouble = 2 if arguments.command == "diff" else 1
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _unwinding_on_signals():
            return _run(arguments)
    except CheckpointError as error:
        print(f"error: {printable(error)}", file=sys.stderr)
    except OSError as error:
        if error.errno in _BROKEN_PIPE and not error.filename:
            # The reader has gone, as `head` does. Python would flush to it again at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        else:
            file = error.filename or "standard output"
            print(printable(f"error: {file}: {reason(error)}"), file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    return trouble
