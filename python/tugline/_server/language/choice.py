"""Generates one choice of a completion."""

import secrets
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

from tugline._serve.dist_model import DistModel, Tokens
from tugline._server.language.detokenizer import Detokenizer
from tugline._server.language.model import LanguageModel
from tugline._server.language.requests import GenerationBody
from tugline._server.metrics import Metrics
from tugline._server.supervisor import Call
from tugline._train.options import MAX_SEED

# JSON has no infinity, and OpenAI writes this instead.
_LOWEST_LOGPROB = -9999.0
# An odd number near 2**64 over the golden ratio, which keeps the choices of near seeds apart.
_SEED_STRIDE = 0x9E3779B97F4A7C15


class Candidate(NamedTuple):
    data: bytes
    logprob: float


class ScoredToken(NamedTuple):
    chosen: Candidate
    likeliest: list[Candidate]
    # Where it begins in the choice's text, in characters.
    offset: int


class Delta(NamedTuple):
    """The next part of a choice. Its last has a `finish_reason`."""

    choice: int
    text: str
    scores: list[ScoredToken]
    finish_reason: str | None


@dataclass(frozen=True)
class Generation:
    """What the choices of one request share."""

    model: LanguageModel
    body: GenerationBody
    # How many of the likeliest tokens to report, or None for no log-probabilities.
    logprobs: int | None
    continues_text: bool
    metrics: Metrics
    began: float
    post: Callable[[Delta], None]


class Choice(Call):
    """Detokenises on its own thread, so that a stop string ends the sequence at once."""

    def __init__(
        self, generation: Generation, index: int, prompt: list[int], max_tokens: int
    ) -> None:
        self._generation, self._index, self._max_tokens = generation, index, max_tokens
        body, model = generation.body, generation.model
        self.prompt = prompt
        self.generated: list[int] = []
        self.cached_tokens = 0
        self._end_tokens = [] if body.ignore_eos else model.end_tokens
        # The seed is drawn here, since a restart needs the same one.
        seed = secrets.randbits(64) if body.seed is None else body.seed
        self._seed = (seed + index % body.n * _SEED_STRIDE) % (MAX_SEED + 1)
        self._text = Detokenizer(model.tokenizer, body.stop, not generation.continues_text)
        self._scores: deque[ScoredToken] = deque()
        self._tokens: Tokens | None = None
        self._last_time = generation.began

    def run(self, model: DistModel) -> None:
        if self._max_tokens == 0:
            self._post("", "length")
            return
        tokens = model.generate(self.prompt, self._max_tokens, **self._keywords())
        self._tokens = tokens
        with closing(tokens):
            # `interrupt` has either seen the iterator, or came after this was set.
            if self.is_cancelled:
                return
            for token in tokens:
                if self._take(token, tokens):
                    return
        if not self.is_cancelled:
            self._finish("", "length")

    def interrupt(self) -> None:
        if self._tokens is not None:
            self._tokens.close()

    def _keywords(self) -> dict[str, Any]:
        body = self._generation.body
        keywords: dict[str, Any] = {"end_token": self._end_tokens, "generated": self.generated[:]}
        if body.temperature > 0 and body.top_p > 0:
            keywords |= {"temperature": body.temperature, "top_p": body.top_p, "seed": self._seed}
            keywords["top_k"] = body.top_k if body.top_k > 0 else None
        if body.repetition_penalty != 1:
            keywords["repetition_penalty"] = body.repetition_penalty
        for name in ("presence_penalty", "frequency_penalty", "logit_bias"):
            if value := getattr(body, name):
                keywords[name] = value
        return keywords | {"logprobs": self._generation.logprobs}

    def _take(self, token: int, tokens: Tokens) -> bool:
        """Returns whether the choice has ended."""
        self._count(tokens)
        self.generated.append(token)
        self.progress += 1
        if token in self._end_tokens:
            self._finish("", "stop")
            return True
        if self._generation.logprobs is not None:
            logprob, likeliest = tokens.logprobs[-1]
            others = [self._candidate(*each) for each in likeliest]
            chosen = self._candidate(token, logprob)
            self._scores.append(ScoredToken(chosen, others, self._text.length))
        text = self._text.add(token)
        if self._text.is_stopped or len(self.generated) == self._max_tokens:
            self._finish(text, "length")
            return True
        if text:
            self._post(text, None)
        return False

    def _count(self, tokens: Tokens) -> None:
        metrics, now = self._generation.metrics, time.monotonic()
        if self.generated:
            metrics.between_tokens.observe(now - self._last_time)
        else:
            metrics.first_token.observe(now - self._last_time)
            self.cached_tokens = tokens.cached_tokens
        metrics.generated_tokens.inc()
        self._last_time = now

    def _candidate(self, token: int, logprob: float) -> Candidate:
        data = self._generation.model.tokenizer.bytes_of(token, self._text.is_at_beginning)
        return Candidate(data, logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB)

    def _finish(self, text: str, reason: str) -> None:
        text += self._text.finish()
        self._post(text, "stop" if self._text.is_stopped else reason)

    def _post(self, text: str, finish_reason: str | None) -> None:
        """A token's score waits for its text, so that scores do not give a stop string away."""
        takes_all = finish_reason is not None and not self._text.is_stopped
        scores = []
        while self._scores and (takes_all or self._scores[0].offset < self._text.released):
            scores.append(self._scores.popleft())
        self._generation.post(Delta(self._index, text, scores, finish_reason))
