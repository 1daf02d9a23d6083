"""Running a compiled trace as one op of torch's autograd."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch

from ..errors import UnsupportedCallError
from ..gradients.base import absences
from ..ops.layout import in_order
from ..upstream import dynamo, fakes, library
from ..upstream.sizes import Binding
from ..upstream.traces import TraceCtx
from .listed import Function, Listed
from .pruning import Backward

T = TypeVar("T")

_UNSEEN_GRADIENT = (
    "A result of a compiled function has retain_grad() or a hook, and another result was computed from it. Inside "
    "compiled code that gradient cannot be seen. Ask for it inside the function, before the tensor is used there."
)


@dataclass(eq=False)
class Compiled:
    forward_traces: list[TraceCtx]
    backward_traces: list[TraceCtx]
    # Both have to run with autograd and autocast off.
    forward: Callable[..., Any]
    backward: Backward | None
    # The positions of the results that need no gradient.
    constant: Sequence[int]
    # For a result that others are computed from, their positions.
    fed: Mapping[int, set[int]]
    # For each result, the order of its dimensions in memory, if that matters.
    orders: Sequence[tuple[int, ...] | None]
    # Among the arguments and then the results, the positions of those that are written later.
    overwritten: Sequence[int] = ()
    # Each raises if the backward no longer does what an op's own would.
    premises: Sequence[Callable[[], None]] = ()
    # The sizes of the call, if they vary.
    binding: Binding | None = None
    has_run: bool = False
    # Whether each may run as one list of launches.
    lists_forward: bool = False
    lists_backward: bool = False

    def at(self, binding: Binding) -> Compiled:
        return dataclasses.replace(self, binding=binding)

    def __call__(self, *args: torch.Tensor) -> Sequence[torch.Tensor]:
        if self.backward is not None:
            if torch.is_grad_enabled():
                return _Differentiable.apply(self, *args)
            with torch.enable_grad():
                return _Differentiable.apply(self, *args)
        if not torch.is_grad_enabled():
            return self.run(self.settled_forward, [*args])
        with torch.no_grad():
            return self.run(self.settled_forward, [*args])

    @functools.cached_property
    def settled_forward(self) -> Function:
        """If settling takes a copy, the forward alone may still be a list."""
        forward, orders, has_backward = self.forward, self.orders, self.backward is not None
        listed: Callable[[Function], Function] = Listed if self.lists_forward else lambda function: function
        unsettled = listed(lambda args: forward(*args))

        def run(args: list[torch.Tensor]) -> object:
            if not has_backward:
                return _settled(unsettled([*args]), args, orders)
            results, *saved = unsettled([*args])
            return _settled(results, args, orders), *saved

        return listed(run)

    @functools.cached_property
    def listed_backward(self) -> Function:
        """It takes the saved tensors, and then the gradients that the trace reads."""
        assert self.backward is not None
        backward, taken, count = self.backward.without(frozenset()), self.backward.taken, len(self.orders)

        def run(args: list[torch.Tensor]) -> object:
            given = [args.pop() if position in taken else None for position in reversed(range(count))]
            return backward([args, []], given[::-1])

        return Listed(run)

    def run(self, function: Callable[..., T], *args: object) -> T:
        # The trace has the casts.
        if fakes.is_autocast_on():
            with fakes.autocast({}):
                return self.run(function, *args)
        return function(*args) if self.binding is None else self.binding.run(function, *args)

    def check_premises(self) -> None:
        if self.premises:
            self.run(lambda: [check() for check in self.premises])


def _settled(
    results: Sequence[torch.Tensor], args: Sequence[torch.Tensor], orders: Sequence[tuple[int, ...] | None]
) -> tuple[torch.Tensor, ...]:
    """nvFuser picks its own layouts, returns a view for a copy, and one tensor for two that are equal."""
    taken, settled = {*map(fakes.storage_id, args)}, []
    for result, order in zip(results, orders):
        if order is not None:
            result = in_order(result, order)
        if (storage := fakes.storage_id(result)) in taken:
            result = result.clone()
        elif fakes.is_view(result):
            # Autograd would forbid a write to it.
            result = result.detach()
        taken.add(storage)
        settled.append(result)
    return tuple(settled)


class _Context(library.FunctionContext, Protocol):
    saved_tensors: tuple[torch.Tensor, ...]
    compiled: Compiled
    others: Sequence[object] | None
    feeding: list[weakref.ref[torch.Tensor]]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, compiled: Compiled, *args: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results, saved, ctx.others = compiled.run(compiled.settled_forward, [*args])
        if compiled.overwritten:
            doomed = {fakes.storage_id((*args, *results)[position]) for position in compiled.overwritten}
            saved = [tensor.clone() if fakes.storage_id(tensor) in doomed else tensor for tensor in saved]
        # A saved view of a result would keep the graph alive.
        ctx.save_for_backward(*[tensor.detach() if fakes.is_view(tensor) else tensor for tensor in saved])
        if compiled.constant:
            ctx.mark_non_differentiable(*[results[position] for position in compiled.constant])
        ctx.set_materialize_grads(False)
        ctx.compiled = compiled
        ctx.feeding = [weakref.ref(results[position]) for position in compiled.fed]
        return results

    @staticmethod
    @dynamo.uncompiled
    def backward(ctx: _Context, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        refuse_second_derivative()
        compiled: Compiled = ctx.compiled
        compiled.check_premises()
        for result, fed in zip(ctx.feeding, compiled.fed.values()):
            if library.watches_gradient(result()) and any(given[position] is not None for position in fed):
                raise UnsupportedCallError(_UNSEEN_GRADIENT)
        saved: list[Any] = [[*ctx.saved_tensors], ctx.others]
        if ctx.others is None:
            raise RuntimeError("Trying to backward through the graph a second time. Pass retain_graph=True at first.")
        if not library.graph_is_retained():
            # So that each tensor is freed after its last use.
            ctx.maybe_clear_saved_tensors()
            ctx.others = ctx.others and None
        backward = compiled.backward
        assert backward is not None
        missing = frozenset([position for position in backward.taken if given[position] is None])
        outer, absences.found = absences.found, []
        try:
            if compiled.lists_backward and not (missing or saved[1]):
                saved[0] += [given[position] for position in backward.taken]
                grads = compiled.run(compiled.listed_backward, saved[0])
            else:
                grads = compiled.run(backward.without(missing), saved, [*given])
        finally:
            absent, absences.found = absences.found, outer
        if missing or absent:
            unreached = backward.unreached(missing, frozenset(absent))
            grads = [None if position in unreached else grad for position, grad in enumerate(grads)]
        return None, *grads


def refuse_second_derivative() -> None:
    """Inside a backward."""
    if torch.is_grad_enabled():
        raise UnsupportedCallError(
            "A compiled function has no second derivative, and its gradient is asked for with create_graph=True. "
            "Call the function itself, not the compiled one, for the terms that are differentiated twice."
        )
