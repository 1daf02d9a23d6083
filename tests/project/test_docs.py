"""The code of the docs and the examples runs."""

import dataclasses
import inspect
import pathlib
import re
import subprocess
import sys

import pytest
import torch

import thunder_ext
from thunder_ext import testing, translators
from thunder_ext.report import model
from thunder_ext.translators.bindings import BINDINGS

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = (ROOT / "docs" / "reference.md").read_text()


def blocks(page, language):
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))


def python(*arguments):
    finished = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


@pytest.mark.nvfuser
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
@pytest.mark.mostly_slow
def test_a_pages_code_runs(page, tmp_path):
    (script := tmp_path / "page.py").write_text(blocks(page, "python"))
    printed = python(script)
    for line in blocks(page, "text").splitlines():
        assert line.partition("  # ")[0].strip() in printed
    if page.name == "README.md":
        assert "nvFusion0: add, triton_kernel_gate_kernel, gt, where" in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    # A launch, `kernel[grid](...)`, looks like a link.
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = (page.parent / path) if path else page
        assert target.exists(), f"{page.name} links to {path}"
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


def test_the_reference_has_every_public_name():
    kinds = (model.Account, model.OpReport, model.InputReport, model.CallReport, model.RegionReport)
    names = {*thunder_ext.__all__, *testing.__all__, *translators.__all__}
    names |= {field.name for kind in kinds for field in dataclasses.fields(kind) if not field.name.startswith("_")}
    names |= {binding.op.partition("::")[2].partition(".")[0] for binding in BINDINGS}
    assert names - set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", REFERENCE)))) == set()


def test_the_reference_has_each_familys_parameters():
    section = REFERENCE.partition("## Families")[2].partition("### Formulas")[0]
    rows = re.findall(r"^\| `(\w+)\((.*?)\)` \|", section, re.MULTILINE)
    assert rows
    for name, text in rows:
        written = inspect.signature(eval(f"lambda {text}: None", {"torch": torch})).parameters
        real = getattr(translators, name).parameters
        assert [(p.name, p.default) for p in written.values()] == [(p.name, p.default) for p in real.values()]


@pytest.mark.nvfuser
@pytest.mark.slow
def test_the_first_example_prints_both_traces():
    printed = python("-m", "examples.mul")
    assert "nvFusion0(" in printed
    assert "my_custom_op_mul_backward(" in printed


@pytest.mark.nvfuser
@pytest.mark.slow
def test_the_demo():
    printed = python("-m", "examples.demo")
    assert printed.index("0 of 3 custom-op calls fused") < printed.index("3 of 3 custom-op calls fused")
    assert printed.count("derived from its Triton kernels") == 3
    assert ("were simulated" in printed) != ("µs" in printed)
