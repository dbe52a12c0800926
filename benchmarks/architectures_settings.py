"""What single architectures need, beyond the generic shrinking, to train in plain PyTorch.

A key is a model type, or a task and a model type. Nothing here is for tugline's sake.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from architectures_shrink import IMAGE_SIZE, VOCABULARY

LINEAR, FULL, SLIDING = "linear_attention", "full_attention", "sliding_attention"

_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 4,
    "indexer_compress_ratio": 2,
}
_SLIDING_MLA = {
    "swa_num_attention_heads": 2,
    "swa_num_key_value_heads": 2,
    "swa_q_lora_rank": 16,
    "swa_kv_lora_rank": 16,
    "swa_head_dim": 24,
    "swa_qk_nope_head_dim": 16,
    "swa_v_head_dim": 16,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}

SETTINGS: dict[str, dict[str, Any]] = {
    # These defaults leave out a field that the model needs.
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {FULL: _MROPE}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": _EXPERTS,
    "dots1": _EXPERTS,
    "encoder-decoder": {"pad_token_id": 0},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1, "mask_token_id": 2},
    "granitemoehybrid": {"layer_types": [LINEAR, FULL]},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "lfm2_moe": {"layer_types": ["conv", FULL]},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "xmod": {"default_language": "en_XX"},
    "blt": {"use_cache": False},
    # These have fields that must agree with each other.
    "bit": {"num_groups": 4},
    "cvt": {"depth": [1, 2, 3]},
    "dory": {
        "num_hidden_layers": 3,
        "layer_types": [SLIDING, FULL, SLIDING],
        "n_input_layers": 1,
        "n_output_layers": 1,
    },
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 1.0, "hidden_dim": 320},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "hgnet_v2": {
        "stage_in_channels": [48, 32, 64, 96],
        "stage_mid_channels": [16] * 4,
        "stage_out_channels": [32, 64, 96, 128],
        "stage_numb_of_layers": [2] * 4,
    },
    "kolibri1_1": {
        "num_hidden_layers": 3,
        "layer_types": [SLIDING, "indexed_attention", "indexed_attention"],
        "index_layers": [1],
        "index_num_heads": 2,
        "kv_source_layers": [0, 1, 1],
        "mlp_only_layers": [0],
    },
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "masked/perceiver": {"max_position_embeddings": 12},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds_dim": [16, 48], "axial_pos_shape": [3, 4]},
    "textnet": {"hidden_sizes": [64, 32, 64, 96, 128]},
    "swin": {"window_size": 2},
    "donut-swin": {"window_size": 2},
    "image/perceiver": {"image_size": 16},
    "xlstm": {"qk_dim_factor": 1.0, "mode": "train", "use_cache": False},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": [LINEAR, "hybrid", "hybrid"]},
    # These stay large otherwise.
    "dots3_note": {"text_config": _SLIDING_MLA},
    "dots3_note_text": _SLIDING_MLA,
    "vibevoice_asr": {
        f"{kind}_tokenizer_encoder_config": {"num_filters": 1} for kind in ("acoustic", "semantic")
    },
    "gemma3n": {"vision_config": {"architecture": "test_resnet"}},
    "timm_wrapper": {"architecture": "test_resnet"},
}

Batch = dict[str, Tensor]


def _with_images(batch: Batch) -> Batch:
    return {**batch, "pixel_values": torch.randn(len(batch["labels"]), 3, IMAGE_SIZE, IMAGE_SIZE)}


def _with_decoder_inputs(batch: Batch) -> Batch:
    return {**batch, "decoder_input_ids": batch["labels"].roll(1, 1).clamp(min=1)}


def _with_audio(batch: Batch) -> Batch:
    rows, length = batch["labels"].shape
    return {**batch, "input_features": torch.randn(rows, 128, 8 * length)}


def _cropped(batch: Batch) -> Batch:
    return {**batch, "pixel_values": batch["pixel_values"][..., :16, :16].clone()}


def _as_codebooks(batch: Batch) -> Batch:
    ids, labels = batch["input_ids"].repeat_interleave(4, 0), batch["labels"].roll(-1, 1)
    return {**batch, "input_ids": ids, "labels": labels[..., None].repeat(1, 1, 4)}


def _as_tokens(batch: Batch) -> Batch:
    labels = batch["labels"]
    return {"input_ids": torch.randint(VOCABULARY - 1, (len(labels), 16)), "labels": labels}


def _as_patches(batch: Batch) -> Batch:
    rows, side = len(batch["labels"]), IMAGE_SIZE // 16
    return {
        "pixel_values": batch["pixel_values"].reshape(rows, side * side, -1),
        "pixel_attention_mask": torch.ones(rows, side * side, dtype=torch.int32),
        "spatial_shapes": torch.full((rows, 2), side),
        "labels": batch["labels"],
    }


# Each turns the task's usual batch into what that model takes.
INPUTS: dict[str, Callable[[Batch], Batch]] = {
    "causal/git": _with_images,
    "causal/musicgen": _as_codebooks,
    "causal/musicgen_melody": _as_codebooks,
    "image/imagegpt": _as_tokens,
    "image/perceiver": _cropped,
    "image/siglip2": _as_patches,
    "seq2seq/fsmt": _with_decoder_inputs,
    "seq2seq/voxtral_realtime": _with_audio,
}
