"""Repeated layers skip shape inference, and their programs are the same as without that."""

import copy
import gc
import os
import threading

import pytest
import torch
from torch import nn

import tugline
from library_models import CASES
from models import Case, class_loss, regression, vectors
from tugline._base import torch_private as private
from tugline._base.torch_private import fakes, symbolic
from tugline._capture import inference_cache
from tugline._capture.garbage import collector_paused
from tugline._train.programs import Programs
from whole_batch import assert_gives_the_whole_batchs_step, plain_sgd


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch):
    monkeypatch.setattr(inference_cache, "_static_entries", {})


@pytest.fixture
def programs(monkeypatch):
    made, add = [], Programs._add

    def spy(self, result):
        made.extend(copy.deepcopy(part.program) for part in result.parts)
        add(self, result)

    monkeypatch.setattr(Programs, "_add", spy)
    return made


@pytest.fixture
def inferred(monkeypatch):
    """The ops of the model that have reached the fake mode."""
    ops, call = [], inference_cache.InferenceCache.call

    def spy(self, op, args, kwargs, infer):
        return call(self, op, args, kwargs, lambda: ops.append(op) or infer())

    monkeypatch.setattr(inference_cache.InferenceCache, "call", spy)
    return ops


def train(case, batches):
    model = case.model()
    with tugline.Pipeline(model, case.loss_fn, plain_sgd(model), stages=1, micro_batches=2) as pipe:
        return [pipe.step(batch) for batch in batches]


def assert_the_cache_changes_nothing(case, batches, programs, monkeypatch):
    programs.clear()
    losses, cached = train(case, batches), programs[:]
    programs.clear()
    monkeypatch.setattr(inference_cache, "_depends_only_on_metadata", lambda op: False)
    assert train(case, batches) == losses
    assert repr(programs) == repr(cached)


def tagger(depth):
    def build():
        layers = (nn.TransformerEncoderLayer(8, 2, 12, 0.0, batch_first=True) for _ in range(depth))
        return nn.Sequential(nn.Embedding(20, 8), *layers, nn.Linear(8, 20))

    return Case(build, None, class_loss)


def words(*lengths):
    torch.manual_seed(0)
    return [(torch.randint(20, (4, n)), torch.randint(20, (4, n))) for n in lengths]


@pytest.mark.long
@pytest.mark.first(1)
@pytest.mark.parametrize("name", sorted(CASES, key=lambda name: name != "llama"))
def test_a_library_model_has_the_same_program(name, programs, monkeypatch):
    case, batches = CASES[name], CASES[name].batches(1, 4)
    # torch's own cache forgets that two results of an LSTM's backward op share their memory.
    train(case, batches)
    inference_cache._static_entries.clear()
    assert_the_cache_changes_nothing(case, batches, programs, monkeypatch)


def test_dynamic_shapes_have_the_same_program(programs, monkeypatch):
    case = Case(lambda: nn.Sequential(nn.Embedding(20, 20), *tanh_layers(3)), None, class_loss)
    assert_the_cache_changes_nothing(case, words(5, 6, 7, 9), programs, monkeypatch)
    assert any("symbolic_sizes" in variable for variable in programs[-1]["variables"])


def tanh_layers(depth):
    return [each for _ in range(depth) for each in (nn.Linear(20, 20), nn.Tanh())]


def test_more_layers_and_later_captures_infer_nothing_more(inferred):
    train(tagger(2), words(5))
    assert inferred
    inferred.clear()
    train(tagger(5), words(5))
    assert inferred == []


def test_more_layers_infer_nothing_more_with_dynamic_shapes(inferred, programs):
    counts = []
    for depth in (2, 6):
        inference_cache._static_entries.clear()
        inferred.clear()
        model = nn.Sequential(nn.Embedding(20, 20), *tanh_layers(depth))
        train(Case(lambda model=model: model, None, class_loss), words(5, 6, 7, 9))
        assert any("symbolic_sizes" in variable for variable in programs[-1]["variables"])
        counts.append(len(inferred))
    assert counts[0] == counts[1]


def test_a_full_cache_starts_over(monkeypatch):
    monkeypatch.setattr(inference_cache, "_MAX_ENTRIES", 5)
    assert_gives_the_whole_batchs_step(tagger(2), words(5), stages=1)
    assert 0 < len(inference_cache._static_entries) <= 5


def equal_scalars_of_other_types(y):
    flags = y > 0
    kinds = [(flags * one).dtype for one in (True, 1, 1.0, True, 1, 1.0)]
    assert kinds == [torch.bool, torch.int64, torch.float32] * 2
    return y


def another_default_dtype(y):
    counts = (y > 0).long()
    first = counts / 2
    torch.set_default_dtype(torch.float64)
    try:
        second = counts / 2
    finally:
        torch.set_default_dtype(torch.float32)
    assert (first.dtype, second.dtype) == (torch.float32, torch.float64)
    return y * first * second.float()


def writes_through_equal_views(y):
    a, b = y.clone(), y * 2
    for each in (a, b):
        each[:, 1:3].mul_(3)
        each.detach().unbind(1)[0].zero_()
    return a * b


def equal_views_at_other_offsets(y):
    return sum(y[:, start : start + 4][:, 1:3].sum(1, keepdim=True) for start in (0, 4, 8)) * y


def one_tensor_as_two_arguments(y):
    a, b, c = (y.detach() + n for n in range(3))
    torch.add(a, a, out=a)
    assert torch.add(b, a, out=c) is c
    return y * a * b * c


def resized_outputs(y):
    outputs = [y.new_empty(0), y.new_empty(0)]
    for out in outputs:
        torch.tanh(y.detach(), out=out)
    return y * outputs[0] * outputs[1]


def views_in_place(y):
    a, b = y.clone().unsqueeze_(1), (y * 2).unsqueeze_(1)
    return (a * b).squeeze(1)


def masks_of_one_shape(y):
    picked = [y[mask].sum() + torch.nonzero(mask).sum() / 99 for mask in (y > 0, y > 0.1, y < 0)]
    return y * sum(picked) / 99


def literals_of_one_shape(y):
    widths = [int(torch.tensor(n) + 1) for n in (2, 5)]
    assert widths == [3, 6]
    return y * torch.cat([torch.tensor([]), y[:, : widths[1]]], 1).sum(1, keepdim=True)


def conjugates(y):
    z = torch.complex(y, y * 2)
    return (z.t().t() * z.conj().t().t()).real + z.conj().imag + z.imag


@pytest.mark.first(5)
@pytest.mark.parametrize(
    "tail",
    [
        equal_scalars_of_other_types,
        another_default_dtype,
        writes_through_equal_views,
        equal_views_at_other_offsets,
        one_tensor_as_two_arguments,
        resized_outputs,
        views_in_place,
        masks_of_one_shape,
        literals_of_one_shape,
        conjugates,
    ],
)
def test_calls_that_only_look_alike(tail, programs, monkeypatch):
    case = Case(lambda: nn.Linear(16, 16), vectors, lambda m, b: tail(m(b[0])).square().mean())
    assert_gives_the_whole_batchs_step(case, stages=1, micro_batches=2)
    assert_the_cache_changes_nothing(case, case.batches(1), programs, monkeypatch)


@pytest.mark.parametrize("was_enabled", [True, False])
def test_the_collector_is_paused_only_during_a_capture(was_enabled):
    def failing(model, batch):
        raise ValueError(f"enabled: {gc.isenabled()}")

    case = regression(lambda: nn.Linear(16, 16))
    (gc.enable if was_enabled else gc.disable)()
    try:
        with pytest.raises(tugline.CaptureError, match="enabled: False"):
            train(Case(case.build, None, failing), case.batches(1))
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()


def test_a_child_of_another_thread_has_its_collector():
    statuses = []

    def fork():
        if (child := os.fork()) == 0:
            os._exit(0 if gc.isenabled() else 1)
        statuses.append(os.waitpid(child, 0)[1])

    with collector_paused():
        (thread := threading.Thread(target=fork)).start()
        thread.join()
        assert not gc.isenabled()
    assert statuses == [0]


def test_canary_of_the_fake_factory():
    mode, cpu = private.new_fake_mode(), torch.device("cpu")
    factory = fakes.FakeFactory(mode)
    first, second = (factory.wrap(torch.empty(2, 3, device="meta").t(), cpu) for _ in range(2))
    assert vars(first) == vars(second)
    assert vars(first) is not vars(second)
    assert torch._C._dispatch_keys(first) == torch._C._dispatch_keys(second)
    assert (second.device, second.stride(), second.requires_grad) == (cpu, (1, 3), False)
    with pytest.raises(RuntimeError, match="data pointer"):
        second.data_ptr()
    assert fakes.is_ordinary_fake(second, mode)
    assert not fakes.is_ordinary_fake(second, private.new_fake_mode())
    assert not fakes.is_ordinary_fake(torch.ones(1), mode)


def test_canary_of_the_device_query():
    class Answering(private.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is fakes.DEVICE_QUERY:
                answers.append((fakes.answer_device_query(args[0]), op(*args)))
            return op(*args, **(kwargs or {}))

    answers = []
    with private.new_fake_mode(), Answering():
        assert torch.ones(2).is_cpu
    assert set(answers) == {(torch.device("cpu"),) * 2}


def test_canary_of_symbols():
    mode = private.new_fake_mode()
    assert fakes.count_symbols(mode) is None
    env = symbolic.AssumingShapeEnv(mode, str)
    a, b = (symbolic.new_symbol(env, name, 5)[1] for name in "ab")
    assert fakes.count_symbols(mode) == 2
    env.create_unbacked_symint()
    assert fakes.count_symbols(mode) == 3
    assert fakes.number_key(a * 2) == fakes.number_key(a + a) != fakes.number_key(b * 2)
    assert not env.guards
