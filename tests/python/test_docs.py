"""Runs each Python block of the docs, between what it takes for granted and a check of its work."""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

from nodes import free_port

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}

COMMON = """
from pathlib import Path
import numpy as np, torch, tugline
from torch import nn
from models import MLP, Wired, regression, regression_loss
from reference import assert_same_bits, assert_trains_like_the_plain_loop, plain_step, sgd

model, loss_fn = MLP.model(), MLP.loss_fn
optimizer = sgd(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
loader = batches = MLP.batches(3)
batch = batches[0]

def trains(wiring, **members):
    assert_trains_like_the_plain_loop(regression(lambda: Wired(wiring, **members)), stages=1)

def language_model(folder=None, kind="GPT2", **sizes):
    import transformers
    config = getattr(transformers, kind + "Config")(
        vocab_size=3300, hidden_size=16, num_hidden_layers=1, num_attention_heads=2,
        bos_token_id=0, eos_token_id=0, **sizes
    )
    made = transformers.AutoModelForCausalLM.from_config(config).eval()
    if folder:
        made.save_pretrained(folder)
    return made

def command(*words):
    from typer.testing import CliRunner
    from tugline._cli.commands import app
    assert CliRunner().invoke(app, words).exit_code == 0
"""
OPEN = "pipe = tugline.Pipeline(model, loss_fn, optimizer, stages=2); pipe.step(batch)"
STEPPED = "assert pipe.steps_done == 3"
HUB = "from transformers import AutoConfig, AutoModelForCausalLM"
IDS = "ids = torch.tensor([[4, 5, 6]]); array = ids.numpy()"
BAGS = """
class Bags(nn.EmbeddingBag):
    def forward(self, ids, offsets):
        return super().forward(ids, offsets)
ids = torch.arange(5)
tugline.export(Bags(9, 4), {"ids": ids, "offsets": torch.tensor([0, 1, 3])}, "bags")
config = tugline.DistModelConfig()
config.model_dir = "bags"
served = tugline.DistModel(config)
served.init()
"""

# For each block of a page: the code before it, and the code after it.
AROUND = {
    "README.md": [("", "assert loss < 1")],
    "capture.md": [
        (
            "",
            "trains(lambda m, x: m.a(forward(m, x, x == x)), layerdrop=0.0, layers=[nn.Tanh()])",
        )
    ],
    "transformers.md": [
        (
            "import warnings; warnings.filterwarnings('ignore', \"'pin_memory'\")\n"
            "model = language_model()\n"
            "dataset = [{'input_ids': ids, 'labels': ids} for ids in torch.randint(99, (16, 4))]",
            "assert trainer.pipeline.steps_done == 2",
        ),
        ("", "assert 'penalty' in trainer.state.log_history[0]"),
    ],
    "python.md": [
        (
            "import numpy as np; import torch.nn.functional as F; history = []",
            "model = MLP.model(); optimizer = torch.optim.SGD(model.parameters())\n"
            "with tugline.Pipeline(model, loss_fn, optimizer, stages=1) as pipe:\n"
            "    assert [pipe.step(batch) for batch in MLP.batches(2)] == history\n"
            "assert 'loss_fn runs as Python, but for the modules' in str(pipe.plan)",
        )
    ],
    "checkpoints.md": [
        (OPEN, "pipe.close(); import shutil; shutil.move('saved', 'first')"),
        ("", STEPPED),
        (
            "from torchdata.stateful_dataloader import StatefulDataLoader\n"
            "loader = StatefulDataLoader(batches, batch_size=None)",
            STEPPED,
        ),
        (
            "from safetensors.torch import load_file; folder = Path('first'); model = MLP.model()",
            "assert not torch.equal(model[0].weight, MLP.model()[0].weight)",
        ),
    ],
    "loading.md": [
        ("dataset = torch.utils.data.TensorDataset(*batch)", "assert pipe.steps_done == 4")
    ],
    "click-through.md": [
        (
            "",
            "rows = '17,9,1\\n4,2,0\\n4,9,0\\n4,2,1\\n' * 9\n"
            "Path('log.csv').write_text('ad,price,click\\n' + rows)\n"
            "command('init', 'log.csv'); command('run', 'job.toml')\n"
            "assert Tower(2, 3, 1)(torch.ones(5, 2, 3), torch.ones(5, 1)).shape == (5, 1)",
        ),
        ("", "assert probabilities.shape == (2,)"),
    ],
    "data.md": [
        (
            "from xxhash import xxh3_64_intdigest as xxh3_64; slot, value = b'job', b'nurse'",
            "assert 0 <= key < 2**64",
        )
    ],
    "export.md": [
        (f"{HUB}; language_model('distilbert/distilgpt2')", "command('plan', 'exported')")
    ],
    "from-paddlepaddle.md": [("", "assert fetched == [[0], [1], [4], [9]]")],
    "from-torch-pipelining.md": [("", STEPPED)],
    "gradients.md": [
        (
            "x = torch.zeros(2, requires_grad=True)",
            "(3 * y).sum().backward(); assert x.grad[0] == 1",
        ),
        (
            "x, limit = torch.ones(2), 1\n"
            "self = nn.ModuleDict({'large': nn.Tanh(), 'small': nn.ReLU()})",
            "assert torch.equal(y, x.tanh())",
        ),
        ("", "trains(lambda m, x: Sine.apply(m.a(x).detach().requires_grad_()) + m.b(x))"),
    ],
    "hosts.md": [
        ("nodes = [processes.node(address) for _ in range(2)]", "assert len(pipe.nodes) == 3")
    ],
    "precision.md": [("", "assert 'tugline_master' in optimizer.state[model[0].weight]")],
    "pipelines.md": [
        ("", STEPPED),
        (
            "model, twin = MLP.model(), MLP.model(); optimizer = sgd(model.parameters())\n"
            "clip_grad_norm = 0.1",
            "pipe = tugline.Pipeline(twin, loss_fn, sgd(twin.parameters()), clip_grad_norm=0.1)\n"
            "pipe.step(batch); pipe.close()\n"
            "torch.testing.assert_close(model.state_dict(), twin.state_dict())",
        ),
        ("", "torch.testing.assert_close({name: float(n) for name, n in norms.items()}, cheap)"),
        (
            "language_model('pretrained'); batch = prompt = torch.tensor([[4, 5, 6]])\n"
            "with torch.device('meta'):\n    model = language_model()\n"
            "loss_fn = lambda model, ids: model(ids, labels=ids).loss\n"
            "optimizer = sgd(model.parameters())",
            "assert torch.equal(ids, sample)",
        ),
        (
            "model, loss_fn, batch = MLP.model(), MLP.loss_fn, batches[0]",
            "assert [len(each.state) for each in optimizers] == [4, 4]",
        ),
    ],
    "planner.md": [("", "assert len(pipe.plan.memory_mb) == 2")],
    "programs.md": [
        (
            "from models import class_loss as loss_fn, images\n"
            "import torchvision; model = torchvision.models.resnet18(num_classes=5)\n"
            "batch, optimizer = images(2), sgd(model.parameters())",
            "plain_step(model, loss_fn, optimizer, batch, 1)\n"
            "assert torch.equal(scope['fc.weight'], model.fc.weight)",
        )
    ],
    "replicas.md": [("", "assert len(pipe.nodes) == 4")],
    "schedules.md": [(OPEN, "pipe.close(); assert 'forward.1' in Path('trace.json').read_text()")],
    "serving.md": [
        (f"model = language_model(); {IDS}", "assert logits.as_ndarray().shape == (1, 3, 3300)"),
        (BAGS, "served.close(); assert pooled.as_ndarray().shape == (3, 4)"),
    ],
    "tables.md": [
        ("keys, gradients = np.arange(3), np.ones((3, 8), np.float32)", "assert len(table) == 3"),
        ("keys, offsets = torch.arange(3), torch.tensor([0, 1])", "assert pooled.shape == (2, 8)"),
        ("", "table.close(); assert Path('monday').is_dir()"),
    ],
    "task-graphs.md": [
        ("", "assert '[tensor(-4)]' in capsys.readouterr().out"),
        ("rank = 0; other = as_rank_1()", "executor.close(); assert other.wait(60) == 0"),
    ],
    "tensor-parallelism.md": [
        ("", "assert len(pipe.nodes) == 2"),
        (
            f"model = language_model(); {IDS}\n"
            "tugline.export(model, {'input_ids': ids}, 'model_dir')",
            "assert np.allclose(outputs[0].as_ndarray(), model(ids).logits.detach(), atol=1e-5)",
        ),
    ],
    "weights.md": [
        (
            f"{HUB}; {IDS}; first = language_model('pretrained'); loader = [ids]\n"
            "loss_fn = lambda model, ids: model(ids, labels=ids).loss",
            "assert not torch.equal(tuned.lm_head.weight, first.lm_head.weight)",
        ),
        (
            f"import peft; {HUB}; {IDS}; loader = [ids]\n"
            "first = language_model('pretrained', kind='Llama', intermediate_size=16)\n"
            "loss_fn = lambda model, ids: model(ids, labels=ids).loss",
            "adapted = peft.PeftModel.from_pretrained(first, 'adapter')\n"
            "assert all(p.any() for name, p in adapted.named_parameters() if 'lora_' in name)",
        ),
        (
            f"import peft; {HUB}; {IDS}; loss_fn = lambda model, ids: model(ids).logits.sum()\n"
            "base = language_model('base', kind='Llama', intermediate_size=16)\n"
            "peft_model = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False))\n"
            "optimizer = torch.optim.SGD(peft_model.parameters(), lr=0.1)",
            "for each in merged, adapted:\n"
            "    torch.testing.assert_close(each(ids).logits, peft_model(ids).logits)",
        ),
    ],
}


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


def test_every_block_is_run():
    found = {page: len(blocks) for page in PAGES if (blocks := blocks_of(page))}
    assert found == {page: len(around) for page, around in AROUND.items()}


@pytest.mark.parametrize("page", AROUND)
def test_the_code_of_a_page(page, tmp_path, monkeypatch, processes, capsys):
    monkeypatch.chdir(tmp_path)
    address, second = (f"127.0.0.1:{free_port()}" for _ in range(2))
    free = {"0.0.0.0:7600": address, "127.0.0.1:7000": address, "127.0.0.1:7001": second}
    blocks = [re.sub(r"[\d.]+:7\d+", lambda found: free[found[0]], b) for b in blocks_of(page)]

    def as_rank_1():
        script = f"import tugline\nrank = 1\n{blocks[-1]}executor.close()"
        return processes.start(sys.executable, "-c", script)

    parts = [COMMON]
    for block, (before, after) in zip(blocks, AROUND[page], strict=True):
        parts += [before, block, after]
    # From a file, so that a capture can find the user's lines.
    script = tmp_path / "page.py"
    script.write_text("\n".join(parts))
    given = {"processes": processes, "address": address, "as_rank_1": as_rank_1, "capsys": capsys}
    # torch.cond looks a function's globals up by the name of its module.
    monkeypatch.setitem(sys.modules, "__main__", main := ModuleType("__main__"))
    vars(main).update(given)
    exec(compile(script.read_text(), script, "exec"), vars(main))


def test_links_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}

    broken = []
    for page in [*PAGES.values(), ROOT / "CONTRIBUTING.md"]:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []
