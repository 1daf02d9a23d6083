"""One case, compiled with default settings and no bindings: through its caller, and each of its launches alone."""

from __future__ import annotations

import contextlib
import functools
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from triton.runtime.jit import JITFunction

import thunder_ext
from thunder_ext import bindings
from thunder_ext.errors import brief
from thunder_ext.upstream.proxies import tensors
from thunder_ext.upstream.triton import Launch

from ..measuring import kernel_launches
from .cases import Case, Inputs
from .counting import TOLERANCES, Row

# Anything larger is a mask's filler, or memory that nothing has written.
_MEANINGFUL = 1e8
_TIMINGS = 3
_OPTIONS = ("num_warps", "num_stages", "maxnreg", "enable_fp_fusion")


def _copies(values: Sequence[Any]) -> list[Any]:
    """With the same strides. Equal views become one tensor, and others share memory as before."""
    storages: dict[int, torch.UntypedStorage] = {}
    views: dict[object, Tensor] = {}

    def copy(x: Tensor) -> Tensor:
        storage = storages.setdefault((old := x.untyped_storage()).data_ptr(), old.clone())
        twin = x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())
        return views.setdefault((x.data_ptr(), x.shape, x.stride(), x.dtype), twin.requires_grad_(x.requires_grad))

    return [copy(value) if isinstance(value, Tensor) else value for value in values]


@dataclass(frozen=True)
class Noted:
    launch: Launch
    # Such as `num_warps`.
    options: dict[str, object]


@contextlib.contextmanager
def _noting(launches: dict[str, Noted]) -> Iterator[None]:
    """The first launch of each kernel, by "module::name", with its arguments as they were before it."""
    stock = JITFunction.run

    def run(kernel: Any, *args: object, grid: Any, **kwargs: object) -> object:
        if (name := f"{kernel.fn.__module__}::{kernel.fn.__name__}") not in launches:
            named = dict(zip(kernel.arg_names, args)) | {key: kwargs[key] for key in kernel.arg_names if key in kwargs}
            values = _copies([x.detach() if isinstance(x, Tensor) else x for x in named.values()])
            launch = Launch(kernel, tuple(grid(named) if callable(grid) else grid), dict(zip(named, values)))
            launches[name] = Noted(launch, {key: kwargs[key] for key in _OPTIONS if key in kwargs and key not in named})
        return stock(kernel, *args, grid=grid, **kwargs)

    with mock.patch.object(JITFunction, "run", run):
        yield


@dataclass(frozen=True)
class Outcome:
    """Of a forward and its backward."""

    tensors: list[Tensor]
    # By "forward" and "backward".
    launches: dict[str, dict[str, Noted]]


def _outcome(fn: Callable[..., object], args: Sequence[object]) -> Outcome:
    args = _copies(args)
    launches: dict[str, dict[str, Noted]] = {"forward": {}, "backward": {}}
    random.seed(0)
    torch.manual_seed(0)
    with _noting(launches["forward"]):
        results = tensors(fn(*args))
    # A backward may overwrite them.
    kept = [y.detach().clone() for y in results]
    trained, outputs = ([x for x in tensors(tree) if x.requires_grad] for tree in (args, results))
    if outputs:
        weights = [torch.randn(y.shape).bfloat16().to(y) for y in outputs]
        with _noting(launches["backward"]):
            kept += tensors(torch.autograd.grad(outputs, trained, weights, allow_unused=True))
    return Outcome(kept, launches)


def error_of(got: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The worst element's, over its size plus its tensor's root mean square. Infinite if only one side has a NaN."""
    worst = 0.0
    for ours, theirs in zip(got, expected, strict=True):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return torch.inf
        ours, theirs = ours.double(), theirs.double()
        differs = ~ours.isclose(theirs, rtol=0, atol=0, equal_nan=True)
        scale = theirs[theirs.abs() < _MEANINGFUL].square().mean().sqrt()
        errors = ((ours - theirs).abs() / (theirs.abs() + scale))[differs].nan_to_num(torch.inf, torch.inf)
        worst = max([worst, *errors.topk(min(1, len(errors))).values.tolist()])
    return worst


def _between_neighbours(
    fn: Callable[..., object], args: Sequence[object]
) -> tuple[Callable[..., object], list[object]]:
    """Each tensor is halved on its way in and doubled on its way out, which is exact. So it starts out doubled."""
    distinct = [*{id(x): x for x in tensors(args)}.values()]
    # A product would give a view with gaps other strides.
    scaled = [x.is_floating_point() and (x * 2).stride() == x.stride() for x in distinct]
    places = [next((n for n, x in enumerate(distinct) if x is arg), None) for arg in args]
    others = [None if isinstance(arg, Tensor) else arg for arg in args]

    def model(*given: Tensor) -> list[Tensor]:
        made = [x * 0.5 if is_scaled else x for x, is_scaled in zip(given, scaled)]
        results = fn(*[other if place is None else made[place] for place, other in zip(places, others)])
        return [y * 2 for y in (results if isinstance(results, (tuple, list)) else [results]) if isinstance(y, Tensor)]

    doubled = [(x.detach() * 2).requires_grad_(x.requires_grad) if each else x for x, each in zip(distinct, scaled)]
    return model, [*doubled]


def _kernel_us(fn: Callable[..., object], args: Sequence[object]) -> float:
    given = _copies(args)
    trained = [x for x in tensors(given) if x.requires_grad]

    def step() -> None:
        if outputs := [y for y in tensors(fn(*given)) if y.requires_grad]:
            torch.autograd.grad(outputs, trained, [y.detach().clone() for y in outputs], allow_unused=True)

    # These gradients may have a new layout, whose first call makes comparisons.
    step()
    # Other trials share the GPU, and can only make a run slower.
    return min(sum(us for _, us in kernel_launches(step)) for _ in range(_TIMINGS))


def _compared(model: Callable[..., object], args: Sequence[object], expected: Outcome) -> Row:
    """A kernel has fused if the report says so, and the compiled model no longer launches it."""
    torch.compiler.reset()
    on_gpu = torch.cuda.is_available()
    compiled = torch.compile(model, backend="thunder_ext", options={"simulate": not on_gpu})
    with warnings.catch_warnings(record=True) as caught, mock.patch.object(bindings, "known", dict):
        warnings.simplefilter("always", thunder_ext.FallbackWarning)
        first, second = _outcome(compiled, args), _outcome(compiled, args)
    calls = thunder_ext.explain(compiled).calls
    fallbacks = [str(each.message) for each in caught if each.category is thunder_ext.FallbackWarning]
    reasons = fallbacks + [call.reason or call.unconfirmed or call.backward_reason for call in calls]
    has_fused = not fallbacks and any(call.fused and call.derived and not call.unconfirmed for call in calls)
    row: Row = {
        "fused": [
            [kernel, phase]
            for phase, launches in expected.launches.items()
            for kernel in launches
            if has_fused and kernel not in second.launches[phase]
        ],
        "error": max(error_of(each.tensors, expected.tensors) for each in (first, second)),
        "reason": next(filter(None, reasons), None),
    }
    if row["error"] > TOLERANCES["bfloat16"]:
        exact = _outcome(model, [*map(_widened, args)])
        rounded = [ideal.to(each.dtype) for ideal, each in zip(exact.tensors, expected.tensors)]
        row["real_error"] = error_of(expected.tensors, rounded)
        row["own_error"] = max(error_of(each.tensors, rounded) for each in (first, second))
    if on_gpu and has_fused:
        row |= {"us": _kernel_us(compiled, args), "eager_us": _kernel_us(model, args)}
    return row


def _widened(value: object) -> object:
    if not isinstance(value, Tensor) or value.dtype is not torch.bfloat16:
        return value
    return value.detach().float().requires_grad_(value.requires_grad)


def _trial(model: Callable[..., object], args: Sequence[object], expected: Outcome) -> Row:
    try:
        return _compared(model, args, expected)
    except Exception as error:
        return {"fused": [], "failure": brief(error)}


def _alone(noted: Noted, place: list[str]) -> Row:
    launch, options = noted.launch, noted.options
    kernel, grid, names = launch.kernel, launch.grid, [*launch.arguments]
    before = [*launch.arguments.values()]
    after = _copies(before)
    kernel[grid](**dict(zip(names, after)), **options)
    is_written = [isinstance(x, Tensor) and error_of([x], [y]) > 0 for x, y in zip(before, after)]

    def launcher(*args: object) -> list[object]:
        kernel[grid](**dict(zip(names, args)), **options)
        return [x for x, written in zip(args, is_written) if written]

    model, args = _between_neighbours(launcher, before)
    row = _trial(model, args, _outcome(model, args))
    return row | {"fused": [place] if row["fused"] else []}


def trials(package: str, case: Case, new: Inputs, kernels: Sequence[str]) -> Iterator[tuple[Row, Callable[[], Row]]]:
    """What each is about, and a function that makes it. Only `kernels` are tried alone."""
    torch.manual_seed(0)
    model, args = _between_neighbours(case.function(package, new), case.arguments(new))
    expected = _outcome(model, args)
    launched = [[name, phase] for phase, found in expected.launches.items() for name in found if name in kernels]
    for name, phase in launched:
        alone = functools.partial(_alone, expected.launches[phase][name], [name, phase])
        yield {"way": "alone", "launched": [[name, phase]]}, alone
    yield {"way": "caller", "launched": launched}, functools.partial(_trial, model, args, expected)
