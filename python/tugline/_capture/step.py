"""Runs a forward and a backward pass on fake tensors, and returns its program."""

import functools
import inspect
import logging
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from tugline._base.errors import (
    CaptureError,
    ConfigError,
    Error,
    NeedsPythonError,
    UnsupportedError,
)
from tugline._base.source import location, printable, quote
from tugline._base.torch_private import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
    disable_dispatch_modes,
    is_read_of_missing_data,
    new_fake_mode,
)
from tugline._capture import (
    attention_masks,
    blocks,
    cond,
    cudnn_rnn,
    custom_ops,
    functions,
    guards,
    loss,
    patches,
    progress,
    side_effects,
)
from tugline._capture.arrays import FeedArrays
from tugline._capture.batch import Axis, Batch, check_dense
from tugline._capture.blocks import Message
from tugline._capture.branches import Answers, Guard
from tugline._capture.call_log import CallLog
from tugline._capture.composites import decomposed
from tugline._capture.dependencies import Dependencies
from tugline._capture.eager.carried import Hidden
from tugline._capture.eager.recording import EagerRecording, Summary
from tugline._capture.eager.sites import Sites
from tugline._capture.garbage import collector_paused
from tugline._capture.lookups import LookupRecorder, Lookups
from tugline._capture.python_randomness import generators_among, refusing_draws
from tugline._capture.python_state import Change, PythonState
from tugline._capture.random_ordinals import repeat_draws_made_once
from tugline._capture.recorder import Follow, Recorder
from tugline._capture.sparse_gradients import SparseEmbeddings
from tugline._capture.stacks import outermost
from tugline._capture.target import Target
from tugline._capture.variables import VariableTable

if TYPE_CHECKING:
    from tugline._capture.dynamic_shapes import Domain, DynamicDims

LossFn = Callable[[Any, Any], Any]
# Each feed's variable and fake tensor.
Feeds = list[tuple[int, Tensor]]


@dataclass
class Capture:
    program: Message
    # The real tensors behind the program's state, by name.
    state: dict[str, Tensor]
    # The recorded ops and their variables, also if there is no program.
    ops: list[Message]
    table: VariableTable
    # With dynamic dimensions, these are the shapes that the program serves.
    domain: "Domain | None"
    lookups: Lookups | None = None
    # These are the forward pass's side effects on Python objects, which the capture has undone.
    changes: list[Change] = field(default_factory=list)
    # Whether some were left out, because they hold a symbol or a fake tensor.
    drops_changes: bool = False
    # These store each fetched side output. A step supplies their values.
    side_outputs: list[Change] = field(default_factory=list)
    # The backward ops that hooks and autograd.Functions have called.
    own_gradient_ops: list[Message] = field(default_factory=list)
    guards: list[Guard] = field(default_factory=list)
    eager: Summary | None = None


@dataclass
class Subject:
    """The model, the loss and the batch to capture, with the options of the capture."""

    model: nn.Module
    loss_fn: LossFn
    batch: Batch
    # These are the optimiser's parameters. With None, whatever requires grad gets a gradient.
    trained: list[Tensor] | None
    scan: Callable[[], Dependencies]
    name_of: Callable[[Tensor], str]
    # A micro-batch's loss is multiplied by one more feed: its fraction of the batch.
    is_micro_batch: bool = True
    # `loss_fn` returns a list of tensors to fetch, and no loss.
    is_function: bool = False
    # The parameters whose gradients are clipped together.
    clipped: list[Tensor] = field(default_factory=list)
    # This gets the code behind each custom operator, before that code's tensors are named.
    follow: Follow = lambda path, find: None
    # This loads a tensor whose values are in a file.
    value_of: Callable[[Tensor], Tensor] = lambda tensor: tensor
    # Whether a parameter's gradient may be sparse, if its embedding asks for that.
    takes_sparse: Callable[[Tensor], bool] = lambda parameter: False
    # The names of the batch's dynamic dimensions. Axes with one name share a symbol.
    dynamic: Mapping[Axis, str] | None = None
    # Floats that are computed from those may round differently than in Python.
    may_round: bool = False
    # This is called for each array of the batch that Python reads. The capture then fails.
    on_array_read: Callable[[str], None] = lambda path: None
    # Tensors of the forward pass that are fetched after the loss, by name.
    beside_loss: Callable[[], dict[str, Tensor]] = dict
    # The caller will feed the program the rows of its SparseEmbeddings.
    may_look_up: bool = False
    # The model's tensors must already be on the devices that the target chooses.
    target: Target = field(default_factory=Target)
    # The caller will capture again if the guard of an attention mask fails.
    may_drop_masks: bool = False
    # Tensors that the forward pass stores for the user are fetched after the results.
    fetches_side_outputs: bool = False
    # The functions that run as Python. The caller will add to them if the capture fails.
    sites: Sites | None = None
    # Python is given these values where it reads a tensor, in place of the example's.
    answers: Answers = field(default_factory=dict)
    # It is one of the user's own micro-batches, which passes the carried variables to the next.
    is_presplit: bool = False


@progress.reporting("a program")
@collector_paused()
def capture(subject: Subject) -> Capture:
    """Leaves the model as it was. Raises CaptureError with the user's file and line."""
    recording = Recording(subject)
    recording.forward()
    return recording.finish()


class Recording:
    """A capture that can pause after its forward pass. While paused, the model is as it was."""

    def __init__(self, subject: Subject, whole: "Recording | None" = None) -> None:
        """A micro-batch reuses the tensor values that Python read in the `whole` batch."""
        self.subject = subject
        self._is_a_micro_batch = whole is not None
        self._dependencies = subject.scan()
        for name, tensor in self._dependencies.tensors.items():
            if nn.parameter.is_lazy(tensor):
                raise ConfigError(
                    f"{name} belongs to a lazy module; call the model once to make it"
                )
        self._python_state = PythonState(self._dependencies)
        self._changes_so_far: list[Change] = []
        self._mode = new_fake_mode()
        self.recorder = Recorder(
            lambda tensor: _admit(subject.name_of(tensor), tensor),
            subject.follow,
            on_custom_op=custom_ops.record,
            on_read=guards.read,
            target=subject.target,
            fake_mode=self._mode,
        )
        self.recorder.examples.value_of = subject.value_of
        self.recorder.answers = whole.recorder.reads if whole else subject.answers
        sites, reached = subject.sites, self._dependencies
        self.eager = None if sites is None else EagerRecording(self.recorder, sites, reached)
        self._eager_summary: Summary | None = None
        _start_autograd()
        self._embeddings = SparseEmbeddings(self.recorder)
        self._feeds: Feeds = []
        self._unsized: dict[int, str] = {}
        self._decomposes = False
        self.dynamic_dims: DynamicDims | None = None
        self.log = CallLog(self.recorder)
        self.lookups = LookupRecorder(self.recorder)
        self.effects = side_effects.Effects([], [])
        # These are the forward pass's results, by name or a function's by index. The loss is first.
        self.results: dict[str, Tensor] = {}
        # These come after the batch's feeds.
        self.more_feeds: list[int] = []

    @property
    def feeds(self) -> list[int]:
        return [index for index, _ in self._feeds]

    @property
    def side_outputs(self) -> list[Tensor]:
        return [x.new for x in self.effects.side_outputs if self.subject.fetches_side_outputs]

    def forward(self, logs_calls: bool = False) -> None:
        subject, recorder = self.subject, self.recorder
        with self.resumed():
            self._feeds, self.dynamic_dims = _feeds(recorder, subject, self._mode)
            self._decomposes = recorder.table.sizes is not None
            feeds = zip(subject.batch.tensors, self._feeds, strict=True)
            self._unsized = {id(t): path for path, (_, t) in feeds if path in subject.batch.unsized}
            with decomposed() if self._decomposes else nullcontext():
                with self.log if logs_calls else nullcontext():
                    returned = self._call()
                    self.results = (
                        {str(index): tensor for index, tensor in enumerate(returned)}
                        if subject.is_function
                        else loss.scalars_of(returned)
                    )
                changes = [x for x in self._python_state.changes() if type(x.new) is not Hidden]
                self.effects = side_effects.effects_of(recorder, changes, self._dependencies.read)
                if self.eager is not None:
                    self._eager_summary = self.eager.summary()
                    self.eager.add_carried(self.effects, subject.is_presplit)

    def finish(self, outputs: Sequence[Tensor] | None = None) -> Capture:
        """Adds the loss's backward pass. `outputs` are fetched in place of the side outputs."""
        subject, recorder = self.subject, self.recorder
        scalars = {} if subject.is_function else dict(self.results)
        with self.resumed():
            if outputs is None:
                outputs = [tensor.detach().clone() for tensor in self.side_outputs]
            weight = [loss.apply_weight(recorder, scalars)] if subject.is_micro_batch else []
            if "loss_sum" in scalars and not subject.is_micro_batch:
                raise UnsupportedError('a program is not cut, so return "loss", not "loss_sum"')
            if scalars:
                scalars |= subject.beside_loss()
                total = next(iter(scalars.values()))
                self._backward(total.backward if total.requires_grad else None)
            if self.eager is not None and self.eager.has_carried_more:
                if self._is_a_micro_batch:
                    raise UnsupportedError("its backward pass changes Python's variables")
                others = self.eager.add_carried(self.effects, subject.is_presplit)
                outputs = [*outputs[:others], self.side_outputs[-1]]
            fetches = [*(scalars or self.results).values(), *outputs]
            return self._complete(fetches, list(scalars), weight, [0] if scalars else [])

    def finish_from(
        self, outputs: Sequence[Tensor], finite: list[int], backward: Callable[[], object] | None
    ) -> Capture:
        """Like `finish`, but fetches `outputs`, and runs a backward pass that starts elsewhere."""
        with self.resumed():
            weight = loss.apply_weight(self.recorder, {})
            self._backward(backward)
            return self._complete(list(outputs), [], [weight], finite)

    def refuse_carried_tensors(self) -> None:
        with self.resumed():
            self._refuse_carried_tensors()

    def _refuse_carried_tensors(self) -> None:
        with patches.suspended():
            leaked_fakes = self.subject.scan().leaked_fakes
        if leaked_fakes:
            side_effects.refuse_carried_tensors(
                self.recorder, self._call, leaked_fakes[0], shares_sizes=self.subject.is_function
            )

    def so_far(self) -> Capture:
        """Returns what is captured so far, without a program."""
        recorder = self.recorder
        state = {recorder.variables[i]["name"]: tensor for i, tensor in recorder.state.items()}
        with self._explaining():
            domain = self.dynamic_dims.domain() if self.dynamic_dims else None
        captured = Capture({}, state, recorder.ops, recorder.table, domain)
        captured.changes, captured.guards = self.effects.changes, recorder.guards
        if self.eager is not None and self._eager_summary is not None:
            captured.eager = self.eager.summary(self._eager_summary.remarks)
        captured.drops_changes = not self.effects.is_complete
        if self.subject.fetches_side_outputs:
            captured.side_outputs = [replace(each, new=None) for each in self.effects.side_outputs]
        return captured

    @contextmanager
    def resumed(self) -> Iterator[None]:
        subject, recorder = self.subject, self.recorder
        traced = "a micro-batch" if self._is_a_micro_batch else "the batch"
        with progress.tracing(traced), patches.undone_afterwards(), self._explaining():
            functions.intercept()
            cond.intercept()
            recorder.random_ordinals.intercept()
            if subject.target.is_cuda:
                _intercept_for_cuda(recorder)
            if subject.may_drop_masks:
                attention_masks.intercept(recorder)
            for change in self._changes_so_far:
                change.put(change.new)
            try:
                with (
                    self.eager.intercepting()
                    if self.eager is not None
                    else refusing_draws(generators_among(self._dependencies.objects)),
                    _recording(recorder, subject.model, self._mode),
                    decomposed() if self._decomposes else nullcontext(),
                ):
                    yield
            finally:
                self._changes_so_far = self._python_state.changes()
                self._python_state.restore()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except Exception as error:
            _refuse_criterion(self.subject.loss_fn)
            with patches.suspended():
                explained = explain(error, self.subject.loss_fn, self.eager is not None)
            if self.eager is not None:
                self.eager.offer_remedy(explained, error, *_cause_of(error))
            raise explained from error

    def _call(self) -> Any:
        subject = self.subject
        with (
            subject.target.in_its_precision(),
            FeedArrays() if subject.batch.arrays else nullcontext(),
            guards.InterceptReads(self.recorder, may_run_python=self.eager is not None),
            guards.RefuseUses(self._unsized) if self._unsized else nullcontext(),
            self._embeddings,
            self.lookups.recording() if subject.may_look_up else nullcontext(),
        ):
            micro_batch = subject.batch.rebuild([t for _, t in self._feeds], subject.on_array_read)
            return outermost(lambda: subject.loss_fn(subject.model, micro_batch))

    def _backward(self, run: Callable[[], object] | None) -> None:
        subject, reachable = self.subject, list(self._dependencies.tensors.values())
        run = run and functools.partial(outermost, run)
        loss.backward(self.recorder, run, reachable, subject.trained, subject.clipped)
        self._embeddings.restore(subject.takes_sparse)

    def _complete(
        self, results: list[Tensor], names: list[str], weight: list[int], finite: list[int]
    ) -> Capture:
        recorder = self.recorder
        gradients = self.lookups.gradients()
        finite = [*finite, *range(len(results), len(results) + len(gradients))]
        fetches = [recorder.table.variable(result) for result in (*results, *gradients)]
        recorder.guard_assumed_sizes()
        for state, new in self.effects.rebound:
            side_effects.record_rebinding(recorder, state, new)
        lookups = self.lookups.finish(self.feeds)
        lookup_feeds = self.lookups.feeds()
        if not self._is_a_micro_batch:
            self._refuse_carried_tensors()
        blocks.narrow_results(recorder.ops, set(fetches))
        repeat_draws_made_once(recorder.ops)
        captured = self.so_far()
        captured.lookups, captured.own_gradient_ops = lookups, recorder.own_gradient_ops
        captured.program = {
            "variables": recorder.variables,
            "ops": recorder.ops,
            "calls": recorder.calls,
            "feeds": [*self.feeds, *self.more_feeds, *lookup_feeds, *weight],
            "fetches": fetches,
            "fetch_names": names,
            "finite": finite if weight and self.subject.trained is not None else [],
            "extensions": custom_ops.extensions(recorder.ops),
            "optional_gradients": self.eager.optional_gradients() if self.eager else [],
        }
        return captured


def _intercept_for_cuda(recorder: Recorder) -> None:
    cudnn_rnn.intercept(recorder)
    set_state = torch.cuda.set_rng_state

    def set_real_state(*args: Any, **kwargs: Any) -> None:
        """Activation checkpointing calls this, and the state must not become a fake tensor."""
        with disable_dispatch_modes():
            set_state(*args, **kwargs)

    patches.replace(torch.cuda, "set_rng_state", set_real_state)


def _feeds(
    recorder: Recorder, subject: Subject, mode: FakeTensorMode
) -> tuple[Feeds, "DynamicDims | None"]:
    examples = subject.batch.tensors
    if subject.dynamic is None:
        return [recorder.table.new_feed(path, example) for path, example in examples.items()], None
    # Late, because it loads sympy.
    from tugline._capture.dynamic_shapes import DynamicDims

    dims = DynamicDims(recorder, mode, subject.batch, subject.dynamic)
    dims.sizes.may_round = subject.may_round
    return dims.feeds, dims


def _admit(name: str, tensor: Tensor) -> str:
    check_dense(name, tensor)
    if not tensor.is_leaf:
        raise UnsupportedError(
            f"it uses {name}, which was computed from parameters outside loss_fn. Compute it "
            "inside, or detach it"
        )
    return printable(name)


@contextmanager
def _recording(recorder: Recorder, model: nn.Module, mode: FakeTensorMode) -> Iterator[None]:
    paths = {id(module): printable(path) for path, module in model.named_modules()}
    thread = threading.get_ident()

    def is_ours(module: nn.Module) -> bool:
        return id(module) in paths and threading.get_ident() == thread

    def enter(module: nn.Module, *_: Any) -> None:
        if is_ours(module):
            recorder.enter_module(paths[id(module)])

    def leave(module: nn.Module, *_: Any) -> None:
        if is_ours(module):
            recorder.leave_module()

    with ExitStack() as stack:
        stack.enter_context(register_module_forward_pre_hook(enter))
        stack.enter_context(register_module_forward_hook(leave, always_call=True))
        # FakeTensorMode logs a traceback for each error that we go on to report.
        logger = logging.getLogger(FakeTensorMode.__module__)
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        # Autocast's cached weights must be neither read nor left behind.
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(recorder.target.autocasting())
        # Otherwise the backward pass of GPU ops would run on a thread that does not record.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(mode)
        stack.enter_context(recorder)
        yield


@functools.cache
def _start_autograd() -> None:
    """Autograd's first pass starts a thread for each GPU, and a FakeTensorMode pretends that there
    is one. With such a thread, autograd would refuse to run in forked children.
    """
    with disable_dispatch_modes(), torch.inference_mode(False), suppress(RuntimeError):
        torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True).backward()


def _refuse_criterion(loss_fn: LossFn) -> None:
    if getattr(loss_fn, "__module__", None) in ("torch.nn.functional", "torch.nn.modules.loss"):
        raise CaptureError(
            "loss_fn is called with the model and the batch, not with outputs and targets: pass "
            "something like lambda model, batch: criterion(model(batch[0]), batch[1])"
        )


def _cause_of(error: Exception) -> tuple[str, str]:
    """Returns why a capture has failed, and the user's line."""
    place = location(reversed(list(traceback.walk_tb(error.__traceback__))))
    if isinstance(error, UnsupportedError):
        return error.reason, error.place or place
    if isinstance(error, DataDependentOutputException):
        return guards.READS_A_VALUE, place
    if isinstance(error, DynamicOutputShapeException):
        return f"the size of the result of {error.func} depends on the data", place
    if is_read_of_missing_data(error):
        return "it needs a tensor's memory", place
    return f"{type(error).__name__}: {error}", place


def explain(error: Exception, loss_fn: LossFn, may_run_python: bool = False) -> CaptureError:
    reason, place = _cause_of(error)
    needs_python = (NeedsPythonError, DataDependentOutputException, DynamicOutputShapeException)
    if isinstance(error, needs_python) and not may_run_python:
        reason += (
            ", and only a Pipeline runs Python. Keep values in tensors of fixed size, and use "
            "torch.where or torch.cond in place of an `if`"
        )
    kind = error.kind if isinstance(error, UnsupportedError) else CaptureError
    if not place and (code := getattr(inspect.unwrap(loss_fn), "__code__", None)):
        place = f"{code.co_filename}:{code.co_firstlineno}"
    return kind(f"cannot capture {place or 'loss_fn'}: {reason}{quote(place)}")
