"""A model as an exported program that holds only ops which exist in C++."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeGuard

import torch
from torch.export import AdditionalInputs, ExportedProgram, ShapesCollection

from .. import bindings, treatments
from ..errors import ExportError, ThunderExtError, brief
from ..ops.operator import FunctionOperator, Operator, Target, function_name
from ..planning.call import Treatment
from ..upstream import aoti, library
from ..upstream.proxies import leaves, tensors
from . import parity
from .calls import UNDECLARED, Declined, Replacement

_BUILT_IN = ("aten", "prim", "prims")
# How deep references and composite ops may call further ops.
MAX_DEPTH = 6
# As `torch.export.export` takes them.
ShapesByArgument = dict[str, Any] | tuple[Any, ...] | list[Any] | None
DynamicShapes = ShapesByArgument | ShapesCollection | AdditionalInputs


def nodes(module: torch.nn.Module) -> Iterator[torch.fx.Node]:
    """Those of the branches, loops and autocast blocks too."""
    for part in module.modules():
        if isinstance(part, torch.fx.GraphModule):
            yield from part.graph.nodes


class Inliner:
    """Exports, puts a function in the place of each op, and exports again.

    A table of decompositions would be one pass less, but it leaves an op that writes in place where it is.
    """

    def __init__(self, args: tuple[object, ...], keep: Collection[Target], tolerance: float | None) -> None:
        self._args, self._keep, self._tolerance = args, keep, tolerance
        # Of the ops and Functions that the model has called.
        self._replacements: dict[Target, Replacement] = {}

    def inline(self, model: torch.nn.Module, dynamic_shapes: DynamicShapes) -> tuple[ExportedProgram, parity.Sandbox]:
        """Each replaced call has been compared with its op, on the tensors that the example inputs lead to."""
        shapes: ShapesByArgument
        if isinstance(dynamic_shapes, (ShapesCollection, AdditionalInputs)):
            # These know tensors by identity, and only copies are exported.
            shapes = dynamic_shapes.dynamic_shapes(model, self._args)
        else:
            shapes = dynamic_shapes
        program = self._export(model, shapes)
        sandbox = parity.Sandbox(program, self._args)
        if self._replacements:
            self._compare(model, sandbox)
        for depth in range(MAX_DEPTH + 1):
            module = program.module()
            if not (replaced := self._replace_ops(module)):
                break
            if depth == MAX_DEPTH:
                raise ExportError(
                    f"{replaced[0]} is still there after {MAX_DEPTH} rounds of replacing ops by their references. "
                    "Write its reference in plain PyTorch, without calling the op itself."
                )
            program = self._export(module, _by_position(model, self._args, shapes))
            self._compare(module, sandbox)
        for replacement in self._replacements.values():
            replacement.check_binding()
        return program, sandbox

    def _export(self, module: torch.nn.Module, dynamic_shapes: ShapesByArgument) -> ExportedProgram:
        try:
            with self._replacing_functions():
                # Given one tensor twice, torch.export would read both inputs from one of them.
                args = parity.copies(self._args)
                return torch.export.export(module, args, dynamic_shapes=dynamic_shapes, strict=False)
        except ThunderExtError:
            raise
        except Exception as error:
            if not (names := sorted({replacement.op.full_name for replacement in self._replacements.values()})):
                raise ExportError(
                    f"torch.export cannot trace the model: {brief(error)}. Check the arguments and dynamic_shapes. "
                    "A kernel that is launched directly has to be wrapped in an op with a fake kernel and a reference."
                ) from error
            raise ExportError(
                f"torch.export cannot trace the model with the references of {', '.join(names)}: {brief(error)}. If a "
                "reference or a checker depends on a dynamic size, narrow dynamic_shapes to the sizes that it covers."
            ) from error

    def _compare(self, module: torch.nn.Module, sandbox: parity.Sandbox) -> None:
        """On real tensors, each stand-in runs both its op and the reference."""
        with sandbox.restoring(), self._replacing_functions(), running_eagerly():
            module(*parity.copies(self._args))

    def _replace_ops(self, module: torch.nn.Module) -> list[str]:
        """Returns the names of the ops that were replaced. Raises if any can be neither replaced nor kept."""
        replaced, problems = [], {}
        for node in nodes(module):
            for wrapped in filter(_is_foreign, leaves([*node.args, *node.kwargs.values()])):
                problems[Operator(wrapped).full_name] = (
                    f"it is wrapped in {node.target}. Export the original model, not a decomposed program"
                )
            if not _is_foreign(node.target):
                continue
            treatment = _treatment(node.target)
            op, device = treatment.op, _device(node)
            if op.target in self._keep and not op.is_composite:
                problem = _why_not_kept(op, device)
            elif (reason := _why_not_replaced(treatment, device)) is None or op.is_composite:
                node.target, problem = self._stand_in(treatment, reason is None, node.meta.get("val")), None
                replaced.append(op.full_name)
            elif _why_not_kept(op, device) is not None:
                problem = reason
            else:
                # A Triton kernel is compiled into the package, so it asks nothing of the user.
                linked = f'Or pass keep=["{op.full_name}"], and load its C++ library in the program'
                problem = None if aoti.is_triton_op(op.target) else f"{reason}. {linked}"
            if problem is not None:
                problems[op.full_name] = problem
        if problems:
            listed = "".join(f"\n  {name}: {problem}." for name, problem in problems.items())
            raise ExportError(f"These ops would be left in the package, and C++ would fail to load it:{listed}")
        for part in module.modules():
            if isinstance(part, torch.fx.GraphModule):
                part.recompile()
        return replaced

    def _stand_in(self, treatment: Treatment, by_reference: bool, declared: object) -> Callable[..., object]:
        op = treatment.op

        def stand_in(*args: object, **kwargs: object) -> object:
            try:
                if by_reference:
                    return self._answer(treatment, op.schema.bind(args, kwargs), declared, op)
            except Declined:
                if not op.is_composite:
                    raise
            return aoti.decompose(op.target, args, kwargs)

        return stand_in

    def _answer(
        self,
        treatment: Treatment,
        values: Sequence[object],
        declared: object,
        original: Callable[[Sequence[object]], object],
    ) -> object:
        replacement = self._replacements.setdefault(treatment.op.target, Replacement(treatment, self._tolerance))
        if torch.compiler.is_exporting():
            return replacement(values, declared)
        return replacement.compare(values, declared, original)

    @contextlib.contextmanager
    def _replacing_functions(self) -> Iterator[None]:
        """An `autograd.Function` leaves no node to replace, so its `forward` is swapped while the model runs."""
        found = {
            function: _treatment(function) for function in _subclasses(torch.autograd.Function) if _is_known(function)
        }
        forwards = {function: self._forward(t) for function, t in found.items() if t.lowering.reference is not None}
        with contextlib.ExitStack() as stack:
            for function, forward in forwards.items():
                if "forward" in vars(function):
                    stack.callback(setattr, function, "forward", vars(function)["forward"])
                else:
                    stack.callback(delattr, function, "forward")
                function.forward = staticmethod(forward)
            yield

    def _forward(self, treatment: Treatment) -> Callable[..., object]:
        op, thread = treatment.op, threading.get_ident()
        assert isinstance(op, FunctionOperator)
        original, start = op.target.forward, 0 if op.has_setup_context else 1

        @functools.wraps(original)
        def forward(*args: object, **kwargs: object) -> object:
            if threading.get_ident() == thread:
                values = op.schema.bind(args[start:], kwargs)
                # A call that is declined is traced through, as that of any other Function is.
                with contextlib.suppress(Declined):
                    return self._answer(treatment, values, UNDECLARED, lambda _: original(*args, **kwargs))
            return original(*args, **kwargs)

        return forward


@contextlib.contextmanager
def running_eagerly() -> Iterator[None]:
    try:
        yield
    except ThunderExtError:
        raise
    except Exception as error:
        raise ExportError(
            f"The model fails in eager on the example inputs, so there is nothing to compare a package with: "
            f"{brief(error)}. Give it inputs on a device for which its ops have kernels."
        ) from error


def _by_position(
    model: torch.nn.Module, args: tuple[object, ...], dynamic_shapes: ShapesByArgument
) -> tuple[object, ...] | None:
    """An entry for each argument. An exported module has a parameter for each, where the model may have `*args`."""
    if not dynamic_shapes:
        return None
    signature = inspect.signature(model.forward)
    given = signature.bind(*args).arguments
    by_name = dynamic_shapes if isinstance(dynamic_shapes, dict) else dict(zip(given, dynamic_shapes))
    entries: list[object] = []
    for name in given:
        is_rest = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        entries += by_name[name] if is_rest else [by_name[name]]
    return tuple(entries)


def _is_foreign(target: object) -> TypeGuard[library.OpOverload]:
    return isinstance(target, library.OpOverload) and target.namespace not in _BUILT_IN


def _treatment(target: Target) -> Treatment:
    return treatments.registered(target) or treatments.default_treatment(target)


def _subclasses(base: type[torch.autograd.Function]) -> set[Any]:
    return {found for child in base.__subclasses__() for found in (child, *_subclasses(child))}


def _is_known(function: type[torch.autograd.Function]) -> bool:
    return treatments.registered(function) is not None or function_name(function) in bindings.known()


def _device(node: torch.fx.Node) -> torch.device:
    """The device whose kernel the dispatcher would pick."""
    devices = [tensor.device for tensor in tensors([n.meta.get("val") for n in (*node.all_input_nodes, node)])]
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def _why_not_replaced(treatment: Treatment, device: torch.device) -> str | None:
    op = treatment.op
    if op.has_effect:
        return "it is there for its side effect, which a package cannot have. Leave the call out when exporting"
    if op.is_random:
        return "it is a random op, and a reference would draw other numbers. Pass the random numbers in as a tensor"
    if op.returns_view:
        return "it returns a view, which a reference cannot stand for. Take the view with built-in ops"
    if treatment.lowering.reference is not None:
        return None
    register = f'thunder_ext.register("{op.full_name}", reference=...)'
    if treatment.lowering.translator is not None:
        return f"it has an nvFuser translator but no reference. Pass one beside the translator: {register}"
    if treatment.gate is not None and (decline := treatment.gate(device)) is not None:
        return f"{decline.reason}. Say what it computes with {register}"
    return f"it has no reference. Say what it computes with {register}"


def _why_not_kept(op: Operator, device: torch.device) -> str | None:
    if op.has_effect:
        return "it is there for its side effect, and Inductor may drop it. Leave the call out when exporting"
    if aoti.is_triton_op(op.target):
        reason = None if device.type == "cuda" else "a triton_op can be kept only on a GPU"
    else:
        reason = aoti.why_not_in_cpp(op.target, device)
    return reason and f"it cannot be kept, because {reason}. Take it out of keep=, and register a reference for it"
