"""Makes one vector of an input's hidden states, as the folder of sentence-transformers says."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tugline._base.errors import ConfigError
from tugline._server.hub.source import read_json

Floats = NDArray[np.float32]

MODULES_FILE = "modules.json"
# Each mode's name, its flag in older folders, and its function. They are joined in this order.
_MODES: dict[str, tuple[str, Callable[[Floats], Floats]]] = {
    "cls": ("cls_token", lambda states: states[0]),
    "max": ("max_tokens", lambda states: states.max(0)),
    "mean": ("mean_tokens", lambda states: states.mean(0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda s: s.sum(0) / len(s) ** 0.5),
    "weightedmean": (
        "weightedmean_tokens",
        lambda states: np.average(states, 0, np.arange(1, len(states) + 1, dtype=np.float32)),
    ),
    "lasttoken": ("lasttoken", lambda states: states[-1]),
}


class Pooling:
    """A folder without modules.json gets the mean over tokens, at unit length."""

    def __init__(self, folder: Path) -> None:
        modules = read_json(folder / MODULES_FILE, list)
        self._modes, self._normalizes = ["mean"], not modules
        settings = read_json(folder / "sentence_bert_config.json")
        self.max_length: int | None = settings.get("max_seq_length")
        self._lowers: bool = settings.get("do_lower_case", False)
        settings = read_json(folder / "config_sentence_transformers.json")
        self._prefix: str = settings.get("prompts", {}).get(settings.get("default_prompt_name"), "")
        for module in modules:
            kind = str(module.get("type")).rpartition(".")[2]
            if kind == "Pooling":
                self._read_modes(folder / module.get("path", "") / "config.json")
            elif kind == "Normalize":
                self._normalizes = True
            elif kind != "Transformer":
                raise ConfigError(
                    f"{folder / MODULES_FILE} has a {kind} module, and only Transformer, Pooling "
                    "and Normalize are served; export the whole model, and serve that"
                )

    def prepared(self, text: str) -> str:
        return (self._prefix + text).lower() if self._lowers else self._prefix + text

    def __call__(self, output: Floats, dimensions: int | None) -> Floats:
        """Takes `[tokens, width]`, or `[width]` from an export that does its own pooling."""
        if output.ndim == 1:
            return output[:dimensions]
        vector = np.concatenate([_MODES[mode][1](output) for mode in self._modes])[:dimensions]
        if self._normalizes:
            vector /= max(float(np.linalg.norm(vector)), 1e-12)
        return vector

    def _read_modes(self, path: Path) -> None:
        config = read_json(path)
        flagged = [mode for mode, (flag, _) in _MODES.items() if config.get(f"pooling_mode_{flag}")]
        named = config.get("pooling_mode") or flagged
        self._modes = [named] if isinstance(named, str) else named
        if not self._modes or not set(self._modes) <= _MODES.keys():
            raise ConfigError(f"{path} must choose among the pooling modes {', '.join(_MODES)}")
        if self._prefix and not config.get("include_prompt", True):
            raise ConfigError(f"{path} leaves the prompt out of the pooling, which is not served")
