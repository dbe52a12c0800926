"""Data files and raw columns become the same examples, and a bad row names its place."""

import bz2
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

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash
from pydantic import ValidationError

from tugline import ConfigError, DataError
from tugline._base.native import core
from tugline._data import blocks
from tugline._data.data_table import DataTable
from tugline._data.files import files_of
from tugline._data.schema import Schema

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


def rows_of(chunks):
    rows = []
    for chunk in chunks:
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


def files(*paths):
    return [file for path in paths for file in files_of("data", [str(path)])]


def infer(path, **keys):
    return Schema.infer(DataTable(train=[str(path)], **keys), files(path))


def read(path, **keys):
    return rows_of(infer(path, **keys).reader(files(path), labelled=True).chunks())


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
JSON_LINES = (
    '{"y": 1, "price": 0.5, "user": 7, "tags": [70, 71]}\n\n'
    f'{{"y": false, "price": "-2", "user": {LONG_ID}, "tags": null}}\n'
    '{"y": "No", "price": 3.0, "tags": "70"}'
)
NAMES = ["y", "price", "user", "tags"]
FORMATS = {
    "csv": (CSV, {}),
    "bare csv": (CSV.partition("\n")[2], {"columns": NAMES}),
    "parquet": (COLUMNS, {}),
    "json lines": (JSON_LINES, {}),
    "slots": (SLOTS, {}),
    "multislot with counts of 0": (MULTISLOT.replace(" 1 0\n", " 0\n"), {"columns": NAMES}),
    "multislot": (MULTISLOT, {"columns": NAMES}),
}


@pytest.mark.parametrize("codec", [None, "gzip", "zstd", "bz2", "lz4"])
@pytest.mark.parametrize("name", FORMATS)
def test_one_table_gives_the_same_examples_in_every_format(write, name, codec):
    content, keys = FORMATS[name]
    path = write(content)
    if codec:
        with pa.output_stream(path.with_name("packed"), compression=codec) as packed:
            packed.write(path.read_bytes())
        path = path.with_name("packed")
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
    "utf-32": CSV.encode("utf-32"),
    "upper-case header": CSV.replace("y,price,user,tags", "Y,Price,user,Tags"),
    "row names": "".join(f"{n}," * bool(n) + line for n, line in enumerate(CSV.splitlines(True))),
    "last separator in the rows": CSV.replace("\n", ",\n").replace("tags,", "tags"),
    "python lists": CSV.replace("70|71", '"[70, 71]"').replace(",70\n", ",['70']\n"),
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
    reader = Schema.from_json(json.loads(stored)).reader(
        files(write(content, "new")), labelled=False
    )
    assert rows_of(reader.chunks()) == [row._replace(label=0) for row in EXPECTED]


def test_missing_values_weights_and_kept_columns(write):
    path = write("id,y,w,x,c\n007,1,2,NA,NA\n8.0,0,0.5,?,\n9,0,0,+1e3,0\n")
    schema = infer(path, label="y", weight="w", id="id", dense=["x"])
    assert rows_of(schema.reader(files(path), True).chunks()) == [
        Row(1, [None], [[key("c", "NA")]], 2, "007"),
        Row(0, [None], [[]], 0.5, "8.0"),
        Row(0, [1000], [[key("c", 0)]], 0, "9"),
    ]
    reader = schema.reader(files(path), False, keep=["c", "id"])
    assert [row.id for row in rows_of(reader.chunks())] == ["NA\x1f007", "\x1f8.0", "0\x1f9"]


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
    assert [row.dense for row in rows_of(schema.reader(files(path), True).chunks())] == [
        [0.5, 0],
        [1.5, 2],
    ]


def test_libsvm_is_one_slot_and_drops_no_value_silently(write):
    path = write("+1 qid:4 0:1 3:1.0 5:0.25 9:0 # note\n-1 3:1\n")
    zero, three = key("features", 0), key("features", 3)
    assert read(path, dense=[5]) == [Row(1, [0.25], [[zero, three]]), Row(0, [0], [[three]])]
    with pytest.warns(UserWarning, match="line 1, column '5': the value '0.25' is neither 0 nor 1"):
        assert read(path)[0].keys == [[zero, three, key("features", "5:0.25")]]


def test_libffm_has_a_column_for_each_field(write):
    path = write("1 0:4:0.25 1:7:0.5 1:8:0.5\n-1 1:7:1 2:9:0\n")
    seven, eight = key("1", 7), key("1", 8)
    assert read(path, dense=[0]) == [
        Row(1, [0.25], [[seven, eight], []]),
        Row(0, [0], [[seven], []]),
    ]


def test_a_field_of_libffm_may_be_the_weight(write):
    assert read(write("1 0:0:2.5 1:7:1\n"), weight=0) == [Row(1, [], [[key("1", 7)]], 2.5)]


def test_json_lines_flatten_objects_and_name_a_key_that_never_comes(write):
    schema = infer(
        write('{"y": 1, "user": {"id": 7, "age": 1.234}}\n'), label="y", dense="user.age"
    )
    path = write('{"user": {"id": 7, "age": 1.5}}\n{}\n', "new")
    assert rows_of(schema.reader(files(path), False).chunks()) == [
        Row(0, [1.5], [[key("user.id", 7)]]),
        Row(0, [None], [[]]),
    ]
    with pytest.warns(UserWarning, match="'user.age': no line has this key"):
        rows_of(schema.reader(files(write('{"user": {"id": 7}}', "new")), False).chunks())


def test_windows_1252_works_wherever_its_first_letter_comes_and_a_stray_byte_is_named(write):
    start = "y,c\n" + f"0,{'x' * 997}\n" * 1100
    assert read(write((start + "1,5 € é\n").encode("cp1252")), label="y")[-1].keys == [
        [key("c", "5 € é")]
    ]
    with pytest.raises(DataError, match="line 3: the line is not in the encoding"):
        read(write("y,c\n1,café\n".encode() + b"0,caf\xe9\n"), label="y")


def test_prediction_keeps_a_row_of_empty_cells_and_no_empty_line(write):
    schema = infer(write("y,a,b\n1,2,3\n"), label="y")
    assert len(rows_of(schema.reader(files(write("a,b\n2,3\n\n,\n2,\n")), False).chunks())) == 3
    schema = infer(write("y,a\n1,2\n"), label="y")
    assert len(rows_of(schema.reader(files(write('a\n2\n\n""\n2\n')), False).chunks())) == 4


@pytest.mark.parametrize("system", ["", "file://", "memory://"])
@pytest.mark.parametrize("pattern", ["log", "log/*", "log/*/*", "log/**/*.*"])
def test_a_folder_from_spark_gives_its_partition_columns(tmp_path, system, pattern):
    root, parquet = f"{system}{tmp_path}/run=3", io.BytesIO()
    pq.write_table(pa.table({"y": [1], "c": ["a"]}), parquet)
    contents = {
        "city=K%C3%B6ln/part-0.csv": b"",
        "city=K%C3%B6ln/part-1.csv": b"y,c\n0,a\n,\n",
        "city=__HIVE_DEFAULT_PARTITION__/part-0.parquet": parquet.getvalue(),
        "city=__HIVE_DEFAULT_PARTITION__/.part-0.parquet.crc": b"\0",
        "_temporary/part-9.csv": b"y,c\n1,b\n",
        "_SUCCESS": b"",
    }
    for name, content in contents.items():
        with fsspec.open(f"{root}/log/{name}", "wb", auto_mkdir=True) as file:
            file.write(content)
    found = files_of("train", [f"{root}/{pattern}"])
    schema = Schema.infer(DataTable(train=["any"], label="y"), found)
    assert rows_of(schema.reader(found, True).chunks()) == [
        Row(0, [], [[key("c", "a")], [key("city", "Köln")]]),
        Row(1, [], [[key("c", "a")], []]),
    ]


def test_a_url_that_leads_nowhere_is_named():
    for url, message in [("memory://none/*", "no file matches"), ("nosuch://a", "cannot open")]:
        with pytest.raises(ConfigError, match=f"train: {message}"):
            files_of("train", [url])


def test_a_slot_that_first_appears_late_gets_a_warning(write):
    reader = infer(write("y:1 a:1\n"), label="y").reader(files(write("y:1 a:1 b:2\n", "new")), True)
    with pytest.warns(UserWarning, match="column 'b': this slot is ignored"):
        rows_of(reader.chunks())


def test_a_kept_slot_must_exist(write):
    path = write("y:1 a:1 row:r5\n")
    schema = infer(path, label="y", id="row")
    assert rows_of(schema.reader(files(path), True).chunks())[0].id == "r5"
    assert rows_of(schema.reader(files(write("a:1\n", "new")), False).chunks())[0].id is None
    with pytest.raises(DataError, match="did you mean 'row'"):
        rows_of(schema.reader(files(path), False, keep=["rwo"]).chunks())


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
    "jsonl": '{"y": 1, "x": 2, "c": "a"}\n',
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
        ("csv", '1,"1,23,4",a', "x", "is not a number"),
        ("csv", "1,1e39,a", "x", "too large"),
        ("csv", "1,2,1.23457E+17", "c", "lost digits"),
        ("csv", "1,2", None, "has 2 cells, and should have 3"),
        ("csv", '1,2,"a', None, "never closes"),
        ("csv", '1,"2,a', None, "never closes"),
        ("jsonl", '{"y": 1, "x": 2', None, "not a JSON object"),
        ("jsonl", '{"y": 1, "x": "two"}', "x", "'two' is not a number"),
        ("slots", "y:1 oops", None, "not of the form slot:value"),
        ("slots", "x:2 c:a", "y", "the label is missing"),
        ("slots", "y:1 y:0", "y", "more than one label"),
        ("slots", "y:1 x:1 x:2", "x", "is 2, and in other rows 1"),
        ("multislot", "1 1 1 2 3 4", "c", "ends after 1 of 3 values"),
        ("multislot", "1 1 1 2 1 12:45678901", "c", "not a whole number"),
        ("multislot", "1 1 1 2 1 1/", "c", "not a whole number"),
        ("multislot", "1 1 -1 1 3", "x", "must be a whole number"),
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
        rows_of(schema.reader(files(path), True).chunks())
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.file, error.line, error.column) == (str(path), 4, column)
    assert str(error).startswith(f"{path}, line 4")
    reader = schema.reader(files(path), True, skip_bad_rows=True)
    for _ in range(2):
        rows = rows_of(reader.chunks())
        assert (rows, reader.skipped) == ([rows[0]] * 3, 1)


def test_a_third_label_is_never_read_as_negative(write):
    path = write("y,c\nno,a\nyes,a\nNO,a\nYep,a\n")
    with pytest.raises(DataError, match=r"line 5.*'Yep' is neither positive \('yes'\) nor .*'no'"):
        read(path, label="y", positive=["yes"])
    assert [row.label for row in read(path, label="y", positive=["Yes", "yep"])] == [0, 1, 0, 1]
    path = write("y,c\nnein,a\nja,a\n")
    with pytest.raises(DataError, match="every row is bad"):
        rows_of(infer(path, label="y").reader(files(path), True, skip_bad_rows=True).chunks())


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
    reader = infer(path, label="y").reader(files(path), True, skip_bad_rows=True)
    expected = [[[key("a", a)], [key("b", b)]] for a, _, b in table]
    assert [row.keys for row in rows_of(reader.chunks())] == expected
    assert (reader.skipped, reader.first_skipped.line) == (1, whole.count("\n"))


def test_files_stream_to_any_thread(write):
    path = write("y,c\n" + f"1,{'x' * 97}\n" * 30_000)
    reader = infer(path, label="y").reader(files(path, write("", "empty"), path), True)
    source, seen = core.ExampleSource(reader.chunks()), []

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
        ("yy,c\n1,a\n", {}, "line 1, column 'y': there is no such column; did you mean 'yy'"),
        ("1,a\n0,b\n", {}, "name its columns in `columns`"),
        ("1,a\n0,b\n", {"columns": ["y", "a", "b", "c"]}, "has 2 cells, and `columns` names 4"),
        ("y,c,c\n1,a,b\n", {}, "two columns have this name"),
        ("y,c,time\n1,a,b\n", {"ignore": ["tiem"]}, "did you mean 'time'"),
        (b"PK\x03\x04\0\0", {}, "neither Parquet nor text"),
        (gzip.compress(b"y,c\n1,a\n", mtime=0)[:-9], {}, "cut short"),
        (pa.compress(b"y,c\n1,a\n", "zstd", asbytes=True)[:-3], {}, "zstd data is cut short"),
        (bz2.compress(b"y,c\n1,a\n")[:-9], {}, "bz2 data is cut short"),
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
    rows = rows_of(schema.examples_of({"c": values, "x": ["1.5", None], "more": 0}))
    assert rows == [Row(0, [1.5], [[key("c", 7)]]), Row(0, [None], [[]])]


def test_raw_columns_may_be_tables_or_mixed_and_their_faults_are_named(write):
    schema = infer(write("y,x,c\n1,2,3\n"), label="y", dense=["x"])
    mixed = rows_of(schema.examples_of({"x": [1, "2", 3.0, 4], "c": [7, "7", 7.0, LONG_ID]}))
    assert [row.keys for row in mixed] == [[[key("c", 7)]]] * 3 + [[[key("c", LONG_ID)]]]
    for kind in (pd.DataFrame, pa.table):
        assert rows_of(schema.examples_of(kind({"x": [1], "c": [7]}))) == mixed[:1]
    assert rows_of(schema.examples_of({"x": [], "c": []})) == []
    for columns, message in [
        ({"x": [1], "cc": [7]}, "column 'c': there is no such column; did you mean 'cc'"),
        ({"x": [1], "c": [7, 8]}, "its length is 2, and that of 'x' is 1"),
        ({"x": [1], "c": "abc"}, "one value for each row"),
        ({"x": [1, "a"], "c": [7, 8]}, "row 1, column 'x': 'a' is not a number"),
        ({"x": [1, 2], "c": ["a", 1e18]}, "cannot hold so long an id"),
        ([{"x": 1, "c": 7}], "not a list"),
    ]:
        with pytest.raises(DataError, match=message):
            schema.examples_of(columns)


def test_differences_name_what_changed_since_yesterday(write):
    yesterday = infer(write("y,a,b\n1,2,3\n"), label="y")
    assert yesterday.differences(infer(write("b;click;a\n1;1;3\n"), label="click")) == []
    assert yesterday.differences(infer(write("y,a,b\n1,2,3\n"), label="y", dense=["b"])) == [
        "the sparse column 'b' is gone",
        "the dense column 'b' is new",
    ]


def test_patterns_are_sorted_and_must_match(write, tmp_path):
    paths = [write("", name) for name in ("b.csv", "a[1].csv")]
    assert files_of("train", [str(tmp_path / "*.csv"), str(paths[1])]) == files(*paths[::-1])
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
    source = schema.reader(files(SHARED / other), True).chunks()
    labels = np.concatenate([chunk.labels for chunk in source])
    assert (len(schema.slots), len(labels), labels.sum()) == (slots, rows, positives)
