"""What a plan says of the weights that tensor parallelism leaves whole."""

from tugline._capture.blocks import Message

_MOST_LISTED = 8


def describe_whole_weights(estimate: Message) -> list[str]:
    """Returns lines that name the largest of them, each with its reason."""
    weights = sorted(estimate["whole_weights"], key=lambda weight: -weight["bytes"])
    if not weights:
        return []
    lines = ["tensor parallelism leaves these matrices whole on every rank:"]
    lines += [
        f"  {weight['name']} ({_size(weight['bytes'])}): {weight['reason']}"
        for weight in weights[:_MOST_LISTED]
    ]
    if rest := weights[_MOST_LISTED:]:
        lines.append(f"  and {len(rest)} more, of {_size(sum(each['bytes'] for each in rest))}")
    return lines


def _size(count: int) -> str:
    return f"{count / (1 << 20):,.1f} MiB" if count >= 1 << 20 else f"{count / (1 << 10):.1f} KiB"
