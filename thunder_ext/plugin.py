"""Every custom op of one function, with nothing registered."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import thunder

from . import bindings, registry, routing
from .errors import CompilationError, RegistrationError, brief
from .ops.operator import function_name
from .planning.call import Treatment
from .planning.planner import PLANNER
from .planning.required import Requirement
from .upstream import compilation, dynamo, huggingface, interpreter, liger, origins, repairs, state, versions


class Plugin(thunder.Plugin):
    """Runs every custom op in the compiled function, and fuses those that are registered or have a known binding.

    It also keeps the function clear of Thunder's known faults, and lets Thunder trace Hugging Face models. Use it as
    `thunder.jit(model, executors=Plugin().executors())`, `thunder.compile(model, plugins=[Plugin()])` or
    `Plugin().thunderfx(model)`.

    Args:
        backward: For ops fused through a binding, "original" or "fused". A registration keeps its own setting.
        strict: Raise when nvFuser fails on a region, where the default is to run it unfused with a warning.
        require: An op, a list of ops, or True for every custom op. A call of one that does not fuse is a
            `CompilationError`. This turns `strict` on.
        tune: Time several ways to run each region, and keep the fastest.
        fast_math: Use approximate math in the regions.
    """

    def __init__(
        self,
        *,
        backward: registry.Backward = "original",
        strict: bool = False,
        require: Any = False,
        tune: bool = False,
        fast_math: bool = False,
    ) -> None:
        if (problem := versions.problem()) is not None:
            raise RegistrationError(problem)
        self._fuse_backward = registry.wants_fused_backward(backward, "Plugin")
        self._requirement = Requirement(require)
        self._strict, self._tune, self._fast_math = strict or bool(self._requirement), tune, fast_math
        self._treatments: dict[Any, Treatment] = {}

    def setup_executors(self) -> list[Any]:
        """What `thunder.compile` puts ahead of its recipe's executors."""
        compilation.let_recipe_do_without_nvfuser()
        return [self._executor()]

    def executors(self) -> list[Any]:
        """The whole list for `thunder.jit(..., executors=)`, Thunder's defaults included."""
        return [self._executor(), *thunder.get_default_executors()]

    def thunderfx(self, fn: Any, /, *, executors: Sequence[Any] | None = None, **options: Any) -> Any:
        """`thunder.dynamo.thunderfx(fn, **options)` with this plugin.

        ThunderFX splits its graph before any executor has a say. This keeps the ops that are not registered in it too.
        """
        # Importing ThunderFX is slow.
        from .upstream import fx

        others = thunder.get_default_executors() if executors is None else executors
        options["executors"] = [self._executor(sees_splits=True), *others]

        def predictor(function: type) -> Callable[[Sequence[Any]], Any] | None:
            return routing.fx_predictor(self._find(function)) if _is_known_function(function) else None

        def missed(function: type, error: Exception) -> None:
            self._requirement.refuse(function, f"its result cannot be told from tensors without data: {brief(error)}")
            routing.warn_of_traced_function(function, error)

        def split_off(op: Any, cause: str) -> None:
            self._requirement.refuse(op, f"ThunderFX split it off the graph: {cause}")

        trial_of = functools.partial(routing.fx_trial, self._find)
        return fx.thunderfx(fn, options, dynamo.Claim(predictor, missed), trial_of, split_off)

    def _executor(self, sees_splits: bool = False) -> Any:
        lookasides = routing.every_op(self._find) | interpreter.at_start(lambda: self._start(sees_splits))
        lookasides |= routing.every_function(self._find, _is_known_function)
        executor = interpreter.lookaside_executor("thunder_ext.Plugin", lookasides)
        executor.strict, executor.tune, executor.fast_math = self._strict, self._tune, self._fast_math
        executor.requirement = self._requirement
        return executor

    def _start(self, sees_splits: bool) -> None:
        if self._requirement and compilation.is_part_of_fx_graph() and not sees_splits:
            raise CompilationError(
                "Among thunderfx's executors, Plugin(require=...) cannot see the calls that are split off the graph. "
                "Compile with Plugin(require=...).thunderfx(model)."
            )
        # Also with no custom op, since built-in writes and nvFuser's failures need the planner too.
        compilation.join(PLANNER)
        origins.follow()
        repairs.apply()
        huggingface.apply()
        liger.apply()
        interpreter.at_end(functools.partial(_finish, state.watch()))

    def _find(self, target: Any) -> Treatment:
        if (treatment := registry.registered(target)) is not None:
            return treatment
        if target not in self._treatments:
            self._treatments[target] = registry.default_treatment(target, fuse_backward=self._fuse_backward)
        return self._treatments[target]


def _finish(lost_changes: Callable[[], list[str]], result: Any) -> None:
    huggingface.return_new_caches(result)
    if lost := lost_changes():
        more = f", and makes {len(lost) - 3} more such changes" if len(lost) > 3 else ""
        warnings.warn(
            f"The jitted function {' and '.join(lost[:3])}{more}. Thunder loses such changes, so later calls can be "
            "wrong. Write into a tensor in place, return the new value, or use thunderfx.",
            stacklevel=2,
        )


def _is_known_function(function: Any) -> bool:
    return registry.registered(function) is not None or bindings.knows(function_name(function))
