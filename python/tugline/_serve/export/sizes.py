"""Finds which input dimensions can be dynamic, and which must be equal, by running the model."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from tugline._serve.export.model import Forward, Tensors

# An input's name, and one of its dimensions.
Dim = tuple[str, int]
# A value for each dynamic dimension, by name.
Point = dict[str, int]

_MAX_SUBSETS = 32


class InputSizes:
    def __init__(self, forward: Forward, is_batched: bool = True) -> None:
        """Unless it `is_batched`, dimension 0 of each input is static."""
        self._forward = forward
        self._example = forward.example
        self._values_of = _ragged_pairs(self._example)
        # The input dimensions that share each name.
        self.dims: dict[str, list[Dim]] = {}
        # The model accepts these three points. `base` is the example with its sizes of 1 replaced.
        self.given: Point = {}
        self.base: Point = {}
        self.other: Point = {}
        # Later runs use the small sizes that earlier runs have found to work.
        self._small: dict[Dim, int] = {}
        # The inputs' shapes and the outputs of the last runs, often those of `base` and `other`.
        self._recent: deque[tuple[list[torch.Size], Tensors]] = deque(maxlen=2)
        self._media = forward.media if is_batched else None
        groups = self._groups_around_media()
        parts = [(group, group) for group in groups]
        if not groups:
            candidates = self._candidates(is_batched)
            groups = [group for dims in candidates for group in self._groups(dims)]
            parts = [(part, group) for group in groups for part in self._parts(group)]
        order = list(self._example)
        for part, group in sorted(parts, key=lambda p: (p[0][0][1], order.index(p[0][0][0]))):
            name = self._name(part)
            self.dims[name] = part
            self.given[name], self.other[name] = self._size(part[0]), self._small[part[0]]
            # Sizes that are equal by chance would let the model assume that they are.
            taken = {self._size(each[0]) for each in groups[: groups.index(group)]} | {1}
            self.base[name] = (self.other if self.given[name] in taken else self.given)[name]
        # Offsets that have one entry more than another size, with the name of that size.
        self.follows: dict[str, str] = {}
        self._find_offsets_with_an_end()
        # The name of the number of images, or of other such items.
        self.items = f"{self._media.inputs[0]}.0" if self._media else None
        self.base = self.linked(self.base)

    def linked(self, point: Point) -> Point:
        """Changes the sizes that depend on others, so that the model can accept them."""
        if self._media and self.items and "sequence" in point:
            sizes = self.given | point
            placeholders = self._media.tokens_per_item * sizes[self.items]
            least = placeholders // sizes["batch"] + 2
            return point | {"sequence": max(point["sequence"], least)}
        return point | {k: point[v] + 1 for k, v in self.follows.items() if {k, v} <= point.keys()}

    def inputs(self, point: Point) -> Tensors:
        """Truncates or repeats the example. Dimensions that `point` does not name are kept."""
        return self._resized({dim: size for name, size in point.items() for dim in self.dims[name]})

    def outputs(self, point: Point) -> Tensors | None:
        """Returns PyTorch's outputs for `inputs(point)`, or None if the model rejects those."""
        tensors = self.inputs(point)
        known = (outputs for shapes, outputs in self._recent if shapes == _shapes(tensors))
        return next(known, None) or self._forward.attempt(tensors)

    def elements(self, point: Point) -> int:
        """Counts the elements of `inputs(point)`."""
        sizes = {dim: size for name, size in point.items() for dim in self.dims[name]}
        return sum(
            math.prod(sizes.get((name, dim), size) for dim, size in enumerate(tensor.shape))
            for name, tensor in self._example.items()
        )

    def names(self, dynamic: Iterable[str]) -> dict[Dim, str]:
        return {dim: name for name in dynamic for dim in self.dims[name]}

    def kind_of_offsets(self, name: str) -> str:
        """Returns the `Offsets` of an input's `TensorSpec`."""
        if (values := self._values_of.get(name)) is None:
            return "NONE"
        # Offsets into other offsets count sequences, and are always taken to have an end.
        has_end = values in self._values_of or self._example[name][-1] == len(self._example[values])
        return "WITH_END" if has_end else "WITHOUT_END"

    def merge(self, name: str, into: str) -> None:
        self.dims[into] += self.dims.pop(name)
        for point in (self.given, self.base, self.other):
            del point[name]

    def _size(self, dim: Dim) -> int:
        return self._example[dim[0]].shape[dim[1]]

    def _groups_around_media(self) -> list[list[Dim]]:
        """A text must have room for its placeholders, which a search would not find by chance."""
        if media := self._media:
            rows, lengths = ([(name, dim) for name in media.text] for dim in (0, 1))
            items = [(name, 0) for name in media.inputs]
            sizes = dict.fromkeys(rows, 3) | dict.fromkeys(items, 2)
            sizes |= dict.fromkeys(lengths, media.tokens_per_item + 4)
            if self._accepts(sizes):
                self._small = sizes
                self._recent.clear()  # Some of its outputs may be left out later.
                return [rows, items, lengths]
        self._media = None
        return []

    def _candidates(self, is_batched: bool) -> list[list[Dim]]:
        """Groups the candidates by their example size. An image's height and width are static."""
        ranks = {name: tensor.dim() for name, tensor in self._example.items()}
        dims = [(name, dim) for name, rank in ranks.items() for dim in range(not is_batched, rank)]
        lengths = {self._size(d) for d in dims if d[1] > 0 and ranks[d[0]] <= 3}
        by_size: dict[int, list[Dim]] = {}
        for dim in sorted(dims, key=lambda dim: dim[1]):
            if dim[1] == 0 or self._size(dim) in lengths:
                by_size.setdefault(self._size(dim), []).append(dim)
        return list(by_size.values())

    def _groups(self, dims: list[Dim]) -> Iterator[list[Dim]]:
        """Yields the sets of equal dimensions that can change together."""
        alike = [list(group) for _, group in itertools.groupby(dims, key=lambda dim: dim[1])]
        tried: list[list[Dim]] = []
        for guess in [*alike, dims, *_subsets(dims)]:
            is_of_images = all(dim and self._example[name].dim() > 3 for name, dim in guess)
            if guess in tried or is_of_images or not self._small.keys().isdisjoint(guess):
                continue
            tried.append(guess)
            size = self._size(guess[0])
            taken = {*self._small.values(), *(n for t in self._example.values() for n in t.shape)}
            small = next(n for n in (3, 5, 7, *range(9, 11 + len(taken))) if n not in taken)
            for other in dict.fromkeys((small, 2 * size, size // 2)):
                if other > 1 and self._accepts(dict.fromkeys(guess, other)):
                    self._small |= dict.fromkeys(guess, other)
                    yield guess
                    break

    def _parts(self, group: list[Dim]) -> list[list[Dim]]:
        """Splits a group where one side may be both shorter and longer than the other."""
        size = self._small[group[0]]
        for part in _subsets(group):
            rest = [dim for dim in group if dim not in part]
            if len(part) <= len(rest) and all(
                self._accepts(dict.fromkeys(side, 2 * size)) for side in (rest, part)
            ):
                return sorted([part, *self._parts(rest)], key=lambda p: group.index(p[0]))
        return [group]

    def _find_offsets_with_an_end(self) -> None:
        """Links such offsets to an input with a row for each bag, as neither can change alone."""
        stuck = [(k, 0) for k, t in self._example.items() if t.dim() and (k, 0) not in self._small]
        ends = [dim for dim in stuck if dim[0] in self._values_of]
        count = max(map(self._size, ends), default=0)
        ends = [dim for dim in ends if self._size(dim) == count]
        rows = [dim for dim in stuck if self._size(dim) == count - 1]
        other = count + 1
        if rows and self._accepts(dict.fromkeys(rows, other) | dict.fromkeys(ends, other + 1)):
            for dims, extra in ((rows, 0), (ends, 1)):
                name = self._name(dims)
                self.dims[name], self.given[name] = dims, count - 1 + extra
                self.base[name] = self.other[name] = other + extra
            leader, follower = list(self.dims)[-2:]
            self.follows[follower] = leader

    def _accepts(self, sizes: dict[Dim, int]) -> bool:
        tensors = self._resized(self._small | sizes)
        if (outputs := self._forward.attempt(tensors)) is None:
            return False
        self._recent.append((_shapes(tensors), outputs))
        # A model may not even look at a mask that hides nothing.
        masks = {name: _with_a_gap(t) for name, t in tensors.items() if "mask" in name}
        return not masks or self._forward.attempt(tensors | masks) is not None

    def _name(self, part: list[Dim]) -> str:
        name, dim = part[0]
        is_ragged = any(key in self._values_of.values() for key, _ in part)
        is_ragged &= not any(key in self._values_of for key, _ in part)
        is_ragged |= bool(self._media and name in self._media.inputs)
        usual = {0: None if is_ragged else "batch", 1: "sequence"}.get(dim)
        return usual if usual and usual not in self.dims else f"{name}.{dim}"

    def _resized(self, sizes: dict[Dim, int]) -> Tensors:
        tensors = {name: tensor.contiguous() for name, tensor in self._example.items()}
        for (name, dim), size in sizes.items():
            indices = torch.arange(size) % tensors[name].shape[dim]
            tensors[name] = tensors[name].index_select(dim, indices)
        for name, values in self._values_of.items():
            old, rows, count = self._example[name], len(tensors[values]), len(tensors[name])
            if (rows, count) != (len(self._example[values]), len(old)):
                # Stay within the example's values, in case these are ids and not offsets.
                tensors[name] = old[torch.arange(count) * len(old) // count].clamp(max=rows)
                if count > 1 and old[-1] == len(self._example[values]):
                    tensors[name][-1] = rows
        if self._media and any(size != self._size(dim) for dim, size in sizes.items()):
            tensors |= self._media.text_for(tensors)
        return tensors


def _shapes(tensors: Tensors) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors.values()]


def _subsets(dims: list[Dim]) -> list[list[Dim]]:
    subsets = (list(s) for n in range(1, len(dims)) for s in itertools.combinations(dims, n))
    return list(itertools.islice(subsets, _MAX_SUBSETS))


def _with_a_gap(mask: Tensor) -> Tensor:
    if mask.dim() != 2 or mask.shape[1] < 2 or mask.min() != mask.max():
        return mask
    mask = mask.clone()
    mask[:, -1] = mask[:, -1] == 0
    return mask


def _ragged_pairs(example: Tensors) -> dict[str, str]:
    """Maps each input that looks like offsets to the nearest input that it may index."""
    names = list(example)
    pairs = {}
    named = [name for name in names if "offset" in name]
    for index, name in enumerate(names):
        if name in (named or names) and _rises_from_zero(example[name]):
            others = [*reversed(names[:index]), *names[index + 1 :]]
            fits = [n for n in others if example[n].dim() and len(example[n]) >= example[name][-1]]
            if fits:
                pairs[name] = min(fits, key=lambda n: _rises_from_zero(example[n]))
    # Values may also rise from zero. Of two such inputs, the first holds the values.
    for name in list(pairs):
        if pairs.get(pairs[name]) == name:
            del pairs[name]
    return pairs


def _rises_from_zero(tensor: Tensor) -> bool:
    is_index = tensor.dim() == 1 and tensor.dtype in (torch.int32, torch.int64)
    return is_index and bool(tensor[0] == 0 and (tensor.diff() >= 0).all())
