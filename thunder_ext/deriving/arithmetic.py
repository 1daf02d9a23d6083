"""The instructions that compute one value in each lane."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable, Sequence

import torch

from .algebra import apply, constant, opposite, test
from .integers import affine, bounds
from .ir import Instruction
from .pointwise import COMPARISONS, MATH, POINTWISE
from .refusal import Refused
from .terms import Term, arguments_of, number_of

_RENAMED = {
    **{f"{name}{kind}": name for name in ("add", "sub", "mul", "abs") for kind in "fi"},
    **{f"{name}i": name for name in ("and", "or", "xor", "shl")},
    "divf": "div",
    "precise_divf": "div",
    "precise_sqrt": "sqrt",
    "remf": "fmod",
    "negf": "neg",
    "divsi": "quotient",
    "remsi": "remainder",
    "shrsi": "shr",
    "maxsi": "maximum",
    "minsi": "minimum",
    "maximumf": "maximum",
    "minimumf": "minimum",
    "maxnumf": "fmax",
    "minnumf": "fmin",
    **{name: name for name in MATH},
}
# In float32 these are not rounded correctly. Libdevice's functions and `div_rn` are other instructions.
_QUICK = {"divf": "quick_div", "exp": "quick_exp"}
_UNSIGNED = {"divui": "quotient", "remui": "remainder", "shrui": "shr", "maxui": "maximum", "minui": "minimum"}
_CASTS = ("extf", "truncf", "extsi", "trunci", "sitofp", "fptosi", "fp_to_fp")
_SPOKEN = {"elementwise_inline_asm": "inline assembly", "mulhiui": "`umulhi`, as random numbers do"}
# Libdevice's arithmetic that names the usual rounding, in single and double precision.
_TO_NEAREST = re.compile(r"(?:[fd](add|sub|mul|div|rcp|sqrt|rsqrt)|(fma)f?)_rn")

_Formula = Callable[..., Term]
# Libdevice's functions that are not torch's of the same name. Each takes the result's dtype first.
_LIBDEVICE: dict[str, _Formula] = {
    "fabs": lambda dtype, x: apply("abs", dtype, x),
    "rint": lambda dtype, x: apply("rint", dtype, x),
    "nearbyint": lambda dtype, x: apply("rint", dtype, x),
    "llrint": lambda dtype, x: apply("cast", dtype, apply("rint", x.dtype, x)),
    "round": lambda dtype, x: _away_from_zero(x),
    "powi": lambda dtype, x, n: apply("pow", dtype, x, apply("cast", dtype, n)),
    "fmax": lambda dtype, a, b: apply("fmax", dtype, a, b),
    "fmin": lambda dtype, a, b: apply("fmin", dtype, a, b),
    "fma": lambda dtype, a, b, c: apply("add", dtype, apply("mul", dtype, a, b), c),
    "fdivide": lambda dtype, a, b: apply("div", dtype, a, b),
    "rcp": lambda dtype, x: apply("div", dtype, constant(1, dtype), x),
    "exp10": lambda dtype, x: apply("pow", dtype, constant(10, dtype), x),
    "isnan": lambda dtype, x: apply("cast", dtype, test("ne", x, x)),
    "isinf": lambda dtype, x: apply("cast", dtype, test("eq", apply("abs", x.dtype, x), constant(math.inf, x.dtype))),
    "finite": lambda dtype, x: apply("cast", dtype, test("lt", apply("abs", x.dtype, x), constant(math.inf, x.dtype))),
}


def unsupported(instruction: Instruction) -> Refused:
    return Refused(f"uses {_SPOKEN.get(instruction.name, f'`{instruction.name}`')}")


def result_of(instruction: Instruction, operands: Sequence[Term]) -> Term:
    name, types = instruction.name, instruction.types
    source, dtype = (types[0].dtype, types[-1].dtype) if types else (torch.bool, torch.bool)
    if name == "constant":
        return _literal(instruction.keyword, dtype)
    if name in ("cmpi", "cmpf"):
        return _comparison(instruction.keyword, source, *operands)
    if name in _CASTS and instruction.attribute("rounding") != "rtz":
        return _converted(_signed(operands[0], source), source, dtype)
    if name in ("extui", "uitofp"):
        return apply("cast", dtype, _unsigned(operands[0], source))
    if name == "fptoui" and dtype.itemsize < 8:
        return apply("cast", dtype, apply("cast", torch.int64, operands[0]))
    if name == "fma":
        return _LIBDEVICE[name](dtype, *operands)
    if name == "clampf":
        high, low = ("maximum", "minimum") if instruction.attribute("propagateNan") == "all" else ("fmax", "fmin")
        return apply(low, dtype, apply(high, dtype, *operands[:2]), operands[2])
    if name == "extern_elementwise":
        return _from_libdevice(instruction.attribute("symbol") or "", dtype, operands)
    if name in _UNSIGNED and dtype is not torch.bool:
        return apply("cast", dtype, apply(_UNSIGNED[name], torch.int64, *(_unsigned(x, dtype) for x in operands)))
    if name == "divf" and (power := _power_in(operands[1])) is not None:
        return apply("over_one_plus", dtype, operands[0], power)
    if name in _QUICK and dtype is torch.float32 and not (name == "divf" and _has_plain_quotient(*operands)):
        return apply(_QUICK[name], dtype, *operands)
    if name in _RENAMED and (dtype is not torch.bool or name in ("andi", "ori", "xori")):
        return apply(_RENAMED[name], dtype, *operands)
    raise unsupported(instruction)


def _power_in(divisor: Term) -> Term | None:
    """The `exp(x)` of `1 + exp(x)`."""
    summands = arguments_of(divisor, "add")
    return summands[0] if summands and number_of(summands[1]) == 1 and arguments_of(summands[0], "quick_exp") else None


def _has_plain_quotient(dividend: Term, divisor: Term) -> bool:
    return number_of(dividend) is not None or number_of(divisor) is not None


def _literal(text: str, dtype: torch.dtype) -> Term:
    if text.startswith(("[", '"')):
        raise Refused("has a table of constants")
    if dtype is torch.bool:
        return constant(text == "true", dtype)
    if not dtype.is_floating_point:
        return constant(int(text, 0), dtype)
    if text.startswith("0x"):  # Infinities and NaNs are printed as their bits.
        return constant(torch.frombuffer(bytearray(struct.pack("<Q", int(text, 16))), dtype=dtype)[0].item(), dtype)
    return constant(float(text), dtype)


def _signed(term: Term, dtype: torch.dtype) -> Term:
    """A single bit that is set is -1."""
    return apply("select", torch.int8, term, affine(-1), affine(0)) if dtype is torch.bool else term


def _unsigned(term: Term, dtype: torch.dtype) -> Term:
    """The IR's integers have no sign, and the terms' have one."""
    if dtype is torch.bool:
        return term
    wide = apply("cast", torch.int64, term)
    if bounds(term)[0] >= 0:
        return wide
    if dtype is torch.int64:
        raise Refused("computes with unsigned integers of 64 bits")
    return apply("and", torch.int64, wide, affine(256**dtype.itemsize - 1))


def _converted(term: Term, source: torch.dtype, dtype: torch.dtype) -> Term:
    if dtype is torch.bool:
        return test("ne", apply("and", source, term, affine(1)), affine(0))
    if dtype.is_floating_point and dtype.itemsize == 1:
        # Triton saturates. Torch gives NaN or infinity.
        wide, limit = torch.promote_types(source, torch.float32), torch.finfo(dtype).max
        term = apply("saturate", wide, apply("cast", wide, term), constant(limit, wide))
    return apply("cast", dtype, term)


def _comparison(predicate: str, dtype: torch.dtype, a: Term, b: Term) -> Term:
    op = predicate[-2:]
    if dtype.is_floating_point:
        # Torch's `!=` holds for a NaN, and its other comparisons do not.
        if op not in COMPARISONS or (predicate[0] == "u") != (op == "ne"):
            raise Refused(f"uses the comparison `{predicate}`")
        return test(op, a, b)
    if op not in ("eq", "ne"):
        read = _unsigned if predicate[0] == "u" else _signed
        return test(
            op, *(apply("cast", torch.int64, read(x, dtype)) if dtype is torch.bool else read(x, dtype) for x in (a, b))
        )
    # A condition that went through an integer is still that condition.
    if (cast := arguments_of(a, "cast")) and cast[0].dtype is torch.bool and number_of(b) in (0, 1):
        return cast[0] if (op == "eq") == (number_of(b) == 1) else opposite(cast[0])
    return test(op, a, b)


def _away_from_zero(x: Term) -> Term:
    """C's `round`. Torch's takes a half to the even side."""
    dtype, whole = x.dtype, apply("trunc", x.dtype, x)
    fraction = apply("sub", dtype, x, whole)
    is_tie = test("eq", apply("abs", dtype, fraction), constant(0.5, dtype))
    return apply("select", dtype, is_tie, apply("add", dtype, x, fraction), apply("rint", dtype, x))


def _from_libdevice(symbol: str, dtype: torch.dtype, operands: Sequence[Term]) -> Term:
    stem = symbol.removeprefix("__nv_").removeprefix("fast_")
    if nearest := _TO_NEAREST.fullmatch(stem):
        stem = nearest[1] or nearest[2]
    for name in (stem, stem.removesuffix("f"), stem.removesuffix("d")) if symbol.startswith("__nv_") else ():
        if name in _LIBDEVICE:
            return _LIBDEVICE[name](dtype, *operands)
        if name in MATH or (nearest and name in POINTWISE):
            return apply(name, dtype, *operands)
    raise Refused(f"calls `{symbol}`")
