"""One contender of serve.py, in a process of its own. It takes a turn for each line of input."""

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

MODELS = {"encode": "distilbert/distilbert-base-uncased", "generate": "distilbert/distilgpt2"}
NEW_TOKENS = 48

Array = NDArray[Any]
# From token ids to the last hidden state, or to each row's new tokens.
Answer = Callable[[Array], Array]


def load(job: str) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    kind: Any = transformers.AutoModel if job == "encode" else transformers.AutoModelForCausalLM
    return kind.from_pretrained(MODELS[job]).eval()


def eager(job: str, model: Any) -> Answer:
    @torch.inference_mode()
    def answer(array: Array) -> Array:
        ids = torch.from_numpy(array)
        if job == "encode":
            return np.asarray(model(input_ids=ids).last_hidden_state.numpy())
        tokens = model.generate(ids, max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=None)
        return np.asarray(tokens[:, ids.shape[1] :].numpy())

    return answer


def onnx_runtime(job: str, folder: Path, threads: int) -> Answer:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    names = [each.name for each in session.get_inputs()]

    def generate(ids: Array) -> Array:
        shapes = [each.shape for each in session.get_inputs()[1:]]
        cache = [np.empty((1, heads, 0, width), np.float32) for _, heads, _, width in shapes]
        tokens = []
        for _ in range(NEW_TOKENS):
            logits, *cache = session.run(None, dict(zip(names, [ids, *cache], strict=True)))
            ids = logits.argmax(-1)
            tokens.append(ids)
        return np.concatenate(tokens, 1)

    return generate if job == "generate" else lambda ids: session.run(None, {names[0]: ids})[0]


def served(job: str, folder: Path, layout: str, threads: int) -> Answer:
    import tugline

    config = tugline.DistModelConfig()
    config.model_dir, config.threads = str(folder / "tugline"), threads
    config.pp_degree, config.mp_degree = map(int, layout.split("x"))
    model = tugline.DistModel(config)
    model.init()
    if job == "generate":
        return lambda ids: np.array([[*model.generate(ids[0].tolist(), NEW_TOKENS, end_token=[])]])
    return lambda ids: model.run([tugline.DistModelTensor(ids, "input_ids")])[0].as_ndarray()


def take_turn(job: str, answer: Answer, pool: ThreadPoolExecutor, ids: Array, clients: int) -> Any:
    """Requests or tokens a second, and one answer."""

    def finish(_: int) -> tuple[float, Array]:
        result = answer(ids)
        return time.perf_counter(), result

    # Where requests overlap, the clock runs only while the pipeline is full.
    filling = clients if job == "encode" and clients > 1 else 0
    counted = 2 if job == "encode" else clients
    start = time.perf_counter()
    ends, results = zip(*pool.map(finish, range(filling + max(counted, clients))), strict=True)
    times = sorted([start, *ends])
    amount = counted if job == "encode" else sum(result.size for result in results)
    return amount / (times[filling + counted] - times[filling]), results[-1]


def main(job: str, kind: str, folder: Path) -> None:
    model = load(job) if kind == "eager" else None

    def use_threads(count: int) -> None:
        # A thread's first query applies torch's default, which must not come later.
        torch.get_num_threads()
        torch.set_num_threads(count)

    @functools.cache
    def build(threads: int) -> Answer:
        if kind == "eager":
            return eager(job, model)
        if kind == "onnx":
            return onnx_runtime(job, folder, threads)
        return served(job, folder, kind, threads)

    @functools.cache
    def pool(threads: int, clients: int) -> ThreadPoolExecutor:
        start = functools.partial(use_threads, threads) if kind == "eager" else None
        return ThreadPoolExecutor(clients, initializer=start)

    for line in sys.stdin:
        threads, clients, rows, path = json.loads(line)
        ids = np.tile(np.load(folder / "request.npy"), (rows, 1))
        rate, result = take_turn(job, build(threads), pool(threads, clients), ids, clients)
        if path:
            np.save(path, result)
        print(rate, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
