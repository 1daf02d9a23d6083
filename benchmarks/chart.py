"""Draws the rows that `python -m benchmarks --json` wrote."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from .arguments import output_file
from .tables import Rows, ratios

BARS = {
    "inductor": ("torch.compile", "#b8bcc4"),
    "inductor_tuned": ("torch.compile, tuned", "#6b7280"),
    "fused": ("thunder_ext", "#7fb3f0"),
    "fused_tuned": ("thunder_ext, tuned, may use approximate math", "#1d5fc2"),
}


def draw(rows: Rows) -> Figure:
    titles = {"forward": "Forward", "train": "Forward and backward"}
    if not (modes := [mode for mode in titles if ratios(rows, mode, "opaque", "fused")]):
        raise ValueError("there is nothing to draw; run the benchmark with `opaque` and `fused` among its --ways")
    figure = Figure(figsize=(12.5, 3.4 * len(modes)), layout="constrained")
    for (axes,), mode in zip(figure.subplots(len(modes), squeeze=False), modes):
        speeds = {way: found for way in BARS if (found := ratios(rows, mode, "opaque", way))}
        chains = list(speeds["fused"])
        for place, way in enumerate(speeds):
            (label, color), shift = BARS[way], 0.21 * (place - (len(speeds) - 1) / 2)
            positions = [chains.index(chain) + shift for chain in speeds[way] if chain in chains]
            heights = [speed for chain, speed in speeds[way].items() if chain in chains]
            axes.bar_label(axes.bar(positions, heights, 0.2, label=label, color=color), fmt="%.1f", fontsize=7)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xticks(range(len(chains)), chains, fontsize=8)
        axes.set_title(titles[mode], loc="left")
        axes.set_ylabel("× faster than unfused ops")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False, ncols=2, loc="upper left")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("picture", type=output_file)
    options = parser.parse_args()
    try:
        draw(json.loads(options.rows.read_text())).savefig(options.picture, dpi=110)
    except (KeyError, TypeError, json.JSONDecodeError):
        parser.error(f"{options.rows} is not a file that `python -m benchmarks --json` wrote")
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
