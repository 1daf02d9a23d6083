"""What fused, what did not, and why."""

from .explain import explain
from .model import CallReport, RegionReport, Report

__all__ = ["CallReport", "RegionReport", "Report", "explain"]
