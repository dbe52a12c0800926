"""`tugline.Pipeline`."""

import logging
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import TracebackType
from typing import Any, Literal, Self
from urllib.parse import quote

import torch
from torch import Tensor, nn

from tugline._base import checks
from tugline._base.errors import ConfigError, NodeError, OpError
from tugline._base.native import core
from tugline._base.source import warn
from tugline._capture.step import LossFn
from tugline._capture.target import first_gpu
from tugline._cluster.cluster import Cluster
from tugline._cluster.handles import JobLock, Node, StrPath, closer_of, tracing
from tugline._sparse.embedding import tables_in
from tugline._storage.weights.save import save_weights
from tugline._storage.weights.weights import Weights
from tugline._train import options
from tugline._train.access_hooks import no_access_hooks
from tugline._train.checkpoints.checkpoint import (
    Checkpoints,
    PendingSave,
    explaining_losses,
    open_checkpoint,
    tree_in,
)
from tugline._train.checkpoints.experiment import Experiment
from tugline._train.checkpoints.folder import MANIFEST
from tugline._train.checkpoints.history import History, newest_in
from tugline._train.checkpoints.journal import JournaledStages
from tugline._train.checkpoints.manager import CheckpointManager
from tugline._train.evaluation import Evaluation
from tugline._train.grad_property import sources_hidden
from tugline._train.gradients import StepGradients
from tugline._train.layouts.chooser import LayoutChooser
from tugline._train.loading.dealer import Dealer
from tugline._train.loading.loader import LazyBatch, loaded
from tugline._train.meta_weights import MetaWeights
from tugline._train.optimizers import Optimizers, for_stages
from tugline._train.plan import Plan
from tugline._train.programs import Programs, Purpose, training_purpose
from tugline._train.recovery import Recovery
from tugline._train.shutdown import Shutdown
from tugline._train.state import StateMirror
from tugline._train.table_steps import TableSteps
from tugline._train.whole_weights import describe_whole_weights

# `tugline run` adds a hook here, which is called for each pipeline that a script opens.
open_hooks: list[Callable[[core.Pipeline], None]] = []

_MAX_SKIPPED_IN_A_ROW = 10


class Pipeline:
    """Trains an unmodified model on one or more processes, of which the caller is the first.

    A step gives the loss and the gradients of the whole batch. Between steps, `model` and
    `optimizer` may be read and written as in plain PyTorch, and `.grad` may be read.

    Args:
        model: Any module, on the CPU, on a GPU or, with `weights`, on the meta device.
        loss_fn: `loss_fn(model, batch)` returns the loss of a batch, or a dict
            with "loss", or "loss_sum" and "count", and any scalars for `metrics`.
        optimizer: One of any kind, or a list of them over separate parameters. SGD, Adam and AdamW
            run in C++. Each step reads the hyperparameters.
        ranks: The processes in all, by default a launcher's. The planner chooses whichever of
            `stages`, `replicas` and `tensor_parallel` is not given. Without it, `stages`, `split`
            or `tensor_parallel` makes the other degrees 1, and `replicas` or `cluster` alone has 2
            stages. With none of them, the planner takes what is fastest on this host.
        stages: The processes along each replica's pipeline.
        micro_batches: How many micro-batches each batch is cut into. "auto" is the planner's
            choice, but 8 under "exact", and 1 for a model that writes a buffer. With a number,
            layers such as BatchNorm see each micro-batch separately.
        split: "auto", or the paths of the modules that begin stages 1, 2, ...
        schedule: "1f1b" keeps few micro-batches in flight; "gpipe" may keep all; "zero_bubble" is
            "1f1b" with weight gradients computed in the bubbles; "interleaved" gives each process
            two chunks of the model. "auto" simulates them, and takes the fastest.
        numerics: "exact" gives the same bits under every layout; "fast" may round differently.
        replicas: Data-parallel copies of the pipeline. They divide each batch's micro-batches, and
            sum their gradients. Buffers that a step writes get the first replica's values.
        precision: "bfloat16" computes under autocast, with float32 master weights, gradient sums
            and optimiser state. The model's tensors keep their dtypes.
        tensor_parallel: The ranks that share each stage's large weights.
        shard_weights: Replicas also divide the weights, and gather them for use.
        memory_mb: The most MiB that a rank may hold, above an idle rank's. By default it is the
            rank's share of its host, cgroup or GPU. The first step refuses a job that needs more.
        clip_grad_norm: Clips the norm of all gradients, over all stages, to this value.
        recompute: Activation checkpointing: keep few activations, and recompute the rest. By
            default, stages do so as far as `memory_mb` calls for.
        seed: Seeds dropout and other random ops. By default it follows `torch.manual_seed`.
        threads: The intra-op threads of each stage. By default the ranks divide the cores.
        device: "cuda" gives each process a GPU, counting from 0, and "cuda:2" counts from 2. By
            default it is the model's device. The stages copy what they need, wherever it is.
        weights: A safetensors file or folder. Each stage loads its part of the tensors on the
            meta device from it. Get the trained weights with `save_weights`.
        cluster: Wait for nodes to join, from this host or others, instead of starting them.
        recovery: Save checkpoints periodically, and resume from the last when a node is lost.
        timeout: The seconds without a heartbeat after which a node counts as lost.

    Raises:
        ConfigError: An argument cannot be used.
        NodeError: A node did not start.
        CheckpointError: The folder of `recovery` is in use, damaged or of another experiment.
    """

    __module__ = "tugline"

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFn,
        optimizer: Optimizers,
        *,
        ranks: int | None = None,
        stages: int | None = None,
        micro_batches: int | Literal["auto"] = "auto",
        split: Literal["auto"] | Sequence[str] = "auto",
        schedule: Literal["auto", "1f1b", "gpipe", "interleaved", "zero_bubble"] = "auto",
        numerics: Literal["fast", "exact"] = "fast",
        replicas: int | None = None,
        tensor_parallel: int | None = None,
        shard_weights: bool | None = None,
        memory_mb: float | None = None,
        precision: Literal["bfloat16"] | None = None,
        clip_grad_norm: float | None = None,
        recompute: bool | None = None,
        seed: int | None = None,
        threads: int | None = None,
        device: str | torch.device | None = None,
        weights: StrPath | None = None,
        cluster: Cluster | None = None,
        recovery: Recovery | None = None,
        timeout: float = 30.0,
    ) -> None:
        settings = options.pipeline_settings(
            model,
            stages,
            micro_batches,
            split,
            schedule,
            numerics,
            seed,
            threads,
            timeout,
            clip_grad_norm,
            recompute,
            weights=weights,
            cluster=cluster,
            replicas=replicas,
            recovery=recovery,
            device=device,
            precision=precision,
            ranks=ranks,
            tensor_parallel=tensor_parallel,
            shard_weights=shard_weights,
            memory_mb=memory_mb,
        )
        history = None
        if recovery is not None:
            history = History(checks.absolute_path("dir", recovery.dir), recovery.keep)
        try:
            self._open(model, loss_fn, optimizer, settings, history)
            if self._manager is not None and (folder := self._manager.history.newest()):
                message = self._manager.resume(open_checkpoint(folder))
                logging.getLogger("tugline").warning("tugline: %s", message)
        except BaseException:
            self._abandon()
            if history is not None:
                history.close()
            raise

    @classmethod
    def _with_settings(
        cls,
        model: nn.Module,
        loss_fn: LossFn,
        optimizer: Optimizers,
        settings: options.Settings,
        history: History | None,
        job_args: Mapping[str, Any],
    ) -> Self:
        """Opens a pipeline for a job file, which can say more than the keywords can."""
        pipeline = cls.__new__(cls)
        pipeline._open(model, loss_fn, optimizer, settings, history, job_args)
        return pipeline

    def _open(
        self,
        model: nn.Module,
        loss_fn: LossFn,
        optimizer: Optimizers,
        settings: options.Settings,
        history: History | None,
        job_args: Mapping[str, Any] | None = None,
    ) -> None:
        if not callable(loss_fn):
            raise ConfigError(f"loss_fn must be callable, not a {type(loss_fn).__name__}")
        self._model, self._settings = model, settings
        self._optimizer = for_stages(optimizer, model, settings.may_divide, settings.has_masters)
        self._weights = Weights(model, settings.weights, self._optimizer.param_groups)
        recovery = settings.recovery
        self._core = (
            core.Pipeline(settings.planner, settings.job)
            if recovery is None
            else JournaledStages(settings.planner, settings.job, recovery.restarts)
        )
        chooser = LayoutChooser(self._core, settings)
        self._job_lock = JobLock()
        self._state = StateMirror(
            self._core, self._optimizer, self._weights, settings, self._job_lock
        )
        self._checkpoints = Checkpoints(model, self._optimizer, self._state, self._core)
        self._manager: CheckpointManager | None = None
        if recovery is not None:
            assert history is not None
            assert isinstance(self._core, JournaledStages)
            experiment = Experiment(recovery, self._checkpoints, loss_fn, job_args)
            self._manager = CheckpointManager(
                recovery, history, experiment, self._checkpoints, self._core
            )
            self._state.journal = self._core
            self._core.plan_again = chooser.plan_again if settings.may_shrink else None
        self._gradients = StepGradients(self._core, self._state, self._optimizer)
        self._meta = MetaWeights(self._weights.empty_tensors(), self._state)
        self._shutdown = Shutdown(
            self._core, self._state, self._optimizer, self._gradients, self._meta, self._manager
        )
        self._end_nodes = closer_of(self, self._shutdown, self._job_lock)
        for hook in open_hooks:
            hook(self._core)
        self._nodes = self._core.nodes()
        self._model_device = first_gpu(model.parameters())
        self._metrics: dict[str, float] = {}
        self._skipped_in_a_row = 0
        self._steps = TableSteps(model, self._core, self._state, self._optimizer)

        def programs_for(function: LossFn, purpose: Purpose) -> Programs:
            parts = self._optimizer, self._state, settings, purpose, self._steps.lookups
            return Programs(self._core, model, function, *parts, chooser)

        self._programs = programs_for(loss_fn, training_purpose(settings))
        self._dealer = Dealer(self._core, self._programs, self._steps, settings)
        self._evaluation = Evaluation(model, loss_fn, programs_for)
        reset, note_nodes = map(weakref.WeakMethod, (self._reset, self._note_nodes))
        chooser.reset = lambda: reset()()  # type: ignore[misc]
        chooser.on_layout = lambda: note_nodes()()  # type: ignore[misc]

    def _reset(self) -> None:
        self._evaluation.drop_all()
        self._state.reset()

    def _note_nodes(self) -> None:
        self._nodes = self._core.nodes()

    def _abandon(self) -> None:
        """Cleans up after a failed start, and saves nothing."""
        if hasattr(self, "_end_nodes"):
            self._shutdown.saves_last = False
            self._end_nodes()

    @property
    def nodes(self) -> list[Node]:
        """The processes in rank order, each with `rank`, `host` and `pid`."""
        if self._manager is not None:
            self._nodes = self._manager.stages.latest_nodes
        return [Node(rank, *node) for rank, node in enumerate(self._nodes)]

    @property
    def steps_done(self) -> int:
        """The number of steps so far, including skipped ones."""
        return self._core.steps_done

    @property
    def skipped_steps(self) -> int:
        """The number of steps that changed nothing, as the loss or a gradient was not finite."""
        return self._checkpoints.skipped_steps

    @property
    def plan(self) -> Plan | None:
        """How the latest step was laid out and cut, and why. It is None before the first step."""
        if not (latest := self._programs.latest):
            return None
        count = sum(len(parts) for _, parts in latest)
        reasons = self._programs.reasons(latest[0][0])
        estimate = self._core.estimate(min(count, options.MAX_PLANNED_MICRO_BATCHES))
        return Plan.of(estimate, count, [*reasons, *describe_whole_weights(estimate)])

    @property
    def metrics(self) -> dict[str, float]:
        """The other scalars that the latest loss returned, and `grad_norm` when clipping."""
        return dict(self._metrics)

    def step(self, batch: Any = None, *, micro_batches: Iterable[Any] | None = None) -> float:
        """Trains on one batch and returns its loss. Waits with the GIL released.

        `batch` is a pytree of tuples, lists, dicts and dataclasses, or comes from a `DataLoader` of
        tugline's. A new kind of batch is captured first. Or give `micro_batches`, whose gradients
        are accumulated, weighted by their rows. A step that is not finite is skipped with a
        warning, and returns NaN.

        Raises:
            ConfigError: The batch, or a change to the model or the optimizer, cannot be used, or no
                layout fits in memory.
            CaptureError: The model or the loss cannot be recorded.
            OpError: A kernel failed, or this is the tenth step in a row that is not finite. The
                step is undone, as it is after Ctrl-C.
            NodeError: A node is lost, and no `recovery` has replaced it. Only `close` can follow.
            CheckpointError: The last periodic checkpoint was not written, or the schedule of a
                resumed pipeline has started over. This step was not made.
        """
        with self._call():
            if self._manager is not None:
                self._manager.before_step()
            trees = _batches(batch, micro_batches)
            is_last_chance = self._skipped_in_a_row + 1 >= _MAX_SKIPPED_IN_A_ROW
            kind = core.StepKind.TRAIN_AND_EXPLAIN if is_last_chance else core.StepKind.TRAIN
            self._gradients.before_step()
            if isinstance(batch, LazyBatch):
                output = self._dealer.run(batch, kind)
            else:
                trees = [*map(loaded, trees)]
                output = self._programs.run(trees, micro_batches is not None, self._steps, kind)
            self._gradients.after_step(is_skipped=bool(output.not_finite))
            self._metrics = output.metrics
            self._optimizer.mark_stepped()
            self._skipped_in_a_row = self._skipped_in_a_row + 1 if output.not_finite else 0
            self._checkpoints.skipped_steps += bool(output.not_finite)
            self._shutdown.saves_last = self._skipped_in_a_row < _MAX_SKIPPED_IN_A_ROW
            if self._manager is not None and self._manager.is_automatic:
                self._manager.after_step(is_skipped=bool(output.not_finite))
        if output.not_finite and is_last_chance:
            raise OpError(
                f"{self._skipped_in_a_row} steps in a row were not finite, up to step "
                f"{self.steps_done}, and none of them changed the model: {output.not_finite}"
            )
        if output.not_finite:
            warn(f"step {self.steps_done} was skipped, because {output.not_finite}")
        return output.loss

    def grad_norms(self) -> dict[str, float]:
        """Returns the 2-norm of each gradient that the latest step applied, by parameter name.

        The stages compute them, and send no gradient. A parameter that got none is left out. The
        norms are those after clipping, and NaN if the step was skipped.
        """
        with self._call():
            return self._gradients.norms(self._model)

    def evaluate(self, batch: Any, fn: Callable[[Any, Any], Any] | None = None) -> Any:
        """Runs the current weights in eval mode, without gradients, and raises as `step` does.

        Returns the loss, as a float, or else what `fn(model, batch)` does, with a 0-d tensor as
        one element.
        """
        if fn is not None and not callable(fn):
            raise ConfigError(f"fn must be callable, not a {type(fn).__name__}")
        with self._call():
            batch = loaded(batch)
            if fn is not None:
                return self._evaluation.outputs(batch, fn, self._steps, self._model_device)
            output = self._evaluation.loss(batch, self._steps)
            self._metrics = output.metrics
            return output.loss

    @contextmanager
    def _call(self) -> Iterator[None]:
        with self._job_lock, sources_hidden():
            self._check_open()
            self._meta.check_not_gathered()
            self._meta.unguard()
            try:
                yield
            except NodeError:
                raise
            except BaseException:
                self._state.restore_hooks()
                raise
            else:
                self._state.restore_hooks()
            finally:
                self._meta.guard()

    @contextmanager
    def gathered_weights(self) -> Iterator[None]:
        """Gives a model on the meta device its current weights for a `with` block, as for sampling.

        This process holds them all meanwhile. For a model with values of its own it does nothing.

        Raises:
            ConfigError: The block changes one of those weights, or calls the pipeline.
        """
        with self._call():
            values = self._meta.values(self._model_device)
        with self._meta.filled_with(values):
            yield

    def state_dict(self) -> dict[str, Any]:
        """Returns a copy of the current weights and buffers, under the model's own keys."""
        with self._call():
            self._state.refresh()
            with no_access_hooks():
                state = self._model.state_dict(keep_vars=True)
            copies: dict[int, Tensor] = {}
            for key, entry in state.items():
                if isinstance(entry, Tensor):
                    if id(entry) not in copies:
                        copies[id(entry)] = self._state.value_of(entry).clone()
                    state[key] = copies[id(entry)]
            return state

    def save(self, dir: StrPath, extra: Any = None) -> None:
        """Writes a checkpoint that opens under any layout. Each rank writes its own part.

        It replaces a checkpoint in that folder atomically, and leaves other files alone.

        Args:
            dir: The folder, on this host. It is made if need be. Rank 0 writes for the ranks of
                hosts that do not share it.
            extra: A pytree of plain values and tensors, such as a scheduler's state.

        Raises:
            CheckpointError: The folder cannot be written, or `extra` is not plain.
        """
        with self._call():
            folder = checks.absolute_path("dir", dir)
            self._state.refresh()
            if self._steps.trains_other_tables():
                warn("a SparseEmbedding outside the model is left out; save its table too")
            if self._manager is None:
                with explaining_losses(self._core):
                    PendingSave(self._checkpoints, extra, snapshots=False).write(folder)
            else:
                self._manager.save(folder, extra)

    def load(self, dir: StrPath) -> Any:
        """Resumes from a checkpoint, or from the newest of a `Recovery`, and returns its `extra`.

        Raises:
            CheckpointError: It is damaged, or of another model. Nothing has changed.
        """
        with self._call():
            folder = checks.absolute_path("dir", dir)
            if self._manager is not None:
                self._manager.wait()
            if not os.path.lexists(folder / MANIFEST):
                folder = newest_in(folder) or folder
            saved = open_checkpoint(folder)
            if self._manager is None:
                with explaining_losses(self._core):
                    self._checkpoints.verify(saved)
                self._checkpoints.load(saved, tree_in(saved, "groups"))
            else:
                self._manager.load(saved)
            return tree_in(saved, "extra")

    def save_weights(
        self, dir: StrPath, dtype: torch.dtype | None = None, trainable_only: bool = False
    ) -> None:
        """Writes the current weights to a folder in Hugging Face's sharded layout.

        One shard is in memory at a time. Weights in that folder are replaced atomically, and its
        other files are left alone. peft's adapters are merged into what is written.

        Args:
            dir: The folder. It is made if need be.
            dtype: Casts the floating-point tensors. By default each keeps its own.
            trainable_only: Writes only the parameters that require grad. For a peft model, it
                writes the adapters in peft's layout.

        Raises:
            ConfigError: An argument cannot be used, or an adapter cannot be merged.
            CheckpointError: The folder cannot be written.
        """
        with self._call():
            folder = checks.absolute_path("dir", dir)
            self._weights.check_not_in(folder)
            self._state.refresh()
            with no_access_hooks():
                value_of, origin = self._state.value_of, self._weights.origin
                save_weights(self._model, value_of, folder, dtype, trainable_only, origin)
            for path, table in tables_in(self._model).items():
                table.save(folder / f"{quote(path or 'model', safe='')}.table")

    def trace(self, path: StrPath) -> AbstractContextManager[None]:
        """Writes the steps of a `with` block as one timeline of all ranks, for Perfetto."""
        self._check_open()
        return tracing(self._core, self._job_lock, path)

    def close(self) -> None:
        """Copies the other ranks' state into the model and the optimizer, and stops those ranks.

        That also happens if the pipeline is collected, or at exit. Tensors on the meta device get
        nothing: call `save_weights` first. If a node is lost, it warns. Later calls do nothing.
        """
        with self._job_lock:
            if self._end_nodes.alive:
                self._meta.check_not_gathered()
                # Ctrl-C here leaves the pipeline open, so that another `close` loses nothing.
                self._shutdown.write_back()
                self._end_nodes.detach()
                self._shutdown.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def _check_open(self) -> None:
        self._job_lock.check_process("pipeline")
        if not self._end_nodes.alive:
            raise ConfigError("the pipeline is closed; the model has its weights")


def _batches(batch: Any, micro_batches: Iterable[Any] | None) -> list[Any]:
    if micro_batches is None:
        return [batch]
    if batch is not None:
        raise ConfigError("give step either a batch or micro_batches, not both")
    is_one_batch = isinstance(micro_batches, Tensor | Mapping)
    is_list = isinstance(micro_batches, Iterable) and not is_one_batch
    if not (given := list(micro_batches) if is_list else []):
        raise ConfigError(f"micro_batches must be a list of batches, not {micro_batches!r:.40}")
    return given
