"""The trials' rows as counts, with the reason for each miss."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ..tables import Rows

Row = dict[str, Any]

# For `trials.error_of`.
TOLERANCES = {"float32": 1e-4, "bfloat16": 2**-5}


def differs(row: Row) -> bool:
    return row.get("error", 0) > TOLERANCES[row["dtype"]]


def is_wrong(row: Row) -> bool:
    """A kernel that sums in bfloat16 may itself be far from its result in float32. To be nearer is only a miss."""
    limit = TOLERANCES[row["dtype"]]
    is_inexact = row.get("real_error", 0) > limit / 2
    return differs(row) and not (is_inexact and (not row["fused"] or row["own_error"] <= row["real_error"]))


def fused(rows: Rows, ways: Collection[str]) -> set[str]:
    """The kernels that fused and agreed. One that serves both the forward and the backward has to do so in both."""
    launched = {(*pair,) for row in rows for pair in row["launched"]}
    good = {(*pair,) for row in rows if row["way"] in ways and not differs(row) for pair in row["fused"]}
    return {kernel for kernel, _ in launched} - {kernel for kernel, _ in launched - good}


def report(rows: Rows, kernels: Sequence[str]) -> Iterator[str]:
    """Of one project in one dtype."""
    alone, either = fused(rows, ["alone"]), fused(rows, ["alone", "caller"])
    yield f"of {len(kernels)} kernels, {len(alone)} fuse alone, and {len(either)} alone or through their caller"
    for kernel in kernels:
        if kernel not in either:
            own = [row for row in rows if row["way"] == "alone" and row["launched"][0][0] == kernel]
            reason = next(filter(None, (row.get("failure") or row["reason"] for row in own)), "its result differs")
            yield f"  {kernel}: {reason if own else 'it was not launched'}"
    for row in rows:
        if is_wrong(row):
            yield f"  WRONG by {row['error']:.2g}: {row['case']}, {row['way']}, {row['launched']}"
        elif differs(row):
            errors = f"the real kernel is {row['real_error']:.2g} from float32, and ours {row['own_error']:.2g}"
            yield f"  {row['case']}, {row['way']}, differs by {row['error']:.2g}: {errors}"
        elif "failure" in row:
            yield f"  FAILED: {row['case']}, {row['way']}: {row['failure']}"
        elif row.get("us", 0) > row.get("eager_us", 0):
            times = f"{row['us']:.1f} against {row['eager_us']:.1f} µs"
            yield f"  slower than eager, {times}: {row['case']}, {row['way']}, {row['launched'][0][0]}"
