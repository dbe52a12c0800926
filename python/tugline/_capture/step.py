"""Runs one micro-batch's forward and backward pass on stand-in tensors, and returns its program."""

import inspect
import logging
import threading
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch._functorch import config as functorch_config
from torch._subclasses import fake_tensor
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._python_dispatch import _disable_current_modes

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
    side_effects,
)
from tugline._capture.batch import Axis, Batch, check_dense
from tugline._capture.blocks import Message
from tugline._capture.composites import spelled_out
from tugline._capture.context import Context
from tugline._capture.recorder import Follow, Recorder
from tugline._capture.source import location, printable, quote
from tugline._capture.sparse_gradients import SparseEmbeddings
from tugline._capture.target import Target
from tugline._errors import CaptureError, ConfigError, Error, UnsupportedError
from tugline._sparse.lookups import LookupRecorder, Lookups

if TYPE_CHECKING:
    from tugline._capture.free_sizes import Domain, FreeSizes

LossFn = Callable[[Any, Any], Any]
# Each feed's variable and stand-in.
Feeds = list[tuple[int, Tensor]]


@dataclass
class Capture:
    program: Message
    # The real tensors behind the program's state, by name.
    state: dict[str, Tensor]
    # Each is a function, its positional and keyword arguments, and its stand-in results.
    calls: list[tuple[Callable[..., Any], Any, Any, Any]]
    # Puts numbers in place of the symbols in a nest.
    on_example: Callable[[Any], Any]
    # With free sizes, the shapes that the program serves.
    domain: "Domain | None"
    lookups: Lookups | None = None


@dataclass
class Subject:
    """What is captured."""

    model: nn.Module
    loss_fn: LossFn
    batch: Batch
    # Of a piece. With none, the batch is taken whole.
    rows: int | None
    # The optimiser's parameters. With none, whatever requires grad gets a gradient.
    trained: list[Tensor] | None
    look: Callable[[], Context]
    name_of: Callable[[Tensor], str]
    # A piece's loss is multiplied by one more feed: its share of the batch.
    is_piece: bool = True
    # `loss_fn` returns a list of tensors to fetch, and no loss.
    is_function: bool = False
    # The parameters whose gradients are clipped together.
    clipped: list[Tensor] = field(default_factory=list)
    # Is told of the code behind each custom operator, before its tensors are named.
    follow: Follow = lambda path, find: None
    # For a tensor whose values are in a file.
    value_of: Callable[[Tensor], Tensor] = lambda tensor: tensor
    # Whether a parameter's gradient may be sparse, if its embedding asks for that.
    takes_sparse: Callable[[Tensor], bool] = lambda parameter: False
    # The sizes of the piece that become symbols.
    free: Collection[Axis] = ()
    # Tensors of the forward pass that are fetched after the loss, by name.
    beside_loss: Callable[[], dict[str, Tensor]] = dict
    # Whoever runs the program will feed it the rows of its SparseEmbeddings.
    may_look_up: bool = False
    # Declares the feeds itself, in place of those of a piece.
    make_feeds: Callable[[Recorder, fake_tensor.FakeTensorMode], Feeds] | None = None
    # The model's tensors must be where it places them.
    target: Target = field(default_factory=Target)
    # Whoever runs the program will capture again if the guard of a mask fails.
    may_drop_masks: bool = False


def capture(subject: Subject) -> Capture:
    """Leaves the model as it was. Raises CaptureError with the user's file and line."""
    with patches.undone_afterwards():
        return _capture(subject)


def _capture(subject: Subject) -> Capture:
    context = subject.look()
    for name, tensor in context.tensors.items():
        if nn.parameter.is_lazy(tensor):
            raise ConfigError(f"{name} belongs to a lazy module; call the model once to make it")
    attributes = side_effects.ModuleAttributes(context.modules)
    recorder = Recorder(
        lambda tensor: _admit(subject.name_of(tensor), tensor),
        subject.follow,
        on_custom_op=custom_ops.record,
        on_read=guards.read,
        target=subject.target,
    )
    recorder.examples.value_of = subject.value_of
    functions.intercept()
    cond.intercept()
    if subject.target.is_cuda:
        _intercept_for_cuda(recorder)
    if subject.may_drop_masks:
        attention_masks.intercept(recorder)
    try:
        with side_effects.refuse_python_randomness(), _recording(recorder, subject.model) as mode:
            feeds, free_sizes = _feeds(recorder, subject, mode)
            calls = LookupRecorder(recorder, [index for index, _ in feeds])
            with spelled_out() if recorder.table.sizes else nullcontext():
                program = _record(recorder, subject, feeds, context, attributes, calls)
        lookups = calls.finish()
        domain = free_sizes.domain() if free_sizes else None
    except Error:
        raise
    except Exception as error:
        _refuse_criterion(subject.loss_fn)
        raise explain(error, subject.loss_fn) from error
    finally:
        attributes.restore()
    state = {recorder.variables[i]["name"]: tensor for i, tensor in recorder.state.items()}
    return Capture(
        program, state, recorder.model_calls(), recorder.table.on_example, domain, lookups
    )


def _intercept_for_cuda(recorder: Recorder) -> None:
    cudnn_rnn.intercept(recorder)
    set_state = torch.cuda.set_rng_state

    def set_real_state(*args: Any, **kwargs: Any) -> None:
        """torch.utils.checkpoint calls it, and it would make a stand-in of the state."""
        with _disable_current_modes():
            set_state(*args, **kwargs)

    patches.replace(torch.cuda, "set_rng_state", set_real_state)


def _feeds(
    recorder: Recorder, subject: Subject, mode: fake_tensor.FakeTensorMode
) -> tuple[Feeds, "FreeSizes | None"]:
    if subject.make_feeds:
        return subject.make_feeds(recorder, mode), None
    examples = _first_piece(subject)
    if not subject.free or subject.rows is None:
        return [recorder.table.new_feed(path, example) for path, example in examples.items()], None
    # Late, because it loads sympy.
    from tugline._capture.free_sizes import FreeSizes

    sizes = recorder.sizes(mode)
    free = FreeSizes(sizes.symbols, subject.batch.shape(subject.rows), subject.free)
    feeds = []
    places: dict[Any, tuple[Tensor, int]] = {}
    for path, example in examples.items():
        with recorder.unrecorded():
            feed = free.stand_in(path, example, recorder.target.place(example.device))
        feeds.append(recorder.table.new_feed(path, example, feed))
        places |= {free.symbol(path, dim): (feed, dim) for dim in range(feed.dim())}
    for symbol, place in places.items():
        if symbol is not None:
            sizes.measure(symbol, *place)
    return feeds, free


def _record(
    recorder: Recorder,
    subject: Subject,
    feeds: Feeds,
    context: Context,
    attributes: side_effects.ModuleAttributes,
    lookups: LookupRecorder,
) -> Message:
    embeddings = SparseEmbeddings(recorder)

    def forward() -> Any:
        listening = lookups.listening() if subject.may_look_up else nullcontext()
        with guards.WatchReads(recorder), embeddings, listening:
            piece = subject.batch.rebuild([tensor for _, tensor in feeds])
            return subject.loss_fn(subject.model, piece)

    results = forward()
    feed_indices = [index for index, _ in feeds] + lookups.feeds()
    scalars = {} if subject.is_function else loss.scalars_of(results)
    if subject.is_piece:
        feed_indices.append(loss.weigh(recorder, scalars))
    elif "loss_sum" in scalars:
        raise UnsupportedError('a program has one piece, so return "loss" in place of "loss_sum"')
    if scalars:
        scalars |= subject.beside_loss()
        results = list(scalars.values())
        reachable = list(context.tensors.values())
        loss.backward(recorder, results[0], reachable, subject.trained, subject.clipped)
        embeddings.restore(subject.takes_sparse)
        results += lookups.gradients()
    fetches = [recorder.table.variable(result) for result in results]

    recorder.guard_assumed_sizes()
    read = {id(tensor) for tensor in recorder.state.values()}
    for state, new in attributes.take_back_rebound(lambda tensor: id(tensor) in read):
        side_effects.record_rebinding(recorder, state, new)
    calls = list(recorder.calls)
    with patches.suspended():
        leftovers = subject.look().leftovers
    if leftovers:
        side_effects.refuse_carried_tensors(recorder, forward, leftovers[0])

    blocks.narrow_results(recorder.ops, set(fetches))
    return {
        "variables": recorder.variables,
        "ops": recorder.ops,
        "calls": calls,
        "feeds": feed_indices,
        "fetches": fetches,
        "fetch_names": list(scalars),
        "extensions": custom_ops.extensions(recorder.ops),
    }


def _first_piece(subject: Subject) -> dict[str, Tensor]:
    with _disable_current_modes():
        tensors = subject.batch.tensors.items()
        return {path: t[: subject.rows] if t.dim() else t for path, t in tensors}


def _admit(name: str, tensor: Tensor) -> str:
    check_dense(name, tensor)
    if not tensor.is_leaf:
        raise UnsupportedError(
            f"it uses {name}, which was computed from parameters outside loss_fn. Compute it "
            "inside, or detach it"
        )
    return printable(name)


@contextmanager
def _recording(recorder: Recorder, model: nn.Module) -> Iterator[fake_tensor.FakeTensorMode]:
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
        # It logs a traceback for each error that we go on to report.
        logger = logging.getLogger(fake_tensor.__name__)
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        # Autocast's cached weights must be neither read nor left behind.
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(recorder.target.autocasting())
        # Or the backward pass of a GPU's ops would run on a thread that does not record.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        # Or ctypes and C++ extensions would be handed a null pointer.
        with functorch_config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
            mode = stack.enter_context(fake_tensor.FakeTensorMode())
        stack.enter_context(recorder)
        yield mode


def _refuse_criterion(loss_fn: LossFn) -> None:
    if getattr(loss_fn, "__module__", None) in ("torch.nn.functional", "torch.nn.modules.loss"):
        raise CaptureError(
            "loss_fn is called with the model and the batch, not with outputs and targets: pass "
            "something like lambda model, batch: criterion(model(batch[0]), batch[1])"
        )


def explain(error: Exception, loss_fn: LossFn) -> CaptureError:
    place = location(reversed(list(traceback.walk_tb(error.__traceback__))))
    kind = error.kind if isinstance(error, UnsupportedError) else CaptureError
    if isinstance(error, UnsupportedError):
        reason, place = error.reason, error.place or place
    elif isinstance(error, fake_tensor.DataDependentOutputException):
        reason = guards.READS_A_VALUE
    elif isinstance(error, fake_tensor.DynamicOutputShapeException):
        reason = (
            f"the size of the result of {error.func} depends on the data. Move it out of "
            "torch.cond, or use a mask of fixed size, with torch.where or masked_fill"
        )
    else:
        reason = f"{type(error).__name__}: {error}"
    if not place and (code := getattr(inspect.unwrap(loss_fn), "__code__", None)):
        place = f"{code.co_filename}:{code.co_firstlineno}"
    return kind(f"cannot capture {place or 'loss_fn'}: {reason}{quote(place)}")
