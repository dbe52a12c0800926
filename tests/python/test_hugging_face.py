"""What `save_weights` writes opens in transformers and peft as the same model."""

import copy
import importlib
import json
import sys
import weakref
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from typer.testing import CliRunner

import tugline
from crashes import crashes_of
from library_models import BERT_LIKE, WORDS, bert, gpt2, llama, own_loss, t5
from reference import assert_same_bits, sgd
from tugline._cli.commands import app

IDS = torch.tensor([[5, 9, 31, 7, 12, 40], [8, 3, 3, 22, 51, 6]])
BATCH = {"input_ids": IDS, "labels": IDS}
OWN_CODE = f"""
import transformers

class Config(transformers.LlamaConfig):
    model_type = "harbour"

class Model(transformers.LlamaForCausalLM):
    config_class = Config

    def forward(self, input_ids):
        return super().forward(input_ids.flip(1))

Config.register_for_auto_class()
Model.register_for_auto_class("AutoModelForCausalLM")
model = Model(Config(**{BERT_LIKE}))
"""
# Warnings about ties and layouts, which these models provoke on purpose.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def tied_llama():
    return llama(tie_word_embeddings=True)


def mixtral():
    config = transformers.MixtralConfig(num_key_value_heads=2, num_local_experts=11, **BERT_LIKE)
    return transformers.MixtralForCausalLM(config)


def neox():
    return transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**BERT_LIKE))


def segformer():
    """None of its keys is a published one."""
    config = transformers.SegformerConfig(hidden_sizes=[8] * 4, num_attention_heads=[1] * 4)
    return transformers.SegformerModel(config)


def classifier():
    return transformers.BertForSequenceClassification(transformers.BertConfig(**BERT_LIKE))


def shared_layers():
    model = llama()
    model.model.layers[2].mlp = model.model.layers[0].mlp
    return model


def untied_by_hand():
    model = tied_llama()
    model.lm_head.weight = nn.Parameter(torch.randn_like(model.lm_head.weight))
    return model


def compiled_in_parts(model):
    layers = model.get_decoder().layers
    layers[1] = torch.compile(layers[1], backend="eager")
    return torch.compile(model, backend="eager")


def lora(*targets, **options):
    return peft.LoraConfig(target_modules=list(targets or ["q_proj", "v_proj"]), **options)


def wrapped(*configs):
    def adapt(model):
        model = peft.get_peft_model(model, copy.deepcopy(configs[0]))
        for config in configs[1:]:
            model.add_adapter("second", copy.deepcopy(config))
            model.base_model.set_adapter(["default", "second"])
        return model

    return adapt


def injected(model):
    model.add_adapter(lora(), "mine")
    return model


def with_trained_norm(model):
    model = wrapped(lora())(model)
    model.get_decoder().norm.requires_grad_(True)
    return model


ADAPTED = {
    "lora": (llama, wrapped(lora(task_type="CAUSAL_LM"))),
    "conv1d": (gpt2, wrapped(lora("c_attn", "c_proj", fan_in_fan_out=True, bias="all"))),
    "dora": (llama, wrapped(lora(use_dora=True))),
    "rslora": (llama, wrapped(lora(use_rslora=True, rank_pattern={"v_proj": 2}))),
    "tied embedding": (tied_llama, wrapped(lora("embed_tokens", "q_proj"))),
    "tied head": (tied_llama, wrapped(lora("lm_head"))),
    "saved tied head": (tied_llama, wrapped(lora(modules_to_save=["lm_head"]))),
    "saved head of t5": (t5, wrapped(lora("q", modules_to_save=["lm_head"]))),
    "classifier": (classifier, wrapped(lora("query", task_type="SEQ_CLS"))),
    "tokens": (tied_llama, wrapped(lora(trainable_token_indices=[5, 9]))),
    "experts": (mixtral, wrapped(lora("q_proj", target_parameters=["gate_up_proj", "down_proj"]))),
    "ia3": (llama, wrapped(peft.IA3Config())),
    "two": (llama, wrapped(lora(), lora("q_proj", "up_proj", r=2))),
    "injected": (llama, injected),
    "compiled": (llama, lambda model: compiled_in_parts(wrapped(lora())(model))),
    "trained norm": (llama, with_trained_norm),
}
UNMERGEABLE = {
    "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    "encoded prompt": peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    "alora": lora(task_type="CAUSAL_LM", alora_invocation_tokens=[9]),
    "adaption": peft.AdaptionPromptConfig(adapter_len=2, adapter_layers=1, task_type="CAUSAL_LM"),
}


def as_if_trained(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def opened(model, stages=1, **options):
    return tugline.Pipeline(model, own_loss, sgd(model.parameters()), stages=stages, **options)


def save(model, folder, **options):
    with opened(model) as pipe:
        pipe.save_weights(folder, **options)


def reopened(folder, **options):
    kind = getattr(
        transformers, json.loads((folder / "config.json").read_text())["architectures"][0]
    )
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


@torch.no_grad()
@torch.compiler.set_stance("force_eager")
def logits(model):
    inputs = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    return model.eval()(input_ids=IDS, **inputs).logits


def assert_same_model(actual, expected):
    torch.testing.assert_close(logits(actual), logits(expected), rtol=1e-4, atol=1e-4)


def tensors_in(folder):
    return {k: t for file in folder.glob("*.safetensors") for k, t in load_file(file).items()}


def emptied(model, keeps=lambda name: False):
    """Moves its parameters to the meta device, with their ties."""
    empty = {
        id(parameter): nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        for name, parameter in model.named_parameters()
        if not keeps(name)
    }
    for module in model.modules():
        module._parameters.update({k: empty.get(id(p), p) for k, p in module._parameters.items()})
    return model


def assert_loads(empty, weights, expected):
    with opened(empty, weights=weights) as pipe:
        assert_same_bits(pipe.state_dict(), expected.state_dict())


@pytest.mark.parametrize("build", [gpt2, bert, t5, mixtral, neox])
def test_the_files_are_those_of_save_pretrained_and_load_again(build, tmp_path):
    model, ours, theirs = build(), tmp_path / "ours", tmp_path / "theirs"
    save(model, ours)
    assert model.config.architectures is None
    model.save_pretrained(theirs)
    assert_same_bits(*(dict(sorted(tensors_in(each).items())) for each in (ours, theirs)))
    for file in theirs.glob("*.json"):
        assert (ours / file.name).read_text() == file.read_text()
    assert_same_model(reopened(ours), model)
    assert_loads(emptied(build()), ours, model)


def test_a_model_loads_whose_own_keys_fit_its_files_ambiguously(tmp_path):
    save(model := segformer(), tmp_path)
    assert_loads(emptied(segformer()), tmp_path, model)


def test_a_model_with_code_of_its_own_brings_that(tmp_path, monkeypatch):
    (tmp_path / "harbour.py").write_text(OWN_CODE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    save(model := importlib.import_module("harbour").model, tmp_path / "saved")
    again = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "saved", trust_remote_code=True
    )
    assert type(again) is not type(model)
    assert_same_model(again, model)


@pytest.mark.parametrize(
    "build", [shared_layers, untied_by_hand, lambda: compiled_in_parts(llama())]
)
def test_a_model_that_was_changed_after_it_was_built_opens(build, tmp_path):
    save(model := build(), tmp_path)
    assert_same_model(reopened(tmp_path), model)
    assert_loads(emptied(build()), tmp_path, model)


def test_stop_tokens_and_settings_that_transformers_would_not_save_are_kept(tmp_path):
    model = llama(initializer_range=0.3).eval()
    free = model.generate(IDS[:1], max_new_tokens=12)[0, 6:].tolist()
    model.generation_config.eos_token_id = [WORDS, free[3]]
    model.generation_config.temperature = 0.5
    save(model, tmp_path)
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert again.generation_config.temperature == 0.5
    tokens = again.generate(IDS[:1], max_new_tokens=12)[0, 6:].tolist()
    assert tokens == free[: free.index(free[3]) + 1]


def test_a_meta_model_keeps_the_generation_config_of_its_weights(tmp_path):
    model = llama()
    model.generation_config.update(eos_token_id=[2, 9], repetition_penalty=1.1)
    model.save_pretrained(tmp_path / "base")
    empty = emptied(llama())
    empty.generation_config.pad_token_id = 7
    with opened(empty, weights=tmp_path / "base") as pipe:
        pipe.save_weights(tmp_path / "saved")
    saved = reopened(tmp_path / "saved").generation_config
    assert (saved.eos_token_id, saved.repetition_penalty, saved.pad_token_id) == ([2, 9], 1.1, 7)


ENTRY = """
from test_hugging_face import BATCH, UNMERGEABLE, llama, lora, own_loss, sgd, wrapped

def build():
    model = wrapped({})(llama())
    optimizer = sgd(model.parameters())
    return dict(model=model, loss_fn=own_loss, optimizer=optimizer, batches=[BATCH])
"""


@pytest.mark.parametrize(
    ("config", "file"),
    [("lora()", "config.json"), ("UNMERGEABLE['prompt']", "adapter_config.json")],
)
def test_a_jobs_output_is_merged_if_it_can_be(config, file, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    entry = tmp_path / f"for_{Path(file).stem}.py"
    entry.write_text(ENTRY.format(config))
    job = f'kind = "pipeline"\nentry = "{entry.name}:build"\nstages = 1\noutput = "saved"\n'
    Path("job.toml").write_text(job)
    result = CliRunner().invoke(app, ["run", "job.toml"])
    assert result.exit_code == 0, result.output
    assert Path("saved", file).exists()


@pytest.mark.first(8)
@pytest.mark.parametrize("name", ADAPTED)
def test_an_adapted_model_opens_merged_and_as_an_adapter(name, tmp_path):
    build, adapt = ADAPTED[name]
    build().save_pretrained(tmp_path / "base")
    model = as_if_trained(adapt(reopened(tmp_path / "base")))
    before, expected = copy.deepcopy(model.state_dict()), logits(model)
    with opened(model) as pipe:
        pipe.save_weights(tmp_path / "merged")
        pipe.save_weights(tmp_path / "adapter", trainable_only=True)
    assert_same_bits(model.state_dict(), before)
    assert torch.equal(logits(model), expected)

    assert_same_model(reopened(tmp_path / "merged"), model)
    again = peft.PeftModel.from_pretrained(reopened(tmp_path / "base"), tmp_path / "adapter")
    if name == "two":
        again.load_adapter(tmp_path / "adapter" / "second", "second")
        again.base_model.set_adapter(["default", "second"])
    assert_same_model(again, model)

    empty = adapt(reopened(tmp_path / "base"))
    emptied(empty, keeps=lambda key: not empty.get_parameter(key).requires_grad)
    assert_loads(empty, tmp_path / "adapter", model)


def test_an_adapter_has_the_files_that_peft_writes_and_the_auto_classes_open_it(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    model = as_if_trained(wrapped(lora("q_proj"))(reopened(tmp_path / "base")))
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    save(model, ours, trainable_only=True)
    model.save_pretrained(theirs)
    assert_same_bits(*(dict(sorted(tensors_in(each).items())) for each in (ours, theirs)))
    assert len({(each / "adapter_config.json").read_text() for each in (ours, theirs)}) == 1
    assert_same_model(peft.AutoPeftModel.from_pretrained(ours), model)
    assert_same_model(transformers.AutoModelForCausalLM.from_pretrained(ours), model)
    with pytest.raises(tugline.ConfigError, match="holds the adapter's base model"):
        save(model, tmp_path / "base", trainable_only=True)


def test_an_adapter_brings_the_embeddings_of_a_vocabulary_that_has_grown(tmp_path):
    def grown():
        model = reopened(tmp_path / "base")
        model.resize_token_embeddings(WORDS + 4, mean_resizing=False)
        return model

    llama().save_pretrained(tmp_path / "base")
    save(model := wrapped(lora())(grown()), tmp_path / "adapter", trainable_only=True)
    assert_same_model(peft.PeftModel.from_pretrained(grown(), tmp_path / "adapter"), model)


@pytest.mark.parametrize("name", UNMERGEABLE)
def test_an_adapter_that_cannot_be_merged_is_refused_with_the_way_out(name, tmp_path):
    base = llama()
    model = as_if_trained(wrapped(UNMERGEABLE[name])(copy.deepcopy(base)))
    with opened(model) as pipe:
        with pytest.raises(tugline.ConfigError, match=r"cannot be merged.*trainable_only=True"):
            pipe.save_weights(tmp_path)
        assert not list(tmp_path.iterdir())
        pipe.save_weights(tmp_path, trainable_only=True)
    assert_same_model(peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path), model)
    if name == "prompt":
        empty = emptied(wrapped(UNMERGEABLE[name])(base), lambda key: "prompt" not in key)
        assert_loads(empty, tmp_path, model)


def test_a_disabled_adapter_is_left_out_and_a_merged_one_is_not_added_twice(tmp_path):
    model = as_if_trained(wrapped(lora(modules_to_save=["lm_head"]))(llama()))
    with opened(model) as pipe:
        with model.disable_adapter():
            pipe.save_weights(tmp_path)
            assert_same_model(reopened(tmp_path), model)
        model.merge_adapter()
        pipe.save_weights(tmp_path)
    assert_same_model(reopened(tmp_path), model)


@pytest.mark.parametrize("build", [llama, mixtral])
def test_a_meta_model_trains_in_stages_and_is_merged_as_peft_would(build, tmp_path):
    build().save_pretrained(tmp_path / "base")
    adapt = wrapped(lora(init_lora_weights=False, modules_to_save=["lm_head"]))
    plain = adapt(reopened(tmp_path / "base", experts_implementation="batched_mm"))
    model = emptied(copy.deepcopy(plain), keeps=lambda key: "lora_" in key)
    optimizer = sgd(plain.parameters())
    with opened(model, stages=2, micro_batches=1, weights=tmp_path / "base") as pipe:
        for _ in range(2):
            optimizer.zero_grad()
            own_loss(plain, BATCH).backward()
            optimizer.step()
            pipe.step(BATCH)
            pipe.save_weights(tmp_path / "merged")
        pipe.save_weights(tmp_path / "adapter", trainable_only=True)
    again = peft.PeftModel.from_pretrained(reopened(tmp_path / "base"), tmp_path / "adapter")
    assert_same_model(again, plain)
    expected = plain.merge_and_unload().state_dict()
    torch.testing.assert_close(reopened(tmp_path / "merged").state_dict(), expected)


def test_a_merge_holds_no_more_than_a_shard_and_a_layer(tmp_path, monkeypatch):
    monkeypatch.setattr("tugline._storage.weights.folder._SHARD_BYTES", 1)
    alive, counts, merge = weakref.WeakSet(), [], peft.tuners.lora.Linear.merge

    def counting(layer):
        alive.add(layer.base_layer.weight.untyped_storage())
        counts.append(len(alive))
        merge(layer)

    monkeypatch.setattr(peft.tuners.lora.Linear, "merge", counting)
    save(wrapped(lora())(llama()), tmp_path)
    assert counts == [1] * 6


@pytest.mark.parametrize(
    ("own", "saved"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)]
)
def test_a_merge_is_made_in_the_wider_dtype(own, saved, tmp_path):
    model = as_if_trained(wrapped(lora())(llama().to(own)))
    save(model, tmp_path / "merged", dtype=saved)
    save(model, tmp_path / "adapter", dtype=saved, trainable_only=True)
    assert {tensor.dtype for tensor in tensors_in(tmp_path / "adapter").values()} == {saved}
    expected = model.float().merge_and_unload().to(saved)
    assert_same_bits(reopened(tmp_path / "merged").state_dict(), expected.state_dict())


def test_a_model_that_is_not_of_transformers_is_merged_too(tmp_path):
    def build():
        return nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)

    model, plain = as_if_trained(wrapped(lora("self_attn", "linear1"))(build())), build()
    save(model, tmp_path)
    plain.load_state_dict(tensors_in(tmp_path))
    x = torch.randn(3, 2, 8)
    torch.testing.assert_close(plain(x), model(x))


def test_each_form_replaces_the_other_in_a_folder(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    model, folder = wrapped(lora())(reopened(tmp_path / "base")), tmp_path / "saved"
    with opened(model) as pipe:
        for trainable_only in (False, True, True, False):
            as_if_trained(model)
            pipe.save_weights(folder, trainable_only=trainable_only)
            assert_same_model(transformers.AutoModelForCausalLM.from_pretrained(folder), model)
            assert {f.name.startswith("adapter") for f in folder.iterdir()} == {trainable_only}


@pytest.mark.parametrize("alpha", [8, 16])
def test_a_killed_save_never_pairs_an_adapter_with_anothers_config(alpha, tmp_path):
    base, folder = llama(), tmp_path / "saved"
    old, new = (as_if_trained(wrapped(lora(lora_alpha=a))(copy.deepcopy(base))) for a in (8, alpha))
    save(old, folder, trainable_only=True)
    with opened(new) as pipe, crashes_of(folder, tmp_path) as states:
        pipe.save_weights(folder, trainable_only=True)
    seen = set()
    for state in states:
        if alpha == 8 or (state / "adapter_config.json").exists():
            found = logits(peft.PeftModel.from_pretrained(copy.deepcopy(base), state))
            seen.add(tuple(torch.equal(found, logits(each)) for each in (old, new)))
    assert seen == {(True, False), (False, True)}


@pytest.mark.parametrize("name", ["saved tied head", "experts", "dora"])
@pytest.mark.parametrize("trainable_only", [False, True])
def test_weights_reads_the_wrappers_own_keys_as_earlier_releases_saved_them(
    name, trainable_only, tmp_path
):
    build, adapt = ADAPTED[name]
    base = build()
    model = as_if_trained(adapt(copy.deepcopy(base)))
    own = {k: p.data for k, p in model.named_parameters() if p.requires_grad or not trainable_only}
    shard = "model-00001-of-00001.safetensors"
    save_file(own, tmp_path / shard)
    index = {"weight_map": dict.fromkeys(own, shard)}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_loads(emptied(adapt(base), keeps=lambda key: key not in own), tmp_path, model)
