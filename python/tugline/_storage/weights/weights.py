"""The values of a model's tensors on the meta device: those in files, and those that are made."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tugline._base.errors import ConfigError, suggestion
from tugline._base.source import printable, warn
from tugline._base.torch_private import GRADIENT_PROPERTIES, is_persistent
from tugline._storage.shards import SavedTensor, Shard
from tugline._storage.weights.adapters import stored_adapters
from tugline._storage.weights.buffers import (
    changed_buffers,
    computed_buffers,
    non_persistent_buffers,
)
from tugline._storage.weights.construction import escaped_parameters
from tugline._storage.weights.files import ADAPTER_FILE, Stored, stored_tensors
from tugline._storage.weights.matching import Sources, sources_in
from tugline._storage.weights.merging import before_adapters
from tugline._storage.weights.module_copies import named_tensors, unwrapped
from tugline._storage.weights.new_adapters import (
    adapted_models,
    drawing_as_peft_did,
    new_adapter_values,
)
from tugline._storage.weights.pretrained import initialised, new_tensors, widened_dtypes
from tugline._storage.weights.published_keys import copied_tensors, pretrained_models, tensors_of
from tugline._storage.weights.ties import ParamGroups, settle_ties

_MAX_NAMED = 8


class Weights:
    """Raises ConfigError unless every parameter and buffer on the meta device can get values.

    Those that files hold stay on the meta device. The others are made here, and move to the CPU.
    Where the files change a tie, `param_groups` of the optimiser are changed with the model.
    """

    def __init__(
        self, model: nn.Module, path: Path | None, param_groups: ParamGroups | None = None
    ) -> None:
        self._sources: Sources = {}
        # The folder of the files, if they are read.
        self.origin: Path | None = None
        self._folders: set[Path] = set()
        # Values that were made or loaded from a checkpoint, and that override the files'.
        self._loaded: dict[int, tuple[Tensor, Tensor | SavedTensor]] = {}
        first_empty = next((k for k, t in _tensors_by_key(model).items() if t.is_meta), None)
        if path is None:
            if first_empty is not None:
                raise ConfigError(
                    f"{first_empty} is on the device meta, and so has no values; name a "
                    "safetensors file or folder as weights"
                )
            return
        stored = stored_adapters(model, path) or stored_tensors(path)
        if first_empty is None:
            warn(
                f"nothing is read from {path}, because the model has values of its own; build it "
                'under torch.device("meta")'
            )
            return
        self.origin = path if path.is_dir() else path.parent
        self._folders = {path, *(source.path.parent for source in stored.values())}
        self._find_sources(model, stored, param_groups)
        new = self._make_the_rest(model, self.origin, is_folder=path.is_dir())
        tensors = _tensors_by_key(model)
        unfilled = [key for key, t in tensors.items() if t.is_meta and not self.fills(t)]
        if unfilled:
            used = {source for _, source in self._sources.values()}
            unused = {key for key, source in stored.items() if source not in used}
            raise _unfilled_error(model, unfilled, unused - tensors.keys(), path)
        if new:
            keys = [key for key, tensor in tensors.items() if id(tensor) in new]
            warn(f"{path} does not hold {_listed(keys)}, so they are new, and need training")
        self._put_in_place()

    def _find_sources(
        self, model: nn.Module, stored: dict[str, Stored], param_groups: ParamGroups | None
    ) -> None:
        known: dict[int, Stored] = {}
        replaced = []
        # The keys of transformers' files do not tell which of two models they are for.
        if len(found := list(pretrained_models(model))) == 1:
            [(prefix, plain)] = found
            copied = copied_tensors(plain, stored)
            if _are_published_for(plain, copied):
                wrapped = model.get_submodule(prefix.removesuffix("."))
                replaced = settle_ties(wrapped, plain, copied, param_groups)
                own = tensors_of(next(pretrained_models(model))[1])
                known = {id(own[key]): source for key, source in copied.items()}
        tensors = _tensors_by_key(model)
        wanted = {id(t) for t in tensors.values() if t.is_meta} | _buffers_to_fill(model)
        wanted |= set(map(id, escaped_parameters(model)))
        for _, plain in pretrained_models(model):
            # Older files hold some of these, which `from_pretrained` ignores.
            wanted -= {id(buffer) for *_, buffer in non_persistent_buffers(plain)}
            for tensor, dtype in widened_dtypes(plain):
                if tensor.is_meta and known:
                    tensor.data = tensor.data.to(dtype)
        self._sources = sources_in(stored, model, tensors, wanted, known)
        # An optimiser may still hold these.
        for old, new in replaced:
            if param_groups is None and id(new) in self._sources:
                self._sources[id(old)] = old, self._sources[id(new)][1]

    def _make_the_rest(self, model: nn.Module, folder: Path, is_folder: bool) -> set[int]:
        """Makes what no file holds, in the order of a plain script's random numbers.

        Returns the ids of the new parameters that the user may not expect.
        """
        tensors = {id(tensor): tensor for tensor in named_tensors(model).values()}

        def unfilled() -> set[int]:
            return {key for key, each in tensors.items() if each.is_meta and not self.fills(each)}

        def keep(values: dict[int, Tensor]) -> None:
            for key, value in values.items():
                self.refill(tensors[key], value.to(tensors[key].dtype))

        buffers = {id(buffer) for *_, buffer in non_persistent_buffers(model)}
        unchanged, all_notable = buffers - changed_buffers(model), set()
        with drawing_as_peft_did(model):
            for _, plain in pretrained_models(model):
                new, notable = new_tensors(plain, unfilled(), folder)
                keep(initialised(plain, new | (unfilled() & unchanged), self.initial_value))
                all_notable |= notable
            keep(computed_buffers(model, unfilled() & buffers, self.initial_value))
            # A folder with a trained adapter suggests that the user expects no new one.
            if not (is_folder and os.path.lexists(folder / ADAPTER_FILE)):
                for adapted in adapted_models(unwrapped(model)):
                    stored = set(self._sources)
                    values = new_adapter_values(adapted, unfilled(), stored, self.initial_value)
                    for tensor, value in values:
                        self.refill(tensor, value.to(tensor.dtype))
        return all_notable

    def _put_in_place(self) -> None:
        for tensor, source in list(self._sources.values()):
            if not tensor.is_meta:
                tensor.detach().copy_(source.mapped())
                del self._sources[id(tensor)]
        for tensor, value in list(self._loaded.values()):
            if isinstance(value, Tensor) and _materialise(tensor, value):
                del self._loaded[id(tensor)]
                self._sources.pop(id(tensor), None)

    def fills(self, tensor: Tensor) -> bool:
        return id(tensor) in self._sources or id(tensor) in self._loaded

    def refill(self, tensor: Tensor, value: Tensor | SavedTensor) -> None:
        self._loaded[id(tensor)] = tensor, value

    def is_in_a_file(self, tensor: Tensor) -> bool:
        """Whether the tensor's stage can read it directly, from where `describe` says."""
        _, source = self._sources.get(id(tensor), (None, None))
        is_stored = source is None or isinstance(source, Stored)
        return tensor.is_meta and id(tensor) not in self._loaded and is_stored

    def check_not_in(self, folder: Path) -> None:
        """A tensor is read when it is first needed, so its file must outlast the pipeline."""
        if any(os.path.realpath(each) == os.path.realpath(folder) for each in self._folders):
            raise ConfigError(
                f"the pipeline reads its weights from {folder}; save to another folder"
            )

    def initial_value(self, tensor: Tensor) -> Tensor:
        """The tensor itself, unless this fills it."""
        if not self.fills(tensor):
            return tensor
        if id(tensor) in self._loaded:
            value = self._loaded[id(tensor)][1]
            return value.read() if isinstance(value, SavedTensor) else value
        return self._sources[id(tensor)][1].mapped().to(tensor.dtype)

    def saved_value(self, tensor: Tensor) -> SavedTensor | None:
        """The `initial_value`, if any process can read it from files."""
        _, value = self._loaded.get(id(tensor)) or self._sources.get(id(tensor)) or (None, None)
        if not isinstance(value, Stored):
            return value if isinstance(value, SavedTensor) else None
        shard = Shard(value.path, value.stamp, value.offset, lambda: iter([value.mapped()]))
        return SavedTensor(tensor.dtype, tensor.shape, (shard,), stored_dtype=value.dtype)

    def describe(self, name: str, tensor: Tensor) -> dict[str, Any]:
        """The `StoredTensor` of messages/cluster.proto."""
        if not self.fills(tensor):
            raise ConfigError(
                f"{name} is on the meta device, and is no parameter or buffer that the weights "
                'could fill; register it as a buffer, or make it with device="cpu"'
            )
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
        return [tensor for tensor, _ in (self._sources | self._loaded).values() if tensor.is_meta]


def _tensors_by_key(model: nn.Module) -> dict[str, Tensor]:
    named = named_tensors(model)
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


def _are_published_for(model: nn.Module, copied: dict[str, Stored]) -> bool:
    """Whether the files have transformers' keys, and not those of a wrapper that shares a few."""
    return 4 * len(copied) > len(tensors_of(model))


def _materialise(tensor: Tensor, value: Tensor) -> bool:
    """Gives the Python object that value, as the optimiser holds it. Returns whether it could."""
    # Without a copy, adapters that peft has put on one memory still share it.
    real = value.detach()
    if real.stride() != tensor.stride() and 0 not in tensor.stride():
        real = torch.empty_like(tensor, device="cpu").copy_(real)
    if isinstance(tensor, nn.Parameter):
        real = nn.Parameter(real, tensor.requires_grad)
    vars(real).update(vars(tensor))
    try:
        torch.utils.swap_tensors(tensor, real)
    except RuntimeError:  # A view or an autograd graph holds it, so it stays on the meta device.
        return False
    for name in GRADIENT_PROPERTIES[1:]:
        if hooks := getattr(tensor, name):
            setattr(tensor, name, hooks)  # This registers them with the new C++ tensor.
    return True


def _listed(keys: list[str]) -> str:
    more = f" and {len(keys) - _MAX_NAMED} more" if len(keys) > _MAX_NAMED else ""
    return ", ".join(keys[:_MAX_NAMED]) + more


def _unfilled_error(
    model: nn.Module, unfilled: list[str], unused: set[str], path: Path
) -> ConfigError:
    # An adapter is unfilled if its base model is, so that goes first.
    plain = {id(t) for t in named_tensors(before_adapters(model)).values()}
    tensors = _tensors_by_key(model)
    unfilled = [key for key in unfilled if id(tensors[key]) in plain] or unfilled
    first = unfilled[0]
    module = first.rpartition(".")[0] or "the model"
    if first in model.state_dict(keep_vars=True):
        advice = (
            f"If {module} is new, build it on the CPU before you make the optimizer. Otherwise "
            f"save the weights under the model's keys{suggestion(first, unused)}"
        )
    else:
        advice = (
            f"{first} is a non-persistent buffer, which no file holds, and building {module} again "
            'does not tell its values. Make it with device="cpu", or build the model under '
            "accelerate.init_empty_weights(), which leaves buffers on the CPU"
        )
    return ConfigError(f"nothing in {path} fills {_listed(unfilled)}, on the meta device. {advice}")
