"""Assertions on what fused."""

from __future__ import annotations

from typing import Any

from ..ops.operator import look_up, resolve
from ..report import CallReport, Report, explain
from ..upstream import compilation, library


def assert_fused(report_or_jitted: Any, op: Any) -> None:
    """Fail unless `op` was called, and every call of it fused."""
    __tracebackhide__ = True
    report, name, calls = _calls(report_or_jitted, op)
    if unfused := [call for call in calls if not call.fused]:
        raise AssertionError(f"{name} did not fuse: {unfused[0].reason}\n\n{report}")


def assert_not_fused(report_or_jitted: Any, op: Any, reason: str | None = None) -> None:
    """Fail unless `op` was called, no call of it fused, and each call's reason contains `reason`."""
    __tracebackhide__ = True
    report, name, calls = _calls(report_or_jitted, op)
    if any(call.fused for call in calls):
        raise AssertionError(f"{name} fused, and was expected not to\n\n{report}")
    if reason is not None and not all(reason in (call.reason or "") for call in calls):
        raise AssertionError(f"{name} did not fuse, but not because of {reason!r}\n\n{report}")


def _calls(subject: Any, op: Any) -> tuple[Report, str, list[CallReport]]:
    __tracebackhide__ = True
    if not isinstance(subject, Report) and not compilation.is_jitted(subject):
        raise TypeError(f"Expected a report or a jitted function, not {subject!r}. Pass explain(fn, *args) for a plan.")
    report = subject if isinstance(subject, Report) else explain(subject)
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
        raise AssertionError(f"{name} was never called\n\n{report}")
    return report, name, calls
