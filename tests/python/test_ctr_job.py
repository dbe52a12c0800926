import csv
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import tomli_w
import torch
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.preprocessing import QuantileTransformer
from typer.testing import CliRunner
from xxhash import xxh64_intdigest

import tugline
from nodes import ending, free_port
from tugline._cli.commands import app
from tugline._ctr.folder import read_model
from tugline._ctr.normalize import PREFIX, DataNorm, Quantiles, Standardize, fit

SHARED = Path(__file__).parents[3] / "shared" / "data"
VERSION_1 = Path(__file__).parent / "data" / "ctr_model_v1"

DATA = {"train": ["train.csv"], "test": ["test.csv"], "label": "y", "dense": ["price", "age"]}
DATA |= {"sparse": ["ad", "tags"], "multi": {"tags": "|"}}
JOB = {"kind": "ctr", "output": "model", "data": DATA, "train": {"batch_size": 64}}
SMALL = {"hidden": [16]}

ENTRY = """
import torch
from torch import nn

class Tower(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        self.frozen = nn.Parameter(torch.rand(inputs) + 0.5, requires_grad=False)
        self.unused = nn.Linear(1, 1)
        self.layers = nn.Sequential(
            nn.Linear(inputs, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.1),
            nn.LazyLinear(1),
        )

    def forward(self, pooled, dense):
        return self.layers(torch.cat([pooled.flatten(1), dense], 1) * self.frozen)

def build(slots, dim, dense_width, width=16):
    return Tower(slots * dim + dense_width, width)

def two_outputs():
    return type("Two", (nn.Module,), {"forward": lambda self, pooled, dense: dense})()
"""


def log(rows, seed):
    random = np.random.default_rng(seed)
    ads, tags = random.integers(20, size=rows), random.integers(6, size=(rows, 2))
    price, lengths = random.normal(size=rows), random.integers(3, size=rows)
    logits = np.where(ads % 2, 1.0, -1.0) - 1.5 * price - 1.5
    clicks = random.random(rows) < 1 / (1 + np.exp(-logits))
    return {
        "id": [f"{row:05}" for row in range(rows)],
        "ad": [f"ad{ad}" for ad in ads],
        "tags": ["|".join(map(str, pair[:n])) for pair, n in zip(tags, lengths, strict=True)],
        "price": (50 + 10 * price).round(2).tolist(),
        "age": [None if age < 20 else age for age in random.integers(15, 70, rows).tolist()],
        "w": random.choice([0.5, 1, 3], rows).tolist(),
        "y": clicks.astype(int).tolist(),
    }


def write(path, columns):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])


TRAIN, TEST = log(4096, 0), log(1500, 1)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write(tmp_path / "train.csv", TRAIN)
    write(tmp_path / "test.csv", TEST)
    (tmp_path / "tower.py").write_text(ENTRY)


def cli(*words):
    return CliRunner().invoke(app, list(words), catch_exceptions=False)


def attempt(*words, base=JOB, **changes):
    """Tables are merged into the base's, and None removes a key."""
    job = dict(base)
    for key, value in changes.items():
        if isinstance(value, dict):
            value = {k: v for k, v in (job.get(key, {}) | value).items() if v is not None}
        job[key] = value
    Path("job.toml").write_text(tomli_w.dumps({k: v for k, v in job.items() if v is not None}))
    return cli(*words or ("run", "--report", "report.json"), "job.toml")


def run(**changes):
    result = attempt(**changes)
    assert result.exit_code == 0, result.output
    return json.loads(Path("report.json").read_text())


def predict(columns=TEST, model="model"):
    with tugline.Predictor(model) as predictor:
        return predictor.predict(columns)


def rows_of(path):
    with Path(path).open(newline="") as file:
        return list(csv.reader(file))


def test_the_report_agrees_with_scikit_learn():
    report = run(train={"epochs": 2})
    probabilities, test = predict(), report["test"]
    assert (report["train"]["examples"], test["examples"]) == (2 * 4096, 1500)
    assert report["train"]["examples_per_s"] > 0
    assert report["table"]["rows"] == 20 + 6
    assert report["table"]["bytes"] > 0
    # Predictions that share one of 2**18 buckets count as tied.
    assert test["auc"] == pytest.approx(roc_auc_score(TEST["y"], probabilities), abs=1e-4)
    assert test["log_loss"] == pytest.approx(log_loss(TEST["y"], probabilities), rel=1e-5)
    assert test["predicted_rate"] == pytest.approx(probabilities.mean(), rel=1e-5)
    assert test["actual_rate"] == pytest.approx(np.mean(TEST["y"]))


def test_sample_weights_count_in_the_metrics_and_in_training():
    weights = np.where(TRAIN["y"], 4.0, 1.0) * TRAIN["w"]
    write(Path("train.csv"), TRAIN | {"w": weights.tolist()})
    test = run(data={"weight": "w", "test": ["train.csv"]}, train={"epochs": 3})["test"]
    arguments, keywords = (TRAIN["y"], predict(TRAIN)), {"sample_weight": weights}
    assert test["auc"] == pytest.approx(roc_auc_score(*arguments, **keywords), abs=1e-4)
    assert test["log_loss"] == pytest.approx(log_loss(*arguments, **keywords), rel=1e-5)
    assert test["actual_rate"] == pytest.approx(np.average(TRAIN["y"], weights=weights))
    assert test["predicted_rate"] == pytest.approx(test["actual_rate"], abs=0.05)


def test_down_sampling_leaves_probabilities_calibrated():
    report = run(data={"negative_keep_rate": 0.25}, model=SMALL, train={"epochs": 8})
    assert report["train"]["examples"] < 0.55 * 8 * 4096
    assert report["test"]["examples"] == 1500
    # Uncorrected, it would be 0.2 too high.
    assert predict().mean() == pytest.approx(np.mean(TEST["y"]), abs=0.04)


@pytest.mark.parametrize(
    "changes",
    [
        *({"model": {"type": kind}} for kind in ("lr", "wide_deep", "deepfm", "dlrm")),
        {"model": {"pooling": "mean"}, "table": {"optimizer": "adam"}},
        {"table": {"optimizer": "sgd"}},
        {"model": {"type": "deepfm"}, "table": {"optimizer": "show_click"}},
        {"model": {"cvm": False}, "table": {"optimizer": "show_click"}},
    ],
    ids=str,
)
def test_each_model_learns_and_its_saved_form_predicts_the_same(changes):
    test = run(**changes, train={"epochs": 3})["test"]
    assert test["auc"] > 0.82
    assert test["log_loss"] == pytest.approx(log_loss(TEST["y"], predict()), rel=1e-5)


@pytest.mark.parametrize("kind", ["dnn", "deepfm", "dlrm"])
@pytest.mark.parametrize("lacks", [{"dense": None}, {"sparse": [], "multi": None}], ids=str)
def test_data_may_lack_dense_or_sparse_columns(kind, lacks):
    assert run(data=lacks, model=SMALL | {"type": kind})["test"]["auc"] > 0.65
    assert roc_auc_score(TEST["y"], predict()) > 0.65


def test_a_users_module_predicts_without_its_source():
    test = run(model={"entry": "tower.py:build"}, args={"width": 12})["test"]
    Path("tower.py").unlink()
    assert read_model(Path("model")).tensors["layers.0.weight"].shape == (12, 2 * 8 + 2)
    assert test["auc"] > 0.8
    assert test["log_loss"] == pytest.approx(log_loss(TEST["y"], predict()), rel=1e-5)


def test_a_huge_dense_value_spoils_neither_its_column_nor_its_row():
    clean = run()["test"]["auc"]
    write(Path("train.csv"), TRAIN | {"price": [1e30, -3e38, *TRAIN["price"][2:]]})
    assert run()["test"]["auc"] == pytest.approx(clean, abs=0.002)
    assert np.isfinite(predict(TEST | {"price": [3e38] * 1500})).all()


def fitted(norm, sample):
    state = {PREFIX + name: buffer for name, buffer in norm.named_buffers()}
    fit(state, np.array(sample, np.float32))
    return norm


def test_standardising_takes_missing_for_the_mean_and_survives_odd_columns():
    norm = fitted(Standardize(3), [[0, 7, np.nan], [4, 7, np.nan], [np.nan, 7, np.nan]])
    dense = torch.tensor([[4, 7, 2], [torch.nan, torch.inf, torch.nan]])
    assert norm(dense, None).tolist() == [[1, 0, 2], [0, 10, 0]]


def test_quantiles_agree_with_scikit_learn_and_keep_the_order_of_any_column():
    random = np.random.default_rng(0)
    tails, plain = random.lognormal(0, 3, 20_000), random.normal(size=20_000)
    sentinels = np.where(random.random(20_000) < 0.3, 4294967295, plain)
    rare = np.where(random.random(20_000) < 0.99, 0, tails)
    sample = np.stack([tails, plain, sentinels, rare, np.full(20_000, 7)], 1).astype(np.float32)
    norm = fitted(Quantiles(5), sample)
    scores = norm(torch.from_numpy(sample), None).numpy()
    expected = QuantileTransformer(output_distribution="normal", subsample=None).fit_transform(
        sample
    )
    assert np.abs(scores - expected)[:, :2].mean(0).max() < 0.03
    assert (np.diff(np.take_along_axis(scores, sample.argsort(0), 0), axis=0) >= -1e-6).all()
    assert scores[sentinels < 10, 2].std() > 0.6
    assert scores[rare > 0, 3].std() > 0.2
    odd = norm(torch.tensor([[torch.nan, 3e38, -3e38, torch.nan, 9]]), None)[0]
    assert (odd.sign().tolist(), odd.abs().max() < 6) == ([0, 1, -1, 0, 0], True)


@pytest.mark.parametrize("scaling", [None, 0.01])
def test_data_norm_follows_the_gpu_formulas_and_leaves_out_padding(scaling):
    norm, random = DataNorm(2, scaling), np.random.default_rng(0)
    size, total, squares = np.full(2, 1e4), np.zeros(2), np.full(2, 1e4)
    for _ in range(3):
        x, mean = random.normal(300, 50, (5, 2)), total / size
        y = norm(torch.tensor(x).float(), torch.tensor([0.25, 0.25, 0.5, 0, 0]))
        np.testing.assert_allclose(y, (x - mean) * np.sqrt(size / squares), rtol=1e-5)
        q = ((x[:3] - mean) ** 2).sum(0) + 3 * 1e-5
        q = q / 3 if scaling is None else (q - 3 * scaling) / 3 + 3 * scaling
        size, total = size * 0.9999999 + 1, total * 0.9999999 + x[:3].mean(0)
        squares = squares * 0.9999999 + q
    np.testing.assert_allclose(norm.increments[2], q, rtol=1e-6)


@pytest.mark.parametrize(("sync_stats", "workers_counted"), [(True, 2), (False, 1)])
def test_sync_stats_sums_the_increments_of_the_workers(sync_stats, workers_counted):
    steps = run(model={"normalize": "data_norm", "sync_stats": sync_stats})["train"]["steps"]
    tensors = read_model(Path("model")).tensors
    size = tensors["@norm.summary"][0] + tensors["@norm.increments"][0]
    assert size.tolist() == pytest.approx([1e4 + steps * workers_counted] * 2, abs=0.1)


@pytest.mark.parametrize(
    "changes",
    [
        {"model": {"entry": "tower.py:build"}, "train": {"workers": 1, "threads": 1}},
        {"model": {"normalize": "data_norm", "sync_stats": True}},
        {"table": {"optimizer": "show_click", "lr": 0.1}},
    ],
    ids=str,
)
def test_two_days_equal_one_uninterrupted_run(changes):
    # So the statistics of the first day are those of both.
    days = TRAIN | {name: [1.0, 3.0] * 2048 for name in DATA["dense"]}
    write(Path("1.csv"), {name: values[:2048] for name, values in days.items()})
    write(Path("2.csv"), {name: values[2048:] for name, values in days.items()})
    train = JOB["train"] | changes.get("train", {}) | {"shuffle_window": 0}
    base = JOB | changes | {"train": train}
    whole = run(base=base, data={"train": ["1.csv", "2.csv"]}, output="whole")
    run(base=base, data={"train": ["1.csv"]})
    second = run(base=base, data={"train": ["2.csv"]}, init_from="model", train={"shards": 3})

    assert second["train"]["steps"] == whole["train"]["steps"]
    expected, actual = read_model(Path("whole")).tensors, read_model(Path("model")).tensors
    assert any("exp_avg_sq" in name for name in expected)
    assert actual.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(actual[name], expected[name])] == []
    np.testing.assert_array_equal(predict(), predict(model="whole"))


def test_init_from_keeps_the_statistics_of_dense_inputs():
    run(output="monday")
    write(Path("train.csv"), TRAIN | {"price": [2 * price for price in TRAIN["price"]]})
    run(init_from="monday")
    before, after = read_model(Path("monday")).tensors, read_model(Path("model")).tensors
    assert torch.equal(before["@norm.knots"], after["@norm.knots"])


def test_init_from_refuses_another_model_or_schema_by_name():
    tower = JOB | {"model": {"entry": "tower.py:build"}}
    run(base=tower)
    for changes, message in [
        ({"model": {"dim": 4}}, "[model] dim is 4 and was 8"),
        ({"table": {"optimizer": "adam"}}, "[table] optimizer is 'adam' and was 'adagrad'"),
        ({"args": {"width": 3}}, "layers.0.weight is torch.float32 [3, 18] and was"),
        ({"data": {"dense": ["price", "w"]}}, "age"),
    ]:
        result = attempt(base=tower, init_from="model", **changes)
        assert (result.exit_code, "does not fit" in result.output) == (2, True)
        assert message in result.output


def test_a_run_with_an_eviction_key_shrinks_the_table():
    write(Path("train.csv"), TRAIN | {"ad": ["rare", *TRAIN["ad"][1:]], "y": [0, *TRAIN["y"][1:]]})
    assert run(table={"optimizer": "show_click"})["table"]["rows"] == 27
    assert run(table={"optimizer": "show_click", "delete_threshold": 0.5})["table"]["rows"] == 26


def test_bad_rows_are_an_error_or_are_counted():
    write(Path("train.csv"), TRAIN | {"price": ["cheap", *TRAIN["price"][1:]]})
    result = attempt()
    assert (result.exit_code, "train.csv" in result.output) == (2, True)
    train = run(data={"skip_bad_rows": True}, train={"epochs": 2})["train"]
    assert (train["examples"], train["skipped_rows"]) == (2 * 4095, 1)


def test_unknown_keys_get_no_rows():
    new = TEST | {"ad": [f"new{row % 50}" for row in range(1500)]}
    write(Path("test.csv"), new)
    assert run()["table"]["rows"] == 26
    with tugline.Predictor("model") as predictor:
        np.testing.assert_array_equal(predictor.predict(new), predictor.predict(new))
        assert len(predictor._table) == 26
        assert predictor.predict({name: [] for name in TEST}).shape == (0,)
        with pytest.raises(tugline.DataError, match="price"):
            predictor.predict({name: TEST[name] for name in ("ad", "tags", "age")})
    with pytest.raises(tugline.ConfigError, match="closed"):
        predictor.predict(new)


def test_predict_keeps_columns_as_the_text_they_were():
    run()
    ids = ["007", "1e5", "12345678901234567890123", 'a,"b"', "é\nß", "-3", "=1+1", "@SUM(A1)", "NA"]
    new = {name: values[:9] for name, values in TEST.items() if name != "y"} | {"id": ids}
    write(Path("new.csv"), new)
    result = cli("predict", "model", "new.csv", "-o", "out.csv", "--keep", "id", "--keep", "ad")
    assert result.exit_code == 0, result.output
    header, *rows = rows_of("out.csv")
    assert header == ["id", "ad", "probability"]
    assert [row[0] for row in rows] == [*ids[:6], "'=1+1", "'@SUM(A1)", "NA"]
    np.testing.assert_allclose([float(row[2]) for row in rows], predict(new), rtol=1e-8)

    before = sorted(Path().iterdir()), Path("out.csv").read_bytes()
    write(Path("new.csv"), new | {"price": [*new["price"][:8], "cheap"]})
    for flags in (["-o", "out.csv"], ["-o", "new.csv"], ["-o", "out.csv", "--keep", "idd"]):
        assert cli("predict", "model", "new.csv", *flags).exit_code == 2
    assert (sorted(Path().iterdir()), Path("out.csv").read_bytes()) == before


def test_a_save_replaces_only_the_model_and_a_failed_one_nothing(monkeypatch):
    run()
    Path("model/notes.txt").write_text("mine")
    run(train={"seed": 1})
    before = predict()
    assert {path.name for path in Path("model").iterdir()} == {
        "manifest.json",
        "notes.txt",
        "tugline-save-2",
    }

    def fail(path):
        raise OSError("the disk is full")

    monkeypatch.setattr("tugline._storage.folder.sync", fail)
    result = attempt()
    assert (result.exit_code, "the disk is full" in result.output) == (1, True)
    np.testing.assert_array_equal(predict(), before)


def test_a_model_of_version_1_still_predicts():
    rows = {"ad": ["ad1", "ad2"], "tags": ["0|3", ""], "price": [40, 55.5], "age": [None, 31]}
    np.testing.assert_allclose(predict(rows, VERSION_1), [0.574029, 0.112284], rtol=1e-5)
    assert run(init_from=str(VERSION_1), model={"dim": 2, "hidden": [4]})["test"]["auc"] > 0.83


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("manifest.json", b'"version": 1', b'"version": 5', "format version 5"),
        ("manifest.json", b'"slots": 2', b'"slots": "two"', "bad 'slots'"),
        ("manifest.json", b"{", b"", "manifest.json is damaged"),
        ("*/predict.json", b"aten::", b"eten::", "predict.json has been altered"),
    ],
)
def test_a_damaged_model_is_refused(file, old, new, message):
    (path,) = Path(shutil.copytree(VERSION_1, "model")).glob(file)
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    with pytest.raises(tugline.ConfigError, match=message):
        tugline.Predictor("model")


def test_dumps_have_a_line_for_each_chosen_sample_and_parameter():
    fields = ["label", "prediction", "pooled", "dense"]
    dump = {"folder": "dump", "fields": fields, "interval": 7, "parameters": ["layers.1.bias"]}
    steps = run(data={"id": "id"}, dump=dump)["train"]["steps"]
    lines = [line.split("\t") for line in Path("dump/test.dump").read_text().splitlines()]
    chosen = [row for row, id in enumerate(TEST["id"]) if xxh64_intdigest(id.encode()) % 7 == 0]
    assert [line[0] for line in lines] == [TEST["id"][row] for row in chosen]
    for (_, _, *cells), row, expected in zip(lines, chosen, predict()[chosen], strict=True):
        label, prediction, pooled, dense = (cell.split(":") for cell in cells)
        assert label == ["label", "1", str(TEST["y"][row])]
        assert float(prediction[2]) == pytest.approx(expected, rel=1e-5)
        assert (pooled[:2], len(pooled)) == (["pooled", "16"], 18)
        assert float(dense[2]) == pytest.approx(TEST["price"][row])
    assert len(Path("dump/train.dump").read_text().splitlines()) > 500
    bias = read_model(Path("model")).tensors["layers.1.bias"].item()
    last = Path("dump/parameters.dump").read_text().splitlines()[-1]
    assert last == f"({steps},layers.1.bias):{bias:.9g}"


def test_predict_does_not_need_the_id_column_of_training():
    run(data={"id": "id"}, model=SMALL)
    write(Path("new.csv"), {name: TEST[name] for name in ("ad", "tags", "price", "age")})
    assert cli("predict", "model", "new.csv", "-o", "out.csv").exit_code == 0
    assert len(rows_of("out.csv")) == 1 + 1500


def test_a_cluster_has_a_rank_for_each_worker(processes):
    alone = run(model=SMALL, train={"threads": 1})
    address = f"127.0.0.1:{free_port()}"
    node = processes.node(address, host="b")
    joined = run(model=SMALL, train={"threads": 1, "shards": 3}, cluster={"listen": address})
    assert ending(node)[0] == 0
    assert joined["test"] == pytest.approx(alone["test"], rel=1e-5)


def test_a_run_that_diverges_leaves_the_last_model():
    run(model=SMALL)
    before = predict()
    result = attempt(train={"lr": 1e30})
    assert (result.exit_code, "lower" in result.output) == (1, True)
    np.testing.assert_array_equal(predict(), before)


def test_check_and_plan_train_nothing():
    assert "slots: 2, dense inputs: 2" in attempt("check").output
    assert "2 table shards on 4 ranks" in attempt("plan", train={"processes": True}).output
    assert not Path("model").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": None}, "there is no [data] table"),
        ({"epochs": 2}, "unknown key 'epochs'; it belongs in [train]"),
        ({"train": {"epoch": 2}}, "[train]: unknown key 'epoch'; did you mean 'epochs'?"),
        ({"train": {"batch_size": 0}}, "[train]: batch_size = 0"),
        ({"train": {"epochs": "many"}}, "epochs = 'many': it must be \"auto\", or from 1"),
        ({"data": {"validation": 10}}, "validation = 10: it must be a share"),
        ({"data": {"validation": "train.*"}}, "holds out all files"),
        ({"train": {"k": 3}}, "'k' is only for dense_mode = \"k_step\""),
        ({"model": {"type": "fm"}}, "[model]: type = 'fm'"),
        ({"model": {"entry": "tower.py:two_outputs"}}, "[64] or [64, 1], not [64, 2]"),
        ({"model": {"entry": "tower.py:build"}, "args": {"wide": 1}}, "'wide'"),
        ({"table": {"decay": 0.9}}, "'decay' is only for the optimizer \"show_click\""),
        ({"data": {"test": ["none.csv"]}}, "none.csv"),
        ({"dump": {"folder": "d", "parameters": ["bais"]}}, "did you mean 'bias'?"),
        ({"init_from": "nowhere"}, "init_from: "),
        ({"output": "."}, "holds files and no click-through model"),
        ({"output": "test.csv"}, "not a folder"),
    ],
)
def test_a_mistake_is_named(changes, message):
    result = attempt(**changes)
    assert result.exit_code == 2
    assert message in result.output


def adult():
    dense = ["age", "fnlwgt", "education-num", "capital-gain", "capital-loss", "hours-per-week"]
    columns = ["age", "workclass", "fnlwgt", "education", "education-num", "marital-status"]
    columns += ["occupation", "relationship", "race", "sex", *dense[3:], "native-country", "y"]
    files = {"train": [f"{SHARED}/adult/adult.data"], "test": [f"{SHARED}/adult/adult.test"]}
    labels = {"label": "y", "positive": [">50K", ">50K."], "negative": ["<=50K", "<=50K."]}
    return files | labels | {"columns": columns, "dense": dense}


def bank():
    header, *rows = (SHARED / "bank" / "bank-full.csv").read_text().splitlines(keepends=True)
    Path("test.csv").write_text("".join([header, *rows[4::5]]))
    del rows[4::5]
    Path("train.csv").write_text("".join([header, *rows]))
    dense = ["age", "balance", "day", "campaign", "pdays", "previous"]
    keys = {"label": "y", "positive": ["yes"], "dense": dense, "ignore": ["duration"]}
    return {"train": ["train.csv"], "test": ["test.csv"]} | keys


def mushroom():
    files = {part: [f"{SHARED}/mushroom/agaricus.txt.{part}"] for part in ("train", "test")}
    return files | {"format": "libsvm"}


@pytest.mark.first(2)
@pytest.mark.skipif(not SHARED.is_dir(), reason="../shared/data is absent")
@pytest.mark.parametrize("epochs", [1, 5])
@pytest.mark.parametrize(("data", "baseline"), [(adult, 0.9054), (bank, 0.7672), (mushroom, 1.0)])
def test_the_defaults_match_logistic_regression_on_real_data(data, baseline, epochs):
    report = run(base={"kind": "ctr", "data": data(), "train": {"epochs": epochs}})
    assert report["test"]["auc"] >= baseline - 0.005
