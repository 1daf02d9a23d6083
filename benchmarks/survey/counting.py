"""The trials' rows as counts, with the reason for each miss."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

Rows = Sequence[dict[str, Any]]

# For `trials.error_of`.
TOLERANCES = {"float32": 1e-4, "bfloat16": 2**-5}


def is_wrong(row: dict[str, Any]) -> bool:
    return row.get("error", 0) > TOLERANCES[row["dtype"]]


def fused(rows: Rows, ways: Collection[str]) -> set[str]:
    """The kernels that fused and agreed. One that serves both the forward and the backward has to do so in both."""
    launched = {(*pair,) for row in rows for pair in row["launched"]}
    good = {(*pair,) for row in rows if row["way"] in ways and not is_wrong(row) for pair in row["fused"]}
    return {kernel for kernel, _ in launched} - {kernel for kernel, _ in launched - good}


def report(rows: Rows, kernels: Sequence[str]) -> Iterator[str]:
    """Of one project in one dtype."""
    alone, either = fused(rows, ["alone"]), fused(rows, ["alone", "caller"])
    yield f"of {len(kernels)} kernels, {len(alone)} fuse alone, and {len(either)} alone or through their caller"
    for kernel in kernels:
        if kernel not in either:
            own = [row for row in rows if row["way"] == "alone" and row["launched"][0][0] == kernel]
            reason = next(filter(None, (row.get("failure") or row["reason"] for row in own)), "see below")
            yield f"  {kernel}: {reason if own else 'it was not launched'}"
    for row in rows:
        if is_wrong(row):
            yield f"  DIFFERS by {row['error']:.2g}: {row['case']}, {row['way']}, {row['launched']}"
        elif "failure" in row:
            yield f"  FAILED: {row['case']}, {row['way']}: {row['failure']}"
