"""The safetensors package with bfloat16, and the command lines of examples/checkpoint.py."""

import importlib.util
import json
import sys
import types

import numpy as np
import pytest

import halfops
from oracles import as_float64, assert_same_values, bf16_round, peer
from processes import ROOT, output_of
from samples import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, every_value, normal

safetensors = peer("safetensors.numpy")
EXAMPLE = ROOT / "examples" / "checkpoint.py"


def load(path):
    return {name: halfops.asarray(x) for name, x in safetensors.load_file(path).items()}


def test_safetensors_needs_only_the_import(tmp_path):
    code = """
import sys, numpy as np, halfops
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

x = np.arange(1 << 16, dtype=np.uint16).view(halfops.bfloat16).reshape(256, 256)
save_file({"x": x, "swapped": x.astype(x.dtype.newbyteorder())}, "file")
with safe_open("file", framework="numpy") as file:
    assert file.get_slice("x").get_dtype() == "BF16"
    pairs = [(file.get_tensor("x"), x), (file.get_slice("x")[3:5, 7:], x[3:5, 7:])]
for loaded, saved in [*pairs, *((each, x) for each in load_file("file").values())]:
    assert (loaded.dtype, loaded.shape) == (x.dtype, saved.shape)
    assert loaded.tobytes() == saved.tobytes()
assert not {"ml_dtypes", "torch"} & sys.modules.keys()
"""
    output_of("-W", "error", "-c", code, cwd=tmp_path)


def test_files_pass_to_and_from_pytorch(tmp_path):
    theirs, x = peer("safetensors.torch"), every_value(BFLOAT16)
    safetensors.save_file({"x": x}, tmp_path / "ours")
    tensor = theirs.load_file(tmp_path / "ours")["x"]
    assert_same_values(tensor.double().numpy(), x)
    theirs.save_file({"x": tensor}, tmp_path / "theirs")
    assert load(tmp_path / "theirs")["x"].tobytes() == x.tobytes()


def test_the_documented_limits_of_safetensors(tmp_path):
    """If this fails, safetensors has improved, and docs/interop.md should say so."""
    with pytest.raises(KeyError, match="BF16"):
        safetensors.load(safetensors.save({"x": np.ones(2, BFLOAT16)}))
    for dtype in (BFLOAT16, FLOAT32):
        x = np.arange(6).astype(dtype).reshape(2, 3).T
        safetensors.save_file({"x": x, "copy": np.ascontiguousarray(x)}, tmp_path / "file")
        loaded = load(tmp_path / "file")
        assert loaded["copy"].tolist() == x.tolist() != loaded["x"].tolist()


@pytest.fixture(scope="module")
def example():
    peer("tqdm").tqdm.monitor_interval = 0  # Its thread would outlive the test.
    spec = importlib.util.spec_from_file_location("checkpoint", EXAMPLE)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def run(example, tmp_path, monkeypatch, capsys):
    """Runs the example in a folder with the checkpoints `a` and `b`, and with no network."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    for seed, name in enumerate("ab"):
        safetensors.save_file(model(seed), name, {"format": "pt"})
    return lambda command: (example.main(command.split()), *capsys.readouterr())


def model(seed):
    floats = {d.name: normal((31, 70), d, seed, mean=1) for d in (BFLOAT16, FLOAT16, FLOAT32)}
    return floats | {
        "float64": normal(5, FLOAT64, seed),
        "scalar": normal((), FLOAT32, seed),
        "empty": np.zeros((0, 3), BFLOAT16),
        "broken": np.array([np.nan, 3, -np.inf, 4 + seed], BFLOAT16),
        "bool": np.array([True, False, True]),
        "positions": np.arange(5),
    }


def test_stats(run):
    status, out, err = run("stats a")
    assert (status, err) == (0, "")
    rows = {name: rest for name, *rest in map(str.split, out.splitlines()[1:])}
    assert rows.pop("positions") == ["I64", "5", "-", "-", "-", "-"]
    assert rows.pop("bool")[0] == "BOOL"
    assert rows.pop("empty") == ["BF16", "0x3", "nan", "nan", "0.000000e+00", "0"]
    assert len(rows) == 6
    for name, row in rows.items():
        x = as_float64(model(0)[name]).ravel()
        finite = x[np.isfinite(x)]
        expected = [finite.mean(), finite.std(), np.linalg.norm(finite), x.size - finite.size]
        np.testing.assert_allclose(np.array(row[2:], float), expected, rtol=1e-5, err_msg=name)


def test_convert_over_its_own_input(run, tmp_path):
    assert run("convert a -o a") == (0, "wrote 9 tensors to a\n", "")
    converted = load("a")
    for name, x in model(0).items():
        if x.dtype.kind in "bi":
            np.testing.assert_array_equal(converted[name], x, strict=True)
        else:
            assert converted[name].dtype == BFLOAT16
            assert_same_values(converted[name], bf16_round(as_float64(x)))
    assert peer("safetensors").safe_open("a", "numpy").metadata() == {"format": "pt"}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_merge(run):
    assert run("merge a b --weights 0.75 0.25 -o c")[0] == 0
    merged, a, b = load("c"), model(0), model(1)
    assert {name: x.dtype for name, x in merged.items()} == {name: a[name].dtype for name in a}
    assert merged["positions"].tolist() == [0, 1, 2, 3, 4]
    for name in a.keys() - {"positions", "bool"}:
        exact = 0.75 * as_float64(a[name]) + 0.25 * as_float64(b[name])
        dtype = a[name].dtype
        rounded = bf16_round(exact) if dtype == BFLOAT16 else exact.astype(dtype)
        assert_same_values(merged[name], rounded)


def test_merge_with_the_weights_first(run):
    assert run("merge --weights 1.5 -0.5 a b -o c")[0] == 0
    assert load("c")["broken"][3] == 3.5


def test_a_folder_becomes_one_file(run, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "a").rename(tmp_path / "folder/model.safetensors")
    assert run("convert folder -o c") == (0, "wrote 9 tensors to c\n", "")
    assert load("c").keys() == model(0).keys()


def test_sharded_model_by_folder_and_by_name(run, tmp_path, monkeypatch):
    (folder := tmp_path / "shards").mkdir()
    for name, x in model(0).items():
        safetensors.save_file({name: x}, folder / f"model-{name}.safetensors")
    assert run("stats shards") == run("stats a")

    index = {"weight_map": {name: f"model-{name}.safetensors" for name in model(0)}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    hub = types.SimpleNamespace(snapshot_download=lambda name, **_: {"owner/model": folder}[name])
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    assert run("stats owner/model") == run("stats a")
    (folder / "model-bool.safetensors").unlink()
    assert "model-bool.safetensors is no whole" in run("stats shards")[2]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("stats truncated", "truncated is no whole safetensors file"),
        ("convert text -o b", "text is no whole safetensors file"),
        ("stats missing.safetensors", "does not exist"),
        ("stats owner/model", "could not be downloaded"),
        ("stats .", "has no .safetensors file"),
        ("convert a -o missing/b", "cannot write missing"),
        ("convert a -o .", "it is a folder"),
        ("merge a more -o b", "only one of the checkpoints has extra"),
        ("merge a reshaped -o b", "scalar has shapes () and (2,)"),
        ("merge a renumbered -o b", "positions differs"),
    ],
)
def test_an_error_is_one_line_and_changes_no_file(command, words, run, tmp_path):
    (tmp_path / "truncated").write_bytes((tmp_path / "a").read_bytes()[:-1])
    (tmp_path / "text").write_text("not a checkpoint\n")
    for file, name, length in [("more", "extra", 2), ("reshaped", "scalar", 2)]:
        safetensors.save_file(model(0) | {name: np.ones(length, FLOAT32)}, file)
    safetensors.save_file(model(0) | {"positions": np.arange(1, 6)}, "renumbered")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, out, err = run(command)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert words in err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(("error", "status"), [(OSError("disk full"), 1), (KeyboardInterrupt, 130)])
def test_a_write_that_stops_halfway_keeps_the_old_file(error, status, run, tmp_path, monkeypatch):
    def fail(descriptor):
        raise error

    monkeypatch.setattr("os.fsync", fail)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert run("convert a -o b")[0] == status
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_as_a_script(run):
    assert output_of(EXAMPLE, "stats", "a") == run("stats a")[1]
