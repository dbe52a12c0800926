"""The same value is the same key or number, however a file or a caller spells it."""

import datetime as dt
import unicodedata
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from test_data import files, infer, key, read, rows_of, write
from tugline import DataError
from tugline._data import blocks
from tugline._data.schema import Schema

__all__ = ["write"]

MOMENT = pd.Timestamp("2024-03-13 09:30")
# The first of each is the text that is hashed.
SAME = [
    [
        *("2024-03-13", "2024/3/13", "13.03.2024", "13/03/2024", "3/13/24", "13-Mar-24"),
        *("March 13, 2024", "2024-03-13T00:00:00.000Z", "2024-03-12 19:00-05"),
        *(MOMENT.date(), MOMENT.normalize(), np.datetime64("2024-03-13")),
    ],
    [
        *("2024-03-13 09:30:00", "2024-03-13 9:30", "3/13/2024 9:30 AM", "2024-03-13 09:30 UTC"),
        *(MOMENT, MOMENT.to_pydatetime(), MOMENT.tz_localize("UTC").tz_convert("+05:30")),
    ],
    ["21:05:00.25", "9:05:00.250 pm", dt.time(21, 5, 0, 250_000)],
    ["1234567", "1,234,567", "1.234.567", "12,34,567", "+001234567.00", "1.234567e+06", 1234567.0],
    ["1.5", "1.50", "1,5", "15e-1", 1.5, np.float32(1.5), Decimal("1.500")],
    ["1e-05", "0.00001", 1e-5],
    ["1", "TRUE", "yes", "1.0", True, np.True_],
    ["0", "False", "-0.0", "00", False],
    [
        "Köln",
        unicodedata.normalize("NFD", "Köln"),
        "\uff2böln",
        "[Köln]",
        "['Köln']",
        "('Köln',)",
        ["Köln"],
    ],
]


@pytest.mark.parametrize("spellings", SAME, ids=lambda each: each[0])
def test_each_spelling_has_one_key(write, spellings):
    schema, expected = infer(write("y,c\n1,a\n"), label="y"), [[key("c", spellings[0])]]
    for value in spellings:
        paths = [
            write({"c": pd.Series([value])}, "new.parquet"),
            write(f'c\n"{value}"\n', "new.csv"),
        ]
        rows = rows_of(schema.reader(files(*paths), False).chunks())
        for column in ([value], pd.Series([value]), [value, b"of another type"]):
            rows += rows_of(schema.examples_of({"c": column}))[:1]
        assert [row.keys for row in rows] == [expected] * 5, value


def test_other_text_stays_as_it_is(write):
    values = ["12e3", "1.2.10", "10.0.0.1", "2024-13-01", "25:00", "de", "?", "1-2", "a 1", "1e999"]
    rows = read(write("y,c\n" + "".join(f"1,{value}\n" for value in values)), label="y")
    assert [row.keys for row in rows] == [[[key("c", value)]] for value in values]


@pytest.mark.parametrize("pair", [("4.1", "4.10"), ("7", "007"), ("", "NA")])
def test_two_spellings_in_one_file_are_two_values(write, pair):
    first, second = read(write("y,c\n1,{}\n0,{}\n".format(*pair)), label="y")
    assert second.keys == [[key("c", pair[1])]] != first.keys
    assert read(write(f"y,c\n1,{pair[1]}\n"), label="y")[0].keys == first.keys


def test_a_stored_model_keeps_its_rule(write):
    stored = infer(write("y,c\n1,a\n"), label="y").to_json()
    del stored["key_rule"]
    values = ["007", "true", "NA", "1.50", "2024/3/13", "[1]", unicodedata.normalize("NFD", "ö")]
    rows = rows_of(Schema.from_json(stored).examples_of({"c": values}))
    assert [row.keys for row in rows] == [[[key("c", value)]] for value in values]


def column(cells, separator=","):
    return f"y{separator}x\n" + "".join(f'1{separator}"{cell}"\n' for cell in cells)


def numbers(path, **keys):
    return [row.dense[0] for row in read(path, label="y", dense=["x"], **keys)]


@pytest.mark.parametrize("separator", [",", ";"])
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234.50", "2,000", "3.125"], [1234.5, 2000, 3.125]),
        (["1.234,50", "2.000", "3,125"], [1234.5, 2000, 3.125]),
        (["11.833", "968", "120", "555"], [11833, 968, 120, 555]),
        (["11,833", "968", "120", "555"], [11833, 968, 120, 555]),
        (["11.125", "968", "120", "555", "0.5"], [11.125, 968, 120, 555, 0.5]),
        (["11.125", "968", "120", "555", "1000"], [11.125, 968, 120, 555, 1000]),
        (["1 234,5", "1\u202f000", "1'234.5"], [1234.5, 1000, 1234.5]),
        (["$1,234.50", "-$2", "(3.50)", "4 €", "25%", "\u22121"], [1234.5, -2, -3.5, 4, 0.25, -1]),
        (["inf", "Null", "Yes"], [None, None, 1]),
    ],
)
def test_a_column_shows_what_its_marks_mean(write, separator, cells, expected):
    assert numbers(write(column(cells, separator))) == expected


@pytest.mark.parametrize("cells", [["1,250", "7"], ["1.250", "968"], ["1.250", "1,5", "1.5"]])
def test_marks_that_stay_doubtful_need_the_key(write, cells):
    path = write(column(cells))
    schema = infer(path, label="y", dense=["x"])
    with pytest.raises(DataError, match=r"line 2, column 'x'.*may be 1250 or 1\.250.*`decimal`"):
        rows_of(schema.reader(files(path), True, skip_bad_rows=True).chunks())
    assert {numbers(path, decimal=mark)[0] for mark in ".,"} == {1.25, 1250}


def test_prediction_reads_a_doubtful_cell_as_training_did_unless_its_file_shows_better(write):
    schema = infer(write(column(["1.234,5"], ";")), label="y", dense=["x"])
    for values, expected in [
        (["1.250"], 1250),
        (["1.250", "0.5"], 1.25),
        ([1.125], 1.125),
        ([Decimal("1.250")], 1.25),
    ]:
        assert rows_of(schema.examples_of({"x": values}))[0].dense == [expected]


def test_late_evidence_against_an_earlier_reading_is_an_error(write, monkeypatch):
    schema = infer(write(column(["1"])), label="y", dense=["x"])
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 8)
    path = write(column(["1.250", "2.500", "3.750", "4,5"]), "new")
    with pytest.raises(DataError, match="later ones show another; set `decimal`"):
        rows_of(schema.reader(files(path), False).chunks())


def test_a_dates_order_comes_from_its_column_or_the_key(write):
    def first(cells, **keys):
        return read(write(column(cells)), label="y", **keys)[0].keys[0][0]

    assert first(["01/02/2024", "13/02/2024"]) == key("x", "2024-02-01")
    assert first(["01/02/2024", "02/13/2024"]) == key("x", "2024-01-02")
    assert first(["01/02/2024"], date_order="dmy") == key("x", "2024-02-01")
    with pytest.warns(UserWarning, match="set `date_order`"):
        schema = infer(write(column(["01/02/2024"])), label="y")
    # What a later file shows must not part a value from the row that it was trained with.
    rows = rows_of(schema.examples_of({"x": ["01/02/2024", "13/02/2024"]}))
    assert rows[0].keys == [[key("x", "01/02/2024")]]
