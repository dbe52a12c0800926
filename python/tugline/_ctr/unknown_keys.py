"""Counts the keys of new rows that a model's table lacks, and warns of slots that have drifted."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from tugline._base.native import core
from tugline._ctr.folder import SlotInTraining
from tugline._ctr.training_rows import SAMPLE_BYTES, SAMPLE_ROWS
from tugline._data.files import DataFile
from tugline._data.inference import NO_LABELS
from tugline._data.reading import ITEM_SEPARATOR, KEPT_SEPARATOR
from tugline._data.samples import keys_by_slot, only_for_text, samples_of, texts_in
from tugline._data.schema import Schema
from tugline._sparse.arrays import as_keys

_SHOWN_SLOTS = 40
_SHOWN_WARNINGS = 10
_SHOWN_CHARACTERS = 60
# A slot has drifted if its rate of known keys is significantly below this multiple of the usual.
_DRIFT = 0.9
_DEVIATIONS = 4

Keys = NDArray[np.uint64]
# Reads the rows again, with the text of some columns.
Rereading = Callable[[list[str]], Iterable[core.Examples]]


def slots_in_training(
    schema: Schema, files: list[DataFile], singleton_rates: dict[str, float]
) -> dict[str, SlotInTraining]:
    if not schema.slots:
        return {}
    samples = samples_of(files, only_for_text(schema.fields), 1, schema.slots)
    texts = texts_in([chunk for each in samples for chunk in each.chunks], schema.slots)
    found = {}
    for name in schema.slots:
        value = next((text for text in texts[name] if text.lower() not in NO_LABELS), "")
        value = value.replace(ITEM_SEPARATOR, " ")[:_SHOWN_CHARACTERS]
        found[name] = SlotInTraining(unknown=singleton_rates.get(name, 1.0), value=value)
    return found


class UnknownKeys:
    """Measures the unknown keys in a sample of the rows that pass through `watch`."""

    def __init__(self, slots: list[str], in_training: dict[str, SlotInTraining]) -> None:
        self._slots, self._in_training = slots, in_training
        self._sample = core.ExampleSample(SAMPLE_ROWS, SAMPLE_BYTES)
        # The fraction of unknown keys, for each slot that has any keys.
        self.shares: dict[str, float] = {}
        self._drifted: dict[str, Keys] = {}

    def watch(self, chunks: Iterable[core.Examples]) -> Iterator[core.Examples]:
        for chunk in chunks:
            self._sample.add(chunk)
            yield chunk

    def look_up(self, table: core.Table) -> list[str]:
        """Sets `shares`, and returns the slots that have drifted since training."""
        by_slot = keys_by_slot([self._sample.examples()], len(self._slots))
        for name, keys in zip(self._slots, by_slot, strict=True):
            if not len(keys):
                continue
            distinct, counts = np.unique(keys, return_counts=True)
            # A row that exists is never all zeros.
            is_unknown = ~table.pull(as_keys(distinct), "ZEROS").numpy().any(axis=1)
            self.shares[name] = float(counts[is_unknown].sum() / len(keys))
            if self._has_drifted(name, len(keys)):
                self._drifted[name] = distinct[is_unknown]
        return list(self._drifted)

    def report(self, table: core.Table, reread: Rereading) -> list[str]:
        """Calls `look_up`, and returns a summary line and then the warnings."""
        warnings = self.drift_warnings(reread, self.look_up(table))
        ranked = sorted(self.shares.items(), key=lambda each: -each[1])
        listed = ", ".join(f"{name} {share:.1%}" for name, share in ranked[:_SHOWN_SLOTS])
        if rest := ranked[_SHOWN_SLOTS:]:
            listed += f", and at most {rest[0][1]:.1%} in {len(rest):,} more slots"
        return [f"unknown keys: {listed or 'the rows have no keys'}", *warnings]

    def drift_warnings(self, reread: Rereading, slots: Iterable[str]) -> list[str]:
        """Returns a warning for each of these slots, with an unknown value and a known one."""
        names = sorted(slots, key=lambda name: (-self.shares[name], name))[:_SHOWN_WARNINGS]
        values, lines = self._unknown_values(names, reread), []
        for name in names:
            line = f"column {name!r}: {self.shares[name]:.0%} of its keys are unknown"
            line += f", such as {values[name]!r}" if name in values else ""
            if usual := self._in_training.get(name):
                line += f"; training expected {usual.unknown:.0%}"
                line += f", and had values such as {usual.value!r}" if usual.value else ""
            lines.append(line)
        return lines

    def _has_drifted(self, name: str, keys: int) -> bool:
        # An older model does not store the usual rate, so assume a lenient one.
        usual = 1 - self._in_training[name].unknown if name in self._in_training else 0.5
        known, deviation = 1 - self.shares[name], math.sqrt(usual * (1 - usual) / keys)
        return known < min(_DRIFT * usual, usual - _DEVIATIONS * deviation)

    def _unknown_values(self, names: list[str], reread: Rereading) -> dict[str, str]:
        values: dict[str, str] = {}
        places, slots = {name: self._slots.index(name) for name in names}, len(self._slots)
        for chunk in reread(names) if names else ():
            keys, offsets = chunk.keys, chunk.offsets
            for name in places.keys() - values.keys():
                hits = np.flatnonzero(np.isin(keys, self._drifted[name]))
                cells = np.searchsorted(offsets, hits, side="right") - 1
                if len(cells := cells[cells % slots == places[name]]):
                    texts = chunk.ids[cells[0] // slots].split(KEPT_SEPARATOR)
                    values[name] = texts[names.index(name)][:_SHOWN_CHARACTERS]
            if len(values) == len(names):
                break
        return values
