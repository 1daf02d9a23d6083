"""Which treatment each op has at the moment. `registry` fills the table, and the front ends read it."""

from __future__ import annotations

from typing import Any

from . import bindings
from .lowering.lowering import Lowering
from .lowering.translation import Decline, Translation
from .ops.operator import FunctionOperator, Operator, function_name, is_function_class
from .planning.call import Treatment
from .planning.tracing import make_treatment
from .upstream import functions

_registered: dict[Any, Treatment] = {}
# Changes with every registration, so that a compiled function knows when to look again.
edition = 0


def put(target: Any, treatment: Treatment | None) -> None:
    global edition
    if treatment is None:
        del _registered[target]
    else:
        _registered[target] = treatment
    if is_function_class(target):
        functions.note_change(target)
    edition += 1


def registered(target: Any) -> Treatment | None:
    return _registered.get(target)


def targets() -> list[Any]:
    return list(_registered)


def operator_of(target: Any) -> Operator:
    return FunctionOperator(target) if is_function_class(target) else Operator(target)


def default_treatment(target: Any, *, fuse_backward: bool = False) -> Treatment:
    """For an op that is traced without having been registered: its binding, if it has one."""
    return bindings.treatment_for(operator_of(target), fuse_backward=fuse_backward)


class Finder:
    """The treatments for one function: an op's registration, or else its binding if `binds`."""

    def __init__(self, *, binds: bool, fuse_backward: bool = False) -> None:
        self.binds, self.fuse_backward = binds, fuse_backward
        self._defaults: dict[Any, Treatment] = {}

    def __call__(self, target: Any) -> Treatment:
        if (treatment := registered(target)) is not None:
            return treatment
        if target not in self._defaults:
            self._defaults[target] = self._default(target)
        return self._defaults[target]

    def _default(self, target: Any) -> Treatment:
        if self.binds:
            return default_treatment(target, fuse_backward=self.fuse_backward)
        remedy = "Call thunder_ext.register(op, reference=...), or compile with thunder_ext.Plugin()."
        op, decline = operator_of(target), Decline("it is not registered, and the function is not under Plugin", remedy)
        return make_treatment(op, Lowering(op.schema, Translation()), gate=lambda device: decline)

    def knows(self, function: type) -> bool:
        """Whether an autograd.Function has a treatment. Any other runs as it is."""
        return registered(function) is not None or (self.binds and bindings.knows(function_name(function)))
