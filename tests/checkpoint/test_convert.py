"""`halfops convert` and `halfops merge`: the values, the report and the model around them."""

import json
import re
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from checkpoints import (
    BF16,
    E4M3,
    INDEX,
    assert_same_bits,
    load,
    ml_dtypes,
    normal,
    report_of,
    save,
    save_layout,
    save_model,
    spread,
    unpack,
)
from oracles import bf16_bits, bf16_round_exact
from win32 import make_link

OTHERS = {"ids": np.arange(70), "mask": np.ones((2, 2), bool), "z": np.complex64([1j])}
LAYERS = ["attn.q_proj", "attn.k_proj", "mlp.down_proj"]


def model(dtype=BF16):
    linear = {f"{x}.weight": normal((10, 160), dtype, i, scale=3**i) for i, x in enumerate(LAYERS)}
    linear["attn.q_proj.weight"][3] = 0
    rest = ["embed_tokens.weight", "lm_head.weight", "mlp.gate.weight", "rope.table"]
    return linear | dict.fromkeys(rest, normal((4, 16), dtype)) | {"n.weight": normal(5, dtype)}


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def assert_errors(row, exact, rounded):
    exact = exact.astype(np.float64)
    error = rounded.astype(np.float64) - exact
    assert row["largest_error"] == pytest.approx(np.abs(error).max(), rel=1e-6)
    relative = np.linalg.norm(error) / np.linalg.norm(exact)
    assert row["relative_error"] == pytest.approx(relative, rel=1e-5)


@pytest.mark.parametrize("to", ["bfloat16", "float16", "float32"])
def test_floats_are_rounded_once_and_the_rest_is_copied(to, piece, run):
    floats = {f"x{i}": normal((9, 130), dtype) for i, dtype in enumerate([BF16, "f2", "f4", "f8"])}
    floats["x3"][0, 0] = 1 + 2.0**-8 + 2.0**-40  # Rounded twice, it would be a tie.
    floats |= {"scalar": normal(()), "empty": normal((0, 3)), "no columns": normal((3, 0))}
    save("in", floats | OTHERS)
    report = report_of(run, f"convert in --to {to} -o out")
    wide = {name: x.astype(np.float64) for name, x in floats.items()}
    expected = {
        name: np.asarray(bf16_bits(x)).view(BF16) if to == "bfloat16" else x.astype(to)
        for name, x in wide.items()
    }
    assert_same_bits(load("out"), expected | OTHERS)
    for name in "x0", "x1", "x2", "x3":
        assert_errors(report["tensors"][name], wide[name], expected[name])
    rows = report["tensors"]
    assert rows[report["worst"]]["relative_error"] == max(
        x["relative_error"] for x in rows.values()
    )


def test_reports_the_worst_error_and_overflow(run):
    save("in", {"a": np.float32([1e5, -7e4, np.inf, np.nan, 2049]), "b": np.float32([1, 2])})
    status, out, err = run("convert in --to float16 -o out")
    assert (status, err) == (0, "warning: 2 values of a overflowed float16, and are infinite\n")
    assert out.splitlines() == [
        "wrote 2 tensors to out",
        "worst relative error: 4.880e-04 in a",
        "largest error: 1.000e+00 in a",
    ]
    assert report_of(run, "convert in --to float16 -o out")["overflow"] == 2
    assert "every value is exact" in run("convert in --to float32 -o out")[1]


@pytest.mark.parametrize("dtype", [BF16, np.float64])
def test_fp8_has_a_scale_for_each_row(dtype, piece, run):
    save("in", expected := model(dtype))
    report = report_of(run, "convert in --to fp8 -o out")
    for name in (f"{layer}.weight" for layer in LAYERS):
        x = expected[name].astype(np.float32)
        scales = np.abs(x).max(axis=1, keepdims=True) / np.float32(448)
        expected[name] = (x / np.where(scales, scales, 1)).clip(-448, 448).astype(E4M3)
        expected[f"{name}_scale"] = scales
        assert_errors(report["tensors"][name], x, expected[name].astype(np.float32) * scales)
    assert_same_bits(load("out"), expected)


def test_nvfp4_shares_a_global_scale_among_joined_layers(piece, run):
    save("in", tensors := model())
    report = report_of(run, "convert in --to nvfp4 -o out")
    written = load("out")
    q, k, down = (np.abs(tensors[f"{x}.weight"].astype(np.float32)).max() for x in LAYERS)
    for layer, largest in zip(LAYERS, [max(q, k), max(q, k), down], strict=True):
        x, unit = tensors.pop(name := f"{layer}.weight").astype(np.float32), largest / 2688
        scales = (np.abs(x).reshape(10, 10, 16).max(axis=2) / 6 / unit).astype(E4M3)
        steps = spread(scales, (1, 16), x.shape) * unit
        elements = (x / np.where(steps, steps, 1)).astype(ml_dtypes.float4_e2m1fn).astype("f4")
        assert unpack(written.pop(f"{name}_packed")).tobytes() == elements.tobytes()
        tensors |= {f"{name}_scale": scales, f"{name}_global_scale": 1 / np.float32([unit])}
        assert_errors(report["tensors"][name], x, elements * steps)
    assert_same_bits(written, tensors)


@pytest.mark.parametrize("to", ["fp8", "nvfp4"])
@pytest.mark.parametrize("value", [0, 1e-38, 3e38])
def test_extreme_weights_come_back(to, value, run):
    save("in", {"a.weight": np.full((2, 16), value, np.float32)})
    assert run(f"convert in --to {to} -o q")[0] == run("convert q --to float32 -o out")[0] == 0
    np.testing.assert_allclose(load("out")["a.weight"], value, rtol=1e-6, atol=1e-38)


@pytest.mark.parametrize(
    ("options", "layers"),
    [
        ("", LAYERS),
        ("--exclude attn", ["mlp.down_proj"]),
        ("--exclude *.k_proj --exclude mlp.down_proj.weight", ["attn.q_proj"]),
        ("--include *_proj --include lm_head --exclude attn.*", ["mlp.down_proj", "lm_head"]),
        ("--include *", [*LAYERS, "lm_head", "mlp.gate"]),
    ],
)
def test_which_layers_are_quantized(options, layers, run):
    save_model("in", model(), config={})
    assert run(f"convert in --to fp8 {options} -o out")[0] == 0
    assert {name for name, x in load("out").items() if x.dtype == E4M3} == {
        f"{layer}.weight" for layer in layers
    }
    matrices = {*LAYERS, "lm_head", "mlp.gate", "embed_tokens"}
    assert matrices - set(config_of("out")["quantization_config"]["ignore"]) == set(layers)


def test_excluded_tensors_keep_their_dtype(run):
    save("in", {"a": normal(3), "router.bias": normal(3)})
    assert run("convert in --exclude router -o out")[0] == 0
    assert_same_bits(load("out"), {"a": normal(3, BF16), "router.bias": normal(3)})


def test_rows_that_nvfp4_cannot_take_stay_as_they_are(run):
    save_model("in", {"a.weight": normal((2, 24)), "b.weight": normal((2, 32))}, config={})
    assert "stay unquantized" in run("convert in --to nvfp4 -o out")[2]
    assert load("out")["a.weight"].dtype == np.float32
    assert "a" in config_of("out")["quantization_config"]["ignore"]


@pytest.mark.parametrize(
    ("tensors", "options", "words"),
    [
        (model(), "--exclude atn", "--exclude atn matches no tensor of in"),
        (model(), "--include embed_tokens", "matches no linear layer's weight"),
        ({"bias": normal(3)}, "", "no linear layer's weight to quantize"),
        ({"a.weight": np.float32([[1, np.nan]])}, "", "holds NaN or infinity"),
        ({"a.weight": normal((2, 2)), "a.weight_scale": normal(1)}, "", "already has"),
    ],
)
def test_what_cannot_be_quantized(tensors, options, words, run, tmp_path):
    save("in", tensors)
    status, _, err = run(f"convert in --to fp8 {options} -o out")
    assert (status, words in err) == (1, True), err
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize("config", [{"model_type": "gpt2"}, {"decoder": {"model_type": "gpt2"}}])
def test_conv1d_layers_are_not_taken_for_linear_ones(config, run):
    save_model("in", {"h.0.attn.c_attn.weight": normal((4, 16))}, config=config)
    assert "Conv1D" in run("convert in --to fp8 -o out")[2]


def test_embeddings_of_other_names_are_not_quantized(run):
    layers = ["a", "attn.global_relative_attention_bias", "vq.codebook", "decoder.mask_tokens"]
    save("in", {f"{layer}.weight": normal((4, 16)) for layer in layers})
    assert run("convert in --to fp8 -o out")[0] == 0
    assert [name for name, x in load("out").items() if x.dtype == E4M3] == ["a.weight"]


@pytest.mark.parametrize("excluded", ["vision_tower", "language_model"])
def test_excluded_layers_are_known_after_transformers_renames_them(excluded, run):
    renamed = {
        "vision_tower.vision_model.encoder.layers.0.q": "model.vision_tower.encoder.layers.0.q",
        "language_model.model.layers.0.q": "model.language_model.layers.0.q",
    }
    save_model("in", {f"{layer}.weight": normal((4, 16)) for layer in renamed}, config={})
    assert run(f"convert in --to fp8 --exclude {excluded} -o out")[0] == 0
    pattern = config_of("out")["quantization_config"]["ignore"][-1].removeprefix("re:")
    for old, new in renamed.items():
        assert bool(re.match(pattern, old)) == bool(re.match(pattern, new)) == (excluded in old)


def test_a_quantized_folder_without_a_config_gets_a_warning(run):
    save_model("adapter", {"q.lora_A.weight": normal((4, 16))})
    save_model("model", {"q.weight": normal((4, 16))}, config={})
    assert "adapter brings no config.json" in run("convert adapter --to fp8 -o a")[2]
    assert run("convert model --to fp8 -o b")[2] == ""


def test_one_quantization_becomes_another(run):
    x = save_layout("in", "nvfp4")["a.weight"]
    save("plain", {"a.weight": x})
    assert run("convert in --to fp8 -o out")[0] == run("convert plain --to fp8 -o wanted")[0] == 0
    assert_same_bits(load("out"), load("wanted"))
    assert config_of("out")["quantization_config"]["format"] == "float-quantized"


def test_a_linked_file_is_copied(run):
    Path("blob").write_text("linked")
    make_link(save_model("in", OTHERS) / "vocab.txt", Path("../blob"))
    assert run("convert in -o out")[0] == 0
    assert (Path("out/vocab.txt").read_text(), Path("out/vocab.txt").is_symlink()) == ("linked", 0)


@pytest.mark.parametrize("index", [True, False])
def test_a_folder_becomes_a_whole_model(index, run):
    inner = {"dtype": "bfloat16", "quantization_config": {"quant_method": "fp8"}}
    config = {"torch_dtype": "bfloat16", "name": "é", "text_config": inner}
    shards = [{"a.weight": normal((3, 4), E4M3)}, {"a.weight_scale_inv": normal(1)}, OTHERS]
    folder = save_model("in", *shards, config=config, index=index)
    for name in (
        "tokenizer.json",
        "2_Dense/model.safetensors",
        "onnx/model.onnx",
        "pytorch_model.bin",
    ):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    (folder / "hf_quant_config.json").write_text("{}")

    report = report_of(run, "convert in --to float16 -o out")
    assert report["left_out"] == ["hf_quant_config.json", "onnx", "pytorch_model.bin"]
    first, last = (f"model-0000{i}-of-00003.safetensors" for i in (1, 3))
    copied = {"tokenizer.json", "2_Dense"}
    assert {path.name for path in Path("out").iterdir()} == {
        first,
        last,
        INDEX,
        "config.json",
    } | copied
    assert Path("out/2_Dense/model.safetensors").read_text() == "2_Dense/model.safetensors"
    assert config_of("out") == config | {
        "torch_dtype": "float16",
        "text_config": {"dtype": "float16"},
    }
    assert json.loads(Path("out", INDEX).read_text()) == {
        "metadata": {"total_size": sum(x.nbytes for x in load("out").values())},
        "weight_map": {"a.weight": first} | dict.fromkeys(OTHERS, last),
    }


def test_the_kind_of_output_follows_its_name_or_the_input(run):
    save_model("folder", {"a": normal(3)}, {"b": normal(3)})
    save("file", {"a": normal(3)})
    for line in "folder -o 1", "folder -o 2.safetensors", "file -o 3", "file -o 4/":
        assert run(f"convert {line}")[0] == 0
    assert [Path(x).is_dir() for x in ("1", "2.safetensors", "3", "4")] == [1, 0, 0, 1]
    assert [path.name for path in Path("4").iterdir()] == ["model.safetensors"]


@pytest.mark.parametrize("count", [1, 3, 40])
def test_a_merge_is_rounded_once(count, piece, run):
    models = [{"x": normal((3, 70), BF16, seed)} | OTHERS for seed in range(count)]
    for i, each in enumerate(models):
        save(f"m{i}", each)
    weights = [(i % 5 - 1.25) / 8 for i in range(count)]
    names = " ".join(f"m{i}" for i in range(count))
    assert run(f"merge {names} --weights {' '.join(map(str, weights))} -o out")[0] == 0
    terms = np.stack([each["x"].astype(np.float64).ravel() for each in models], axis=1)
    exact = [sum(map(Fraction, row * weights)) for row in terms]
    expected = np.array([*map(bf16_round_exact, exact)]).astype(BF16).reshape(3, 70)
    assert_same_bits(load("out"), {"x": expected} | OTHERS)


def test_a_merge_is_the_mean_by_default_and_widens_mixed_dtypes(run):
    for name, value, dtype in ("a", 3, BF16), ("b", 6, np.float16), ("c", 12, BF16):
        save_model(name, {"x": np.full(2, value, dtype)}, config={"dtype": "bfloat16"})
    assert run("merge a b c -o out")[0] == 0
    assert_same_bits(load("out"), {"x": np.float32([7, 7])})
    assert config_of("out") == {"dtype": "float32"}


def test_a_merge_reports_overflow(run):
    save("a", {"x": np.float16([6e4, np.inf, 1])})
    assert "1 values of x overflowed" in run("merge a a --weights 1 1 -o out")[2]


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"x": normal(3), "n": np.arange(2)}, "x has shapes (2,) and (3,), in a and b"),
        ({"x": normal(2)}, "has n: b lacks it"),
        ({"x": normal(2), "n": np.arange(1, 3)}, "n differs in a and b"),
        ({"x": normal(2), "n": normal(2)}, "n differs in a and b"),
    ],
)
def test_only_like_checkpoints_merge(other, words, run):
    save("a", {"x": normal(2), "n": np.arange(2)})
    save("b", other)
    status, _, err = run("merge a a b -o out")
    assert (status, words in err, Path("out").exists()) == (1, True, False), err
