"""Puts a model's tensors on another device while a capture lasts.

The Python objects stay, because the model, the optimiser and closures all hold them.
"""

import mmap
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from tugline._base.torch_private import copy_conj_and_neg_bits, swapped
from tugline._capture.target import CPU, Target, first_gpu


def off_target(tensors: Iterable[Tensor], target: Target) -> list[Tensor]:
    """Those that the capture must see on another device. What it would refuse is left out."""
    return [
        tensor
        for tensor in tensors
        if not nn.parameter.is_lazy(tensor)
        and target.place(tensor.device) != tensor.device
        and tensor.is_leaf
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
    ]


@contextmanager
def placeholders_on(tensors: list[Tensor], device: torch.device) -> Iterator[dict[int, Tensor]]:
    """Models and autograd ask a weight for its device, but never its values, so all lie on one
    piece of memory. Yields what each was before, by its id.
    """
    if not tensors:
        yield {}
        return
    size = max(1, *(tensor.untyped_storage().nbytes() for tensor in tensors))
    with ExitStack() as stack:
        if device.type == "cpu":
            # Pages that nothing touches take no memory.
            pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            memory = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
        else:
            stack.callback(torch.cuda.empty_cache)
            memory = torch.UntypedStorage(size, device=device)
            # A failure's traceback may keep the tensors alive.
            stack.callback(memory.resize_, 0)
        originals = {}
        for tensor in tensors:
            with torch.inference_mode(False):
                other = torch.empty(0, dtype=tensor.dtype, device=device)
                other.set_(memory, 0, tensor.shape, tensor.stride())
            copy_conj_and_neg_bits(tensor, other)
            stack.enter_context(swapped(tensor, other))
            originals[id(tensor)] = other
        yield originals


@contextmanager
def copied_to_host(tensors: Iterable[Tensor]) -> Iterator[Target]:
    """For a program that any device may run, which is captured for the CPU."""
    on_gpus = off_target(tensors, Target())
    target = Target(CPU, "cuda" if first_gpu(on_gpus) else "cpu")
    with ExitStack() as stack:
        for tensor in on_gpus:
            stack.enter_context(swapped(tensor, tensor.detach().cpu()))
        yield target
