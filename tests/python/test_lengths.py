"""Lengths that change at every step cost two captures, and keep the plain loop's bits."""

import itertools

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import tugline
from library_models import BERT_LIKE, CASES, WORDS, own_loss
from models import MLP, Case, class_loss
from reference import Twins, assert_same_bits, pipeline, plain_step, sgd
from tugline._capture import composites, dependencies, step
from tugline._train import programs, shapes
from whole_batch import assert_gives_the_whole_batchs_step, how_it_ran

LENGTHS = [5, 6, 7, 9, 16, 3, 12, 4, 8, 11]


@pytest.fixture
def captures(monkeypatch):
    """One entry for each step that is captured."""
    made, add = [], programs.Programs._add
    monkeypatch.setattr(programs.Programs, "_add", lambda *a: made.append(1) or add(*a))
    return made


@pytest.fixture
def traces(monkeypatch):
    """For each time that the model's Python runs, whether its shapes are dynamic."""
    made, forward = [], step.Recording.forward

    def counted(recording, **keywords):
        made.append(recording.subject.dynamic is not None)
        return forward(recording, **keywords)

    monkeypatch.setattr(step.Recording, "forward", counted)
    return made


# The whole batch and a micro-batch, first with static shapes and then with dynamic ones.
TWO_CAPTURES = [False, False, True, True]


def tagger():
    layer = nn.TransformerEncoderLayer(16, 2, 24, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.Embedding(WORDS, 16), layer, nn.Linear(16, WORDS))


def tiny():
    return nn.Sequential(nn.Embedding(WORDS, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, WORDS))


def words(length, rows=4):
    return torch.randint(WORDS, (rows, length)), torch.randint(WORDS, (rows, length))


def train(build, loss_fn, batches, **keywords):
    with Twins(Case(build, None, loss_fn), stages=2, micro_batches=2, **keywords) as twins:
        for batch in batches:
            twins.step(batch)


@pytest.mark.long
def test_two_hundred_lengths(traces):
    train(tagger, class_loss, (words(2 + 77 * index % 200) for index in range(200)))
    assert traces == TWO_CAPTURES


@pytest.mark.first(1)
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "t5"])
def test_language_models(name, captures):
    def padded(length):
        ids, labels = words(length)
        mask = torch.arange(length) < torch.randint(1, length + 1, (4, 1))
        return {"input_ids": ids, "labels": labels, "attention_mask": mask.long()}

    train(CASES[name].build, CASES[name].loss_fn, map(padded, LENGTHS))
    assert len(captures) == 2


def one_layer(family, kind=transformers.AutoModelForCausalLM, **options):
    sizes = BERT_LIKE | {"num_hidden_layers": 1, "num_key_value_heads": 2, "pad_token_id": 0}
    return lambda: kind.from_config(transformers.AutoConfig.for_model(family, **sizes | options))


def text(rows, length):
    ids, mask = (
        words(length, rows)[0],
        torch.arange(length) < torch.randint(2, length + 1, (rows, 1)),
    )
    return {"input_ids": ids, "labels": ids.masked_fill(~mask, -100), "attention_mask": mask.long()}


def unpadded_text(rows, length):
    return dict.fromkeys(("input_ids", "labels"), words(length, rows)[0])


def labelled_text(rows, length):
    return text(rows, length) | {"labels": torch.randint(2, (rows,))}


def translation(rows, length):
    """The target's length changes only after the second batch."""
    return text(rows, length) | {"labels": words(4 if rows == 16 else rows + 1, rows)[0]}


NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
FAMILIES = {
    "mixtral with a window": (one_layer("mixtral", num_local_experts=4, sliding_window=8), text),
    "a classifier": (
        one_layer("bert", transformers.AutoModelForSequenceClassification, **NO_DROPOUT),
        labelled_text,
    ),
    "a balancing term": (
        one_layer("mixtral", num_local_experts=4, output_router_logits=True),
        text,
    ),
    "llama": (one_layer("llama"), unpadded_text),
    "qwen3": (one_layer("qwen3", head_dim=8), text),
    "gemma3": (one_layer("gemma3_text", head_dim=8, sliding_window=8), text),
    "mistral": (one_layer("mistral", sliding_window=8), text),
    "lora": (CASES["lora"].build, text),
    "t5": (CASES["t5"].build, translation),
}
# The default is 8 micro-batches, so these have 2 rows, then 2 or 1, then 1, then 4 or 3.
ROWS_AND_LENGTHS = [(16, 6), (16, 11), (13, 16), (5, 8), (2, 2), (27, 7)]


@pytest.mark.first(1)
@pytest.mark.parametrize("name", FAMILIES)
def test_by_default_two_captures_serve_all_rows_and_lengths(name, traces):
    build, make = FAMILIES[name]
    batches = [make(*each) for each in ROWS_AND_LENGTHS]
    assert_gives_the_whole_batchs_step(Case(build, None, own_loss), batches, stages=2)
    assert traces == TWO_CAPTURES


def two_sequences(model, batch):
    return class_loss(model, batch[:2]) + class_loss(model, batch[2:])


def in_batch_negatives(model, batch):
    rows = model(batch[0])[:, -3:].mean(1)
    return F.cross_entropy(rows @ rows.T, torch.arange(rows.shape[0]))


@pytest.mark.first(1)
@pytest.mark.parametrize(
    ("loss_fn", "way"), [(two_sequences, "one pass"), (in_batch_negatives, "tail")]
)
def test_dimensions_that_change_later_are_foreseen(loss_fn, way, traces):
    batches = [(*words(n, rows), *words(20 - rows // 2, rows)) for rows, n in ROWS_AND_LENGTHS]
    pipe = assert_gives_the_whole_batchs_step(Case(tiny, None, loss_fn), batches, stages=2)
    assert (traces, how_it_ran(pipe)) == (TWO_CAPTURES, way)


def test_the_second_batch_may_be_the_short_one(traces):
    batches = [words(6, 16), words(9, 5), words(7, 16)]
    assert_gives_the_whole_batchs_step(Case(tiny, None, class_loss), batches, stages=2)
    assert traces == TWO_CAPTURES


def test_uneven_micro_batches_share_one_trace(traces):
    train(tiny, class_loss, (words(5 + rows % 3, rows) for rows in (4, 5, 7, 6)))
    assert traces == TWO_CAPTURES


def test_a_last_short_batch_of_a_fixed_length_stays_static(traces):
    train(tiny, class_loss, (words(5, rows) for rows in (8, 8, 6, 8, 6)))
    assert traces == [False] * 4


def test_a_squeeze_is_not_run_on_a_single_row_that_it_was_not_captured_for(captures):
    def loss_fn(model, batch):
        scores = model(batch[0]).mean((1, 2), keepdim=True).squeeze()
        return (scores.unsqueeze(-1) - batch[1].float()).square().mean()

    batches = [words(6, 16), words(9, 16), words(7, 13)]
    assert_gives_the_whole_batchs_step(Case(tiny, None, loss_fn), batches, stages=2)
    assert len(captures) == 3


@pytest.mark.first(1)
@pytest.mark.parametrize(
    "reduce", [lambda x: x.sum() / (x.shape[0] // 2), lambda x: x[-20:, :].mean()]
)
def test_a_cut_that_is_right_for_some_numbers_of_rows_is_not_used_for_others(reduce):
    case = Case(tiny, None, lambda model, batch: reduce(model(batch[0]).square().mean(2)))
    assert_gives_the_whole_batchs_step(
        case, [words(4, 16), words(5, 16), words(6, 27)], stages=1, micro_batches=8
    )


def test_rows_that_cannot_be_dynamic_leave_the_length_dynamic(captures):
    def loss_fn(model, batch):
        return class_loss(model, batch) * (0.3 * batch[0].shape[0])

    train(tiny, loss_fn, map(words, LENGTHS), accumulates=True)
    assert len(captures) == 2


class Bookkeeper(nn.Sequential):
    def __init__(self, note):
        super().__init__(*tiny())
        self.note, self.calls, self.total, self.scale = note, 0, 0, None

    def forward(self, ids):
        self.note(self, ids)
        return super().forward(ids)


def counts_calls(model, ids):
    model.calls += 1


def sets_a_flag_once(model, ids):
    if model.scale is None:
        model.scale = 2


def counts_tokens(model, ids):
    model.total += ids.numel()


def keeps_the_length(model, ids):
    model.scale = ids.shape[1]


@pytest.mark.first(3)
@pytest.mark.parametrize(
    ("note", "count"),
    [(counts_calls, 2), (sets_a_flag_once, 2), (counts_tokens, 4), (keeps_the_length, 4)],
)
def test_a_forward_pass_that_changes_python_objects(note, count, captures):
    with Twins(
        Case(lambda: Bookkeeper(note), None, class_loss), stages=1, micro_batches=1
    ) as twins:
        for length in LENGTHS[:4]:
            twins.step(words(length))
            ours, plain = ((m.calls, m.total, m.scale) for m in twins.models)
            assert ours == plain
    assert len(captures) == count


def test_a_log_outside_the_model_gets_the_length_of_each_capture():
    model, seen = tiny(), []

    def loss_fn(model, batch):
        seen.append(batch[0].shape[1])
        return class_loss(model, batch)

    with pipeline(model, loss_fn, sgd(model.parameters()), stages=1) as pipe:
        for length in LENGTHS:
            pipe.step(words(length))
    assert repr(seen) == "[5, 6]"


def test_indexing_gives_torchs_views():
    x, items = (
        torch.rand(3, 4, 5),
        [slice(None), slice(9), slice(1, None, 2), slice(-3, -1), -1, None],
    )
    for index in [*itertools.product([*items, ...], repeat=3), (), (slice(None),)]:
        if sum(item is ... for item in index) > 1:
            continue
        expected = x[index]
        with composites.decomposed():
            view = x[index]
        assert view is not x
        assert (view.shape, view.stride()) == (expected.shape, expected.stride()), index
        assert view.data_ptr() == expected.data_ptr()


def test_recompute_on_batches_that_are_views(captures):
    texts = (words(length + 1)[0] for length in LENGTHS)
    train(tiny, class_loss, ((each[:, :-1], each[:, 1:]) for each in texts), recompute=True)
    assert len(captures) == 2


def test_pieces_whose_rows_and_lengths_differ(captures):
    model, plain = (Case(tiny, None, None).model() for _ in range(2))
    optimizer = sgd(plain.parameters())
    with pipeline(model, class_loss, sgd(model.parameters()), stages=2) as pipe:
        for length in LENGTHS:
            pieces = [words(length, 2), words(length + 20, 2 + length % 4)]
            optimizer.zero_grad()
            for piece in pieces:
                share = len(piece[0]) / sum(len(ids) for ids, _ in pieces)
                (class_loss(plain, piece) * share).backward()
            optimizer.step()
            pipe.step(micro_batches=pieces)
    assert_same_bits(model.state_dict(), plain.state_dict())
    assert len(captures) == 2


def test_pieces_with_the_same_plain_leaves_share_one_look_at_the_model(monkeypatch):
    def loss_fn(model, batch):
        return class_loss(model, batch[:2]) * batch[2]

    looks, scan = [], dependencies.DependencyTracker.scan
    monkeypatch.setattr(
        dependencies.DependencyTracker, "scan", lambda *a: looks.append(1) or scan(*a)
    )
    model, plain = (Case(tiny, None, None).model() for _ in range(2))
    optimizer = sgd(plain.parameters())
    pieces = [(*words(5 + index % 3), 2 + index % 2) for index in range(8)]
    with pipeline(model, loss_fn, sgd(model.parameters()), stages=2) as pipe:
        for _ in range(2):
            optimizer.zero_grad()
            for piece in pieces:
                (loss_fn(plain, piece) / 8).backward()
            optimizer.step()
            looks.clear()
            pipe.step(micro_batches=pieces)
    assert_same_bits(model.state_dict(), plain.state_dict())
    assert len(looks) == 2


def test_fast_and_evaluate(captures):
    def logits(model, batch):
        return model(batch[0])

    model, plain = (Case(tiny, None, None).model() for _ in range(2))
    optimizer = sgd(plain.parameters())
    with pipeline(model, class_loss, sgd(model.parameters()), stages=2, numerics="fast") as pipe:
        for batch in (words(length, 8) for length in LENGTHS):
            pipe.step(batch)
            plain_step(plain, class_loss, optimizer, batch, 4)
            assert pipe.evaluate(batch) == pytest.approx(class_loss(plain, batch).item())
            torch.testing.assert_close(pipe.evaluate(batch, logits), logits(plain, batch))
    assert len(captures) == 3 * 2


def test_a_length_for_which_an_assumption_fails_is_captured_again(captures):
    def loss_fn(model, batch):
        return class_loss(model, batch) * (2 if batch[0].shape[1] > 10 else 3)

    train(tiny, loss_fn, map(words, [*LENGTHS, 1, 10]))
    assert len(captures) == 4


def test_a_free_length_beside_a_size_that_depends_on_the_data(captures):
    def loss_fn(model, batch):
        kept = batch[1] > 5
        return F.cross_entropy(model(batch[0])[kept], batch[1][kept])

    train(tiny, loss_fn, map(words, LENGTHS), accumulates=True)
    assert len(captures) < len(LENGTHS)


@pytest.mark.first(1)
@pytest.mark.parametrize(
    "scale",
    [
        lambda length: sum(range(length)),
        lambda length: 0.1 * length * 0.3,
        lambda length: 2 if type(length) is int else 3,
    ],
)
def test_a_loss_that_needs_the_length_gets_a_capture_for_each(scale, captures, traces):
    def loss_fn(model, batch):
        return class_loss(model, batch) / scale(batch[0].shape[1])

    with Twins(Case(tiny, None, loss_fn), stages=2, micro_batches=2) as twins:
        for index, length in enumerate(LENGTHS[:5]):
            traces.clear()
            twins.step(words(length))
            assert any(traces) == (index in (1, 2))
    assert len(captures) == 5


def checked_loss(model, batch):
    assert (batch[1] >= 0).any(1).all()
    return class_loss(model, batch)


def branching_loss(model, batch):
    return class_loss(model, batch) * (2 if (batch[1] >= 0).any(1).all() else 3)


@pytest.mark.first(1)
@pytest.mark.parametrize("row", [0, -1])
def test_a_guard_on_the_batch(row, captures):
    bad = words(20)
    bad[1][row] = -100
    with Twins(Case(tiny, None, checked_loss), stages=2, micro_batches=2) as twins:
        for length in LENGTHS:
            twins.step(words(length))
        assert len(captures) == 2
        for _ in range(3):
            with pytest.raises(tugline.CaptureError, match=r"test_lengths.py:(?s:.*)any\(1\)"):
                twins.pipe.step(bad)
        twins.check()
        captures.clear()
        for length in (20, 21, 22):
            twins.step(words(length))
        assert not captures


def test_a_rare_branch_does_not_become_the_one_for_its_length():
    rare = words(20)
    rare[1][-1] = -100
    batches = [*map(words, LENGTHS), rare, words(20)]
    assert_gives_the_whole_batchs_step(Case(tiny, None, branching_loss), batches, micro_batches=2)


def test_a_guard_on_a_value_that_follows_the_length(captures, monkeypatch):
    def loss_fn(model, batch):
        return class_loss(model, batch) / (batch[1] >= 0).sum().item()

    def logits(model, batch):
        return model(batch[0]) / (batch[1][0] >= 0).sum().item()

    tries, for_step = [], programs.Programs.for_step
    monkeypatch.setattr(
        programs.Programs, "for_step", lambda *a, **k: tries.append(1) or for_step(*a, **k)
    )
    with Twins(Case(tiny, None, loss_fn), stages=2, micro_batches=1) as twins:
        for batch in map(words, LENGTHS[:8]):
            twins.step(batch)
            outputs = twins.pipe.evaluate(batch, logits)
            torch.testing.assert_close(outputs, logits(twins.plain_model, batch))
        assert twins.pipe.steps_done == 8
    assert (len(captures), len(tries)) == (2 * 8, 2 * (8 + 2))


def test_a_list_of_the_same_values_in_another_shape():
    def loss_fn(model, batch):
        return class_loss(model, batch) / len((batch[0] >= 0).tolist())

    shapes = [(2, 6), (3, 8), (5, 10), (6, 8), (4, 12), (12, 4)]
    train(tiny, loss_fn, (words(length, rows) for length, rows in shapes), accumulates=True)


class Products(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.embed = nn.Embedding(WORDS, 8)
        self.attention = nn.MultiheadAttention(8, 2, bias=False, batch_first=True)
        self.weight = nn.Parameter(torch.randn(8, 8) / 3)
        self.register_buffer("frozen", torch.randn(8, 8) / 3)
        self.head = nn.Linear(8, WORDS)
        self.wiring = wiring

    def forward(self, ids):
        return self.head(self.wiring(self, self.embed(ids)))


def in_bfloat16(m, x):
    with torch.autocast("cpu", torch.bfloat16):
        return (x @ x.mT @ F.linear(x, m.weight)).float() / 100


PRODUCTS = {
    "folded": lambda m, x: x @ m.weight + x @ m.frozen + (m.weight @ x.mT).mT,
    "batched": lambda m, x: (x @ x.mT).softmax(-1) @ x + (m.frozen @ x.mT).mT + x @ m.weight[None],
    "vectors": lambda m, x: x * (x @ m.weight[0] + m.frozen[0] @ x.mT)[..., None].tanh(),
    "strided": lambda m, x: F.linear(x.transpose(0, 1), m.frozen, m.weight[0]).transpose(0, 1),
    "einsum": lambda m, x: torch.einsum("bnd,bmd,bme->bne", x, x, x).tanh(),
    "multi_head": lambda m, x: m.attention(x, x, x)[0],
    "math_attention": lambda m, x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "checkpointed": lambda m, x: checkpoint(lambda: (x @ m.weight).sin(), use_reentrant=False),
    "autocast": in_bfloat16,
}


@pytest.mark.first(3)
@pytest.mark.parametrize("name", PRODUCTS)
def test_each_way_to_a_matmul(name, captures):
    train(lambda: Products(PRODUCTS[name]), class_loss, map(words, LENGTHS[:6]))
    assert len(captures) == 2


def test_probabilities_as_the_target(captures):
    def loss_fn(model, batch):
        return F.cross_entropy(model(batch[0]).mT, batch[1], label_smoothing=0.1)

    train(tiny, loss_fn, ((words(n)[0], torch.randn(4, WORDS, n).softmax(1)) for n in LENGTHS[:6]))
    assert len(captures) == 2


class Recurrent(nn.Module):
    def __init__(self, kind=nn.LSTM, batch_first=True, **keywords):
        super().__init__()
        self.embed = nn.Embedding(WORDS, 8)
        self.rnn = kind(8, 12, batch_first=batch_first, **keywords)
        self.head = nn.Linear((self.rnn.proj_size or 12) * (1 + self.rnn.bidirectional), WORDS)

    def forward(self, ids):
        if self.rnn.batch_first:
            return self.head(self.rnn(self.embed(ids))[0])
        outputs, (hidden, cell) = self.rnn(self.embed(ids.T))
        return self.head((outputs + hidden[0] * cell[-1]).transpose(0, 1))


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, 8)
        self.body = nn.Sequential(nn.Conv1d(8, 8, 3, padding=1), nn.BatchNorm1d(8), nn.ReLU(True))
        self.head = nn.Linear(8, WORDS)

    def forward(self, ids):
        return self.head(self.body(self.embed(ids).mT).mT)


@pytest.mark.first(2)
@pytest.mark.covering
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        Recurrent,
        lambda: Recurrent(num_layers=2, bidirectional=True),
        lambda: Recurrent(num_layers=2, batch_first=False, bias=False),
        Convolutional,
    ],
)
def test_lstms_and_batch_norm(build, recompute, captures):
    train(build, class_loss, map(words, LENGTHS), recompute=recompute)
    assert len(captures) == 2


@pytest.mark.parametrize("build", [Recurrent, Convolutional])
def test_lstms_and_batch_norm_fast_and_in_eval_mode(build, captures):
    model, plain = (Case(build, None, None).model() for _ in range(2))
    optimizer = sgd(plain.parameters())
    with pipeline(model, class_loss, sgd(model.parameters()), stages=2, numerics="fast") as pipe:
        for batch in (words(length, 8) for length in LENGTHS):
            pipe.step(batch)
            plain_step(plain.train(), class_loss, optimizer, batch, 4)
            expected = class_loss(plain.eval(), batch).item()
            assert pipe.evaluate(batch) == pytest.approx(expected, rel=1e-5)
    assert len(captures) == 2 * 2


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("keywords", [{"kind": nn.GRU}, {"proj_size": 4}])
def test_an_rnn_that_loops_over_the_length_gets_a_capture_for_each(keywords, captures):
    train(lambda: Recurrent(**keywords), class_loss, map(words, LENGTHS[:6]))
    assert len(captures) == 6


@pytest.mark.parametrize(
    "upsample",
    [
        lambda h, x: F.interpolate(h, scale_factor=2),
        lambda h, x: F.interpolate(h, x.shape[2:]),
    ],
)
def test_images_of_changing_size(upsample, captures):
    def build():
        down = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2)
        return nn.Sequential(nn.Sequential(*down), nn.Conv2d(4, 3, 3, padding=1))

    def loss_fn(model, x):
        return F.mse_loss(model[1](upsample(model[0](x), x)), x)

    train(build, loss_fn, (torch.randn(4, 3, 2 * n, 40 - 2 * n) for n in LENGTHS))
    assert len(captures) == 2


@pytest.mark.first(1)
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(*tiny()[:3], nn.Dropout(0.3), nn.Linear(8, WORDS)),
        lambda: Recurrent(num_layers=2, dropout=0.3),
    ],
)
def test_dropout_draws_the_masks_of_fixed_sizes(build, captures, monkeypatch):
    batches = [words(length) for length in LENGTHS[:7]]

    def trained():
        model = Case(build, None, None).model()
        with pipeline(model, class_loss, sgd(model.parameters()), stages=2, seed=1) as pipe:
            for batch in batches:
                pipe.step(batch)
        return model.state_dict()

    free = trained()
    assert len(captures) == 2
    monkeypatch.setattr(shapes, "_MAX_DOMAINS", 0)
    assert_same_bits(free, trained())


def test_a_step_that_is_tried_again_gets_its_batch_as_it_was():
    def loss_fn(model, batch):
        x = model(batch[0].mul_(2))
        return (x * 2 if torch.ones_like(x).sum() < 400 else x).square().mean()

    def batch_of(length):
        torch.manual_seed(length)
        return torch.randn(4, length, 16), torch.ones(4)

    model, plain = MLP.model(), MLP.model()
    optimizer = sgd(plain.parameters())
    with pipeline(model, loss_fn, sgd(model.parameters()), stages=1, micro_batches=1) as pipe:
        for length in (2, 3, 4, 5, 8):
            assert pipe.step(batch_of(length)) == plain_step(
                plain, loss_fn, optimizer, batch_of(length), 1
            )
