"""A model whose ranks each hold a share of its weights computes what PyTorch computes."""

import collections
import os

import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import nn

import tugline
from served import ask, serve
from split_models import WIDTH, Block, SideBySide, pair, splittable, unsplittable
from tugline._base.native import core

LAYERS, WORDS = 2, 61
TINY = {
    "vocab_size": WORDS,
    "hidden_size": 32,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "max_position_embeddings": 32,
    "bos_token_id": 1,
    "eos_token_id": None,
    # Large, so that a wrong head or mask shows.
    "initializer_range": 0.2,
}
# The example's sizes equal numbers of heads and features, which must not be confused with them.
EXAMPLE = (4, 5)
SIZES = [(1, 1), (1, 7), (5, 1), (5, 4), (2, 20)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def gpt2(attention):
    config = transformers.GPT2Config(attn_implementation=attention, **TINY)
    return transformers.GPT2LMHeadModel(config)


def llama(attention):
    sizes = {"num_key_value_heads": 2, "intermediate_size": 50}
    config = transformers.LlamaConfig(attn_implementation=attention, **sizes, **TINY)
    return transformers.LlamaForCausalLM(config)


def bert(attention):
    config = transformers.BertConfig(attn_implementation=attention, intermediate_size=50, **TINY)
    return transformers.BertForMaskedLM(config)


def tokens(batch, length):
    mask = torch.arange(length) <= torch.randint(length, (batch, 1))
    return {"input_ids": torch.randint(WORDS, (batch, length)), "attention_mask": mask.long()}


def features(batch, length, dtype=torch.float32):
    return {"x": torch.randn(batch, length, WIDTH, dtype=dtype)}


def exported(model, inputs, folder):
    tugline.export(model.eval(), inputs, folder)
    return model


def assert_agrees(served, model, inputs, tolerance=1e-4):
    """The ranks sum their parts of a product in another order."""
    with torch.no_grad():
        expected = model(**inputs)
    expected = {k: t for k, t in expected.items() if isinstance(t, torch.Tensor)}
    torch.testing.assert_close(ask(served, **inputs), expected, rtol=tolerance, atol=tolerance)


class Plan:
    def __init__(self, folder, mp, pp=1):
        estimate = core.estimate_serving(os.fsencode(folder), pp, mp)
        self.weights = {weight["name"]: weight for weight in estimate["weights"]}
        self.kinds = {name: weight["kind"] for name, weight in self.weights.items()}
        self.collectives = tuple(
            sum(stage[key] for stage in estimate["stages"])
            for key in ("all_reduces", "all_gathers")
        )
        held = max(stage["weight_bytes"] for stage in estimate["stages"])
        self.share = held / sum(weight["bytes"] for weight in estimate["weights"])


@pytest.mark.first(2)
@pytest.mark.parametrize(
    ("build", "attention", "mp", "pp"),
    [
        (gpt2, "sdpa", 2, 2),
        (gpt2, "eager", 3, 1),
        (llama, "sdpa", 2, 1),
        # More ranks than heads of keys and values.
        (llama, "eager", 4, 1),
        (bert, "sdpa", 2, 1),
    ],
)
def test_a_transformer_block_costs_two_all_reduces(tmp_path, build, attention, mp, pp):
    model = exported(build(attention), tokens(*EXAMPLE), tmp_path)
    # Beside the blocks, the table of tokens costs an all-reduce and the logits an all-gather.
    assert Plan(tmp_path, mp, pp).collectives == (2 * LAYERS + 1, 1)
    assert Plan(tmp_path, 2).share < 0.6
    with serve(tmp_path, pp, mp) as served:
        for sizes in SIZES:
            assert_agrees(served, model, tokens(*sizes))
        if build is not bert:
            prompt = torch.tensor([[5, 60, 0, 31]])
            expected = model.generate(prompt, max_new_tokens=12, do_sample=False)[0, 4:]
            assert list(served.generate(prompt, max_new_tokens=12)) == expected.tolist()


def test_a_tied_table_is_held_once_and_refuses_ids_that_it_lacks(tmp_path):
    model = exported(gpt2("sdpa"), tokens(*EXAMPLE), tmp_path)
    plan = Plan(tmp_path, 2)
    kinds = {name.removeprefix("transformer."): kind for name, kind in plan.kinds.items()}
    assert kinds["wte.weight"] == "VOCABULARY"
    assert kinds["h.0.attn.c_attn.weight"] == kinds["h.0.attn.c_attn.bias"] == "COLUMNS"
    assert kinds["h.0.attn.c_proj.weight"] == kinds["h.1.mlp.c_proj.weight"] == "ROWS"
    assert kinds["h.0.attn.c_proj.bias"] == kinds["wpe.weight"] == "REPLICATED"
    # With the decoder's weights too: the larger part of each split one, and all of the others.
    shares = collections.defaultdict(lambda: 0.5, REPLICATED=1, VOCABULARY=31 / WORDS)
    sizes = [(weight["bytes"], shares[weight["kind"]]) for weight in plan.weights.values()]
    assert plan.share == pytest.approx(sum(n * s for n, s in sizes) / sum(n for n, _ in sizes))

    with serve(tmp_path, mp=2) as served:
        for bad in (WORDS, -1):
            inputs = tokens(2, 3)
            inputs["input_ids"][1, 2] = bad
            with pytest.raises(tugline.OpError, match=f"the id {bad} is not among the 61 rows"):
                ask(served, **inputs)
            assert_agrees(served, model, tokens(2, 3))


@pytest.mark.long
def test_blocks_are_split_however_they_are_written(tmp_path):
    blocks = splittable()
    model = SideBySide({name: block for name, (block, _) in blocks.items()})
    exported(model, features(*EXAMPLE), tmp_path)
    for mp, pp in [(2, 2), (3, 1)]:
        plan = Plan(tmp_path, mp, pp)
        assert plan.collectives == (sum(count for _, count in blocks.values()), 0)
        whole = {name for name, weight in plan.weights.items() if weight["reason"]}
        assert whole == {"one_key.k.weight", "one_key.v.weight"}
        with serve(tmp_path, pp, mp) as served:
            for sizes in SIZES:
                assert_agrees(served, model, features(*sizes))
    assert "only 5" in Plan(tmp_path, 6).weights["by_hand.up.weight"]["reason"]


def test_what_cannot_be_split_is_replicated_with_a_reason(tmp_path):
    blocks = unsplittable()
    model = SideBySide({name: block for name, (block, _) in blocks.items()})
    exported(model, features(*EXAMPLE), tmp_path)
    weights = Plan(tmp_path, 2).weights
    for name, (block, words) in blocks.items():
        first = weights[f"{name}.{next(block.named_parameters())[0]}"]
        assert first["kind"] == "REPLICATED"
        assert words in first["reason"]
    with serve(tmp_path, mp=2) as served:
        for sizes in SIZES:
            assert_agrees(served, model, features(*sizes))


def test_a_weight_with_two_uses_stays_right(tmp_path, monkeypatch):
    def branch(m, x):
        chosen = torch.cond(x.sum() > 0, lambda x: m.pair.up(x), lambda x: -m.pair.up(x), (x,))
        return m.pair(x) + chosen.sum(-1, keepdim=True)

    model = SideBySide(
        {
            "twice": Block(lambda m, x: m.f(m.f(x).tanh()), f=nn.Linear(WIDTH, WIDTH)),
            "mirror": Block(lambda m, x: (x @ m.w).tanh() @ m.w.T, w=torch.randn(WIDTH, 9)),
            "branch": Block(branch, pair=pair(lambda m, x: x.relu())),
        }
    )
    exported(model, features(*EXAMPLE), tmp_path)
    # Or the reference would compile it.
    monkeypatch.setattr(torch, "cond", lambda test, yes, no, xs: (yes if test else no)(*xs))
    plan = Plan(tmp_path, 2)
    assert plan.collectives == (2, 0)
    assert "cond" in plan.weights["branch.pair.up.weight"]["reason"]
    with serve(tmp_path, mp=2) as served:
        x = features(*EXAMPLE)["x"]
        assert_agrees(served, model, {"x": x})
        assert_agrees(served, model, {"x": -x})


def test_all_ranks_draw_the_same_numbers():
    first, second = nn.Linear(WIDTH, WIDTH), pair(lambda m, x: x.relu())

    def noisy(x):
        kept = F.dropout(first(x), 0.5, training=True)
        return {"kept": kept, "y": second(kept)}

    # An export refuses random numbers.
    program = tugline.Program.from_function(noisy, features(3, 6))
    with serve("", mp=2, program_desc=program, scope=program.new_scope()) as served:
        for _ in range(2):
            outputs = ask(served, **features(3, 6))
            assert 0.3 < (outputs["kept"] == 0).float().mean() < 0.7
            torch.testing.assert_close(outputs["y"], second(outputs["kept"]).detach())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats_are_split(tmp_path, dtype):
    model = SideBySide({"encoder": splittable()["encoder"][0]}).to(dtype)
    exported(model, features(*EXAMPLE, dtype), tmp_path)
    assert Plan(tmp_path, 2).collectives == (2, 0)
    with serve(tmp_path, mp=2) as served:
        assert_agrees(served, model, features(3, 6, dtype), 4 * torch.finfo(dtype).eps)


def test_a_resnet_is_split_by_channels(tmp_path):
    block = torchvision.models.resnet.Bottleneck
    resnet = torchvision.models.ResNet(block, [1, 1, 1, 1], num_classes=5, width_per_group=4)
    model = exported(SideBySide({"y": resnet}), {"x": torch.randn(2, 3, 32, 32)}, tmp_path)
    assert Plan(tmp_path, 2).share < 0.6
    with serve(tmp_path, mp=2) as served:
        assert_agrees(served, model, {"x": torch.randn(1, 3, 32, 32)})
        assert_agrees(served, model, {"x": torch.randn(3, 3, 32, 32)})
