"""The program that exports a Hugging Face model. Its standard output says why it has failed."""

import json
import os
import sys
import threading
import warnings
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tugline._base.errors import ConfigError, Error
from tugline._serve.export.export import export

_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_ENCODERS = ("Model", "ForMaskedLM", "ForPreTraining")


def export_pretrained(
    model: str,
    revision: str | None,
    dtype: str | None,
    quantize: str | None,
    embeddings: bool,
    folder: str,
) -> None:
    where: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
    try:
        config = transformers.AutoConfig.from_pretrained(model, **where)
        loader = transformers.AutoModel if embeddings else _loader_of(config)
        loaded = loader.from_pretrained(model, dtype=dtype or "auto", **where)
    except Error:
        raise
    except Exception as error:  # Each file format has errors of its own.
        cause = " ".join(str(error).split())[:400]
        if "trust_remote_code" in str(error):
            cause = "it needs code of its own, which tugline serve never runs; export it yourself"
        raise ConfigError(f"transformers cannot load {model}: {cause}") from None
    inputs = {"input_ids": torch.tensor([[3, 4, 5]])}
    fn = None
    if loader is transformers.AutoModel:
        loaded = loaded.get_encoder() if config.is_encoder_decoder else loaded
        fn = _last_hidden_state
    elif config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.tensor([[3, 4]])
    export(loaded, inputs, folder, fn=fn, quantize=quantize)


def _loader_of(config: Any) -> Any:
    name = (config.architectures or [""])[0]
    is_causal = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    if name.endswith(_GENERATORS) or (is_causal and not name):
        return transformers.AutoModelForCausalLM
    if name.endswith(_ENCODERS) or not name:
        return transformers.AutoModel
    raise ConfigError(f"a {name} does not generate text; --embeddings serves it without its head")


def _last_hidden_state(model: Any, input_ids: Tensor) -> dict[str, Tensor]:
    return {"last_hidden_state": model(input_ids=input_ids).last_hidden_state}


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    failures = os.fdopen(os.dup(1), "w", errors="backslashreplace")
    os.dup2(2, 1)
    warnings.formatwarning = lambda message, *_, **__: f"tugline: warning: {message}\n"
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        export_pretrained(**json.loads(sys.argv[1]))
    except Error as error:
        print(error, file=failures, flush=True)
        sys.exit(2 if isinstance(error, ConfigError) else 1)


if __name__ == "__main__":
    main()
