"""Places where Thunder's interpreter fails on a plain PyTorch program, or silently gives it another meaning."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

import thunder
import thunder.torch as ltorch
import torch
from thunder.core import jit_ext
from thunder.core.compile_data import get_compile_data
from thunder.core.interpreter import PseudoInst

from . import compilation, interpreter
from .proxies import TensorProxy, to_torch

if TYPE_CHECKING:
    from thunder.core.interpreter import WrappedValue


def _attention(
    query: TensorProxy,
    key: TensorProxy,
    value: TensorProxy,
    attn_mask: TensorProxy | None = None,
    *args: object,
    enable_gqa: bool = False,
    **kwargs: object,
) -> TensorProxy:
    """Thunder does not know `enable_gqa`, and its own formula gives NaN for a query that is masked from every key."""

    def repeated(x: TensorProxy) -> TensorProxy:
        *batch, heads, tokens, width = x.shape
        if (wanted := query.shape[-3]) % heads:
            raise ValueError(f"With enable_gqa, the query's {wanted} heads must be a multiple of the {heads} others.")
        if heads == wanted:
            return x
        spread = ltorch.expand(ltorch.unsqueeze(x, -3), (*batch, heads, wanted // heads, tokens, width))
        return ltorch.reshape(spread, (*batch, wanted, tokens, width))

    if enable_gqa:
        key, value = repeated(key), repeated(value)
    has_kernel = any(executor.name in ("sdpa", "cudnn") for executor in compilation.executors())
    if attn_mask is None or (has_kernel and to_torch(query.device).type == "cuda"):
        return ltorch.scaled_dot_product_attention(query, key, value, attn_mask, *args, **kwargs)
    is_boolean = to_torch(attn_mask.dtype) is torch.bool
    sees = ltorch.any_tensor(attn_mask if is_boolean else ltorch.ne(attn_mask, -math.inf), -1, True)
    attn_mask = ltorch.where(sees, attn_mask, True if is_boolean else 0.0)
    return ltorch.where(sees, ltorch.scaled_dot_product_attention(query, key, value, attn_mask, *args, **kwargs), 0.0)


def _set_attribute(obj: object, name: str, value: object) -> WrappedValue:
    """Thunder replays only the first attribute that is set on an object, and misses a `super().__setattr__`."""
    (wrapped, wrapped_name, new), _ = interpreter.wrapped_arguments()
    result = interpreter.without_lookaside(object.__setattr__)
    table = wrapped.attribute_wrappers.get("__dict__")
    # Of two changes to one attribute the later counts, so recording one twice does no harm.
    if changes := jit_ext.get_jit_ctx()._additional_outputs.get(table):
        changes.append((PseudoInst.STORE_SUBSCR, table, wrapped_name, new))
    if name in wrapped.attribute_wrappers and getattr(obj, "__dict__", {}).get(name, wrapped) is value:
        wrapped.attribute_wrappers[name] = new
        if table is not None:
            table.item_wrappers[name], table.key_wrappers[name] = new, wrapped_name
    return result


def _inference_mode() -> dict[Hashable, Callable[..., object]]:
    """Thunder traces through the block as if gradients were on."""
    before: list[bool] = []

    def enter(block: torch.inference_mode) -> None:
        before.append(compilation.is_grad_enabled())
        ltorch._set_grad_enabled_with_warning(not block.mode)

    def leave(*_: object) -> None:
        ltorch._set_grad_enabled_with_warning(before.pop())

    # Thunder's interpreter would make the object without its `mode`.
    made = lambda *args, **kwargs: torch.inference_mode(*args, **kwargs)
    return {torch.inference_mode: made, torch.inference_mode.__enter__: enter, torch.inference_mode.__exit__: leave}


def apply() -> None:
    """At the start of a trace: make these repairs in it."""
    lookasides: dict[Hashable, Callable[..., object]] = {
        torch.nn.functional.scaled_dot_product_attention: interpreter.lookaside(_attention)
    }
    lookasides |= _inference_mode()
    lookasides[object.__setattr__] = _set_attribute
    # Thunder's own dtypes equal none of torch's, so `x.dtype == torch.float32` would be False.
    lookasides[TensorProxy.dtype.fget] = lambda tensor: to_torch(tensor.dtype)
    interpreter.add_lookasides(lookasides)
    # Thunder pushes each call's autocast state, and never pops it.
    stack = get_compile_data().autocast_stack.stack
    while len(stack) > thunder._get_cache_info()["is_autocast_enabled"]:
        stack.popleft()
