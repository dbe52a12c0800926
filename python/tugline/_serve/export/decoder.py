"""Captures a decoder that has a cache for each sequence, from the model's own cache."""

import itertools
from typing import Any

import torch

from tugline._base.errors import CaptureError, Error
from tugline._capture import patches
from tugline._capture.blocks import Message
from tugline._capture.recorder import Recorder
from tugline._serve.export.cache import RECURRENT, CacheLayout, leaves_of
from tugline._serve.export.check import agree, run_trace
from tugline._serve.export.encoder import Encoder
from tugline._serve.export.language_model import LanguageModel
from tugline._serve.export.model import Tensors
from tugline._serve.export.trace import Trace, trace

NO_LIMIT = 1 << 30

# How many tokens are cached, and how many are new, in the example.
_PAST, _NEW = 3, 2
# The new tokens of each step, in the first sequence that is checked.
_CHECKED_STEPS = (1, 1, 1, 3, 1)
# The second sequence outgrows the sliding windows up to this size.
_MAX_CHECKED_WINDOW = 128


def decoder_of(
    model: LanguageModel, encoder: Encoder | None, vocabulary: int, longest: int
) -> tuple[Message, Trace]:
    """Returns the `Decoder` of messages/export.proto, and its trace. Raises tugline.Error."""
    step = _Step(model, encoder, vocabulary, longest)
    try:
        return step.capture(max_step=0)
    except Error:
        if RECURRENT not in step.layout.growing_dims.values():
            raise
    # A recurrent model may loop over the new tokens, or use its state only for a single one.
    return step.capture(max_step=1)


class _Step:
    def __init__(
        self, model: LanguageModel, encoder: Encoder | None, vocabulary: int, longest: int
    ) -> None:
        self._model, self._encoder, self._longest = model, encoder, longest
        self._vocabulary = vocabulary
        generator = torch.Generator().manual_seed(0)
        self._tokens = torch.randint(vocabulary, (1, _MAX_CHECKED_WINDOW + 4), generator=generator)
        self._encoded = encoder.example_outputs() if encoder else {}
        self.layout = CacheLayout(self._cache_of(_PAST - 1), self._cache_of(_PAST), _PAST)

    def _call(self, feeds: Tensors, cache: object) -> tuple[Any, Any]:
        arguments = self._encoder.arguments(feeds) if self._encoder else {}
        return self._model.logits_and_cache(self._model.call(feeds["new"], cache, **arguments))

    def _cache_of(self, length: int) -> object:
        feeds = self._encoded | {"past": self._tokens[:, :0], "new": self._tokens[:, :length]}
        return self._model.forward.eagerly(lambda: self._call(feeds, None)[1])

    def _step(self, feeds: Tensors) -> Tensors:
        _pass_for_torch_export()
        logits, cache = self._call(feeds, self.layout.around(feeds, feeds["past"].shape[1]))
        after = leaves_of(cache)
        return {"logits": logits[:, -1]} | {path: after[path] for path in self.layout.growing_dims}

    def capture(self, max_step: int) -> tuple[Message, Trace]:
        dims, tokens = self.layout.growing_dims, self._tokens
        inputs = {"past": tokens[:, :_PAST], "new": tokens[:, _PAST : _PAST + (max_step or _NEW)]}
        inputs |= self._encoded | {path: self.layout.leaves[path] for path in dims}
        names = {("past", 1): "past", ("new", 1): "new"}
        names |= self._encoder.names if self._encoder else {}
        names |= {(path, dim): "past" for path, dim in dims.items() if dim != RECURRENT}
        names = {(k, dim): name for (k, dim), name in names.items() if inputs[k].shape[dim] > 1}
        traced = trace(self._model.forward, self._step, inputs, names)
        if traced.constraints.specialised:
            raise CaptureError("the model takes a length as a Python number, as len() does")
        if traced.reads:
            raise CaptureError(f"the model reads a value in Python at {traced.reads[0]}")
        self._check_lengths(traced)
        for example in self._encoder.examples if self._encoder else [{}]:
            self._check_logits(traced, example, max_step)
        decoder: Message = {"program": traced.program, "growing_dims": list(dims.values())}
        decoder |= {"max_length": self._longest % NO_LIMIT, "vocabulary": self._vocabulary}
        return decoder | {"max_step": max_step}, traced

    def _check_lengths(self, traced: Trace) -> None:
        """A cache must not make generation end earlier than it would without one."""
        bounds, longest = traced.constraints.bounds, self._longest
        others = {name: least for name, (least, _) in bounds.items()}
        # The last token of the longest sequence is generated, and never fed.
        sizes = (2, 3, 64, 256, longest - 3)
        for past, new in itertools.product(sizes, sizes if "new" in bounds else [1]):
            point = others | {"past": past, "new": new}
            is_within = all(point[k] <= (most or point[k]) for k, (_, most) in bounds.items())
            if past + new < longest and not (is_within and traced.constraints.allow(point)):
                raise CaptureError(f"it works in another way for {new} tokens after {past}")

    def _check_logits(self, traced: Trace, example: Tensors, max_step: int) -> None:
        model, encoder = self._model, self._encoder
        windows = [size + 4 for size in self.layout.windows if size <= _MAX_CHECKED_WINDOW]
        tokens = self._tokens[:, : min(max([sum(_CHECKED_STEPS), *windows]), self._longest)]
        inputs = encoder.whole(tokens, example) if encoder else {model.ids_name: tokens}
        tokens = inputs.pop(model.ids_name)
        expected, length = model.run(tokens, **inputs)[0], tokens.shape[1]
        encoded = [t.contiguous() for t in encoder.forward.run(example).values()] if encoder else []
        for steps in [[1] * length] if max_step else [_CHECKED_STEPS, (length - 3, 2, 1)]:
            cache = self.layout.empty()
            for start, end in itertools.pairwise(itertools.accumulate(steps, initial=0)):
                if not start < end <= length:
                    break
                feeds = [tokens[:, :start].clone(), tokens[:, start:end].clone(), *encoded, *cache]
                logits, *cache = run_trace(traced, model.forward.weights, feeds)
                if not agree(traced, logits, expected[:, end - 1]):
                    raise CaptureError(f"with it, the logits of {end} tokens are not the model's")


def _pass_for_torch_export() -> None:
    """Libraries then take the path that suits all sizes, such as a mask for any window."""
    is_exporting = torch.compiler.is_exporting
    patches.replace(
        torch.compiler, "is_exporting", lambda: bool(Recorder.current()) or is_exporting()
    )
