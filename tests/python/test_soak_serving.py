"""`tugline serve` under load gives no wrong token, and does not grow.

`./dev soak` runs it for ten minutes, or for TUGLINE_SOAK_SECONDS, and prints the figures.
"""

import json
import os
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
import torch

import tugline
from footprints import footprint
from http_servers import Server, make_llama, make_tokenizer, until

IS_FULL = bool(os.environ.get("TUGLINE_SOAK"))
SECONDS = float(os.environ.get("TUGLINE_SOAK_SECONDS", 600 if IS_FULL else 3))
CLIENTS = 32
REQUESTS, KILLS = max(int(SECONDS / 2), 24), 5 if IS_FULL else 1
# The allocators' noise. A short run has too little time to warm up.
SLACK_KIB = 4096 if SECONDS >= 120 else 32768
COMPLETIONS = "/v1/completions"

pytestmark = pytest.mark.timeout(SECONDS + 300)


def some_tokens(choose, least, most):
    return choose.choices(range(3, 280), k=choose.randint(least, most))


def make_requests():
    """Most begin with one of a few prefixes. A sampled token shows small errors sooner."""
    choose = random.Random(0)
    prefixes = [[], *(some_tokens(choose, 20, 90) for _ in range(4))]
    return [
        {
            "prompt": choose.choice(prefixes) + some_tokens(choose, 1, 70),
            "max_tokens": choose.randint(1, 80),
            "temperature": choose.choice([0, 1]),
            "frequency_penalty": choose.choice([0, 0.5]),
            "seed": seed,
            "logprobs": 0,
        }
        for seed in range(REQUESTS)
    ]


def ask(server, request, stream=False, most_chunks=None):
    """The text, and each token with its log-probability. It hangs up after `most_chunks`."""
    text, tokens = "", []
    with closing(server.send(COMPLETIONS, request | {"stream": stream})) as connection:
        response = connection.getresponse()
        assert response.status == 200, response.read()
        with response:
            bodies = (line[6:] for line in response if line.startswith(b"data: {"))
            for count, body in enumerate(bodies if stream else [response.read()], 1):
                assert b'"choices"' in body, body
                (choice,) = json.loads(body)["choices"]
                text += choice["text"]
                if logprobs := choice["logprobs"]:
                    tokens += zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True)
                if count == most_chunks:
                    break
    return text, tokens


class Load:
    def __init__(self, server):
        self.counts = Counter()
        self._server = server
        self._cases = [(request, ask(server, request)) for request in make_requests()]
        assert sum(len(tokens) for _, (_, tokens) in self._cases) > 10 * REQUESTS
        self._choosers = [random.Random(seed) for seed in range(CLIENTS)]

    @contextmanager
    def running(self):
        """Afterwards no sequence is open, and none holds a part of the cache."""
        stop = threading.Event()
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(self._run_client, choose, stop) for choose in self._choosers]
            try:
                yield
            finally:
                stop.set()
            for client in clients:
                self.counts += client.result()
        until(lambda: self._server.open_sequences() == 0, timeout=30)
        until(lambda: self._server.metric("kv_cache_tokens_used") == 0, timeout=30)

    def run_for(self, seconds):
        with self.running():
            time.sleep(seconds)

    def run_with_kills(self, seconds, kills):
        with self.running():
            for _ in range(kills):
                time.sleep(seconds / kills / 2)
                self._kill_rank()
                time.sleep(seconds / kills / 2)

    def _kill_rank(self):
        server, restarts = self._server, self.counts["kills"] + 1
        until(lambda: server.metric("sequences_running") > 0)
        (rank,) = server.children()
        rank.kill()
        until(lambda: server.metric("restarts_total") == restarts)
        self.counts["kills"] = restarts

    def _run_client(self, choose, stop):
        counts = Counter()
        while not stop.is_set():
            request, (text, tokens) = choose.choice(self._cases)
            draw = choose.random()
            if draw < 0.1:
                # It would take the whole cache. Its new prompt also pushes others out of the cache.
                fields = {"prompt": some_tokens(choose, 1, 99), "max_tokens": 900}
                fields |= {"ignore_eos": True, "stream": draw < 0.05}
                with closing(self._server.send(COMPLETIONS, fields)):
                    time.sleep(choose.random() / 20)
                counts["hang-ups"] += 1
            elif draw < 0.25:
                begun, some = ask(self._server, request, True, choose.randint(1, 5))
                assert (begun, some) == (text[: len(begun)], tokens[: len(some)]), request
                counts.update({"hang-ups": 1, "tokens": len(some)})
            else:
                assert ask(self._server, request, stream=draw < 0.8) == (text, tokens), request
                counts.update({"answers": 1, "tokens": len(tokens)})
        return counts


def test_clients_that_hang_up_and_ranks_that_die(tmp_path):
    tokenizer = make_tokenizer()
    # The cache then holds 1,024 tokens, which is too few for all clients.
    model = make_llama(tokenizer, head_dim=64)
    tugline.export(model, {"input_ids": torch.tensor([[3, 4, 5]])}, tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    flags = "--pp", 2, "--kv-cache-mb", 1, "--max-batch-tokens", 64
    # The tests' own sitecustomize would let far more garbage gather than a user's Python does.
    with Server(tmp_path, tmp_path / "model", *flags, PYTHONPATH="") as server:
        load, pid = Load(server), server.process.pid
        load.run_with_kills(0.2 * SECONDS, KILLS // 2 + 1)
        before_restarts = footprint(pid)
        if KILLS > 1:
            load.run_with_kills(0.2 * SECONDS, KILLS // 2)
        load.run_for(0.1 * SECONDS)
        (rank,) = server.children()
        before = [footprint(pid), footprint(rank.pid)]
        load.run_for(0.5 * SECONDS)
        after = [footprint(pid), footprint(rank.pid)]
        since_restart = {n: server.metric(f"{n}_total") for n in ("cached_tokens", "preemptions")}
        assert "Traceback" not in server.log

    print(f"\n{SECONDS:.0f} s: {dict(load.counts)}; since the last restart: {since_restart}")
    print(f"rank 0, {KILLS // 2} restarts earlier: {before_restarts}")
    for rank, (then, now) in enumerate(zip(before, after, strict=True)):
        print(f"rank {rank}: {then} -> {now}")
    assert since_restart["cached_tokens"] > 0
    assert since_restart["preemptions"] > 0 or not IS_FULL
    assert all(load.counts[name] for name in ("answers", "hang-ups", "kills"))
    for then, now in zip(before, after, strict=True):
        assert now.kibibytes <= then.kibibytes + SLACK_KIB
        assert now.descriptors <= then.descriptors + 2
    assert before[0].kibibytes <= before_restarts.kibibytes + SLACK_KIB
    assert before[0].descriptors <= before_restarts.descriptors + 2
