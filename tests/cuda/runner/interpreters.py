"""Finds, or makes, the environment that a bundle is built in."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

TOOLS = ["pip", "scikit-build-core>=1.2", "pybind11>=3.0"]
DESCRIBE = """
import json, sysconfig
from importlib.metadata import distributions
versions = {each.name.replace("_", "-"): each.version for each in distributions()}
print(json.dumps([sysconfig.get_python_version(), versions]))
"""


class Environment(NamedTuple):
    executable: Path
    python: str
    torch: str


def release(torch: str) -> str:
    """What the wheel pins: 2.11.0 for 2.11, and for 2.11.0+cu130."""
    public = torch.partition("+")[0]
    return public + ".0" if public.count(".") == 1 else public


def find_python(version: str) -> str:
    where = "import sys; print(sys.executable)"
    # PYENV_VERSION lets pyenv run a version that is installed and not selected.
    variables = os.environ | {"PYENV_VERSION": version}
    for command in (
        [f"python{version}", "-c", where],
        ["pyenv", "which", f"python{version}"],
        ["uv", "python", "find", "--system", version],
    ):
        if shutil.which(command[0]):
            asked = subprocess.run(command, env=variables, capture_output=True, text=True)
            if asked.returncode == 0:
                return asked.stdout.strip()
    sys.exit(
        f"Python {version} is not on PATH as python{version}, and neither pyenv nor uv has it. "
        f"Install it (`pyenv install {version}` or `uv python install {version}`), or give the "
        "path of an interpreter."
    )


def make(folder: Path, python: str, torch: str) -> Path:
    executable, stamp = folder / "bin/python", folder / "installed.txt"
    wanted = [f"torch=={torch}", *TOOLS]
    if not (executable.exists() and stamp.exists() and stamp.read_text() == str(wanted)):
        base = find_python(python)
        print(f"installing torch {torch} into {folder} (several gigabytes)", flush=True)
        subprocess.run([base, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([executable, "-m", "pip", "install", "--quiet", "uv"], check=True)
        # uv links the files from its cache, so all environments share one copy of a torch.
        uv = folder / "bin/uv"
        subprocess.run([uv, "pip", "install", "-q", "--python", executable, *wanted], check=True)
        stamp.write_text(str(wanted))
    return executable


def examine(interpreter: str | Path, torch: str) -> Environment:
    if not (found := shutil.which(interpreter)):
        sys.exit(f"'{interpreter}' is neither a version of Python, such as 3.12, nor a program")
    # Not resolved, because a venv's interpreter is a link.
    executable = Path(found).absolute()
    python, versions = json.loads(subprocess.check_output([executable, "-I", "-c", DESCRIBE]))
    needs = {re.split("[>=]", need)[0]: need for need in [f"torch=={torch}", *TOOLS]}
    if missing := [f"'{need}'" for name, need in needs.items() if name not in versions]:
        sys.exit(f"{executable} cannot build the bundle until you install {' '.join(missing)}")
    if release(versions["torch"]) != release(torch):
        sys.exit(f"{executable} has torch {versions['torch']}, and not {torch}")
    return Environment(executable, python, release(torch))
