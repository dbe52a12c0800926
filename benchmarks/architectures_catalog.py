"""Lists the architectures, each with a tiny model, its batches and its loss."""

import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import timm
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

from architectures_settings import INPUTS, SETTINGS, Batch
from architectures_shrink import IMAGE_SIZE, WORDS, shrunk
from architectures_vision import CLASSES, TIMM, TORCHVISION

ROWS, LENGTH, TARGET_LENGTH = 6, 12, 10
IGNORED = -100

_AUTO = {
    "causal": ("CAUSAL_LM", transformers.AutoModelForCausalLM),
    "masked": ("MASKED_LM", transformers.AutoModelForMaskedLM),
    "seq2seq": ("SEQ_TO_SEQ_CAUSAL_LM", transformers.AutoModelForSeq2SeqLM),
    "image": ("IMAGE_CLASSIFICATION", transformers.AutoModelForImageClassification),
}
_RATE = re.compile(r"drop|jitter|stochastic_depth")


@dataclass(frozen=True)
class Architecture:
    name: str
    build: Callable[[], nn.Module]
    # It draws a new batch for the model, with torch's global generator.
    batch: Callable[[Any], Batch]
    loss: Callable[[Any, Batch], Tensor]


def catalog() -> Iterator[Architecture]:
    for task, (mapping, _) in _AUTO.items():
        for family in getattr(modeling_auto, f"MODEL_FOR_{mapping}_MAPPING_NAMES"):
            build = partial(_transformers_model, task, family)
            yield Architecture(f"{task}/{family}", build, partial(_batch, task, family), _own_loss)
    for family, options in TIMM.items():
        build = partial(timm.create_model, family, num_classes=CLASSES, **options)
        yield Architecture(f"timm/{family}", build, _images, _class_loss)
    for family, make in TORCHVISION.items():
        build = partial(make, num_classes=CLASSES)
        yield Architecture(f"torchvision/{family}", build, _images, _class_loss)


def remove_randomness(model: nn.Module) -> None:
    """Sets the rates of dropout, stochastic depth, LayerDrop and jitter to 0."""
    for module in model.modules():
        for holder in (module, getattr(module, "config", None)):
            for name, value in list(getattr(holder, "__dict__", {}).items()):
                is_rate = _RATE.search(name) or (name == "p" and holder is module)
                if is_rate and isinstance(value, float):
                    setattr(holder, name, 0.0)


def _transformers_model(task: str, family: str) -> nn.Module:
    settings = {**SETTINGS.get(family, {}), **SETTINGS.get(f"{task}/{family}", {})}
    config = shrunk(transformers.AutoConfig.for_model(family), settings)
    if task == "causal" and "decoder" in config.sub_configs:
        # The mapping names the whole model's configuration, but the class is its decoder's.
        decoder: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        return cast(nn.Module, decoder(config.decoder))
    # Where a configuration has several models, the first is taken.
    config.architectures = []
    if task == "image":
        config.num_labels = CLASSES
    elif task == "causal" and hasattr(config, "is_decoder"):
        config.is_decoder = True
    elif task == "seq2seq" and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 0
    return cast(nn.Module, _AUTO[task][1].from_config(config))


def _padded(length: int, padding: int) -> tuple[Tensor, Tensor]:
    lengths = torch.randint(3, length + 1, (ROWS,))
    lengths[torch.randint(ROWS, ())] = length
    mask = torch.arange(length) < lengths[:, None]
    return torch.randint(WORDS.start, WORDS.stop, mask.shape).masked_fill(~mask, padding), mask


def _batch(task: str, family: str, model: Any) -> Batch:
    batch = _images(model) if task == "image" else _text(task, model)
    return INPUTS.get(f"{task}/{family}", dict)(batch)


def _text(task: str, model: Any) -> Batch:
    padding = getattr(model.config.get_text_config(), "pad_token_id", None)
    ids, mask = _padded(LENGTH, max(padding or 0, 0))
    labels = ids.masked_fill(~mask, IGNORED)
    if task == "masked":
        is_scored = (torch.rand(mask.shape) < 0.4).index_fill(1, torch.tensor(1), True)
        labels = labels.masked_fill(~is_scored, IGNORED)
    elif task == "seq2seq" and model.config.is_encoder_decoder:
        labels, _ = _padded(TARGET_LENGTH, IGNORED)
    batch = {"input_ids": ids, "labels": labels}
    if "attention_mask" in inspect.signature(model.forward).parameters:
        batch["attention_mask"] = mask.long()
    return batch


def _images(model: Any) -> Batch:
    pixels = torch.randn(ROWS, 3, IMAGE_SIZE, IMAGE_SIZE)
    return {"pixel_values": pixels, "labels": torch.randint(CLASSES, (ROWS,))}


def _own_loss(model: Any, batch: Batch) -> Tensor:
    outputs = model(**batch)
    # A few classifiers take no labels, and give only their logits.
    loss: Tensor = (
        outputs.loss if "loss" in outputs else F.cross_entropy(outputs[0], batch["labels"])
    )
    return loss


def _class_loss(model: Any, batch: Batch) -> Tensor:
    outputs = model(batch["pixel_values"])
    # A model with auxiliary heads gives a tuple of logits.
    first, *others = outputs if isinstance(outputs, tuple) else (outputs,)
    labels = batch["labels"]
    return F.cross_entropy(first, labels) + sum(F.cross_entropy(each, labels) for each in others)
