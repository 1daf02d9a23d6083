"""Ready translators: `register(my_op, translators.rms_norm)`."""

from .family import Family
from .formula import Expr, cat, formula, iota, where
from .norms import rms_norm

__all__ = ["Expr", "Family", "cat", "formula", "iota", "rms_norm", "where"]
