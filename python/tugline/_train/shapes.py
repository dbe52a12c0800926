"""Chooses between static and dynamic shapes for a new capture.

The first shape is captured statically, and the next with dynamic dimensions. The model is not
traced again to check that capture: its symbols are given the first shape's values.
"""

import warnings
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tugline._base.errors import Error
from tugline._capture import generalise
from tugline._capture.batch import Axis, Batch, BatchDims, Shape, micro_batch_sizes
from tugline._capture.batching.cutting import CapturedStep, capture_step
from tugline._capture.batching.steps import CutStep
from tugline._capture.generalise import Signature, Verdict
from tugline._capture.step import Subject
from tugline._train.options import Settings

# Past either limit for one batch structure, dynamic shapes are not worth their slower captures.
_MAX_DOMAINS = 8
MAX_FAILURES = 2
# A floating-point tensor with this many dimensions holds images, whose size seldom changes.
_IMAGE_RANK = 4


@dataclass
class _Reference:
    """What a dynamic capture needs to know of a static one."""

    dims: BatchDims | None
    # The batch axis if the step is cut, and otherwise any dim 0 that all tensors share.
    rows: set[Axis]
    remarks: list[str]
    is_prevented: bool
    whole: Signature
    # A step that is cut has one for each size of micro-batch, by its rows.
    parts: dict[int, Signature]
    # Whether a program for several rows may also run a micro-batch of one. torch picks other
    # kernels for a single row, which changes bits, and batch norm may refuse it.
    spans_single_rows: bool


@dataclass
class ShapeRecord:
    """The shape of one cached capture."""

    shape: Shape
    is_dynamic: bool = False
    # This is None if the step cannot be dynamic. A dynamic capture shares a static one's.
    reference: _Reference | None = None
    is_reused: bool = False


@dataclass
class _History:
    """What the captures of one batch structure have shown."""

    # Many models set a flag in their first call, so that its capture never fits again. It still
    # serves to check the next one.
    first: list[ShapeRecord] = field(default_factory=list)
    # Only the dimensions that were seen to change are made dynamic.
    is_cautious: bool = False
    # Python reads the number of rows, as `len` does.
    has_fixed_rows: bool = False


class _Attempt(NamedTuple):
    axes: set[Axis]
    # The sizes of micro-batch to trace, or None for all that the batch has.
    sizes: list[int] | None


class ShapePolicy:
    def __init__(self, settings: Settings, failures: Counter[Hashable]) -> None:
        """`failures` counts how often dynamic shapes have failed, for each batch structure."""
        self._is_auto, self._is_fast = settings.is_auto, bool(settings.planner["fast"])
        self._failures = failures
        self._history: defaultdict[Hashable, _History] = defaultdict(_History)

    def capture(
        self, subject: Subject, count: int, structure: Hashable, earlier: Sequence[ShapeRecord]
    ) -> tuple[CapturedStep, ShapeRecord]:
        """`earlier` are the cached captures that differ from this one only in shape."""
        batch = subject.batch
        if self._failures[structure] >= MAX_FAILURES:
            return capture_step(subject, count, self._is_auto), ShapeRecord(batch.shape)
        is_first, history = structure not in self._history, self._history[structure]
        earlier, history.first = earlier or history.first, []
        # torch specialises the sizes 0 and 1.
        changed = {axis for x in earlier for axis, n in {*batch.shape} - {*x.shape} if n > 1}
        references = [x.reference for x in reversed(earlier) if x.reference]
        references = [each for each in references if self._can_check(each, batch, count, history)]
        if references and _is_worthwhile(batch, changed, references[0].rows, earlier):
            # If one size of micro-batch was enough, an earlier dynamic capture might have served.
            is_second = not any(each.is_dynamic for each in earlier)
            sizes = _sizes(batch, count, references[0]) if is_second else None
            bold, cautious = _Attempt(_foreseen(batch, changed), sizes), _Attempt(changed, None)
            attempts = [cautious] if history.is_cautious or bold == cautious else [bold, cautious]
            return self._dynamic(subject, count, structure, attempts, references)
        result, record = self._static(subject, count, is_first)
        if is_first and generalise.sets_python_state(result.whole):
            history.first = [record]
        return result, record

    def _dynamic(
        self,
        subject: Subject,
        count: int,
        structure: Hashable,
        attempts: list[_Attempt],
        references: list[_Reference],
    ) -> tuple[CapturedStep, ShapeRecord]:
        """Returns the first attempt that passes its check, or else a static capture."""
        batch, history, latest = subject.batch, self._history[structure], references[0]
        required, static = _required(batch, attempts[-1].axes, latest.rows), None
        for attempt in attempts:
            if (general := self._trace(subject, count, attempt, latest)) is None:
                continue
            whole = general.whole
            if generalise.specialises(whole, required) or generalise.sets_python_state(whole):
                break
            if (verdict := self._verdict(general, references)) is Verdict.UNKNOWN:
                static = static or self._static(subject, count)
                verdict = self._verdict(general, [*filter(None, [static[1].reference])])
            if verdict is Verdict.AGREES:
                history.is_cautious |= attempt is not attempts[0]
                history.has_fixed_rows |= generalise.specialises(whole, latest.rows)
                return general, ShapeRecord(batch.shape, is_dynamic=True, reference=latest)
        # If the batch itself is at fault, this raises its error, and nothing is remembered.
        static = static or self._static(subject, count)
        # A cache that this batch has made grow is no failure. It may be large enough for the next.
        if not generalise.sets_python_state(static[0].whole):
            history.is_cautious = True
            self._failures[structure] += 1
        return static

    def _static(
        self, subject: Subject, count: int, is_first: bool = False
    ) -> tuple[CapturedStep, ShapeRecord]:
        result, batch = capture_step(subject, count, self._is_auto), subject.batch
        is_settled = is_first or not generalise.sets_python_state(result.whole)
        if not (is_settled and all(map(generalise.may_generalise, (result.whole, *result.parts)))):
            return result, ShapeRecord(batch.shape)
        step, parts = result.step, {}
        rows = {Axis(*each) for each in (step.dims or batch.leading_dims()).items()}
        for part, captured in zip(step.parts, result.parts, strict=True) if step.dims else ():
            parts[dict(part.shape)[min(rows)]] = Signature.of(captured, part.shape)
        reference = _Reference(
            step.dims,
            rows,
            step.remarks,
            step.is_prevented,
            Signature.of(result.whole, batch.shape),
            parts,
            bool(parts) and self._is_fast and not generalise.writes_state(result.parts[0]),
        )
        return result, ShapeRecord(batch.shape, reference=reference)

    def _can_check(
        self, reference: _Reference, batch: Batch, count: int, history: _History
    ) -> bool:
        """Whether one dynamic capture could serve both that batch and the reference's."""
        old, new = dict(reference.whole.shape), dict(batch.shape)
        if any(old[axis] != n and min(old[axis], n) <= 1 for axis, n in new.items()):
            return False
        if history.has_fixed_rows and any(old[axis] != new[axis] for axis in reference.rows):
            return False
        if reference.dims is None:
            return True
        if len({new[axis] for axis in reference.rows}) > 1:
            return False
        sizes = micro_batch_sizes(batch.rows_along(reference.dims), count)
        return self._is_fast or {n > 1 for n in sizes} <= {n > 1 for n in reference.parts}

    def _trace(
        self, subject: Subject, count: int, attempt: _Attempt, like: _Reference
    ) -> CapturedStep | None:
        """Captures the step with dynamic shapes, and cuts it as `like` was cut."""
        batch = subject.batch
        rows = like.rows if like.dims or batch.rows else set()
        subject = generalise.with_dynamic_dims(subject, attempt.axes, rows)
        subject.may_round = self._is_fast
        try:
            # The static capture has already given the warnings.
            with warnings.catch_warnings(action="ignore"):
                general = capture_step(
                    subject,
                    count if like.dims else 1,
                    self._is_auto,
                    [like.dims or {}],
                    attempt.sizes,
                )
        except Error:
            return None
        # Micro-batches that weight their own loss were shown to be right only for this example.
        is_weighted = isinstance(general.step, CutStep) and not general.step.seeded
        if is_weighted and generalise.rounds_the_rows(general.whole):
            return None
        for part in general.parts:
            generalise.simplify_sizes(part)
            if like.spans_single_rows:
                generalise.admit_single_rows(part)
        general.step.remarks, general.step.is_prevented = like.remarks, like.is_prevented
        return general if general.step.dims == like.dims and general.step.split(batch) else None

    def _verdict(self, general: CapturedStep, references: list[_Reference]) -> Verdict:
        references = [each for each in references if each.dims == general.step.dims]
        verdicts = [generalise.compare(general.whole, [each.whole for each in references])]
        parts = [part for each in references for part in each.parts.values()]
        for part in general.parts if general.step.dims else ():
            # The whole batch has shown that the model takes the same path. Only torch's choice of
            # kernels is left to check, and "fast" can do without that.
            verdict = generalise.compare(part, parts)
            if not (self._is_fast and verdict is Verdict.UNKNOWN):
                verdicts.append(verdict)
        return min(verdicts)


def _is_worthwhile(
    batch: Batch, changed: set[Axis], rows: set[Axis], earlier: Sequence[ShapeRecord]
) -> bool:
    sizes = {axis for axis in changed if not axis.is_stride}
    if not sizes or sum(each.is_dynamic for each in earlier) >= _MAX_DOMAINS:
        return False
    # After several batches of one shape, fewer rows are just the end of an epoch.
    is_last_batch = (
        sizes <= rows
        and len(earlier) == 1
        and earlier[0].is_reused
        and dict(batch.shape)[min(sizes)] < dict(earlier[0].shape)[min(sizes)]
    )
    return not is_last_batch


def _required(batch: Batch, changed: set[Axis], rows: set[Axis]) -> set[Axis]:
    """A capture that specialises one of these axes would serve hardly another batch."""
    lengths = {axis for axis in changed - rows if not axis.is_stride}
    # A size of 2 is often a case of its own, since `x[:-1]` then has a size of 1.
    return {axis for axis, n in batch.shape if axis in (lengths or changed) and n > 2}


def _foreseen(batch: Batch, changed: set[Axis]) -> set[Axis]:
    """The axes that may change later. The trace specialises those that a weight's size fixes."""
    resized = {axis.path for axis in changed if axis.dim > 0 and not axis.is_stride}
    images = {
        path
        for path, tensor in batch.tensors.items()
        if tensor.is_floating_point() and tensor.dim() >= _IMAGE_RANK and path not in resized
    }
    return changed | {axis for axis, _ in batch.shape if axis.path not in images or axis.dim == 0}


def _sizes(batch: Batch, count: int, like: _Reference) -> list[int] | None:
    """The fewest sizes of micro-batch whose dynamic programs serve this batch and that one."""
    if like.dims is None:
        return None
    rows = batch.rows_along(like.dims)
    largest, *_, smallest = micro_batch_sizes(rows, count) * 2
    if like.spans_single_rows:
        return [2 if largest == 1 and max(like.parts) > 1 and rows > 2 else largest]
    return [largest, 1] if largest > smallest == 1 else [largest]
