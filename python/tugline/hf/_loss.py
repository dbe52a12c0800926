"""Makes a pipeline's loss out of a trainer's `compute_loss`."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tugline._train.pipeline import Pipeline
from tugline.hf._bookkeeping import compute_loss
from tugline.hf._clone import TrainerClone
from tugline.hf._deferred import Call, Tape, replay
from tugline.hf._inputs import NotDeferrable, Restart, TrainerInputs
from tugline.hf._substitutes import unfused_trl_head

# Code that compares an attribute with the clock reveals a new input in every capture.
_MAX_RESTARTS = 24


class TrainerBatch(NamedTuple):
    inputs: Mapping[str, Any]
    num_items_in_batch: Tensor | int | None
    # The trainer divides this batch's loss by so much, for gradient accumulation.
    divisor: int


class TrainerLoss:
    def __init__(self, trainer: Any, accumulation_steps: int) -> None:
        self._inputs = TrainerInputs(trainer)
        self._accumulation_steps = accumulation_steps
        # Each distinct tape, with its number of reads. A metric's name begins with its index.
        self._tapes: list[tuple[list[Call], int]] = []
        # This takes the place of the tapes once one has failed.
        self._clone: TrainerClone | None = None

        # The dependency scan sees a partial's arguments, and nothing that our own closures hold.
        def loss_fn(scanned: object, model: nn.Module, batch: dict[str, Any]) -> dict[str, Any]:
            return self._compute(model, batch)

        self.function = functools.partial(loss_fn, self._inputs.scanned)

    def step(self, pipeline: Pipeline, batches: Sequence[TrainerBatch]) -> float:
        """Trains on the sum of the batches' losses, and then does their bookkeeping in order."""
        trees = [self._tree(place, batch) for place, batch in enumerate(batches)]
        loss = self._step(pipeline, trees)
        if self._clone is None:
            self._replay(pipeline.metrics, len(batches))
        else:
            self._clone.write_back()
        return loss

    def _step(self, pipeline: Pipeline, trees: list[dict[str, Any]]) -> float:
        batch: dict[str, Any] = {"micro_batches": trees}
        if self._accumulation_steps == 1:
            batch = {"batch": trees[0]}
        if self._clone is None:
            with suppress(NotDeferrable):
                for _ in range(_MAX_RESTARTS):
                    self._inputs.refresh()
                    with suppress(Restart):
                        return pipeline.step(**batch)
            self._clone = TrainerClone(self._inputs)
            self._inputs.scanned.clear()
            self._inputs.scanned["self"] = self._clone.clone, self._clone.clone.compute_loss
        self._clone.refresh()
        return pipeline.step(**batch)

    def _tree(self, place: int, batch: TrainerBatch) -> dict[str, Any]:
        """Each number that varies is a tensor, so that it needs no new capture."""
        count = batch.num_items_in_batch
        tree = {
            "inputs": batch.inputs,
            "num_items_in_batch": None if count is None else torch.as_tensor(count),
        }
        if self._accumulation_steps > 1:
            tree |= {"place": torch.tensor(place), "divisor": torch.tensor(batch.divisor)}
        return tree

    def _compute(self, model: nn.Module, batch: dict[str, Any]) -> dict[str, Any]:
        tape = Tape(self._inputs, accumulates=self._accumulation_steps > 1)
        deferring = functools.partial(compute_loss, self._inputs, tape)
        compute = deferring if self._clone is None else self._clone.clone.compute_loss
        with self._inputs.trainer.compute_loss_context_manager(), unfused_trl_head():
            loss = compute(model, batch["inputs"], num_items_in_batch=batch["num_items_in_batch"])
        metrics = self._metrics(tape, batch.get("place")) if tape.has_effects else {}
        if self._accumulation_steps == 1:
            return {"loss": loss} | metrics
        # The counts add up to 1, so the losses are summed and not weighted by their rows.
        count = (batch["place"] == 0).long()
        return {"loss_sum": loss / batch["divisor"], "count": count} | metrics

    def _metrics(self, tape: Tape, place: Tensor | None) -> dict[str, Any]:
        """A pipeline averages each metric over the batches, so each batch gets names of its own.

        The others give zeros under those names. One more metric, of ones, tells the batch's weight.
        """
        if (entry := (tape.calls, len(tape.reads))) not in self._tapes:
            self._tapes.append(entry)
        index = self._tapes.index(entry)
        if place is None:
            return {f"{index} 0 {i}": value for i, value in enumerate([1, *tape.reads])}
        values = [torch.ones((), dtype=torch.float64), *(x.double().cpu() for x in tape.reads)]
        is_own = torch.arange(self._accumulation_steps)[:, None] == place
        table = torch.where(is_own, torch.stack(values), 0).flatten().unbind()
        names = (
            f"{index} {each} {i}"
            for each in range(self._accumulation_steps)
            for i in range(len(values))
        )
        return dict(zip(names, table, strict=True))

    def _replay(self, metrics: Mapping[str, float], count: int) -> None:
        for place in range(count):
            for index, (calls, reads) in enumerate(self._tapes):
                if weight := metrics.get(f"{index} {place} 0"):
                    names = (f"{index} {place} {1 + i}" for i in range(reads))
                    replay(calls, [metrics[name] / weight for name in names])
