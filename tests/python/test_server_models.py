"""What `tugline serve` takes as MODEL, and how it starts and fails."""

import json
import subprocess
import sys
from contextlib import closing

import numpy as np
import openai
import psutil
import pytest
import torch
import transformers
from typer.testing import CliRunner

import tugline
from http_servers import TEXT, Server, make_llama, make_tokenizer, until
from nodes import SECRET, free_port, stop
from tugline._cli.commands import app
from tugline._server import options
from tugline._server.language.pooling import Pooling

only_long = pytest.mark.first(0)
TEXTS = ["the quick brown fox", "a", TEXT[:30]]


def write_pooling(folder, config, *later):
    kinds = ["Transformer", "Pooling", *later]
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": kind} for kind in kinds]
    (folder / "Pooling").mkdir(parents=True)
    (folder / "Pooling/config.json").write_text(json.dumps(config))
    (folder / "modules.json").write_text(json.dumps(modules))


def save_bert(folder):
    torch.manual_seed(0)
    tokenizer = make_tokenizer("bert")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    model = transformers.BertModel(config).eval()
    write_pooling(folder, {"pooling_mode_mean_tokens": True}, "Normalize")
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 40}')
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def assert_embeds_the_mean(server, model, tokenizer):
    tokens = [tokenizer.encode(text) for text in TEXTS]
    states = [model(torch.tensor([each])).last_hidden_state[0].detach() for each in tokens]
    expected = torch.nn.functional.normalize(torch.stack([each.mean(0) for each in states]))
    # Without a format, the client asks for base64 and decodes it.
    for inputs, fields in ((TEXTS, {}), (tokens, {"encoding_format": "float"})):
        reply = server.client.embeddings.create(model="tiny", input=inputs, **fields)
        np.testing.assert_allclose([each.embedding for each in reply.data], expected, atol=1e-5)
        assert reply.usage.prompt_tokens == sum(map(len, tokens))


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """An export with its tokenizer in it, served without a key."""
    folder = tmp_path_factory.mktemp("embedder")
    model, tokenizer = save_bert(folder / "bert")
    ids = torch.tensor([[3, 4, 5]])
    tugline.export(model, {"input_ids": ids, "attention_mask": ids * 0 + 1}, folder / "bert")
    with Server(folder, folder / "bert") as server:
        yield server, model, tokenizer


@pytest.fixture
def llama(tmp_path):
    tokenizer = make_tokenizer()
    model = make_llama(tokenizer)
    model.save_pretrained(tmp_path / "llama")
    tokenizer.save_pretrained(tmp_path / "llama")
    return model, tokenizer


def test_embeddings_have_the_folders_pooling_and_length(embedder):
    assert_embeds_the_mean(*embedder)
    server = embedder[0]
    (short,) = server.client.embeddings.create(model="tiny", input="a dog", dimensions=4).data
    assert (len(short.embedding), np.linalg.norm(short.embedding)) == (4, pytest.approx(1))
    assert server.fetch("/v1/embeddings", {"input": "a", "dimensions": 17})[0] == 400
    assert server.fetch("/v1/embeddings", {"input": [5] * 40})[0] == 200
    assert server.fetch("/v1/embeddings", {"input": [5] * 41})[0] == 413
    with pytest.raises(openai.BadRequestError, match="generates no text"):
        server.chat("hi")


def test_without_a_key_web_pages_are_kept_out(embedder):
    server = embedder[0]
    for headers in (
        {"Host": "rebound.example"},
        {"Origin": "https://a.example"},
        {"Origin": "null"},
    ):
        assert server.fetch("/v1/models", **headers)[0] == 403
        assert server.fetch("/health", **headers)[0] == 200
    for headers in ({"Host": "localhost:1"}, {"Host": "[::1]"}, {"Origin": "http://localhost:3"}):
        assert server.fetch("/v1/models", **headers)[0] == 200


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True}, [1, 8, 4, 8]),
        ({"pooling_mode": "lasttoken"}, [4, 2]),
        ({"pooling_mode_weightedmean_tokens": True}, [3, 4]),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, [5 / 2**0.5, 10 / 2**0.5]),
    ],
)
def test_each_pooling_mode(tmp_path, config, expected):
    write_pooling(tmp_path, config)
    assert Pooling(tmp_path)(np.float32([[1, 8], [4, 2]]), None) == pytest.approx(expected)


def test_a_module_that_is_not_served_is_refused(tmp_path):
    write_pooling(tmp_path, {"pooling_mode": "mean"}, "Dense")
    with pytest.raises(tugline.ConfigError, match="has a Dense module"):
        Pooling(tmp_path)


@pytest.mark.parametrize(
    ("flags", "key", "message"),
    [
        (["--host", "0.0.0.0"], "", "needs a key: set TUGLINE_API_KEY"),
        ([], "two words", "printable ASCII"),
        (["--quantize", "int3"], "", "--quantize must be one of"),
        (["--device", "tpu"], "", "--device must be"),
    ],
)
def test_it_refuses_to_start(flags, key, message):
    result = CliRunner().invoke(app, ["serve", ".", *flags], env={"TUGLINE_API_KEY": key})
    assert (result.exit_code, message in result.output) == (2, True), result.output


def test_a_missing_package_is_named_with_the_extra(monkeypatch):
    monkeypatch.setattr(options, "find_spec", lambda name: None if name == "uvicorn" else name)
    result = CliRunner().invoke(app, ["serve", "."])
    assert "needs uvicorn: pip install 'tugline[serve]'" in result.output


@only_long
def test_the_command_line_loads_none_of_the_servers_packages():
    code = "import sys, tugline._cli.commands; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=100).split()
    assert not {"starlette", "uvicorn", "prometheus_client", "transformers"} & set(loaded)


@only_long
@pytest.mark.timeout(600)
def test_a_model_is_exported_once_even_by_two_servers_after_a_killed_one(tmp_path, llama):
    with closing(Server(tmp_path, tmp_path / "llama")) as killed:
        (exporter,) = until(killed.children)
    until(lambda: not exporter.is_running() or exporter.status() == psutil.STATUS_ZOMBIE)
    with closing(Server(tmp_path, tmp_path / "llama")) as stopped:
        until(stopped.children)
        stopped.process.terminate()
        assert stopped.process.wait(60) == 0
    one, other = (Server(tmp_path, tmp_path / "llama") for _ in range(2))
    with closing(other), one, other:
        assert (one.log + other.log).count("exporting") == 1
        before = one.complete("a", seed=1).choices[0].text
        assert other.complete("a", seed=1).choices[0].text == before
    make_llama(llama[1], hidden_size=64).save_pretrained(tmp_path / "llama")
    with Server(tmp_path, tmp_path / "llama") as changed:
        assert changed.complete("a", seed=1).choices[0].text != before
    with Server(tmp_path, tmp_path / "llama", "--quantize", "int8", "--mp", 2) as quantized:
        assert quantized.complete("a").usage.completion_tokens > 0
    sizes = [file.stat().st_size for file in tmp_path.glob("cache/*/export/*.safetensors")]
    assert len(set(sizes)) == 3


@only_long
def test_a_models_own_code_is_never_run(tmp_path, llama):
    config = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    (tmp_path / "llama/config.json").write_text(json.dumps(config))
    (tmp_path / "llama/mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with closing(Server(tmp_path, tmp_path / "llama")) as server:
        assert server.process.wait(150) == 2
    assert "needs code of its own" in server.log
    assert not (tmp_path / "ran").exists()


@only_long
def test_an_encoders_folder_is_served(tmp_path):
    model, tokenizer = save_bert(tmp_path / "bert")
    model.save_pretrained(tmp_path / "bert")
    with Server(tmp_path, tmp_path / "bert", "--pp", 2) as server:
        assert_embeds_the_mean(server, model, tokenizer)


@only_long
def test_a_generating_model_can_embed_instead(tmp_path, llama):
    with Server(tmp_path, tmp_path / "llama", "--embeddings") as server:
        assert_embeds_the_mean(server, llama[0].model, llama[1])


@only_long
def test_an_encoder_decoder_answers_completions(tmp_path):
    torch.manual_seed(1)
    tokenizer = make_tokenizer("t5")
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(
        vocab_size=len(tokenizer), decoder_start_token_id=0, eos_token_id=2, **sizes
    )
    model = transformers.T5ForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path / "t5")
    tokenizer.save_pretrained(tmp_path / "t5")
    ids = torch.tensor([tokenizer.encode(TEXT)])
    tokens = model.generate(ids, max_new_tokens=16, repetition_penalty=5.0)[0]
    with Server(tmp_path, tmp_path / "t5") as server:
        reply = server.complete(TEXT, temperature=0, extra_body={"repetition_penalty": 5})
    assert reply.choices[0].text == tokenizer.decode(tokens, skip_special_tokens=True) != ""


@only_long
def test_a_cluster_takes_a_new_node_for_a_lost_one(tmp_path, llama, processes):
    tugline.export(llama[0], {"input_ids": torch.tensor([[3, 4, 5]])}, tmp_path / "export")
    address = f"127.0.0.1:{free_port()}"
    nodes = [processes.node(address, host=name) for name in ("a", "b")]
    flags = ("--tokenizer", tmp_path / "llama", "--pp", 3, "--cluster", address, "--tls")
    with Server(tmp_path, tmp_path / "export", *flags, TUGLINE_SECRET=SECRET) as server:
        expected = server.complete("fox", seed=1).choices[0].text
        nodes[0].kill()
        until(lambda: server.fetch("/health")[0] == 503)
        with closing(server.send("/v1/completions", {"prompt": "fox", "seed": 1})) as waiting:
            processes.node(address, host="a")
            assert json.load(waiting.getresponse())["choices"][0]["text"] == expected
        nodes[1].kill()
        until(lambda: server.fetch("/health")[0] == 503)
        server.process.terminate()
        assert server.process.wait(60) == 0


@only_long
def test_it_gives_up_when_the_ranks_cannot_start_again(tmp_path, llama):
    tugline.export(llama[0], {"input_ids": torch.tensor([[3, 4, 5]])}, tmp_path / "llama")
    with Server(tmp_path, tmp_path / "llama", "--pp", 2) as server:
        next(tmp_path.glob("llama/export-*.safetensors")).unlink()
        server.children()[0].kill()
        with pytest.raises(openai.InternalServerError, match="stopping"):
            server.complete("a")
        assert server.process.wait(60) == 1
        assert "giving up after 5 failures" in server.log


@only_long
def test_requests_that_outlast_the_drain_get_503(tmp_path, llama):
    tugline.export(llama[0], {"input_ids": torch.tensor([[3, 4, 5]])}, tmp_path / "llama")
    with Server(tmp_path, tmp_path / "llama", "--pp", 2, "--drain-timeout", 0.1) as server:
        (rank,) = server.children()
        stop(rank.pid)
        with closing(server.send("/v1/completions", {"prompt": "a"})) as waiting:
            until(server.open_sequences)
            server.process.terminate()
            assert waiting.getresponse().status == 503
        rank.resume()
        assert server.process.wait(60) == 0
    assert "Traceback" not in server.log
