"""Caches the steps that a pipeline has captured, and captures another when none fits."""

import enum
import itertools
import warnings
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from tugline._base.errors import CaptureError, Error, NeedsPythonError, OpError
from tugline._base.native import core
from tugline._base.source import printable, warn
from tugline._capture import progress
from tugline._capture.attention_masks import MASK_CHANGED
from tugline._capture.batch import Axis, Batch, BatchDims, Shape
from tugline._capture.batching.cutting import CapturedStep, capture_step
from tugline._capture.batching.micro_batch import forward_only
from tugline._capture.batching.steps import CutStep, Part, Stages, Step, StepOutput
from tugline._capture.branches import BranchSearch, Guard, path_of
from tugline._capture.dependencies import Dependencies, DependencyTracker, leaves_key
from tugline._capture.eager.misses import Miss
from tugline._capture.eager.sites import Call, Sites
from tugline._capture.garbage import collector_paused
from tugline._capture.generalise import generalises, may_generalise, with_dynamic_dims
from tugline._capture.lookups import Lookups
from tugline._capture.python_state import Change
from tugline._capture.pytrees import OutputTree
from tugline._capture.step import LossFn, Subject
from tugline._graphs.optimizer import StageOptimizer
from tugline._train.options import Settings
from tugline._train.state import StateMirror

if TYPE_CHECKING:
    from tugline._capture.dynamic_shapes import Domain

_MAX_STEPS = 64
# Static shapes capture faster and allow more passes, so a job with few lengths keeps them.
_FIXED_LENGTHS = 3
# Past either limit for one batch structure, dynamic shapes are not worth their slow captures.
_MAX_DOMAINS = 8
_MAX_FAILURES = 2
# A lookup prefers steps that no failed guard gave rise to, perhaps on a rare batch, and then steps
# with static shapes, which are faster.
_PREFERENCES = list(itertools.product((False, True), repeat=2))
# When a line's guards have failed in so many programs, its function runs as Python.
_MAX_PATHS = 4
_SLOW_STEPS_BEFORE_WARNING = 10
_ONE_STAGE = "Stages would only take turns, so there is one, with all threads."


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
    # This includes whether the batch is one of the user's own micro-batches.
    structure: Hashable
    constants: Hashable
    shape: Shape


@dataclass(eq=False)
class Captured:
    key: _Key
    domain: "Domain | None"
    step: Step
    changes: list[Change]
    side_outputs: list[Change]
    # Only the purpose OUTPUTS has this.
    tree: OutputTree | None
    # One of `_PREFERENCES`.
    preference: tuple[bool, bool]
    # These tell which check a failure comes from. A call's key is as in `Summary`.
    guards: list[Guard] = field(default_factory=list)
    calls: dict[str, Call] = field(default_factory=dict)


class Match(NamedTuple):
    batch: Batch
    captured: Captured
    micro_batches: list[tuple[Part, int]]


@dataclass
class _Attempts:
    """What the failed attempts at one step have shown."""

    # The programs that there were before the step.
    known: set[Captured]
    branches: BranchSearch = field(default_factory=BranchSearch)
    # The programs that were captured for this attempt, which all its batches may use.
    fresh: set[Captured] = field(default_factory=set)
    # The programs with dynamic shapes that have failed, and whether static ones did better.
    dynamic: set[Captured] = field(default_factory=set)
    static_has_helped: bool = False
    was_out_of_memory: bool = False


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
        # The first training step calls this if it cannot be cut and the layout is open.
        self.use_one_rank: Callable[[], None] = pipeline.use_one_rank
        self._is_layout_open = settings.may_use_one_rank and purpose.trains
        self._layout_reasons: list[str] = []
        # These are the steps that the latest call ran.
        self.latest: list[tuple[Captured, list[tuple[Part, int]]]] = []
        self._tracker = DependencyTracker(model, loss_fn)
        self._groups: list[list[str]] = []
        self._clipped: list[str] = []
        # The least recently used comes first.
        self._programs: OrderedDict[Captured, None] = OrderedDict()
        # This counts how often dynamic shapes have failed, for each batch structure.
        self._failures: Counter[Hashable] = Counter()
        # The paths of the batch's arrays whose values Python needs.
        self._read_by_python: set[str] = set()
        self._last_captured = Dependencies()
        self._on_gpus = self._may_drop_masks = bool(settings.planner["on_gpus"])
        self._sites = Sites()
        # For each guarded line, the paths through the guards that have failed there.
        self._paths: dict[str, set[Hashable]] = defaultdict(set)
        self._attempts = _Attempts(set())
        self._slow_steps = 0
        self._captures = 0

    @property
    def latest_rows(self) -> int:
        return sum(rows for _, micro_batches in self.latest for _, rows in micro_batches)

    def reasons(self, captured: Captured) -> list[str]:
        """Why that step is cut and laid out as it is."""
        return captured.step.remarks + self._layout_reasons

    def run(
        self, trees: list[Any], is_presplit: bool, stages: Stages, kind: core.StepKind
    ) -> StepOutput:
        """Runs one batch, or else the user's own micro-batches."""
        with self._sites.undone_on_failure(self.drop_all):
            attempts = _Attempts(set(self._programs))
            try:
                while (output := self._attempt(trees, is_presplit, stages, kind, attempts)) is None:
                    pass
            except BaseException:
                if attempts.dynamic:
                    # Otherwise a bad batch's branch would serve its shape from now on.
                    self._drop(set(self._programs) - attempts.known)
                raise
        if attempts.static_has_helped:
            self._failures.update({each.key.structure for each in attempts.dynamic})
            failing = (
                x for x in attempts.dynamic if self._failures[x.key.structure] >= _MAX_FAILURES
            )
            self._drop(set(failing) & self._programs.keys())
        return output

    def _attempt(
        self,
        trees: list[Any],
        is_presplit: bool,
        stages: Stages,
        kind: core.StepKind,
        attempts: _Attempts,
    ) -> StepOutput | None:
        """Returns None if the step has been undone, and another attempt will get further."""
        found = self.for_step(trees, is_presplit, attempts)
        written = [each.batch for each in found if each.captured.step.writes_batch]
        saved = [(t, t.clone()) for batch in written for t in batch.tensors.values()]
        try:
            return self._run(found, is_presplit, stages, kind)
        except (CaptureError, OpError) as error:
            for tensor, before in saved:
                if not torch.equal(tensor, before):
                    tensor.copy_(before)
            if not self._adapt(error, found, attempts):
                raise
        return None

    def _adapt(self, error: Error, found: list[Match], attempts: _Attempts) -> bool:
        """Changes what made the step fail, if that is up to us."""
        message = str(error)
        if self._on_gpus and "out of memory" in message:
            # The rank has dropped its CUDA graphs, whose memory is free once the step is undone.
            was_out, attempts.was_out_of_memory = attempts.was_out_of_memory, True
            return not was_out
        if self._may_drop_masks and MASK_CHANGED in message:
            # Some batches are padded, so from now on every program keeps its masks.
            self._may_drop_masks = False
            self.drop_all()
            return True
        for captured in (each.captured for each in found):
            guard = next((each for each in captured.guards if each.complaint in message), None)
            misses = ((Miss.in_message(message, x), call) for x, call in captured.calls.items())
            miss = next((each for each in misses if each[0] is not None), None)
            if guard is None and miss is None:
                continue
            if captured.domain and not (guard and isinstance(guard.value, bool)):
                # What has changed may depend on a dynamic dimension.
                attempts.dynamic.add(captured)
                attempts.static_has_helped = True
                return True
            attempts.static_has_helped = False
            if guard and self._has_another_branch(captured, guard, attempts, len(found) == 1):
                return True
            attempts.branches = BranchSearch()
            self.drop_all()
            if guard:
                reason = "what Python reads there keeps changing"
                return self._sites.add(guard.stack, reason, guard.place)
            assert miss is not None and miss[0] is not None
            if not self._sites.learn(miss[0], miss[1]):
                raise CaptureError(miss[1].site.refusal(miss[0])) from None
            return True
        return False

    def _has_another_branch(
        self, captured: Captured, guard: Guard, attempts: _Attempts, is_sure: bool
    ) -> bool:
        """Whether a further program is worth it, or else one that we have may fit."""
        if guard.key is None or not attempts.branches.refute(captured.guards, guard, is_sure):
            return False
        paths = self._paths[guard.place]
        paths.add(path_of(captured.guards))
        others = (x for x in self._programs if x.key[:2] == captured.key[:2])
        return len(paths) < _MAX_PATHS or any(attempts.branches.admits(x.guards) for x in others)

    def _run(
        self, found: list[Match], is_presplit: bool, stages: Stages, kind: core.StepKind
    ) -> StepOutput:
        self.latest = [(each.captured, each.micro_batches) for each in found]
        if self._sites.is_stateful:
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
            self._sites.carried.unpack()
        _apply(captured)
        return output

    def for_step(
        self, trees: list[Any], is_presplit: bool, attempts: _Attempts | None = None
    ) -> list[Match]:
        """Captures what is new, and updates the stages."""
        before, captures, sites = self._last_captured, self._captures, self._sites
        self._attempts = attempts or _Attempts(set())
        self._attempts.fresh.clear()
        while True:
            if sites.is_stateful and not sites.carried.pack():
                self.drop_all()
            try:
                with sites.carried.hidden():
                    found = self._find_all(trees, is_presplit, not self._attempts.dynamic)
                break
            except CaptureError as error:
                if not sites.remedy(error):
                    raise
                self._attempts.branches = BranchSearch()
                self.drop_all()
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
        # A scan walks the whole model, so batches with the same other leaves share one.
        scans: dict[Hashable, Dependencies] = {}
        for tree in trees:
            if found and _apply(found[-1].captured):
                scans.clear()
            known = self._captures
            found.append(self._find_for(tree, is_presplit, may_be_dynamic, scans))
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
        self, tree: Any, is_presplit: bool, may_be_dynamic: bool, scans: dict[Any, Dependencies]
    ) -> Match:
        read = self._read_by_python
        while True:
            batch = Batch(tree, read)
            batch.check_not_empty()
            if (leaves := leaves_key(batch.other_leaves)) not in scans:
                scans[leaves] = self._scan(batch)
            structure = batch.structure, is_presplit
            wanted = _Key(structure, self._constants(scans[leaves]), batch.shape)
            if (found := self._cached(batch, wanted, may_be_dynamic)) is not None:
                return found
            newly_read: set[str] = set()
            reason = self._reason_to_capture(wanted, scans[leaves], may_be_dynamic)
            try:
                with progress.reporting(reason), collector_paused():
                    captured = self._capture(batch, wanted, is_presplit, may_be_dynamic, newly_read)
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

    def _reason_to_capture(self, wanted: _Key, found: Dependencies, may_be_dynamic: bool) -> str:
        kind = "step" if self._purpose.trains else "evaluation"
        if not self._captures:
            return f"the first {kind}"
        alike = [each.key for each in self._programs if each.key.structure == wanted.structure]
        if not may_be_dynamic:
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
        if self._purpose.trains:
            self._send_optimizer()
        return dependencies

    def _cached(self, batch: Batch, wanted: _Key, may_be_dynamic: bool) -> Match | None:
        cache = self._programs
        for each in (x for best in _PREFERENCES for x in reversed(cache) if x.preference == best):
            domain = each.domain
            fits = each.key.shape == wanted.shape if domain is None else may_be_dynamic
            if not fits or each.key[:2] != wanted[:2]:
                continue
            if not (each in self._attempts.fresh or self._attempts.branches.admits(each.guards)):
                continue
            fits = domain is None or domain.admits(wanted.shape)
            if fits and (micro_batches := each.step.split(batch)):
                cache.move_to_end(each)
                return Match(batch, each, micro_batches)
        return None

    def _dynamic_axes(self, wanted: _Key, rows: set[Axis]) -> set[Axis]:
        """Returns the axes that were seen to change, or none to capture static shapes."""

        def is_length(axis: Axis) -> bool:
            return not axis.is_stride and axis not in rows

        similar = [each for each in self._programs if each.key[:2] == wanted[:2]]
        shapes = [each.key.shape for each in similar]
        lengths = {
            tuple(n for axis, n in each if is_length(axis)) for each in [*shapes, wanted.shape]
        }
        if (
            len(lengths) <= _FIXED_LENGTHS
            or sum(each.domain is not None for each in similar) >= _MAX_DOMAINS
            or self._failures[wanted.structure] >= _MAX_FAILURES
        ):
            return set()
        # torch specialises the sizes 0 and 1.
        changed = {axis for each in shapes for axis, n in set(wanted.shape) - set(each) if n > 1}
        return changed if any(map(is_length, changed)) else set()

    def _constants(self, dependencies: Dependencies) -> Hashable:
        return _Constants(dependencies.constants, self._groups)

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
        self, batch: Batch, key: _Key, is_presplit: bool, may_be_dynamic: bool, read: set[str]
    ) -> Captured:
        trees: list[OutputTree] = []
        subject = self._subject(batch, trees, read)
        subject.is_presplit = is_presplit
        count = 1 if is_presplit else self._settings.micro_batches
        with self._state.capturing():
            result = capture_step(subject, count, self._settings.is_auto)
            if read:
                raise _ArraysAreReadError
            rows = {Axis(*each) for each in (result.step.dims or batch.leading_dims()).items()}
            dynamic = self._dynamic_axes(key, rows) if may_be_dynamic else set()
            if dynamic and all(map(may_generalise, (result.whole, *result.parts))):
                general = self._generalised(with_dynamic_dims(subject, dynamic, rows), result)
                self._failures[key.structure] += general is None
                result = general or result
        is_layout_open, self._is_layout_open = self._is_layout_open, False
        if is_layout_open and result.step.is_prevented:
            self.use_one_rank()
            self._layout_reasons = [_ONE_STAGE]
        self._add(result)
        # The capture may have revealed code that only the dispatcher can reach.
        self._last_captured = self._tracker.scan(batch.other_leaves)
        key = key._replace(constants=self._constants(self._last_captured))
        tree = trees[0] if trees else None
        whole = result.whole
        preference = not may_be_dynamic, whole.domain is not None
        captured = Captured(
            key, whole.domain, result.step, whole.changes, whole.side_outputs, tree, preference
        )
        for each in (whole, *result.parts):
            known = {guard.complaint for guard in captured.guards}
            captured.guards += [guard for guard in each.guards if guard.complaint not in known]
            captured.calls |= each.eager.calls if each.eager else {}
        result.step.remarks = result.step.remarks + (whole.eager.remarks if whole.eager else [])
        self._programs[captured] = None
        self._attempts.fresh.add(captured)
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
            may_drop_masks=self._may_drop_masks,
            sites=self._sites,
            answers=self._attempts.branches.answers,
        )

    def _generalised(self, subject: Subject, fixed: CapturedStep) -> CapturedStep | None:
        """Captures the step with dynamic shapes. Returns None unless it computes the same."""
        dims: BatchDims | None = fixed.step.dims
        try:
            # The static capture has already given the warnings.
            with warnings.catch_warnings(action="ignore"):
                count = self._settings.micro_batches if dims else 1
                general = capture_step(subject, count, self._settings.is_auto, [dims or {}])
        except Error:
            return None
        ours, theirs = ([each.whole, *each.parts] for each in (general, fixed))
        if general.step.dims != dims or not all(map(generalises, ours, theirs)):
            return None
        general.step.remarks = fixed.step.remarks
        general.step.is_prevented = fixed.step.is_prevented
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
        if not self._tracker.follows(path):
            self._tracker.follow(path, find)
            self._state.learn_names(self._tracker.scan(batch.other_leaves))


def _apply(captured: Captured) -> bool:
    """Replays the forward pass's side effects in Python, and returns whether it had any."""
    changes = captured.changes
    for change in changes:
        change.apply()
    # A log outside the model is written only once, as a `print` would be.
    captured.changes = [c for c in changes if isinstance(c.owner, nn.Module) or not c.accumulates]
    return bool(changes)


class _Constants:
    """A cache key for everything that a capture depends on, except the batch."""

    def __init__(self, constants: dict[str, object], groups: list[list[str]]) -> None:
        self._contents = constants, groups

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Constants) and self._contents == other._contents

    def __hash__(self) -> int:
        # There are few keys, and comparing them costs less than hashing every constant.
        return len(self._contents[0])
