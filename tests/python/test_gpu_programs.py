"""Programs, task graphs and served models on GPUs, against plain PyTorch on the CPU."""

import pytest
import torch

import library_models
import tugline
from graphs import accumulate_plainly, chain, connect, one_f_one_b, stage_by_layer, task
from models import MLP, TIED
from quantized import with_stored_weights
from reference import sgd
from served import ask, assert_close, serve

pytestmark = pytest.mark.timeout(120, method="thread")
ZERO = torch.tensor(0)


def test_a_program_in_parts_keeps_its_state_on_the_gpu_until_it_runs_on_the_cpu(gpu):
    model, plain = TIED.model(), TIED.model()
    optimizer, batches = sgd(plain.parameters()), TIED.batches(3)
    program = tugline.capture(model, TIED.loss_fn, batches[0], sgd(model.parameters()))
    parts, inputs, outputs = tugline.split_program(program, [len(program.ops) // 3])
    scope = program.new_scope()
    for batch, device in zip(batches, ["cuda", "cuda", "cpu"], strict=True):
        values = dict(zip(program.feeds, batch, strict=True))
        for part, takes, gives in zip(parts, inputs, outputs, strict=True):
            feed = {name: values[name] for name in takes if name in values}
            values.update(zip(gives, part.run(scope, feed, gives, device=device), strict=True))
        accumulate_plainly(plain, TIED.loss_fn, optimizer, [batch])
        assert scope["embed.weight"].is_cpu == (device == "cpu")
    assert_close({key: scope[key] for key in plain.state_dict()}, plain.state_dict())


def test_a_graph_of_task_nodes_trains_and_keeps_its_place(gpu):
    model, plain = MLP.model(), MLP.model()
    optimizer, pieces = sgd(plain.parameters()), MLP.batches(4)
    program = tugline.capture(model, MLP.loss_fn, pieces[0], sgd(model.parameters()))
    scope, nodes = program.new_scope(), one_f_one_b(program, stage_by_layer(4), 4)
    with tugline.FleetExecutor(threads=1) as executor:
        executor.init("graph", program, scope, "cuda", 4, nodes)
        for _ in range(3):
            executor.run("graph", [dict(zip(program.feeds, p, strict=True)) for p in pieces])
            accumulate_plainly(plain, MLP.loss_fn, optimizer, pieces)
        with pytest.raises(tugline.ConfigError, match="first init: cuda:0"):
            executor.init("other", program, scope, "cpu", 4, nodes)
    assert_close({key: scope[key] for key in plain.state_dict()}, plain.state_dict())


def test_a_loop_runs_as_often_as_its_data_says(gpu):
    begin = task(0, lambda x: {"more": x < 10}, 0, x=ZERO)
    cond, last = task(1, None, 1, "Cond"), task(3, lambda x: {"twice": 2 * x}, 1, x=ZERO)
    body = task(2, lambda x: {"x": x + 3, "more": x + 3 < 10}, 0, x=ZERO)
    cond.set_cond_var_name("more")
    chain(begin, cond, body)
    connect(body, cond, depend="LOOP")
    connect(cond, last, depend="STOP_LOOP")
    with tugline.FleetExecutor(threads=1) as executor:
        executor.init("loop", None, tugline.Scope(), "cuda", 3, [begin, cond, body, last])
        results = executor.run("loop", [{"x": torch.tensor(x)} for x in (0, 8, 20)], ["twice"])
    assert [twice.item() for (twice,) in results] == [24, 22, 40]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    model = library_models.gpt2(initializer_range=0.3).eval().requires_grad_(False)
    folder = tmp_path_factory.mktemp("gpt2")
    tugline.export(model, {"input_ids": torch.randint(3, 50, (2, 6))}, folder)
    return model, folder


@pytest.mark.parametrize(("pp", "mp"), [(1, 1), (2, 1), (2, 2)])
def test_a_served_model_answers_and_generates(gpu, exported, pp, mp):
    model, folder = exported
    with serve(folder, pp, mp, place="GPU") as served:
        for shape in [(3, 11), (1, 1), *[(2, 4)] * 4]:
            ids = torch.randint(3, 50, shape)
            assert_close(ask(served, input_ids=ids)["logits"], model(input_ids=ids).logits)
        tokens = [9, 4, 30]
        for token in served.generate(list(tokens), max_new_tokens=5, end_token=[]):
            assert token == model(input_ids=torch.tensor([tokens])).logits[0, -1].argmax()
            tokens.append(token)
        assert len(tokens) == 8


@pytest.mark.first(1)
@pytest.mark.parametrize(("quantize", "mp"), [("int4", 2), ("int8", 1), ("bfloat16", 1)])
def test_a_quantised_model_is_decoded_on_the_gpu(gpu, exported, quantize, mp, tmp_path):
    ids = torch.randint(3, 50, (2, 6))
    tugline.export(exported[0], {"input_ids": ids}, tmp_path, quantize=quantize)
    expected = with_stored_weights(exported[0], tmp_path)(input_ids=ids).logits
    with serve(tmp_path, mp=mp, place="GPU") as served:
        for _ in range(4):
            assert_close(ask(served, input_ids=ids)["logits"], expected)


def test_a_quantised_model_fits_a_gpu_that_its_float32_weights_do_not(simulated_gpu, tmp_path):
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(32)))
    x = torch.randn(2, 256)
    tugline.export(model, {"input": x}, tmp_path, quantize="int4")
    simulated_gpu.limit_bytes(sum(weight.nbytes for weight in model.parameters()) // 2)
    with serve(tmp_path, place="GPU") as served:
        assert_close(ask(served, input=x)["output"], with_stored_weights(model, tmp_path)(x))
