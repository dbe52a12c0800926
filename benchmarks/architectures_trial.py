"""Trains one architecture in plain PyTorch and on two stages, and names the outcome."""

import copy
import random
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

import numpy as np
import torch
from torch import nn

import tugline
from architectures_catalog import Architecture, remove_randomness
from architectures_compare import Run
from architectures_settings import Batch

STEPS = 3
MOST_ELEMENTS = 20_000_000
# The learning rate is such that the first step moves the weights at most this far.
STEP_NORM = 0.05
# Each is the relative error of the weights at the start of one more plain run. They go from
# float32's last place to the error of a long sum, which can take a ReLU's input across zero.
PERTURBATIONS = (2e-7, 5e-7, 1e-6, 1e-6, 2e-6, 2e-6, 5e-6, 5e-6, 1e-5, 1e-5)


class Outcome(StrEnum):
    MATCHES = "matches"
    RANDOM = "random, within the spread"
    WRONG = "wrong"
    REFUSED = "refused"
    CRASHES = "hangs or crashes"
    NOT_PLAIN = "does not train in plain PyTorch"


@dataclass(frozen=True)
class Result:
    name: str
    outcome: Outcome
    detail: str = ""
    micro_batches: int | None = None
    runs_python: bool = False
    # The relative error of the first step's whole gradient.
    gradient_error: float | None = None
    cpu_seconds: float = 0.0


class Training:
    """One model and its batches. Each run starts from a copy of the model."""

    def __init__(self, architecture: Architecture) -> None:
        with torch.device("meta"):
            sized = architecture.build()
        elements = sum(each.numel() for each in [*sized.parameters(), *sized.buffers()])
        if elements > MOST_ELEMENTS:
            raise ValueError(f"the model still has {elements:,} elements")
        _seed(0)
        self.start = architecture.build().train()
        remove_randomness(self.start)
        self.batches = [architecture.batch(self.start) for _ in range(STEPS)]
        self.loss = architecture.loss
        model = copy.deepcopy(self.start)
        self.loss(model, copy.deepcopy(self.batches[0])).backward()
        gradients = [each.grad for each in model.parameters() if each.grad is not None]
        norm = float(nn.utils.get_total_norm(gradients, error_if_nonfinite=True))
        if norm == 0:
            raise ValueError("all gradients are zero")
        self.rate = STEP_NORM / max(norm, 1)

    def plain(self, seed: int = 0, perturbation: float = 0) -> Run:
        model, optimizer = self._copy(seed)
        noise = torch.Generator().manual_seed(seed)
        for weight in (each.detach() for each in model.parameters() if perturbation):
            weight += weight * torch.randn(weight.shape, generator=noise) * perturbation

        def step(batch: Batch) -> float:
            optimizer.zero_grad()
            loss = self.loss(model, batch)
            loss.backward()
            optimizer.step()
            return loss.item()

        run = Run(model, optimizer, step, copy.deepcopy(self.batches))
        if not np.isfinite(run.losses).all():
            raise ValueError(f"the losses are {run.losses}")
        return run

    def pipelined(self) -> tuple[Run, int, list[str]]:
        """Returns the run, and its plan's micro-batches and reasons."""
        model, optimizer = self._copy(0)
        with tugline.Pipeline(model, self.loss, optimizer, stages=2) as pipe:
            run = Run(model, optimizer, pipe.step, copy.deepcopy(self.batches))
            assert pipe.plan is not None
            return run, pipe.plan.micro_batches, pipe.plan.reasons

    def _copy(self, seed: int) -> tuple[nn.Module, torch.optim.Optimizer]:
        model = copy.deepcopy(self.start)
        _seed(seed)
        return model, torch.optim.SGD(model.parameters(), self.rate, momentum=0.9)


def trial(architecture: Architecture) -> Iterator[Result]:
    """Yields the result last. Each one before it stands if the process then dies or hangs."""
    result = Result(architecture.name, Outcome.NOT_PLAIN)
    yield result
    try:
        training = Training(architecture)
        expected = training.plain()
    except Exception as error:
        yield replace(result, detail=_described(error))
        return
    result = replace(result, outcome=Outcome.CRASHES)
    yield result
    try:
        actual, micro_batches, reasons = training.pipelined()
    except (tugline.CaptureError, tugline.ConfigError) as error:
        yield replace(result, outcome=Outcome.REFUSED, detail=str(error))
        return
    except Exception as error:
        yield replace(result, detail=_described(error))
        return
    outcome, detail = judge(training, expected, actual)
    runs_python = any("runs as Python" in reason for reason in reasons)
    off = expected.gradient_error(actual)
    yield Result(architecture.name, outcome, detail, micro_batches, runs_python, off)


def judge(training: Training, expected: Run, actual: Run) -> tuple[Outcome, str]:
    differences = expected.differences(actual)
    if not differences:
        return Outcome.MATCHES, ""
    is_random = bool(expected.differences(training.plain(seed=1)))
    others = (training.plain(seed, size) for seed, size in enumerate(PERTURBATIONS, 2))
    if unexplained := expected.unexplained(differences, others):
        return Outcome.WRONG, expected.describe(unexplained)
    if is_random:
        return Outcome.RANDOM, "Plain PyTorch's result depends on the seed."
    return Outcome.MATCHES, f"as in perturbed plain runs, {expected.describe(differences)}"


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _described(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    frame = next(each for each in reversed(frames) if "/torch/" not in each.filename)
    return (
        f"{type(error).__name__}: {str(error).strip()} ({Path(frame.filename).name}:{frame.lineno})"
    )
