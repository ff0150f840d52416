"""The rules of the tree that import-linter cannot see: attributes, strings and `kernels/`."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MOST_MODULES = 8
BELOW_PASSES = (
    "_released", "cache", "compat", "devices", "ir", "planner", "progress", "reports", "values",
)  # fmt: skip
PRIVATE = re.compile(r"_[A-Za-z]\w*")
DEVICE = re.compile(r"(is_)?(cpu|cuda|mps|xpu)(:.*)?")
NOT_TORCHS = {
    *("_asdict", "_field_defaults", "_fields", "_make", "_replace"),  # A named tuple's.
    "_data",  # os.environ's.
    "_getframe",  # sys's.
    *("_attn_implementation", "_model_mapping"),  # transformers'.
}


def broken_rules(sources):
    """`sources` has the text of each module, by its name under `autoremat`."""
    trees = {module: ast.parse(text) for module, text in sources.items()}
    outside = (tree for module, tree in trees.items() if not module.startswith("compat."))
    known = NOT_TORCHS.union(*map(defined, outside))
    return sorted(
        {
            f"{module}:{node.lineno}: {rule}"
            for module, tree in trees.items()
            for node in ast.walk(tree)
            for rule in rules_broken_by(node, module, known)
        }
    )


def rules_broken_by(node, module, known):
    package = module.partition(".")[0]
    if package != "compat" and is_private(node, known):
        yield "private APIs belong in compat"
    if package not in ("compat", "devices", "kernels") and names_a_device(node):
        yield "device names belong in devices"
    for path in imported(node, module):
        if path[0] == "autoremat":
            target = path[1] if len(path) > 1 else None
            if package == "kernels" and target not in ("compat", "kernels"):
                yield "kernels may import only compat"
            if package in BELOW_PASSES and target == "kernels":
                yield "nothing below passes may import kernels"


def defined(tree):
    """The attributes that a module's own classes have, and its functions."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.ClassDef):
            fields = (s for s in node.body if isinstance(s, ast.Assign | ast.AnnAssign))
            yield from (n.id for s in fields for n in ast.walk(s) if isinstance(n, ast.Name))
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] if ast.unparse(node.value) == "self" else []


def imported(node, module=""):
    if isinstance(node, ast.Import):
        return [alias.name.split(".") for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        base = ["autoremat", *module.split(".")][: -node.level] if node.level else []
        base += node.module.split(".") if node.module else []
        return [[*base, alias.name] for alias in node.names]
    return []


def is_private(node, known):
    """Types are not known here, so a private attribute that the project lacks counts as torch's."""
    paths = imported(node)
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        paths = [node.value.split(".")]
    elif isinstance(node, ast.Attribute) and PRIVATE.fullmatch(node.attr):
        path = ast.unparse(node).split(".")
        # ATen's operators are what a graph is made of, whatever their names.
        return path[-2] != "aten" and (path[0] == "torch" or node.attr not in known)
    elif isinstance(node, ast.Call) and re.fullmatch("(get|has|set)attr", ast.unparse(node.func)):
        name = str(getattr(node.args[1], "value", ""))
        return bool(PRIVATE.fullmatch(name)) and name not in known
    return any(path[0] == "torch" and any(map(PRIVATE.fullmatch, path)) for path in paths)


def names_a_device(node):
    names = [part for path in imported(node) if path[0] == "torch" for part in path]
    if isinstance(node, ast.Attribute):
        names = [node.attr]
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        names = [node.value]
    return any(map(DEVICE.fullmatch, names))


def test_the_source_keeps_the_rules():
    sources = {}
    for folder in ("autoremat", "kernels", "passes", "planner"):
        for path in (ROOT / folder).rglob("*.py"):
            name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
            sources[name.removeprefix("autoremat.")] = path.read_text()
    assert {"compat.fsdp", "kernels.ops", "passes.resize", "planner.solver"} <= sources.keys()
    assert broken_rules(sources) == []


@pytest.mark.parametrize("folder", ["autoremat", "passes"])
def test_few_modules_lie_outside_a_package(folder):
    assert 0 < len(list((ROOT / folder).glob("*.py"))) <= MOST_MODULES


@pytest.mark.parametrize(
    ("text", "refused", "allowed", "rule"),
    [
        ("import torch._dynamo", "engine", "compat", "private"),
        ("from torch.utils import _pytree", "kernels", "compat", "private"),
        ("from torch._ops import OpOverload", "ir", "compat", "private"),
        ("torch._C.DisableTorchFunction()", "devices", "compat", "private"),
        ("def _fn(): torch._fn()", "engine", "compat", "private"),
        ("tensor._version", "runtime", "compat", "private"),
        ("tensor._backward_hooks = None", "runtime", "compat", "private"),
        ("self._parameters", "engine", "compat", "private"),
        ("getattr(schedule, '_stages', None)", "distributed", "compat", "private"),
        ("import_module('torch._inductor')", "passes", "compat", "private"),
        ("device.type == 'cuda'", "planning", "devices", "device"),
        ("tensor.to(f'cuda:{index}')", "engine", "devices", "device"),
        ("torch.cuda.synchronize()", "engine", "compat", "device"),
        ("from torch import xpu", "engine", "devices", "device"),
        ("tensor.is_cuda", "passes", "kernels", "device"),
        ("tensor.cpu()", "distributed", "kernels", "device"),
        ("from autoremat import devices", "kernels", "passes", "only compat"),
        ("from ..ir import spec", "kernels", "passes", "only compat"),
        ("import autoremat", "kernels", "cli", "only compat"),
        ("from autoremat.kernels import ops", "devices", "passes", "below passes"),
        ("def late(): from autoremat import kernels", "ir", "kernels", "below passes"),
    ],
)
def test_a_rule_is_seen_to_be_broken(text, refused, allowed, rule):
    (found,) = broken_rules({f"{refused}.module": text})
    assert found.startswith(f"{refused}.module:1: ") and rule in found
    assert broken_rules({f"{allowed}.module": text}) == []


def test_operators_and_the_projects_own_attributes_are_not_private():
    sources = {
        "reports.report": "class Report:\n _ledger: int\n def __init__(self): self._model = 1",
        "api.module": "report._ledger, report._model, torch.ops.aten._to_copy, spec._replace()",
        "kernels.module": "from autoremat import compat",
    }
    assert broken_rules(sources) == []
