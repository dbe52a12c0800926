"""Tiny Hugging Face folders, and real `tugline serve` processes for them."""

import http.client
import json
import os
import re
import subprocess
import time
from contextlib import closing

import openai
import psutil
import tokenizers
import torch
import transformers
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from nodes import TUGLINE

TEXT = "the quick brown fox jumps over a lazy dog, naïve café 日本語 🙂 and then the end"
TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('system comes first') }}"
    "{% endif %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
SPECIAL = ["<unk>", "<s>", "</s>"]


def make_tokenizer(kind="bytes"):
    """Byte-level BPE as GPT-2's, SentencePiece as Llama's or as T5's, or WordPiece as BERT's."""
    inner = tokenizers.Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=kind == "llama"))
    options = {"special_tokens": SPECIAL, "vocab_size": 60, "show_progress": False}
    trainer = trainers.BpeTrainer
    if kind == "bytes":
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder = decoders.ByteLevel()
        options |= {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "vocab_size": 290}
    elif kind == "bert":
        inner = tokenizers.Tokenizer(models.WordPiece(unk_token="<unk>"))
        inner.normalizer = normalizers.BertNormalizer()
        inner.pre_tokenizer, inner.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
        inner.post_processor = processors.BertProcessing(("</s>", 2), ("<s>", 1))
        trainer = trainers.WordPieceTrainer
    else:
        inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    inner.train_from_iterator(
        [TEXT.partition("ï")[0] if kind == "llama" else TEXT], trainer(**options)
    )
    if kind == "llama":
        saved = json.loads(inner.to_str())
        vocabulary = saved["model"]["vocab"]
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
        inner = tokenizers.Tokenizer.from_str(json.dumps(saved))
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    names = dict(zip(("unk_token", "bos_token", "eos_token"), SPECIAL, strict=True))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, chat_template=TEMPLATE, **names
    )


def make_llama(tokenizer, **fields):
    """Its large weights make the likeliest token clear. Token 7 ends a sequence too."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer) + 6,
        num_hidden_layers=2,
        max_position_embeddings=4096,
        initializer_range=0.3,
        eos_token_id=7,
        **sizes | fields,
    )
    return transformers.LlamaForCausalLM(config).eval()


def until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "it has not happened in time"
        time.sleep(0.05)
    return result


class Server:
    """It listens once it is made, and is ready once it is entered."""

    def __init__(self, folder, model, *flags, key="", **environment):
        self.key, self._log = key, folder / f"{time.monotonic_ns()}.log"
        variables = {"TUGLINE_API_KEY": key, "TUGLINE_CACHE": folder / "cache"} | environment
        words = [TUGLINE, "serve", model, "--port", 0, "--name", "tiny", "--threads", 1, *flags]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [str(word) for word in words],
                env=os.environ | {name: str(value) for name, value in variables.items()},
                stdout=log,
                stderr=log,
            )
        self.port = int(self.await_line(r"listening on http://127.0.0.1:(\d+)")[1])
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.port}/v1",
            api_key=key or "none",
            max_retries=0,
            timeout=60,
        )

    def __enter__(self):
        try:
            self.await_line("serving tiny")
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.client.close()
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return self._log.read_text()

    def await_line(self, pattern):
        until(lambda: self.process.poll() is not None or re.search(pattern, self.log))
        found = re.search(pattern, self.log)
        assert found, self.log
        return found

    def children(self):
        return psutil.Process(self.process.pid).children()

    def send(self, path, body=None, **headers):
        """Returns the connection, whose response has not been read."""
        headers = {"Authorization": f"Bearer {self.key}"} | headers
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def fetch(self, path, body=None, **headers):
        with closing(self.send(path, body, **headers)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.fetch("/metrics")[1])
        samples = [s for family in families for s in family.samples if s.name == f"tugline_{name}"]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def open_sequences(self):
        return self.metric("sequences_running") + self.metric("sequences_waiting")

    def complete(self, prompt, **fields):
        return self.client.completions.create(model="tiny", prompt=prompt, **fields)

    def chat(self, content, **fields):
        messages = [{"role": "user", "content": content}]
        return self.client.chat.completions.create(model="tiny", **{"messages": messages} | fields)
