"""The routes under /v1."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from tugline._server.language import detokenizer
from tugline._server.language.choice import Choice, Delta, Generation
from tugline._server.language.embedding import Embedding, Entry
from tugline._server.language.model import LanguageModel
from tugline._server.language.replies import ChatReply, Reply, TextReply
from tugline._server.language.requests import (
    ChatBody,
    CompletionBody,
    EmbeddingBody,
    GenerationBody,
    Prompt,
)
from tugline._server.metrics import Metrics
from tugline._server.responses import ApiError, Json, json_response, to_json
from tugline._server.workers import Admission, Workers

Result = TypeVar("Result")

# OpenAI's default for completions. Chat has none.
_COMPLETION_TOKENS = 16
# The second keeps nginx from buffering a stream.
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Api:
    def __init__(self, model: LanguageModel, workers: Workers, metrics: Metrics) -> None:
        self._model, self._workers, self._metrics = model, workers, metrics
        self._tokenizer_thread = ThreadPoolExecutor(1, "tokenizer")

    def routes(self) -> list[Route]:
        return [
            Route("/v1/chat/completions", self._chat, methods=["POST"]),
            Route("/v1/completions", self._complete, methods=["POST"]),
            Route("/v1/embeddings", self._embed, methods=["POST"]),
            Route("/v1/models", self._list_models),
            Route("/v1/models/{model:path}", self._show_model),
        ]

    async def _chat(self, request: Request) -> Response:
        body, model = ChatBody.parse(request.state.body), self._model
        logprobs = body.top_logprobs if body.logprobs else None
        generation, admission = self._begin(request, body, 1, logprobs, continues_text=False)

        def encode() -> list[int]:
            messages = [message.model_dump(exclude_none=True) for message in body.messages]
            tokens = model.tokenizer.encode_chat(messages, model.max_prompt)
            return model.checked(tokens, "messages")

        prompts = [await self._off_the_loop(encode)]
        param = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
        choices = self._choices(generation, prompts, param, default=model.max_length)
        return await _respond(ChatReply(generation, choices), body, admission, choices)

    async def _complete(self, request: Request) -> Response:
        body = CompletionBody.parse(request.state.body)
        continues_text = not self._model.is_encoder_decoder
        generation, admission = self._begin(
            request, body, len(body.prompt), body.logprobs, continues_text
        )
        prompts = await self._encode(body.prompt, "prompt")
        choices = self._choices(generation, prompts, "max_tokens", default=_COMPLETION_TOKENS)
        for number, prompt in enumerate(body.prompt if body.echo else ()):
            if not isinstance(prompt, str):
                prompt = await self._off_the_loop(detokenizer.decode, self._model.tokenizer, prompt)
            for index in range(number * body.n, (number + 1) * body.n):
                admission.post(Delta(index, prompt, [], None))
        return await _respond(TextReply(generation, choices), body, admission, choices)

    async def _embed(self, request: Request) -> Response:
        body, model = EmbeddingBody.parse(request.state.body), self._model
        self._check_name(body.model)
        if model.pooling is None:
            message = "this server generates text; one started with --embeddings embeds it"
            raise ApiError(400, message, "model")
        admission = Admission[Entry](self._workers, len(body.input))
        request.state.cleanup.callback(admission.close)
        inputs = await self._encode(body.input, "input")
        count = sum(map(len, inputs))
        self._metrics.prompt_tokens.inc(count)
        admission.start(
            [Embedding(model, body, *each, admission.post) for each in enumerate(inputs)]
        )
        data = ",".join(entry for _, entry in sorted(await admission.all()))
        usage = {"prompt_tokens": count, "total_tokens": count}
        head = to_json({"object": "list", "model": model.name, "usage": usage})
        return Response(f'{head[:-1]},"data":[{data}]}}', media_type="application/json")

    async def _list_models(self, _: Request) -> Response:
        return json_response({"object": "list", "data": [self._card()]})

    async def _show_model(self, request: Request) -> Response:
        self._check_name(request.path_params["model"])
        return json_response(self._card())

    def _card(self) -> Json:
        model = self._model
        card = {"id": model.name, "object": "model", "created": model.created}
        return card | {"owned_by": "tugline", "max_model_len": model.max_length}

    def _check_name(self, name: str | None) -> None:
        if name not in (None, self._model.name):
            message = f"there is no model {name!r:.100}; this server has {self._model.name!r}"
            raise ApiError(404, message, "model", "model_not_found")

    def _begin(
        self,
        request: Request,
        body: GenerationBody,
        prompts: int,
        logprobs: int | None,
        continues_text: bool,
    ) -> tuple[Generation, Admission[Delta]]:
        """Takes the slots before any tokenising, so that the queue bounds that work too."""
        model = self._model
        self._check_name(body.model)
        if model.pooling is not None:
            raise ApiError(400, "this model generates no text; use /v1/embeddings", "model")
        if body.logit_bias:
            model.checked(list(body.logit_bias), "logit_bias")
        admission = Admission[Delta](self._workers, prompts * body.n, streams=body.stream)
        request.state.cleanup.callback(admission.close)
        generation = Generation(
            model, body, logprobs, continues_text, self._metrics, time.monotonic(), admission.post
        )
        return generation, admission

    def _choices(
        self, generation: Generation, prompts: list[list[int]], param: str, default: int
    ) -> list[Choice]:
        wanted: int | None = getattr(generation.body, param)
        choices: list[Choice] = []
        for prompt in prompts:
            room = self._model.room_after(prompt)
            if wanted is not None and wanted > room:
                message = (
                    f"'{param}' is {wanted}, and after a prompt of {len(prompt)} tokens this "
                    f"model's context of {self._model.max_length} has room for {room}"
                )
                raise ApiError(400, message, param, "context_length_exceeded")
            most = min(default, room) if wanted is None else wanted
            for _ in range(generation.body.n):
                choices.append(Choice(generation, len(choices), prompt, most))
        self._metrics.prompt_tokens.inc(sum(map(len, prompts)))
        return choices

    async def _encode(self, prompts: list[Prompt], param: str) -> list[list[int]]:
        # They go one by one, so that other requests get their turns between them.
        return [await self._off_the_loop(self._model.encode, each, param) for each in prompts]

    async def _off_the_loop(self, function: Callable[..., Result], *arguments: Any) -> Result:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._tokenizer_thread, function, *arguments)


async def _respond(
    reply: Reply, body: GenerationBody, admission: Admission[Delta], choices: list[Choice]
) -> Response:
    admission.start(choices)
    if body.stream:
        events = reply.events(admission.batches())
        return StreamingResponse(events, headers=_STREAM_HEADERS, media_type="text/event-stream")
    return json_response(reply.whole(await admission.all()))
