"""The rows as text, and the ratios between them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .cases import Case
from .definitions import FORMS
from .jobs import JOBS
from .ways import WAYS

Row = Mapping[str, Any]

# Heading, key, scale and digits.
_COLUMNS = (
    ("wall ms", "ms", 1, 2),
    ("spread", "spread_ms", 1, 2),
    ("kernel ms", "kernel_ms", 1, 2),
    ("floor ms", "floor_ms", 1, 2),
    ("launches", "launches", 1, 0),
    ("peak GB", "peak_bytes", 1e9, 2),
    ("first s", "first_call_s", 1, 1),
    ("graphs", "graphs", 1, 0),
    ("error", "error", 1, 3),
)
_MODES = ("", "-reduce-overhead", "-max-autotune")


def name(row: Row) -> str:
    return str(Case(row["model"], row["job"], row["form"], row["way"]))


def _cells(row: Row) -> str:
    return "".join(
        ("-" if row.get(key) is None else f"{row[key] / scale:.{digits}f}").rjust(len(heading) + 2)
        for heading, key, scale, digits in _COLUMNS
    )


def _remarks(row: Row) -> str:
    remarks = ["warm caches"] if row["warm_caches"] else []
    remarks += [f"{len(row['fallbacks'])} fallbacks"] if row["fallbacks"] else []
    remarks += [f"FAILED: {row['failure']}"] if "failure" in row else []
    return "; ".join(remarks)


def line(row: Row) -> str:
    return f"{name(row):55}{_cells(row)}  {_remarks(row)}".rstrip()


def table(rows: Sequence[Row]) -> str:
    """For each model and job, its rows and then their ratios. All is for one step."""
    blocks = []
    for model, job in dict.fromkeys((row["model"], row["job"]) for row in rows):
        own = [row for row in rows if (row["model"], row["job"]) == (model, job)]
        own.sort(key=lambda row: (FORMS.index(row["form"]), list(WAYS).index(row["way"])))
        lines = [f"{model}, {job}".ljust(32) + "".join(f"  {heading}" for heading, *_ in _COLUMNS)]
        lines += [f"{row['form']:8}{row['way']:24}{_cells(row)}  {_remarks(row)}".rstrip() for row in own]
        blocks.append("\n".join([*lines, *(f"  {ratio}" for ratio in ratios(own))]))
    return "\n\n".join(blocks)


def _pairs() -> Iterator[tuple[tuple[str, str], tuple[str, str]]]:
    """Ours and what it is held against, each as a form and a way."""
    for form in FORMS:
        for mode in _MODES:
            for peers_form in dict.fromkeys(("written", form)):
                yield (form, f"ours{mode}"), (peers_form, f"compile{mode}")
        yield (form, "jit"), (form, "ours")
    yield ("custom", "ours"), ("custom", "liger")
    yield ("custom", "ours-original-backward"), ("custom", "compile")


def ratios(rows: Sequence[Row]) -> list[str]:
    """Among the rows of one model and job, wherever both sides were timed."""
    timed = {(row["form"], row["way"]): row for row in rows if "ms" in row}
    lines = [_ratio(timed[ours], timed[peer]) for ours, peer in _pairs() if ours in timed and peer in timed]
    peers = [row for row in timed.values() if WAYS[row["way"]].compiler == "inductor"]
    for form in FORMS:
        ours = [row for row in timed.values() if WAYS[row["way"]].compiler == "backend" and row["form"] == form]
        if ours and peers and any(len({WAYS[row["way"]].mode for row in side}) > 1 for side in (ours, peers)):
            best = (min(side, key=lambda row: row["ms"]) for side in (ours, peers))
            lines.append(f"the best of each: {_ratio(*best)}")
    return lines


def speeds(rows: Sequence[Row]) -> dict[tuple[str, str, str], float]:
    """By model, job and mode: how fast ours is against `torch.compile`, on the model as written."""
    times = {
        (row["model"], row["job"], row["way"]): row["ms"] for row in rows if "ms" in row and row["form"] == "written"
    }
    return {
        (model, job, WAYS[way].mode): times[peer] / ms
        for (model, job, way), ms in times.items()
        if way.startswith("ours") and (peer := (model, job, way.replace("ours", "compile"))) in times
    }


def _ratio(ours: Row, peer: Row) -> str:
    text = f"{ours['way']} ({ours['form']}) is {peer['ms'] / ours['ms']:.2f}× as fast as {peer['way']} ({peer['form']})"
    if JOBS[ours["job"]].trains and ours["peak_bytes"] and peer["peak_bytes"]:
        text += f", with {ours['peak_bytes'] / peer['peak_bytes']:.2f}× its memory"
    return text
