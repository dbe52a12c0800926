"""Generates text with the pretrained distilgpt2, in two stages. It downloads the model."""

import sys
import tempfile

from transformers import AutoModelForCausalLM, AutoTokenizer

import tugline

NAME = "distilbert/distilgpt2"
prompt = sys.argv[1] if len(sys.argv) > 1 else "The old tugboat left the harbour at dawn, and"
tokenizer = AutoTokenizer.from_pretrained(NAME)
ids = tokenizer(prompt, return_tensors="pt").input_ids

with tempfile.TemporaryDirectory() as folder:
    tugline.export(AutoModelForCausalLM.from_pretrained(NAME), {"input_ids": ids}, folder)
    # From here on, nothing needs the model's source.
    with tugline.DistModel(tugline.DistModelConfig(model_dir=folder, pp_degree=2)) as served:
        print(prompt, end="")
        for token in served.generate(ids, max_new_tokens=20):
            print(tokenizer.decode([token]), end="", flush=True)
        print()
