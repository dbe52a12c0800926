import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torchvision
from torch import nn

import library_models
import tugline
from library_models import WORDS
from served import ask, assert_close, serve
from tugline._base.native import NODE_PROGRAM

ROOT = Path(__file__).parents[2]
LAYOUTS = [(1, 1), (2, 1), (1, 2), (2, 2)]


def resnet():
    return torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], 10)


def inputs_of(name, rows, length):
    if name == "resnet":
        return {"x": torch.randn(rows, 3, 16, 16)}
    inputs = {"input_ids": torch.randint(3, WORDS, (rows, length))}
    if name == "bert":
        inputs["attention_mask"] = (torch.arange(length) <= torch.randint(length, (rows, 1))).long()
    return inputs


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    made = {}

    def export(name):
        if name not in made:
            torch.manual_seed(0)
            # Wide enough that the tokens depend on all of the prompt.
            model = (
                resnet()
                if name == "resnet"
                else getattr(library_models, name)(initializer_range=0.3)
            )
            made[name] = model.eval().requires_grad_(False), tmp_path_factory.mktemp(name)
            tugline.export(model, inputs_of(name, 2, 6), made[name][1])
        return made[name]

    return export


def greedy(model, prompt, count):
    ids = torch.tensor([prompt])
    fixed = {"max_new_tokens": count, "eos_token_id": None, "pad_token_id": 0, "do_sample": False}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **fixed)[0, -count:].tolist()


@pytest.mark.covering
@pytest.mark.parametrize(("pp", "mp"), LAYOUTS)
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "resnet"])
def test_every_layout_gives_eager_pytorchs_outputs_and_tokens(exported, name, pp, mp):
    model, folder = exported(name)
    with serve(folder, pp, mp) as served:
        for rows, length in [(3, 11), (1, 1), (1, 4), (5, 1)]:
            inputs = inputs_of(name, rows, length)
            (actual,), expected = ask(served, **inputs).values(), model(**inputs)
            assert_close(actual, expected if name == "resnet" else expected.logits)
        if name in ("gpt2", "llama"):
            prompts = [[5], [7, 8], [9, 4, 30, 2, 11]]
            # All are in flight at once, and are read in turns.
            steps = zip(
                *(served.generate(prompt, 9, end_token=[]) for prompt in prompts), strict=True
            )
            tokens = [list(sequence) for sequence in zip(*steps, strict=True)]
            assert tokens == [greedy(model, prompt, 9) for prompt in prompts]


def test_a_sequence_ends_with_an_end_token_or_at_the_models_limit(exported):
    model, folder = exported("gpt2")
    expected = greedy(model, [5, 6], 14)
    with serve(folder, 2) as served:
        assert list(served.generate(torch.tensor([[5, 6]]), end_token=[])) == expected
        end = expected[4]
        assert (
            list(served.generate([5, 6], end_token=[WORDS, end]))
            == expected[: expected.index(end) + 1]
        )
        for prompt, count, cause in [
            ([5, 6], 15, "at most 16 tokens, so a prompt of 2 leaves room for 14 new ones, not 15"),
            ([], 1, "must have a token"),
            ([[1], [2]], 1, "has 2 rows"),
            ([1.5], 1, "whole number"),
        ]:
            with pytest.raises(tugline.ConfigError, match=cause):
                served.generate(prompt, count)
        with pytest.raises(tugline.OpError, match="wte"):
            list(served.generate([WORDS], 3))
        assert list(served.generate([5, 6], 3, end_token=[])) == expected[:3]


class Wrapper(nn.Module):
    """It gets no decoder."""

    def __init__(self, model):
        super().__init__()
        self.inner = model

    def forward(self, input_ids):
        return self.inner(input_ids, use_cache=False).logits


@pytest.mark.parametrize("kind", ["plain", "wrapped", "meta"])
def test_a_sequence_ends_where_that_of_transformers_does(kind, tmp_path):
    torch.manual_seed(0)
    model, prompt = library_models.gpt2(initializer_range=0.3).eval(), torch.tensor([[5, 6]])
    free = greedy(model, [5, 6], 12)
    second, third = list(dict.fromkeys(free))[1:3]
    model.generation_config.eos_token_id = [WORDS, second]
    expected = model.generate(prompt, max_new_tokens=12, pad_token_id=0)[0, 2:].tolist()
    options = {}
    if kind == "meta":
        # Only the folder's generation_config.json has those tokens.
        model.save_pretrained(options.setdefault("weights", tmp_path / "weights"))
        with torch.device("meta"):
            model = type(model)(model.config)
    model = Wrapper(model) if kind == "wrapped" else model
    tugline.export(model, {"input_ids": prompt}, tmp_path, **options)
    with serve(tmp_path) as served:
        assert list(served.generate(prompt, 12)) == expected == free[: free.index(second) + 1]
        assert list(served.generate(prompt, 12, end_token=[])) == free
        assert list(served.generate(prompt, 12, end_token=third)) == free[: free.index(third) + 1]


def test_a_cancelled_sequence_gives_up_its_place(exported):
    model, folder = exported("llama")
    with serve(folder, 2, max_in_flight=1, max_queue=0) as served:
        for end in ("close", "drop", "time"):
            tokens = served.generate(
                [5], 2000, end_token=[], timeout=0.05 if end == "time" else None
            )
            if end == "close":
                next(tokens)
                tokens.close()
                assert list(tokens) == []
            elif end == "time":
                with pytest.raises(TimeoutError):
                    list(tokens)
            else:
                del tokens
            # The slot's earlier cache must not show.
            assert list(served.generate([7, 8], 4, end_token=[])) == greedy(model, [7, 8], 4)


@pytest.mark.first(1)
@pytest.mark.parametrize(
    ("options", "kept"), [({}, WORDS), ({"top_k": 3}, 3), ({"top_p": 0.5}, None)]
)
def test_sampling_is_seeded_and_follows_the_models_distribution(exported, options, kept):
    model, folder = exported("gpt2")
    chances, order = (
        (model(torch.tensor([[5]])).logits[0, -1] / 0.8).softmax(0).sort(descending=True)
    )
    kept = kept or int((chances.cumsum(0) < 0.5).sum()) + 1
    expected = torch.zeros(WORDS).index_put_((order[:kept],), chances[:kept] / chances[:kept].sum())

    def sample(seed, count=1):
        return tuple(
            served.generate([5], count, end_token=[], temperature=0.8, seed=seed, **options)
        )

    with serve(folder) as served, ThreadPoolExecutor(4) as threads:
        drawn = Counter(threads.map(sample, range(600)))
        alone = sample(1, 12)
        assert alone != sample(2, 12)
    with serve(folder, 2) as served:
        assert sample(1, 12) == alone
    shares = torch.tensor([drawn[token,] / 600 for token in range(WORDS)])
    # Four standard deviations of the widest binomial.
    assert (shares - expected).abs().max() < 0.08
    assert shares[expected == 0].sum() == 0


class NoCache(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, 16), nn.Linear(16, WORDS)

    def forward(self, tokens):
        return self.head(self.words(tokens).cumsum(1).sin())


def test_a_model_without_a_cache_reads_its_whole_sequence_again(tmp_path, exported):
    torch.manual_seed(0)
    model, tokens = NoCache(), [3]
    tugline.export(model, {"tokens": torch.ones(2, 3).long()}, tmp_path)
    for _ in range(6):
        tokens.append(int(model(torch.tensor([tokens]))[0, -1].argmax()))
    with serve(tmp_path, 2) as served:
        assert list(served.generate([3], 6)) == tokens[1:]
        with pytest.raises(tugline.ConfigError, match="give max_new_tokens"):
            served.generate([3])
    with serve(exported("resnet")[1]) as served, pytest.raises(tugline.ConfigError, match="ids"):
        served.generate([3], 1)


def test_the_cpp_example_serves_a_folder_without_python(exported):
    program = ROOT / "build" / "examples" / "next_tokens"
    if not program.exists():
        pytest.skip("`./dev test` builds it")
    model, folder = exported("gpt2")
    output = subprocess.check_output([program, NODE_PROGRAM, folder, "5", "6"], text=True)
    tokens = greedy(model, [5, 6], 8)
    tokens = tokens[: tokens.index(model.generation_config.eos_token_id) + 1]
    assert output.splitlines() == [f"logits [1, 2, {WORDS}]", *map(str, tokens)]
