"""The pytest plugin, in a suite of a user's."""

import os
import pathlib
import re
import subprocess
import sys

import pytest

from tests.support import ON_GPU

ROOT = pathlib.Path(__file__).parents[2]

UNRELATED = """
import sys, pytest

@pytest.mark.gpu
def test_nothing_heavy_is_loaded(request):
    assert request.config.pluginmanager.has_plugin("pytest_thunder_ext")
    assert not {"torch", "thunder", "thunder_ext"} & set(sys.modules)
"""

ISOLATED = """
@pytest.mark.parametrize("again", range(2))
def test_the_same_op_can_be_registered_by_each_test(again, isolated_registrations):
    thunder_ext.register(soft_cap)
"""


def run_suite(folder, text, *options):
    """The plugin is found as an installed one is: through the entry point that pyproject.toml declares."""
    declared = re.search(r'pytest11\]\n(\w+) = "(\w+)"', (ROOT / "pyproject.toml").read_text())
    (info := folder / "site" / "stand_in-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: stand-in\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[pytest11]\n{declared[1]} = {declared[2]}\n")
    (folder / "test_mine.py").write_text(text)
    path = os.pathsep.join(filter(None, [str(info.parent), str(ROOT), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "pytest", "-q", "-rs", *options, "test_mine.py"]
    finished = subprocess.run(
        command, cwd=folder, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def test_it_costs_other_suites_nothing_and_leaves_their_markers_alone(tmp_path):
    assert "1 passed" in run_suite(tmp_path, UNRELATED)


@pytest.mark.slow
@pytest.mark.nvfuser
def test_the_suite_in_the_docs_passes(tmp_path):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs" / "testing.md").read_text(), re.MULTILINE | re.DOTALL)
    printed = run_suite(tmp_path, "\n".join([*blocks, ISOLATED]), "--strict-markers")
    assert ("4 passed" if ON_GPU else "3 passed, 1 skipped") in printed
    assert ON_GPU or "needs real nvFuser, but there is no CUDA device" in printed
