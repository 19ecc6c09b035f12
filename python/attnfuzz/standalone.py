"""The source that calls one route without attnfuzz, for an exported script."""

from __future__ import annotations

import ast
import importlib
import inspect
from pathlib import Path
from typing import Any

from attnfuzz.declare import Route

_USER_PRELUDE = """\
import runpy
import sys
import types

# The file under test may import attnfuzz's decorator, which changes nothing about the function.
stub = sys.modules["attnfuzz"] = types.ModuleType("attnfuzz")
stub.backend = lambda function=None, **options: function or (lambda function: function)
stub.route = lambda function, **options: function
stub.Unsupported = stub.Unavailable = stub.NoHardware = NotImplementedError
sys.path.insert(0, {folder!r})
attention = runpy.run_path({path!r})[{name!r}]
"""


def source_of(route: Route, name: str, origin: tuple[str, str] | None) -> dict[str, Any]:
    if origin is None:
        function = route.function.__name__
        prelude = _joined(_needed(route.function.__module__, {function}))
    else:
        file = Path(origin[0]).resolve()
        function = "attention" if name == "main" else f"attention[{name!r}]"
        prelude = _USER_PRELUDE.format(folder=str(file.parent), path=str(file), name=origin[1])
    fixed = [f"{key}={value!r}" for key, value in route.fixed.items()]
    return {"prelude": prelude, "function": function, "fixed": fixed, "arrays": route.arrays, "device": route.device}


def _bound(statement: ast.stmt) -> set[str]:
    if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
        return {statement.name}
    nodes = list(ast.walk(statement))
    imported = {(node.asname or node.name).partition(".")[0] for node in nodes if isinstance(node, ast.alias)}
    return imported | {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


class _Unannotated(ast.NodeTransformer):
    """Annotations would only lengthen a bug report. A class may need its own, so they stay."""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        node.annotation = None
        return node


def _needed(module: str, wanted: set[str]) -> list[ast.stmt]:
    """The statements of an adapter that define the wanted names, with those that set its library up."""
    tree = _Unannotated().visit(ast.parse(inspect.getsource(importlib.import_module(module))))
    body: list[ast.stmt] = tree.body[1:] if ast.get_docstring(tree) else tree.body
    kept: list[ast.stmt] = []
    while more := [each for each in body if each not in kept and (not _bound(each) or _bound(each) & wanted)]:
        kept += more
        wanted = wanted | {node.id for each in more for node in ast.walk(each) if isinstance(node, ast.Name)}
    statements: list[ast.stmt] = []
    for statement in (each for each in body if each in kept):
        if isinstance(statement, ast.ImportFrom):
            statement.names = [alias for alias in statement.names if (alias.asname or alias.name) in wanted]
            names = {alias.name for alias in statement.names}
            if statement.module == "attnfuzz":
                statements += ast.parse(" = ".join([*sorted(names), "NotImplementedError"])).body
                continue
            if (statement.module or "").startswith("attnfuzz."):
                statements += _needed(statement.module or "", names)
                continue
        statements.append(statement)
    return statements


def _joined(statements: list[ast.stmt]) -> str:
    texts = (
        f"\n\n{ast.unparse(each)}" if isinstance(each, (ast.FunctionDef, ast.ClassDef)) else ast.unparse(each)
        for each in statements
    )
    return "\n".join(dict.fromkeys(texts)) + "\n"
