"""The wheel in dist/ and the CMake package of build/, used from outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest

pytestmark = pytest.mark.timeout(900)

ROOT = Path(__file__).resolve().parents[2]
TORCH = version("torch").partition("+")[0]
UV = Path(sys.executable).with_name("uv")
# Without the last, the new environment compiles only the modules that are imported, and only once.
DROPPED = ("PYTHONPATH", "LD_LIBRARY_PATH", "PYTHONDONTWRITEBYTECODE")

SERVE = """
import torch, tugline
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
x = torch.randn(3, 4)
tugline.export(model, {"input": x}, "exported")
config = tugline.DistModelConfig()
config.model_dir, config.pp_degree = "exported", 2
with tugline.DistModel(config) as served:
    (y,) = served.run([tugline.DistModelTensor(x.numpy(), "input")])
torch.testing.assert_close(torch.from_numpy(y.as_ndarray()), model(x))
"""
NEIGHBOURS = {
    "tugline": "import torch, tugline; tugline.SparseTable(2).close()",
    "protobuf": "from google.protobuf.timestamp_pb2 import Timestamp as T; T.FromString(b'')",
    "pyarrow": "import pyarrow.parquet, pyarrow.compute as c; assert c.sum([1, 2]).as_py() == 3",
    "transformers": "from transformers import GPT2Config; GPT2Config()",
}


def run(*command, cwd=None, fails=False, **environment):
    kept = {k: v for k, v in os.environ.items() if k not in DROPPED}
    done = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env=kept | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=800,
        check=False,
    )
    assert (done.returncode != 0) == fails, done.stdout
    return done.stdout


@pytest.fixture(scope="module")
def wheel():
    (path,) = ROOT.glob("dist/*.whl")
    return path


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """The bin folder of a new environment. uv links torch from its cache, which saves minutes."""
    folder = tmp_path_factory.mktemp("environment")
    run(UV, "venv", "--python", sys.executable, folder)
    run(UV, "pip", "install", "--python", folder / "bin/python", wheel, cwd=folder)
    return folder / "bin"


def test_the_wheel_has_no_libtorch_and_no_path_of_this_machine(wheel):
    with zipfile.ZipFile(wheel) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    assert [name for name in files if re.search("libtorch|libc10|libnccl|libcudart", name)] == []
    root = re.compile(rb"(?<![\w./-])" + re.escape(os.fsencode(ROOT)) + rb"/")
    ours = [name for name in files if not re.search("libcaf|libproto|libspdlog|libfmt", name)]
    assert [name for name in ours if root.search(files[name])] == []
    for name in ("py.typed", "_core.pyi", "job.schema.json", "licenses/libcaf-dev.txt"):
        assert f"tugline/{name}" in files
    (metadata,) = (data.decode() for name, data in files.items() if name.endswith("/METADATA"))
    assert re.findall("Requires-Dist: (torch.*)", metadata) == [f"torch=={TORCH}"]


def test_it_needs_only_what_every_debian_has(installed):
    (package,) = installed.parent.glob("lib/*/site-packages/tugline")
    for binary in (package / "tugline-node", *package.glob("_core*.so")):
        found = dict(re.findall(r"(lib[\w+]+)\S* => (\S+)", run("ldd", binary)))
        system = {
            name for name, path in found.items() if not path.startswith(str(installed.parent))
        }
        assert "libcaf_core" in found
        assert system <= {
            *("libc", "libm", "libdl", "librt", "libpthread", "libgcc_s", "libstdc++"),
            *("libssl", "libcrypto", "libz", "libutil"),
        }


@pytest.mark.parametrize(
    ("kind", "shown"),
    [("pipeline", "trained 200 steps"), ("graph", "total: 5"), ("ctr", "AUC 0.7")],
)
def test_each_kind_of_job_runs(installed, tmp_path, kind, shown):
    run(installed / "tugline", "init", kind, cwd=tmp_path)
    assert shown in run(installed / "tugline", "run", "job.toml", cwd=tmp_path)


def test_a_model_is_served(installed, tmp_path):
    run(installed / "python", "-c", SERVE, cwd=tmp_path)


def test_nodes_find_torch_when_the_wheel_is_installed_apart_from_it(installed, wheel, tmp_path):
    apart = tmp_path / "apart"
    run(UV, "pip", "install", "--python", sys.executable, "--no-deps", "--target", apart, wheel)
    script = f"{SERVE}\nprint(tugline.__file__)"
    shown = run(installed / "python", "-c", script, cwd=tmp_path, PYTHONPATH=str(apart))
    assert str(apart / "tugline") in shown


def test_another_torch_is_named_in_one_sentence(installed, tmp_path):
    script = "import torch; torch.__version__ = '2.12.1+cpu'; import tugline"
    last_line = run(installed / "python", "-c", script, cwd=tmp_path, fails=True).splitlines()[-1]
    assert f"built for torch {TORCH} and this is torch 2.12.1: install" in last_line
    as_command = f"import sys; sys.argv = ['bin/tugline']; {script}"
    shown = run(installed / "python", "-c", as_command, cwd=tmp_path, fails=True)
    assert f"ImportError: {shown.strip()}" == last_line


def test_it_lives_with_its_neighbours_whichever_comes_first(installed, tmp_path):
    run(
        UV,
        "pip",
        "install",
        "--python",
        installed / "python",
        "protobuf",
        "transformers",
        cwd=tmp_path,
    )
    # Each of them comes first once, and each pair comes in both orders.
    steps = list(NEIGHBOURS.values())
    for first in range(len(steps)):
        run(installed / "python", "-c", "\n".join(steps[first:] + steps), cwd=tmp_path)


def test_a_source_build_names_what_it_lacks(tmp_path):
    hidden = ["-DCMAKE_DISABLE_FIND_PACKAGE_spdlog=ON", "-DCAF_INCLUDE_DIR="]
    output = run("cmake", "-S", ROOT, "-B", tmp_path, *hidden, fails=True)
    assert "apt-get install libcaf-dev libspdlog-dev" in output


def test_a_source_build_refuses_a_torch_that_is_too_old(tmp_path):
    (tmp_path / "torch-2.9.1.dist-info").mkdir()
    (tmp_path / "torch-2.9.1.dist-info/METADATA").write_text("Name: torch\nVersion: 2.9.1+cpu\n")
    options = ["-B", tmp_path / "build", f"-DPython_EXECUTABLE={sys.executable}"]
    output = run("cmake", "-S", ROOT, *options, fails=True, PYTHONPATH=str(tmp_path))
    assert "needs torch 2.11 or later, and found 2.9.1" in output


@pytest.mark.skipif(
    not (ROOT / "build/runtime/libtugline_cuda.so").exists(), reason="built without CUDA"
)
def test_the_kernels_are_compiled_for_the_architectures_that_the_user_names(tmp_path):
    def targets(*options, **environment):
        run("cmake", "-S", ROOT, "-B", tmp_path, "-G", "Ninja", *options, **environment)
        commands = run("ninja", "-C", tmp_path, "-t", "commands", "tugline_cuda_sparse")
        return re.findall(r"code=\[(.*?)\]", commands)

    assert targets(f"-DPython_EXECUTABLE={sys.executable}", CUDAARCHS="86-real") == ["sm_86"]
    assert targets("-DCMAKE_CUDA_ARCHITECTURES=89") == ["compute_89,sm_89"]


def test_the_cpp_examples_build_against_the_installed_package(tmp_path):
    prefix, examples, out = tmp_path / "prefix", tmp_path / "examples", tmp_path / "out"
    run("cmake", "--install", ROOT / "build", "--prefix", prefix)
    shutil.copytree(
        ROOT / "examples",
        examples,
        ignore=shutil.ignore_patterns("generated", "*tuned", "pretrained"),
    )
    run("cmake", "-S", examples, "-B", out, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", out)
    assert run(out / "count_up", prefix / "bin/tugline-node") == "10 11 12 13\n"
    assert f"{prefix}/lib/libtugline_runtime.so" in run("ldd", out / "next_tokens")
