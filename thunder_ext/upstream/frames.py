"""What is kept of one of Dynamo's compilations."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import _pytree as pytree

from ..reasons import Reason
from .library import OpOverloadPacket, Target
from .proxies import TensorSpec

if TYPE_CHECKING:
    from torch._dynamo.types import DynamoFrameType


# How the name begins of the frame that calls a function of `thunder.jit`.
ENTRY = "jitted_function_"


@dataclass(eq=False)
class Frame:
    """One compilation of a Python function."""

    code: CodeType
    # What tells apart the functions that share this code, as those do that one decorator has wrapped.
    variety: Hashable = None
    # Why no earlier compilation served, if there was one.
    failed_guard: str | None = None
    # Dynamo's words for each graph break.
    breaks: list[str] = field(default_factory=list)
    # The custom ops at which it broke its graph, and the Functions of ours that it traced into after all; and why.
    left_out: dict[Target | OpOverloadPacket, Reason] = field(default_factory=dict)
    is_compiled: bool = False
    has_graph: bool = False
    # By Dynamo's spelling: each tensor and plain constant among its arguments, and what it hands back untouched.
    arguments: dict[str, TensorSpec | str] = field(default_factory=dict)
    returned: list[str] = field(default_factory=list)
    # For an argument that is the same tensor as an earlier one, that one's spelling.
    repeated: dict[str, str] = field(default_factory=dict)
    # For an entry: the names that the function gives to the arguments which it is passed.
    roots: list[tuple[str, str]] = field(default_factory=list)

    @property
    def function(self) -> tuple[CodeType, Hashable]:
        return self.code, self.variety

    @property
    def is_an_entry(self) -> bool:
        """Whether it only calls `fn(*args, **kwargs)`, and is Dynamo's or ours."""
        return self.code.co_name.startswith(ENTRY) or self.code.co_filename.endswith("external_utils.py")

    def __str__(self) -> str:
        if self.code.co_name.startswith(ENTRY):
            return "the jitted function"
        name = self.code.co_name.removeprefix("torch_dynamo_resume_in_")
        return f"`{name}` ({self.code.co_filename}:{self.code.co_firstlineno})"


def variety_of(running: DynamoFrameType) -> tuple[object, ...]:
    values: Mapping[str, Any] = running.f_locals
    named, rest, _ = inspect.getargs(running.f_code)
    enclosed = (values.get(name) for name in running.f_code.co_freevars)
    first: Sequence[object] = ()
    if named:
        first = [values.get(named[0])]
    elif rest:
        first = values.get(rest, ())[:1]
    owners = (type(value) for value in first if isinstance(value, torch.nn.Module))
    wrapped = (inspect.unwrap(fn) for fn in enclosed if inspect.isfunction(fn))
    return *(getattr(fn, "__code__", None) for fn in wrapped), *owners


def note_arguments(running: DynamoFrameType, frame: Frame) -> None:
    found, first = frame.arguments, dict[int, str]()

    def add(spelling: str, value: Any, depth: int) -> None:
        if isinstance(value, torch.Tensor) and not value.is_nested:
            found[spelling] = TensorSpec.of(value)
            if first.setdefault(id(value), spelling) != spelling:
                frame.repeated[spelling] = first[id(value)]
        elif isinstance(value, (bool, int, float, str)):
            found[spelling] = repr(value)
        elif depth and pytree.is_namedtuple_instance(value):
            for name, item in zip(value._fields, value):
                add(f"{spelling}.{name}", item, depth - 1)
        elif depth and type(value) in (list, tuple, dict):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                add(f"{spelling}[{key!r}]", item, depth - 1)

    named, rest, keywords = inspect.getargs(running.f_code)
    for name in filter(None, (*named, rest, keywords)):
        add(f"L[{name!r}]", running.f_locals.get(name), depth=4)
    if frame.is_an_entry:
        fn: Any = running.f_locals.get("fn")
        with contextlib.suppress(TypeError, ValueError):
            parameters = inspect.signature(getattr(fn, "forward", fn)).parameters.values()
            names = (parameter.name for parameter in parameters if parameter.kind < parameter.VAR_POSITIONAL)
            frame.roots = [(f"L['args'][{n}]", name) for n, name in enumerate(names)]
        frame.roots += [("L['kwargs']", "L"), ("L['fn']._", "._")]


def headline(text: str) -> str:
    """The gist of one of Dynamo's messages."""
    first, *rest = text.strip().splitlines() or [""]
    explanations = (line.strip().removeprefix("Explanation: ") for line in rest if "Explanation: " in line)
    return ": ".join([first.strip().rstrip("."), *explanations][:2]).rstrip(".")[:400]
