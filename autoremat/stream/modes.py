"""Tells the modes that only watch operators from those that may change what they give.

A plan runs other operators than the model does, and some in the backward, where the mode may be
off. That does no harm under a counter or a debugger, which should see the plan itself.
"""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import Any, cast

from autoremat.passes.capture import sources


def only_watches(mode: object) -> bool:
    """True for torch's own dispatch modes, and for one whose source plainly shows it."""
    return sources.is_fixed(type(mode)) or _passes_on(cast(Any, type(mode)).__torch_dispatch__)


@functools.lru_cache(maxsize=64)
def _passes_on(method: Callable[..., Any]) -> bool:
    try:
        [handler] = ast.parse(textwrap.dedent(inspect.getsource(method))).body
        assert isinstance(handler, ast.FunctionDef)
        _, op, _, args, kwargs = (argument.arg for argument in handler.args.args)
    except (OSError, TypeError, SyntaxError, ValueError):
        return False
    spellings = (kwargs, f"{kwargs} or {{}}", f"{kwargs} if {kwargs} else {{}}")
    calls = {ast.unparse(ast.parse(f"{op}(*{args}, **({given}))")) for given in spellings}
    nodes = list(ast.walk(handler))
    assignments = [node for node in nodes if isinstance(node, ast.Assign)]
    passing = [node.targets[0] for node in assignments if ast.unparse(node.value) in calls]
    results = set(map(ast.unparse, passing))
    passing += [n.targets[0] for n in assignments if ast.unparse(n.value) in (*spellings, "{}")]
    theirs = {op, args, kwargs, *results}

    def interferes(node: ast.AST) -> bool:
        if isinstance(node, ast.Return):
            return node.value is None or ast.unparse(node.value) not in calls | results
        if isinstance(node, ast.Attribute) and node.attr.endswith("_"):
            return not node.attr.endswith("__")
        is_stored = isinstance(getattr(node, "ctx", None), ast.Store) and node not in passing
        while isinstance(node, ast.Attribute | ast.Subscript):
            node = node.value
        return is_stored and ast.unparse(node) in theirs

    return not any(map(interferes, nodes))
