"""Shrinks any transformers configuration by the names of its fields. It knows no architecture."""

import dataclasses
import re
from typing import Any

from transformers import PreTrainedConfig

VOCABULARY, IMAGE_SIZE = 128, 64
# Batches use only these ids. Special tokens keep their ids below them, or get new ones above.
WORDS = range(8, 100)

_DEPTH = r"(\w+_)?(n_layer|layers|depth|num_blocks|layers_per_stack|self_attends_per_block)"
# The first pattern that matches a field's whole name gives the most that its number may be.
_LIMITS = {
    r"\w*vocab(_size\w*)?": VOCABULARY,
    r"first_k_dense\w*|\w*dense_layers|\w*_layer_offset|moe_layer_(start|end)_index": 1,
    r"\w*kv_shared_layers|max_window_layers|\w*(nextn_predict|mtp)\w*_layers": 1,
    r"\w*(_period|_interval|_pattern|_every_n_layers|sparse_step)|layer_group_size": 2,
    _DEPTH: 2,
    r"\w*(experts_per_tok(en)?|moe_k|moe_topk|top_k_experts|n_groups?|expert_group|o_groups)": 2,
    r"topk_group|\w*shared_experts": 1,
    r"\w*experts|zero_expert_num": 4,
    r"\w*(key_value_heads|kv_heads|key_heads|query_groups)": 2,
    r"mamba_(n|num)_heads": 8,
    r"\w*heads|n_head": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"\w*(head_?dim|head_size|d_head|dim_head|d_kv|kv_channels|_rank|d_state|state_size)": 16,
    r"\w*(sliding_window(_size)?|attention_window(_size|_len)?|local_attention|local_radius)": 4,
    r"(mamba_|attention_)?chunk_size|\w*(attn_chunk_length|block_size|window_size)": 4,
    r"index_(topk|compression|num_\w+_tokens)|num_global_tokens": 4,
    r"\w*(intermediate_size\w*|ffn_dim|ffn_hidden_size|mlp_dim)|d_ff|dff|dim_ff|d_inner": 96,
    r"feed_forward_size|mamba_d_ssm": 128,
    r"\w*(hidden_size\w*|hidden_dim|emb(ed|edding)?_(dim|size)|embed_proj_dim|output_dim)": 64,
    r"d_model|n_embd|dim|d_latents|lru_width|\w*projection_(dim|size)|\w*bottleneck_size": 64,
    r"\w*(projector_input_dim|output_size|num_latents|prediction_head_size)": 64,
    r"adapter_(in_dim|input_size|out_dim)": 64,
    r"\w*position_embeddings|n_positions|n_ctx|max_seq_len|context_length": 128,
    r"image_size": IMAGE_SIZE,
}
_STAGE_WIDTHS = r"hidden_sizes|embed_dims?"
_STAGE_DEPTHS = r"depths?|block_sizes|n_attn_blocks|num_block_repeats|stage_num_blocks"
_LAYER_INDICES = r"\w*(_layers|_layer_ids|_idxs|_indexes|layers_indices)"
_TOKEN = r"\w*token_(id|index)"


def shrunk(config: PreTrainedConfig, settings: dict[str, Any]) -> PreTrainedConfig:
    """Returns a tiny `config`. `settings` come last; a dict among them may be a sub-config's."""
    return _shrunk(config, settings, {})


def _shrunk(
    config: PreTrainedConfig, settings: dict[str, Any], tokens: dict[int, int]
) -> PreTrainedConfig:
    fields: dict[str, Any] = {}
    rest = dict(settings)
    for field in dataclasses.fields(config):
        name, value = field.name, _value(config, field.name)
        if isinstance(value, PreTrainedConfig):
            fields[name] = _shrunk(value, rest.pop(name, {}), tokens)
        elif re.fullmatch(_TOKEN, name) and value is not None:
            fields[name] = _token(value, tokens)
        # A number that has none as its default is derived from the others, and will be so again.
        elif type(value) is int and type(field.default) is int:
            fields[name] = _number(name, value)
        elif _is_integers(value) and (stages := _stages(name, value)):
            fields[name] = stages
    if "depths" not in fields:
        fields |= _one_layer_of_each_kind(config)
    elif "embed_dim" in fields:
        # Each stage doubles this width.
        fields["embed_dim"] = 16
    if _has_no_grouped_heads(config):
        fields["num_key_value_heads"] = fields.get("num_attention_heads")
    return type(config)(**fields | rest)


def _value(config: PreTrainedConfig, name: str) -> Any:
    # getattr refuses a field that varies by layer.
    return vars(config).get(config.attribute_map.get(name, name))


def _number(name: str, value: int) -> int:
    limits = (limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, name))
    if re.fullmatch(r"(src_|tgt_)?vocab_size", name):
        return VOCABULARY
    return min(value, next(limits, value))


def _token(value: Any, tokens: dict[int, int]) -> Any:
    if isinstance(value, list | tuple):
        return [_token(each, tokens) for each in value]
    return value if value < WORDS.start else tokens.setdefault(value, WORDS.stop + len(tokens))


def _is_integers(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(type(each) is int for each in value)


def _has_no_grouped_heads(config: PreTrainedConfig) -> bool:
    heads = vars(config).get("num_attention_heads")
    return heads is not None and vars(config).get("num_key_value_heads") == heads


def _stages(name: str, values: Any) -> list[int] | None:
    """Shrinks a field that has a number for each stage of a hierarchical model."""
    if re.fullmatch(_STAGE_WIDTHS, name):
        return [min(width, 32 * (stage + 1)) for stage, width in enumerate(values)]
    if re.fullmatch(_STAGE_DEPTHS, name):
        # A stage's second block often differs from its first, as with shifted windows.
        return [min(depth, 2 if stage == 1 else 1) for stage, depth in enumerate(values)]
    if name == "image_size":
        return [IMAGE_SIZE for _ in values]
    if re.fullmatch(r"\w*heads", name):
        return [min(heads, 2) for heads in values]
    return None


def _one_layer_of_each_kind(config: PreTrainedConfig) -> dict[str, Any]:
    """Keeps the first layer of each kind that the per-layer lists tell apart, and at least two."""
    values = {field.name: _value(config, field.name) for field in dataclasses.fields(config)}
    depth_name = config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    depth = values.get(depth_name)
    if not isinstance(depth, int):
        return {}
    lists = {name: value for name, value in values.items() if isinstance(value, list | tuple)}
    indices = {
        name: value
        for name, value in lists.items()
        if re.fullmatch(_LAYER_INDICES, name)
        and _is_integers(value)
        and len(set(value)) == len(value)
    }
    per_layer = {
        name: value for name, value in lists.items() if len(value) == depth and name not in indices
    }
    if not per_layer and not indices:
        return {}
    first: dict[str, int] = {}
    for layer in range(depth):
        kind = [each[layer] for each in per_layer.values()]
        first.setdefault(repr(kind + [layer in each for each in indices.values()]), layer)
    kept = sorted(first.values()) if len(first) > 1 else list(range(min(depth, 2)))
    fields: dict[str, Any] = {depth_name: len(kept)}
    for name, value in per_layer.items():
        fields[name] = [value[layer] for layer in kept]
        if _is_integers(value):
            fields[name] = [_number(name.removesuffix("_per_layer"), n) for n in fields[name]]
    for name, value in indices.items():
        fields[name] = [new for new, old in enumerate(kept) if old in value]
    return fields
