"""Calls a model that turns tokens into logits, with or without a cache."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tugline._base.errors import CaptureError
from tugline._serve.export.cache import RECURRENT, CacheLayout
from tugline._serve.export.model import Forward, Tensors

DECODER_IDS = "decoder_input_ids"
# The inputs that a single sequence does without.
LEFT_OUT = ("attention_mask", "position_ids", "cache_position", "labels")
# transformers has used all of these.
_CACHE_NAMES = ("past_key_values", "cache", "cache_params")


class LanguageModel:
    def __init__(self, forward: Forward, ids_name: str, cache_name: str) -> None:
        self.forward = forward
        self.ids_name = ids_name
        self._cache_name = cache_name
        self._known = _parameters(forward) | forward.baked.keys()

    def call(self, ids: Tensor | None, cache: object = None, **others: Any) -> Any:
        """Returns what the model does. With a cache, the last token's logits are enough."""
        wanted = {"use_cache": True, "logits_to_keep": int(cache is not None), "return_dict": True}
        options = self.forward.baked | {k: v for k, v in wanted.items() if k in self._known}
        arguments = options | {self.ids_name: ids, self._cache_name: cache} | others
        return self.forward.model(**arguments)

    def logits_and_cache(self, result: Any) -> tuple[Any, Any]:
        if isinstance(result, Mapping):
            caches = (result.get(name) for name in (self._cache_name, *_CACHE_NAMES))
            return result.get("logits"), next((c for c in caches if c is not None), None)
        if type(result) in (tuple, list) and len(result) > 1:
            return result[0], result[1]
        return getattr(result, "logits", None), getattr(result, self._cache_name, None)

    def run(self, ids: Tensor | None, **others: Any) -> tuple[Any, Any]:
        """Returns the logits and the cache, from plain PyTorch."""
        return self.logits_and_cache(self.forward.eagerly(lambda: self.call(ids, **others)))

    def cache_layout(self, **others: Any) -> CacheLayout:
        tokens = torch.arange(1, 4)[None]
        shorter, cache = (self.run(tokens[:, :length], **others)[1] for length in (2, 3))
        return CacheLayout(shorter, cache, 3)

    def encoder_example(self) -> Tensors:
        """Returns the first row of an encoder-decoder's example, without the decoder's inputs."""
        given = self.forward.example
        names = [name for name in given if not name.startswith(("decoder_", "labels"))]
        # A prompt is the encoder's first input.
        return {name: given[name][:1] for name in sorted(names, key=lambda name: "mask" in name)}


def language_model_of(forward: Forward) -> LanguageModel | None:
    """Returns None unless the model takes a cache, and its example no more than a decoder gets."""
    parameters = _parameters(forward)
    cache_name = next((name for name in _CACHE_NAMES if name in parameters), None)
    if cache_name is None or not forward.is_plain:
        return None
    if {DECODER_IDS, "encoder_outputs"} <= parameters:
        return LanguageModel(forward, DECODER_IDS, cache_name)
    of_media = [*forward.media.inputs, *forward.media.marks] if forward.media else []
    names = [name for name in forward.example if name not in (*LEFT_OUT, *of_media)]
    if len(names) != 1:
        return None
    ids = forward.example[names[0]]
    is_text = ids.dim() == 2 and ids.dtype in (torch.int32, torch.int64)
    return LanguageModel(forward, names[0], cache_name) if is_text else None


def is_recurrent(forward: Forward) -> bool:
    """Whether it is a language model whose cache has a recurrent state."""
    try:
        model = language_model_of(forward)
        return model is not None and RECURRENT in model.cache_layout().growing_dims.values()
    except CaptureError:
        return False


def _parameters(forward: Forward) -> set[str]:
    return set(inspect.signature(forward.model.forward).parameters)
