"""A model on the meta device takes its weights from files, and `save_weights` writes them."""

import json
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file, save_model
from torch import nn
from typer.testing import CliRunner

import tugline
from crashes import files_limited_to
from models import MLP, RESNET, TIED, Wired, regression
from reference import assert_same_bits, pipeline, plain_step, sgd
from tugline._cli.commands import app
from tugline._storage.weights.keys import fitting_keys


def on_meta(build):
    with torch.device("meta"):
        return build()


def opened(model, weights, loss_fn=MLP.loss_fn, make=sgd, **keywords):
    return pipeline(model, loss_fn, make(model.parameters()), weights=weights, **keywords)


def assert_trains_like(plain, model, weights, loss_fn, batches, make=sgd, **keywords):
    optimizer = make(plain.parameters())
    with opened(model, weights, loss_fn, make, **keywords) as pipe:
        assert_same_bits(pipe.state_dict(), plain.state_dict())
        for batch in batches:
            assert pipe.step(batch) == plain_step(plain, loss_fn, optimizer, batch, 4)
        assert_same_bits(pipe.state_dict(), plain.state_dict())


def saved_in(folder):
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    return {key: load_file(folder / name)[key] for key, name in index["weight_map"].items()}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "weights.safetensors"


@pytest.fixture
def mlp_file(file):
    save_model(MLP.model(), file)
    return file


class Gate(torch.autograd.Function):
    """Reads a value, and so runs as a callback."""

    @staticmethod
    def forward(ctx, x, weight):
        assert weight.abs().max().item() > 0
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2, None


def hooked():
    model = Wired(lambda m, x: m.b(m.a(x) + torch.ones(16, device=m.a.weight.device)))
    model.a.weight.register_hook(lambda gradient: gradient * 3)
    model.b.weight.requires_grad_(False)
    return model


@pytest.mark.first(2)
@pytest.mark.parametrize(
    "case",
    [
        RESNET,
        TIED,
        regression(hooked),
        regression(lambda: Wired(lambda m, x: m.b(Gate.apply(m.a(x), m.c.weight)))),
    ],
    ids=["buffers", "tied", "hooked, frozen and unused", "callback"],
)
def test_a_meta_model_trains_like_the_one_that_was_saved(case, file):
    plain, model = case.model(), on_meta(case.build)
    save_model(plain, file)
    # The short batch is captured anew.
    batches = case.batches(2) + case.batches(1, rows=8)
    assert_trains_like(plain, model, file, case.loss_fn, batches, stages=3)
    assert all(tensor.is_meta for tensor in model.state_dict().values())


def test_weights_take_the_dtype_and_the_strides_of_the_model(file):
    def build():
        # The second is cast in several parts.
        layers = nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(784, 700), nn.Linear(700, 5)
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    plain = build().bfloat16()
    save_file({key: value.contiguous() for key, value in plain.state_dict().items()}, file)
    assert_trains_like(plain.float(), on_meta(build), file, RESNET.loss_fn, RESNET.batches(2))


def test_real_parameters_are_kept_and_written_back(mlp_file):
    plain, model = MLP.model(), on_meta(MLP.build)
    plain[6], model[6] = nn.Linear(16, 16), nn.Linear(16, 16)
    model[6].load_state_dict(plain[6].state_dict())
    assert_trains_like(plain, model, mlp_file, MLP.loss_fn, MLP.batches(2))
    assert_same_bits(model[6].state_dict(), plain[6].state_dict())


def test_evaluation_and_clipping_need_no_values_in_the_caller(mlp_file):
    plain, model, batch = MLP.model(), on_meta(MLP.build), MLP.batches()[0]
    optimizer = sgd(plain.parameters())

    @optimizer.register_step_pre_hook
    def clip(*_):
        nn.utils.clip_grad_norm_(plain.parameters(), 0.01)

    with opened(model, mlp_file, clip_grad_norm=0.01, recompute=True) as pipe:
        torch.testing.assert_close(pipe.evaluate(batch, lambda m, b: m(b[0])), plain(batch[0]))
        assert pipe.step(batch) == plain_step(plain, MLP.loss_fn, optimizer, batch, 4)
        assert_same_bits(pipe.state_dict(), plain.state_dict())


def test_a_branch_on_a_weight_sees_its_stored_value(file):
    case = regression(lambda: Wired(lambda m, x: m.b(m.a(x)) if m.c.weight.any() else m.a(x)))
    save_model(case.model(), file)
    assert_trains_like(case.model(), on_meta(case.build), file, case.loss_fn, case.batches(2))


@pytest.mark.long
def test_an_optimizer_that_made_its_state_on_the_meta_device_starts_afresh(mlp_file):
    def adagrad(parameters):
        return torch.optim.Adagrad(parameters, initial_accumulator_value=0.5)

    model = on_meta(MLP.build)
    assert_trains_like(MLP.model(), model, mlp_file, MLP.loss_fn, MLP.batches(2), adagrad)


def test_real_statistics_beside_meta_parameters_are_filled(file):
    plain, model = RESNET.model(), on_meta(RESNET.build)
    plain(RESNET.batches()[0][0])
    save_model(plain, file)
    model[1].running_mean = torch.zeros(8)
    assert_trains_like(plain, model, file, RESNET.loss_fn, RESNET.batches(1))


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=50, num_hidden_layers=2, attn_implementation="eager", **sizes
    )
    return transformers.LlamaForCausalLM(config)


def gpt2():
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16}
    config = transformers.GPT2Config(vocab_size=50, bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.GPT2LMHeadModel(config)


def language_loss(model, ids):
    logits = model(input_ids=ids, use_cache=False).logits
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def test_sharded_files_load_under_a_peft_wrapper(tmp_path):
    def with_adapters(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))

    plain, base = llama(), on_meta(llama)
    plain.save_pretrained(tmp_path / "base", max_shard_size=8000)
    assert len(list(tmp_path.glob("base/*.safetensors"))) > 2
    plain, model = with_adapters(plain), with_adapters(base)
    optimizer = sgd(plain.parameters())
    with opened(model, tmp_path / "base", language_loss) as pipe:
        for ids in torch.randint(50, (2, 4, 8)):
            pipe.step(ids)
            plain_step(plain, language_loss, optimizer, ids, 4)
        # transformers may take another path when it is traced.
        torch.testing.assert_close(pipe.state_dict(), plain.state_dict())
        pipe.save_weights(tmp_path / "adapters", trainable_only=True)
    adapters = peft.get_peft_model_state_dict(model)
    assert_same_bits(load_file(tmp_path / "adapters" / "adapter_model.safetensors"), adapters)


@pytest.mark.parametrize("wrapped", [False, True])
def test_files_load_whose_keys_transformers_renames(wrapped, tmp_path):
    def vit():
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        config = transformers.ViTConfig(num_hidden_layers=2, image_size=32, **sizes)
        return transformers.ViTForImageClassification(config)

    plain, model = vit(), on_meta(vit)
    plain.save_pretrained(tmp_path)
    if wrapped:
        plain, model = (
            peft.get_peft_model(each, peft.LoraConfig(target_modules=r".*(q_proj|query|fc2)"))
            for each in (plain, model)
        )
        adapters = {key: value for key, value in plain.state_dict().items() if "lora_" in key}
        model.load_state_dict(adapters, strict=False, assign=True)
    with opened(model, tmp_path, stages=1) as pipe:
        assert_same_bits(pipe.state_dict(), plain.state_dict())


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_from_pretrained_opens_what_was_saved(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr("tugline._storage.weights.folder._SHARD_BYTES", 4000)
    # Without the head's wrapper, as GPT-2 is published.
    gpt2().transformer.save_pretrained(tmp_path / "base")
    # A single file would go before the shards, if it were left there.
    gpt2().save_pretrained(tmp_path / "tuned")
    with opened(on_meta(gpt2), tmp_path / "base", language_loss) as pipe:
        pipe.step(torch.randint(50, (4, 8)))
        pipe.save_weights(tmp_path / "tuned", dtype)
        trained = {key: value.to(dtype) for key, value in pipe.state_dict().items()}
    assert len(list(tmp_path.glob("tuned/*.safetensors"))) > 2
    assert "lm_head.weight" not in saved_in(tmp_path / "tuned")
    reopened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert_same_bits(reopened.state_dict(), trained)


@pytest.mark.parametrize(
    ("model_keys", "stored_keys", "expected"),
    [
        (["bert.a.w", "head.w"], ["bert.a.w", "old_head.w"], {"bert.a.w": ["bert.a.w"]}),
        (["a.w", "head.w"], ["bert.a.w", "cls.b.w"], {"a.w": ["bert.a.w"]}),
        (["m.a.base.w", "m.a.new.0.w", "m.a.new.x.w"], ["a.w"], {"m.a.base.w": ["a.w"]}),
        (["h.0.1.w", "h.2.w"], ["h.1.w", "h.2.w"], {"h.2.w": ["h.2.w"]}),
        (
            ["a.q.bias", "a.k.bias"],
            ["a.bias", "a.q.bias", "a.k.bias"],
            {"a.q.bias": ["a.q.bias"], "a.k.bias": ["a.k.bias"]},
        ),
        (["norm.weight"], ["norm.gamma"], {"norm.weight": ["norm.gamma"]}),
    ],
)
def test_a_stored_key_goes_to_the_key_that_adds_the_fewest_parts(model_keys, stored_keys, expected):
    assert fitting_keys(model_keys, stored_keys) == expected


def test_ambiguous_keys_are_refused(file):
    def pair():
        return nn.ModuleDict({"teacher": MLP.build(), "student": MLP.build()})

    save_model(MLP.model(), file)
    with pytest.raises(tugline.ConfigError, match=r"fits both teacher\.0\.weight and student\.0"):
        opened(on_meta(pair), file)
    save_model(pair(), file)
    with pytest.raises(tugline.ConfigError, match=r"under 'student' and under 'teacher'"):
        opened(on_meta(MLP.build), file)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"2.weight": torch.ones(16, 8)}, r"2\.weight has the shape \[16, 16\].* has \[16, 8\]"),
        ({"2.weight": torch.ones(16, 16, dtype=torch.int8)}, r"2\.weight in .* is torch.int8"),
        ({"2.weight": torch.ones(16, 16).to(torch.float8_e4m3fn)}, "is quantised, as F8_E4M3"),
        ({"2.weight": None, "2.weights": torch.ones(1)}, r"fills 2\.weight,.*mean '2\.weights'"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(change, message, file):
    tensors = MLP.model().state_dict() | change
    save_file({key: value for key, value in tensors.items() if value is not None}, file)
    with pytest.raises(tugline.ConfigError, match=message):
        opened(on_meta(MLP.build), file)


def test_missing_and_damaged_files_are_named(mlp_file, tmp_path):
    def refused(weights, message):
        with pytest.raises(tugline.ConfigError, match=message):
            opened(on_meta(MLP.build), weights)

    refused(None, r"0\.weight is on the device meta.*weights")
    refused({"0.weight": 1}, "weights must be a path")
    refused(tmp_path / "absent", "absent: No such file")
    (tmp_path / "empty").mkdir()
    refused(tmp_path / "empty", r"empty, which holds no \.safetensors")
    whole = mlp_file.read_bytes()
    (tmp_path / "copy.safetensors").write_bytes(whole)
    refused(tmp_path, r"is in both .*copy\.safetensors and .*weights\.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    for weight_map, message in [
        ([], r"index\.json is damaged"),
        ({"0.bias": "gone.safetensors"}, r"gone\.safetensors: No such file"),
        ({"other": mlp_file.name}, r"puts other in weights\.safetensors"),
    ]:
        index.write_text(json.dumps({"weight_map": weight_map}))
        refused(tmp_path, message)
    for damaged in (whole[:-1], whole[:20], b"", b"version 1 of a pointer to a large file"):
        mlp_file.write_bytes(damaged)
        refused(mlp_file, r"weights\.safetensors is damaged")


def test_weights_that_nothing_needs_are_not_ignored_in_silence(mlp_file):
    with pytest.warns(UserWarning, match="nothing is read from"):
        opened(MLP.model(), mlp_file, stages=1).close()


def test_a_file_that_changes_before_it_is_read_is_refused(mlp_file):
    batch = MLP.batches()[0]
    with opened(on_meta(MLP.build), mlp_file) as pipe:
        aside = mlp_file.rename(mlp_file.with_name("aside"))
        save_model(MLP.build(), mlp_file)
        with pytest.raises(tugline.ConfigError, match="has changed since"):
            pipe.step(batch)
        aside.replace(mlp_file)
        plain = MLP.model()
        assert pipe.step(batch) == plain_step(plain, MLP.loss_fn, sgd(plain.parameters()), batch, 4)
        mlp_file.unlink()
        assert_same_bits(pipe.state_dict(), plain.state_dict())


def test_a_node_that_cannot_read_its_part_says_so_and_goes_on(mlp_file, monkeypatch):
    monkeypatch.setattr("tugline._storage.weights.files.Stored.check_unchanged", lambda self: None)
    whole = mlp_file.read_bytes()
    with opened(on_meta(MLP.build), mlp_file) as pipe:
        mlp_file.write_bytes(whole[:-1])
        with pytest.raises(tugline.ConfigError, match=r"cannot read 6\.weight from .* file ends"):
            pipe.step(MLP.batches()[0])
        mlp_file.write_bytes(whole)
        pipe.step(MLP.batches()[0])


def test_a_failed_save_leaves_the_folder_as_it_was(tmp_path):
    model, folder = MLP.model(), tmp_path / "saved"
    with opened(model, None) as pipe:
        pipe.save_weights(folder)
        (folder / "notes.txt").write_text("mine")
        names = sorted(folder.iterdir())
        pipe.step(MLP.batches()[0])
        for target in (folder, tmp_path / "new", folder / "notes.txt"):
            with files_limited_to(2000), pytest.raises(tugline.CheckpointError, match=target.name):
                pipe.save_weights(target)
        assert (list(tmp_path.iterdir()), sorted(folder.iterdir())) == ([folder], names)
        assert_same_bits(saved_in(folder), MLP.model().state_dict())
        pipe.save_weights(folder)
    assert sorted(folder.iterdir()) == names
    assert_same_bits(saved_in(folder), model.state_dict())


def test_a_save_that_stops_among_the_old_shards_leaves_the_new_weights(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = MLP.model()
    with opened(model, None) as pipe:
        pipe.save_weights(tmp_path)
        pipe.step(MLP.batches()[0])
        monkeypatch.setattr(Path, "hardlink_to", interrupt)
        with pytest.raises(KeyboardInterrupt):
            pipe.save_weights(tmp_path)
    with opened(on_meta(MLP.build), tmp_path, stages=1) as pipe:
        assert_same_bits(pipe.state_dict(), model.state_dict())


def test_unusable_arguments_of_save_weights_are_refused(mlp_file, tmp_path):
    with opened(on_meta(MLP.build), mlp_file, stages=1) as pipe:
        with pytest.raises(tugline.ConfigError, match="save to another folder"):
            pipe.save_weights(tmp_path)
        with pytest.raises(tugline.ConfigError, match="dtype must be a floating-point"):
            pipe.save_weights(tmp_path / "saved", torch.int8)
    assert list(tmp_path.iterdir()) == [mlp_file]


ENTRY = """
import torch
from models import MLP
from reference import sgd

def build():
    with torch.device("meta"):
        model = MLP.build()
    optimizer, batches = sgd(model.parameters()), MLP.batches(2)
    return {"model": model, "loss_fn": MLP.loss_fn, "optimizer": optimizer, "batches": batches}
"""
JOB = """
kind = "pipeline"
entry = "meta_entry.py:build"
numerics = "exact"
micro_batches = 4
stages = 2
threads = 1
weights = "weights.safetensors"
output = "{}"
"""


def test_a_job_file_plans_trains_and_saves_a_meta_model(mlp_file, tmp_path, monkeypatch):
    def tugline(*words):
        return CliRunner().invoke(app, words)

    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    Path("meta_entry.py").write_text(ENTRY)
    Path("job.toml").write_text(JOB.format("meta_entry.py/saved"))
    refusal = tugline("run", "job.toml")
    assert (refusal.exit_code, "not a folder" in refusal.output) == (2, True)

    plain = MLP.model()
    optimizer = sgd(plain.parameters())
    for batch in MLP.batches(2):
        plain_step(plain, MLP.loss_fn, optimizer, batch, 4)
    Path("job.toml").write_text(JOB.format("saved"))
    assert tugline("plan", "job.toml", "--graph", "graph.toml").exit_code == 0
    for job in ("job.toml", "graph.toml"):
        assert tugline("run", job).exit_code == 0
        assert_same_bits(saved_in(Path("saved").rename(f"from {job}")), plain.state_dict())


@pytest.mark.long
def test_no_process_holds_more_than_its_stage_and_the_shard_it_writes():
    script = Path(__file__).parents[2] / "benchmarks" / "memory.py"
    command = [sys.executable, script, "--layers=24", "--width=2048"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    empty, frozen, _ = ([int(peak) for peak in line.split()[-4:]] for line in lines)
    stage, shard, slack = 96, 64, 40
    grown = [peak - base for peak, base in zip(frozen, empty, strict=True)]
    # The model has 384 MiB. Writing a shard may take a copy of it.
    assert grown[0] < stage + 2 * shard + slack
    assert max(grown[1:]) < stage + slack
