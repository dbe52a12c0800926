"""What transformers keeps beside a model's weights: config.json and generation_config.json."""

import copy
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tugline._base.errors import ConfigError
from tugline._storage.weights.files import CONFIG_FILE, GENERATION_CONFIG_FILE


def configuration_files(
    model: Any, dtype: torch.dtype | None, is_untied: bool, origin: Path | None
) -> dict[str, bytes]:
    """Returns the files' contents by name. `origin` is the folder that the weights came from."""
    if not hasattr(getattr(model, "config", None), "save_pretrained"):
        return {}
    config = copy.deepcopy(model.config)
    floats = (p.dtype for p in model.parameters() if p.is_floating_point())
    config.dtype = dtype or next(floats, None)
    for each in _with_sub_configs(config):
        each.dtype = dtype or (each.dtype and config.dtype)
        # Encoder-decoders also scale their logits by it. transformers unties stored weights that
        # differ, whatever it says.
        if is_untied and not config.is_encoder_decoder and hasattr(each, "tie_word_embeddings"):
            each.tie_word_embeddings = False
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if is_pretrained(model):
            config.architectures = [type(model).__name__]
            if model._auto_class is not None:
                from transformers.dynamic_module_utils import custom_object_save

                custom_object_save(model, folder, config)
        try:
            config.save_pretrained(folder)
        except ValueError as error:
            raise ConfigError(f"transformers will not save the model's config: {error}") from None
        if (generation := _generation_config(model, origin)) is not None:
            _save_generation_config(generation, folder)
        return {file.name: file.read_bytes() for file in sorted(folder.iterdir())}


def end_tokens_of(model: nn.Module, origin: Path | None) -> list[int]:
    """Returns the tokens at which `generate` stops, from the outermost module that sets them."""
    for module in model.modules():
        settings = _generation_config(module, origin) or getattr(module, "config", None)
        if hasattr(settings, "eos_token_id"):
            tokens = settings.eos_token_id  # type: ignore[union-attr]
            return [] if tokens is None else torch.as_tensor(tokens).flatten().tolist()
    return []


def is_pretrained(module: nn.Module) -> bool:
    """Whether it is one of transformers' models itself, and no wrapper of one."""
    return hasattr(type(module), "base_model_prefix")


def _generation_config(model: Any, origin: Path | None) -> Any:
    """A model that is built from its config never sees the generation_config.json of its weights.

    So that file applies, under whatever the user has set since.
    """
    own = getattr(model, "generation_config", None)
    if not hasattr(own, "from_model_config"):
        return None
    assert own is not None
    if not (own._from_model_config and origin and os.path.lexists(origin / GENERATION_CONFIG_FILE)):
        return own
    try:
        stored = type(own).from_pretrained(origin)
        has_config = (origin / CONFIG_FILE).exists()
        config = type(model.config).from_pretrained(origin) if has_config else model.config
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read the configuration in {origin}: {error}") from None
    derived = vars(own.from_model_config(config))
    for key, value in vars(own).items():
        if not key.startswith("_") and value != derived.get(key):
            setattr(stored, key, value)
    return stored


def _save_generation_config(generation: Any, folder: Path) -> None:
    try:
        generation.save_pretrained(folder)
    except ValueError:
        # It refuses settings that have no effect, such as a temperature without sampling. They
        # load, and are no reason to lose the weights.
        generation.to_json_file(folder / GENERATION_CONFIG_FILE)


def _with_sub_configs(config: Any) -> Iterator[Any]:
    yield config
    for name in getattr(config, "sub_configs", ()):
        if hasattr(sub_config := getattr(config, name, None), "save_pretrained"):
            yield from _with_sub_configs(sub_config)
