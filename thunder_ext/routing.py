"""Sending each spelling of a call to the op's treatment."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .errors import UnsupportedCallError, brief
from .ops.operator import look_up
from .planning.call import Treatment
from .planning.guards import guard_op_arguments
from .planning.tracing import trace_call
from .upstream import fakes, interpreter, library
from .upstream.proxies import describe, map_leaves, to_torch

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


def every_op(find: Finder) -> dict[Any, Callable[..., Any]]:
    """Lookasides that catch each call of an op which has no lookaside of its own."""
    kinds = (library.OpOverload, library.OpOverloadPacket, library.CustomOpDef)
    return dict.fromkeys((kind.__call__ for kind in kinds), op_lookaside(find))


def shared_lookaside(method: Any, find: Finder, claims: Callable[[Any], bool]) -> Callable[..., Any]:
    """A lookaside for a method that all packets, or all Functions, share. Those not claimed are left to Thunder."""
    ours, stock = op_lookaside(find), interpreter.stock_lookaside(method)
    return lambda op, /, *args, **kwargs: ours() if claims(op) else stock()
