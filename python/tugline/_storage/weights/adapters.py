"""Adapters in peft's own layout: writing that, and finding a model's tensors in it."""

import copy
import dataclasses
import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tugline._base.errors import ConfigError
from tugline._storage.weights.files import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_FILE,
    INDEX_FILE,
    SINGLE_FILE,
    Stored,
    stored_tensors,
)
from tugline._storage.weights.merging import base_of, has_adapters, without_adapters
from tugline._storage.weights.module_copies import (
    Swap,
    on_meta,
    shallow_copy,
    unwrapped,
    with_tensors,
)

# peft's files have it even where the adapters were injected, and no wrapper adds it.
_WRAPPER_PREFIX = "base_model.model."


def adapter_folders(model: Any) -> dict[str, Path]:
    """Where each adapter lies in a saved folder, by name."""
    names = list(model.peft_config)
    return {name: Path("" if name == "default" or len(names) == 1 else name) for name in names}


def adapter_tensors(model: Any, name: str, value_of: Swap) -> dict[str, Tensor]:
    """Returns an adapter's tensors by peft's keys, and the base model's changed ones."""
    base = without_adapters(base_of(model))
    changed = {id(p) for p in base.parameters() if p.requires_grad}
    if _is_vocabulary_resized(base, model.peft_config[name]):
        layers = base.get_input_embeddings(), base.get_output_embeddings()
        changed |= {id(p) for layer in layers if layer is not None for p in layer.parameters()}
    # peft may compute what it saves, but never from the base model's frozen matrices.
    unread = {id(t) for t in (*base.parameters(), *base.buffers()) if t.dim() > 1} - changed
    clone = with_tensors(model, lambda t: on_meta(t) if id(t) in unread else value_of(t))
    values = clone.state_dict(keep_vars=True)
    with torch.no_grad():
        tensors = _by_peft_key(clone, name, values)
    saved = {id(tensor) for tensor in tensors.values()}
    own = model.state_dict(keep_vars=True)
    for key, tensor in own.items():
        if id(tensor) in changed and id(values[key]) not in saved:
            saved.add(id(values[key]))
            tensors[_prefix_for(model) + key] = values[key]
    originals = {id(values[key]): tensor for key, tensor in own.items()}
    return {k: value_of(originals[id(t)]) if t.is_meta else t for k, t in tensors.items()}


def adapter_config(model: Any, name: str) -> bytes:
    config, base = copy.deepcopy(model.peft_config[name]), base_of(model)
    config.inference_mode = True
    # So that equal configs give equal files in every process.
    vars(config).update({k: sorted(v) for k, v in vars(config).items() if isinstance(v, set)})
    config.base_model_name_or_path = base_model_path(model, name)
    # Without a task, this is how AutoPeftModel finds the base model's class.
    origin = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else origin)
        return Path(folder, ADAPTER_CONFIG_FILE).read_bytes()


def base_model_path(model: Any, name: str) -> str | None:
    named = model.peft_config[name].base_model_name_or_path
    return named or getattr(base_of(model), "name_or_path", None) or None


def stored_adapters(model: nn.Module, path: Path) -> dict[str, Stored] | None:
    """By the model's own keys. None unless `path` has peft's files, and the model has adapters."""
    adapted: Any = next(filter(has_adapters, unwrapped(model).modules()), None)
    files = {} if adapted is None else dict(_adapter_files(adapted, path))
    if not files:
        return None
    own_keys = {id(tensor): key for key, tensor in model.state_dict(keep_vars=True).items()}
    found = {}
    for name, file in files.items():
        stored = stored_tensors(file)
        for key, tensor in _tensors_by_stored_key(adapted, name).items():
            if key in stored and id(tensor) in own_keys:
                found[own_keys[id(tensor)]] = stored[key]
    return found


def _adapter_files(model: Any, path: Path) -> Iterator[tuple[str, Path]]:
    if any(os.path.lexists(path / name) for name in (SINGLE_FILE, INDEX_FILE)):
        return
    for name, folder in adapter_folders(model).items():
        candidates = [path / name / ADAPTER_FILE, path / folder / ADAPTER_FILE]
        if path.name == ADAPTER_FILE and folder == Path():
            candidates = [path]
        if file := next(filter(os.path.lexists, candidates), None):
            yield name, file


def _tensors_by_stored_key(model: Any, name: str) -> dict[str, Tensor]:
    own = model.state_dict(keep_vars=True)
    tensors = {_prefix_for(model) + key: tensor for key, tensor in own.items()}
    if not model.peft_config[name].is_prompt_learning:
        return tensors | _by_peft_key(model, name, own)
    prompt, *others = model.prompt_encoder[name].parameters()
    if others and prompt.is_meta:
        raise ConfigError(
            f"peft's files hold what the prompt encoder {name!r} gives, and not its weights; open "
            "them with peft.PeftModel.from_pretrained"
        )
    # For inference, peft takes the prompt as it is, and does not run the encoder.
    clone = shallow_copy(model)
    clone.peft_config[name] = dataclasses.replace(model.peft_config[name], inference_mode=True)
    return tensors | _by_peft_key(clone, name, own)


def _by_peft_key(model: Any, name: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
    from peft import get_peft_model_state_dict

    # Left to decide about the embeddings, peft would ask the Hub.
    tensors = get_peft_model_state_dict(model, state, name, save_embedding_layers=False)
    return {_prefix_for(model) + key: tensor for key, tensor in tensors.items()}


def _prefix_for(model: Any) -> str:
    """Returns the prefix that turns the model's keys into those of peft's files."""
    from peft.tuners.tuners_utils import BaseTuner

    if isinstance(model, BaseTuner):
        return "base_model."
    return _WRAPPER_PREFIX if base_of(model) is model else ""


def _is_vocabulary_resized(base: Any, config: Any) -> bool:
    """Whether the vocabulary was resized since loading, as far as local files show."""
    origin = config.base_model_name_or_path or getattr(base, "name_or_path", None)
    if origin and hasattr(base, "get_input_embeddings"):
        with suppress(OSError, ValueError, AttributeError):
            stored = type(base.config).from_pretrained(origin, local_files_only=True)
            sizes = (each.get_text_config().vocab_size for each in (stored, base.config))
            return len(set(sizes)) > 1
    return False
