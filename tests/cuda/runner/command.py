"""The command line of `check`."""

import argparse
import signal
import sys
from pathlib import Path

from runner import manifest, report
from runner.parts import Part, all_parts, default_workers
from runner.running import SKIPPED, Result, run

# This package lies at the top of a bundle, and in tests/cuda/ of a checkout.
HOME = Path(__file__).resolve().parents[1]
INSTALL = "install"


def main(words: list[str]) -> int:
    bundled = (HOME / manifest.FILE_NAME).exists()
    root = HOME if bundled else HOME.parents[1]
    python = root / ".venv/bin/python"
    arguments = _parse(words, all_parts(root, python, 1), root / "build/report")
    parts = [
        part
        for part in all_parts(root, python, arguments.workers)
        if part.name in arguments.parts or not arguments.parts
    ]
    facts = report.describe_host()
    if bundled:
        facts["Bundle"] = manifest.Manifest.read(root).built
        command = [sys.executable, "-m", "runner.install", str(root)]
        parts.insert(0, Part(INSTALL, "the wheel, and what this host lacks", 180, command))
    # A part has a session of its own, so it ends with us only if we unwind.
    for each in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, lambda number, _: sys.exit(128 + number))
    return run_all(parts, root, arguments.out, facts)


def run_all(parts: list[Part], root: Path, out: Path, facts: dict[str, str]) -> int:
    out.mkdir(parents=True, exist_ok=True)
    log, page = out / "output.log", out / "report.md"
    log.write_text("")
    results: list[Result] = []

    def write_report() -> str:
        head = report.summary(facts, results, parts[len(results) :])
        page.write_text(head + report.details(results))
        return head

    for part in parts:
        # Before each part, so that a run that is killed leaves a report too.
        write_report()
        results.append(run(part, root, log))
        if part.name == INSTALL and results[-1].verdict != "PASSED":
            break
    print(f"\n{write_report()}\nThe report is {page}, and all output is in {log}.")
    if any(result.verdict == "FAILED" for result in results):
        return 1
    passed = [r for r in results if r.verdict == "PASSED" and r.part.name != INSTALL]
    return 0 if passed else SKIPPED


def _parse(words: list[str], parts: list[Part], out: Path) -> argparse.Namespace:
    listing = [f"  {part.name:14}{part.seconds:4} s  {part.about}" for part in parts]
    parser = argparse.ArgumentParser(
        prog="check",
        description="Runs the GPU tests, the most basic first, and then the benchmarks.\n"
        "It exits with 1 if a part failed, with 77 if all were skipped, and otherwise with 0.",
        epilog="\n".join(["parts, with their limits:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="run only these")
    parser.add_argument(
        "--out", type=Path, default=out, help="the folder for report.md and output.log"
    )
    parser.add_argument(
        "--workers", type=int, default=default_workers(), help="processes for the Python tests"
    )
    arguments = parser.parse_intermixed_args(words)
    names = [part.name for part in parts]
    if unknown := [name for name in arguments.parts if name not in names]:
        parser.error(f"there is no part '{unknown[0]}'; choose from {', '.join(names)}")
    if arguments.workers < 1:
        parser.error("--workers must be at least 1")
    return arguments
