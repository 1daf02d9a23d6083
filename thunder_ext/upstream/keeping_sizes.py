"""The places where Thunder would read a size that varies for no need. Nothing changes for a trace that has none."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import thunder.clang as clang
from thunder.core import dtypes, prims, transforms, utils
from thunder.core.proxies import TensorProxy

from .proxies import varies
from .sizes import Size

if TYPE_CHECKING:
    from thunder.core.devices import Device


class _Numel:
    def __get__(self, tensor: TensorProxy, owner: type) -> Size:
        if type(getattr(tensor, "_numel", None)) is not Size:
            # Thunder's `__getattr__` then answers.
            raise AttributeError("numel")
        return tensor._numel


def _arange(*, start: int, step: int, stop: int, device: Device, dtype: dtypes.dtype | None = None) -> TensorProxy:
    """Thunder finds the length in floating point."""
    length = stop - start if step == 1 else -((start - stop) // step)
    counted = prims.iota(length, start=start, step=step, device=device, dtype=dtypes.int64)
    return clang.maybe_convert_to_dtype(counted, dtype or dtypes.int64)


def _slice_with_gradient(
    whole: TensorProxy, starts: Sequence[int], ends: Sequence[int], strides: Sequence[int] | None = None
) -> TensorProxy:
    """Thunder finds the padding with NumPy."""
    part = prims.slice_prim(whole, starts, ends, strides)
    if 0 in part.shape:
        raise NotImplementedError("the slice is empty")
    steps = strides or [1] * whole.ndim
    reached = [start + (size - 1) * step + 1 for start, size, step in zip(starts, part.shape, steps)]
    padding = [(start, size - end, step - 1) for start, size, end, step in zip(starts, whole.shape, reached, steps)]
    grad = prims.get_grad(part)
    prims.put_grad(whole, prims.pad(grad, utils.const_as(0, grad.dtype), tuple(padding)))
    return part


def _if_sizes_vary(ours: Callable[..., TensorProxy], stock: Callable[..., TensorProxy]) -> Callable[..., TensorProxy]:
    @functools.wraps(stock)
    def choose(*args: object, **kwargs: object) -> TensorProxy:
        given = [*args, *kwargs.values()]
        is_ours = varies(given) and not any(isinstance(value, float) for value in given)
        return (ours if is_ours else stock)(*args, **kwargs)

    return choose


@functools.cache
def install() -> None:
    TensorProxy.numel = _Numel()
    utils.same_shape = lambda a, b: len(a) == len(b) and tuple(a) == tuple(b)
    clang.arange = _if_sizes_vary(_arange, clang.arange)
    stock = transforms._grad_fn_map[prims.PrimIDs.SLICE]
    transforms.register_grad(prims.PrimIDs.SLICE, _if_sizes_vary(_slice_with_gradient, stock))
