"""Under "fast", a head and its cross-entropy run in chunks, and give plain PyTorch's step."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tugline
import tugline_hooks

HEAD_LOSS = "tugline::head_loss"
# It is odd, as published vocabularies often are.
CLASSES, WIDTH = 1031, 8


class LanguageModel(nn.Module):
    def __init__(self, bias=True, tied=False):
        super().__init__()
        self.embedding = nn.Embedding(CLASSES, WIDTH)
        self.body = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, CLASSES, bias=bias)
        if tied:
            self.head.weight = self.embedding.weight

    def hidden(self, ids):
        return self.body(self.embedding(ids)).tanh()

    def forward(self, ids):
        return self.head(self.hidden(ids))


def text(length=150, seed=0):
    """Each half has more labels than one chunk takes, and some rows have far fewer than others."""
    ids, labels = torch.randint(CLASSES, (2, 4, length), generator=torch.manual_seed(seed))
    labels[0, : length // 5] = labels[3, 5:] = -100
    return {"ids": ids, "labels": labels}


def flat(logits, labels, **keywords):
    return F.cross_entropy(logits.reshape(-1, CLASSES), labels.reshape(-1), **keywords)


def plain(m, b):
    return flat(m(b["ids"]), b["labels"])


def masked_mean(m, b):
    weights = (b["ids"] % 3).flatten()
    return (flat(m(b["ids"]), b["labels"], reduction="none") * weights).sum() / weights.sum()


def added_to_in_place(m, b):
    loss = plain(m, b)
    loss += 0.1 * m.body.weight.square().sum()
    return {"loss": loss, "twice": 2 * loss.detach()}


def two_heads(m, b):
    hidden = m.hidden(b["ids"])
    return flat(m.head(hidden), b["labels"]) + flat(hidden @ m.embedding.weight.T, b["ids"])


def with_accuracy(m, b):
    logits = m(b["ids"])
    hits = (logits.argmax(-1) == b["labels"]).float().mean()
    return {"loss": flat(logits, b["labels"]), "accuracy": hits}


def hooked(m, b):
    logits = m(b["ids"])
    logits.register_hook(lambda gradient: gradient * 3)
    return flat(logits, b["labels"])


CHUNKED = {
    "shifted": lambda m, b: flat(m(b["ids"])[:, :-1], b["labels"][:, 1:]),
    "classes second": lambda m, b: F.cross_entropy(m(b["ids"]).transpose(1, 2), b["labels"]),
    "capped": lambda m, b: flat(torch.tanh(m(b["ids"]) / 3) * 3, b["labels"]),
    "masked mean": masked_mean,
    "two heads": two_heads,
    "added to in place": added_to_in_place,
    "plain": plain,
    "sum": lambda m, b: flat(m(b["ids"]), b["labels"], reduction="sum") / 100,
    "scaled": lambda m, b: flat(m(b["ids"]).float() * 0.25, b["labels"]),
    "another ignored": lambda m, b: flat(m(b["ids"]), b["labels"].clamp(min=0), ignore_index=0),
    "time first": lambda m, b: flat(m(b["ids"]).permute(1, 0, 2), b["labels"].T),
    "separate bias": lambda m, b: flat(
        m.hidden(b["ids"]) @ m.head.weight.T + m.head.bias, b["labels"]
    ),
    "a column for each class": lambda m, b: flat(
        m.hidden(b["ids"]) @ m.head.weight.T.contiguous(), b["labels"]
    ),
}
LEFT_ALONE = {
    "hooked": hooked,
    "logits are read": with_accuracy,
    "gradient needs the loss": lambda m, b: (
        flat(m(b["ids"]), b["labels"], reduction="none").square().mean()
    ),
    "smoothed": lambda m, b: flat(m(b["ids"]), b["labels"], label_smoothing=0.1),
}


def assert_trains_like_the_script(model, loss_fn, batches=None, tolerance=2e-5, **keywords):
    """Returns whether rank 0 ran the head in chunks."""
    script = copy.deepcopy(model)
    ours, theirs = (torch.optim.SGD(each.parameters(), lr=0.5) for each in (model, script))
    batches, losses = batches or [text(), text(seed=1)], []
    keywords = {"stages": 1, "micro_batches": 2, "threads": 1} | keywords
    with tugline.Pipeline(model, loss_fn, ours, **keywords) as pipe:
        ran = tugline_hooks.time_ops(lambda: losses.extend(pipe.step(each) for each in batches))
    for batch, loss in zip(batches, losses, strict=True):
        theirs.zero_grad()
        result = loss_fn(script, batch)
        expected = result["loss"] if isinstance(result, dict) else result
        expected.backward()
        theirs.step()
        assert loss == pytest.approx(expected.item(), rel=tolerance)
    # The chunks' gradients are summed in another order.
    torch.testing.assert_close(
        model.state_dict(), script.state_dict(), rtol=10 * tolerance, atol=tolerance / 4
    )
    return HEAD_LOSS in {name for name, _ in ran}


@pytest.mark.first(6)
@pytest.mark.parametrize("name", CHUNKED)
def test_losses_that_run_in_chunks(name):
    assert assert_trains_like_the_script(LanguageModel(), CHUNKED[name])


@pytest.mark.first(3)
@pytest.mark.parametrize("name", LEFT_ALONE)
def test_losses_that_need_all_logits(name):
    assert not assert_trains_like_the_script(LanguageModel(), LEFT_ALONE[name])


def test_lengths_that_change():
    batches = [text(length) for length in (150, 20, 301, 7)]
    assert assert_trains_like_the_script(LanguageModel(), CHUNKED["shifted"], batches)


def test_a_micro_batch_without_labels():
    batch = text()
    batch["labels"][2:] = -100
    assert assert_trains_like_the_script(LanguageModel(), plain, [batch])


@pytest.mark.first(1)
@pytest.mark.parametrize("frozen", ["head", "body embedding"])
def test_frozen_parts(frozen):
    model = LanguageModel()
    for name in frozen.split():
        model.get_submodule(name).requires_grad_(False)
    assert assert_trains_like_the_script(model, plain)


@pytest.mark.first(2)
@pytest.mark.parametrize(
    "layout",
    [
        {"stages": 2, "split": ["head"], "schedule": "zero_bubble"},
        {"replicas": 2, "shard_weights": True},
        {"stages": 2, "schedule": "interleaved", "recompute": True},
        {"stages": 2, "replicas": 2},
        {"tensor_parallel": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("tied", [True, False])
def test_layouts(layout, tied):
    assert_trains_like_the_script(LanguageModel(bias=False, tied=tied), plain, **layout)


@pytest.mark.first(1)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float64, 1e-10)])
def test_other_dtypes(dtype, tolerance):
    assert assert_trains_like_the_script(LanguageModel().to(dtype), plain, tolerance=tolerance)


@pytest.mark.first(2)
@pytest.mark.parametrize("name", CHUNKED)
def test_on_a_gpu(gpu, name):
    model = LanguageModel(tied=True)
    assert assert_trains_like_the_script(model, CHUNKED[name], tolerance=1e-4, device="cuda")


def test_autocast():
    def loss_fn(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return plain(model, batch)

    assert assert_trains_like_the_script(LanguageModel(), loss_fn, tolerance=2e-2)


@pytest.mark.first(1)
@pytest.mark.parametrize(
    ("kind", "task"),
    [
        ("llama", "CausalLM"),
        ("gpt2", "CausalLM"),
        ("bert", "MaskedLM"),
        ("gemma2", "CausalLM"),
        ("roberta", "MaskedLM"),
    ],
)
def test_transformers_models(kind, task):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=CLASSES, use_cache=False, **sizes, **heads
    )
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config).eval()
    assert assert_trains_like_the_script(model, lambda m, b: m(b["ids"], labels=b["labels"]).loss)


def test_evaluation_and_a_label_out_of_range():
    model, batch = LanguageModel(), text()
    expected = plain(model, batch).item()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with tugline.Pipeline(model, plain, optimizer, stages=1, micro_batches=1) as pipe:
        losses = []
        ran = tugline_hooks.time_ops(lambda: losses.append(pipe.evaluate(batch)))
        assert HEAD_LOSS in {name for name, _ in ran}
        assert losses == [pytest.approx(expected, rel=1e-5)]
        batch["labels"][1, 1] = CLASSES
        with pytest.raises(tugline.OpError, match=f"Target {CLASSES} is out of bounds"):
            pipe.step(batch)
