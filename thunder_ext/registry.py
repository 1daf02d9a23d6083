"""Registering ops for every compiled function in the process."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Literal

from . import bindings, treatments
from .errors import FallbackWarning, OptionError, RegistrationError
from .frontends.jit import handover
from .lowering.derived import DerivedLowering
from .lowering.lowering import Lowering
from .lowering.translation import Decline, Fittable, Translation
from .ops.operator import Operator, OpLike, Target, resolve
from .planning.call import Treatment
from .planning.tracing import make_treatment
from .upstream import nvfuser, versions
from .upstream.steps import Symbol

Backward = Literal["original", "fused"]
Checker = Callable[..., bool | Decline]

_lock = threading.RLock()
_registrations: dict[Target, Registration] = {}


class Registration:
    """What `register` returns. Leaving a `with` block removes it."""

    def __init__(self, treatment: Treatment, site: str, has_own_translation: bool) -> None:
        self._treatment, self._site, self._has_own_translation = treatment, site, has_own_translation

    @property
    def symbol(self) -> Symbol:
        """The op's symbol in traces. It can be called in a jitted function as the op can."""
        return self._treatment.symbol

    def remove(self) -> None:
        """Undo it, also under the backend, but not in traces that `thunder.jit` has. A second call does nothing."""
        with _lock:
            if _registrations.get(target := self._treatment.op.target) is self:
                del _registrations[target]
                treatments.put(target, None)

    def _install(self) -> None:
        _registrations[self._treatment.op.target] = self
        treatments.put(self._treatment.op.target, self._treatment)

    def __enter__(self) -> Registration:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        return f"<Registration of {self._treatment.op.full_name} at {self._site}>"


def register(
    op: OpLike,
    translator: Callable[..., object] | Fittable | None = None,
    checker: Checker | None = None,
    *,
    reference: Callable[..., object] | None = None,
    backward: Backward = "original",
) -> Registration:
    """Make `op` a symbol of Thunder's, and let nvFuser fuse the calls that it can.

    Args:
        op: What `torch.library.custom_op` returned, an overload, a packet with one overload, "ns::name", or a
            `torch.autograd.Function` class. An op that returns anything needs a fake kernel.
        translator: `translator(*op_args, fd, lc_to_nv_map)`, or a family from `thunder_ext.translators`.
        checker: `checker(*op_args)` returns True, False or `Decline(reason)`. It can only narrow what fuses.
        reference: The op in plain PyTorch. Without a translator, one is derived from it.
        backward: "original" calls the op's own backward; "fused" lets the gradient fuse too.

    With no translator and no reference a known binding is used, or else a reference is derived from the op's Triton
    kernels. Failing both, the original op runs in the trace.

    These functions get the op's arguments in schema order, with defaults filled in. They may omit trailing parameters
    that have defaults; a call that passes another value there is declined. Their results are cast to the dtypes that
    the op's fake kernel declares.
    """
    if (problem := versions.problem()) is not None:
        raise RegistrationError(f"{op} cannot be registered: {problem}")
    operator = resolve(op)
    fuse_backward = wants_fused_backward(backward, operator.full_name)
    if (problem := operator.why_untraceable()) is not None:
        raise RegistrationError(problem)
    has_own = translator is not None or reference is not None
    if has_own:
        lowering = _lowering(operator, translator, checker, reference)
        treatment = make_treatment(operator, lowering, fuse_backward=fuse_backward)
    else:
        treatment = bindings.treatment_for(operator, fuse_backward=fuse_backward)
        if isinstance(treatment.lowering, DerivedLowering):
            treatment.lowering = DerivedLowering(operator, checker)
        else:
            treatment.lowering = _lowering(operator, treatment.lowering.translation, checker, None)
    if treatment.lowering.has_author:
        _warn_if_nvfuser_is_missing()
    registration = Registration(treatment, _call_site(), has_own)
    with _lock:
        if (earlier := _registrations.get(operator.target)) is not None:
            raise RegistrationError(
                f"{operator.full_name} is already registered, at {earlier._site}. Call remove() on that "
                "registration, or thunder_ext.unregister(op), first."
            )
        handover.install()
        registration._install()
    return registration


def unregister(op: OpLike) -> None:
    """Remove the registration of `op`, if it has one."""
    if (registration := _registrations.get(resolve(op).target)) is not None:
        registration.remove()


def register_custom_op(op: OpLike) -> Symbol:
    """The first call of Thunder's two-call form: `register(op).symbol`."""
    return register(op).symbol


def register_nvfuser_translator(
    symbol: Symbol, translator: Callable[..., object] | Fittable, checker: Checker | None = None
) -> None:
    """The second call of Thunder's two-call form: give a registered op its translator.

    Translators that were written for Thunder's own form work unchanged.
    """
    with _lock:
        registration = next((r for r in _registrations.values() if r.symbol is symbol), None)
        if registration is None:
            raise RegistrationError(
                f"{symbol!r} is not the symbol of a registered op. Pass what thunder_ext.register_custom_op returned."
            )
        treatment = registration._treatment
        if registration._has_own_translation:
            raise RegistrationError(
                f"{treatment.op.full_name} already has a translator. Unregister it, then register it again."
            )
        if translator is None:
            raise RegistrationError(f"The translator for {treatment.op.full_name} must be a function, not None.")
        lowering = _lowering(treatment.op, translator, checker, None)
        _warn_if_nvfuser_is_missing()
        treatment.lowering, treatment.gate, registration._has_own_translation = lowering, None, True
        registration._install()


@contextlib.contextmanager
def isolated_registrations() -> Iterator[None]:
    """On leaving, the registry is as it was: new registrations are removed, and removed or changed ones are back."""
    with _lock:
        before = {
            target: (found, found._has_own_translation, found._treatment.lowering, found._treatment.gate)
            for target, found in _registrations.items()
        }
    try:
        yield
    finally:
        with _lock:
            for target, found in list(_registrations.items()):
                if target not in before or before[target][0] is not found:
                    found.remove()
            for target, (found, has_own_translation, lowering, gate) in before.items():
                treatment = found._treatment
                if target not in _registrations or treatment.lowering is not lowering:
                    found._has_own_translation, treatment.lowering, treatment.gate = has_own_translation, lowering, gate
                    found._install()


def wants_fused_backward(backward: str, subject: str) -> bool:
    if backward not in ("original", "fused"):
        raise OptionError(f'{subject}: backward={backward!r} is unknown. Pass "original" or "fused".')
    return backward == "fused"


def _lowering(
    op: Operator,
    translator: Callable[..., object] | Fittable | None,
    checker: Checker | None,
    reference: Callable[..., object] | None,
) -> Lowering:
    translation = translator.fit(op.schema) if isinstance(translator, Fittable) else Translation(translator)
    if reference is not None:
        translation = dataclasses.replace(translation, reference=reference)
    return Lowering(op.schema, translation, checker)


def _call_site() -> str:
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__") == __name__:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


@functools.cache
def _warn_if_nvfuser_is_missing() -> None:
    if (reason := nvfuser.why_missing()) is not None:
        warnings.warn(f"Every op will run its original kernel, because {reason}.", FallbackWarning, 3)
