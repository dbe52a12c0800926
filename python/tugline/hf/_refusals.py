"""Refuses what a pipeline cannot honour, so that no setting is ignored."""

import inspect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from tugline._base.errors import ConfigError, suggestion
from tugline._base.source import is_framework, is_library, names_read_by
from tugline._train.pipeline import Pipeline

_KEYWORDS = [
    name
    for name, parameter in inspect.signature(Pipeline).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
]
_TRAINERS_OWN = {
    "clip_grad_norm": "set max_grad_norm in the training arguments",
    "recovery": "use the trainer's checkpoints, and resume_from_checkpoint",
    "weights": "the trainer saves and loads the model's own tensors, so use from_pretrained",
}
_GRADIENT_NAMES = frozenset({"grad", "backward", "clip_grad_norm_", "clip_grad_value_"})


def checked_keywords(pipeline: object) -> dict[str, Any]:
    if not isinstance(pipeline, Mapping):
        raise ConfigError(f"pipeline must be a dict of Pipeline's keywords, not {pipeline!r:.60}")
    for name in pipeline:
        if name in _TRAINERS_OWN:
            raise ConfigError(f"a trainer's pipeline cannot have {name!r}: {_TRAINERS_OWN[name]}")
        if name not in _KEYWORDS:
            hint = suggestion(str(name), _KEYWORDS)
            raise ConfigError(f"pipeline has {name!r}, which is no keyword of Pipeline{hint}")
    return dict(pipeline)


def check_arguments(args: Any) -> None:
    replicas = 'pipeline={"stages": ..., "replicas": ...} divides the work'
    refused = {
        "deepspeed": (args.deepspeed or args.deepspeed_plugin, replicas),
        "fsdp": (args.fsdp, replicas),
        "parallelism_config": (args.parallelism_config, replicas),
        "debug='underflow_overflow'": (
            "underflow_overflow" in args.debug,
            "the pipeline itself names the first op that is not finite",
        ),
        "activation_offloading": (
            getattr(args, "activation_offloading", False),
            "use activation checkpointing",
        ),
        f"optim={args.optim.value!r}": (
            args.optim.value.endswith(("lomo", "_layerwise")),
            "it updates the weights during the backward pass",
        ),
    }
    for name, (is_set, remark) in refused.items():
        if is_set:
            raise ConfigError(f"tugline.hf cannot train with {name}: {remark}")
    if args.world_size > 1:
        raise ConfigError(
            f"a launcher has started {args.world_size} copies of the script, and tugline.hf needs "
            "one; start it with python, or as `torchrun ... -m tugline run script.py`"
        )


def check_accelerator(accelerator: Any) -> None:
    """Environment variables and accelerate's own files can turn these on too."""
    if accelerator.scaler is not None or accelerator.mixed_precision == "fp8":
        raise ConfigError(
            f"tugline.hf cannot train with {accelerator.mixed_precision}: a pipeline does not "
            "scale its loss; use bf16"
        )
    if (kind := accelerator.distributed_type.value) != "NO":
        raise ConfigError(f"tugline.hf cannot train with accelerate's distributed type {kind}")


def check_model(model: object) -> None:
    if isinstance(model, nn.Module):
        for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
            if tensor.is_meta:
                raise ConfigError(f"{name} is on the meta device: {_TRAINERS_OWN['weights']}")


def check_training_step(trainer: Any) -> None:
    """An override runs on the caller, around the whole step. That is right only for some."""
    for owner, code in _methods(trainer, "training_step"):
        if owner.__module__.startswith("transformers."):
            continue
        place = f"{owner.__name__}.training_step"
        if used := _GRADIENT_NAMES & names_read_by(code)[1]:
            raise ConfigError(
                f"{place} uses .{min(used)}, but the stages apply the gradients at once; "
                "override compute_loss, and read gradients in a callback's on_pre_optimizer_step"
            )
        if trainer.args.gradient_accumulation_steps > 1 and not is_library(code.co_filename):
            raise ConfigError(
                f"{place} would get no loss for each batch, because the batches of one step run "
                "together; override compute_loss, or set gradient_accumulation_steps=1"
            )


def check_callbacks(callbacks: list[object]) -> None:
    for callback in callbacks:
        for owner, code in _methods(callback, "on_substep_end"):
            if "grad" in names_read_by(code)[1]:
                raise ConfigError(
                    f"{owner.__name__}.on_substep_end uses .grad, but the batches of one step run "
                    "together; read it in on_pre_optimizer_step"
                )


def _methods(instance: object, name: str) -> Iterator[tuple[type, Any]]:
    for owner in type(instance).__mro__:
        code = getattr(inspect.unwrap(vars(owner).get(name, object)), "__code__", None)
        if code is not None and not is_framework(code.co_filename):
            yield owner, code
