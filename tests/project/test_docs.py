"""The code of the docs and the examples runs."""

import pathlib
import re
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))


def python(*arguments):
    finished = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


@pytest.mark.nvfuser
@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path):
    (script := tmp_path / "page.py").write_text(code_of(page))
    printed = python(script)
    if page.name == "README.md":
        assert "nvFusion0: add, my_gate, gt, where" in printed
        (trace,) = re.findall(r"^```text\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
        assert all(line.partition("  # ")[0].strip() in printed for line in trace.splitlines() if "..." not in line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    # A launch, `kernel[grid](...)`, looks like a link.
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = (page.parent / path) if path else page
        assert target.exists(), f"{page.name} links to {path}"
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


@pytest.mark.nvfuser
def test_the_first_example_prints_both_traces():
    printed = python("-m", "examples.mul")
    assert "nvFusion0(" in printed
    assert "my_custom_op_mul_backward(" in printed


@pytest.mark.nvfuser
def test_the_demo():
    printed = python("-m", "examples.demo")
    assert printed.index("0 of 3 custom-op calls fused") < printed.index("3 of 3 custom-op calls fused")
    assert ("were simulated" in printed) != ("µs" in printed)
