"""The one comparator. Each element is judged by its own size and its row's, so that one bad row shows among many."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch

from ..upstream.proxies import TensorSpec

# Tensors by the name that a message gives them.
Outcome = Mapping[str, torch.Tensor]
# Pairs of outcomes that differ by rounding alone.
Roundings = Callable[[], Iterable[tuple[Outcome, Outcome]]]

# Sums in another order, and the GPU's own `exp`, cost float32 more roundings than a cast does.
_TOLERANCES = {torch.bfloat16: 2**-8, torch.float16: 2**-11, torch.float32: 1e-5, torch.float64: 1e-13}
# Among millions of elements, rounding alone takes a few this many times as far as it takes the average one.
_OUTLIER = 5
# How many times its own noise, and the worst in its row, an element may be off.
_OWN_NOISE, _ROW_NOISE = 12, 4
_SHORTEST_ROW, _BLOCK = 64, 2**24
_SMALL = 2**18


def is_small(tensor: torch.Tensor) -> bool:
    """Whether the CPU is done with it sooner than the GPU has loaded the kernels for the same work."""
    return tensor.numel() <= _SMALL


def has_same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    as_integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    a, b = (x.view(as_integers[x.element_size()]) for x in map(_real, (one, other)))
    return torch.equal(a, b)


def coarsest(dtypes: Iterable[torch.dtype | None]) -> torch.dtype:
    """Of the floats that a computation rounds to along the way. Integers and fp8 are only ever its results."""
    real = {dtype.to_real() for dtype in dtypes if dtype is not None}
    return next((dtype for dtype in _TOLERANCES if dtype in real), torch.float32)


def numbered(results: Iterable[torch.Tensor]) -> Outcome:
    return {f"result {number}": result for number, result in enumerate(results)}


def tolerance_of(precision: torch.dtype) -> float:
    return _TOLERANCES[precision]


def difference(
    got: Outcome, expected: Outcome, tolerance: float, roundings: Roundings | None = None, *, for_all: bool = False
) -> str | None:
    """Say where `got` first strays, or return None.

    Where the tolerance does not do, `roundings` shows how far rounding moves each element: far, where terms cancel or
    at a quantizer's tie. The tolerance holds for integers and fp8 only `for_all`.
    """
    doubtful = {}
    for name, theirs in expected.items():
        ours = got[name]
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return f"{name} is {TensorSpec.of(ours)}, where {TensorSpec.of(theirs)} is expected"
        is_fine = for_all or theirs.dtype.to_real() in _TOLERANCES
        comparison = _Comparison(_real(ours), _real(theirs), tolerance * is_fine, is_alone=roundings is None)
        if (problem := comparison.problem()) is not None:
            if roundings is None:
                return f"{name} {problem}"
            doubtful[name] = comparison
    noises = _noises(roundings(), doubtful) if roundings is not None and doubtful else {}
    for name, comparison in doubtful.items():
        if (problem := comparison.problem(noises.get(name))) is not None:
            return f"{name} {problem}"
    return None


def _real(tensor: torch.Tensor) -> torch.Tensor:
    real = torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor.detach()
    return real.cpu() if is_small(real) else real


def _distance(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Zero between equals and between two NaNs, and infinite between a NaN and a number."""
    wide = torch.float64 if torch.float64 in (a.dtype, b.dtype) or not a.is_floating_point() else torch.float32
    if not (a.is_floating_point() or b.is_floating_point()):
        # Two large integers may be one float.
        return torch.where(a == b, 0, (a.to(wide) - b.to(wide)).abs().clamp(min=1))
    a, b = a.to(wide), b.to(wide)
    return torch.where((a == b) | (a.isnan() & b.isnan()), 0, (a - b).abs().nan_to_num(math.inf, math.inf))


def _noises(pairs: Iterable[tuple[Outcome, Outcome]], names: Iterable[str]) -> dict[str, torch.Tensor]:
    noises: dict[str, torch.Tensor] = {}
    for one, other in pairs:
        for name in (name for name in names if name in one and name in other):
            distance = _distance(_real(one[name]), _real(other[name]))
            noises[name] = torch.maximum(noises[name], distance) if name in noises else distance
    return noises


@dataclass(frozen=True)
class _Comparison:
    got: torch.Tensor
    expected: torch.Tensor
    tolerance: float
    # There will be no noise to excuse a row that is small because its terms cancel.
    is_alone: bool

    def problem(self, noise: torch.Tensor | None = None) -> str | None:
        if not (count := self.expected.numel()):
            return None
        squares = total = total_noise = worst = 0.0
        strays = beyond = place = 0
        for start, (got, expected, *noises) in _blocks(self.got, self.expected, noise):
            distance = _distance(got, expected)
            if not distance.any():
                continue
            scale, allowed = self._scale(expected, distance.dtype), torch.zeros_like(distance)
            errors = (distance - _smallest_step(expected.dtype)).clamp(min=0) / scale
            for own in noises:
                # Rounding may take a value over the largest, or under the root's zero.
                errors, own = errors.masked_fill(own.isinf(), 0), (own / scale).nan_to_num(0, 0)
                allowed = _OWN_NOISE * own + _ROW_NOISE * own.amax(-1, keepdim=True)
                total_noise += own.sum().item()
            squares, total = squares + errors.square().sum().item(), total + errors.sum().item()
            excess = (errors - allowed).flatten()
            strays += int((excess > _OUTLIER * self.tolerance).sum())
            beyond += int((errors > self.tolerance).sum())
            if (highest := (errors.flatten() if not strays else excess).max(0)).values.item() > worst:
                worst, place = highest.values.item(), start + int(highest.indices)
        # The noise of few elements is a poor estimate.
        is_like_noise = total <= count * self.tolerance / 2 + total_noise * (1 + _OWN_NOISE / math.sqrt(count))
        if not strays and (math.sqrt(squares / count) <= self.tolerance or is_like_noise):
            return None
        index = tuple(int(n) for n in torch.unravel_index(torch.tensor(place, device="cpu"), self.expected.shape))
        return (
            f"differs at {beyond} of {count} elements; at {list(index)} it is {self.got[index].item():.8g}, "
            f"where {self.expected[index].item():.8g} is expected"
        )

    def _scale(self, expected: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Each element's size, plus the median in its row."""
        size = expected.to(dtype).abs().nan_to_num(0, 0)
        if not (expected.is_floating_point() or self.tolerance):
            return torch.ones_like(size)
        # Logits that are masked with -1e9 would excuse any error.
        ordinary = size.masked_fill((size == 0) | (size == size.max()), math.nan)
        typical = ordinary.nanmedian(-1, keepdim=True).values.nan_to_num()
        if self.is_alone:
            typical = torch.maximum(typical, ordinary.nanmedian().nan_to_num())
        return (size + typical).clamp(min=torch.finfo(dtype).smallest_normal, max=torch.finfo(dtype).max)


def _smallest_step(dtype: torch.dtype) -> float:
    """A GPU may flush what is smaller than float32's normal numbers."""
    if dtype not in _TOLERANCES:
        return 0.0
    info = torch.finfo(dtype)
    return info.smallest_normal * (info.eps if dtype is torch.float16 else 1)


def _blocks(*tensors: torch.Tensor | None) -> Iterator[tuple[int, list[torch.Tensor]]]:
    """Matrices of whole rows, each with the position of its first element. They bound the memory that is used."""
    given = [tensor for tensor in tensors if tensor is not None]
    width = 1
    for size in reversed(given[0].shape):
        width *= size if width < _SHORTEST_ROW else 1
    flat, step = [tensor.reshape(-1) for tensor in given], _BLOCK // width * width or _BLOCK
    for start in range(0, given[0].numel(), step):
        yield start, [x[start : start + step].view((-1, width) if width <= _BLOCK else (1, -1)) for x in flat]
