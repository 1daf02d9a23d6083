"""A report as text, as data and as a page."""

import dataclasses
import html
import html.parser
import io
import json
import pathlib
import pickle
import re
import shutil
import subprocess
import sys

import pytest
import torch
from rich.console import Console
from torch import nn

import thunder_ext
from tests import report_models
from tests.report_models import DOUBLE, NEGATE, Layer, Net, arguments, double, negate
from tests.support import ON_GPU, define
from thunder_ext import explain
from thunder_ext.report.drawing import draw
from thunder_ext.report.folding import Fold, Folded, joined, rows

pytestmark = pytest.mark.nvfuser
ROOT = pathlib.Path(__file__).parents[2]
MARKUP = "</title></pre></svg><b id='ours'>\"bold\" &amp; [red]{{ 6 * 7 }}[/]"


@pytest.fixture(autouse=True)
def _registered(_isolated):
    report_models.register()


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)

    def count(self, *classes):
        return sum(set(classes) <= set(attrs.get("class", "").split()) for _, attrs in self.tags)


def shape(items):
    return [(item.count, item.label, shape(item.items)) if isinstance(item, Fold) else item[0].name for item in items]


def test_the_text_has_every_op_once_and_every_input():
    report = explain(Net(), *arguments())
    text = report.to_text(full=True, width=200)
    table = text[text.index("\nops ") : text.index("\nforward regions")].splitlines()[2:]
    assert [row.split()[0] for row in table[: len(report.ops)]] == [op.label for op in report.ops]
    assert all(op.source in row and (op.module or "") in row for op, row in zip(report.ops, table))
    assert all(f"  {given.name} " in text for given in report.inputs)
    assert all(f"  {region.name}: " in text for region in (*report.regions, *report.backward_regions))


def test_rich_colours_it_and_any_width_holds_it():
    report, file = explain(Net(), *arguments()), io.StringIO()
    Console(file=file, force_terminal=True, color_system="standard", no_color=False, width=120).print(report)
    assert "\x1b[32mfused in nvFusion0" in file.getvalue()
    assert "\x1b" not in str(report)
    assert max(map(len, report.to_text(width=60).splitlines())) <= 60
    with pytest.raises(ValueError, match="40 or more"):
        report.to_text(width=5)


@pytest.mark.slow
def test_32_layers_fit_on_a_screen():
    report = explain(Net(32), *arguments())
    assert len(report.ops) == 32 * 6 + 3
    text = str(report)
    assert len(text.splitlines()) <= 70
    for expected in ("layers.{0..31}.proj.weight", f"{DOUBLE} ×32", f"{NEGATE} ×32  NOT fused", "nvFusion0 ×"):
        assert expected in text
    assert len(report.to_dict()["ops"]) == len(report.ops)
    assert Page(report.to_html()).count("op") < 20


def test_a_long_program_is_brief_and_still_counts_every_op():
    def fn(x, spare):
        x = layer(x.sin().cos().tanh().exp().abs().sqrt().erf().neg().sigmoid().log(), x).flip(0)
        return x.sin().sin().sinh().cosh().atan().floor().ceil().round()

    layer = Layer(8).requires_grad_(False)
    report = explain(fn, torch.randn(4, 8), torch.randn(4))
    rows = [" ".join(row.split()) for row in str(report).splitlines()]
    for expected in (
        "#0-9 sin cos tanh exp abs sqrt erf neg sigmoid log nvFusion0",
        "#10 linear layer.proj torch",
        "#17-24 sin×2 sinh cosh atan floor ceil round nvFusion3",
        "spare argument float32[4] unused",
        "1 weight in use",
        "nvFusion3 1 1 saves 1.8 KiB; ended by the end of the forward",
    ):
        assert expected in rows
    assert "layer.proj.weight" in report.to_text(full=True)


def test_equal_layers_are_folded_and_one_that_differs_is_not():
    def fn(h, gate):
        for layer in layers:
            h = layer(h, gate)
        return h

    layers = nn.ModuleList(Layer(8) for _ in range(4)).requires_grad_(False)
    layers[3].proj = nn.Identity()
    report = explain(fn, torch.randn(4, 8), torch.randn(8))
    folded, body = Folded(report), ["mul", DOUBLE, "tanh", NEGATE, "add"]
    assert shape(folded.items) == [(3, "layers.{0..2}", ["linear", *body]), *body]
    assert sorted(op.id for twins in rows(folded.items) for op in twins) == list(range(len(report.ops)))
    assert sum(map(len, folded.regions)) == len(report.regions) > len(folded.regions)


def test_loops_fold_without_modules_and_inside_each_other():
    def fn(x):
        for _ in range(3):
            for _ in range(4):
                x = double(x).sin()
            x = negate(x)
        return x

    assert shape(Folded(explain(fn, torch.randn(4))).items) == [(3, "", [(4, "", [DOUBLE, "sin"]), NEGATE])]


def test_folding_hides_no_difference():
    def fn(x, table):
        for _ in range(4):
            x = double(x * table.cos()).sin()
        return x

    assert "nvFusion0 (3 of 4 removed as a duplicate)" in str(explain(fn, torch.randn(4), torch.randn(4)))


@pytest.mark.parametrize(
    ("numbers", "text"),
    [([5], "5"), ([0, 1, 2], "{0..2}"), ([0, 2, 4, 6], "{0,2..6}"), ([0, 1, 5, 7, 8], "{0..1,5,7..8}")],
)
def test_names_are_joined(numbers, text):
    assert joined(f"layers.{n}.fc1.3" for n in numbers) == f"layers.{text}.fc1.3"


def test_the_dict_is_json_with_a_version_and_these_keys():
    report = explain(Net(), *arguments())
    data = report.to_dict()
    assert json.loads(json.dumps(data)) == data
    # Losing one of these keys takes a new format.
    assert data["format"] == 1
    assert {key: " ".join(data[key][0]) for key in ("calls", "ops", "inputs", "regions")} == {
        "calls": "op overload fused reason region source backward backward_reason remedy module op_id "
        "unconfirmed derived",
        "ops": "id name source code module inputs reads results is_output forward backward has_gradient removed reason",
        "inputs": "name kind type used readers forward backward",
        "regions": "name ops op_ids inputs outputs bytes_saved ended_by kernels choice failure unconfirmed definition "
        "kernel_count",
    }
    assert " ".join(data) == "format calls regions backward_regions mode name ops inputs added notes recompilations"
    assert data["regions"][0]["outputs"][0].keys() == {"name", "type", "bytes"}
    assert pickle.loads(pickle.dumps(report)).to_dict() == data
    assert dataclasses.asdict(report)["calls"] == data["calls"]


def test_the_page_draws_the_dataflow_and_loads_nothing():
    report = explain(Net(1).requires_grad_(False), *arguments())
    text = report.to_html()
    page = Page(text)
    assert page.count("op") == len(report.ops)
    assert (page.count("op", "custom"), page.count("op", "unfused"), page.count("op", "removed")) == (2, 1, 1)
    assert page.count("band", "region") == page.count("card") == len(report.regions)
    assert page.count("edge") == sum(len(op.reads) + len(op.inputs) for op in report.ops)
    for expected in (report.regions[0].definition, report.regions[0].ended_by, report.calls[1].remedy, "spare"):
        assert expected in "".join(page.texts)
    assert not {tag for tag, _ in page.tags} & {"script", "link", "img", "iframe", "a", "object", "use", "image"}
    assert not re.search(r"https?:|@import|url\((?!#)", text)


def test_the_page_draws_the_backward():
    report = explain(Net(1), *arguments())
    assert Page(report.to_html()).count("op") == len(report.ops) + sum(op.has_gradient for op in report.ops) == 17


def test_a_product_is_not_drawn_in_the_region_that_holds_only_its_reshape():
    report = explain(
        lambda x, weight: (x.sin() @ weight).tanh(), *(torch.randn(8, 8, requires_grad=True) for _ in "xw")
    )
    assert report.ops[1].backward[0].startswith("nvFusion")
    assert [node.place for node in draw(report, Folded(report), "backward").nodes if node.twins[0].id == 1] == ["torch"]


def test_a_function_with_no_op_has_a_report():
    report = explain(lambda: 1)
    assert str(report) == "0 of 0 custom-op calls fused (planned for CUDA)"
    assert Page(report.to_html()).count("op") == 0


@pytest.fixture
def marked_up():
    op = define("(Tensor x) -> Tensor", torch.neg)
    thunder_ext.register(op, reference=lambda x: -x, checker=lambda x: thunder_ext.Decline(MARKUP + "\x1b[2J"))

    def fn(named, note):
        return op(layers["<i>"](double(named["x"])))  # <b id='ours'>a comment</b>

    layers, fn.__name__ = nn.ModuleDict({"<i>": nn.ReLU()}), MARKUP
    return explain(fn, {"x": torch.randn(4), "<u>": torch.randn(4)}, MARKUP)


def test_users_text_stays_text(marked_up):
    page = Page(marked_up.to_html())
    assert not [tag for tag, attrs in page.tags if tag in ("i", "u") or attrs.get("id") == "ours"]
    for expected in (MARKUP, "named['<u>']", "<i>", "<b id='ours'>a comment</b>"):
        assert expected in "".join(page.texts)
    assert f"NOT fused: {MARKUP}\\x1b[2J" in str(marked_up)


def test_a_notebook_gets_the_page_in_a_frame(marked_up):
    ((tag, attrs),) = Page(marked_up._repr_html_()).tags
    assert (tag, attrs["srcdoc"], "sandbox" in attrs) == ("iframe", marked_up.to_html(), True)


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("chromium") is None, reason="needs chromium")
def test_a_browser_reads_the_page_as_it_was_meant(marked_up, tmp_path):
    (file := tmp_path / "report.html").write_text(marked_up.to_html(), encoding="utf-8")
    command = ["chromium", "--headless", "--no-sandbox", "--disable-background-networking", "--dump-dom"]
    command += [f"--user-data-dir={tmp_path / 'profile'}", file.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert [tag for tag, _ in Page(dom).tags if tag != "tbody"] == [tag for tag, _ in Page(file.read_text()).tags]
    assert html.escape(MARKUP, quote=False) in dom


@pytest.mark.slow
def test_the_example_shows_where_the_add_and_each_input_went(tmp_path):
    command = [sys.executable, "-m", "examples.linear_relu", "--html", tmp_path / "report.html"]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    printed = " ".join(finished.stdout.split())
    for expected in (
        f"1 of 1 custom-op calls fused ({'as last run' if ON_GPU else 'planned for CUDA'})",
        "hidden argument float16[16384, 768] add#0 in nvFusion0",
        "residual argument float16[16384, 768] add#0 in nvFusion0",
        "mask argument bool[16384] unused",
        "up.weight parameter float16[3072, 768] example::linear_relu#1 in nvFusion0",
        "saves 48 MiB",
    ):
        assert expected in printed
    assert ("CUDA source of kernel 1" in (tmp_path / "report.html").read_text(encoding="utf-8")) == ON_GPU
