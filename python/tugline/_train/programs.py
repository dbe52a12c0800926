"""Caches the steps that a pipeline has captured, and captures another when none fits."""

import enum
import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from tugline._base.errors import CaptureError, NeedsPythonError, OpError
from tugline._base.native import core
from tugline._base.source import printable, warn
from tugline._capture import progress
from tugline._capture.batch import Batch
from tugline._capture.batching.cutting import CapturedStep
from tugline._capture.batching.micro_batch import forward_only
from tugline._capture.batching.steps import CutStep, Part, Stages, Step, StepOutput
from tugline._capture.branches import add_skipped_calls
from tugline._capture.dependencies import Dependencies, DependencyTracker, leaves_key
from tugline._capture.garbage import collector_paused
from tugline._capture.lookups import Lookups
from tugline._capture.pytrees import OutputTree
from tugline._capture.step import LossFn, Subject
from tugline._graphs.master_weights import mark_parameters
from tugline._graphs.optimizer import StageOptimizer
from tugline._train.captured import Captured, Constants, Key, Match
from tugline._train.layouts.chooser import LayoutChooser
from tugline._train.options import Settings
from tugline._train.retries import Retries
from tugline._train.shapes import ShapePolicy, ShapeRecord
from tugline._train.state import StateMirror

_MAX_STEPS = 64
# These are the values of `Captured.preference`, the best first.
_PREFERENCES = list(itertools.product((False, True), repeat=2))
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
        chooser: LayoutChooser | None = None,
    ) -> None:
        """This keeps `lookups`, which maps a program to its table lookups, up to date."""
        self._lookups = {} if lookups is None else lookups
        self._purpose = purpose
        self._pipeline = pipeline
        self._model = model
        self._loss_fn = loss_fn
        self._optimizer = optimizer
        self._state = state
        self._settings = settings
        self._model_device = settings.target.device if settings.target.is_cuda_script else "cpu"
        self._chooser = chooser or LayoutChooser(pipeline, settings)
        # These are the steps that the latest call ran.
        self.latest: list[tuple[Captured, list[tuple[Part, int]]]] = []
        self._tracker = DependencyTracker(model, loss_fn)
        self._groups: list[list[str]] = []
        self._clipped: list[str] = []
        self._optimizer_fields: dict[str, Any] = {}
        # The least recently used comes first.
        self._programs: OrderedDict[Captured, None] = OrderedDict()
        self._retries = Retries(bool(settings.planner["on_gpus"]))
        self._shapes = ShapePolicy(settings, self._retries.dynamic_failures)
        # The paths of the batch's arrays whose values Python needs.
        self._read_by_python: set[str] = set()
        self._last_captured = Dependencies()
        self._slow_steps = 0
        self._captures = 0

    @property
    def latest_rows(self) -> int:
        return sum(rows for _, micro_batches in self.latest for _, rows in micro_batches)

    def reasons(self, captured: Captured) -> list[str]:
        """Why that step is cut and laid out as it is."""
        return captured.remarks + self._chooser.reasons

    def run(
        self, trees: list[Any], is_presplit: bool, stages: Stages, kind: core.StepKind
    ) -> StepOutput:
        """Runs one batch, or else the user's own micro-batches."""
        with self._retries.step(self._programs, self._drop):
            while True:
                found = self.for_step(trees, is_presplit)
                written = [each.batch for each in found if each.captured.step.writes_batch]
                saved = [(t, t.clone()) for batch in written for t in batch.tensors.values()]
                try:
                    return self._run(found, is_presplit, stages, kind)
                except (CaptureError, OpError) as error:
                    for tensor, before in saved:
                        if not torch.equal(tensor, before):
                            tensor.copy_(before)
                    if (useless := self._retries.after_run(error, found, self._programs)) is None:
                        raise
                    self._drop(useless)

    def has(self, step: Step) -> bool:
        return any(each.step is step for each in self._programs)

    def run_if_captured(
        self, tree: Any, stages: Stages, kind: core.StepKind, fits: Callable[[Match], bool]
    ) -> StepOutput | None:
        """Makes one attempt with a cached step that `fits`. Only the step may read the tensors."""
        retries = self._retries
        batch = Batch(tree, self._read_by_python, retries.unsized)
        if retries.sites.is_stateful or batch.arrays:
            return None
        with retries.step(self._programs, self._drop):
            wanted = Key((batch.structure, False), self._constants(self._scan(batch)), batch.shape)
            if (found := self._cached(batch, wanted, True)) is None or not fits(found):
                return None
            self._slow_steps = 0
            return self._run([found], False, stages, kind)

    def _run(
        self, found: list[Match], is_presplit: bool, stages: Stages, kind: core.StepKind
    ) -> StepOutput:
        self.latest = [(each.captured, each.micro_batches) for each in found]
        if self._retries.sites.is_stateful:
            self._state.refresh()
        batch, captured, micro_batches = found[-1]
        if is_presplit:
            rows = [each.batch.rows for each in found]
            weights = [1] * len(rows) if None in rows else [count or 1 for count in rows]
            own = [(x.micro_batches[0][0].program, weights[i], i) for i, x in enumerate(found)]
            output = stages.run(own, [[*each.batch.tensors.values()] for each in found], kind)
        else:
            output = captured.step.run(batch, micro_batches, stages, kind)
        if not output.not_finite and captured.side_outputs:
            values = [output.outputs.pop() for _ in captured.side_outputs][::-1]
            for side_output, value in zip(captured.side_outputs, values, strict=True):
                side_output.put(value.to(self._model_device, copy=is_presplit))
            self._retries.sites.carried.unpack()
        captured.apply_changes()
        return output

    def for_step(self, trees: list[Any], is_presplit: bool) -> list[Match]:
        """Captures what is new, and updates the stages."""
        before, captures, retries = self._last_captured, self._captures, self._retries
        retries.attempts.fresh.clear()
        while True:
            retries.before_capture(self._programs)
            try:
                with retries.sites.carried.hidden():
                    found = self._find_all(trees, is_presplit, not retries.attempts.dynamic)
                break
            except CaptureError as error:
                if not retries.after_capture(error, self._programs):
                    raise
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

    def _find_all(self, trees: list[Any], is_presplit: bool, may_be_dynamic: bool) -> list[Match]:
        found: list[Match] = []
        items = len(trees) if is_presplit else None
        # A scan walks the whole model, so batches with the same other leaves share one.
        scans: dict[Hashable, Dependencies] = {}
        for tree in trees:
            if found and found[-1].captured.apply_changes():
                scans.clear()
            known = self._captures
            found.append(self._find_for(tree, items, may_be_dynamic, scans))
            if self._captures > known:
                scans.clear()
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
        self, tree: Any, items: int | None, may_be_dynamic: bool, scans: dict[Any, Dependencies]
    ) -> Match:
        """`items` counts the user's own micro-batches, if `tree` is one."""
        read = self._read_by_python
        while True:
            batch = Batch(tree, read, self._retries.unsized)
            batch.check_not_empty()
            if (leaves := leaves_key(batch.other_leaves)) not in scans:
                scans[leaves] = self._scan(batch)
            structure = batch.structure, items is not None
            wanted = Key(structure, self._constants(scans[leaves]), batch.shape)
            if (found := self._cached(batch, wanted, may_be_dynamic)) is not None:
                return found
            newly_read: set[str] = set()
            reason = self._reason_to_capture(wanted, scans[leaves], may_be_dynamic)
            try:
                with (
                    progress.reporting(reason),
                    collector_paused(),
                    self._retries.sites.after_capture,
                ):
                    captured = self._capture(batch, wanted, items, may_be_dynamic, newly_read)
            except (CaptureError, _ArraysAreReadError) as error:
                needs_python = isinstance(error.__cause__, NeedsPythonError) and not newly_read
                if not batch.arrays or needs_python:
                    raise
                # C code may refuse the proxy of an array without touching it.
                read = read | (newly_read or batch.arrays.keys())
                continue
            self._read_by_python = read
            micro_batches = captured.step.split(batch)
            assert micro_batches is not None
            return Match(batch, captured, micro_batches)

    def _reason_to_capture(self, wanted: Key, found: Dependencies, may_be_dynamic: bool) -> str:
        kind = "step" if self._purpose.trains else "evaluation"
        if not self._captures:
            return f"the first {kind}"
        alike = [each.key for each in self._programs if each.key.structure == wanted.structure]
        if not may_be_dynamic or self._retries.attempts.branches.has_failed:
            return f"the {kind} for a failed guard"
        if not self._programs:
            return f"the {kind} again"
        if not alike:
            return f"the {kind} for a new kind of batch"
        if any(key.constants == wanted.constants for key in alike):
            return f"the {kind} for a new shape"
        changed = next(iter(found.differences(self._last_captured)), "the optimizer")
        return f"the {kind} for a change to {printable(changed)}"

    def _scan(self, batch: Batch) -> Dependencies:
        """Scans the dependencies, and sends the caller's changes to the stages."""
        dependencies = self._tracker.scan(batch.other_leaves)
        self._state.refresh(dependencies)
        if self._purpose.trains or not self._optimizer.is_sent:
            self._send_optimizer()
        return dependencies

    def _cached(self, batch: Batch, wanted: Key, may_be_dynamic: bool) -> Match | None:
        cache = self._programs
        for each in (x for best in _PREFERENCES for x in reversed(cache) if x.preference == best):
            domain = each.domain
            fits = each.key.shape == wanted.shape if domain is None else may_be_dynamic
            if not fits or each.key[:2] != wanted[:2]:
                continue
            if not self._retries.attempts.admits(each):
                continue
            fits = domain is None or domain.admits(wanted.shape)
            if fits and (micro_batches := each.step.split(batch)):
                cache.move_to_end(each)
                each.record.is_reused = True
                return Match(batch, each, micro_batches)
        return None

    def _constants(self, dependencies: Dependencies) -> Constants:
        return Constants(dependencies.constants, self._groups)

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
            trained = {id(parameter) for group in self._optimizer.groups() for parameter in group}
            frozen = names([each for each in self._model.parameters() if id(each) not in trained])
            named = {"groups": listed, "clipped": clipped, "frozen": frozen}
            self._optimizer_fields = self._optimizer.fields() | named
            self._pipeline.set_optimizer(self._optimizer_fields)
            self._optimizer.is_sent = True
            self._groups, self._clipped = groups, clipped

    def _capture(
        self, batch: Batch, key: Key, items: int | None, may_be_dynamic: bool, read: set[str]
    ) -> Captured:
        trees: list[OutputTree] = []
        subject = self._subject(batch, trees, read)
        subject.is_presplit = items is not None
        current = (x for x in self._programs if x not in self._retries.attempts.outdated)
        similar = [x.record for x in current if may_be_dynamic and x.key[:2] == key[:2]]
        made: dict[int, tuple[CapturedStep, ShapeRecord, ShapePolicy]] = {}

        def capture(count: int) -> CapturedStep:
            # Whichever capture is kept must count as the first of its kind.
            failures = self._retries.dynamic_failures
            shapes = ShapePolicy(self._settings, failures) if made else self._shapes
            with self._state.capturing():
                result, record = shapes.capture(subject, count, key.structure, similar)
                if read:
                    raise _ArraysAreReadError
            self._complete(result)
            made[count] = result, record, shapes
            return result

        if self._chooser.is_open(self._purpose.trains):
            count = 1 if items else self._chooser.first_count(self._model)
            optimizer, trains = self._optimizer_fields, self._purpose.trains
            count = self._chooser.choose(capture, count, batch, items, optimizer, trains)
        else:
            capture(count := 1 if items else self._settings.micro_batches)
        result, record, self._shapes = made[count]
        self._add(result)
        # The capture may have revealed code that only the dispatcher can reach.
        self._last_captured = self._tracker.scan(batch.other_leaves)
        key = key._replace(constants=self._constants(self._last_captured))
        captured = Captured(key, result, record, trees[0] if trees else None, not may_be_dynamic)
        self._programs[captured] = None
        self._retries.attempts.fresh.add(captured)
        self._retries.note_lengths(batch, captured)
        self._captures += 1
        return captured

    def _subject(self, batch: Batch, trees: list[OutputTree], read: set[str]) -> Subject:
        trained: list[Tensor] = [p for group in self._optimizer.groups() for p in group]

        def outputs(model: nn.Module, micro_batch: Any) -> list[Tensor]:
            tree, tensors = OutputTree.of(self._loss_fn(model, micro_batch))
            trees.append(tree)
            # The results are copied, in case one is part of the state.
            return [tensor.detach().clone() for tensor in tensors]

        return Subject(
            self._model,
            outputs if self._purpose is Purpose.OUTPUTS else self._loss_fn,
            batch,
            trained if self._purpose.trains else None,
            scan=lambda: self._tracker.scan(batch.other_leaves),
            name_of=self._state.name_of,
            is_function=self._purpose is Purpose.OUTPUTS,
            clipped=self._clipped_parameters(),
            value_of=self._state.current_value,
            takes_sparse=self._takes_sparse,
            follow=lambda path, find: self._follow(path, find, batch),
            on_array_read=read.add,
            may_look_up=True,
            fetches_side_outputs=True,
            target=self._settings.target,
            may_drop_masks=self._retries.may_drop_masks,
            sites=self._retries.sites,
            answers=self._retries.attempts.branches.answers,
        )

    def _complete(self, result: CapturedStep) -> None:
        for captured in result.parts:
            self._optimizer.check_gradients(variables := captured.program["variables"])
            mark_parameters(variables, self._settings.planner["fast"], self._settings.has_masters)
            if result.whole.guards or (result.whole.eager and result.whole.eager.calls):
                add_skipped_calls(captured.program, self._settings.planner["split"])

    def _add(self, result: CapturedStep) -> None:
        step = result.step
        for part, captured in zip(step.parts, result.parts, strict=True):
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
        if not self._tracker.follows(path):
            self._tracker.follow(path, find)
            self._state.learn_names(self._tracker.scan(batch.other_leaves))
