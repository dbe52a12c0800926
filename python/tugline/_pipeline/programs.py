"""The programs that a pipeline has captured, and when it needs another."""

import enum
import itertools
import sys
import traceback
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from tugline._capture.attention_masks import MASK_CHANGED
from tugline._capture.batch import Axis, Batch, Shape
from tugline._capture.blocks import Message
from tugline._capture.context import Context, Watcher, leaves_key
from tugline._capture.generalise import generalise
from tugline._capture.nest import Nest
from tugline._capture.source import is_framework, printable
from tugline._capture.step import LossFn, Subject, capture
from tugline._errors import CaptureError, ConfigError, OpError
from tugline._native import core
from tugline._pipeline.optimizer import StageOptimizer
from tugline._pipeline.options import Settings
from tugline._pipeline.state import StateMirror
from tugline._sparse.lookups import Lookups

if TYPE_CHECKING:
    from tugline._capture.free_sizes import Domain

# Each with the rows of its pieces.
Batches = list[tuple[Batch, list[int]]]
# Each piece's program, rows and batch.
Pieces = list[tuple[int, int, int]]
Result = TypeVar("Result")

_MAX_PROGRAMS = 64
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
    form: Hashable
    # That of the capture.
    shape: Shape
    domain: "Domain | None" = None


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
        # By program, for the purpose OUTPUTS.
        self.nests: dict[int, Nest] = {}
        self._purpose = purpose
        self._pipeline = pipeline
        self._model = model
        self._loss_fn = loss_fn
        self._optimizer = optimizer
        self._state = state
        self._watcher = Watcher(model, loss_fn)
        self._groups: list[list[str]] = []
        self._clipped: list[str] = []
        # The least recently used comes first.
        self._programs: OrderedDict[_Key, int] = OrderedDict()
        # By form of batch, how often free sizes came to nothing, in a capture or in a step.
        self._failures: Counter[Hashable] = Counter()
        self._last_captured = Context()
        self._target = settings.target
        self._on_gpus = self._may_drop_masks = bool(settings.planner["on_gpus"])
        # The programs that change their batch in place.
        self._batch_writers: set[int] = set()
        self._slow_steps = 0
        self._captures = 0
        # The facts that came into view during the latest captures, and so did not change in them.
        self._discovered: set[str] = set()

    def run(self, batches: Batches, step: Callable[[Pieces], Result]) -> Result:
        """Calls `step`, which must undo itself if it fails, with the programs for those batches."""
        pieces = self.for_step(batches)
        is_written = any(program in self._batch_writers for program, _, _ in pieces)
        tensors = [t for batch, _ in batches for t in batch.tensors.values()] if is_written else []
        saved = [(tensor, tensor.clone()) for tensor in tensors]

        def put_back_the_batch() -> None:
            for tensor, before in saved:
                if not torch.equal(tensor, before):
                    tensor.copy_(before)

        try:
            return step(pieces)
        except OpError as error:
            if not (self._on_gpus and "out of memory" in str(error)):
                raise
            # The rank has dropped its graphs, whose memory is free only once the step is undone.
            put_back_the_batch()
            with suppress(OpError, ConfigError):
                return step(pieces)
            raise
        except CaptureError as error:
            put_back_the_batch()
            if self._may_drop_masks and MASK_CHANGED in str(error):
                # Some batches are padded, so from now on every program keeps its masks.
                self._may_drop_masks = False
                self._drop(set(self._programs.values()))
                return self.run(batches, step)
            used = {program for program, _, _ in pieces}
            free = {p: key.form for key, p in self._programs.items() if key.domain and p in used}
            if not free:
                raise
        # A guard has failed, perhaps on a value that follows the length.
        known = set(self._programs.values())
        try:
            result = step(self.for_step(batches, may_free=False))
        except BaseException:
            # Or a bad batch's branch would be the one for its shape from now on.
            self._drop(set(self._programs.values()) - known)
            raise
        self._failures.update(set(free.values()))
        self._drop({p for p, form in free.items() if self._failures[form] >= _MAX_FAILURES})
        return result

    def for_step(self, batches: Batches, may_free: bool = True) -> Pieces:
        """Captures what is new, and updates the stages."""
        before, captures = self._last_captured, self._captures
        # A look walks the whole model, so batches with the same other leaves share one.
        alike: dict[Hashable, list[int]] = {}
        for index, (batch, _) in enumerate(batches):
            alike.setdefault(leaves_key(batch.other_leaves), []).append(index)
        programs: dict[int, dict[int, int]] = {}
        for indices in alike.values():
            context = None
            for index in indices:
                context, earlier = context or self._look(batches[index][0]), self._captures
                programs[index] = self._find(*batches[index], context, may_free)
                if self._captures > earlier:
                    context = None
        pieces = [
            (programs[index][rows], rows, index)
            for index, (_, piece_rows) in enumerate(batches)
            for rows in piece_rows
        ]
        self._slow_steps = self._slow_steps + 1 if self._captures > captures else 0
        if self._slow_steps == _SLOW_STEPS_BEFORE_WARNING:
            cause = next(iter(self._last_captured.differences(before)), "the batch's shape")
            _warn(
                f"{self._slow_steps} steps in a row had to capture the model anew, which is slow, "
                f"because {cause} changes; keep changing numbers in tensors, and pad batches to a "
                "few shapes"
            )
        self._drop(set(list(self._programs.values())[: -max(_MAX_PROGRAMS, len(pieces))]))
        return pieces

    def _drop(self, programs: set[int]) -> None:
        for key in [key for key, program in self._programs.items() if program in programs]:
            program = self._programs.pop(key)
            self.nests.pop(program, None)
            self._lookups.pop(program, None)
            self._batch_writers.discard(program)
            self._pipeline.drop_program(program)

    def _look(self, batch: Batch) -> Context:
        """Also makes the caller's changes take effect."""
        context = self._watcher.look(batch.other_leaves)
        self._state.refresh(context)
        if self._purpose.trains:
            self._send_optimizer()
        return context

    def _find(
        self, batch: Batch, piece_rows: list[int], context: Context, may_free: bool
    ) -> dict[int, int]:
        """The programs by rows."""
        facts = self._facts(context)
        keys, has_captured = {}, False
        # The largest first, because the first plan decides who owns the parameters.
        for rows in sorted(set(piece_rows), reverse=True):
            wanted = _Key(facts, batch.form, batch.shape(rows))
            if (key := self._serving(wanted, may_free)) is None:
                free = self._axes_to_free(wanted) if may_free else set()
                key, has_captured = self._capture(batch, rows, wanted, free), True
            self._programs.move_to_end(key)
            keys[rows] = key
        programs = {rows: self._programs[key] for rows, key in keys.items()}
        if has_captured:
            self._after_capture(context, batch, set(keys.values()))
        return programs

    def _serving(self, wanted: _Key, may_free: bool) -> _Key | None:
        if wanted in self._programs:
            return wanted
        for key in reversed(self._programs) if may_free else ():
            if key.domain and key[:2] == wanted[:2] and key.domain.admits(wanted.shape):
                return key
        return None

    def _axes_to_free(self, wanted: _Key) -> set[Axis]:
        """Those that were seen to change, or none if this piece is to be captured as it is."""
        kin = [key for key in self._programs if key[:2] == wanted[:2]]
        lengths = {tuple(n for axis, n in key.shape if axis.is_length) for key in [*kin, wanted]}
        if (
            len(lengths) <= _FIXED_LENGTHS
            or sum(key.domain is not None for key in kin) >= _MAX_DOMAINS
            or self._failures[wanted.form] >= _MAX_FAILURES
        ):
            return set()
        # torch treats the sizes 0 and 1 apart.
        changed = {axis for key in kin for axis, n in set(wanted.shape) - set(key.shape) if n > 1}
        return changed if any(axis.is_length for axis in changed) else set()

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

    def _capture(self, batch: Batch, rows: int, key: _Key, free: set[Axis]) -> _Key:
        trained: list[Tensor] = [p for group in self._optimizer.groups() for p in group]
        nests: list[Nest] = []

        def outputs(model: nn.Module, piece: Any) -> list[Tensor]:
            nest, tensors = Nest.of(self._loss_fn(model, piece))
            nests.append(nest)
            # Copies, in case one is part of the state.
            return [tensor.detach().clone() for tensor in tensors]

        subject = Subject(
            self._model,
            outputs if self._purpose is Purpose.OUTPUTS else self._loss_fn,
            batch,
            rows,
            trained if self._purpose.trains else None,
            look=lambda: self._watcher.look(batch.other_leaves),
            name_of=self._state.name_of,
            is_function=self._purpose is Purpose.OUTPUTS,
            clipped=self._clipped_parameters(),
            value_of=self._state.initial_value,
            takes_sparse=self._takes_sparse,
            follow=lambda path, find: self._follow(path, find, batch),
            may_look_up=True,
            target=self._target,
            may_drop_masks=self._may_drop_masks,
        )
        with self._state.capturing():
            captured = capture(subject)
            # A forward pass that changes plain values must not run twice.
            if free and not captured.lookups and self._facts(subject.look()) == key.facts:
                general = generalise(subject, captured, free)
                self._failures[key.form] += general is None
                captured = general or captured
        self._optimizer.check_gradients(captured.program["variables"])
        planned = self._pipeline.add_program(captured.program)
        self._state.adopt(planned, captured.state)
        if _writes_a_feed(captured.program):
            self._batch_writers.add(planned.id)
        if captured.lookups:
            self._lookups[planned.id] = captured.lookups
        if nests:
            self.nests[planned.id] = nests[0]
        key = key._replace(domain=captured.domain)
        self._programs[key] = planned.id
        return key

    def _follow(self, path: str, find: Callable[[], object], batch: Batch) -> None:
        if self._watcher.follows(path):
            return
        before = self._watcher.look(batch.other_leaves)
        self._watcher.follow(path, find)
        after = self._watcher.look(batch.other_leaves)
        self._state.learn_names(after)
        self._discovered.update(after.differences(before))

    def _after_capture(self, before: Context, batch: Batch, keys: set[_Key]) -> None:
        after = self._watcher.look(batch.other_leaves)
        if changed := after.differences(before):
            # Or the next step would take the capture's own doing for a change, and capture again.
            for key in keys:
                self._programs[key._replace(facts=self._facts(after))] = self._programs.pop(key)
        changed, self._discovered = [p for p in changed if p not in self._discovered], set()
        if changed:
            _warn(
                f"the forward pass changes {changed[0]}, but its Python code runs only when it is "
                "captured, not in each step; keep what must change in a buffer"
            )
        self._captures += 1
        self._last_captured = after


class _Facts:
    """All but the batch that a program was captured under, as a key."""

    def __init__(self, facts: dict[str, object], groups: list[list[str]]) -> None:
        self._contents = facts, groups

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Facts) and self._contents == other._contents

    def __hash__(self) -> int:
        # There are few keys, and comparing them costs less than hashing every fact.
        return len(self._contents[0])


def _writes_a_feed(program: Message) -> bool:
    variables = program["variables"]
    written = {variables[index]["storage"] for op in program["ops"] for index in op["writes"]}
    return any(variables[feed]["storage"] in written for feed in program["feeds"])


def _warn(message: str) -> None:
    frames = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    warnings.warn(message, stacklevel=1 + len(list(itertools.takewhile(is_framework, frames))))
