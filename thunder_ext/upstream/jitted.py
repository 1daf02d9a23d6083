"""Taking a function of `thunder.jit` over from Thunder's interpreter.

`thunder.jit` has no hook ahead of its interpreter. So two functions of Thunder's are wrapped, from the first
registration or `Plugin` on. The wrappers change nothing for a function that is not ours.
"""

from __future__ import annotations

import copy
import functools
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import thunder
import torch
from thunder.common import CompileData, CompileStats
from thunder.core.compile_data import get_compile_data
from thunder.core.module import ThunderModule
from thunder.core.options import CACHE_OPTIONS
from thunder.core.transform_common import Transform
from thunder.transforms.cudagraph import CUDAGraphTransform
from thunder.transforms.prune_prologue_checks import PrunePrologueChecks

from ..errors import UnsupportedCallError
from .compilation import cell_of, lookup_of

if TYPE_CHECKING:
    from thunder.core.trace import TraceCtx
    from thunder.extend import Executor


_GIVEN = "_thunder_ext_given"


@dataclass(frozen=True)
class Request:
    """What was given to `thunder.jit`."""

    fn: Callable[..., object]
    executors: Sequence[Executor]
    transforms: Sequence[Transform]
    options: dict[str, object]
    is_symbolic: bool
    has_autograd: bool

    @property
    def needs_interpreter(self) -> bool:
        """Thunder's DDP, FSDP and quantizers rewrite its prologue, and an executor's lookasides are its alone."""
        has_lookasides = any(getattr(ex, "inner", ex)._lookasides for ex in self.executors)
        return has_lookasides or any(
            type(t).transform_module is not Transform.transform_module for t in self.transforms
        )

    @property
    def trace_transforms(self) -> list[Transform]:
        """Those that apply to each trace. Dynamo's guards stand in for the prologue."""
        return [t for t in self.transforms if not isinstance(t, (CUDAGraphTransform, PrunePrologueChecks))]

    @property
    def graph_transforms(self) -> list[CUDAGraphTransform]:
        return [t for t in self.transforms if isinstance(t, CUDAGraphTransform)]


def is_stock_graph_transform(transform: Transform) -> bool:
    return type(transform) is CUDAGraphTransform


def request_of(data: CompileData) -> Request:
    return Request(
        data.fn,
        # The first is Thunder's own, for this one function.
        data.executors_list[1:],
        data.transforms,
        data.compile_options,
        data.cache_option is CACHE_OPTIONS.SYMBOLIC_VALUES,
        not data.disable_torch_autograd_support,
    )


def request_for(fn: object, **keywords: object) -> Request:
    """What `thunder.jit(fn, **keywords)` would ask for."""
    return request_of(thunder.compile_data(thunder.jit(lambda: fn, **keywords)))


def request_of_thunderfx(backend: Any) -> Request | None:
    """What ThunderFX would ask for, for each graph. None for any other backend of `torch.compile`."""
    if type(backend) is not getattr(sys.modules.get("thunder.dynamo.compiler"), "ThunderCompiler", None):
        return None
    return request_for(None, **{k: v for k, v in backend.thunder_options.items() if not k.startswith("thunderfx_")})


def drop_transforms(unwanted: Sequence[Transform]) -> None:
    """While compiling."""
    data = get_compile_data()
    data.transforms = [transform for transform in data.transforms if transform not in unwanted]
    cell_of(data.apply_transforms_and_build_cache_entry, "transforms").cell_contents = data.transforms


class Statistics(Protocol):
    """What Thunder's `cache_hits`, `last_traces` and the like are answered from."""

    calls: int
    misses: int

    def last_traces(self) -> tuple[list[TraceCtx], list[TraceCtx]] | tuple[None, None]: ...


@dataclass(frozen=True)
class Takeover:
    """What runs the function from now on, and the result of the call that is under way."""

    run: Callable[..., object]
    backend: Statistics
    result: Callable[[], object]


# From the request, the call's arguments, and what interprets it: the interpreter's result, or a Takeover.
Decider = Callable[[Request, tuple[object, ...], dict[str, object], Callable[[], object]], object]


@functools.cache
def ask_before_interpreting(decide: Decider) -> None:
    stock = thunder.thunder_general_jit

    @functools.wraps(stock)
    def general_jit(
        fn: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object], /, **options: object
    ) -> object:
        data = get_compile_data()
        answer = decide(request_of(data), args, kwargs, lambda: stock(fn, args, kwargs, **options))
        return _taken_over(data, answer) if isinstance(answer, Takeover) else answer

    thunder.thunder_general_jit = general_jit
    ThunderModule.__init__ = _noting_what_it_was_given(ThunderModule.__init__)


def _entry(run: Callable[..., object]) -> thunder.CacheEntry:
    def compute(args: Sequence[object], kwargs: dict[str, object]) -> tuple[object]:
        return (run(*args, **kwargs),)

    return thunder.CacheEntry(lambda *a, **k: ((a, k), ()), [], compute, [], lambda result: result, [], None, [], False)


def _taken_over(data: CompileData, takeover: Takeover) -> types.SimpleNamespace:
    lookup, entry = lookup_of(data), _entry(takeover.run)
    stats = cell_of(lookup, "weakref_cs").cell_contents()
    data.__class__, stats.__class__ = _Data, _Stats
    vars(stats)["backend"] = takeover.backend
    if (module := data._thunder_module_map.get(id(data.fn))) is not None:
        module.__class__ = _Module
    # Thunder goes on to build an entry from what its interpreter returned, and to run that.
    cell_of(lookup, "apply_transforms_and_build_cache_entry").cell_contents = lambda *given: given[4]
    later_calls = cell_of(data.get_computation_and_inputs, "get_computation_and_inputs_fn")
    later_calls.cell_contents = lambda *args, **kwargs: (entry, (args, kwargs), ())
    # Thunder keeps the function until the next call, and with it would stay this call's tensors and autograd graph.
    pending = [takeover.result]
    this_call = _entry(lambda *args, **kwargs: pending.pop()())
    return types.SimpleNamespace(
        prologue_trace=None, computation_trace=this_call, epilogue_trace=None, interpreter_log=[]
    )


def backend_of(jitted: object) -> Statistics | None:
    return getattr(thunder.compile_stats(jitted), "backend", None)


def _read_only(getter: Callable[[CompileData | CompileStats], object]) -> property:
    return property(getter, lambda owner, value: None)


class _Data(CompileData):
    # After a call Thunder sets torch's grad mode to this, which it keeps for all threads together.
    is_grad_enabled = _read_only(lambda data: torch.is_grad_enabled())


class _Stats(CompileStats):
    last_traces = _read_only(lambda stats: stats.backend.last_traces()[0])
    last_backward_traces = _read_only(lambda stats: stats.backend.last_traces()[1])
    cache_misses = _read_only(lambda stats: stats.backend.misses)
    cache_hits = _read_only(lambda stats: stats.backend.calls - stats.backend.misses)
    # It would keep the first call's result.
    interpreter_cache = _read_only(lambda stats: [])


def _of_the_model(name: str) -> Callable[..., object]:
    return lambda self, *args, **kwargs: getattr(self._model, name)(*args, **kwargs)


class _Module(ThunderModule):
    """Thunder's own keeps the tensors that the model had when it was jitted. Dynamo reads the model's."""

    get_buffer, get_parameter, get_submodule = map(_of_the_model, ("get_buffer", "get_parameter", "get_submodule"))
    named_buffers, named_parameters = map(_of_the_model, ("named_buffers", "named_parameters"))
    state_dict, load_state_dict = map(_of_the_model, ("state_dict", "load_state_dict"))

    def __setattr__(self, name: str, value: object) -> None:
        if (
            name != "training"
            and name not in vars(self)
            and hasattr(self._model, name)
            and not hasattr(type(self), name)
        ):
            setattr(self._model, name, value)
        else:
            super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, object]) -> ThunderModule:
        request = request_of(self._lc_cd)
        return thunder.jit(
            copy.deepcopy(self._model, memo),
            executors=request.executors,
            transforms=[*request.transforms],
            cache=self._lc_cd.cache_option,
            disable_torch_autograd=not request.has_autograd,
            **request.options,
        )


def _overrides(module: ThunderModule) -> dict[str, torch.Tensor]:
    return {**module._overrides_parameters, **module._overrides_buffers}


def _noting_what_it_was_given(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def init(module: ThunderModule, *args: object, **kwargs: object) -> None:
        stock(module, *args, **kwargs)
        vars(module)[_GIVEN] = {name: weakref.ref(tensor) for name, tensor in _overrides(module).items()}

    return init


def hand_assigned_tensors_to_the_model(model: Any) -> None:
    """While compiling. What was assigned to the jitted module, also by `load_state_dict`, has reached only that."""
    if (module := get_compile_data()._thunder_module_map.get(id(model))) is None:
        return
    for name in {*vars(module)} & {*vars(model)} - {*vars(torch.nn.Module()), *vars(ThunderModule), "__wrapped__"}:
        if not name.startswith("_"):
            setattr(model, name, vars(module).pop(name))
    own, given = dict([*model.named_parameters(), *model.named_buffers()]), vars(module).get(_GIVEN)
    differing = {name: tensor for name, tensor in _overrides(module).items() if own.get(name, tensor) is not tensor}
    if given is None and differing:
        raise UnsupportedCallError(
            f"`{next(iter(differing))}` was replaced between jitting and the first call, in the model or in the jitted "
            "module. Register the ops before calling thunder.jit, or replace the tensor before that."
        )
    for name, tensor in differing.items():
        if given[name]() is not tensor:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, tensor)
            given[name] = weakref.ref(tensor)
