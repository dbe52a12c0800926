"""Writes a model's forward pass and weights into a folder, from which DistModel serves it."""

import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from tugline._base.checks import absolute_path
from tugline._base.errors import ConfigError
from tugline._capture import progress
from tugline._capture.batch import Batch, check_dense
from tugline._serve.export.folder import write_folder
from tugline._serve.export.model import Forward, prepared
from tugline._serve.export.quantize import Quantizer, check_format
from tugline._storage.weights.configuration import end_tokens_of
from tugline._storage.weights.weights import Weights


def export(
    model: nn.Module,
    inputs: Mapping[str, Any],
    model_dir: str | os.PathLike[str],
    *,
    fn: Callable[..., Any] | None = None,
    weights: str | os.PathLike[str] | None = None,
    quantize: str | None = None,
) -> None:
    """Save ``model(**inputs)``, or ``fn(model, **inputs)``, in eval mode, to run without Python.

    The tensors of ``inputs`` are an example, and other values are baked in. Batch and sequence
    sizes stay dynamic; a warning says where they cannot. The model is left as it was. An earlier
    export in ``model_dir`` is replaced all at once, and other files there stay.

    Args:
        weights: A safetensors file or folder, for a model on the meta device.
        quantize: "int8", "int4" or "bfloat16", to store and serve the matrices in that format.

    Raises:
        ConfigError: An argument cannot be used.
        CaptureError: The model does something that cannot be exported; the message says where.
        CheckpointError: The folder cannot be written. What it held is whole.
    """
    # These imports are late because they load sympy.
    from tugline._serve.export.generation import generation_of
    from tugline._serve.export.variants import variants_of

    _check_arguments(model, inputs, fn)
    check_format(quantize)
    folder = absolute_path("model_dir", model_dir)
    stored = Weights(model, None if weights is None else absolute_path("weights", weights), [])
    with progress.reporting("the export"), prepared(model, stored) as target:
        forward = Forward(model, inputs, fn, stored, target)
        exported, traces = variants_of(forward)
        if fn is None:
            fields, more = generation_of(forward, exported)
            exported, traces = exported | fields, traces + more
        exported["end_tokens"] = end_tokens_of(model, stored.origin)
        state = {name: tensor for trace in traces for name, tensor in trace.state.items()}
        quantizer = Quantizer(quantize, exported, state)
        forward.warnings += quantizer.warnings
        # Warn before the folder changes, because the caller may have turned warnings into errors.
        for message in dict.fromkeys(forward.warnings):
            warnings.warn(message, stacklevel=2)
        write_folder(folder, exported, state, stored.initial_value, quantizer)


def _check_arguments(model: object, inputs: object, fn: object) -> None:
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    if fn is not None and not callable(fn):
        raise ConfigError(f"fn must be a function, not a {type(fn).__name__}")
    if not isinstance(inputs, Mapping) or not all(isinstance(name, str) for name in inputs):
        raise ConfigError(
            'inputs must be a dict of the model\'s arguments by name, such as {"x": tensor}, and '
            f"is a {type(inputs).__name__}"
        )
    tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
    for name, value in inputs.items():
        if name not in tensors and (Batch(value).tensors or isinstance(value, np.ndarray)):
            raise ConfigError(
                f"the input {name!r} is a {type(value).__name__}, whose data would be baked in; "
                "give each tensor a name of its own, and put them together in fn"
            )
    if not tensors:
        raise ConfigError("inputs holds no tensor, so the model would have no input")
    for name, tensor in tensors.items():
        check_dense(f"the input {name!r}", tensor)
        if tensor.numel() == 0:
            raise ConfigError(f"the input {name!r} is empty; give an example with values")
