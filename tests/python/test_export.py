"""An exported folder, read back with nothing of the model, computes what PyTorch computes."""

import collections
import dataclasses
import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import tugline
from tugline._base.native import core
from tugline._serve.export import check as export_check
from tugline._serve.export import generation

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TINY = {
    "vocab_size": 50,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "intermediate_size": 32,
    "max_position_embeddings": 32,
    # Large, so that a wrong mask or position shows.
    "initializer_range": 0.3,
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Folder:
    def __init__(self, path):
        self.model = core.from_export_file((path / "program.pb").read_bytes())
        self.weights = {}
        for name in self.model["weight_files"]:
            self.weights |= load_file(path / name)

    def sizes(self, side):
        return {
            spec["name"]: [next(iter(size.values()), None) for size in spec["sizes"]]
            for spec in self.model[side]
        }

    def variant_for(self, inputs):
        free = {}
        for name, sizes in self.sizes("inputs").items():
            for wanted, size in zip(sizes, inputs[name].shape, strict=True):
                assert size == (free.setdefault(wanted, size) if type(wanted) is str else wanted)
        for variant in self.model["variants"]:
            ranges = variant["ranges"]
            if all(r["least"] <= free[r["free"]] <= r.get("most", 2**62) for r in ranges):
                return variant
        return None

    def run(self, **inputs):
        feeds = [inputs[name] for name in self.sizes("inputs")]
        outputs = core.run_forward(self.variant_for(inputs)["program"], self.weights, feeds)
        return dict(zip(self.sizes("outputs"), outputs, strict=True))


def exported(model, inputs, path, **options):
    tugline.export(model, inputs, path, **options)
    return Folder(path)


def function(fn, path, **inputs):
    return exported(nn.Module(), inputs, path, fn=lambda _, **given: fn(**given))


def gpt2(**options):
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **TINY, **options)
    return transformers.GPT2LMHeadModel(config)


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_key_value_heads=2, **TINY))


def bert():
    return transformers.BertModel(transformers.BertConfig(attn_implementation="eager", **TINY))


def padded(batch, length):
    lengths = torch.randint(1, length + 1, (batch, 1))
    mask = (torch.arange(length) < lengths).long()
    return {"input_ids": torch.randint(50, (batch, length)), "attention_mask": mask}


@pytest.mark.parametrize(
    ("build", "shape", "most"), [(gpt2, (1, 1), 32), (llama, (4, 4), None), (bert, (2, 6), 32)]
)
def test_a_transformer_serves_other_sizes_and_padding(build, shape, most, tmp_path):
    model, ids = build(), torch.randint(50, shape)
    folder = exported(model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, tmp_path)

    assert model.training
    assert list(folder.sizes("inputs").values()) == [["batch", "sequence"]] * 2
    assert next(iter(folder.sizes("outputs").values()))[:2] == ["batch", "sequence"]
    assert [r.get("most") for r in folder.model["variants"][-1]["ranges"]] == [most] * bool(most)
    contents = (tmp_path / "program.pb").read_bytes()
    assert b"modeling_" in contents
    assert b"site-packages" not in contents
    model.eval()
    for sizes in [(1, 1), (1, 9), (6, 1), (7, 7), (2, 32)]:
        inputs = padded(*sizes)
        expected = {k: v for k, v in model(**inputs).items() if torch.is_tensor(v)}
        torch.testing.assert_close(folder.run(**inputs), expected, rtol=1e-4, atol=1e-4)

    decoders = [(d["is_paged"], d["max_length"]) for d in folder.model["decoders"]]
    assert decoders == [(True, most or 0)] * (build is not bert)


def check_decoder(decoder, weights, model):
    program, tokens = decoder["program"], torch.randint(50, (1, 32))
    cache = [
        torch.zeros(program["variables"][feed]["sizes"]).narrow(dim, 0, 0)
        for feed, dim in zip(program["feeds"][2:], decoder["growing_dims"], strict=True)
    ]
    expected, past = model(tokens).logits, 0
    for new in (9, 1, 1, 20, 1):
        feeds = [tokens[:, :past], tokens[:, past : past + new], *cache]
        logits, *cache = core.run_forward(program, weights, feeds)
        past += new
        torch.testing.assert_close(logits, expected[:, past - 1], rtol=1e-4, atol=1e-4)
    measured = [op["arguments"][0] for op in program["ops"] if op["type"] == "tugline::size"]
    assert [each["variable"] for each in measured] == program["feeds"][:2]


class Forgetful(nn.Module):
    """Its cache drops the earlier tokens."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(50, 50)

    def forward(self, ids, cache=None):
        sums = self.words(ids).cumsum(1)
        return sums, sums[:, -1]


def test_a_cache_that_gives_other_logits_is_not_used(tmp_path):
    with pytest.warns(UserWarning, match="without a key-value cache.*not the model's"):
        folder = exported(Forgetful(), {"ids": torch.randint(50, (2, 4))}, tmp_path)

    assert not folder.model.get("decoders")


def test_a_meta_model_is_read_from_its_files_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(export_check, "_PART_BYTES", 2000)
    monkeypatch.setattr(generation, "paged_decoder_of", lambda *_: None)
    model = gpt2().eval()
    state = {k: v for k, v in model.state_dict().items() if k != "lm_head.weight"}
    save_file(state, tmp_path / "model.safetensors")
    with torch.device("meta"):
        empty = gpt2()
    folder = exported(empty, {"input_ids": torch.randint(50, (2, 4))}, tmp_path, weights=tmp_path)

    assert all(parameter.is_meta for parameter in empty.parameters())
    torch.testing.assert_close(folder.weights, state, rtol=0, atol=0)
    ids = torch.randint(50, (1, 11))
    actual = folder.run(input_ids=ids)["logits"]
    torch.testing.assert_close(actual, model(ids).logits, rtol=1e-4, atol=1e-4)
    check_decoder(folder.model["decoders"][0], folder.weights, model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_batch_norm_uses_its_statistics_and_an_image_keeps_its_size(dtype, tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(64, 2))
    model(torch.randn(8, 3, 6, 6))
    model.to(dtype, memory_format=torch.channels_last)[0].eval()
    folder = exported(model, {"input": torch.randn(1, 3, 6, 6, dtype=dtype)}, tmp_path)

    assert [module.training for module in model] == [False, True, True, True]
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert folder.sizes("inputs") == {"input": ["batch", 3, 6, 6]}
    assert "1.num_batches_tracked" not in folder.weights
    x = torch.randn(5, 3, 6, 6, dtype=dtype)
    rounding = 16 * torch.finfo(dtype).eps
    actual = folder.run(input=x)["output"]
    torch.testing.assert_close(actual, model.eval()(x), rtol=rounding, atol=rounding)


def test_torchs_encoder_takes_a_padding_mask(tmp_path):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    example = {"src": torch.randn(2, 4, 8), "src_key_padding_mask": torch.zeros(2, 4).bool()}
    folder = exported(model, example, tmp_path)

    for shape in [(1, 1), (3, 9)]:
        mask = padded(*shape)["attention_mask"] == 0
        inputs = {"src": torch.randn(*shape, 8), "src_key_padding_mask": mask}
        torch.testing.assert_close(folder.run(**inputs)["output"], model(**inputs))


@pytest.mark.parametrize("offsets", [[0, 1, 1], [0, 3], [0]])
def test_values_and_offsets_have_sizes_of_their_own(offsets, tmp_path):
    model = nn.EmbeddingBag(10, 4, mode="mean")
    example = {"input": torch.tensor([4, 2, 7]).int(), "offsets": torch.tensor(offsets).int()}
    folder = exported(model, example, tmp_path)

    assert folder.sizes("inputs") == {"input": ["input.0"], "offsets": ["batch"]}
    assert folder.sizes("outputs") == {"output": ["batch", 4]}
    for count, starts in [(9, [0, 2, 2, 8]), (1, [0]), (1, [0, 1])]:
        inputs = {"input": torch.arange(count).int(), "offsets": torch.tensor(starts).int()}
        torch.testing.assert_close(folder.run(**inputs)["output"], model(**inputs))


def test_offsets_with_an_end_go_with_the_rows_of_another_input(tmp_path):
    def fn(bags, values, offsets, dense):
        return bags(values, offsets) + dense

    def inputs(offsets):
        dense = torch.randn(len(offsets) - 1, 4)
        return {
            "values": torch.arange(offsets[-1]),
            "offsets": torch.tensor(offsets),
            "dense": dense,
        }

    model = nn.EmbeddingBag(10, 4, include_last_offset=True)
    folder = exported(model, inputs([0, 2, 5]), tmp_path, fn=fn)

    for given in map(inputs, ([0, 1], [0, 4], [0, 0, 1], [0, 3, 3, 4, 6, 9])):
        torch.testing.assert_close(folder.run(**given)["output"], fn(model, **given))


def test_ids_that_look_like_offsets_keep_the_batch_free(tmp_path):
    example = {"x": torch.randn(4, 3), "task": torch.tensor([0, 0, 1, 1])}
    folder = exported(nn.Embedding(2, 3), example, tmp_path, fn=lambda m, x, task: x + m(task))

    assert folder.sizes("inputs") == {"x": ["batch", 3], "task": ["batch"]}


def test_outputs_keep_their_names(tmp_path):
    pair = collections.namedtuple("pair", "low high")
    result = dataclasses.make_dataclass("result", ["same", "pair", "rest"])
    scale = torch.tensor([2.0, 3.0])

    def fn(_, batch):
        x = batch["x"].mul_(batch["factor"])
        return result(x, pair(x * scale, None), [object(), {"scale": scale, "again": x}])

    x = torch.ones(3, 2, dtype=torch.int8)
    folder = exported(nn.Module(), {"x": x, "factor": 5}, tmp_path, fn=fn)

    expected = {"same": 5 * x, "pair.low": 5 * x * scale, "rest.1.scale": scale}
    torch.testing.assert_close(folder.run(x=x), expected | {"rest.1.again": 5 * x})
    assert x.eq(1).all()


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x - x.mean(0) if x.shape[0] > 1 else x + 1,
        lambda x: x.cumsum(1) if x.shape[1] > 1 and x.shape[0] > 1 else -x,
        lambda x: x * 2 if x.shape[1] > 8 else x * 3,
        lambda x: x.squeeze().sum(-1),
        lambda x: x[:, :8] * x.shape[1] ** -0.5,
        lambda x: x[x > 0].sum(),
        lambda x: torch.cond(
            x.sum() > 0, lambda y: y + 1 if y.shape[0] > 1 else y + 2, lambda y: -y, (x,)
        ),
    ],
)
def test_code_that_looks_at_sizes_is_right_at_each(fn, tmp_path):
    folder = function(fn, tmp_path, x=torch.randn(4, 6))

    for shape in [(1, 1), (1, 4), (4, 1), (1, 20), (2, 2), (9, 8), (9, 9)]:
        x = torch.randn(shape)
        torch.testing.assert_close(folder.run(x=x)["output"], fn(x))


def test_lengths_that_are_equal_by_chance_stay_apart(tmp_path):
    a, b = torch.randn(2, 4, 6), torch.randn(2, 4, 6)
    folder = function(lambda a, b: a @ b.mT, tmp_path, a=a, b=b)

    assert folder.sizes("outputs") == {"output": ["batch", "sequence", "b.1"]}


def test_a_size_that_python_takes_stays_fixed_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="dimension 1 of x stays 6.*plain number"):
        folder = function(lambda x: sum(x.unbind(1)), tmp_path, x=torch.randn(4, 6))

    assert folder.sizes("inputs") == {"x": ["batch", 6]}


def test_a_size_that_is_wrong_when_free_stays_fixed_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="dimension 0 of x stays 4.*differs from PyTorch's"):
        folder = function(lambda x: x + isinstance(x.shape[0], int), tmp_path, x=torch.randn(4, 6))

    assert folder.sizes("inputs") == {"x": [4, "sequence"]}


def test_other_conditions_on_sizes_and_values_are_guarded(tmp_path):
    def fn(x):
        return x * (2 if x.shape[0] % 2 == 0 else 3) * (5 if x.min() > 0 else 7)

    with pytest.warns(UserWarning, match="another path|serves only sizes") as caught:
        folder = function(fn, tmp_path, x=torch.ones(4))

    assert len(caught) == 2
    assert folder.run(x=torch.ones(6))["output"].tolist() == [10] * 6
    with pytest.raises(tugline.Error, match=r"exported for sizes with .*batch, 2"):
        folder.run(x=torch.ones(7))
    with pytest.raises(tugline.Error, match=r"other values.* at test_export.py:\d+"):
        folder.run(x=-torch.ones(4))
    assert str(Path(__file__).parent).encode() not in (tmp_path / "program.pb").read_bytes()


class Counts(nn.Module):
    def __init__(self, rebinds):
        super().__init__()
        self.rebinds = rebinds
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls = self.calls + 1 if self.rebinds else self.calls.add_(1)
        return x * self.calls


@pytest.mark.parametrize("rebinds", [False, True])
def test_a_model_that_changes_state_is_refused_and_left_as_it_was(rebinds, tmp_path):
    model = Counts(rebinds)
    with pytest.raises(tugline.CaptureError, match=r"(?s)test_export.py.*changes calls in eval"):
        tugline.export(model, {"x": torch.ones(2)}, tmp_path / "model")

    assert model.calls == 0
    assert not (tmp_path / "model").exists()


class Scratch(nn.Module):
    def __init__(self, reads_first):
        super().__init__()
        self.reads_first = reads_first
        self.register_buffer("last", torch.zeros(2))

    def forward(self, x):
        self.last.copy_(x.sum(0) + self.last if self.reads_first else x.sum(0))
        return x * self.last


def test_a_buffer_may_be_overwritten_only_before_it_is_read(tmp_path):
    model, x = Scratch(reads_first=False), torch.randn(5, 2)
    folder = exported(model, {"x": torch.ones(3, 2)}, tmp_path)

    assert not model.last.any()
    torch.testing.assert_close(folder.run(x=x)["output"], x * x.sum(0))
    with pytest.raises(tugline.CaptureError, match="changes last in eval"):
        tugline.export(Scratch(reads_first=True), {"x": x}, tmp_path)


class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.numpy() * 2)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: ThroughNumpy.apply(x), "Python"),
        (lambda x: x + torch.randn_like(x), "random numbers"),
        (lambda x: "text", "no tensor"),
        (lambda x: x @ torch.ones(5), "test_export.py"),
    ],
)
def test_what_cannot_be_served_is_refused(fn, message, tmp_path):
    with pytest.raises(tugline.CaptureError, match=message):
        function(fn, tmp_path, x=torch.ones(2))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((torch.ones(2),), "must be a dict"),
        ({"input": 3}, "no tensor"),
        ({"input": [torch.ones(2)]}, "would be baked in"),
        ({"input": torch.ones(0, 2)}, "is empty"),
    ],
)
def test_bad_inputs_are_refused(inputs, message, tmp_path):
    with pytest.raises(tugline.ConfigError, match=message):
        tugline.export(nn.Linear(2, 2), inputs, tmp_path)


def test_the_folder_holds_a_whole_model_at_every_moment(tmp_path, monkeypatch):
    old, new, x = nn.Linear(2, 3), nn.Linear(2, 4), torch.randn(5, 2)
    (tmp_path / "mine.safetensors").write_text("mine")
    tugline.export(old, {"input": x}, tmp_path)
    before, seen = sorted(tmp_path.iterdir()), []

    def fail(path):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("tugline._storage.folder.sync", fail)
    with pytest.raises(tugline.CheckpointError, match="No space"):
        tugline.export(new, {"input": x}, tmp_path)
    assert sorted(tmp_path.iterdir()) == before

    monkeypatch.setattr("tugline._storage.folder.sync", lambda _: seen.append(Folder(tmp_path)))
    folder = exported(new, {"input": x}, tmp_path)
    outputs = [each.run(input=x)["output"] for each in seen]
    torch.testing.assert_close(outputs, [old(x), new(x)])
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {"mine.safetensors", "program.pb", *folder.model["weight_files"]}


def test_format_version_1_still_opens():
    path = Path(__file__).parent / "data" / "export_v1"
    case = json.loads((path / "expected.json").read_text())

    actual = Folder(path).run(input=torch.tensor(case["input"]))["output"]
    torch.testing.assert_close(actual, torch.tensor(case["output"]))
