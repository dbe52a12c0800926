"""Trainers with a `compute_loss` of their own: the user's, and TRL's."""

import itertools
import math

import datasets
import numpy as np
import peft
import pytest
import tokenizers
import torch
import transformers
import trl

import tugline
import tugline.hf
from hf_trainers import (
    USUAL,
    Regressor,
    Traces,
    arguments,
    assert_same_training,
    language_model,
    logs,
    points,
    sentences,
    two_stages_by_default,  # noqa: F401  (a fixture)
)


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    """TRL reports each new trainer to Hugging Face, unless this is set."""
    monkeypatch.setenv("CI", "1")


def trained(kind, folder, callbacks=(), **changes):
    args, traces = arguments(folder, num_train_epochs=2, **changes), Traces()
    trainer = kind(Regressor(), args, None, points(), points(8), callbacks=[traces, *callbacks])
    trainer.train()
    return trainer, traces.steps


def compared(kind, folder, **keywords):
    """Returns both trainers, and the steps that were captured."""
    ours, captured = trained(tugline.hf.pipelined(kind), folder, **keywords)
    theirs, _ = trained(kind, folder, **keywords)
    assert_same_training(ours, theirs)
    return ours, theirs, captured


class Meter:
    def __init__(self):
        self.total = 0.0

    def update(self, value, weight):
        self.total += value * weight


class Logging(transformers.Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.history, self.meter, self.rows, self.average = {"l1": []}, Meter(), 0, torch.zeros(())

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        error = (outputs["logits"] - inputs["labels"]).abs().mean()
        self.history["l1"].append(round(error.item(), 3))
        self.rows += (inputs["labels"] > 0).sum().item()
        self.meter.update(loss.item(), weight=len(inputs["x"]))
        self.average = 0.9 * self.average + 0.1 * loss.detach()
        if not hasattr(self, "made_late"):
            self.made_late = []
        self.made_late.append(error.detach())
        print(f"error {error.item():.2f}", "of", self.rows)
        loss += error
        return (loss, outputs) if return_outputs else loss


@pytest.mark.first(1)
@pytest.mark.parametrize("accumulation", [1, 3])
def test_bookkeeping_runs_for_each_batch_with_one_capture(tmp_path, capsys, accumulation):
    changes = {"gradient_accumulation_steps": accumulation, "eval_strategy": "epoch"}
    ours, theirs, captured = compared(Logging, tmp_path, **changes)
    assert captured == [1]
    assert ours.history["l1"] == pytest.approx(theirs.history["l1"], abs=2e-3)
    assert (ours.rows, type(ours.rows)) == (theirs.rows, int)
    assert ours.meter.total == pytest.approx(theirs.meter.total)
    torch.testing.assert_close((ours.average, ours.made_late), (theirs.average, theirs.made_late))
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("error")]
    assert lines[:12] == lines[12:]


@pytest.mark.long
def test_a_list_outside_the_trainer_gets_each_value(tmp_path):
    seen = []

    class Appending(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            loss = model(**inputs)["loss"]
            seen.append(loss.item())
            return loss / (1 + loss.item())

    assert compared(Appending, tmp_path, gradient_accumulation_steps=2)[2] == [1]
    assert seen[:8] == pytest.approx(seen[8:], rel=1e-4)


@pytest.mark.long
def test_the_step_count_needs_a_capture_only_for_each_branch(tmp_path):
    class Annealing(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            outputs = model(**inputs)
            # `epoch` is an integer at first, so the branch of step 1 is captured again in step 4.
            weight = self.state.global_step / self.state.max_steps
            penalty = outputs["logits"].square().mean()
            if self.state.global_step % 3 == 0:
                self.log({"penalty": penalty.item(), "weight": weight})
            return (1 - weight) * outputs["loss"] + penalty * self.state.epoch

    assert compared(Annealing, tmp_path)[2] == [1, 2, 4]


@pytest.mark.long
def test_a_change_to_what_the_loss_reads_takes_effect(tmp_path):
    def weighted(trainer, loss):
        return loss * trainer.scale * trainer.weights.sum()

    class Distilling(transformers.Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.teacher, self.scale, self.weights = Regressor(), 1.0, torch.ones(2)

        def log(self, *args):
            super().log(*args)
            self.weights = self.weights * 0.9
            self.scale = 1.0 if self.state.global_step < 3 else 0.5

        def compute_loss(self, model, inputs, **_):
            with torch.no_grad():
                target = self.teacher(inputs["x"])["logits"] + 1
            return weighted(self, model(inputs["x"], target)["loss"])

    assert compared(Distilling, tmp_path)[2] == [1, 4]


class Counting(transformers.Trainer):
    calls = 0

    def compute_loss(self, model, inputs, **_):
        self.calls += 1
        return model(**inputs)["loss"] * min(1, self.calls / 3)


@pytest.mark.long
def test_a_loss_may_depend_on_its_own_counter(tmp_path):
    assert compared(Counting, tmp_path)[2] == [1, 3]


class NeedsValues(transformers.Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.kept = []

    def compute_loss(self, model, inputs, **_):
        outputs = model(**inputs)
        self.kept.append(float(outputs["loss"].detach()))
        self.log({"median": float(np.median(outputs["logits"].detach().numpy()))})
        return outputs["loss"] / math.sqrt(self.kept[-1])


class KeepsLogits(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        outputs = model(**inputs)
        self.kept = outputs["logits"].detach()
        return outputs["loss"]


def scale_of(loss):
    return 1 / np.sqrt(loss.detach().numpy()).item()


class CallsNumPy(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        loss = model(**inputs)["loss"]
        self.kept = loss.item()
        return loss * scale_of(loss)


class BranchesOnTheLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        loss = model(**inputs)["loss"]
        self.kept = loss.item()
        return loss / 2 if self.kept > 30 else loss


@pytest.mark.first(1)
@pytest.mark.parametrize(
    ("kind", "accumulation"),
    [
        (NeedsValues, 1),
        (Counting, 2),
        (KeepsLogits, 1),
        (NeedsValues, 2),
        (KeepsLogits, 2),
        *itertools.product([CallsNumPy, BranchesOnTheLoss], [1, 2]),
    ],
)
def test_python_that_cannot_wait_for_the_step_runs_too(tmp_path, kind, accumulation):
    ours, theirs, _ = compared(kind, tmp_path, gradient_accumulation_steps=accumulation)
    name = "calls" if kind is Counting else "kept"
    torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), rtol=1e-4, atol=1e-5)


@pytest.mark.long
def test_a_shorter_last_step_needs_no_capture(tmp_path):
    class Dividing(transformers.Trainer):
        loss_is_scaled_for_ga = True

        def compute_loss(self, model, inputs, **_):
            return model(**inputs)["loss"] / self.current_gradient_accumulation_steps

    assert compared(Dividing, tmp_path, gradient_accumulation_steps=3)[2] == [1]


def tokenizer():
    words = tokenizers.models.WordLevel({str(i): i for i in range(40)}, unk_token="1")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="2"
    )


def fine_tuned(kind, folder, rows, model, callbacks=None, **changes):
    trainer = kind(
        model,
        trl.SFTConfig(str(folder), **USUAL | {"bf16": False} | changes),
        train_dataset=datasets.Dataset.from_list(rows),
        eval_dataset=datasets.Dataset.from_list(rows[:4]),
        processing_class=tokenizer(),
        peft_config=peft.LoraConfig(
            target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
        ),
        callbacks=callbacks,
    )
    trainer.train()
    return trainer


MIXTURE = {"num_local_experts": 4, "num_key_value_heads": 2, "router_aux_loss_coef": 0.1}


@pytest.mark.first(1)
@pytest.mark.parametrize(
    ("model", "changes", "tolerance"),
    [
        ({}, {"eval_strategy": "epoch", "pad_to_multiple_of": 9, "save_strategy": "epoch"}, 1e-4),
        ({}, {"gradient_accumulation_steps": 2, "pad_to_multiple_of": 9}, 1e-4),
        ({}, {"bf16": True}, 2e-2),
        ({}, {"loss_type": "dft"}, 1e-4),
        ({}, {"packing": True, "max_length": 12}, 1e-4),
        ({"family": "gemma2", "num_key_value_heads": 2, "head_dim": 8}, {}, 1e-4),
        ({"family": "mixtral", **MIXTURE}, {"gradient_accumulation_steps": 2}, 1e-4),
    ],
)
def test_sft_with_lora_logs_what_trl_logs(tmp_path, model, changes, tolerance):
    ours, theirs = (
        fine_tuned(kind, tmp_path, sentences(), language_model(**model), **changes)
        for kind in (tugline.hf.SFTTrainer, trl.SFTTrainer)
    )
    assert_same_training(ours, theirs, tolerance)
    assert {"entropy", "mean_token_accuracy", "num_tokens"} < logs(ours)[0].keys()
    if not {"packing", "gradient_accumulation_steps"} & changes.keys():
        assert ours.pipeline.plan.micro_batches > 1


@pytest.mark.first(0)
@pytest.mark.parametrize("accumulation", [1, 2])
def test_sft_soon_needs_no_capture_for_a_new_length(tmp_path, accumulation):
    rows, traces = sentences(48, [n // 4 for n in range(20, 68)]), Traces()
    changes = {"train_sampling_strategy": "sequential", "neftune_noise_alpha": 1e-6}
    changes["gradient_accumulation_steps"] = accumulation
    ours = fine_tuned(tugline.hf.SFTTrainer, tmp_path, rows, language_model(), [traces], **changes)
    theirs = fine_tuned(trl.SFTTrainer, tmp_path, rows, language_model(), **changes)
    assert_same_training(ours, theirs)
    assert max(traces.steps) <= 4
