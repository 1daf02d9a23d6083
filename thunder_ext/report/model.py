"""The report's data, and its text."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass


@dataclass(frozen=True)
class CallReport:
    """One call of a custom op in the forward."""

    # "ns::name"
    op: str
    overload: str
    fused: bool
    # Why it is not fused; None if it is.
    reason: str | None
    region: str | None
    # "file:line"
    source: str | None
    # "original", "fused", "recomputed" or "none"; None if no gradient is needed.
    backward: str | None
    # Why `backward="fused"` was not honoured.
    backward_reason: str | None


@dataclass(frozen=True)
class RegionReport:
    """One `nvFusion` of a trace, and the names of its lines."""

    name: str
    ops: tuple[str, ...]


@dataclass(frozen=True, repr=False)
class Report:
    calls: list[CallReport]
    regions: list[RegionReport]
    backward_regions: list[RegionReport]
    # "planned" for CUDA, "simulated", or "ran".
    mode: str

    def __str__(self) -> str:
        how = {"planned": "planned for CUDA", "simulated": "simulated without a GPU", "ran": "as last run"}[self.mode]
        lines = [f"{sum(call.fused for call in self.calls)} of {len(self.calls)} custom-op calls fused ({how})"]
        for call in self.calls:
            name = call.op if call.overload == "default" else f"{call.op}.{call.overload}"
            outcome = f"fused in {call.region}" if call.fused else f"NOT fused: {call.reason}"
            lines.append(f"  {name}  {outcome}")
            if call.source is not None:
                lines.append(f"      at {call.source}")
            if call.backward is not None:
                why = f" (not fused: {call.backward_reason})" if call.backward_reason else ""
                lines.append(f"      backward: {call.backward}{why}")
        for title, regions in (("forward", self.regions), ("backward", self.backward_regions)):
            lines += [f"{title} regions"] * bool(regions)
            lines += [
                textwrap.fill(
                    f"{region.name}: {', '.join(region.ops)}", 100, initial_indent="  ", subsequent_indent="      "
                )
                for region in regions
            ]
        return "\n".join(lines)

    __repr__ = __str__
