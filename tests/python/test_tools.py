"""The tools that choose which tests run, and the check of includes."""

import itertools
import subprocess
from collections import Counter
from pathlib import Path

import affected
import includes
import pytest

from covering import covering_cases

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(("strength", "most"), [(1, 5), (2, 22)])
def test_covering_cases_are_few_and_miss_no_combination(strength, most):
    axes = {"model": [[n] for n in range(5)], "schedule": "abcd", "stages": (1, 2, 3)}
    cases = [dict(zip(axes, each, strict=True)) for each in itertools.product(*axes.values())]
    chosen = [cases[index] for index in covering_cases(cases, strength)]
    assert len(chosen) <= most
    for names in itertools.combinations(axes, strength):
        for values in itertools.product(*(axes[name] for name in names)):
            assert values in [tuple(case[name] for name in names) for case in chosen]


def test_the_values_of_a_short_axis_take_turns():
    cases = [{"seed": seed, "schedule": name} for seed in range(12) for name in "abc"]
    used = Counter(cases[index]["schedule"] for index in covering_cases(cases, 1))
    assert used == {"a": 4, "b": 4, "c": 4}


def test_each_source_has_tests_and_each_of_those_exists():
    sources = subprocess.check_output(
        ["git", "ls-files", "runtime", "actors", "cuda", "messages", "python"], cwd=ROOT, text=True
    ).splitlines()
    assert [source for source in sources if not affected.tests_for([source])] == []
    for prefix, names in affected.NEAREST_TESTS.items():
        assert any(ROOT.glob(f"{prefix}*")), prefix
        for name in names.split():
            assert (ROOT / f"tests/python/test_{name}.py").exists()


def test_a_changed_test_runs_itself_and_a_changed_helper_runs_its_users():
    assert affected.tests_for(["tests/python/test_cli.py"]) == ["tests/python/test_cli.py"]
    assert affected.tests_for(["tests/python/covering.py"]) == ["tests/python/test_tools.py"]
    assert affected.tests_for(["tests/python/test_deleted.py", "LICENSE"]) == []


def test_an_include_of_a_later_layer_is_found(tmp_path):
    for path, included in {
        "runtime/ir/down.cpp": "runtime/base/error.h",
        "runtime/ir/up.cpp": "runtime/exec/executor.h",
        "runtime/ir/actor.cpp": "caf/all.hpp",
        "runtime/unlisted/any.cpp": "runtime/base/error.h",
    }.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f'// A comment.\n#include "{included}"\n')
    assert list(includes.faults_in(tmp_path)) == [
        "runtime/ir/actor.cpp:2 includes CAF, which only actors/ may",
        "runtime/ir/up.cpp:2 includes runtime/exec/executor.h, of a later layer",
        "runtime/unlisted/any.cpp is in no layer",
    ]


def test_includes_point_one_way():
    assert list(includes.faults_in(ROOT)) == []
