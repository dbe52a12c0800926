"""Continuous batching: what a request gets does not depend on what else is being served."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn

import tugline
from served import ask, assert_close, serve
from tugline._base.native import core

WORDS = 96
SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 48,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MIXED = {"head_dim": 20, "sliding_window": 21}
MIXED["layer_types"] = ["sliding_attention", "full_attention"]
MODELS = {
    "llama": SIZES,
    # Both kinds of layer, a soft cap, and heads of no whole number of vectors.
    "gemma2": SIZES | MIXED | {"attn_logit_softcapping": 0.3},
    # Its ALiBi keeps it from having a paged decoder.
    "bloom": {"vocab_size": WORDS, "hidden_size": 48, "n_head": 6, "initializer_range": 0.2},
    "mixtral": SIZES | {"num_local_experts": 4},
    "phi3": SIZES,
    "gpt2": {"vocab_size": WORDS, "n_embd": 48, "n_layer": 2, "n_head": 3, "eos_token_id": 2},
    "qwen3": SIZES | {"head_dim": 32},
    "gpt_oss": SIZES | MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2},
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    made = {}

    def export(name):
        if name not in made:
            torch.manual_seed(0)
            config = transformers.AutoConfig.for_model(name, **MODELS[name])
            model = transformers.AutoModelForCausalLM.from_config(config)
            made[name] = model.eval().requires_grad_(False), tmp_path_factory.mktemp(name)
            tugline.export(model, {"input_ids": torch.randint(3, WORDS, (2, 6))}, made[name][1])
        return made[name]

    return export


def prompts_of(count, longest):
    """Half of them begin alike."""
    draw = random.Random(0)
    common = draw.choices(range(3, WORDS), k=40)
    return [
        common * (i % 2) + draw.choices(range(3, WORDS), k=draw.randint(1, longest))
        for i in range(count)
    ]


def begin(served, prompt, count=16, **options):
    """The log-probabilities of all tokens show every bit of the logits that matters."""
    options = {"temperature": 0.7, "seed": len(prompt), "logprobs": WORDS} | options
    return served.generate(prompt, count, end_token=[], **options)


def finish(tokens):
    return list(tokens), tokens.logprobs


def assert_are_the_models(model, prompt, tokens, logprobs):
    logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
    expected = logits.log_softmax(1)
    assert_close(torch.tensor([[p for _, p in sorted(top)] for _, top in logprobs]), expected)
    assert_close(torch.tensor([own for own, _ in logprobs]), expected[range(len(tokens)), tokens])


@pytest.mark.first(4)
@pytest.mark.parametrize(
    ("name", "pp", "mp"),
    [("llama", 1, 2), ("gemma2", 2, 1), ("bloom", 2, 1), ("mixtral", 1, 1)]
    + [(name, *layout) for name in MODELS for layout in [(1, 1), (2, 2)]],
)
def test_a_sequence_has_the_same_bits_alone_and_in_any_batch(exported, name, pp, mp):
    model, folder = exported(name)
    prompts = prompts_of(6, 150)
    with serve(folder, pp, mp, threads=1, max_batch_tokens=1000) as served:
        alone = [finish(begin(served, prompt)) for prompt in prompts]
    for prompt, result in zip(prompts[:3], alone, strict=False):
        assert_are_the_models(model, prompt, *result)
    with serve(folder, pp, mp, threads=1 if name == "bloom" else 2, max_batch_tokens=23) as served:
        for order in (-1, 1):
            streams = [begin(served, prompt) for prompt in prompts[::order]]
            assert [finish(each) for each in streams][::order] == alone
        stats = served.stats
    assert stats["batches"] < stats["generated_tokens"]
    # The second time, all but the last block of each prompt is cached.
    cached = [0 if name == "bloom" else (len(prompt) - 1) // 16 * 16 for prompt in prompts]
    assert [each.cached_tokens for each in streams] == cached


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_in_a_full_cache_sequences_wait_or_are_computed_again(exported, name):
    with serve(exported(name)[1], kv_cache_mb=1) as served:
        room = served.stats["kv_cache_tokens"]
        prompts, count = [[3 + i] * (room // 4 - 32) for i in range(5)], 60
        streams = [begin(served, prompt, count, logprobs=0) for prompt in prompts]
        together = [finish(each) for each in streams]
        stats = served.stats
        assert stats["preemptions"] > 0
        assert (stats["running"], stats["kv_cache_tokens_used"]) == (0, 0)
        # The youngest were preempted.
        for prompt, result in zip(prompts[-3:], together[-3:], strict=True):
            assert finish(begin(served, prompt, count, logprobs=0)) == result
        with pytest.raises(tugline.ConfigError, match=f"holds at most {room} .* raise kv_cache_mb"):
            served.generate([5], room)


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_a_sequence_resumes_with_the_same_tokens_and_a_bad_one_harms_no_other(exported, name):
    prompt, options = prompts_of(2, 20)[1], {"frequency_penalty": 0.5}
    with serve(exported(name)[1]) as served:
        tokens, logprobs = finish(begin(served, prompt, **options))
        resumed = begin(served, prompt, generated=tokens[:9], **options)
        for bad in ({"prompt": [*prompt, WORDS]}, {"prompt": prompt, "logit_bias": {WORDS: 1}}):
            with pytest.raises(tugline.Error, match=r"embed|has 96 tokens"):
                list(begin(served, **bad))
        assert finish(resumed) == (tokens[9:], logprobs[9:])
        assert list(begin(served, prompt, generated=tokens, **options)) == []


def test_penalties_are_those_of_transformers_and_of_openai(exported):
    model, folder = exported("llama")
    prompt, ids = [5, 6, 7], torch.tensor([[5, 6, 7]])
    greedy = {"max_new_tokens": 30, "eos_token_id": None, "do_sample": False}
    plain = model.generate(ids, **greedy)[0, 3:].tolist()
    bias = {plain[0]: -100.0, 9: 1.5}
    penalised = model.generate(
        ids, repetition_penalty=1.6, sequence_bias=[[[k], v] for k, v in bias.items()], **greedy
    )[0, 3:].tolist()
    counted = []
    for _ in range(30):
        counts = torch.bincount(torch.tensor(counted, dtype=torch.long), minlength=WORDS)
        logits = model(torch.tensor([prompt + counted])).logits[0, -1]
        counted.append(int((logits + 1.5 * (counts > 0) - 0.7 * counts).argmax()))
    assert plain not in (penalised, counted)
    with serve(folder) as served:

        def tokens(**options):
            return list(served.generate(prompt, 30, end_token=[], **options))

        assert tokens(repetition_penalty=1.6, logit_bias=bias) == penalised
        assert tokens(presence_penalty=-1.5, frequency_penalty=0.7) == counted
        for bad in ({"presence_penalty": float("nan")}, {"logit_bias": [1]}, {"logprobs": -1}):
            with pytest.raises(tugline.ConfigError, match=next(iter(bad))):
                tokens(**bad)


class Centred(nn.Module):
    """Its rows depend on one another, so calls cannot simply be joined."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(40, 900), nn.Linear(900, 40)

    def forward(self, x):
        hidden = self.first(x).relu()
        return x + self.second(hidden - hidden.mean(0))


def test_concurrent_runs_share_batches_and_keep_their_own_bits(tmp_path):
    torch.manual_seed(0)
    model = Centred().requires_grad_(False)
    tugline.export(model, {"x": torch.randn(2, 3, 40)}, tmp_path)
    inputs = [torch.randn(2 + i % 3, 2 + i % 5, 40) for i in range(200)]
    with serve(tmp_path) as served, ThreadPoolExecutor(12) as threads:
        alone = [ask(served, x=x)["output"] for x in inputs]
        together = list(threads.map(lambda x: ask(served, x=x)["output"], inputs * 2))
        assert served.stats["batches"] < 3 * len(inputs)
    assert all(map(torch.equal, together, alone * 2))
    assert_close(alone[7], model(inputs[7]))


def test_a_weak_convolution_over_the_tokens_keeps_a_16_bit_model_from_being_paged(tmp_path):
    torch.manual_seed(0)
    sizes = SIZES | {"layer_types": ["conv", "full_attention"], "initializer_range": 0.02}
    config = transformers.AutoConfig.for_model("lfm2", **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).bfloat16()
    tugline.export(model, {"input_ids": torch.randint(3, WORDS, (2, 6))}, tmp_path)
    stored = core.from_export_file((tmp_path / "program.pb").read_bytes())
    assert [decoder["is_paged"] for decoder in stored["decoders"]] == [False]
