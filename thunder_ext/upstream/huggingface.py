"""What a Hugging Face model needs to be traced. This imports nothing of `transformers`."""

from __future__ import annotations

import copy
import functools
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from typing import Any

import torch
from thunder.core import jit_ext, prims
from thunder.core.compile_data import get_compile_data
from thunder.core.interpreter import WrappedValue, unwrap
from thunder.core.trace import get_tracectx, tracectx

from . import interpreter, steps, traces
from .proxies import NumberProxy, Proxy, TensorProxy, opaque_value, to_torch

CAPTURING = "transformers.utils.output_capturing"
MASKING = "transformers.masking_utils"
CACHES = "transformers.cache_utils"
HUB_KERNELS = "kernels._internals.layer.layer"
# These see no tensor, and run as they are. The first changes the modules for good, and Thunder fails on the second.
UNTRACED = ((CAPTURING, "maybe_install_capturing_hooks"), (CACHES, "get_layer_types_and_kwargs"))
MASK_MAKER = re.compile(r"create_\w*(causal|bidirectional)\w*_mask")


def _names(module: str) -> dict[str, Any]:
    return vars(sys.modules[module]) if module in sys.modules else {}


def apply() -> None:
    """At the start of a trace: prepare it for the parts of `transformers` that are imported."""
    masking = _names(MASKING)
    lookasides: dict[Any, Callable[..., Any]] = {}
    for module in (CAPTURING, HUB_KERNELS):
        if variable := _names(module).get("CompileableContextVar"):
            lookasides |= _kept_in_the_trace(variable)
    for module, name in UNTRACED:
        if function := _names(module).get(name):
            lookasides[function] = function
    if find := masking.get("find_packed_sequence_indices"):
        lookasides[find] = lambda position_ids: (
            None if _counts_up(position_ids) else interpreter.without_lookaside(find)
        )
    if can_skip := masking.get("_ignore_causal_mask_sdpa"):
        lookasides[can_skip] = functools.partial(_as_in_eager, can_skip)
    for name, maker in masking.items():
        if MASK_MAKER.fullmatch(name):
            lookasides[maker] = functools.partial(_outside_nvfuser, maker)
    # Gradient checkpointing adds this hook for the sake of torch's autograd, and Thunder has no `requires_grad_`.
    lookasides |= {hook: lambda *_: None for hook in _hooks("make_inputs_require_grads")}
    interpreter.add_lookasides(lookasides)


def _hooks(name: str) -> Iterator[Any]:
    fn = get_compile_data().fn
    for module in fn.modules() if isinstance(fn, torch.nn.Module) else ():
        yield from (hook for hook in module._forward_hooks.values() if getattr(hook, "__name__", None) == name)


def _kept_in_the_trace(variable: Any) -> dict[Any, Callable[..., Any]]:
    """While compiling, the variable stores a dict on a global object, and Thunder cannot replay that."""
    stacks: dict[int, list[WrappedValue]] = {}

    def push(self: Any, value: Any) -> None:
        stacks.setdefault(id(self), []).append(interpreter.wrapped_arguments()[0][1])

    def pop(self: Any, token: Any) -> None:
        stacks[id(self)].pop()

    def get(self: Any) -> Any:
        return stacks[id(self)][-1] if stacks.get(id(self)) else interpreter.without_lookaside(variable.get)

    return {variable.set: push, variable.reset: pop, variable.get: get}


def _counts_up(positions: TensorProxy) -> bool:
    """Whether each row is `arange(n)` plus a constant, as when the caller gives none. Eager sees that in the data."""
    makers = {p.name: line for scope in get_tracectx().scopes for line in scope or () for p in line.flat_proxy_outs}
    length = positions.shape[-1]
    while (line := makers.get(positions.name)) is not None and positions.shape[-1] == length:
        if line.sym is traces.ltorch.arange:
            return all(leaf.kwargs["step"] == 1 for leaf in traces.primitives(line) if leaf.sym is prims.iota)
        keeps_steps = line.sym in (traces.ltorch.add, traces.ltorch.unsqueeze, traces.ltorch.expand)
        if not keeps_steps or len(inputs := traces.tensor_inputs(line)) != 1 or line.kwargs.get("alpha", 1) != 1:
            return False
        (positions,) = inputs
    return False


def _as_in_eager(can_skip: Callable[..., bool], *args: Any, **kwargs: Any) -> Any:
    """With no tensor to look at, the answer holds for every call. Without a mask, attention has its fastest kernel."""
    if any(isinstance(value, Proxy) for value in (*args, *kwargs.values())):
        return interpreter.without_lookaside(can_skip)
    return can_skip(*args, **kwargs)


def _outside_nvfuser(maker: Any, *_: Any, **__: Any) -> Any:
    """Build the attention mask in one line that torch runs. nvFuser fails on the mask of packed sequences."""
    scope, start = get_tracectx().peek_scope(), traces.line_count()
    result = interpreter.without_lookaside(maker)
    mask, lines = unwrap(result), scope[start:]
    made = {proxy.name for line in lines for proxy in line.flat_proxy_outs}
    if not isinstance(mask, TensorProxy) or mask.name not in made:
        return result
    if any(traces.is_copy(leaf) or steps.step_of(leaf) for line in lines for leaf in traces.primitives(line)):
        return result
    given = traces.unique([proxy for line in lines for proxy in line.flat_proxy_args if proxy.name not in made])
    run = traces.unfused(lines, given, [mask])
    del scope[start:]
    traces.locate(lines[-1])
    interpreter.reserve_name("make_attention_mask")
    return steps.Opaque("make_attention_mask", lambda *values: run(*values)[0], mask).emit(*given)


def return_new_caches(result: WrappedValue) -> None:
    """At the end of a trace: have the epilogue build a result with a new key-value cache in it, as Thunder cannot."""
    kind = _names(CACHES).get("Cache")
    if kind is None or not any(isinstance(part, kind) for part in _parts(result.value, kind)):
        return
    call = interpreter.locals_of_caller(jit_ext.thunder_general_jit.__code__)
    parts = [*_parts(result.value, kind)]
    given = {id(part) for part in _parts([call["args"], call["kwargs"]], kind) if isinstance(part, kind)}
    if any(id(part) in given for part in parts):
        return
    proxies = list({id(part): part for part in parts if isinstance(part, (TensorProxy, NumberProxy))}.values())
    constants = {id(part): to_torch(part) for part in parts if to_torch(part) is not part}
    template = result.value

    def build(*values: Any) -> Any:
        return copy.deepcopy(template, constants | dict(zip(map(id, proxies), values)))

    result.anyproxy = opaque_value()
    with tracectx(epilogue := call["epilogue_trace"]):
        epilogue.add_name(result.anyproxy.name)
        epilogue.add_bound_symbol(steps.Opaque("build_result", build).bind(*proxies, output=result.anyproxy))


def _parts(value: Any, cache: type) -> Iterator[Any]:
    """The value and all that it holds, looking into containers, dataclasses, caches and their layers."""
    yield value
    if isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _parts(item, cache)
    elif isinstance(value, (cache, _names(CACHES).get("CacheLayerMixin", cache))) or is_dataclass(type(value)):
        yield from _parts(getattr(value, "__dict__", {}), cache)
