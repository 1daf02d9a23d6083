"""What a function's code shows without being run: whether it reaches a Triton kernel, and the state around it."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import random
import sys
import textwrap
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..errors import brief
from ..upstream import library, liger, triton
from .watching import Line

_MOST_FUNCTIONS = 200
_FOREIGN = frozenset({*sys.stdlib_module_names, "torch", "triton", "numpy", "packaging", "thunder", "thunder_ext"})
_PLAIN = (bool, int, float, str, type(None), torch.dtype)
_STORING = frozenset("append extend insert setdefault update add pop".split())  # noqa: SIM905
_FACTORIES = frozenset("empty zeros ones full arange tensor randn rand linspace eye".split())  # noqa: SIM905
_UNREPEATABLE = ("random", "numpy.random", "secrets", "time", "uuid")
_MISSING = object()


@dataclass
class Scan:
    launches: bool = False
    # Why it cannot be run on tensors without data, or be left out of later calls. It continues "the launcher ...".
    objection: str | None = None
    # The objections that hold only for a call that comes to their line.
    forbidden: dict[Line, str] = field(default_factory=dict)
    # Each reads a plain value that it gets from outside its arguments.
    readers: dict[object, Callable[[], object]] = field(default_factory=dict)

    def state(self) -> str:
        return "".join(f"{read()!r};" for read in self.readers.values())


@dataclass
class _Findings(Scan):
    # By the id of a value that cannot be guarded: the lines that name it, and the objection to changing it.
    uses: dict[int, list[Line]] = field(default_factory=dict)
    changed: dict[int, str] = field(default_factory=dict)

    def note_change(self, line: Line, value: object, objection: str) -> None:
        self.forbidden[line] = self.changed[id(value)] = objection

    def finished(self, reached: Iterable[object]) -> Scan:
        # What a launcher keeps may decide whether it comes to the line that changes it.
        reading = {line: objection for key, objection in self.changed.items() for line in self.uses.get(key, ())}
        forbidden, objection = reading | self.forbidden, self.objection
        if forbidden and objection is None and any(map(_may_clean_up, reached)):
            objection = next(iter(forbidden.values()))
        return Scan(self.launches, objection, forbidden, self.readers)


def scan(function: object) -> Scan:
    """It follows the names in the code, through globals, closures, modules and classes."""
    found = _Findings()
    seen: dict[int, object] = {}
    waiting = [function] if triton.is_imported() else []
    while waiting and len(seen) < _MOST_FUNCTIONS:
        if id(value := waiting.pop(0)) not in seen:
            seen[id(value)] = value
            found.launches |= triton.is_kernel(value)
            try:
                waiting += filter(_may_launch, _reached(value, found))
            except Exception as error:  # Some objects raise at any look.
                found.objection = f"uses an object that cannot be inspected ({brief(error)})"
    if any(id(value) not in seen for value in waiting):
        found.objection = f"reaches more than {_MOST_FUNCTIONS} functions, too many to look through"
    return found.finished(seen.values())


def _may_launch(value: object) -> bool:
    return triton.is_kernel(value) or (callable(value) and not isinstance(value, (type, types.BuiltinFunctionType)))


def _reached(value: Any, found: _Findings) -> Iterator[object]:
    if isinstance(value, library.CustomOpDef):
        yield library.cuda_kernel_of(library.overload_of(value))
    elif isinstance(value, library.OpOverloadPacket):
        yield from (getattr(value, name) for name in value.overloads())
    elif isinstance(value, library.OpOverload):
        yield library.cuda_kernel_of(value)
    elif isinstance(value, functools.partial):
        yield value.func
    elif isinstance(value, types.MethodType):
        yield value.__func__
    elif isinstance(value, types.FunctionType):
        yield from _named_by(value, found)
    elif hasattr(type(value), "cache_clear") and isinstance(inner := value.__wrapped__, types.FunctionType):
        if _FACTORIES.intersection(inner.__code__.co_names):
            found.objection = f"keeps a tensor in the cache of `{inner.__name__}`"
        yield inner


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def is_foreign(module: object) -> bool:
    """For a module's name: whether no launcher is written there."""
    return str(module).partition(".")[0] in _FOREIGN


def _named_by(function: types.FunctionType, found: _Findings) -> Iterator[object]:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    if is_foreign(function.__globals__.get("__name__")):
        yield from map(_contents, cells.values())  # It may be a decorator's wrapper.
        return
    for code in _codes(function.__code__):
        instructions = [*dis.get_instructions(code)]
        # What the last instruction has loaded, if that is from outside the function.
        outer: _Outer | None = None
        starts, line = dict(dis.findlinestarts(code)), (code, code.co_firstlineno)
        for position, instruction in enumerate(instructions):
            line = code, starts.get(instruction.offset) or line[1]
            op, name = instruction.opname, instruction.argval
            is_outer = op.endswith("_GLOBAL") or (op.endswith("_DEREF") and name in cells)
            if is_outer and not op.startswith("LOAD"):
                old = function.__globals__.get(name) if op.endswith("_GLOBAL") else _contents(cells[name])
                found.note_change(line, old, f"changes the variable `{name}`")
            elif op == "STORE_ATTR" and outer is not None:
                old = outer.attribute(name).read()
                found.note_change(line, old, f"sets the attribute `{name}` of an object that outlives it")
            if op == "LOAD_GLOBAL":
                outer = _Outer(
                    (id(function.__globals__), name), functools.partial(function.__globals__.get, name, _MISSING)
                )
            elif is_outer and op == "LOAD_DEREF":
                outer = _Outer((id(cells[name]),), functools.partial(_contents, cells[name]))
            elif op in ("LOAD_ATTR", "LOAD_METHOD") and outer is not None:
                outer = outer.attribute(name)
            elif op != "EXTENDED_ARG":
                outer = None
            if outer is None or op == "EXTENDED_ARG":
                continue
            if (dispatcher := liger.dispatcher()) is not None and outer.read() is dispatcher:
                yield from _dispatched_by(code, found)
            else:
                yield from _looked_at(outer, name, instructions[position + 1 :], line, found)


def _dispatched_by(code: types.CodeType, found: Scan) -> Iterator[object]:
    """Liger's dispatcher finds a launcher by its name, unless the user has chosen another implementation."""
    for name, launcher in liger.dispatched_by(code).items():
        found.readers[liger.DISPATCH, name] = functools.partial(liger.setting, name)
        yield launcher


@dataclass(frozen=True)
class _Outer:
    """A global or a variable of an enclosing function, or an attribute of one."""

    key: tuple[object, ...]
    read: Callable[[], object]
    # Whether it is part of a library such as torch, whose constants need no watching.
    is_fixed: bool = False

    def attribute(self, name: str) -> _Outer:
        owner = self.read()
        is_fixed = self.is_fixed or (type(owner) is types.ModuleType and is_foreign(owner.__name__))
        return _Outer((*self.key, name), functools.partial(_attribute, self.read, name), is_fixed)


def _looked_at(
    outer: _Outer, name: str, following: Sequence[dis.Instruction], line: Line, found: _Findings
) -> Iterator[object]:
    if isinstance(value := outer.read(), (dict, list, set)):
        if _stores_into(following):
            found.note_change(line, value, f"keeps something in `{name}`")
        yield from value.values() if isinstance(value, dict) else value
    if (source := _source_of(value)) in _UNREPEATABLE:
        found.forbidden[line] = f"uses `{source}`, which gives something else at each call"
    if not _is_plain(value):
        found.uses.setdefault(id(value), []).append(line)
    elif not outer.is_fixed:
        found.readers[outer.key] = outer.read
    yield value


def _may_clean_up(function: object) -> bool:
    """Whether some of its code may run after it was stopped, when nothing watches its lines any more."""
    if not isinstance(function, types.FunctionType) or is_foreign(function.__globals__.get("__name__")):
        return False
    if function.__code__.co_name == "<lambda>":
        return False
    try:
        nodes = [*ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function.__code__))))]
    except (OSError, SyntaxError):
        return True
    return "BaseException" in function.__code__.co_names or any(
        node.type is None if isinstance(node, ast.ExceptHandler) else getattr(node, "finalbody", None) for node in nodes
    )


def _source_of(value: Any) -> str | None:
    """The name of a module, or of the module that a function is from."""
    if type(value) is types.ModuleType:
        return value.__name__
    if type(value) in (types.MethodType, types.BuiltinFunctionType) and isinstance(value.__self__, random.Random):
        return random.__name__
    return value.__module__ if type(value) in (types.FunctionType, types.BuiltinFunctionType) else None


def _stores_into(following: Sequence[dis.Instruction]) -> bool:
    """Whether these instructions change the container that has just been loaded."""
    if following[0].opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return following[0].argval in _STORING
    above = 0
    for instruction in following:
        # `table[key] += 1` first copies the container and the key.
        if above == 1 and instruction.opname in ("STORE_SUBSCR", "DELETE_SUBSCR", "COPY", "DUP_TOP_TWO"):
            return True
        above += dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        if above <= 0:
            return False
    return False


def _attribute(read: Callable[[], object], name: str) -> object:
    """Without running any code of the owner's."""
    owner = read()
    if type(owner).__module__ == "torch._ops":
        return getattr(owner, name, _MISSING)
    value = inspect.getattr_static(owner, name, _MISSING) if owner is not _MISSING else owner
    return value.__func__ if isinstance(value, (staticmethod, classmethod)) else value


def _is_plain(value: Any) -> bool:
    if isinstance(value, Mapping):
        return type(value) is dict and all(map(_is_plain, value.values()))
    return all(map(_is_plain, value)) if type(value) in (list, tuple) else isinstance(value, _PLAIN)
