"""Quantised and 16-bit weights, against PyTorch in float32 with the weights that the files hold."""

import copy
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import library_models
import tugline
from quantized import decode, stored_weights, with_stored_weights
from served import ask, assert_close, serve
from tugline import ConfigError
from tugline._base.native import core

IDS = torch.tensor([[5, 9, 30, 4, 17, 8], [7, 7, 41, 3, 12, 59]])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mixtral():
    config = transformers.MixtralConfig(
        num_key_value_heads=2, num_local_experts=4, **library_models.BERT_LIKE | ONE_LAYER
    )
    return transformers.MixtralForCausalLM(config)


def llama():
    """No group divides its sizes, and half of its MLP is an odd number."""
    sizes = {"hidden_size": 40, "intermediate_size": 74, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=61, num_hidden_layers=2, tie_word_embeddings=True, attention_bias=True, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.05)
    return model


ONE_LAYER = {"num_hidden_layers": 1}


def check_generation(served, reference):
    tokens = [9, 4, 30]
    stream = served.generate(list(tokens), max_new_tokens=4, end_token=[], logprobs=1)
    for index, token in enumerate(stream):
        expected = reference(input_ids=torch.tensor([tokens])).logits[0, -1].log_softmax(0)
        assert token == expected.argmax()
        assert stream.logprobs[index][0] == pytest.approx(expected.max().item(), abs=1e-5)
        tokens.append(token)
    assert len(tokens) == 7


@pytest.mark.first(3)
@pytest.mark.parametrize(
    ("build", "quantize", "pp", "mp"),
    [
        (llama, "int4", 2, 2),
        (library_models.gpt2, "int8", 1, 2),
        (mixtral, "int4", 1, 1),
        (llama, "int8", 1, 1),
        (llama, "bfloat16", 1, 2),
        (library_models.gpt2, "int4", 2, 2),
        (library_models.gpt2, "bfloat16", 1, 2),
        (mixtral, "bfloat16", 2, 1),
        (mixtral, "int8", 1, 2),
    ],
)
def test_a_quantised_model_gives_what_its_stored_weights_give(build, quantize, pp, mp, tmp_path):
    model = build().eval()
    tugline.export(model, {"input_ids": IDS}, tmp_path, quantize=quantize)
    assert not any(
        t.dim() > 1 and t.dtype == torch.float32 for t in stored_weights(tmp_path).values()
    )
    reference = with_stored_weights(model, tmp_path)
    with serve(tmp_path, pp, mp) as served:
        assert_close(ask(served, input_ids=IDS)["logits"], reference(input_ids=IDS).logits)
        check_generation(served, reference)


@pytest.mark.first(1)
@pytest.mark.parametrize(
    ("build", "dtype", "quantize", "pp", "mp"),
    [
        (llama, torch.bfloat16, None, 1, 2),
        (library_models.gpt2, torch.float16, None, 2, 1),
        (mixtral, torch.bfloat16, None, 1, 1),
        (llama, torch.bfloat16, "int4", 1, 1),
    ],
)
def test_a_16_bit_model_computes_in_float32_and_rounds_only_its_outputs(
    build, dtype, quantize, pp, mp, tmp_path
):
    model = build().to(dtype).eval()
    tugline.export(model, {"input_ids": IDS}, tmp_path, quantize=quantize)
    reference = with_stored_weights(model, tmp_path)
    with serve(tmp_path, pp, mp) as served:
        logits = ask(served, input_ids=IDS)["logits"]
        check_generation(served, reference)
    assert logits.dtype == dtype
    expected = reference(input_ids=IDS).logits
    torch.testing.assert_close(logits.float(), expected, rtol=torch.finfo(dtype).eps / 2, atol=1e-5)


class Mixed(nn.Module):
    """Only `plain` and `right` are matrices that nothing but matmuls read, and in one way."""

    def __init__(self):
        super().__init__()
        self.plain = nn.Linear(40, 40)
        self.right, self.both_ways, self.summed = (
            nn.Parameter(torch.randn(40, 40) / 6) for _ in range(3)
        )

    def forward(self, x):
        y = torch.addmm(x, self.plain(x), self.right, alpha=2) @ self.both_ways
        return y @ self.both_ways.t() @ self.summed + self.summed.sum(0)


@pytest.mark.parametrize(("dtype", "quantize"), [(torch.float32, "int4"), (torch.bfloat16, None)])
def test_weights_that_other_ops_read_stay_as_they_are(dtype, quantize, tmp_path):
    model, x = Mixed().to(dtype), torch.randn(5, 40, dtype=dtype)
    tugline.export(model, {"x": x}, tmp_path, quantize=quantize)
    changed = {name for name, t in stored_weights(tmp_path).items() if t.dtype == torch.uint8}
    assert changed == ({"plain.weight", "right"} if quantize else set())
    with serve(tmp_path) as served:
        output = ask(served, x=x)["output"]
    expected = with_stored_weights(model, tmp_path)(x.float())
    assert output.dtype == dtype
    torch.testing.assert_close(output.float(), expected, rtol=torch.finfo(dtype).eps / 2, atol=1e-4)


def round_to_nearest(groups, levels):
    """The usual symmetric rule: a group's largest weight gets the lowest level."""
    scale = groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / -levels
    return (groups / scale).round().clamp(-levels, levels - 1) * scale


@pytest.mark.parametrize("spread", ["normal", "heavy tails", "one side"])
def test_the_search_for_scales_beats_plain_rounding(spread):
    weight = torch.randn(256, 128) / 50
    weight = {"normal": weight, "heavy tails": weight**3 * 1e3, "one side": -weight.abs()}[spread]

    def error(approximation):
        return (approximation.reshape_as(weight) - weight).square().mean()

    groups = weight.view(-1, 32)
    assert error(decode(*core.quantize(weight, to_int4=True), 128)) < 0.85 * error(
        round_to_nearest(groups, 8)
    )
    assert error(decode(*core.quantize(weight, to_int4=False), 128)) < 1.1 * error(
        round_to_nearest(groups, 128)
    )


@pytest.mark.parametrize("size", [0, 1e-30, 1e-3, 1, 1e4, 1e37])
def test_weights_of_any_size_keep_their_precision(size):
    weight = torch.randn(40, 70) * size
    weight[3] = 0
    decoded = decode(*core.quantize(weight, to_int4=True), 70)
    assert (decoded.double() - weight).norm() <= 0.1 * weight.double().norm()
    assert not decoded[3].any()


def test_a_model_on_the_meta_device_gives_the_same_files(tmp_path):
    model, x = nn.Sequential(nn.Linear(40, 50), nn.Linear(50, 3)), {"input": torch.randn(2, 40)}
    save_file(model.state_dict(), tmp_path / "weights.safetensors")
    tugline.export(model, x, tmp_path / "real", quantize="int4")
    tugline.export(
        copy.deepcopy(model).to("meta"),
        x,
        tmp_path / "meta",
        weights=tmp_path / "weights.safetensors",
        quantize="int4",
    )
    weights = stored_weights(tmp_path / "real")
    torch.testing.assert_close(stored_weights(tmp_path / "meta"), weights, rtol=0, atol=0)
    # A narrow matrix stays in int8.
    assert (weights["0.weight"].dtype, weights["1.weight"].dtype) == (torch.uint8, torch.int8)


def test_what_cannot_be_quantised_is_named(tmp_path):
    model, x = nn.Linear(4, 4), {"input": torch.randn(2, 4)}
    with pytest.raises(ConfigError, match="one of int8, int4, bfloat16, not 'q4_0'"):
        tugline.export(model, x, tmp_path, quantize="q4_0")
    with pytest.warns(UserWarning, match="quantize='int8' changes nothing"):
        tugline.export(nn.LayerNorm(4), x, tmp_path, quantize="int8")
    model.weight.data[1, 1] = torch.inf
    with pytest.raises(ConfigError, match="weight holds an infinity or a NaN"):
        tugline.export(model, x, tmp_path, quantize="int8")


@pytest.fixture(scope="module")
def linear(tmp_path_factory):
    folder = tmp_path_factory.mktemp("linear")
    tugline.export(nn.Linear(40, 50), {"input": torch.randn(2, 40)}, folder, quantize="int4")
    return folder, core.from_export_file((folder / core.EXPORT_FILE_NAME).read_bytes())


INT4 = {"name": "weight", "format": "INT4"}


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ([INT4, INT4], "'weight' is listed twice"),
        ([{"name": "weight"}], "'weight' has an unknown format"),
        ([INT4 | {"name": "bias"}], "'bias' is not a matrix of floats"),
        ([INT4 | {"name": "other"}], "'other' is not one of the model's weights"),
        (
            [INT4 | {"format": "INT8"}],
            r"is uint8 \[50, 20\], and the program needs int8 \[50, 40\]",
        ),
        ([INT4 | {"is_transposed": True}], r"the program needs uint8 \[40, 25\]"),
        ([], "the program needs float32"),
    ],
)
def test_a_table_that_does_not_fit_the_weights_is_refused(linear, table, complaint, tmp_path):
    folder = shutil.copytree(linear[0], tmp_path / "copy")

    def store_and_serve():
        contents = core.to_export_file(linear[1] | {"quantized_weights": table})
        (folder / core.EXPORT_FILE_NAME).write_bytes(contents)
        serve(folder).init()

    with pytest.raises(ConfigError, match=complaint):
        store_and_serve()


def test_the_plan_counts_the_stored_width(linear):
    (stage,) = core.estimate_serving(bytes(linear[0]), 1, 1)["stages"]
    assert stage["weight_bytes"] == pytest.approx(50 * 40 * 4.5 / 8 + 50 * 4, abs=2)


@pytest.mark.parametrize(("build", "merged"), [(llama, 2), (mixtral, 1)])
@pytest.mark.first(1)
def test_a_16_bit_decoder_is_packed_and_fused_like_a_float32_one(
    build, merged, tmp_path, monkeypatch
):
    tugline.export(build().bfloat16(), {"input_ids": IDS}, tmp_path / "model")
    monkeypatch.setenv("TUGLINE_DUMP_PASSES", str(tmp_path))
    with serve(tmp_path / "model"):
        (listing,) = (file.read_text() for file in tmp_path.glob("*-merge_matmuls.txt"))
    assert listing.count("packed_matmuls") == merged
    assert listing.count("rms_norm") == 2 * merged + 1
    assert not re.search(r"\b(mm|addmm|_grouped_mm)\(", listing)
    # Only an embedding that is not tied is left unpacked.
    assert listing.count("dequantize") == (build is mixtral)
