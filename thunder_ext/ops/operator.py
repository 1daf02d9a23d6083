"""The things that can be registered, behind one interface."""

from __future__ import annotations

import copy
import difflib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ..errors import RegistrationError, UnsupportedCallError, brief
from ..upstream import library
from ..upstream.library import CustomOpDef, OpOverload, OpOverloadPacket, Parameter, Target
from .schema import Schema, code_of

if TYPE_CHECKING:
    from typing_extensions import TypeIs

# What a user may pass for a `Target`.
OpLike = Target | OpOverloadPacket | CustomOpDef | str


class Operator:
    """One overload of a torch.library op."""

    # How many of the arguments reach the op, if not all.
    passed: int | None = None
    # Whether a Function's own code calls `ctx.mark_dirty`, and `ctx.mark_non_differentiable`.
    marks_dirty = marks_constant = False

    def __init__(self, target: OpOverload) -> None:
        self.target: Any = target
        self.name = library.name_of(target)
        self.overload = library.overload_name(target)
        self.aliases = library.return_aliases(target)
        self.schema = Schema(self.name, library.parameters(target), len(self.aliases))
        self.schema_text = library.schema_text(target)
        self.is_random = torch.Tag.nondeterministic_seeded in target.tags
        self.is_composite = library.is_composite(target)
        self.mutates = any(parameter.mutated for parameter in self.schema.parameters)
        # An op that returns nothing and writes nothing can only be there for its effect.
        self.has_effect = library.has_declared_effect(target) or not (self.aliases or self.mutates)
        self.returns_view = any(i is not None and not self.schema.parameters[i].mutated for i in self.aliases)
        self._entry: Callable[..., object] = target

    @property
    def needs_python(self) -> bool:
        """Whether a replay of its launches would not do its job."""
        return self.has_effect or torch.Tag.cudagraph_unsafe in getattr(self.target, "tags", ())

    @property
    def full_name(self) -> str:
        return self.name if self.overload == "default" else f"{self.name}.{self.overload}"

    def __call__(self, values: Sequence[object]) -> object:
        """Run the op on one value per parameter."""
        if not self.schema.keywords:
            return self._entry(*values)
        args, kwargs = self.schema.split(values)
        return self._entry(*args, **kwargs)

    def as_called(self, args: Sequence[object], kwargs: dict[str, object]) -> Operator:
        """The op for a call that is spelled with these arguments."""
        return self

    def why_untraceable(self) -> str | None:
        if self.schema.returns == 0 or library.has_fake_kernel(self.target):
            return None
        return (
            f"{self.full_name} has no fake kernel, so the shapes of its outputs are unknown while tracing. "
            f'Give it one with torch.library.register_fake("{self.full_name}") first.'
        )


class FunctionOperator(Operator):
    """A `torch.autograd.Function` class. It declares nothing, so its `forward` gives the parameters."""

    target: type[torch.autograd.Function]

    def __init__(self, target: type[torch.autograd.Function]) -> None:
        self.target = target
        self.name = function_name(target)
        self.overload = "default"
        self.aliases = ()
        self.has_setup_context = target.setup_context is not torch.autograd.Function.setup_context
        declared = [*inspect.signature(target.forward).parameters.values()][0 if self.has_setup_context else 1 :]
        if any(p.kind not in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in declared):
            raise RegistrationError(
                f"{self.name}.forward takes *args or keyword-only parameters, so its arguments have no fixed "
                "places. Name each parameter, or wrap the call in a torch.library.custom_op."
            )
        self.schema = Schema(self.name, tuple(Parameter(p.name, default=p.default) for p in declared), None)
        self.schema_text = str(self.schema)
        self.is_random = self.is_composite = self.mutates = self.has_effect = self.returns_view = False
        self._entry = target.apply
        names = {name for fn in (target.forward, target.setup_context) for name in getattr(code_of(fn), "co_names", ())}
        self.marks_dirty, self.marks_constant = "mark_dirty" in names, "mark_non_differentiable" in names

    @property
    def formula(self) -> library.Formula | None:
        """None if `forward` fills the context itself."""
        has_vjp = self.target.vjp is not torch.autograd.Function.vjp
        backward = self.target.vjp if has_vjp else self.target.backward
        return library.Formula(self.target.setup_context, backward) if self.has_setup_context else None

    def as_called(self, args: Sequence[object], kwargs: dict[str, object]) -> Operator:
        """Without `setup_context`, autograd fills in no default, and wants a gradient for each argument passed."""
        count = len(args)
        if self.has_setup_context or kwargs or count == len(self.schema.parameters):
            return self
        shorter = copy.copy(self)
        shorter.passed = count
        shorter._entry = lambda *values: self._entry(*values[:count])
        return shorter

    def why_untraceable(self) -> str | None:
        return None


def is_function_class(op: object) -> TypeIs[type[torch.autograd.Function]]:
    return isinstance(op, type) and issubclass(op, torch.autograd.Function)


def function_name(function: type) -> str:
    """What reports and bindings call a Function class."""
    return f"{function.__module__}::{function.__name__}"


def look_up(op: OpLike) -> Target | OpOverloadPacket:
    """The overload, packet or Function class that `op` stands for."""
    if isinstance(op, CustomOpDef):
        return library.overload_of(op)
    if isinstance(op, (OpOverload, OpOverloadPacket)) or is_function_class(op):
        return op
    if not isinstance(op, str):
        raise RegistrationError(
            f"{op!r} is not an op. Pass what torch.library.custom_op returned, torch.ops.ns.name or one of its "
            'overloads, the string "ns::name", or a torch.autograd.Function class.'
        )
    namespace, separator, rest = op.partition("::")
    if not (namespace and separator and rest):
        raise RegistrationError(f'{op!r} is not the name of an op. Write it as "ns::name" or "ns::name.overload".')
    try:
        found = functools.reduce(getattr, [namespace, *rest.split(".")], torch.ops)
    except (AttributeError, RuntimeError):
        found = None
    if not isinstance(found, (OpOverload, OpOverloadPacket)):
        near = difflib.get_close_matches(op, library.all_names(), n=1, cutoff=0.8)
        raise RegistrationError(
            f"{op} is an unknown op. Import the module or load the library that defines it first."
            + (f" Did you mean {near[0]}?" if near else "")
        )
    return found


def overload_for(packet: OpOverloadPacket, args: Sequence[object], kwargs: dict[str, object]) -> OpOverload:
    """The overload that a call with such arguments runs."""
    if len(overloads := packet.overloads()) == 1:
        return getattr(packet, overloads[0])
    try:
        return library.choose_overload(packet, args, kwargs)
    except RuntimeError as error:
        raise UnsupportedCallError(f"No overload of {library.name_of(packet)} fits this call: {brief(error)}") from None


def resolve(op: OpLike) -> Operator:
    target = look_up(op)
    if isinstance(target, OpOverloadPacket):
        name, overloads = library.name_of(target), target.overloads()
        if len(overloads) > 1:
            choices = ", ".join(f'"{name}.{overload}"' for overload in overloads)
            raise RegistrationError(f"{name} is ambiguous: it has {len(overloads)} overloads. Name one of {choices}.")
        return Operator(getattr(target, overloads[0]))
    return FunctionOperator(target) if isinstance(target, type) else Operator(target)
