"""Finding the input, bad files, and output that is whole or absent."""

import errno
import fnmatch
import json
import os
import shutil
import signal
import sys
import types
from pathlib import Path

import pytest

from checkpoints import BF16, INDEX, contents, load, normal, report_of, save, save_model
from halfops.checkpoint import _tensors
from oracles import peer
from processes import output_of
from win32 import make_link

FIRST, SECOND = (f"model-0000{i}-of-00002.safetensors" for i in (1, 2))
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"


@pytest.fixture
def model(run):
    folder = save_model("in", {"a": normal(300)}, {"b": normal(300)}, config={"dtype": "float32"})
    (folder / "tokenizer.json").write_text("{}")
    return folder


def index_of(**places):
    return json.dumps({"weight_map": places}).encode()


def assert_refused(run, line, words):
    before = contents(".")
    status, out, err = run(line)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert words in err
    assert contents(".") == before


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        (SECOND, slice(-1), "is no whole safetensors file: it is truncated"),
        (SECOND, slice(20), "is no whole safetensors file: it is truncated"),
        (SECOND, b"", "is no whole safetensors file: it is empty"),
        (SECOND, None, "is no whole safetensors file: it is missing"),
        (SECOND, b"GGUF" + bytes(60), "is no whole safetensors file: it is a GGUF file"),
        (SECOND, b"<!DOCTYPE html>", "is no whole safetensors file"),
        (SECOND, POINTER, "is a Git LFS pointer"),
        ("tokenizer.json", POINTER, "is a Git LFS pointer"),
        ("config.json", b'{"a": 1,}', "is not valid JSON"),
        ("config.json", b'{"a": "\xe9"}', "is not valid JSON"),
        ("config.json", b"[]", "holds no JSON object"),
        (INDEX, b"{}", "is no index of shards"),
        (INDEX, index_of(a=1), "is no index of shards"),
        (INDEX, index_of(a="../in/" + FIRST), "names the shard ../in/"),
        (INDEX, index_of(a="/in/" + FIRST), "names the shard /in/"),
        (INDEX, index_of(a="..\\" + FIRST), "names the shard ..\\"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(file, content, words, model, run):
    if content is None:
        (model / file).unlink()
    else:
        whole = (model / file).read_bytes()
        (model / file).write_bytes(whole[content] if isinstance(content, slice) else content)
    assert_refused(run, "convert in -o out", f"{model / file} {words}")


def test_shards_that_do_not_add_up(model, run):
    (model / INDEX).write_bytes(index_of(a=FIRST, b=SECOND, c=SECOND))
    assert_refused(run, "stats in", f"{SECOND} lacks c")
    (model / INDEX).unlink()
    shutil.copy(model / FIRST, model / SECOND)
    assert_refused(run, "stats in", f"has a in more than one file: {FIRST} and {SECOND}")
    (model / SECOND).unlink()
    assert_refused(run, "stats in", f"{SECOND} is no whole safetensors file: it is missing")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(encoding, model, run):
    assert run("convert in -o clean")[0] == 0
    for file in model / INDEX, model / "config.json":
        text = json.dumps(json.loads(file.read_text()), indent=4)
        file.write_text(text, encoding, newline="\r\n")
    assert run("convert in -o out")[0] == 0
    assert sorted(contents("out").values()) == sorted(contents("clean").values())


def test_an_index_beside_a_whole_model_gets_a_warning(model, run):
    status, out, err = run("stats in")
    assert (status, err) == (0, "")
    save(model / "model.safetensors", {"newer": normal(3)})
    assert run("stats in")[:2] == (0, out)
    assert "transformers reads model.safetensors instead" in run("stats in")[2]


def test_the_hidden_files_of_macos_are_no_shards(model, run):
    (model / INDEX).unlink()
    (model / f"._{FIRST}").write_bytes(b"\0\5\26\7")
    assert [*report_of(run, "stats in")["tensors"]] == ["a", "b"]


def test_a_model_by_name_is_fetched_as_far_as_needed(model, run, monkeypatch):
    (model / FIRST).rename(model / "first.safetensors")
    (model / INDEX).write_bytes(index_of(a="first.safetensors", b=SECOND))
    (model / "pytorch_model.bin").write_bytes(b"large")
    (cache := Path("cache")).mkdir()

    def download(name, allow_patterns):
        for file in {"owner/model": model}[name].iterdir():
            if any(fnmatch.fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, cache)
        return str(cache)

    hub = types.SimpleNamespace(snapshot_download=download)
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    assert run("stats owner/model") == run("stats in")
    assert not (cache / "tokenizer.json").exists()
    assert run("convert owner/model -o out")[0] == 0
    assert (Path("out/tokenizer.json").exists(), (cache / "pytorch_model.bin").exists()) == (1, 0)
    assert_refused(run, "stats owner/other", "owner/other is no file, and could not be downloaded")
    assert_refused(run, "stats some/deeper/folder", "some/deeper/folder does not exist")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("convert in -o in --force", "would overwrite the input in"),
        ("convert in -o link --force", "would overwrite the input in"),
        (f"convert in -o in/{FIRST}", "would overwrite the input in"),
        (f"convert in/{FIRST} -o in --force", "would overwrite the input"),
        ("convert in -o in/2_Dense --force", "would overwrite the input in"),
        ("convert in -o loop", "it is a link that leads to itself"),
        ("convert file -o ./file", "would overwrite the input file"),
        ("merge file other -o other", "would overwrite the input other"),
        ("convert in -o old", "it exists; --force replaces it"),
        ("convert in -o documents --force", "it holds other things than a model"),
        ("convert in -o file --force", "it is a file"),
        ("convert in -o missing/out", "there is no folder missing"),
    ],
)
def test_what_is_never_overwritten(line, words, model, run):
    for name in "file", "other":
        save(name, {"a": normal(3)})
    save_model("old", {"a": normal(3)})
    for name, target in ("link", "in"), ("loop", "loop"):
        if name in line.split():
            make_link(name, target)
    save_model("in/2_Dense", {"a": normal(3)})
    Path("documents").mkdir()
    Path("documents/thesis.txt").write_text("mine")
    assert_refused(run, line, words)


def test_what_is_replaced(model, run):
    save_model("old", {"stale": normal(3)})
    save("old.safetensors", {"stale": normal(3)})
    Path("empty").mkdir()
    for output in "old --force", "old.safetensors", "empty", "in/inside", "in/inside --force":
        assert run(f"convert in -o {output}")[0] == 0
        assert {name: x.dtype for name, x in load(output.split()[0]).items()} == {
            "a": BF16,
            "b": BF16,
        }
    assert sorted(os.listdir()) == ["empty", "in", "old", "old.safetensors"]
    assert Path("old").stat().st_mode == model.stat().st_mode
    assert Path("old.safetensors").stat().st_mode == (model / INDEX).stat().st_mode


@pytest.mark.parametrize("output", ["new", "old --force", "old.safetensors"])
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_leaves_no_half_model(name, output, model, run, monkeypatch):
    save_model("old", {"stale": normal(3)})
    save("old.safetensors", {"stale": normal(3)})
    before, number = contents("."), getattr(signal, name)
    read = _tensors.Stored.raw

    def read_until_the_second(tensor, piece):
        if tensor.name == "b":
            signal.raise_signal(number)
        return read(tensor, piece)

    monkeypatch.setattr(_tensors.Stored, "raw", read_until_the_second)
    # A job that a shell starts in the background ignores Ctrl-C.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        status = run(f"convert in -o {output}")[0]
    except SystemExit as stop:
        status = stop.code
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (status, contents(".")) == (128 + number, before)


def test_a_full_disk_leaves_no_half_model(model, run, monkeypatch):
    resource = peer("resource")
    save_model("old", {"stale": normal(3)})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        assert_refused(run, "convert in -o old --force", f"old: {os.strerror(errno.EFBIG)}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(total=999, free=100))
    assert_refused(run, "convert in -o new", "it needs 1,200 bytes, and the disk has 100 free")


def test_the_old_model_comes_back_if_the_new_cannot_take_its_place(model, run, monkeypatch):
    save_model("old", {"stale": normal(3)})
    rename = os.replace

    def replace(source, target):
        if source.name == "new":
            raise OSError("no rename")
        rename(source, target)

    monkeypatch.setattr(os, "replace", replace)
    assert_refused(run, "convert in -o old --force", "cannot write old: no rename")


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_a_tensor_and_pytorch_is_not_needed(run):
    """One row of 160 MiB, in a sparse file."""
    size = 160 << 20
    entry = {"dtype": "F32", "shape": [1, size // 4], "data_offsets": [0, size]}
    header = json.dumps({"a.weight": entry}).encode().ljust(248)
    Path("in").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate("in", 256 + size)
    code = """
import re, sys
from halfops.checkpoint._command import main
for line in "convert in --to fp8 -o a", "convert a --to nvfp4 -o b", "merge in b -o c", "diff a c":
    assert main(line.split()) == 0
assert main(["stats", "in"]) == 0 and "torch" not in sys.modules
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    assert int(output_of("-c", code).split()[-1]) << 10 < size
