"""The steps that a pipeline has captured, and when it needs another."""

import dataclasses
import enum
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from tugline._base.errors import CaptureError, Error, OpError
from tugline._base.native import core
from tugline._base.source import printable, warn
from tugline._capture.attention_masks import MASK_CHANGED
from tugline._capture.batch import Axis, Batch, BatchDims, Shape
from tugline._capture.batching.cutting import CapturedStep, capture_step
from tugline._capture.batching.micro_batch import forward_only
from tugline._capture.batching.steps import CutStep, Outcome, Part, Stages, Step
from tugline._capture.context import Context, Watcher, leaves_key
from tugline._capture.generalise import generalises, may_generalise
from tugline._capture.nest import Nest
from tugline._capture.python_state import Change
from tugline._capture.step import LossFn, Subject
from tugline._sparse.lookups import Lookups
from tugline._train.optimizer import StageOptimizer
from tugline._train.options import Settings
from tugline._train.state import StateMirror

if TYPE_CHECKING:
    from tugline._capture.dynamic_shapes import Domain

_MAX_STEPS = 64
# Fixed sizes are captured sooner and allow more rewrites, so a job with few lengths keeps them.
_FIXED_LENGTHS = 3
# For one form of batch. Past either, free sizes are not worth their slow captures.
_MAX_DOMAINS = 8
_MAX_FAILURES = 2
_SLOW_STEPS_BEFORE_WARNING = 10


class Purpose(enum.Enum):
    TRAINING = enum.auto()
    CLIPPED_TRAINING = enum.auto()
    # These two have no backward pass. The function returns a loss, or a list of tensors.
    LOSS = enum.auto()
    OUTPUTS = enum.auto()

    @property
    def trains(self) -> bool:
        return self in (Purpose.TRAINING, Purpose.CLIPPED_TRAINING)


def training_purpose(settings: Settings) -> Purpose:
    return Purpose.CLIPPED_TRAINING if settings.planner["clip_norm"] else Purpose.TRAINING


class _Key(NamedTuple):
    facts: Hashable
    # With whether it is one of the user's own micro-batches.
    form: Hashable
    shape: Shape


@dataclass(eq=False)
class Captured:
    key: _Key
    domain: "Domain | None"
    step: Step
    changes: list[Change]
    notes: list[Change]
    # For the purpose OUTPUTS.
    nest: Nest | None
    # It was captured because a guard had failed, perhaps on a rare batch.
    is_fallback: bool


class Found(NamedTuple):
    batch: Batch
    captured: Captured
    pieces: list[tuple[Part, int]]


class _ArraysAreReadError(Exception):
    pass


class Programs:
    def __init__(
        self,
        pipeline: core.Pipeline | core.Planner,
        model: nn.Module,
        loss_fn: LossFn,
        optimizer: StageOptimizer,
        state: StateMirror,
        settings: Settings,
        purpose: Purpose,
        lookups: dict[int, Lookups] | None = None,
    ) -> None:
        """It keeps `lookups` up to date, by program."""
        self._lookups = {} if lookups is None else lookups
        self._purpose = purpose
        self._pipeline = pipeline
        self._model = model
        self._loss_fn = loss_fn
        self._optimizer = optimizer
        self._state = state
        self._settings = settings
        self._home = settings.target.device if settings.target.is_cuda_script else "cpu"
        # Hears of each step before its programs are added.
        self.before_adding: Callable[[Step], None] = lambda step: None
        # What the latest call has run.
        self.latest: list[tuple[Captured, list[tuple[Part, int]]]] = []
        self._watcher = Watcher(model, loss_fn)
        self._groups: list[list[str]] = []
        self._clipped: list[str] = []
        # The least recently used comes first.
        self._programs: OrderedDict[Captured, None] = OrderedDict()
        # By form of batch, how often free sizes came to nothing, in a capture or in a step.
        self._failures: Counter[Hashable] = Counter()
        # The paths of the batch's arrays whose values Python needs.
        self._read_by_python: set[str] = set()
        self._last_captured = Context()
        self._on_gpus = self._may_drop_masks = bool(settings.planner["on_gpus"])
        self._slow_steps = 0
        self._captures = 0

    @property
    def latest_rows(self) -> int:
        return sum(rows for _, pieces in self.latest for _, rows in pieces)

    def run(self, nests: list[Any], is_own: bool, stages: Stages, kind: core.StepKind) -> Outcome:
        """Runs one batch, or else the user's own micro-batches."""
        found = self.for_step(nests, is_own)
        written = [each.batch for each in found if each.captured.step.writes_batch]
        saved = [(t, t.clone()) for batch in written for t in batch.tensors.values()]

        def put_back_the_batch() -> None:
            for tensor, before in saved:
                if not torch.equal(tensor, before):
                    tensor.copy_(before)

        try:
            return self._run(found, is_own, stages, kind)
        except OpError as error:
            if not (self._on_gpus and "out of memory" in str(error)):
                raise
            # The rank has dropped its graphs, whose memory is free only once the step is undone.
            put_back_the_batch()
            with suppress(Error):
                return self._run(found, is_own, stages, kind)
            raise
        except CaptureError as error:
            put_back_the_batch()
            if self._may_drop_masks and MASK_CHANGED in str(error):
                # Some batches are padded, so from now on every program keeps its masks.
                self._may_drop_masks = False
                self.drop_all()
                return self.run(nests, is_own, stages, kind)
            if not (free := {each.captured for each in found if each.captured.domain}):
                raise
        # A guard has failed, perhaps on a value that follows the length.
        known = set(self._programs)
        try:
            outcome = self._run(self.for_step(nests, is_own, may_free=False), is_own, stages, kind)
        except BaseException:
            # Or a bad batch's branch would be the one for its shape from now on.
            self._drop(set(self._programs) - known)
            raise
        self._failures.update({each.key.form for each in free})
        self._drop({each for each in free if self._failures[each.key.form] >= _MAX_FAILURES})
        return outcome

    def _run(
        self, found: list[Found], is_own: bool, stages: Stages, kind: core.StepKind
    ) -> Outcome:
        self.latest = [(each.captured, each.pieces) for each in found]
        batch, captured, pieces = found[-1]
        if is_own:
            rows = [each.batch.rows for each in found]
            weights = [1] * len(rows) if None in rows else [count or 1 for count in rows]
            own = [(each.pieces[0][0].program, weights[i], i) for i, each in enumerate(found)]
            outcome = stages.run(own, [[*each.batch.tensors.values()] for each in found], kind)
        else:
            outcome = captured.step.run(batch, pieces, stages, kind)
        _apply(captured)
        for note in reversed(captured.notes) if not outcome.not_finite else ():
            note.put(outcome.outputs.pop().to(self._home, copy=is_own))
        return outcome

    def for_step(self, nests: list[Any], is_own: bool, may_free: bool = True) -> list[Found]:
        """Captures what is new, and updates the stages."""
        before, captures = self._last_captured, self._captures
        found: list[Found] = []
        # A look walks the whole model, so batches with the same other leaves share one.
        contexts: dict[Hashable, Context] = {}
        for nest in nests:
            if found and _apply(found[-1].captured):
                contexts.clear()
            known = self._captures
            found.append(self._find_for(nest, is_own, may_free, contexts))
            if self._captures > known:
                contexts.clear()
        self._slow_steps = self._slow_steps + 1 if self._captures > captures else 0
        if self._slow_steps == _SLOW_STEPS_BEFORE_WARNING:
            cause = next(iter(self._last_captured.differences(before)), "the batch's shape")
            warn(
                f"{self._slow_steps} steps in a row had to capture the model anew, which is slow, "
                f"because {cause} changes; keep changing numbers in tensors, and pad batches to a "
                "few shapes"
            )
        if len(self._programs) > _MAX_STEPS:
            self._drop(set(list(self._programs)[: -max(_MAX_STEPS, len(found))]))
        return found

    def drop_all(self) -> None:
        self._drop(set(self._programs))

    def _drop(self, unwanted: set[Captured]) -> None:
        for captured in unwanted:
            del self._programs[captured]
            for part in captured.step.parts:
                for program in filter(None, (part.program, part.forward_program)):
                    self._lookups.pop(program, None)
                    self._pipeline.drop_program(program)

    def _find_for(
        self, nest: Any, is_own: bool, may_free: bool, contexts: dict[Hashable, Context]
    ) -> Found:
        read = self._read_by_python
        while True:
            batch = Batch(nest, read)
            batch.check_not_empty()
            if (leaves := leaves_key(batch.other_leaves)) not in contexts:
                contexts[leaves] = self._look(batch)
            wanted = _Key(self._facts(contexts[leaves]), (batch.form, is_own), batch.shape)
            if (found := self._serving(batch, wanted, may_free)) is not None:
                return found
            newly_read: set[str] = set()
            try:
                captured = self._capture(batch, wanted, is_own, may_free, newly_read)
            except (CaptureError, _ArraysAreReadError):
                if not batch.arrays:
                    raise
                # C code may refuse a stand-in for an array without touching it.
                read = read | (newly_read or batch.arrays.keys())
                continue
            self._read_by_python = read
            pieces = captured.step.pieces(batch)
            assert pieces is not None
            return Found(batch, captured, pieces)

    def _look(self, batch: Batch) -> Context:
        """Also makes the caller's changes take effect."""
        context = self._watcher.look(batch.other_leaves)
        self._state.refresh(context)
        if self._purpose.trains:
            self._send_optimizer()
        return context

    def _serving(self, batch: Batch, wanted: _Key, may_free: bool) -> Found | None:
        # One of its own sizes is the fastest.
        recent_first = [*self._programs][::-1]
        for each in sorted(recent_first, key=lambda x: (x.is_fallback, bool(x.domain))):
            domain = each.domain
            fits = each.key.shape == wanted.shape if domain is None else may_free
            if not fits or each.key.form != wanted.form or each.key.facts != wanted.facts:
                continue
            if (domain is None or domain.admits(wanted.shape)) and (
                pieces := each.step.pieces(batch)
            ):
                self._programs.move_to_end(each)
                return Found(batch, each, pieces)
        return None

    def _axes_to_free(self, wanted: _Key, rows: set[Axis]) -> set[Axis]:
        """Those that were seen to change, or none if this batch is to be captured as it is."""

        def is_length(axis: Axis) -> bool:
            return not axis.is_stride and axis not in rows

        kin = [each for each in self._programs if each.key[:2] == wanted[:2]]
        shapes = [each.key.shape for each in kin]
        lengths = {
            tuple(n for axis, n in each if is_length(axis)) for each in [*shapes, wanted.shape]
        }
        if (
            len(lengths) <= _FIXED_LENGTHS
            or sum(each.domain is not None for each in kin) >= _MAX_DOMAINS
            or self._failures[wanted.form] >= _MAX_FAILURES
        ):
            return set()
        # torch treats the sizes 0 and 1 apart.
        changed = {axis for each in shapes for axis, n in set(wanted.shape) - set(each) if n > 1}
        return changed if any(map(is_length, changed)) else set()

    def _facts(self, context: Context) -> Hashable:
        return _Facts(context.facts, self._groups)

    def _clipped_parameters(self) -> list[Tensor]:
        return list(self._model.parameters()) if self._purpose is Purpose.CLIPPED_TRAINING else []

    def _takes_sparse(self, parameter: Tensor) -> bool:
        """torch cannot clip a sparse gradient."""
        return self._purpose is Purpose.TRAINING and self._optimizer.takes_sparse(parameter)

    def _send_optimizer(self) -> None:
        def names(parameters: list[Tensor]) -> list[str]:
            return [printable(self._state.name_of(parameter)) for parameter in parameters]

        groups = [names(group) for group in self._optimizer.groups()]
        clipped = names(self._clipped_parameters())
        if (groups, clipped) != (self._groups, self._clipped):
            listed = [{"names": group} for group in groups]
            self._pipeline.set_optimizer(
                self._optimizer.fields() | {"groups": listed, "clipped": clipped}
            )
            self._groups, self._clipped = groups, clipped

    def _capture(
        self, batch: Batch, key: _Key, is_own: bool, may_free: bool, read: set[str]
    ) -> Captured:
        nests: list[Nest] = []
        subject = self._subject(batch, nests, read)
        micro_batches = 1 if is_own else self._settings.micro_batches
        with self._state.capturing():
            result = capture_step(subject, micro_batches, self._settings.is_auto)
            if read:
                raise _ArraysAreReadError
            rows = {Axis(*each) for each in (result.step.dims or batch.leading_dims()).items()}
            free = self._axes_to_free(key, rows) if may_free else set()
            if free and all(map(may_generalise, (result.whole, *result.parts))):
                general = self._generalised(
                    dataclasses.replace(subject, free=free, rows=rows), result
                )
                self._failures[key.form] += general is None
                result = general or result
        self.before_adding(result.step)
        self._add(result)
        # Code that only the dispatcher knows may have come into view.
        self._last_captured = self._watcher.look(batch.other_leaves)
        key = key._replace(facts=self._facts(self._last_captured))
        nest = nests[0] if nests else None
        captured = Captured(
            key,
            result.whole.domain,
            result.step,
            result.whole.changes,
            result.whole.notes,
            nest,
            not may_free,
        )
        self._programs[captured] = None
        self._captures += 1
        return captured

    def _subject(self, batch: Batch, nests: list[Nest], read: set[str]) -> Subject:
        trained: list[Tensor] = [p for group in self._optimizer.groups() for p in group]

        def outputs(model: nn.Module, piece: Any) -> list[Tensor]:
            nest, tensors = Nest.of(self._loss_fn(model, piece))
            nests.append(nest)
            # Copies, in case one is part of the state.
            return [tensor.detach().clone() for tensor in tensors]

        return Subject(
            self._model,
            outputs if self._purpose is Purpose.OUTPUTS else self._loss_fn,
            batch,
            trained if self._purpose.trains else None,
            look=lambda: self._watcher.look(batch.other_leaves),
            name_of=self._state.name_of,
            is_function=self._purpose is Purpose.OUTPUTS,
            clipped=self._clipped_parameters(),
            value_of=self._state.current_value,
            takes_sparse=self._takes_sparse,
            follow=lambda path, find: self._follow(path, find, batch),
            on_array_read=read.add,
            may_look_up=True,
            fetches_notes=True,
            target=self._settings.target,
            may_drop_masks=self._may_drop_masks,
        )

    def _generalised(self, subject: Subject, fixed: CapturedStep) -> CapturedStep | None:
        """The same step for many shapes, if there is one."""
        dims: BatchDims | None = fixed.step.dims
        try:
            # The fixed capture has given the warnings.
            with warnings.catch_warnings(action="ignore"):
                micro_batches = self._settings.micro_batches if dims else 1
                general = capture_step(subject, micro_batches, self._settings.is_auto, [dims or {}])
        except Error:
            return None
        ours, theirs = ([each.whole, *each.parts] for each in (general, fixed))
        if general.step.dims != dims or not all(map(generalises, ours, theirs)):
            return None
        general.step.remarks, general.step.is_prevented = (
            fixed.step.remarks,
            fixed.step.is_prevented,
        )
        return general

    def _add(self, result: CapturedStep) -> None:
        step = result.step
        for part, captured in zip(step.parts, result.parts, strict=True):
            self._optimizer.check_gradients(captured.program["variables"])
            planned = self._pipeline.add_program(captured.program)
            self._state.adopt(planned, captured.state)
            part.program = planned.id
            if isinstance(step, CutStep) and step.between:
                forward = forward_only(captured, len(step.fetched), len(step.seeded))
                part.forward_program = self._pipeline.add_program(forward).id
            for program in filter(None, (part.program, part.forward_program)):
                if captured.lookups:
                    self._lookups[program] = captured.lookups

    def _follow(self, path: str, find: Callable[[], object], batch: Batch) -> None:
        if not self._watcher.follows(path):
            self._watcher.follow(path, find)
            self._state.learn_names(self._watcher.look(batch.other_leaves))


def _apply(captured: Captured) -> bool:
    """Does to Python objects what its forward pass would. Whether that was anything."""
    changes = captured.changes
    for change in changes:
        change.apply()
    # What the code only logs outside the model, as it might print it, happens once.
    captured.changes = [c for c in changes if isinstance(c.owner, nn.Module) or not c.accumulates]
    return bool(changes)


class _Facts:
    """All but the batch that a program was captured under, as a key."""

    def __init__(self, facts: dict[str, object], groups: list[list[str]]) -> None:
        self._contents = facts, groups

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Facts) and self._contents == other._contents

    def __hash__(self) -> int:
        # There are few keys, and comparing them costs less than hashing every fact.
        return len(self._contents[0])
