"""Batches of calls and sequences on GPUs, against transformers on the CPU."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import library_models
import tugline
from served import ask, assert_close, serve

pytestmark = pytest.mark.timeout(120, method="thread")

WORDS = 96
SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
}
WINDOWS = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    # Its heads are so wide that a cache of 1 MiB has room for few sequences.
    "windows": lambda: transformers.Gemma3ForCausalLM(
        transformers.Gemma3TextConfig(head_dim=256, **SIZES, **WINDOWS)
    ),
    "soft cap": lambda: transformers.Gemma2ForCausalLM(
        transformers.Gemma2Config(
            head_dim=16, attn_logit_softcapping=0.2, attn_implementation="eager", **SIZES, **WINDOWS
        )
    ),
    "sinks": lambda: transformers.GptOssForCausalLM(
        transformers.GptOssConfig(
            head_dim=16, num_local_experts=4, num_experts_per_tok=2, **SIZES, **WINDOWS
        )
    ),
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)),
    "recurrent": lambda: transformers.MambaForCausalLM(
        transformers.MambaConfig(vocab_size=WORDS, hidden_size=32, num_hidden_layers=2)
    ),
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def export(name, dtype=torch.float32, **keywords):
        torch.manual_seed(0)
        model = MODELS[name]().eval().requires_grad_(False).to(dtype)
        folder = tmp_path_factory.mktemp("model")
        tugline.export(model, {"input_ids": torch.randint(3, WORDS, (2, 6))}, folder, **keywords)
        return model.float(), folder

    return export


def prompts_of(*lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(3, WORDS, (each,), generator=generator).tolist() for each in lengths]


def generate_together(served, model, prompts, count, tolerance=2e-4):
    """Checks each token against one pass of the model over the whole sequence."""
    calls = [served.generate(prompt, count, end_token=[], logprobs=0) for prompt in prompts]
    for prompt, call in zip(prompts, calls, strict=True):
        tokens = list(call)
        assert len(tokens) == count
        logits = model(input_ids=torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        logprobs = logits.log_softmax(1)
        actual = torch.tensor([logprob for logprob, _ in call.logprobs])
        # A GPU sums in another order, so of two nearly equal tokens it may take either.
        for expected in (logprobs[range(count), tokens], logprobs.amax(1)):
            torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
    return calls


LAYOUTS = pytest.mark.parametrize(("pp", "mp"), [(1, 1), (2, 2), (2, 1), (1, 2)])


@pytest.mark.first(2)
@LAYOUTS
def test_sequences_share_batches_and_prefixes_and_outgrow_the_cache(gpu, exported, pp, mp):
    model, folder = exported("windows")
    with serve(folder, pp, mp, place="GPU", kv_cache_mb=1, max_batch_tokens=24) as served:
        generate_together(served, model, prompts_of(1, 16, 37, 5), 12)
        assert served.stats["batches"] < served.stats["generated_tokens"]

        prefix, *endings = prompts_of(35, 1, 4, 9)
        generate_together(served, model, [prefix], 1)
        calls = generate_together(served, model, [prefix + each for each in endings], 4)
        assert [call.cached_tokens for call in calls] == [32] * 3

        # All prompts fit, and the whole sequences would need half as much again.
        count = served.stats["kv_cache_tokens"] // 32
        generate_together(served, model, prompts_of(*[15] * count), 30)
        assert served.stats["preemptions"] > 0
        assert served.stats["running"] == served.stats["kv_cache_tokens_used"] == 0


@pytest.mark.long
@pytest.mark.parametrize("name", ["soft cap", "sinks", "recurrent"])
def test_other_kinds_of_attention_and_state(gpu, exported, name):
    model, folder = exported(name)
    with serve(folder, place="GPU") as served:
        generate_together(served, model, prompts_of(3, 20, 20, 7), 14)


@pytest.mark.long
@LAYOUTS
def test_an_encoder_decoder(gpu, tmp_path, pp, mp):
    torch.manual_seed(0)
    model = library_models.t5(initializer_factor=2.0).eval().requires_grad_(False)
    ids = torch.randint(3, library_models.WORDS, (2, 6))
    tugline.export(model, {"input_ids": ids, "decoder_input_ids": ids[:, :4].clone()}, tmp_path)
    prompts = [[7, 9, 4], [30] * 11, [5]]
    with serve(tmp_path, pp, mp, place="GPU") as served:
        calls = [served.generate(prompt, 6, end_token=[]) for prompt in prompts]
        for prompt, call in zip(prompts, calls, strict=True):
            expected = model.generate(torch.tensor([prompt]), max_new_tokens=6, eos_token_id=None)
            assert list(call) == expected[0, 1:].tolist()


@pytest.mark.first(1)
@LAYOUTS
def test_concurrent_runs_share_batches(gpu, exported, pp, mp):
    model, folder = exported("windows")
    requests = [torch.randint(3, WORDS, (1 + i % 3, 2 + i % 17)) for i in range(32)]
    with serve(folder, pp, mp, place="GPU") as served, ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda ids: ask(served, input_ids=ids)["logits"], requests))
        assert served.stats["batches"] < len(requests)
    for ids, logits in zip(requests, answers, strict=True):
        assert_close(logits, model(input_ids=ids).logits)


@pytest.mark.first(1)
@pytest.mark.parametrize(
    ("form", "mp"), [("int4", 2), ("int8", 1), ("bfloat16", 1), ("int4", 1), ("int8", 2)]
)
def test_narrow_weights(gpu, exported, form, mp):
    keywords = {"dtype": torch.bfloat16} if form == "bfloat16" else {"quantize": form}
    model, folder = exported("llama", **keywords)
    # The logits' relative error is a few times the weights', and a wrong weight gives about 1.
    most = {"bfloat16": 0.03, "int8": 0.03, "int4": 0.35}[form]
    prompts = prompts_of(2, 19, 8)
    with serve(folder, 1, mp, place="GPU") as served:
        calls = [served.generate(prompt, 10, end_token=[], logprobs=0) for prompt in prompts]
        for prompt, call in zip(prompts, calls, strict=True):
            ids = torch.tensor([prompt + list(call)])
            logits, expected = ask(served, input_ids=ids)["logits"].float(), model(ids).logits
            assert (logits - expected).norm() < most * expected.norm()
            # The decoder has the same weights as that pass.
            likeliest = logits[0, len(prompt) - 1 : -1].log_softmax(1).amax(1)
            actual = torch.tensor([logprob for logprob, _ in call.logprobs])
            tolerance = 0.1 if form == "bfloat16" else 2e-4
            torch.testing.assert_close(actual, likeliest, rtol=0, atol=tolerance)
