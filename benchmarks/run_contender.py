"""One contender of run.py, in a process of its own. It takes a turn for each line of input."""

import functools
import json
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

MODEL = "distilbert/distilbert-base-uncased"

Array = NDArray[Any]
# From token ids to the last hidden state.
Answer = Callable[[Array], Array]


def load() -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model: Any = transformers.AutoModel.from_pretrained(MODEL)
    return model.eval()


def eager(model: Any) -> Answer:
    @torch.inference_mode()
    def answer(array: Array) -> Array:
        return np.asarray(model(input_ids=torch.from_numpy(array)).last_hidden_state.numpy())

    return answer


def onnx_runtime(folder: Path, threads: int) -> Answer:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    name = session.get_inputs()[0].name
    return lambda ids: session.run(None, {name: ids})[0]


def served(folder: Path, layout: str, threads: int) -> Answer:
    import tugline

    config = tugline.DistModelConfig()
    config.model_dir, config.threads = str(folder / "tugline"), threads
    config.pp_degree, config.mp_degree = map(int, layout.split("x"))
    model = tugline.DistModel(config)
    model.init()
    return lambda ids: model.run([tugline.DistModelTensor(ids, "input_ids")])[0].as_ndarray()


def take_turn(
    answer: Answer, pool: ThreadPoolExecutor, ids: Array, clients: int, calls: int
) -> Any:
    """Calls a second, and one answer."""

    def finish(_: int) -> tuple[float, Array]:
        result = answer(ids)
        return time.perf_counter(), result

    # Where requests overlap, the clock runs only while the pipeline is full.
    filling = clients if clients > 1 else 0
    start = time.perf_counter()
    ends, results = zip(*pool.map(finish, range(filling + max(calls, clients))), strict=True)
    times = sorted([start, *ends])
    return calls / (times[filling + calls] - times[filling]), results[-1]


def main(kind: str, folder: Path) -> None:
    model = load() if kind == "eager" else None

    def use_threads(count: int) -> None:
        # A thread's first query applies torch's default, which must not come later.
        torch.get_num_threads()
        torch.set_num_threads(count)

    @functools.cache
    def build(threads: int) -> Answer:
        if kind == "eager":
            return eager(model)
        if kind == "onnx":
            return onnx_runtime(folder, threads)
        return served(folder, kind, threads)

    @functools.cache
    def pool(threads: int, clients: int) -> ThreadPoolExecutor:
        start = functools.partial(use_threads, threads) if kind == "eager" else None
        return ThreadPoolExecutor(clients, initializer=start)

    for line in sys.stdin:
        threads, clients, batch, requests, path = json.loads(line)
        ids = np.tile(np.load(folder / "request.npy"), (batch, 1))
        rate, result = take_turn(
            build(threads), pool(threads, clients), ids, clients, requests // batch
        )
        if path:
            np.save(path, result)
        print(rate * batch, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
