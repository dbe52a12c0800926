"""`tugline.DistModel`."""

import copy
import secrets
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, Self

from tugline._base import checks
from tugline._base.errors import ConfigError
from tugline._base.native import core
from tugline._cluster.handles import JobLock, Node, closer_of
from tugline._serve.config import DistModelConfig, native_config
from tugline._serve.tensors import Array, DistModelTensor, from_native, to_native, token_ids
from tugline._train.options import MAX_SEED


class Tokens(Iterator[int]):
    """Streams the tokens of one sequence. Dropping the iterator cancels the generation."""

    def __init__(self, model: "DistModel", call: core.PendingCall) -> None:
        # This keeps the model open while its tokens are being read.
        self._model = model
        self._job_lock, self._call = model._job_lock, call

    def __next__(self) -> int:
        self._job_lock.check_process("model")
        if (token := self._call.next_token()) is None:
            raise StopIteration
        return token

    def close(self) -> None:
        """Cancels the generation. Any thread may call this."""
        if not self._job_lock.is_inherited:
            self._call.cancel()


class DistModel:
    """Serves an exported model in `pp_degree` stages, each of `mp_degree` tensor-parallel ranks.

    Any number of threads may call it at once. Their calls overlap, and wait with the GIL released.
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
        end_token: int | Sequence[int] | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        timeout: float | None = None,
    ) -> Tokens:
        """Starts one sequence, and streams its new tokens. It raises as `run` does.

        It decodes greedily, unless one of `temperature`, `top_k`, `top_p` and `seed` is
        given. Then it samples, and equal seeds give equal tokens.

        Args:
            prompt: Token ids: a list, or an array with one row.
            max_new_tokens: By default, as many as the model has room for.
            end_token: One or several. The sequence ends with it. By default they are the model's
                own, and with `[]` it never ends early.
            timeout: In seconds, for the whole sequence.
        """
        most = 0 if max_new_tokens is None else _count("max_new_tokens", max_new_tokens)
        end_tokens = None if end_token is None else token_ids("end_token", end_token)
        generation = {
            "prompt": token_ids("the prompt", prompt),
            "max_new_tokens": most,
            "end_tokens": end_tokens or [],
            "ignores_end_tokens": end_tokens == [],
            "sampling": _sampling(temperature, top_k, top_p, seed),
        }
        return Tokens(self, self._opened().generate(generation, _limit(timeout)))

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


def _count(keyword: str, value: object) -> int:
    return checks.whole_number(keyword, value, 1, 2**62)


def _sampling(temperature: object, top_k: object, top_p: object, seed: object) -> dict[str, Any]:
    if temperature == 0 or all(each is None for each in (temperature, top_k, top_p, seed)):
        return {"temperature": 0.0}
    seed = secrets.randbits(64) if seed is None else seed
    return {
        "temperature": 1.0 if temperature is None else checks.positive("temperature", temperature),
        "top_k": 0 if top_k is None else _count("top_k", top_k),
        "top_p": 1.0 if top_p is None else checks.positive("top_p", top_p),
        "seed": checks.whole_number("seed", seed, 0, MAX_SEED),
    }
