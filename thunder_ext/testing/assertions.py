"""Assertions on what fused."""

from __future__ import annotations

from collections.abc import Callable

from ..ops.operator import OpLike, is_function_class, look_up, resolve
from ..report import CallReport, Report, explain, is_compiled
from ..upstream import library, traces
from .kernels import kernel_names

_BACKWARDS = ("original", "fused", "recomputed", "none", None)
_OPS = (library.CustomOpDef, library.OpOverload, library.OpOverloadPacket)

# A report, or a compiled function or module that has been called.
Explainable = Report | Callable[..., object]
Neighbour = OpLike | Callable[..., object]


def assert_fused(report_or_jitted: Explainable, op: OpLike) -> None:
    """Fail unless `op` was called, and every call of it fused."""
    __tracebackhide__ = True
    report, name, calls = _calls(report_or_jitted, op)
    if unfused := [call for call in calls if not call.fused]:
        raise AssertionError(f"{name} did not fuse: {unfused[0].reason}\n\n{report}")


def assert_not_fused(report_or_jitted: Explainable, op: OpLike, reason: str | None = None) -> None:
    """Fail unless `op` was called, no call of it fused, and each call's reason contains `reason`."""
    __tracebackhide__ = True
    report, name, calls = _calls(report_or_jitted, op)
    if any(call.fused for call in calls):
        raise AssertionError(f"{name} fused, and was expected not to\n\n{report}")
    if reason is not None and not all(reason in (call.reason or "") for call in calls):
        raise AssertionError(f"{name} did not fuse, but not because of {reason!r}\n\n{report}")


def assert_fused_with(report_or_jitted: Explainable, op: OpLike, *neighbours: Neighbour) -> None:
    """Fail unless every call of `op` fused, in a region that also holds each of the `neighbours`.

    A neighbour is a custom op, a torch function, or an op's name in the report. One given twice has to be there twice.
    """
    __tracebackhide__ = True
    if not neighbours:
        raise TypeError("assert_fused_with needs at least one neighbour. To check the op alone, use assert_fused.")
    wanted = [*map(_names_of, neighbours)]
    report, name, calls = _calls(report_or_jitted, op)
    assert_fused(report, op)
    regions = {region.name: region for region in report.regions}
    for call in calls:
        others = [report.ops[index] for index in regions[call.region or ""].op_ids if index != call.op_id]
        # An attention whose products run outside is not fused, though its scaling is.
        held = [other.name for other in others if regions.keys() >= set(other.forward)]
        left = held.copy()
        for names in wanted:
            if (found := next((other for other in left if other in names), None)) is None:
                raise AssertionError(
                    f"{name} at {call.source} did not fuse with {names[0]}. "
                    f"{call.region} holds it and {', '.join(held) or 'no other op'}\n\n{report}"
                )
            left.remove(found)


def assert_region_count(
    report_or_jitted: Explainable, forward: int | None = None, *, backward: int | None = None
) -> None:
    """Fail unless the forward, the backward or both have so many regions, and nvFuser failed on none of those."""
    __tracebackhide__ = True
    if forward is None and backward is None:
        raise TypeError("assert_region_count needs a count. Pass forward, backward or both.")
    report = _report(report_or_jitted)
    for side, count, regions in (("forward", forward, report.regions), ("backward", backward, report.backward_regions)):
        if count is None:
            continue
        if len(regions) != _count(count):
            raise AssertionError(f"The count of {side} regions is {len(regions)}, not {count}\n\n{report}")
        if failed := [region for region in regions if region.failure is not None]:
            raise AssertionError(f"{failed[0].name} ran unfused: {failed[0].failure}\n\n{report}")


def assert_kernel_count(call: Callable[[], object], count: int) -> None:
    """Fail unless `call()` launches so many kernels once it is warm, whoever wrote them. It needs a GPU."""
    __tracebackhide__ = True
    if _count(count) != len(names := kernel_names(call)):
        listing = "".join(f"\n  {name}" for name in names)
        raise AssertionError(f"The count of kernels is {len(names)}, not {count}{listing}")


def assert_backward(report_or_jitted: Explainable, op: OpLike, kind: str | None) -> None:
    """Fail unless every call of `op` has this backward: "original", "fused", "recomputed" or "none".

    None stands for a call that needs no gradient.
    """
    __tracebackhide__ = True
    if kind not in _BACKWARDS:
        raise ValueError(f"{kind!r} is not a kind of backward. Pass one of {', '.join(map(repr, _BACKWARDS))}.")
    report, name, calls = _calls(report_or_jitted, op)
    regions = {region.name: region for region in report.backward_regions}
    for call in calls:
        if call.backward != kind:
            why = "no gradient is needed there" if call.backward is None else call.backward_reason
            message = f"The backward of {name} is {call.backward!r}, not {kind!r}" + (f": {why}" if why else "")
            raise AssertionError(f"{message}\n\n{report}")
        places = report.ops[call.op_id].backward if kind == "fused" and call.op_id is not None else ()
        if failures := [regions[place].failure for place in places if place in regions and regions[place].failure]:
            raise AssertionError(f"The backward of {name} ran unfused: {failures[0]}\n\n{report}")


def _count(count: object) -> int:
    if not isinstance(count, int) or isinstance(count, bool):
        raise TypeError(f"A count is a whole number, not {count!r}.")
    return count


def _names_of(neighbour: Neighbour) -> list[str]:
    """What a report may call the op."""
    if isinstance(neighbour, str):
        return [neighbour]
    if not isinstance(neighbour, _OPS) and not is_function_class(neighbour):
        if callable(neighbour) and (symbol := traces.thunder_function(neighbour)) is not None:
            return [neighbour.__name__, getattr(symbol, "name", neighbour.__name__)]
        raise TypeError(f"{neighbour!r} is not an op. Pass a custom op, a torch function, or a name from the report.")
    if isinstance(found := look_up(neighbour), library.OpOverloadPacket):
        return [resolve(getattr(found, overload)).full_name for overload in found.overloads()]
    # A Function that is not registered goes by its class's name.
    return [resolve(found).full_name, *([found.__name__] if is_function_class(found) else [])]


def _report(subject: Explainable) -> Report:
    __tracebackhide__ = True
    if isinstance(subject, Report):
        return subject
    if not is_compiled(subject):
        raise TypeError(
            f"Expected a report or a compiled function, not {subject!r}. Pass explain(fn, *args) for a plan."
        )
    return explain(subject)


def _calls(subject: Explainable, op: OpLike) -> tuple[Report, str, list[CallReport]]:
    __tracebackhide__ = True
    report = _report(subject)
    if isinstance(op, str) and any(call.op == op for call in report.calls):
        name, calls = op, [call for call in report.calls if call.op == op]
    elif isinstance(op, str) and "." not in op:
        name, calls = op, []
    elif isinstance(found := look_up(op), library.OpOverloadPacket):
        name = library.name_of(found)
        calls = [call for call in report.calls if call.op == name]
    else:
        operator = resolve(found)
        name = operator.full_name
        calls = [call for call in report.calls if (call.op, call.overload) == (operator.name, operator.overload)]
    if not calls:
        where = " in compiled code" if report.notes else ""
        raise AssertionError(f"{name} was never called{where}\n\n{report}")
    return report, name, calls
