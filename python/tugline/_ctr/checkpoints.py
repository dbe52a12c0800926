"""The checkpoints of a click-through job: its dense state, table and position in the data."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from tugline._base.errors import CheckpointError, ConfigError
from tugline._base.native import core
from tugline._ctr.inputs import CHECKPOINT_KIND, same_files
from tugline._ctr.setup import Setup, identity_of
from tugline._ctr.state import Tensors, fetch_differences, fetch_state, under, with_captured_strides
from tugline._jobs.files.jobs import CheckpointTable, CtrJob
from tugline._jobs.fingerprints import check_unchanged
from tugline._sparse.table import SparseTable
from tugline._train.checkpoints.folder import Checkpoint, amend, checkpoint_transaction
from tugline._train.checkpoints.history import History
from tugline._train.checkpoints.identity import differences, other_experiment

# Some seconds of work for the default model. A pipeline's steps are far longer.
_DEFAULT_EVERY = 10_000


@dataclass
class Cursor:
    """How far a job has got. Checkpoints store these fields by name."""

    # These two begin with the counts of `init_from`.
    steps: int
    epochs_before: int
    # These two count only complete epochs.
    epochs: int = 0
    examples: int = 0
    steps_in_epoch: int = 0
    seconds: float = 0.0
    # The report's metrics for the epoch that is kept: the last, or under "auto" the best.
    figures: dict[str, Any] = field(default_factory=dict)
    validation: dict[str, Any] | None = None
    best_epoch: int = 0
    validation_losses: list[float] = field(default_factory=list)
    # The count and mean prediction of an epoch's rows before and after `Schedule.frozen_at`.
    first_rows: tuple[int, float] | None = None
    last_rows: tuple[int, float] | None = None
    # Under "auto", whether the best epoch's state has been restored.
    has_stopped: bool = False
    # What `Dump.flush` gave.
    dump: dict[str, int] | None = None
    # Once the job is over: its `report`, its `output` and its `test` files.
    ending: dict[str, Any] | None = None

    def has_trained(self, job: CtrJob) -> bool:
        return self.has_stopped if job.train.epochs == "auto" else self.epochs >= job.train.epochs


class Saved:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.checkpoint = Checkpoint(folder, CHECKPOINT_KIND)
        self.contents = self.checkpoint.contents
        self.cursor = Cursor(**self.contents["place"])
        self.table = self.checkpoint.tables["table"]
        self.tally: Tensor | None = self.checkpoint.tensors("metrics").get("tally")


class Checkpoints:
    def __init__(self, job: CtrJob, options: CheckpointTable, setup: Setup) -> None:
        """No other job can use the folder until `close`."""
        self._job, self._setup, self._accepts_changes = job, setup, options.accept_changes
        self.every = options.every if "every" in options.model_fields_set else _DEFAULT_EVERY
        self._files = setup.inputs.fingerprints
        self._settings = _settings_of(job, setup)
        self._history = History(Path(options.dir).absolute(), options.keep)

    def newest(self) -> Saved | None:
        """Returns the checkpoint to resume, if there is one, after checking it against the job."""
        if (folder := self._history.newest()) is None:
            return None
        saved = Saved(folder)
        files, cursor = same_files(saved.contents["files"], self._files), saved.cursor
        if cursor.ending is not None and self._job.init_from is not None and files != self._files:
            return None  # That was an earlier day.
        check_unchanged(folder, files, self._files)
        old, new = saved.contents["settings"], self._settings
        changed = {
            key: f"{key} is {new.get(key)} and was {old.get(key)}"
            for key in old | new
            # An earlier release's checkpoint lacks the keys that were added since.
            if old.get(key) != new.get(key) and (key in old or new[key] not in ("None", "[]"))
        }
        changes = [text for key, text in changed.items() if not key.startswith("[args]")]
        if list(files) != list(self._files):
            changes.append("the files of train come in another order")
        epochs, begun = self._job.train.epochs, cursor.epochs + (cursor.steps_in_epoch > 0)
        if epochs != "auto" and begun > epochs:
            changes.append(f"[train] epochs is {epochs}, and it is at {begun}")
        if changes:
            raise CheckpointError(
                f"the job cannot go on from {folder}: {'; '.join(changes)}; undo that, or give "
                "[checkpoint] another dir"
            )
        module = differences(saved.contents.get("identity", []), self._setup.identity)
        if (changed or module) and not self._accepts_changes:
            raise other_experiment(folder, "; ".join(changed.values()) or module, is_job=True)
        return saved

    def restore(self, saved: Saved, trainer: core.Trainer) -> None:
        common = saved.checkpoint.tensors("dense")
        state = self._with_captured_strides(saved, common)
        trainer.store(list(state), list(state.values()))
        for worker in self._other_workers():
            own = under(f"{worker}/", saved.checkpoint.tensors("workers"))
            if own:
                state = self._with_captured_strides(saved, common | own)
                trainer.store_in_worker(worker, list(own), [state[name] for name in own])

    def save(
        self, cursor: Cursor, trainer: core.Trainer, table: SparseTable, best: Tensors
    ) -> None:
        model = self._setup.model
        common = fetch_state(trainer, model)
        differing = list(common)
        if self._job.train.dense_mode != "k_step":
            differing = [name for name in model.state if name not in model.parameters]

        def write(folder: Path, written: int) -> None:
            with checkpoint_transaction(folder) as transaction:
                transaction.add_table("table", table)
                for name, tensor in common.items():
                    transaction.add("dense", name, tensor)
                for worker in self._other_workers():
                    for name, own in fetch_differences(trainer, worker, differing, common).items():
                        transaction.add("workers", f"{worker}/{name}", own)
                for name, tensor in best.items():
                    transaction.add("best", name, tensor)
                if cursor.steps_in_epoch:
                    transaction.add("metrics", "tally", trainer.tally())
                contents: dict[str, Any] = {"settings": self._settings, "files": self._files}
                contents |= {"identity": [self._setup.identity]}
                contents |= {"choices": self._setup.inputs.choices.model_dump()}
                transaction.commit(CHECKPOINT_KIND, contents | {"place": asdict(cursor)}, written)

        self._history.add(cursor.steps, write)

    def mark_finished(self, cursor: Cursor) -> None:
        """Records the job's end. The state stays unshrunk, so that more epochs can follow."""
        amend(self._history.folder_of(cursor.steps), {"place": asdict(cursor)})

    def close(self) -> None:
        self._history.close()

    def _other_workers(self) -> range:
        return range(1, len(self._setup.layout.worker_ranks))

    def _with_captured_strides(self, saved: Saved, tensors: Tensors) -> Tensors:
        try:
            return with_captured_strides(self._setup.model, tensors, str(saved.folder))
        except ConfigError as error:
            raise CheckpointError(str(error)) from None


def _settings_of(job: CtrJob, setup: Setup) -> dict[str, str]:
    """Returns the settings on which the saved cursor and state depend."""
    train = job.train.model_dump(include={"seed", "dense_mode", "shuffle_window"})
    train |= {"epochs": "auto"} if job.train.epochs == "auto" else {}
    tables = {
        "data": job.data.model_dump(exclude={"train", "test"}),
        "train": train
        | {
            "batch_size": setup.inputs.choices.batch_size,
            "workers": len(setup.layout.worker_ranks),
        },
        "dump": job.dump.model_dump() if job.dump else {},
        "args": job.args,
    }
    settings = {f"[{name}] {key}": v for name, table in tables.items() for key, v in table.items()}
    settings |= identity_of(setup.settings, job.table.optimizer) | {"init_from": job.init_from}
    return {key: repr(value) for key, value in settings.items()}
