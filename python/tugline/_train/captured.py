"""An entry of a pipeline's cache of captured steps."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from torch import nn

from tugline._capture.batch import Batch, Shape
from tugline._capture.batching.cutting import CapturedStep
from tugline._capture.batching.steps import Part
from tugline._capture.branches import Guard
from tugline._capture.eager.sites import Call
from tugline._capture.pytrees import OutputTree
from tugline._train.shapes import ShapeRecord

if TYPE_CHECKING:
    from tugline._capture.dynamic_shapes import Domain


@dataclass(frozen=True)
class Constants:
    """A cache key for everything that a capture depends on, except the batch."""

    values: dict[str, object]
    groups: list[list[str]]

    def __hash__(self) -> int:
        # There are few keys, and comparing them costs less than hashing every constant.
        return len(self.values)


class Key(NamedTuple):
    # This includes whether the batch is one of the user's own micro-batches.
    structure: Hashable
    constants: Constants
    shape: Shape


class Captured:
    def __init__(
        self,
        key: Key,
        result: CapturedStep,
        record: ShapeRecord,
        tree: OutputTree | None,
        is_for_a_failed_guard: bool,
    ) -> None:
        """Only a function that returns outputs has a `tree`."""
        whole = result.whole
        self.key, self.record, self.tree, self.step = key, record, tree, result.step
        self.domain: Domain | None = whole.domain
        self.changes, self.side_outputs = whole.changes, whole.side_outputs
        # A lookup prefers steps that no failed guard gave rise to, perhaps on a rare batch, and
        # then steps with static shapes, which are faster.
        self.preference = is_for_a_failed_guard, whole.domain is not None
        self.remarks = result.step.remarks + (whole.eager.remarks if whole.eager else [])
        # The paths of the batch's tensors that functions get as Python.
        self.python_feeds = whole.eager.feeds if whole.eager else set()
        # These tell which check a failure comes from. A call's key is as in `Summary`.
        self.guards: list[Guard] = []
        self.calls: dict[str, Call] = {}
        for each in (whole, *result.parts):
            known = {guard.complaint for guard in self.guards}
            self.guards += [guard for guard in each.guards if guard.complaint not in known]
            self.calls |= each.eager.calls if each.eager else {}

    def apply_changes(self) -> bool:
        """Replays the forward pass's side effects in Python, and returns whether it had any."""
        changes = self.changes
        for change in changes:
            change.apply()
        # A log outside the model is written only once, as a `print` would be.
        self.changes = [c for c in changes if isinstance(c.owner, nn.Module) or not c.accumulates]
        return bool(changes)


class Match(NamedTuple):
    batch: Batch
    captured: Captured
    micro_batches: list[tuple[Part, int]]
