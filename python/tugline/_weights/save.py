"""Saves a model's weights as Hugging Face's libraries read them."""

import copy
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from tugline._errors import ConfigError
from tugline._weights.folder import write_folder


def save_weights(
    model: nn.Module,
    value_of: Callable[[Tensor], Tensor],
    folder: Path,
    dtype: torch.dtype | None,
    trainable_only: bool,
) -> None:
    """At every moment the folder holds its old weights or the new ones. Its other files stay."""
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ConfigError(f"dtype must be a floating-point torch.dtype or None, not {dtype!r}")
    tensors = _tensors_to_save(model, trainable_only)
    dtypes = {
        key: dtype if dtype is not None and tensor.is_floating_point() else tensor.dtype
        for key, tensor in tensors.items()
    }
    sizes = {key: tensor.numel() * dtypes[key].itemsize for key, tensor in tensors.items()}

    def own_copy(key: str) -> Tensor:
        """A fetched tensor holds memory of its stage until it is dropped."""
        return value_of(tensors[key]).detach().to(dtypes[key], copy=True)

    write_folder(folder, sizes, own_copy, {} if trainable_only else _configuration(model, dtype))


def _tensors_to_save(model: nn.Module, trainable_only: bool) -> dict[str, Tensor]:
    """A tied weight has the first of its keys."""
    first: dict[int, tuple[str, Tensor]] = {}
    for key, entry in model.state_dict(keep_vars=True).items():
        if isinstance(entry, Tensor):
            if entry.requires_grad or not trainable_only:
                first.setdefault(id(entry), (key, entry))
        elif not trainable_only:
            raise ConfigError(
                f"{key} is a {type(entry).__name__}, and a safetensors file holds only tensors; "
                "save state_dict() with torch.save"
            )
    if not first:
        raise ConfigError("the model has no weights to save; none requires grad")
    return dict(first.values())


def _configuration(model: nn.Module, dtype: torch.dtype | None) -> dict[str, bytes]:
    """What `from_pretrained` needs beside the weights, if the model can write it."""
    config = getattr(model, "config", None)
    if config is None or not hasattr(config, "save_pretrained"):
        return {}
    config = copy.deepcopy(config)
    floats = (p.dtype for p in model.parameters() if p.is_floating_point())
    config.dtype = dtype or next(floats, None)
    with tempfile.TemporaryDirectory() as scratch:
        config.save_pretrained(scratch)
        return {path.name: path.read_bytes() for path in Path(scratch).iterdir()}
