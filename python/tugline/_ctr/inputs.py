"""The files of a click-through job, and what it takes over from a model or a checkpoint."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tugline._base.errors import ConfigError
from tugline._ctr.folder import SavedModel, read_model
from tugline._data.files import DataFile, files_of, opened
from tugline._data.schema import Schema
from tugline._jobs.files.ctr_tables import Normalize
from tugline._jobs.files.jobs import CtrJob
from tugline._jobs.fingerprints import fingerprint_of, name_of
from tugline._train.checkpoints.folder import read_manifest
from tugline._train.checkpoints.history import newest_in

CHECKPOINT_KIND = "ctr"


class Choices(BaseModel):
    """What a run decides at its start. Checkpoints store it, so that a resumed run agrees."""

    data: dict[str, Any]
    normalize: Normalize
    # It is 0 until `set_up` derives it from the number of rows.
    batch_size: int
    # Whether all files' rows are shuffled together, and the learning rate decays in each epoch.
    mixes: bool
    # The files that the model has been trained on already.
    left_out: list[str]


@dataclass
class Inputs:
    # The training files, without those in `choices.left_out`.
    train: list[DataFile]
    validation: list[DataFile]
    test: list[DataFile]
    # The fingerprints of all training files, if the job saves anything.
    fingerprints: dict[str, str]
    # The id under which a model remembers each training file.
    contents: list[str]
    earlier: SavedModel | None
    choices: Choices
    schema: Schema


def inputs_of(job: CtrJob) -> Inputs:
    data = job.data
    validation = (
        files_of("validation", data.validation) if isinstance(data.validation, list) else []
    )
    held_out = set(map(real_path_of, validation))
    train = [file for file in files_of("train", data.train) if real_path_of(file) not in held_out]
    if not train:
        raise ConfigError("[data]: `validation` holds out all files of `train`")
    test = files_of("test", data.test) if data.test else []
    earlier = None if job.init_from is None else _read_earlier(Path(job.init_from))
    fingerprints = fingerprints_of(train) if job.output or job.checkpoint else {}
    # Equal files in two partitions hold different rows.
    contents = {
        name: "/".join([fingerprint, *file.partition.values()])
        for file, (name, fingerprint) in zip(train, fingerprints.items(), strict=False)
    }
    choices = _resumed(job, train, fingerprints, earlier) or _choose(job, train, contents, earlier)
    left_out = set(choices.left_out)
    return Inputs(
        [file for file in train if _name(file) not in left_out],
        validation,
        test,
        fingerprints,
        list(contents.values()),
        earlier,
        choices,
        Schema.from_json(choices.data),
    )


def real_path_of(file: DataFile) -> str:
    """Returns a name that is the same for every path to the file."""
    return file.name if file.remote else os.path.realpath(file.name)


def fingerprints_of(files: list[DataFile]) -> dict[str, str]:
    found = {}
    for file in files:
        with opened(file) as streams:
            found[_name(file)] = fingerprint_of(streams.raw, file.size)
    return found


def same_files(then: dict[str, str], now: dict[str, str]) -> dict[str, str]:
    """`then` without the empty files that are no longer listed, such as _SUCCESS."""
    return {name: each for name, each in then.items() if name in now or not each.startswith("0:")}


def _name(file: DataFile) -> str:
    return file.name if file.remote else name_of(Path(file.name))


def _read_earlier(folder: Path) -> SavedModel:
    try:
        return read_model(folder.absolute())
    except ConfigError as error:
        raise type(error)(f"init_from: {error}") from None


def _choose(
    job: CtrJob, train: list[DataFile], contents: dict[str, str], earlier: SavedModel | None
) -> Choices:
    normalize, stored, known = job.model.normalize, None, set()
    if earlier is not None:
        stored = Schema.from_json(earlier.manifest.data)
        if "normalize" not in job.model.model_fields_set:
            normalize = earlier.manifest.model.normalize
        # With another output, each run starts from the same model, and so trains on a file once.
        if job.output and os.path.realpath(job.output) == os.path.realpath(job.init_from or ""):
            known = set(earlier.manifest.trained_on)
    return Choices(
        data=Schema.infer(job.data, train, stored).to_json(),
        normalize=normalize,
        batch_size=job.train.batch_size or 0,
        mixes=job.train.shuffle_window > 0,
        left_out=[name for name, content in contents.items() if content in known],
    )


def _resumed(
    job: CtrJob, train: list[DataFile], fingerprints: dict[str, str], earlier: SavedModel | None
) -> Choices | None:
    """Returns the choices of a checkpoint on these files. `Checkpoints` checks the rest."""
    folder = newest_in(Path(job.checkpoint.dir).absolute()) if job.checkpoint else None
    manifest = read_manifest(folder) if folder else None
    if manifest is None or manifest["kind"] != CHECKPOINT_KIND:
        return None
    contents = manifest["contents"]
    if same_files(contents["files"], fingerprints) != fingerprints:
        return None
    if "choices" in contents:
        choices = Choices.model_validate(contents["choices"])
    else:
        choices = _before_choices(job, train, contents["settings"], earlier)
    given = {"batch_size": job.train.batch_size} | job.model.model_dump(
        include={"normalize"}, exclude_unset=True
    )
    return choices.model_copy(update={key: v for key, v in given.items() if v is not None})


def _before_choices(
    job: CtrJob, train: list[DataFile], settings: dict[str, str], earlier: SavedModel | None
) -> Choices:
    """Rebuilds the choices of an older checkpoint: literal keys, and files read in order."""
    stored = Schema.from_json(earlier.manifest.data) if earlier else None
    fields = Schema.infer(job.data, [replace(file, partition={}) for file in train], stored).fields
    return Choices.model_validate(
        {
            "data": Schema(
                fields.replace(key_rule="literal", verbatim=[], date_orders={})
            ).to_json(),
            "normalize": settings["[model] normalize"].strip("'"),
            "batch_size": settings["[train] batch_size"],
            "mixes": False,
            "left_out": [],
        }
    )
