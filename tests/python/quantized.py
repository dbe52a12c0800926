"""Reads the weights of a quantised export in plain PyTorch, as docs/quantization.md describes."""

import copy

import torch
from safetensors.torch import load_file

from tugline._base.native import core


def decode(values, scales, depth):
    scales = scales.repeat_interleave(32, -1)[..., :depth]
    if values.dtype == torch.int8:
        return values * scales.float()
    levels = torch.stack([values & 15, values >> 4], -1).flatten(-2)[..., :depth]
    return (levels - (scales.view(torch.int16) & 31) / 4) * scales.float()


def stored_weights(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def with_stored_weights(model, folder):
    """A float32 copy of the model, with the values that the folder has for its matrices."""
    copied, stored = copy.deepcopy(model).float().requires_grad_(False), stored_weights(folder)
    exported = core.from_export_file((folder / core.EXPORT_FILE_NAME).read_bytes())
    for entry in exported.get("quantized_weights", []):
        name = entry["name"]
        weight = copied.get_parameter(name)
        if entry["format"] == "BFLOAT16":
            value = stored[name].float()
        else:
            weight = weight.mT if entry.get("is_transposed") else weight
            value = decode(stored[name], stored[f"{name}@scales"], weight.size(-1))
        assert (value - weight).norm() < (
            0.1 if entry["format"] == "INT4" else 0.01
        ) * weight.norm()
        weight.copy_(value)
    return copied
