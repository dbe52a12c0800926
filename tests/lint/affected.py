"""Prints what `./dev check` runs for the changed files that it is given.

`tests` prints pytest's files, and `units` the translation units for clang-tidy.
"""

import json
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
TESTS = ROOT / "tests/python"

# The longest prefix of a path counts. Each entry takes at most about 90 seconds on two cores.
NEAREST_TESTS = {
    "messages/": "api task_graphs sparse_table served_tensors export_files",
    "runtime/": "api task_graphs sparse_table served_tensors",
    "runtime/base/": "crash_handler limits forks",
    "runtime/collective/": "replicas collective_sockets",
    "runtime/compiler/": "cuts schedules capture",
    "runtime/compiler/passes/": "fast fast_passes freezing recompute",
    "runtime/compiler/sharding/": "tensor_parallel whole_batch whole_batch_property",
    "runtime/ctr/": "ctr_training ctr_job ctr_gpu",
    "runtime/data/": "data spellings init",
    "runtime/device/": "gpu_programs gpu_steps gpu_pipelines gpu_serving",
    "runtime/exec/": "programs cond random gpu_programs gpu_steps",
    "runtime/graphs/": "task_graphs graph_jobs",
    "runtime/ir/": "programs fast_passes freezing export_files tensor_parallel",
    "runtime/kernels/": "fast fast_passes freezing optimizers portable_ops",
    "runtime/program/": "programs gradient_programs",
    "runtime/rank/": "failures trace gpu_pipelines",
    "runtime/rpc/": "sparse_table ctr_training serving",
    "runtime/schedule/": "schedules task_graphs",
    "runtime/serving/": "serving batching served_models served_tensors caches quantization",
    "runtime/sparse/": "sparse_table table_saves sparse_embedding",
    "runtime/train/": "training not_finite optimizers optional_gradients",
    "runtime/transport/": "cluster hosts",
    "actors/": "api failures task_graphs sparse_table ctr_training serving",
    "cuda/": "cuda_build gpu_steps ctr_gpu",
    "python/": "api interface programs sparse_table served_tensors data",
    "python/tugline/_base/": "api limits capture custom_ops",
    "python/tugline/_capture/": "capture capture_speed guards sizes python_state custom_ops",
    "python/tugline/_capture/batching/": "whole_batch whole_batch_property",
    "python/tugline/_capture/eager/": "eager guards",
    "python/tugline/_cli/": "cli init interface",
    "python/tugline/_cluster/": "cluster launchers",
    "python/tugline/_ctr/": "ctr_job ctr_training ctr_defaults",
    "python/tugline/_data/": "data spellings init",
    "python/tugline/_graphs/": "programs task_graphs",
    "python/tugline/_jobs/": "cli graph_jobs interface",
    "python/tugline/_serve/": "serving batching served_tensors",
    "python/tugline/_serve/export/": "export export_files served_models caches quantization",
    "python/tugline/_server/": "server server_models server_text",
    "python/tugline/_sparse/": "sparse_table table_saves sparse_embedding",
    "python/tugline/_storage/": "checkpoints table_saves export_files",
    "python/tugline/_storage/weights/": "weights hugging_face meta_models",
    "python/tugline/_train/": "api training changes optimizer_lists step_gradients sampling",
    "python/tugline/_train/checkpoints/": "checkpoints recovery resuming",
    "python/tugline/hf/": "hf_trainer hf_subclasses",
    "benchmarks/architectures": "architectures",
    "docs/": "docs",
    "README.md": "docs",
    "tests/lint/": "tools",
    "tests/simulated_gpu/": "simulated_gpu gpu_steps",
}


def tests_for(changed):
    files = set()
    for path in changed:
        if path.startswith("tests/python/") and path.endswith(".py"):
            name = Path(path).stem
            uses = re.compile(rf"^(from|import) {name}\b", re.MULTILINE)
            tests = TESTS.glob("test_*.py")
            files |= {t.name for t in tests if t.stem == name or uses.search(t.read_text())}
        elif prefixes := [prefix for prefix in NEAREST_TESTS if path.startswith(prefix)]:
            files |= {f"test_{name}.py" for name in NEAREST_TESTS[max(prefixes, key=len)].split()}
    return sorted(f"tests/python/{file}" for file in files)


def units_for(changed):
    """A header is checked with the sources of its folder."""
    wanted = [
        f"{ROOT / path}" if path.endswith(".cpp") else f"{(ROOT / path).parent}/"
        for path in changed
        if path.endswith((".cpp", ".h"))
    ]
    for entry in json.loads((ROOT / "build/compile_commands.json").read_text()):
        unit = Path(entry["file"])
        sources = re.findall('#include "(.+)"', unit.read_text()) if unit.suffix == ".cxx" else []
        sources += [str(unit)] if unit.suffix == ".cpp" else []
        if any(each in wanted or f"{Path(each).parent}/" in wanted for each in sources):
            yield str(unit)


if __name__ == "__main__":
    for line in {"tests": tests_for, "units": units_for}[sys.argv[1]](sys.argv[2:]):
        print(line)
