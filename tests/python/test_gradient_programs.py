"""Programs with blocks and callbacks can be cut anywhere, and saved unless they hold Python."""

import pytest

import test_cond
import test_functions
import test_pylayer
import tugline
from graphs import chain, task
from layers import around
from test_programs import assert_holds, captured, run_in_parts, trained_plainly

pytestmark = test_cond.pytestmark


@pytest.mark.first(3)
@pytest.mark.parametrize(
    "wiring",
    [
        test_pylayer.several,
        test_pylayer.nested,
        test_pylayer.returns_nothing,
        test_pylayer.in_numpy,
        test_cond.nested,
        test_functions.product,
        test_functions.WIRINGS["in place"],
    ],
)
def test_a_cut_after_every_op_changes_nothing(wiring):
    case = around(wiring)
    program, batches = captured(case), case.batches(4)
    expected = trained_plainly(case, batches)
    assert_holds(run_in_parts(program, [0], batches), expected)
    assert_holds(run_in_parts(program, list(range(1, len(program.ops))), batches), expected)


def test_a_pylayer_is_one_op_forward_and_one_backward():
    ops = captured(around(test_pylayer.nested)).ops
    assert [(op.type, op.role) for op in ops if "pylayer" in op.type] == [
        ("tugline::pylayer", "forward"),
        ("tugline::pylayer_grad", "backward"),
    ]


def test_blocks_survive_saving(tmp_path):
    case = around(lambda m, x: test_cond.operands(m, test_pylayer.saving(m, x)))
    captured(case).save(tmp_path / "program")
    loaded, batches = tugline.Program.load(tmp_path / "program"), case.batches(4)
    assert_holds(run_in_parts(loaded, [0], batches), trained_plainly(case, batches))


def test_a_callback_is_not_saved_even_inside_a_block(tmp_path):
    with pytest.raises(tugline.Error, match="Python"):
        captured(around(test_pylayer.in_numpy)).save(tmp_path / "program")
    assert list(tmp_path.iterdir()) == []


def test_blocks_cross_ranks_in_a_task_graph():
    case = around(lambda m, x: test_cond.nested(m, test_pylayer.saving(m, x)))
    program, batches = captured(case), case.batches(4)
    parts = tugline.split_program(program, range(len(program.ops)))[0]
    nodes = chain(*(task(i, part, i % 2) for i, part in enumerate(parts)))
    scope = program.new_scope()
    with tugline.FleetExecutor(threads=1) as executor:
        executor.init("step", program, scope, "cpu", 1, nodes)
        for batch in batches:
            executor.run("step", [dict(zip(program.feeds, batch, strict=True))])
    assert_holds(scope, trained_plainly(case, batches))
