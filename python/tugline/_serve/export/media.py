"""The placeholder tokens that stand for images, videos or sounds in a multimodal model's text."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

IDS = "input_ids"
_TOKEN_FIELDS = ("image_token_id", "video_token_id", "audio_token_id")


@dataclass
class Media:
    token: int
    # How many placeholders an item, such as an image, has.
    tokens_per_item: int
    # The inputs that have a row for each item.
    inputs: list[str]
    # The inputs that have an entry for each token, and those of them that mark the placeholders.
    text: list[str]
    marks: list[str]

    def text_for(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns the ids and the marks, with placeholders for just the items in `tensors`."""
        ids = tensors[IDS].masked_fill(tensors[IDS] == self.token, int(self.token == 0))
        ids.view(-1)[1 : 1 + self.tokens_per_item * len(tensors[self.inputs[0]])] = self.token
        return {IDS: ids} | {name: (ids == self.token).to(tensors[name]) for name in self.marks}


def media_of(model: nn.Module, example: dict[str, Tensor]) -> Media | None:
    """Returns None unless the example has one kind of item, and as many placeholders for each."""
    ids = example.get(IDS)
    if ids is None or ids.dim() != 2:
        return None
    text = [name for name, tensor in example.items() if tensor.shape == ids.shape]
    inputs = [name for name in example if name not in text]
    config = next((m.config for m in model.modules() if hasattr(m, "config")), None)
    tokens = {getattr(config, field, None) for field in _TOKEN_FIELDS}
    used = [token for token in tokens if isinstance(token, int) and (ids == token).any()]
    counts = {example[name].shape[:1] for name in inputs}
    if len(used) != 1 or len(counts) != 1 or not all(counts):
        return None
    is_placeholder = ids == used[0]
    per_item, rest = divmod(int(is_placeholder.sum()), counts.pop()[0])
    marks = [name for name in text if torch.equal(example[name].long(), is_placeholder.long())]
    marks = [name for name in marks if name != IDS and "mask" not in name]
    return None if rest else Media(used[0], per_item, inputs, text, marks)
