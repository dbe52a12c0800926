"""Data files and raw columns become the same examples, and a bad row names its place."""

import codecs
import csv
import gzip
import io
import json
import math
import pickle
import random
import threading
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash
from pydantic import ValidationError

from tugline import ConfigError, DataError
from tugline._data import blocks
from tugline._data.schema import Schema, files_of
from tugline._job_files.data_table import DataTable

SHARED = Path(__file__).resolve().parents[3] / "shared" / "data"
LONG_ID = 2**64 - 1


class Row(NamedTuple):
    label: float
    # None where it is missing.
    dense: list[float | None]
    keys: list[list[int]]
    weight: float = 1.0
    id: str | None = None


def key(slot, value):
    return xxhash.xxh3_64_intdigest(str(value).encode(), xxhash.xxh3_64_intdigest(slot.encode()))


def rows_of(source):
    rows = []
    while (chunk := source.next()) is not None:
        count = len(chunk)
        dense = chunk.dense.reshape(count, -1).tolist()
        keys, offsets, labels = chunk.keys.tolist(), chunk.offsets.tolist(), chunk.labels.tolist()
        weights, ids = chunk.weights.tolist() or [1.0] * count, chunk.ids or [None] * count
        slots = (len(offsets) - 1) // count
        for row in range(count):
            places = range(row * slots, (row + 1) * slots)
            values = [None if math.isnan(value) else value for value in dense[row]]
            cells = [keys[offsets[place] : offsets[place + 1]] for place in places]
            rows.append(Row(labels[row], values, cells, weights[row], ids[row]))
    return rows


def infer(path, **keys):
    return Schema.infer(DataTable(train=[str(path)], **keys), path)


def read(path, **keys):
    return rows_of(infer(path, **keys).reader([path], labelled=True).source())


@pytest.fixture
def write(tmp_path):
    def write(content, name="data.txt"):
        path = tmp_path / name
        if isinstance(content, dict):
            pq.write_table(pa.table(content), path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


CSV = f"y,price,user,tags\n1,0.5,7,70|71\n0,-2,{LONG_ID},\n0,3,,70\n"
KEYS = {"label": "y", "dense": ["price"], "multi": {"tags": "|"}}
EXPECTED = [
    Row(1, [0.5], [[key("tags", 70), key("tags", 71)], [key("user", 7)]]),
    Row(0, [-2], [[], [key("user", LONG_ID)]]),
    Row(0, [3], [[key("tags", 70)], []]),
]
COLUMNS = {
    "user": pa.array([7, LONG_ID, None], pa.uint64()),
    "tags": [[70, 71], None, [70]],
    "price": [0.5, -2, 3],
    "y": [True, False, False],
}
SLOTS = (
    f"y:1 tags:70 user:7 tags:71 price:0.5\nprice:-2 user:{LONG_ID} y:0\ny:0 price:3 tags:70 user:0"
)
MULTISLOT = f"1 1 1 0.5 1 7 2 70 71\n1 0 1 -2 1 {LONG_ID} 1 0\n1 0 1 3 1 0 1 70\n"
NAMES = ["y", "price", "user", "tags"]
FORMATS = {
    "csv": (CSV, {}),
    "bare csv": (CSV.partition("\n")[2], {"columns": NAMES}),
    "parquet": (COLUMNS, {}),
    "slots": (SLOTS, {}),
    "multislot": (MULTISLOT, {"columns": NAMES}),
}


@pytest.mark.parametrize("is_gzipped", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_one_table_gives_the_same_examples_in_every_format(write, name, is_gzipped):
    content, keys = FORMATS[name]
    path = write(content)
    if is_gzipped:
        path = write(gzip.compress(path.read_bytes()), "data.gz")
    assert read(path, **KEYS, **keys) == EXPECTED


def test_the_hash_never_changes(write):
    assert read(write("y,user\n1,7\n"), label="y")[0].keys == [[0xE05B2039A2F65F7C]]
    values = ["é" * size for size in (1, 3, 7, 40, 100, 700)]
    rows = read(write("y,städte\n" + "".join(f"1,{value}\n" for value in values)), label="y")
    assert [row.keys for row in rows] == [[[key("städte", value)]] for value in values]


SAVED_AS = {
    "bom": codecs.BOM_UTF8 + CSV.encode(),
    "utf-16": CSV.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "utf-16 be": codecs.BOM_UTF16_BE + CSV.encode("utf-16-be"),
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "no last line end": CSV.rstrip(),
    "title": "Clicks, by user and y\n\n" + CSV,
    "padded title": "y,,,\n,,,\n" + CSV,
    "sep line": "sep=;\n" + CSV.replace(",", ";"),
    "empty rows": CSV.replace("\n", "\n\n,,,\n  \n"),
    "decimal comma": CSV.replace(",", ";").replace(".", ","),
    "comma space": CSV.replace(",", ", ").replace(" 7,", ' "7",'),
    "spaces": CSV.replace(",", " "),
    "hive": CSV.replace(",", "\x01"),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in CSV.splitlines()),
    "last separator": CSV.replace("\n", ",\n"),
    "pandas": f",y,price,user,tags\n0,True,0.5,7.0,70|71\n1,False,-2,{LONG_ID},\n2,0.0,3,,70\n",
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_file_as_a_spreadsheet_saves_it_gives_the_clean_result(write, name):
    assert read(write(SAVED_AS[name]), **KEYS) == EXPECTED


@pytest.mark.parametrize(
    "top", ["|1x3 Cross validator\n", "Last week,,,\n\n", "y,price,user,tags\n"]
)
def test_what_stands_above_the_rows_of_a_file_without_a_header(write, top):
    assert read(write(top + CSV.partition("\n")[2]), columns=NAMES, **KEYS) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("csv", f"tags;other;user;price\n70|71;a;7;0.5\n;b;{LONG_ID};-2\n70;c;;3\n"),
        ("csv", COLUMNS),
        ("bare csv", f"0.5,7,70|71\n-2,{LONG_ID},\n3,,70\n"),
        ("bare csv", CSV),
        ("multislot", "\n".join(line[4:] for line in MULTISLOT.splitlines())),
        ("multislot", MULTISLOT),
        ("slots", SLOTS.replace("y:1", "").replace("y:0", "")),
    ],
)
def test_a_stored_schema_reads_other_files_by_name_and_without_labels(write, name, content):
    first, keys = FORMATS[name]
    stored = json.dumps(infer(write(first), **KEYS, **keys).to_json(), sort_keys=True)
    reader = Schema.from_json(json.loads(stored)).reader([write(content, "new")], labelled=False)
    assert rows_of(reader.source()) == [row._replace(label=0) for row in EXPECTED]


def test_missing_values_weights_and_kept_columns(write):
    path = write("id,y,w,x,c\n007,1,2,NA,NA\n8.0,0,0.5,?,\n9,0,0,+1e3,0\n")
    schema = infer(path, label="y", weight="w", id="id", dense=["x"])
    assert rows_of(schema.reader([path], True).source()) == [
        Row(1, [None], [[key("c", "NA")]], 2, "007"),
        Row(0, [None], [[]], 0.5, "8.0"),
        Row(0, [1000], [[key("c", 0)]], 0, "9"),
    ]
    reader = schema.reader([path], False, keep=["c", "id"])
    assert [row.id for row in rows_of(reader.source())] == ["NA\x1f007", "\x1f8.0", "0\x1f9"]
    np.testing.assert_array_equal(reader.dense_sample(2), np.full((2, 1), np.nan, np.float32))


@pytest.mark.parametrize(
    ("content", "keys"),
    [
        ("y:1 p:0.5 p:0 c:1\np:1.5 p:2 c:1 y:0\n", {}),
        ("1 1 2 0.5 0 1 1\n1 0 2 1.5 2 1 1\n", {"columns": ["y", "p", "c"]}),
        ("y,p,c\n1,0.5|0,1\n0,1.5|2,1\n", {"multi": {"p": "|"}}),
        ({"y": [1, 0], "p": [[0.5, 0], [1.5, 2]], "c": [1, 1]}, {}),
    ],
)
def test_a_dense_column_may_hold_several_numbers(write, content, keys):
    path = write(content)
    schema = infer(path, label="y", dense=["p"], **keys)
    assert schema.dense == ["p[0]", "p[1]"]
    assert schema.reader([path], True).dense_sample(9).tolist() == [[0.5, 0], [1.5, 2]]


def test_libsvm_is_one_slot_and_drops_no_value_silently(write):
    path = write("+1 qid:4 0:1 3:1.0 5:0.25 9:0 # note\n-1 3:1\n")
    zero, three = key("features", 0), key("features", 3)
    assert read(path, dense=[5]) == [Row(1, [0.25], [[zero, three]]), Row(0, [0], [[three]])]
    with pytest.warns(UserWarning, match="line 1, column '5': the value '0.25' is neither 0 nor 1"):
        assert read(path)[0].keys == [[zero, three, key("features", "5:0.25")]]


def test_a_slot_that_first_appears_late_gets_a_warning(write):
    reader = infer(write("y:1 a:1\n"), label="y").reader([write("y:1 a:1 b:2\n", "new")], True)
    with pytest.warns(UserWarning, match="column 'b': this slot is passed over"):
        rows_of(reader.source())


def test_a_kept_slot_must_exist(write):
    path = write("y:1 a:1 row:r5\n")
    schema = infer(path, label="y", id="row")
    assert rows_of(schema.reader([path], True).source())[0].id == "r5"
    assert rows_of(schema.reader([write("a:1\n", "new")], False).source())[0].id is None
    with pytest.raises(DataError, match="did you mean 'row'"):
        rows_of(schema.reader([path], False, keep=["rwo"]).source())


def test_numbers_are_read_as_python_reads_them(write):
    chance = random.Random(0)
    texts = [f"{chance.uniform(-1e4, 1e4):.{chance.randint(0, 14)}f}" for _ in range(500)]
    texts += ["5.", ".5", "1e-50", "123456789012345", "-0"]
    rows = read(write("y,x\n" + "".join(f"1,{text}\n" for text in texts)), label="y", dense=["x"])
    assert [row.dense[0] for row in rows] == [np.float32(float(text)) for text in texts]


def test_a_column_of_distinct_values_gets_a_warning(write):
    path = write("y,row,c\n" + "".join(f"1,{row},{row % 50}\n" for row in range(300)))
    with pytest.warns(UserWarning, match="column 'row': 300 of its first 300 values"):
        infer(path, label="y")
    assert infer(path, label="y", id="row").slots == ["c"]


GOOD = {
    "csv": "1,2,a\n",
    "slots": "y:1 x:2 c:a\n",
    "multislot": "1 1 1 2 1 3\n",
    "libsvm": "1 2:1\n",
}


@pytest.mark.parametrize(
    ("form", "row", "column", "cause"),
    [
        ("csv", "2,2,a", "y", "'2' is neither positive"),
        ("csv", ",2,a", "y", "the label is missing"),
        ("csv", "1,two,a", "x", "'two' is not a number"),
        ("csv", '1,"1,234",a', "x", "decimal point"),
        ("csv", "1,1e39,a", "x", "too large"),
        ("csv", "1,2,1.23457E+17", "c", "lost digits"),
        ("csv", "1,2", None, "has 2 cells, and should have 3"),
        ("csv", '1,2,"a', None, "never closes"),
        ("csv", '1,"2,a', None, "never closes"),
        ("csv", "1,2,caf\udce9", None, "not valid UTF-8"),
        ("slots", "y:1 oops", None, "not of the form slot:value"),
        ("slots", "x:2 c:a", "y", "the label is missing"),
        ("slots", "y:1 y:0", "y", "more than one label"),
        ("slots", "y:1 x:1 x:2", "x", "is 2, and in other rows 1"),
        ("multislot", "1 1 1 2 3 4", "c", "ends after 1 of 3 values"),
        ("multislot", "1 1 1 2 1 12:45678901", "c", "not a whole number"),
        ("multislot", "1 1 1 2 1 1/", "c", "not a whole number"),
        ("multislot", "1 1 0 1 3", "x", "must be 1 or more"),
        ("multislot", f"1 1 1 2 1 {2**64}", "c", "not a whole number"),
        ("multislot", "1 1 1 2 1 3 4", "c", "follows the last slot"),
        ("libsvm", "3 2:1", "label", "neither positive"),
        ("libsvm", "1 2:x", "2", "not a number"),
        ("libsvm", "1 2:", "2", "the value is missing"),
    ],
)
def test_a_bad_row_is_named_or_skipped_and_counted(write, form, row, column, cause):
    good = GOOD[form]
    path = write(f"{good}\n{good}{row}\n{good}".encode(errors="surrogateescape"))
    keys = {} if form == "libsvm" else {"label": "y", "dense": ["x"], "columns": ["y", "x", "c"]}
    schema = infer(path, format=form, **keys)
    with pytest.raises(DataError, match=cause) as caught:
        rows_of(schema.reader([path], True).source())
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.file, error.line, error.column) == (str(path), 4, column)
    assert str(error).startswith(f"{path}, line 4")
    reader = schema.reader([path], True, skip_bad_rows=True)
    for _ in range(2):
        rows = rows_of(reader.source())
        assert (rows, reader.skipped) == ([rows[0]] * 3, 1)


def test_a_third_label_is_never_read_as_negative(write):
    path = write("y,c\nno,a\nyes,a\nno,a\nYes,a\n")
    with pytest.raises(DataError, match=r"line 5.*'Yes' is neither positive \('yes'\) nor .*'no'"):
        read(path, label="y", positive=["yes"])
    assert [row.label for row in read(path, label="y", positive=["yes", "Yes"])] == [0, 1, 0, 1]
    with pytest.raises(DataError, match="every row is bad"):
        rows_of(infer(path, label="y").reader([path], True, skip_bad_rows=True).source())


@pytest.mark.parametrize("seed", range(20))
def test_blocks_may_end_anywhere_and_lines_are_still_counted(write, monkeypatch, seed):
    chance = random.Random(seed)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", chance.randint(5, 80))
    end = chance.choice(["\n", "\r\n"])
    words = ["a", "b\nc", 'd"e', "f,\n\ng", "é"]
    table = [[chance.choice(words), 1, chance.choice(words)] for _ in range(20)]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([["a", "y", "b"], *table])
    whole = text.getvalue() + " \n" + chance.choice(["a,5,b\n", "a,1\n"])
    path = write(whole.replace("\n", end).encode(chance.choice(["utf-8", "utf-16"])))
    reader = infer(path, label="y").reader([path], True, skip_bad_rows=True)
    expected = [[[key("a", a)], [key("b", b)]] for a, _, b in table]
    assert [row.keys for row in rows_of(reader.source())] == expected
    assert (reader.skipped, reader.first_skipped.line) == (1, whole.count("\n"))


def test_files_stream_to_any_thread(write):
    path = write("y,c\n" + f"1,{'x' * 97}\n" * 30_000)
    reader = infer(path, label="y").reader([path, write("", "empty"), path], True)
    source, seen = reader.source(), []

    def draw():
        while (chunk := source.next()) is not None:
            seen.append((len(chunk), reader.fraction_read()))

    thread = threading.Thread(target=draw)
    thread.start()
    thread.join()
    sizes, fractions = zip(*seen, strict=True)
    assert (sum(sizes), len(sizes), reader.fraction_read()) == (60_000, 6, 1)
    assert fractions == tuple(sorted(fractions))
    assert 0 < fractions[0] < 0.5


def test_parquet_floats_are_keys_only_while_they_are_exact(write):
    singles = pa.array([7, 0.1, None], pa.float32())
    rows = read(write({"y": [1, 0, 1], "c": singles}), label="y")
    assert [row.keys for row in rows] == [[[key("c", 7)]], [[key("c", 0.1)]], [[]]]
    with pytest.raises(DataError, match=r"row 2, column 'c': .* cannot hold so long an id"):
        read(write({"y": [1, 0], "c": [7.0, 2.0**60]}), label="y")


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        ("", {}, "the file is empty"),
        ("Y,c\n1,a\n", {}, "line 1, column 'y': there is no such column; did you mean 'Y'"),
        ("1,a\n0,b\n", {}, "name its columns in `columns`"),
        ("1,a\n0,b\n", {"columns": ["y", "a", "b", "c"]}, "has 2 cells, and `columns` names 4"),
        ("y,c,c\n1,a,b\n", {}, "two columns have this name"),
        ("y,c,time\n1,a,b\n", {"ignore": ["tiem"]}, "did you mean 'time'"),
        (b"PK\x03\x04\0\0", {}, "neither Parquet nor text"),
        (gzip.compress(b"y,c\n1,a\n", mtime=0)[:-9], {}, "cut short"),
        (b"PAR1 and no more", {}, "cannot read it as Parquet"),
        ({"y": [1], "c": [{"a": 1}]}, {}, "column 'c': values of the type struct"),
    ],
)
def test_a_bad_file_is_named(write, content, keys, message):
    with pytest.raises(DataError, match=message):
        read(write(content), label="y", **keys)


@pytest.mark.parametrize(
    "values",
    [
        [7, None],
        ["7", ""],
        (7.0, math.nan),
        [[7], []],
        [[7], None],
        [np.uint64(7), [pd.NA]],
        np.array([7, np.nan], np.float32),
        np.array(["7", " "]),
        pd.Series([7, None]),
        pd.Series([7, None], dtype="Int64"),
        pd.Series(["7", None], dtype="category"),
        pd.Series(["7", None]),
        pa.chunked_array([[7], [None]], pa.int8()),
    ],
)
def test_raw_columns_of_any_kind_give_one_key(write, values):
    schema = infer(write("y,x,c\n1,2,3\n"), label="y", dense=["x"])
    rows = rows_of(schema.source_of({"c": values, "x": ["1.5", None], "more": 0}))
    assert rows == [Row(0, [1.5], [[key("c", 7)]]), Row(0, [None], [[]])]


def test_raw_columns_may_be_tables_or_mixed_and_their_faults_are_named(write):
    schema = infer(write("y,x,c\n1,2,3\n"), label="y", dense=["x"])
    mixed = rows_of(schema.source_of({"x": [1, "2", 3.0, 4], "c": [7, "7", 7.0, LONG_ID]}))
    assert [row.keys for row in mixed] == [[[key("c", 7)]]] * 3 + [[[key("c", LONG_ID)]]]
    for kind in (pd.DataFrame, pa.table):
        assert rows_of(schema.source_of(kind({"x": [1], "c": [7]}))) == mixed[:1]
    assert rows_of(schema.source_of({"x": [], "c": []})) == []
    for columns, message in [
        ({"x": [1], "C": [7]}, "column 'c': there is no such column; did you mean 'C'"),
        ({"x": [1], "c": [7, 8]}, "its length is 2, and that of 'x' is 1"),
        ({"x": [1], "c": "abc"}, "one value for each row"),
        ({"x": [1, "a"], "c": [7, 8]}, "row 1, column 'x': 'a' is not a number"),
        ({"x": [1, 2], "c": ["a", 1e18]}, "cannot hold so long an id"),
        ([{"x": 1, "c": 7}], "not a list"),
    ]:
        with pytest.raises(DataError, match=message):
            schema.source_of(columns)


def test_differences_name_what_changed_since_yesterday(write):
    yesterday = infer(write("y,a,b\n1,2,3\n"), label="y")
    assert yesterday.differences(infer(write("b;click;a\n1;1;3\n"), label="click")) == []
    assert yesterday.differences(infer(write("y,a,b\n1,2,3\n"), label="y", dense=["b"])) == [
        "the sparse column 'b' is gone",
        "the dense column 'b' is new",
    ]


def test_patterns_are_sorted_and_must_match(write, tmp_path):
    files = [write("", name) for name in ("b.csv", "a[1].csv")]
    assert files_of("train", [str(tmp_path / "*.csv"), str(files[1])]) == files[::-1]
    with pytest.raises(ConfigError, match=r"train: no file matches .* did you mean 'b\.csv'"):
        files_of("train", [str(tmp_path / "b.cvs")])


def test_the_label_cannot_be_a_feature():
    with pytest.raises(ValidationError, match="'y' cannot be in both `label` and `sparse`"):
        DataTable(train=["a"], label="y", sparse=["y"])


ADULT = {
    "columns": [f"c{place}" for place in range(14)] + ["income"],
    "label": "income",
    "positive": [">50K", ">50K."],
    "negative": ["<=50K", "<=50K."],
    "dense": ["c0", "c2", "c4", "c10", "c11", "c12"],
}
BANK = {"label": "y", "positive": ["yes"], "dense": ["age", "balance"], "ignore": ["duration"]}
OBD = {"label": "click", "dense": ["propensity_score"], "ignore": ["timestamp"]}


@pytest.mark.skipif(not SHARED.is_dir(), reason="the public data sets are not beside the checkout")
@pytest.mark.parametrize(
    ("first", "other", "keys", "slots", "rows", "positives"),
    [
        ("adult/adult.data", "adult/adult.test", ADULT, 8, 16_281, 3_846),
        ("bank/bank-full.csv", "bank/bank-full.csv", BANK, 13, 45_211, 5_289),
        ("mushroom/agaricus.txt.train", "mushroom/agaricus.txt.test", {}, 1, 1_611, 776),
        ("obd/bts/men/men.csv.gz", "obd/random/men/men.csv.gz", OBD, 40, 10_000, 46),
    ],
)
def test_public_data_loads_as_published(first, other, keys, slots, rows, positives):
    schema = infer(SHARED / first, **keys)
    source = schema.reader([SHARED / other], True).source()
    labels = np.concatenate([chunk.labels for chunk in iter(source.next, None)])
    assert (len(schema.slots), len(labels), labels.sum()) == (slots, rows, positives)
