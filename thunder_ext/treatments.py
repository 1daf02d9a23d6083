"""Which treatment each op has at the moment. `registry` fills the table, and the front ends read it."""

from __future__ import annotations

import functools

from . import bindings
from .errors import RegistrationError
from .lowering.derived import DerivedLowering, launches_triton
from .lowering.lowering import Lowering
from .lowering.translation import Decline, Translation
from .ops.operator import FunctionOperator, Operator, Target, function_name, is_function_class
from .planning.call import Treatment
from .planning.tracing import make_treatment
from .upstream import functions, library, triton
from .upstream.library import OpOverloadPacket

_NOT_REGISTERED = Decline(
    "it is not registered, and the function is not under Plugin",
    "Call thunder_ext.register(op, reference=...), or compile with thunder_ext.Plugin().",
)
_NOT_DERIVED = Decline("it has no reference, and `derive` is off", "Register it with a reference, or turn `derive` on.")

_registered: dict[Target, Treatment] = {}
# Changes with every registration, so that a compiled function knows when to look again.
edition = 0


def put(target: Target, treatment: Treatment | None) -> None:
    global edition
    if treatment is None:
        del _registered[target]
    else:
        _registered[target] = treatment
    if is_function_class(target):
        functions.note_change(target)
    edition += 1


def registered(target: Target) -> Treatment | None:
    return _registered.get(target)


def targets() -> list[Target]:
    return list(_registered)


def operator_of(target: Target) -> Operator:
    return FunctionOperator(target) if isinstance(target, type) else Operator(target)


def default_treatment(target: Target, *, fuse_backward: bool = False) -> Treatment:
    """For an op that is traced without having been registered: its binding, if it has one."""
    return bindings.treatment_for(operator_of(target), fuse_backward=fuse_backward)


class Finder:
    """The treatments for one function: an op's registration, or else if `binds` its binding or its kernels' meaning."""

    def __init__(self, *, binds: bool, fuse_backward: bool = False, derives: bool = True) -> None:
        self.binds, self.fuse_backward, self.derives = binds, fuse_backward, derives
        self._defaults: dict[Target, Treatment] = {}
        self._underived: dict[Target, Treatment] = {}
        self._launches = functools.cache(_launches_triton)

    def __call__(self, target: Target) -> Treatment:
        if (treatment := registered(target)) is None:
            if target not in self._defaults:
                self._defaults[target] = self._default(target)
            treatment = self._defaults[target]
        if not isinstance(treatment.lowering, DerivedLowering):
            return treatment
        if not self.derives:
            return self._underived.setdefault(target, _declining(target, _NOT_DERIVED))
        treatment.lowering = treatment.lowering.current()
        return treatment

    def _default(self, target: Target) -> Treatment:
        if self.binds:
            return default_treatment(target, fuse_backward=self.fuse_backward)
        return _declining(target, _NOT_REGISTERED)

    def knows(self, function: type) -> bool:
        """Whether an autograd.Function has a treatment. Any other runs as it is."""
        if registered(function) is not None:
            return True
        return self.binds and (bindings.knows(function_name(function)) or (self.derives and self._launches(function)))

    def is_unasked(self, target: Target | OpOverloadPacket) -> bool:
        """Whether it is no custom op to the user, and is traced only for its Triton kernels."""
        if isinstance(target, type):
            return registered(target) is None and not bindings.knows(function_name(target)) and self.knows(target)
        return library.name_of(target).startswith(f"{triton.NAMESPACE}::")


def _declining(target: Target, decline: Decline) -> Treatment:
    op = operator_of(target)
    return make_treatment(op, Lowering(op.schema, Translation()), gate=lambda device: decline)


def _launches_triton(function: type) -> bool:
    try:
        return launches_triton(FunctionOperator(function))
    except RegistrationError:
        return False
