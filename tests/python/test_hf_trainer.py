"""`tugline.hf.Trainer` beside `transformers.Trainer`."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import tugline
import tugline.hf
from hf_trainers import (
    Regressor,
    Traces,
    arguments,
    assert_same_training,
    language_model,
    logs,
    padding,
    points,
    sentences,
    two_stages_by_default,  # noqa: F401  (a fixture)
)
from nodes import ending, free_port

BOTH = (tugline.hf.Trainer, transformers.Trainer)


def regression(kind, folder, model=None, callbacks=None, keywords=None, **changes):
    data = {"train_dataset": points(), "eval_dataset": points(8), "callbacks": callbacks}
    return kind(model or Regressor(), arguments(folder, **changes), **data | (keywords or {}))


def trained(trainer, **keywords):
    trainer.train(**keywords)
    return trainer


def test_a_language_model_trains_and_evaluates_as_with_transformers(tmp_path):
    def accuracy(prediction):
        return {"accuracy": (prediction.predictions == prediction.label_ids).mean()}

    def script(kind):
        return kind(
            language_model(),
            arguments(tmp_path, eval_strategy="epoch", warmup_steps=1, max_grad_norm=0.5),
            padding(to=9),
            sentences(),
            sentences(4),
            compute_metrics=accuracy,
            preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
            callbacks=[traces] if kind is tugline.hf.Trainer else [],
        )

    traces = Traces()
    ours, theirs = (trained(script(kind)) for kind in BOTH)
    assert_same_training(ours, theirs)
    assert "eval_accuracy" in logs(ours)[-2]
    assert (ours.pipeline.plan.stages, ours.pipeline.plan.micro_batches) == (2, 4)
    assert traces.steps == [1]
    found, wanted = (each.predict(sentences(6)) for each in (ours, theirs))
    np.testing.assert_array_equal(found.predictions, wanted.predictions)


def summed_loss(outputs, labels, num_items_in_batch):
    logits = outputs.logits[:, :-1].transpose(1, 2)
    total = torch.nn.functional.cross_entropy(logits, labels[:, 1:], reduction="sum")
    return total / num_items_in_batch


@pytest.mark.first(1)
@pytest.mark.parametrize(
    ("changes", "keywords", "tolerance"),
    [
        ({"gradient_accumulation_steps": 2, "label_smoothing_factor": 0.1}, {}, 1e-4),
        ({"gradient_accumulation_steps": 2, "eval_strategy": "epoch"}, {}, 1e-4),
        ({"label_smoothing_factor": 0.1, "eval_strategy": "epoch"}, {}, 1e-4),
        ({"gradient_accumulation_steps": 2}, {"compute_loss_func": summed_loss}, 1e-4),
        ({"activation_checkpointing": True}, {}, 1e-4),
        ({"bf16": True, "eval_strategy": "epoch"}, {}, 1e-2),
    ],
)
def test_batches_of_several_lengths_give_transformers_losses(
    tmp_path, changes, keywords, tolerance
):
    data = padding(), sentences(10), sentences(4)
    ours, theirs = (
        trained(kind(language_model(), arguments(tmp_path, **changes), *data, **keywords))
        for kind in BOTH
    )
    assert_same_training(ours, theirs, tolerance)
    assert ours.model.is_activation_checkpointing == theirs.model.is_activation_checkpointing


@pytest.mark.first(1)
@pytest.mark.parametrize(
    "changes",
    [
        {"gradient_accumulation_steps": 3, "max_grad_norm": 0, "num_train_epochs": 2},
        {
            "lr_scheduler_type": "reduce_lr_on_plateau",
            "lr_scheduler_kwargs": dict(patience=0, threshold=0.5),  # noqa: C408
            "eval_strategy": "steps",
            "eval_on_start": True,
        },
        # The last step has one batch of five rows, and one of a single row.
        {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 5},
        {"optim": "adamw_torch_fused", "weight_decay": 0.1, "lr_scheduler_type": "cosine"},
    ],
    ids=["unclipped", "plateau", "uneven", "adamw"],
)
def test_a_plain_module_trains_as_with_transformers(tmp_path, changes):
    assert_same_training(*(trained(regression(kind, tmp_path, **changes)) for kind in BOTH))


def test_an_optimizer_of_the_users_steps_once_a_step(tmp_path):
    class Decaying(torch.optim.SGD):
        def step(self, closure=None):
            super().step()
            for group in self.param_groups:
                group["momentum"] *= 0.5

    def script(kind):
        model = Regressor()
        optimizer = Decaying(model.parameters(), lr=0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        layout = {"pipeline": {"stages": 1}} if kind is tugline.hf.Trainer else {}
        keywords = {"optimizers": (optimizer, scheduler)} | layout
        return regression(kind, tmp_path, model, keywords=keywords)

    assert_same_training(*(trained(script(kind)) for kind in BOTH))


def test_callbacks_see_and_change_what_they_would_with_transformers(tmp_path):
    class Meddler(transformers.TrainerCallback):
        def __init__(self):
            self.seen = []

        def look(self, args, state, control, model, optimizer, **_):
            moments = [each["exp_avg"].sum() for each in optimizer.state.values()]
            self.seen.append(float(model.layers[3].weight.detach().sum() + sum(moments)))

        on_step_begin = on_substep_end = on_optimizer_step = look

        def on_pre_optimizer_step(self, args, state, control, optimizer, **others):
            self.look(args, state, control, optimizer=optimizer, **others)
            optimizer.param_groups[0]["lr"] /= 2

        def on_step_end(self, args, state, control, model, **_):
            model.layers[3].weight.data.clamp_(-0.3, 0.3)
            if state.global_step == 2:
                args.max_grad_norm = 5.0

    changes = {"optim": "adamw_torch", "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    meddlers = Meddler(), Meddler()
    ours, theirs = (
        trained(regression(kind, tmp_path, callbacks=[meddler], **changes))
        for kind, meddler in zip(BOTH, meddlers, strict=True)
    )
    assert_same_training(ours, theirs)
    assert meddlers[0].seen == pytest.approx(meddlers[1].seen, abs=1e-5)


def test_a_callback_reads_the_gradients(tmp_path):
    class Norms(transformers.TrainerCallback):
        def __init__(self):
            self.seen = []

        def on_pre_optimizer_step(self, args, state, control, model, **_):
            self.seen += self.norms_of(model)

        def norms_of(self, model):
            return [each.grad.norm().item() for each in model.parameters()]

    ours, theirs = Norms(), Norms()
    for kind, callback in zip(BOTH, (ours, theirs), strict=True):
        regression(kind, tmp_path, callbacks=[callback]).train()
    assert len(ours.seen) == 16
    assert ours.seen == pytest.approx(theirs.seen, rel=1e-4)


def test_the_norm_counts_parameters_that_the_optimizer_leaves_out(tmp_path):
    def script(kind):
        model = Regressor()
        optimizers = torch.optim.SGD(model.layers[3].parameters(), lr=0.1), None
        return regression(kind, tmp_path, model, keywords={"optimizers": optimizers})

    assert_same_training(*(trained(script(kind)) for kind in BOTH))


def test_early_stopping_ends_with_the_best_model(tmp_path):
    def script(kind):
        # With this, the first checkpoint is the best.
        best = {"load_best_model_at_end": True, "greater_is_better": True}
        often = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1}
        callbacks = [transformers.EarlyStoppingCallback(2)]
        return regression(kind, tmp_path / kind.__module__, None, callbacks, **best, **often)

    ours, theirs = (trained(script(kind)) for kind in BOTH)
    assert_same_training(ours, theirs)
    assert (ours.state.global_step, ours.state.best_global_step) == (3, 1)


SAVING = {"optim": "adamw_torch", "save_strategy": "steps", "save_steps": 2}


@pytest.mark.first(1)
@pytest.mark.parametrize("kinds", [BOTH, BOTH[::-1]], ids=["from ours", "from theirs"])
def test_each_trainer_resumes_from_the_others_checkpoint(tmp_path, kinds):
    first = trained(regression(kinds[0], tmp_path, **SAVING))
    second = regression(kinds[1], tmp_path / "second", **SAVING)
    second.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert logs(second)[:-1] == [pytest.approx(line, rel=1e-4) for line in logs(first)[:-1]]
    torch.testing.assert_close(second.model.state_dict(), first.model.state_dict())


def test_a_resumed_run_draws_the_same_dropout(tmp_path):
    first, second = (
        regression(tugline.hf.Trainer, tmp_path / name, Regressor(dropout=0.5), **SAVING)
        for name in "ab"
    )
    first.train()
    second.train(resume_from_checkpoint=str(tmp_path / "a" / "checkpoint-2"))
    torch.testing.assert_close(second.model.state_dict(), first.model.state_dict(), rtol=0, atol=0)


@pytest.mark.long
def test_neftune_adds_noise_of_transformers_size(tmp_path):
    class Noise(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = torch.nn.Embedding.from_pretrained(torch.zeros(40, 512), freeze=False)

        def get_input_embeddings(self):
            return self.embedding

        def forward(self, input_ids, attention_mask, labels):
            return {"loss": self.embedding(input_ids).square().mean()}

    args = arguments(tmp_path, neftune_noise_alpha=5, learning_rate=0)
    ours, theirs = (trained(kind(Noise(), args, padding(), sentences())) for kind in BOTH)
    found, wanted = ([line["loss"] for line in logs(each)[:-1]] for each in (ours, theirs))
    # Each is a mean of over 10,000 draws.
    assert found == pytest.approx(wanted, rel=0.05)
    assert not ours.model.embedding(torch.tensor([[1]])).any()


def test_a_failure_closes_the_pipeline_and_keeps_the_weights(tmp_path):
    class Fails(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2:
                raise KeyError("a bug of the user's")

    ours, theirs = (regression(kind, tmp_path, callbacks=[Fails]) for kind in BOTH)
    for each in (ours, theirs):
        with pytest.raises(KeyError):
            each.train()
    assert_same_training(ours, theirs)


def test_a_training_step_may_wrap_ours(tmp_path):
    def script(kind):
        class Doubling(kind):
            def training_step(self, model, inputs, *others):
                loss = super().training_step(model, inputs | {"x": 2 * inputs["x"]}, *others)
                self.log({"seen": loss.item()})
                return loss

        return regression(Doubling, tmp_path)

    assert_same_training(*(trained(script(kind)) for kind in BOTH))


class OwnBackward(tugline.hf.Trainer):
    def training_step(self, model, inputs, *_):
        self.accelerator.backward(self.compute_loss(model, inputs))


class NoStep(tugline.hf.Trainer):
    def training_step(self, *_):
        return torch.zeros(())


class ChangesGradients(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        model.layers[3].weight.grad[0] = 0


class ReadsPartialGradients(transformers.TrainerCallback):
    def on_substep_end(self, args, state, control, model, **_):
        print(model.layers[3].weight.grad)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        (OwnBackward, {}, r"OwnBackward.training_step uses \.backward"),
        (NoStep, {}, "does not call super"),
        (NoStep, {"gradient_accumulation_steps": 2}, "no loss for each batch"),
        (None, {"callbacks": [ChangesGradients]}, "on_pre_optimizer_step changes the gradients"),
        (None, {"callbacks": [ReadsPartialGradients]}, r"on_substep_end uses \.grad"),
        (None, {"debug": "underflow_overflow"}, "underflow_overflow"),
        (None, {"optim": "lomo"}, "during the backward pass"),
        (None, {"fsdp": True}, "cannot train with fsdp"),
        (None, {"keywords": {"pipeline": {"stage": 2}}}, "did you mean 'stages'"),
        (None, {"keywords": {"pipeline": {"clip_grad_norm": 1}}}, "max_grad_norm"),
        (None, {"keywords": {"pipeline": 2}}, "must be a dict"),
        (None, {"model": Regressor().to("meta")}, "layers.0.weight is on the meta device"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, kind, changes, message):
    with pytest.raises(tugline.ConfigError, match=message):
        regression(kind or tugline.hf.Trainer, tmp_path, **changes).train()


LAUNCHED = """
from tugline.hf import Trainer
from hf_trainers import Regressor, arguments, points

trainer = Trainer(Regressor(), arguments("out"), train_dataset=points())
print("steps:", trainer.train().global_step, "ranks:", len(trainer.pipeline.nodes))
"""


@pytest.mark.first(0)
@pytest.mark.parametrize(
    ("command", "expected"),
    [(["-m", "tugline", "run"], "steps: 4 ranks: 2"), ([], "has started 2 copies of the script")],
)
def test_torchrun_gives_its_ranks_to_one_script(processes, tmp_path, command, expected):
    (tmp_path / "script.py").write_text(LAUNCHED)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    folders = os.pathsep.join([os.environ["PYTHONPATH"], str(Path(__file__).parent)])
    settings = {"PYTHONPATH": folders, "GLOO_SOCKET_IFNAME": "lo"}
    started = processes.start(*torchrun, *command, "script.py", cwd=tmp_path, **settings)
    assert expected in ending(started, 170)[1]


def test_transformers_is_optional():
    script = """
        import sys, tugline
        assert not {"transformers", "accelerate", "trl"} & sys.modules.keys()
        sys.modules["transformers"] = None
        import tugline.hf
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    errors = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    assert errors.endswith("tugline.hf needs transformers: pip install 'tugline[hf]'\n")
