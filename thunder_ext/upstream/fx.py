"""A ThunderFX that does not split its graph at ops which only one function knows."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from thunder.dynamo.compiler import ThunderCompiler, ThunderFXCompiledObject
from thunder.dynamo.utils import CompilerType, get_torch_compile_kwargs

from . import dynamo, interpreter, library, repairs, traces


def _custom_calls(graphs: torch.nn.Module) -> Iterator[tuple[Any, Any]]:
    """Each node's target that is a custom op or a Function's, with that op or class."""
    for module in graphs.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            if isinstance(node.target, (library.OpOverload, library.OpOverloadPacket)):
                if not library.name_of(node.target).startswith(("aten::", "prims::")):
                    yield node.target, node.target
            elif getattr(node.target, "__module__", None) == dynamo.__name__:
                yield node.target, node.target.function


class _Backend(ThunderCompiler):
    trial_of: Callable[[Any], Callable[..., Any]]
    split_off: Callable[[Any, str], None]

    def __call__(self, gm: torch.fx.GraphModule, sample_args: Any, **options: Any) -> Any:
        unknown = {target: op for target, op in _custom_calls(gm) if traces.thunder_function(target) is None}
        with contextlib.ExitStack() as stack:
            for target, trial in ({t: self.trial_of(op) for t, op in unknown.items()} | repairs.FUNCTIONS).items():
                stack.callback(interpreter.keep_in_fx_graphs(target, trial))
            compiled = super().__call__(gm, sample_args, **options)
        info = self.subgraph_infos[-1]
        for part, runner in info.submodule_to_compiled_functions.items():
            for target, op in _custom_calls(part) if runner.compiler is not CompilerType.THUNDER else ():
                causes = [
                    reason.exception or reason.info for reason in info.split_reasons if str(target) in reason.info
                ]
                self.split_off(op, causes[0] if causes else "Thunder does not support the block that it is in")
        return compiled


class _Compiled(ThunderFXCompiledObject):
    claim: dynamo.Claim

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Any call may make Dynamo trace again.
        undo = dynamo.claim_functions(self.claim, self._backend)
        try:
            return self._func(*args, **kwargs)
        finally:
            undo()


def thunderfx(
    fn: Any,
    options: dict[str, Any],
    claim: dynamo.Claim,
    trial_of: Callable[[Any], Callable[..., Any]],
    split_off: Callable[[Any, str], None],
) -> Any:
    """`thunder.dynamo.thunderfx`, keeping in its graphs each op for which `trial_of(op)` can be traced.

    `split_off(op, cause)` is told of the others.
    """
    for_torch = get_torch_compile_kwargs(**options)
    backend = _Backend(**{name: value for name, value in options.items() if name not in for_torch})
    backend.trial_of, backend.split_off = trial_of, split_off
    compiled = _Compiled(backend, torch.compile(fn, backend=backend, **for_torch))
    compiled.claim = claim
    return compiled
