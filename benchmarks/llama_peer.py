"""llama.cpp, through its batch API. Only the time inside its `llama_decode` counts."""

import functools
import itertools
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp
import numpy as np
from numpy.typing import NDArray

# The most tokens of a batch, and of a sequence that is alone.
LENGTH = 512
# The most of each of several sequences.
SHARED_LENGTH = 256


class Settings(NamedTuple):
    """The defaults compute in float32 throughout."""

    flash_attention: bool = False
    f16_cache: bool = False
    unified_cache: bool = False

    def __str__(self) -> str:
        words = ["flash"] * self.flash_attention + ["unified"] * self.unified_cache
        return ", ".join([*words, "f16 KV" if self.f16_cache else "f32 KV"])


def all_settings(sequences: int) -> list[Settings]:
    both = [False, True]
    return [Settings(*each) for each in itertools.product(both, both, both[:sequences])]


@functools.cache
def start_llama_cpp() -> None:
    llama_cpp._logger.set_verbose(False)
    llama_cpp.llama_backend_init()


class Peer:
    """One GGUF file, which stays loaded until the process ends."""

    def __init__(self, path: Path, threads: int) -> None:
        start_llama_cpp()
        options = llama_cpp.llama_model_default_params()
        self._model: Any = llama_cpp.llama_model_load_from_file(bytes(path), options)
        if not self._model:
            sys.exit(f"llama.cpp could not load {path}")
        vocabulary: Any = llama_cpp.llama_model_get_vocab(self._model)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(vocabulary)
        self._batch = llama_cpp.llama_batch_init(LENGTH, 0, 1)
        self._threads = threads
        self._contexts: dict[tuple[int, Settings], Any] = {}
        self._seconds = 0.0

    def generate(
        self, prompts: list[list[int]], count: int, settings: Settings
    ) -> tuple[float, list[list[int]]]:
        """The seconds that `count` greedy tokens after each prompt take, and those tokens."""
        context = self._empty_context(len(prompts), settings)
        rows = [
            (sequence, position, token, position == len(prompt) - 1)
            for sequence, prompt in enumerate(prompts)
            for position, token in enumerate(prompt)
        ]
        steps = []
        self._seconds = 0.0
        for step in range(count):
            steps.append(self._decode(context, rows).argmax(1).tolist())
            rows = [(i, len(prompts[i]) + step, token, True) for i, token in enumerate(steps[-1])]
        return self._seconds, [list(tokens) for tokens in zip(*steps, strict=True)]

    def logits(self, ids: list[int], settings: Settings) -> NDArray[Any]:
        """They are valid until the next call."""
        rows = [(0, position, token, True) for position, token in enumerate(ids)]
        return self._decode(self._empty_context(1, settings), rows)

    def _decode(self, context: Any, rows: list[tuple[int, int, int, bool]]) -> NDArray[Any]:
        """A row is a sequence, a position, a token, and whether its logits are wanted."""
        batch: Any = self._batch
        assert len(rows) <= LENGTH
        batch.n_tokens = len(rows)
        for i, row in enumerate(rows):
            batch.seq_id[i][0], batch.pos[i], batch.token[i], batch.logits[i] = row
            batch.n_seq_id[i] = 1
        start = time.perf_counter()
        if status := llama_cpp.llama_decode(context, batch):
            sys.exit(f"llama_decode has failed with {status}")
        logits: Any = llama_cpp.llama_get_logits(context)
        self._seconds += time.perf_counter() - start
        return np.ctypeslib.as_array(logits, (sum(row[3] for row in rows), self._vocabulary))

    def _empty_context(self, sequences: int, settings: Settings) -> Any:
        # A new context's first batches take page faults, so it is kept, as a server would keep it.
        key = sequences, settings
        if key not in self._contexts:
            self._contexts[key] = self._new_context(*key)
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._contexts[key]), False)
        return self._contexts[key]

    def _new_context(self, sequences: int, settings: Settings) -> Any:
        options = llama_cpp.llama_context_default_params()
        options.n_seq_max, options.n_ctx = sequences, max(LENGTH, sequences * SHARED_LENGTH)
        options.n_batch = options.n_ubatch = LENGTH
        options.n_threads = options.n_threads_batch = self._threads
        options.flash_attn_type = int(settings.flash_attention)
        cache_type = llama_cpp.GGML_TYPE_F16 if settings.f16_cache else llama_cpp.GGML_TYPE_F32
        options.type_k = options.type_v = cache_type
        options.kv_unified = settings.unified_cache
        context = llama_cpp.llama_init_from_model(self._model, options)
        if not context:
            sys.exit(f"llama.cpp could not make a context with {settings}")
        return context
