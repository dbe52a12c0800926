import json
import math
import os
import random
import shutil
import signal
import sys
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from crashes import files_limited_to
from models import MLP, RESNET, Case, Transformer, Wired, class_loss, mlp, regression, sentences
from nodes import stop
from reference import assert_same_bits, names_in, pipeline, plain_step, sgd
from tugline import CheckpointError
from tugline._train.checkpoints.checkpoint import PendingSave

MANIFEST = "tugline-manifest.json"
DROPOUT = Case(lambda: Transformer(tied=True, dropout=0.2), sentences, class_loss)


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, amsgrad=True)


@contextmanager
def opened(case, make_optimizer=adamw, model=None, **keywords):
    model = case.model() if model is None else model
    with pipeline(model, case.loss_fn, make_optimizer(model.parameters()), **keywords) as pipe:
        yield pipe


def train(pipe, batches):
    return [pipe.step(batch) for batch in batches], pipe.state_dict()


def assert_same_run(actual, expected):
    assert actual[0] == expected[0]
    assert_same_bits(actual[1], expected[1])


@pytest.mark.first(1)
@pytest.mark.parametrize(
    ("case", "make_optimizer"),
    [
        (DROPOUT, adamw),
        (
            Case(
                lambda: RESNET.build().to(memory_format=torch.channels_last),
                RESNET.batch,
                class_loss,
            ),
            sgd,
        ),
        (MLP, torch.optim.NAdam),
    ],
)
def test_two_stages_go_on_as_one_or_three_with_the_same_bits(tmp_path, case, make_optimizer):
    batches = case.batches(5)
    with opened(case, make_optimizer, stages=2, seed=7) as pipe:
        train(pipe, batches[:2])
        pipe.save(tmp_path)
        expected = train(pipe, batches[2:])
        # Also back in time, into stages that have state of their own.
        pipe.load(tmp_path)
        assert_same_run(train(pipe, batches[2:]), expected)
    for stages in (1, 3):
        with opened(case, make_optimizer, stages=stages, seed=stages) as pipe:
            assert pipe.load(tmp_path) is None
            assert pipe.steps_done == 2
            assert_same_run(train(pipe, batches[2:]), expected)


def test_replicas_go_on_from_one_pipeline_and_back(tmp_path):
    batches, model = MLP.batches(6), MLP.model()
    for start, replicas in [(0, 1), (2, 2), (4, 1)]:
        with opened(MLP, stages=2, replicas=replicas) as pipe:
            if start:
                pipe.load(tmp_path)
            _, state = train(pipe, batches[start : start + 2])
            pipe.save(tmp_path)
    optimizer = adamw(model.parameters())
    for batch in batches:
        plain_step(model, MLP.loss_fn, optimizer, batch, 4)
    # Replicas sum in another order.
    torch.testing.assert_close(state, model.state_dict(), rtol=1e-4, atol=1e-5)


def test_a_checkpoint_from_before_the_first_step_empties_the_optimizer_again(tmp_path):
    with opened(MLP, stages=2) as pipe:
        pipe.save(tmp_path)
        expected = train(pipe, MLP.batches(2))
        pipe.load(tmp_path)
        assert_same_run(train(pipe, MLP.batches(2)), expected)


def test_plain_pytorch_reads_the_weights(tmp_path):
    with opened(DROPOUT, stages=2) as pipe:
        _, state = train(pipe, DROPOUT.batches(1))
        pipe.save(tmp_path)
    model = DROPOUT.model()
    (file,) = tmp_path.glob("weights-*.safetensors")
    model.load_state_dict(load_file(file))
    assert_same_bits(model.state_dict(), state)


def test_extra_and_the_learning_rates_come_back(tmp_path):
    def run(steps, resumes):
        model = MLP.model()
        optimizer = adamw(model.parameters())
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)
        with pipeline(model, MLP.loss_fn, optimizer, stages=1) as pipe:
            if resumes:
                scheduler.load_state_dict(pipe.load(tmp_path))
            for batch in MLP.batches(steps)[pipe.steps_done :]:
                pipe.step(batch)
                scheduler.step()
            pipe.save(tmp_path, scheduler.state_dict())
        return model.state_dict()

    expected, _ = run(5, False), run(2, False)
    assert_same_bits(run(5, True), expected)

    plain = {1: (2**70, None), ("a", 2): [-math.inf, b"\xff", {3}], "é\udcff": Counter("aab")}
    tensors = {"tensor": torch.arange(6).view(2, 3).t(), "array": np.ones(2, "f2"), "n": np.int8(3)}
    with opened(MLP, stages=1) as pipe:
        pipe.save(tmp_path, [plain, tensors, torch.eye(2).to_sparse()])
        loaded = pipe.load(tmp_path)
        assert loaded[0] == plain
        assert repr(loaded[1:]) == repr([tensors, torch.eye(2).to_sparse()])
        with pytest.raises(CheckpointError, match=r"extra.a.0 is a function"):
            pipe.save(tmp_path, {"a": [run]})


def test_what_steps_change_outside_the_state_dict_is_saved_too(tmp_path):
    def run(batches, resumes):
        model, scale, calls = MLP.model(), nn.Parameter(torch.ones(())), torch.zeros(())

        def loss_fn(model, batch):
            return MLP.loss_fn(model, batch) * scale + calls.add_(1)

        with pipeline(model, loss_fn, adamw([*model.parameters(), scale]), stages=2) as pipe:
            if resumes:
                pipe.load(tmp_path)
                pipe.save(tmp_path)
                pipe.load(tmp_path)
            result = train(pipe, batches)
            pipe.save(tmp_path)
        return result[0][-1], result[1]

    batches = MLP.batches(4)
    expected, _ = run(batches, False), run(batches[:2], False)
    assert_same_run(run(batches[2:], True), expected)


def test_a_model_on_the_meta_device_loads_without_the_files_staying(tmp_path):
    save_file(MLP.model().state_dict(), tmp_path / "model.safetensors")

    def meta():
        with torch.device("meta"):
            model = mlp()
        model[0].requires_grad_(False)
        return opened(MLP, model=model, stages=2, weights=tmp_path / "model.safetensors")

    batches = MLP.batches(4)
    with meta() as pipe:
        train(pipe, batches[:2])
        pipe.save(tmp_path / "saved")
        expected = train(pipe, batches[2:])
    with meta() as pipe:
        pipe.load(tmp_path / "saved")
        shutil.rmtree(tmp_path / "saved")
        assert_same_run(train(pipe, batches[2:]), expected)
    with meta() as pipe:
        pipe.step(batches[0])
        # A periodic checkpoint may be written during a capture.
        saving = PendingSave(pipe._checkpoints, None, snapshots=True)
        with pipe._state.capturing():
            saving.write(tmp_path / "again")
        pipe.load(tmp_path / "again")
        assert_same_bits(train(pipe, batches[1:])[1], expected[1])


def test_frozen_weights_are_written_once_unless_they_change(tmp_path):
    def frozen_file(name):
        pipe.step(MLP.batches(1)[0])
        pipe.save(tmp_path / name)
        (file,) = (tmp_path / name).glob("frozen-*")
        return file.stat().st_ino, load_file(file)["0.bias"]

    model = MLP.model()
    model[0].requires_grad_(False)
    with opened(MLP, model=model, stages=2) as pipe:
        assert len({frozen_file(name)[0] for name in ("a", "a", "b")}) == 1
        model[0].bias.fill_(2)
        assert frozen_file("a")[1].tolist() == [2] * 16
        pipe.load(tmp_path / "b")
        assert frozen_file("c")[0] == next((tmp_path / "b").glob("frozen-*")).stat().st_ino


def flip(file, at):
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)


def test_damage_names_the_file_and_leaves_the_live_state_alone(tmp_path):
    damages = [
        Path.unlink,
        lambda f: os.truncate(f, 20),
        lambda f: flip(f, 12),
        lambda f: flip(f, -40),
    ]
    batches = MLP.batches(3)
    with opened(MLP, stages=2) as undisturbed:
        expected = train(undisturbed, batches)[1]
    with opened(MLP, stages=2) as pipe:
        pipe.step(batches[0])
        pipe.save(tmp_path / "good", {"t": torch.ones(20)})
        pipe.step(batches[1])
        for index, (name, damage) in enumerate(
            (n, d) for n in names_in(tmp_path / "good") for d in damages
        ):
            folder = shutil.copytree(tmp_path / "good", tmp_path / str(index))
            damage(folder / name)
            with pytest.raises(CheckpointError, match=name):
                pipe.load(folder)
        assert index == 4 * 4 - 1
        # A save mends it, and leaves only its own files.
        pipe.save(folder)
        assert len(names_in(folder)) == 3
        assert_same_bits(train(pipe, batches[2:])[1], expected)


@pytest.mark.parametrize(
    ("case", "make_optimizer", "cause"),
    [
        (regression(lambda: mlp(5)), adamw, "lacks 8.weight"),
        (regression(lambda: mlp(3)), adamw, "has 6.bias, which the model lacks"),
        (regression(lambda: mlp().double()), adamw, r"0.weight is torch.float32 \[16, 16\]"),
        (regression(lambda: Wired(None)), adamw, "lacks a.weight"),
        (MLP, sgd, "has the state of Adam, and the optimizer is SGD"),
        (MLP, lambda each: adamw(list(each)[1:]), "0.weight was in group 0 .* no group now"),
    ],
)
def test_another_models_checkpoint_names_the_key(tmp_path, case, make_optimizer, cause):
    with opened(MLP, stages=1) as pipe:
        pipe.step(MLP.batches(1)[0])
        pipe.save(tmp_path)
    with opened(case, make_optimizer, stages=1) as pipe:
        with pytest.raises(CheckpointError, match=cause):
            pipe.load(tmp_path)
        assert_same_bits(pipe.state_dict(), case.model().state_dict())


def test_a_full_disk_leaves_the_earlier_checkpoint_and_other_files(tmp_path):
    (tmp_path / "weights-mine.safetensors").write_text("mine")
    with opened(MLP, stages=2) as pipe:
        pipe.save(tmp_path)
        before = names_in(tmp_path)
        pipe.step(MLP.batches(1)[0])
        # The weights still fit, and the optimiser's state does not.
        for folder in (tmp_path, tmp_path / "new" / "deeper"):
            with files_limited_to(8000), pytest.raises(CheckpointError, match="File too large"):
                pipe.save(folder)
        assert (names_in(tmp_path)) == before
        pipe.load(tmp_path)
        assert pipe.steps_done == 0
        pipe.save(tmp_path)
    assert (tmp_path / "weights-mine.safetensors").read_text() == "mine"


SAVES_FOR_EVER = """
import itertools, sys, torch, tugline
model = torch.nn.Linear(300, 300)
optimizer = torch.optim.SGD(model.parameters())
with tugline.Pipeline(model, lambda model, x: x, optimizer, stages=1) as pipe:
    for turn in itertools.count():
        model.weight.detach().fill_(turn)
        pipe.save(sys.argv[1], torch.tensor(turn))
        print(flush=True) if turn == 0 else None
"""


def test_at_every_moment_of_a_save_the_folder_holds_a_whole_checkpoint(tmp_path, processes):
    """What a stopped process has written is what `kill -9` would leave."""
    saver = processes.start(sys.executable, "-c", SAVES_FOR_EVER, tmp_path / "live")
    assert saver.stdout.readline() == "\n"
    chance, model, unfinished = random.Random(0), nn.Linear(300, 300), 0
    with opened(MLP, lambda each: torch.optim.SGD(each), model, stages=1) as pipe:
        for moment in range(40):
            time.sleep(chance.uniform(0, 0.01))
            stop(saver.pid)
            folder = shutil.copytree(tmp_path / "live", tmp_path / str(moment))
            saver.send_signal(signal.SIGCONT)
            unfinished += len(names_in(folder)) > 3
            turn = pipe.load(folder)
            assert model.weight.unique().tolist() == [turn]
        saver.kill()
        saver.wait()
        pipe.save(tmp_path / "live", torch.tensor(0))
    assert unfinished > 0
    assert len(names_in(tmp_path / "live")) == 3


def test_format_version_1_still_opens_and_a_later_one_is_refused(tmp_path):
    """The fixture is of this model after two such steps, with a frozen bias."""

    def new():
        model = nn.Linear(2, 1)
        model.weight.detach().fill_(1)
        model.bias.requires_grad_(False).fill_(0.5)
        return model, adamw(model.parameters())

    def loss_fn(model, x):
        return model(x).square().mean()

    folder = shutil.copytree(Path(__file__).parent / "data" / "checkpoint_v1", tmp_path / "copy")
    x, (plain, optimizer), (model, own) = torch.arange(8.0).view(4, 2), new(), new()
    for _ in range(3):
        plain_step(plain, loss_fn, optimizer, x, 4)
    with pipeline(model, loss_fn, own, stages=1) as pipe:
        assert pipe.load(folder) == {"epoch": 3, "scale": torch.tensor(2.0)}
        pipe.step(x)
        manifest = json.loads((folder / MANIFEST).read_text())
        (folder / MANIFEST).write_text(json.dumps(manifest | {"version": 4}))
        with pytest.raises(CheckpointError, match=r"format version 4.*upgrade"):
            pipe.load(folder)
        os.truncate(folder / MANIFEST, 1 << 40)
        with pytest.raises(CheckpointError, match="over the limit of 64 MiB"):
            pipe.load(folder)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
