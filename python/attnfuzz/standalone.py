"""The source that calls one route without attnfuzz, for an exported script."""

from __future__ import annotations

import ast
import importlib
import inspect
from pathlib import Path
from typing import Any

from attnfuzz.declare import Route
from attnfuzz.own_source import UNDER_TEST, bound_by
from attnfuzz.own_source import prelude as own_prelude


def source_of(route: Route, name: str, origin: tuple[str, str] | None) -> dict[str, Any]:
    if origin is None:
        function = route.function.__name__
        prelude = _joined(_needed(route.function.__module__, {function}))
    else:
        function = UNDER_TEST
        prelude = own_prelude(Path(origin[0]), origin[1], name if route.is_listed else None)
    fixed = [f"{key}={value!r}" for key, value in route.fixed.items()]
    source = {"prelude": prelude, "function": function, "is_users": origin is not None, "fixed": fixed}
    return source | {"arrays": route.arrays, "device": route.device}


class _Unannotated(ast.NodeTransformer):
    """Annotations would only lengthen a bug report. A class may need its own, so they stay."""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        node.annotation = None
        return node


def _defined_by(statement: ast.stmt) -> set[str]:
    """A route that is added to a table belongs to that table."""
    stores = (it for it in ast.walk(statement) if isinstance(it, ast.Subscript) and isinstance(it.ctx, ast.Store))
    return bound_by(statement) | {it.value.id for it in stores if isinstance(it.value, ast.Name)}


def _needed(module: str, wanted: set[str]) -> list[ast.stmt]:
    """The statements of an adapter that define the wanted names, with those that set its library up."""
    tree = _Unannotated().visit(ast.parse(inspect.getsource(importlib.import_module(module))))
    body: list[ast.stmt] = tree.body[1:] if ast.get_docstring(tree) else tree.body
    kept: list[ast.stmt] = []
    while more := [it for it in body if it not in kept and (not _defined_by(it) or _defined_by(it) & wanted)]:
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
