"""Gives scikit-build-core the dependencies, with the very torch that the build compiles against."""

import tomllib
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
    runtime = tomllib.loads(Path("pyproject.toml").read_text())["dependency-groups"]["runtime"]
    pin = "torch==" + version("torch").partition("+")[0]
    return {"dependencies": [pin if need.startswith("torch>") else need for need in runtime]}


def dynamic_wheel(settings: Mapping[str, Any]) -> dict[str, bool]:
    """An sdist must not promise them, because it may be built against another torch."""
    return {"dependencies": True}
