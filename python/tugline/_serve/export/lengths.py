"""Reads the lengths that an `ExportedModel` accepts."""

from tugline._capture.blocks import Message


def longest_sequence(exported: Message) -> int:
    """Returns the longest sequence that any variant accepts, or 0 if there is no limit."""
    limits = [
        next((r.get("most", 0) for r in variant["ranges"] if r["free"] == "sequence"), 0)
        for variant in exported["variants"]
    ]
    return max(limits) if limits and all(limits) else 0
