"""What a capture records for CUDA. Without a GPU, torch is shown a mock of one."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tugline

HERE = Path(__file__).parent
WAYS = ["on cuda, autocast cuda", "on cpu, autocast cuda", "on cpu, autocast cpu"]


@pytest.fixture(scope="module")
def captured(tmp_path_factory):
    environment = dict(os.environ)
    if not torch.cuda.is_available():
        with pytest.raises(tugline.ConfigError) as refusal:
            tugline._base.native.core.require_gpu(0)
        nvcc = shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
        headers = Path(nvcc).resolve().parents[1] / "include"
        if (
            "built without CUDA" in str(refusal.value)
            or not (headers / "cuda_runtime_api.h").exists()
        ):
            pytest.skip("the mock of a GPU needs CUDA's headers, and a build with CUDA")
        mock = tmp_path_factory.mktemp("mock") / "libcuda.so.1"
        options = ["-shared", "-fPIC", f"-I{headers}", f"-Wl,-soname,{mock.name}"]
        subprocess.run(["cc", *options, HERE / "mock_cuda.c", "-o", mock], check=True)
        environment["LD_PRELOAD"] = str(mock)
    script = [sys.executable, HERE / "captured_for_cuda.py"]
    return json.loads(subprocess.check_output(script, env=environment, timeout=150))


def named(ops, part):
    return [op for op in ops if part in op["type"]]


@pytest.mark.parametrize("way", WAYS)
def test_autocast_has_the_rules_of_cuda(captured, way):
    ops = captured[f"attention, {way}"]
    assert {op["dtypes"][0] for op in named(ops, "mm")} == {"bfloat16"}
    assert named(ops, "native_layer_norm")[0]["dtypes"][0] == "float32"
    assert {op["dtypes"][0] for op in named(captured[f"checkpoint, {way}"], "softmax")[:2]} == {
        "float32"
    }


def test_without_autocast_all_is_float32(captured):
    ops = captured["mlp, on cuda, autocast None"]
    assert {dtype for op in ops for dtype in op["dtypes"]} == {"float32"}


@pytest.mark.parametrize("name", ["attention", "gpt2", "lstm", "mlp", "resnet"])
def test_it_does_not_matter_where_the_script_keeps_its_model(captured, name):
    first, *others = (
        [(op["type"], op["dtypes"]) for op in captured[f"{name}, {way}"]] for way in WAYS
    )
    assert others == [first, first]


@pytest.mark.parametrize("name", ["attention", "gpt2"])
def test_attention_with_dropout_is_one_kernel_each_way(captured, name):
    forward, backward = named(captured[f"{name}, {WAYS[0]}"], "_scaled_dot_product")
    assert "for_cpu" not in forward["type"]
    assert forward["dtypes"][0] == "bfloat16"
    assert (forward["is_random"], backward["is_random"]) == (True, False)


def test_batch_norm_and_lstm_are_cudnns(captured):
    assert named(captured["resnet, on cuda, autocast None"], "cudnn_batch_norm_backward")
    ops = named(captured["lstm, on cuda, autocast None"], "rnn")
    assert [(op["type"], op["is_random"]) for op in ops] == [
        ("_cudnn_rnn", False),
        ("_cudnn_rnn_backward", False),
    ]


def test_an_lstm_has_the_dtype_that_this_torch_would_give_it(captured):
    dtype = named(captured[f"lstm, {WAYS[0]}"], "_cudnn_rnn")[0]["dtypes"][0]
    known = {"2.11": ["float16"], "2.16": ["bfloat16"]}
    assert dtype in known.get(torch.__version__[:4], ["float16", "bfloat16"])


def test_a_program_names_no_gpu_since_each_rank_has_its_own(captured):
    whole = [ops for name, ops in captured.items() if "sharded" not in name]
    assert {device for ops in whole for op in ops for device in op["devices"]} == {"cpu"}


@pytest.mark.parametrize(("autocast", "kernel"), [(None, "efficient"), ("cuda", "flash")])
def test_tensor_parallelism_shards_fused_attention_by_heads(captured, autocast, kernel):
    ops = captured[f"gpt2, sharded, autocast {autocast}"]
    assert f"_scaled_dot_product_{kernel}_attention_backward" in ops
    assert (ops.count("all_reduce"), ops.count("join_shards")) == (6, 0)
