"""Reads the formats of plain words: LIBSVM, libffm, MultiSlot and slot:value."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial

from tugline._base.errors import data_error
from tugline._base.native import core
from tugline._data.blocks import blocks_of
from tugline._data.data_table import Format
from tugline._data.fields import LIBSVM_SLOT, PADDED_FORMATS
from tugline._data.files import DataFile
from tugline._data.parser import Parser, normalized
from tugline._data.reading import Reading

_PARSERS = {
    "libsvm": core.parse_libsvm,
    "libffm": core.parse_libffm,
    "multislot": core.parse_multislot,
    "slots": core.parse_slots,
}


def read_words(
    file: DataFile, form: Format, head: list[str], reading: Reading
) -> Iterator[core.Examples]:
    fields, names = reading.fields, _names_of(file, form, head, reading)
    parser = Parser(
        reading, file, names, zero_is_padding=form in PADDED_FORMATS, absent_is_zero=True
    )
    hint = "; to use it or to silence this, list it in `sparse` or `ignore`" * (form != "libsvm")
    for text, first_line in blocks_of(file, reading):
        parsed = parser.parse(
            partial(_PARSERS[form], text if fields.is_literal else _with_normal_words(text))
        )
        yield from parser.examples_of(parsed, first_line.__add__)
        if parsed.first_warning and (form == "libsvm" or fields.has_inferred_slots):
            row, column, remark = parsed.first_warning
            reading.warn_once(data_error(file, first_line + row, column, remark + hint))


def _with_normal_words(text: bytes) -> bytes:
    def normal(word: re.Match[bytes]) -> bytes:
        # A no-break space must not be normalised into a separator.
        return word[0] if b" " in (changed := normalized(word[0])) else changed

    return text if normalized(text) == text else re.sub(rb"[^\x00- ]+", normal, text)


def slots_in(head: list[str]) -> list[str]:
    """The names in lines of slot:value text, or the fields of libffm's."""
    text = " " + " ".join(line for line in head if not line.lstrip().startswith("#"))
    return list(dict.fromkeys(re.findall(r"[\x00- ]([^\x00- :]+):", text)))


def sample_lines(head: list[str]) -> list[str]:
    lines = (line.strip() for line in head[:100])
    return [line for line in lines if line and not line.startswith("#")]


def groups_in(line: str) -> int:
    """How many slots it has as a line of MultiSlot; 0 if it is none."""
    words, place, groups = line.split(), 0, 0
    while place < len(words) and re.fullmatch("0|[1-9][0-9]{0,8}", words[place]):
        place += 1 + int(words[place])
        groups += 1
    # As many words as slots is a table with spaces, even if all of its cells are 0.
    return groups if place == len(words) > groups else 0


def _names_of(file: DataFile, form: Format, head: list[str], reading: Reading) -> list[str]:
    """The columns that the parser of `form` expects, in its order."""
    fields, needed = reading.fields, reading.needed
    if form == "multislot":
        names = fields.columns or []
        unlabelled = reading.unlabelled(names)
        groups = Counter(map(groups_in, sample_lines(head)))
        names = unlabelled if groups[len(unlabelled)] > groups[len(names)] else names
        return reading.checked_names(names, file)
    first = {"libsvm": [fields.label, LIBSVM_SLOT], "libffm": [fields.label]}.get(form, [])
    if form == "libsvm":
        indices = [name for name in needed if name.isdigit() or name == "qid"]
        reading.checked_names([*first, *indices], file)
    elif reading.keep and not reading.sampling and (found := slots_in(head)):
        # A feature may be absent, but a column that is only kept and never seen is misspelt.
        used = [*fields.slots, *dict(fields.dense_widths), *reading.targets()]
        reading.checked_names(list(dict.fromkeys([*found, *used])), file)
    known = [*needed, *reading.targets(), *fields.ignore, *filter(None, [fields.id])]
    return list(dict.fromkeys([*first, *known]))
