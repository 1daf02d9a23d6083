"""Compiling a function for CUDA without a GPU, and without running it."""

from __future__ import annotations

import copy
from typing import Any

import thunder
import torch

from .. import registry, routing
from ..errors import ThunderExtError
from ..lowering.translation import Decline
from ..planning.call import Treatment
from ..regions.simulation import simulating_jit, with_executor
from ..upstream import compilation, fakes, interpreter, nvfuser, origins, traces
from ..upstream.proxies import TensorSpec, tensors


def plan(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A new jitted function whose last traces are the plan."""
    fn, options = compilation.jit_settings(fn) if compilation.is_jitted(fn) else (fn, {})
    # Of two lookasides for one call the later wins, so a Plugin among the executors keeps its say.
    lookasides = routing.every_op(_registered_or_declined) | interpreter.at_start(origins.follow)
    lookasides[origins.MODULE_ENTRY] = origins.at_module_entry
    catcher = interpreter.lookaside_executor("thunder_ext.explain", lookasides)
    options["executors"] = [catcher, *options.get("executors", thunder.get_default_executors())]
    if nvfuser.why_missing() is not None:
        return _compiled(thunder.jit(fn, **options), args, kwargs)
    on_gpu = {**options, "executors": with_executor(options["executors"], nvfuser.impl().ex)}
    given = _tensors_of(fn, args, kwargs)
    if any(tensor.is_cuda for tensor in given):
        return _compiled(thunder.jit(fn, **on_gpu), args, kwargs)
    try:
        twins = dict(zip(map(id, given), fakes.cuda_twins(given)))
        twin_fn = copy.deepcopy(fn, dict(twins)) if isinstance(getattr(fn, "__self__", fn), torch.nn.Module) else fn
        twin_args, twin_kwargs = traces.map_tree(lambda leaf: twins.get(id(leaf), leaf), (args, kwargs))
        jitted = _compiled(thunder.jit(twin_fn, **on_gpu), twin_args, twin_kwargs)
        inputs = tensors(thunder.last_traces(jitted)[0].args)
        if all(spec.device.type == "cuda" or not spec.shape for spec in map(TensorSpec.of, inputs)):
            return jitted
    except ThunderExtError:
        raise
    except Exception:
        # A mistake in the function itself shows again below.
        pass
    # The function reaches CPU tensors that cannot be swapped, such as globals. Simulation takes them for CUDA ones.
    return _compiled(simulating_jit(fn, **options), args, kwargs)


def _registered_or_declined(target: Any) -> Treatment:
    if (treatment := registry.registered(target)) is None:
        treatment = registry.default_treatment(target)
        reason = "it is not registered, and thunder.jit cannot run it; call thunder_ext.register or use Plugin()"
        treatment.gate = lambda device: Decline(reason)
    return treatment


def _tensors_of(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    found: list[Any] = []
    traces.map_tree(found.append, (args, kwargs))
    if isinstance(module := getattr(fn, "__self__", fn), torch.nn.Module):
        found += [*module.parameters(), *module.buffers(), *(x for m in module.modules() for x in vars(m).values())]
    return list({id(value): value for value in found if isinstance(value, torch.Tensor)}.values())


def _compiled(jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    compilation.compile_only(jitted, *args, **kwargs)
    return jitted
