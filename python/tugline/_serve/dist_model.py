"""`tugline.DistModel`."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, Self

import numpy as np
from torch import Tensor

from tugline._base import checks
from tugline._base.errors import ConfigError
from tugline._base.native import core
from tugline._cluster.handles import JobLock, Node, closer_of
from tugline._serve.config import DistModelConfig, native_config
from tugline._serve.generation import MAX_LOGPROBS, count, penalties, randomness
from tugline._serve.tensors import Array, DistModelTensor, from_native, to_native, token_ids


class Tokens(Iterator[int]):
    """Streams the tokens of one sequence. Dropping the iterator cancels the generation."""

    def __init__(self, model: "DistModel", call: core.PendingCall) -> None:
        # This keeps the model open while its tokens are being read.
        self._model = model
        self._job_lock, self._call = model._job_lock, call
        # For each token so far, its log-probability, and the likeliest tokens with theirs.
        self.logprobs: list[tuple[float, list[tuple[int, float]]]] = []

    def __next__(self) -> int:
        self._job_lock.check_process("model")
        if (token := self._call.next_token()) is None:
            raise StopIteration
        if found := self._call.logprobs():
            likeliest = zip(found["top_tokens"], found["top_logprobs"], strict=True)
            self.logprobs.append((found["logprob"], list(likeliest)))
        return token

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's tokens came from the prefix cache, once a token has come."""
        return self._call.cached_tokens()

    def close(self) -> None:
        """Cancels the generation. Any thread may call this."""
        if not self._job_lock.is_inherited:
            self._call.cancel()


class DistModel:
    """Serves an exported model in `pp_degree` stages, each of `mp_degree` tensor-parallel ranks.

    Any number of threads may call it at once. Their calls are batched, and wait without the GIL.
    """

    __module__ = "tugline"

    def __init__(self, config: DistModelConfig) -> None:
        if not isinstance(config, DistModelConfig):
            raise ConfigError(f"config must be a DistModelConfig, not a {type(config).__name__}")
        self._config = copy.copy(config)
        self._core: core.DistModel | None = None
        self._job_lock = JobLock()

    def init(self) -> Literal[True]:
        """Starts or joins the other ranks, and returns when all have their weights.

        Raises:
            ConfigError: The configuration or the model cannot be used.
            NodeError: A rank did not start or join.
        """
        with self._job_lock:
            if self._core is None:
                # The model has held no resources yet, so a forked child may open it.
                self._job_lock.is_inherited = False
                self._core = core.DistModel(native_config(self._config))
                closer_of(self, self._core, self._job_lock)
            self._opened().init()
        return True

    @property
    def nodes(self) -> list[Node]:
        """The processes in rank order, each with `rank`, `host` and `pid`. Only rank 0 has them."""
        return [Node(rank, *node) for rank, node in enumerate(self._opened().nodes())]

    def run(
        self, inputs: Iterable[DistModelTensor], *, timeout: float | None = None
    ) -> list[DistModelTensor]:
        """Takes the inputs by name, in any order, and returns copies of the outputs.

        Raises:
            ConfigError: An input is not what the model takes.
            OpError: A kernel failed. Other calls are not affected.
            TimeoutError: `timeout` seconds have passed, including the time in the queue.
            NodeError: A rank is lost. Only `close` can follow.
        """
        if not isinstance(inputs, Iterable):
            raise ConfigError(f"run takes a list of DistModelTensors, not {inputs!r:.60}")
        outputs = self._opened().run([to_native(each) for each in inputs], _limit(timeout))
        return [from_native(*output) for output in outputs]

    def generate(
        self,
        prompt: Sequence[int] | Array | DistModelTensor,
        max_new_tokens: int | None = None,
        *,
        inputs: Iterable[DistModelTensor] | None = None,
        end_token: int | Sequence[int] | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        repetition_penalty: float | None = None,
        logit_bias: Mapping[int, float] | None = None,
        logprobs: int | None = None,
        generated: Sequence[int] = (),
        timeout: float | None = None,
    ) -> Tokens:
        """Starts one sequence, and streams its new tokens. It raises as `run` does.

        It decodes greedily, unless one of `temperature`, `top_k`, `top_p` and `seed` is
        given. Then it samples, and equal seeds give equal tokens.

        Args:
            prompt: Token ids: a list, or an array with one row. For an encoder-decoder model it
                is the encoder's first input, unless `inputs` are given.
            max_new_tokens: By default, as many as the model has room for.
            inputs: The encoder's inputs, or those that the model takes besides its tokens.
            end_token: One or several. The sequence ends with it. By default they are the model's
                own, and with `[]` it never ends early.
            logit_bias: What is added to the logit of each of those tokens.
            logprobs: Fills `Tokens.logprobs`, each with so many of the likeliest tokens.
            generated: The new tokens of an earlier call, after which this one goes on.
            timeout: In seconds, for the whole sequence.
        """
        if not isinstance(inputs, Iterable | None):
            raise ConfigError(f"inputs must be a list of DistModelTensors, not {inputs!r:.60}")
        tensors = list(inputs or ())
        if _is_features(prompt):
            is_labelled = isinstance(prompt, DistModelTensor)
            tensors.append(prompt if is_labelled else DistModelTensor(prompt, copy=False))  # type: ignore[arg-type]
            prompt = []
        most = 0 if max_new_tokens is None else count("max_new_tokens", max_new_tokens)
        end_tokens = None if end_token is None else token_ids("end_token", end_token)
        sampling = randomness(temperature, top_k, top_p, seed)
        sampling |= penalties(presence_penalty, frequency_penalty, repetition_penalty, logit_bias)
        if logprobs is not None:
            sampling["logprobs"] = checks.whole_number("logprobs", logprobs, 0, MAX_LOGPROBS)
        generation = {
            "prompt": token_ids("the prompt", prompt),
            "max_new_tokens": most,
            "end_tokens": end_tokens or [],
            "ignores_end_tokens": end_tokens == [],
            "sampling": sampling,
            "generated": token_ids("generated", generated),
        }
        native = [to_native(each) for each in tensors]
        return Tokens(self, self._opened().generate(generation, native, _limit(timeout)))

    @property
    def stats(self) -> dict[str, int]:
        """The scheduler's counts and limits, on rank 0. Raises NodeError once a rank is lost."""
        return self._opened().stats()

    @property
    def end_tokens(self) -> list[int]:
        """The tokens with which the model ends a sequence. Only rank 0 has them."""
        return self._opened().end_tokens()

    def close(self) -> None:
        """Stops the ranks. Runs in flight complete, and all other calls fail.

        With `trainer_endpoints`, it waits until every rank has closed. Later calls do nothing.
        """
        with self._job_lock:
            if self._core is not None:
                self._core.close()

    def __enter__(self) -> Self:
        self.init()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _opened(self) -> core.DistModel:
        if self._core is None:
            raise ConfigError("call init first")
        self._job_lock.check_process("model")
        return self._core


def _limit(timeout: object) -> float | None:
    return None if timeout is None else checks.seconds("timeout", timeout)


def _is_features(prompt: object) -> bool:
    if isinstance(prompt, np.ndarray | Tensor) and prompt.ndim > 1:
        prompt = DistModelTensor(prompt, copy=False)
    return isinstance(prompt, DistModelTensor) and prompt.as_tensor().is_floating_point()
