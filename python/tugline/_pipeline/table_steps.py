"""Runs a pipeline's steps, with pulls before and pushes after those that use sparse tables."""

from torch import Tensor

from tugline._checkpoints.journal import JournaledStages
from tugline._errors import ConfigError
from tugline._native import core
from tugline._nodes.handles import first_interrupt_held
from tugline._pipeline.state import StateMirror
from tugline._sparse.bags import Bags, push_together
from tugline._sparse.lookups import Lookups


class TableSteps:
    def __init__(self, pipeline: core.Pipeline, state: StateMirror) -> None:
        # By program, for those that have any.
        self.lookups: dict[int, Lookups] = {}
        self._pipeline = pipeline
        self._state = state

    def step(
        self,
        pieces: list[tuple[int, int, int]],
        batches: list[list[Tensor]],
        hyperparameters: Tensor,
        trains: bool,
    ) -> tuple[float, dict[str, float], list[Tensor]]:
        """As `core.Pipeline.step`. A step that fails leaves the tables as they were."""
        if not any(program in self.lookups for program, _, _ in pieces):
            return self._pipeline.step(pieces, batches, hyperparameters, trains)
        if isinstance(self._pipeline, JournaledStages):
            raise ConfigError(
                "recovery cannot replay the steps of a SparseEmbedding, whose table it does not "
                "save; call save on both, and leave recovery out"
            )
        total_rows = sum(rows for _, rows, _ in pieces)
        # The keys are looked up from the host.
        feeds = _cut(pieces, [[tensor.cpu() for tensor in batch] for batch in batches])
        awaiting: list[tuple[Bags, float]] = []
        for (program, rows, _), feed in zip(pieces, feeds, strict=True):
            if (lookups := self.lookups.get(program)) is None:
                continue
            for call, bags in zip(
                lookups.calls, lookups.bags(feed, self._state.value_at), strict=True
            ):
                # A new key's row is added by its push, with the values that it has shown here.
                feed.append(bags.pooled("PREVIEW" if call.trains else "ZEROS")[None])
                if call.has_gradient:
                    awaiting.append((bags, total_rows / rows))
        apart = [(program, rows, index) for index, (program, rows, _) in enumerate(pieces)]
        if not awaiting:
            return self._pipeline.step(apart, feeds, hyperparameters, trains)
        with first_interrupt_held():
            loss, metrics, gradients = self._pipeline.step(apart, feeds, hyperparameters, trains)
            push_together(
                (bags, bags.pushes(gradient[0], share))
                for (bags, share), gradient in zip(awaiting, gradients, strict=True)
            )
        return loss, metrics, []


def _cut(pieces: list[tuple[int, int, int]], batches: list[list[Tensor]]) -> list[list[Tensor]]:
    taken = [0] * len(batches)
    feeds = []
    for _, rows, batch in pieces:
        first, taken[batch] = taken[batch], taken[batch] + rows
        feeds.append([t[first : first + rows] if t.dim() else t for t in batches[batch]])
    return feeds
