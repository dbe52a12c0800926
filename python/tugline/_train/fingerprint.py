"""What is known of a caller's tensor from when the stages had the same, to tell if it changes."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import xxhash
from torch import Tensor, nn

from tugline._base.torch_private import version_of
from tugline._capture.variables import bytes_of
from tugline._train.access_hooks import no_access_hooks

# A write through `.data` or NumPy leaves no trace, so small tensors are also compared by value.
MAX_COMPARED_ELEMENTS = 4096


@dataclass(slots=True)
class Fingerprint:
    tensor: Tensor
    version: int
    address: int
    # Of its values, while they could change without a trace.
    digest: bytes | None = None

    @classmethod
    def of(cls, tensor: Tensor, compares: bool | None = None) -> "Fingerprint":
        if compares is None:
            compares = is_compared(tensor)
        with no_access_hooks():
            digest = digest_of([tensor]) if compares and not tensor.is_meta else None
            return cls(tensor, version_of(tensor), tensor.data_ptr(), digest)

    def matches(self, tensor: Tensor) -> bool:
        with no_access_hooks():
            return self.matches_without_hooks(tensor)

    def matches_without_hooks(self, tensor: Tensor) -> bool:
        """For a loop, which is in `no_access_hooks` as a whole."""
        return (
            tensor is self.tensor
            and (version_of(tensor), tensor.data_ptr()) == (self.version, self.address)
            and (self.digest is None or digest_of([tensor]) == self.digest)
        )


def is_compared(tensor: Tensor) -> bool:
    """Before each step. Other tensors are watched, and compared only after a look."""
    return tensor.numel() <= MAX_COMPARED_ELEMENTS and not isinstance(tensor, nn.Parameter)


def digest_of(tensors: Iterable[Tensor]) -> bytes:
    digest = xxhash.xxh3_128()
    for tensor in tensors:
        dense = tensor.detach().to_dense()
        is_flat = dense.is_cpu and dense.dim() and dense.stride(-1) == 1 and dense.is_contiguous()
        is_plain = is_flat and dense.numel() and not (dense.is_conj() or dense.is_neg())
        digest.update(
            dense.view(-1).view(torch.uint8).numpy().data if is_plain else bytes_of(dense)
        )
    return digest.digest()
