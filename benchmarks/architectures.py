"""Trains a tiny model of each architecture on two stages, beside plain PyTorch.

The exit status is 1 if any result is wrong, or if under 95% of those that train there match.
"""

import argparse
import gc
import logging
import os
import sys
import warnings
from fnmatch import fnmatch
from pathlib import Path

# A few default configurations would otherwise ask the Hub for a file.
os.environ["HF_HUB_OFFLINE"] = "1"

import torch
import transformers

import architectures_report as report
from architectures_catalog import catalog
from architectures_runner import results
from architectures_trial import Outcome, trial


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="patterns, such as llama, 'qwen*' or 'timm/*'; by default all")
    add("--workers", type=int, default=1, help="models that train at once, on two processes each")
    add("--limit", type=float, default=300, metavar="SECONDS", help="time limit for each model")
    add("--results", type=Path, help="a JSON-lines file to add to; what it holds is not run again")
    add("--failures", action="store_true", help="run again what failed in that file")
    parsed = parser.parse_args()
    if parsed.failures and not parsed.results:
        parser.error("--failures needs --results")
    if parsed.workers < 1:
        parser.error("--workers must be at least 1")
    for pattern in parsed.names:
        if not any(is_named(each.name, pattern) for each in catalog()):
            parser.error(f"no architecture is named {pattern!r}")
    return parsed


def is_named(name: str, pattern: str) -> bool:
    return fnmatch(name, pattern) or fnmatch(name.partition("/")[2], pattern)


def warm_up() -> None:
    """Imports all that a first step imports, so that each child inherits it."""
    list(trial(next(each for each in catalog() if each.name == "causal/llama")))
    # A child's collections would otherwise copy every page of these objects.
    gc.collect()
    gc.freeze()


def main() -> None:
    options = arguments()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    torch.set_num_threads(1)
    patterns = options.names or ["*"]
    chosen = [each for each in catalog() if any(is_named(each.name, p) for p in patterns)]
    known = report.read(options.results) if options.results else {}
    kept = (*report.PASSES, Outcome.NOT_PLAIN) if options.failures else tuple(Outcome)
    waiting = [e for e in chosen if e.name not in known or known[e.name].outcome not in kept]
    if len(waiting) > 1:
        warm_up()
    for count, result in enumerate(results(waiting, options.workers, options.limit), 1):
        known[result.name] = result
        if options.results:
            report.append(options.results, result)
        line = f"{count}/{len(waiting)} {result.name}: {result.outcome} ({result.cpu_seconds} s)"
        print(line, report.first_line(result.detail), file=sys.stderr)
    final = [known[each.name] for each in chosen]
    print(report.summary(final))
    sys.exit(not report.holds(final))


if __name__ == "__main__":
    main()
