"""Fuse PyTorch custom ops into their neighbours' nvFuser kernels under Lightning Thunder."""

import importlib
from types import ModuleType

from . import collector

with collector.collecting_once(leaves_garbage=False):
    # First, so that an unsupported version gets a clear error.
    from . import upstream  # noqa: F401

    # isort: split
    from . import testing

from .bindings import Binding
from .deriving.reference import derive
from .errors import (
    CompilationError,
    DerivationError,
    ExportError,
    FallbackWarning,
    OptionError,
    RegistrationError,
    ThunderExtError,
    TranslationError,
    UnsupportedCallError,
)
from .exporting import export
from .ir.graph import largest_magnitude
from .lowering.translation import Decline, Translation
from .ops.schema import Schema
from .plugin import Plugin
from .registry import Registration, register, register_custom_op, register_nvfuser_translator, unregister
from .report import Report, explain, last_backward_traces, last_traces
from .upstream.nvfuser import getnv, lcdtype_to_nvdtype
from .upstream.proxies import torch_dtype

__version__ = "0.1.0"

__all__ = [
    "Binding",
    "CompilationError",
    "Decline",
    "DerivationError",
    "ExportError",
    "FallbackWarning",
    "OptionError",
    "Plugin",
    "Registration",
    "RegistrationError",
    "Report",
    "Schema",
    "ThunderExtError",
    "Translation",
    "TranslationError",
    "UnsupportedCallError",
    "derive",
    "explain",
    "export",
    "getnv",
    "largest_magnitude",
    "last_backward_traces",
    "last_traces",
    "lcdtype_to_nvdtype",
    "register",
    "register_custom_op",
    "register_nvfuser_translator",
    "testing",
    "torch_dtype",
    "unregister",
]


def __getattr__(name: str) -> ModuleType:
    # The families are built on this package, so it cannot import them itself.
    if name == "translators":
        return importlib.import_module(f"{__name__}.translators")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
