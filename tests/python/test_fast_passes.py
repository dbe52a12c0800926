"""Each rewrite of "fast" applies where it should, and keeps the result of plain PyTorch."""

import functools
import math
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tugline
import tugline_hooks
from models import (
    RESNET,
    TIED,
    Case,
    RandomGraph,
    Wired,
    class_loss,
    images,
    regression,
    regression_loss,
    sentences,
)
from reference import (
    assert_same_bits,
    distance,
    pipeline,
    plain_step,
    sgd,
    train_in_a_pipeline,
    train_plain,
)

needs_vectors = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs AVX2"
)


def assert_keeps_the_result(case, **keywords):
    """Returns the names of the ops that rank 0 ran."""
    model = case.model()
    keywords = {"stages": 1, "numerics": "fast"} | keywords
    with pipeline(model, case.loss_fn, sgd(model.parameters()), **keywords) as pipe:
        ran = tugline_hooks.time_ops(lambda: [pipe.step(batch) for batch in case.batches(3)])
    # Three steps of float32 beside float64.
    torch.testing.assert_close(
        model.state_dict(),
        train_plain(case, torch.float64, 4 if [*model.buffers()] else 1),
        rtol=1e-4,
        atol=1e-5,
        check_dtype=False,
    )
    return {name for name, _ in ran}


def wired(wiring, **members):
    return regression(lambda: Wired(wiring, **members))


def through(activation):
    return wired(lambda m, x: m.b(activation(m.a(x))))


def gelu_written_out(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3.0))))


def overwrites_a_step(m, x):
    hidden = m.a(x) * 2
    bent = (hidden + 1).tanh() * x
    return m.b(hidden.mul_(3) + bent)


class Attends(nn.Module):
    def __init__(self, **keywords):
        super().__init__()
        self.embed, self.project = nn.Embedding(50, 24, padding_idx=7), nn.Linear(24, 72)
        self.head = nn.Linear(24, 50)
        self.keywords = keywords

    def forward(self, ids):
        heads = self.project(self.embed(ids)).unflatten(-1, (3, 2, 12)).permute(2, 0, 3, 1, 4)
        seen = F.scaled_dot_product_attention(*heads, **self.keywords)
        return self.head(seen.transpose(1, 2).flatten(2))


def classified(**keywords):
    def loss_fn(model, batch):
        losses = F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten(), **keywords)
        return losses.mean() / 8

    return Case(Attends, sentences, loss_fn)


def attending(**keywords):
    return Case(lambda: Attends(**keywords), sentences, class_loss)


BLIND_FIRST_ROW = torch.ones(8, 8, dtype=torch.bool).tril(-1)

# The case, an op that it must run, and one that it must not.
REWRITES = {
    "transposes": (through(torch.sin), "matmul", "aten::t"),
    "weight gradients": (through(torch.sin), "add_matmul_", "aten::add_"),
    "bias gradients": (through(torch.sin), "add_all_rows_", "aten::sum"),
    "the first gradient": (through(torch.sin), "matmul", "aten::ones_like"),
    "squared error": (through(torch.sin), "mean_squared_error", "aten::mse_loss_backward"),
    "relu": (through(torch.relu), "matmul_relu", "aten::threshold_backward"),
    "gelu": (through(F.gelu), "elementwise", "aten::gelu_backward"),
    "gelu written out": (through(gelu_written_out), "elementwise", "aten::tanh"),
    "gates": (through(lambda x: F.silu(x) * (-x).sigmoid() / 2 - x), "elementwise", "aten::silu"),
    "an overwritten step": (wired(overwrites_a_step), "elementwise", "aten::tanh"),
    "embedding": (attending(), "add_to_rows_", "aten::embedding_dense_backward"),
    "attention": (attending(scale=0.5), "short_attention_backward", "aten::bmm"),
    "causal attention": (attending(is_causal=True), "short_attention", "aten::bmm"),
    "a blind query": (attending(attn_mask=BLIND_FIRST_ROW), "short_attention", "aten::bmm"),
    "cross-entropy": (classified(ignore_index=3), "cross_entropy_backward", "aten::_log_softmax"),
    "its sum": (classified(reduction="sum"), "cross_entropy", "aten::_log_softmax"),
    "its rows": (classified(reduction="none"), "cross_entropy", "aten::_log_softmax"),
    "smoothed labels": (classified(label_smoothing=0.1), "matmul", "tugline::cross_entropy"),
}
LAYERS = {
    "batch norm": (lambda: nn.BatchNorm2d(5, momentum=0.3), "batch_norm_backward"),
    "bare batch norm": (
        lambda: nn.BatchNorm2d(5, affine=False, track_running_stats=False),
        "batch_norm",
    ),
    "max pool": (lambda: nn.MaxPool2d((3, 2), (2, 1), 1), "max_pool"),
    "abutting max pool": (lambda: nn.MaxPool2d(3), "max_pool"),
}


@needs_vectors
@pytest.mark.parametrize("name", REWRITES)
def test_a_rewrite_applies_and_keeps_the_result(name):
    case, present, absent = REWRITES[name]
    ran = assert_keeps_the_result(case)
    assert f"tugline::{present}" in ran
    assert absent not in ran


@needs_vectors
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_gets_our_kernel_and_keeps_its_result(name):
    layer, present = LAYERS[name]

    def build():
        tail = [nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(5, 5)]
        return nn.Sequential(nn.Conv2d(3, 5, 3), layer(), *tail)

    assert f"tugline::{present}" in assert_keeps_the_result(Case(build, images, class_loss))


class GatedAttention(Attends):
    def forward(self, ids):
        scores = super().forward(ids)[:, :, :]
        return F.silu(scores) * scores.tanh()


class Convolutions(nn.Sequential):
    def __init__(self):
        stem = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.MaxPool2d(2)
        wide = nn.Conv2d(4, 128, (3, 2), (2, 1), (2, 1), (2, 1)), nn.Tanh()
        super().__init__(*stem, *wide, nn.Conv2d(128, 5, 1))

    def forward(self, x):
        return super().forward(x).mean((2, 3))


# The model, its loss, a batch of a given length, the lengths, and ops that it must run. The last
# lengths are beyond those for which the kernels were chosen.
DYNAMIC = {
    "attention": (
        lambda: GatedAttention(is_causal=True),
        class_loss,
        lambda n: (torch.randint(50, (4, n)), torch.randint(50, (4, n))),
        [8, 9, 2, 33, 520],
        {"short_attention", "short_attention_backward", "elementwise", "cross_entropy"},
    ),
    "regression": (
        lambda: Wired(lambda m, x: m.b(m.a(x.flatten(0, 1)).relu()).view(x.shape)),
        regression_loss,
        lambda n: (torch.randn(4, n, 16), torch.randn(4, n, 16)),
        [8, 9, 2, 300],
        {"matmul_relu", "mean_squared_error", "mean_squared_error_backward"},
    ),
    "images": (
        Convolutions,
        class_loss,
        lambda n: (torch.randn(4, 3, n, n + 3), torch.randint(5, (4,))),
        [8, 9, 14, 41],
        {"batch_norm", "batch_norm_backward", "max_pool", "im2col", "col2im"},
    ),
}
ARITHMETIC_ON_SIZES = {"tugline::size"} | {
    f"aten::{name}" for name in ("item", "scalar_tensor", "add", "mul", "floor_divide", "maximum")
}


@needs_vectors
@pytest.mark.first(1)
@pytest.mark.parametrize("name", DYNAMIC)
def test_dynamic_shapes_get_the_same_rewrites_and_keep_the_result(name):
    build, loss_fn, make, lengths, present = DYNAMIC[name]
    case = Case(build, None, loss_fn)
    model, plain, truth = case.model(), case.model(), case.model().double()
    batches, ran = [*map(make, lengths)], []
    keywords = {"stages": 1, "micro_batches": 2, "numerics": "fast"}
    with pipeline(model, loss_fn, sgd(model.parameters()), **keywords) as pipe:
        for batch in batches[:2]:
            pipe.step(batch)
        for batch in batches:
            timed = tugline_hooks.time_ops(functools.partial(pipe.step, batch))
            ran.append(Counter(op for op, _ in timed))
    static, dynamic, *others = ran
    assert {f"tugline::{op}" for op in present} <= static.keys()
    assert static - dynamic == Counter()
    assert "tugline::size" in dynamic - static
    assert (dynamic - static).keys() <= ARITHMETIC_ON_SIZES
    assert others == [dynamic] * len(others)

    for each, dtype in ((plain, torch.float32), (truth, torch.float64)):
        optimizer = sgd(each.parameters())
        for batch in batches[:2] + batches:
            cast = [t.to(dtype) if t.is_floating_point() else t for t in batch]
            plain_step(each, loss_fn, optimizer, cast, 2)
    error, plain_error = (distance(m.state_dict(), truth.state_dict()) for m in (model, plain))
    assert error <= 2 * plain_error


def test_max_pool_picks_the_pixel_that_libtorch_picks():
    values = torch.tensor([0.0, -0.0, 1, -1, math.inf, -math.inf, math.nan])
    pixels = values[torch.randint(7, (2, 3, 9, 8), generator=torch.Generator().manual_seed(0))]
    assert_keeps_the_result(through(torch.sin))  # The ops are registered with the first job.
    ours = torch.ops.tugline.max_pool(pixels, [2, 2, 2, 1, 1, 0, 1, 1])
    theirs = F.max_pool2d(pixels, 2, (2, 1), (1, 0), return_indices=True)
    assert_same_bits(dict(enumerate(ours)), dict(enumerate(theirs)))


def test_a_class_that_does_not_exist_is_named():
    case = classified()
    model, (ids, target) = case.model(), case.batches(1)[0]
    with (
        pipeline(model, case.loss_fn, sgd(model.parameters()), stages=1, numerics="fast") as pipe,
        pytest.raises(tugline.OpError, match="Target 50 is out of bounds"),
    ):
        pipe.step((ids, torch.full_like(target, 50)))


def test_threads_share_each_kernel():
    def build():
        widths = [nn.Embedding(50, 96), nn.Linear(96, 700), nn.GELU(), nn.Linear(700, 300)]
        return nn.Sequential(*widths, nn.ReLU(), nn.Linear(300, 900))

    def batch(rows):
        return torch.randint(50, (rows, 60)), torch.randint(900, (rows, 60))

    assert_keeps_the_result(Case(build, batch, class_loss), threads=2)


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_with_shared_weights_and_writes_keep_their_result(seed):
    schedule = ["zero_bubble", "interleaved"][seed % 2]
    assert_keeps_the_result(regression(lambda: RandomGraph(seed)), stages=2, schedule=schedule)


@pytest.mark.first(1)
@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble", "interleaved"])
def test_a_tied_weights_gradient_crosses_once_a_step(schedule):
    model = TIED.model()
    keywords = {"numerics": "fast", "schedule": schedule}
    with pipeline(model, TIED.loss_fn, sgd(model.parameters()), **keywords) as pipe:
        pipe.step(TIED.batches(1)[0])
        names = [task["name"] for task in pipe._core.estimate()["graph"]["tasks"]]
    assert sum(name.startswith("share.") for name in names) == 1
    assert_keeps_the_result(TIED, stages=2, schedule=schedule)


@pytest.mark.parametrize("case", [RESNET, TIED, through(gelu_written_out)])
def test_recomputation_changes_no_bit(case):
    keywords = {"numerics": "fast", "stages": 1}
    assert_same_bits(
        train_in_a_pipeline(case, recompute=True, **keywords), train_in_a_pipeline(case, **keywords)
    )


def test_partial_sums_are_added_up_before_they_are_clipped():
    fast, exact = (
        train_in_a_pipeline(TIED, numerics=numerics, stages=3, clip_grad_norm=0.1)
        for numerics in ("fast", "exact")
    )
    torch.testing.assert_close(fast, exact)
