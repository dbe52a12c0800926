"""Checks that only tugline/_base/torch_private uses private or undocumented names of torch."""

import ast
import functools
import re
import sys
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "python" / "tugline"
HOME = SOURCE / "_base" / "torch_private"

_PRIVATE = re.compile(r"_(?!_)\w+")
# These have no underscore, and torch's manual does not list them.
_UNDOCUMENTED = {
    *("experimental", "DispatchKey", "DispatchKeySet", "FunctionMeta"),
    *("fake_device", "fake_mode", "loaded_libraries", "pytype"),
}
# These belong to Python and to transformers.
_NOT_TORCHS = {
    "_asdict",
    "_attn_implementation",
    "_auto_class",
    "_exit",
    "_fields",
    "_from_model_config",
    "_get_dtype_plan",
    "_getframe",
    "_is_hf_initialized",
    "_keys_to_ignore_on_load_missing",
    "_make",
    "_n_gpu",
    "_replace",
}
_FALLBACKS = {"AttributeError", "ImportError", "ModuleNotFoundError", "Exception", "BaseException"}


def _is_private(name):
    return bool(_PRIVATE.fullmatch(name)) or name in _UNDOCUMENTED


def _is_own(attribute):
    """Whether its owner is `self`, `cls`, or the dispatcher's namespace `aten`."""
    return ast.unparse(attribute.value).rpartition(".")[2] in ("self", "cls", "aten")


@functools.cache
def _nodes(tree):
    return list(ast.walk(tree))


def _defined_in(tree):
    names = set()
    for node in _nodes(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and _is_own(node):
            names.add(node.attr)
    return names


def _spelled_in(tree):
    """The private attributes that it uses, and the words of its strings."""
    for node in _nodes(tree):
        if isinstance(node, ast.Attribute) and _is_private(node.attr) and not _is_own(node):
            yield node, node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from ((node, word) for word in node.value.split())


def faults_in(tree, ours, torchs):
    """`ours` are the names that tugline defines, and `torchs` those known to be torch's."""
    local = _defined_in(tree)
    for node in _nodes(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for path in (prefix + alias.name for alias in node.names):
                if path.startswith("torch.") and any(map(_is_private, path.split("."))):
                    yield node.lineno, path
        elif isinstance(node, ast.ClassDef) and node.bases:
            methods = (each for each in node.body if isinstance(each, ast.FunctionDef))
            yield from ((each.lineno, each.name) for each in methods if each.name in torchs)
    for node, name in _spelled_in(tree):
        if isinstance(node, ast.Constant):
            is_torchs = name in torchs or re.match(r"torch\.(\w+\.)*_[a-zA-Z]", name)
        elif ast.unparse(node).startswith("torch."):
            is_torchs = True
        else:
            is_ours = name in local or (name in ours and name not in torchs)
            is_ours = is_ours or name in _NOT_TORCHS or name.startswith("_tugline_")
            is_torchs = not is_ours
        if is_torchs:
            yield node.lineno, name


def fallbacks_in(tree):
    """The lines that would carry on if a name were missing."""
    for node in _nodes(tree):
        if isinstance(node, ast.Call):
            name = ast.unparse(node.func)
            if name in ("hasattr", "suppress") or (name == "getattr" and len(node.args) == 3):
                yield node.lineno
        elif isinstance(node, ast.ExceptHandler):
            caught = set(re.findall(r"\w+", ast.unparse(node.type))) if node.type else _FALLBACKS
            if caught & _FALLBACKS:
                yield node.lineno


def faults(more_of_torchs=()):
    """A caller that has imported torch can add the private members of its classes."""
    trees = {file: ast.parse(file.read_text()) for file in sorted(SOURCE.rglob("*.py"))}
    home = {file: trees.pop(file) for file in list(trees) if file.parent == HOME}
    ours = set().union(*map(_defined_in, trees.values()))
    spelled = {name for tree in home.values() for _, name in _spelled_in(tree)}
    torchs = set(filter(_PRIVATE.fullmatch, spelled.union(more_of_torchs)))
    for file, tree in trees.items():
        for line, name in faults_in(tree, ours, torchs):
            yield f"{file.relative_to(SOURCE)}:{line} uses {name}; get it from {HOME.name}"
    for file, tree in home.items():
        for line in fallbacks_in(tree):
            yield f"{file.relative_to(SOURCE)}:{line} hides a missing name; test torch's version"


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or None)
