"""Keeps the caller's tensors and the stages' copies of them in step."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tugline._capture.context import Context
from tugline._capture.posing import elsewhere, posing
from tugline._capture.variables import bytes_of
from tugline._errors import CheckpointError, ConfigError
from tugline._native import core
from tugline._pipeline.optimizer import StageOptimizer
from tugline._pipeline.options import Settings
from tugline._weights.weights import Weights

# A write through `.data` or NumPy leaves no trace, so small tensors are also compared by value.
MAX_COMPARED_ELEMENTS = 4096
_BYTES_IN_A_MESSAGE = 256 << 20


@dataclass(slots=True)
class Sent:
    """A tensor of the caller's, as it was when a stage took a copy."""

    tensor: Tensor
    version: int
    address: int
    contents: bytes | None

    @classmethod
    def of(cls, tensor: Tensor) -> "Sent":
        is_small = tensor.numel() <= MAX_COMPARED_ELEMENTS and not isinstance(tensor, nn.Parameter)
        contents = bytes_of(tensor) if is_small and not tensor.is_meta else None
        return cls(tensor, _version(tensor), tensor.data_ptr(), contents)

    def matches(self, tensor: Tensor) -> bool:
        return (
            tensor is self.tensor
            and (_version(tensor), tensor.data_ptr()) == (self.version, self.address)
            and (self.contents is None or bytes_of(tensor) == self.contents)
        )


class StateMirror:
    """Stages work on copies. For what steps change, those are the truth until `write_back`; for all
    else the caller's tensor is, and is sent again when it changes. A tensor on the meta device
    has its values in a file, which its stage reads.
    """

    def __init__(
        self,
        stages: core.Pipeline | None,
        optimizer: StageOptimizer,
        weights: Weights,
        settings: Settings,
        wait_for_readers: Callable[[], None] = lambda: None,
    ) -> None:
        """A job that is only planned has no `stages`. Readers of the model are other threads."""
        self._target = settings.target
        self._trains_in_place = settings.trains_in_place
        self._wait_for_readers = wait_for_readers
        # During a capture, what the tensors that pose were before, by id.
        self._originals: dict[int, Tensor] = {}
        self._stages = stages
        self._weights = weights
        self._optimizer = optimizer
        self._sent: dict[str, Sent] = {}
        self.changing: dict[str, Tensor] = {}
        # A checkpoint's values for tensors that no capture has met yet.
        self.awaited: dict[str, Tensor] = {}
        # Tensors that ops use and no walk finds, by id.
        self._unlisted: dict[int, tuple[str, Tensor]] = {}
        self._names: dict[int, str] = {}
        self._found: dict[str, Tensor] = {}

    def name_of(self, tensor: Tensor) -> str:
        if id(tensor) not in self._names:
            unnamed = f"<tensor {len(self._unlisted)}>", tensor
            return self._unlisted.setdefault(id(tensor), unnamed)[0]
        return self._names[id(tensor)]

    def learn_names(self, context: Context) -> None:
        self._found = context.tensors
        self._names = {id(tensor): name for name, tensor in context.tensors.items()}
        self._names.update((key, name) for key, (name, _) in self._unlisted.items())
        self._names.update((id(tensor), name) for name, tensor in self.changing.items())

    def refresh(self, context: Context) -> None:
        """Makes the caller's changes take effect, or raises."""
        self.learn_names(context)
        stale = {}
        for name, sent in self._sent.items():
            tensor = context.tensors.get(name, sent.tensor)
            if sent.matches(tensor):
                continue
            if name in self.changing:
                raise ConfigError(
                    f"{name} was changed or replaced while the pipeline trains its own copy of it; "
                    "do that before the first step, or close the pipeline and open a new one"
                )
            if tensor.is_meta:
                raise ConfigError(
                    f"{name} was changed or replaced, but it is on the meta device and has no "
                    "values; put a tensor on the CPU in its place"
                )
            stale[name] = tensor
        self._send(stale)

    @contextmanager
    def capturing(self) -> Iterator[None]:
        if moved := elsewhere(self._found.values(), self._target):
            self._wait_for_readers()
        try:
            with posing(moved + self._weights.empty_tensors(), self._target.device) as originals:
                self._originals = {id(tensor): originals[id(tensor)] for tensor in moved}
                yield
        finally:
            self._originals = {}
            # Autograd counts a captured in-place op as a write, though nothing was written.
            for sent in self._sent.values():
                sent.version = _version(sent.tensor)

    def initial_value(self, tensor: Tensor) -> Tensor:
        return self._weights.initial_value(self._originals.get(id(tensor), tensor))

    def adopt(self, planned: core.Planned, tensors: dict[str, Tensor]) -> None:
        """Sends what a new program needs and the stages lack."""
        used = {name: tensors[name] for name in planned.state}
        refuse_shared_memory(used, {*planned.changing, *self.changing})
        for name in used.keys() & self.awaited.keys():
            if used[name].shape != self.awaited[name].shape:
                raise CheckpointError(f"{name} had another shape when the checkpoint was saved")
            self._overwrite(used[name], self.awaited.pop(name))
            self._sent.pop(name, None)
        self._send({name: tensor for name, tensor in used.items() if name not in self._sent})
        newly_changing = {n: used[n] for n in planned.changing if n not in self.changing}
        carried_in: dict[str, Tensor] = {}
        for name, tensor in newly_changing.items():
            carried_in |= self._optimizer.state_of(name, tensor)
        self._store(carried_in)
        self.changing |= newly_changing
        for name, tensor in newly_changing.items():
            if tensor.is_cuda:
                # Each comparison would wait for the GPU, and batch norms have many buffers.
                self._sent[name].contents = None

    def sent_tensors(self) -> dict[str, Tensor]:
        return {name: sent.tensor for name, sent in self._sent.items()}

    def reload(self, values: list[tuple[Tensor, Tensor]], awaited: dict[str, Tensor]) -> None:
        """Gives the caller's tensors those values, and the stages all of the caller's state."""
        assert self._stages is not None
        for tensor, value in values:
            self._overwrite(tensor, value)
        self.awaited = awaited
        self._send(self.sent_tensors())
        self._stages.forget(
            [n for name in self.changing for n in self._optimizer.state_names(name)]
        )
        for name, tensor in self.changing.items():
            self._store(self._optimizer.state_of(name, tensor))

    def _overwrite(self, tensor: Tensor, value: Tensor) -> None:
        if tensor.is_meta:
            self._weights.refill(tensor, value)
        elif not (0 in tensor.stride() and torch.equal(tensor.cpu(), value.cpu())):
            with torch.inference_mode(tensor.is_inference()):
                tensor.detach().copy_(value)

    def reader(self) -> Callable[[Tensor], Tensor]:
        """Gives a tensor's value now, which is good until the next call to the stages."""
        on_stages = {id(s.tensor): name for name, s in self._sent.items() if s.tensor.is_meta}
        on_stages |= {id(tensor): name for name, tensor in self.changing.items()}

        def value_of(tensor: Tensor) -> Tensor:
            if id(tensor) in on_stages:
                return self._fetch([on_stages[id(tensor)]])[0]
            value = self._weights.initial_value(tensor)
            if value.is_meta:
                raise ConfigError(
                    "the model has got a tensor on the meta device since the pipeline was opened, "
                    "and nothing fills it; open a new pipeline"
                )
            return value.cpu()

        return value_of

    def value_at(self, name: str, captured: Tensor) -> Tensor:
        """As `reader`, for the tensor that has the name now."""
        return self.reader()(self._found.get(name, captured))

    def write_back(self) -> None:
        """All or nothing: everything is fetched before anything is written."""
        assert self._stages is not None
        real = {name: tensor for name, tensor in self.changing.items() if not tensor.is_meta}
        values = self._fetch(list(real))
        self._optimizer.write_back(self._stages, real)
        with torch.no_grad():
            for tensor, value in zip(real.values(), values, strict=True):
                tensor.copy_(value)

    def _fetch(self, names: list[str]) -> list[Tensor]:
        assert self._stages is not None
        values = [value for value in self._stages.fetch(names) if value is not None]
        assert len(values) == len(names)
        return values

    def _store(self, tensors: dict[str, Tensor]) -> None:
        if self._stages is None:
            return
        wait_for(tensors.values())
        shared = {name: tensor for name, tensor in tensors.items() if self._is_shared(tensor)}
        if shared:
            self._stages.share(list(shared), list(shared.values()))
        for group in in_groups(each for each in tensors.items() if each[0] not in shared):
            self._stages.store(list(group), list(group.values()))

    def _is_shared(self, tensor: Tensor) -> bool:
        # A program counts offsets from the start of the memory.
        is_whole = isinstance(tensor, nn.Parameter) and tensor.storage_offset() == 0
        return self._trains_in_place and bool(is_whole)

    def _send(self, tensors: dict[str, Tensor]) -> None:
        weights = self._weights
        at_hand = {name: t for name, t in tensors.items() if not weights.is_in_a_file(t)}
        self._store(
            {n: like(t, weights.initial_value(t)) if t.is_meta else t for n, t in at_hand.items()}
        )
        stored = [weights.describe(name, t) for name, t in tensors.items() if name not in at_hand]
        if stored and self._stages is not None:
            self._stages.load({"tensors": stored})
        self._sent.update((name, Sent.of(tensor)) for name, tensor in tensors.items())


def wait_for(tensors: Iterable[Tensor]) -> None:
    """A stage has its own stream, which would not wait for the caller's kernels."""
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()


def in_groups(
    tensors: Iterable[tuple[str, Tensor]], most_bytes: int = _BYTES_IN_A_MESSAGE
) -> Iterator[dict[str, Tensor]]:
    group: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        group[name] = tensor
        size += 0 if tensor.is_sparse else tensor.nbytes
        if size >= most_bytes:
            yield group
            group, size = {}, 0
    if group:
        yield group


def like(tensor: Tensor, value: Tensor) -> Tensor:
    """The value with the tensor's strides, which choose kernels."""
    if value.stride() == tensor.stride():
        return value
    own = torch.empty_strided(tensor.shape, tensor.stride(), dtype=value.dtype, device="cpu")
    # Where it is expanded, one element stands for all.
    first = tuple(slice(None) if step else slice(1) for step in tensor.stride())
    own[first] = value[first]
    return own


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def refuse_shared_memory(tensors: dict[str, Tensor], changing: set[str]) -> None:
    """Stages copy tensors one by one, so a write to one would miss another that overlaps it."""
    ranges = []
    for name, tensor in tensors.items():
        if tensor.numel() > 0 and not tensor.is_meta:
            last = sum(
                (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            ranges.append(
                (tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize, name)
            )
    open_ranges: list[tuple[int, str]] = []
    for begin, end, name in sorted(ranges):
        open_ranges = [(stop, other) for stop, other in open_ranges if stop > begin]
        for _, other in open_ranges:
            if name in changing or other in changing:
                raise ConfigError(
                    f"{other} and {name} are different tensors on the same memory, and training "
                    "changes it; tie weights by assigning one Parameter to both places"
                )
        open_ranges.append((end, name))
