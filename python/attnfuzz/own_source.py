"""The part of a user's own files that one function needs, as the start of a script that stands alone.

The function's file is written out. Each neighbour that it imports goes in as text, which the script puts in a temporary
folder: so every file keeps its own names, and Triton can read its kernels' source.
"""

from __future__ import annotations

import ast
import functools
import importlib.machinery
import importlib.metadata
import importlib.util
import re
import sys
import tokenize
from collections.abc import Iterable, Iterator
from pathlib import Path

from attnfuzz.fingerprint import is_installed

UNDER_TEST = "function_under_test"

_STUB = """\
# The code under test declares its limits to the fuzzer that found this case. That changes nothing about it.
import sys
import types

stub = sys.modules["attnfuzz"] = types.ModuleType("attnfuzz")
stub.backend = lambda function=None, **options: function or (lambda function: function)
stub.route = lambda function, **options: function
stub.Unsupported = stub.Unavailable = stub.NoHardware = NotImplementedError
del stub
"""
_UNPACK = """\
import pathlib
import sys
import tempfile

unpacked_files = tempfile.TemporaryDirectory()
for file_name, file_text in FILES.items():
    pathlib.Path(unpacked_files.name, file_name).parent.mkdir(parents=True, exist_ok=True)
    pathlib.Path(unpacked_files.name, file_name).write_text(file_text, encoding="utf-8")
sys.path.insert(0, unpacked_files.name)
del file_name, file_text
"""


def bound_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
        return {statement.name}
    nodes = list(ast.walk(statement))
    imported = {(node.asname or node.name).partition(".")[0] for node in nodes if isinstance(node, ast.alias)}
    defined = {node.name for node in nodes if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
    local = [it for node in nodes if isinstance(node, ast.comprehension) for it in ast.walk(node.target)]
    stored = {it.id for it in nodes if isinstance(it, ast.Name) and isinstance(it.ctx, ast.Store) and it not in local}
    return imported | defined | stored


def _mentioned(statement: ast.stmt) -> Iterator[str]:
    """Every name that it may reach, in its own file or in another."""
    for node in ast.walk(statement):
        if isinstance(node, ast.Name):
            yield node.id
        elif isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.isidentifier():
            yield node.value
        elif isinstance(node, ast.alias):
            yield node.name


def _has_effects(statement: ast.stmt, own_names: set[str]) -> bool:
    """Whether it may matter though nothing names it, as a setting or a registration does.

    `own_names` are those of the user's own making. Such a decorator may do anything.
    """
    if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
        decorators = [ast.unparse(each) for each in statement.decorator_list]
        return any(
            re.search(r"register|impl|custom_op", it) or re.split(r"\W", it)[0] in own_names for it in decorators
        )
    if isinstance(statement, (ast.Import, ast.ImportFrom)):
        return any(alias.name == "*" for alias in statement.names)
    is_a_store = (ast.Subscript, ast.Attribute)
    changes = any(isinstance(it, is_a_store) and isinstance(it.ctx, ast.Store) for it in ast.walk(statement))
    calls = any(isinstance(it, ast.Expr) and isinstance(it.value, ast.Call) for it in ast.walk(statement))
    return changes or calls or not bound_by(statement)


def _is_left_out(statement: ast.stmt) -> bool:
    """A docstring, the main block, a search path of this machine, or a `__future__` import, which must come first."""
    pattern = r"""if __name__ == |sys\.path(\.insert|\.append|\.extend|\[| \+?=)|from __future__ """
    is_text = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_text or bool(re.match(pattern, ast.unparse(statement)))


class _File:
    def __init__(self, path: Path, package: str) -> None:
        with tokenize.open(path) as file:
            self.lines = file.read().split("\n")
        self.package = package
        body = ast.parse("\n".join(self.lines)).body
        self.futures = [ast.unparse(it) for it in body if isinstance(it, ast.ImportFrom) and it.module == "__future__"]
        self.statements = [statement for statement in body if not _is_left_out(statement)]
        self.kept: list[ast.stmt] = []

    def imports(self, statement: ast.stmt) -> Iterator[str]:
        """The modules that it may import."""
        for node in ast.walk(statement):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and (self.package or not node.level):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), self.package)
                yield from (module, *(f"{module}.{alias.name}" for alias in node.names))

    @functools.cached_property
    def own_names(self) -> set[str]:
        def is_own(statement: ast.stmt) -> bool:
            if isinstance(statement, (ast.Import, ast.ImportFrom)):
                return any(map(_own_file, self.imports(statement)))
            # A declaration of limits changes nothing.
            return not (isinstance(statement, ast.Assign) and "backend(" in ast.unparse(statement))

        return {name for statement in filter(is_own, self.statements) for name in bound_by(statement)}

    def text(self) -> str:
        """Definitions stay as they were written, with their comments."""
        parts = []
        for statement in self.kept:
            if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
                first = min(node.lineno for node in [statement, *statement.decorator_list])
                parts.append("\n".join(["", "", *self.lines[first - 1 : statement.end_lineno], "", ""]))
            else:
                parts.append(ast.unparse(statement))
        return re.sub(r"\n{4,}", "\n\n\n", "\n".join(parts)).strip("\n") + "\n"


def _trimmed(statement: ast.stmt, wanted: set[str]) -> ast.stmt:
    """An import of only the names that are wanted."""
    if not isinstance(statement, ast.ImportFrom):
        return statement
    names = [alias for alias in statement.names if alias.name == "*" or (alias.asname or alias.name) in wanted]
    return ast.ImportFrom(statement.module, names, statement.level)


@functools.cache
def _own_file(module: str) -> Path | None:
    """Its source, if it is the user's own and no library's. Nothing is imported to find that out."""
    spec, folders = None, None
    for part in module.split("."):
        if spec is not None and not (folders := list(spec.submodule_search_locations or ())):
            return None
        if (spec := importlib.machinery.PathFinder.find_spec(part, folders)) is None:
            return None
    if spec is None or not (spec.origin or "").endswith(".py") or is_installed(spec.origin or ""):
        return None
    # A library may be installed from a checkout.
    top = module.partition(".")[0]
    is_library = top in sys.builtin_module_names or any(importlib.metadata.distributions(name=top))
    return None if is_library else Path(spec.origin or "")


def _neighbours(modules: Iterable[str]) -> Iterator[tuple[str, Path, str]]:
    """The user's own among some modules and their parents: each one's place in a folder, its source and its package."""
    lines = [module.split(".") for module in modules]
    for module in {".".join(parts[:end]) for parts in lines for end in range(1, len(parts) + 1)}:
        if (path := _own_file(module)) and path.name == "__init__.py":
            yield f"{module.replace('.', '/')}/__init__.py", path, module
        elif path:
            yield f"{module.replace('.', '/')}.py", path, module.rpartition(".")[0]


def _shaken(main: _File, name: str) -> dict[str, _File]:
    """Marks the statements that `name` needs. Gives the neighbours by their places."""
    neighbours: dict[str, _File] = {}
    wanted, progress = {name}, None
    while progress != (progress := (len(wanted), len(neighbours))):
        for file in [main, *neighbours.values()]:
            needed = [it for it in file.statements if _has_effects(it, file.own_names) or bound_by(it) & wanted]
            file.kept = [_trimmed(statement, wanted) for statement in needed]
            wanted.update(*map(_mentioned, file.kept))
            for place, path, package in _neighbours(module for it in file.kept for module in file.imports(it)):
                neighbours[place] = neighbours.get(place) or _File(path, package)
    return neighbours


def _quoted(text: str) -> str:
    for quotes in ("'''", '"""'):
        if quotes not in text:
            return f"r{quotes}\n{text}{quotes}"
    return repr(text)


def prelude(path: Path, name: str, route: str | None) -> str:
    """Statements after which `UNDER_TEST` is what the file calls `name`, or one route of that dict."""
    main = _File(path, "")
    neighbours = _shaken(main, name)
    texts = {place: "\n".join([*file.futures, file.text()]) for place, file in sorted(neighbours.items())}
    files = "".join(f"FILES[{place!r}] = {_quoted(text)}\n" for place, text in texts.items())
    own = main.text()
    parts = [
        *main.futures,
        _STUB if any("attnfuzz" in text for text in [own, *texts.values()]) else "",
        f"# The files that the code under test imports\nFILES = {{}}\n{files}\n{_UNPACK}" if texts else "",
        f"# The code under test\n{own}\n",
        f"{UNDER_TEST} = {name}{'' if route is None else [route]}\n",
    ]
    return "\n" + "\n".join(filter(None, parts))
