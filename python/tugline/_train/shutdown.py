"""Shuts a pipeline down, whether it is closed, garbage-collected or left open at exit."""

import warnings

from tugline._base.errors import CheckpointError, Error
from tugline._base.native import core
from tugline._base.torch_private import DisableTorchFunction, disable_dispatch_modes
from tugline._cluster.handles import deferring_interrupt
from tugline._graphs.optimizer import StageOptimizer
from tugline._train.checkpoints.manager import CheckpointManager
from tugline._train.gradients import StepGradients
from tugline._train.meta_weights import MetaWeights
from tugline._train.state import StateMirror


class Shutdown:
    def __init__(
        self,
        stages: core.Pipeline,
        state: StateMirror,
        optimizer: StageOptimizer,
        gradients: StepGradients,
        meta: MetaWeights,
        manager: CheckpointManager | None,
    ) -> None:
        self._stages, self._state, self._gradients = stages, state, gradients
        self._optimizer, self._meta, self._manager = optimizer, meta, manager
        # A run that has diverged saves no last checkpoint.
        self.saves_last = True
        self._has_weights = False
        self._warnings: list[str] = []

    def write_back(self) -> None:
        self._warnings, self._has_weights = [], False
        try:
            self._save_last()
            self._state.write_back()
            self._has_weights = True
        except Error as error:
            self._warnings = [
                "nothing was written back to the model, so its weights of other ranks than 0 may "
                f"be of an earlier step: {error}"
            ]

    def end(self) -> None:
        try:
            with deferring_interrupt():
                self._take_optimizer_state()
        finally:
            self._end()

    def _take_optimizer_state(self) -> None:
        """Rank 0's stage frees what it holds meanwhile, so that nothing is here twice."""
        if not (self._has_weights and self._state.optimizer.is_behind()):
            return
        try:
            self._state.store({}, [x.values for x in self._stages.gradient_names().values()])
            self._state.optimizer.pull(moves=True)
        except Error as error:
            self._warnings.append(
                "nothing was written back to some or all of the optimizer's state, so that may be "
                f"of an earlier step: {error}"
            )

    def _end(self) -> None:
        self._gradients.close()
        self._meta.unguard()
        self._state.remove_hooks()
        try:
            self._stages.close()
        finally:
            if self._manager is not None:
                self._manager.close()
        # This waits until the stages have freed their memory.
        self._optimizer.move_state_to_parameters()
        for message in self._warnings:
            warnings.warn(message, stacklevel=3)

    def close(self) -> None:
        """The garbage collector may call this at any point, even during a capture."""
        with disable_dispatch_modes(), DisableTorchFunction():
            try:
                self.write_back()
            finally:
                self.end()

    def _save_last(self) -> None:
        if self._manager is None:
            return
        try:
            self._manager.wait()
            if self.saves_last:
                self._state.refresh()
                self._manager.finish()
        except CheckpointError as error:
            self._warnings.append(f"the last checkpoint was not saved: {error}")
