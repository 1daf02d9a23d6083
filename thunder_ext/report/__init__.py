"""What fused, what did not, and why."""

from .explain import explain, is_compiled, last_backward_traces, last_traces
from .model import AddedReport, CallReport, InputReport, OpReport, RegionReport, ValueReport
from .report import Report

__all__ = [
    "AddedReport",
    "CallReport",
    "InputReport",
    "OpReport",
    "RegionReport",
    "Report",
    "ValueReport",
    "explain",
    "is_compiled",
    "last_backward_traces",
    "last_traces",
]
