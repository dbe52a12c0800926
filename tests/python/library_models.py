"""Models as their libraries make them: tiny, random, and without dropout, whose masks differ."""

import peft
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import nn

from models import Case, class_loss, sentences

WORDS = 60
BERT_LIKE = {
    "vocab_size": WORDS,
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}


def gpt2(**options):
    sizes = {"vocab_size": WORDS, "n_positions": 16, "n_embd": 32, "n_layer": 3, "n_head": 4}
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = transformers.GPT2Config(
        bos_token_id=0, eos_token_id=0, **sizes, **no_dropout, **options
    )
    return transformers.GPT2LMHeadModel(config)


def llama(**options):
    config = transformers.LlamaConfig(num_key_value_heads=2, **BERT_LIKE, **options)
    return transformers.LlamaForCausalLM(config)


def bert(**options):
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(**BERT_LIKE, **no_dropout, **options)
    return transformers.BertForMaskedLM(config)


def t5(**options):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(
        vocab_size=WORDS, dropout_rate=0.0, decoder_start_token_id=0, **sizes, **options
    )
    return transformers.T5ForConditionalGeneration(config)


def opt(**options):
    """It has LayerDrop."""
    config = transformers.OPTConfig(ffn_dim=48, dropout=0.0, **BERT_LIKE, **options)
    return transformers.OPTForCausalLM(config)


def lora(**options):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=["q_proj", "v_proj"])
    return peft.get_peft_model(llama(**options), config)


def tokens(rows):
    ids = torch.randint(3, WORDS, (rows, 10))
    return transformers.BatchEncoding({"input_ids": ids, "labels": ids.clone()})


def padded_tokens(rows):
    batch = tokens(rows)
    batch["attention_mask"] = (torch.arange(10) < torch.randint(4, 11, (rows, 1))).long()
    batch["labels"].masked_fill_(batch["attention_mask"] == 0, -100)
    return batch


def own_loss(model, batch):
    return model(**batch).loss


def language_model(build, batch=padded_tokens, **options):
    return Case(lambda: build(**options), batch, own_loss)


def timm_vit():
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 3, "num_heads": 4}
    return timm.create_model("vit_tiny_patch16_224", num_classes=5, **sizes)


def timm_resnet():
    return timm.create_model("resnet10t", channels=(8, 16, 16, 32), num_classes=5)


def torchvision_vit():
    return torchvision.models.VisionTransformer(32, 8, 3, 4, 32, 48, num_classes=5)


def torchvision_resnet():
    block = torchvision.models.resnet.Bottleneck
    return torchvision.models.ResNet(block, [1, 1, 1, 1], num_classes=5, width_per_group=4)


def pictures(rows):
    return torch.randn(rows, 3, 32, 32), torch.randint(5, (rows,))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def level(before, after):
            convolution = nn.Conv2d(before, after, 3, padding=1)
            return nn.Sequential(convolution, nn.GroupNorm(2, after), nn.SiLU(inplace=True))

        self.down = nn.ModuleList([level(3, 4), level(4, 8), level(8, 16)])
        self.bottom = level(16, 16)
        self.grow = nn.ModuleList(nn.ConvTranspose2d(n, n, 2, 2) for n in (16, 8, 4))
        self.up = nn.ModuleList([level(32, 8), level(16, 4), level(8, 4)])
        self.head = nn.Conv2d(4, 3, 1)

    def forward(self, x):
        skips = []
        for down in self.down:
            skips.append(down(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for grow, up in zip(self.grow, self.up, strict=True):
            x = up(torch.cat([grow(x), skips.pop()], 1))
        return self.head(x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 16)
        self.lstm = nn.LSTM(16, 24, num_layers=3, batch_first=True, bidirectional=True)
        self.head = nn.Linear(48, 50)

    def forward(self, ids):
        return self.head(self.lstm(self.embed(ids))[0])


# transformers' default attention takes another path when it is traced; "eager" does not.
CASES = {
    "gpt2": language_model(gpt2, tokens, attn_implementation="eager"),
    "llama": language_model(llama, attn_implementation="eager"),
    "bert": language_model(bert, attn_implementation="eager"),
    "t5": language_model(t5, attn_implementation="eager"),
    "opt": language_model(opt, attn_implementation="eager"),
    "lora": language_model(lora, attn_implementation="eager"),
    "timm vit": Case(timm_vit, pictures, class_loss),
    "timm resnet": Case(timm_resnet, pictures, class_loss),
    "torchvision vit": Case(torchvision_vit, pictures, class_loss),
    "torchvision resnet": Case(torchvision_resnet, pictures, class_loss),
    "unet": Case(UNet, pictures, lambda model, batch: F.mse_loss(model(batch[0]), batch[0])),
    "lstm": Case(Recurrent, sentences, class_loss),
}


# The rest are for serving. Their weights are large, so that a wrong mask or position shows.
SERVED = BERT_LIKE | {"num_hidden_layers": 2, "initializer_range": 0.3}
GROUPED = SERVED | {"num_key_value_heads": 2, "head_dim": 8}
SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
IMAGE_TOKEN = WORDS - 1
TOKENS_PER_IMAGE = 4


def causal(kind, **options):
    config = transformers.AutoConfig.for_model(kind, **SPECIAL_TOKENS | options)
    return transformers.AutoModelForCausalLM.from_config(config)


def mistral(window=8):
    return causal("mistral", sliding_window=window, **GROUPED)


def gemma3(window=8):
    kinds = ["full_attention", "sliding_attention"]
    return causal("gemma3_text", sliding_window=window, layer_types=kinds, **GROUPED)


def gpt_neo():
    """It slices its masks from a table, and does not use the attention interface."""
    sizes = {"num_layers": 2, "num_heads": 4, "window_size": 8, "max_position_embeddings": 32}
    layers = {"attention_types": [[["global", "local"], 1]], "initializer_range": 0.3}
    return causal("gpt_neo", vocab_size=WORDS, hidden_size=32, **sizes, **layers)


def mixtral():
    return causal("mixtral", num_local_experts=4, **GROUPED)


def qwen3_moe():
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    return causal("qwen3_moe", **experts, **GROUPED)


def longrope():
    """Its frequencies change after 12 tokens."""
    factors = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 3.0, 4.0, 5.0]}
    rope = {"rope_type": "longrope", "rope_theta": 100.0} | factors
    lengths = {"original_max_position_embeddings": 12, "max_position_embeddings": 48}
    return causal("phi3", rope_parameters=rope, **lengths, **GROUPED)


def dynamic_rope():
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0}
    return causal("llama", rope_parameters=rope, max_position_embeddings=32, **GROUPED)


def mamba():
    return causal("mamba", state_size=4, tie_word_embeddings=False, **SERVED)


def mamba2():
    sizes = {"num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 4, "chunk_size": 8}
    return causal("mamba2", **sizes, **SERVED)


def jamba():
    """A layer of Mamba, and one of attention with a mixture of experts."""
    layers = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2}
    return causal("jamba", mamba_d_state=4, use_mamba_kernels=False, **layers, **GROUPED)


def lfm2():
    """A layer of convolution, and one of attention."""
    return causal("lfm2", layer_types=["conv", "full_attention"], block_multiple_of=16, **GROUPED)


def _encoder_decoder_sizes():
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
    both = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()}
    others = {"vocab_size": WORDS, "d_model": 32, "init_std": 0.3, "decoder_start_token_id": 1}
    return both | others | SPECIAL_TOKENS


def bart():
    config = transformers.BartConfig(
        max_position_embeddings=32, forced_eos_token_id=None, **_encoder_decoder_sizes()
    )
    return transformers.BartForConditionalGeneration(config)


def whisper():
    """It takes features of [batch, 8, 20]."""
    sizes = {"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 32}
    config = transformers.WhisperConfig(
        begin_suppress_tokens=None, **sizes, **_encoder_decoder_sizes()
    )
    return transformers.WhisperForConditionalGeneration(config)


def llava():
    """It takes images of [3, 8, 8]."""
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=8, patch_size=4, **SERVED),
        text_config=transformers.LlamaConfig(**GROUPED),
        image_token_id=IMAGE_TOKEN,
    )
    return transformers.LlavaForConditionalGeneration(config)
