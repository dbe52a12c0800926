"""The checkpoints of a click-through job: its dense state, its table and its place in the data."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from tugline._checkpoints.folder import Checkpoint, amend, drafting_checkpoint
from tugline._checkpoints.history import History
from tugline._checkpoints.identity import differences, other_experiment
from tugline._ctr.setup import Setup, identity_of
from tugline._ctr.state import Tensors, adopted, fetch_differences, fetch_state
from tugline._errors import CheckpointError, ConfigError
from tugline._job_files.jobs import CheckpointTable, CtrJob
from tugline._jobs.fingerprints import check_unchanged, fingerprints_of
from tugline._native import core
from tugline._sparse.table import SparseTable

_KIND = "ctr"
# Some seconds of work for the default model. A pipeline's steps are far longer.
_DEFAULT_EVERY = 10_000


@dataclass
class Place:
    """How far a job has got."""

    # These two begin with the counts of `init_from`.
    steps: int
    epochs_before: int
    # Of the epochs that are complete.
    epochs: int = 0
    examples: int = 0
    steps_in_epoch: int = 0
    seconds: float = 0.0
    # The report's, for the last complete epoch.
    figures: dict[str, Any] = field(default_factory=dict)
    # What `Dump.settle` gave.
    dump: dict[str, int] | None = None
    # Once the job is over: its `report`, its `output` and its `test` files.
    ending: dict[str, Any] | None = None


class Saved:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.checkpoint = Checkpoint(folder, _KIND)
        self.contents = self.checkpoint.contents
        self.place = Place(**self.contents["place"])
        self.table = self.checkpoint.tables["table"]
        self.tally: Tensor | None = self.checkpoint.tensors("metrics").get("tally")


class Checkpoints:
    def __init__(self, job: CtrJob, options: CheckpointTable, setup: Setup) -> None:
        """No other job can use the folder until `close`."""
        self._job, self._setup, self._accepts_changes = job, setup, options.accept_changes
        self.every = options.every if "every" in options.model_fields_set else _DEFAULT_EVERY
        self._files: dict[str, str] = {}
        self._settings = _settings_of(job, setup)
        self._history = History(Path(options.dir).absolute(), options.keep)

    def newest(self) -> Saved | None:
        """The one to go on from, if there is one. It is checked against the job."""
        self._files = fingerprints_of(self._setup.train_files)
        if (folder := self._history.newest()) is None:
            return None
        saved = Saved(folder)
        files, place = saved.contents["files"], saved.place
        if place.ending is not None and self._job.init_from is not None and files != self._files:
            return None  # That was an earlier day.
        check_unchanged(folder, files, self._files)
        old, new = saved.contents["settings"], self._settings
        changed = {
            key: f"{key} is {new.get(key)} and was {old.get(key)}"
            for key in old | new
            if old.get(key) != new.get(key)
        }
        changes = [text for key, text in changed.items() if not key.startswith("[args]")]
        if list(files) != list(self._files):
            changes.append("the files of train come in another order")
        if (begun := place.epochs + (place.steps_in_epoch > 0)) > self._job.train.epochs:
            changes.append(f"[train] epochs is {self._job.train.epochs}, and it is at {begun}")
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
        state = self._adopted(saved, common)
        trainer.store(list(state), list(state.values()))
        for worker in self._other_workers():
            own = _under(f"{worker}/", saved.checkpoint.tensors("workers"))
            if own:
                state = self._adopted(saved, common | own)
                trainer.store_in_worker(worker, list(own), [state[name] for name in own])

    def save(self, place: Place, trainer: core.Trainer, table: SparseTable) -> None:
        model = self._setup.model
        common = fetch_state(trainer, model)
        differing = list(common)
        if self._job.train.dense_mode != "k_step":
            differing = [name for name in model.state if name not in model.parameters]

        def write(folder: Path, written: int) -> None:
            with drafting_checkpoint(folder) as draft:
                draft.add_table("table", table)
                for name, tensor in common.items():
                    draft.add("dense", name, tensor)
                for worker in self._other_workers():
                    for name, own in fetch_differences(trainer, worker, differing, common).items():
                        draft.add("workers", f"{worker}/{name}", own)
                if place.steps_in_epoch:
                    draft.add("metrics", "tally", trainer.tally())
                contents: dict[str, Any] = {"settings": self._settings, "files": self._files}
                contents |= {"identity": [self._setup.identity]}
                draft.commit(_KIND, contents | {"place": asdict(place)}, written)

        self._history.add(place.steps, write)

    def mark_finished(self, place: Place) -> None:
        """Its state stays that of before the shrink, from which more epochs can go on."""
        amend(self._history.folder_of(place.steps), {"place": asdict(place)})

    def close(self) -> None:
        self._history.close()

    def _other_workers(self) -> range:
        return range(1, len(self._setup.layout.worker_ranks))

    def _adopted(self, saved: Saved, tensors: Tensors) -> Tensors:
        try:
            return adopted(self._setup.model, tensors, str(saved.folder))
        except ConfigError as error:
            raise CheckpointError(str(error)) from None


def _settings_of(job: CtrJob, setup: Setup) -> dict[str, str]:
    """Those that give the place and the state their meaning."""
    train = job.train.model_dump(include={"batch_size", "seed", "dense_mode", "shuffle_window"})
    tables = {
        "data": job.data.model_dump(exclude={"train", "test"}),
        "train": train | {"workers": len(setup.layout.worker_ranks)},
        "dump": job.dump.model_dump() if job.dump else {},
        "args": job.args,
    }
    settings = {f"[{name}] {key}": v for name, table in tables.items() for key, v in table.items()}
    settings |= identity_of(job.model, job.table.optimizer) | {"init_from": job.init_from}
    return {key: repr(value) for key, value in settings.items()}


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}
