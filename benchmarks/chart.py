"""Draws the rows that `python -m benchmarks --json` wrote."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from .tables import Rows, ratios

BARS = {
    "inductor": ("torch.compile", "#b8bcc4"),
    "inductor_tuned": ("torch.compile, tuned", "#6b7280"),
    "fused": ("thunder_ext", "#7fb3f0"),
    "fused_tuned": ("thunder_ext, tuned", "#1d5fc2"),
}


def draw(rows: Rows) -> Figure:
    figure = Figure(figsize=(11, 6.4), layout="constrained")
    for axes, mode, title in zip(figure.subplots(2), ("forward", "train"), ("Forward", "Forward and backward")):
        speeds = {way: ratios(rows, mode, "opaque", way) for way in BARS}
        chains = list(speeds["fused"])
        for place, (way, (label, color)) in enumerate(BARS.items()):
            positions = [chains.index(chain) + 0.21 * (place - 1.5) for chain in speeds[way] if chain in chains]
            heights = [speed for chain, speed in speeds[way].items() if chain in chains]
            axes.bar_label(axes.bar(positions, heights, 0.2, label=label, color=color), fmt="%.1f", fontsize=7)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xticks(range(len(chains)), chains, fontsize=8)
        axes.set_title(title, loc="left")
        axes.set_ylabel("× faster than unfused ops")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False, ncols=2, loc="upper left")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    draw(json.loads(options.rows.read_text())).savefig(options.picture, dpi=110)


if __name__ == "__main__":
    main()
