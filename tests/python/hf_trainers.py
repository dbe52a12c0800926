"""Runs one script with a library's trainer and with ours, and compares what they log and train."""

import itertools

import pytest
import torch
import transformers

SIZES = {
    "vocab_size": 40,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "pad_token_id": 0,
}
QUIET = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "save_strategy": "no"}
USUAL = QUIET | {
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 4,
    "num_train_epochs": 1,
    "logging_steps": 1,
    "learning_rate": 0.1,
    "optim": "sgd",
}
_TIMES = ("runtime", "per_second", "preparation_time")


@pytest.fixture(autouse=True)
def two_stages_by_default(monkeypatch):
    """The planner would give these small models one rank and one micro-batch."""
    monkeypatch.setattr("tugline.hf.Trainer._tugline_keywords", {"stages": 2})


def language_model(family="llama", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | changes)
    return transformers.AutoModelForCausalLM.from_config(config)


class Regressor(torch.nn.Module):
    """It takes no loss keywords, and captures far faster than a transformer."""

    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Dropout(dropout), torch.nn.Linear(8, 1)
        )

    def forward(self, x, labels=None):
        logits = self.layers(x)[:, 0]
        if labels is None:
            return {"logits": logits}
        return {"loss": torch.nn.functional.mse_loss(logits, labels), "logits": logits}


def points(count=16):
    rows = torch.randn(count, 4, generator=torch.Generator().manual_seed(1))
    return [{"x": x, "labels": 3 * x.sum()} for x in rows]


def sentences(count=12, lengths=(9, 3, 6, 4, 8)):
    generator = torch.Generator().manual_seed(1)
    sizes = itertools.islice(itertools.cycle(lengths), count)
    return [{"input_ids": torch.randint(3, 40, (n,), generator=generator).tolist()} for n in sizes]


def padding(to=None):
    def collate(rows):
        length = to or max(len(row["input_ids"]) for row in rows)
        ids = torch.tensor([(row["input_ids"] + [0] * length)[:length] for row in rows])
        labels = ids.masked_fill(ids == 0, -100)
        return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}

    return collate


def arguments(folder, **changes):
    return transformers.TrainingArguments(str(folder), **USUAL | changes)


def logs(trainer):
    history = trainer.state.log_history
    return [{k: v for k, v in line.items() if not k.endswith(_TIMES)} for line in history]


def assert_same_training(ours, theirs, tolerance=1e-4):
    """Micro-batches add their gradients in another order."""
    assert ours.pipeline.steps_done == theirs.state.global_step > 0
    assert logs(ours) == [pytest.approx(line, rel=tolerance, abs=1e-6) for line in logs(theirs)]
    torch.testing.assert_close(
        ours.model.state_dict(), theirs.model.state_dict(), rtol=tolerance, atol=tolerance / 10
    )


class Traces(transformers.TrainerCallback):
    """Notes the steps in which the model's Python ran, which a pipeline does only to capture."""

    def __init__(self):
        self.steps = []

    def on_train_begin(self, args, state, control, model, **_):
        # A capture undoes what it did to Python objects, but cannot rewind an iterator.
        calls = self._calls = itertools.count()

        def count(*_):
            next(calls)

        first = next(each for each in model.modules() if not list(each.children()))
        first.register_forward_pre_hook(count)

    def on_step_begin(self, args, state, control, **_):
        self._before = next(self._calls)

    def on_step_end(self, args, state, control, **_):
        if next(self._calls) > self._before + 1:
            self.steps.append(state.global_step)
