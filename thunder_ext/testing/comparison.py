"""Judging a fused result, which rounds less often than the original and so need not equal it."""

from __future__ import annotations

import torch

from ..upstream.proxies import TensorSpec

_TIES = (
    ". Each is one step off, as when a tie is rounded from `x / scale` on one side and `x * (1 / scale)` on the other. "
    "The quantizing families multiply, as does a fused division by a Python number. For equal bits, give a reference "
    "that scales as the kernel does, and check on a GPU"
)


def is_plausible(exact: torch.Tensor, original: torch.Tensor) -> bool:
    """Whether a float64 run computed the same thing. A kernel may misread that dtype without complaint."""
    if exact.shape != original.shape:
        return False
    a, b = exact.double(), original.double()
    both = a.isfinite() & b.isfinite()
    return bool((a - b)[both].norm() <= 0.1 * b[both].norm() + _tiny(original.dtype) * both.sum() ** 0.5)


def _tiny(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).smallest_normal if dtype.is_floating_point else 1.0


def difference(
    fused: torch.Tensor, original: torch.Tensor, exact: torch.Tensor | None, precision: torch.dtype | None = None
) -> str | None:
    """Say how `fused` is wrong, or return None. `precision` is the coarsest dtype that the computation rounds to."""
    if fused.shape != original.shape or fused.dtype != original.dtype:
        return f"is {TensorSpec.of(fused)}, and the original's is {TensorSpec.of(original)}"
    if fused.numel() == 0:
        return None
    if fused.is_complex():
        exact = None if exact is None else torch.view_as_real(exact)
        return difference(torch.view_as_real(fused), torch.view_as_real(original), exact, precision)
    if fused.is_floating_point():
        got, theirs = fused.double(), original.double()
        best = theirs if exact is None else exact.double()
    else:
        got, theirs, best = fused, original, original if exact is None else exact
    rounded = best.to(fused.dtype).to(got.dtype)
    good = _same(got, theirs) | _same(got, rounded)
    # Integers and fp8 are too coarse for a tolerance: they have to be one of the two results.
    if fused.is_floating_point() and fused.element_size() > 1:
        good |= (got - best).abs() <= _allowance(theirs, best, fused.dtype, precision, exact is not None)
    if good.all():
        return None
    errors = (got.double() - best.double()).abs().nan_to_num(nan=torch.inf).masked_fill(good, -1)
    worst = tuple(int(i) for i in torch.unravel_index(errors.argmax(), errors.shape))
    against = "" if exact is None else f", and in float64 it is {best[worst].item():.8g}"
    return (
        f"differs at {int((~good).sum())} of {good.numel()} elements; at {list(worst)} it is {got[worst].item():.8g}, "
        f"the original gives {theirs[worst].item():.8g}{against}"
    ) + _TIES * _are_few_and_one_step_off(fused, original, ~good)


def _are_few_and_one_step_off(fused: torch.Tensor, original: torch.Tensor, bad: torch.Tensor) -> bool:
    if fused.element_size() > 1 or fused.dtype is torch.bool or 100 * bad.sum() > bad.numel():
        return False
    # Neighbouring fp8 values have neighbouring bits.
    ours, theirs = (t.view(torch.uint8) if t.is_floating_point() else t for t in (fused, original))
    return bool(((ours.int() - theirs.int())[bad].abs() == 1).all())


def _same(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a == b) | (a.isnan() & b.isnan())


def _allowance(
    theirs: torch.Tensor, best: torch.Tensor, dtype: torch.dtype, precision: torch.dtype | None, has_exact: bool
) -> torch.Tensor:
    """A few roundings of the element and of its row's typical size, plus twice the original's worst error there."""

    def finite(tensor: torch.Tensor) -> torch.Tensor:
        return torch.atleast_1d(tensor.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0).abs())

    # Sums taken in another order, and the GPU's own exp and tanh, cost more roundings than a cast does.
    relative = max(torch.finfo(d).eps * (1 if d.itemsize == 2 else 16) for d in (dtype, precision or dtype))
    if not has_exact:
        relative *= 4
    size = finite(best)
    typical = size.square().mean(-1, keepdim=True).sqrt()
    own_error = finite(theirs - best).amax(-1, keepdim=True)
    smallest_step = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
    return (relative * (size + typical) + 2 * own_error + smallest_step).reshape(best.shape)
