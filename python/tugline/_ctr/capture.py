"""Makes a click-through job's dense model, and captures it as messages/ctr.proto wants it."""

import inspect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from tugline._base.errors import ConfigError
from tugline._base.native import core
from tugline._capture.batch import Batch
from tugline._capture.blocks import Message
from tugline._capture.dependencies import DependencyTracker
from tugline._capture.step import Subject, capture
from tugline._ctr.models import Sizes, built_in, cvm
from tugline._ctr.normalize import PREFIX, norm_of
from tugline._graphs.optimizer import NativeOptimizer
from tugline._graphs.program_capture import Names
from tugline._jobs.entry import load_function
from tugline._jobs.files.ctr_tables import ModelTable
from tugline._jobs.files.jobs import CtrJob

# The state that a worker fills before each run.
INPUTS = ("@pooled", "@dense", "@labels", "@weights")
# What predictions add to the logits.
CALIBRATION = "@calibration"
LOSS_SCALE = "@loss_scale"


@dataclass
class Captured:
    # A `DenseModel`.
    message: Message
    # Every tensor that the programs read, except the inputs.
    state: dict[str, Tensor]

    @property
    def parameters(self) -> list[str]:
        names: list[str] = self.message["optimizer"]["groups"][0]["names"]
        return names


def optimizer_state_of(parameters: Iterable[str]) -> list[str]:
    entries = core.optimizer_schema("ADAM").state
    return [core.optimizer_state_name(name, entry) for name in parameters for entry in entries]


def hyperparameters(lr: float) -> Tensor:
    return NativeOptimizer(torch.optim.Adam([torch.zeros(1)], lr=lr)).hyperparameters()


class DenseModel:
    """The user's module, with the input normalisation before it and the loss after it."""

    def __init__(self, job: CtrJob, settings: ModelTable, sizes: Sizes, rows: int) -> None:
        torch.manual_seed(job.train.seed)
        self.module = _from_entry(job, sizes) if settings.entry else built_in(settings, sizes)
        self.norm = norm_of(settings, sizes.dense_width)
        self._calibration, self._loss_scale = torch.zeros(1), torch.ones(1)
        self._job = job
        self._cvm = settings.cvm if job.table.optimizer == "show_click" else None
        self._pooled = torch.zeros(rows, sizes.slots, sizes.row_width, requires_grad=True)
        self._dense = torch.zeros(rows, sizes.dense_width)
        self._labels, self._weights = torch.zeros(rows), torch.zeros(rows)
        if any(map(nn.parameter.is_lazy, self.module.state_dict(keep_vars=True).values())):
            self.module.eval()(torch.zeros(rows, sizes.slots, sizes.width), self._dense)

    def capture(self, outputs: Sequence[str]) -> Captured:
        """`outputs` are "logits", and then any of "pooled" and "dense"."""
        names = Names(self.module, DependencyTracker(self.module, None).scan({}).tensors)
        inputs = self._pooled, self._dense, self._labels, self._weights
        for name, tensor in (*zip(INPUTS, inputs, strict=True), *self.norm.named_buffers()):
            names.give(tensor, name if name in INPUTS else PREFIX + name)
        names.give(self._calibration, CALIBRATION)
        names.give(self._loss_scale, LOSS_SCALE)
        train, train_state = self._program(names, outputs, trains=True)
        predict, predict_state = self._program(names, outputs, trains=False)
        state = train_state | predict_state

        variables = train["variables"]
        written = (variables[index] for op in train["ops"] for index in op["writes"])
        trained = {variables[v["parameter"]]["name"] for v in written if "parameter" in v}
        parameters = [name for name in state if name in trained and name not in INPUTS]
        increments = PREFIX + "increments"
        message = {
            "train": train,
            "predict": predict,
            "outputs": list(outputs),
            "optimizer": {"kind": "ADAM", "groups": [{"names": parameters}]},
            "summed_state": [increments] * (self._job.model.sync_stats and increments in state),
        }
        return Captured(message, {n: t.detach() for n, t in state.items() if n not in INPUTS})

    def _program(
        self, names: Names, outputs: Sequence[str], trains: bool
    ) -> tuple[Message, dict[str, Tensor]]:
        fetched: list[Tensor] = []

        def run(*_: object) -> Tensor | list[Tensor]:
            logits = self._logits() if trains else self._logits() + self._calibration
            values = {"logits": logits, "pooled": self._pooled, "dense": self._dense}
            # Copies, because the next batch overwrites the inputs.
            fetched[:] = [values[name].detach().clone() for name in outputs]
            if not trains:
                return fetched
            labels, weights = self._labels, self._weights * self._loss_scale
            return binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum")

        self.module.train(trains)
        self.norm.train(trains)
        watcher = DependencyTracker(self.module, None)
        trained = [self._pooled, *(p for p in self.module.parameters() if p.requires_grad)]
        subject = Subject(
            self.module,
            run,
            Batch({}),
            trained=trained if trains else None,
            scan=lambda: watcher.scan({}),
            name_of=names,
            is_micro_batch=False,
            is_function=not trains,
            beside_loss=lambda: dict(zip(outputs, fetched, strict=True)),
        )
        captured = capture(subject)
        program, _ = names.complete(captured)
        return program | {"seed": self._job.train.seed, "synonyms": []}, captured.state

    def _logits(self) -> Tensor:
        pooled = self._pooled if self._cvm is None else cvm(self._pooled, self._cvm)
        dense = self.norm(self._dense, self._weights) if self._dense.numel() else self._dense
        logits, rows = self.module(pooled, dense), len(pooled)
        if not isinstance(logits, Tensor) or logits.shape not in ((rows,), (rows, 1)):
            found = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise ConfigError(
                f"[model]: the module of {self._job.model.entry} must return logits of shape "
                f"[{rows}] or [{rows}, 1], not {found}"
            )
        return logits.reshape(rows).float()


def _from_entry(job: CtrJob, sizes: Sizes) -> nn.Module:
    entry = job.model.entry
    assert entry is not None
    function = load_function(entry)
    signature = inspect.signature(function)
    offered = {"slots": sizes.slots, "dim": sizes.width, "dense_width": sizes.dense_width}
    takes_all = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    keywords: dict[str, Any] = {
        name: value for name, value in offered.items() if takes_all or name in signature.parameters
    }
    try:
        signature.bind(**keywords | job.args)
    except TypeError as error:
        raise ConfigError(
            f"[model]: cannot call {entry}{signature}: {error}; it may take slots, dim, "
            "dense_width and the keys of [args]"
        ) from None
    module = function(**keywords | job.args)
    if not isinstance(module, nn.Module):
        raise ConfigError(
            f"[model]: {entry} must return an nn.Module, not a {type(module).__name__}"
        )
    return module
