"""Models with every kind of cache generate transformers' tokens, whatever their example was."""

import pytest
import torch
import transformers

import library_models
import tugline
from library_models import IMAGE_TOKEN, TOKENS_PER_IMAGE, WORDS
from served import ask, assert_close, serve
from tugline._base.native import core
from tugline._serve.export import generation

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

LAYOUTS = [(1, 1), (2, 2), (2, 1), (1, 2)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def ids(rows, length):
    return torch.randint(3, IMAGE_TOKEN, (rows, length))


def built(name, *arguments):
    torch.manual_seed(0)
    model = getattr(library_models, name)(*arguments).eval().requires_grad_(False)
    if name == "t5":
        # As it is initialised, it only repeats its last token.
        for matrix in (weight for weight in model.parameters() if weight.dim() == 2):
            matrix.normal_(std=0.3)
    return model


def export(model, example, folder, **options):
    tugline.export(model, example, folder, **options)
    return core.from_export_file((folder / "program.pb").read_bytes())


def greedy(model, count, **inputs):
    """Returns the new tokens. Whisper's own `generate` would add a prompt, and suppress tokens."""
    settings = {"max_new_tokens": count, "eos_token_id": None, "do_sample": False}
    return transformers.GenerationMixin.generate(model, **inputs, **settings)[0, -count:].tolist()


def assert_generates(served, model, lengths, count):
    prompts = [ids(1, length) for length in lengths]
    # All are in flight at once.
    sequences = [served.generate(prompt, count, end_token=[]) for prompt in prompts]
    assert list(map(list, sequences)) == [greedy(model, count, input_ids=p) for p in prompts]


def assert_runs(served, model, shapes):
    for shape in shapes:
        tokens = ids(*shape)
        assert_close(ask(served, input_ids=tokens)["logits"], model(tokens).logits)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    made = {}

    def once(name, example):
        if name not in made:
            model, folder = built(name), tmp_path_factory.mktemp(name)
            made[name] = model, folder, export(model, example, folder)
        return made[name]

    return once


@pytest.fixture
def without_paging(monkeypatch):
    monkeypatch.setattr(generation, "paged_decoder_of", lambda *_: None)


@pytest.mark.first(1)
@pytest.mark.parametrize(
    ("name", "layout"),
    [("mamba", (2, 2))]
    + [(name, layout) for name in ("mamba2", "jamba", "lfm2") for layout in LAYOUTS[:2]]
    + [("mamba", (1, 1))],
)
def test_a_recurrent_state_serves_every_length(exported, name, layout):
    model, folder, stored = exported(name, {"input_ids": ids(1, 3)})

    assert -1 in stored["decoders"][0]["growing_dims"]
    with serve(folder, *layout) as served:
        assert_generates(served, model, [1, 2, 19], 8)
        assert_runs(served, model, [(2, 3), (1, 1), (3, 10)])


@pytest.mark.first(0)
@pytest.mark.parametrize("name", ["mamba"])
def test_a_run_by_the_decoder_refuses_padding(name, tmp_path):
    model, tokens = built(name), ids(2, 5)
    export(model, {"input_ids": ids(1, 2), "attention_mask": torch.ones(1, 2).long()}, tmp_path)
    with serve(tmp_path) as served:
        actual = ask(served, input_ids=tokens.clone(), attention_mask=torch.ones_like(tokens))
        assert_close(actual["logits"], model(tokens).logits)
        with pytest.raises(tugline.ConfigError, match="no padding"):
            ask(served, input_ids=tokens, attention_mask=torch.ones_like(tokens).triu())


def encoder_inputs(name, rows, length):
    if name == "whisper":
        return {"input_features": torch.randn(rows, 8, 20)}
    mask = {"attention_mask": torch.ones(rows, length).long()} if name == "t5" else {}
    return {"input_ids": ids(rows, length)} | mask


@pytest.mark.first(2)
@pytest.mark.parametrize(
    ("name", "layout"),
    [("t5", (2, 2)), ("whisper", (1, 1))]
    + [(name, layout) for name in ("t5", "bart", "whisper") for layout in LAYOUTS[2:]]
    + [("bart", (1, 1)), ("whisper", (2, 2))],
)
def test_an_encoder_runs_once_and_its_decoder_follows(exported, name, layout):
    example = encoder_inputs(name, 2, 1) | {"decoder_input_ids": ids(2, 1)}
    model, folder, stored = exported(name, example)

    (decoder,) = stored["decoders"]
    weights = " ".join(variable.get("name", "") for variable in decoder["program"]["variables"])
    assert "encoder_attn.k_proj" not in weights
    assert "EncDecAttention.k" not in weights
    assert decoder["max_length"] == (0 if name == "t5" else 32)
    with serve(folder, *layout) as served:
        answers = set()
        for length in (1, 6, 23):
            inputs = encoder_inputs(name, 1, length)
            actual = list(served.generate(next(iter(inputs.values())), 12, end_token=[]))
            assert actual == greedy(model, 12, **inputs)
            answers.add(tuple(actual))
        assert len(answers) == 3

        # The decoder has a prompt too, and the encoder's is padded.
        if "attention_mask" in inputs:
            inputs["attention_mask"][:, 9:] = 0
        prompt = torch.tensor([[*stored["start_tokens"], 7, 8]])
        tensors = [tugline.DistModelTensor(value, key) for key, value in inputs.items()]
        actual = served.generate([7, 8], 5, inputs=tensors, end_token=[])
        assert list(actual) == greedy(model, 5, decoder_input_ids=prompt, **inputs)

        inputs = encoder_inputs(name, 3, 5) | {"decoder_input_ids": ids(3, 7)}
        assert_close(ask(served, **inputs)["logits"], model(**inputs).logits)


@pytest.mark.first(1)
@pytest.mark.parametrize(
    ("name", "window", "length"),
    [("gemma3", 64, 100), ("gemma3", 64, 4), ("mistral", 64, 100), ("mistral", 1100, 4)],
)
def test_a_window_is_served_on_both_sides_whatever_the_example(name, window, length, tmp_path):
    model = built(name, window)
    export(model, {"input_ids": ids(1, length)}, tmp_path)
    with serve(tmp_path) as served:
        lengths = (1, window - 1, window, window + 70)
        assert_runs(served, model, [(rows, n) for n in lengths for rows in (1, 2)])
        assert_generates(served, model, [2, window - 3, window + 70], 8)


@pytest.mark.first(1)
@pytest.mark.parametrize(("name", "layout"), [("gemma3", (2, 2)), ("mistral", (1, 1))])
@pytest.mark.usefixtures("without_paging")
def test_a_cache_of_its_own_keeps_only_the_window(name, layout, tmp_path):
    model = built(name)
    tokens = ids(1, 20)
    stored = export(model, {"input_ids": tokens, "attention_mask": tokens > 0}, tmp_path)

    assert not stored["decoders"][0].get("is_paged")
    with serve(tmp_path, *layout) as served:
        assert_generates(served, model, [1, 7, 8, 140], 12)


EXAMPLES = {
    "one int32": lambda: {"input_ids": ids(1, 1).int(), "use_cache": False},
    "positions": lambda: {
        "attention_mask": torch.ones(2, 5).long(),
        "position_ids": torch.arange(5).repeat(2, 1),
        "input_ids": ids(2, 5),
    },
    "options": lambda: {"input_ids": ids(2, 2), "return_dict": False, "logits_to_keep": 1},
}


@pytest.mark.first(1)
@pytest.mark.parametrize("is_paged", [True, False])
@pytest.mark.parametrize("example", EXAMPLES)
def test_any_example_gives_a_decoder(example, is_paged, tmp_path, request):
    if not is_paged:
        request.getfixturevalue("without_paging")
    model = library_models.llama(initializer_range=0.3).eval()
    (decoder,) = export(model, EXAMPLES[example](), tmp_path)["decoders"]

    assert bool(decoder.get("is_paged")) == is_paged
    with serve(tmp_path) as served:
        assert_generates(served, model, [1, 9], 6)


@pytest.mark.first(1)
@pytest.mark.parametrize("is_paged", [True, False])
def test_longrope_changes_its_frequencies_with_the_length(is_paged, tmp_path, request):
    if not is_paged:
        request.getfixturevalue("without_paging")
    model = built("longrope")
    before = model.model.rotary_emb.inv_freq.clone()
    decoders = export(model, {"input_ids": ids(1, 20)}, tmp_path)["decoders"]

    assert torch.equal(model.model.rotary_emb.inv_freq, before)
    assert [bool(decoder.get("is_paged")) for decoder in decoders] == [is_paged] * 2
    # The chunks of a long prompt begin at positions that a short sequence has too.
    with serve(tmp_path, max_batch_tokens=8) as served:
        assert_runs(served, model, [(1, 1), (2, 12), (2, 13), (1, 40), (1, 5)])
        assert_generates(served, model, [2, 9, 12, 13, 30], 8)


@pytest.mark.first(0)
@pytest.mark.parametrize("name", ["dynamic_rope", "gpt_neo"])
def test_a_model_is_served_up_to_its_limit(name, tmp_path):
    model = built(name)
    export(model, {"input_ids": ids(1, 4)}, tmp_path)
    with serve(tmp_path) as served:
        assert_runs(served, model, [(1, 1), (2, 32)])
        assert_generates(served, model, [1, 24], 8)
        with pytest.raises(tugline.ConfigError, match="at most 32"):
            ask(served, input_ids=ids(1, 33))


@pytest.mark.first(1)
@pytest.mark.parametrize(
    ("name", "layout"), [("mixtral", (1, 1)), ("mixtral", (2, 2)), ("qwen3_moe", (1, 2))]
)
def test_a_mixture_of_experts_generates(exported, name, layout):
    model, folder, stored = exported(name, {"input_ids": ids(1, 4)})

    assert stored["decoders"][0]["is_paged"]
    with serve(folder, *layout) as served:
        assert_runs(served, model, [(1, 1), (3, 9)])
        assert_generates(served, model, [1, 5, 17], 8)


def with_images(rows, images, words):
    """Each row has that many images, each after some words."""
    placeholders = torch.full((rows, TOKENS_PER_IMAGE), IMAGE_TOKEN)
    parts = [part for _ in range(images) for part in (ids(rows, words), placeholders)]
    text = torch.cat([*parts, ids(rows, 2)], 1)
    return {"input_ids": text, "pixel_values": torch.randn(rows * images, 3, 8, 8)}


@pytest.mark.first(1)
@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_images_take_the_place_of_their_tokens(exported, layout):
    model, folder, _ = exported("llava", with_images(2, 1, 1))
    with serve(folder, *layout) as served:
        for sizes in [(1, 1, 0), (1, 2, 9), (3, 1, 2), (2, 2, 1)]:
            inputs = with_images(*sizes)
            assert_close(ask(served, **inputs)["logits"], model(**inputs).logits)
        with pytest.raises(tugline.ConfigError, match="do not match"):
            ask(served, **inputs | {"pixel_values": inputs["pixel_values"][:3]})

        for images in (1, 6, 0):
            inputs = with_images(1, images, 21)
            pixels = inputs["pixel_values"] if images else inputs.pop("pixel_values")
            tensors = [tugline.DistModelTensor(pixels, "pixel_values")] if images else None
            actual = served.generate(inputs["input_ids"], 9, inputs=tensors, end_token=[])
            assert list(actual) == greedy(model, 9, **inputs)
        one = [tugline.DistModelTensor(torch.randn(1, 3, 8, 8), "pixel_values")]
        with pytest.raises(tugline.ConfigError, match=f"0 placeholders .*{IMAGE_TOKEN}.* 4"):
            served.generate([5, 6], 3, inputs=one)
        with pytest.raises(tugline.Error, match="embed"):
            list(served.generate([WORDS], 3))


def by_option(model, input_ids):
    return model(input_ids, output_hidden_states=True).hidden_states[2]


def by_index(model, input_ids):
    return model(input_ids, output_hidden_states=[1]).hidden_states[1]


def by_hook(model, input_ids):
    def keep(layer, _, output):
        layer.kept = output

    with model.model.layers[1].register_forward_hook(keep):
        model(input_ids)
    return model.model.layers[1].kept


@pytest.mark.first(1)
@pytest.mark.parametrize("fn", [by_hook, by_option, by_index])
def test_a_chosen_hidden_state_needs_no_later_layer(fn, tmp_path):
    model = library_models.llama(initializer_range=0.3).eval()
    stored = export(model, {"input_ids": ids(1, 4)}, tmp_path, fn=fn)

    assert not any("layers.2" in op["module"] for op in stored["variants"][0]["program"]["ops"])
    with serve(tmp_path, 2) as served:
        for tokens in (ids(1, 1), ids(3, 9)):
            assert_close(ask(served, input_ids=tokens)["output"], fn(model, tokens))
