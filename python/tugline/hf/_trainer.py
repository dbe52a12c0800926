"""`tugline.hf.Trainer`: transformers' own loop, in which a pipeline makes each step."""

import functools
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, TypeVar, cast

import torch
import transformers
from torch import Tensor, nn

from tugline._base.errors import ConfigError
from tugline._graphs.master_weights import allow_masters_in
from tugline._train.pipeline import Pipeline
from tugline.hf import _refusals
from tugline.hf._events import PreOptimizerStep
from tugline.hf._loss import TrainerBatch
from tugline.hf._run import Run, unwrapped

_Subclass = TypeVar("_Subclass", bound=type[transformers.Trainer])


class Trainer(transformers.Trainer):
    """Takes the arguments of `transformers.Trainer`, and gives its results.

    `train` opens a pipeline at its first step, and closes it at its end.

    Args:
        pipeline: Keywords of `tugline.Pipeline`, such as `{"stages": 4}`.

    Raises:
        ConfigError: A pipeline cannot honour one of the arguments.
    """

    __module__ = "tugline.hf"

    # These names have a prefix, because subclasses that know nothing of them share the namespace.
    _tugline_keywords: Mapping[str, Any] = {}
    _tugline_run: Run | None = None
    # This is the pipeline of the latest `train`. It stays readable when it is closed.
    pipeline: Pipeline | None = None

    def __init__(
        self, *args: Any, pipeline: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        if pipeline is not None:
            self._tugline_keywords = _refusals.checked_keywords(pipeline)
        self._tugline_batches: list[TrainerBatch] = []
        self._tugline_grad_norm: float | None = None
        self._tugline_event = PreOptimizerStep(self)
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        _refusals.check_arguments(self.args)
        _refusals.check_model(self.model)
        super().create_accelerator_and_postprocess()
        _refusals.check_accelerator(self.accelerator)
        # As for any model that spans several GPUs, this rules out DataParallel.
        self.args._n_gpu = min(self.args.n_gpu, 1)

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        _refusals.check_model(self.model)
        _refusals.check_training_step(self)
        _refusals.check_callbacks(self.callback_handler.callbacks)
        self._tugline_batches, self._tugline_grad_norm = [], None
        try:
            with self._tugline_event.withheld_from_the_loop():
                return super()._inner_training_loop(*args, **kwargs)
        finally:
            self._close_pipeline()

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Tensor | int | None = None
    ) -> Tensor:
        """Collects the batches of a step. The last call trains on all, and returns their loss."""
        if not self.is_in_train or self._tugline_grad_norm is not None:
            raise ConfigError(
                "training_step updates the weights, so only train() may call it, and only once for "
                "each batch"
            )
        model.train()
        assert self.optimizer is not None
        self.optimizer.train()  # type: ignore[attr-defined]
        divisor = self._loss_divisor(num_items_in_batch)
        batch = TrainerBatch(self._prepare_inputs(inputs), num_items_in_batch, divisor)
        self._tugline_batches.append(batch)
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)

        batches, self._tugline_batches = self._tugline_batches, []
        with self._tugline_event.around_a_step():
            loss, self._tugline_grad_norm = self._open_pipeline().step(batches)
        # With this, accelerate makes the loop's `optimizer.step()` do nothing.
        self.accelerator.sync_gradients = False
        return torch.tensor(loss, device=self.args.device)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """This comes before the pipeline is opened, and must not round the master weights."""
        if self._tugline_keywords.get("precision") and self.optimizer is not None:
            allow_masters_in(unwrapped(self.optimizer))
        super()._load_optimizer_and_scheduler(checkpoint)

    def _clip_grad_norm(self, model: nn.Module) -> None:
        """The stages have clipped the gradients."""

    def _get_grad_norm(self, model: nn.Module, grad_norm: object = None) -> float:
        norm, self._tugline_grad_norm = self._tugline_grad_norm, None
        if norm is None:
            raise ConfigError(
                f"{type(self).__name__}.training_step does not call super().training_step, which "
                "runs the pipeline; override compute_loss instead"
            )
        return norm

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        # Generation makes many short calls, each of another shape.
        run = None if getattr(self.args, "predict_with_generate", False) else self._tugline_run
        needs_only_loss = bool(prediction_loss_only) and not self._reads_model_outputs()
        with nullcontext() if run is None else run.forward.installed(needs_only_loss):
            return super().evaluation_loop(
                dataloader, description, prediction_loss_only, *args, **kwargs
            )

    def _reads_model_outputs(self) -> bool:
        return self.compute_loss_func is not None or any(
            getattr(getattr(self, name), "__func__", None) is not getattr(Trainer, name)
            for name in ("compute_loss", "prediction_step")
        )

    def _loss_divisor(self, num_items_in_batch: object) -> int:
        is_scaled = getattr(self, "loss_is_scaled_for_ga", None)
        if is_scaled is None:
            has_count = self.model_accepts_loss_kwargs and num_items_in_batch is not None
            is_scaled = has_count or self.compute_loss_func is not None
        return 1 if is_scaled else self.current_gradient_accumulation_steps

    def _open_pipeline(self) -> Run:
        if self._tugline_run is None or not self._tugline_run.fits(self):
            self._close_pipeline()
            self._tugline_run = Run(self, dict(self._tugline_keywords))
            # A subclass may have its own use for this name.
            if isinstance(self.pipeline, Pipeline | None):
                self.pipeline = self._tugline_run.pipeline
        return self._tugline_run

    def _close_pipeline(self) -> None:
        if self._tugline_run is not None:
            self._tugline_run.close()
            self._tugline_run = None


@functools.cache
def pipelined(trainer_class: _Subclass) -> _Subclass:
    """Returns a subclass of a `transformers.Trainer` class that trains on a pipeline.

    It takes that class's arguments, and `pipeline`.
    """
    if not (isinstance(trainer_class, type) and issubclass(trainer_class, transformers.Trainer)):
        raise ConfigError(
            f"pipelined takes a subclass of transformers.Trainer, not {trainer_class!r:.60}"
        )
    if trainer_class is transformers.Trainer:
        return cast(_Subclass, Trainer)

    def __init__(self: Trainer, *args: Any, pipeline: Any = None, **kwargs: Any) -> None:
        # The class's own constructor would not pass this on.
        if pipeline is not None:
            self._tugline_keywords = _refusals.checked_keywords(pipeline)
        super(made, self).__init__(*args, **kwargs)

    # Ours comes second, so the class's overrides wrap it as they would wrap transformers' own.
    bases = (trainer_class,) if issubclass(trainer_class, Trainer) else (trainer_class, Trainer)
    members = {"__init__": __init__, "__module__": "tugline.hf", "__doc__": trainer_class.__doc__}
    made: Any = type(trainer_class.__name__, bases, members)
    return cast(_Subclass, made)
