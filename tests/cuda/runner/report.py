"""The one report of a run: the host, each part's result, and the output worth reading."""

import os
import platform
import shutil
import subprocess
import time
from importlib.metadata import distributions

from runner.parts import Part
from runner.running import Result

PACKAGES = ("torch", "nvidia-nccl", "nvidia-cuda-runtime", "numpy", "transformers")
LINES_OF_A_FAILURE = 80


def describe_host() -> dict[str, str]:
    """It asks neither torch nor CUDA, which are slow to start and may be what fails."""
    versions = {
        f"{each.name} {each.version}"
        for each in distributions()
        if (each.name or "").partition("-cu1")[0] in PACKAGES
    }
    system = platform.freedesktop_os_release()["PRETTY_NAME"]
    return {
        "Date": time.strftime("%Y-%m-%d %H:%M %Z"),
        "Host": f"{platform.node()}, {system}, Linux {platform.release()}, "
        f"{len(os.sched_getaffinity(0))} cores",
        "GPUs": _gpus(),
        "Versions": ", ".join([f"Python {platform.python_version()}", *sorted(versions)]),
    }


def _gpus() -> str:
    if not shutil.which("nvidia-smi"):
        return "none that nvidia-smi could name, which is not on PATH"
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    answer = subprocess.run(["timeout", "30", *query], capture_output=True, text=True, check=False)
    named = "; ".join((answer.stdout + answer.stderr).strip().splitlines())
    return f"{named} (name, memory, driver)" if answer.returncode == 0 else f"unknown: {named}"


def summary(facts: dict[str, str], results: list[Result], waiting: list[Part]) -> str:
    return "\n".join(
        [
            "# GPU checks of tugline\n",
            *(f"- {name}: {value}" for name, value in facts.items()),
            "\n| Part | Result | Seconds | |\n|---|---|---|---|",
            *(f"| {r.part.name} | {r.verdict} | {r.seconds:.1f} | {r.cause} |" for r in results),
            *(f"| {part.name} | NOT FINISHED | | |" for part in waiting),
            "",
        ]
    )


def details(results: list[Result]) -> str:
    sections = []
    for result in results:
        lines = result.output.splitlines()
        if not result.part.is_benchmark:
            skips = [line for line in lines if "skipped" in line.lower()]
            lines = lines[-LINES_OF_A_FAILURE:] if result.verdict == "FAILED" else skips
        if lines:
            sections.append("\n".join([f"\n## {result.part.name}\n\n```", *lines, "```\n"]))
    return "".join(sections)
