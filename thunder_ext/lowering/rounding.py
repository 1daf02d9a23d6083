"""Thunder rounds to 16 bits after each step, and widens again for the next. A kernel does neither.

In float16 those steps would overflow on values that the first call never saw, as `x * x` does from 256 on.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..upstream import traces
from ..upstream.proxies import Proxy, TensorProxy, torch_dtype
from ..upstream.steps import BoundSymbol

# The name of a torch call, and one of the primitives that it is made of.
Step = tuple[str, BoundSymbol]

_HALVES = (torch.float16, torch.bfloat16)
OWN_CASTS = ("to", "type", "type_as", "half", "bfloat16", "float")
_QUANTIZING = ("round", "floor", "ceil", "trunc")
# Their result is rounded when it is broadcast. So must each step beside them be, or `y / y.abs().max()` could pass one.
EXTREMES = ("amax", "amin", "max", "min", "maximum", "minimum", "aminmax", "topk", "sort", "kthvalue", "median")
# These pass their operand on in 16 bits, so its other readers have to get it rounded too, or `y.abs() < y` could hold.
SELECTING = ("clamp", "clamp_min", "clamp_max", "clip", "relu", "relu6", "hardtanh", "abs", "where", "masked_fill")


def without_implicit_rounding(steps: Sequence[Step], results: Sequence[TensorProxy]) -> list[Step]:
    """A quantizer keeps all of it, since there a rounding decides between two codes."""
    has_codes = any(not dtype.is_floating_point or dtype.itemsize == 1 for dtype in map(torch_dtype, results))
    if has_codes or any(line.sym.name in _QUANTIZING or name in EXTREMES for name, line in steps):
        return [*steps]
    selected = {proxy.name for name, line in steps if name in SELECTING for proxy in line.flat_proxy_args}
    unrounded: dict[str, Proxy] = {}
    same: dict[str, Proxy] = {}
    kept: list[Step] = []
    for name, line in steps:
        line = traces.swap_inputs(line, same)
        if name not in OWN_CASTS and narrows(line) and line.output.name not in selected:
            unrounded[line.output.name] = line.args[0]
        elif name not in OWN_CASTS and _casts(line, _HALVES, (torch.float32,)) and line.args[0].name in unrounded:
            same[line.output.name] = unrounded[line.args[0].name]
        kept.append((name, line))
    return kept


def narrows(line: BoundSymbol) -> bool:
    """Whether a primitive is the rounding at the end of a step in 16 bits."""
    return _casts(line, (torch.float32,), _HALVES)


def _casts(line: BoundSymbol, sources: Sequence[torch.dtype], targets: Sequence[torch.dtype]) -> bool:
    is_a_cast = line.sym is traces.prims.convert_element_type and isinstance(line.args[0], TensorProxy)
    return is_a_cast and torch_dtype(line.args[0]) in sources and torch_dtype(line.output) in targets
