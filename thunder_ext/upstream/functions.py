"""Having Dynamo record an autograd.Function as one node, which calls the Function itself.

Dynamo would trace into it. That hides a Function that is ours to fuse, and gives others the wrong gradients if they
mark an input dirty, return one, or take one tensor twice. Under any other backend these wrappers do nothing.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch._dynamo.exc import Unsupported
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource, DictGetItemSource
from torch._dynamo.variables import (
    ConstantVariable,
    SkipFunctionVariable,
    TupleVariable,
    UserFunctionVariable,
    UserMethodVariable,
)
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.misc import AutogradFunctionVariable, RandomVariable
from torch.fx.node import map_aggregate

from . import dynamo, graphs, liger
from .dynamo import Backend
from .library import Target

if TYPE_CHECKING:
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables import VariableTracker

_APPLY = vars(torch.autograd.Function)["apply"].__func__


def _node_target(
    function: type[torch.autograd.Function], callback: dynamo.Callback | None = None
) -> Callable[..., tuple[torch.Tensor, ...]]:
    """What a graph calls for a Function. It returns only the tensors."""

    def target(*args: object) -> tuple[torch.Tensor, ...]:
        result = (
            function.apply(*args) if callback is None else dynamo.with_frames_compiled(callback, function.apply, *args)
        )
        return tuple([part for part in (result if isinstance(result, tuple) else (result,)) if part is not None])

    target.__name__ = target.__qualname__ = "apply"
    vars(target)[graphs.FUNCTION] = function
    return target


class _Predicted(torch.autograd.Function):
    """New tensors that need a gradient as a Function's results do, whatever the prediction is made of."""

    @staticmethod
    def forward(ctx: object, predict: Callable[[Sequence[object]], Any], is_exact: bool, *args: object) -> object:
        def blank(part: torch.Tensor | None) -> torch.Tensor | None:
            if part is None:
                return None
            return part.new_empty_strided(part.shape, part.stride()) if is_exact else part.new_empty(part.shape)

        result = predict(args)
        return tuple(map(blank, result)) if isinstance(result, tuple) else blank(result)


def predicted(predict: Callable[[Sequence[object]], Any], args: Sequence[object], *, is_exact: bool = False) -> object:
    """`is_exact` says that the prediction has the real strides."""
    return _Predicted.apply(predict, is_exact, *args)


@functools.cache
def record_as_nodes() -> None:
    """From now on, under thunder_ext's backends."""
    wrap(AutogradFunctionVariable, "call_apply", _call_apply)
    wrap(AutogradFunctionVariable, "var_getattr", _flag)
    wrap(AutogradFunctionVariable, "call_obj_hasattr", _has_flag)
    wrap(SkipFunctionVariable, "call_function", _call_skipped)
    wrap(UserMethodVariable, "call_function", _call_method)
    wrap(RandomVariable, "call_method", _draw)


def wrap(kind: type, name: str, ours: Callable[..., VariableTracker]) -> None:
    """Under thunder_ext's backends, `ours` gets the backend, what calls the method as it was, and its arguments."""
    stock = getattr(kind, name)

    @functools.wraps(stock)
    def method(self: VariableTracker, tx: InstructionTranslator, *args: object, **kwargs: object) -> VariableTracker:
        as_ever = functools.partial(stock, self, tx, *args, **kwargs)
        if (backend := dynamo.converting.backend) is None:
            return as_ever()
        return ours(backend, as_ever, self, tx, *args, **kwargs)

    setattr(kind, name, method)


def _call_skipped(
    backend: Backend,
    as_ever: Callable[[], VariableTracker],
    self: SkipFunctionVariable,
    tx: InstructionTranslator,
    args: Sequence[VariableTracker],
    kwargs: dict[str, VariableTracker],
) -> VariableTracker:
    """Step over Liger's dispatcher, if a Function of ours is behind it."""
    if self.value is liger.dispatcher():
        choices = {key: kwargs[key].as_python_constant() for key in liger.CHOICES if key in kwargs}
        name = args[0].as_python_constant()
        chosen: Any = liger.implementation(name, **choices)
        if not any(choices.values()):
            read = DictGetItemSource(AttrSource(tx.import_source(liger.__name__), "settings"), name)
            install_guard(CallFunctionNoArgsSource(read).make_guard(GuardBuilder.EQUALS_MATCH))
        behind = [] if chosen is None else [chosen.__globals__.get(used) for used in chosen.__code__.co_names]
        if any(backend.predictor(function) for function in behind if isinstance(function, type)):
            others = {key: value for key, value in kwargs.items() if key not in choices}
            return UserFunctionVariable(chosen).call_function(tx, args[1:], others)
    return as_ever()


def _call_method(
    backend: Backend,
    as_ever: Callable[[], VariableTracker],
    self: UserMethodVariable,
    tx: InstructionTranslator,
    args: Sequence[VariableTracker],
    kwargs: dict[str, VariableTracker],
) -> VariableTracker:
    """After `module.act = Function.apply`, Dynamo would trace torch's `apply`, and break its graph there."""
    if isinstance(self.obj, AutogradFunctionVariable) and self.fn is _APPLY:
        # An override's `super().apply` must not start the override again.
        is_overridden = getattr(self.obj.fn_cls.apply, "__func__", None) is not _APPLY
        if not is_overridden:
            return self.obj.call_method(tx, "apply", [*args], kwargs)
    return as_ever()


def _draw(
    backend: Backend, as_ever: Callable[[], VariableTracker], self: RandomVariable, *args: object, **kwargs: object
) -> VariableTracker:
    """Dynamo would keep the state that the generator has now, and every call would draw the same."""
    if self.source is not None:
        raise Unsupported("A `random.Random` from outside the function is used between two graphs")
    return as_ever()


def _flag(
    backend: Backend,
    as_ever: Callable[[], VariableTracker],
    self: AutogradFunctionVariable,
    tx: InstructionTranslator,
    name: str,
) -> VariableTracker:
    """A flag on a class of ours. Liger reads one before its loss, and Dynamo would break its graph there."""
    value = getattr(self.fn_cls, name, None)
    return ConstantVariable.create(value) if isinstance(value, bool) and backend.predictor(self.fn_cls) else as_ever()


def _has_flag(
    backend: Backend,
    as_ever: Callable[[], VariableTracker],
    self: AutogradFunctionVariable,
    tx: InstructionTranslator,
    name: str,
) -> VariableTracker:
    is_flag = isinstance(getattr(self.fn_cls, name, None), bool) and backend.predictor(self.fn_cls)
    return ConstantVariable.create(True) if is_flag else as_ever()


# By the id of a class: a number that changes whenever the class is registered or unregistered. Dynamo guards it.
editions: dict[int, int] = {}
_next_edition = itertools.count(1)


def note_change(function: type) -> None:
    editions[id(function)] = next(_next_edition)


# By the id of an op: what tells the state that a derivation of it has read. Dynamo's guards call these.
states: dict[int, Callable[[], int]] = {}


def guard_derived_state(backend: Backend, tx: InstructionTranslator, target: Target) -> bool:
    """Returns whether the op is derived."""
    if (state := backend.derived_state(target)) is not None:
        states[id(target)] = state
        read = DictGetItemSource(AttrSource(tx.import_source(__name__), "states"), id(target))
        install_guard(CallFunctionNoArgsSource(read).make_guard(GuardBuilder.EQUALS_MATCH))
    return state is not None


def _call_apply(
    backend: Backend,
    as_ever: Callable[[], VariableTracker],
    self: AutogradFunctionVariable,
    tx: InstructionTranslator,
    args: Sequence[VariableTracker],
    kwargs: dict[str, VariableTracker],
) -> VariableTracker:
    function = self.fn_cls
    if not backend.keeps(function):
        editions.setdefault(id(function), 0)
        source = DictGetItemSource(AttrSource(tx.import_source(__name__), "editions"), id(function))
        install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))
    is_derived = guard_derived_state(backend, tx, function)
    if not kwargs and (predict := backend.predictor(function)) is not None:
        assert tx.fake_mode is not None
        try:
            given = tuple(argument.as_proxy() for argument in args)
            with tx.fake_mode:
                example = predicted(predict, map_aggregate(given, _example_value), is_exact=is_derived)
        except Exception as error:
            backend.on_unpredictable(function, error)
        else:
            return _node(tx, _node_target(function), given, example)
    graph = tx.output.graph
    last = next(iter(reversed(graph.nodes)), None)
    draws = len(tx.output.random_calls)
    result = as_ever()
    added = itertools.takewhile(lambda node: node is not last, reversed(graph.nodes))
    traced = next((node for node in added if node.target is graphs.TRACED_FUNCTION), None)
    if traced is None or kwargs:
        return result
    result = _in_place_of(traced, tx, function, args, result)
    if traced.meta.get(graphs.REPLACED):
        # Dynamo would draw Python's random numbers for its own trace too, which is not run.
        tx.output.random_calls[draws:] = [
            (_same, (draw(*given, **named),), {}) for draw, given, named in tx.output.random_calls[draws:]
        ]
        if is_derived and dynamo.converting.frame is not None:
            dynamo.converting.frame.left_out.pop(function, None)  # Its node gets the reason.
    return result


def _same(value: object) -> object:
    return value


def _in_place_of(
    traced: torch.fx.Node,
    tx: InstructionTranslator,
    function: type[torch.autograd.Function],
    args: Sequence[VariableTracker],
    result: VariableTracker,
) -> VariableTracker:
    """Dynamo's own trace of the Function has told what it returns, and that it changes nothing in Python."""
    parts = result.items if isinstance(result, TupleVariable) else [result]
    try:
        given = tuple(argument.as_proxy() for argument in args)
        examples = [_example_value(part.as_proxy()) for part in parts]
    except NotImplementedError:
        return result
    if not all(example is None or isinstance(example, torch.Tensor) for example in examples):
        return result
    traced.meta[graphs.REPLACED] = True
    inside = tx.output.nn_modules[str(traced.args[0].target)].graph.nodes  # type: ignore[union-attr]
    # Its forward is then compiled as a function of its own, so that the custom ops in it fuse.
    callback = dynamo.converting.callback if any(map(graphs.custom_op_of, inside)) else None
    example = tuple(examples) if isinstance(result, TupleVariable) else examples[0]
    return _node(tx, _node_target(function, callback), given, example)


def _example_value(value: object) -> Any:
    return value.node.meta["example_value"] if isinstance(value, torch.fx.Proxy) else value


def _node(
    tx: InstructionTranslator, target: Callable[..., object], given: tuple[object, ...], example: object
) -> VariableTracker:
    parts = example if isinstance(example, tuple) else (example,)
    proxy = tx.output.create_proxy("call_function", target, given, {})
    made: Any = wrap_fx_proxy(tx, proxy, example_value=tuple(part for part in parts if part is not None))
    remaining = iter(made.items)
    results = [ConstantVariable.create(None) if part is None else next(remaining) for part in parts]
    return TupleVariable(results) if isinstance(example, tuple) else results[0]
