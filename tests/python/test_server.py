"""`tugline serve` as a real process, called by the `openai` client, beside transformers."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import openai
import pytest
import torch

from http_servers import Server, make_llama, make_tokenizer, until
from nodes import stop

KEY = "the-key"
RUNNING, QUEUE = 3, 2
ENDLESS = {"extra_body": {"ignore_eos": True}}
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "hello"}]

tokenizer = make_tokenizer()
ENDS = [tokenizer.eos_token_id, 7]


@pytest.fixture(scope="module")
def model():
    return make_llama(tokenizer)


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    model.save_pretrained(folder / "llama")
    tokenizer.save_pretrained(folder / "llama")
    limits = ("--max-running", RUNNING, "--max-queue", QUEUE, "--max-body-mb", 1)
    started = Server(folder, folder / "llama", "--pp", 2, *limits, key=KEY)
    started.while_loading = [started.fetch(path)[0] for path in ("/health", "/v1/models")]
    with started:
        yield started


def greedy(model, prompt, count, **options):
    options = {"eos_token_id": ENDS, "pad_token_id": 0, "do_sample": False} | options
    ids = torch.tensor([prompt])
    tokens = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options
    )
    return tokens[0, len(prompt) :].tolist()


def text_of(tokens):
    return tokenizer.decode([t for t in tokens if t not in ENDS], skip_special_tokens=True)


def chat_prompt(messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def streamed(chunks, index=0):
    choices = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
    return "".join(c.text if hasattr(c, "text") else c.delta.content for c in choices)


@contextmanager
def stalled(server):
    """No sequence advances while the second rank is stopped."""
    (rank,) = server.children()
    stop(rank.pid)
    try:
        yield rank
    finally:
        if rank.is_running():
            rank.resume()


def test_health_is_503_until_the_model_is_ready_and_needs_no_key(server):
    assert server.while_loading == [503, 503]
    assert server.fetch("/health", Authorization="") == (200, '{"status":"ok"}')
    assert [each.id for each in server.client.models.list()] == ["tiny"]
    assert server.client.models.retrieve("tiny").max_model_len == 4096


def test_a_key_applies_on_loopback_too(server):
    for path in ("/metrics", "/v1/models", "/nowhere"):
        for header in ("", f"Bearer {KEY}x", f"Basic {KEY}", "Bearer é"):
            assert server.fetch(path, Authorization=header)[0] == 401
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").completions.create(model="tiny", prompt="a")
    assert server.fetch("/v1/models", Host="llm.example")[0] == 200


def test_chat_gives_what_transformers_generates_from_the_template(server, model):
    messages = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "a\nfox"}]
    prompt = chat_prompt(messages)
    expected = greedy(model, prompt, 24)
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "fox"}]
    spelt = [{"role": "developer", "content": "be brief"}, {"role": "user", "content": parts}]
    first = server.chat("", messages=messages, max_tokens=24, temperature=0)
    again = server.chat("", messages=spelt, max_completion_tokens=24, temperature=0)
    for reply in (first, again):
        assert reply.choices[0].message.content == text_of(expected)
        assert reply.choices[0].finish_reason == ("stop" if expected[-1] in ENDS else "length")
        assert reply.usage.prompt_tokens == len(prompt)
        assert reply.usage.completion_tokens == len(expected)


def test_completions_take_strings_ids_and_lists_longer_than_the_queue(server, model):
    texts = [f"the fox {n}" for n in range(RUNNING + QUEUE + 1)]
    prompts = [tokenizer.encode(text) for text in texts]
    expected = [text_of(greedy(model, prompt, 16)) for prompt in prompts]
    for prompt in (texts[0], prompts[0]):
        assert server.complete(prompt, temperature=0).choices[0].text == expected[0]
    for listed in (texts, prompts):
        reply = server.complete(listed, temperature=0, n=2, echo=True)
        echoed = [text + new for text, new in zip(texts, expected, strict=True) for _ in range(2)]
        assert [(c.index, c.text) for c in reply.choices] == list(enumerate(echoed))
        assert reply.usage.prompt_tokens == sum(map(len, prompts))
    assert server.complete("a dog", max_tokens=0, echo=True).choices[0].text == "a dog"


def test_a_stream_joins_to_the_whole_reply_and_ends_with_the_usage(server):
    fields = {"max_tokens": 120, "seed": -5, "n": 2, "temperature": 1.5, **ENDLESS}
    for ask in (server.chat, server.complete):
        whole = ask("the dog", **fields)
        chunks = list(ask("the dog", stream=True, stream_options={"include_usage": True}, **fields))
        texts = [c.text if hasattr(c, "text") else c.message.content for c in whole.choices]
        assert [streamed(chunks, 0), streamed(chunks, 1)] == texts
        assert texts[0] != texts[1]
        assert [c.finish_reason for k in chunks for c in k.choices if c.finish_reason] == [
            "length"
        ] * 2
        assert (chunks[-1].choices, chunks[-1].usage.completion_tokens) == ([], 240)
    raw = server.fetch(CHAT, {"messages": HELLO, "max_tokens": 3, "stream": True})[1]
    assert '"role":"assistant"' in raw.partition("\n")[0]
    assert raw.endswith("\n\ndata: [DONE]\n\n")


def test_seeds_repeat_and_sampling_options_apply(server, model):
    def text(**fields):
        return server.complete("the", max_tokens=30, **fields).choices[0].text

    assert text(seed=1, **ENDLESS) == text(seed=1, **ENDLESS) != text(seed=2, **ENDLESS)
    assert text(**ENDLESS) != text(**ENDLESS)
    prompt = tokenizer.encode("the")
    assert text(top_p=0) == text(extra_body={"top_k": 1}) == text_of(greedy(model, prompt, 30))
    expected = text_of(greedy(model, prompt, 30, repetition_penalty=1.7))
    assert text(temperature=0, extra_body={"repetition_penalty": 1.7}) == expected


def test_penalties_and_biases_follow_openais_formula(server, model):
    prompt, favourite = tokenizer.encode("a lazy"), tokenizer.convert_tokens_to_ids("z")

    def penalised(ids, logits):
        counts = torch.bincount(ids[0, len(prompt) :], minlength=logits.shape[1])
        logits[0, favourite] += 9
        return logits - 0.5 * counts - 1.5 * (counts > 0)

    expected = greedy(model, prompt, 40, logits_processor=[penalised])
    fields = {"frequency_penalty": 0.5, "presence_penalty": 1.5, "logit_bias": {favourite: 9}}
    reply = server.complete(prompt, temperature=0, max_tokens=40, **fields)
    assert reply.choices[0].text == text_of(expected) != text_of(greedy(model, prompt, 40))


@pytest.mark.parametrize("end", ENDS)
def test_the_end_tokens_of_the_model_and_of_the_tokenizer_both_stop(server, end):
    reply = server.chat("hi", logit_bias={end: 100})
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("", "stop")
    assert reply.usage.completion_tokens == 1


def test_a_stop_string_across_tokens_never_shows(server):
    letters = {tokenizer.convert_tokens_to_ids(letter): 100 for letter in "bcdefghijk"}
    fields = {"max_tokens": 60, "seed": 3, "temperature": 2, "logit_bias": letters}
    text = server.complete("x", **fields).choices[0].text
    stop_string = text[30:36]
    before = text.partition(stop_string)[0]
    reply = server.complete("x", stop=["zzz", stop_string], **fields)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (before, "stop")
    assert reply.usage.completion_tokens == len(before) + 6
    chunks = list(server.complete("x", stop=stop_string, stream=True, logprobs=0, **fields))
    assert streamed(chunks) == before
    assert "".join(t for chunk in chunks for t in chunk.choices[0].logprobs.tokens) == before
    assert server.complete("x", stop=text[-4:] + "z", **fields).choices[0].text == text


def test_logprobs_are_the_models_in_both_formats(server, model):
    prompt = chat_prompt(HELLO)
    tokens = greedy(model, prompt, 6, eos_token_id=None)
    logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    expected = logits.log_softmax(-1).topk(3).values.tolist()
    fields = {"max_tokens": 6, "temperature": 0, **ENDLESS}
    chat = server.chat("hello", logprobs=True, top_logprobs=3, **fields).choices[0]
    legacy = server.complete(prompt, logprobs=3, **fields).choices[0].logprobs
    # Our kernels sum in another order.
    rows = [pytest.approx(row, abs=1e-3) for row in expected]
    assert [[top.logprob for top in each.top_logprobs] for each in chat.logprobs.content] == rows
    assert [list(top.values()) for top in legacy.top_logprobs] == rows
    assert legacy.token_logprobs == [each.logprob for each in chat.logprobs.content]
    assert legacy.token_logprobs == pytest.approx([row[0] for row in expected], abs=1e-3)
    data = bytes(byte for each in chat.logprobs.content for byte in each.bytes)
    assert data.decode(errors="replace") == chat.message.content


def test_usage_counts_the_cached_prefix(server):
    prompt = list(range(100, 200))
    first, again = (server.complete(prompt, temperature=0) for _ in range(2))
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    assert 50 < again.usage.prompt_tokens_details.cached_tokens < 100
    assert again.choices[0].text == first.choices[0].text


def test_a_bad_request_gets_its_status_and_names_its_field(server):
    image = [{"role": "user", "content": [{"type": "image_url"}]}]
    chats = [
        (400, "tools", [{"type": "function"}]),
        (400, "response_format", {"type": "json_object"}),
        (400, "temprature", 1),
        (400, "temperature", -1),
        (400, "temperature", "1"),
        (400, "top_logprobs", 2),
        (400, "max_tokens", 0),
        (400, "max_tokens", 4096),
        (400, "n", 10**30),
        (400, "stop", ""),
        (400, "logit_bias", {"9999": 1}),
        (400, "logit_bias", {"-1": 1}),
        (400, "messages", []),
        (400, "messages", image),
        (400, "messages", [*HELLO, {"role": "system", "content": "late"}]),
        (404, "model", "another"),
        (413, "messages", [{"role": "user", "content": "q " * 200_000}]),
    ]
    prompts = [(400, ""), (400, []), (400, [-1]), (400, [9999]), (400, [1.5]), (400, [True])]
    prompts += [(413, [5] * 4096), (413, ["a"] * 2049)]
    cases = [
        (CHAT, {"messages": HELLO, name: value}, status, name) for status, name, value in chats
    ]
    cases += [(COMPLETIONS, {"prompt": value}, status, "prompt") for status, value in prompts]
    cases += [
        (COMPLETIONS, {"prompt": "a", "echo": True, "logprobs": 1}, 400, "echo"),
        (COMPLETIONS, {}, 400, "prompt"),
        ("/v1/embeddings", {"input": "a"}, 400, "model"),
        *((CHAT, body, 400, None) for body in (b"{", b"[]", b"[" * 9999, b'{"user":"\\ud800"}')),
        (CHAT, None, 405, None),
        ("/v1/files", None, 404, None),
        (CHAT, b" " * (2**20 + 1), 413, None),
        (CHAT, iter([b" " * 2**19] * 3), 413, None),
    ]
    for path, body, status, param in cases:
        found, text = server.fetch(path, body)
        error = json.loads(text)["error"]
        assert (found, error["param"]) == (status, param), error
        assert error.keys() == {"message", "type", "param", "code"}
    neutral = {"tools": [], "response_format": {"type": "text"}, "user": "me", "stop": None}
    assert server.chat("hi", max_tokens=1, **neutral).usage.completion_tokens == 1
    assert server.metric("requests_total", route="other", status="404") == 1


def test_a_full_queue_gives_429_and_hang_ups_free_it(server):
    body = {"prompt": "the", "max_tokens": 4000, "ignore_eos": True}
    generated, hang_ups = server.metric("generated_tokens_total"), RUNNING + QUEUE
    with stalled(server), ExitStack() as callers:
        connections = []
        for count in range(1, RUNNING + QUEUE + 1):
            connections.append(server.send(COMPLETIONS, body | {"stream": count % 2 == 0}))
            callers.callback(connections[-1].close)
            until(lambda count=count: server.open_sequences() == count)
        with pytest.raises(openai.RateLimitError) as refusal:
            server.chat("hi")
        assert refusal.value.response.headers["retry-after"] == "1"
        for connection in connections[RUNNING:]:
            connection.close()
        until(lambda: server.open_sequences() == RUNNING)
    until(lambda: server.open_sequences() == 0)
    assert server.metric("requests_total", status="499") == hang_ups
    assert server.metric("generated_tokens_total") - generated < 4000
    assert len(server.complete("a", n=RUNNING).choices) == RUNNING


def test_sequences_go_on_with_the_same_tokens_after_a_rank_is_lost(server):
    fields = {"max_tokens": 400, "frequency_penalty": 0.1, **ENDLESS}

    def text(seed):
        return server.complete("fox", seed=seed, **fields).choices[0].text

    with ThreadPoolExecutor(RUNNING) as callers:
        expected = list(callers.map(text, range(RUNNING + 1)))
        stream = server.complete("fox", seed=0, stream=True, **fields)
        chunks = [next(stream)]
        with stalled(server) as rank:
            others = callers.map(text, range(1, RUNNING + 1))
            until(lambda: server.open_sequences() == RUNNING + 1)
            os.kill(rank.pid, signal.SIGKILL)
            until(lambda: server.metric("restarts_total") == 1)
        assert [streamed([*chunks, *stream]), *others] == expected


def test_a_rank_that_is_lost_while_idle_is_restarted(server):
    before = server.metric("restarts_total")
    server.children()[0].kill()
    until(lambda: server.log.count("the ranks are back") == before + 1)
    assert server.fetch("/health")[0] == 200
    assert server.complete("a", max_tokens=2, **ENDLESS).usage.completion_tokens == 2


def test_sigterm_closes_the_port_and_lets_open_requests_finish(server):
    """This ends the server, so it is the last test."""

    def is_refused():
        try:
            server.fetch("/health")
        except ConnectionError:
            return True

    body = {"prompt": "the", "max_tokens": 50, "ignore_eos": True}
    with ExitStack() as callers:
        with stalled(server) as rank:
            open_ones = [
                callers.enter_context(closing(server.send(COMPLETIONS, body)))
                for _ in range(RUNNING + 1)
            ]
            until(lambda: server.open_sequences() == len(open_ones))
            server.process.terminate()
            until(is_refused)
        for connection in open_ones:
            assert json.load(connection.getresponse())["usage"]["completion_tokens"] == 50
    assert server.process.wait(60) == 0
    assert not rank.is_running()
    assert "Traceback" not in server.log
