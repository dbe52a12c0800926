"""Text to tokens, and each token's bytes."""

import functools
import os
import re
from pathlib import Path
from typing import Any

import jinja2
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tugline._base.errors import ConfigError
from tugline._server.responses import ApiError

_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model", "tokenizer_config.json")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}
_BROKEN = "\N{REPLACEMENT CHARACTER}"
# Cutting a text changes only the tokens of its last word, which are fewer than this.
_TOKENS_AT_A_CUT = 128
# transformers gives a huge length to a tokenizer that has none.
_NO_LENGTH = 10**9


class Tokenizer:
    """Only one thread at a time may encode. Any thread may ask for bytes."""

    def __init__(self, folder: Path) -> None:
        if not any(next(folder.glob(pattern), None) for pattern in _FILES):
            raise ConfigError(f"{folder} has no tokenizer; save one there, or give --tokenizer")
        # Its pool of threads would compete with the model's.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        try:
            self._inner: Any = transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False
            )
        except Exception as error:  # The tokenizers library raises plain Exceptions.
            cause = " ".join(str(error).split())[:400]
            raise ConfigError(f"cannot load the tokenizer in {folder}: {cause}") from None
        vocabulary = self._inner.get_vocab()
        plain = sorted(set(vocabulary.values()) - set(self._inner.all_special_ids))
        if len(plain) < 2:
            raise ConfigError(f"the tokenizer in {folder} has no vocabulary; give --tokenizer")
        self.size: int = max(vocabulary.values()) + 1
        self.end_token: int | None = self._inner.eos_token_id
        length = self._inner.model_max_length
        self.max_length: int | None = int(length) if length < _NO_LENGTH else None
        # A token is decoded between two of these, because decoders treat both ends specially.
        self._neighbour = vocabulary.get("a", plain[-1])
        self._head = len(self._decode([self._neighbour]))
        self._tail = len(self._decode([self._neighbour] * 2)) - self._head
        self.bytes_of = functools.cache(self._bytes_of)
        self.is_special = functools.cache(self._is_special)

    def encode(self, text: str, limit: int, param: str) -> list[int]:
        """Raises a 413 beyond `limit` tokens."""
        self._refuse_long_beginning(text, limit, param)
        return checked_length(self._inner.encode(text, verbose=False), limit, param)

    def encode_chat(self, messages: list[dict[str, str]], limit: int) -> list[int]:
        if not self._inner.chat_template:
            raise ApiError(400, "the model has no chat template; use /v1/completions", "messages")
        if "developer" not in str(self._inner.chat_template):
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        render = functools.partial(
            self._inner.apply_chat_template, messages, add_generation_prompt=True
        )
        try:
            self._refuse_long_beginning(render(tokenize=False), limit, "messages")
            tokens = render(return_dict=False, tokenizer_kwargs={"verbose": False})
        except (jinja2.TemplateError, ValueError) as error:
            raise ApiError(400, f"the chat template says: {error}", "messages") from None
        return checked_length(tokens, limit, "messages")

    def _refuse_long_beginning(self, text: str, limit: int, param: str) -> None:
        """So the time to refuse a text depends on the limit, and not on the text's length."""
        size = 8 * (limit + _TOKENS_AT_A_CUT)
        while size < len(text):
            if len(self._inner.encode(text[:size], verbose=False)) > limit + _TOKENS_AT_A_CUT:
                raise _too_long(f"{len(text)} characters", limit, param)
            size *= 2

    def _bytes_of(self, token: int, is_first: bool) -> bytes:
        """They may be part of a character. SentencePiece drops the first token's leading space."""
        if token >= self.size:
            return b""
        if is_first:
            text = self._decode([token])
        else:
            text = self._decode([self._neighbour, token, self._neighbour])
            text = text[self._head : len(text) - self._tail]
        if _BROKEN in text:
            name = self._inner.convert_ids_to_tokens(token)
            if match := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(match[1])
            if all(character in _BYTE_OF for character in name):
                return bytes(_BYTE_OF[character] for character in name)
        return text.encode()

    def _is_special(self, token: int) -> bool:
        """Whether decoded text leaves the token out."""
        return token >= self.size or self._decode([token], True) != self._decode([token])

    def _decode(self, tokens: list[int], skips_special: bool = False) -> str:
        text: str = self._inner.decode(
            tokens, skip_special_tokens=skips_special, clean_up_tokenization_spaces=False
        )
        return text


def checked_length(tokens: list[int], limit: int, param: str) -> list[int]:
    if len(tokens) > limit:
        raise _too_long(f"{len(tokens)} tokens", limit, param)
    return tokens


def _too_long(size: str, limit: int, param: str) -> ApiError:
    message = f"'{param}' has {size}, and this model's context has room for {limit} tokens"
    return ApiError(413, message, param, "context_length_exceeded")
