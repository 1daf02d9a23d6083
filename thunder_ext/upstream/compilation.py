"""One jitted function's settings and state, and how thunder_ext joins its compilation."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CellType
from typing import TYPE_CHECKING, Any

import thunder
import torch
from thunder.core import interpreter as bytecode
from thunder.core import jit_ext, prims
from thunder.core.compile_data import get_compile_data, get_compile_option, using_symbolic_values
from thunder.core.trace import TraceCtx
from thunder.core.transform_common import Transform
from thunder.extend import OperatorExecutor
from thunder.torch import autocast_enter, autocast_exit

from .fakes import active_autocast
from .interpreter import locals_of_caller
from .proxies import NumberProxy, Proxy, TensorProxy, to_torch
from .threads import keep_modes_apart

if TYPE_CHECKING:
    from thunder.common import CompileData
    from thunder.extend import Executor


__all__ = ["Transform", "using_symbolic_values"]


@dataclass
class Tracing:
    """What only the interpreter knows, kept for the passes that follow it."""

    args: tuple[object, ...]
    kwargs: dict[str, object]
    _wrapped: set[bytecode.WrappedValue]

    def real_inputs(self, trace: TraceCtx) -> dict[str, torch.Tensor]:
        """The tensors behind the trace's inputs, by proxy name."""
        by_origin = {id(w.value.history): w.original_value for w in self._wrapped if isinstance(w.value, TensorProxy)}
        found = {p.name: by_origin.get(id(p.history)) for p in trace.args if isinstance(p, TensorProxy)}
        return {name: tensor for name, tensor in found.items() if tensor is not None}


def join(transform: Transform) -> Tracing:
    """While interpreting: make `transform` the first transform of this one jitted function."""
    data = get_compile_data()
    keep_modes_apart(data)
    if transform not in data.transforms:
        # A new list, because the old one is the caller's and may serve other functions.
        data.transforms = [transform, *data.transforms]
        cell_of(data.apply_transforms_and_build_cache_entry, "transforms").cell_contents = data.transforms
    call = locals_of_caller(jit_ext.thunder_general_jit.__code__)
    return Tracing(call["args"], call["kwargs"], bytecode.get_interpreterruntimectx()._proxied_values)


def empty_executor(name: str) -> OperatorExecutor:
    return OperatorExecutor(name)


def cell_of(fn: Any, name: str) -> CellType:
    return fn.__closure__[fn.__code__.co_freevars.index(name)]


def lookup_of(data: CompileData) -> Callable[..., object]:
    """The function that finds or makes a jitted function's trace. Its closure holds the phases of that."""
    lookup = data._get_computation_and_inputs
    while "acquire_initial_trace" not in lookup.__code__.co_freevars:
        inner = [name for name in ("get_computation_and_inputs_fn", "fn") if name in lookup.__code__.co_freevars]
        lookup = getattr(lookup, "__wrapped__", None) or cell_of(lookup, inner[0]).cell_contents
    return lookup


def around_compilation(
    jitted: Callable[..., object], context: Callable[[], contextlib.AbstractContextManager[object]]
) -> None:
    """Enter `context()` whenever Thunder traces or compiles `jitted`, at no cost to the calls that do neither."""
    lookup = lookup_of(thunder.compile_data(jitted))
    for name in ("acquire_initial_trace", "apply_transforms_and_build_cache_entry"):
        cell = cell_of(lookup, name)

        def within(*args: object, phase: Callable[..., object] = cell.cell_contents) -> object:
            with context():
                return phase(*args)

        cell.cell_contents = within


@functools.cache
def let_recipe_do_without_nvfuser() -> None:
    """From now on, a recipe with our plugin does not ask for nvFuser where Thunder has none, as on a CPU."""
    from thunder.recipes import BaseRecipe

    stock = BaseRecipe.setup_executors

    @functools.wraps(stock)
    def setup_executors(recipe: BaseRecipe) -> list[Executor]:
        ahead = locals_of_caller(thunder.Recipe.apply.__code__).get("executors", ())
        is_ours = any(getattr(executor, "name", None) == "thunder_ext.Plugin" for executor in ahead)
        if is_ours and isinstance(recipe.executor_names, list) and thunder.get_executor("nvfuser") is None:
            # The recipe is the caller's.
            recipe = copy.copy(recipe)
            recipe.executor_names = [name for name in recipe.executor_names if name != "nvfuser"]
        return stock(recipe)

    BaseRecipe.setup_executors = setup_executors


def trace_before_alias_updates() -> TraceCtx:
    """Inside the first transform: the user's program, before Thunder's own treatment of in-place writes."""
    # `last_traces` holds the same list, unless another thread has called the function since.
    running = get_compile_data().apply_transforms_and_build_cache_entry
    return locals_of_caller(running.__code__)["computation_traces"][2]


def executors() -> tuple[Executor, ...]:
    data = get_compile_data()
    return () if data is None else tuple(data.executors_list)


def set_executors(replacements: Sequence[Executor]) -> None:
    get_compile_data().executors_list = tuple(replacements)


def option(name: str, description: str) -> Any:
    return get_compile_option(name, description)


def is_grad_enabled() -> bool:
    return bool(get_compile_data().is_grad_enabled)


def builds_backward() -> bool:
    return not get_compile_data().disable_torch_autograd_support


def autocast_dtypes() -> dict[str, torch.dtype]:
    """While interpreting: the device types under autocast at this point of the program."""
    ambient = active_autocast()
    if get_compile_data().autocast_stack.is_empty():
        return ambient
    # Thunder's stack keeps entries from earlier calls, so the open blocks are read from the trace.
    blocks = []
    for scope in jit_ext.get_jit_ctx().computation_trace.scopes:
        for bsym in scope or ():
            if bsym.sym is autocast_enter:
                blocks.append(bsym.args)
            elif bsym.sym is autocast_exit and blocks:
                blocks.pop()
    for device, dtype, enabled, *_ in blocks:
        device = torch.device(device).type
        ambient.pop(device, None)
        if enabled:
            ambient[device] = to_torch(dtype) or torch.get_autocast_dtype(device)
    return ambient


def call_proxies(prologue: TraceCtx) -> tuple[Proxy, Proxy]:
    """The prologue's `args` and `kwargs`."""
    args, kwargs = (b.output for b in prologue.bound_symbols if b.sym is prims.unpack_trivial)
    return args, kwargs


def fetched_values(prologue: TraceCtx) -> list[Proxy]:
    """Every tensor and number that the prologue fetches and checks."""
    checks = (prims.check_tensor_shape_and_metadata, prims.check_instance)
    flat = [sub for b in prologue.bound_symbols for sub in (b, *b.subsymbols)]
    found = [b.args[0] for b in flat if b.sym in checks]
    return [proxy for proxy in found if isinstance(proxy, (TensorProxy, NumberProxy, str))]


def is_jitted(fn: object) -> bool:
    return thunder.compile_data(fn) is not None


def last_traces(jitted: object) -> tuple[list[TraceCtx], list[TraceCtx]] | None:
    """The forward and backward traces of the last call, or None before the first."""
    stats = thunder.compile_stats(jitted)
    if not stats.last_traces:
        return None
    # On a cache hit Thunder updates `last_traces`, but not `last_backward_traces`.
    for entry in stats.interpreter_cache:
        if entry.computation_traces is stats.last_traces:
            return entry.computation_traces, entry.backward_traces
    return stats.last_traces, stats.last_backward_traces
