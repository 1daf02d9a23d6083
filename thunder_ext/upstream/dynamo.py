"""Having Dynamo record an autograd.Function as one node, in the graphs that it hands to Thunder."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo.variables import ConstantVariable, SkipFunctionVariable, TupleVariable, UserFunctionVariable
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.misc import AutogradFunctionVariable
from torch.fx.node import map_aggregate

from . import liger


@dataclass(eq=False)
class Claim:
    """Which Functions Dynamo is to record as one node, where it would otherwise trace into them."""

    # From a class to what predicts its result from its arguments on fake tensors; None leaves the class alone.
    predictor: Callable[[type], Callable[[Sequence[Any]], Any] | None]
    # Told of each call that could not be predicted, and that Dynamo then traces into.
    missed: Callable[[type, Exception], None]


@functools.cache
def node_target(function: Any) -> Callable[..., Any]:
    """What a graph calls for a Function. It returns only the tensors, since ThunderFX splits at a tuple with a None."""

    def target(*args: Any) -> tuple[torch.Tensor, ...]:
        result = function.apply(*args)
        return tuple([part for part in (result if isinstance(result, tuple) else (result,)) if part is not None])

    target.__name__ = target.__qualname__ = function.__name__
    target.function = function  # type: ignore[attr-defined]
    return target


class _Predicted(torch.autograd.Function):
    """New tensors that need a gradient as a Function's results do, whatever the prediction is made of."""

    @staticmethod
    def forward(ctx: Any, predict: Callable[[Sequence[Any]], Any], *args: Any) -> Any:
        def blank(part: Any) -> torch.Tensor | None:
            return None if part is None else part.new_empty(part.shape)

        result = predict(args)
        return tuple(map(blank, result)) if isinstance(result, tuple) else blank(result)


_lock = threading.Lock()
_claims: list[tuple[Claim, Any]] = []
_restores: list[Callable[[], None]] = []


def claim_functions(claim: Claim, backend: Any = None) -> Callable[[], None]:
    """Apply the claim under this one backend, or else under every ThunderFX. Returns the undo."""
    entry = claim, backend
    with _lock:
        if not _claims:
            _restores[:] = [_wrap(*wrapper) for wrapper in _WRAPPERS]
        _claims.insert(0 if backend is not None else len(_claims), entry)

    def undo() -> None:
        with _lock:
            _claims.remove(entry)
            for restore in [] if _claims else _restores:
                restore()

    return undo


def _wrap(kind: type, name: str, ours: Callable[..., Any]) -> Callable[[], None]:
    """Have `ours` answer for a method of Dynamo's, where there are claims and it does not return None."""
    stock, inherited = getattr(kind, name), name not in vars(kind)

    def method(self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        claims = _claims_for(tx)
        answer = ours(claims, self, tx, *args, **kwargs) if claims else None
        return stock(self, tx, *args, **kwargs) if answer is None else answer

    setattr(kind, name, method)
    return lambda: delattr(kind, name) if inherited else setattr(kind, name, stock)


def _claims_for(tx: Any) -> list[Claim]:
    backend = None if tx is None else _backend_of(tx.output.compiler_fn)
    return [claim for claim, owner in [*_claims] if backend is not None and owner in (None, backend)]


def _call_skipped(claims: list[Claim], self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Step over Liger's dispatcher, if there is a claimed Function behind it."""
    if self.value is liger.dispatcher():
        choices = {key: kwargs[key].as_python_constant() for key in liger.CHOICES if key in kwargs}
        chosen: Any = liger.implementation(args[0].as_python_constant(), **choices)
        behind = [chosen.__globals__.get(name) for name in chosen.__code__.co_names]
        if any(claim.predictor(function) for function in behind if isinstance(function, type) for claim in claims):
            others = {key: value for key, value in kwargs.items() if key not in choices}
            return UserFunctionVariable(chosen).call_function(tx, args[1:], others)
    return None


def _call_apply(claims: list[Claim], self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    for claim in [] if kwargs else claims:
        if (predict := claim.predictor(self.fn_cls)) is not None:
            try:
                given = tuple(argument.as_proxy() for argument in args)
                with tx.fake_mode:
                    example = _Predicted.apply(predict, *map_aggregate(given, _example_value))
            except Exception as error:
                claim.missed(self.fn_cls, error)
                break
            return _node(tx, self.fn_cls, given, example)
    return None


def _flag(claims: list[Claim], self: Any, tx: Any, name: str) -> Any:
    """A flag on a claimed class. Liger reads one before its loss, and Dynamo would break its graph there."""
    value = getattr(self.fn_cls, name, None)
    is_flag = isinstance(value, bool) and any(claim.predictor(self.fn_cls) for claim in claims)
    return ConstantVariable.create(value) if is_flag else None


def _has_flag(claims: list[Claim], self: Any, tx: Any, name: str) -> Any:
    return None if _flag(claims, self, tx, name) is None else ConstantVariable.create(True)


_WRAPPERS: list[tuple[type, str, Callable[..., Any]]] = [
    (AutogradFunctionVariable, "call_apply", _call_apply),
    (AutogradFunctionVariable, "var_getattr", _flag),
    (AutogradFunctionVariable, "call_obj_hasattr", _has_flag),
    (SkipFunctionVariable, "call_function", _call_skipped),
]


def _backend_of(wrapper: Any) -> Any:
    """The ThunderFX backend inside Dynamo's wrappers; None for any other."""
    kind = getattr(sys.modules.get("thunder.dynamo.compiler"), "ThunderCompiler", ())
    while wrapper is not None and not isinstance(wrapper, kind):
        wrapper = getattr(wrapper, "_torchdynamo_orig_backend", None) or getattr(wrapper, "compiler_fn", None)
    return wrapper


def _example_value(value: Any) -> Any:
    return value.node.meta["example_value"] if isinstance(value, torch.fx.Proxy) else value


def _node(tx: Any, function: type, given: tuple[Any, ...], example: Any) -> Any:
    parts = example if isinstance(example, tuple) else (example,)
    proxy = tx.output.create_proxy("call_function", node_target(function), given, {})
    made: Any = wrap_fx_proxy(tx, proxy, example_value=tuple(part for part in parts if part is not None))
    remaining = iter(made.items)
    results = [ConstantVariable.create(None) if part is None else next(remaining) for part in parts]
    return TupleVariable(results) if isinstance(example, tuple) else results[0]
