"""The bodies of OpenAI's requests. A field that would change the answer is used or refused."""

from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
import pydantic_core
from pydantic import Field

from tugline._base.errors import suggestion
from tugline._server.responses import ApiError

MAX_SEQUENCES = 2048
MAX_MESSAGES = 4096
MAX_STOPS, MAX_STOP_LENGTH = 16, 256
MAX_BIASES = 1024
MAX_LOGPROBS = 20

Prompt = str | list[int]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class _Object(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, allow_inf_nan=False)

    # Fields that have no bearing on an answer.
    NOTES: ClassVar[tuple[str, ...]] = ()
    # Features that the server lacks, each with the values that do not ask for it.
    LACKING: ClassVar[dict[str, tuple[object, ...]]] = {}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("it must be a JSON object")
        given = {name: value for name, value in fields.items() if value is not None}
        known = cls.model_fields
        for name, value in given.items():
            if name in cls.LACKING:
                if value not in cls.LACKING[name]:
                    raise unsupported(name, f"'{name}' is")
            elif name not in known and name not in cls.NOTES:
                message = f"there is no field {name[:60]!r}{suggestion(name[:60], known)}"
                raise ApiError(400, message, name[:60], "unknown_parameter")
        return given


class Body(_Object):
    NOTES = (
        *("user", "safety_identifier", "metadata", "service_tier", "parallel_tool_calls"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    )

    model: str | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            fields = pydantic_core.from_json(body, allow_inf_nan=False, cache_strings=False)
        except ValueError as error:
            raise ApiError(400, f"the body is not JSON: {error}") from None
        try:
            return cls.model_validate(fields)
        except pydantic.ValidationError as error:
            first = error.errors(include_input=False)[0]
            param = ".".join(str(part)[:60] for part in first["loc"])
            cause = first["msg"].removeprefix("Value error, ")
            message = f"{repr(param) if param else 'the body'}: {cause[0].lower()}{cause[1:]}"
            raise ApiError(400, message, param or None) from None


def _prompts(value: Any) -> list[Prompt]:
    def is_prompt(each: Any) -> bool:
        return isinstance(each, str) or (isinstance(each, list) and set(map(type, each)) == {int})

    if is_prompt(value):
        return [value]
    if isinstance(value, list) and value and all(map(is_prompt, value)):
        return value
    raise ValueError("it must be a string, a list of token ids, or a list of those, and not empty")


def _stops(value: Any) -> list[str]:
    stops = value if isinstance(value, list) else [value]
    if len(stops) > MAX_STOPS or not all(
        isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in stops
    ):
        raise ValueError(f"it takes up to {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters")
    return stops


def _biases(value: Any) -> dict[int, float]:
    if not isinstance(value, dict) or len(value) > MAX_BIASES:
        raise ValueError(f"it must be an object with up to {MAX_BIASES} token ids")
    for token, bias in value.items():
        if not (token.isascii() and token.isdigit() and len(token) < 12):
            raise ValueError(f"{token[:60]!r} is not a token id")
        if type(bias) not in (int, float) or not -100 <= bias <= 100:
            raise ValueError(f"the bias of {token} must be a number from -100 to 100")
    return {int(token): float(bias) for token, bias in value.items()}


def _content(value: Any) -> str:
    if isinstance(value, str):
        return value
    if not isinstance(value, list) or not all(isinstance(part, dict) for part in value):
        raise ValueError("it must be a string or a list of parts")
    for part in value:
        if part.get("type") != "text":
            raise unsupported("messages", f"a content part of type {part.get('type')!r:.60} is")
        if not isinstance(part.get("text"), str):
            raise ValueError("each part needs a string in 'text'")
    return "\n".join(part["text"] for part in value)


class StreamOptions(_Object):
    NOTES = ("include_obfuscation",)

    include_usage: bool = False


class GenerationBody(Body):
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Annotated[int, Field(ge=1, le=128)] = 1
    stop: Annotated[list[str], pydantic.PlainValidator(_stops)] = []
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: Annotated[dict[int, float], pydantic.PlainValidator(_biases)] = {}
    # OpenAI lacks these three, and other open servers have them.
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    ignore_eos: bool = False

    @property
    def includes_usage(self) -> bool:
        return self.stream_options is not None and self.stream_options.include_usage


class CompletionBody(GenerationBody):
    LACKING = {"best_of": (1,), "suffix": ("",)}

    prompt: Annotated[list[Prompt], pydantic.PlainValidator(_prompts)]
    max_tokens: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    logprobs: TopLogprobs | None = None
    echo: bool = False

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if self.echo and self.logprobs is not None:
            raise unsupported("echo", "the prompt's log-probabilities ('echo' with 'logprobs') are")
        _check_count(len(self.prompt) * self.n, "prompt")
        return self


class ChatMessage(_Object):
    NOTES = ("annotations",)
    LACKING = {
        "tool_calls": ([],),
        **dict.fromkeys(("tool_call_id", "function_call", "audio", "refusal"), ()),
    }

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, pydantic.PlainValidator(_content)]
    name: str | None = None


class ChatBody(GenerationBody):
    LACKING = {
        **dict.fromkeys(("tools", "functions"), ([],)),
        **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "store": (False,),
        "reasoning_effort": ("none",),
        **dict.fromkeys(("audio", "prediction", "verbosity", "web_search_options"), ()),
        "moderation": (),
    }

    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_tokens: Annotated[int, Field(ge=1, lt=2**63)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1, lt=2**63)] | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "'top_logprobs' needs 'logprobs': true", "top_logprobs")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            message = "'max_tokens' and 'max_completion_tokens' differ; give only one"
            raise ApiError(400, message, "max_tokens")
        return self


class EmbeddingBody(Body):
    input: Annotated[list[Prompt], pydantic.PlainValidator(_prompts)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1, lt=2**31)] | None = None

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        _check_count(len(self.input), "input")
        return self


def unsupported(param: str, subject: str) -> ApiError:
    return ApiError(400, f"{subject} not supported by this server", param, "unsupported_parameter")


def _check_count(count: int, param: str) -> None:
    if count > MAX_SEQUENCES:
        message = f"the request has {count} sequences, and the most is {MAX_SEQUENCES}"
        raise ApiError(413, message, param)
