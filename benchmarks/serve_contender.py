"""One contender of serve.py, in a process of its own. It takes a turn for each line of input."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

PEER = "llama.cpp"

# From the prompts, the number of new tokens and the peer's settings, to seconds and those tokens.
Generate = Callable[[list[list[int]], int, Any], tuple[float, list[list[int]]]]


def peer(path: Path, cores: int) -> Generate:
    from llama_peer import Peer, Settings

    model = Peer(path, cores)
    return lambda prompts, count, settings: model.generate(prompts, count, Settings(*settings))


def served(path: Path, cores: int, mp_degree: int) -> Generate:
    import tugline

    config = tugline.DistModelConfig()
    config.model_dir, config.mp_degree, config.threads = str(path), mp_degree, cores // mp_degree
    model = tugline.DistModel(config)
    model.init()

    def generate(prompts: list[list[int]], count: int, _: Any) -> tuple[float, list[list[int]]]:
        start = time.perf_counter()
        calls = [model.generate(prompt, count, end_token=[]) for prompt in prompts]
        tokens = [list(call) for call in calls]
        seconds = time.perf_counter() - start
        if any(call.cached_tokens for call in calls):
            sys.exit("a prompt was found in the prefix cache, which the peer does not have")
        return seconds, tokens

    return generate


def main(kind: str, path: Path, cores: int) -> None:
    """`kind` is the peer, or tugline's mp_degree."""
    generate = peer(path, cores) if kind == PEER else served(path, cores, int(kind))
    for line in sys.stdin:
        print(json.dumps(generate(*json.loads(line))), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
