"""Having Dynamo record a custom op rightly, or break its graph there so that the op runs as it is.

Left alone it would take a fake kernel's float for the real one, and fail on calls that eager PyTorch accepts.
"""

from __future__ import annotations

import functools
import keyword
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch._dynamo.exc import TorchRuntimeError, Unsupported
from torch._dynamo.variables import ConstantVariable, TorchInGraphFunctionVariable
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch.fx.node import map_arg

from ..reasons import HAS_AN_UNKNOWN_NUMBER, REMOVE_THE_BREAK, SHAPE_DEPENDS_ON_DATA, Reason
from . import dynamo, functions, library
from .dynamo import Backend
from .frames import headline

if TYPE_CHECKING:
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables import VariableTracker


@functools.cache
def watch() -> None:
    """From now on, under thunder_ext's backends."""
    functions.wrap(TorchInGraphFunctionVariable, "call_function", _call)


def _call(
    backend: Backend,
    as_ever: Callable[[], VariableTracker],
    self: TorchInGraphFunctionVariable,
    tx: InstructionTranslator,
    args: Sequence[VariableTracker],
    kwargs: dict[str, VariableTracker],
) -> VariableTracker:
    op = self.value
    if not isinstance(op, (library.OpOverload, library.OpOverloadPacket)) or not library.is_custom(library.name_of(op)):
        return as_ever()
    overloads = [op] if isinstance(op, library.OpOverload) else [getattr(op, name) for name in op.overloads()]
    for overload in overloads:
        functions.guard_derived_state(backend, tx, overload)
    if any(map(keyword.iskeyword, kwargs)) and len(overloads) == 1:
        # Dynamo writes its graph as Python, where `lambda=` is no keyword argument.
        return self.call_function(tx, *_by_position(library.parameters(overloads[0]), args, kwargs))
    if all(str(result.type) not in ("float", "number") for each in overloads for result in each._schema.returns):
        last = next(iter(reversed(tx.output.graph.nodes)), None)
        try:
            return as_ever()
        except Unsupported as error:
            if (result := _without_autograd(tx, overloads, last)) is not None:
                error.remove_from_stats()
                return result
            is_dynamic = error.msg.startswith("Dynamic shape operator")
            _note(op, SHAPE_DEPENDS_ON_DATA if is_dynamic else _stopped(error.msg))
            raise
        except TorchRuntimeError as error:
            reason = _stopped(str(error).rpartition("): got ")[2])
    else:
        reason = HAS_AN_UNKNOWN_NUMBER
    _note(op, reason)
    raise Unsupported(f"{library.name_of(op)} runs between two graphs")


def _stopped(message: str) -> Reason:
    return Reason(f"Dynamo stops at it: {headline(message)}", REMOVE_THE_BREAK)


def _note(op: library.OpOverload | library.OpOverloadPacket, reason: Reason) -> None:
    assert dynamo.converting.frame is not None
    dynamo.converting.frame.left_out[op] = reason


def _by_position(
    parameters: Sequence[library.Parameter], args: Sequence[VariableTracker], kwargs: dict[str, VariableTracker]
) -> tuple[list[VariableTracker], dict[str, VariableTracker]]:
    rest = [p for p in parameters[len(args) :] if not p.keyword_only]
    moved = [kwargs[p.name] if p.name in kwargs else ConstantVariable.create(p.default) for p in rest]
    keywords = {p.name: kwargs[p.name] for p in parameters if p.keyword_only and p.name in kwargs}
    if any(map(keyword.iskeyword, keywords)):
        raise Unsupported("An op has a keyword-only parameter that is named like one of Python's keywords")
    return [*args, *moved], keywords


def _without_autograd(
    tx: InstructionTranslator, overloads: Sequence[library.OpOverload], last: torch.fx.Node | None
) -> VariableTracker | None:
    """The result of the node that has just failed, if only its `setup_context` needs data. Otherwise None."""
    node = next(iter(reversed(tx.output.graph.nodes)), None)
    is_plain = all(not each._schema.is_mutable for each in overloads)
    if node is None or node is last or "example_value" in node.meta or not is_plain or not torch.is_grad_enabled():
        return None
    args, kwargs = map_arg((node.args, node.kwargs), lambda x: x.meta["example_value"])
    assert tx.fake_mode is not None
    try:
        with tx.fake_mode:
            example = functions.predicted(lambda given: node.target(*given, **kwargs), args)
    except Exception:
        return None
    return wrap_fx_proxy(tx, torch.fx.Proxy(node, tx.output.current_tracer), example_value=example)
