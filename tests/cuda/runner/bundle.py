"""Builds bundle/, which installs tugline and runs the GPU checks on a host without a network."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import time
import tomllib
from pathlib import Path

from runner import interpreters
from runner.interpreters import Environment
from runner.manifest import Manifest

ROOT = Path(__file__).resolve().parents[3]
LARGEST_MIB = 50
# The host must have these, which are too large for a bundle.
EXPECTED = ["torch", "numpy", "pyarrow"]
FOR_THE_TESTS = ["psutil", "pytest", "pytest-timeout", "pytest-xdist"]
# Where each goes in the bundle.
SOURCES = {
    "tests/cuda/runner": "runner",
    "tests/python": "tests/python",
    "benchmarks": "benchmarks",
}


def carried_requirements() -> list[str]:
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]
    runtime = [need for need in groups["runtime"] if _name(need) not in EXPECTED]
    tests = [n for n in groups["dev"] if isinstance(n, str) and _name(n) in FOR_THE_TESTS]
    return runtime + tests


def _name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0]


def build_folder(torch: str, python: str) -> Path:
    """Beside build/, so that the two share the compiler's cache if they share the interpreter."""
    return ROOT / f"build-bundle-{interpreters.release(torch)}-{python}"


def build_native(environment: Environment, build: Path, bundle: Path) -> None:
    settings = {
        "build-dir": build,
        "build.targets": "product;gpu_programs",
        "cmake.define.TUGLINE_CUDA": "ON",
        "cmake.define.TUGLINE_TESTS": "ON",
        "cmake.define.TUGLINE_STRICT": "ON",
        "cmake.define.CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
        # CUDAARCHS is then read anew for each bundle.
        "cmake.args": "-UCMAKE_CUDA_ARCHITECTURES",
    }
    defaults = {"CXX": "c++", "CMAKE_BUILD_PARALLEL_LEVEL": str(len(os.sched_getaffinity(0)))}
    subprocess.run(
        [
            *(str(environment.executable), "-m", "pip", "wheel", "--quiet", "--no-deps"),
            *("--no-build-isolation", "--wheel-dir", str(bundle / "wheels"), str(ROOT)),
            *(f"--config-settings={name}={value}" for name, value in settings.items()),
        ],
        env=defaults | dict(os.environ) | {"CCACHE_BASEDIR": str(ROOT)},
        check=True,
    )
    component = ["--component", "gpu_programs", "--strip", "--prefix", str(bundle / "build")]
    subprocess.run(["cmake", "--install", build, *component], stdout=subprocess.DEVNULL, check=True)


def add_wheels(environment: Environment, needs: list[str], build: Path, bundle: Path) -> None:
    kept, stamp = build / "wheels", build / "wheels.txt"
    if not (stamp.exists() and stamp.read_text() == str(needs)):
        shutil.rmtree(kept, ignore_errors=True)
        download = ["-m", "pip", "download", "--quiet", "--only-binary=:all:", "--dest", str(kept)]
        subprocess.run([environment.executable, *download, *needs], check=True)
        stamp.write_text(str(needs))
    shutil.copytree(kept, bundle / "wheels", dirs_exist_ok=True)


def add_sources(bundle: Path) -> None:
    for source, place in SOURCES.items():
        shutil.copytree(ROOT / source, bundle / place, ignore=shutil.ignore_patterns("__pycache__"))
    # pytest's settings are in pyproject.toml.
    for file in ("tests/cuda/check", "pyproject.toml", "LICENSE"):
        shutil.copy(ROOT / file, bundle)


def origin() -> str:
    when = time.strftime("built %Y-%m-%d %H:%M:%S %Z")
    if not (ROOT / ".git").exists():
        return when
    describe = ["git", "describe", "--always", "--dirty"]
    return f"{when} from {subprocess.check_output(describe, cwd=ROOT, text=True).strip()}"


def build_bundle(torch: str, python: str) -> None:
    interpreter: str | Path = python
    if version := re.fullmatch(r"(3\.\d+)(\.\d+)?", python):
        interpreter = interpreters.make(build_folder(torch, version[1]) / "venv", version[1], torch)
    environment = interpreters.examine(interpreter, torch)
    build, bundle = build_folder(torch, environment.python), ROOT / "bundle"
    print(f"building in {build} (some minutes, the first time)", flush=True)
    # First, so that a build that fails leaves no older bundle to be taken for it.
    shutil.rmtree(bundle, ignore_errors=True)
    needs = carried_requirements()
    build_native(environment, build, bundle)
    add_wheels(environment, needs, build, bundle)
    add_sources(bundle)
    expected = [*EXPECTED, "pip"]
    Manifest(environment.torch, environment.python, origin(), needs, expected).write(bundle)
    mib = sum(path.stat().st_size for path in bundle.rglob("*")) / 2**20
    if mib >= LARGEST_MIB:
        sys.exit(f"{bundle} has {mib:.1f} MiB, and must stay under {LARGEST_MIB}")
    print(f"{bundle} has {mib:.1f} MiB. Copy it to the host, and run: python3 bundle/check")


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bundle", description=__doc__)
    parser.add_argument("torch", help="the host's version of torch, such as 2.11.0")
    parser.add_argument(
        "python", help="its version of Python, such as 3.12, or an interpreter here that has both"
    )
    arguments = parser.parse_args()
    if not re.fullmatch(r"\d+\.\d+[\w.+]*", arguments.torch):
        parser.error(f"'{arguments.torch}' is not a version of torch, such as 2.11.0")
    # It has served to find this package, and is not for the build.
    os.environ.pop("PYTHONPATH", None)
    try:
        build_bundle(arguments.torch, arguments.python)
    except subprocess.CalledProcessError as error:
        sys.exit(f"this failed, as is said above: {' '.join(map(str, error.cmd))}")


if __name__ == "__main__":
    main()
