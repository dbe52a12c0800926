"""The pipeline of one call of `train`."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch.optim import Optimizer

from tugline._base.source import warn
from tugline._train.pipeline import Pipeline
from tugline.hf import _substitutes
from tugline.hf._forward import PipelinedForward
from tugline.hf._loss import TrainerBatch, TrainerLoss


class Run:
    def __init__(self, trainer: Any, keywords: dict[str, Any]) -> None:
        args, model = trainer.args, trainer.model
        self._opened_for = _fixed_by_a_pipeline(trainer)
        accumulation_steps = args.gradient_accumulation_steps
        defaults = {
            "seed": args.seed,
            "recompute": bool(_substitutes.checkpointing_layers(model)) or None,
            "clip_grad_norm": args.max_grad_norm if args.max_grad_norm > 0 else math.inf,
        }
        keywords = defaults | keywords
        if accumulation_steps > 1:
            if keywords.get("micro_batches", "auto") not in ("auto", accumulation_steps):
                warn(
                    f"micro_batches={keywords['micro_batches']!r} has no effect: with gradient "
                    "accumulation, the batches of a step are its micro-batches"
                )
            keywords["micro_batches"] = accumulation_steps
        self._loss = TrainerLoss(trainer, accumulation_steps)
        with ExitStack() as stack:
            if keywords["recompute"]:
                stack.enter_context(_substitutes.without_checkpointing(model))
            if trainer.neftune_noise_alpha is not None:
                stack.enter_context(
                    _substitutes.neftune_for_any_length(trainer.neftune_hook_handle)
                )
            pipeline = Pipeline(model, self._loss.function, _optimizers(trainer), **keywords)
            self.pipeline = stack.enter_context(pipeline)
            # Dropout is seeded by the step, so a resumed run draws what the first would have.
            pipeline._core.resume(trainer.state.global_step, pipeline._core.seed)
            self.close = stack.pop_all().close
        self.forward = PipelinedForward(pipeline, model)

    def fits(self, trainer: Any) -> bool:
        return self._opened_for == _fixed_by_a_pipeline(trainer)

    def step(self, batches: Sequence[TrainerBatch]) -> tuple[float, float]:
        """Returns the loss and the norm of the gradients, which are NaN if the step was skipped."""
        loss = self._loss.step(self.pipeline, batches)
        return loss, self.pipeline.metrics.get("grad_norm", math.nan)


def _fixed_by_a_pipeline(trainer: Any) -> tuple[object, ...]:
    """A callback that changes one of these needs a new pipeline."""
    args = trainer.args
    return trainer.model, trainer.optimizer, args.max_grad_norm, args.gradient_accumulation_steps


def unwrapped(optimizer: Optimizer) -> Optimizer:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def _optimizers(trainer: Any) -> Any:
    optimizer = unwrapped(trainer.optimizer)
    trained = {id(each) for group in optimizer.param_groups for each in group["params"]}
    others = [p for p in trainer.model.parameters() if p.requires_grad and id(p) not in trained]
    # The trainer's norm counts the gradients of parameters that its optimiser leaves out.
    return [optimizer, torch.optim.SGD(others, lr=0.0)] if others else optimizer
