"""The values, in files, of a model's tensors on the meta device."""

import os
import warnings
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from tugline._base.errors import ConfigError, suggestion
from tugline._base.source import printable
from tugline._base.torch_private import is_persistent
from tugline._storage.weights.adapters import stored_adapters
from tugline._storage.weights.files import Stored, stored_tensors
from tugline._storage.weights.keys import fitting_keys
from tugline._storage.weights.merging import trainable_copies
from tugline._storage.weights.published_keys import (
    Converted,
    converted_tensors,
    with_published_keys,
)

_MAX_NAMED = 8
# The caller of `Pipeline`.
_USER_FRAME = 4

Source = Stored | Converted


class Weights:
    """Raises ConfigError unless the files fill every parameter and buffer on the meta device."""

    def __init__(self, model: nn.Module, path: Path | None) -> None:
        # By id, with the tensor held so that no id is used twice.
        self._sources: dict[int, tuple[Tensor, Source]] = {}
        # The folder of the files, if they are read.
        self.origin: Path | None = None
        self._folders: set[Path] = set()
        # Values loaded from a checkpoint, which override the files'.
        self._loaded: dict[int, Tensor] = {}
        tensors = _tensors_by_key(model)
        first_empty = next((key for key, tensor in tensors.items() if tensor.is_meta), None)
        if path is None:
            if first_empty is not None:
                raise ConfigError(
                    f"{first_empty} is on the device meta, and so has no values; name a "
                    "safetensors file or folder as weights"
                )
            return
        stored = stored_adapters(model, path) or stored_tensors(path)
        if first_empty is None:
            warnings.warn(
                f"nothing is read from {path}, because the model has values of its own; build it "
                'under torch.device("meta")',
                stacklevel=_USER_FRAME,
            )
            return

        wanted = {id(t) for t in tensors.values() if t.is_meta} | _buffers_to_fill(model)
        # Real tensors take part, or their stored values would go to the next best key.
        naming, fits = _best_fit([tensors, with_published_keys(model, tensors)], stored)
        converted = converted_tensors(model, stored)
        sources = _match(naming, fits, stored, converted, wanted)
        for copy, original in trainable_copies(model):
            if id(copy) in wanted and id(original) in sources:
                sources.setdefault(id(copy), (copy, sources[id(original)][1]))
        _refuse_unfilled(model, tensors, sources, stored, path)
        self.origin = path if path.is_dir() else path.parent
        self._folders = {path, *(source.path.parent for source in stored.values())}
        for tensor, source in sources.values():
            if tensor.is_meta:
                self._sources[id(tensor)] = tensor, source
            else:
                tensor.detach().copy_(source.mapped())

    def fills(self, tensor: Tensor) -> bool:
        return id(tensor) in self._sources

    def refill(self, tensor: Tensor, value: Tensor) -> None:
        self._loaded[id(tensor)] = value

    def is_in_a_file(self, tensor: Tensor) -> bool:
        """Whether the tensor's stage can read it directly, from where `describe` says."""
        _, source = self._sources.get(id(tensor), (None, None))
        is_converted = isinstance(source, Converted)
        return tensor.is_meta and id(tensor) not in self._loaded and not is_converted

    def check_not_in(self, folder: Path) -> None:
        """A tensor is read when it is first needed, so its file must outlast the pipeline."""
        if any(os.path.realpath(each) == os.path.realpath(folder) for each in self._folders):
            raise ConfigError(
                f"the pipeline reads its weights from {folder}; save to another folder"
            )

    def initial_value(self, tensor: Tensor) -> Tensor:
        """The tensor itself, unless a file fills it."""
        if not self.fills(tensor):
            return tensor
        if id(tensor) in self._loaded:
            return self._loaded[id(tensor)]
        return self._sources[id(tensor)][1].mapped().to(tensor.dtype)

    def describe(self, name: str, tensor: Tensor) -> dict[str, Any]:
        """The `StoredTensor` of messages/cluster.proto."""
        source = self._sources[id(tensor)][1]
        assert isinstance(source, Stored)
        source.check_unchanged()
        return {
            "name": printable(name),
            "path": os.fsencode(source.path),
            "offset": source.offset,
            "stored_dtype": str(source.dtype).removeprefix("torch."),
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "sizes": tensor.shape,
            "strides": tensor.stride(),
        }

    def empty_tensors(self) -> list[Tensor]:
        """Those that are on the meta device, and that it fills."""
        return [tensor for tensor, _ in self._sources.values() if tensor.is_meta]


def _tensors_by_key(model: nn.Module) -> dict[str, Tensor]:
    named: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    named.update(model.named_buffers(remove_duplicate=False))
    if not any(tensor.is_meta for tensor in named.values()):
        return named
    # A module may save its tensors under other keys than their paths.
    own = {id(tensor) for tensor in named.values()}
    saved = {key: t for key, t in model.state_dict(keep_vars=True).items() if id(t) in own}
    unsaved = own - {id(tensor) for tensor in saved.values()}
    return saved | {key: tensor for key, tensor in named.items() if id(tensor) in unsaved}


def _buffers_to_fill(model: nn.Module) -> set[int]:
    """Some builders put only parameters on the meta device, and leave a BatchNorm's statistics
    real and untrained.
    """
    return {
        id(buffer)
        for module in model.modules()
        if {parameter.is_meta for parameter in module.parameters()} != {False}
        for name, buffer in module.named_buffers(recurse=False)
        if is_persistent(module, name)
    }


def _best_fit(
    namings: list[dict[str, Tensor]], stored: dict[str, Stored]
) -> tuple[dict[str, Tensor], dict[str, list[str]]]:
    """The naming that fits the most tensors. One that is not the files' may seem ambiguous."""
    fits, errors = [], []
    for naming in namings:
        try:
            fits.append((naming, fitting_keys(naming, stored)))
        except ConfigError as error:
            errors.append(error)
    if errors and not any(found for _, found in fits):
        raise errors[0]
    return max(fits, key=lambda each: len(each[1]))


def _match(
    tensors: dict[str, Tensor],
    fits: dict[str, list[str]],
    stored: dict[str, Stored],
    converted: dict[int, Converted],
    wanted: set[int],
) -> dict[int, tuple[Tensor, Source]]:
    sources: dict[int, tuple[Tensor, Source]] = {}
    for key, tensor in tensors.items():
        if id(tensor) not in wanted or id(tensor) in sources:
            continue
        made = converted.get(id(tensor))
        if made is not None and (made.sizes == tensor.shape or key not in fits):
            _check_fits(key, tensor, made)
            sources[id(tensor)] = tensor, made
            continue
        if key not in fits:
            continue
        source, *others = (stored[each] for each in fits[key])
        if others:
            raise ConfigError(
                f"the weights are ambiguous: {source} and {others[0]} both fit {key}; save them "
                "under the model's own keys"
            )
        for rival, keys in fits.items():
            if fits[key][0] in keys and tensors[rival] is not tensor:
                raise ConfigError(
                    f"the weights are ambiguous: {source} fits both {key} and {rival}; save them "
                    "under the model's own keys"
                )
        _check_fits(key, tensor, source)
        sources[id(tensor)] = tensor, source
    return sources


def _check_fits(key: str, tensor: Tensor, source: Source) -> None:
    if source.sizes != tensor.shape:
        raise ConfigError(
            f"{key} has the shape {list(tensor.shape)}, and {source} has {list(source.sizes)}; "
            "build the model as it was saved or, to train a new layer, make that one on the CPU"
        )
    kinds = [(dtype.is_floating_point, dtype.is_complex) for dtype in (tensor.dtype, source.dtype)]
    # Masks are saved in any dtype, but integers in place of a weight are quantised.
    if kinds[0] != kinds[1] and (isinstance(tensor, nn.Parameter) or source.dtype.is_complex):
        raise ConfigError(
            f"{key} is {tensor.dtype}, and {source} is {source.dtype}, which a cast would not "
            "restore; use weights that are not quantised"
        )


def _refuse_unfilled(
    model: nn.Module,
    tensors: dict[str, Tensor],
    sources: dict[int, tuple[Tensor, Source]],
    stored: dict[str, Stored],
    path: Path,
) -> None:
    unfilled = [key for key, t in tensors.items() if t.is_meta and id(t) not in sources]
    if not unfilled:
        return
    first = unfilled[0]
    named = ", ".join(unfilled[:_MAX_NAMED])
    if len(unfilled) > _MAX_NAMED:
        named += f" and {len(unfilled) - _MAX_NAMED} more"
    module = first.rpartition(".")[0] or "the model"
    if first in model.state_dict(keep_vars=True):
        used = {source for _, source in sources.values()}
        unused = {key for key, source in stored.items() if source not in used} - tensors.keys()
        advice = (
            f"If {module} is new, as an adapter or a head is, build it on the CPU, or call its "
            '.to_empty(device="cpu") and initialise it; do so before you make the optimizer. '
            f"Otherwise save the weights under the model's keys{suggestion(first, unused)}"
        )
    else:
        advice = (
            f"{first} is a non-persistent buffer, which its module computes and no file holds; "
            f'build {module} again outside torch.device("meta"), or assign the buffer its values'
        )
    raise ConfigError(f"nothing in {path} fills {named}, on the meta device. {advice}")
