"""Writes a Llama of transformers as a GGUF file, and has llama.cpp quantise it."""

import ctypes
import sys
from pathlib import Path
from typing import Any

import gguf
import llama_cpp

from llama_peer import start_llama_cpp

FILE_TYPES = {
    "f16": llama_cpp.LLAMA_FTYPE_MOSTLY_F16,
    "q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0,
    "q4_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0,
}


def write(model: Any, path: Path) -> None:
    """The file has float32 weights and no tokenizer, since the benchmarks give it ids."""
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    # A tied head is not listed, and llama.cpp then reads the embedding in its place.
    for name, weight in model.named_parameters():
        values = weight.detach()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # RoPE pairs a head's two halves in transformers, and neighbouring rows in llama.cpp.
            values = values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2)
            values = values.flatten(0, 2)
        writer.add_tensor(names[name.removesuffix(".weight")] + ".weight", values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(source: Path, form: str, target: Path) -> None:
    start_llama_cpp()
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = FILE_TYPES[form]
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)):
        sys.exit(f"llama.cpp could not make {form} of {source}")
