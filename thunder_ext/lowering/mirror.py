"""Plain PyTorch as Thunder lines: run it on fake tensors, then repeat each of its torch calls on proxies.

Under Thunder's interpreter `x.dtype == torch.float32` is False, and a function would silently take another branch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import brief
from ..reasons import DRAW_OUTSIDE
from ..upstream import fakes, library, nvfuser, traces
from ..upstream.nvfuser_types import FusionDefinition, NvValue
from ..upstream.proxies import TensorProxy, TensorSpec, leaves, map_leaves, tensors
from ..upstream.sizes import from_torch
from ..upstream.steps import BoundSymbol
from .builtins import name_of, trace_builtin
from .formulas import formula_for
from .rounding import without_implicit_rounding

MAX_STEPS = 500
# Adds a call to a definition, given the value of each tensor argument, and returns what its author does.
Adder = Callable[[FusionDefinition, Sequence[NvValue]], object]


class Blocked(Exception):
    """The function cannot become part of a kernel. The message continues "its reference ..."."""

    def __init__(
        self,
        message: str,
        remedy: str = "Write that step of the reference with other torch functions, or write a translator.",
    ) -> None:
        super().__init__(message)
        self.remedy = remedy


class _Stop(BaseException):
    """Carries a Blocked out through the function's own `except Exception`."""


@dataclass
class _TorchCall:
    func: Callable[..., object]
    args: tuple[Any, ...]
    kwargs: dict[str, object]
    result: object
    in_place: bool
    under_no_grad: bool

    @property
    def name(self) -> str:
        return name_of(self.func)


class _Listener(fakes.TorchFunctionMode):
    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.calls: list[_TorchCall] = []
        # How many tensors see each storage. The caller sees an input too.
        self._owners = {fakes.storage_id(tensor): 2 for tensor in inputs}
        self._seen = {id(tensor) for tensor in inputs}
        self._asked_no_grad = False

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func is fakes.SET_GRAD_ENABLED:
            self._asked_no_grad = not args[0]
        given = tensors((args, [*kwargs.values()]))
        versions = [*map(fakes.version, given)]
        if any(id(tensor) not in self._seen for tensor in given):
            raise _Stop(f"reads a tensor in `{name_of(func)}` that is not one of the op's arguments")
        result = func(*args, **kwargs)
        if (formula := formula_for(func, args, kwargs)) is not None:
            dtypes = [tensor.dtype for tensor in tensors(result)]
            with self:
                found = [*map(torch.Tensor.to, tensors(formula(*args, **kwargs)), dtypes)]
            if found:
                return tuple(found) if isinstance(result, tuple) else found[0]
        written = [tensor for tensor, version in zip(given, versions) if fakes.version(tensor) != version]
        made = [tensor for tensor in tensors(result) if id(tensor) not in self._seen]
        if not written and not made:
            return result
        # A Function's `forward` runs with gradients off too, but does not stop them.
        under_no_grad = self._asked_no_grad and not torch.is_grad_enabled()
        call = _TorchCall(func, args, kwargs, result, bool(written), under_no_grad)
        if written and not (self._is_private_update(call) and len(written) == 1):
            raise _Stop(f"writes in place with `{call.name}`; return new values instead")
        if len(self.calls) == MAX_STEPS:
            raise _Stop(f"has more than {MAX_STEPS} steps, the limit")
        for tensor in made:
            self._seen.add(id(tensor))
            self._owners[fakes.storage_id(tensor)] = self._owners.get(fakes.storage_id(tensor), 0) + 1
        self.calls.append(call)
        return result

    def _is_private_update(self, call: _TorchCall) -> bool:
        """Whether this is like `h.mul_(2)` on a tensor that no other name or view can see."""
        return (
            call.name.endswith("_")
            and hasattr(torch.Tensor, call.name[:-1])
            and call.result is call.args[0]
            and self._owners[fakes.storage_id(call.result)] == 1
        )


class Mirror:
    """One run of `fn(values)` for arguments with these specs. Raises Blocked, or whatever `fn` raises.

    If it is to be `differentiated`, what it computes under `torch.no_grad()` is replayed as a constant.
    """

    def __init__(self, fn: Callable[[Any], object], arguments: object, *, differentiated: bool = False) -> None:
        with fakes.faking(grad=differentiated):
            values = fakes.empty_like_specs(arguments)
            self._inputs = tensors(values)
            try:
                with _Listener(self._inputs) as listener:
                    self.result = fn(values)
            except _Stop as stop:
                raise Blocked(str(stop)) from None
            except fakes.NEEDS_DATA as error:
                raise Blocked(f"needs the values in a tensor ({brief(error)})") from None
        self._calls = listener.calls
        # Around the whole function, casts aside, `no_grad` says nothing of the op's gradient.
        self._detaches = differentiated and not all(call.under_no_grad or call.name == "to" for call in self._calls)
        if self._detaches and any(call.in_place and call.under_no_grad for call in self._calls):
            raise Blocked("writes in place under `torch.no_grad()`, which Thunder would differentiate")
        self._specs = tensors(arguments)
        self._device = next((spec.device for spec in self._specs if spec.device.type != "cpu"), None)
        if not {*map(id, tensors(self.result))} <= listener._seen:
            raise Blocked("returns a tensor that it did not compute from the op's arguments")

    def replay(self, inputs: Sequence[TensorProxy], after_each: Callable[[str], None] = lambda name: None) -> Any:
        """Trace the function on these proxies, one for each tensor argument."""
        proxies = {id(fake): proxy for fake, proxy in zip(self._inputs, inputs)}

        def read_leaf(leaf: object) -> object:
            if isinstance(leaf, slice):
                return slice(*map(from_torch, (leaf.start, leaf.stop, leaf.step)))
            return proxies[id(leaf)] if isinstance(leaf, torch.Tensor) else from_torch(leaf)

        read = functools.partial(map_leaves, read_leaf)

        for call in self._calls:
            try:
                got = self._repeat(call, read(call.args), {name: read(value) for name, value in call.kwargs.items()})
            except Exception as error:
                raise Blocked(f"uses `{call.name}`, which Thunder cannot trace ({brief(error)})") from None
            expected = [(spec.shape, spec.dtype) for spec in map(TensorSpec.of, tensors(call.result))]
            if [(spec.shape, spec.dtype) for spec in map(TensorSpec.of, tensors(got))] != expected:
                raise Blocked(f"uses `{call.name}`, to which Thunder gives another shape or dtype than torch")
            if self._detaches and call.under_no_grad:
                got = [*map(traces.detached, tensors(got))]
            proxies.update(zip(map(id, tensors(call.result)), tensors(got)))
            after_each(call.name)
        return read(self.result)

    def _repeat(self, call: _TorchCall, args: tuple[Any, ...], kwargs: dict[str, object]) -> object:
        if isinstance(call.func, (library.OpOverload, library.OpOverloadPacket)):
            raise NotImplementedError("it is a dispatcher op")
        result = next(iter(tensors(call.result)), args[0])
        # A number that is made a tensor belongs with the op's own tensors.
        device = self._device or result.device if result.ndim == 0 else result.device
        if call.in_place:
            out_of_place = getattr(torch.Tensor, call.name[:-1])
            return trace_builtin(out_of_place, args, kwargs, result.dtype, device).to(result.dtype)
        return trace_builtin(call.func, args, kwargs, result.dtype, device)

    def fusible_lines(self, *, rounds_each_step: bool = True) -> tuple[list[TensorProxy], list[BoundSymbol], object]:
        """Inputs, lines and result of a trace of its own, all of which nvFuser takes. Raises Blocked otherwise."""
        ends: list[tuple[str, int]] = []

        def trace() -> tuple[list[TensorProxy], object]:
            inputs = [spec.proxy() for spec in self._specs]
            return inputs, self.replay(inputs, lambda name: ends.append((name, traces.line_count())))

        (inputs, result), lines = traces.scratch(trace)
        steps = [name for (name, end), start in zip(ends, [0, *(end for _, end in ends)]) for _ in range(start, end)]
        pairs = [(step, leaf) for step, line in zip(steps, lines) for leaf in _translatable_parts(line)]
        pairs = pairs if rounds_each_step else without_implicit_rounding(pairs, tensors(result))
        needed = {proxy.name for proxy in tensors(result)}
        kept = []
        for step, leaf in reversed(pairs):
            if needed.intersection(proxy.name for proxy in leaf.flat_proxy_outs):
                needed.update(proxy.name for proxy in leaf.flat_proxy_args)
                kept.append((step, leaf))
        for step, leaf in reversed(kept):
            if traces.is_random(leaf):
                raise Blocked(f"draws random numbers in `{step}`", DRAW_OUTSIDE)
            if not nvfuser.can_translate(leaf):
                part = "" if leaf.sym.name == step else f" (as `{leaf.sym.name}`)"
                raise Blocked(f"uses `{step}`{part}, which nvFuser cannot fuse")
        return inputs, [leaf for _, leaf in reversed(kept)], result

    def check_backward_fuses(self, wanted: Sequence[int]) -> None:
        """Raise Blocked unless nvFuser takes all of Thunder's gradient of the function for these inputs."""
        for line in traces.gradient_lines(self.replay, self._specs, wanted):
            for leaf in _translatable_parts(line):
                if not nvfuser.can_translate(leaf):
                    raise Blocked(f"has a gradient that uses `{leaf.sym.name}`, which nvFuser cannot fuse")


def _translatable_parts(line: BoundSymbol) -> Iterator[BoundSymbol]:
    if not line.subsymbols or nvfuser.can_translate(line):
        yield line
    else:
        for sub in line.subsymbols:
            yield from _translatable_parts(sub)


def as_translator(mirror: Mirror, *, rounds_each_step: bool = True) -> Adder:
    """A function that adds the mirrored lines to `fd`, given the nvFuser value of each tensor argument."""
    inputs, lines, result = mirror.fusible_lines(rounds_each_step=rounds_each_step)

    def translate(fd: FusionDefinition, operands: Sequence[NvValue]) -> list[object]:
        values = nvfuser.value_map()
        for proxy, operand in zip(inputs, operands):
            values[proxy] = operand
        for line in lines:
            nvfuser.translate(line, fd, values)
        return [values[leaf] if tensors(leaf) else leaf for leaf in leaves(result)]

    return translate
