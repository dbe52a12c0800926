"""Captures the part of a model that runs once for a sequence, and whose outputs its decoder is fed.

That is the encoder of an encoder-decoder, with the keys and values of cross-attention, or the part
of a multimodal model that embeds its images.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tugline._base.errors import CaptureError
from tugline._capture.blocks import Message
from tugline._serve.export.cache import leaves_of
from tugline._serve.export.language_model import DECODER_IDS, LanguageModel
from tugline._serve.export.media import Media
from tugline._serve.export.model import Tensors
from tugline._serve.export.sizes import Dim
from tugline._serve.export.variants import variants_of

_MASK = "attention_mask"
_STATES = "encoder_last_hidden_state"
_EMBEDDINGS = "embeddings"


class Encoder(ABC):
    # The fields of the whole model's `ExportedModel` that it sets.
    fields: Message
    # Its outputs' dynamic dimensions, with their names.
    names: dict[Dim, str]

    def __init__(self, model: LanguageModel, example: Tensors) -> None:
        self._model = model
        self.forward = model.forward.part(example, self._encode)
        exported, self.traces = variants_of(self.forward, is_batched=False)
        self.fields = {"encoder": exported}
        # The decoder is traced with the first of these inputs, and checked with both.
        self.examples = [_resized(example, exported["inputs"], size) for size in (5, 1)]
        self.examples = [each for each in self.examples if self.forward.attempt(each)] or [example]
        outputs = self.example_outputs()
        self.names = {
            (spec["name"], dim): f"encoded {outputs[spec['name']].shape[dim]}"
            for spec in exported["outputs"]
            for dim, size in enumerate(spec["sizes"])
            if "fixed" not in size
        }

    @abstractmethod
    def _encode(self, inputs: Tensors) -> Tensors: ...

    @abstractmethod
    def arguments(self, feeds: Tensors) -> dict[str, Any]:
        """Returns the model's arguments for a step, from its tokens and the encoder's outputs."""

    def example_outputs(self) -> Tensors:
        return self.forward.run(self.examples[0])

    def whole(self, tokens: Tensor, inputs: Tensors) -> Tensors:
        """Returns the model's inputs for a whole sequence that is made of those tokens."""
        return inputs | {self._model.ids_name: tokens}


class _TextEncoder(Encoder):
    def __init__(self, model: LanguageModel) -> None:
        example = model.encoder_example()
        self._start = _start_tokens(model.forward.model)
        layout = model.cache_layout(**example)
        self._keys_and_values = [path for path in layout.unchanged if layout.leaves[path].dim() > 1]
        super().__init__(model, example)
        self.fields["start_tokens"] = self._start

    def _encode(self, inputs: Tensors) -> Tensors:
        """The decoder's ops are dead code, except for those that make these keys and values."""
        result = self._model.call(torch.full((1, 1), self._start[0]), **inputs)
        leaves = leaves_of(self._model.logits_and_cache(result)[1])
        outputs = {_STATES: getattr(result, _STATES)}
        outputs |= {path: leaves[path] for path in self._keys_and_values}
        return outputs | {name: inputs[name] for name in inputs if name == _MASK}

    def arguments(self, feeds: Tensors) -> dict[str, Any]:
        mask = {name: feeds[name] for name in feeds if name == _MASK}
        return mask | {"encoder_outputs": (feeds[_STATES],), DECODER_IDS: feeds["new"]}


class _MediaEncoder(Encoder):
    """It embeds one item, and the decoder is fed the embeddings of all items, one after another."""

    def __init__(self, model: LanguageModel, media: Media) -> None:
        self._media = media
        super().__init__(model, {name: model.forward.example[name][:1] for name in media.inputs})
        self.fields["placeholder_token"] = media.token
        self.names[_EMBEDDINGS, 0] = _EMBEDDINGS

    def _encode(self, inputs: Tensors) -> Tensors:
        arguments = self.whole(torch.full((1, 1), int(self._media.token == 0)), inputs)
        with suppress(_ScatteredError), _UntilScatter() as scatter:
            self._model.call(None, **arguments)
        if scatter.source is None:
            raise CaptureError("the model does not put embeddings into its text by masked_scatter")
        return {_EMBEDDINGS: scatter.source.reshape(self._media.tokens_per_item, -1)}

    def arguments(self, feeds: Tensors) -> dict[str, Any]:
        ids, embeddings, token = feeds["new"], feeds[_EMBEDDINGS], self._media.token
        rows = (feeds["past"] == token).sum() + (ids == token).cumsum(1) - 1
        # A placeholder that the model has generated is a word like any other.
        is_item = (ids == token) & (rows < embeddings.shape[0])
        table: Any = self._model.forward.model.get_input_embeddings()  # type: ignore[operator]
        words = table(ids.masked_fill(is_item, 0))
        # The further row is for a sequence without items.
        padded = torch.cat([embeddings.to(words.dtype), words[0, :1]])
        mixed = torch.where(is_item[..., None], padded[rows.masked_fill(~is_item, 0)], words)
        return {self._model.ids_name: None, "inputs_embeds": mixed}

    def example_outputs(self) -> Tensors:
        """Gives two items, because a size of 1 would be static."""
        return {name: rows.repeat(2, 1) for name, rows in super().example_outputs().items()}

    def whole(self, tokens: Tensor, inputs: Tensors) -> Tensors:
        media, example = self._media, self._model.forward.example
        text = tokens.masked_fill(tokens == media.token, int(media.token == 0))
        placeholders = torch.full((1, media.tokens_per_item), media.token)
        ids = torch.cat([text[:, :1], placeholders, text[:, 1:]], 1)
        marks = {name: (ids == media.token).to(example[name].dtype) for name in media.marks}
        return inputs | marks | {self._model.ids_name: ids}


def encoder_of(model: LanguageModel) -> Encoder | None:
    """Raises CaptureError."""
    if model.ids_name == DECODER_IDS:
        return _TextEncoder(model)
    return _MediaEncoder(model, model.forward.media) if model.forward.media else None


class _ScatteredError(Exception):
    pass


class _UntilScatter(TorchFunctionMode):
    """Stops a model where it puts embeddings in the place of its placeholders."""

    source: Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (Tensor.masked_scatter, Tensor.masked_scatter_) and len(args) == 3:
            self.source = args[2]
            raise _ScatteredError
        return func(*args, **(kwargs or {}))


def _resized(example: Tensors, specs: list[Message], size: int) -> Tensors:
    tensors = dict(example)
    for spec in specs:
        name = spec["name"]
        for dim in (dim for dim, each in enumerate(spec["sizes"]) if "free" in each):
            indices = torch.arange(size) % tensors[name].shape[dim]
            tensors[name] = tensors[name].index_select(dim, indices)
    return tensors


def _start_tokens(model: Any) -> list[int]:
    """Returns the decoder's first token, and those that the model's settings force to follow it."""
    settings = [getattr(model, name, None) for name in ("generation_config", "config")]

    def setting(name: str) -> Any:
        return next((v for s in settings if (v := getattr(s, name, None)) is not None), None)

    starts = [setting("decoder_start_token_id"), setting("bos_token_id")]
    tokens = [token for token in starts if isinstance(token, int)][:1]
    if not tokens:
        raise CaptureError("the model's configuration has no decoder_start_token_id")
    forced = {1: setting("forced_bos_token_id")} | dict(setting("forced_decoder_ids") or ())
    while (token := forced.get(len(tokens))) is not None:
        tokens.append(token)
    return tokens
