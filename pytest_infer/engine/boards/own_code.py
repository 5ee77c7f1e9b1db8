"""The part of this package that a board runs, rewritten for Python 3.8.

JetPack 5 ties TensorRT to that Python. Rewriting lets the rest of the package be written for ours.
"""

from __future__ import annotations

import ast
import hashlib
import io
import zipfile
from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).parents[2]
_LAYERS = ("engine", "devices", "child", "backends", "importers", "models", "results", "storage", "settings")
_MODULES = ("__init__.py", "processes.py", "wording.py", "extras.py", "errors.py")
_BACKPORTS, _ALIAS = "pytest_infer.engine.boards.backports", "_backports"
_MOVED = {
    "functools": {"cache"},
    "itertools": {"pairwise"},
    "typing": {"TypeGuard"},
    "filelock": {"FileLock", "Timeout"},
}
_METHODS = {"removeprefix", "removesuffix", "is_relative_to"}
_GENERICS = {"dict", "list", "set", "frozenset", "tuple", "type", "Counter", "defaultdict"}
_GENERICS |= {"Callable", "Iterable", "Iterator", "Mapping", "Sequence", "os.PathLike"}


@cache
def _files() -> dict[str, bytes]:
    paths = [file for layer in _LAYERS for file in sorted((_PACKAGE / layer).rglob("*.py"))]
    paths += [_PACKAGE / name for name in _MODULES]
    return {path.relative_to(_PACKAGE.parent).as_posix(): path.read_bytes() for path in paths}


def digest() -> str:
    return hashlib.sha256(repr(_files()).encode()).hexdigest()[:32]


@cache
def archive() -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, source in _files().items():
            zipped.writestr(name, source if name.endswith("/backports.py") else rewritten(source))
    return content.getvalue()


def rewritten(source: bytes | str) -> str:
    rewriter = _Rewriter()
    body = rewriter.visit(ast.parse(source)).body
    header = "from __future__ import annotations\n"
    if rewriter.is_needed:
        header += f"import {_BACKPORTS} as {_ALIAS}\n"
    return header + ast.unparse(ast.fix_missing_locations(ast.Module(body, [])))


class _Rewriter(ast.NodeTransformer):
    """Replaces what Python 3.8 lacks with what `backports` has."""

    is_needed = False

    def _backport(self, name: str) -> ast.expr:
        self.is_needed = True
        return ast.Attribute(ast.Name(_ALIAS, ast.Load()), name, ast.Load())

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.stmt]:
        if node.module == "__future__":
            return []
        moved = [each for each in node.names if each.name in _MOVED.get(node.module or "", ())]
        homes = ((node.module, [each for each in node.names if each not in moved]), (_BACKPORTS, moved))
        return [ast.ImportFrom(module, names, node.level) for module, names in homes if names]

    def visit_arg(self, node: ast.arg) -> ast.arg:
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        """Rewrites the value alone. The annotation declares a dataclass's field, and is never evaluated."""
        node.value = node.value and self.visit(node.value)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if isinstance(node.value, ast.Name) and node.attr in _MOVED.get(node.value.id, ()):
            return self._backport(node.attr)
        return self.generic_visit(node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        return node.value if ast.unparse(node.value) in _GENERICS else self.generic_visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.op, ast.BitOr):
            return node
        return ast.Call(self._backport("union"), [node.left, node.right], [])

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.op, ast.BitOr):
            return node
        return ast.Assign(
            [node.target], ast.Call(self._backport("union_in_place"), [node.target, node.value], [])
        )

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        name, keywords = getattr(node.func, "id", ""), {each.arg for each in node.keywords}
        if isinstance(node.func, ast.Attribute) and node.func.attr in _METHODS:
            return ast.Call(self._backport(node.func.attr), [node.func.value, *node.args], [])
        if name == "zip" and "strict" in keywords:
            node.func = self._backport("checked_zip")
        elif name == "dataclass" and "kw_only" in keywords:
            node.func = self._backport("keyword_dataclass")
            node.keywords = [each for each in node.keywords if each.arg != "kw_only"]
        return node
