"""Checks a click-through job and readies its model, before any actor starts."""

import os
from dataclasses import dataclass
from pathlib import Path

from tugline._base.errors import ConfigError
from tugline._ctr.capture import Captured, DenseModel
from tugline._ctr.dump import check_dump, outputs_for
from tugline._ctr.folder import Manifest, check_portable, check_replaceable
from tugline._ctr.inputs import Inputs, inputs_of
from tugline._ctr.models import Sizes, sizes_of
from tugline._ctr.parameter_server import Layout, first_gpu, layout_of
from tugline._ctr.schedule import batch_size_for, rows_for_full_batches
from tugline._ctr.state import with_captured_strides
from tugline._ctr.training_rows import TrainingRows
from tugline._data.schema import Schema
from tugline._jobs.files.ctr_tables import ModelTable
from tugline._jobs.files.jobs import CtrJob
from tugline._train.checkpoints.identity import Identity, describe


@dataclass
class Setup:
    inputs: Inputs
    # Only the first rows have been read.
    rows: TrainingRows
    # [model], with what the job leaves open filled in.
    settings: ModelTable
    sizes: Sizes
    layout: Layout
    # The model with its initial state, except for the statistics of the dense inputs.
    model: Captured
    output: Path | None
    # Only a model from an entry needs this. The settings fully describe a built-in one.
    identity: Identity


def set_up(job: CtrJob) -> Setup:
    _refuse_unused_keys(job)
    layout = layout_of(job)
    output = None if job.output is None else Path(job.output).absolute()
    if output is not None:
        check_replaceable(output)
        others = {
            "[dump]: folder": job.dump and job.dump.folder,
            "[checkpoint]: dir": job.checkpoint and job.checkpoint.dir,
        }
        for key, path in others.items():
            if path and Path(os.path.realpath(path)).is_relative_to(output.resolve()):
                raise ConfigError(f"{key} must be outside the job's output")
    inputs = inputs_of(job)
    schema, choices, workers = inputs.schema, inputs.choices, len(layout.worker_ranks)
    settings = job.model.model_copy(update={"normalize": choices.normalize})
    sizes = sizes_of(settings, job.table.optimizer, len(schema.slots), len(schema.dense))
    # A file that does not fit must not come to light only after the training.
    for files in (inputs.validation, inputs.test):
        next(schema.reader(files, True, job.data.skip_bad_rows).chunks(), None)
    if inputs.earlier is not None:
        _check_fit(job, settings, inputs.earlier.manifest, schema)

    rows = TrainingRows(job, inputs)
    rows.read(until=1 if choices.batch_size else rows_for_full_batches(workers))
    # A small day's data must not lower the batch size of a model that was trained on large ones.
    least = inputs.earlier.manifest.batch_size if inputs.earlier else 1
    choices.batch_size = choices.batch_size or batch_size_for(rows.count, workers, least)
    model = DenseModel(job, settings, sizes, choices.batch_size)
    identity = describe(model.module) if job.model.entry else {}
    captured = model.capture(outputs_for(job.dump))
    if inputs.earlier is not None:
        subject = f"init_from = {job.init_from!r}"
        captured.state = with_captured_strides(captured, inputs.earlier.tensors, subject)
    if output is not None:
        try:
            check_portable(captured.message["predict"])
        except ConfigError as error:
            raise ConfigError(f"output: {error}") from None
    if job.dump is not None:
        check_dump(job.dump, list(captured.state))
    return Setup(inputs, rows, settings, sizes, layout, captured, output, identity)


def _refuse_unused_keys(job: CtrJob) -> None:
    """Refuses a key that would have no effect, since it shows a misunderstanding."""
    model, is_data_norm = job.model, job.model.normalize == "data_norm"
    counts_clicks = job.table.optimizer == "show_click"
    needs = [
        ("model", "type", not model.entry, "a model without entry"),
        ("model", "hidden", not model.entry, "a model without entry"),
        ("model", "cvm", counts_clicks, 'the optimizer "show_click"'),
        ("table", "decay", counts_clicks, 'the optimizer "show_click"'),
        ("table", "delete_threshold", counts_clicks, 'the optimizer "show_click"'),
        ("model", "scale_datanorm", is_data_norm, 'normalize = "data_norm"'),
        ("model", "sync_stats", is_data_norm, 'normalize = "data_norm"'),
        ("train", "gpu_memory_mb", first_gpu(job) is not None, 'device = "cuda"'),
        ("train", "k", job.train.dense_mode == "k_step", 'dense_mode = "k_step"'),
    ]
    for table, key, is_met, need in needs:
        if key in getattr(job, table).model_fields_set and not is_met:
            raise ConfigError(f"[{table}]: the key {key!r} is only for {need}")
    if model.sync_stats and job.train.dense_mode != "sync":
        raise ConfigError("[model]: the key 'sync_stats' is only for dense_mode = \"sync\"")
    if job.args and not model.entry:
        raise ConfigError("[args] are only for the entry of [model], and it has none")


def _check_fit(job: CtrJob, settings: ModelTable, earlier: Manifest, schema: Schema) -> None:
    old = identity_of(earlier.model, earlier.table_optimizer)
    new = identity_of(settings, job.table.optimizer)
    changes = [f"{key} is {new[key]!r} and was {old[key]!r}" for key in new if new[key] != old[key]]
    if changes := changes + Schema.from_json(earlier.data).differences(schema):
        raise ConfigError(f"init_from = {job.init_from!r} does not fit: {'; '.join(changes)}")


def identity_of(model: ModelTable, optimizer: str) -> dict[str, object]:
    """Returns the settings on which the saved weights depend."""
    keys = model.model_dump(exclude={"scale_datanorm", "sync_stats"})
    # Each day's job may reach the same file by another path.
    keys["entry"] = model.entry and Path(model.entry).name
    return {f"[model] {key}": v for key, v in keys.items()} | {"[table] optimizer": optimizer}
