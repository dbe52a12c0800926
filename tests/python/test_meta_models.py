"""A model that is built on the meta device gets all that the same script gives it on the CPU."""

import copy
import gc
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import accelerate
import numpy as np
import peft
import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file, save_model
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import tugline
from library_models import BERT_LIKE, WORDS, bert, gpt2, llama, own_loss, t5
from reference import sgd
from tugline._storage.weights.files import Stored
from tugline._storage.weights.module_copies import named_tensors
from tugline._storage.weights.weights import Weights

IDS = torch.tensor([[5, 9, 31, 7, 12, 40], [8, 3, 3, 22, 51, 6]])
BATCH = {"input_ids": IDS, "labels": IDS}
BUILDERS = {"meta": lambda: torch.device("meta"), "empty": accelerate.init_empty_weights}
SIZES = BERT_LIKE | {"num_hidden_layers": 2, "num_key_value_heads": 4, "pad_token_id": 0}
EXPERTS = {"moe_intermediate_size": 8, "num_experts_per_tok": 2}
FAMILIES = {
    "mixtral": {"num_local_experts": 11},
    "gemma3_text": {"head_dim": 8},
    "deepseek_v3": EXPERTS
    | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    | {"kv_lora_rank": 8, "q_lora_rank": 8},
    "gptj": {"rotary_dim": 4},
    "qwen2_moe": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 8},
    "qwen3_moe": EXPERTS | {"num_experts": 4},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "gpt_oss": {"num_local_experts": 4},
    "granitemoe": {"num_local_experts": 4},
    "xglm": {"ffn_dim": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "max_position_embeddings": 16},
}
# Warnings about ties and layouts, which these models provoke on purpose.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def causal(family):
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    return AutoModelForCausalLM.from_config(config)


def empty(folder, builder="meta", auto=AutoModelForCausalLM, **options):
    with BUILDERS[builder]():
        return auto.from_config(transformers.AutoConfig.from_pretrained(folder), **options)


def lora(*targets, **options):
    return peft.LoraConfig(target_modules=list(targets or ["q_proj", "v_proj"]), **options)


def assert_gets(model, path, expected, groups=None):
    """Every parameter and buffer has the same bits, and the same ties."""
    weights, tensors = Weights(model, path, groups), named_tensors(model)
    values = {key: weights.initial_value(tensor) for key, tensor in tensors.items()}
    torch.testing.assert_close(values, named_tensors(expected), rtol=0, atol=0)
    assert dict(model.named_parameters()).keys() == dict(expected.named_parameters()).keys()


def refused(model, path, message):
    with pytest.raises(tugline.ConfigError, match=message):
        Weights(model, path)


def without_key(folder, key):
    tensors = load_file(folder / "model.safetensors")
    del tensors[key]
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.first(4)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_tensor_is_that_of_from_pretrained(family, tmp_path):
    causal(family).save_pretrained(tmp_path)
    for builder, dtype in zip(BUILDERS, (torch.bfloat16, torch.float32), strict=True):
        expected = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
        assert_gets(empty(tmp_path, builder, dtype=dtype), tmp_path, expected)


def test_a_stored_rotary_table_is_ignored_as_from_pretrained_does(tmp_path):
    model = llama()
    stale = {"model.rotary_emb.inv_freq": torch.ones(4)}
    model.save_pretrained(tmp_path, state_dict=model.state_dict() | stale)
    assert_gets(empty(tmp_path), tmp_path, AutoModelForCausalLM.from_pretrained(tmp_path))


def test_a_model_of_another_type_than_its_config_class_is_saved_so_that_it_opens(tmp_path):
    model = llama()
    model.config.model_type = "exaone"
    with tugline.Pipeline(model, own_loss, sgd(model.parameters()), stages=1) as pipe:
        pipe.save_weights(tmp_path)
    opened = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(opened.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_tie_that_the_builder_broke_is_made_again(tmp_path):
    llama(tie_word_embeddings=True).save_pretrained(tmp_path)
    model = empty(tmp_path, "empty")
    optimizer = torch.optim.SGD(model.named_parameters())
    expected = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_gets(model, tmp_path, expected, optimizer.param_groups)
    [group] = optimizer.param_groups
    assert dict(zip(group["param_names"], map(id, group["params"]), strict=True)) == {
        name: id(parameter) for name, parameter in model.named_parameters()
    }


def test_tied_weights_that_are_stored_with_different_values_are_untied(tmp_path):
    stored, auto = t5(), transformers.AutoModelForSeq2SeqLM
    stored.lm_head.weight = nn.Parameter(torch.randn(WORDS, 32))
    stored.save_pretrained(tmp_path)
    model = empty(tmp_path, auto=auto)
    refused(model, tmp_path, r"lm_head\.weight is tied to shared\.weight, but")
    groups = sgd(model.parameters()).param_groups
    assert_gets(model, tmp_path, auto.from_pretrained(tmp_path), groups)
    assert set(map(id, groups[0]["params"])) == set(map(id, model.parameters()))


@pytest.mark.parametrize("builder", BUILDERS)
def test_a_new_head_and_pooler_are_those_of_from_pretrained(builder, tmp_path):
    bert().save_pretrained(tmp_path)
    model = empty(tmp_path, builder, AutoModelForSequenceClassification)
    torch.manual_seed(3)
    expected = AutoModelForSequenceClassification.from_pretrained(tmp_path)
    torch.manual_seed(3)
    with pytest.warns(UserWarning, match=r"not hold bert\.pooler\.dense\.weight.*classifier\.bias"):
        assert_gets(model, tmp_path, expected)


@pytest.mark.parametrize(
    ("auto", "lost"),
    [
        (AutoModelForCausalLM, "lm_head.weight"),
        (AutoModelForSequenceClassification, "model.norm.weight"),
    ],
)
def test_a_tensor_that_the_files_should_hold_is_not_taken_for_new(auto, lost, tmp_path):
    llama().save_pretrained(tmp_path)
    without_key(tmp_path, lost)
    model = peft.get_peft_model(empty(tmp_path, auto=auto), lora())
    refused(model, tmp_path, rf"fills base_model\.model\.{lost}")


def test_the_files_of_another_model_are_refused(tmp_path):
    gpt2().save_pretrained(tmp_path)
    with torch.device("meta"):
        model = llama()
    refused(model, tmp_path, rf"{tmp_path}|ambiguous")


def tied_llama():
    return llama(tie_word_embeddings=True)


def mixtral():
    return causal("mixtral")


PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
# The base model, the adapter, and whether peft wraps it inside the builder's block.
ADAPTERS = {
    "dora": (llama, lora(use_dora=True, init_lora_weights=False), False),
    "pissa": (llama, lora(init_lora_weights="pissa"), True),
    "new head": (llama, lora(task_type="SEQ_CLS"), False),
    "experts": (mixtral, lora("q_proj", target_parameters=["gate_up_proj", "down_proj"]), True),
    "prompt": (llama, peft.PromptTuningConfig(prompt_tuning_init="SAMPLE_VOCAB", **PROMPT), True),
    "saved tied head": (tied_llama, lora(modules_to_save=["lm_head"]), False),
    "gaussian": (llama, lora(init_lora_weights="gaussian"), False),
    "olora": (llama, lora(init_lora_weights="olora"), True),
    "orthogonal": (llama, lora(init_lora_weights="orthogonal"), False),
    "embedding": (tied_llama, lora("embed_tokens"), False),
    "tokens": (tied_llama, lora(trainable_token_indices=[5, 9]), True),
    "ia3": (llama, peft.IA3Config(), False),
    "prefix": (llama, peft.PrefixTuningConfig(**PROMPT), False),
    "vera": (llama, peft.VeraConfig(r=4), True),
    "norms": (llama, peft.LNTuningConfig(), False),
}


@pytest.mark.first(6)
@pytest.mark.filterwarnings("ignore:.*so they are new")
@pytest.mark.parametrize("name", ADAPTERS)
def test_a_new_adapter_is_the_one_that_the_seed_gives_in_plain_pytorch(name, tmp_path):
    build, config, is_inside = ADAPTERS[name]
    build().save_pretrained(tmp_path)
    is_classifier = config.task_type == "SEQ_CLS"
    auto = AutoModelForSequenceClassification if is_classifier else AutoModelForCausalLM
    torch.manual_seed(3)
    expected = peft.get_peft_model(auto.from_pretrained(tmp_path), copy.deepcopy(config))
    for builder in BUILDERS:
        torch.manual_seed(3)
        model = empty(tmp_path, builder, auto)
        with BUILDERS[builder]() if is_inside else nullcontext():
            model = peft.get_peft_model(model, copy.deepcopy(config))
        torch.randn(5)
        assert_gets(model, tmp_path, expected)


def test_injected_adapters_are_new_too(tmp_path):
    def adapted(model):
        torch.manual_seed(3)
        model.add_adapter(lora(), "first")
        model.add_adapter(lora("up_proj", r=2), "second")
        return model

    llama().save_pretrained(tmp_path)
    expected = adapted(AutoModelForCausalLM.from_pretrained(tmp_path))
    assert_gets(adapted(empty(tmp_path)), tmp_path, expected)


def test_a_new_adapter_reads_only_the_weights_that_it_needs_and_keeps_none(tmp_path, monkeypatch):
    llama().save_pretrained(tmp_path)
    keys, alive, mapped = [], weakref.WeakSet(), Stored.mapped

    def counting(stored):
        assert not alive
        keys.append(stored.key)
        alive.add((tensor := mapped(stored)).untyped_storage())
        return tensor

    monkeypatch.setattr(Stored, "mapped", counting)
    Weights(peft.get_peft_model(empty(tmp_path), lora()), tmp_path)
    assert keys == []
    model = peft.get_peft_model(empty(tmp_path), lora("q_proj", use_dora=True))
    Weights(model, tmp_path)
    assert keys == [f"model.layers.{layer}.self_attn.q_proj.weight" for layer in range(3)]
    assert all(each.is_meta != each.requires_grad for each in model.parameters())


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
def test_a_trained_adapter_is_never_replaced_by_a_new_one(tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    llama().save_pretrained(base)
    trained = AutoModelForCausalLM.from_pretrained(base)
    trained = peft.get_peft_model(trained, lora(init_lora_weights=False))
    trained.save_pretrained(adapter)
    model = peft.PeftModel.from_pretrained(empty(base), adapter, is_trainable=True)
    refused(model, base, "'default' was loaded onto the meta device")
    values = load_file(adapter / "adapter_model.safetensors")
    model.load_state_dict(
        {key.replace(".weight", ".default.weight"): value for key, value in values.items()},
        strict=False,
        assign=True,
    )
    assert_gets(model, base, trained)
    trained.save_pretrained(base)
    refused(peft.get_peft_model(empty(base), lora()), base, r"fills .*lora_A")


class Rotary(nn.Module):
    def __init__(self, width, base=10000.0, device=None):
        super().__init__()
        exponents = torch.arange(0, width, 2, device=device) / width
        self.register_buffer("frequencies", base**-exponents, persistent=False)


class Block(nn.Module):
    """It reassigns an argument, so only its parent's call tells its mask."""

    def __init__(self, config, window=None):
        super().__init__()
        window = window or config.length
        self.weight = nn.Parameter(torch.Tensor(4, 4).normal_())
        self.rotary = Rotary(8, config.base)
        mask = torch.ones(config.length, config.length).tril().triu(-window)
        self.mask = nn.Buffer(mask.bool(), persistent=False)


class Network(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 4)
        self.blocks = nn.ModuleList([Block(config, 2), Block(config)])


class WithBuffer(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_buffer("table", make(4), persistent=False)


class Doubling(nn.Module):
    def __init__(self, config):
        super().__init__()
        config.base *= 2
        self.register_buffer("table", torch.tensor(config.base), persistent=False)


class Popping(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.register_buffer("table", torch.tensor(options.pop("base", 1.0)), persistent=False)


def own_model():
    config = SimpleNamespace(length=6, base=500.0)
    first = Network(config)
    config.base = 70.0
    model = nn.Sequential(first, Network(config), Rotary(4, 9.0, torch.get_default_device()))
    del model[0].blocks[0]
    return model.to(torch.float64)


def swin():
    options = {"img_size": 16, "window_size": 2, "embed_dim": 8, "num_heads": (1, 1)}
    return timm.create_model("swinv2_tiny_window8_256", depths=(2, 2), **options)


@pytest.mark.parametrize("build", [own_model, swin])
def test_the_buffers_of_other_modules_are_computed_again(build, tmp_path):
    save_model(expected := build(), tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = build()
    state = torch.get_rng_state()
    assert_gets(model, tmp_path, expected)
    assert torch.equal(torch.get_rng_state(), state)


def test_importing_tugline_does_not_keep_a_model_alive_or_from_compiling():
    class Caching(WithBuffer):
        def forward(self, x):
            self.table = x + 1
            return self.table

    compiled = torch.compile(Caching(torch.ones), fullgraph=True, backend="eager")
    assert compiled(torch.zeros(4)).tolist() == [1] * 4
    with torch.device("meta"):
        built = weakref.ref(own_model())
    gc.collect()
    assert built() is None


def written():
    model = WithBuffer(torch.ones)
    model.table.mul_(3)
    return model


def replaced():
    model = WithBuffer(torch.ones)
    model.table = torch.zeros(4)
    return model


UNKNOWN = {
    "random": lambda: WithBuffer(torch.randn),
    "random in numpy": lambda: WithBuffer(lambda size: torch.tensor(np.random.rand(size))),
    "uninitialised": lambda: WithBuffer(torch.empty),
    "written": written,
    "replaced": replaced,
    "changed argument": lambda: Doubling(SimpleNamespace(base=2.0)),
    "popped argument": lambda: Popping(base=3.0),
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_a_buffer_whose_values_cannot_be_known_is_named(name, tmp_path):
    save_model(WithBuffer(torch.ones), tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = UNKNOWN[name]()
    refused(model, tmp_path, "table is a non-persistent buffer")


def test_buffers_that_transformers_would_get_wrong_are_computed_or_named(tmp_path):
    llama().save_pretrained(tmp_path)
    model, expected = empty(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path)
    with torch.device("meta"):
        model.model.extra = Rotary(4, 9.0)
    expected.model.extra = Rotary(4, 9.0)
    assert_gets(model, tmp_path, expected)
    model = empty(tmp_path)
    model.model.rotary_emb.inv_freq /= 4
    refused(model, tmp_path, r"rotary_emb\.inv_freq is a non-persistent buffer")


def test_a_meta_tensor_that_is_no_buffer_is_named_when_a_step_uses_it(tmp_path):
    save_model(nn.Linear(4, 4), tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = nn.Linear(4, 4)
        model.scale = torch.ones(4)

    def loss_fn(model, x):
        return (model(x) * model.scale).mean()

    pipe = tugline.Pipeline(model, loss_fn, sgd(model.parameters()), stages=1, weights=tmp_path)
    with pipe, pytest.raises(tugline.Error, match=r"scale .*meta"):
        pipe.step(torch.ones(2, 4))


def adapted_mixture(model):
    config = lora("q_proj", target_parameters=["down_proj"], modules_to_save=["lm_head"])
    return peft.get_peft_model(model, config)


@pytest.mark.first(1)
@pytest.mark.parametrize(
    ("build", "builder", "adapt"),
    [
        (mixtral, "meta", adapted_mixture),
        (tied_llama, "empty", lambda model: model),
        (mixtral, "meta", lambda model: model),
        (llama, "meta", lambda model: peft.get_peft_model(model, lora(use_dora=True))),
    ],
    ids=["adapted mixture", "tied", "mixture", "dora"],
)
def test_it_trains_resumes_and_saves_as_the_plain_script_does(build, builder, adapt, tmp_path):
    def adam(model):
        # The larger epsilon keeps rounding from deciding the sign of a tiny gradient's step.
        return torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.01, eps=1e-4)

    base = tmp_path / "base"
    build().save_pretrained(base)
    torch.manual_seed(0)
    plain = adapt(AutoModelForCausalLM.from_pretrained(base))
    optimizer = adam(plain)
    # The second run has another seed, so its adapters must come from the checkpoint.
    for seed in range(2):
        torch.manual_seed(seed)
        model = adapt(empty(base, builder))
        recovery = tugline.Recovery(tmp_path / "checkpoints", every=2)
        options = {"stages": 2, "micro_batches": 1, "weights": base, "recovery": recovery}
        with tugline.Pipeline(model, own_loss, adam(model), **options) as pipe:
            for _ in range(2):
                optimizer.zero_grad()
                (loss := own_loss(plain, BATCH)).backward()
                optimizer.step()
                assert pipe.step(BATCH) == pytest.approx(loss.item(), rel=1e-5)
            pipe.save_weights(tmp_path / "tuned")
    tuned = AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    expected = plain.merge_and_unload() if isinstance(plain, peft.PeftModel) else plain
    torch.testing.assert_close(tuned.state_dict(), expected.state_dict(), rtol=1e-3, atol=1e-4)
    assert_gets(empty(tmp_path / "tuned"), tmp_path / "tuned", tuned)
