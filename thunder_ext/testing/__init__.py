"""Helpers for users' own test suites."""

from ..registry import isolated_registrations
from .assertions import (
    assert_backward,
    assert_fused,
    assert_fused_with,
    assert_kernel_count,
    assert_not_fused,
    assert_region_count,
)
from .checking import check
from .kernels import kernel_names
from .simulation import simulate

__all__ = [
    "assert_backward",
    "assert_fused",
    "assert_fused_with",
    "assert_kernel_count",
    "assert_not_fused",
    "assert_region_count",
    "check",
    "isolated_registrations",
    "kernel_names",
    "simulate",
]
