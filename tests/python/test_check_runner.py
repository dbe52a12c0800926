"""tests/cuda/check and the bundle's installer, on small fakes of the parts and the wheels."""

import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
import zipfile
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest

from runner import bundle, interpreters
from runner.command import run_all
from runner.manifest import Manifest
from runner.parts import Part, all_parts
from runner.running import SECONDS_TO_STOP, run

TORCH = version("torch").partition("+")[0]
HERE = Manifest(TORCH, sysconfig.get_python_version(), "built today", [], ["torch", "pip"])


def shell(script, name="part", seconds=60, **rest):
    return Part(name, "a fake", seconds, ["sh", "-c", script], **rest)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition):
    while not condition():
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("script", "evidence", "verdict", "cause"),
    [
        ("true", "", "PASSED", ""),
        ("echo OK; echo SKIPPED b", "^OK", "PASSED", "some cases were skipped"),
        ("echo SKIPPED b", "^OK", "SKIPPED", "every case was skipped"),
        ("exit 77", "", "SKIPPED", "no GPU"),
        (r"printf 'OK \377'; exit 3", "^OK", "FAILED", "exit code 3"),
        ("echo OK; kill -KILL $$", "^OK", "FAILED", "ended by signal 9 (Killed)"),
        ("echo '== 1 failed in 61.5s (0:01:01) =='; exit 1", "", "FAILED", "1 failed"),
    ],
)
def test_a_part_is_judged_by_its_status_and_its_output(tmp_path, script, evidence, verdict, cause):
    # What an earlier part has printed is no evidence.
    (tmp_path / "log").write_text("OK\n")
    result = run(shell(script, evidence=evidence), tmp_path, tmp_path / "log")
    assert (result.verdict, result.cause) == (verdict, cause)


def test_a_part_is_stopped_at_its_limit_with_what_it_has_started(tmp_path):
    part = shell("trap '' INT; sleep 600 & echo $!; wait", seconds=1)
    result = run(part, tmp_path, tmp_path / "log")
    assert (result.verdict, result.cause) == ("FAILED", "stopped at its limit of 1 s")
    wait_until(lambda: has_ended(int(result.output)))


def test_one_report_has_every_part_also_after_a_failure(tmp_path):
    parts = [
        shell("echo wrong values; exit 1", "first"),
        Part("absent", "", 60, ["./absent"]),
        shell("echo chatter; echo SKIPPED two ranks; cp out/report.md early.md", "second"),
        shell("echo 12.5 ms", "timed", is_benchmark=True),
    ]
    assert run_all(parts, tmp_path, tmp_path / "out", {"GPUs": "one"}) == 1
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["output.log", "report.md"]
    report = (tmp_path / "out/report.md").read_text()
    rows = re.findall(r"^\| (\w+) \| ([A-Z]+) \| [\d.]+ \|", report, re.MULTILINE)
    assert rows == [(p.name, "FAILED") for p in parts[:2]] + [(p.name, "PASSED") for p in parts[2:]]
    for shown in ("GPUs: one", "wrong values", "does not start", "SKIPPED two ranks", "12.5 ms"):
        assert shown in report
    assert "chatter" not in report
    assert "chatter" in (tmp_path / "out/output.log").read_text()
    assert "| second | NOT FINISHED" in (tmp_path / "early.md").read_text()


@pytest.mark.parametrize(("scripts", "code"), [(["exit 77"], 77), (["exit 77", "true"], 0)])
def test_an_installation_alone_is_no_pass(tmp_path, scripts, code):
    parts = [shell("true", "install"), *map(shell, scripts)]
    assert run_all(parts, tmp_path, tmp_path, {}) == code


def test_the_docs_list_the_parts_which_end_within_eight_minutes():
    parts = all_parts(bundle.ROOT, Path("python"), 1)
    page = (bundle.ROOT / "docs/install.md").read_text()
    listed = re.findall(r"^\| `([\w-]+)` \| (\d+) s \|", page, re.MULTILINE)
    assert listed == [(part.name, str(part.seconds)) for part in parts]
    assert max(part.seconds for part in parts) + SECONDS_TO_STOP < 8 * 60


def test_python_tests_are_found_by_name_and_parted_by_their_marker(tmp_path):
    (tmp_path / "tests/python").mkdir(parents=True)
    (tmp_path / "tests/python/conftest.py").write_text(
        "def pytest_addoption(parser): parser.addoption('--long', action='store_true')"
    )
    (tmp_path / "tests/python/test_other.py").write_text("def test_not_run(): assert False")
    (tmp_path / "tests/python/test_new_gpu_file.py").write_text(
        "import pytest\n"
        "def test_with_cuda_in_its_name(): pass\n"
        "@pytest.mark.cuda\n"
        "def test_on_the_device(): pytest.skip()\n"
    )
    parts = {part.name: part for part in all_parts(tmp_path, Path(sys.executable), 1)}
    results = [run(parts[name], tmp_path, tmp_path / "log") for name in ("simulated", "models")]
    assert [(result.verdict, result.cause.split(",")[0]) for result in results] == [
        ("PASSED", "1 passed"),
        ("SKIPPED", "1 skipped"),
    ]


def add_wheel(folder, name, release):
    with zipfile.ZipFile(folder / f"{name}-{release}-py3-none-any.whl", "w") as wheel:
        info = f"{name}-{release}.dist-info"
        wheel.writestr(f"{name}/__init__.py", "")
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {release}\n"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture
def folder(tmp_path):
    """A bundle of the real runner, with empty wheels and a script for its first program."""
    folder = tmp_path / "a bundle"
    shutil.copytree(bundle.ROOT / "tests/cuda/runner", folder / "runner")
    shutil.copy(bundle.ROOT / "tests/cuda/check", folder)
    (folder / "wheels").mkdir()
    for name, release in [("tugline", "0.1.0"), ("not_on_the_host", "1"), ("psutil", "999")]:
        add_wheel(folder / "wheels", name, release)
    (folder / "build/tests/cuda").mkdir(parents=True)
    (folder / "build/tests/cuda/sparse_check").write_text('#!/bin/sh\neval "$SCRIPT"\n')
    replace(HERE, carried=["not_on_the_host", "psutil"]).write(folder)
    return folder


def check(folder, *words):
    command = [sys.executable, folder / "check", *words]
    done = subprocess.run(command, cwd=folder.parent, capture_output=True, text=True, check=False)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.long
def test_a_bundle_installs_once_and_only_what_the_host_lacks(folder, monkeypatch):
    script = "import tugline, psutil; print(tugline.__file__, psutil.__file__)"
    monkeypatch.setenv("SCRIPT", f"ls .venv/torch/lib/libc10.so && .venv/bin/python -c '{script}'")
    code, shown = check(folder, "sparse", "--out", "results")
    assert code == 0, shown
    assert "installed not_on_the_host-1 tugline-0.1.0\n" in shown
    assert f"{(folder / '.venv/tugline/__init__.py').resolve()} {psutil.__file__}" in shown
    report = (folder.parent / "results/report.md").read_text()
    assert re.findall(r"\| (\S+) \| PASSED", report) == ["install", "sparse"]
    assert f"torch {version('torch')}" in report

    monkeypatch.setenv("SCRIPT", "echo $$ > pid; exec sleep 600")
    command = [sys.executable, folder / "check", "sparse"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as again:
        wait_until(lambda: (folder / "pid").exists() and (folder / "pid").read_text())
        again.terminate()
        assert "is up to date" in again.communicate()[0]
    assert again.returncode == 128 + signal.SIGTERM
    wait_until(lambda: has_ended(int((folder / "pid").read_text())))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"torch": "2.0.1"}, f"has torch {TORCH}."),
        ({"python": "3.5"}, f"is Python {HERE.python}."),
        ({"expected": ["torch", "not_on_the_host"]}, "lacks not_on_the_host."),
    ],
)
def test_a_bundle_stops_on_a_host_that_it_is_not_for(folder, change, said):
    replace(HERE, **change).write(folder)
    assert check(folder)[0] == 1
    report = (folder / "build/report/report.md").read_text()
    assert f"{sys.executable} {said}" in report
    assert "| sparse | NOT FINISHED" in report


def test_an_unknown_part_is_refused_with_the_known_ones(folder):
    code, shown = check(folder, "spars")
    assert code == 2
    assert "there is no part 'spars'; choose from sparse, nccl" in shown


def test_a_bundle_is_built_only_with_the_versions_that_are_named(tmp_path, monkeypatch):
    assert interpreters.examine(sys.executable, f"{TORCH}+cu130")[1:] == (HERE.python, TORCH)
    with pytest.raises(SystemExit, match=r"has torch .*, and not 2\.0$"):
        interpreters.examine(sys.executable, "2.0")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit, match=r"Python 3\.12 is not on PATH .*uv python install 3\.12"):
        interpreters.find_python("3.12")
