"""The rotary embedding for a binding whose one function is both its reference and its translator."""

from __future__ import annotations

from typing import Any

from ..formula import Expr
from ..rope import rotate, rotate_reference


def rotated(x: Any, cos: Any, sin: Any, interleaved: bool, rotary_dim: int) -> Any:
    turn: Any = rotate if isinstance(x, Expr) else rotate_reference
    return turn(x, cos, sin, interleaved, rotary_dim)
