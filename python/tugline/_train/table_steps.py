"""Runs programs on the stages, with pulls before and pushes after those that use sparse tables."""

import itertools
import math

from torch import Tensor, nn

from tugline._base.errors import ConfigError
from tugline._base.native import core
from tugline._capture.batching.steps import MicroBatches, StepOutput
from tugline._capture.lookups import Lookups
from tugline._cluster.handles import deferring_interrupt
from tugline._graphs.optimizer import StageOptimizer
from tugline._sparse.bags import Bags, push_together
from tugline._sparse.embedding import tables_in
from tugline._train.checkpoints.journal import JournaledStages
from tugline._train.state import StateMirror, wait_for


class TableSteps:
    def __init__(
        self,
        model: nn.Module,
        pipeline: core.Pipeline,
        state: StateMirror,
        optimizer: StageOptimizer,
    ) -> None:
        # This has an entry for each program that looks up a table.
        self.lookups: dict[int, Lookups] = {}
        self.value_at = state.value_at
        self._pipeline, self._state, self._optimizer = pipeline, state, optimizer
        self._model = model

    def trains_other_tables(self) -> bool:
        """Whether a step trains a table outside the model, which a checkpoint would not hold."""
        trained = {c.table for each in self.lookups.values() for c in each.calls if c.has_gradient}
        return bool(trained and trained - {*tables_in(self._model).values()})

    def random_key(self) -> tuple[int, int]:
        return self._pipeline.seed, self._pipeline.steps_done

    def run(
        self, micro_batches: MicroBatches, batches: list[list[Tensor]], kind: core.StepKind
    ) -> StepOutput:
        """Runs `core.Pipeline.step`. A step that fails leaves the tables as they were."""
        if not (self.lookups and any(program in self.lookups for program, _, _ in micro_batches)):
            return _step_output(self._step(micro_batches, batches, kind))
        if isinstance(self._pipeline, JournaledStages) and self.trains_other_tables():
            raise ConfigError(
                "the step trains a SparseEmbedding that is not a module of the model, so recovery "
                "cannot save its rows; make it one"
            )
        total_rows = sum(rows for _, rows, _ in micro_batches)
        # The keys are looked up from the host.
        feeds = _cut(micro_batches, [[tensor.cpu() for tensor in batch] for batch in batches])
        awaiting: list[list[tuple[Bags, float]]] = [[] for _ in micro_batches]
        for (program, rows, _), feed, own in zip(micro_batches, feeds, awaiting, strict=True):
            if (lookups := self.lookups.get(program)) is None:
                continue
            arguments = lookups.arguments(feed, self.value_at)
            for call, given in zip(lookups.calls, arguments, strict=True):
                bags = Bags.of(call.table, call.pooling, *given)
                # A new key's row is added by its push, with the values that are previewed here.
                feed.append(bags.pooled("PREVIEW" if call.trains else "ZEROS"))
                if call.has_gradient and kind != core.StepKind.DRY:
                    own.append((bags, total_rows / rows))
        apart = [(program, rows, index) for index, (program, rows, _) in enumerate(micro_batches)]
        if not any(awaiting):
            return _step_output(self._step(apart, feeds, kind))
        with deferring_interrupt():
            output = _step_output(result := self._step(apart, feeds, kind))
            if output.not_finite:
                return output
            fetched, output.outputs, pushes = iter(output.outputs), [], []
            others = (len(result.outputs) - sum(map(len, awaiting))) // len(micro_batches)
            for own in awaiting:
                output.outputs += itertools.islice(fetched, others)
                pushes += [(b, b.pushes(next(fetched) / result.divisor, share)) for b, share in own]
            push_together(pushes)
        return output

    def _step(
        self, micro_batches: MicroBatches, batches: list[list[Tensor]], kind: core.StepKind
    ) -> core.StepResult:
        # The caller's kernels may still be writing the batch.
        wait_for(itertools.chain(*batches))
        with self._state.running():
            hyperparameters = self._optimizer.hyperparameters()
            return self._pipeline.step(micro_batches, batches, hyperparameters, kind)


def _step_output(result: core.StepResult) -> StepOutput:
    if result.not_finite:
        return StepOutput(math.nan, not_finite=result.not_finite)
    return StepOutput(result.loss, result.metrics, result.outputs)


def _cut(micro_batches: MicroBatches, batches: list[list[Tensor]]) -> list[list[Tensor]]:
    if len(batches) == len(micro_batches):
        return batches
    starts = itertools.accumulate((rows for _, rows, _ in micro_batches), initial=0)
    return [
        [t[first : first + rows] if t.dim() else t for t in batches[0]]
        for first, (_, rows, _) in zip(starts, micro_batches, strict=False)
    ]
