"""Checks a click-through job and readies its model, before any actor starts."""

import os
from dataclasses import dataclass
from pathlib import Path

from tugline._checkpoints.identity import Identity, describe
from tugline._ctr.capture import Captured, DenseModel
from tugline._ctr.dump import check_dump, outputs_for
from tugline._ctr.folder import SavedModel, check_portable, check_replaceable, read_model
from tugline._ctr.models import Sizes, sizes_of
from tugline._ctr.normalize import Standardize
from tugline._ctr.site import Layout, first_gpu, layout_of
from tugline._ctr.state import adopted
from tugline._data.schema import Schema, files_of
from tugline._errors import ConfigError
from tugline._job_files.ctr_tables import ModelTable
from tugline._job_files.jobs import CtrJob

_SAMPLE_ROWS = 65536


@dataclass
class Setup:
    train_files: list[Path]
    test_files: list[Path]
    schema: Schema
    sizes: Sizes
    layout: Layout
    # With the state that training starts from.
    model: Captured
    earlier: SavedModel | None
    output: Path | None
    # Of a model from an entry. The settings tell all of a built-in one.
    identity: Identity


def set_up(job: CtrJob) -> Setup:
    _refuse_idle_keys(job)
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
    train_files = files_of("train", job.data.train)
    test_files = files_of("test", job.data.test) if job.data.test else []
    schema = Schema.infer(job.data, train_files[0])
    sizes = sizes_of(job.model, job.table.optimizer, len(schema.slots), len(schema.dense))
    if sizes.slots == sizes.dense_width == 0:
        raise ConfigError("[data]: no column is left to learn from; name some in sparse or dense")
    if test_files:
        # A test file that does not fit must not come to light only after the training.
        schema.reader(test_files, True, job.data.skip_bad_rows).dense_sample(1)
    earlier = None if job.init_from is None else _earlier(job, Path(job.init_from), schema)

    model = DenseModel(job, sizes)
    identity = describe(model.module) if job.model.entry else {}
    if earlier is None and sizes.dense_width and isinstance(model.norm, Standardize):
        reader = schema.reader(train_files, True, job.data.skip_bad_rows)
        model.norm.fit(reader.dense_sample(_SAMPLE_ROWS))
    captured = model.capture(outputs_for(job.dump))
    if earlier is not None:
        captured.state = adopted(captured, earlier.tensors, f"init_from = {job.init_from!r}")
    if output is not None:
        try:
            check_portable(captured.message["predict"])
        except ConfigError as error:
            raise ConfigError(f"output: {error}") from None
    if job.dump is not None:
        check_dump(job.dump, list(captured.state))
    return Setup(
        train_files, test_files, schema, sizes, layout, captured, earlier, output, identity
    )


def _refuse_idle_keys(job: CtrJob) -> None:
    """A key that would do nothing is a misunderstanding."""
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


def _earlier(job: CtrJob, folder: Path, schema: Schema) -> SavedModel:
    try:
        saved = read_model(folder.absolute())
    except ConfigError as error:
        raise type(error)(f"init_from: {error}") from None
    manifest = saved.manifest
    old = identity_of(manifest.model, manifest.table_optimizer)
    new = identity_of(job.model, job.table.optimizer)
    changes = [f"{key} is {new[key]!r} and was {old[key]!r}" for key in new if new[key] != old[key]]
    if changes := changes + Schema.from_json(manifest.data).differences(schema):
        raise ConfigError(f"init_from = {job.init_from!r} does not fit: {'; '.join(changes)}")
    return saved


def identity_of(model: ModelTable, optimizer: str) -> dict[str, object]:
    """The settings that give saved numbers their meaning."""
    keys = model.model_dump(exclude={"scale_datanorm", "sync_stats"})
    # Each day's job may reach the same file by another path.
    keys["entry"] = model.entry and Path(model.entry).name
    return {f"[model] {key}": v for key, v in keys.items()} | {"[table] optimizer": optimizer}
