"""What fused, what did not, and why."""

from .explain import explain
from .model import AddedReport, CallReport, InputReport, OpReport, RegionReport, ValueReport
from .report import Report

__all__ = ["AddedReport", "CallReport", "InputReport", "OpReport", "RegionReport", "Report", "ValueReport", "explain"]
