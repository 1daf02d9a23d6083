"""Helpers for users' own test suites."""

from .assertions import assert_fused, assert_not_fused
from .checking import check
from .simulation import simulate

__all__ = ["assert_fused", "assert_not_fused", "check", "simulate"]
