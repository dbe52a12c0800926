"""OpenAI's two formats of a completion, whole and as server-sent events."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator

from tugline._base.errors import Error
from tugline._server.language.choice import Candidate, Choice, Delta, Generation, ScoredToken
from tugline._server.responses import ApiError, Json, to_json


class Reply(ABC):
    ID_PREFIX: str
    OBJECT: str
    CHUNK_OBJECT: str

    def __init__(self, generation: Generation, choices: list[Choice]) -> None:
        self._generation, self._choices = generation, choices
        self._head = {
            "id": f"{self.ID_PREFIX}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": generation.model.name,
        }

    def whole(self, deltas: list[Delta]) -> Json:
        choices = [self._choice(delta, self._content(delta.text)) for delta in _joined(deltas)]
        return self._head | {"object": self.OBJECT, "choices": choices, "usage": self._usage()}

    async def events(self, batches: AsyncIterator[list[Delta]]) -> AsyncIterator[str]:
        """Yields once for each batch, so that it costs one write."""
        has_usage = self._generation.body.includes_usage
        head = f"data: {to_json(self._head | {'object': self.CHUNK_OBJECT})[:-1]},"
        before, after = head + '"choices":[', '],"usage":null}\n\n' if has_usage else "]}\n\n"
        begun: set[int] = set()
        try:
            async for batch in batches:
                chunks = []
                for delta in batch if len(batch) == 1 else _joined(batch):
                    content = self._streamed_content(delta.text, delta.choice not in begun)
                    begun.add(delta.choice)
                    chunks += [before, to_json(self._choice(delta, content)), after]
                yield "".join(chunks)
        except (ApiError, Error) as error:
            yield f"data: {to_json(ApiError.of(error).body())}\n\n"
            return
        usage = f'{head}"choices":[],"usage":{to_json(self._usage())}}}\n\n' if has_usage else ""
        yield usage + "data: [DONE]\n\n"

    def _choice(self, delta: Delta, content: Json) -> Json:
        logprobs = None if self._generation.logprobs is None else self._logprobs(delta.scores)
        ending = {"logprobs": logprobs, "finish_reason": delta.finish_reason}
        return {"index": delta.choice, **content, **ending}

    def _usage(self) -> Json:
        # A prompt counts once, however many choices it has.
        firsts = self._choices[:: self._generation.body.n]
        prompt = sum(len(choice.prompt) for choice in firsts)
        completion = sum(len(choice.generated) for choice in self._choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in firsts)},
        }

    @abstractmethod
    def _content(self, text: str) -> Json: ...

    @abstractmethod
    def _streamed_content(self, text: str, is_first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, scores: list[ScoredToken]) -> Json: ...


class ChatReply(Reply):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _streamed_content(self, text: str, is_first: bool) -> Json:
        return {"delta": {"role": "assistant", "content": text} if is_first else {"content": text}}

    def _logprobs(self, scores: list[ScoredToken]) -> Json:
        def entry(token: Candidate) -> Json:
            return {"token": _name(token), "logprob": token.logprob, "bytes": list(token.data)}

        content = [entry(s.chosen) | {"top_logprobs": [*map(entry, s.likeliest)]} for s in scores]
        return {"content": content, "refusal": None}


class TextReply(Reply):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def _content(self, text: str) -> Json:
        return {"text": text}

    def _streamed_content(self, text: str, is_first: bool) -> Json:
        return {"text": text}

    def _logprobs(self, scores: list[ScoredToken]) -> Json:
        def by_name(score: ScoredToken) -> dict[str, float]:
            found: dict[str, float] = {}
            for token in (*score.likeliest, score.chosen):
                found.setdefault(_name(token), token.logprob)
            return found

        return {
            "tokens": [_name(score.chosen) for score in scores],
            "token_logprobs": [score.chosen.logprob for score in scores],
            "top_logprobs": [by_name(score) for score in scores],
            "text_offset": [score.offset for score in scores],
        }


def _name(token: Candidate) -> str:
    """Escapes keep the tokens that are parts of characters apart."""
    return token.data.decode(errors="backslashreplace")


def _joined(deltas: list[Delta]) -> list[Delta]:
    """Returns one delta for each choice, in their order."""
    by_choice = defaultdict(list)
    for delta in deltas:
        by_choice[delta.choice].append(delta)
    return [
        Delta(
            choice,
            "".join(part.text for part in parts),
            [score for part in parts for score in part.scores],
            parts[-1].finish_reason,
        )
        for choice, parts in sorted(by_choice.items())
    ]
