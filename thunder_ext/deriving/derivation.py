"""What a launcher computes, for arguments of certain sizes, strides and values."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ..errors import brief
from ..upstream import fakes, library, triton
from .listening import READS_VALUES, TAKES_ADDRESS, Arguments, Function, Keywords, Listener, Stop
from .printing import Printer
from .program import Builder, Program, Tensor, leaves_of, mapped
from .refusal import Refused, limited
from .snapshots import is_foreign

# Liger's cross-entropy with its gradient takes about 3,500 steps.
_MOST_STEPS = 300_000

_Result = TypeVar("_Result")
# The new values of the inputs that a launcher overwrites, and its result.
Effects = tuple[list[Tensor], object]


@dataclass(frozen=True, eq=False)
class Given:
    """A tensor argument. Equal objects are one tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool = False

    def blank(self, device: torch.device) -> torch.Tensor:
        tensor = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)
        return tensor.requires_grad_(self.requires_grad)


def givens_in(tree: object) -> list[Given]:
    return [*dict.fromkeys(leaf for leaf in leaves_of(tree) if isinstance(leaf, Given))]


@dataclass(frozen=True)
class Derivation:
    # It takes one tensor for each `Given`.
    program: Program[Effects]
    # The inputs that the launcher overwrites.
    written: tuple[int, ...]
    # For each tensor of the launcher's result, the input that it is, if any.
    same_as: tuple[int | None, ...]
    # The inputs whose memory a result shares.
    viewed: frozenset[int]
    # The kernel of each launch, and how many torch calls compute something beside them.
    launches: tuple[str, ...]
    computations: int
    # What was taken for granted, and not proven.
    assumptions: tuple[str, ...]

    def source(self, name: str, parameters: Sequence[str], spellings: Sequence[str]) -> str:
        """A function with these parameters. `spellings` say where each input is among them."""
        printer = Printer(self.program, spellings, f"{spellings[0]}.device" if spellings else '"cuda"')
        updates, result = self.program.result
        lines = [f"# Assumes that {assumption}." for assumption in self.assumptions] + printer.lines
        numbers = iter(self.same_as)

        def as_returned(leaf: object) -> object:
            number = next(numbers) if isinstance(leaf, Tensor) else None
            return leaf if number is None else self.program.inputs[number]

        returned = printer.text(mapped(as_returned, result))
        if updates:
            # A value may be a view of an argument, so nothing is overwritten before all is computed.
            news = [f"new{number}" for number in self.written]
            lines += [f"{new} = {printer.operand(value)}.clone()" for new, value in zip(news, updates)]
            lines += [] if returned == "None" else [f"result = {returned}"]
            lines += [f"{spellings[number]}.copy_({new})" for number, new in zip(self.written, news)]
            returned = "None" if returned == "None" else "result"
        lines += [] if updates and returned == "None" else [f"return {returned}"]
        return "\n    ".join([f"def {name}({', '.join(parameters)}):", *lines]) + "\n"


def _on_either(attempt: Callable[[torch.device], _Result], first: torch.device) -> _Result:
    """A launcher may insist on CUDA tensors, or ask about their GPU. With no GPU only one of these can be granted."""
    try:
        return attempt(first)
    except Exception as error:
        is_final = isinstance(error, Refused) and error.kernel is not None
        if is_final or (first.type == "cuda" and torch.cuda.is_available()):
            raise
        if first.type == "cuda" and not isinstance(error, Refused):
            return attempt(torch.device("cpu"))
        with contextlib.suppress(Exception):
            return attempt(torch.device("cpu" if first.type == "cuda" else "cuda:0"))
        raise


@contextlib.contextmanager
def _as_refusals() -> Iterator[None]:
    try:
        yield
    except Refused:
        raise
    except fakes.NEEDS_DATA as error:
        raise Refused(READS_VALUES, _users_line(error)) from None
    except Exception as error:
        if isinstance(error, TypeError) and "unhashable" in str(error) and "SymInt" in str(error):
            raise Refused("looks up a size that varies in a cache or a dict", _users_line(error)) from None
        raise Refused(f"fails on tensors without data ({brief(error)})", _users_line(error)) from error


def _users_line(error: BaseException) -> str | None:
    line, frame = None, error.__traceback__
    while frame is not None:
        if not is_foreign(frame.tb_frame.f_globals.get("__name__")):
            line = f"{frame.tb_frame.f_code.co_filename}:{frame.tb_lineno}"
        frame = frame.tb_next
    return line


# It runs the launcher on the arguments. With `rebind(tensor, other)` it can say that two hold the same values.
Run = Callable[[Sequence[Any], Callable[[torch.Tensor, torch.Tensor], None]], object]


def derivation_of(
    run: Run, arguments: object, device: torch.device, autocast: dict[str, torch.dtype] | None = None
) -> Derivation:
    """`arguments` has a `Given` for each tensor. Raises Refused, and nothing else."""
    autocast = autocast or {}
    # A simulation's autocast applies only to tensors on the CPU.
    first = device if device.type == "cuda" or device.type in autocast else torch.device("cuda:0")
    with _as_refusals():
        return _on_either(functools.partial(_follow, run, arguments, autocast), first)


def _stop_at(op: str) -> None:
    raise Stop(Refused(f"calls {op}, whose effect cannot be followed"))


def _unless_custom(op: str) -> None:
    if not library.is_custom(op):
        raise Refused(f"calls {op}, whose effect cannot be followed")


@dataclass(frozen=True)
class _Outcome:
    """Of one way through a launcher."""

    listener: Listener
    values: Effects
    written: tuple[int, ...]
    same_as: tuple[int | None, ...]
    viewed: frozenset[int]
    # The result, with a shape and a dtype for each tensor.
    form: str


def _follow(run: Run, arguments: object, autocast: dict[str, torch.dtype], device: torch.device) -> Derivation:
    builder, inputs = Builder(), [Tensor(given.shape) for given in givens_in(arguments)]

    def outcome(*, answer: bool) -> _Outcome:
        return _outcome(Listener(device, builder, answer=answer), run, arguments, inputs, autocast, device)

    with fakes.unobserved(), fakes.faking(), limited(_MOST_STEPS):
        usual = outcome(answer=False)
        values = usual.values if usual.listener.question is None else _either(outcome(answer=True), usual)
        program = builder.finish(inputs, values)
    return Derivation(
        program,
        usual.written,
        usual.same_as,
        usual.viewed,
        tuple(usual.listener.launches),
        usual.listener.computations,
        tuple(sorted(usual.listener.assumptions)),
    )


def _outcome(
    listener: Listener,
    run: Run,
    arguments: object,
    inputs: Sequence[Tensor],
    autocast: dict[str, torch.dtype],
    device: torch.device,
) -> _Outcome:
    views = listener.views

    def rebind(tensor: torch.Tensor, other: torch.Tensor) -> None:
        with fakes.unobserved():
            views.write(tensor, views.read(other))

    blanks = {given: given.blank(device) for given in givens_in(arguments)}
    buffers = [*map(views.add, blanks.values(), inputs)]
    before = [buffer.contents for buffer in buffers]
    values = mapped(lambda leaf: blanks[leaf] if isinstance(leaf, Given) else leaf, arguments)
    with fakes.autocast(autocast), fakes.WithoutData(_stop_at):
        result = listener.follow(lambda: run(values, rebind))
    written = [number for number, buffer in enumerate(buffers) if buffer.contents is not before[number]]
    returned = [leaf for leaf in leaves_of(result) if isinstance(leaf, torch.Tensor)]
    places = {id(blank): number for number, blank in enumerate(blanks.values())}
    return _Outcome(
        listener,
        ([views.read(buffers[number].root) for number in written], listener.values_of(result)),
        tuple(written),
        tuple(places.get(id(tensor)) for tensor in returned),
        frozenset(number for number, buffer in enumerate(buffers) if buffer in map(views.buffer_of, returned)),
        repr(mapped(lambda x: (x.shape, x.dtype) if isinstance(x, torch.Tensor) else x, result)),
    )


def _either(short: _Outcome, usual: _Outcome) -> Effects:
    """A loss's backward takes a short cut if its gradient is 1. Both ways are computed, and one is chosen."""
    assert usual.listener.question is not None
    is_equal, launches = usual.listener.question
    effects = [(way.listener.question, way.written, way.same_as, way.viewed, way.form) for way in (short, usual)]
    if effects[0] != effects[1] or len(short.listener.launches) > launches:
        raise Refused(READS_VALUES)
    others = iter(leaves_of(short.values))

    def chosen(leaf: object) -> object:
        other = next(others)
        is_open = isinstance(leaf, Tensor) and other is not leaf
        return usual.listener.builder.pointwise(torch.where, is_equal, other, leaf) if is_open else leaf

    return mapped(chosen, usual.values)


class _KeepingSizes(fakes.TorchFunctionMode):
    """Python makes an int of a length, and everything around the call would then be compiled for each one."""

    def __torch_function__(
        self, func: Function, types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> object:
        if func is torch.Tensor.__len__ and args[0].ndim and isinstance(args[0].shape[0], torch.SymInt):
            raise Refused("takes `len` of a tensor whose length varies, where `shape[0]` would do")
        if func is torch.Tensor.data_ptr:
            raise Refused(TAKES_ADDRESS)
        return func(*args, **kwargs or {})


def predicted(run: Callable[[Sequence[object]], object], arguments: Sequence[object]) -> object:
    """What the launcher returns for tensors without data, whose sizes may be symbols. Raises Refused."""
    given = [leaf for leaf in leaves_of(arguments) if isinstance(leaf, torch.Tensor)]

    def like(device: torch.device, leaf: object) -> object:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device=device)

    def attempt(device: torch.device) -> object:
        with (
            triton.launches_go_to(lambda launch: fakes.forget_values(launch.arguments.values())),
            torch.no_grad(),
            fakes.WithoutData(_unless_custom),
            _KeepingSizes(),
        ):
            return run(mapped(functools.partial(like, device), arguments))

    if not given:
        raise Refused("takes no tensor")
    home = next((tensor.device for tensor in given if tensor.device.type == "cuda"), given[0].device)
    with _as_refusals():
        return mapped(functools.partial(like, home), _on_either(attempt, home))
