"""Every custom op of one function, with nothing registered."""

from __future__ import annotations

from typing import Any

import thunder

from . import bindings, registry, routing
from .errors import RegistrationError
from .planning.call import Treatment
from .planning.planner import PLANNER
from .upstream import compilation, interpreter, versions


class Plugin(thunder.Plugin):
    """Runs every custom op in the compiled function, and fuses those that are registered or have a known binding.

    Use it as `thunder.compile(model, plugins=[Plugin()])` or `thunder.jit(model, executors=Plugin().executors())`.

    Args:
        backward: For ops fused through a binding, "original" or "fused". A registration keeps its own setting.
        strict: Raise when nvFuser fails on a region, where the default is to run it unfused with a warning.
        tune: Time several ways to run each region, and keep the fastest.
        fast_math: Use approximate math in the regions.
    """

    def __init__(
        self,
        *,
        backward: registry.Backward = "original",
        strict: bool = False,
        tune: bool = False,
        fast_math: bool = False,
    ) -> None:
        if (problem := versions.problem()) is not None:
            raise RegistrationError(problem)
        self._fuse_backward = registry.wants_fused_backward(backward, "Plugin")
        self._strict, self._tune, self._fast_math = strict, tune, fast_math
        self._treatments: dict[Any, Treatment] = {}

    def setup_executors(self) -> list[Any]:
        """What `thunder.compile` puts ahead of its recipe's executors."""
        compilation.let_recipe_do_without_nvfuser()
        return [self._executor()]

    def executors(self) -> list[Any]:
        """The whole list for `thunder.jit(..., executors=)`, Thunder's defaults included."""
        return [self._executor(), *thunder.get_default_executors()]

    def _executor(self) -> Any:
        lookasides = routing.every_op(self._find) | interpreter.at_start(self._start)
        apply = interpreter.FUNCTION_APPLY
        lookasides[apply] = routing.shared_lookaside(apply, self._find, _is_known_function)
        executor = interpreter.lookaside_executor("thunder_ext.Plugin", lookasides)
        executor.strict, executor.tune, executor.fast_math = self._strict, self._tune, self._fast_math
        return executor

    def _start(self) -> None:
        # Also with no custom op, since built-in writes and nvFuser's failures need the planner too.
        compilation.join(PLANNER)

    def _find(self, target: Any) -> Treatment:
        if (treatment := registry.registered(target)) is not None:
            return treatment
        if target not in self._treatments:
            self._treatments[target] = registry.default_treatment(target, fuse_backward=self._fuse_backward)
        return self._treatments[target]


def _is_known_function(function: Any) -> bool:
    return (
        registry.registered(function) is not None or f"{function.__module__}::{function.__name__}" in bindings.known()
    )
