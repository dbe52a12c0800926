"""Captures what a language model needs to generate with a cache."""

from tugline._capture.blocks import Message
from tugline._serve.export.decoder import decoder_of
from tugline._serve.export.model import Forward
from tugline._serve.export.paged import paged_decoder_of
from tugline._serve.export.trace import Trace


def generation_of(forward: Forward, exported: Message) -> tuple[Message, list[Trace]]:
    """Returns more fields of the `ExportedModel`, and the traces of their programs."""
    limits = [
        next((r.get("most") for r in variant["ranges"] if r["free"] == "sequence"), None)
        for variant in exported["variants"]
    ]
    max_length = max(limit or 0 for limit in limits) if all(limits) else 0
    found = paged_decoder_of(forward, max_length) or decoder_of(forward, exported)
    return ({"decoders": [found[0]]}, [found[1]]) if found else ({}, [])
