"""The server's tokenising and detokenising, beside transformers' own."""

import random

import pytest

from http_servers import TEXT, make_tokenizer
from tugline._server.language.detokenizer import Detokenizer, decode
from tugline._server.language.tokenizer import Tokenizer
from tugline._server.responses import ApiError


@pytest.fixture(scope="module", params=["bytes", "llama", "t5", "bert"])
def pair(request, tmp_path_factory):
    folder, reference = tmp_path_factory.mktemp("tokenizer"), make_tokenizer(request.param)
    reference.save_pretrained(folder)
    return Tokenizer(folder), reference


def whole(reference, tokens):
    return reference.decode(tokens, skip_special_tokens=True)


def test_parts_are_whole_characters_and_join_to_the_decoded_text(pair):
    tokenizer, reference = pair
    tokens = reference.encode(f"<s>{TEXT}</s> {TEXT}")
    detokenizer = Detokenizer(tokenizer, (), begins_text=True)
    parts = [*map(detokenizer.add, tokens), detokenizer.finish()]
    assert "".join(parts) == whole(reference, tokens)
    assert "\ufffd" not in "".join(parts)


def test_any_tokens_decode_as_in_transformers(pair):
    tokenizer, reference = pair
    # For invalid bytes, SentencePiece's fallback also replaces the valid characters beside them.
    usable = [i for name, i in sorted(reference.get_vocab().items()) if not name.startswith("<0x")]
    generator = random.Random(0)
    for _ in range(300):
        tokens = generator.choices([*usable, len(reference) + 1], k=generator.randint(1, 12))
        assert decode(tokenizer, tokens) == whole(reference, tokens), tokens


def test_a_continuation_keeps_its_leading_space(pair):
    tokenizer, reference = pair
    tokens = reference.encode("the quick brown fox")
    for cut in range(2, len(tokens)):
        detokenizer = Detokenizer(tokenizer, (), begins_text=False)
        rest = "".join(map(detokenizer.add, tokens[cut:]))
        assert whole(reference, tokens[:cut]) + rest == whole(reference, tokens)


def test_text_ends_before_any_stop_string(pair):
    tokenizer, reference = pair
    tokens = reference.encode(f"aaab {TEXT}")
    text = whole(reference, tokens)
    stops = [text[at : at + size] for at in range(len(text)) for size in (1, 3, 9)]
    for stop in [*stops, text[-3:] + "!"]:
        detokenizer, parts = Detokenizer(tokenizer, [stop, "the quack"], begins_text=True), []
        for token in tokens:
            parts += [] if detokenizer.is_stopped else [detokenizer.add(token)]
        assert "".join(parts) + detokenizer.finish() == text.partition(stop)[0]
        assert detokenizer.is_stopped == (stop in text)


def test_a_huge_text_is_refused_by_its_beginning(pair):
    tokenizer, reference = pair
    count = len(reference.encode(TEXT))
    assert tokenizer.encode(TEXT, count, "prompt") == reference.encode(TEXT)
    with pytest.raises(ApiError, match=f"has {count} tokens"):
        tokenizer.encode(TEXT, count - 1, "prompt")
    with pytest.raises(ApiError, match="has 4000000 characters"):
        tokenizer.encode("fox " * 10**6, count, "prompt")
