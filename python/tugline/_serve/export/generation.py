"""Gives a language model the programs with which it generates: decoders, and perhaps an encoder."""

import torch
from torch import Tensor

from tugline._base.errors import CaptureError, Error
from tugline._capture.blocks import Message
from tugline._serve.export import rope
from tugline._serve.export.decoder import NO_LIMIT, decoder_of
from tugline._serve.export.encoder import encoder_of
from tugline._serve.export.language_model import DECODER_IDS, LanguageModel, language_model_of
from tugline._serve.export.lengths import longest_sequence
from tugline._serve.export.model import Forward, Tensors
from tugline._serve.export.paged import paged_decoder_of
from tugline._serve.export.trace import Trace
from tugline._serve.export.variants import max_positions


def generation_of(forward: Forward, exported: Message) -> tuple[Message, list[Trace]]:
    """Returns further fields of the `ExportedModel`, or warns why the cache cannot be used."""
    try:
        if model := language_model_of(forward):
            longest = _context_length(model, exported)
            ranges = rope.length_ranges(forward.model, longest)
            return _paged(forward, ranges) or _for_each_sequence(model, exported, ranges)
    except Error as error:
        forward.warnings.append(f"the export will generate without a key-value cache: {error}")
    return {}, []


def _paged(forward: Forward, ranges: list[range]) -> tuple[Message, list[Trace]] | None:
    decoders, traces = [], []
    for lengths in ranges:
        with rope.frequencies_for(forward, lengths.start):
            if not (found := paged_decoder_of(forward, lengths[-1] % NO_LIMIT)):
                return None
        decoders.append(found[0])
        traces.append(found[1])
    return {"decoders": decoders}, traces


def _for_each_sequence(
    model: LanguageModel, exported: Message, ranges: list[range]
) -> tuple[Message, list[Trace]]:
    if not (vocabulary := _vocabulary(model)):
        return {}, []
    encoder = encoder_of(model)
    fields, traces = (encoder.fields, encoder.traces) if encoder else ({}, [])
    decoders = []
    for lengths in ranges:
        with rope.frequencies_for(model.forward, lengths.start):
            decoder, traced = decoder_of(model, encoder, vocabulary, lengths[-1])
        decoders.append(decoder)
        traces.append(traced)
    if [decoder.get("max_step") for decoder in decoders] == [1] and not encoder:
        fields = _with_any_length(model.forward, exported)
    return fields | {"decoders": decoders}, traces


def _with_any_length(forward: Forward, exported: Message) -> Message:
    """A model that loops over its tokens has programs for one length. Its decoder does the rest."""
    inputs, outputs = exported["inputs"], exported["outputs"]
    sizes = inputs[0]["sizes"]
    is_plain = [spec["name"] for spec in inputs[1:]] in ([], ["attention_mask"])
    if not is_plain or len(outputs) != 1 or any(spec["sizes"][:2] != sizes for spec in outputs):
        return {}
    if (length := sizes[1].get("fixed")) is None:
        return {"runs_by_decoder": True}

    def freed(spec: Message) -> Message:
        return spec | {"sizes": [spec["sizes"][0], {"free": "sequence"}, *spec["sizes"][2:]]}

    static = f"dimension 1 of {inputs[0]['name']} stays"
    forward.warnings[:] = [text for text in forward.warnings if not text.startswith(static)]
    only = {"free": "sequence", "least": length, "most": length}
    return {
        "inputs": list(map(freed, inputs)),
        "outputs": list(map(freed, outputs)),
        "variants": [each | {"ranges": [*each["ranges"], only]} for each in exported["variants"]],
        "runs_by_decoder": True,
    }


def _zeros(model: LanguageModel, length: int) -> tuple[Tensor, Tensors]:
    """Returns that many tokens, and what an encoder needs beside them."""
    others = model.encoder_example() if model.ids_name == DECODER_IDS else {}
    return torch.zeros(1, length, dtype=torch.int64), others


def _vocabulary(model: LanguageModel) -> int:
    """Returns 0 unless the model gives logits and a cache."""
    ids, others = _zeros(model, 2)
    logits, cache = model.run(ids, **others)
    is_usable = isinstance(logits, Tensor) and logits.dim() == 3 and cache is not None
    return logits.shape[2] if is_usable else 0


def _context_length(model: LanguageModel, exported: Message) -> int:
    if model.ids_name != DECODER_IDS:
        return longest_sequence(exported) or NO_LIMIT
    if most := max_positions(model.forward, exported["variants"][-1]["program"]):
        ids, others = _zeros(model, most + 1)
        try:
            model.run(ids, **others)
        except CaptureError:
            return most
    return NO_LIMIT
