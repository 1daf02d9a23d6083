"""The phrases that the text and the page share."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Sequence

from ..kernels.general import ANY_SIZE
from .folding import Twins, joined
from .model import Account, CallReport, InputReport, OpReport, RegionReport

MODES = {"planned": "planned for CUDA", "simulated": "simulated without a GPU", "ran": "as last run"}
_REMOVED = {"dead": "removed as dead", "duplicate": "removed as a duplicate", "simplified": "simplified away"}


def headline(account: Account) -> str:
    fused = sum(call.fused for call in account.calls)
    return f"{fused} of {len(account.calls)} custom-op calls fused ({MODES[account.mode]})"


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def size(number: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if number >= scale:
            return f"{number / scale:.1f}".removesuffix(".0") + f" {unit}"
    return f"{number} B"


def listed(names: Sequence[str], limit: int | None) -> str:
    if limit is None or len(names) <= limit + 1:
        return ", ".join(names)
    return f"{', '.join(names[:limit])} and {len(names) - limit} more"


def times(group: Sequence[object]) -> str:
    return f" ×{len(group)}" if len(group) > 1 else ""


def short_source(source: str | None) -> str:
    return os.path.basename(source or "")


def outcome(calls: Sequence[CallReport]) -> str:
    regions = list(dict.fromkeys(call.region or "" for call in calls))
    doubt = next((f", unconfirmed: {call.unconfirmed}" for call in calls if call.unconfirmed), "")
    return f"fused in {listed(regions, 1)}{doubt}" if calls[0].fused else f"NOT fused: {calls[0].reason}"


def backward_of(call: CallReport) -> str:
    why = f" (not fused: {call.backward_reason})" if call.backward_reason else ""
    return "" if call.backward is None else f"{call.backward}{why}"


def place(op: OpReport, direction: str) -> str:
    if direction == "backward":
        without_a_place = "no work" if op.has_gradient else ""
        return ", ".join(op.backward) or without_a_place
    return _REMOVED[op.removed] if op.removed else ", ".join(op.forward) or "no work"


def places(twins: Twins, direction: str, regions: set[str]) -> str:
    """The first op's places. Layers that fare otherwise, and not just in a region of their own, are counted."""

    def kind(op: OpReport) -> str:
        names = getattr(op, direction)
        return ", ".join(dict.fromkeys("fused" if x in regions else x for x in names)) or place(op, direction)

    others = Counter(kind(op) for op in twins if kind(op) != kind(twins[0]))
    exceptions = "; ".join(f"{count} of {len(twins)} {other or 'nowhere'}" for other, count in others.items())
    return f"{place(twins[0], direction) or 'nowhere'} ({exceptions})" if others else place(twins[0], direction)


def region_names(account: Account) -> set[str]:
    return {region.name for region in (*account.regions, *account.backward_regions)}


def input_name(group: Sequence[InputReport]) -> str:
    return joined(given.name for given in group)


def fate(given: InputReport, account: Account, limit: int | None) -> str:
    """Where an input went."""
    if given.kind == "constant":
        return "built into the trace"
    if given.used is None:
        return "no graph takes it"
    readers = [account.ops[index] for index in given.readers]
    if not given.used:
        return "unused" + (f": only dead {listed([op.label for op in readers], limit)} reads it" if readers else "")
    regions, live = region_names(account), [op for op in readers if op.removed != "dead"]

    def reading(op: OpReport) -> str:
        where = next((place for place in op.forward if place in given.forward), None)
        if where is None:
            return op.label
        return f"{op.label} {'in' if where in regions else 'on'} {where}"

    return listed([*map(reading, live)], limit) or "returned as it is"


def facts(region: RegionReport) -> list[str]:
    found = [f"saves {size(region.bytes_saved)}" if region.failure is None else f"ran unfused: {region.failure}"]
    if region.kernel_count is not None:
        found.append(counted(region.kernel_count, "kernel"))
    if region.choice is not None:
        found.append(region.choice if region.choice == ANY_SIZE else f"tuning: {region.choice}")
    if region.unconfirmed is not None:
        found.append(f"unconfirmed: {region.unconfirmed}")
    return [*found, f"ended by {region.ended_by}"]


def added(account: Account) -> str:
    counts = Counter(f"{line.name} on {line.place} in the {line.direction}" for line in account.added)
    return ", ".join(f"{what} ×{count}" if count > 1 else what for what, count in counts.items())


def remarks(account: Account) -> list[str]:
    """What ran as it is, what was compiled again, and the notes."""
    calls = {call.op_id for call in account.calls}
    names: dict[str, Counter[str]] = defaultdict(Counter)
    for op in account.ops:
        if op.reason is not None and op.id not in calls:
            names[op.reason][op.name] += 1
    found = []
    for reason, counts in names.items():
        ops = listed([name if count == 1 else f"{name} ×{count}" for name, count in counts.items()], 8)
        found.append(f"Run as it is, because {reason}: {ops}")
    if account.recompilations:
        found.append(f"Compiled again {counted(len(account.recompilations), 'time')}:")
        found += [f"{number}. {reason}" for number, reason in enumerate(account.recompilations, 1)]
    return [*found, *account.notes]
