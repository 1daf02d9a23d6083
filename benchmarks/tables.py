"""The rows as text."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Any

Rows = Sequence[dict[str, Any]]


def table(rows: Rows, mode: str) -> str:
    """Markdown. Each cell is the median, its spread, and the number of kernels."""
    own = [row for row in rows if row["mode"].startswith(mode)]
    cells = {
        (row["chain"], row["way"] + ", original backward" * (row["mode"] != mode)): f"{row['us']:.0f}"
        + (f" ±{row['spread_us']:.0f} ({row['kernels']})" if row["kernels"] else "")
        + " ~" * any("fast_math" in (choice or "") for choice in row.get("choices", ()))
        for row in own
    }
    chains, ways = (list(dict.fromkeys(key[part] for key in cells)) for part in (0, 1))
    lines = [[mode, *ways], *([chain, *(cells.get((chain, way), "") for way in ways)] for chain in chains)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def ratios(rows: Rows, mode: str, top: str, bottom: str, figure: str = "us") -> dict[str, float]:
    """For each chain that ran both ways, the one's figure over the other's."""
    found = {(row["chain"], row["way"]): row[figure] for row in rows if row["mode"] == mode}
    chains = [chain for chain, way in found if way == top and (chain, bottom) in found]
    return {chain: found[chain, top] / found[chain, bottom] for chain in chains}


def summary(rows: Rows) -> str:
    """Geometric means over the chains, each with its worst chain."""
    lines = []
    for mode in ("forward", "train"):
        for ours in ("fused", "fused_tuned"):
            for peer in ("opaque", "inductor", "inductor_tuned"):
                lines.append((f"{ours} is faster than {peer}", mode, ratios(rows, mode, peer, ours), min))
            lines.append((f"{ours} takes the floor", mode, ratios(rows, mode, ours, "floor"), max))
            memory = ratios(rows, mode, ours, "inductor", "peak_bytes")
            lines.append((f"{ours} takes inductor's memory", mode, memory, max))
        lines.append(("derived takes fused's time", mode, ratios(rows, mode, "derived", "fused"), max))
        for peer in ("opaque", "triton"):
            lines.append((f"derived is faster than {peer}", mode, ratios(rows, mode, peer, "derived"), min))
    return "\n".join(
        f"{mode}: {what} {statistics.geometric_mean(found.values()):.2f}×; "
        f"at worst {worst(found.values()):.2f}×, on {worst(found, key=found.get)}"
        for what, mode, found, worst in lines
        if found
    )
