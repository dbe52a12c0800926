"""The device that a capture is for, whose kernels and autocast rules it records."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tugline._base.torch_private import OpOverload, TorchDispatchMode
from tugline._capture import patches

CPU = torch.device("cpu")


def first_gpu(tensors: Iterable[Tensor]) -> torch.device | None:
    return next((tensor.device for tensor in tensors if tensor.is_cuda), None)


@dataclass(frozen=True)
class Target:
    device: torch.device = CPU
    # The type of the device on which the script keeps its model.
    script: str = "cpu"
    # The forward pass runs under autocast to this dtype.
    precision: torch.dtype | None = None
    # The job is for GPUs that this host lacks, so it can only be planned.
    lacks_gpus: bool = False

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def is_cuda_script(self) -> bool:
        """A CUDA script places each tensor itself. For any other, all are on the target device."""
        return self.is_cuda and self.script == "cuda"

    def place(self, device: torch.device) -> torch.device:
        """Returns the capture's device for a tensor that the script has on `device`."""
        is_moved = device.type in ("cpu", "cuda") and not self.is_cuda_script
        return self.device if is_moved else device

    def placed(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Applies `place` to an op's keywords."""
        device = kwargs.get("device")
        return kwargs if device is None else kwargs | {"device": self.place(device)}

    def in_its_precision(self) -> AbstractContextManager[object]:
        """Enter this inside `autocasting`."""
        return torch.autocast(self.script, self.precision) if self.precision else nullcontext()

    @contextmanager
    def autocasting(self) -> Iterator[None]:
        """Mirrors autocast for the script's device onto the target device, on this thread."""
        own, other = self.device.type, self.script
        if own == other:
            yield
            return
        enter: Any = torch.autocast.__enter__
        leave: Any = torch.autocast.__exit__
        thread, open_blocks = threading.get_ident(), list[ExitStack]()

        def mirrored(was_on: bool) -> Any:
            # Activation checkpointing disables autocast where it is already off, which is a no-op.
            is_on = torch.is_autocast_enabled(other)
            dtype = torch.get_autocast_dtype(other)
            return torch.autocast(own, dtype, is_on) if is_on or was_on else nullcontext()

        def is_mirrored(block: torch.autocast) -> bool:
            return block.device == other and threading.get_ident() == thread

        def enter_both(block: torch.autocast) -> Any:
            was_on = torch.is_autocast_enabled(other)
            result = enter(block)
            if is_mirrored(block):
                open_blocks.append(stack := ExitStack())
                stack.enter_context(mirrored(was_on))
            return result

        def leave_both(block: torch.autocast, *failure: Any) -> Any:
            if is_mirrored(block):
                open_blocks.pop().close()
            return leave(block, *failure)

        with patches.undone_afterwards(), mirrored(False):
            patches.replace(torch.autocast, "__enter__", enter_both)
            patches.replace(torch.autocast, "__exit__", leave_both)
            yield

    @contextmanager
    def running_eagerly(self) -> Iterator[None]:
        """Makes real ops run on the device and with the autocast that a capture would record."""
        is_moved = self.script != self.device.type
        with self.autocasting(), _Placing(self) if is_moved else nullcontext():
            yield


class _Placing(TorchDispatchMode):
    def __init__(self, target: Target) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._target = target

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if op is torch.ops.aten.lift_fresh.default:
            return args[0].to(self._target.place(args[0].device))
        return op(*args, **self._target.placed(kwargs or {}))
