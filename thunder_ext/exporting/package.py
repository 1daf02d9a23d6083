"""Compiling the package, and checking it before it is put in place."""

from __future__ import annotations

import functools
import math
import os
import pathlib
import tempfile
import threading
from collections.abc import Callable, Iterable

import torch
from torch.export import AdditionalInputs, ShapesCollection

from ..config import check_names
from ..errors import ExportError, OptionError, RegistrationError, brief
from ..ops.operator import FunctionOperator, OpLike, Target, resolve
from ..upstream import aoti, compilation
from . import parity
from .graph import DynamicShapes, Inliner, nodes, running_eagerly

# Inductor itself may call on these, and libtorch has them.
_PART_OF_LIBTORCH = ("inductor", "mkl", "mkldnn", "onednn", "quantized", "_quantized", "_c10d_functional")
# torch.export and Inductor keep their state in globals.
_lock = threading.RLock()


def export(
    model: Callable[..., object],
    args: tuple[object, ...],
    path: str | os.PathLike[str],
    *,
    dynamic_shapes: DynamicShapes = None,
    keep: Iterable[OpLike] = (),
    tolerance: float | None = None,
    **unknown: object,
) -> pathlib.Path:
    """Write an AOTInductor package in which each registered op is replaced by its reference, and return its path.

    The kernels are Inductor's, not nvFuser's. The package is compared with eager on `args` before it is put in place.
    The model, the arguments and, after a failure, an existing file are left as they were; the model's tensors are
    restored from a copy on the CPU. The model is exported in its current mode, without gradients.

    Here a reference may also multiply matrices, call other ops or return a data-dependent shape. It is an `ExportError`
    if a call's checker declines it for some allowed size, if it writes overlapping arguments, or if its op is random,
    returns a view or has a side effect. `TORCHINDUCTOR_VEC_ISA_OK=1` skips Inductor's probing of the CPU.

    Args:
        model: A module or a function, not jitted.
        args: Example arguments, on the device where the package will run.
        path: Where to write. It ends in ".pt2".
        dynamic_shapes: As for `torch.export.export`.
        keep: Ops to leave in place: a `triton_op`, or an op whose C++ library the program will load.
        tolerance: How far results may be from eager's, relative to their size. By default it follows the coarsest
            dtype: 1e-9 for float64, 1e-4 for float32, 4e-3 for float16 and TF32, and 3e-2 for bfloat16. Integers have
            to be equal unless a tolerance is given.
    """
    destination, kept = _destination(path), _kept(keep)
    _check_arguments(model, args)
    _check_options(dynamic_shapes, tolerance, unknown)
    if not isinstance(model, torch.nn.Module):
        model = _as_module(model)
    with _lock, torch.inference_mode(False), torch.no_grad():
        program, sandbox = Inliner(args, kept, tolerance).inline(model, dynamic_shapes)
        with running_eagerly():
            expected = sandbox.observe(model)
        # Beside the destination, so that putting it in place is one rename.
        with _folder_beside(destination) as folder:
            package = pathlib.Path(folder, destination.name)
            _compile(program, package, sandbox)
            _check_ops(package, kept)
            default = _default_tolerance(program)
            if (problem := parity.difference(_run(package, sandbox), expected, tolerance, default)) is not None:
                raise ExportError(
                    f"The package differs from eager on the example inputs: {problem}. If this is only rounding, pass "
                    "a larger tolerance=. Otherwise look for state that the model keeps outside its tensors."
                )
            os.replace(package, destination)
    return destination


def _destination(path: object) -> pathlib.Path:
    if not isinstance(path, (str, os.PathLike)) or (destination := pathlib.Path(path)).suffix != ".pt2":
        raise ExportError(f"{path!r} is not the path of a package. Pass a file name that ends in .pt2.")
    if destination.is_dir():
        raise ExportError(f"{destination} is a folder. Pass the name of a file.")
    if not destination.parent.is_dir():
        raise ExportError(f"There is no folder {destination.parent}. Create it first.")
    return destination


def _kept(keep: Iterable[OpLike]) -> set[Target]:
    if not isinstance(keep, (list, tuple, set, frozenset)):
        raise ExportError(f"keep= takes a list of ops, not {keep!r}. Write keep=[op].")
    try:
        ops = [resolve(op) for op in keep]
    except RegistrationError as error:
        raise ExportError(f"In keep=, {error}") from None
    for op in ops:
        if isinstance(op, FunctionOperator):
            raise ExportError(
                f"{op.full_name} cannot be kept, because an autograd.Function is Python. Take it out of keep=."
            )
    return {op.target for op in ops}


def _check_arguments(model: object, args: object) -> None:
    if not callable(model) or compilation.is_jitted(model):
        raise ExportError(
            f"A {type(model).__name__} cannot be exported. Pass the module or function itself, not jitted."
        )
    if not isinstance(args, tuple):
        raise ExportError(
            f"args must be a tuple of example arguments, not a {type(args).__name__}. Write (x,) for one."
        )


def _check_options(dynamic_shapes: object, tolerance: float | None, unknown: Iterable[str]) -> None:
    try:
        check_names(unknown, ("dynamic_shapes", "keep", "tolerance"), "export")
    except OptionError as error:
        raise ExportError(str(error)) from None
    if not isinstance(dynamic_shapes, (type(None), dict, tuple, list, ShapesCollection, AdditionalInputs)):
        raise ExportError(
            f"dynamic_shapes={dynamic_shapes!r} is of type {type(dynamic_shapes).__name__}. Pass a tuple or dict with "
            'an entry for each argument, such as ({0: torch.export.Dim("rows")},), or None.'
        )
    is_number = isinstance(tolerance, (int, float)) and not isinstance(tolerance, bool)
    if tolerance is not None and not (is_number and 0 <= tolerance < math.inf):
        raise ExportError(f"tolerance={tolerance!r} is not a finite number of at least 0. Pass one, or None.")


def _as_module(fn: Callable[..., object]) -> torch.nn.Module:
    class Function(torch.nn.Module):
        # Static, so that dynamic_shapes is matched with the function's own signature.
        forward = staticmethod(functools.wraps(fn)(lambda *args: fn(*args)))

    return Function()


def _folder_beside(destination: pathlib.Path) -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory(prefix=".export-", dir=destination.parent)
    except OSError as error:
        raise ExportError(f"{destination} cannot be written: {brief(error)}. Choose another folder.") from error


def _compile(program: torch.export.ExportedProgram, package: pathlib.Path, sandbox: parity.Sandbox) -> None:
    try:
        # Inductor tunes kernels by running them.
        with sandbox.restoring():
            aoti.compile_package(program, package)
    except Exception as error:
        raise ExportError(
            f"AOTInductor cannot compile the model: {brief(error)}. It needs a C++ compiler (set CXX to choose one), "
            "and for a GPU the CUDA toolkit (set CUDA_HOME)."
        ) from error


def _check_ops(package: pathlib.Path, kept: set[Target]) -> None:
    """The comparison runs in Python, where every op exists, so it cannot show one that came in while compiling."""
    for name in sorted(aoti.dispatched_ops(package)):
        if name.partition("::")[0] not in ("aten", *_PART_OF_LIBTORCH):
            op = resolve(name if "." in name else f"{name}.default").target
            if op not in kept or aoti.is_triton_op(op):
                raise ExportError(
                    f"{name} came into the package while it was compiled, and C++ would fail to load it. If a "
                    "triton_op calls it, register a reference for that op and do not keep it."
                )


def _default_tolerance(program: torch.export.ExportedProgram) -> float:
    graph = [*nodes(program.graph_module)]
    convolves = any(str(node.target).startswith("aten.conv") for node in graph)
    return parity.default_tolerance([node.meta.get("val") for node in graph], convolves=convolves)


def _run(package: pathlib.Path, sandbox: parity.Sandbox) -> dict[str, object]:
    try:
        return sandbox.observe(aoti.load_package(package))
    except Exception as error:
        raise ExportError(
            f"The package fails on the example inputs: {brief(error)}. Have the model take and return only tensors, "
            "in tuples, lists and dicts."
        ) from error
