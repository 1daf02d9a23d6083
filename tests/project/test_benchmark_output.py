"""The benchmark's tables and chart, and the files that its commands are given."""

import json

import pytest

from benchmarks import __main__ as chains
from benchmarks import chart, host, tables
from benchmarks.models import __main__ as models

ROW = {"chain": "a", "mode": "forward", "way": "fused", "us": 1}


def test_the_benchmarks_summary_and_chart():
    times = {"a": {"opaque": 8, "inductor": 4, "fused": 1}, "b": {"opaque": 8, "inductor": 2, "fused": 2}}
    rows = [
        {"chain": chain, "mode": mode, "way": way, "us": us, "spread_us": 0, "kernels": 1, "peak_bytes": 5}
        for mode in ("forward", "train")
        for chain, ways in times.items()
        for way, us in ways.items()
    ]
    assert "forward: fused is faster than inductor 2.00×; at worst 1.00×, on b" in tables.summary(rows)
    assert "| a | 8 ±0 (1) | 4 ±0 (1) | 1 ±0 (1) |" in " ".join(tables.table(rows, "train").split())
    heights = [bar.get_height() for bar in chart.draw(rows).axes[0].patches]
    assert heights == [2, 4, 8, 4]


def test_the_chart_puts_whole_models_first():
    times = {"compile": 6, "ours": 3, "compile-reduce-overhead": 1, "ours-reduce-overhead": 2, "ours-max-autotune": 1}
    rows = [{"model": "m", "job": "train", "form": "written", "way": way, "ms": ms} for way, ms in times.items()]
    rows += [{**rows[1], "form": "custom", "ms": 1}, {"model": "n", "job": "train", "form": "written", "way": "ours"}]
    chains = [ROW, {**ROW, "way": "opaque", "us": 4}]
    first, second = chart.draw(chains, rows).axes
    assert [[bar.get_height() for bar in axes.patches] for axes in (first, second)] == [[2, 0.5], [4]]
    assert [label.get_text() for label in first.get_xticklabels()] == [
        "m\ntrain\ndefault",
        "m\ntrain\nreduce-\noverhead",
    ]
    with pytest.raises(ValueError, match="under both"):
        chart.draw(chains, rows[:1])


@pytest.mark.parametrize(
    ("text", "picture", "said"),
    [
        (None, "a.png", "No such file"),
        ("words", "a.png", "is not a file that"),
        ('{"a": 1}', "a.png", "is not a file that"),
        (json.dumps([ROW]), "a.png", "with `opaque` and `fused`"),
        (json.dumps([ROW, {**ROW, "way": "opaque"}]), "a.foo", "not supported"),
    ],
)
def test_the_chart_refuses_what_it_cannot_draw(text, picture, said, tmp_path, monkeypatch, capsys):
    if text is not None:
        (tmp_path / "rows.json").write_text(text)
    monkeypatch.setattr("sys.argv", ["chart", str(tmp_path / "rows.json"), str(tmp_path / picture)])
    with pytest.raises(SystemExit):
        chart.main()
    assert said in capsys.readouterr().err
    assert not (tmp_path / picture).exists()


@pytest.mark.parametrize("command", [chains, host, models])
@pytest.mark.parametrize(("path", "said"), [(".", "is a folder"), ("missing/rows.json", "there is no folder")])
def test_a_bad_output_path_is_refused_before_the_run(command, path, said, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["benchmarks", "--json", str(tmp_path / path)])
    with pytest.raises(SystemExit):
        command.main()
    assert said in capsys.readouterr().err
