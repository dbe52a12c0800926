"""Times generation beside llama.cpp, in turns, on the same cores and with weights of one width."""

import argparse
import json
import random
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import llama_cpp
from rich.console import Console
from rich.table import Table

import chat_model
import serve_contender
from bandwidth import Bandwidth
from chat_model import FORMATS, Cache
from contest import cpu_name
from llama_peer import Settings, all_settings
from serve_contender import PEER

# Until the last contender's threads have stopped spinning.
PAUSE_SECONDS = 0.05
TUNING_ROUNDS = 2
PROMPT = "The tugboat left the harbour at dawn, and its captain said that"
RANDOM = random.Random(0)


@dataclass(frozen=True)
class Work:
    name: str
    sequences: int
    prompt_tokens: int
    new_tokens: int

    @property
    def counted_tokens(self) -> int:
        return self.sequences * (self.prompt_tokens if self.new_tokens == 1 else self.new_tokens)

    def prompts(self) -> list[list[int]]:
        """They differ each time, so that no cache of prefixes can help."""
        ids = range(100, 40_000)
        return [RANDOM.choices(ids, k=self.prompt_tokens) for _ in range(self.sequences)]


ONE_SEQUENCE = Work("1 sequence", 1, 4, 48)
WORKS = [Work("prompt of 256", 1, 256, 1), ONE_SEQUENCE, Work("16 sequences", 16, 4, 32)]


@dataclass
class Contender:
    name: str
    path: Path
    process: subprocess.Popen[str]
    # Only the peer has any.
    settings: dict[Work, Settings] = field(default_factory=dict)
    rates: dict[Work, list[float]] = field(default_factory=dict)

    def generate(
        self, prompts: list[list[int]], count: int, settings: Settings | None
    ) -> tuple[float, list[list[int]]]:
        time.sleep(PAUSE_SECONDS)
        print(json.dumps([prompts, count, settings]), file=self.process.stdin, flush=True)
        if not self.process.stdout or not (line := self.process.stdout.readline()):
            sys.exit(f"{self.name} has died; its error is above")
        seconds, tokens = json.loads(line)
        return seconds, tokens

    def take_turn(self, work: Work, prompts: list[list[int]]) -> None:
        seconds, tokens = self.generate(prompts, work.new_tokens, self.settings.get(work))
        if [len(each) for each in tokens] != [work.new_tokens] * work.sequences:
            sys.exit(f"{self.name} has made the wrong number of tokens for {work.name}")
        self.rates.setdefault(work, []).append(work.counted_tokens / seconds)


def start(name: str, kind: str, path: Path, cores: int, stack: ExitStack) -> Contender:
    command = [sys.executable, serve_contender.__file__, kind, str(path), str(cores)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    stack.enter_context(process)
    stack.callback(process.kill)
    return Contender(name, path, process)


def fastest_settings(peer: Contender, work: Work) -> Settings:
    seconds: dict[Settings, list[float]] = {each: [] for each in all_settings(work.sequences)}
    for _ in range(TUNING_ROUNDS):
        for settings, times in seconds.items():
            times.append(peer.generate(work.prompts(), -(-work.new_tokens // 4), settings)[0])
    return min(seconds, key=lambda settings: min(seconds[settings]))


def tune(peer: Contender, cores: int) -> None:
    """The result is kept beside the peer's file, for this CPU and this version."""
    path = peer.path.with_suffix(".settings.json")
    known = json.loads(path.read_text()) if path.exists() else {}
    for work in WORKS:
        key = f"{cpu_name()}, {cores} cores, {llama_cpp.__version__}, {work}"
        if key not in known:
            print(f"tuning {peer.name} for {work.name}", file=sys.stderr)
            known[key] = fastest_settings(peer, work)
            path.write_text(json.dumps(known, indent=2))
        peer.settings[work] = Settings(*known[key])


def check_tokens(contenders: list[Contender]) -> None:
    prompt = chat_model.encode(PROMPT)
    answers = {each.name: each.generate([prompt], 32, Settings())[1] for each in contenders}
    if any(tokens != answers[contenders[0].name] for tokens in answers.values()):
        sys.exit(f"the contenders' tokens differ: {answers}")


def measure(form: str, arguments: argparse.Namespace, bandwidth: Bandwidth) -> list[Contender]:
    """The peer comes first, and each of the others is compared with the one before it."""
    cache, cores = Cache(arguments.cache), arguments.cores
    gguf, export = cache.gguf(FORMATS[form]), cache.export(form)
    with ExitStack() as stack:
        contenders = [
            start(f"{PEER} {FORMATS[form]}", PEER, gguf, cores, stack),
            start(f"tugline {form}", "1", export, cores, stack),
        ]
        if cores > 1 and not arguments.no_mp:
            contenders.append(start("  with mp_degree=2", "2", export, cores, stack))
        # Nothing is timed until all have loaded their weights.
        for each in contenders:
            each.generate(ONE_SEQUENCE.prompts(), 1, Settings())
        if form == "float32":
            check_tokens(contenders)
        tune(contenders[0], cores)
        for each in contenders:
            for work in WORKS:
                each.generate(work.prompts(), min(2, work.new_tokens), each.settings.get(work))
        for _ in range(arguments.rounds):
            bandwidth.take_turn()
            for work in WORKS:
                prompts = work.prompts()
                for each in contenders:
                    each.take_turn(work, prompts)
    return contenders


def cell(work: Work, contender: Contender, baseline: Contender | None) -> str:
    rate = f"{statistics.median(contender.rates[work]):.0f}"
    if not baseline:
        return f"{rate} ({contender.settings[work]})"
    pairs = zip(contender.rates[work], baseline.rates[work], strict=True)
    ratios = sorted(ours / theirs for ours, theirs in pairs)
    return f"{rate} = {statistics.median(ratios):.2f}x ({ratios[0]:.2f}-{ratios[-1]:.2f})"


def report(
    sections: list[list[Contender]], bandwidth: float, arguments: argparse.Namespace
) -> None:
    table = Table(
        *("tokens a second", *(work.name for work in WORKS), "MB", "of bandwidth"),
        title=f"{chat_model.NAME} on {arguments.cores} cores of {cpu_name()}",
        caption=f"Medians of {arguments.rounds} rounds; a multiple is of the row above. One "
        f"sequence reads its weights for each token, and memory gives {bandwidth / 1e9:.1f} GB/s. "
        f"llama-cpp-python {llama_cpp.__version__}, {llama_cpp.llama_print_system_info().decode()}",
    )
    for contenders in sections:
        for each, baseline in zip(contenders, [None, *contenders], strict=False):
            size = chat_model.weight_bytes(each.path)
            share = size * statistics.median(each.rates[ONE_SEQUENCE]) / bandwidth
            table.add_row(
                *(each.name, *(cell(work, each, baseline) for work in WORKS)),
                *(f"{size / 1e6:.0f}", f"{share:.0%}"),
                end_section=each is contenders[-1],
            )
    Console(width=140).print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    chat_model.add_arguments(parser)
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contender")
    parser.add_argument("--no-mp", action="store_true", help="leave out mp_degree=2")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    chat_model.keep_to_cores(parser, arguments.cores)

    bandwidth = Bandwidth(arguments.cores)
    sections = []
    for form in arguments.formats:
        print(f"measuring {form}", file=sys.stderr)
        sections.append(measure(form, arguments, bandwidth))
    report(sections, bandwidth.bytes_per_second, arguments)


if __name__ == "__main__":
    main()
