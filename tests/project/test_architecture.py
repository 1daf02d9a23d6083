"""No modules import each other, and private names stay in the adapter. import-linter checks the layers."""

import ast
import graphlib
import pathlib

import pytest

ROOT = pathlib.Path(__file__).parents[2]
CORE = sorted((ROOT / "thunder_ext").rglob("*.py"))
LIBRARY = sorted((ROOT / "translators").rglob("*.py"))


def imports(path):
    package = path.relative_to(ROOT).parent.parts
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = [*package[: len(package) - node.level + 1]] if node.level else []
            yield from ([*base, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names)


def test_no_modules_import_each_other():
    modules = {path.relative_to(ROOT).with_suffix("").parts: path for path in CORE + LIBRARY}

    def module_of(name):
        candidates = (name, [*name, "__init__"], name[:-1], [*name[:-1], "__init__"])
        return next((parts for parts in map(tuple, candidates) if parts in modules), None)

    needs = {parts: {*map(module_of, imports(path))} - {None} for parts, path in modules.items()}
    assert ("thunder_ext", "planning", "call") in needs["thunder_ext", "planning", "pipeline"]
    graphlib.TopologicalSorter(needs).prepare()


def test_the_wheel_lists_every_package():
    listed = (ROOT / "pyproject.toml").read_text()
    for path in (path for path in CORE + LIBRARY if path.name == "__init__.py"):
        name = ".".join(path.relative_to(ROOT).parent.parts)
        name = name if path in CORE else f"thunder_ext.{name}"
        assert f'"{name}",' in listed


def test_only_the_adapter_imports_private_modules():
    for path in (path for path in CORE + LIBRARY if "upstream" not in path.parts):
        for name in imports(path):
            is_private = name[0] == "torch" and any(part.startswith("_") for part in name)
            is_private |= name[0] == "nvfuser_direct" or (name[0] == "thunder" and len(name) > 1)
            assert not is_private, f"{path} imports {'.'.join(name)}"


@pytest.mark.parametrize("path", LIBRARY, ids=lambda path: str(path.relative_to(ROOT)))
def test_the_library_uses_only_the_public_api(path):
    import thunder_ext

    assert all(name[1] in thunder_ext.__all__ for name in imports(path) if name[0] == "thunder_ext" and name[1:])
