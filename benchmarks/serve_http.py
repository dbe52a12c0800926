"""Times the tokens that many clients stream from `tugline serve`."""

import argparse
import http.client
import itertools
import json
import os
import random
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table

import chat_model

START_SECONDS = 900
SILENCE_SECONDS = 120
KEY = secrets.token_hex()


@dataclass
class Answer:
    sent: float
    # When each chunk of text came. Tokens share one if they are ready at once, or one character.
    arrivals: list[float]
    usage: dict[str, Any]


def connect(port: int) -> closing[http.client.HTTPConnection]:
    return closing(http.client.HTTPConnection("127.0.0.1", port, timeout=SILENCE_SECONDS))


def is_ready(port: int) -> bool:
    with suppress(OSError), connect(port) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


@contextmanager
def server(model: str, flags: list[str]) -> Iterator[int]:
    """Gives the port, once the server is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "tugline", "serve", model, "--port", str(port), *flags]
    with subprocess.Popen(command, env=os.environ | {"TUGLINE_API_KEY": KEY}) as process:
        try:
            deadline = time.monotonic() + START_SECONDS
            while not is_ready(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit("the server has not started")
                time.sleep(0.2)
            yield port
        finally:
            process.kill()


def ask(connection: http.client.HTTPConnection, text: str, tokens: int) -> Answer:
    body = {
        "messages": [{"role": "user", "content": f"{text}\n\nExplain that."}],
        "max_tokens": tokens,
        "ignore_eos": True,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
    answer = Answer(time.perf_counter(), [], {})
    connection.request("POST", "/v1/chat/completions", json.dumps(body).encode(), headers)
    response = connection.getresponse()
    if response.status != 200:
        sys.exit(f"the server has answered {response.status}: {response.read().decode()}")
    for line in response:
        if not line.startswith(b"data: {"):
            continue
        now, chunk = time.perf_counter(), json.loads(line.removeprefix(b"data: "))
        if "error" in chunk:
            sys.exit(f"a stream has failed: {chunk['error']}")
        if any(choice["delta"].get("content") for choice in chunk["choices"]):
            answer.arrivals.append(now)
        answer.usage = chunk.get("usage") or answer.usage
    return answer


def run_client(port: int, words: list[str], seed: int, end: float) -> list[Answer]:
    """It sends its next request as soon as it has an answer."""
    choose, answers = random.Random(seed), list[Answer]()
    with connect(port) as connection:
        while not answers or time.perf_counter() < end:
            first = choose.randrange(len(words) - 100)
            text = " ".join(words[first : first + choose.randint(20, 60)])
            answers.append(ask(connection, text, choose.randint(32, 96)))
    return answers


def report(clients: list[list[Answer]], start: float, end: float, client_cpu: float) -> None:
    answers = [answer for client in clients for answer in client]
    # The load falls after `end`, as the clients finish.
    arrivals = [[when for when in answer.arrivals if when < end] for answer in answers]
    firsts, later = [client[0] for client in clients], [a for c in clients for a in c[1:]]
    rows = {
        "To the first token": [a.arrivals[0] - a.sent for a in later if a.arrivals],
        "The same, when all begin at once": [a.arrivals[0] - a.sent for a in firsts if a.arrivals],
        "Between tokens": [b - a for each in arrivals for a, b in itertools.pairwise(each)],
    }
    prompt, new = (
        np.mean([answer.usage[key] for answer in answers])
        for key in ("prompt_tokens", "completion_tokens")
    )
    per_chunk = new / np.mean([len(answer.arrivals) for answer in answers])
    rate = per_chunk * sum(map(len, arrivals)) / (end - start)
    table = Table(
        *("ms", "median", "99th percentile", "samples"),
        title=f"{len(clients)} streaming clients for {end - start:.0f} s",
        caption=f"{rate:.0f} new tokens a second, {per_chunk:.2f} in a chunk. A request has "
        f"{prompt:.0f} prompt tokens and {new:.0f} new ones on average. The clients took "
        f"{client_cpu:.1%} of a core.",
    )
    for name, seconds in rows.items():
        if seconds:
            figures = (f"{each * 1000:.0f}" for each in np.percentile(seconds, [50, 99]))
            table.add_row(name, *figures, str(len(seconds)))
    Console(width=120).print(table)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags, such as --quantize int8, go to `tugline serve`."
    )
    parser.add_argument("--model", default=chat_model.NAME)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--cores", type=int, default=2, help="the server and clients share them")
    arguments, flags = parser.parse_known_args()
    if arguments.clients < 1 or not arguments.seconds > 0:
        parser.error("--clients and --seconds must be positive")
    chat_model.keep_to_cores(parser, arguments.cores)

    words = chat_model.english().split()
    with server(arguments.model, flags) as port, ThreadPoolExecutor(arguments.clients) as pool:
        with connect(port) as connection:
            ask(connection, "Warm up.", 4)
        start, cpu_before = time.perf_counter(), time.process_time()
        end = start + arguments.seconds
        seeds = range(arguments.clients)
        clients = list(pool.map(lambda seed: run_client(port, words, seed, end), seeds))
        client_cpu = (time.process_time() - cpu_before) / (time.perf_counter() - start)
    report(clients, start, end, client_cpu)


if __name__ == "__main__":
    main()
