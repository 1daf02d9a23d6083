"""Running plain PyTorch as if each step rounded another way, to see how much of a result is rounding."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from ..upstream.library import OpOverload
from ..upstream.modes import DispatchMode
from ..upstream.proxies import map_leaves
from .judging import Outcome

# These pick or move values, and round nothing.
_EXACT = frozenset(
    """_to_copy _unsafe_view abs amax amin arange cat ceil clamp clamp_max clamp_min clone constant_pad_nd copy empty
    empty_like flip floor full full_like gather index index_select masked_fill max maximum min minimum neg relu round
    scalar_tensor scatter sign stack triu trunc where""".split()  # noqa: SIM905
)
# These round their partial sums, which may be far larger than their result.
_SUMS = frozenset({"sum", "mean", "cumsum", "var", "var_mean", "mm", "bmm", "addmm"})
_AMPLITUDES = {torch.bfloat16: 2**-8, torch.float16: 2**-11, torch.float32: 2**-20, torch.float64: 2**-49}
_FREQUENCIES = (7919.0, 4999.0, 12289.0)
# Every float holds the whole numbers up to this one.
_WHOLE = 256


def jittered(run: Callable[[], Outcome], precision: torch.dtype = torch.float64) -> Iterator[tuple[Outcome, Outcome]]:
    """Pairs of outcomes of `run`. Each step rounds to its own dtype, or to `precision` if that is coarser."""
    plain = run()
    for frequency in _FREQUENCIES:
        # One of two opposite nudges tips each tie.
        for sign in (1, -1):
            with _Nudging(sign * frequency, precision):
                nudged = run()
            yield plain, nudged


class _Nudging(DispatchMode):
    def __init__(self, frequency: float, precision: torch.dtype) -> None:
        super().__init__()
        self._frequency, self._least = frequency, _AMPLITUDES[precision]

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        name = func.overloadpacket.__name__
        if func.is_view or name in _EXACT or name.endswith("_"):
            return func(*args, **kwargs or {})
        return map_leaves(
            self._nudged, func(*map_leaves(self._nudged, args) if name in _SUMS else args, **kwargs or {})
        )

    def _nudged(self, value: object) -> object:
        if not isinstance(value, torch.Tensor) or value.dtype not in _AMPLITUDES:
            return value
        wide = value.to(torch.promote_types(value.dtype, torch.float32))
        # Like a rounding, it is a function of the value, so that equals stay equal.
        shift = (wide.frexp().mantissa * self._frequency).sin() * max(_AMPLITUDES[value.dtype], self._least)
        is_kept = ~wide.isfinite() | ((wide == wide.round()) & (wide.abs() <= _WHOLE))
        return torch.where(is_kept, wide, wide + wide * shift).to(value.dtype)
