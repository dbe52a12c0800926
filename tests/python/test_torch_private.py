"""A canary for each private name of torch. When a new torch breaks one, fix torch_private."""

import ast
import functools
import inspect
import logging
import os
import runpy
import warnings
from pathlib import Path

import pytest
import sympy
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tugline._base import torch_private as private
from tugline._base.errors import UnsupportedError
from tugline._base.torch_private import library, symbolic

aten = torch.ops.aten
LINT = runpy.run_path(str(Path(__file__).parents[1] / "lint" / "private_torch.py"))


def exported_names():
    for module in (private, library, symbolic):
        for node in ast.parse(inspect.getsource(module)).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                yield node.name
            elif isinstance(node, ast.Assign | ast.AnnAssign):
                yield ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            elif isinstance(node, ast.ImportFrom):
                imports = {
                    a.asname or a.name: ast.ImportFrom(node.module, [a], lineno=0)
                    for a in node.names
                }
                yield from (name for name, one in imports.items() if lint(one))


def lint(tree):
    return [name for _, name in LINT["faults_in"](tree, {"_core"}, {"_version", "_load"})]


def test_every_name_has_a_canary():
    used = {
        node.attr
        for node in ast.walk(ast.parse(Path(__file__).read_text()))
        if isinstance(node, ast.Attribute)
        and ast.unparse(node.value) in ("private", "library", "symbolic")
    }
    names = {name for name in exported_names() if not name.startswith("_")}
    assert {"FakeTensor", "version_of", "MODULE_HOOKS", "kernel_of", "bound_sympy"} <= names
    assert names - used == set()
    assert {file.stem for file in LINT["HOME"].glob("*.py")} == {
        "__init__",
        "fakes",
        "library",
        "symbolic",
    }


def test_no_other_file_uses_a_private_name():
    examples = (torch.ones(1), nn.Linear(1, 1), sgd(), aten.add.Tensor, symbolic.ShapeEnv)
    assert list(LINT["faults"]({name for each in examples for name in dir(each)})) == []


@pytest.mark.parametrize(
    "line",
    [
        "import torch._dynamo",
        "from torch.nn import _reduction",
        "from torch.fx.experimental.symbolic_shapes import ShapeEnv",
        "torch._core",
        "torch.DispatchKey",
        "tensor._version",
        "tensor._unheard_of",
        "tensor.fake_device",
        "getattr(tensor, '_version', 0)",
        "name.startswith('torch._higher_order_ops')",
        "class Layer(Module):\n def _load(self): ...",
    ],
)
def test_the_check_finds_each_kind_of_use(line):
    assert lint(ast.parse(line))
    assert not lint(ast.parse("torch.ops.aten._to_copy, self._version, pipe._core"))


@pytest.mark.parametrize(
    "line", ["getattr(a, 'b', 0)", "hasattr(a, 'b')", "try: a\nexcept (ImportError, OSError): b"]
)
def test_the_check_finds_each_kind_of_fallback(line):
    assert list(LINT["fallbacks_in"](ast.parse(line)))


class Ops(private.TorchDispatchMode):
    """Logs each op, with what `probe` returns while it is dispatched."""

    def __init__(self, probe=lambda: None):
        super().__init__()
        self.ops, self.probed, self._probe = [], [], probe

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        self.probed.append(self._probe())
        return op(*args, **(kwargs or {}))


def leaf():
    return torch.ones(2, requires_grad=True)


def sgd():
    return torch.optim.SGD([leaf()], lr=0.1)


@pytest.fixture
def ops():
    """A library whose operators go with the test."""
    with torch.library._scoped_library("tugline_canary", "FRAGMENT") as made:
        yield made


def test_pytrees():
    x = torch.ones(1)
    tree = {"b": [x, None], "a": (1, "text")}
    leaves, structure = private.tree_flatten(tree)
    assert leaves == private.tree_leaves(tree) == [x, None, 1, "text"]
    assert isinstance(structure, private.TreeSpec)
    assert private.tree_unflatten(range(4), structure) == {"b": [0, 1], "a": (2, 3)}
    assert private.tree_map_only((Tensor, str), len, tree) == {"b": [1, None], "a": (1, 4)}


def test_operators_and_schemas():
    op = aten.add_.Tensor
    assert isinstance(op, private.OpOverload)
    assert isinstance(op.overloadpacket, private.OpOverloadPacket)
    assert (op.namespace, op.name(), str(op)) == ("aten", "aten::add_.Tensor", "aten.add_.Tensor")
    assert (op.is_view, aten.view.default.is_view) == (False, True)
    assert torch.Tag.nondeterministic_seeded in aten.rand.default.tags
    schema = private.schema_of(op)
    first, _, alpha = schema.arguments
    assert (schema.name, schema.is_mutable, len(schema.returns)) == ("aten::add_", True, 1)
    assert (first.alias_info.is_write, alpha.name, alpha.default_value) == (True, "alpha", 1)
    assert str(schema).startswith(op.name() + "(")
    losses = torch.tensor([1.0, 3.0]), torch.zeros(2)
    numbers = map(private.reduction_number, ("mean", "sum"))
    assert [aten.mse_loss(*losses, number).item() for number in numbers] == [5, 10]


def test_dispatch_modes():
    x = torch.ones(1)
    with Ops() as lower, Ops() as upper:
        assert private.dispatch_mode_stack() == [lower, upper]
        with private.without_top_dispatch_mode():
            x.sin()
        with private.disable_dispatch_modes():
            x.cos()
        x.tan()
    assert (lower.ops, upper.ops) == ([aten.sin.default, aten.tan.default], [aten.tan.default])


def test_disabling_torch_functions():
    calls = []

    class Subclass(Tensor):
        @classmethod
        def __torch_function__(cls, *_, **__):
            calls.append("subclass")

    class Mode(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append("mode")
            return func(*args)

    x = torch.ones(1).as_subclass(Subclass)
    with Mode():
        with private.DisableTorchFunction():
            x.sin()
        with private.DisableTorchFunctionSubclass():
            x.sin()
        x.sin()
    assert calls == ["mode", "mode", "subclass"]


def test_versions_count_writes():
    x = torch.ones(2)
    x.view(2).add_(1)
    assert (private.version_of(x), private.version_of(x.data)) == (1, 0)
    with torch.inference_mode():
        assert private.version_of(torch.ones(1).add_(1)) == 0


def test_storages():
    x = torch.ones(2)
    assert private.count_storage_users(x) == 1
    view = x[1:]
    assert private.count_storage_users(x) == 2
    copy = x.clone()
    assert private.storage_id(view) == private.storage_id(x) != private.storage_id(copy)


def test_conjugate_and_negative_bits():
    x = torch.ones(1, dtype=torch.complex64)
    for source, bits in ((x.conj(), (True, False)), (x.conj().imag, (False, True))):
        private.copy_conj_and_neg_bits(source, target := torch.empty_like(x))
        assert (target.is_conj(), target.is_neg()) == bits


def test_a_swapped_tensor_keeps_its_hooks_and_comes_back():
    x, calls = leaf(), []
    x.register_hook(hook := lambda _: calls.append("hook"))
    x.register_post_accumulate_grad_hook(lambda _: calls.append("accumulated"))
    held = x * x
    with private.swapped(x, torch.zeros(3)):
        x.sum().backward()
        gradient, *hooks = (getattr(x, name) for name in private.GRADIENT_PROPERTIES)
        assert (gradient.tolist(), [*map(len, hooks)]) == ([1, 1, 1], [1, 1])
    assert (calls, x.tolist(), x.grad) == (["hook", "accumulated"], [1, 1], None)
    assert list(private.backward_hooks_of(x).values()) == [hook]
    assert not private.backward_hooks_of(held)


def test_fake_tensors():
    mode = private.new_fake_mode()
    assert isinstance(mode, private.FakeTensorMode)
    with mode:
        x, literal = torch.ones(2), torch.tensor(3.0)
        assert type(x) is private.FakeTensor
        assert private.fake_mode_of(x) is mode
        with pytest.raises(RuntimeError, match="data pointer"):
            x.data_ptr()
        with pytest.raises(private.DataDependentOutputException):
            x[0].item()
        with pytest.raises(private.DynamicOutputShapeException) as raised:
            x.nonzero()
        assert raised.value.func is aten.nonzero.default
        assert (private.has_known_value(x), private.has_known_value(literal)) == (False, True)
        assert literal.item() == 3
        private.forget_known_value(literal)
        with pytest.raises(private.DataDependentOutputException):
            literal.item()
        mode.in_kernel_invocation = True
        assert (x.device.type, private.device_of(x).type) == ("meta", "cpu")
        mode.in_kernel_invocation = False
    # Capture silences this logger.
    assert inspect.getmodule(type(mode)).log is logging.getLogger(private.FakeTensorMode.__module__)


def test_autograd_comes_back_below_autograd():
    x = leaf()
    with torch._C._AutoDispatchBelowADInplaceOrView():
        assert x.sin().grad_fn is None
        with private.autograd_dispatch():
            y = x.sin().add_(1)
        assert x.sin().grad_fn is None
    assert (y.requires_grad, private.version_of(y)) == (True, 1)


def test_a_mode_finds_its_callers_autocast():
    def probe():
        with private.callers_autocast("cpu"):
            return torch.is_autocast_enabled("cpu")

    x = torch.ones(1)
    with Ops(probe) as mode:
        x.sin()
        with torch.autocast("cpu"):
            x.sin()
    assert mode.probed == [False, True]


def test_sequence_numbers_tie_backward_ops_to_forward_ops():
    x = leaf()
    with Ops(private.next_sequence_number) as forward:
        y = x.sin()
    assert forward.probed == [private.sequence_number_of(y.grad_fn) + 1]
    ones = torch.ones(2)
    with Ops(private.current_autograd_node) as backward:
        y.backward(ones)
    assert backward.probed[backward.ops.index(aten.cos.default)] is y.grad_fn
    assert private.current_autograd_node() is None


def test_edges_and_leaves():
    x = leaf()
    _, second = x.unbind()
    assert private.edge_of(second)[:2] == (second.grad_fn, 1)
    assert private.edge_of(x) is None
    assert private.leaf_of(second.grad_fn) is None
    assert private.leaf_of(second.grad_fn.next_functions[0][0]) is x


def test_saved_tensors_hooks():
    assert not private.has_saved_tensors_hooks()
    with torch.autograd.graph.save_on_cpu():
        assert private.has_saved_tensors_hooks()


def test_a_functions_forward_is_recognised():
    class Asks(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * private.is_in_a_functions_forward()

    assert Asks.apply(leaf() + 1).all()
    assert not private.is_in_a_functions_forward()


def test_a_modules_call_is_intercepted_with_its_hooks():
    module = nn.Identity()
    module.register_forward_hook(lambda *given: given[-1] + 1)
    private.intercept_calls(module, lambda own, call, args, kwargs: (own, call(*args, **kwargs)))
    assert module(1) == (module, 2)
    private.intercept_calls(module, None)
    assert module(1) == 2


def test_a_read_of_a_fake_tensors_memory_is_recognised():
    with private.new_fake_mode(), pytest.raises(RuntimeError) as caught:
        torch.ones(2).data_ptr()
    assert private.is_read_of_missing_data(caught.value)
    assert not private.is_read_of_missing_data(RuntimeError("shapes differ"))


def test_a_callback_follows_its_backward_pass():
    x, ids, gradients = leaf(), [], []

    def hook(_):
        ids.append(private.current_backward_id())
        private.call_after_backward(lambda: gradients.append(x.grad[0].item()))

    for _ in range(2):
        (y := x * 1).register_hook(hook)
        y.register_hook(hook)
        y.sum().backward()
    assert ids[0] == ids[1] != ids[2] == ids[3]
    assert gradients == [1, 1, 2, 2]


def test_a_context_without_a_graph():
    ctx, (a, b, c) = private.CallbackContext(), torch.ones(3)
    ctx.save_for_backward(a)
    ctx.mark_dirty(b)
    ctx.mark_non_differentiable(c)
    ctx.set_materialize_grads(False)
    marked = *ctx.saved_tensors, *ctx.dirty_tensors, *ctx.non_differentiable
    assert [*map(id, marked), ctx.materialize_grads] == [id(a), id(b), id(c), False]


def test_each_new_function_passes_through_its_metaclass(monkeypatch):
    made = []
    monkeypatch.setattr(private.FunctionMeta, "__init__", lambda new, *_: made.append(new))

    class New(torch.autograd.Function): ...

    assert made == [New]


def test_cond_reaches_its_substitute(monkeypatch):
    monkeypatch.setattr(*private.cond_patch(lambda: lambda *arguments: arguments))
    which, x = torch.tensor(True), torch.ones(1)
    assert torch.cond(which, torch.sin, torch.cos, (x,)) == (which, torch.sin, torch.cos, (x,))
    with pytest.raises(UnsupportedError, match=r"only torch\.cond"):
        torch.while_loop(lambda x: x.sum() < 0, lambda x: (x + 1,), (x,))


def test_a_modules_members_and_hooks():
    module, child = nn.BatchNorm1d(1), nn.Identity()
    module.first = module.second = child
    module.register_buffer("cache", torch.ones(1), persistent=False)
    parameters, buffers = (vars(module)[name] for name in private.MODULE_TENSORS)
    assert parameters == dict(module.named_parameters())
    assert buffers == dict(module.named_buffers())
    assert private.children_of(module) is vars(module)[private.MODULE_CHILDREN]
    assert private.children_of(module) == {"first": child, "second": child}
    assert [name for name in buffers if not private.is_persistent(module, name)] == ["cache"]
    module.register_forward_pre_hook(abs)
    module.register_forward_hook(min)
    module.register_full_backward_pre_hook(max)
    module.register_full_backward_hook(len)
    hooks = [hook for name in private.MODULE_HOOKS for hook in vars(module)[name].values()]
    assert hooks == [abs, min, max, len]


def test_a_compiled_module_is_unwrapped():
    module = nn.Identity()
    assert private.uncompiled(torch.compile(module, backend="eager")) is module
    assert private.uncompiled(module) is None


@pytest.mark.parametrize(
    ("kind", "name"), [(nn.LSTM, "lstm"), (nn.GRU, "gru"), (nn.RNN, "rnn_tanh")]
)
def test_recurrent_modules_look_their_function_up(monkeypatch, kind, name):
    class Functions:
        def __getattr__(self, name):
            raise LookupError(name)

    assert callable(getattr(getattr(*private.RNN_FUNCTIONS), name))
    monkeypatch.setattr(*private.RNN_FUNCTIONS, Functions())
    with pytest.raises(LookupError, match=name):
        kind(1, 1)(torch.ones(1, 1, 1))


def test_checks_of_tensors(monkeypatch):
    seen = []
    monkeypatch.setattr(torch, private.TENSOR_CHECK, lambda *arguments: seen.append(arguments))
    torch._check_tensor_all(condition := torch.tensor(False), print)
    assert seen == [(RuntimeError, condition, print)]


@pytest.mark.parametrize("register", ["register_step_pre_hook", "register_step_post_hook"])
def test_step_hooks(register):
    optimizer = sgd()
    assert not private.has_step_hooks(optimizer)
    getattr(optimizer, register)(print)
    assert private.has_step_hooks(optimizer)


def test_a_scheduler_believes_a_marked_optimizer():
    unmarked, marked = (torch.optim.lr_scheduler.StepLR(sgd(), 1) for _ in range(2))
    with pytest.warns(UserWarning, match="before `optimizer.step"):
        unmarked.step()
    private.mark_stepped(marked.optimizer)
    with warnings.catch_warnings(action="error"):
        marked.step()
    marked.optimizer.zero_grad()
    marked.optimizer.own = 1
    attributes = private.optimizer_attributes(marked.optimizer)
    assert {"defaults", "own"} <= attributes.keys()
    assert not any(callable(value) or "hook" in name for name, value in attributes.items())
    assert attributes.keys() - {"own"} == private.optimizer_attributes(sgd()).keys()


def test_a_kernel_before_autograd_runs_only_when_asked_for(ops):
    def early(keys, x):
        assert isinstance(keys, private.DispatchKeySet)
        return op.redispatch(keys.remove(private.DispatchKey.PreDispatch), x) * 2

    ops.define("early(Tensor x) -> Tensor")
    ops.impl("early", torch.clone, "CompositeImplicitAutograd")
    ops.impl("early", early, "PreDispatch", with_keyset=True)
    op, x = torch.ops.tugline_canary.early.default, leaf()
    with private.enable_pre_dispatch():
        doubled = op(x)
    assert (op(x).tolist(), doubled.tolist(), doubled.requires_grad) == ([1, 1], [2, 2], True)


def test_the_python_dispatcher_runs_only_when_asked_for(ops):
    ops.define("either(Tensor x) -> int")
    ops.impl("either", lambda x: 1, "CPU")
    op = torch.ops.tugline_canary.either.default
    op.py_impl(private.DispatchKey.CPU)(lambda x: 2)
    with private.enable_python_dispatcher():
        assert op(torch.ones(1)) == 2
    assert op(torch.ones(1)) == 1


def test_loaded_libraries(monkeypatch):
    monkeypatch.setattr(torch.ops, "loaded_libraries", set())
    path = Path(torch.__file__).resolve().with_name("lib") / "libc10.so"
    torch.ops.load_library(path)
    assert library.loaded_op_libraries() == [os.fsencode(path)]


class Doubler:
    def __call__(self, x, factor=2):
        return x * factor


@pytest.mark.parametrize("key", ["CPU", "CompositeExplicitAutograd", "CompositeImplicitAutograd"])
@pytest.mark.parametrize(
    "kernel",
    [lambda x: x + 1, Doubler(), functools.partial(Doubler().__call__, factor=3), torch.sin],
)
def test_the_dispatcher_gives_back_the_registered_callable(ops, key, kernel):
    ops.define("find.overload(Tensor x) -> Tensor")
    op = torch.ops.tugline_canary.find.overload
    assert not library.has_python_kernel(op)
    ops.impl(op, kernel, key)
    assert library.is_implemented(op.name())
    assert library.has_python_kernel(op)
    assert library.kernel_of(op, "cpu") is kernel
    assert library.has_python_kernel(op, ["cuda"]) == library.has_cuda_kernel(op) == (key != "CPU")


def test_other_kinds_of_kernel(ops):
    def flip(x):
        return x.flip(0)

    for name in ("wrapped", "keyed"):
        ops.define(f"{name}(Tensor x) -> Tensor")
    torch.library.register_kernel("tugline_canary::wrapped", "cpu", flip, lib=ops)
    ops.impl("keyed", lambda keys, x: keys.has(private.DispatchKey.CPU), "CPU", with_keyset=True)
    wrapped, keyed = library.operators_named_by({"ops", "tugline_canary", "wrapped", "keyed"})[::-1]
    assert library.kernel_of(wrapped, "cpu") is flip
    assert library.code_behind(wrapped.name()) == (flip, None)
    assert library.kernel_of(keyed, "cpu")(torch.ones(1)) is True
    assert library.kernel_of(aten.sin.default, "cpu") is None
    assert not library.is_implemented("tugline_canary::missing")
    assert library.code_behind("tugline_canary::missing") is None


def test_the_kernels_of_a_custom_op():
    def default(x: Tensor) -> Tensor:
        return x + 1

    def on_cuda(x):
        return x + 2

    definition = torch.library.custom_op("tugline_canary_ops::plus", default, mutates_args=())
    definition.register_kernel("cuda", on_cuda)
    assert isinstance(definition, library.CustomOpDef)
    [op] = library.operators_named_by({"ops", "tugline_canary_ops", "plus"})
    assert [library.kernel_of(op, device) for device in ("cpu", "cuda")] == [default, on_cuda]
    with definition.set_kernel_enabled("cuda", False):
        assert library.kernel_of_definition(definition, "cuda") is default
    definition.register_autograd(min, setup_context=max)
    assert library.code_behind(op.name()) == (default, on_cuda, max, min)


@pytest.mark.parametrize("kind", ["Tensor", "Tensor[]"])
def test_a_gradient_formula_can_be_replaced(ops, kind):
    name, calls = f"formula{len(kind)}", []
    ops.define(f"{name}({kind} x) -> Tensor")
    ops.impl(name, lambda x: x[0].clone(), "CPU")
    torch.library.register_autograd(f"tugline_canary::{name}", min, setup_context=max, lib=ops)
    found = map(library.formula_behind, torch.autograd.Function.__subclasses__())
    formula = dict(filter(None, found))[f"tugline_canary_{name}_default"]
    attributes = library.FORMULA_METHODS["setup_context"], library.FORMULA_METHODS["backward"]
    assert [getattr(formula, each) for each in attributes] == [max, min]

    def backward(ctx, gradient):
        calls.append([key for key in vars(ctx) if not key.startswith(library.CTX_PREFIX)])
        return None if kind == "Tensor" else [None]

    setattr(formula, attributes[0], lambda ctx, **_: setattr(ctx, "own", 1))
    setattr(formula, attributes[1], backward)
    getattr(torch.ops.tugline_canary, name)(
        leaf() if kind == "Tensor" else [leaf()]
    ).sum().backward()
    assert calls == [["own"]]


def test_a_dynamic_dimension_collects_guards():
    mode = private.new_fake_mode()
    env = symbolic.AssumingShapeEnv(mode, lambda: "here")
    assert isinstance(env, symbolic.ShapeEnv)
    symbol, size = symbolic.new_symbol(env, "rows", 6)
    with mode:
        x = torch.empty(size, 3)
        assert private.has_symbolic_sizes(x)
        assert not private.has_symbolic_sizes(torch.empty(3))
    assert symbolic.expression_of(x.numel()) == 3 * symbol
    assert [symbolic.python_type_of(n) for n in (size, size / 2, size > 1)] == [int, float, bool]
    assert env.backed_var_to_val == {symbol: 6}
    assert size < 10
    assert [guard.expr for guard in env.guards] == [symbol < 10]
    ranges = {symbol: env.var_to_range[symbol]}
    assert (ranges[symbol].lower, ranges[symbol].upper) == (2, 9)
    assert symbolic.bound_sympy(symbol < 20, ranges).lower == sympy.true
    assert int(size) == env.replace(symbol) == env.simplify(symbol) == 6


def test_a_data_dependent_size_logs_its_assumptions(caplog):
    mode = private.new_fake_mode()
    env = symbolic.AssumingShapeEnv(mode, lambda: "here")
    with mode:
        with pytest.raises(private.DynamicOutputShapeException):
            torch.empty(8).nonzero()
        env.may_grow = True
        size = torch.empty(8).nonzero().shape[0]
    symbol, env.assumed = symbolic.expression_of(size), []
    env.set_real_tensor_prop_unbacked_vals(symbol, 5)
    assert env.real_tensor_prop_unbacked_vals == {symbol: 5}
    logger = logging.getLogger(symbolic.ShapeEnv.__module__)
    logger.addHandler(caplog.handler)
    try:
        assert size > 3
    finally:
        logger.removeHandler(caplog.handler)
    assert env.assumed == [(symbol > 3, "here")]
    assert [each for each in caplog.records if each.levelno >= logging.WARNING] == []
