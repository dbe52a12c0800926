"""Turns tokens into text as they come."""

import codecs
from collections.abc import Sequence

from tugline._server.language.tokenizer import Tokenizer


class Detokenizer:
    """Releases whole characters, and holds back any that may begin a stop string.

    The work for a token does not depend on how many came before.
    """

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], begins_text: bool) -> None:
        """Without `begins_text` the tokens continue a text, and the first keeps its space."""
        self._tokenizer, self._stops = tokenizer, stops
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.is_at_beginning = begins_text
        self.is_stopped = False
        # In characters.
        self.released = 0

    @property
    def length(self) -> int:
        return self.released + len(self._held)

    def add(self, token: int) -> str:
        if self._tokenizer.is_special(token):
            return ""
        data = self._tokenizer.bytes_of(token, self.is_at_beginning)
        self.is_at_beginning = False
        return self._release(self._utf8.decode(data), is_last=False)

    def finish(self) -> str:
        """An incomplete last character becomes U+FFFD, as it does in transformers."""
        return "" if self.is_stopped else self._release(self._utf8.decode(b"", True), is_last=True)

    def _release(self, new: str, is_last: bool) -> str:
        text, self._held = self._held + new, ""
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            text, self.is_stopped = text[: min(found)], True
        elif self._stops and not is_last:
            cut = min(_partial_match(text, stop) for stop in self._stops)
            text, self._held = text[:cut], text[cut:]
        self.released += len(text)
        return text


def _partial_match(text: str, stop: str) -> int:
    """Returns where the longest end of `text` with which `stop` begins is, or else the length."""
    at = text.find(stop[0], max(len(text) - len(stop), 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at


def decode(tokenizer: Tokenizer, tokens: list[int]) -> str:
    detokenizer = Detokenizer(tokenizer, (), begins_text=True)
    return "".join(map(detokenizer.add, tokens)) + detokenizer.finish()
