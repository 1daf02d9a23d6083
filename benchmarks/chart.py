"""Draws the chains that `python -m benchmarks --json` wrote, below the whole models if those are given."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .arguments import output_file
from .models import tables as models
from .tables import Rows, ratios

BARS = {
    "inductor": ("torch.compile", "#b8bcc4"),
    "inductor_tuned": ("torch.compile, tuned", "#6b7280"),
    "fused": ("thunder_ext", "#7fb3f0"),
    "fused_tuned": ("thunder_ext, tuned, may use approximate math", "#1d5fc2"),
}
TITLES = {"forward": "Chains of custom ops, forward", "train": "Chains, forward and backward"}


def _draw_chains(axes: Axes, rows: Rows, mode: str) -> None:
    speeds = {way: found for way in BARS if (found := ratios(rows, mode, "opaque", way))}
    chains = list(speeds["fused"])
    for place, way in enumerate(speeds):
        (label, color), shift = BARS[way], 0.21 * (place - (len(speeds) - 1) / 2)
        positions = [chains.index(chain) + shift for chain in speeds[way] if chain in chains]
        heights = [speed for chain, speed in speeds[way].items() if chain in chains]
        axes.bar_label(axes.bar(positions, heights, 0.2, label=label, color=color), fmt="%.1f", fontsize=7)
    axes.set_xticks(range(len(chains)), chains, fontsize=8)
    axes.set_title(TITLES[mode], loc="left")
    axes.set_ylabel("× faster than unfused ops")


def _draw_models(axes: Axes, rows: Rows) -> None:
    if not (speeds := models.speeds(rows)):
        raise ValueError("no model as written was timed under both `compile` and `ours`, in one mode")
    bars = axes.bar(range(len(speeds)), [*speeds.values()], 0.6, color=BARS["fused"][1])
    axes.bar_label(bars, fmt="%.2f", fontsize=8, label_type="center")
    labels = ["\n".join(case).replace("reduce-", "reduce-\n") for case in speeds]
    axes.set_xticks(range(len(speeds)), labels, fontsize=6)
    axes.set_title("Whole models, against torch.compile in the same mode", loc="left")
    axes.set_ylabel("× as fast as torch.compile")


def draw(rows: Rows, model_rows: Rows | None = None) -> Figure:
    if not (modes := [mode for mode in TITLES if ratios(rows, mode, "opaque", "fused")]):
        raise ValueError("there is nothing to draw; run the benchmark with `opaque` and `fused` among its --ways")
    count = len(modes) + (model_rows is not None)
    figure = Figure(figsize=(12.5, 3 * count), layout="constrained")
    panels = [axes for (axes,) in figure.subplots(count, squeeze=False)]
    if model_rows is not None:
        _draw_models(panels[0], model_rows)
    for axes, mode in zip(panels[-len(modes) :], modes):
        _draw_chains(axes, rows, mode)
    panels[-len(modes)].legend(frameon=False, ncols=2, loc="upper left")
    for axes in panels:
        axes.axhline(1, color="black", linewidth=0.8)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("picture", type=output_file)
    parser.add_argument("--models", type=Path, help="what `python -m benchmarks.models --json` wrote")
    options = parser.parse_args()
    try:
        model_rows = options.models and json.loads(options.models.read_text())["rows"]
        draw(json.loads(options.rows.read_text()), model_rows).savefig(options.picture, dpi=110)
    except (KeyError, TypeError, json.JSONDecodeError):
        files = f"{options.rows} or {options.models}" if options.models else options.rows
        parser.error(f"{files} is not a file that its benchmark's --json wrote")
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
