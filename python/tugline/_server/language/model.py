"""What the routes know of the served model."""

import time
from pathlib import Path
from typing import Any

from tugline._base.errors import ConfigError
from tugline._base.native import core
from tugline._serve.export.lengths import longest_sequence
from tugline._server.hub.source import read_json
from tugline._server.language.pooling import MODULES_FILE, Pooling
from tugline._server.language.requests import Prompt
from tugline._server.language.tokenizer import Tokenizer, checked_length
from tugline._server.options import Options
from tugline._server.responses import ApiError

# For a model whose files name no length.
_DEFAULT_MAX_LENGTH = 8192
_HIDDEN_STATE = "last_hidden_state"


class LanguageModel:
    """It generates text or, if it has `pooling`, embeds it."""

    def __init__(
        self, options: Options, export: Path, folders: list[Path], tokenizer: Tokenizer
    ) -> None:
        """`folders` may have its configuration files. The first that has one counts."""
        self.name, self.created = options.name or options.model, int(time.time())
        self.tokenizer, self._chosen_length = tokenizer, options.max_length
        exported = _read_export(export)
        self.inputs: list[dict[str, Any]] = exported["inputs"]
        outputs = {output["name"]: output for output in exported["outputs"]}
        self.is_encoder_decoder = bool(exported.get("encoder"))
        self._start_tokens = len(exported.get("start_tokens", ()))

        def folder_with(name: str) -> Path:
            return next((each for each in folders if (each / name).exists()), folders[0])

        self.pooling: Pooling | None = None
        self.vocabulary_size = tokenizer.size
        if options.embeddings or (_HIDDEN_STATE in outputs and "logits" not in outputs):
            self.pooling = Pooling(folder_with(MODULES_FILE))
            self.output = _HIDDEN_STATE if _HIDDEN_STATE in outputs else next(iter(outputs))
            if self.output == "logits":
                raise ConfigError(f"{export} gives logits, and no {_HIDDEN_STATE} to embed with")
        elif sizes := outputs.get("logits", next(iter(outputs.values())))["sizes"]:
            self.vocabulary_size = sizes[-1].get("fixed") or tokenizer.size
        self._longest_input = longest_sequence(exported.get("encoder") or exported)
        config = read_json(folder_with("config.json") / "config.json")
        config = config.get("text_config") or config
        self._trained_length = config.get("max_position_embeddings") or config.get("n_positions")

        file = "generation_config.json"
        listed = read_json(folder_with(file) / file).get("eos_token_id")
        ends: list[Any] = [*exported["end_tokens"], tokenizer.end_token]
        ends += listed if isinstance(listed, list) else [listed]
        self.end_tokens = sorted({each for each in ends if each in range(self.vocabulary_size)})

    def limit_length(self, longest_cached: int) -> None:
        """Takes the limit of the open model and its KV cache, or 0 if they have none."""
        limit = self._longest_input if self.pooling else longest_cached
        if self._chosen_length and limit and self._chosen_length > limit:
            raise ConfigError(
                f"--max-length is {self._chosen_length}, and the model and its KV cache "
                f"(--kv-cache-mb) have room for {limit} tokens"
            )
        # A rotary model runs at any length, but gives nonsense beyond the one it was trained for.
        lengths = [self._trained_length, self.tokenizer.max_length]
        if self.pooling:
            lengths = [self.pooling.max_length, min(filter(None, lengths), default=None)]
        usual = next(filter(None, lengths), _DEFAULT_MAX_LENGTH)
        self.max_length: int = self._chosen_length or min(limit or usual, usual)

    @property
    def max_prompt(self) -> int:
        if self.pooling or self.is_encoder_decoder:
            return min(self.max_length, self._longest_input or self.max_length)
        return self.max_length - 1

    def room_after(self, prompt: list[int]) -> int:
        return self.max_length - (self._start_tokens if self.is_encoder_decoder else len(prompt))

    def encode(self, prompt: Prompt, param: str) -> list[int]:
        if isinstance(prompt, str):
            text = self.pooling.prepared(prompt) if self.pooling else prompt
            return self.checked(self.tokenizer.encode(text, self.max_prompt, param), param)
        return self.checked(checked_length(prompt, self.max_prompt, param), param)

    def checked(self, tokens: list[int], param: str) -> list[int]:
        if not tokens:
            raise ApiError(400, f"'{param}' has no tokens", param)
        if min(tokens) < 0 or max(tokens) >= self.vocabulary_size:
            message = f"'{param}' has a token id that is not from 0 to {self.vocabulary_size - 1}"
            raise ApiError(400, message, param)
        return tokens


def _read_export(folder: Path) -> dict[str, Any]:
    path = folder / core.EXPORT_FILE_NAME
    try:
        exported = core.from_export_file(path.read_bytes())
    except (OSError, ConfigError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    first = (exported.get("encoder") or exported)["inputs"][0]
    if "input_ids" not in (each["name"] for each in exported["inputs"]) and (
        len(first["sizes"]) != 2 or first["dtype"] not in ("int64", "int32")
    ):
        raise ConfigError(f"{folder} is no model of text: its input {first['name']!r} is not ids")
    return exported
