"""A dataset with its collate function, as every process reads it and as nodes are sent it."""

import io
import mmap
import pickle
import pkgutil
import random
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from tugline._base.torch_private import version_of
from tugline._capture.pickling import CodePickler

# A larger dataset is in rank 0's memory already, and each replica would get a copy of all of it.
MAX_SENT_BYTES = 256 << 20

# Each replica's copy of one would draw the same numbers, for other examples.
_GENERATORS = random.Random, np.random.RandomState, np.random.Generator, torch.Generator
_SEEDED_GENERATORS = "random:seed.__self__", "numpy.random:rand.__self__", "torch:default_generator"


class UnshareableError(Exception):
    """The replicas cannot load the batches themselves. The message says why."""


@dataclass(eq=False)
class Source:
    dataset: Any
    collate_fn: Callable[[list[Any]], Any]

    def read(self, indices: Sequence[int], key: tuple[int, ...]) -> list[Any]:
        """An example's random numbers depend on only the key and its index."""
        examples = []
        with _own_generators():
            for index in indices:
                _seed(*key, index)
                try:
                    examples.append(self.dataset[index])
                except Exception as error:
                    error.add_note(f"It comes from example {index} of the DataLoader's dataset.")
                    raise
        return examples

    def collate(self, examples: list[Any], key: tuple[int, ...]) -> tuple[Any, bool]:
        """Returns the batch, and whether making it has drawn a random number."""
        with _own_generators():
            _seed(*key)
            before = _fingerprint_of_generators()
            batch = self.collate_fn([_with_own_containers(each) for each in examples])
            return batch, _fingerprint_of_generators() != before

    def dump(self) -> tuple[str, list[Tensor]]:
        """Returns a digest, and the pickle followed by its tensors."""
        attributes: set[str] = set()
        while True:
            known, file = len(attributes), _CountingFile()
            pickler = _SourcePickler(file, attributes)
            try:
                pickler.dump(self)
            except UnshareableError:
                raise
            except Exception as error:
                raise UnshareableError(f"the dataset cannot be pickled: {error}") from None
            if len(attributes) == known:
                break
        digest = xxhash.xxh3_128(file.getbuffer())
        for tensor in pickler.tensors:
            digest.update(_identity_of(tensor).encode())
        return digest.hexdigest(), [as_tensor(file.getvalue()), *pickler.tensors]

    @staticmethod
    def load(dumped: Sequence[Tensor]) -> "Source":
        source: Source = _SourceUnpickler(dumped).load()
        return source


def as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def seed_of(*key: int) -> int:
    return xxhash.xxh3_64_intdigest(repr(key).encode())


def _seed(*key: int) -> None:
    seed = seed_of(*key)
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed >> 32)
    random.seed(seed)


@contextmanager
def _own_generators() -> Iterator[None]:
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])


def _fingerprint_of_generators() -> object:
    of_numpy = pickle.dumps(np.random.get_state())
    return torch.get_rng_state().numpy().tobytes(), of_numpy, random.getstate()


def _with_own_containers(example: Any) -> Any:
    """Collate functions pop keys and pad lists in place, and an example may be collated twice."""
    if type(example) is dict:
        return {key: _with_own_containers(value) for key, value in example.items()}
    if type(example) in (list, tuple):
        is_flat = not example or isinstance(example[0], int | float | str)
        return type(example)(example if is_flat else map(_with_own_containers, example))
    return example


# This gives each tensor of a dataset a name that, unlike its address, no other ever has.
_identities = WeakTensorKeyDictionary()


def _identity_of(tensor: Tensor) -> str:
    return f"{_identities.setdefault(tensor, secrets.token_hex(8))}:{version_of(tensor)}"


class _CountingFile(io.BytesIO):
    size = 0

    def check(self, more: int) -> None:
        if self.size + more > MAX_SENT_BYTES:
            raise UnshareableError(f"the dataset holds over {MAX_SENT_BYTES >> 20} MiB in memory")

    def count(self, more: int) -> None:
        self.check(more)
        self.size += more

    def write(self, data: Any, /) -> int:
        self.count(memoryview(data).nbytes)
        return super().write(data)


class _SourcePickler(CodePickler):
    def __init__(self, file: _CountingFile, attributes: set[str]) -> None:
        super().__init__(file, attributes, "cpu")
        self._file = file
        self.tensors: list[Tensor] = []
        self._indices: dict[int, int] = {}

    def persistent_id(self, value: object) -> int | None:
        if type(value) is not Tensor:
            return None
        if not value.is_cpu:
            raise UnshareableError(f"the dataset holds a tensor on {value.device}")
        if id(value) not in self._indices:
            self._file.count(value.nbytes)
            self.tensors.append(value)
            self._indices[id(value)] = len(self.tensors)
        return self._indices[id(value)]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.memmap) and isinstance(value.base, mmap.mmap) and value.mode != "c":
            order = "C" if value.flags.c_contiguous else "F"
            return np.memmap, (value.filename, value.dtype, "c", value.offset, value.shape, order)
        if isinstance(value, _GENERATORS):
            for name in _SEEDED_GENERATORS:
                if value is pkgutil.resolve_name(name):
                    return pkgutil.resolve_name, (name,)
            raise UnshareableError("the dataset has a random generator of its own")
        if isinstance(value, np.ndarray):
            # NumPy may copy the whole array before it writes any of it.
            self._file.check(value.nbytes)
        return super().reducer_override(value)


class _SourceUnpickler(pickle.Unpickler):
    def __init__(self, dumped: Sequence[Tensor]) -> None:
        super().__init__(io.BytesIO(dumped[0].numpy().tobytes()))
        # The copies let the message's memory go back to its sender.
        self._tensors = [tensor.clone() for tensor in dumped[1:]]

    def persistent_load(self, number: int) -> Tensor:
        return self._tensors[number - 1]
