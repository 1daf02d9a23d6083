"""Sending each spelling of a call to the op's treatment."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from .errors import FallbackWarning, UnsupportedCallError, brief
from .ops.operator import is_function_class, look_up
from .planning.call import Treatment
from .planning.guards import guard_op_arguments
from .planning.tracing import dry_run, trace_call
from .upstream import compilation, fakes, interpreter, library
from .upstream.proxies import describe, map_leaves, tensors, to_torch

# From an overload or a Function class to its treatment.
Finder = Callable[[Any], Treatment]


def target_of(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The overload that a call of `op` runs."""
    found = look_up(op)
    if not isinstance(found, library.OpOverloadPacket):
        return found
    if len(overloads := found.overloads()) == 1:
        return getattr(found, overloads[0])

    def example(tree: Any) -> Any:
        return fakes.empty_like_specs(describe(map_leaves(to_torch, tree)))

    try:
        with fakes.faking():
            return library.choose_overload(found, example(args), {name: example(x) for name, x in kwargs.items()})
    except RuntimeError as error:
        raise UnsupportedCallError(f"No overload of {library.name_of(found)} fits this call: {brief(error)}") from None


def op_lookaside(find: Finder, op: Any = None) -> Callable[..., Any]:
    """A lookaside for `op`, or without one for a `__call__` method, whose first argument is the op."""

    def trace(*args: Any, **kwargs: Any) -> Any:
        called, args = (op, args) if op is not None else (args[0], args[1:])
        guard_op_arguments()
        return trace_call(find(target_of(called, args, kwargs)), args, kwargs)

    return interpreter.lookaside(trace)


def fx_trial(find: Finder, op: Any) -> Callable[..., Any]:
    """What ThunderFX traces to see whether it can keep a call of `op` in its graph."""

    def trial(*args: Any, **kwargs: Any) -> Any:
        treatment = find(target_of(op, args, kwargs))
        if not compilation.is_interpreting():
            return dry_run(treatment, args, kwargs)
        # In a checkpointed function, ThunderFX puts the trial in the op's place for good.
        result = trace_call(treatment, args, kwargs)
        return tuple(tensors(result)) if is_function_class(op) else result

    return trial


def fx_predictor(treatment: Treatment) -> Callable[[Sequence[Any]], Any]:
    """What tells Dynamo a Function's result, from its arguments."""
    predict = treatment.lowering.reference or treatment.op
    return lambda args: predict(treatment.op.schema.bind(tuple(args), {}))


def warn_of_traced_function(function: type, error: Exception) -> None:
    warnings.warn(
        f"Under thunderfx, {function.__name__} does not fuse, because its result cannot be told from tensors without "
        f"data: {brief(error)}. Register it with a reference.",
        FallbackWarning,
        2,
    )


def every_op(find: Finder) -> dict[Any, Callable[..., Any]]:
    """Lookasides that catch each call of an op which has no lookaside of its own."""
    kinds = (library.OpOverload, library.OpOverloadPacket, library.CustomOpDef)
    return dict.fromkeys((kind.__call__ for kind in kinds), op_lookaside(find))


def shared_lookaside(method: Any, find: Finder, claims: Callable[[Any], bool]) -> Callable[..., Any]:
    """A lookaside for a method that all packets, or all Functions, share. Those not claimed are left to Thunder."""
    ours, stock = op_lookaside(find), interpreter.stock_lookaside(method)
    return lambda op, /, *args, **kwargs: ours() if claims(op) else stock()


def every_function(find: Finder, claims: Callable[[Any], bool]) -> dict[Any, Callable[..., Any]]:
    """A lookaside for all Functions. Thunder traces into those not claimed, and its failure there gets a remedy."""
    shared = shared_lookaside(interpreter.FUNCTION_APPLY, find, claims)

    def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = shared(function)
        if isinstance(error := interpreter.raised_by(result), (AttributeError, NotImplementedError)):
            raise UnsupportedCallError(
                f"Thunder cannot trace into {function.__name__}, which has no binding: {brief(error)}. If it launches "
                f"a kernel, say what it computes with thunder_ext.register({function.__name__}, reference=...)."
            ) from error
        return result

    return {interpreter.FUNCTION_APPLY: apply}
