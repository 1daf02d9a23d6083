"""The kernels that a project launches and that have no `dot`, read from its source."""

from __future__ import annotations

import ast
import importlib.util
from collections.abc import Iterator, Sequence
from pathlib import Path


def _trees(package: str, files: Sequence[str]) -> Iterator[tuple[str, ast.Module]]:
    spec = importlib.util.find_spec(package)
    assert spec is not None and spec.origin is not None
    root = Path(spec.origin).parent
    for path in sorted(path for pattern in files for path in root.glob(pattern)):
        yield ".".join(path.relative_to(root.parent).with_suffix("").parts), ast.parse(path.read_bytes())


def _last_name(node: ast.expr) -> str:
    """`kernel` for `kernel`, `module.kernel` and `wrap_triton(kernel)`."""
    if isinstance(node, ast.Call) and node.args:
        return _last_name(node.args[0])
    return getattr(node, "id", getattr(node, "attr", ""))


def _callees(tree: ast.AST) -> list[ast.expr]:
    return [node.func for node in ast.walk(tree) if isinstance(node, ast.Call)]


def kernels_of(package: str, files: Sequence[str]) -> list[str]:
    """Each as "module::name". `files` are patterns within the package."""
    calls: dict[tuple[str, str], set[str]] = {}
    callees = (callee for _, tree in _trees(package, ["**/*.py"]) for callee in _callees(tree))
    launched = {_last_name(callee.value) for callee in callees if isinstance(callee, ast.Subscript)}
    for module, tree in _trees(package, files):
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef) and any("triton.jit" in ast.unparse(x) for x in node.decorator_list):
                calls[module, node.name] = {*map(_last_name, _callees(node))}
    with_dot = {"dot", "dot_scaled"}
    while more := {name for (_, name), called in calls.items() if called & with_dot} - with_dot:
        with_dot |= more
    return [
        f"{module}::{name}" for (module, name), called in calls.items() if name in launched and not called & with_dot
    ]
