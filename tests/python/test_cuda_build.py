"""The CUDA library, on a machine that need have no GPU: what it links, and when it is loaded."""

import ctypes.util
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

import tugline
from nodes import SECRET, Processes
from tugline._base.native import NODE_PROGRAM


def output_of(*command, **environment):
    variables = os.environ | environment
    return subprocess.run(command, capture_output=True, text=True, check=True, env=variables).stdout


def resolved(binary):
    listing = output_of("ldd", binary)
    assert "not found" not in listing
    return {name: Path(path).resolve() for name, path in re.findall(r"(\S+) => (.+) \(0x", listing)}


LIBRARY = resolved(NODE_PROGRAM)["libtugline_runtime.so"].with_name("libtugline_cuda.so")
needs_library = pytest.mark.skipif(not LIBRARY.exists(), reason="built without CUDA")

# Answers as the environment says at the time of the call.
DRIVER = """
#include <stdlib.h>
static int number(const char* name) { return getenv(name) ? atoi(getenv(name)) : 0; }
int cuDriverGetVersion(int* version) { *version = number("VERSION"); return 0; }
int cuInit(unsigned flags) { return number("STATUS"); }
int cuDeviceGetCount(int* count) { *count = 2; return 0; }
int cuDeviceGet(int* device, int index) { *device = index; return 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == 75 ? 7 + device : 5;
  return 0;
}
int cuGetErrorString(int status, const char** text) { *text = "mismatch"; return 0; }
"""
ASK = """
import ctypes, json, os, sys, psutil, tugline
ctypes.CDLL(sys.argv[1])
for version, status, device in json.loads(sys.argv[2]):
    os.environ.update(VERSION=str(version), STATUS=str(status))
    config = tugline.DistModelConfig(model_dir="model", place="GPU", device_id=device)
    try:
        tugline.DistModel(config).init()
    except tugline.ConfigError as error:
        print(json.dumps([str(error), [each.path for each in psutil.Process().memory_maps()]]))
"""


@needs_library
def test_it_links_the_very_nccl_and_runtime_that_torch_loads():
    ours = resolved(LIBRARY)
    torchs = resolved(Path(torch.__file__).with_name("lib") / "libtorch_cuda.so")
    shared = [name for name in ours if name.startswith(("libnccl", "libcudart"))]
    assert len(shared) == 2
    assert [ours[name] for name in shared] == [torchs[name] for name in shared]
    assert "libcuda.so.1" not in ours
    # A static copy would define these, if only as local symbols.
    symbols = [line.split() for line in output_of("readelf", "-sW", LIBRARY).splitlines()]
    for name in ("cudaGetDevice", "ncclGetUniqueId"):
        assert {row[6] for row in symbols if row[7:8] and row[7].split("@")[0] == name} == {"UND"}


@pytest.mark.parametrize(
    ("known", "options", "variable", "chosen"),
    [
        ("75 80 86 90 100 103 120 121", [], "", "80-real;90-real;100-real;120"),
        ("50 80 86 89 90", [], "", "80-real;90"),
        ("80 90 100 120", ["-DCMAKE_CUDA_ARCHITECTURES=86-real;89"], "", "86-real;89"),
        ("80 90 100 120", [], "86", "86"),
    ],
)
def test_the_default_architectures_are_those_that_nvcc_knows(
    tmp_path, known, options, variable, chosen
):
    nvcc, script = tmp_path / "nvcc", tmp_path / "show.cmake"
    nvcc.write_text(f"#!/bin/sh\nprintf 'sm_%s\\n' {known}\n")
    nvcc.chmod(0o755)
    module = Path(__file__).parents[2] / "cmake/CudaArchitectures.cmake"
    script.write_text(f'include("{module}")\nmessage(STATUS "<${{CMAKE_CUDA_ARCHITECTURES}}>")')
    command = ["cmake", f"-DTUGLINE_NVCC={nvcc}", *options, "-P", script]
    assert output_of(*command, CUDAARCHS=variable) == f"-- <{chosen}>\n"


def test_a_node_loads_none_of_it():
    unwanted = ("libtugline_cuda", "libtorch_cuda", "libnccl", "libcuda.so")
    assert not [name for name in resolved(NODE_PROGRAM) if name.startswith(unwanted)]
    with Processes() as processes, socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        node = processes.node(f"127.0.0.1:{listener.getsockname()[1]}", TUGLINE_SECRET=SECRET)
        with listener.accept()[0]:
            mapped = [Path(each.path).name for each in psutil.Process(node.pid).memory_maps()]
    assert "libtugline_runtime.so" in mapped
    assert not [name for name in mapped if name.startswith(unwanted)]


def test_a_gpu_is_refused_with_what_this_machine_lacks():
    config = tugline.DistModelConfig(model_dir="model", place="GPU", device_id=999)
    with pytest.raises(tugline.ConfigError, match="GPU 999 cannot be used") as refusal:
        tugline.DistModel(config).init()
    if not LIBRARY.exists():
        assert "built without CUDA" in str(refusal.value)
    elif not ctypes.util.find_library("cuda"):
        assert "GPU 999 cannot be used: this machine has no NVIDIA driver" in str(refusal.value)


@needs_library
def test_it_is_loaded_only_for_a_gpu_that_can_be_used(tmp_path):
    source, driver = tmp_path / "driver.c", tmp_path / "libcuda.so.1"
    source.write_text(DRIVER)
    output_of("cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", driver)
    current = 1000 * int(torch.version.cuda.split(".")[0])
    cases = {
        (11040, 0, 0): "the NVIDIA driver is too old: it runs CUDA up to 11.4",
        (current, 803, 0): "the NVIDIA driver does not start: mismatch, code 803",
        (current, 100, 0): "no such device: the driver shows 0, with CUDA_VISIBLE_DEVICES='4,5'",
        (current, 0, 2): "GPU 2 cannot be used: there is no such device: the driver shows 2",
        (current, 0, 0): "its compute capability is 7.5",
        (current, 0, 1): "model",
    }
    printed = output_of(
        sys.executable, "-c", ASK, driver, json.dumps(list(cases)), CUDA_VISIBLE_DEVICES="4,5"
    )
    answers = [json.loads(line) for line in printed.splitlines()]
    for (message, mapped), expected in zip(answers, cases.values(), strict=True):
        assert expected in message
        assert (str(LIBRARY) in mapped) == ("cannot be used" not in message)
    # The last has passed the checks of its GPU, and fails on the folder.
    _, mapped = answers[-1]
    for name in ("libnccl", "libcudart"):
        assert len([path for path in mapped if Path(path).name.startswith(name)]) == 1
